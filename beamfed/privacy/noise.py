"""Noise for the server to add, keyed by the secret, the round and a purpose.

One purpose gives one draw a round, however often it is computed, so a retry reveals nothing new.
Each quantity therefore needs a purpose of its own.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from beamfed.graph import ops, tree
from beamfed.graph.core import Value
from beamfed.graph.registry import register_op
from beamfed.graph.scope import current_scope
from beamfed.graph.types import TensorType
from beamfed.privacy.secret import secret_uniforms
from beamfed.records.tensors import Array


def _draw_type(*, shape: tuple[int, ...], purpose: str) -> TensorType:
    return TensorType(np.float64, shape)


def _uniform(shape: tuple[int, ...], purpose: str) -> Array:
    return secret_uniforms(current_scope(), f"uniform/{purpose}", math.prod(shape)).reshape(shape)


def _normal(shape: tuple[int, ...], purpose: str) -> Array:
    """The Box-Muller transform, whose sine and cosine are independent."""
    size = math.prod(shape)
    first, second = secret_uniforms(current_scope(), f"normal/{purpose}", size + size % 2).reshape(
        2, -1
    )
    radius, angle = np.sqrt(-2 * np.log(first)), 2 * math.pi * second
    return np.concatenate([radius * np.cos(angle), radius * np.sin(angle)])[:size].reshape(shape)


_UNIFORM = register_op(
    "SecretUniform", "-> output", type_rule=_draw_type, kernel=_uniform, memory="new", scoped=True
)
_NORMAL = register_op(
    "SecretNormal", "-> output", type_rule=_draw_type, kernel=_normal, memory="new", scoped=True
)


def secret_uniform(shape: Sequence[int], purpose: str) -> Value:
    """Float64s in (0, 1)."""
    return _UNIFORM(shape=tuple(shape), purpose=purpose)


def secret_normal(shape: Sequence[int], purpose: str) -> Value:
    """Standard normal float64s."""
    return _NORMAL(shape=tuple(shape), purpose=purpose)


def add_gaussian_noise(value: Any, deviation: Value, purpose: str) -> Any:
    """Adds independent noise to each element of a structure of floats. Their dtypes are kept."""
    noised = (
        ops.cast(
            x + ops.cast(deviation, np.float64) * secret_normal(x.shape, f"{purpose}/{i}"), x.dtype
        )
        for i, x in enumerate(tree.leaves(value))
    )
    return tree.unflatten(value, noised)
