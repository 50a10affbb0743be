"""Imports the user's own code, and reports its errors without a traceback."""

import contextlib
import importlib
import os
import sys
import sysconfig
import traceback
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from beamfed.errors import GateError, InputError, JobError, suggest


def import_object(reference: str) -> Any:
    """Imports the object that `module:name` or `path/file.py:name` refers to."""
    source, _, name = reference.rpartition(":")
    if not source or not name:
        raise InputError(f"'{reference}' is not of the form module:name.")
    with users_mistakes():
        module = _import_file(source) if source.endswith(".py") else _import_module(source)
    if not hasattr(module, name):
        raise InputError(f"{source} has no '{name}'.{suggest(name, vars(module))}")
    return getattr(module, name)


def _import_module(name: str, folder: str = "") -> ModuleType:
    """Imports a module, with `folder` (by default the current one) added to Python's path."""
    if (folder := folder or os.getcwd()) not in sys.path:
        sys.path.insert(0, folder)
    importlib.invalidate_caches()
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # The module exists, and something that it imports does not.
        raise InputError(f"There is no module '{name}' here or on Python's path.") from None


def _import_file(path: str) -> ModuleType:
    if not os.path.isfile(path):
        raise InputError(f"There is no file {path}.")
    folder, name = os.path.split(os.path.abspath(path.removesuffix(".py")))
    module = _import_module(name, folder)
    if not os.path.samefile(getattr(module, "__file__", None) or folder, path):
        raise InputError(f"{path} has the name of another module, '{name}'. Rename the file.")
    return module


@contextlib.contextmanager
def users_mistakes() -> Iterator[None]:
    """Turns an error from the user's own code into an `InputError` that quotes the user's line.

    That includes an error in a library that the user's code called. An error whose traceback has
    none of the user's code is left as it is.
    """
    try:
        yield
    except (GateError, InputError, JobError, OSError):
        raise
    except Exception as error:
        message = f"{type(error).__name__}: {error}"
        if "\n  at " in message or isinstance(error, SyntaxError):
            raise InputError(message) from None  # The message has its location already.
        package = os.path.dirname(os.path.dirname(__file__)) + os.sep
        libraries = ("<", package, *map(sysconfig.get_path, ("stdlib", "purelib", "platlib")))
        for frame in reversed(traceback.extract_tb(error.__traceback__)):
            if not frame.filename.startswith(libraries):
                where = f"{frame.filename}:{frame.lineno}: {frame.line}"
                raise InputError(f"{message}\n  at {where}") from None
        raise
