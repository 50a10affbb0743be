"""A run as one transform that needs no driver: it partitions, plans, trains and writes the model.

If the stores exist already, the process that submits the job plans the run, so that mistakes show
early and the workers need none of the user's code. Otherwise planning is a step of the job, and the
job carries the spec.
"""

import dataclasses
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import apache_beam as beam

from beamfed.data.dataset import Dataset, build_store, load, source_of
from beamfed.data.partitioning import Partition, StoreOrder
from beamfed.data.store import Column, Store
from beamfed.errors import InputError
from beamfed.records import files
from beamfed.rounds.cohorts import Grouping
from beamfed.rounds.course import MOST_ROUNDS_A_JOB, course_of, evaluated
from beamfed.rounds.run_transform import Rounds
from beamfed.rounds.stages import Ticket
from beamfed.runners import Runner
from beamfed.runners.failures import located
from beamfed.runs.claim import claimed_by_job
from beamfed.runs.directory import RunDirectory, is_run
from beamfed.runs.permit import Permit
from beamfed.runs.submitted import Parcel
from beamfed.workflows.setting_up import set_up
from beamfed.workflows.spec import USUAL_COHORT, RunSpec
from beamfed.workflows.starting import start, warn_of_idle_workers


@dataclass(frozen=True)
class Errand:
    """The first element of a job that plans its own run. It carries the spec and the permit."""

    permit: Permit
    spec: Parcel
    first_round: int
    # The paths of the stores that the pipeline gave, for the spec's fields "data" and "test".
    stores: Mapping[str, str] = dataclasses.field(default_factory=dict)

    def opened(self) -> RunSpec:
        spec: RunSpec = self.spec.open()
        given: dict[str, Any] = {name: load(path) for name, path in self.stores.items()}
        return dataclasses.replace(spec, **given)


@dataclass(frozen=True)
class Submission:
    """One job's share of a run. Nothing is running yet, and the permit is not taken."""

    spec: RunSpec
    permit: Permit
    first: Ticket | Errand
    done: int  # The number of rounds that are committed already.
    rounds: int  # The number of rounds that the run is to reach.
    eval_every: int

    @property
    def numbers(self) -> range:
        """The rounds that fit in the job."""
        most = min(self.spec.rounds_per_job or MOST_ROUNDS_A_JOB, MOST_ROUNDS_A_JOB)
        return range(self.done + 1, min(self.done + most, self.rounds) + 1)

    @property
    def is_whole(self) -> bool:
        """Whether this job takes the run to its last round."""
        return self.numbers.stop > self.rounds

    def transform(self, distributed: bool) -> "WholeRun":
        pattern = evaluated(self.numbers, self.eval_every, self.rounds)
        rounds = Rounds(pattern, distributed, self.spec.about(), self.spec.validates)
        return WholeRun(rounds, plans=isinstance(self.first, Errand))


def prepare(directory: RunDirectory, spec: RunSpec, runner: Runner, permit: Permit) -> Submission:
    """Does all that can be done in a claimed folder before the job is submitted."""

    def get_store(data: Dataset, out: str, **how: Any) -> Store:
        if source_of(data):
            return _stored(data, out, runner=runner, **how)
        # Data in memory is partitioned here, since it would make the job itself large.
        return build_store(data, out, None, **how)

    try:
        setup = set_up(spec, directory, get_store)
    except _StoreMissingError:
        return for_workers(directory, spec, runner, permit)
    course, done = start(directory, setup, runner, permit)
    first = Ticket(done + 1, course.sealed(for_other_processes=True))
    return Submission(spec, course.permit, first, done, course.rounds, setup.evaluates_every)


def for_workers(
    directory: RunDirectory, spec: RunSpec, runner: Runner, permit: Permit
) -> Submission:
    """Returns a submission that leaves the planning to the job's workers."""
    runner.check_paths(directory.path)
    if getattr(spec, "privacy", None):
        runner.extras.add("privacy")  # Planning needs the accountant to choose the noise.
    cohort = spec.cohort or USUAL_COHORT
    warn_of_idle_workers(spec.work_units or Grouping(cohort).count(cohort), cohort, runner)
    commits, committed = directory.survey() if is_run(directory.path) else ([], 0)
    spec_to_send = dataclasses.replace(spec.with_absolute_paths(), beam_flags=())
    errand = Errand(permit, Parcel.of(spec_to_send, directory), len(commits) + 1)
    every = getattr(spec, "eval_every", 0)
    return Submission(spec, permit, errand, len(commits), max(spec.rounds, committed), every)


class WholeRun(beam.PTransform):
    """Turns a submission's first element into the ticket that follows the job's last round."""

    def __init__(self, rounds: Rounds, plans: bool) -> None:
        super().__init__()
        self._rounds, self._plans = rounds, plans

    def expand(self, first: Any) -> Any:
        if self._plans:
            tickets = (
                first
                | "Claim" >> beam.Map(_claim)
                | "PartitionData" >> Partition(partial(_missing_store, field="data"), located)
                | "PartitionTestData" >> Partition(partial(_missing_store, field="test"), located)
                | "Plan" >> beam.Map(_plan)
            )
        else:
            tickets = first | "Claim" >> beam.Map(_take_permit)
        return tickets | "Rounds" >> self._rounds


def with_stores(group: tuple[Any, Iterable[tuple[str, Any]]], wanted: Iterable[str]) -> Errand:
    """Returns the errand among these named elements, with the store for each `wanted` field."""
    elements = list(group[1])
    (errand,) = (value for name, value in elements if name == "errand")
    stores = {}
    for field in wanted:
        given = [value for name, value in elements if name == field]
        if len(given) != 1 or not isinstance(given[0], str | Store):
            raise InputError(
                f"Train's `{field}` must be a PCollection of one store or path, as WriteToStore "
                f"gives. This one has {len(given):,} elements"
                + (f", such as a {type(given[0]).__name__}." if given else ".")
            )
        stores[field] = given[0].path if isinstance(given[0], Store) else given[0]
    result: Errand = dataclasses.replace(errand, stores=stores)
    return result


class _StoreMissingError(Exception):
    def __init__(self, order: StoreOrder) -> None:
        self.order = order


def _stored(
    data: Dataset,
    out: str,
    *,
    like: Mapping[str, Column] | None = None,
    labelled: bool = True,
    runner: Runner | None = None,
) -> Store:
    """Opens a store, or raises `_StoreMissingError` with the order to build it."""
    order = StoreOrder(data, out, like, labelled)
    if order.check(runner):
        raise _StoreMissingError(order)
    return build_store(data, out, None, like, labelled=labelled)


def _take_permit(ticket: Any) -> Any:
    permit = course_of(ticket).permit
    with permit.working(), claimed_by_job(permit):
        permit.take()
    return ticket


def _claim(errand: Any) -> Any:
    with errand.permit.working(), claimed_by_job(errand.permit) as directory:
        # A run that exists keeps its status until planning shows that it is the same run.
        if not is_run(directory.path):
            errand.permit.take()
    return errand


def _missing_store(errand: Errand, field: str) -> StoreOrder | None:
    """Returns the order for a store that planning lacks, or None.

    We find out by trying to plan, so that the store is always the one that planning will ask for.
    """
    with errand.permit.working():
        errand.permit.check_free()
        spec = errand.opened()
        if getattr(spec, field, None) is not None:
            try:
                set_up(spec, RunDirectory(errand.permit.run), _stored)
            except _StoreMissingError as missing:
                return missing.order
    return None


def _plan(errand: Any) -> Any:
    permit = errand.permit
    with permit.working(), claimed_by_job(permit) as directory:
        setup = set_up(errand.opened(), directory, _stored)
        course, done = start(directory, setup, Runner(), permit)
        if done + 1 < errand.first_round:
            raise InputError(
                f"{files.join(permit.run, 'history')} has lost rounds since this job was built. "
                "Submit it again."
            )
        course.permit.take()
    return Ticket(errand.first_round, course.sealed(for_other_processes=False))
