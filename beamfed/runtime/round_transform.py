"""A round inside a user's own pipeline."""

import functools
from collections.abc import Iterable, Iterator
from typing import Any

import apache_beam as beam

from beamfed.federated import values
from beamfed.federated.computation import Computation
from beamfed.federated.rounds import round_types
from beamfed.graph.scope import Scope
from beamfed.runners import reporting
from beamfed.runtime.cohorts import Block
from beamfed.runtime.engine import Engine
from beamfed.runtime.tally import ExactSum, Totals
from beamfed.runtime.transforms import single_threaded_blas


class RunRound(beam.PTransform):
    """From a PCollection of (client id, data set) pairs to one of a single (state, output) pair.

    `state` is a value, or a PCollection of one. Every client takes part, and the input is in the
    global window. Float sums are exact here, since the clients come in no fixed order. `seed`
    and `number`, the round's, key the random numbers.
    """

    def __init__(self, comp: Computation, state: Any, *, seed: int = 0, number: int = 1) -> None:
        super().__init__()
        self._round = _Round(comp, Scope(seed, number))
        self._state = state

    def expand(self, clients: Any) -> Any:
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
        # From an Impulse of its own, the server's step runs even when there are no clients.
        return (
            clients.pipeline
            | "Server" >> beam.Impulse()
            | "Update" >> beam.Map(_update, self._round, state, beam.pvalue.AsList(totals))
        )


class _Round:
    def __init__(self, comp: Computation, scope: Scope) -> None:
        self.comp, self.scope = comp, scope
        self.place = f"Round {scope.round}"
        round_types(comp)
        _engine(comp)

    def state_leaves(self, state: Any) -> list[Any]:
        return values.to_leaves(state, round_types(self.comp).state)

    def merge(self, left: Totals, right: Totals) -> Totals:
        engine = _engine(self.comp)
        pairs = enumerate(zip(engine.split.aggregations, left, right, strict=True))
        return [
            [x + y for x, y in zip(a, b, strict=True)]
            if each.reducer == "sum"
            else engine.mergers[i](*a, *b)
            for i, (each, a, b) in pairs
        ]


@functools.lru_cache(maxsize=8)
def _engine(comp: Computation) -> Engine:
    return Engine(comp.function)


class _ClientWork(beam.DoFn):
    def __init__(self, one_round: _Round) -> None:
        self._round = one_round

    def start_bundle(self) -> None:
        self._broadcast: list[Any] | None = None

    def process(self, element: tuple[Any, Any], state: Any) -> Iterator[Totals]:
        engine, scope = _engine(self._round.comp), self._round.scope
        with reporting(self._round.place):
            if not isinstance(element, tuple) or len(element) != 2:
                raise TypeError("each element must be a pair: a client's id and its data set")
            if self._broadcast is None:
                single_threaded_blas()
                self._broadcast = engine.prepare(self._round.state_leaves(state), scope)
        client = str(element[0])
        with reporting(f"{self._round.place}: client {client!r}"):
            data = values.to_leaves(element[1], round_types(self._round.comp).data)
        with reporting(self._round.place):
            totals = engine.work(
                [Block([client], [[leaf] for leaf in data], False)], self._broadcast, scope
            )
        yield [
            [ExactSum.of(x) if each.reducer == "sum" and x.dtype.kind == "f" else x for x in total]
            for each, total in zip(engine.split.aggregations, totals, strict=True)
        ]


class _Merge(beam.CombineFn):
    def __init__(self, one_round: _Round) -> None:
        self._round = one_round

    def create_accumulator(self) -> Totals | None:
        return None

    def add_input(self, left: Totals | None, right: Totals | None) -> Totals | None:
        if left is None or right is None:
            return right if left is None else left
        with reporting(self._round.place):
            return self._round.merge(left, right)

    def merge_accumulators(self, totals: Iterable[Totals | None]) -> Totals | None:
        return functools.reduce(self.add_input, totals, None)

    def extract_output(self, totals: Totals | None) -> Totals | None:
        return totals


def _update(_impulse: bytes, one_round: _Round, state: Any, found: list[Totals]) -> Any:
    engine, scope = _engine(one_round.comp), one_round.scope
    with reporting(f"{one_round.place}, at the server"):
        single_threaded_blas()
        totals = next(iter(found), None) or engine.work([], [], scope)
        totals = [
            [x.rounded() if isinstance(x, ExactSum) else x for x in total] for total in totals
        ]
        results = engine.finish(one_round.state_leaves(state), totals, scope)
        return tuple(values.from_leaves(one_round.comp.type_signature.result, iter(results)))
