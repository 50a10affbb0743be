"""Turns an imported graph into a model that can be trained."""

import math
import re
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from beamfed.data.names import listing, respell
from beamfed.errors import InputError
from beamfed.graph import ops, tracing
from beamfed.graph.core import Output, Value, constant_of
from beamfed.graph.function import Function, copy_node
from beamfed.graph.net import Net
from beamfed.graph.types import TensorType, format_shape
from beamfed.interop.batching import with_free_batch
from beamfed.interop.imported import ImportedModel
from beamfed.interop.saved import SavedModel

_RESHAPES = ("Identity", "Reshape", "Squeeze", "ExpandDims")


def as_model(saved: SavedModel, source: str, frozen: Collection[str] = ()) -> ImportedModel:
    """Returns a model that starts from the saved weights, gives logits and takes any batch size.

    If the graph has several inputs, each takes the column of the same name. A single input of
    integers takes the integer column of its name, or the only column if that holds integers.
    Otherwise the model takes the features as one tensor.

    Args:
      source: The file's name, for error messages.
      frozen: The names of float weights that are not trained. All the others are.
    """
    if not saved.inputs or len(saved.outputs) != 1:
        raise InputError(
            f"{source} has {len(saved.inputs)} inputs and {len(saved.outputs)} outputs, and a "
            "model to train has one output. To go on from a run of beamfed's, use `init_from=RUN`."
        )
    function = _without_scaling(saved.function) if len(saved.inputs) == 1 else saved.function
    function = Function(function.parameters, map(_before_softmax, function.results))
    saved = with_free_batch(SavedModel(function, saved.weights, saved.inputs, saved.outputs, {}))
    for expected in saved.input_types:
        if not expected.shape or expected.shape[0] is not None:
            raise InputError(
                f"{source} takes {expected}, and does not treat the first axis as a batch of "
                "separate examples. Export it again with a batch size that is 1 or free."
            )

    def choose_columns(offered: Mapping[str, TensorType]) -> Sequence[str]:
        if len(saved.inputs) > 1:
            return _columns_for(saved.inputs, list(offered), source)
        if saved.input_types[0].dtype.kind == "f":
            return ()
        integers = [name for name, found in offered.items() if found.dtype.kind == "i"]
        named = [
            name for name, own in respell(integers, saved.inputs).items() if own in saved.inputs
        ]
        return named or (integers if len(offered) == 1 else ())

    def model(net: Net, x: Value | Mapping[str, Value]) -> Value:
        inputs = [x]
        if isinstance(x, Mapping):
            names = list(x) if len(x) == 1 else _columns_for(saved.inputs, list(x), source)
            inputs = [x[name] for name in names]
        weights = [
            ops.cast(net.weight(name, init=value, trainable=name not in frozen), value.dtype)
            if value.dtype.kind == "f"
            else value
            for name, value in saved.weights.items()
        ]

        def logits(weights: list[Value], inputs: list[Value]) -> Value:
            pairs = zip(inputs, saved.input_types, strict=True)
            (y,) = saved.function.inline(*weights, *(fitted(*pair, source) for pair in pairs))
            return as_logits(y, net.outputs, source)

        return tracing.call(logits, weights, inputs)

    return ImportedModel(model, choose_columns=choose_columns)


def _columns_for(inputs: Sequence[str], offered: Sequence[str], source: str) -> list[str]:
    """Returns the column that has the name of each input.

    A TFLite file may spell the input NAME as `serving_default_NAME:0`.
    """
    wanted = [re.sub(r"^serving_default_|:\d+$", "", name) for name in inputs]
    found = {own: name for name, own in respell(offered, wanted).items()}
    if absent := [name for name in wanted if name not in found]:
        raise InputError(
            f"{source} has {len(inputs)} inputs, which take the columns of their names, and there "
            f"is no column for {listing(absent)}. The data has: {listing(offered)}. Rename them. "
            "To go on from a run of beamfed's, use `init_from=RUN`."
        )
    return [found[name] for name in wanted]


def _before_softmax(result: Output) -> Output:
    """Returns the logits of a final softmax, even if reshapes or float casts follow it.

    It returns `result` itself if there is no such softmax.
    """
    value = result
    while value.op.type in _RESHAPES or _changes_precision(value):
        value = value.op.inputs[0]
    is_softmax = value.op.type in ("Softmax", "LogSoftmax")
    if is_softmax and value.shape and result.shape and value.shape[-1] == result.shape[-1]:
        return value.op.inputs[0]
    return result


def _before_sigmoid(y: Value) -> Value | None:
    """Returns the logits of a final sigmoid, rearranged like `y`, or None if there is none."""
    if y.op.type == "Sigmoid":
        return y.op.inputs[0]
    only_moves = y.op.type in (*_RESHAPES, "StridedSlice", "GatherV2", "Transpose")
    if (only_moves or _changes_precision(y)) and (z := _before_sigmoid(y.op.inputs[0])) is not None:
        return copy_node(y.op, [z, *y.op.inputs[1:]])[0]
    return None


def _changes_precision(value: Output) -> bool:
    return value.op.type == "Cast" and value.dtype.kind == value.op.inputs[0].dtype.kind == "f"


def _without_scaling(function: Function) -> Function:
    """Removes a division of the uint8 input by 255, because training has already done it."""
    *weights, x = function.parameters

    def only_user(value: Output, *types: str) -> Output | None:
        users = [op for op in function.operations if value in op.inputs]
        return users[0].outputs[0] if len(users) == 1 and users[0].type in types else None

    floats = only_user(x, "Cast") if x.dtype == np.uint8 else None
    scaled = None if floats is None else only_user(floats, "RealDiv", "Mul")
    if scaled is not None and (factor := constant_of(scaled.op.inputs[1])) is not None:
        wanted = 255 if scaled.op.type == "RealDiv" else 1 / 255
        if factor.size == 1 and np.allclose(factor, wanted):
            return Function([*weights, scaled], function.results)
    return function


def fitted(x: Value, expected: TensorType, source: str) -> Value:
    """Converts a batch of the data's examples to the shape and dtype that a model takes."""
    if x.dtype.kind == "f" and expected.dtype.kind != "f":
        raise InputError(
            f"{source} takes {expected.dtype} values, and the data's features are floats. "
            "Choose its column of integers with `features`, or export it with a float input."
        )
    x = ops.cast(x, expected.dtype)
    given, wanted = x.shape[1:], expected.dims[1:]
    if len(given) == len(wanted) and all(
        None in pair or pair[0] == pair[1] for pair in zip(given, wanted, strict=True)
    ):
        return x
    sizes = [d for d in wanted if d is not None]
    if None in given or None in wanted or math.prod(given) != math.prod(sizes):
        raise InputError(
            f"{source} takes examples of shape {format_shape(wanted)}, and the data's have shape "
            f"{format_shape(given)}. Choose other features, or another model."
        )
    if len(given) == len(wanted) == 3 and given[2] > 1 and wanted == (given[2], *given[:2]):
        return ops.transpose(x, (0, 3, 1, 2))  # A reshape would scramble the channels.
    if len(given) == len(wanted) == 3 and given[0] > 1 and wanted == (*given[1:], given[0]):
        return ops.transpose(x, (0, 2, 3, 1))
    return ops.reshape(x, (-1, *wanted))


def as_logits(y: Value, outputs: int, source: str) -> Value:
    """Returns a model's result as `outputs` logits for each example, or for each of its steps.

    If `outputs` is 0, any number of logits is accepted.
    """
    y = _before_softmax(y)
    if y.ndim == 1 or (y.ndim > 2 and all(d == 1 for d in y.shape[1:-1])):
        y = ops.reshape(y, (-1, y.shape[-1] if y.ndim > 1 else 1))
    if y.shape[-1] == 1 and outputs == 2:
        # One score for two classes: softmax([0, z]) is [1 - sigmoid(z), sigmoid(z)].
        logit = _before_sigmoid(y)
        z = ops.cast(y if logit is None else logit, np.float32)
        return ops.concatenate([ops.zeros_like(z), z], -1)
    if outputs and y.shape[-1] not in (None, outputs):
        need = f"{outputs} classes" if outputs > 1 else "one value to predict"
        raise InputError(
            f"{source} gives {y.shape[-1]} values for an example, and the label has {need}. "
            "Choose another label, or a model whose last layer fits."
        )
    return ops.cast(y, np.float32)
