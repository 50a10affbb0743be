"""Finds the line of the user's code that an error message should point to."""

import contextlib
import linecache
import os
import sys
import traceback
from collections.abc import Iterator
from types import FrameType

import numpy as np

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
# The search for the user's code stops at these files, because only click or Beam calls them.
_ENTRIES = (_PACKAGE + "cli" + os.sep, os.path.join(_PACKAGE, "workflows", "whole_run.py"))
_NOT_THE_USERS = (_PACKAGE, os.path.dirname(np.__file__), contextlib.__file__, "<frozen")


def user_location() -> str:
    """Returns `file:line` for the nearest caller outside beamfed.

    The result is empty if a built-in command or job made the call, with no user code in between.
    """
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and not frame.f_code.co_filename.startswith(_ENTRIES):
        filename = frame.f_code.co_filename
        if not filename.startswith(_NOT_THE_USERS) and not filename.endswith("functools.py"):
            return f"{filename}:{frame.f_lineno}"
        frame = frame.f_back
    return ""


@contextlib.contextmanager
def blamed_on(function: object) -> Iterator[None]:
    """Adds the line that defines `function` to a `TypeError` about its arguments or its result.

    Such an error is found before or after the function runs, so the traceback has none of the
    user's lines.
    """
    try:
        yield
    except TypeError as error:
        code = getattr(function, "__code__", None)
        frames = traceback.walk_tb(error.__traceback__)
        if code is None or "\n  at " in str(error) or any(f.f_code is code for f, _ in frames):
            raise
        place = f"{code.co_filename}:{code.co_firstlineno}"
        raise TypeError(f"{error}\n  at {place}: {code.co_name}") from None


def at_user_line(message: str) -> str:
    """Returns the message, followed by the location and text of the user's current line."""
    location = user_location()
    if not location or "\n  at " in message:
        return message
    filename, _, line = location.rpartition(":")
    return f"{message}\n  at {location}: {linecache.getline(filename, int(line)).strip()}"
