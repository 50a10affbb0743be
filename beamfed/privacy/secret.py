"""A private run's secret key, and the random numbers that follow from it.

Jobs carry a function that fetches the key, never its bytes. Whoever has the key can subtract the
noise, so it is no part of anything that is exported or reported.
"""

import hashlib
import os
import secrets
import tempfile
from dataclasses import dataclass

import numpy as np

from beamfed.errors import InputError
from beamfed.graph.scope import Scope
from beamfed.records import files
from beamfed.records.tensors import Array

_KEY_BYTES = 32


@dataclass(frozen=True)
class KeyFile:
    """Calling it reads the key, so it serves as a `Scope`'s secret."""

    path: str

    def create(self, reproducible_from: str | None = None) -> None:
        """Draws a new key. One made from a known text gives no privacy, and is for experiments."""
        key = (
            secrets.token_bytes(_KEY_BYTES)
            if reproducible_from is None
            else hashlib.sha256(reproducible_from.encode()).digest()
        )
        if files.is_remote(self.path):
            files.write_atomic(self.path, key)
            return
        folder = os.path.dirname(self.path)
        os.makedirs(folder, exist_ok=True)
        # mkstemp's mode is 600 from the start, so that no other user can open it meanwhile.
        descriptor, aside = tempfile.mkstemp(prefix=files.PARTIAL_PREFIX, dir=folder)
        with open(descriptor, "wb") as stream:
            stream.write(key)
            stream.flush()
            os.fsync(descriptor)
        os.replace(aside, self.path)

    def __call__(self) -> bytes:
        key = b""
        if files.exists(self.path):
            with files.open_read(self.path) as stream:
                key = stream.read()
        if len(key) != _KEY_BYTES:
            raise InputError(
                f"The secret key {self.path} is missing or damaged, and a round must never be "
                "drawn twice. Restore the file, or go on in a new --out with --init-from."
            )
        return key


def secret_uniforms(scope: Scope, purpose: str, count: int) -> Array:
    """Float64s in (0, 1) by SHAKE-256 of (key, round, purpose). A long draw extends a short."""
    if scope.secret is None:
        raise InputError(
            "Privacy noise is drawn at the server of a private run, under its secret key. "
            "Give --epsilon or --noise-multiplier; in Python, privacy=bf.Privacy(...)."
        )
    stream = hashlib.shake_256(scope.secret() + f"/{scope.round}/{purpose}".encode())
    words = np.frombuffer(stream.digest(8 * count), "<u8")
    uniforms: Array = ((words >> np.uint64(12)) + 0.5) * 2.0**-52
    return uniforms
