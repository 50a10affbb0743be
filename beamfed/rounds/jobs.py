"""Submits stages to a runner. Beam is imported only when one runs."""

import contextlib
import functools
import os
import tempfile
import uuid
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from beamfed.errors import InputError, import_extra
from beamfed.federated.computation import Computation
from beamfed.records import files
from beamfed.rounds.cohorts import Cohort
from beamfed.rounds.course import Course
from beamfed.rounds.keeping import Keeping
from beamfed.rounds.keyed import Record, read_records
from beamfed.rounds.stages import Compute, Stage, Ticket
from beamfed.rounds.tally import Tally
from beamfed.rounds.threads import single_threaded_blas
from beamfed.runners import Job, Runner, Watch, reporting
from beamfed.runners.importing import import_beam
from beamfed.runs.directory import RunDirectory


class RoundJobs:
    """Runs a course's rounds. A job is reused for rounds with the same pattern of evaluations."""

    def __init__(self, runner: Runner, course: Course, about: Mapping[str, Any]) -> None:
        self._runner, self._course, self._about = runner, course, about
        self._sealed = course.sealed(for_other_processes=not runner.is_direct)
        self._jobs: dict[tuple[bool, ...], Job] = {}

    def run(self, first: int, evaluated: tuple[bool, ...], watch: Watch | None = None) -> None:
        import_beam()
        from beamfed.rounds.run_transform import Rounds

        if evaluated not in self._jobs:
            validates = self._course.stages[-1].validates
            rounds = Rounds(evaluated, not self._runner.is_direct, self._about, validates)
            self._jobs[evaluated] = job_for(
                self._runner,
                lambda tickets: tickets | rounds,
                self._course.stages[0].compute.backend,
                name=self._course.directory.path,
            )
        with single_threaded_blas():
            self._jobs[evaluated].run(Ticket(first, self._sealed), watch)


def invoke(
    comp: Computation,
    arguments: Sequence[Any],
    cohort: Cohort,
    runner: Runner,
    compute: Compute,
    take_records: Callable[[Iterator[list[Record]]], None] | None = None,
    keeping: Keeping | None = None,
) -> list[Any]:
    """Runs one computation over a cohort as a pipeline, and returns its leaves at the server.

    Args:
        arguments: The leaves of the arguments that are not at the clients.
        take_records: A function that receives the results at the clients, a group at a time.
        keeping: The source of the clients' states, if the computation takes them before the data.
    """
    beam = import_beam()
    from beamfed.rounds.transforms import Aggregate

    if store := getattr(cohort, "path", None):
        runner.check_paths(store)
    with scratch_folder(runner) as folder:
        directory = RunDirectory(folder)
        directory.write_plan({"call": comp})
        directory.write_state(0, arguments)
        stage = replace(Stage.of(directory, "call", comp, cohort, compute), keeping=keeping)

        def build(tickets: Any) -> None:
            tallies = tickets | "Call" >> Aggregate(lambda ticket: stage, not runner.is_direct)
            tallies | "OnServer" >> beam.Map(_write_results, stage)

        with single_threaded_blas():
            job_for(runner, build, compute.backend, stage.modules).run(Ticket(0))
        if take_records:
            take_records(read_records(directory.records_folder("call", 0)))
        return directory.read_state(1)


def job_for(
    runner: Runner,
    build: Callable[[Any], object],
    backend: str,
    modules: Collection[str] = (),
    name: str = "",
) -> Job:
    """Returns a job whose workers have the packages that this backend needs."""
    if runner.is_direct:
        import_backend(backend)
    packages = ["numpy", "jax", "jaxlib"] if backend == "xla" else ["numpy"]
    return Job(runner, build, packages, modules, name)


def import_backend(backend: str) -> None:
    if backend == "xla" and _process_with_jax() != os.getpid():
        raise InputError(
            "This process was forked from one that had used the xla backend, and JAX would hang "
            'in it. Start it with multiprocessing\'s "spawn" method, or use the numpy backend.'
        )


@functools.cache
def _process_with_jax() -> int:
    """Imports JAX once, and returns the id of the process that did so.

    The import draws from NumPy's global generator, so we restore the generator's state.
    """
    state = np.random.get_state()
    import_extra("jax", "xla")
    np.random.set_state(state)
    return os.getpid()


def _write_results(tally: Tally, stage: Stage) -> None:
    with reporting("At the server"), single_threaded_blas():
        stage.directory.write_state(1, stage.results(0, tally.total()))


@contextlib.contextmanager
def scratch_folder(runner: Runner) -> Iterator[str]:
    """Yields a temporary folder that workers can reach, under any `--temp_location`."""
    shared = None if runner.is_direct else runner.flag("temp_location")
    folder = (
        files.join(shared, f"beamfed-{uuid.uuid4().hex}")
        if shared
        else tempfile.mkdtemp("-beamfed")
    )
    try:
        runner.check_paths(folder)
        yield folder
    finally:
        files.delete_tree(folder)
