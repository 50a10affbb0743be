"""Layers: activations, convolutions, pooling, normalization, attention and recurrence."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from beamfed.graph import ops
from beamfed.graph.core import Value
from beamfed.graph.ops import foreign
from beamfed.graph.ops.linear import MATMUL
from beamfed.interop import layers, recurrent
from beamfed.interop.torch.operators.random import dropout
from beamfed.interop.torch.operators.registry import Call, plain, rule


def _hardtanh(x: Value, low: float, high: float) -> Value:
    return ops.minimum(ops.relu(x) if low == 0 else ops.maximum(x, low), high)


def _elu(x: Value, alpha: float, scale: float, input_scale: float) -> Value:
    if scale == input_scale == 1:
        return foreign.elu(x, alpha)
    return scale * ops.where(x > 0, x, foreign.elu(x * input_scale, alpha))


def _softplus(x: Value, beta: float, threshold: float) -> Value:
    return ops.where(x * beta > threshold, x, ops.softplus(x * beta) / beta)


plain({
    "_log_softmax log_softmax": lambda x, dim, *_: ops.log_softmax(x, dim),
    "_softmax softmax": lambda x, dim, *_: ops.softmax(x, dim),
    "elu": _elu,
    "gelu": lambda x, approximate: ops.gelu(x, approximate == "tanh"),
    "hardsigmoid": layers.hard_sigmoid,
    "hardswish whole_hardswish": lambda x: x * layers.hard_sigmoid(x),
    "hardtanh": _hardtanh,
    "leaky_relu": ops.leaky_relu,
    "mish": layers.mish,
    "relu": ops.relu,
    "silu": lambda x: x * ops.sigmoid(x),
    "softplus": _softplus,
})  # fmt: skip


def _each_axis(setting: Sequence[Any], x: Value) -> list[Any]:
    return list(setting) * (x.ndim - 2) if len(setting) == 1 else list(setting)


def _both_sides(padding: Sequence[int], x: Value) -> layers.Pads:
    return [(width, width) for width in _each_axis(padding, x)]


def _conv(
    x: Value, weight: Value, bias: Value, stride: Any, padding: Any, dilation: Any, groups: int
) -> Value:
    dilations = _each_axis(dilation, x)
    if padding == "same":
        spans = ((k - 1) * d for k, d in zip(weight.shape[2:], dilations, strict=True))
        pads: layers.Pads = [(span // 2, span - span // 2) for span in spans]
    else:
        pads = _both_sides([0] if padding == "valid" else padding, x)
    return layers.convolve(x, weight, bias, _each_axis(stride, x), pads, dilations, groups)


def _conv_transpose(
    x: Value, weight: Value, bias: Value, stride: Any, padding: Any, output_padding: Any,
    groups: int, dilation: Any,
) -> Value:  # fmt: skip
    strides, dilations, extra = (_each_axis(s, x) for s in (stride, dilation, output_padding))
    pads = _both_sides(padding, x)
    return layers.convolve_transposed(x, weight, bias, strides, pads, dilations, groups, extra)


def _max_pool(
    x: Value, kernel_size: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool
) -> Value:
    if set(dilation) != {1}:
        raise ValueError("dilation is not supported")
    window, strides = _each_axis(kernel_size, x), _each_axis(stride or kernel_size, x)
    return layers.pool(ops.max_pool, x, window, strides, _both_sides(padding, x), ceil_mode)


def _avg_pool(
    x: Value, kernel_size: Any, stride: Any, padding: Any, ceil_mode: bool,
    count_include_pad: bool, divisor_override: int | None = None,
) -> Value:  # fmt: skip
    if divisor_override:
        raise ValueError("divisor_override is not supported")
    window, strides = _each_axis(kernel_size, x), _each_axis(stride or kernel_size, x)
    pads = _both_sides(padding, x)
    return layers.pool(ops.avg_pool, x, window, strides, pads, ceil_mode, count_include_pad)


def _adaptive(reduce: Callable[..., Value]) -> Callable[..., Value]:
    def pool(x: Value, output_size: Any) -> Value:
        for axis, count in enumerate(_each_axis(output_size, x), 2):
            if not isinstance(count, int) or count == x.shape[axis]:
                continue  # A traced count comes from `None`, which keeps the axis's length.
            if count == 1:
                x = reduce(x, axis, keepdims=True)
            else:
                n, before = layers.known(x.shape[axis], "a pooled axis"), [slice(None)] * axis
                spans = (slice(i * n // count, -(-(i + 1) * n // count)) for i in range(count))
                x = ops.stack([reduce(ops.index(x, (*before, s)), axis) for s in spans], axis)
        return x

    return pool


def _on_spatial_axes(rank: int, function: Callable[..., Value]) -> Callable[..., Value]:
    """Makes `function` also take an input with no batch axis, as PyTorch does."""

    def batched(x: Value, *args: Any) -> Value:
        if x.ndim == rank + 2:
            return function(x, *args)
        return ops.squeeze(function(ops.expand_dims(x, 0), *args), 0)

    return batched


def _without_indices(function: Callable[..., Value]) -> Callable[..., list[Value]]:
    return lambda *args: [function(*args)]


_SPATIAL: dict[str, Callable[..., Value]] = {
    "adaptive_avg_pool": _adaptive(ops.mean),
    "avg_pool": _avg_pool,
    "conv": _conv,
    "conv_transpose": _conv_transpose,
    "max_pool": _max_pool,
}
for _rank in (1, 2):
    plain({f"{name}{_rank}d": _on_spatial_axes(_rank, f) for name, f in _SPATIAL.items()})
    _pool = _on_spatial_axes(_rank, _adaptive(ops.max))
    plain({f"adaptive_max_pool{_rank}d": _without_indices(_pool)})


def _scale_and_shift(x: Value, weight: Value, bias: Value) -> Value:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _layer_norm(x: Value, shape: Any, weight: Value, bias: Value, eps: float, *_: Any) -> Value:
    return _scale_and_shift(ops.normalize(x, tuple(range(-len(shape), 0)), eps), weight, bias)


def _rms_norm(x: Value, shape: Any, weight: Value, eps: float | None) -> Value:
    power = ops.mean(ops.square(x), tuple(range(-len(shape), 0)), keepdims=True)
    floor = float(np.finfo(x.dtype).eps) if eps is None else eps
    return _scale_and_shift(x / ops.sqrt(power + floor), weight, None)


def _group_norm(x: Value, groups: int, weight: Value, bias: Value, eps: float, *_: Any) -> Value:
    return layers.affine(layers.group_norm(x, groups, eps), weight, bias)


def _instance_norm(x: Value, weight: Value, bias: Value, *settings: Any) -> list[Value]:
    """Computes instance norm, which PyTorch exports as batch norm of one wide example."""
    return _batch_norm(x, weight, bias, None, None, *settings)


def _batch_norm(
    x: Value, weight: Value, bias: Value, running_mean: Value, running_variance: Value,
    training: bool, momentum: float, eps: float,
) -> list[Value]:  # fmt: skip
    """Returns the result, and the new running mean and variance."""
    running = running_mean, running_variance
    mean, variance = layers.batch_moments(x) if training else running
    y = layers.affine(layers.batch_norm(x, mean, variance, eps), weight, bias)
    if not training or running_mean is None:
        return [y, mean, variance]
    n = ops.size(x) // ops.size(x, 1)
    # PyTorch refuses a batch with one value for each channel. A client's last batch may be like
    # that, so we accept it and leave the statistics unchanged.
    rate = ops.where(ops.greater(n, 1), momentum, 0.0)
    found = mean, variance * ops.divide(n, ops.maximum(n - 1, 1))
    pairs = zip(running, found, strict=True)
    return [y, *((1 - rate) * old + rate * new for old, new in pairs)]


plain({
    "_native_batch_norm_legit.no_stats": _instance_norm,
    "whole_batch_norm": _batch_norm,
    "group_norm": _group_norm,
    "layer_norm": _layer_norm,
    "rms_norm": _rms_norm,
})  # fmt: skip


@rule("scaled_dot_product_attention")
def _attention(
    call: Call, query: Value, key: Value, value: Value, mask: Value, rate: float, is_causal: bool,
    scale: Value = None, enable_gqa: bool = False,
) -> Value:  # fmt: skip
    if enable_gqa:
        heads = layers.known(query.shape[-3], "the number of heads")
        key, value = (ops.repeat(x, heads // x.shape[-3], -3) for x in (key, value))
    scale = ops.size(query, -1) ** -0.5 if scale is None else scale
    scores = MATMUL(query * scale, key, transpose_b=True)
    if is_causal:
        rows, columns = (ops.arange(ops.size(x, -2)) for x in (query, key))
        scores = scores + _as_bias(ops.less_equal(columns, ops.expand_dims(rows, 1)), 0, scores)
    if mask is None:
        return dropout(call.net, ops.softmax(scores), rate) @ value
    is_boolean = mask.dtype == np.bool_
    allowed = mask if is_boolean else mask > -np.inf
    scores = scores + _as_bias(allowed, 0 if is_boolean else mask, scores)
    attended = dropout(call.net, ops.softmax(scores), rate) @ value
    # As in PyTorch, a query that may see no key gives zeros. Left padding makes such queries.
    return attended * ops.cast(ops.any(allowed, -1, keepdims=True), attended.dtype)


def _as_bias(allowed: Value, bias: Value, scores: Value) -> Value:
    """Returns `bias` where attention is allowed, and the lowest float elsewhere.

    Minus infinity would turn a row that may see no key into NaN.
    """
    return ops.where(allowed, bias, np.finfo(scores.dtype).min)


def _simple_cell(activation: Callable[[Value], Value]) -> recurrent.Cell:
    return lambda from_input, from_hidden, _: [activation(from_input + from_hidden)]


_CELLS: dict[str, recurrent.Cell] = {
    "lstm": recurrent.lstm_cell,
    "gru": recurrent.gru_cell,
    "rnn_relu": _simple_cell(ops.relu),
    "rnn_tanh": _simple_cell(ops.tanh),
}


@rule("recurrent")
def _recurrent(
    call: Call, cell: str, x: Value, start: Sequence[Value], weights: Sequence[Value],
    has_biases: bool, depth: int, rate: float, training: bool, bidirectional: bool,
    batch_first: bool,
) -> list[Value]:  # fmt: skip
    """Returns every hidden state of the last layer, then each part of all layers' last state."""
    directions, each = 1 + bidirectional, 4 if has_biases else 2
    if len(weights) != depth * directions * each:
        raise ValueError("proj_size is not supported")
    x = ops.moveaxis(x, 0, 1) if batch_first else x
    ends: list[list[Value]] = []
    for layer in range(depth):
        x = dropout(call.net, x, rate) if layer and training else x
        passes = []
        for direction in range(directions):
            own = weights[len(ends) * each :][:each]
            first = [ops.index(part, len(ends)) for part in start]
            biases = own[2:] or [0, 0]
            hidden, end = recurrent.run(_CELLS[cell], x, first, own[:2], biases, bool(direction))
            passes.append(hidden)
            ends.append(end)
        x = ops.concatenate(passes, -1)
    last = [ops.stack(parts) for parts in zip(*ends, strict=True)]
    return [ops.moveaxis(x, 0, 1) if batch_first else x, *last]
