"""Element-wise operators, activations and reductions."""

import functools
from collections.abc import Callable
from typing import Any

from beamfed.graph import ops
from beamfed.graph.core import Value
from beamfed.graph.ops import foreign
from beamfed.interop.tflite.operators.node import OPERATORS, Node, operator


def _relu6(x: Value) -> Value:
    return ops.minimum(ops.relu(x), 6)


# The fused activations, by their numbers in the schema.
ACTIVATIONS: dict[int, Callable[[Value], Value]] = {
    0: lambda x: x,
    1: ops.relu,
    2: lambda x: ops.clip(x, -1, 1),
    3: _relu6,
    4: ops.tanh,
}

_ELEMENTWISE: dict[str, Callable[..., Value]] = {
    "ABS": ops.abs,
    "ADD": ops.add,
    "ADD_N": lambda *terms: functools.reduce(ops.add, terms),
    "BITWISE_XOR": ops.bitwise_xor,
    "CEIL": ops.ceil,
    "COS": ops.cos,
    "DIV": foreign.divide,
    "ELU": lambda x: foreign.elu(x),
    "EQUAL": ops.equal,
    "EXP": ops.exp,
    "FLOOR": ops.floor,
    "FLOOR_DIV": ops.floor_divide,
    "FLOOR_MOD": ops.mod,
    "GREATER": ops.greater,
    "GREATER_EQUAL": ops.greater_equal,
    "HARD_SWISH": lambda x: x * _relu6(x + 3) / 6,
    "LESS": ops.less,
    "LESS_EQUAL": ops.less_equal,
    "LOG": ops.log,
    "LOGICAL_AND": ops.logical_and,
    "LOGICAL_NOT": ops.logical_not,
    "LOGICAL_OR": ops.logical_or,
    "LOGISTIC": ops.sigmoid,
    "LOG_SOFTMAX": ops.log_softmax,
    "MAXIMUM": ops.maximum,
    "MINIMUM": ops.minimum,
    "MUL": ops.multiply,
    "NEG": ops.negative,
    "NOT_EQUAL": ops.not_equal,
    "POW": ops.power,
    "PRELU": lambda x, slope: ops.leaky_relu(x, slope),
    "RELU": ops.relu,
    "RELU6": _relu6,
    "RELU_0_TO_1": lambda x: ops.clip(x, 0, 1),
    "RELU_N1_TO_1": ACTIVATIONS[2],
    "RIGHT_SHIFT": ops.right_shift,
    "ROUND": ops.round,
    "RSQRT": lambda x: 1 / ops.sqrt(x),
    "SELECT_V2": ops.where,
    "SIGN": ops.sign,
    "SIN": ops.sin,
    "SQRT": ops.sqrt,
    "SQUARE": ops.square,
    "SQUARED_DIFFERENCE": lambda x, y: ops.square(x - y),
    "SUB": ops.subtract,
    "TANH": ops.tanh,
    "ZEROS_LIKE": ops.zeros_like,
    # These need no work here: the reader converts every result to its tensor's dtype and grid.
    "CAST": lambda x: x,
    "DEQUANTIZE": lambda x: x,
    "QUANTIZE": lambda x: x,
}
_REDUCTIONS: dict[str, Callable[..., Value]] = {
    "MEAN": ops.mean,
    "REDUCE_ALL": ops.all,
    "REDUCE_ANY": ops.any,
    "REDUCE_MAX": ops.max,
    "REDUCE_MIN": ops.min,
    "REDUCE_PROD": ops.prod,
    "SUM": ops.sum,
}


@operator(*_ELEMENTWISE)
def _elementwise(node: Node, *inputs: Value) -> Value:
    return _ELEMENTWISE[node.operator.name](*inputs)


@operator(*_REDUCTIONS)
def _reduce(node: Node, x: Value, _: Value) -> Value:
    axes = {axis + x.ndim * (axis < 0) for axis in node.integers(1)} if x.ndim else set()
    return _REDUCTIONS[node.operator.name](x, sorted(axes), bool(node["KeepDims"]))


@operator("SELECT")
def _select(node: Node, condition: Value, x: Value, y: Value) -> Value:
    """Selects like `where`, except that a vector of conditions chooses whole rows."""
    return ops.where(ops.expand_dims(condition, list(range(condition.ndim, x.ndim))), x, y)


@operator("SOFTMAX")
def _softmax(node: Node, x: Value) -> Value:
    return ops.softmax(x if node["Beta"] == 1 else x * node["Beta"])


@operator("L2_NORMALIZATION")
def _l2_normalize(node: Node, x: Value) -> Value:
    return x / ops.sqrt(ops.maximum(ops.sum(ops.square(x), -1, keepdims=True), 1e-12))


@operator("CUMSUM")
def _cumsum(node: Node, x: Value, _: Value) -> Value:
    return foreign.cumsum(x, node.integer(1), node["Exclusive"], node["Reverse"])


_WITH_OPTIONS: dict[str, Callable[..., Any]] = {
    "ARG_MAX": lambda node, x, _: ops.argmax(x, node.integer(1)),
    "ARG_MIN": lambda node, x, _: ops.argmin(x, node.integer(1)),
    "GELU": lambda node, x: ops.gelu(x, bool(node["Approximate"])),
    "LEAKY_RELU": lambda node, x: ops.leaky_relu(x, node["Alpha"]),
    "TOPK_V2": lambda node, x, _: list(ops.top_k(x, node.integer(1))),
}
OPERATORS.update(_WITH_OPTIONS)
