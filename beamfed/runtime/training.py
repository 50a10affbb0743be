"""`train`: from an algorithm and data to a run."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from beamfed.data.dataset import Dataset
from beamfed.data.sampling import Everyone, Population, Uniform, hold_out
from beamfed.errors import JobError
from beamfed.graph import tracing
from beamfed.graph.types import type_at_server
from beamfed.learning.features import Features, fit_features
from beamfed.learning.fedavg import FedAvg
from beamfed.learning.task import Task
from beamfed.lite.saved import save_npz
from beamfed.records import files
from beamfed.runners import Runner
from beamfed.runtime.claim import claimed
from beamfed.runtime.cohorts import StoreCohort, data_type
from beamfed.runtime.directory import Commit, RunDirectory
from beamfed.runtime.driver import Execution, Progress, RunPlan, drive
from beamfed.runtime.process import cohort_size, state_of
from beamfed.runtime.run import Run

_ROUNDS_OF_DIVERGENCE = 3


def train(
    algorithm: FedAvg,
    data: Dataset,
    *,
    out: files.PathLike,
    rounds: int = 100,
    cohort: int | None = None,
    test: Dataset | None = None,
    eval_every: int = 10,
    seed: int = 0,
    threads: int | None = None,
    backend: str = "numpy",
    init_from: files.PathLike | None = None,
    rounds_per_job: int | None = None,
    beam_flags: Sequence[str] = (),
    progress: Progress | None = None,
) -> Run:
    """Trains until `rounds` are committed in `out`. The same call resumes an unfinished run."""
    runner = Runner(beam_flags)
    execution = Execution(rounds, eval_every, threads, rounds_per_job, runner, progress)
    training = Training(algorithm, data, cohort, test, eval_every > 0, seed, backend, init_from)
    with claimed(out) as directory:
        drive(directory, training.plan(directory, runner), execution)
        run = Run(out)
        save_npz(run.saved_model(), directory.file("model.npz"))
    return run


@dataclass(frozen=True)
class Training:
    """The arguments of `train` that decide its result."""

    algorithm: FedAvg
    data: Dataset
    cohort: int | None
    test: Dataset | None
    evaluated: bool
    seed: int
    backend: str
    init_from: files.PathLike | None

    def plan(self, directory: RunDirectory, runner: Runner) -> RunPlan:
        store = tested = self.data.partition(directory.file("data"), runner=runner)
        population = testers = Population.of(store.clients)
        if self.evaluated and self.test is None:
            population, testers = hold_out(store.clients)
        size = cohort_size(self.cohort, len(population), store.clients - len(population))
        if self.evaluated and self.test is not None:
            tested = self.test.partition(
                directory.file("test-data"), runner=runner, like=store.columns
            )
            testers = Population.of(tested.clients)

        earlier = None if self.init_from is None else Run(self.init_from)
        features = (
            Features.from_json(earlier._notes["features"])
            if earlier
            else fit_features(store.columns, self.data)
        )
        rows = data_type(store, features.columns)
        task = Task.build(self.algorithm.model, features, rows, self.seed, self.algorithm.freeze)
        state = self.algorithm.initial_state(task)
        state_type = tracing.type_of(state)
        return RunPlan(
            settings={
                "data": store.fingerprint,
                "test": self.evaluated
                and ("held out" if self.test is None else tested.fingerprint),
                "columns": features.columns,
                **{
                    f.name: _described(getattr(self.algorithm, f.name))
                    for f in dataclasses.fields(self.algorithm)
                },
                "cohort": size,
                "seed": self.seed,
                "backend": self.backend,
                "init_from": earlier and earlier.path,
            },
            notes={
                "data": self.data.name,
                "clients": len(population),
                "features": features.to_json(),
                "inferred": features.describe(),
            },
            computations={
                "next": self.algorithm.round(task, state_type),
                **task.computations(type_at_server(state_type)),
            },
            initial_state=lambda: (
                state_of(earlier, state_type) if earlier else tracing.flatten(state)
            ),
            cohort=StoreCohort.of(store, rows, population, Uniform(size)),
            test=StoreCohort.of(tested, rows, testers, Everyone()) if self.evaluated else None,
            seed=self.seed,
            backend=self.backend,
            check=_stop_if_diverged,
        )


def _described(setting: Any) -> Any:
    if isinstance(setting, bool | int | float | str | tuple | None):
        return setting
    return getattr(setting, "__qualname__", None) or repr(setting)


def _stop_if_diverged(commits: Sequence[Commit]) -> None:
    recent = [commit.metrics for commit in commits[-_ROUNDS_OF_DIVERGENCE:]]
    if len(recent) == _ROUNDS_OF_DIVERGENCE and all(
        0 < m["train/dropped"] == m["train/clients"] for m in recent
    ):
        raise JobError(
            f"Every client's update was non-finite for {len(recent)} rounds, up to round "
            f"{len(commits)}. Try a lower --client-lr, in a new --out."
        )
