"""Hands a large value from one stage to the next in memory, where both run on this thread."""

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
    """What a coder may write in the value's place. None outside `within_this_thread`."""
    if (handed := _handed.get(None)) is None:
        return None
    token = b"handed %d" % id(value)
    handed[token] = value
    return token


def take(encoded: bytes) -> Any:
    """The value behind a token, or None for any other bytes."""
    return _handed.get({}).pop(encoded, None) if encoded.startswith(b"handed ") else None
