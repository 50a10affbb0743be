"""A private run's secret key, and the random numbers that follow from it.

A Beam job carries a function that reads the key, never the key's bytes. Anyone who has the key can
subtract the noise, so it is never exported or reported.
"""

import hashlib
import math
import secrets
from dataclasses import dataclass
from typing import NoReturn

import numpy as np

from beamfed.errors import InputError
from beamfed.graph.scope import Scope
from beamfed.records import files
from beamfed.records.tensors import Array

_KEY_BYTES = 32


def new_key(reproducible_from: str | None = None) -> bytes:
    """Returns a random key, or a key derived from the text `reproducible_from`.

    A derived key gives no privacy, and is for experiments.
    """
    if reproducible_from is None:
        return secrets.token_bytes(_KEY_BYTES)
    return hashlib.sha256(reproducible_from.encode()).digest()


def digest_of(key: bytes) -> str:
    """Returns a digest that identifies the key, and reveals neither it nor any draw from it."""
    return hashlib.sha256(b"beamfed key digest/" + key).hexdigest()


@dataclass(frozen=True)
class KeyFile:
    """The file of a run's key. Calling it reads the key, so it can be a `Scope`'s secret."""

    path: str
    digest: str | None = None  # Release 1 recorded no digest.

    def write(self, key: bytes) -> None:
        with files.open_atomic(self.path, mode=0o600, exclusive=True) as stream:
            stream.write(key)

    def __call__(self) -> bytes:
        key = b""
        if files.exists(self.path):
            with files.open_read(self.path) as stream:
                key = stream.read()
        if len(key) != _KEY_BYTES:
            self.refuse("is missing or damaged")
        if self.digest not in (None, digest_of(key)):
            self.refuse("is not the one that this run began with")
        return key

    def refuse(self, fault: str) -> NoReturn:
        raise InputError(
            f"The secret key {self.path} {fault}. Another key would give a round new noise, which "
            "epsilon does not cover. Restore the file, or go on in a new `out` with `init_from`."
        )


def secret_words(scope: Scope, purpose: str, count: int) -> Array:
    """Returns `count` uint64s, from SHAKE-256 of the key, the round and the purpose.

    A longer draw begins with the same numbers as a shorter one.
    """
    if scope.secret is None:
        raise InputError(
            "Privacy noise is drawn at the server of a private run, under its secret key. "
            "Give the run a privacy setting: `epsilon` or `noise_multiplier`."
        )
    stream = hashlib.shake_256(scope.secret() + f"/{scope.round}/{purpose}".encode())
    return np.frombuffer(stream.digest(8 * count), "<u8")


def secret_uniforms(scope: Scope, purpose: str, count: int) -> Array:
    """Returns `count` uniform float64s in (0, 1)."""
    uniforms: Array = ((secret_words(scope, purpose, count) >> np.uint64(12)) + 0.5) * 2.0**-52
    return uniforms


def secret_normals(scope: Scope, purpose: str, count: int) -> Array:
    """Returns `count` standard normal float64s, from both halves of the Box-Muller transform."""
    first, second = secret_uniforms(scope, f"normal/{purpose}", count + count % 2).reshape(2, -1)
    radius, angle = np.sqrt(-2 * np.log(first)), 2 * math.pi * second
    return np.concatenate([radius * np.cos(angle), radius * np.sin(angle)])[:count]
