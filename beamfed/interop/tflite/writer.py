"""Writes a saved model as a `.tflite` file with a free batch size."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np
import tflite

from beamfed.errors import InputError
from beamfed.graph import ops
from beamfed.graph.core import Operation, Output, Value, constant_of
from beamfed.graph.function import Function
from beamfed.graph.ops.rules import checked_axes
from beamfed.graph.ops.shapes import join_shape
from beamfed.graph.ops.windows import Window
from beamfed.graph.types import TensorType
from beamfed.interop.saved import SavedModel
from beamfed.interop.tflite.emitter import Emitter, Slot
from beamfed.interop.tflite.flatbuffer import ModelFile, serialize, type_code
from beamfed.interop.tflite.lowering import cannot_export, lower
from beamfed.interop.tflite.operators.layers import PADDINGS

_FLOAT = ("float32",)
_NUMBER = (*_FLOAT, "int32")
_WIDE = (*_NUMBER, "int64")
_STORED = (*_WIDE, "bool", "int8", "int16", "uint8")
_CASTABLE = (*_STORED, "uint16", "uint32", "float16", "float64")

# For each op that TFLite has an equivalent of: TFLite's name, and the dtypes that its kernel takes.
_SAME: dict[str, tuple[str, tuple[str, ...]]] = {
    "Abs": ("ABS", _NUMBER),
    "Add": ("ADD", _WIDE),
    "Cast": ("CAST", _CASTABLE),
    "Ceil": ("CEIL", _FLOAT),
    "Cos": ("COS", _FLOAT),
    "Equal": ("EQUAL", (*_WIDE, "bool")),
    "Exp": ("EXP", _FLOAT),
    "Floor": ("FLOOR", _FLOAT),
    "FloorDiv": ("FLOOR_DIV", _NUMBER),
    "FloorMod": ("FLOOR_MOD", _WIDE),
    "Greater": ("GREATER", _WIDE),
    "GreaterEqual": ("GREATER_EQUAL", _WIDE),
    "Less": ("LESS", _WIDE),
    "LessEqual": ("LESS_EQUAL", _WIDE),
    "Log": ("LOG", _FLOAT),
    "LogSoftmax": ("LOG_SOFTMAX", _FLOAT),
    "LogicalAnd": ("LOGICAL_AND", ("bool",)),
    "LogicalNot": ("LOGICAL_NOT", ("bool",)),
    "LogicalOr": ("LOGICAL_OR", ("bool",)),
    "Maximum": ("MAXIMUM", _WIDE),
    "Minimum": ("MINIMUM", _WIDE),
    "Mul": ("MUL", _WIDE),
    "Neg": ("NEG", _WIDE),
    "NotEqual": ("NOT_EQUAL", (*_WIDE, "bool")),
    "Pow": ("POW", _NUMBER),
    "Range": ("RANGE", ("int32", "int64")),
    "RealDiv": ("DIV", _FLOAT),
    "Relu": ("RELU", _FLOAT),
    "Round": ("ROUND", _FLOAT),
    "SelectV2": ("SELECT_V2", _STORED),
    "Sigmoid": ("LOGISTIC", _FLOAT),
    "Sign": ("SIGN", _NUMBER),
    "Sin": ("SIN", _FLOAT),
    "Sqrt": ("SQRT", _FLOAT),
    "Square": ("SQUARE", _FLOAT),
    "Sub": ("SUB", _WIDE),
    "Tanh": ("TANH", _FLOAT),
}
# The most axes that LiteRT's kernels take. Past these, some fail and others end the process.
_MOST_AXES = 8
_FEWER_AXES = {
    **dict.fromkeys(("MatMul", "PadV2"), 5),
    **dict.fromkeys(("ConcatV2", "Max", "Min", "Softmax", "Split", "Sum"), 6),
}
_FUSING = ("Add", "Sub", "Mul", "RealDiv")
_REDUCTIONS = {
    "All": "REDUCE_ALL",
    "Any": "REDUCE_ANY",
    "Max": "REDUCE_MAX",
    "Min": "REDUCE_MIN",
    "Prod": "REDUCE_PROD",
    "Sum": "SUM",
}


def to_tflite(saved: SavedModel) -> bytes:
    function = lower(saved.frozen())
    writer = _Writer(function)
    for name, value in zip(saved.inputs, function.parameters, strict=True):
        if value.dtype.name not in _CASTABLE or value.shape is None:
            raise InputError(f"A .tflite file cannot take the input '{name}', a {value.type}.")
        writer.slots[value] = writer.tensor(value, name)
    for op in function.operations:
        if op.type != "Const" and op.outputs[0] not in writer.fused:
            writer.write(op)
    inputs = tuple(int(writer.slots[value]) for value in function.parameters)
    outputs: list[int] = []
    for name, value in zip(saved.outputs, function.results, strict=True):
        slot = writer.slot(value)
        if slot in (*inputs, *outputs) or writer.tensors[slot].value is not None:
            # Copy it, so that the output has its own name.
            slot = writer.emit("CAST", [slot], value)
        writer.tensors[slot] = dataclasses.replace(writer.tensors[slot], name=name)
        outputs.append(int(slot))
    return serialize(ModelFile(writer.tensors, writer.operators, inputs, tuple(outputs)))


class _Writer(Emitter):
    def __init__(self, function: Function) -> None:
        super().__init__()
        self.fused: set[Output] = set()
        self._users: dict[Output, list[Operation | None]] = defaultdict(list)
        for op in function.operations:
            for value in op.inputs:
                self._users[value].append(op)
        for value in function.results:
            self._users[value].append(None)

    def write(self, op: Operation) -> None:
        if op.type not in _SAME and op.type not in _WRITERS:
            raise cannot_export(op)
        dtypes = _SAME[op.type][1] if op.type in _SAME else _STORED
        for value in op.inputs:
            if value.dtype.name not in dtypes or value.shape is None:
                raise cannot_export(op, f"TFLite's operator does not take {value.type}")
        most = _FEWER_AXES.get(op.type, _MOST_AXES)
        if any(len(value.shape or ()) > most for value in (*op.inputs, *op.outputs)):
            raise cannot_export(op, f"TFLite's operator takes at most {most} axes")
        if op.type == "Cast" and op.outputs[0].dtype.name not in dtypes:
            raise cannot_export(op, f"TFLite's operator does not give {op.outputs[0].dtype}")
        found = _WRITERS.get(op.type, _write_same)(self, op, *op.inputs)
        if found is not None:
            slots = found if isinstance(found, list) else [found]
            self.slots.update(zip(op.outputs, slots, strict=True))

    def layer(self, name: str, inputs: list[Value], y: Output, table: str, **options: Any) -> None:
        """Emits an operator that gives `y`, fused with any ReLU or ReLU6 that follows it."""
        activation = tflite.ActivationFunctionType.NONE
        if y.dtype == np.float32 and (relu := self._only_user(y, "Relu")):
            y, activation = self._fuse(relu), tflite.ActivationFunctionType.RELU
            cap = self._only_user(y, "Minimum")
            if cap and np.array_equal(constant_of(cap.inputs[1]), 6):  # type: ignore[arg-type]
                y, activation = self._fuse(cap), tflite.ActivationFunctionType.RELU6
        options["FusedActivationFunction"] = activation
        self.slots[y] = self.emit(name, inputs, y, table, **options)

    def with_bias(self, y: Output) -> tuple[Output, Value]:
        """Fuses a bias that is added to `y`, and returns the sum and the bias.

        If no bias follows, it returns `y` and zeros.
        """
        channels = y.shape[-1] if y.shape else None
        if add := self._only_user(y, "Add"):
            bias = constant_of(add.inputs[add.inputs[0] == y])
            is_bias = bias is not None and bias.shape[-1:] == (channels,) and bias.size == channels
            if is_bias and add.outputs[0].shape == y.shape:
                return self._fuse(add), np.ravel(bias)  # type: ignore[arg-type]
        return y, np.zeros(channels or 0, np.float32)

    def _only_user(self, value: Output, op_type: str) -> Operation | None:
        first, *others = self._users[value]
        return first if first and first.type == op_type and not others else None

    def _fuse(self, op: Operation) -> Output:
        self.fused.add(op.outputs[0])
        return op.outputs[0]


# Each function takes the writer, the node and its inputs. It returns the slots of the outputs, or
# None if it has recorded them in the writer itself.
_WRITERS: dict[str, Callable[..., Any]] = {}


def _writes(*op_types: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        _WRITERS.update(dict.fromkeys(op_types, function))
        return function

    return register


def _write_same(out: _Writer, op: Operation, *inputs: Output) -> Slot | None:
    name = _SAME[op.type][0]
    if op.type not in _FUSING:
        return out.emit(name, inputs, op.outputs[0])
    out.layer(name, list(inputs), op.outputs[0], name.title())
    return None


@_writes("MatMul")
def _matmul(out: _Writer, op: Operation, a: Output, b: Output) -> Slot | None:
    if a.dtype != np.float32:
        raise cannot_export(op, f"TFLite's operator does not take {a.type}")
    flip_a, flip_b = op.attrs["transpose_a"], op.attrs["transpose_b"]
    weights = constant_of(b)
    if weights is None or weights.ndim != 2 or flip_a:
        y = op.outputs[0]
        return out.emit("BATCH_MATMUL", [a, b], y, "BatchMatMul", AdjX=flip_a, AdjY=flip_b)
    y, bias = out.with_bias(op.outputs[0])
    inputs = [a, weights if flip_b else weights.T, bias]
    out.layer("FULLY_CONNECTED", inputs, y, "FullyConnected", KeepNumDims=a.ndim > 2)
    return None


@_writes("Conv2D", "DepthwiseConv2dNative")
def _conv(out: _Writer, op: Operation, x: Output, filters: Output) -> None:
    height, width, _, outputs = TensorType(filters.dtype, filters.shape).dims
    image, options = _padded(out, op, x, (height, width), 0)
    options["DilationHFactor"], options["DilationWFactor"] = op.attrs["dilations"]
    y, bias = out.with_bias(op.outputs[0])
    if op.type == "Conv2D":
        inputs = [image, _transposed(out, filters, (3, 0, 1, 2)), bias]
        out.layer("CONV_2D", inputs, y, "Conv2D", **options)
    elif (known := constant_of(filters)) is None:
        raise cannot_export(op, "its filters must be constant")
    else:
        inputs = [image, known.reshape(1, *known.shape[:2], -1), bias]
        options["DepthMultiplier"] = outputs
        out.layer("DEPTHWISE_CONV_2D", inputs, y, "DepthwiseConv2D", **options)


@_writes("Conv2DBackpropInput")
def _transposed_conv(
    out: _Writer, op: Operation, filters: Output, x: Output, *sizes: Output
) -> Slot:
    y, strides, padding = op.outputs[0], op.attrs["strides"], op.attrs["padding"]
    if op.attrs["dilations"] != (1, 1):
        raise cannot_export(op, "TFLite's operator has no dilation")
    dims = list(join_shape(op.attrs["shape"], sizes))
    widths = [(0, 0)] * 2 if isinstance(padding, str) else padding
    if any(map(any, widths)):  # The whole result is made, and then cropped.
        if not all(isinstance(d, int) for d in dims[1:3]):
            raise cannot_export(op, "with this padding, the image's size must be fixed")
        dims[1:3] = (d + sum(pair) for d, pair in zip(dims[1:3], widths, strict=True))
    whole = TensorType(y.dtype, [d if isinstance(d, int) else None for d in dims])
    inputs = [out.shape(dims), _transposed(out, filters, (2, 0, 1, 3)), x]
    options = {"StrideH": strides[0], "StrideW": strides[1], "Padding": int(padding != "SAME")}
    result = out.emit("TRANSPOSE_CONV", inputs, whole, "TransposeConv", **options)
    crops = [(low, -high or None, 1) for low, high in ((0, 0), *widths, (0, 0))]
    return _emit_slice(out, result, crops, y) if any(map(any, widths)) else result


@_writes("MaxPool", "AvgPool")
def _pool(out: _Writer, op: Operation, x: Output) -> None:
    size, is_max = op.attrs["ksize"], op.type == "MaxPool"
    image, options = _padded(out, op, x, size, -np.inf if is_max else 0)
    options["FilterHeight"], options["FilterWidth"] = size
    y = op.outputs[0]
    if is_max or image is x:
        out.layer("MAX_POOL_2D" if is_max else "AVERAGE_POOL_2D", [image], y, "Pool2D", **options)
        return
    if None in (sides := TensorType(x.dtype, x.shape).dims[1:3]):
        raise cannot_export(op, "with this padding, the image's size must be fixed")
    # Explicit padding now counts in the average, so divide by each window's share of real pixels.
    real = ops.pad(np.ones((1, *sides, 1), np.float32), [(0, 0), *op.attrs["padding"], (0, 0)])
    diluted = out.emit("AVERAGE_POOL_2D", [image], y, "Pool2D", **options)
    out.layer("DIV", [diluted, ops.avg_pool(real, size, op.attrs["strides"])], y, "Div")


def _padded(
    out: _Writer, op: Operation, x: Output, size: Any, filler: float
) -> tuple[Value, dict[str, Any]]:
    """Returns the image and the options for a windowed operator.

    TFLite's operators pad only as SAME or VALID, so any other padding is emitted as a separate
    operator.
    """
    strides, padding = op.attrs["strides"], op.attrs["padding"]
    dims, image = TensorType(x.dtype, x.shape).dims, x
    if not isinstance(padding, str):
        same = Window(dims, size, strides, "SAME", op.attrs.get("dilations", (1, 1)))
        if None not in dims[1:3] and tuple(same.pads) == padding:
            padding = "SAME"
        else:
            widths, padding = [(0, 0), *padding, (0, 0)], "VALID"
            if any(map(any, widths)):
                grown = [d and d + sum(pair) for d, pair in zip(dims, widths, strict=True)]
                inputs = [x, widths, np.float32(filler)]
                image = out.emit("PADV2", inputs, TensorType(x.dtype, grown))  # type: ignore[assignment]
    return image, {"Padding": PADDINGS.index(padding), "StrideH": strides[0], "StrideW": strides[1]}


def _transposed(out: _Writer, x: Output, order: tuple[int, ...]) -> Value:
    if (known := constant_of(x)) is not None:
        return known.transpose(order)
    dims = TensorType(x.dtype, x.shape).dims
    return out.emit("TRANSPOSE", [x, order], TensorType(x.dtype, [dims[axis] for axis in order]))


@_writes("Reshape", "ExpandDims", "Squeeze")
def _reshape(out: _Writer, op: Operation, x: Output, *sizes: Output) -> Slot:
    y = op.outputs[0]
    dims = TensorType(y.dtype, y.shape).dims
    if dims.count(None) <= 1:
        return out.emit("RESHAPE", [x, out.shape([-1 if d is None else d for d in dims])], y)
    if op.type == "Reshape":
        return out.emit("RESHAPE", [x, out.shape(join_shape(op.attrs["shape"], sizes))], y)
    if op.type == "Squeeze":
        return out.emit("SQUEEZE", [x], y, "Squeeze", SqueezeDims=op.attrs["squeeze_dims"])
    slot, new = out.slot(x), sorted(checked_axes(op.attrs["dim"], y.ndim))
    for done, axis in enumerate(new, 1):
        so_far = [d for at, d in enumerate(dims) if at not in new[done:]]
        slot = out.emit("EXPAND_DIMS", [slot, axis], TensorType(y.dtype, so_far))
    return slot


@_writes("Size")
def _size(out: _Writer, op: Operation, x: Output) -> Slot:
    y, axis, vector = op.outputs[0], op.attrs["axis"], TensorType(np.int32, [x.ndim])
    shape = out.emit("SHAPE", [x], vector, "Shape", OutType=type_code(y.dtype))
    if axis is None:
        return out.emit("REDUCE_PROD", [shape, [0]], y, "Reducer")
    return out.emit("GATHER", [shape, axis % x.ndim], y, "Gather")


def _emit_slice(out: _Writer, x: Value, slices: Any, y: Output) -> Slot:
    starts, stops, steps = zip(*slices, strict=True)
    begin, end = (
        sum(1 << axis for axis, bound in enumerate(bounds) if bound is None)
        for bounds in (starts, stops)
    )
    limit = np.iinfo(np.int32).max
    bounds = [[max(-limit, min(limit, b or 0)) for b in side] for side in (starts, stops)]
    inputs = [x, *bounds, [step or 1 for step in steps]]
    return out.emit("STRIDED_SLICE", inputs, y, "StridedSlice", BeginMask=begin, EndMask=end)


@_writes("OneHot")
def _one_hot(out: _Writer, op: Operation, x: Output) -> Slot:
    y = op.outputs[0]
    indices = x if x.dtype == np.int32 else out.emit("CAST", [x], TensorType(np.int32, x.shape))
    inputs = [indices, op.attrs["depth"], y.dtype.type(1), y.dtype.type(0)]
    return out.emit("ONE_HOT", inputs, y, "OneHot", Axis=-1)


@_writes("GatherV2")
def _gather(out: _Writer, op: Operation, x: Output, indices: Output) -> Slot:
    wide = TensorType(np.int32, indices.shape)
    places = indices if indices.dtype.name in _WIDE else out.emit("CAST", [indices], wide)
    return out.emit("GATHER", [x, places], op.outputs[0], "Gather", Axis=op.attrs["axis"] % x.ndim)


@_writes(*_REDUCTIONS)
def _reduce(out: _Writer, op: Operation, x: Output) -> Slot:
    axes = np.array(checked_axes(op.attrs["reduction_indices"], x.ndim), np.int32)
    name, keep = _REDUCTIONS[op.type], op.attrs["keep_dims"]
    return out.emit(name, [x, axes], op.outputs[0], "Reducer", KeepDims=keep)


@_writes("ArgMax", "ArgMin")
def _position(out: _Writer, op: Operation, x: Output) -> Slot:
    y, name = op.outputs[0], op.type.upper().replace("ARG", "ARG_")
    return out.emit(name, [x, op.attrs["dimension"]], y, op.type, OutputType=type_code(y.dtype))


@_writes("TopKIndices")
def _top_k(out: _Writer, op: Operation, x: Output) -> Slot:
    y = op.outputs[0]
    return out.emit_many("TOPK_V2", [x, op.attrs["k"]], [TensorType(x.dtype, y.shape), y], "")[1]


@_writes("Split")
def _split(out: _Writer, op: Operation, x: Output) -> list[Slot]:
    inputs = [op.attrs["split_dim"], x]
    return out.emit_many("SPLIT", inputs, op.outputs, "Split", NumSplits=op.num_outputs)


_BRIEF: dict[str, Any] = {
    "BroadcastTo": lambda out, op, x, *sizes: out.emit(
        "BROADCAST_TO", [x, out.shape(join_shape(op.attrs["shape"], sizes))], *op.outputs
    ),
    "ConcatV2": lambda out, op, *parts: out.emit(
        "CONCATENATION", parts, *op.outputs, "Concatenation", Axis=op.attrs["axis"]
    ),
    "Cumsum": lambda out, op, x: out.emit("CUMSUM", [x, op.attrs["axis"]], *op.outputs, "Cumsum"),
    "PadV2": lambda out, op, x, filler: out.emit(
        "PADV2", [x, op.attrs["paddings"], filler], *op.outputs
    ),
    "Softmax": lambda out, op, x: out.emit("SOFTMAX", [x], *op.outputs, "Softmax", Beta=1.0),
    "StridedSlice": lambda out, op, x: _emit_slice(out, x, op.attrs["slices"], *op.outputs),
    "Transpose": lambda out, op, x: out.emit("TRANSPOSE", [x, op.attrs["perm"]], *op.outputs),
}
_WRITERS.update(_BRIEF)
