"""The intrinsics that bring the clients' values to the server."""

from collections.abc import Callable
from typing import Any

import numpy as np

from beamfed.federated import nodes
from beamfed.federated.computation import Computation, spread
from beamfed.federated.placed import (
    Placed,
    federated_broadcast,
    federated_map,
    federated_zip,
    has_placed,
    placed_at,
)
from beamfed.graph import ops, tracing, tree
from beamfed.graph.core import Value
from beamfed.graph.locations import at_user_line
from beamfed.graph.ops import rules
from beamfed.graph.ops.loops import STACK, UNSTACK, settled_carry
from beamfed.graph.ops.reductions import extreme
from beamfed.graph.types import (
    CLIENTS,
    SERVER,
    FederatedType,
    StructType,
    TensorType,
    Type,
    leaf_types,
    tensor_within,
)

# Floats with up to this many elements are summed in float64. So statistics gain precision, while a
# model's weights keep their dtype.
_WIDE_FLOATS_UP_TO = 1024
_INT64_MAX = np.iinfo(np.int64).max


def federated_aggregate(
    value: Any,
    zero: Any,
    accumulate: Callable[[Any, Any], Any],
    merge: Callable[[Any, Any], Any],
    report: Callable[[Any], Any],
) -> Any:
    """Aggregates the clients' values at the server, with functions of your own.

    With no clients, the result is `report(zero)`. To use a value from the server, broadcast it and
    zip it with `value`.

    Args:
        value: A value at the clients.
        zero: The unplaced accumulator that each group of clients starts from.
        accumulate: A function of an accumulator and one client's value, which returns the new
            accumulator.
        merge: A function that combines two accumulators. It must be associative, with `zero` as its
            identity.
        report: A function from the final accumulator to the result.
    """
    placed = placed_at(value, CLIENTS, "federated_aggregate")
    return _aggregate("federated_aggregate", placed, zero, accumulate, merge, report)


def _aggregate(
    name: str,
    placed: Placed,
    zero: Any,
    accumulate: Callable[[Any, Any], Any],
    merge: Callable[[Any, Any], Any],
    report: Callable[[Any], Any],
    **attrs: Any,
) -> Placed:
    if has_placed(zero):
        raise TypeError(at_user_line(f"The zero must be unplaced, not {tracing.type_of(zero)}."))
    total = _accumulator_type(accumulate, zero, placed.type_signature.member)

    def returning_total(function: Callable[..., Any], what: str) -> Callable[..., Any]:
        return lambda a, b: tracing.flatten_as(function(a, b), total, f"The result of {what}")

    parts = {
        "accumulate": tracing.trace(
            returning_total(accumulate, "accumulate"), total, placed.type_signature.member
        ),
        "merge": tracing.trace(returning_total(merge, "merge"), total, total),
        "report": tracing.trace(lambda value: spread(report, value), total),
    }
    for part, traced in parts.items():
        if traced.captures:
            outer = traced.captures[0].type
            advice = "Broadcast it, and zip it with the clients' values."
            raise TypeError(at_user_line(f"{part} cannot use the outer value {outer}. {advice}"))
    functions = {part: traced.function for part, traced in parts.items()}
    start = tracing.flatten_as(zero, total, "The zero")
    results = nodes.AGGREGATE(*start, *placed._outputs, name=name, **functions, **attrs)
    return Placed(FederatedType(parts["report"].result, SERVER), results)


def _accumulator_type(accumulate: Callable[[Any, Any], Any], zero: Any, member: Type) -> Type:
    if not isinstance(accumulate, Computation):
        zero = tree.map_structure(_growing, zero)
        return settled_carry(lambda total, x: (accumulate(total, x), ()), zero, member)[0]
    declared = accumulate.type_signature.parameter
    if not isinstance(declared, StructType) or len(declared) != 2:
        takes = f"accumulate takes the accumulator and {member}"
        raise TypeError(at_user_line(f"{takes}, but is {accumulate.type_signature}."))
    return declared[0]


def _growing(leaf: Value) -> Value:
    """Gives an empty array an unknown length, since the accumulator is going to grow from it."""
    if isinstance(leaf, np.ndarray) and leaf.shape[:1] == (0,):
        return STACK(UNSTACK(leaf), element=TensorType(leaf.dtype, leaf.shape[1:]))
    return leaf


def _tensors(placed: Placed, kinds: str, intrinsic: str) -> list[TensorType]:
    """Returns the member's leaves, which must be tensors of these kinds and of known shape."""
    found = []
    for leaf in leaf_types(placed.type_signature.member):
        if not isinstance(leaf, TensorType) or leaf.dtype.kind not in kinds or leaf.size is None:
            wanted = {rules.FLOAT: "floats", rules.INTEGER: "integers"}.get(kinds, "numbers")
            raise TypeError(
                at_user_line(
                    f"{intrinsic} takes {wanted} of a known shape, not {placed.type_signature}."
                )
            )
        found.append(leaf)
    return found


def _leafwise(
    name: str,
    placed: Placed,
    zero: list[Value],
    combine: Callable[[Value, Value], Value],
    report: Callable[[Value, TensorType], Value],
    **attrs: Any,
) -> Placed:
    member = placed.type_signature.member

    def merge(totals: list[Value], values: Any) -> list[Value]:
        return [
            combine(a, ops.cast(x, a.dtype))
            for a, x in zip(totals, tree.leaves(values), strict=True)
        ]

    def finish(totals: list[Value]) -> Any:
        return tracing.wrap(member, map(report, totals, map(tensor_within, leaf_types(member))))

    return _aggregate(name, placed, zero, merge, merge, finish, **attrs)


def _zeros(leaf: TensorType) -> Value:
    dtype: Any = leaf.dtype
    if dtype.kind != "f":
        dtype = dtype if dtype.itemsize == 8 else np.int64
    elif (leaf.size or 0) <= _WIDE_FLOATS_UP_TO:
        dtype = np.float64
    return ops.zeros(leaf.shape, dtype)


def _narrowed(total: Value, leaf: TensorType) -> Value:
    result = ops.cast(total, leaf.dtype)
    if leaf.dtype.kind == "f" or total.dtype == leaf.dtype:
        return result
    fits = ops.equal(ops.cast(result, total.dtype), total)
    return ops.check(result, fits, f"a sum does not fit in {leaf.dtype}; cast the values to int64")


def _sum(name: str, placed: Placed, kinds: str = rules.NUMBER) -> Placed:
    zero = [_zeros(leaf) for leaf in _tensors(placed, kinds, name)]
    return _leafwise(name, placed, zero, ops.add, _narrowed, reducer="sum")


def federated_sum(value: Any) -> Any:
    """Returns the sum of the clients' values at the server, or zero if there are no clients.

    It is an error if a sum of integers narrower than 64 bits overflows.
    """
    return _sum("federated_sum", placed_at(value, CLIENTS, "federated_sum"))


def federated_mean(value: Any, weight: Any = None) -> Any:
    """Returns the mean of the clients' floats at the server.

    `weight` is an optional scalar at each client. The mean is zero if there are no clients, or if
    the weights sum to zero.
    """
    placed = placed_at(value, CLIENTS, "federated_mean")
    _tensors(placed, rules.FLOAT, "federated_mean")
    if weight is None:
        terms = federated_map(lambda x: (x, np.int64(1)), placed)
    else:
        weights = placed_at(weight, CLIENTS, "federated_mean's weight")
        member = weights.type_signature.member
        if (
            not isinstance(member, TensorType)
            or member.shape != ()
            or member.dtype.kind not in "iuf"
        ):
            raise TypeError(
                at_user_line(f"A weight is a scalar number, not {weights.type_signature}.")
            )
        terms = federated_map(_weighted, (placed, weights))
    return federated_map(_divided, _sum("federated_mean", terms))


def _weighted(value: Any, weight: Value) -> tuple[Any, Value]:
    scaled = tree.map_structure(lambda x: x * ops.cast(weight, x.dtype), value)
    return scaled, ops.cast(weight, np.float64)


def _divided(total: Any, weight: Value) -> Any:
    divisor = ops.where(weight == 0, np.inf, ops.cast(weight, np.float64))
    return tree.map_structure(lambda x: x / ops.cast(divisor, x.dtype), total)


def _extremum(value: Any, reducer: str, combine: Callable[[Value, Value], Value]) -> Placed:
    name = f"federated_{reducer}"
    placed = placed_at(value, CLIENTS, name)
    leaves = _tensors(placed, rules.NUMBER, name)
    zero = [ops.full(leaf.shape, extreme(leaf.dtype, highest=reducer == "min")) for leaf in leaves]
    return _leafwise(name, placed, zero, combine, lambda total, _: total, reducer=reducer)


def federated_min(value: Any) -> Any:
    """Returns the element-wise minimum over clients. With none, it is the dtype's highest value."""
    return _extremum(value, "min", ops.minimum)


def federated_max(value: Any) -> Any:
    """Returns the element-wise maximum over clients. With none, it is the dtype's lowest value."""
    return _extremum(value, "max", ops.maximum)


def federated_secure_sum(value: Any, max_input: Any) -> Any:
    """Returns the exact sum of the clients' integers, each of which must be in [0, max_input].

    Like the other secure sums, it simulates the protocol's result and not its secrecy. `max_input`
    is one integer or a structure like the value, and may be placed at the server.
    """
    return _bounded_sum("federated_secure_sum", value, max_input, lambda bound: bound)


def federated_secure_sum_bitwidth(value: Any, bitwidth: Any) -> Any:
    """Returns the exact sum of the clients' integers, each in [0, 2**bitwidth - 1].

    `bitwidth` limits each input, and not the sum.
    """

    def highest(bits: Value) -> Value:
        bits = ops.check(bits, bits >= 0, "a bitwidth is negative")
        return _INT64_MAX >> (63 - ops.minimum(bits, 63))

    return _bounded_sum("federated_secure_sum_bitwidth", value, bitwidth, highest)


def _bounded_sum(name: str, value: Any, bound: Any, highest: Callable[[Value], Value]) -> Placed:
    placed = placed_at(value, CLIENTS, name)
    leaves = _tensors(placed, rules.INTEGER, name)

    def checked(x: Value, limit: Value) -> Value:
        wide = ops.cast(x, np.int64)
        return ops.check(
            x, (wide >= 0) & (wide <= highest(limit)), f"an input of {name} is out of its range"
        )

    def add(a: Value, b: Value) -> Value:
        return ops.check(a + b, a + b >= 0, f"the total of {name} does not fit in int64")

    inputs = _with_bounds(checked, placed, bound, name)
    zero = [ops.zeros(leaf.shape, np.int64) for leaf in leaves]
    # Narrower inputs cannot overflow an int64, so they need no check as they are added.
    if all(leaf.dtype.itemsize < 8 for leaf in leaves):
        return _leafwise(name, inputs, zero, ops.add, _narrowed, reducer="sum", secure=True)
    return _leafwise(name, inputs, zero, add, _narrowed, secure=True)


def federated_secure_modular_sum(value: Any, modulus: Any) -> Any:
    """Returns the sum of the clients' integers modulo a positive `modulus`, in [0, modulus - 1]."""
    name = "federated_secure_modular_sum"
    placed = placed_at(value, CLIENTS, name)
    leaves = _tensors(placed, rules.INTEGER, name)

    def reduced(x: Value, m: Value) -> tuple[Value, Value]:
        m = ops.check(m, m > 0, f"the modulus of {name} must be positive")
        divisor = ops.cast(m, np.uint64 if x.dtype == np.uint64 else np.int64)
        return ops.cast(x % divisor, np.uint64), ops.broadcast_to(ops.cast(m, np.uint64), x.shape)

    # The accumulator learns the modulus from the inputs, as it may come from the server's state.
    def add(totals: list[Any], values: Any) -> list[Any]:
        flat = tree.leaves(values)
        pairs = zip(totals, flat[::2], flat[1::2], strict=True)
        return [((a + b) % ops.maximum(m, n), ops.maximum(m, n)) for (a, m), b, n in pairs]

    def report(totals: list[Any]) -> Any:
        found = (_narrowed(total, leaf) for (total, _), leaf in zip(totals, leaves, strict=True))
        return tracing.wrap(placed.type_signature.member, found)

    zero = [(ops.zeros(leaf.shape, np.uint64), ops.ones(leaf.shape, np.uint64)) for leaf in leaves]
    return _aggregate(
        name, _with_bounds(reduced, placed, modulus, name), zero, add, add, report, secure=True
    )


def _with_bounds(function: Callable[..., Any], placed: Placed, bound: Any, name: str) -> Placed:
    """Maps `function(leaf, its bound as an int64)` over the clients' values."""
    if has_placed(bound):
        bound = federated_zip(bound)
        bound = federated_broadcast(bound) if bound.type_signature.placement is SERVER else bound
        if not bound.type_signature.all_equal:
            raise TypeError(at_user_line(f"The bound of {name} must be the same for all clients."))

    def apply(value: Any, bounds: Any) -> Any:
        if not tree.is_container(bounds):
            if getattr(bounds, "dtype", np.dtype(bool)).kind not in rules.INTEGER:
                found = tracing.type_of(bounds)
                raise TypeError(at_user_line(f"The bound of {name} is an integer, not {found}."))
            return tree.map_structure(lambda x: function(x, ops.cast(bounds, np.int64)), value)
        fields = tree.fields_of(value) if tree.is_container(value) else []
        if (each := tree.align(bounds, [key for key, _ in fields])) is None:
            kinds = f"{tracing.type_of(value)}, not {tracing.type_of(bounds)}"
            raise TypeError(at_user_line(f"The bound of {name} is one integer or like {kinds}."))
        applied = ((key, apply(x, b)) for (key, x), b in zip(fields, each, strict=True))
        return tree.build(tree.container_of(value), applied)

    mapped: Placed = federated_map(apply, (placed, bound))
    return mapped
