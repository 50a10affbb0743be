"""Graph ops that draw noise at the server, from the secret key, the round and a purpose.

A purpose is a string that names a draw. It gives the same numbers however often a round is
computed, so a retry reveals nothing new. Each noised quantity therefore needs a purpose of its own.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from beamfed.graph import ops, tree
from beamfed.graph.core import Value
from beamfed.graph.registry import register_op
from beamfed.graph.scope import current_scope
from beamfed.graph.types import TensorType
from beamfed.privacy.secret import secret_normals, secret_uniforms, secret_words
from beamfed.records.tensors import Array


def _draw_type(*, shape: tuple[int, ...], purpose: str) -> TensorType:
    return TensorType(np.float64, shape)


def _uniform(shape: tuple[int, ...], purpose: str) -> Array:
    return secret_uniforms(current_scope(), f"uniform/{purpose}", math.prod(shape)).reshape(shape)


def _normal(shape: tuple[int, ...], purpose: str) -> Array:
    return secret_normals(current_scope(), purpose, math.prod(shape)).reshape(shape)


def _pad(shape: tuple[int, ...], purpose: str, number: int) -> Array:
    """Returns the one-time pad that encrypts what round `number` seals."""
    scope = dataclasses.replace(current_scope(), round=number)
    return secret_words(scope, f"seal/{purpose}", math.prod(shape)).view(np.int64).reshape(shape)


def _seal(x: Array, *, purpose: str) -> Array:
    found: Array = np.array(x).view(np.int64) ^ _pad(x.shape, purpose, current_scope().round)
    return found


def _unseal(bits: Array, *, purpose: str) -> Array:
    if (before := current_scope().round - 1) < 1:
        return np.zeros(bits.shape)
    found: Array = (bits ^ _pad(bits.shape, purpose, before)).view(np.float64)
    return found


_UNIFORM = register_op(
    "SecretUniform", "-> output", type_rule=_draw_type, kernel=_uniform, memory="new", scoped=True
)
_NORMAL = register_op(
    "SecretNormal", "-> output", type_rule=_draw_type, kernel=_normal, memory="new", scoped=True
)
_SEAL = register_op(
    "SecretSeal",
    "x -> bits",
    type_rule=lambda x, *, purpose: TensorType(np.int64, x.shape),
    kernel=_seal,
    memory="new",
    scoped=True,
)
_UNSEAL = register_op(
    "SecretUnseal",
    "bits -> x",
    type_rule=lambda bits, *, purpose: TensorType(np.float64, bits.shape),
    kernel=_unseal,
    memory="new",
    scoped=True,
)


def sealed(x: Value, purpose: str) -> Value:
    """Returns `x` as float64s encrypted with the secret key, for the next round to unseal."""
    return _SEAL(ops.cast(x, np.float64), purpose=purpose)


def unsealed(bits: Value, purpose: str) -> Value:
    """Decrypts what the previous round sealed. In a run's first round, it returns zeros."""
    return _UNSEAL(bits, purpose=purpose)


def secret_uniform(shape: Sequence[int], purpose: str) -> Value:
    """Returns uniform float64s in (0, 1)."""
    return _UNIFORM(shape=tuple(shape), purpose=purpose)


def secret_normal(shape: Sequence[int], purpose: str) -> Value:
    """Returns standard normal float64s."""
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
