"""Makes a model take any batch size, when its file fixes the size."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from beamfed.graph import ops
from beamfed.graph.core import Operation, Value
from beamfed.graph.function import Function, copy_node
from beamfed.graph.tracing import trace_flat
from beamfed.graph.types import TensorType
from beamfed.interop.saved import SavedModel
from beamfed.records.tensors import Array


def with_free_batch(saved: SavedModel) -> SavedModel:
    """Returns the model for any batch size, or the same model if that is not possible.

    A file does not say which of its constants stand for the batch size. We guess that the batch
    size is the first dimension of every shape, and keep the guess only if the results then match
    the original's. If they do not, and the model takes one example, we run it in a loop.
    """
    sizes = {t.shape[0] if t.shape else None for t in saved.input_types}
    if len(sizes) != 1 or None in sizes:
        return saved
    function, count = saved.function, len(saved.weights)
    types = [
        *function.parameter_types[:count],
        *(TensorType(t.dtype, (None, *t.dims[1:])) for t in saved.input_types),
    ]
    try:
        freed = trace_flat(lambda *values: function.interpret(values, _copy_for_any_batch), types)
        if _agrees(freed, saved):
            return dataclasses.replace(saved, function=freed)
    except (IndexError, TypeError, ValueError):
        pass  # Some op of the model cannot take another batch size.
    if sizes != {1} or any((value.shape or ())[:1] != (1,) for value in function.results):
        return saved

    def looped(*values: Value) -> list[Value]:
        def one(carry: Value, row: Sequence[Value]) -> Value:
            results = function.inline(*values[:count], *(ops.expand_dims(x, 0) for x in row))
            return carry, [ops.squeeze(y, 0) for y in results]

        return list(ops.scan(one, (), list(values[count:]))[1])

    return dataclasses.replace(saved, function=trace_flat(looped, types))


def _copy_for_any_batch(op: Operation, inputs: list[Value]) -> list[Value]:
    shape = op.outputs[0].shape if op.type in ("Reshape", "Conv2DBackpropInput") else None
    if shape and None not in shape:
        if op.type == "Reshape" and None in inputs[0].shape:
            return [ops.reshape(inputs[0], (-1, *shape[1:]))]
        if op.type == "Conv2DBackpropInput" and None in inputs[1].shape:
            geometry = {name: value for name, value in op.attrs.items() if name != "shape"}
            return [ops.conv2d_transpose(inputs[1], inputs[0], shape[1:3], **geometry)]
    return copy_node(op, inputs)


def _agrees(freed: Function, saved: SavedModel) -> bool:
    """Returns whether `freed` gives for two joined batches what `saved` gives for each one."""
    rng = np.random.default_rng(0)
    batches = [[_probe(rng, t) for t in saved.input_types] for _ in range(2)]
    weights = saved.weights.values()
    apart = zip(*(saved.function(*weights, *batch) for batch in batches), strict=True)
    together = freed(*weights, *map(np.concatenate, zip(*batches, strict=True)))
    return all(_close(np.concatenate(a), b) for a, b in zip(apart, together, strict=True))


def _probe(rng: np.random.Generator, like: TensorType) -> Array:
    shape = [2 if d is None else d for d in like.dims]
    values: Array = rng.random(shape) if like.dtype.kind == "f" else rng.integers(0, 2, shape)
    return values.astype(like.dtype)


def _close(a: Array, b: Array) -> bool:
    scale = float(np.abs(a[np.isfinite(a)]).max(initial=0))
    return a.shape == b.shape and np.allclose(a, b, rtol=0, atol=1e-3 * scale, equal_nan=True)
