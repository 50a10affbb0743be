"""The driver: starts or resumes a run, submits its rounds as jobs, and checks each commit."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from beamfed.errors import InputError, JobError
from beamfed.federated.computation import Computation
from beamfed.runners import Runner
from beamfed.runtime.cohorts import Cohort
from beamfed.runtime.directory import Commit, RunDirectory, is_run
from beamfed.runtime.jobs import RoundJobs
from beamfed.runtime.stages import Stage


class Progress(Protocol):
    """Watches a run. It is the command line's progress bar."""

    def start(self, committed: int, notes: Mapping[str, Any]) -> None:
        """Called once, with the number of rounds already done and the facts of the run."""

    def advance(self, number: int, metrics: Mapping[str, Any]) -> None:
        """Called when a round is committed."""


@dataclass(frozen=True)
class RunPlan:
    """All that decides a run's result. `computations` has "next", and with a test "evaluate"."""

    settings: Mapping[str, Any]  # JSON; a resumed run must have the same
    notes: Mapping[str, Any]  # JSON; derived from the settings, and kept for readers of the run
    computations: Mapping[str, Computation]
    initial_state: Callable[[], Sequence[Any]]
    cohort: Cohort
    test: Cohort | None = None
    seed: int = 0
    backend: str = "numpy"
    secret: Callable[[], bytes] | None = None
    # Called once for a new run, before its manifest is written.
    on_start: Callable[[], None] = lambda: None
    # Sees the commits so far after each job, and may raise to stop the run.
    check: Callable[[Sequence[Commit]], None] = lambda commits: None


@dataclass(frozen=True)
class Execution:
    """How far and where to run. None of it changes the state's bits."""

    rounds: int
    eval_every: int = 0
    threads: int | None = None
    rounds_per_job: int | None = None
    runner: Runner = field(default_factory=Runner)
    progress: Progress | None = None

    def __post_init__(self) -> None:
        for name, least in (
            ("rounds", 1),
            ("eval_every", 0),
            ("threads", 1),
            ("rounds_per_job", 1),
        ):
            if (value := getattr(self, name)) is not None and value < least:
                raise InputError(
                    f"--{name.replace('_', '-')} must be at least {least}, not {value}."
                )


def drive(directory: RunDirectory, plan: RunPlan, execution: Execution) -> None:
    _start_or_match(directory, plan)
    commits = directory.commits()
    if execution.progress:
        execution.progress.start(len(commits), plan.notes)
    shared = {"seed": plan.seed, "backend": plan.backend, "threads": execution.threads}
    stages = [
        Stage.of(
            directory,
            "next",
            plan.computations["next"],
            plan.cohort,
            advances=True,
            secret=plan.secret,
            **shared,
        )
    ]
    if plan.test is not None:
        stages.append(
            Stage.of(
                directory,
                "evaluate",
                plan.computations["evaluate"],
                plan.test,
                advances=False,
                **shared,
            )
        )
    jobs = RoundJobs(execution.runner, stages)
    per_job = execution.rounds_per_job or execution.runner.rounds_per_job
    while len(commits) < execution.rounds:
        numbers = range(len(commits) + 1, min(len(commits) + per_job, execution.rounds) + 1)
        every = execution.eval_every or execution.rounds
        jobs.run(numbers[0], tuple(n % every == 0 or n == execution.rounds for n in numbers))
        for number in numbers:
            commit = directory.read_commit(number)
            if commit is None:
                raise JobError(
                    f"The runner reported success, but round {number} was not committed."
                )
            commits.append(commit)
            if execution.progress:
                execution.progress.advance(number, commit.metrics)
        plan.check(commits)


def _start_or_match(directory: RunDirectory, plan: RunPlan) -> None:
    settings = {**plan.settings, "computation": plan.computations["next"].function.fingerprint}
    if not is_run(directory.path):
        directory.write_plan(plan.computations)
        directory.write_state(0, plan.initial_state())
        plan.on_start()
        directory.write_manifest(settings, plan.notes)
        return
    saved, now = directory.read_manifest()[0], json.loads(json.dumps(settings))
    changed = [key for key in {**now, **saved} if saved.get(key) != now.get(key)]
    # The computation follows from the other settings, so it is named only if they are the same.
    if changed := [key for key in changed if key != "computation"] or changed:
        differences = "; ".join(
            f"{k} was {saved.get(k)!r} and is now {now.get(k)!r}" for k in changed
        )
        raise InputError(
            f"{directory.path} holds a run with other settings: {differences}. "
            "Give the same settings to go on, or another --out."
        )
