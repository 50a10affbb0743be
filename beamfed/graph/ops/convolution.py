"""Convolution of images [batch, height, width, channels], and its two gradients.

A convolution is linear in both of its inputs. So the gradients of each op in a `Family` can be
written with the other two ops.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from beamfed.graph.core import Value
from beamfed.graph.ops import convolution_kernels as kernels
from beamfed.graph.ops import joining, rules, shapes
from beamfed.graph.ops.windows import Padding, Pair, Window, as_padding, pair
from beamfed.graph.registry import Op, register_op
from beamfed.graph.types import Dims, ShapeError, TensorType
from beamfed.records.tensors import Array


class Family(NamedTuple):
    """Three ops: a convolution, its gradient for the input, and its gradient for the filter."""

    forward: Op
    to_input: Op
    to_filter: Op


def _family(
    name: str,
    channels_of: Callable[[Dims], int | None],
    forward: Callable[[Array, Array, Window], Array],
    to_input: Callable[[Array, Array, Window, Any], Array],
    to_filter: Callable[[Array, Array, Window, Any], Array],
) -> Family:
    def result_type(
        x: TensorType,
        w: TensorType,
        *,
        strides: Pair = (1, 1),
        padding: Padding = "SAME",
        dilations: Pair = (1, 1),
    ) -> TensorType:
        rules.common_dtype([x, w], rules.FLOAT)
        if len(w.dims) != 4:
            raise ShapeError("the filter is [height, width, input channels, outputs]")
        window = Window(x.dims, w.dims[:2], strides, padding, dilations)
        rules.same_dim([x.dims[3], w.dims[2]], "the channels of the image and the filter")
        return window.result_type(x, channels_of(w.dims))

    def check_gradient(x: TensorType, w: TensorType, dy: TensorType, *geometry: Any) -> None:
        strides, padding, dilations = geometry
        y = result_type(x, w, strides=strides, padding=padding, dilations=dilations)
        rules.common_dtype([y, dy])
        for dims in zip(y.dims, dy.dims, strict=True):
            rules.same_dim(dims, "the shapes of the convolution and its gradient")

    def input_type(
        w: TensorType, dy: TensorType, *sizes: TensorType,
        shape: Dims, strides: Pair, padding: Padding, dilations: Pair,
    ) -> TensorType:  # fmt: skip
        x = TensorType(w.dtype, shapes.known_shape(shape, sizes))
        check_gradient(x, w, dy, strides, padding, dilations)
        return x

    def filter_type(
        x: TensorType, dy: TensorType, *,
        shape: Dims, strides: Pair, padding: Padding, dilations: Pair,
    ) -> TensorType:  # fmt: skip
        w = TensorType(x.dtype, shape)
        check_gradient(x, w, dy, strides, padding, dilations)
        return w

    def input_kernel(w: Array, dy: Array, *sizes: Any, shape: Dims, **geometry: Any) -> Array:
        dims = tuple(map(int, shapes.join_shape(shape, sizes)))
        return to_input(w, dy, Window(dims, w.shape[:2], **geometry), dims)

    def for_input(w: Value, dy: Value, x: Value, **geometry: Any) -> Value:
        dims, sizes = shapes.split_shape(shapes.shape(x))
        return backprop_input(w, dy, *sizes, shape=dims, **geometry)

    convolve: Op = register_op(
        name,
        "input, filter -> output",
        type_rule=result_type,
        kernel=lambda x, w, **geometry: forward(x, w, Window(x.shape, w.shape[:2], **geometry)),
        gradient=lambda g, y, x, w, **geometry: [
            for_input(w, g, x, **geometry),
            backprop_filter(x, g, shape=w.shape, **geometry),
        ],
        memory="new",
    )
    backprop_input: Op = register_op(
        f"{name}BackpropInput",
        "filter, out_backprop, sizes* -> output",
        type_rule=input_type,
        kernel=input_kernel,
        gradient=lambda g, dx, w, dy, *sizes, shape, **geometry: [
            backprop_filter(g, dy, shape=w.shape, **geometry),
            convolve(g, w, **geometry),
        ],
        memory="new",
    )
    backprop_filter: Op = register_op(
        f"{name}BackpropFilter",
        "input, out_backprop -> output",
        type_rule=filter_type,
        kernel=lambda x, dy, shape, **geometry: to_filter(
            x, dy, Window(x.shape, shape[:2], **geometry), shape
        ),
        gradient=lambda g, dw, x, dy, shape, **geometry: [
            for_input(g, dy, x, **geometry),
            convolve(x, g, **geometry),
        ],
        memory="new",
    )
    return Family(convolve, backprop_input, backprop_filter)


CONV = _family("Conv2D", lambda w: w[3], kernels.convolve, kernels.to_input, kernels.to_filter)
DEPTHWISE = _family(
    "DepthwiseConv2dNative",
    lambda w: rules.product(w[2:]),
    kernels.depthwise,
    kernels.depthwise_to_input,
    kernels.depthwise_to_filter,
)


def _geometry(strides: Any, padding: Any, dilations: Any) -> dict[str, Any]:
    return {"strides": pair(strides), "padding": as_padding(padding), "dilations": pair(dilations)}


def conv2d(
    x: Value,
    filters: Value,
    strides: int | Sequence[int] = 1,
    padding: Any = "SAME",
    dilations: int | Sequence[int] = 1,
    groups: int = 1,
) -> Value:
    """Convolves images [batch, height, width, channels] with filters.

    Args:
        x: The images.
        filters: A tensor [height, width, input channels / groups, output channels].
        strides: The step of the window, as one number or as (vertical, horizontal).
        padding: "SAME", "VALID", a number of pixels, or ((top, bottom), (left, right)).
        dilations: The spacing of the filter's elements, as one number or as a pair.
        groups: The number of groups that the channels are split into, each with its own filters.
    """
    x, filters = rules.promote(x, filters)
    geometry = _geometry(strides, padding, dilations)
    if groups == 1:
        return CONV.forward(x, filters, **geometry)
    if filters.shape[2] == 1:
        return DEPTHWISE.forward(x, shapes.reshape(filters, (None, None, groups, -1)), **geometry)
    parts = zip(joining.split(x, groups, 3), joining.split(filters, groups, 3), strict=True)
    return joining.concatenate([CONV.forward(*part, **geometry) for part in parts], 3)


def depthwise_conv2d(
    x: Value,
    filters: Value,
    strides: int | Sequence[int] = 1,
    padding: Any = "SAME",
    dilations: int | Sequence[int] = 1,
) -> Value:
    """Convolves each channel of the images separately.

    `filters` is [height, width, channels, multiplier], and the result has `channels * multiplier`
    channels. The other arguments are those of `conv2d`.
    """
    return DEPTHWISE.forward(*rules.promote(x, filters), **_geometry(strides, padding, dilations))


def conv2d_transpose(
    x: Value,
    filters: Value,
    output_size: Sequence[Value],
    strides: int | Sequence[int] = 1,
    padding: Any = "SAME",
    dilations: int | Sequence[int] = 1,
) -> Value:
    """Applies the transpose of a `conv2d` whose input has the size `output_size`.

    `output_size` is the result's (height, width). `filters` is [height, width, output channels,
    input channels]. The other arguments are those of `conv2d`.
    """
    x, filters = rules.promote(x, filters)
    dims, sizes = shapes.split_shape((shapes.size(x, 0), *output_size, shapes.size(filters, 2)))
    return CONV.to_input(filters, x, *sizes, shape=dims, **_geometry(strides, padding, dilations))
