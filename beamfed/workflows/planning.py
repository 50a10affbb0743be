"""Works out the setup of a training run from its spec and its data."""

import dataclasses
import functools
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from beamfed.data.dataset import Dataset, read_by_rule, store_of
from beamfed.data.holdout import (
    Sides,
    hold_out_by_position,
    set_aside_validation,
    spare_keys,
    usual_mode,
)
from beamfed.data.origin import saved_settings
from beamfed.data.sampling import Everyone, Population, Sampler, Uniform
from beamfed.data.settings import client_setting
from beamfed.data.store import Store, as_it_was
from beamfed.data.testing import check_splits_differ
from beamfed.data.turns import Turns
from beamfed.errors import InputError
from beamfed.features.fitted import Declared, Features, fit_features
from beamfed.graph import tracing
from beamfed.graph.frozen import FrozenWeights
from beamfed.learning.algorithm import Noising, Program, Scale
from beamfed.learning.fedavg import FedAvg
from beamfed.learning.parts import settings_of
from beamfed.privacy.calibration import Schedule
from beamfed.privacy.ledger import Ledger
from beamfed.privacy.sampling import Poisson
from beamfed.records import files
from beamfed.rounds.cohorts import StoreCohort
from beamfed.rounds.pooling import PooledCohort
from beamfed.runs import resuming
from beamfed.runs.directory import RunDirectory, is_run
from beamfed.runs.manifest import Facts
from beamfed.runs.permit import Permit
from beamfed.runs.stored import RunView, StoredRun
from beamfed.workflows import drifting, health, holding_out, labels, ledgers, private, reading
from beamfed.workflows.inheritance import inherited_features, inherited_state, partition_like
from beamfed.workflows.keeping_best import choice_for
from beamfed.workflows.model_file import write_model
from beamfed.workflows.private_features import PrivateFeatures
from beamfed.workflows.spec import TrainSpec
from beamfed.workflows.starting import GetStore, Setup, cohort_size

_READING = ("label", "features", "exclude", "task", "decimal", "date_order")
_log = logging.getLogger(__name__)


def set_up_training(spec: TrainSpec, directory: RunDirectory, get_store: GetStore) -> Setup:
    """Partitions the data, and traces the plan."""
    if spec.test is not None:
        check_splits_differ(spec.data, spec.test)
    return _Planner(spec, directory, get_store).setup()


@dataclass(frozen=True)
class _Split:
    """The training side and the test side of a run's data."""

    sides: Sides
    test_store: Store
    settings: Mapping[str, Any]  # The entries that describe it in the run's settings.

    def test_cohort(self, features: Features) -> StoreCohort | None:
        if not self.sides.test:
            return None
        return reading.cohort_for(features, self.test_store, self.sides.test, Everyone())


class _Planner:
    """Plans one training run. For a run that exists, it reuses what the manifest recorded."""

    def __init__(self, spec: TrainSpec, directory: RunDirectory, get_store: GetStore) -> None:
        self._spec, self._directory, self._get_store = spec, directory, get_store
        # A resumed run takes its ledger, features and hold-out from its own manifest, because the
        # run of `init_from` may have been deleted.
        self._saved = directory.read_manifest() if is_run(directory.path) else None

    def setup(self) -> Setup:
        spec, saved = self._spec, self._saved
        store, features = self._partition()
        held_out = self._held_out(store) if spec.eval_every and spec.test is None else None
        population = held_out.sides.train if held_out else Population.of(store.clients)
        validation, ledger = None, None
        if spec.validates:
            population, validation = set_aside_validation(population)
            holding_out.check_validation(store, validation)
        clients = 1 if spec.pooled else len(population)
        size = cohort_size(spec.cohort, clients, store.clients - len(population))
        schedule = Schedule(cohort=size, population=len(population), rounds=spec.rounds)
        if features is None:
            unknown = PrivateFeatures(spec, store, self._declared)
            wanted = unknown.wanted_noise(len(population))
            ledger = self._ledger(store, dataclasses.replace(schedule, estimates_noise=wanted))
            assert ledger is not None
            features = self._with_client(unknown.fit(population, ledger), store)
        self._check_reading(store, features)
        split = held_out or self._test_split(store, features)
        settings = self._settings(store, split, features, size)
        if saved:
            # The metric that `keep_best` means is known only once the plan is traced.
            resuming.match_settings(
                self._directory, settings | {"keep_best": saved.settings.get("keep_best")}
            )
        ledger, noising = ledger or self._ledger(store, schedule), None
        if ledger and spec.privacy:
            expected = max(round(len(population) * ledger.sampling_rate), 1)
            noising = Noising(ledger.noise_multiplier, expected, spec.privacy.clip, ledger.blt)
        bind = spec.algorithm.bind
        if isinstance(spec.algorithm, FedAvg):
            bind = functools.partial(spec.algorithm.bind, scale=Scale(clients, size))
        program = bind(features, spec.seed, noising)
        if noising and not program.clip:
            raise InputError("This algorithm has no private form. Leave out the privacy settings.")
        # Another version of beamfed may have fitted other features. A resumed run goes on with its
        # saved plan, so it needs the features that were saved with that plan.
        facts = saved.facts if saved else self._facts(store, features, split, ledger)
        facts = dataclasses.replace(facts, client_rate=program.client_rate)
        assert facts.features is not None
        cohort_of = functools.partial(reading.cohort_for, facts.features, store)
        sampled = self._sampled(store, population, split, ledger) or (population, Uniform(size))
        choice = None
        if spec.chooses:
            choice = choice_for(spec, facts.features, program.computations["evaluate"])
            settings["keep_best"] = choice.setting
        setup = Setup(
            spec=spec,
            settings=settings,
            facts=facts,
            computations=program.computations,
            initial_state=functools.partial(self._initial_state, program),
            frozen=functools.partial(self._frozen, program),
            cohort=cohort_of(*sampled, PooledCohort if spec.pooled else StoreCohort),
            validation=cohort_of(validation, Everyone()) if validation else None,
            choice=choice,
            test=split.test_cohort(facts.features),
            eval_every=spec.eval_every,
            screen=health.screen,
            check=health.stop_if_hopeless,
            on_finish=functools.partial(_finish, labelled=spec.algorithm.labelled),
        )
        if spec.privacy is None:
            return setup
        return private.made_private(setup, spec.privacy, self._directory, program.clip)

    @functools.cached_property
    def _earlier(self) -> StoredRun:
        assert self._spec.init_from is not None
        return StoredRun(self._spec.init_from)

    def _partition(self) -> tuple[Store, Features | None]:
        """Returns the store and the features, which are None if they need private estimates."""
        spec, folder = self._spec, self._directory.file("data")
        if spec.init_from is not None:
            return self._partition_as_earlier(folder)
        store = self._get_store(self._read(spec.data), folder, labelled=spec.algorithm.labelled)
        store = self._as_it_was(store, "data")
        if self._has_secret_statistics(store):
            return store, self._saved.facts.features if self._saved else None
        features = fit_features(
            store.columns,
            spec.data,
            model=getattr(spec.algorithm, "model", None),
            labelled=spec.algorithm.labelled,
            has_loss=getattr(spec.algorithm, "loss", None) is not None,
            declared=self._declared,
        )
        return store, self._with_client(features, store)

    def _partition_as_earlier(self, folder: str) -> tuple[Store, Features]:
        spec = self._spec
        if not self._saved:
            self._check_declared_alike()
        facts = (self._saved or self._earlier.manifest).facts
        features = inherited_features(facts, spec.data, spec.algorithm)
        store = partition_like(features, self._read(spec.data), folder, self._get_store)
        store = self._as_it_was(store, "data")
        if spec.privacy is None:
            features = features.for_training_on(store.columns)
        elif self._has_secret_statistics(store) and not self._saved:
            features = dataclasses.replace(features, by_rule=reading.rule_of(spec.data, store))
        return store, features

    def _read(self, data: Dataset) -> Dataset:
        privacy = self._spec.privacy
        return read_by_rule(data) if privacy and not privacy.public_statistics else data

    def _has_secret_statistics(self, store: Store) -> bool:
        privacy = self._spec.privacy
        return privacy is not None and not (privacy.public_statistics or store.manifest.public)

    def _with_client(self, features: Features, store: Store) -> Features:
        """Adds the store's client columns to the features, so that later files are read alike."""
        data, saved = self._spec.data, saved_settings(store)
        if data.client or data.client_per_file or data.split_into or saved.get("split_into"):
            return features
        return dataclasses.replace(features, client=client_setting(saved.get("client")))

    def _check_reading(self, store: Store, features: Features) -> None:
        if self._has_secret_statistics(store):
            for source in filter(None, (store_of(self._spec.data), store)):
                reading.check_no_inferred_reading(source, features.columns)
        reading.warn_of_misfits_in(store, features)
        labels.warn_of_others(features, store, "The data")

    def _sampled(
        self, store: Store, population: Population, split: _Split, ledger: Ledger | None
    ) -> tuple[Population, Sampler] | None:
        """Returns a private run's population and sampler, or None if the run is not private."""
        if ledger is None:
            return None
        if ledger.blt is None:
            return population, Poisson(ledger.sampling_rate)
        keys = spare_keys(store, self._directory.file("keys"))
        holds_out = split.settings.get("hold_out") == "clients"
        turns = Turns(store.path, store.fingerprint, keys, ledger.blt.separation, holds_out)
        return dataclasses.replace(population, size=store.clients, locate=None), turns

    def _as_it_was(self, store: Store, setting: str) -> Store:
        return as_it_was(store, self._saved and self._saved.settings.get(setting))

    def _test_split(self, store: Store, features: Features) -> _Split:
        spec, everyone = self._spec, Population.of(store.clients)
        if not spec.eval_every:
            if spec.test is not None:
                _log.warning("`eval_every=0` turns evaluation off, so `test` is not used.")
            return _Split(Sides(everyone, Population.of(0)), store, {"test": False})
        assert spec.test is not None
        folder = self._directory.file("test-data")
        like = features.like if features.by_rule else store.columns
        test = self._get_store(self._read(spec.test), folder, like=like)
        test = self._as_it_was(test, "test")
        if not self._saved:
            labels.check_test_data(features, test)
        labels.warn_of_others(features, test, "The test data")
        sides = Sides(everyone, Population.of(test.clients))
        return _Split(sides, test, {"test": test.fingerprint})

    def _held_out(self, store: Store) -> _Split:
        spec, spare_folder = self._spec, self._directory.file("keys")
        saved = self._saved.settings if self._saved else {}
        if holding_out.is_by_position(saved) and spec.hold_out in (None, usual_mode(store)):
            return _Split(hold_out_by_position(store), store, {"test": "held out"})
        mode = spec.hold_out or saved.get("hold_out")
        if spec.init_from is not None and not saved:
            mode = holding_out.inherited_mode(self._earlier.manifest, mode)
        if getattr(spec.algorithm, "is_personal", False):
            mode = mode or "rows"
            if mode == "clients" and not saved:
                _log.warning(
                    "Whole clients are held out, and they have no models of their own, so the test "
                    "metrics are the shared model's. `hold_out='rows'` tests the personal models."
                )
        mode = mode or holding_out.choose(store, spare_folder, private=spec.privacy is not None)
        sides = holding_out.split(store, mode, spare_folder)
        if mode == "clients" and not saved:
            holding_out.warn_of_float_ids(store)
        holding_out.check_sides(sides, mode, asked=spec.hold_out is not None)
        return _Split(sides, store, {"test": "held out", "hold_out": mode})

    def _settings(
        self, store: Store, split: _Split, features: Features, cohort: int
    ) -> dict[str, Any]:
        spec = self._spec
        return {
            "data": store.fingerprint,
            **split.settings,
            **({"validation": True} if spec.validates else {}),
            **({"pooled": True} if spec.pooled else {}),
            "columns": features.columns,
            **self._declared_settings(),
            **self._private_reading(features),
            **settings_of(spec.algorithm),
            "privacy": spec.privacy and spec.privacy.to_json(),
            "cohort": cohort,
            "seed": spec.seed,
            "backend": spec.backend,
            "work_units": spec.work_units,
            "init_from": None if spec.init_from is None else files.absolute(spec.init_from),
        }

    @functools.cached_property
    def _declared(self) -> Declared:
        spec = self._spec
        categories = {
            name: names if isinstance(names, str) else tuple(map(str, names))
            for name, names in (spec.categories or {}).items()
        }
        return Declared(tuple(map(str, spec.labels)), dict(spec.scales or {}), categories)

    def _declared_settings(self) -> dict[str, Any]:
        declared = self._declared
        scales = {name: list(map(float, scale)) for name, scale in declared.scales.items()}
        categories = {name: list(names) for name, names in declared.categories.items()}
        settings = {"labels": list(declared.labels), "scales": scales or None}
        return settings | ({"categories": categories} if categories else {})

    def _private_reading(self, features: Features) -> dict[str, Any]:
        """Returns the settings that a private run's estimated features depend on.

        A resumed run does not estimate its features again, so it must match these settings.
        """
        if not features.by_rule or self._spec.init_from is not None:
            return {}
        given = {name: getattr(self._spec.data, name) for name in _READING}
        return {"reading": {**given, "columns": dict(self._spec.data.columns)}}

    def _check_declared_alike(self) -> None:
        """Refuses `labels`, `scales` or `categories` that differ from the earlier run's.

        Equal ones are allowed, so that one command can serve a whole series of runs, of which only
        the first needs them.
        """
        before, now = self._earlier.manifest.settings, self._declared_settings()
        if any(given and given != before.get(name) for name, given in now.items()):
            raise InputError(
                "`init_from` keeps its run's features. Leave out `labels`, `scales` and "
                "`categories`, or give those of that run."
            )

    def _ledger(self, store: Store, schedule: Schedule) -> Ledger | None:
        spec = self._spec
        if spec.privacy is None:
            return None
        if self._saved and self._saved.facts.ledger:
            ledgers.check_rounds(self._saved.facts.ledger, spec.rounds)
            return self._saved.facts.ledger
        earlier = None if spec.init_from is None else self._earlier
        return ledgers.new_ledger(spec.privacy, schedule, store, earlier)

    def _facts(
        self, store: Store, features: Features, split: _Split, ledger: Ledger | None
    ) -> Facts:
        profile, drift = drifting.profile_of(self._spec, store, features), []
        if profile and self._spec.init_from is not None:
            drift = drifting.compared(self._spec, store, profile, self._earlier)
        is_own = split.test_store.path.startswith(self._directory.file(""))
        has_earlier = self._spec.init_from is not None
        was_public = not has_earlier or self._earlier.manifest.facts.public
        return Facts(
            data=self._spec.data.name,
            clients=len(split.sides.train),
            client=self._spec.data.client,
            unit=ledgers.unit_of(store),
            public=store.manifest.public and was_public,
            features=features,
            inferred=features.describe(),
            ledger=ledger,
            spent_before=ledgers.spent_by(self._earlier) if has_earlier and not ledger else None,
            test_store=None if is_own else split.test_store.path,
            profile=profile,
            drift=drift,
        )

    def _initial_state(self, program: Program) -> Sequence[Any]:
        if self._spec.init_from is None:
            return tracing.flatten(program.state)
        if self._spec.privacy is None and self._earlier.manifest.facts.ledger:
            _log.warning("%s is private, and this run is not.", self._spec.init_from)
        return tracing.flatten(inherited_state(self._earlier, program))

    def _frozen(self, program: Program) -> FrozenWeights | None:
        if not (program.frozen and program.frozen.arrays):
            return None
        if self._spec.init_from is None:
            return program.frozen
        earlier = self._earlier.weights()
        arrays = {name: earlier[name] for name in program.frozen.arrays}
        return FrozenWeights(lambda: arrays)


def _finish(permit: Permit, labelled: bool) -> None:
    """Writes the model after the last round, and raises if the run has diverged."""
    run = RunView(permit.run)
    write_model(run, permit)
    health.check_ending(run.history, has_usual_loss=labelled and not run.settings.get("loss"))
