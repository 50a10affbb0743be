"""Turns separately encoded columns, such as ids and sequences, into a model's input."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from beamfed.errors import InputError
from beamfed.features.by_name import call_with_columns, may_choose, names_its_columns
from beamfed.features.fitted import Features
from beamfed.features.integers import Ids, Integers
from beamfed.graph import ops
from beamfed.graph.core import Value
from beamfed.graph.net import Model, Net
from beamfed.learning import limits

_ID_WIDTH = 8
# Each client sees few of the ids, so averaging over clients shrinks the step of each embedding row.
# Multiplying the rows by this gain multiplies their effective learning rate by its square.
_ID_GAIN = 4.0
_ID_DEVIATION = 0.01  # The standard deviation of an embedding's initial values.


def fed(model: Model, features: Features) -> Model:
    """Returns the model as a function of (net, x), where x is what `features.x` gives."""
    suits_features = may_choose(model) if features.by_name else not names_its_columns(model)
    if not suits_features:
        earlier = "its columns by name" if features.by_name else "one `x`"
        raise InputError(
            f"The model of the earlier run takes {earlier}, and this one does not. "
            "Give that run's `model`."
        )
    if not features.keeps_apart:
        return model
    return functools.partial(_by_name if features.by_name else _joined, model, features)


def _by_name(model: Model, features: Features, net: Net, columns: Mapping[str, Value]) -> Any:
    net.id_counts = {e.column: e.rows for e in features.encodings if isinstance(e, Ids)}
    return call_with_columns(model, net, {name: columns[name] for name in features.by_name})


def _joined(model: Model, features: Features, net: Net, columns: Mapping[str, Value]) -> Any:
    """Calls the model with all columns joined into one `x`, and each id replaced by its embedding.

    If the only column is a sequence, it keeps its axis of steps, and `net.mask` marks the real
    steps. A list of ids becomes the mean of their embeddings if there are other columns, or if the
    model cannot read sequences.
    """
    first, *others = features.encodings
    if isinstance(first, Integers):  # the tokens of a language model
        net.mask = _mask(first, columns)
        return model(net, ops.cast(columns[first.column], np.int32))
    ids = [e for e in features.encodings if isinstance(e, Ids)]
    count = sum(e.rows for e in ids) * _ID_WIDTH
    limits.check_weights(count, "the embeddings of the ids", "Use fewer `features`.")
    masks = {getattr(e, "mask", "") for e in features.encodings}
    parts = {name: x for name, x in columns.items() if name not in masks}
    for e in ids:
        rows = net.embedding(parts[e.column], e.rows, _ID_WIDTH, f"ids/{e.column}", _near_zero)
        parts[e.column] = rows * _ID_GAIN
    if not others and not (ids and getattr(model, "pools_ids", False)):
        net.mask = _mask(first, columns)
        return model(net, parts[first.column])
    for e in ids:
        if e.shape:
            parts[e.column] = _mean_over_steps(parts[e.column], _mask(e, columns))
    return model(net, ops.concatenate([ops.reshape(x, (None, -1)) for x in parts.values()], 1))


def _near_zero(rng: np.random.Generator, shape: tuple[int, ...]) -> Value:
    """Returns small initial embeddings, so that an id that training never sees has little effect.

    They are not all zero, since a ReLU would then pass no gradient.
    """
    table = rng.standard_normal(shape, np.float32) * np.float32(_ID_DEVIATION / _ID_GAIN)
    table[0] = 0
    return table


def _mask(encoding: Any, columns: Mapping[str, Value]) -> Value | None:
    name = getattr(encoding, "mask", "")
    return ops.cast(columns[name], np.float32) if name else None


def _mean_over_steps(x: Value, mask: Value | None) -> Value:
    if mask is None:
        return x.mean(1)
    return (x * mask[..., None]).sum(1) / ops.maximum(mask.sum(1), 1)[:, None]
