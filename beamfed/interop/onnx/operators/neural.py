"""Convolution, pooling, normalization, resizing and recurrent layers."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from beamfed.graph import ops
from beamfed.graph.core import Output, Value
from beamfed.graph.ops import foreign
from beamfed.interop import layers, recurrent
from beamfed.interop.onnx.operators.registry import Node, importer, require, widened

_PLANAR = "one or two spatial axes"


def _pads(auto_pad: str, pads: Any, x: Value, needed: Callable[[int], int]) -> layers.Pads:
    """Returns each axis's padding. `needed(axis)` is the total that the SAME modes ask for."""
    rank = layers.spatial_rank(x)
    if auto_pad in ("NOTSET", "VALID"):
        pads = pads or [0] * 2 * rank
        return list(zip(pads[:rank], pads[rank:], strict=True))
    require(auto_pad in ("SAME_UPPER", "SAME_LOWER"), f"auto_pad={auto_pad!r}")
    halves = [(total // 2, total - total // 2) for total in map(needed, range(rank))]
    return halves if auto_pad == "SAME_UPPER" else [(high, low) for low, high in halves]


def _to_keep_size(x: Value, window: Any, strides: Any, dilations: Any) -> Callable[[int], int]:
    def needed(axis: int) -> int:
        stride = strides[axis]
        length = layers.known(x.shape[2 + axis], "a strided image") if stride > 1 else 1
        return int(max((window[axis] - 1) * dilations[axis] - (length - 1) % stride, 0))

    return needed


def _or_ones(x: Value, *settings: Any) -> list[Any]:
    return [setting or [1] * layers.spatial_rank(x) for setting in settings]


@importer("Conv", limits=_PLANAR)
def _conv(
    x: Value, w: Value, bias: Value = None, *, auto_pad: str = "NOTSET", dilations: Any = None,
    group: int = 1, kernel_shape: Any = None, pads: Any = None, strides: Any = None,
) -> Value:  # fmt: skip
    strides, dilations = _or_ones(x, strides, dilations)
    pads = _pads(auto_pad, pads, x, _to_keep_size(x, w.shape[2:], strides, dilations))
    return layers.convolve(x, w, bias, strides, pads, dilations, group)


@importer("ConvTranspose", limits=f"{_PLANAR}; no `output_shape`")
def _conv_transpose(
    x: Value, w: Value, bias: Value = None, *, auto_pad: str = "NOTSET", dilations: Any = None,
    group: int = 1, kernel_shape: Any = None, output_padding: Any = None, pads: Any = None,
    strides: Any = None,
) -> Value:  # fmt: skip
    strides, dilations = _or_ones(x, strides, dilations)
    extra = output_padding or [0] * len(strides)
    pads = _pads(
        auto_pad, pads, x, lambda i: extra[i] + (w.shape[2 + i] - 1) * dilations[i] + 1 - strides[i]
    )
    return layers.convolve_transposed(x, w, bias, strides, pads, dilations, group, extra)


def _pooling(function: Callable[..., Value]) -> Callable[..., Value]:
    def imported(
        x: Value, *, kernel_shape: Any, auto_pad: str = "NOTSET", ceil_mode: int = 0,
        count_include_pad: int = 0, dilations: Any = None, pads: Any = None,
        storage_order: int = 0, strides: Any = None,
    ) -> Value:  # fmt: skip
        strides, dilations = _or_ones(x, strides, dilations)
        require(set(dilations) == {1}, "dilated pooling")
        pads = _pads(auto_pad, pads, x, _to_keep_size(x, kernel_shape, strides, dilations))
        ceil = bool(ceil_mode) and auto_pad == "NOTSET"
        floats = x if x.dtype.kind == "f" else ops.cast(x, np.float32)
        y = layers.pool(function, floats, kernel_shape, strides, pads, ceil, count_include_pad > 0)
        return ops.cast(y, x.dtype)

    return imported


importer("AveragePool", limits=f"{_PLANAR}; no dilations")(_pooling(ops.avg_pool))
importer("MaxPool", limits=f"{_PLANAR}; no dilations; no second output")(_pooling(ops.max_pool))
importer("GlobalAveragePool")(lambda x: ops.mean(x, tuple(range(2, x.ndim)), keepdims=True))
importer("GlobalMaxPool")(lambda x: ops.max(x, tuple(range(2, x.ndim)), keepdims=True))


@importer("BatchNormalization", statistics="mean variance", limits="no `training_mode`")
def _batch_norm(
    x: Value, scale: Value, bias: Value, mean: Value, variance: Value, *,
    epsilon: float = 1e-5, momentum: float = 0.9, spatial: int = 1, training_mode: int = 0,
) -> Value:  # fmt: skip
    require(not training_mode, "training_mode")
    require(spatial, "spatial=0")
    return layers.affine(layers.batch_norm(x, mean, variance, epsilon), scale, bias)


@importer("GroupNormalization", limits="opset 21 and later")
@widened
def _group_norm(
    x: Value, scale: Value, bias: Value, *,
    node: Node, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1,
) -> Value:  # fmt: skip
    require(node.opset >= 21, "its form before opset 21")
    return layers.affine(layers.group_norm(x, num_groups, epsilon), scale, bias)


@importer("InstanceNormalization")
@widened
def _instance_norm(x: Value, scale: Value, bias: Value, *, epsilon: float = 1e-5) -> Value:
    return layers.affine(ops.normalize(x, tuple(range(2, x.ndim)), epsilon), scale, bias)


def _axes_from(axis: int, x: Value) -> tuple[int, ...]:
    return tuple(range(range(x.ndim)[axis], x.ndim))


@importer("LayerNormalization")
@widened
def _layer_norm(
    x: Value, scale: Value, bias: Value = None, *,
    axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1,
) -> list[Value]:  # fmt: skip
    axes = _axes_from(axis, x)
    mean = ops.mean(x, axes, keepdims=True)
    centred = x - mean
    inverse = 1 / ops.sqrt(ops.mean(ops.square(centred), axes, keepdims=True) + epsilon)
    y = centred * inverse * scale
    return [y if bias is None else y + bias, mean, inverse]


@importer("RMSNormalization")
@widened
def _rms_norm(
    x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Value:
    power = ops.mean(ops.square(x), _axes_from(axis, x), keepdims=True)
    return x / ops.sqrt(power + epsilon) * scale


@importer("LRN")
@widened
def _local_response_norm(
    x: Value, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Value:
    require(0 < size <= 256, f"a size of {size}")
    pads = [(0, 0), ((size - 1) // 2, size // 2), *[(0, 0)] * (x.ndim - 2)]
    squares = layers.pad(ops.square(x), pads)
    nearby = sum(squares[:, i : i + 1 - size or None] for i in range(size))
    return x / (bias + alpha / size * nearby) ** beta


@importer("Dropout", fixed="ratio training_mode", limits="no `training_mode`")
def _dropout(x: Value, ratio: Any = None, training_mode: Any = (), *, seed: int = 0) -> list[Value]:
    require(not any(training_mode) or ratio == [0], "training_mode")
    return [x, ops.ones_like(x, bool)]


# Where an output position lies in the input, given the scale and the two lengths.
_COORDINATES: dict[str, Callable[[Any, float, int, int], Any]] = {
    "half_pixel": lambda i, scale, old, new: (i + 0.5) / scale - 0.5,
    "pytorch_half_pixel": lambda i, scale, old, new: ((i + 0.5) / scale - 0.5) * (new > 1),
    "align_corners": lambda i, scale, old, new: i * (old - 1) / (new - 1 or 1),
    "asymmetric": lambda i, scale, old, new: i / scale,
}
_ROUNDINGS: dict[str, Callable[[Any], Any]] = {
    "round_prefer_floor": lambda at: np.ceil(at - 0.5),
    "round_prefer_ceil": lambda at: np.floor(at + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


@importer(
    "Resize",
    fixed="roi scales",
    sizes="sizes",
    limits="opset 11 and later; `nearest` and `linear`; no `antialias`, "
    "`keep_aspect_ratio_policy`, `half_pixel_symmetric` or `tf_crop_and_resize`",
)
def _resize(
    x: Value, roi: Any = None, scales: Any = None, sizes: Any = None, *, node: Node,
    antialias: int = 0, axes: Any = None, coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = 0, exclude_outside: int = 0, extrapolation_value: float = 0,
    keep_aspect_ratio_policy: str = "stretch", mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Value:  # fmt: skip
    require(node.opset >= 11, "its form in opset 10")
    require(mode in ("nearest", "linear"), f"the mode {mode!r}")
    require(not antialias, "antialias")
    require(keep_aspect_ratio_policy == "stretch", "keep_aspect_ratio_policy")
    require(coordinate_transformation_mode in _COORDINATES, repr(coordinate_transformation_mode))
    for axis, wanted in zip(axes or range(x.ndim), sizes or scales, strict=True):
        axis = range(x.ndim)[axis]
        is_batch = axis == 0 and isinstance(wanted, Output)
        if is_batch if sizes else wanted == 1:
            continue
        old = layers.known(x.shape[axis], "a resized axis")
        scale, new = (wanted / old, wanted) if sizes else (wanted, int(old * wanted))
        require(0 < new <= layers.MAX_LENGTH, f"a length of {new}")
        at = _COORDINATES[coordinate_transformation_mode](np.arange(new), scale, old, new)
        x = foreign.interpolate(x, axis, at if mode == "linear" else _ROUNDINGS[nearest_mode](at))
    return x


def _recurrent(
    cell: recurrent.Cell,
    order: Sequence[int],
    x: Value,
    weights: Sequence[Value],
    bias: Value,
    start: Sequence[Value],
    direction: str,
    layout: int,
) -> list[Value]:
    """Runs a recurrent layer. `order` has the position among ONNX's gates of each cell gate."""

    def reordered(stacked: Value) -> Value:
        gates = ops.split(stacked, len(order))
        return ops.concatenate([gates[i] for i in order])

    x, *start = (v if v is None or not layout else ops.moveaxis(v, 0, 1) for v in (x, *start))
    passes = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}[direction]
    runs = [
        recurrent.run(
            cell,
            x,
            [None if state is None else state[i] for state in start],
            [reordered(w[i]) for w in weights],
            [0, 0] if bias is None else [reordered(b) for b in ops.split(bias[i], 2)],
            reverse,
        )
        for i, reverse in enumerate(passes)
    ]
    hidden = ops.stack([every for every, _ in runs], 1)
    last = [ops.stack(parts, layout) for parts in zip(*(state for _, state in runs), strict=True)]
    return [ops.moveaxis(hidden, 2, 0) if layout else hidden, *last]


_PLAIN = "default activations; no `clip` or `sequence_lens`"


@importer("LSTM", limits=f"{_PLAIN}; no peepholes or `input_forget`")
def _lstm(
    x: Value, w: Value, r: Value, bias: Value = None, lengths: Value = None, h: Value = None,
    c: Value = None, peepholes: Value = None, *, activations: Any = (), direction: str = "forward",
    hidden_size: int = 0, input_forget: int = 0, layout: int = 0,
) -> list[Value]:  # fmt: skip
    require(lengths is None, "sequence_lens")
    require(peepholes is None and not input_forget, "a peephole or input_forget")
    require(list(activations) == ["Sigmoid", "Tanh", "Tanh"] * (len(activations) // 3), activations)
    return _recurrent(recurrent.lstm_cell, (0, 2, 3, 1), x, (w, r), bias, (h, c), direction, layout)


@importer("GRU", limits=f"{_PLAIN}; only with `linear_before_reset`, as PyTorch and Keras write it")
def _gru(
    x: Value, w: Value, r: Value, bias: Value = None, lengths: Value = None, h: Value = None, *,
    activations: Any = (), direction: str = "forward", hidden_size: int = 0, layout: int = 0,
    linear_before_reset: int = 0,
) -> list[Value]:  # fmt: skip
    require(lengths is None, "sequence_lens")
    require(linear_before_reset, "linear_before_reset=0")
    require(list(activations) == ["Sigmoid", "Tanh"] * (len(activations) // 2), activations)
    return _recurrent(recurrent.gru_cell, (1, 0, 2), x, (w, r), bias, (h,), direction, layout)
