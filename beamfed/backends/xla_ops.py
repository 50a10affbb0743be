"""The ops, written with JAX. Every shape is fixed here, and constants are NumPy arrays."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from beamfed.backends import xla_images
from beamfed.backends.vectorized import FOR_EACH_CLIENT
from beamfed.errors import import_extra
from beamfed.graph.core import CONST, Operation
from beamfed.graph.definitions import OPS, OpDef
from beamfed.graph.function import Function
from beamfed.graph.ops import (
    elementwise,
    indexing,
    joining,
    linear,
    loops,
    neural,
    random,
    reductions,
    rules,
    shapes,
    sorting,
    sparse,
)
from beamfed.graph.ops.reductions import extreme
from beamfed.graph.ops.shapes import join_shape
from beamfed.graph.types import Dims

jax = import_extra("jax", "xla")
jnp, lax = jax.numpy, jax.lax


def lower(function: Function, arguments: Sequence[Any]) -> tuple[list[Any], Any]:
    """Computes a function with JAX. Returns its results, and whether all ops had valid inputs.

    The second value is None if the function has no op whose inputs could be invalid.
    """
    conditions = []

    def step(op: Operation, inputs: list[Any]) -> Sequence[Any]:
        if op.definition is loops.SCAN:
            found, passed = _scan(*inputs, **op.attrs)
            conditions.append(passed)
            return found
        if op.definition in _GUARDS:
            conditions.append(_GUARDS[op.definition](*inputs, **op.attrs))
        results = RULES[op.definition](*inputs, **op.attrs)
        return list(results) if op.definition.has_many_outputs else [results]

    outputs = function.interpret(arguments, step)
    checked = [jnp.all(condition) for condition in conditions if condition is not None]
    return outputs, functools.reduce(jnp.logical_and, checked) if checked else None


def _scan(
    *operands: Any, body: Function, num_carry: int, num_xs: int, reverse: bool
) -> tuple[list[Any], Any]:
    end = num_carry + num_xs

    def step(carry: Any, row: Any) -> Any:
        results, passed = lower(body, [*carry, *row, *operands[end:]])
        return results[:num_carry], (results[num_carry:], passed)

    start, columns = list(operands[:num_carry]), operands[num_carry:end]
    carry, (ys, passed) = lax.scan(step, start, columns, reverse=reverse)
    return [*carry, *ys], passed


def _dims(shape: Dims, sizes: Sequence[Any]) -> tuple[int, ...]:
    return tuple(map(int, join_shape(shape, sizes)))


def _slices(slices: Any) -> tuple[slice, ...]:
    return tuple(slice(*bounds) for bounds in slices)


def _reduction(function: Callable[..., Any], highest: bool | None = None) -> Callable[..., Any]:
    """Returns the rule for a reduction.

    For no elements, the rule gives the dtype's highest value if `highest` is true, and its lowest
    if it is false. None means that the reduction has an identity of its own.
    """

    def rule(x: Any, reduction_indices: Any, keep_dims: bool) -> Any:
        start = {} if highest is None or x.size else {"initial": extreme(x.dtype, highest)}
        return function(x, reduction_indices, keepdims=keep_dims, **start).astype(x.dtype)

    return rule


def _sum(x: Any, axes: Any, keepdims: bool = False) -> Any:
    summed = sorted(rules.checked_axes(axes, x.ndim))
    rest = x.shape[len(summed) :]
    if x.dtype != np.float32 or len(summed) < 2 or summed[-1] >= len(summed) or not rest:
        return jnp.sum(x, summed, keepdims=keepdims)
    # The gradient of a convolution's bias is much quicker as a product with ones.
    count = math.prod(x.shape[: len(summed)])
    ones = lax.optimization_barrier(jnp.ones((1, count), x.dtype))
    total = ones @ x.reshape(count, math.prod(rest))
    kept_axes = (1,) * len(summed) if keepdims else ()
    return total.reshape(kept_axes + rest)


def _floor_divide(x: Any, y: Any) -> Any:
    if x.dtype.kind == "f":
        return jnp.where(y == 0, jnp.divide(x, y), jnp.floor_divide(x, y))
    return jnp.where(y == 0, 0, jnp.floor_divide(x, y))


def _power(x: Any, y: Any) -> Any:
    if x.dtype.kind == "f":
        return jnp.power(x, y)
    result = jnp.ones(jnp.broadcast_shapes(x.shape, y.shape), x.dtype)
    for _ in range(8 * x.dtype.itemsize):  # JAX reads only six bits of an integer exponent
        result, x, y = jnp.where(y & 1, result * x, result), jnp.square(x), y >> 1
    return result


def _sum_to(x: Any, *sizes: Any, shape: Dims) -> Any:
    target = _dims(shape, sizes)
    extra = x.ndim - len(target)
    axes = (*range(extra), *(extra + i for i, d in enumerate(target) if d == 1))
    return jnp.sum(x, axes, x.dtype).reshape(target)


def _matmul(a: Any, b: Any, transpose_a: bool, transpose_b: bool) -> Any:
    a_rows, b_columns = a.mT if transpose_a else a, b.mT if transpose_b else b
    # Write a dot product as a sum, which XLA can fuse with the ops that make its operands.
    if a_rows.shape[-2] == b_columns.shape[-1] == 1:
        return jnp.sum(a_rows * b_columns.mT, -1, a.dtype, keepdims=True)
    # If XLA folds a transpose into `a`, it picks a routine whose bits depend on the number of
    # cores. The barriers prevent that, at the cost of a copy.
    if transpose_a and not transpose_b and 4 * b.shape[-1] <= a.shape[-1]:
        return jnp.matmul(lax.optimization_barrier(b.mT), a).mT  # copies the smaller operand
    return jnp.matmul(lax.optimization_barrier(a_rows), b_columns)


def _wide(indices: Any) -> Any:
    return jnp.asarray(indices).astype(np.int64)


def _within(indices: Any, low: Any, high: Any) -> Any:
    return (_wide(indices) >= low) & (_wide(indices) < high)


def _on_axis(x: Any, indices: Any, *updates: Any, axis: int) -> Any:
    return _within(indices, -x.shape[axis], x.shape[axis])


def _scatter_add(x: Any, indices: Any, updates: Any, axis: int) -> Any:
    return jnp.asarray(x).at[(*[slice(None)] * (axis % x.ndim), _wide(indices))].add(updates)


def _top_k(x: Any, k: int) -> Any:
    return jnp.argsort(-x if x.dtype.kind == "f" else ~x)[..., :k].astype(np.int32)


def _one_hot(indices: Any, depth: int, dtype: Any) -> Any:
    return (_wide(indices)[..., None] == jnp.arange(depth)).astype(dtype)


def _cross_entropy(logits: Any, labels: Any) -> list[Any]:
    shifted = logits - jnp.max(logits, -1, keepdims=True)
    weights = jnp.exp(shifted)
    total = weights.sum(-1, keepdims=True)
    hot = _one_hot(labels, logits.shape[-1], bool)
    return [jnp.log(total[..., 0]) - jnp.where(hot, shifted, 0).sum(-1), weights / total - hot]


def _points(indices: Any, dims: Any) -> tuple[Any, Any]:
    """Returns each index twice: as a row of coordinates, and as a flat position in the result."""
    points = _wide(indices).reshape((*indices.shape, 1, 1)[:2])
    strides = [math.prod(map(int, dims[axis + 1 :])) for axis in range(len(dims))]
    return points, (points * np.array(strides, np.int64)).sum(1)


def _sparse_to_dense(indices: Any, dims: Any, values: Any, default: Any, **_: Any) -> Any:
    _, flat = _points(indices, dims)
    count, shape = len(flat), tuple(map(int, dims))
    # If an index is repeated, its last value wins. A winner of -1 selects the default value.
    winners = jnp.full(math.prod(shape), -1).at[flat].max(jnp.arange(count))
    return jnp.append(jnp.broadcast_to(values, count), default)[winners].reshape(shape)


def _sparse_guard(indices: Any, dims: Any, *_: Any, validate_indices: bool) -> Any:
    points, flat = _points(indices, dims)
    inside = _within(points, 0, _wide(dims)).all()
    return inside & (flat[1:] > flat[:-1]).all() if validate_indices else inside


def _random_bits(key: Any, *sizes: Any, shape: Dims) -> Any:
    dims = _dims(shape, sizes)
    counters = jnp.arange(1, math.prod(dims) + 1, dtype=np.uint64) * random.GOLDEN
    return random.mix(key[..., None] + counters).reshape((*key.shape, *dims))


def _for_each_client(*inputs: Any, op: str, batched: Sequence[bool], attrs: Any) -> Any:
    def one(*own: Any) -> Any:
        rest = iter(own)
        given = [next(rest) if is_own else x for x, is_own in zip(inputs, batched, strict=True)]
        return RULES[OPS[op]](*given, **dict(attrs))

    return jax.vmap(one)(*itertools.compress(inputs, batched))


def _same(x: Any, *others: Any, **attrs: Any) -> Any:
    return x


# For each op whose NumPy kernel can refuse its inputs, a function that tells whether they are
# valid.
_GUARDS: dict[OpDef, Callable[..., Any]] = {
    elementwise.CHECK: lambda x, condition, message: condition,
    indexing.GATHER: _on_axis,
    sparse.ONE_HOT: lambda indices, depth, dtype: _within(indices, 0, depth),
    elementwise.OP_OF[elementwise.power]: lambda x, y: y >= 0 if x.dtype.kind == "i" else None,
    indexing.SCATTER_ADD: _on_axis,
    neural.CROSS_ENTROPY: lambda x, labels: _within(labels, 0, x.shape[-1]),
    sparse.SPARSE_TO_DENSE: _sparse_guard,
}

_ELEMENTWISE: dict[Callable[..., Any], Callable[..., Any]] = {
    elementwise.abs: jnp.abs,
    elementwise.add: jnp.add,
    elementwise.bitwise_and: jnp.bitwise_and,
    elementwise.bitwise_or: jnp.bitwise_or,
    elementwise.bitwise_xor: jnp.bitwise_xor,
    elementwise.ceil: jnp.ceil,
    elementwise.cos: jnp.cos,
    elementwise.divide: jnp.divide,
    elementwise.equal: jnp.equal,
    elementwise.erf: lax.erf,
    elementwise.exp: jnp.exp,
    elementwise.expm1: jnp.expm1,
    elementwise.floor: jnp.floor,
    elementwise.floor_divide: _floor_divide,
    elementwise.greater: jnp.greater,
    elementwise.greater_equal: jnp.greater_equal,
    elementwise.invert: jnp.invert,
    elementwise.isfinite: jnp.isfinite,
    elementwise.isnan: jnp.isnan,
    elementwise.left_shift: jnp.left_shift,
    elementwise.less: jnp.less,
    elementwise.less_equal: jnp.less_equal,
    elementwise.log1p: jnp.log1p,
    elementwise.log: jnp.log,
    elementwise.logical_and: jnp.logical_and,
    elementwise.logical_not: jnp.logical_not,
    elementwise.logical_or: jnp.logical_or,
    elementwise.maximum: jnp.maximum,
    elementwise.minimum: jnp.minimum,
    elementwise.mod: jnp.mod,
    elementwise.multiply: jnp.multiply,
    elementwise.negative: jnp.negative,
    elementwise.not_equal: jnp.not_equal,
    elementwise.power: _power,
    elementwise.relu: lambda x: jnp.maximum(x, 0),
    elementwise.relu_gradient: lambda g, x: jnp.multiply(g, (x > 0).astype(g.dtype)),
    elementwise.right_shift: jnp.right_shift,
    elementwise.rint: jnp.rint,
    elementwise.sigmoid: jax.nn.sigmoid,
    elementwise.sign: jnp.sign,
    elementwise.sin: jnp.sin,
    elementwise.sqrt: jnp.sqrt,
    elementwise.square: jnp.square,
    elementwise.subtract: jnp.subtract,
    elementwise.tanh: jnp.tanh,
}

RULES: dict[OpDef, Callable[..., Any]] = {
    reductions.ALL: _reduction(jnp.all),
    reductions.ANY: _reduction(jnp.any),
    reductions.ARGMAX: lambda x, dimension: jnp.argmax(x, dimension).astype(np.int32),
    reductions.ARGMIN: lambda x, dimension: jnp.argmin(x, dimension).astype(np.int32),
    sorting.ARGSORT: lambda x, axis: jnp.argsort(x, axis).astype(np.int32),
    shapes.BROADCAST_TO: lambda x, *sizes, shape: jnp.broadcast_to(x, _dims(shape, sizes)),
    elementwise.CAST: lambda x, dtype: jnp.astype(x, dtype),
    elementwise.CHECK: _same,
    joining.CONCAT: lambda *values, axis: jnp.concatenate(values, axis),
    CONST: lambda value, dtype: value,
    reductions.CUMSUM: lambda x, axis: jnp.cumsum(x, axis, x.dtype),
    shapes.EXPAND_DIMS: lambda x, dim: jnp.expand_dims(x, dim),
    random.FOLD_IN: lambda key, data: random.mix(random.mix(jnp.add(key, random.GOLDEN)) ^ data),
    FOR_EACH_CLIENT: _for_each_client,
    loops.STACK: _same,
    indexing.GATHER: lambda x, indices, axis: jnp.take(x, _wide(indices), axis, mode="wrap"),
    neural.LOG_SOFTMAX: jax.nn.log_softmax,
    linear.MATMUL: _matmul,
    reductions.MAX: _reduction(jnp.max, highest=False),
    reductions.MIN: _reduction(jnp.min, highest=True),
    sparse.ONE_HOT: _one_hot,
    joining.PAD: lambda x, filler, paddings: lax.pad(x, filler, [(*pair, 0) for pair in paddings]),
    reductions.PROD: _reduction(jnp.prod),
    random.BITS: _random_bits,
    shapes.RESHAPE: lambda x, *sizes, shape: jnp.reshape(x, _dims(shape, sizes)),
    indexing.SCATTER_ADD: _scatter_add,
    sorting.SEARCH_SORTED: lambda a, v, side: jnp.searchsorted(a, v, side).astype(np.int32),
    elementwise.SELECT: jnp.where,
    neural.SOFTMAX: jax.nn.softmax,
    neural.CROSS_ENTROPY: _cross_entropy,
    sparse.SPARSE_TO_DENSE: _sparse_to_dense,
    joining.SPLIT: lambda x, split_dim, num_split: jnp.split(x, num_split, split_dim),
    shapes.SQUEEZE: lambda x, squeeze_dims: jnp.squeeze(x, squeeze_dims),
    indexing.SLICE: lambda x, slices: x[_slices(slices)],
    indexing.UNSLICE: lambda dy, *sizes, shape, slices: (
        jnp.zeros(_dims(shape, sizes), dy.dtype).at[_slices(slices)].set(dy)
    ),
    reductions.SUM: _reduction(_sum),
    shapes.SUM_TO: _sum_to,
    loops.UNSTACK: _same,
    sorting.TOP_K: _top_k,
    shapes.TRANSPOSE: lambda x, perm: jnp.transpose(x, perm),
    **{elementwise.OP_OF[function]: rule for function, rule in _ELEMENTWISE.items()},
    **xla_images.RULES,
}
