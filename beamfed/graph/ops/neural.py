"""Activations, normalization and losses."""

import math
from collections.abc import Sequence

import numpy as np

from beamfed.graph.core import Value
from beamfed.graph.locations import at_user_line
from beamfed.graph.ops import elementwise as ew
from beamfed.graph.ops import indexing, random, reductions, rules, shapes
from beamfed.graph.ops.rules import as_value
from beamfed.graph.ops.sparse import check_classes
from beamfed.graph.registry import register_op
from beamfed.graph.types import ShapeError, TensorType
from beamfed.records.tensors import Array


def _softmax_type(logits: TensorType) -> TensorType:
    rules.splice(logits, -1)
    return TensorType(rules.common_dtype([logits], rules.FLOAT), logits.shape)


def _shifted(logits: Array) -> Array:
    # The result is contiguous because NumPy sums pairwise only along a contiguous axis, and a sum
    # over a large vocabulary needs that accuracy.
    shifted: Array = np.subtract(logits, np.maximum.reduce(logits, -1, keepdims=True), order="C")
    return shifted


def _softmax(logits: Array) -> Array:
    weights = np.exp(_shifted(logits))
    weights /= np.add.reduce(weights, -1, keepdims=True)
    return weights


def _log_softmax(logits: Array) -> Array:
    shifted = _shifted(logits)
    shifted -= np.log(np.add.reduce(np.exp(shifted), -1, keepdims=True))
    return shifted


def _softmax_slope(g: Value, y: Value) -> Value:
    return y * (g - reductions.sum(g * y, -1, keepdims=True))


def _cross_entropy_type(features: TensorType, labels: TensorType) -> list[TensorType]:
    rules.common_dtype([labels], rules.INTEGER)
    if len(labels.dims) != len(features.dims) - 1:
        raise ShapeError("the labels must have the shape of the logits without their last axis")
    pairs = zip(features.dims, labels.dims, strict=False)
    dims = [rules.same_dim(pair, "the numbers of logits and labels") for pair in pairs]
    return [TensorType(features.dtype, dims), _softmax_type(features)]


def _cross_entropy(logits: Array, labels: Array) -> list[Array]:
    classes = logits.shape[-1]
    if labels.shape != logits.shape[:-1]:
        raise ValueError(
            f"logits of shape {logits.shape} do not fit labels of shape {labels.shape}"
        )
    check_classes(labels, classes)
    shifted = _shifted(logits.reshape(-1, classes))
    chosen = np.arange(labels.size), labels.ravel()
    own = shifted[chosen]
    weights = np.exp(shifted, out=shifted)  # a language model's logits are too large to copy twice
    total = np.add.reduce(weights, 1)
    loss = np.log(total) - own
    weights /= total[:, None]
    weights[chosen] -= 1
    return [loss.reshape(labels.shape), weights.reshape(logits.shape)]


def _cross_entropy_gradient(gs: list[Value], ys: list[Value], logits: Value, _: Value) -> Value:
    terms = [] if gs[0] is None else [shapes.expand_dims(gs[0], -1) * ys[1]]
    terms += [] if gs[1] is None else [_softmax_slope(gs[1], softmax(logits))]
    return sum(terms[1:], terms[0])


SOFTMAX = register_op(
    "Softmax",
    "logits -> softmax",
    type_rule=_softmax_type,
    kernel=_softmax,
    gradient=lambda g, y, x: _softmax_slope(g, y),
    memory="new",
)
LOG_SOFTMAX = register_op(
    "LogSoftmax",
    "logits -> logsoftmax",
    type_rule=_softmax_type,
    kernel=_log_softmax,
    gradient=lambda g, y, x: g - ew.exp(y) * reductions.sum(g, -1, keepdims=True),
    memory="new",
)
CROSS_ENTROPY = register_op(
    "SparseSoftmaxCrossEntropyWithLogits",
    "features, labels -> loss, backprop",
    type_rule=_cross_entropy_type,
    kernel=_cross_entropy,
    gradient=_cross_entropy_gradient,
    memory="new",
)


def softmax(logits: Value, axis: int = -1) -> Value:
    """Turns logits into probabilities that sum to 1 along an axis."""
    (logits,) = rules.promote(logits, at_least_float=True)
    return shapes.moveaxis(SOFTMAX(shapes.moveaxis(logits, axis, -1)), -1, axis)


def log_softmax(logits: Value, axis: int = -1) -> Value:
    """Returns the logarithm of `softmax`, computed without underflow."""
    (logits,) = rules.promote(logits, at_least_float=True)
    return shapes.moveaxis(LOG_SOFTMAX(shapes.moveaxis(logits, axis, -1)), -1, axis)


def softmax_cross_entropy(logits: Value, labels: Value) -> Value:
    """Returns the cross-entropy loss of each example, whose logits lie along the last axis.

    Integer labels are class numbers. Float labels are probabilities along the last axis.
    """
    logits, labels = as_value(logits), as_value(labels)
    if labels.dtype.kind == "f":
        return -reductions.sum(ew.multiply(labels, log_softmax(logits)), -1)
    return CROSS_ENTROPY(logits, labels)[0]


def sigmoid_cross_entropy(logits: Value, labels: Value) -> Value:
    """Returns the binary cross-entropy loss of each logit, for labels from 0 to 1."""
    return softplus(logits) - ew.multiply(logits, labels)


def softplus(x: Value) -> Value:
    """Returns `log(1 + exp(x))` for each element, computed without overflow."""
    (x,) = rules.promote(x, at_least_float=True)
    # Both `where`s use the same condition, which keeps every derivative correct at zero.
    above = ew.greater(x, 0)
    return ew.where(above, x, 0) + ew.log1p(ew.exp(ew.where(above, -x, x)))


def leaky_relu(x: Value, slope: float = 0.01) -> Value:
    """Returns `x` where it is positive, and `slope * x` elsewhere."""
    return ew.where(ew.greater(x, 0), x, ew.multiply(x, slope))


def gelu(x: Value, approximate: bool = False) -> Value:
    """Returns the Gaussian error linear unit of each element.

    With `approximate`, it uses the usual formula with `tanh` in place of `erf`.
    """
    (x,) = rules.promote(x, at_least_float=True)
    if approximate:
        return 0.5 * x * (1 + ew.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    return 0.5 * x * (1 + ew.erf(x * math.sqrt(0.5)))


def normalize(x: Value, axis: int | Sequence[int] = -1, epsilon: float = 1e-5) -> Value:
    """Shifts and scales `x` to a mean of 0 and a variance of 1 over the given axes.

    This is the core of layer, group and batch normalization. `epsilon` is added to the variance.
    """
    (x,) = rules.promote(x, at_least_float=True)
    centred = x - reductions.mean(x, axis, keepdims=True)
    return centred / ew.sqrt(reductions.mean(ew.square(centred), axis, keepdims=True) + epsilon)


def embedding(table: Value, ids: Value) -> Value:
    """Returns the table's row for each id. A negative id is an error."""
    ids = as_value(ids)
    return indexing.take(table, ew.check(ids, ids >= 0, "an embedding's id is negative"), 0)


def dropout(x: Value, rate: float, key: Value) -> Value:
    """Sets each element to zero with probability `rate`, and divides the others by `1 - rate`.

    The random `key` determines which elements are dropped.
    """
    if isinstance(rate, int | float) and not 0 <= rate < 1:
        raise ValueError(at_user_line(f"A dropout rate is at least 0 and below 1, not {rate}."))
    kept = random.random_uniform(key, shapes.shape(x)) >= rate
    return ew.where(kept, ew.divide(x, 1 - rate), 0)
