"""The test metrics of a run's kept states, read from its history or else measured."""

import contextlib
import dataclasses
import functools
import hashlib
import json
import math
from collections.abc import Collection, Sequence
from typing import Any

from beamfed.data import builtin
from beamfed.data.dataset import Dataset, files_of, source_of, store_of
from beamfed.data.holdout import hold_out_by_position
from beamfed.data.sampling import Population
from beamfed.data.store import Store, open_state
from beamfed.errors import InputError
from beamfed.privacy.answers import Allowance, Spending
from beamfed.records import files
from beamfed.rounds.jobs import scratch_folder
from beamfed.runners import Runner
from beamfed.runs.stored import RunView, stored
from beamfed.workflows import holding_out, keeping_best, other_data, private_metrics
from beamfed.workflows.evaluation import evaluate, measure, measure_privately, store_for
from beamfed.workflows.reading import check_no_inferred_reading

TEST = keeping_best.TEST
TEXT_FILE_OPTIONS = ("header", "delimiter", "decimal", "date_order", "encoding")


def main_metric(run: RunView) -> tuple[str, int]:
    """Returns the main test metric, and its sign: 1 if higher is better, and -1 if lower is."""
    name, sign = keeping_best.main_metric(stored(run).features)
    return TEST + name, sign


def metric_of_each_label(run: RunView) -> list[tuple[str, int]]:
    """Returns the main test metric of each of the run's labels, with its sign."""
    objective = stored(run).features.objective
    if objective is None or len(objective.by_label) < 2:
        return [main_metric(run)]
    return [
        (f"{TEST}{label.column}/{label.metric}", 1 if label.error_unit is None else -1)
        for label in objective.by_label
    ]


class Scores:
    """Test metrics on one data set: `test` if it is given, or else the run's own test data."""

    def __init__(self, run: RunView, test: Any, beam_flags: Sequence[str]) -> None:
        self._run, self._beam_flags, self._runner = run, beam_flags, Runner(beam_flags)
        self._test = None if test is None else _read_like_training(test, run)
        self._measured: dict[tuple[str, int], dict[str, Any]] = {}
        self._intervals: dict[tuple[str, int, str], list[float]] = {}

    @property
    def has_data(self) -> bool:
        return bool(self._test or self._run.settings.get("test"))

    @property
    def is_held_out(self) -> bool:
        return self._test is None and self._run.settings.get("test") == "held out"

    @property
    def is_built_in(self) -> bool:
        if self._test is None:
            return self.has_data and self._own_store.manifest.public
        if store := store_of(self._test):
            return store.manifest.public
        return any(map(builtin.is_named, source_of(self._test)))

    def of(self, state: RunView, wanted: Collection[str]) -> dict[str, Any]:
        """Returns the metrics of the state's round, and measures the `wanted` ones if need be."""
        row = state.history[-1]
        is_lacking = any(name.startswith(TEST) and name not in row for name in wanted)
        # A personalized run's history scores other models than the one that is exported.
        if self._test is None and not is_lacking and not stored(state).is_personal:
            return row
        return {k: v for k, v in row.items() if not k.startswith(TEST)} | self.measured(state)

    def measured(self, state: RunView) -> dict[str, Any]:
        """Measures `state`, which may belong to another run. Without test data it returns {}."""
        if (key := (state.path, state.round)) not in self._measured:
            self._measured[key] = {TEST + name: x for name, x in self._measure(state).items()}
        return self._measured[key]

    def interval(self, state: RunView, metric: str) -> list[float] | None:
        """Returns the 95% interval of a metric that was measured with noise, and otherwise None."""
        return self._intervals.get((state.path, state.round, metric))

    def _measure(self, state: RunView) -> dict[str, Any]:
        if self._test:
            return evaluate(state, self._test, shared=True, beam_flags=self._beam_flags)
        if not self.has_data or not (population := self._own_population):
            return {}
        return measure(state, self._own_store, population, self._runner)[0]

    @functools.cached_property
    def _own_store(self) -> Store:
        run, settings = stored(self._run), self._run.settings
        name, setting = ("data", "data") if self.is_held_out else ("test-data", "test")
        path = run.manifest.facts.test_store or run.directory.file(name)
        try:
            return open_state(path, settings[setting])
        except InputError:
            raise InputError(
                f"The data that {run.path} was tested on is gone or has changed, and this needs "
                "to measure it. Give other data with `test`."
            ) from None

    @functools.cached_property
    def _own_population(self) -> Population:
        return self._tested(capped=True)

    def _tested(self, capped: bool) -> Population:
        store, settings = self._own_store, self._run.settings
        if not self.is_held_out:
            return Population.of(store.clients)
        if holding_out.is_by_position(settings):
            return hold_out_by_position(store).test
        spare_folder = files.join(self._run.path, "keys")
        return holding_out.split(store, settings["hold_out"], spare_folder, capped).test


class PrivateScores(Scores):
    """Test metrics with noise. The gate's epsilon is shared among the `models` that it measures.

    The run stores each figure, so a repeated gate spends nothing and decides as it did before.
    """

    def __init__(
        self, run: RunView, test: Any, beam_flags: Sequence[str], spending: Spending, models: int
    ) -> None:
        super().__init__(run, test, beam_flags)
        self._spending, self._models = spending, models
        self._allowance: Allowance | None = None

    def of(self, state: RunView, wanted: Collection[str]) -> dict[str, Any]:
        row = {name: x for name, x in state.history[-1].items() if not name.startswith(TEST)}
        return row | self.measured(state)

    def _measure(self, state: RunView) -> dict[str, Any]:
        if not self.has_data:
            return {}
        with scratch_folder(self._runner) as folder:
            if self._test:
                store = store_for(self._test, stored(state).features, folder, self._runner, True)
                population = Population.of(store.clients)
            elif holding_out.is_by_position(self._run.settings):
                raise InputError(
                    "Release 1 held out by position, which is not private. Give `test`."
                )
            else:
                store, population = self._own_store, self._tested(capped=False)
                check_no_inferred_reading(store, stored(state).features.columns)
            about = (state.state_sha256, store.fingerprint, self._spending, self._models)
            name = hashlib.sha256(repr((*about, self.is_held_out)).encode()).hexdigest()[:32]
            kept = files.join(self._run.path, "private-tests", f"{name}.json")
            if not files.exists(kept):
                found = measure_privately(state, store, population, self._runner, self._paid(store))
                with (
                    contextlib.suppress(FileExistsError),
                    files.open_atomic(kept, exclusive=True) as out,
                ):
                    out.write(json.dumps(found).encode())
        with files.open_read(kept) as stream:
            found = json.load(stream)
        for metric, ends in found["intervals"].items():
            self._intervals[state.path, state.round, TEST + metric] = ends
        return {metric: x for metric, x in found.items() if isinstance(x, float)}

    def _paid(self, store: Store) -> Allowance:
        if self._allowance is None:
            features = stored(self._run).features
            whole = private_metrics.pay(self._spending, f"gate {self._run.path}", features, store)
            self._allowance = whole._replace(noise=whole.noise * math.sqrt(self._models))
        return self._allowance


def _read_like_training(source: Any, run: RunView) -> Dataset:
    """Loads `source`, with the delimiter and other text options of the run's training files."""
    data = other_data.for_model(source, stored(run).features)
    if isinstance(source, Dataset) or store_of(data) or not files_of(data):
        return data
    settings = ((stored(run).manifest.spec or {}).get("data") or {}).get("settings", {})
    return dataclasses.replace(data, **{name: settings.get(name) for name in TEXT_FILE_OPTIONS})
