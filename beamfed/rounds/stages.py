"""What a worker needs to take part in a round: paths and settings, never weights or data."""

import contextlib
import functools
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from beamfed.backends.native import NUMPY_KERNELS
from beamfed.data.store import check_unchanged
from beamfed.federated.computation import Computation
from beamfed.federated.split import chunks
from beamfed.graph.definitions import home_of
from beamfed.graph.scope import Scope
from beamfed.graph.types import FederatedType, StructType, Type, leaf_types
from beamfed.records import files
from beamfed.rounds.cohorts import Block, Cohort, Grouping, StoreCohort
from beamfed.rounds.engine import Engine, EngineKey, cached_engine
from beamfed.rounds.keeping import Keeping
from beamfed.rounds.keyed import write_records
from beamfed.rounds.tally import Tally, Totals
from beamfed.runners import reporting
from beamfed.runs.best import VALIDATION
from beamfed.runs.directory import RunDirectory
from beamfed.runs.permit import Permit

# A function that checks a stage's new state and metrics before either is written. The state is None
# after an evaluation. It returns the metrics to keep, or raises.
Screen = Callable[[Sequence[Any] | None, Mapping[str, Any]], dict[str, Any]]


@dataclass(frozen=True)
class Ticket:
    """The single element that passes between stages.

    It names its round, so a retried step cannot advance the run twice.
    """

    round: int
    course: bytes = field(default=b"", repr=False)  # the run's `Course`, sealed
    is_committed: bool = False  # An earlier try committed the round, so there is nothing to do.
    started: float = field(default_factory=time.time)
    state_sha256: str = ""
    metrics: dict[str, Any] = field(default_factory=dict)
    is_past_end: bool = False  # the run has stopped early, before this round


@dataclass(frozen=True)
class Compute:
    """How workers compute, whatever the computation."""

    seed: int = 0
    backend: str = "numpy"
    threads: int | None = None
    work_units: int | None = None
    secret: Callable[[], bytes] | None = None  # fetches a private run's key
    kernels: str = NUMPY_KERNELS


@dataclass(frozen=True)
class Stage:
    """One computation of a run's plan, over one cohort.

    A stage that `advances` is the round itself: it reads the previous state and writes the next.
    Any other stage reads the round's new state, and its whole result is metrics.
    """

    directory: RunDirectory
    name: str
    engine_key: EngineKey
    result: Type
    cohort: Cohort
    compute: Compute
    advances: bool = False
    screen: Screen | None = None
    permit: Permit | None = None  # none in a scratch folder
    is_private: bool = False
    keeping: Keeping | None = None  # if the computation takes the clients' states
    # Whether the cohort has the validation rows. Its `test/` metrics become `validation/` ones.
    validates: bool = False

    @classmethod
    def of(
        cls, directory: RunDirectory, name: str, comp: Computation, cohort: Cohort, compute: Compute
    ) -> "Stage":
        load = functools.partial(directory.read_computation, name)
        key = EngineKey.of(comp, compute.backend, f"{directory.path} {directory.run_id}", load)
        key = replace(key, kernels=compute.kernels)
        return cls(directory, name, key, _plain(comp.type_signature.result), cohort, compute)

    @property
    def engine(self) -> Engine:
        return cached_engine(self.engine_key)

    @property
    def modules(self) -> set[str]:
        """The modules that define the user's own ops."""
        keys = [self.engine_key, *([self.keeping.first] if self.keeping else [])]
        return {home_of(op) for key in keys for op in key.extension_ops}

    @property
    def grouping(self) -> Grouping:
        return self.engine.grouping(self.compute.work_units)

    def working(self, number: int, detail: str = "") -> contextlib.AbstractContextManager[None]:
        """Returns a context for a step on a worker, which adds the round to any error's message."""
        place = f"Round {number}" if self.advances else f"Round {number}'s {self.name}"
        place = place + detail if number else ""
        return self.permit.working(place) if self.permit else reporting(place)

    def scope(self, number: int) -> Scope:
        return Scope(self.compute.seed, number, secret=self.compute.secret)

    def groups(self, number: int) -> list[Any]:
        self._check_store()
        return self.cohort.groups(self.scope(number), self.grouping)

    def broadcast(self, number: int) -> list[Any] | None:
        """Computes the broadcast from the state's file. Each worker does so, to avoid a side input.

        Returns None if the runner repeats a step of an old round, whose state has been pruned.
        """
        try:
            state = self._state(number)
        except FileNotFoundError:
            if number < max(self.directory.stored_states(), default=0):
                return None
            raise
        return self.engine.prepare(state, self.scope(number))

    def work(
        self,
        ticket: Ticket,
        groups: int,
        group: int,
        blocks: Iterable[Block],
        broadcast: Sequence[Any],
    ) -> Tally:
        """Computes one group of clients, and writes their states or records, if they have any."""
        number, keeping = ticket.round, self.keeping
        work = functools.partial(self.engine.work, blocks, broadcast, self.scope(number))
        states_of = functools.partial(keeping.read, self._reads(number)) if keeping else None
        if keeping and self.advances:
            with keeping.states.writing(number, group) as writer:
                tally = Tally.of(ticket, groups, group, work(states_of, writer).totals)
            return replace(tally, packs={group: writer.pack()})
        totals, records = work(states_of)
        if records:
            write_records(self.directory.records_folder(self.name, number), group, records)
        return Tally.of(ticket, groups, group, totals)

    def results(self, number: int, totals: Totals) -> list[Any]:
        return self.engine.finish(self._state(number), totals, self.scope(number))

    def finish(self, ticket: Ticket, tally: Tally) -> Ticket:
        """Runs the server's step, writes any new state, and returns the ticket with the metrics."""
        self._check_store()
        leaves, output, state = self.results(ticket.round, tally.total()), self.result, None
        if self.advances:
            assert isinstance(self.result, StructType)
            output = self.result[-1]
            at_server = self.result[0], output
            state, leaves = chunks(leaves, (len(leaf_types(part)) for part in at_server))
        metrics = named_leaves(output, leaves)
        if self.screen:
            metrics = self.screen(state, metrics)
        if self.validates:
            tested = (name for name in metrics if name.startswith("test/"))
            metrics = {VALIDATION + name.removeprefix("test/"): metrics[name] for name in tested}
        digest = ticket.state_sha256
        if state is not None:
            if self.permit:
                self.permit.check()
            if self.keeping:
                before = self.directory.read_state(ticket.round - 1)[-1]
                packs = [tally.packs[group] for group in range(tally.groups)]
                state.append(self.keeping.states.write_index(ticket.round, packs, before))
            digest = self.directory.write_state(ticket.round, state)
        return replace(ticket, state_sha256=digest, metrics={**ticket.metrics, **metrics})

    def _check_store(self) -> None:
        if isinstance(self.cohort, StoreCohort):
            check_unchanged(self.cohort.path, self.cohort.fingerprint)

    def _reads(self, number: int) -> int:
        """Returns the round whose state this stage reads in round `number`."""
        return number - 1 if self.advances else number

    def _state(self, number: int) -> list[Any]:
        """Returns the server's state, without any digest of the clients' states."""
        return _read_state(self.directory, self._reads(number))[: self.engine.server_arguments]


_last_read = threading.local()


def _read_state(directory: RunDirectory, number: int) -> list[Any]:
    """Reads a state, with a cache that serves one repeated read on the same thread.

    A round needs its state twice: for the broadcast, and for the server's step.
    """
    path = directory.state_file(number)
    version = files.version(path)
    key, state = vars(_last_read).pop("state", (None, None))
    if key != (path, version):
        state = directory.read_state(number)
        if version:
            _last_read.state = (path, version), state
    return list(state)


def named_leaves(whole: Type, leaves: Sequence[Any]) -> dict[str, Any]:
    """Returns the leaves as plain Python values, by paths such as `train/loss`."""
    names = (name or "output" for name in leaf_paths(whole))
    # The history already uses the names `round` and `seconds`.
    names = (f"output/{name}" if name in ("round", "seconds") else name for name in names)
    return {name: np.asarray(leaf).tolist() for name, leaf in zip(names, leaves, strict=True)}


def leaf_paths(whole: Type, prefix: str = "") -> Iterator[str]:
    whole = getattr(whole, "member", getattr(whole, "element", whole))
    if not isinstance(whole, StructType):
        yield from [prefix] if len(leaf_types(whole)) == 1 else leaf_paths(whole, prefix)
        return
    for position, (name, member) in enumerate(whole.fields):
        yield from leaf_paths(member, f"{prefix}/{name or position}".removeprefix("/"))


def _plain(whole: Type) -> Type:
    """Returns the type without the user's container classes, which workers may not have."""
    if isinstance(whole, StructType):
        return StructType([(name, _plain(member)) for name, member in whole.fields])
    return _plain(whole.member) if isinstance(whole, FederatedType) else whole
