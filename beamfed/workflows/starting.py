"""Starts or resumes a run: turns its setup into the course that its jobs follow."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

from beamfed.backends.native import kernels_for_new_run
from beamfed.data.dataset import Dataset
from beamfed.data.store import Column, Store
from beamfed.errors import InputError
from beamfed.federated.computation import Computation
from beamfed.federated.rounds import FIRST_CLIENT_STATE, client_state_type
from beamfed.graph.frozen import FrozenWeights
from beamfed.graph.types import StructType
from beamfed.rounds.cohorts import Cohort
from beamfed.rounds.course import Course
from beamfed.rounds.engine import TALLY_BYTES
from beamfed.rounds.jobs import import_backend
from beamfed.rounds.keeping import Keeping
from beamfed.rounds.stages import Compute, Screen, Stage
from beamfed.runners import Runner
from beamfed.runs import resuming
from beamfed.runs.best import Choice
from beamfed.runs.directory import Commit, RunDirectory, is_run
from beamfed.runs.history import History
from beamfed.runs.manifest import Facts, Manifest
from beamfed.runs.permit import Permit
from beamfed.runs.stored import StoredRun
from beamfed.workflows import spec_json
from beamfed.workflows.spec import USUAL_COHORT, RunSpec

_log = logging.getLogger(__name__)


class GetStore(Protocol):
    """The type of `build_store`, as planning calls it.

    When planning is a step of a job, this only opens a store that an earlier step has built.
    """

    def __call__(
        self,
        data: Dataset,
        out: str,
        *,
        like: Mapping[str, Column] | None = None,
        labelled: bool = True,
    ) -> Store: ...


@dataclass(frozen=True, kw_only=True)
class Setup:
    """A spec, worked out for its data.

    `computations` has "next", and also "evaluate" if the run is tested. `secret`, `screen`, `check`
    and `on_finish` are sent to workers, so they must not refer to the spec.
    """

    spec: RunSpec
    settings: Mapping[str, Any]  # This is JSON, and a resumed run must match it.
    facts: Facts
    computations: Mapping[str, Computation]
    initial_state: Callable[[], Sequence[Any]]
    frozen: Callable[[], FrozenWeights | None] = lambda: None
    cohort: Cohort
    test: Cohort | None = None
    validation: Cohort | None = None
    choice: Choice | None = None
    eval_every: int = 0
    secret: Callable[[], bytes] | None = None
    # Called once for a new run, before its manifest is written.
    on_start: Callable[[], None] = lambda: None
    # Called with the last round's number, whenever a run has rounds left to do. It may raise.
    before_rounds: Callable[[int], None] = lambda rounds: None
    screen: Screen | None = None
    check: Callable[[Commit, History], None] = lambda commit, history: None
    on_finish: Callable[[Permit], None] = lambda permit: None

    @property
    def evaluates_every(self) -> int:
        return self.eval_every if self.test or self.validation else 0


class Start(NamedTuple):
    course: Course
    done: int  # The number of rounds that are committed already.


def cohort_size(wanted: int | None, population: int, held_out: int = 0) -> int:
    if wanted is None:
        return min(USUAL_COHORT, population)
    if wanted > population:
        aside = (
            f" ({held_out:,} more are held out; `eval_every=0` holds none out)" if held_out else ""
        )
        raise InputError(
            f"`cohort={wanted!r}` is larger than the population of {population:,} clients{aside}. "
            f"Choose {population} or fewer."
        )
    return wanted


def start(directory: RunDirectory, setup: Setup, runner: Runner, permit: Permit) -> Start:
    """Writes a new run's first files, or checks that an existing run matches the setup."""
    if is_run(directory.path):
        computations = resuming.match(
            directory, setup.settings, setup.computations, setup.initial_state, setup.frozen
        )
    else:
        _check_reach(directory, setup, runner)
        computations = _create(directory, setup)
    commits, committed = directory.survey()
    if commits and not directory.has_state_of(commits[-1]):
        raise InputError(
            f"{directory.state_file(committed)} is damaged or missing, and no recent state is "
            "sound. Restore it from a copy, or start a new run in another `out`."
        )
    course = Course(
        permit=permit,
        stages=_stages(directory, setup, computations, permit),
        rounds=max(setup.spec.rounds, committed),  # Rounds lost to damage are computed again.
        check=setup.check,
        on_finish=setup.on_finish,
        choice=setup.choice,
    )
    if len(commits) == committed and course.stops_after(committed):
        course = replace(course, rounds=committed)
    if len(commits) == course.rounds:
        return Start(replace(course, permit=permit.with_nothing_to_run()), len(commits))
    _check_reach(directory, setup, runner)
    import_backend(setup.spec.backend)
    _warn_of_poor_use(course.stages[0], setup.settings["cohort"], runner)
    setup.before_rounds(course.rounds)
    if len(commits) < committed:
        directory.cut(len(commits))
    course.prune(len(commits))  # The last attempt may have died because the disk was full.
    return Start(course, len(commits))


def _create(directory: RunDirectory, setup: Setup) -> Mapping[str, Computation]:
    kernels = kernels_for_new_run(setup.spec.backend)
    directory.write_plan(setup.computations, setup.spec.work_units)
    state = list(setup.initial_state())
    if FIRST_CLIENT_STATE in setup.computations:
        state.append(directory.clients.begin(_inherited_client_states(setup)))
    directory.write_state(0, state)
    if frozen := setup.frozen():
        directory.write_frozen(frozen)
    setup.on_start()
    directory.sync()
    provenance = replace(resuming.provenance_of(setup.computations), built_in_kernels=kernels)
    spec = spec_json.to_json(setup.spec)
    directory.write_manifest(
        Manifest(setup.settings, setup.facts, provenance, spec, directory.run_id)
    )
    return setup.computations


def _inherited_client_states(setup: Setup) -> Iterable[tuple[str, Sequence[Any]]]:
    """Returns the clients' states in the run of `init_from`, if they have the same type.

    The new run copies them, since the earlier run may be deleted.
    """
    if not (path := setup.settings.get("init_from")):
        return ()
    earlier = StoredRun(path)
    if earlier.client_state_type == client_state_type(setup.computations["next"]):
        return earlier.directory.clients.read_all(earlier.round)
    if earlier.client_state_type is not None:
        _log.warning("The clients of %s keep another kind of state, so here they start anew.", path)
    return ()


def _stages(
    directory: RunDirectory, setup: Setup, computations: Mapping[str, Computation], permit: Permit
) -> tuple[Stage, ...]:
    spec = setup.spec
    kernels = directory.read_manifest().provenance.built_in_kernels
    work_units = directory.read_work_units()
    compute = Compute(spec.seed, spec.backend, spec.threads, work_units, kernels=kernels)
    with_key = replace(compute, secret=setup.secret)
    training = Stage.of(directory, "next", computations["next"], setup.cohort, with_key)
    keeping = Keeping.of(directory, spec.seed) if FIRST_CLIENT_STATE in computations else None
    stages = [replace(training, advances=True, keeping=keeping)]
    for cohort, validates in ((setup.test, False), (setup.validation, True)):
        if cohort is None:
            continue
        testing = Stage.of(directory, "evaluate", computations["evaluate"], cohort, compute)
        taken = computations["evaluate"].type_signature.parameter
        takes_states = isinstance(taken, StructType) and len(taken) == 3
        stages.append(
            replace(testing, keeping=keeping if takes_states else None, validates=validates)
        )
    is_private = setup.secret is not None
    return tuple(
        replace(stage, screen=setup.screen, permit=permit, is_private=is_private)
        for stage in stages
    )


def _check_reach(directory: RunDirectory, setup: Setup, runner: Runner) -> None:
    """Refuses paths that the runner's workers cannot reach."""
    stores = [getattr(cohort, "path", None) for cohort in (setup.cohort, setup.test)]
    runner.check_paths(directory.path, *filter(None, stores))


def _warn_of_poor_use(stage: Stage, cohort: int, runner: Runner) -> None:
    if (held := stage.engine.growth_a_client * cohort) > TALLY_BYTES:
        _log.warning(
            "The aggregation keeps what every client sends, which is %.1f GiB for a cohort of %s. "
            "One worker must hold all of it, more than once.",
            *(held / 2**30, f"{cohort:,}"),
        )
    warn_of_idle_workers(stage.grouping.count(cohort), cohort, runner)


def warn_of_idle_workers(groups: int, cohort: int, runner: Runner) -> None:
    workers = runner.parallelism or 0
    if groups < min(workers, cohort):
        _log.warning(
            "The job has %d workers, but a cohort is cut into %d parts, so the others stay idle. "
            "A new run with `work_units=%d` would use them.",
            *(workers, groups, min(workers, cohort)),
        )
