"""The engine: a computation that is split and compiled for the steps of a round, without Beam."""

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

# The limit on the size of all groups' totals together, since they may arrive unmerged.
TALLY_BYTES = 1 << 30
_SMALL_TOTALS_BYTES = 1 << 20


# Yields the leaves of each given client's state. A computation takes those before the data.
StatesOf = Callable[[Sequence[str]], Iterator[Sequence[Any]]]


class Sink(Protocol):
    def append(self, record: Record, /) -> None: ...


class Work(NamedTuple):
    totals: Totals
    records: Any  # one for each client, if the computation has results at the clients


class Engine:
    """Runs the parts of a split computation: `prepare`, `work`, `merge` and `finish`."""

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
        """Returns how to group a cohort.

        By default, work that can be batched gets fewer groups, so that each fills a batch.
        """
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
        """Returns the broadcast, which is computed from the server's arguments."""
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
        """Runs one group's clients in order, and returns their totals and records.

        The records are appended to `records` if it is given, and otherwise to a new list.
        """
        # The C kernels copy a read-only array themselves, without holding Python's lock.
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
        """Returns the server's results, from its arguments and the totals of the whole cohort."""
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
        """Runs several clients as one batch, and returns False if an op failed.

        The caller then runs them one at a time, so that an error can name its client.
        """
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
        """Stores the new totals from the results of `Reducing`, and returns the other results."""
        rest = iter(results)
        for i in self._reducing:
            done.totals[i] = list(itertools.islice(rest, len(done.totals[i])))
        return list(rest)

    def _add(self, done: Work, client: str, others: Sequence[Any]) -> None:
        """Accumulates a client's uploads that `Reducing` does not handle, and keeps its record."""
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
    """The key of an engine in the cache that all the rounds in a process share."""

    fingerprint: str
    backend: str
    extension_ops: tuple[OpDef, ...]  # unpickling them registers them on a worker
    # Identifies the run, because a fingerprint leaves out source lines and frozen weights.
    origin: str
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
    """Returns the total size of these types, or None unless all are tensors of a known size."""
    tensors = [t for t in leaves if isinstance(t, TensorType) and t.size is not None]
    known = len(tensors) == len(leaves)
    return sum((t.size or 0) * t.dtype.itemsize for t in tensors) if known else None


def _padded(items: Sequence[Any], more: int) -> list[Any]:
    return [*items, *[items[-1]] * more]


def _read_only(leaf: Any) -> Any:
    return leaf if isinstance(leaf, list) else np.broadcast_to(leaf, np.shape(leaf))


def _contiguous(totals: Totals) -> Totals:
    """Returns the totals in C order.

    An array's layout decides the order of later sums, so it must not depend on whether a runner
    happened to copy the array.
    """
    return [
        [x if isinstance(x, list) else np.asarray(x, order="C") for x in total] for total in totals
    ]
