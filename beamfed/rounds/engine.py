"""A split computation, compiled: what each step of the pipeline computes. It knows no Beam."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np

from beamfed.backends import compile_function
from beamfed.backends.columns import narrowed
from beamfed.backends.failures import KernelError
from beamfed.backends.native import NUMPY_KERNELS, backend_with
from beamfed.backends.passes import simplify
from beamfed.federated.computation import Computation
from beamfed.federated.split import split
from beamfed.graph.definitions import OpDef
from beamfed.graph.function import Function, extension_ops
from beamfed.graph.scope import Scope, scoped
from beamfed.graph.types import TensorType, Type
from beamfed.rounds.cohorts import Block, Grouping
from beamfed.rounds.keyed import Record
from beamfed.rounds.reducing import Reducing, reduced_results
from beamfed.rounds.sharing import Sharing
from beamfed.rounds.tally import Totals, bytes_in

TALLY_BYTES = 1 << 30  # the most that all groups' totals may take, should they arrive unmerged
_SMALL_TOTALS_BYTES = 1 << 20


# The leaves of each of these clients' states, for a computation that takes them before their data.
StatesOf = Callable[[Sequence[str]], Iterator[Sequence[Any]]]


class Sink(Protocol):
    def append(self, record: Record, /) -> None: ...


class Work(NamedTuple):
    totals: Totals
    records: Any  # one for each client, if the computation has results at the clients


class Engine:
    def __init__(self, function: Function, backend: str = "numpy") -> None:
        self.split = split(function, keyed=True)
        self.server_arguments = len(self.split.prepare.parameters)
        self._prepare = compile_function(self.split.prepare)
        shared = len(self.split.prepare.results)
        columns = len(self.split.work.parameters) - shared
        work, self._join = narrowed(self.split.work, columns)
        work = simplify(work)
        own, reduced = len(work.parameters) - shared, reduced_results(self.split)
        self._work = Reducing(work, own, reduced, backend)
        # XLA needs fixed shapes, and the factors of shared weights grow with every step.
        can_share = backend != "xla" and all(isinstance(t, TensorType) for t in work.result_types)
        self._sharing = Sharing(work, own, reduced, backend) if can_share else None
        self._update = compile_function(self.split.update)
        each = self.split.aggregations
        self._zeros = [list(map(_read_only, a.zero())) for a in each]
        self._reducing = [i for i, a in enumerate(each) if a.reducer]
        self._copied_natively = set(self._reducing if backend == "native" else ())
        self._accumulators = {
            i: compile_function(a.accumulate, donate=range(a.width))
            for i, a in enumerate(each)
            if not a.reducer
        }
        self.mergers = [compile_function(a.merge) for a in each]
        self._reporters = [compile_function(a.report) for a in each]

    def grouping(self, work_units: int | None = None) -> Grouping:
        """By default, work that can be batched goes in fewer groups, so that each fills a batch."""
        if work_units:
            return Grouping(work_units, work_units)
        size = bytes_in(self._zeros) + self.growth_a_client
        most = int(np.clip(TALLY_BYTES // max(size, 1), 8, 1 << 16))
        return (
            Grouping(most, 8) if self._work_for(rows=1).batch_size(rows=1) > 1 else Grouping(most)
        )

    @functools.cached_property
    def has_small_totals(self) -> bool:
        return bytes_in(self._zeros) <= _SMALL_TOTALS_BYTES and not self.growth_a_client

    @functools.cached_property
    def growth_a_client(self) -> int:
        """The bytes that a client adds to accumulators that grow, such as a median's."""
        growing = (a for a in self.split.aggregations if _bytes_of(a.merge.result_types) is None)
        sent = (p.type for a in growing for p in a.accumulate.parameters[a.width :])
        return sum(_bytes_of([each]) or 0 for each in sent)

    def prepare(self, arguments: Sequence[Any], scope: Scope) -> list[Any]:
        with scoped(scope):
            return self._prepare(*arguments)

    def work(
        self,
        blocks: Iterable[Block],
        broadcast: Sequence[Any],
        scope: Scope,
        states_of: StatesOf | None = None,
        records: Sink | None = None,
    ) -> Work:
        """What one group's clients give, in order. Their records go to `records`, or to a list."""
        # The C kernels copy what is read-only by themselves, and without Python's lock.
        zeros = [
            zero if i in self._copied_natively else [np.array(leaf, order="C") for leaf in zero]
            for i, zero in enumerate(self._zeros)
        ]
        done = Work(zeros, [] if records is None else records)
        for block in blocks:
            rows = block.leaves[0].shape[1] if block.stacked and block.leaves else None
            work = self._work_for(rows)
            step = work.batch_size(rows) if rows is not None and len(block.ids) > 1 else 1
            states = states_of(block.ids) if states_of else itertools.repeat(())
            for start in range(0, len(block.ids), step):
                clients = range(start, min(start + step, len(block.ids)))
                own = list(itertools.islice(states, len(clients)))
                if len(clients) == 1 or not self._work_together(
                    work, done, block, clients, own, broadcast, scope
                ):
                    for client, state in zip(clients, own, strict=True):
                        self._work_alone(work, done, block, client, state, broadcast, scope)
        return Work(_contiguous(done.totals), done.records)

    def merge(self, left: Totals, right: Totals) -> Totals:
        return _contiguous([m(*a, *b) for m, a, b in zip(self.mergers, left, right, strict=True)])

    def finish(self, arguments: Sequence[Any], totals: Totals, scope: Scope) -> list[Any]:
        with scoped(scope):
            reports = [
                x
                for report, total in zip(self._reporters, totals, strict=True)
                for x in report(*total)
            ]
            return self._update(*arguments, *reports)

    def _work_alone(
        self,
        work: Reducing,
        done: Work,
        block: Block,
        at: int,
        state: Sequence[Any],
        broadcast: Sequence[Any],
        scope: Scope,
    ) -> None:
        client = block.ids[at]
        try:
            with scoped(scope.at(client)):
                data = self._join([*state, *(leaf[at] for leaf in block.leaves)])
                results = work.alone(self._reduced_totals(done), [*data, *broadcast])
                self._add(done, client, self._store_reduced(done, results))
        except KernelError as error:
            raise type(error)(f"client {client!r}, {error}") from error

    def _work_together(
        self,
        work: Reducing,
        done: Work,
        block: Block,
        clients: range,
        states: Sequence[Sequence[Any]],
        broadcast: Sequence[Any],
        scope: Scope,
    ) -> bool:
        """False if an op failed. Alone, each client then succeeds, or is named in the error."""
        chosen: Any = slice(clients.start, clients.stop)
        ids = [*block.ids[chosen]]
        if padding := work.sizes.padded(len(clients)) - len(clients):
            chosen, ids = _padded(clients, padding), _padded(ids, padding)
            states = _padded(states, padding)
        stacked = map(np.stack, zip(*states, strict=True))
        data = self._join([*stacked, *(leaf[chosen].swapaxes(0, 1) for leaf in block.leaves)])
        try:
            with scoped(scope.at(tuple(ids))):
                totals = self._reduced_totals(done)
                results = work.together(totals, len(clients), [*data, *broadcast])
        except KernelError:
            return False
        if others := self._store_reduced(done, results):
            for at, client in enumerate(ids[: len(clients)]):
                self._add(done, client, [stack[at, ...] for stack in others])
        return True

    def _reduced_totals(self, done: Work) -> list[Any]:
        return [total for i in self._reducing for total in done.totals[i]]

    def _store_reduced(self, done: Work, results: Sequence[Any]) -> list[Any]:
        """Takes the new totals from the start of what `Reducing` gave, and returns the rest."""
        rest = iter(results)
        for i in self._reducing:
            done.totals[i] = list(itertools.islice(rest, len(done.totals[i])))
        return list(rest)

    def _add(self, done: Work, client: str, others: Sequence[Any]) -> None:
        """Those of a client's results that `Reducing` leaves: other uploads, and its record."""
        rest = iter(others)
        for i, accumulate in self._accumulators.items():
            share = itertools.islice(rest, self.split.aggregations[i].uploads)
            done.totals[i] = accumulate(*done.totals[i], *share)
        if self.split.record_width:
            done.records.append(Record(client, list(map(np.array, rest))))

    def _work_for(self, rows: int | None) -> Reducing:
        if rows is None or self._sharing is None:
            return self._work
        return self._sharing.for_clients_of(rows) or self._work


@dataclass(frozen=True)
class EngineKey:
    """Names an engine in the cache that all of a process's rounds share."""

    fingerprint: str
    backend: str
    extension_ops: tuple[OpDef, ...]  # unpickling them registers them on a worker
    origin: str  # the run, since a fingerprint leaves out source lines and frozen weights
    load: Callable[[], Computation] = field(compare=False)
    kernels: str = NUMPY_KERNELS

    @classmethod
    def of(
        cls, comp: Computation, backend: str, origin: str, load: Callable[[], Computation]
    ) -> "EngineKey":
        return cls(comp.function.fingerprint, backend, extension_ops(comp.function), origin, load)


@functools.lru_cache(maxsize=8)
def cached_engine(key: EngineKey) -> Engine:
    return Engine(key.load().function, backend_with(key.kernels, key.backend))


def _bytes_of(leaves: Sequence[Type]) -> int | None:
    """None unless all are tensors of a known size."""
    tensors = [t for t in leaves if isinstance(t, TensorType) and t.size is not None]
    known = len(tensors) == len(leaves)
    return sum((t.size or 0) * t.dtype.itemsize for t in tensors) if known else None


def _padded(items: Sequence[Any], more: int) -> list[Any]:
    return [*items, *[items[-1]] * more]


def _read_only(leaf: Any) -> Any:
    return leaf if isinstance(leaf, list) else np.broadcast_to(leaf, np.shape(leaf))


def _contiguous(totals: Totals) -> Totals:
    """An array's layout orders later sums, and must not depend on whether a runner copied it."""
    return [
        [x if isinstance(x, list) else np.asarray(x, order="C") for x in total] for total in totals
    ]
