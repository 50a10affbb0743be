"""Ops that make, rearrange, join and split tensors.

PyTorch has worked out the shape of each result, so many ops here need not read their arguments.
"""

import itertools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from beamfed.graph import ops
from beamfed.graph.core import Output, Value
from beamfed.interop import layers
from beamfed.interop.torch.operators.registry import Call, plain, rule


def reshape(x: Value, shape: Sequence[Value]) -> Value:
    """Reshapes `x`. A lone traced size is written as -1, which saves the ops that compute it."""
    traced = [isinstance(size, Output) for size in shape]
    if sum(traced) == 1 and 0 not in itertools.compress(shape, map(operator.not_, traced)):
        shape = [-1 if is_traced else size for size, is_traced in zip(shape, traced, strict=True)]
    return ops.reshape(x, list(shape))


def sliced(x: Value, dim: int, start: Value = None, end: Value = None, step: Value = 1) -> Value:
    end = None if isinstance(end, int) and end >= 2**31 - 1 else end  # PyTorch's "to the end"
    start = None if isinstance(start, int) and start == 0 else start
    return ops.index(x, (*[slice(None)] * range(x.ndim)[dim], slice(start, end, step)))


@rule("_unsafe_view", "flatten", "reshape", "squeeze", "unflatten", "view.default")
def _reshape(call: Call, x: Value, *_: Any) -> Value:
    return reshape(x, call.shape())


@rule("expand")
def _expand(call: Call, x: Value, *_: Any, implicit: bool = False) -> Value:
    return ops.broadcast_to(x, call.shape())


@rule("copy", "fill")
def _copy(call: Call, x: Value, source: Value, *_: Any) -> Value:
    return ops.full(call.shape(), source, call.dtype)


@rule("empty", "empty_like", "empty_permuted", "new_empty", "new_zeros", "zeros", "zeros_like")
def _zeros(call: Call, *_: Any) -> Value:
    return ops.zeros(call.shape(), call.dtype)


@rule("new_ones", "ones", "ones_like")
def _ones(call: Call, *_: Any) -> Value:
    return ops.ones(call.shape(), call.dtype)


@rule("full", "full_like", "new_full", "scalar_tensor")
def _full(call: Call, *arguments: Any) -> Value:
    return ops.full(call.shape(), arguments[-1], call.dtype)


@rule("arange")
def _arange(call: Call, *bounds: Value) -> Value:
    steps = ops.arange(*call.shape())
    if len(bounds) == 1:
        return steps
    wide = ops.cast(steps, np.float64 if call.dtype.kind == "f" else np.int64)
    return (wide * bounds[2] if len(bounds) == 3 else wide) + bounds[0]


def _select(x: Value, dim: int, index: Value) -> Value:
    if isinstance(index, Output):
        return ops.take(x, index, dim)
    # A slice is a view, and its gradient costs less than a gather's.
    return ops.squeeze(sliced(x, dim, index, index + 1 or None), dim)


def _split_with_sizes(x: Value, sizes: Sequence[Value], dim: int) -> list[Value]:
    if all(isinstance(size, int) for size in sizes) and len(set(sizes)) == 1:
        return ops.split(x, len(sizes), dim)
    return ops.split(x, list(itertools.accumulate(sizes[:-1])), dim)


def _split(x: Value, size: Any, dim: int) -> list[Value]:
    whole, rest = divmod(layers.known(x.shape[dim], "a split axis"), size)
    return _split_with_sizes(x, [size] * whole + ([rest] if rest else []), dim)


def _unbind(x: Value, dim: int) -> list[Value]:
    return [ops.squeeze(part, dim) for part in _split(x, 1, dim)]


def _concatenate(parts: Sequence[Value], dim: int) -> Value:
    # PyTorch passes over an empty vector, whatever the rank of the other parts.
    kept = [part for part in parts if part.shape != (0,)] or parts[:1]
    return kept[0] if len(kept) == 1 else ops.concatenate(kept, dim)


def _roll(x: Value, shifts: Sequence[Value], dims: Sequence[int]) -> Value:
    for shift, dim in itertools.zip_longest(shifts, dims):
        x = ops.roll(x, shift, dim)
    return x


def _pad(x: Value, widths: Sequence[Value], mode: str = "constant", value: Value = None) -> Value:
    # PyTorch starts at the last axis.
    pads = list(zip(widths[::2], widths[1::2], strict=True))[::-1]
    pads = [(0, 0)] * (x.ndim - len(pads)) + pads
    if any(isinstance(width, Output) for width in widths):
        raise ValueError("the widths must be fixed")
    return layers.pad(x, pads, {"replicate": "edge", "circular": "wrap"}.get(mode, mode), value)


plain({
    "_to_copy alias clone contiguous lift_fresh_copy to type_as": lambda x, *_, **__: x,
    "_local_scalar_dense item": lambda x: ops.stop_gradient(ops.reshape(x, ())),
    "cat": _concatenate,
    "constant_pad_nd": lambda x, widths, value: _pad(x, widths, value=value),
    "detach": ops.stop_gradient,
    "flip": ops.flip,
    "getitem": operator.getitem,
    "pad": _pad,
    "permute": ops.transpose,
    "repeat": ops.tile,
    "roll": _roll,
    "select": _select,
    "slice": sliced,
    "split.Tensor": _split,
    "split_with_sizes": _split_with_sizes,
    "stack": ops.stack,
    "t": ops.transpose,
    "transpose": ops.swapaxes,
    "tril": ops.tril,
    "triu": ops.triu,
    "unbind": _unbind,
    "unsqueeze": ops.expand_dims,
})  # fmt: skip
