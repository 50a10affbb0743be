"""A round inside a user's own pipeline."""

import contextlib
import functools
import operator
from collections.abc import Iterable, Iterator
from typing import Any

import apache_beam as beam

from beamfed.errors import InputError
from beamfed.federated import values
from beamfed.federated.computation import Computation
from beamfed.federated.rounds import round_types
from beamfed.graph.scope import Scope
from beamfed.rounds.cohorts import Block
from beamfed.rounds.engine import EngineKey, cached_engine
from beamfed.rounds.tally import ExactSum, Totals
from beamfed.rounds.threads import single_threaded_blas
from beamfed.runners.failures import located


class RunRound(beam.PTransform):
    """A Beam transform that runs one round over a PCollection of (client id, data set) pairs.

    Its output is a PCollection with a single (state, output) pair. Every client takes part, and the
    input must be bounded and in the global window. Clients arrive in no fixed order, so float sums
    are computed exactly, and the `merge` of a `federated_aggregate` must be commutative.

    Args:
        comp: The round, a federated computation from (state, data) to (state, output).
        state: The server's state, as a value or as a PCollection of one value.
        seed: The seed of the random numbers.
        number: The round's number. Each number gives different random numbers.
    """

    def __init__(self, comp: Computation, state: Any, *, seed: int = 0, number: int = 1) -> None:
        super().__init__()
        self._round = _Round(comp, Scope(seed, number))
        self._state = state

    def expand(self, clients: Any) -> Any:
        """Applies the round to the clients. Beam calls this method."""
        if (
            not isinstance(clients.windowing.windowfn, beam.window.GlobalWindows)
            or not clients.is_bounded
        ):
            raise InputError(
                "RunRound takes a bounded PCollection in the global window, since a round is over "
                "all of its clients. Apply beam.WindowInto(beam.window.GlobalWindows()) first."
            )
        state = self._state
        if not isinstance(state, beam.PCollection):
            self._round.state_leaves(state)
            state = clients.pipeline | "State" >> beam.Create([state])
        state = beam.pvalue.AsSingleton(state)
        totals = (
            clients
            | "ClientWork" >> beam.ParDo(_ClientWork(self._round), state)
            | "Aggregate" >> beam.CombineGlobally(_Merge(self._round)).without_defaults()
        )
        # The server's step starts from its own Impulse, so that it runs even with no clients.
        return (
            clients.pipeline
            | "Server" >> beam.Impulse()
            | "Update" >> beam.Map(self._round.update, state, beam.pvalue.AsList(totals))
        )


class _Round:
    """The steps of the round. Each worker unpickles this object, and compiles the round once."""

    def __init__(self, comp: Computation, scope: Scope) -> None:
        self._comp, self._scope, self._types = comp, scope, round_types(comp)
        self._key = EngineKey.of(comp, "numpy", comp.name, lambda: comp)
        cached_engine(self._key)  # refuses a round that cannot be split, before the pipeline runs

    def state_leaves(self, state: Any) -> list[Any]:
        return values.to_leaves(state, self._types.state)

    def broadcast(self, state: Any) -> list[Any]:
        with self._computing(", at the server"):
            return cached_engine(self._key).prepare(self.state_leaves(state), self._scope)

    def work(self, element: Any, broadcast: list[Any]) -> Totals:
        engine = cached_engine(self._key)
        with self._computing():
            if not isinstance(element, tuple) or len(element) != 2:
                raise TypeError("each element must be a pair: a client's id and its data set")
        client = str(element[0])
        with self._computing(f": client {client!r}"):
            data = values.to_leaves(element[1], self._types.data)
        with self._computing():
            block = Block([client], [[leaf] for leaf in data], stacked=False)
            totals = engine.work([block], broadcast, self._scope).totals
        return [
            [ExactSum.of(x) if each.reducer == "sum" and x.dtype.kind == "f" else x for x in total]
            for each, total in zip(engine.split.aggregations, totals, strict=True)
        ]

    def merge(self, left: Totals, right: Totals) -> Totals:
        engine = cached_engine(self._key)
        parts = zip(engine.split.aggregations, engine.mergers, left, right, strict=True)
        with self._computing():
            return [
                list(map(operator.add, a, b)) if each.reducer == "sum" else merge(*a, *b)
                for each, merge, a, b in parts
            ]

    def update(self, _impulse: bytes, state: Any, merged: list[Totals]) -> tuple[Any, ...]:
        engine = cached_engine(self._key)
        totals = merged[0] if merged else engine.work([], [], self._scope).totals
        totals = [[x.rounded() if isinstance(x, ExactSum) else x for x in row] for row in totals]
        with self._computing(", at the server"):
            results = engine.finish(self.state_leaves(state), totals, self._scope)
        return tuple(values.from_leaves(self._comp.type_signature.result, iter(results)))

    @contextlib.contextmanager
    def _computing(self, where: str = "") -> Iterator[None]:
        with located(f"Round {self._scope.round}{where}"), single_threaded_blas():
            yield


class _ClientWork(beam.DoFn):
    def __init__(self, one_round: _Round) -> None:
        self._round = one_round

    def start_bundle(self) -> None:
        self._broadcast: list[Any] | None = None

    def process(self, element: Any, state: Any) -> Iterator[Totals]:
        if self._broadcast is None:
            self._broadcast = self._round.broadcast(state)
        yield self._round.work(element, self._broadcast)


class _Merge(beam.CombineFn):
    def __init__(self, one_round: _Round) -> None:
        self._round = one_round

    def create_accumulator(self) -> Totals | None:
        return None

    def add_input(self, left: Totals | None, right: Totals | None) -> Totals | None:
        if left is None or right is None:
            return right if left is None else left
        return self._round.merge(left, right)

    def merge_accumulators(self, totals: Iterable[Totals | None]) -> Totals | None:
        return functools.reduce(self.add_input, totals, None)

    def extract_output(self, totals: Totals | None) -> Totals | None:
        return totals
