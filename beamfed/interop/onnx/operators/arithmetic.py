"""Element-wise operators, activations, products and reductions."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from beamfed.graph import ops
from beamfed.graph.core import Value
from beamfed.graph.ops import foreign
from beamfed.interop import layers
from beamfed.interop.onnx.file import dtype_of
from beamfed.interop.onnx.operators.registry import Node, importer, require, widened


def _clip(x: Value, min: Value = None, max: Value = None) -> Value:
    return ops.clip(x, min, max)


def _gelu(x: Value, *, approximate: str = "none") -> Value:
    require(approximate in ("none", "tanh"), f"the approximation {approximate!r}")
    return ops.gelu(x, approximate == "tanh")


def _cast(x: Value, *, to: int, saturate: int = 1, round_mode: str = "up") -> Value:
    return ops.cast(x, dtype_of(to))  # the other attributes concern only 8-bit floats


def _is_inf(x: Value, *, detect_negative: int = 1, detect_positive: int = 1) -> Value:
    negative, positive = ops.equal(x, -np.inf), ops.equal(x, np.inf)
    return (negative & bool(detect_negative)) | (positive & bool(detect_positive))


def _unary(function: Callable[[Value], Value]) -> Callable[[Value], Value]:
    return lambda x: function(x)


def _binary(function: Callable[[Value, Value], Value]) -> Callable[[Value, Value], Value]:
    return lambda a, b: function(a, b)


def _variadic(function: Callable[[Value, Value], Value]) -> Callable[..., Value]:
    return lambda *values: functools.reduce(function, values)


_ELEMENTWISE: dict[str, Callable[..., Value]] = {
    "Abs": _unary(ops.abs),
    "Add": _binary(ops.add),
    "And": _binary(ops.logical_and),
    "BitwiseAnd": _binary(ops.bitwise_and),
    "BitwiseNot": _unary(ops.invert),
    "BitwiseOr": _binary(ops.bitwise_or),
    "BitwiseXor": _binary(ops.bitwise_xor),
    "Cast": _cast,
    "CastLike": lambda x, like, *, saturate=1, round_mode="up": ops.cast(x, like.dtype),
    "Ceil": _unary(ops.ceil),
    "Celu": lambda x, *, alpha=1.0: alpha * foreign.elu(x / alpha),
    "Clip": _clip,
    "Cos": _unary(ops.cos),
    "Div": foreign.divide,
    "Elu": lambda x, *, alpha=1.0: foreign.elu(x, alpha),
    "Equal": _binary(ops.equal),
    "Erf": _unary(ops.erf),
    "Exp": _unary(ops.exp),
    "Expm1": _unary(ops.expm1),
    "Floor": _unary(ops.floor),
    "Gelu": _gelu,
    "Greater": _binary(ops.greater),
    "GreaterOrEqual": _binary(ops.greater_equal),
    "HardSigmoid": lambda x, *, alpha=0.2, beta=0.5: layers.hard_sigmoid(x, alpha, beta),
    "HardSwish": lambda x: x * layers.hard_sigmoid(x),
    "Identity": lambda x: x,
    "IsInf": _is_inf,
    "IsNaN": _unary(ops.isnan),
    "LeakyRelu": lambda x, *, alpha=0.01: ops.leaky_relu(x, alpha),
    "Less": _binary(ops.less),
    "LessOrEqual": _binary(ops.less_equal),
    "Log": _unary(ops.log),
    "Log1p": _unary(ops.log1p),
    "MatMul": _binary(ops.matmul),
    "Max": _variadic(ops.maximum),
    "Mean": lambda *values: functools.reduce(ops.add, values) / len(values),
    "Min": _variadic(ops.minimum),
    "Mish": layers.mish,
    "Mod": lambda a, b, *, fmod=0: (foreign.truncated_remainder if fmod else ops.mod)(a, b),
    "Mul": _binary(ops.multiply),
    "Neg": _unary(ops.negative),
    "Not": _unary(ops.logical_not),
    "Or": _binary(ops.logical_or),
    "Pow": lambda a, b: ops.cast(ops.power(a, b), a.dtype),
    "PRelu": lambda x, slope: ops.leaky_relu(x, slope),
    "Reciprocal": lambda x: 1 / x,
    "Relu": _unary(ops.relu),
    "Round": _unary(ops.round),
    "Selu": layers.selu,
    "Sigmoid": _unary(ops.sigmoid),
    "Sign": _unary(ops.sign),
    "Sin": _unary(ops.sin),
    "Softplus": ops.softplus,
    "Softsign": lambda x: x / (1 + abs(x)),
    "Sqrt": _unary(ops.sqrt),
    "Sub": _binary(ops.subtract),
    "Sum": _variadic(ops.add),
    "Swish": lambda x, *, alpha=1.0: x * ops.sigmoid(alpha * x),
    "Tanh": _unary(ops.tanh),
    "ThresholdedRelu": lambda x, *, alpha=1.0: ops.where(x > alpha, x, 0),
    "Where": ops.where,
    "Xor": _binary(ops.bitwise_xor),
}
for _name, _function in _ELEMENTWISE.items():
    importer(_name)(_function)


@importer("Gemm")
def _gemm(
    a: Value, b: Value, c: Value = None, *,
    alpha: float = 1.0, beta: float = 1.0, transA: int = 0, transB: int = 0,
) -> Value:  # fmt: skip
    a = ops.moveaxis(a, -1, -2) if transA and a.ndim > 1 else a
    y = ops.matmul(a, b.T if transB else b)
    y = y if alpha == 1 else y * alpha
    return y if c is None or beta == 0 else y + (c if beta == 1 else c * beta)


def _softmax_like(function: Callable[..., Value]) -> Callable[..., Value]:
    def imported(x: Value, *, node: Node, axis: int | None = None) -> Value:
        if node.opset >= 13:
            return function(x, -1 if axis is None else axis)
        # Older opsets treat all axes from this one on as one.
        axis = range(x.ndim)[1 if axis is None else axis]
        if axis == x.ndim - 1:
            return function(x)
        return ops.reshape(function(ops.reshape(x, (*ops.shape(x)[:axis], -1))), ops.shape(x))

    return imported


def _log_softmax(x: Value, axis: int = -1) -> Value:
    """Computes log-softmax with `log1p`.

    ONNX expects the tiny logarithm of a probability near 1, which log(sum) would round to 0.
    """
    shifted = x - ops.max(x, axis, keepdims=True)
    is_peak = ops.equal(shifted, 0)
    rest = ops.sum(ops.where(is_peak, 0, ops.exp(shifted)), axis, keepdims=True)
    return shifted - ops.log1p(rest + (ops.sum(is_peak, axis, keepdims=True) - 1))


importer("Softmax")(widened(_softmax_like(ops.softmax)))
importer("LogSoftmax")(widened(_softmax_like(_log_softmax)))


def _reduction(function: Callable[[Value, Any, bool], Value]) -> Callable[..., Value]:
    def imported(
        x: Value, axes: Any = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Value:
        chosen = tuple(axes or (() if noop_with_empty_axes else range(x.ndim)))
        return ops.cast(function(x, chosen, bool(keepdims)), x.dtype)

    return imported


_REDUCTIONS: dict[str, Callable[..., Value]] = {
    "ReduceL1": lambda x, *how: ops.sum(abs(x), *how),
    "ReduceL2": lambda x, *how: ops.sqrt(ops.sum(ops.square(x), *how)),
    "ReduceLogSum": lambda x, *how: ops.log(ops.sum(x, *how)),
    "ReduceLogSumExp": ops.logsumexp,
    "ReduceMax": ops.max,
    "ReduceMean": ops.mean,
    "ReduceMin": ops.min,
    "ReduceProd": ops.prod,
    "ReduceSum": ops.sum,
    "ReduceSumSquare": lambda x, *how: ops.sum(ops.square(x), *how),
}
for _name, _function in _REDUCTIONS.items():
    importer(_name, fixed="axes")(widened(_reduction(_function)))


def _position(function: Callable[[Value, int], Value]) -> Callable[..., Value]:
    def imported(x: Value, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Any:
        if select_last_index:
            found = ops.size(x, axis) - 1 - function(ops.flip(x, axis), axis)
        else:
            found = function(x, axis)
        return ops.cast(ops.expand_dims(found, axis) if keepdims else found, np.int64)

    return imported


importer("ArgMax")(_position(ops.argmax))
importer("ArgMin")(_position(ops.argmin))


@importer("CumSum", fixed="axis")
def _cumsum(x: Value, axis: list[int], *, exclusive: int = 0, reverse: int = 0) -> Value:
    (along,) = axis
    return foreign.cumsum(x, along, bool(exclusive), bool(reverse))


@importer("TopK", fixed="k")
def _top_k(x: Value, k: Any, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> list[Value]:
    keys = x if largest else -x if x.dtype.kind == "f" else ~x
    _, places = ops.top_k(ops.moveaxis(keys, axis, -1), np.array(k).item())
    places = ops.moveaxis(places, -1, axis)
    return [ops.take_along_axis(x, places, axis), ops.cast(places, np.int64)]
