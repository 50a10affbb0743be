"""How much the rows of each class weigh in the training loss."""

import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from beamfed.data.names import listing
from beamfed.errors import InputError, suggest
from beamfed.records.tensors import Array

BALANCED = "balanced"
ClassWeight: TypeAlias = str | tuple[tuple[str, float], ...]  # `balanced`, or names with weights


def checked(given: str | Mapping[Any, float] | None) -> ClassWeight | None:
    """Checks the argument `class_weight`, and returns it in the form that an algorithm keeps."""
    if given is None or (isinstance(given, str) and given == BALANCED):
        return given
    if not isinstance(given, Mapping):
        raise InputError(
            "`class_weight` is 'balanced', or has a weight for some classes, as in "
            f"`class_weight={{'yes': 10}}`, not {given!r}."
        )
    for name, weight in given.items():
        if not (isinstance(weight, numbers.Real) and 0 <= float(weight) < math.inf):
            raise InputError(f"In `class_weight`, {name!r} needs a number from 0, not {weight!r}.")
    spelt = {str(n).lower() if isinstance(n, bool) else str(n): w for n, w in given.items()}
    return tuple(sorted((name, float(weight)) for name, weight in spelt.items())) or None


def balanced(counts: Sequence[Any], label: str) -> Array:
    """Returns weights that give each class along the last axis the same total weight.

    The mean weight of a row is 1.
    """
    if not counts:
        raise InputError(
            f"`class_weight='balanced'` needs the size of each class of {label!r}, which a private "
            "run does not read from the data. Give the weights, as in `class_weight={'yes': 10}`."
        )
    sizes = np.array(counts, np.float64)
    each = sizes.sum(-1, keepdims=True) / (sizes > 0).sum(-1, keepdims=True)
    return np.where(sizes > 0, each / np.maximum(sizes, 1), 0)


def named(given: ClassWeight, classes: Sequence[str], label: str) -> list[float]:
    """Returns the weight of each class, in order. A class that `given` does not name weighs 1."""
    assert not isinstance(given, str)
    weights = dict(given)
    if others := [name for name in weights if name not in classes]:
        raise InputError(
            f"`class_weight` names {others[0]!r}, which is no class of {label!r}."
            f"{suggest(others[0], classes)} The classes are: {listing(classes)}."
        )
    return [weights.get(name, 1.0) for name in classes]
