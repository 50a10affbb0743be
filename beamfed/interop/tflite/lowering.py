"""Rewrites a function to use only ops that TFLite has: no loops, no checks and no float64."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from beamfed.backends.passes import simplify
from beamfed.errors import InputError
from beamfed.graph import ops
from beamfed.graph.core import Operation, Value, apply
from beamfed.graph.function import Function, copy_node
from beamfed.graph.tracing import trace_flat

_MOST_STEPS = 1024  # A loop is unrolled, so each of its steps adds nodes to the file.
_ONE_HOT_DTYPES = ("float32", "int32", "int64", "bool", "int8", "uint8")


def cannot_export(op: Operation, reason: str = "") -> InputError:
    where = f" at {op.location}" if op.location else ""
    return InputError(
        f"The model cannot be written as .tflite because of its op {op.type}{where}: "
        f"{reason or 'TFLite has no such operator'}. Export it as .npz, which holds any model."
    )


def lower(function: Function) -> Function:
    def run(*inputs: Value) -> list[Value]:
        return function.interpret(list(map(_narrowed, inputs)), _lower_node)

    return simplify(trace_flat(run, function.parameter_types))


def _erf(x: Value) -> Value:
    """Approximates erf by formula 7.1.26 of Abramowitz and Stegun."""
    t, series = 1 / (1 + 0.3275911 * ops.abs(x)), 0.0
    for coefficient in (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592):
        series = (series + coefficient) * t
    return ops.sign(x) * (1 - series * ops.exp(-ops.square(x)))


_COMPOSED: dict[str, Callable[..., Value]] = {
    "Check": lambda x, condition: x,
    "Erf": _erf,
    "Expm1": lambda x: ops.exp(x) - 1,
    "IsFinite": lambda x: ops.abs(ops.cast(x, np.float32)) < math.inf,
    "IsNan": lambda x: ops.not_equal(x, x),
    "Log1p": lambda x: ops.log(x + 1),
}
_ON_BOOLEANS: dict[str, Callable[..., Value]] = {
    "BitwiseAnd": ops.logical_and,
    "BitwiseOr": ops.logical_or,
    "BitwiseXor": ops.not_equal,
    "Invert": ops.logical_not,
}


def _narrowed(value: Value) -> Value:
    return ops.cast(value, np.float32) if value.dtype == np.float64 else value


def _lower_node(op: Operation, inputs: list[Any]) -> Sequence[Any]:
    """Rewrites one node. A sequence is represented as a Python list of its elements."""
    if op.type in _COMPOSED:
        return [_COMPOSED[op.type](*inputs)]
    if op.type in _ON_BOOLEANS and inputs[0].dtype == np.bool_:
        return [_ON_BOOLEANS[op.type](*inputs)]
    match op.type:
        case "Const":
            return [_narrowed(op.attrs["value"])]
        case "ToSequence":
            return [_elements(op, inputs[0])]
        case "FromSequence":
            return [ops.stack(inputs[0])]
        case "Batch":
            raise cannot_export(op)
        case "Scan":
            return _unrolled(inputs, **op.attrs)
        case "Reshape" if (op.outputs[0].shape or ()).count(None) == 1:
            # A constant shape lets the runtime plan its memory ahead.
            return [ops.reshape(inputs[0], [d or -1 for d in op.outputs[0].shape or ()])]
        case "Size":
            return [ops.cast(ops.size(inputs[0], op.attrs["axis"]), np.int32)]
        case "Cast" if op.attrs["dtype"] == np.float64:
            return [ops.cast(inputs[0], np.float32)]
        case "OneHot" if op.attrs["dtype"].name not in _ONE_HOT_DTYPES:
            attrs = {**op.attrs, "dtype": np.dtype(np.float32)}
            (hot,) = apply(op.definition, inputs, attrs, op.location)
            return [hot if op.attrs["dtype"] == np.float64 else ops.cast(hot, op.attrs["dtype"])]
        case "GatherV2" if inputs[1].dtype.kind == "i":
            x, indices = inputs
            return copy_node(op, [x, _from_the_start(indices, ops.size(x, op.attrs["axis"]))])
        case "Max" | "Min" if inputs[0].dtype == np.bool_:
            reduce = ops.any if op.type == "Max" else ops.all
            return [reduce(inputs[0], op.attrs["reduction_indices"], op.attrs["keep_dims"])]
        case "Split" if inputs[0].dtype == np.bool_:
            parts = copy_node(op, [ops.cast(inputs[0], np.int8)])
            return [ops.cast(part, np.bool_) for part in parts]
        case "ArgMax" | "ArgMin" if inputs[0].dtype in (np.int16, np.int64):
            # For these dtypes TFLite can find the extreme value, but not its position.
            x, axis = inputs[0], op.attrs["dimension"]
            x = ops.cast(x, np.int64)
            extreme = (ops.max if op.type == "ArgMax" else ops.min)(x, axis, keepdims=True)
            return [ops.argmax(ops.cast(ops.equal(x, extreme), np.int32), axis)]
        case "PadV2" | "Transpose" if inputs[0].shape == ():
            return inputs[:1]
        case "Relu" if inputs[0].dtype.kind != "f":
            return [ops.maximum(inputs[0], 0)]
    if any(isinstance(value, list) for value in inputs) and op.type != "Identity":
        raise cannot_export(op)
    return inputs if op.type == "Identity" else copy_node(op, inputs)


def _from_the_start(indices: Value, length: Value) -> Value:
    """Makes negative indices count from the start, because TFLite does not wrap them."""
    indices = indices if indices.dtype == np.int64 else ops.cast(indices, np.int32)
    return ops.where(indices < 0, indices + ops.cast(length, indices.dtype), indices)


def _elements(op: Operation, x: Value) -> list[Value]:
    if not x.shape[0] or x.shape[0] > _MOST_STEPS:
        raise cannot_export(op, f"a loop must have a fixed number of steps, 1 to {_MOST_STEPS}")
    return [ops.take(x, step, 0) for step in range(x.shape[0])]


def _unrolled(
    operands: list[Any], body: Function, num_carry: int, num_xs: int, reverse: bool
) -> list[Any]:
    carry, shared = operands[:num_carry], operands[num_carry + num_xs :]
    order = slice(None, None, -1 if reverse else 1)
    steps = []
    for row in list(zip(*operands[num_carry : num_carry + num_xs], strict=True))[order]:
        results = body.interpret([*carry, *row, *shared], _lower_node)
        carry = results[:num_carry]
        steps.append(results[num_carry:])
    return [*carry, *map(list, zip(*steps[order], strict=True))]
