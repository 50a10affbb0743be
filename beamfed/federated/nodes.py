"""The four ops with placed types. Every intrinsic is made of them."""

from collections.abc import Sequence

from beamfed.graph.function import Function
from beamfed.graph.registry import register_op
from beamfed.graph.types import (
    CLIENTS,
    SERVER,
    FederatedType,
    Placement,
    StructType,
    Type,
    is_assignable,
)


def placement_of(leaf: Type) -> Placement | None:
    return leaf.placement if isinstance(leaf, FederatedType) else None


def member_of(leaf: Type) -> Type:
    return leaf.member if isinstance(leaf, FederatedType) else leaf


def _check_placed(values: Sequence[Type], *allowed: Placement | None) -> None:
    for value in values:
        if placement_of(value) not in allowed:
            raise TypeError(f"{value} must be {f'at {allowed[0]}' if allowed[0] else 'unplaced'}")


def _check_arguments(function: Function, arguments: Sequence[Type]) -> None:
    wanted, given = function.parameter_types, list(map(member_of, arguments))
    if len(wanted) != len(given) or not all(map(is_assignable, wanted, given)):
        raise TypeError(f"the function takes {StructType(wanted)}")


def _map_type(*values: Type, function: Function, placement: str) -> list[Type]:
    """Returns a map's result types. Unplaced inputs are allowed: they are captured values."""
    _check_placed(values, Placement(placement), None)
    _check_arguments(function, values)
    return [FederatedType(result, Placement(placement)) for result in function.result_types]


def _value_type(value: Type, *, placement: str) -> Type:
    return FederatedType(value, Placement(placement), all_equal=True)


def _broadcast_type(value: Type) -> Type:
    _check_placed([value], SERVER)
    return FederatedType(member_of(value), CLIENTS, all_equal=True)


def _aggregate_type(
    *operands: Type,
    name: str,
    accumulate: Function,
    merge: Function,
    report: Function,
    reducer: str = "",
    secure: bool = False,
) -> list[Type]:
    """Returns an aggregation's result types.

    The operands are the accumulator's first value, and then the clients' values. `reducer` is
    "sum", "min" or "max" if the functions do just that to each leaf, so that a runtime may reduce
    many clients at once.
    """
    width = len(report.parameters)
    _check_placed(operands[:width], None)
    _check_placed(operands[width:], CLIENTS)
    _check_arguments(accumulate, operands)
    _check_arguments(merge, [*accumulate.result_types, *merge.result_types])
    _check_arguments(report, merge.result_types)
    return [FederatedType(result, SERVER) for result in report.result_types]


MAP = register_op("FederatedMap", "values* -> results*", type_rule=_map_type, kernel=None)
VALUE = register_op("FederatedValue", "value -> result", type_rule=_value_type, kernel=None)
BROADCAST = register_op(
    "FederatedBroadcast", "value -> result", type_rule=_broadcast_type, kernel=None
)
AGGREGATE = register_op(
    "FederatedAggregate", "operands* -> results*", type_rule=_aggregate_type, kernel=None
)
