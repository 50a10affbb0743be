"""`train`: from an algorithm and data to a run."""

import dataclasses
import functools
import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from beamfed.data.dataset import Dataset, build_store
from beamfed.data.sampling import Everyone, Population, Uniform, hold_out
from beamfed.data.store import Store
from beamfed.errors import InputError
from beamfed.graph import tracing
from beamfed.learning.algorithm import Algorithm, Noising, Program
from beamfed.learning.features import Declared, Features, fit_features
from beamfed.lite.saved import save_npz
from beamfed.privacy.checks import check_count
from beamfed.privacy.ledger import Ledger
from beamfed.privacy.sampling import Poisson
from beamfed.privacy.settings import Privacy
from beamfed.records import files
from beamfed.runners import Runner
from beamfed.runtime import health
from beamfed.runtime.claim import claimed
from beamfed.runtime.cohorts import StoreCohort
from beamfed.runtime.directory import RunDirectory, is_run
from beamfed.runtime.driver import Execution, Progress, RunPlan, drive
from beamfed.runtime.inheritance import inherited_features, inherited_state, partition_like
from beamfed.runtime.private import PrivateRun, check_unit, new_ledger, resumed_ledger, unit_of
from beamfed.runtime.process import cohort_size
from beamfed.runtime.run import Run

_log = logging.getLogger(__name__)


def train(
    algorithm: Algorithm,
    data: Dataset,
    *,
    out: files.PathLike,
    rounds: int = 100,
    cohort: int | None = None,
    test: Dataset | None = None,
    eval_every: int = 10,
    privacy: Privacy | None = None,
    labels: Sequence[object] = (),
    scales: Mapping[str, tuple[float, float]] | None = None,
    seed: int = 0,
    threads: int | None = None,
    backend: str = "numpy",
    init_from: files.PathLike | None = None,
    rounds_per_job: int | None = None,
    beam_flags: Sequence[str] = (),
    progress: Progress | None = None,
) -> Run:
    """Trains until `rounds` are committed in `out`. The same call resumes an unfinished run.

    Args:
      algorithm: Such as `bf.fedavg(bf.models.mlp())`.
      data: What `bf.load` gives.
      cohort: Clients a round, and in a private run their expected number. By default 20.
      test: By default, a share of `data` is held out.
      eval_every: Rounds between evaluations. With 0 there are none, and nothing is held out.
      labels: The names of the classes, in place of those that the data has.
      scales: The mean and standard deviation of numeric columns, in place of the data's.
      init_from: A run whose last state, features and privacy ledger this one starts from.
      beam_flags: Such as `["--runner=FlinkRunner"]`.
    """
    runner = Runner(beam_flags)
    execution = Execution(rounds, eval_every, threads, rounds_per_job, runner, progress)
    training = Training(
        algorithm,
        data,
        rounds=rounds,
        cohort=cohort,
        test=test,
        evaluated=eval_every > 0,
        privacy=privacy,
        labels=labels,
        scales=scales,
        seed=seed,
        backend=backend,
        init_from=init_from,
    )
    if init_from is not None and files.absolute(init_from) == files.absolute(out):
        raise InputError("--init-from starts a new run, so --out must be another folder.")
    with claimed(out) as directory:
        plan, private = training.prepare(directory, runner)
        drive(directory, plan, execution)
        run = Run(out)
        save_npz(run.saved_model(), directory.file("model.npz"))
        if private:
            private.write_statement(run.round)
    if algorithm.labelled:
        health.warn_if_diverging(run.history)
    return run


@dataclass(frozen=True)
class Training:
    """The arguments of `train` that decide its result."""

    algorithm: Algorithm
    data: Dataset
    _: dataclasses.KW_ONLY
    rounds: int
    cohort: int | None
    test: Dataset | None
    evaluated: bool
    privacy: Privacy | None
    labels: Sequence[object]
    scales: Mapping[str, tuple[float, float]] | None
    seed: int
    backend: str
    init_from: files.PathLike | None

    def __post_init__(self) -> None:
        check_count("--rounds", self.rounds, 1)
        if not hasattr(self.algorithm, "bind"):
            raise InputError(
                f"train takes an algorithm, such as bf.fedavg(model), not {self.algorithm!r}."
            )
        for data in (self.data, self.data if self.test is None else self.test):
            if not isinstance(data, Dataset):
                raise InputError(f"train takes what bf.load gives, not a {type(data).__name__}.")
        if not isinstance(self.privacy, Privacy | None):
            raise InputError(f"privacy is such as bf.Privacy(epsilon=3), not {self.privacy!r}.")
        if self.init_from is not None and (self.labels or self.scales):
            raise InputError(
                "--init-from keeps its run's features. Leave out --labels and --scale."
            )

    def prepare(self, directory: RunDirectory, runner: Runner) -> tuple[RunPlan, PrivateRun | None]:
        """Partitions the data, and plans the run."""
        # Once it has a round, a run keeps its ledger and features, and `init_from`'s may be gone.
        begun = is_run(directory.path) and Run(directory.path).round
        saved, notes = directory.read_manifest() if begun else ({}, {})
        store, features = self._partition(directory, runner, notes)
        health.warn_of_other_labels(features, store, "The data")
        population, test = self._split(store, features, directory, runner)
        size = cohort_size(self.cohort, len(population), store.clients - len(population))
        settings = self._settings(store, test, features, size)
        ledger = noising = None
        if self.privacy is not None:
            if saved.get("privacy") == settings["privacy"]:
                ledger = resumed_ledger(notes["privacy"], self.rounds)
            else:
                ledger = self._new_ledger(self.privacy, store, size, len(population))
            noising = Noising(ledger.noise_multiplier, size, self.privacy.clip)
        program = self.algorithm.bind(features, self.seed, noising)
        if noising and not program.clip:
            raise InputError("This algorithm has no private form. Leave out the privacy settings.")
        inherited = (notes or self._earlier._notes) if self.init_from else {"public": True}
        sampler = Poisson(ledger.sampling_rate) if ledger else Uniform(size)
        plan = RunPlan(
            settings=settings,
            notes={
                "data": self.data.name,
                "client": self.data.client,
                "clients": len(population),
                "unit": unit_of(store),
                "public": store.manifest.public and inherited.get("public", False),
                "features": features.to_json(),
                "inferred": features.describe(),
                **({"privacy": ledger.to_json()} if ledger else {}),
            },
            computations=program.computations,
            initial_state=functools.partial(self._initial_state, program),
            cohort=StoreCohort.of(store, features.data_type, population, sampler),
            test=test,
            seed=self.seed,
            backend=self.backend,
        )
        if ledger is None:
            return dataclasses.replace(plan, check=health.stop_if_diverged), None
        # It has no check: to stop a run because of its data would reveal something of the data.
        private = PrivateRun(directory, ledger, program.clip)
        seed = self.seed if self.privacy and self.privacy.reproducible else None
        on_start = functools.partial(private.start, self.rounds, seed)
        return dataclasses.replace(plan, secret=private.key, on_start=on_start), private

    def _new_ledger(self, privacy: Privacy, store: Store, cohort: int, population: int) -> Ledger:
        if store.manifest.public:
            privacy = dataclasses.replace(privacy, public_statistics=True)
        earlier = None if self.init_from is None else self._earlier
        if earlier:
            check_unit(store, earlier)
        return new_ledger(privacy, cohort, population, self.rounds, earlier)

    def _initial_state(self, program: Program) -> Sequence[Any]:
        if self.init_from is None:
            return tracing.flatten(program.state)
        if self.privacy is None and "privacy" in self._earlier._notes:
            _log.warning("%s is private, and this run is not.", self.init_from)
        return tracing.flatten(inherited_state(self._earlier, program.state))

    @functools.cached_property
    def _earlier(self) -> Run:
        assert self.init_from is not None
        return Run(self.init_from)

    def _partition(
        self, directory: RunDirectory, runner: Runner, notes: Mapping[str, Any]
    ) -> tuple[Store, Features]:
        if self.init_from is not None:
            features = inherited_features(notes or self._earlier._notes, self.data, self.algorithm)
            store = partition_like(features, self.data, directory.file("data"), runner)
            if self.privacy is None:
                features.check_trainable(store.columns)
            return store, features
        store = build_store(self.data, directory.file("data"), runner)
        return store, fit_features(
            store.columns,
            self.data,
            model=getattr(self.algorithm, "model", None),
            labelled=self.algorithm.labelled,
            public=self.privacy is None or self.privacy.public_statistics or store.manifest.public,
            declared=Declared(labels=tuple(map(str, self.labels)), scales=dict(self.scales or {})),
        )

    def _split(
        self, store: Store, features: Features, directory: RunDirectory, runner: Runner
    ) -> tuple[Population, StoreCohort | None]:
        """The training clients, and the test cohort."""
        population = Population.of(store.clients)
        if not self.evaluated:
            if self.test is not None:
                _log.warning("--eval-every 0 turns evaluation off, so --test is not used.")
            return population, None
        if self.test is None:
            population, testers = hold_out(store.clients)
            if testers.rows == "test" and not _has_rows(store, testers):
                _log.warning("The clients are too small to hold rows out. Give --test data.")
        else:
            folder = directory.file("test-data")
            store = build_store(self.test, folder, runner, like=store.columns)
            testers = Population.of(store.clients)
            health.warn_of_other_labels(features, store, "The test data")
        return population, StoreCohort.of(store, features.data_type, testers, Everyone())

    def _settings(
        self, store: Store, test: StoreCohort | None, features: Features, cohort: int
    ) -> dict[str, Any]:
        scales = {name: list(map(float, scale)) for name, scale in (self.scales or {}).items()}
        return {
            "data": store.fingerprint,
            "test": test is not None and ("held out" if self.test is None else test.fingerprint),
            "columns": features.columns,
            "labels": list(map(str, self.labels)),
            "scales": scales or None,
            "algorithm": type(self.algorithm).__name__.lower(),
            **{k: _described(v) for k, v in vars(self.algorithm).items() if not k.startswith("_")},
            "privacy": self.privacy and self.privacy.to_json(),
            "cohort": cohort,
            "seed": self.seed,
            "backend": self.backend,
            "init_from": None if self.init_from is None else files.absolute(self.init_from),
        }


def _has_rows(store: Store, testers: Population) -> bool:
    kept = testers.kept_rows(int(max(store.sizes(range(store.clients)))))
    return kept is None or len(kept) > 0


def _described(setting: Any) -> Any:
    """As JSON that is the same in every process."""
    if isinstance(setting, tuple):
        return list(map(_described, setting))
    if isinstance(setting, bool | int | float | str | None):
        return setting
    return getattr(setting, "__qualname__", None) or re.sub(r" at 0x\w+", "", repr(setting))
