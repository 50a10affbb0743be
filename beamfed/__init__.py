"""Federated learning and analytics on Apache Beam.

The public names are those of `__init__.pyi`. Each is imported on first use, so that the command
line and the interpreter start without Beam.
"""

import ast
import functools
import importlib
from pathlib import Path
from typing import Any


@functools.cache
def _homes() -> dict[str, str]:
    """The module that each public name comes from."""
    stub = ast.parse(Path(__file__).with_suffix(".pyi").read_text())
    imports = (node for node in stub.body if isinstance(node, ast.ImportFrom))
    return {alias.name: node.module or "" for node in imports for alias in node.names}


def __getattr__(name: str) -> Any:
    if name == "__all__":
        return __dir__()
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version(__name__)
    if name not in _homes():
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    home = importlib.import_module(_homes()[name])
    is_module = home.__name__ == __name__ or not hasattr(home, name)
    globals()[name] = (
        importlib.import_module(f"{home.__name__}.{name}") if is_module else getattr(home, name)
    )
    return globals()[name]


def __dir__() -> list[str]:
    return sorted(_homes())
