"""The clients' default learning rate, for a user who gives none."""

import logging
from dataclasses import replace

import numpy as np

from beamfed.data.media import preparation
from beamfed.features.encodings import Characters, Encoding, Tensor
from beamfed.graph.net import Model
from beamfed.learning import models
from beamfed.learning.optimizers import Damped, Optimizer, Sgd
from beamfed.learning.task import Task
from beamfed.records.tensors import Array

# A step moves the logits in proportion to the number of columns, so a table that is wider than this
# gets a lower rate.
_WIDE_COLUMNS = 1000
# The highest rate for linear regression. It is high enough to learn a category's rare values.
_LINEAR_RATE = 0.5
# A loss that is the mean of many terms, one for each class of multi-label data, needs a higher
# rate. The factor is capped here, since too high a rate diverges.
_MOST_TERMS = 100
# For an LSTM on sound whose steps cannot be damped. At 0.3 its loss spikes.
_UNDAMPED_SOUND_RATE = 0.1
_log = logging.getLogger(__name__)


def usual_rate(model: Model) -> float:
    """Returns the default rate before the data is known. A run's settings record this rate."""
    return 1.0 if getattr(model, "reads_characters", False) else 0.1


def start_at_shares(model: Model, task: Task) -> Array | None:
    """Sets a built-in model's output bias so that it first predicts each class's share of rows.

    This applies only to multi-label data with many classes, where starting from a probability of
    1/2 for each would make the first steps huge. It changes `task` in place, and returns the shares
    if it used them.
    """
    shares = task.objective.shares
    is_built_in = isinstance(model, models.Mlp | models.Cnn | models.Lstm)
    if shares is None or len(shares) <= _MOST_TERMS or task.scoring.loss or not is_built_in:
        return None
    task.model.weights["output/bias"] = np.log(shares / (1 - shares)).astype(np.float32)
    return shares


def with_default_rate(
    client: Sgd, model: Model, task: Task, shares: Array | None, may_damp: bool
) -> Optimizer:
    """Returns the clients' optimizer, with its default rate adjusted to the data.

    The rate is the usual one, except for regression, multi-label data, wide tables, and an LSTM on
    sound.
    """
    encodings = task.features.encodings
    if task.objective.has_unbounded_gradient:
        return _at_rate(client, _regression_rate(model, encodings), damped=may_damp)
    if isinstance(model, models.Lstm) and _reads_sound(task):
        # The gradient sometimes explodes over a clip's hundreds of steps, and one plain step then
        # undoes the training.
        return _at_rate(client, usual_rate(model) if may_damp else _UNDAMPED_SOUND_RATE, may_damp)
    # A rare class adds less curvature to the loss than a class that half of the rows have, so rare
    # classes allow a higher rate.
    curvature = 1 if shares is None else float(np.mean(4 * shares * (1 - shares)))
    terms = 1 if task.scoring.loss else min(task.objective.terms, round(_MOST_TERMS / curvature))
    if len(encodings) <= _WIDE_COLUMNS and terms == 1:
        return client
    rate = usual_rate(model) * terms / max(len(encodings) / _WIDE_COLUMNS, 1)
    return _at_rate(client, rate, damped=False)


def _at_rate(client: Sgd, rate: float, damped: bool) -> Optimizer:
    if damped:
        _log.info("Clients start at a rate of %.3g, damped. `client.rate` gives plain SGD.", rate)
        return Damped(replace(client, rate=rate))
    _log.info("For this data, the clients' rate is %.3g.", rate)
    return replace(client, rate=rate)


def _reads_sound(task: Task) -> bool:
    prepared = (preparation.from_json(text) for _, text in task.features.preparations)
    return any(isinstance(found, preparation.Sound) for found in prepared)


def _regression_rate(model: Model, encodings: tuple[Encoding, ...]) -> float:
    """Returns a rate at which least squares is stable for a typical row.

    The rate must be below 2 divided by the row's squared norm, to which the bias adds 1. Damping
    takes care of the rows that are larger.
    """
    if any(map(_is_image_or_sequence, encodings)):
        # Models share weights across pixels and steps, so the bound would be far too cautious.
        return usual_rate(model)
    squared_norm = sum(e.squared_norm if isinstance(e, Tensor) else 1 for e in encodings)
    highest = _LINEAR_RATE if model == models.linear() else usual_rate(model)
    return min(1.5 / (squared_norm + 1), highest)


def _is_image_or_sequence(encoding: Encoding) -> bool:
    if isinstance(encoding, Tensor):
        return encoding.square or len(encoding.shape) > 1
    return isinstance(encoding, Characters) or bool(getattr(encoding, "shape", ()))
