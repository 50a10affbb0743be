"""A stage as Beam transforms: sample, client work in a ParDo, and CombineGlobally.

The shape is the same for every computation, and has no side inputs.
"""

import collections
import contextlib
import functools
import pickle
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_EXCEPTION, CancelledError, Future, wait
from dataclasses import dataclass
from typing import Any

import apache_beam as beam
from apache_beam.transforms.window import GlobalWindows

from beamfed.rounds.cohorts import Block
from beamfed.rounds.stages import Stage, Ticket
from beamfed.rounds.tally import Tally
from beamfed.rounds.threads import single_threaded_blas, thread_pool, usable_cores
from beamfed.runners import handing

COUNTERS = "beamfed"  # the namespace of our Beam counters
StageOf = Callable[[Ticket], Stage | None]
_PILED_GROUPS = 8
_Counts = collections.Counter[str]


@dataclass(frozen=True)
class _Group:
    ticket: Ticket
    index: int
    count: int
    members: Any


class _TallyCoder(beam.coders.Coder):
    """A coder that reports a tally's size without encoding it.

    Beam samples the sizes of elements, and would otherwise pickle a whole model for each sample.
    """

    def encode(self, tally: Tally) -> bytes:
        return handing.token_for(tally) or pickle.dumps(tally, pickle.HIGHEST_PROTOCOL)

    def decode(self, encoded: bytes) -> Any:
        return handing.take(encoded) or pickle.loads(encoded)

    def estimate_size(self, tally: Tally) -> int:
        return tally.nbytes

    def to_type_hint(self) -> type:
        return Tally


beam.coders.registry.register_coder(Tally, _TallyCoder)


class Aggregate(beam.PTransform):
    """Samples a cohort for each ticket, runs its clients, and gives one `Tally` of their totals.

    If `stage_of` returns None for the ticket, the tally has only the ticket, and no totals.
    """

    def __init__(self, stage_of: StageOf, distributed: bool) -> None:
        super().__init__()
        self._stage_of, self._distributed = stage_of, distributed

    def expand(self, tickets: Any) -> Any:
        groups = tickets | "SampleCohort" >> beam.FlatMap(_sample, self._stage_of)
        if self._distributed:
            groups |= "DistributeGroups" >> beam.Reshuffle()
        return (
            groups
            | "ClientWork" >> beam.ParDo(_ClientWork(self._stage_of, self._distributed))
            | "Aggregate" >> beam.CombineGlobally(_MergeTallies(self._stage_of)).without_defaults()
        )


def _sample(ticket: Ticket, stage_of: Any) -> list[_Group]:
    if (stage := stage_of(ticket)) is None:
        return [_Group(ticket, 0, 1, None)]
    with stage.working(ticket.round):
        groups = stage.groups(ticket.round)
        return [_Group(ticket, i, len(groups), members) for i, members in enumerate(groups)]


class _ClientWork(beam.DoFn):
    """Runs groups on a pool of threads, few at a time, and emits their tallies in order."""

    def __init__(self, stage_of: StageOf, distributed: bool) -> None:
        self._stage_of, self._distributed = stage_of, distributed

    def start_bundle(self) -> None:
        self._running: collections.deque[Future[tuple[Tally, _Counts]]] = collections.deque()
        self._abandoned, self._piles_up = threading.Event(), False
        self._broadcast: tuple[int, list[Any] | None] = -1, None

    def process(self, group: _Group) -> Iterator[Tally]:
        stage, number = self._stage_of(group.ticket), group.ticket.round
        if stage and self._broadcast[0] != number:
            with stage.working(number), single_threaded_blas():
                self._broadcast = number, stage.broadcast(number)
        if stage is None or (broadcast := self._broadcast[1]) is None:
            yield Tally(group.ticket)
        else:  # Beam 2.70 warns of a `return` in this method
            yield from self._submit(stage, group, broadcast)

    def _submit(self, stage: Stage, group: _Group, broadcast: list[Any]) -> Iterator[Tally]:
        # A cluster's workers each take a core; the DirectRunner has one worker for all of them.
        threads = stage.compute.threads or (1 if self._distributed else usable_cores())
        with stage.working(group.ticket.round):
            blocks = _until(self._abandoned, stage.cohort.blocks(group.members))
        self._running.append(
            thread_pool(threads).submit(self._work, stage, group, blocks, broadcast)
        )
        # Small totals may wait in the queue, so that this thread need not wake for each one.
        self._piles_up = stage.engine.has_small_totals
        most = threads + max(stage.cohort.groups_ahead, _PILED_GROUPS if self._piles_up else 0)
        while len(self._running) > most or (self._running and self._running[0].done()):
            yield self._oldest()

    def finish_bundle(self) -> Iterator[Any]:
        if self._piles_up:
            with self._abandoning():
                wait(self._running, return_when=FIRST_EXCEPTION)
        while self._running:
            yield GlobalWindows.windowed_value(self._oldest())
        self._broadcast = -1, None

    def _oldest(self) -> Tally:
        with self._abandoning():
            tally, counts = self._running.popleft().result()
        for name, count in counts.items():  # Beam counts only on the bundle's own thread
            _counter(name).inc(count)
        return tally

    @contextlib.contextmanager
    def _abandoning(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self._abandoned.set()  # the other threads stop at their next block
            raise

    def _work(
        self, stage: Stage, group: _Group, blocks: Iterable[Block], broadcast: list[Any]
    ) -> tuple[Tally, _Counts]:
        number, counts = group.ticket.round, _Counts()
        with stage.working(number), single_threaded_blas():
            if not stage.is_private:  # a counter has no noise
                side = "validation_" if stage.validates else "test_"
                blocks = _counted(blocks, counts, side if stage.name == "evaluate" else "")
            return stage.work(group.ticket, group.count, group.index, blocks, broadcast), counts


@functools.cache
def _counter(name: str) -> Any:
    return beam.metrics.Metrics.counter(COUNTERS, name)


def _until(abandoned: threading.Event, blocks: Iterable[Block]) -> Iterator[Block]:
    """Yields blocks until the bundle fails. It then raises, so that no partial group is written."""
    for block in blocks:
        if abandoned.is_set():
            raise CancelledError
        yield block


def _counted(blocks: Iterable[Block], counts: _Counts, prefix: str) -> Iterator[Block]:
    for block in blocks:
        counts[f"{prefix}clients"] += len(block.ids)
        counts[f"{prefix}examples"] += block.examples
        counts["bytes_read"] += block.bytes_read
        yield block


@beam.typehints.with_input_types(Tally)
@beam.typehints.with_output_types(Tally)
class _MergeTallies(beam.CombineFn):
    def __init__(self, stage_of: StageOf) -> None:
        self._stage_of = stage_of

    def create_accumulator(self) -> Tally:
        return Tally()

    def add_input(self, tally: Tally, other: Tally) -> Tally:
        if not other.nodes:
            tally.ticket = tally.ticket or other.ticket
            return tally
        stage = self._stage_of(other.ticket)
        assert stage is not None
        with stage.working(other.ticket.round), single_threaded_blas():
            return tally.absorb(other, stage.engine.merge)

    def merge_accumulators(self, tallies: Iterable[Tally]) -> Tally:
        return functools.reduce(self.add_input, tallies, Tally())

    def extract_output(self, tally: Tally) -> Tally:
        return tally

    def get_accumulator_coder(self) -> _TallyCoder:
        return _TallyCoder()
