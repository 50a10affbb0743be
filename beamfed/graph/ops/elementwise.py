"""Ops that work element by element, with NumPy's broadcasting."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from beamfed.graph import tree
from beamfed.graph.core import Value
from beamfed.graph.ops import rules
from beamfed.graph.ops.rules import ANY, BOOL, FLOAT, INTEGER, NUMBER, as_value, no_gradient
from beamfed.graph.ops.shapes import unbroadcast
from beamfed.graph.registry import Op, register_op
from beamfed.graph.types import TensorType
from beamfed.records.tensors import STRING, Array, DType, canonical_dtype

OP_OF: dict[Callable[..., Value], Op] = {}  # the op behind each element-wise function


def _define(
    name: str,
    signature: str,
    kernel: Callable[..., Any],
    kinds: str,
    *partials: Callable[..., Value],
    result: type | None = None,
    on_bools: Callable[..., Value] | None = None,
    doc: str | None = None,
) -> Callable[..., Value]:
    """Registers an element-wise op, and returns the function of `bf.ops` that applies it.

    `kinds` names the kinds of dtype that the op takes, and `result` is the output's dtype if it
    differs from the inputs'. Each of `partials` is a function `(g, output, *inputs)` that returns
    one input's gradient, before it is summed over the broadcast axes. `on_bools` replaces the op
    for booleans, as `logical_or` replaces `add` in NumPy. `doc` is needed unless the kernel is one
    of NumPy's ufuncs.
    """

    def type_rule(*inputs: TensorType) -> TensorType:
        dtype = rules.common_dtype(inputs, kinds)
        return TensorType(result or dtype, rules.broadcast_shapes(*(t.shape for t in inputs)))

    def gradient(g: Value, z: Value, *inputs: Value) -> list[Value]:
        found = (partial(g, z, *inputs) for partial in partials)
        return [
            None if d is None else unbroadcast(d, x, inputs)
            for d, x in zip(found, inputs, strict=False)
        ]

    arity = signature.count(",") + 1
    op = register_op(
        name,
        signature,
        type_rule=type_rule,
        kernel=kernel,
        gradient=gradient,
        memory="new",
        reuses=tuple(range(arity)),
    )

    def function(*operands: Value) -> Value:
        if kinds == BOOL:
            return op(*(cast(x, bool) for x in operands))
        values = rules.promote(*operands, at_least_float=kinds == FLOAT)
        return (on_bools if on_bools and values[0].dtype == np.bool_ else op)(*values)

    names = signature.partition(" ->")[0]
    function.__doc__ = doc or f"Returns `np.{kernel.__name__}({names})`, element by element."
    OP_OF[function] = op
    return function


def _unary(name: str, *args: Any, **kwargs: Any) -> Callable[[Value], Value]:
    return _define(name, "x -> y", *args, **kwargs)


def _binary(name: str, *args: Any, **kwargs: Any) -> Callable[[Value, Value], Value]:
    return _define(name, "x, y -> z", *args, **kwargs)


def _sigmoid(x: Array, out: Array | None = None) -> Array:
    return np.divide(1, 1 + np.exp(-x), out=out)  # type: ignore[no-any-return]


def _erf(x: Array, out: Array | None = None) -> Array:
    if x.dtype == np.float64:
        return np.vectorize(math.erf, otypes=[x.dtype])(x)  # type: ignore[no-any-return]
    # Abramowitz and Stegun 7.1.26, whose error of 1.5e-7 is about a float32's rounding.
    wide = np.abs(x, dtype=np.float64)
    t = 1 / (1 + 0.3275911 * wide)
    series = np.polyval([1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592, 0], t)
    return (np.sign(x) * (1 - series * np.exp(-wide * wide))).astype(x.dtype)  # type: ignore[no-any-return]


def _share(g: Value, wins: Value, ties: Value) -> Value:
    """Returns the gradient of a maximum or minimum for one input. A tie gives each input half."""
    return where(wins, g, where(ties, g / 2, 0))


# Gradient rules use these functions before they are defined, so mypy needs their types here.
equal: Callable[[Value, Value], Value]
cos: Callable[[Value], Value]
log: Callable[[Value], Value]
sign: Callable[[Value], Value]
relu_gradient: Callable[..., Value]

logical_and = _binary("LogicalAnd", np.logical_and, BOOL)
logical_or = _binary("LogicalOr", np.logical_or, BOOL)
logical_not = _unary("LogicalNot", np.logical_not, BOOL)

add = _binary(
    "Add",
    np.add,
    NUMBER + rules.TEXT,
    lambda g, z, x, y: g,
    lambda g, z, x, y: g,
    on_bools=logical_or,
)
subtract = _binary("Sub", np.subtract, NUMBER, lambda g, z, x, y: g, lambda g, z, x, y: -g)
multiply = _binary(
    "Mul",
    np.multiply,
    NUMBER,
    lambda g, z, x, y: g * y,
    lambda g, z, x, y: g * x,
    on_bools=logical_and,
)
divide = _binary(
    "RealDiv", np.divide, FLOAT, lambda g, z, x, y: g / y, lambda g, z, x, y: -g * z / y
)
floor_divide = _binary("FloorDiv", np.floor_divide, NUMBER)
mod = _binary("FloorMod", np.mod, NUMBER, lambda g, z, x, y: g, lambda g, z, x, y: -g * (x // y))
power = _binary(
    "Pow",
    np.power,
    NUMBER,
    lambda g, z, x, y: g * y * x ** where(equal(y, 0), 1, y - 1),
    lambda g, z, x, y: g * z * log(where(x > 0, x, 1)),
)
maximum = _binary(
    "Maximum",
    np.maximum,
    NUMBER,
    lambda g, z, x, y: _share(g, x > y, equal(x, y)),
    lambda g, z, x, y: _share(g, y > x, equal(x, y)),
    on_bools=logical_or,
)
minimum = _binary(
    "Minimum",
    np.minimum,
    NUMBER,
    lambda g, z, x, y: _share(g, x < y, equal(x, y)),
    lambda g, z, x, y: _share(g, y < x, equal(x, y)),
    on_bools=logical_and,
)

equal = _binary("Equal", np.equal, ANY, result=bool)
not_equal = _binary("NotEqual", np.not_equal, ANY, result=bool)
less = _binary("Less", np.less, ANY, result=bool)
less_equal = _binary("LessEqual", np.less_equal, ANY, result=bool)
greater = _binary("Greater", np.greater, ANY, result=bool)
greater_equal = _binary("GreaterEqual", np.greater_equal, ANY, result=bool)
isfinite = _unary("IsFinite", np.isfinite, BOOL + NUMBER, result=bool)
isnan = _unary("IsNan", np.isnan, BOOL + NUMBER, result=bool)

bitwise_and = _binary("BitwiseAnd", np.bitwise_and, BOOL + INTEGER)
bitwise_or = _binary("BitwiseOr", np.bitwise_or, BOOL + INTEGER)
bitwise_xor = _binary("BitwiseXor", np.bitwise_xor, BOOL + INTEGER)
invert = _unary("Invert", np.invert, BOOL + INTEGER)
left_shift = _binary("LeftShift", np.left_shift, INTEGER)
right_shift = _binary("RightShift", np.right_shift, INTEGER)

negative = _unary("Neg", np.negative, NUMBER, lambda g, y, x: -g)
abs = _unary("Abs", np.abs, NUMBER, lambda g, y, x: g * sign(x))
sign = _unary("Sign", np.sign, NUMBER)
floor = _unary("Floor", np.floor, FLOAT)
ceil = _unary("Ceil", np.ceil, FLOAT)
rint = _unary("Round", np.rint, FLOAT)
square = _unary("Square", np.square, NUMBER, lambda g, y, x: g * (2 * x))
sqrt = _unary("Sqrt", np.sqrt, FLOAT, lambda g, y, x: g / (2 * y))
exp = _unary("Exp", np.exp, FLOAT, lambda g, y, x: g * y)
expm1 = _unary("Expm1", np.expm1, FLOAT, lambda g, y, x: g * (y + 1))
log = _unary("Log", np.log, FLOAT, lambda g, y, x: g / x)
log1p = _unary("Log1p", np.log1p, FLOAT, lambda g, y, x: g / (x + 1))
sin = _unary("Sin", np.sin, FLOAT, lambda g, y, x: g * cos(x))
cos = _unary("Cos", np.cos, FLOAT, lambda g, y, x: -g * sin(x))
tanh = _unary("Tanh", np.tanh, FLOAT, lambda g, y, x: g * (1 - square(y)))
sigmoid = _unary(
    "Sigmoid",
    _sigmoid,
    FLOAT,
    lambda g, y, x: g * (y * (1 - y)),
    doc="Returns `1 / (1 + exp(-x))` for each element of `x`.",
)
erf = _unary(
    "Erf",
    _erf,
    FLOAT,
    lambda g, y, x: g * exp(-square(x)) * (2 / math.sqrt(math.pi)),
    doc="Returns the Gauss error function of each element of `x`.",
)
relu = _define(
    "Relu",
    "features -> activations",
    lambda x, out=None: np.maximum(x, 0, out=out),
    NUMBER,
    lambda g, y, x: relu_gradient(g, y),
    doc="Returns `maximum(x, 0)` for each element of `x`. Its gradient at zero is zero.",
)
relu_gradient = _define(
    "ReluGrad",
    "gradients, features -> backprops",
    lambda g, x, out=None: np.multiply(g, x > 0, out=out),
    FLOAT,
    lambda g, z, _, x: relu_gradient(g, x),
    doc="Returns `gradients * (features > 0)`, element by element.",
)


def _add_n_type(*inputs: TensorType) -> TensorType:
    shape = rules.broadcast_shapes(*(t.shape for t in inputs))
    return TensorType(rules.common_dtype(inputs, NUMBER), shape)


ADD_N = register_op(
    "AddN",
    "inputs* -> sum",
    type_rule=_add_n_type,
    kernel=lambda *inputs: functools.reduce(np.add, inputs),
    gradient=lambda g, y, *inputs: [unbroadcast(g, x, inputs) for x in inputs],
)


def _select_type(condition: TensorType, t: TensorType, e: TensorType) -> TensorType:
    rules.common_dtype([condition], BOOL)
    shape = rules.broadcast_shapes(condition.shape, t.shape, e.shape)
    return TensorType(rules.common_dtype([t, e]), shape)


def _select(condition: Array, t: Array, e: Array, out: Array | None = None) -> Array:
    if out is not t:
        return np.where(condition, t, e)
    if not condition.all():
        np.copyto(t, e, where=~condition)
    return t


SELECT = register_op(
    "SelectV2",
    "condition, t, e -> output",
    type_rule=_select_type,
    kernel=_select,
    gradient=lambda g, z, c, t, e: (
        None,
        unbroadcast(where(c, g, 0), t, (c, t, e)),
        unbroadcast(where(c, 0, g), e, (c, t, e)),
    ),
    memory="new",
    reuses=(1,),
)


def _cast_type(x: TensorType, *, dtype: DType) -> TensorType:
    rules.common_dtype([x], BOOL + NUMBER)
    if dtype == STRING:
        raise TypeError("numbers are not cast to text")
    return TensorType(dtype, x.shape)


CAST = register_op(
    "Cast",
    "x -> y",
    type_rule=_cast_type,
    kernel=lambda x, dtype: x.astype(dtype),
    gradient=lambda g, y, x, dtype: cast(g, x.dtype),
    memory="new",
)
STOP_GRADIENT = register_op(
    "StopGradient",
    "input -> output",
    type_rule=lambda x: x,
    kernel=lambda x: x,
    gradient=no_gradient,
)


def _check_type(x: TensorType, condition: TensorType, *, message: str) -> TensorType:
    rules.common_dtype([condition], BOOL)
    return x


def _check(x: Array, condition: Array, message: str) -> Array:
    if not condition.all():
        raise ValueError(message)
    return x


CHECK = register_op(
    "Check",
    "input, condition -> output",
    type_rule=_check_type,
    kernel=_check,
    gradient=lambda g, *_, message: g,
)


def where(condition: Value, x: Value, y: Value) -> Value:
    """Returns the element of `x` where `condition` is true, and that of `y` elsewhere.

    Both `x` and `y` are always computed.
    """
    return SELECT(cast(condition, bool), *rules.promote(x, y))


def round(x: Value, decimals: int = 0) -> Value:
    """Rounds to the given number of decimals. A half is rounded to the even neighbour."""
    if (dtype := as_value(x).dtype).kind in INTEGER:
        return as_value(x) if decimals >= 0 else cast(round(cast(x, np.float64), decimals), dtype)
    if not decimals:
        return rint(x)
    if decimals < 0:
        return rint(divide(x, 10.0**-decimals)) * 10.0**-decimals
    return rint(multiply(x, 10.0**decimals)) / 10.0**decimals


def cast(x: Value, dtype: Any) -> Value:
    """Converts `x` to another dtype, as NumPy's `astype` does. Text cannot be converted."""
    if all(type(item) in (int, float) for item in tree.leaves(x)):
        # Keep Python numbers at 64 bits until the cast, so that they are rounded only once.
        x = np.asarray(x)
    x, dtype = as_value(x), canonical_dtype(dtype)
    return x if canonical_dtype(x.dtype) == dtype else CAST(x, dtype=dtype)


def clip(x: Value, low: Value | None = None, high: Value | None = None) -> Value:
    """Limits each element to the range from `low` to `high`. Either bound may be None."""
    x = x if low is None else maximum(x, low)
    return x if high is None else minimum(x, high)


def stop_gradient(x: Value) -> Value:
    """Returns `x` unchanged, and makes gradients treat it as a constant."""
    return STOP_GRADIENT(as_value(x))


def check(x: Value, condition: Value, message: str) -> Value:
    """Returns `x`, or fails with `message` when it runs if any element of `condition` is false.

    Use the result, because a node whose result is not used is dropped, and its check with it.
    """
    return CHECK(as_value(x), as_value(condition), message=message)


# The ops of this module that broadcast their inputs, and compute each element independently.
DEFINITIONS = frozenset({*OP_OF.values(), ADD_N, SELECT, CAST, STOP_GRADIENT})
