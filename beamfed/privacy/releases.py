"""Gaussian noise for published figures, and the threshold that hides rare names."""

import itertools
import math
from collections.abc import Callable
from statistics import NormalDist
from typing import Any, TypeAlias

import numpy as np

from beamfed.errors import import_extra
from beamfed.graph.scope import Scope
from beamfed.privacy.secret import secret_normals
from beamfed.records.tensors import Array

AddNoise: TypeAlias = Callable[[Any, float], Array]  # Takes values and a standard deviation.
FEW_CLIENTS = 5  # A name that at most this many clients hold is hidden, whatever the epsilon.
WIDTH_95 = NormalDist().inv_cdf(0.975)  # Half the width of a 95% interval, in standard deviations.


def safe_noise(values: Any, deviation: float) -> Array:
    """Adds Gaussian noise with Google's sampler, whose results leak nothing in their last bits."""
    library = import_extra("pydp.algorithms.numerical_mechanisms", "privacy")
    mechanism = library.GaussianMechanism.create_from_standard_deviation(float(deviation))
    exact = np.asarray(values, np.float64)
    noised = np.fromiter(map(mechanism.add_noise, exact.ravel().tolist()), np.float64, exact.size)
    return noised.reshape(exact.shape)


def keyed_noise(key: bytes) -> AddNoise:
    """Returns a function that adds noise determined by `key` and by the order of its calls.

    Unlike `safe_noise`, it is not safe in floating point, so round its results before publishing.
    """
    scope, calls = Scope(secret=lambda: key), itertools.count()

    def add(values: Any, deviation: float) -> Array:
        exact = np.asarray(values, np.float64)
        draws = secret_normals(scope, f"release/{next(calls)}", exact.size)
        noised: Array = exact + deviation * draws.reshape(exact.shape)
        return noised

    return add


def threshold(deviation: float, delta: float, most: int, clients: int = FEW_CLIENTS) -> float:
    """Returns the noised count that a name must exceed to be shown.

    If `most` names are each held by `clients` clients, the probability that noise lifts any of
    their counts over the threshold is `delta`.
    """
    each = -math.expm1(math.log1p(-delta) / most)
    return clients - deviation * NormalDist().inv_cdf(each)
