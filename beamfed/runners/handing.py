"""Passes a large value between two Beam stages on one thread, without serializing it."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any

_handed: contextvars.ContextVar[dict[bytes, Any]] = contextvars.ContextVar("handed")


@contextlib.contextmanager
def within_this_thread() -> Iterator[None]:
    previous = _handed.set({})
    try:
        yield
    finally:
        _handed.reset(previous)


def token_for(value: Any) -> bytes | None:
    """Returns a token for a coder to write in the value's place.

    It returns None outside `within_this_thread`.
    """
    if (handed := _handed.get(None)) is None:
        return None
    token = b"handed %d" % id(value)
    handed[token] = value
    return token


def take(encoded: bytes) -> Any:
    """Returns the value that a token stands for, or None if these bytes are not a token."""
    return _handed.get({}).pop(encoded, None) if encoded.startswith(b"handed ") else None
