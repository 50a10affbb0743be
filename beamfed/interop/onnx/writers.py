"""A writer for each op that can be exported, which adds the equivalent ONNX nodes.

A writer takes the builder, the node and the names of its inputs. It returns the names of the
outputs.
"""

import abc
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from beamfed.graph.core import Operation
from beamfed.graph.function import Function
from beamfed.graph.ops import rules
from beamfed.graph.ops.shapes import join_shape
from beamfed.graph.ops.windows import Window
from beamfed.interop.onnx.file import DTYPES, onnx

_CODES = {dtype: code for code, dtype in DTYPES.items()}
_TO_CHANNELS_FIRST, _TO_CHANNELS_LAST = (0, 3, 1, 2), (0, 2, 3, 1)
_END = np.iinfo(np.int64).max


class Builder(abc.ABC):
    """Adds nodes to an ONNX graph.

    An input of a node may be a name, an array, or Python ints, which become int64.
    """

    @abc.abstractmethod
    def many(self, count: int, operator: str, *inputs: Any, **attrs: Any) -> list[str]:
        """Adds a node, and gives the names of its `count` outputs."""

    @abc.abstractmethod
    def transpose(self, x: str, perm: Sequence[int]) -> str: ...

    @abc.abstractmethod
    def body(self, function: Function, own: int, shared: Sequence[str]) -> Any:
        """Returns `function` as a subgraph.

        Its first `own` parameters become the subgraph's inputs, and the rest are the outer values
        that `shared` names.
        """

    def __call__(self, operator: str, *inputs: Any, **attrs: Any) -> str:
        return self.many(1, operator, *inputs, **attrs)[0]

    def constant(self, value: Any) -> str:
        # We write a node rather than an initializer, so that no importer takes it for a weight.
        array = np.asarray(value, getattr(value, "dtype", np.int64))
        return self("Constant", value=onnx().numpy_helper.from_array(array))

    def cast(self, x: str, dtype: Any) -> str:
        return self("Cast", x, to=_CODES[np.dtype(dtype)])

    def shape(self, dims: Sequence[int | None], sizes: Sequence[str]) -> Any:
        """Joins an op's `shape` attribute and its `sizes` inputs into one vector."""
        if not sizes:
            return list(dims)
        traced = [self("Unsqueeze", self.cast(size, np.int64), [0]) for size in sizes]
        parts = [d if isinstance(d, str) else [d] for d in join_shape(tuple(dims), traced)]
        return self("Concat", *parts, axis=0)


Writer: TypeAlias = Callable[..., str | list[str]]


def _dtype(op: Operation) -> np.dtype[Any]:
    """Returns the dtype of the op's last input. The first would not do: it may be a condition."""
    return op.inputs[-1].dtype


def _same(operator: str, for_booleans: str | None = None) -> Writer:
    def write(b: Builder, op: Operation, *inputs: str) -> str:
        return b(for_booleans if for_booleans and _dtype(op).kind == "b" else operator, *inputs)

    return write


def _is_nan(b: Builder, op: Operation, x: str) -> str:
    return b("IsNaN", x if _dtype(op).kind == "f" else b.cast(x, np.float32))


def _is_finite(b: Builder, op: Operation, x: str) -> str:
    return b("Not", _is_nan(b, op, b("Sub", x, x)))


def _mod(b: Builder, op: Operation, x: str, y: str) -> str:
    if _dtype(op).kind != "f":
        return b("Mod", x, y)
    return b("Sub", x, b("Mul", _floor_divide(b, op, x, y), y))


def _floor_divide(b: Builder, op: Operation, x: str, y: str) -> str:
    if _dtype(op).kind == "f":
        return b("Floor", b("Div", x, y))
    return b("Div", b("Sub", x, b("Mod", x, y)), y)


def _select(b: Builder, op: Operation, condition: str, t: str, e: str) -> str:
    if _dtype(op).kind == "b":  # onnxruntime has no Where for booleans
        return b("Or", b("And", condition, t), b("And", b("Not", condition), e))
    return b("Where", condition, t, e)


def _size(b: Builder, op: Operation, x: str) -> str:
    axis = op.attrs["axis"]
    return b.cast(b("Size", x) if axis is None else b("Gather", b("Shape", x), axis), np.int32)


def _slice(b: Builder, op: Operation, x: str) -> str:
    spans = []
    for axis, (start, stop, step) in enumerate(op.attrs["slices"]):
        first, last = (0, _END) if (step or 1) > 0 else (-1, -_END)
        span = first if start is None else start, last if stop is None else stop, axis, step or 1
        spans += [span] if span != (0, _END, axis, 1) else []
    return b("Slice", x, *zip(*spans, strict=True)) if spans else x


def _indices(b: Builder, op: Operation, x: str) -> str:
    return x if _dtype(op) in (np.int32, np.int64) else b.cast(x, np.int64)


def _one_hot(b: Builder, op: Operation, x: str) -> str:
    # We avoid OneHot, because runtimes support it for few dtypes.
    ids = b("Unsqueeze", b.cast(x, np.int64), [-1])
    return b.cast(b("Equal", ids, np.arange(op.attrs["depth"])), op.attrs["dtype"])


def _pad(b: Builder, op: Operation, x: str, filler: str) -> str:
    if not op.attrs["paddings"]:  # The input is a scalar, which ONNX Runtime refuses to pad.
        return b("Identity", x)
    return b("Pad", x, np.array(op.attrs["paddings"], np.int64).T.ravel(), filler)


def _matmul(b: Builder, op: Operation, *inputs: str) -> str:
    operands = []
    for name, value, side in zip(inputs, op.inputs, "ab", strict=True):
        *stack, rows, columns = range(value.ndim)
        swap = op.attrs[f"transpose_{side}"]
        operands.append(b.transpose(name, (*stack, columns, rows)) if swap else name)
    return b("MatMul", *operands)


def _reduction(operator: str) -> Writer:
    def write(b: Builder, op: Operation, x: str) -> str:
        axes = rules.checked_axes(op.attrs["reduction_indices"], op.inputs[0].ndim)
        if not axes:
            return x
        keepdims = int(op.attrs["keep_dims"])
        if _dtype(op).kind == "b":
            return b.cast(b(operator, b.cast(x, np.int32), axes, keepdims=keepdims), bool)
        return b(operator, x, axes, keepdims=keepdims)

    return write


def _position(operator: str) -> Writer:
    def write(b: Builder, op: Operation, x: str) -> str:
        is_narrow = _dtype(op).kind in "biu" and _dtype(op).itemsize < 4
        x = b.cast(x, np.int32) if is_narrow else x  # ONNX Runtime lacks some narrow dtypes here.
        return b.cast(b(operator, x, axis=op.attrs["dimension"], keepdims=0), np.int32)

    return write


def _top(b: Builder, x: str, k: int | None, **attrs: int) -> str:
    if k is None:
        raise NotImplementedError("the sorted axis has no fixed length")
    return b.cast(b.many(2, "TopK", x, [k], **attrs)[1], np.int32)


def _argsort(b: Builder, op: Operation, x: str) -> str:
    axis = op.attrs["axis"]
    return _top(b, x, (op.inputs[0].shape or ())[axis], axis=axis, largest=0)


def _geometry(op: Operation, image: Any, size: Any) -> dict[str, Any]:
    attrs = op.attrs
    dilations = attrs.get("dilations", (1, 1))
    window = Window(image, size, attrs["strides"], attrs["padding"], dilations)
    geometry: dict[str, Any] = {"kernel_shape": size, "strides": window.strides}
    geometry |= {"dilations": dilations} if dilations != (1, 1) else {}
    if attrs["padding"] == "SAME" and None in image[1:3]:
        return {**geometry, "auto_pad": "SAME_UPPER"}
    return {**geometry, "pads": [pads[side] for side in (0, 1) for pads in window.pads]}


def _on_images(b: Builder, operator: str, x: str, *others: str, **attrs: Any) -> str:
    y = b(operator, b.transpose(x, _TO_CHANNELS_FIRST), *others, **attrs)
    return b.transpose(y, _TO_CHANNELS_LAST)


def _convolution(b: Builder, op: Operation, x: str, w: str) -> str:
    image, filters = (value.shape or () for value in op.inputs)
    groups = filters[2] if op.type == "DepthwiseConv2dNative" else 1
    w = w if groups == 1 else b("Reshape", w, (*filters[:2], 1, -1))
    geometry = _geometry(op, image, filters[:2])
    return _on_images(b, "Conv", x, b.transpose(w, (3, 2, 0, 1)), group=groups, **geometry)


def _transposed_convolution(b: Builder, op: Operation, w: str, x: str, *_: str) -> str:
    filters, given, image = (value.shape or () for value in (*op.inputs[:2], op.outputs[0]))
    if None in (*given[1:3], *image[1:3]):
        raise NotImplementedError("its images have no fixed size")
    geometry = _geometry(op, image, filters[:2])
    size, (strides, dilations) = np.array(filters[:2]), (op.attrs["strides"], op.attrs["dilations"])
    reached = (np.array(given[1:3]) - 1) * strides + (size - 1) * dilations + 1
    extra = (np.array(image[1:3]) + np.reshape(geometry["pads"], (2, 2)).sum(0) - reached).tolist()
    w = b.transpose(w, (3, 2, 0, 1))
    return _on_images(b, "ConvTranspose", x, w, output_padding=extra, **geometry)


def _pool(operator: str) -> Writer:
    return lambda b, op, x: _on_images(
        b, operator, x, **_geometry(op, op.inputs[0].shape, op.attrs["ksize"])
    )


def _scan(b: Builder, op: Operation, *inputs: str) -> list[str]:
    carried, sequences = op.attrs["num_carry"], op.attrs["num_xs"]
    own, outputs = carried + sequences, op.num_outputs - carried
    attrs = {"body": b.body(op.attrs["body"], own, inputs[own:]), "num_scan_inputs": sequences}
    if op.attrs["reverse"]:
        attrs["scan_input_directions"] = [1] * sequences
        attrs["scan_output_directions"] = [1] * outputs or None
    return b.many(op.num_outputs, "Scan", *inputs[:own], **attrs)


def _split(b: Builder, op: Operation, x: str) -> list[str]:
    return b.many(
        op.num_outputs, "Split", x, axis=op.attrs["split_dim"], num_outputs=op.num_outputs
    )


def _one(op: Operation) -> Any:
    return np.ones((), _dtype(op))


_SAME_NAME = (
    "Abs Add Ceil Cos Equal Erf Exp Floor Greater Less Log LogSoftmax Mul Neg Pow Relu Round "
    "Range Sigmoid Sign Sin Softmax Sqrt Sub Tanh"
)
WRITERS: dict[str, Writer] = {
    **{name: _same(name) for name in _SAME_NAME.split()},
    # ONNX has no assertion, so a Check passes its value on.
    **dict.fromkeys(("Check", "FromSequence", "ToSequence"), lambda b, op, x, *_: x),
    "All": _reduction("ReduceMin"),
    "Any": _reduction("ReduceMax"),
    "ArgMax": _position("ArgMax"),
    "ArgMin": _position("ArgMin"),
    "ArgSort": _argsort,
    "AvgPool": _pool("AveragePool"),
    "BitwiseAnd": _same("BitwiseAnd", "And"),
    "BitwiseOr": _same("BitwiseOr", "Or"),
    "BitwiseXor": _same("BitwiseXor", "Xor"),
    "BroadcastTo": lambda b, op, x, *sizes: b("Expand", x, b.shape(op.attrs["shape"], sizes)),
    "Cast": lambda b, op, x: b.cast(x, op.attrs["dtype"]),
    "ConcatV2": lambda b, op, *values: b("Concat", *values, axis=op.attrs["axis"]),
    "Const": lambda b, op: b.constant(op.attrs["value"]),
    "Conv2D": _convolution,
    "Conv2DBackpropInput": _transposed_convolution,
    "Cumsum": lambda b, op, x: b("CumSum", x, op.attrs["axis"]),
    "DepthwiseConv2dNative": _convolution,
    "ExpandDims": lambda b, op, x: b("Unsqueeze", x, np.array(op.attrs["dim"], np.int64, ndmin=1)),
    "Expm1": lambda b, op, x: b("Sub", b("Exp", x), _one(op)),
    "FloorDiv": _floor_divide,
    "FloorMod": _mod,
    "GatherV2": lambda b, op, x, i: b("Gather", x, _indices(b, op, i), axis=op.attrs["axis"]),
    "GreaterEqual": _same("GreaterOrEqual"),
    "Invert": _same("BitwiseNot", "Not"),
    "IsFinite": _is_finite,
    "IsNan": _is_nan,
    "LessEqual": _same("LessOrEqual"),
    "Log1p": lambda b, op, x: b("Log", b("Add", x, _one(op))),
    "LogicalAnd": _same("And"),
    "LogicalNot": _same("Not"),
    "LogicalOr": _same("Or"),
    "MatMul": _matmul,
    "Max": _reduction("ReduceMax"),
    "MaxPool": _pool("MaxPool"),
    "Maximum": _same("Max"),
    "Min": _reduction("ReduceMin"),
    "Minimum": _same("Min"),
    "NotEqual": lambda b, op, x, y: b("Not", b("Equal", x, y)),
    "OneHot": _one_hot,
    "PadV2": _pad,
    "Prod": _reduction("ReduceProd"),
    "RealDiv": _same("Div"),
    "Reshape": lambda b, op, x, *sizes: b("Reshape", x, b.shape(op.attrs["shape"], sizes)),
    "Scan": _scan,
    "SelectV2": _select,
    "Size": _size,
    "Split": _split,
    "Square": lambda b, op, x: b("Mul", x, x),
    "Squeeze": lambda b, op, x: b("Squeeze", x, op.attrs["squeeze_dims"]),
    "StridedSlice": _slice,
    "Sum": _reduction("ReduceSum"),
    "TopKIndices": lambda b, op, x: _top(b, x, op.attrs["k"]),
    "Transpose": lambda b, op, x: b.transpose(x, op.attrs["perm"]),
}
