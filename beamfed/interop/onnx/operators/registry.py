"""The table of importers. An importer turns one kind of ONNX node into graph ops.

It is a function of the node's inputs, by position, and of its attributes, under ONNX's names. If a
later opset turned an attribute into an input, one parameter takes either form. An attribute that
the function does not name is refused, so none is ever ignored.
"""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from beamfed.graph import ops
from beamfed.graph.core import Value

F = TypeVar("F", bound=Callable[..., Any])

OPSETS = range(7, 30)


@dataclass(frozen=True)
class Node:
    """What an importer gets for its parameter `node`."""

    opset: int
    outputs: int


@dataclass(frozen=True)
class Importer:
    """An importer's function, with the names of those parameters that need special handling.

    The inputs named in `fixed` and `sizes` reach the function as flat lists of numbers.
    """

    function: Callable[..., Any]
    fixed: list[str]  # inputs that must be known at load
    sizes: list[str]  # inputs that may hold traced scalars, such as the batch size
    statistics: list[str]  # weights that no optimizer may change
    limits: str  # what it does not support, in the words of docs/interop.md

    @functools.cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.function)

    def parameter(self, position: int) -> str:
        names = list(self.signature.parameters)
        return names[min(position, len(names) - 1)]


IMPORTERS: dict[str, Importer] = {}


def importer(
    name: str, fixed: str = "", sizes: str = "", statistics: str = "", limits: str = ""
) -> Callable[[F], F]:
    def register(function: F) -> F:
        IMPORTERS[name] = Importer(
            function, fixed.split(), sizes.split(), statistics.split(), limits
        )
        return function

    return register


def widened(function: Callable[..., Any]) -> Callable[..., Any]:
    """Makes an importer compute a float16 input in float32, where sums do not overflow."""

    @functools.wraps(function)
    def wide(x: Value, *inputs: Value, **attrs: Any) -> Any:
        if x.dtype != np.float16:
            return function(x, *inputs, **attrs)
        found = function(ops.cast(x, np.float32), *inputs, **attrs)
        first, *others = found if isinstance(found, list) else [found]
        return [ops.cast(first, x.dtype), *others]

    return wide


def require(holds: Any, what: str) -> None:
    if not holds:
        raise ValueError(f"{what} is not supported")
