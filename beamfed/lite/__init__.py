"""The interpreter, which runs `.tflite` files and beamfed's saved models."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from beamfed.lite.interpreter import (
        ErrorCode,
        Interpreter,
        InterpreterError,
        InterpreterOptions,
    )

__all__ = ["ErrorCode", "Interpreter", "InterpreterError", "InterpreterOptions"]


def __getattr__(name: str) -> Any:
    # Every run saves its model through this package, and has no need of the interpreter.
    if name in __all__:
        return getattr(importlib.import_module("beamfed.lite.interpreter"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
