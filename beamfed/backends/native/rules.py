"""Chooses the C kernel for each node, and encodes the node's attributes as integers for it.

A node that has no C kernel is left to its NumPy kernel.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from beamfed.backends.fusion import ADD_PRODUCT
from beamfed.graph.core import Operation, Output
from beamfed.graph.definitions import OpDef
from beamfed.graph.ops import (
    convolution,
    elementwise,
    indexing,
    joining,
    linear,
    loops,
    neural,
    pooling,
    random,
    reductions,
    shapes,
    sorting,
)
from beamfed.graph.ops.rules import checked_axes
from beamfed.graph.ops.windows import Window
from beamfed.graph.types import Dims, TensorType

_MAX_RANK = 8
# Bounds and sizes are capped at this, so that no arithmetic on them overflows in C.
_LONGEST = 2**40


class Call(NamedTuple):
    """A C kernel's name, and the attributes that it is called with."""

    kernel: str
    attrs: Sequence[int | None] = ()
    ufunc: np.ufunc | None = None  # the ufunc whose inner loop the kernel runs
    takes_tensors: bool = True


Rule = Callable[[Operation], Call | None]


def call_for(op: Operation) -> Call | None:
    if op.definition in _FOR_ANY_VALUES:
        return _FOR_ANY_VALUES[op.definition](op)._replace(takes_tensors=False)
    results = () if op.definition is loops.BATCH else op.outputs
    if op.definition not in _FOR_TENSORS or not all(map(_is_plain, (*op.inputs, *results))):
        return None
    return _FOR_TENSORS[op.definition](op)


def _is_plain(value: Output) -> bool:
    """Returns whether the value is a numeric or boolean tensor, of a known rank that C accepts."""
    kind = value.type
    if not isinstance(kind, TensorType) or kind.shape is None:
        return False
    return kind.dtype.kind in "biuf" and len(kind.shape) <= _MAX_RANK


def _for_floats(rule: Rule) -> Rule:
    return lambda op: rule(op) if op.outputs[0].dtype == np.float32 else None


def _named(kernel: str, *attrs: str) -> Rule:
    return lambda op: Call(kernel, [op.attrs[name] for name in attrs])


def _shaped(kernel: str, ufunc: np.ufunc | None = None) -> Rule:
    return lambda op: Call(kernel, op.attrs["shape"], ufunc)


def _axis(op: Operation, name: str) -> int:
    return int(op.attrs[name] % op.inputs[0].ndim)


def _size(op: Operation) -> Call:
    return Call("size", [None if op.attrs["axis"] is None else _axis(op, "axis")])


def _expand_dims(op: Operation) -> Call:
    rank, old = op.outputs[0].ndim, itertools.count()
    new = checked_axes(op.attrs["dim"], rank)
    return Call("rearrange", [None if axis in new else next(old) for axis in range(rank)])


def _squeeze(op: Operation) -> Call:
    rank = op.inputs[0].ndim
    gone = checked_axes(op.attrs["squeeze_dims"], rank)
    return Call("rearrange", [axis for axis in range(rank) if axis not in gone])


def _bounds(op: Operation) -> list[int | None]:
    bounds = (bound for each in op.attrs["slices"] for bound in each)
    return [bound and max(-_LONGEST, min(bound, _LONGEST)) for bound in bounds]


def _unslice(op: Operation) -> Call | None:
    fits = len(op.attrs["shape"]) == len(op.attrs["slices"])
    return Call("unslice", [*op.attrs["shape"], *_bounds(op)]) if fits else None


def _along_first_axis(kernel: str) -> Rule:
    def rule(op: Operation) -> Call | None:
        fits = _axis(op, "axis") == 0 and op.inputs[1].dtype in (np.int32, np.int64)
        return Call(kernel) if fits else None

    return rule


def _argsort_of_keys(op: Operation) -> Call | None:
    keys = op.inputs[0]
    fits = keys.dtype == np.uint64 and _axis(op, "axis") == keys.ndim - 1
    return Call("argsort") if fits else None


def _reduction(ufunc: np.ufunc) -> Rule:
    def rule(op: Operation) -> Call | None:
        (x,) = op.inputs
        if x.dtype == np.float16:  # NumPy sums these at a greater width
            return None
        start = ufunc.identity
        if start is None:
            start = reductions.extreme(x.dtype, highest=ufunc is np.minimum)
        start_bytes = int.from_bytes(np.array(start, x.dtype).tobytes(), "little", signed=True)
        axes = sum(1 << axis for axis in checked_axes(op.attrs["reduction_indices"], x.ndim))
        return Call("reduce", [axes, op.attrs["keep_dims"], start_bytes], ufunc)

    return rule


def _ufunc(op: Operation) -> Call | None:
    ufunc = op.definition.kernel
    assert isinstance(ufunc, np.ufunc)
    # NumPy's integer power loop raises a Python error for a negative exponent, so C must not call
    # it.
    raises = ufunc is np.power and op.outputs[0].dtype.kind != "f"
    return None if raises else Call("ufunc", ufunc=ufunc)


def _cast(op: Operation) -> Call | None:
    source, target = op.inputs[0].dtype, op.outputs[0].dtype
    numbers = np.int32, np.int64, np.float32, np.float64
    is_key = target == np.uint64 and source.kind != "f"
    fits = source in (np.bool_, np.uint8, *numbers) and (target in numbers or is_key)
    return Call("cast") if fits else None


def _cross_entropy(op: Operation) -> Call | None:
    return Call("cross_entropy", ufunc=np.add) if op.inputs[1].dtype == np.int32 else None


def _windowed(kernel: str, image: Dims | None, size: Dims | None, op: Operation) -> Call | None:
    """Returns the call of a kernel on images, whose attributes are `Window` of images.c."""
    if image is None or size is None or None in (*image[1:], *size):
        return None
    geometry = {n: op.attrs[n] for n in ("strides", "padding", "dilations") if n in op.attrs}
    window = Window(image, size[:2], **geometry)
    before, after = zip(*window.pads, strict=True)
    pairs = image[1:3], window.size, window.strides, window.dilations, before, after, window.out
    attrs: list[Any] = [number for pair in pairs for number in pair]
    return Call(kernel, attrs) if max(attrs) < 2**16 else None


def _pooling(kernel: str) -> Rule:
    return lambda op: _windowed(kernel, op.inputs[0].shape, op.attrs["ksize"], op)


_FOR_ANY_VALUES: dict[OpDef, Callable[[Operation], Call]] = {
    elementwise.CHECK: lambda op: Call("check"),
    loops.SCAN: lambda op: Call("scan", [op.attrs[n] for n in ("num_carry", "num_xs", "reverse")]),
    loops.STACK: lambda op: Call("stack"),
    loops.UNSTACK: lambda op: Call("identity"),
}

_FOR_FLOATS: dict[OpDef, Rule] = {
    ADD_PRODUCT: _named("add_product", "transpose_a", "transpose_b"),
    convolution.CONV.forward: lambda op: _windowed(
        "convolve", op.inputs[0].shape, op.inputs[1].shape, op
    ),
    convolution.CONV.to_filter: lambda op: _windowed(
        "convolve_to_filter", op.inputs[0].shape, op.attrs["shape"], op
    ),
    convolution.CONV.to_input: lambda op: _windowed(
        "convolve_to_input", op.attrs["shape"], op.inputs[0].shape, op
    ),
    elementwise.OP_OF[elementwise.relu]: _named("relu"),
    elementwise.OP_OF[elementwise.relu_gradient]: _named("relu_gradient"),
    elementwise.OP_OF[elementwise.sigmoid]: _named("sigmoid"),
    indexing.SCATTER_ADD: _along_first_axis("scatter_add"),
    linear.MATMUL: _named("matmul", "transpose_a", "transpose_b"),
    neural.CROSS_ENTROPY: _cross_entropy,
    pooling.MAX_POOL: _pooling("max_pool"),
    pooling.MAX_UNPOOL: _pooling("max_unpool"),
    shapes.SUM_TO: _shaped("sum_to", np.add),
}

_FOR_TENSORS: dict[OpDef, Rule] = {
    **{op: _ufunc for op in elementwise.DEFINITIONS if isinstance(op.kernel, np.ufunc)},
    **{op: _for_floats(rule) for op, rule in _FOR_FLOATS.items()},
    elementwise.CAST: _cast,
    elementwise.SELECT: _named("choose"),
    indexing.GATHER: _along_first_axis("gather"),
    indexing.SLICE: lambda op: Call("slice", _bounds(op)),
    indexing.UNSLICE: _unslice,
    joining.CONCAT: lambda op: Call("concat", [_axis(op, "axis")]),
    joining.SPLIT: lambda op: Call("split", [_axis(op, "split_dim")]),
    loops.BATCH: lambda op: Call("batch", [_axis(op, "axis"), min(op.attrs["size"], _LONGEST)]),
    random.BITS: _shaped("random_bits"),
    random.FOLD_IN: _named("fold_in"),
    reductions.ALL: _reduction(np.logical_and),
    reductions.ANY: _reduction(np.logical_or),
    reductions.MAX: _reduction(np.maximum),
    reductions.MIN: _reduction(np.minimum),
    reductions.SUM: _reduction(np.add),
    shapes.BROADCAST_TO: _shaped("broadcast_to"),
    shapes.EXPAND_DIMS: _expand_dims,
    shapes.RANGE: lambda op: Call("range") if op.outputs[0].dtype == np.int32 else None,
    shapes.RESHAPE: _shaped("reshape"),
    shapes.SIZE: _size,
    shapes.SQUEEZE: _squeeze,
    shapes.TRANSPOSE: lambda op: Call("rearrange", op.attrs["perm"]),
    sorting.ARGSORT: _argsort_of_keys,
}
