"""Element-wise ops, reductions and matrix products."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from beamfed.graph import ops
from beamfed.graph.core import Value
from beamfed.graph.ops import foreign
from beamfed.graph.ops.linear import MATMUL
from beamfed.interop.torch.operators.registry import Call, plain, rule
from beamfed.interop.torch.operators.shapes import reshape


def _scaled(x: Value, factor: Value) -> Value:
    return x if isinstance(factor, int | float) and factor == 1 else ops.multiply(x, factor)


def _truncated(x: Value) -> Value:
    return ops.where(x < 0, ops.ceil(x), ops.floor(x))


def _divide(x: Value, y: Value, rounding_mode: str | None = None) -> Value:
    if rounding_mode == "floor":
        return ops.floor_divide(x, y)
    if rounding_mode == "trunc":
        return _truncated(ops.divide(ops.cast(x, np.float64), y))
    return ops.divide(x, y)


# NumPy's general power is far slower, and GPT-2's activation has a cube.
_POWERS: dict[float, Callable[[Value], Value]] = {
    1: lambda x: x,
    2: ops.square,
    3: lambda x: ops.square(x) * x,
    0.5: ops.sqrt,
}


def _power(x: Value, y: Value) -> Value:
    return _POWERS[y](x) if isinstance(y, int | float) and y in _POWERS else ops.power(x, y)


def _clamp(x: Value, low: Value = None, high: Value = None) -> Value:
    # Unlike in `ops.clip`, a value that equals a bound takes the whole gradient.
    x = x if low is None else ops.where(ops.less(x, low), low, x)
    return x if high is None else ops.where(ops.greater(x, high), high, x)


_SAME_NAMES = (
    "abs bitwise_and bitwise_or bitwise_xor ceil cos erf exp expm1 floor floor_divide isinf isnan "
    "log log10 log1p log2 logical_and logical_not logical_or logical_xor maximum minimum sigmoid "
    "sign sin sqrt square tanh"
)
plain({name: getattr(ops, name) for name in _SAME_NAMES.split()})
plain({
    "__and__": ops.bitwise_and,
    "__or__": ops.bitwise_or,
    "add": lambda x, y, alpha=1: ops.add(x, _scaled(y, alpha)),
    "bitwise_not": ops.invert,
    "clamp clamp_min": _clamp,
    "clamp_max": lambda x, high: _clamp(x, None, high),
    "cosh": lambda x: (ops.exp(x) + ops.exp(-x)) / 2,
    "div": _divide,
    "eq": ops.equal,
    "fmod": foreign.truncated_remainder,
    "ge": ops.greater_equal,
    "gt": ops.greater,
    "le": ops.less_equal,
    "lt": ops.less,
    "masked_fill": lambda x, mask, value: ops.where(mask, value, x),
    "mul": _scaled,
    "ne": ops.not_equal,
    "neg": ops.negative,
    "pow": _power,
    "reciprocal": lambda x: ops.divide(1, x),
    "remainder": ops.mod,
    "round": ops.round,
    "rsqrt": lambda x: 1 / ops.sqrt(x),
    "rsub": lambda x, y, alpha=1: ops.subtract(y, _scaled(x, alpha)),
    "sinh": lambda x: (ops.expm1(x) - ops.expm1(-x)) / 2,
    "sub": lambda x, y, alpha=1: ops.subtract(x, _scaled(y, alpha)),
    "tan": lambda x: ops.sin(x) / ops.cos(x),
    "trunc": _truncated,
    "where.self where.Scalar where.ScalarOther where.ScalarSelf": ops.where,
})  # fmt: skip


def _axes(dim: Any) -> Any:
    """Converts PyTorch's `dim`, in which an empty list means every axis."""
    return None if dim == [] else dim


def _reduction(function: Callable[..., Value]) -> Callable[..., Value]:
    return lambda x, dim=None, keepdim=False: function(x, _axes(dim), keepdim)


@rule("sum")
def _sum(call: Call, x: Value, dim: Any = None, keepdim: bool = False) -> Value:
    return ops.sum(ops.cast(x, call.dtype), _axes(dim), keepdim)


@rule("cumsum")
def _cumsum(call: Call, x: Value, dim: int) -> Value:
    return ops.cumsum(ops.cast(x, call.dtype), dim)


def _variance(x: Value, dim: Any, correction: Any = None, keepdim: bool = False) -> Value:
    return ops.var(x, _axes(dim), keepdim, 1 if correction is None else correction)


def _vector_norm(x: Value, order: float, dim: Any, keepdim: bool) -> Value:
    if order == 2:
        return ops.norm(x, 2, _axes(dim), keepdim)
    if math.isinf(order):
        return (ops.max if order > 0 else ops.min)(ops.abs(x), _axes(dim), keepdim)
    if order == 0:
        return ops.count_nonzero(x, _axes(dim), keepdim)
    return _power(ops.sum(_power(ops.abs(x), order), _axes(dim), keepdim), 1 / order)


@rule("argmax")
def _argmax(call: Call, x: Value, dim: int | None, keepdim: bool) -> Value:
    return reshape(ops.argmax(x, dim), call.shape())


@rule("argmin")
def _argmin(call: Call, x: Value, dim: int | None, keepdim: bool) -> Value:
    return reshape(ops.argmin(x, dim), call.shape())


def _extremum(position: Callable[..., Value]) -> Callable[..., list[Value]]:
    def with_indices(x: Value, dim: int, keepdim: bool) -> list[Value]:
        # Of equal extremes, only the first takes the gradient.
        indices = ops.expand_dims(position(x, dim), dim)
        found = [ops.take_along_axis(x, indices, dim), indices]
        return found if keepdim else [ops.squeeze(part, dim) for part in found]

    return with_indices


def _sort(x: Value, dim: int, descending: bool, stable: bool | None = None) -> list[Value]:
    indices = ops.argsort(-x if descending else x, dim)
    return [ops.take_along_axis(x, indices, dim), indices]


def _top_k(x: Value, k: int, dim: int, largest: bool, in_order: bool) -> list[Value]:
    _, indices = ops.top_k(ops.moveaxis(x if largest else -x, dim, -1), k)
    indices = ops.moveaxis(indices, -1, dim)
    return [ops.take_along_axis(x, indices, dim), indices]


plain({
    "all": _reduction(ops.all),
    "amax max.default": _reduction(ops.max),
    "amin min.default": _reduction(ops.min),
    "any": _reduction(ops.any),
    "linalg_vector_norm": _vector_norm,
    "logsumexp": _reduction(ops.logsumexp),
    "max.dim": _extremum(ops.argmax),
    "mean": _reduction(ops.mean),
    "min.dim": _extremum(ops.argmin),
    "prod": _reduction(ops.prod),
    "sort": _sort,
    "topk": _top_k,
    "var.correction": _variance,
})  # fmt: skip


@rule("linear")
def _linear(call: Call, x: Value, weight: Value, bias: Value) -> Value:
    """Computes one matrix product for any leading axes, without transposing the stored weight."""
    rows = x if x.ndim == 2 else ops.reshape(x, (-1, ops.size(x, -1)))
    y = MATMUL(rows, weight if weight.ndim == 2 else ops.expand_dims(weight, 0), transpose_b=True)
    y = y if bias is None else y + bias
    return y if x.ndim == weight.ndim == 2 else reshape(y, call.shape())


def _add_product(x: Value, a: Value, b: Value, beta: Value = 1, alpha: Value = 1) -> Value:
    product = _scaled(ops.matmul(a, b), alpha)
    # With a beta of 0, `x` is often uninitialized memory, and PyTorch does not read it.
    return product if beta == 0 else product + _scaled(x, beta)


plain({"addmm baddbmm": _add_product, "bmm matmul mm": ops.matmul})
