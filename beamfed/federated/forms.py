"""Converts a round to a `MapReduceForm` or a `DistributeAggregateForm`, and back."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from beamfed.federated import nodes
from beamfed.federated.aggregations import federated_aggregate
from beamfed.federated.computation import Computation, federated_computation
from beamfed.federated.placed import federated_broadcast, federated_map
from beamfed.federated.rounds import round_types
from beamfed.federated.split import chunks, split
from beamfed.graph.core import Value
from beamfed.graph.function import Function
from beamfed.graph.tracing import trace_flat
from beamfed.graph.types import (
    CLIENTS,
    SERVER,
    FederatedType,
    FunctionType,
    Placement,
    StructType,
    Type,
    leaf_types,
    type_at_clients,
    type_at_server,
)


@dataclass(frozen=True)
class MapReduceForm:
    """A round as seven computations with no placements. All its aggregations run as one.

    In their types, S is the server's state, C the broadcast, D a client's data, U its upload, A the
    accumulator, R the aggregate and X the round's output.
    """

    prepare: Computation  # S -> C
    work: Computation  # <D,C> -> U
    zero: Computation  # -> A
    accumulate: Computation  # <A,U> -> A
    merge: Computation  # <A,A> -> A
    report: Computation  # A -> R
    update: Computation  # <S,R> -> <S,X>


@dataclass(frozen=True)
class DistributeAggregateForm:
    """A round as five federated computations.

    Each aggregation keeps its name, and whether it is secure. The letters in the types are those of
    `MapReduceForm`.
    """

    server_prepare: Computation  # S@SERVER -> <C@SERVER,S@SERVER>
    server_to_client_broadcast: Computation  # C@SERVER -> C@CLIENTS
    client_work: Computation  # <{D}@CLIENTS,C@CLIENTS> -> {U}@CLIENTS
    client_to_server_aggregation: Computation  # <S@SERVER,{U}@CLIENTS> -> R@SERVER
    server_result: Computation  # <S@SERVER,R@SERVER> -> <S@SERVER,X@SERVER>


def get_map_reduce_form_for_computation(comp: Computation) -> MapReduceForm:
    """Splits a round into its `MapReduceForm`."""
    (state, data, output), parts = round_types(comp), split(comp.function)
    each = parts.aggregations
    sent, uploaded = _row(parts.prepare.result_types), _row(parts.work.result_types)
    total = _row([t for a in each for t in a.report.parameter_types])
    reported = _row([t for a in each for t in a.report.result_types])
    widths = [a.width for a in each]

    def side_by_side(name: str, *lengths: list[int]) -> Callable[..., list[Value]]:
        def function(*leaves: Value) -> list[Value]:
            pieces = chunks(leaves, [length for argument in lengths for length in argument])
            return [
                result
                for i, aggregation in enumerate(each)
                for result in getattr(aggregation, name).inline(
                    *(x for piece in pieces[i :: len(each)] for x in piece)
                )
            ]

        return function

    uploads, (of_state, of_data) = [a.uploads for a in each], _keywords(comp)
    return MapReduceForm(
        _part("prepare", parts.prepare.inline, state, sent, of_state),
        _part("work", parts.work.inline, _row([data, sent]), uploaded, of_data),
        _part("zero", side_by_side("zero"), None, total),
        _part(
            "accumulate",
            side_by_side("accumulate", widths, uploads),
            _row([total, uploaded]),
            total,
        ),
        _part("merge", side_by_side("merge", widths, widths), _row([total, total]), total),
        _part("report", side_by_side("report", widths), total, reported),
        _part("update", parts.update.inline, _row([state, reported]), _row([state, output])),
    )


def get_computation_for_map_reduce_form(form: MapReduceForm) -> Computation:
    """Returns the round that a `MapReduceForm` describes, as one federated computation."""
    data = form.work.type_signature.parameter
    assert isinstance(data, StructType)

    def one_round(state: Any, data: Any) -> Any:
        sent = federated_broadcast(federated_map(form.prepare, state))
        uploads = federated_map(form.work, (data, sent))
        reported = federated_aggregate(
            uploads, form.zero(), form.accumulate, form.merge, form.report
        )
        return tuple(federated_map(form.update, (state, reported)))

    state = type_at_server(form.prepare.type_signature.parameter)
    return _round(one_round, [state, type_at_clients(data[0])], form.prepare, form.work)


def get_distribute_aggregate_form_for_computation(comp: Computation) -> DistributeAggregateForm:
    """Splits a round into its `DistributeAggregateForm`."""
    (member, data, output), parts = round_types(comp), split(comp.function)
    state, kept = type_at_server(member), len(leaf_types(member))
    sent = type_at_server(_row(parts.prepare.result_types))
    received = FederatedType(sent.member, CLIENTS, all_equal=True)
    uploaded = type_at_clients(_row(parts.work.result_types))
    reported = type_at_server(_row([t for a in parts.aggregations for t in a.report.result_types]))

    def at(placement: Placement, function: Function) -> Callable[..., list[Value]]:
        return lambda *leaves: nodes.MAP(*leaves, function=function, placement=placement.value)

    def aggregate(*leaves: Value) -> list[Value]:
        results = []
        for aggregation, share in zip(parts.aggregations, parts.shares(leaves[kept:]), strict=True):
            attrs = dict(vars(aggregation))
            results += nodes.AGGREGATE(*attrs.pop("zero").inline(), *share, **attrs)
        return results

    prepare, (of_state, of_data) = at(SERVER, parts.prepare), _keywords(comp)
    return DistributeAggregateForm(
        _part(
            "server_prepare", lambda *s: [*prepare(*s), *s], state, _row([sent, state]), of_state
        ),
        _part(
            "server_to_client_broadcast", lambda *c: list(map(nodes.BROADCAST, c)), sent, received
        ),
        _part(
            "client_work",
            at(CLIENTS, parts.work),
            _row([type_at_clients(data), received]),
            uploaded,
            of_data,
        ),
        _part("client_to_server_aggregation", aggregate, _row([state, uploaded]), reported),
        _part(
            "server_result",
            at(SERVER, parts.update),
            _row([state, reported]),
            _row([state, type_at_server(output)]),
        ),
    )


def get_computation_for_distribute_aggregate_form(form: DistributeAggregateForm) -> Computation:
    """Returns the round that a `DistributeAggregateForm` describes, as one computation."""
    data = form.client_work.type_signature.parameter
    assert isinstance(data, StructType)

    def one_round(state: Any, data: Any) -> Any:
        sent, kept = form.server_prepare(state)
        uploads = form.client_work(data, form.server_to_client_broadcast(sent))
        return form.server_result(kept, form.client_to_server_aggregation(kept, uploads))

    types = [form.server_prepare.type_signature.parameter, data[0]]
    return _round(one_round, types, form.server_prepare, form.client_work)


def _round(
    function: Callable[[Any, Any], Any], types: Sequence[Any], *first_users: Computation
) -> Computation:
    """Traces a round, naming its state and data as the first parts that use them do."""
    traced: Computation = federated_computation(function, *types)
    names = [next(iter(part.keywords), None) for part in first_users]
    parameter = StructType(list(zip(names, types, strict=True)))
    return Computation(
        traced.function, FunctionType(parameter, traced.type_signature.result), "round"
    )


def _row(types: Sequence[Type]) -> StructType:
    return StructType(types, tuple)


def _part(
    name: str,
    function: Callable[..., Sequence[Value]],
    parameter: Type | None,
    result: Type,
    keywords: Sequence[str] = (),
) -> Computation:
    traced = trace_flat(function, leaf_types(parameter))
    return Computation(traced, FunctionType(parameter, result), name, keywords)


def _keywords(comp: Computation) -> tuple[Sequence[str], Sequence[str]]:
    """Returns the round's parameter names, for the parts that take the state and the data."""
    if len(comp.keywords) != 2:
        return (), ()
    return comp.keywords[:1], (comp.keywords[1], "broadcast")
