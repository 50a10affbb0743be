"""Prints nodes and functions as text, with one line for each node."""

from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from beamfed.graph.core import Operation, Output
    from beamfed.graph.function import Function


def is_function(attr: Any) -> bool:
    """Returns whether an attribute is a `Function`, such as a loop's body."""
    return hasattr(attr, "operations")


def inner_functions(op: "Operation") -> dict[str, "Function"]:
    return {name: attr for name, attr in op.attrs.items() if is_function(attr)}


def listing(operations: Iterable["Operation"]) -> Iterator[str]:
    for op in operations:
        inner = inner_functions(op)
        arguments = [_name(value) for value in op.inputs]
        arguments += [
            f"{k}={_brief(v)}" for k, v in op.attrs.items() if k not in inner and v is not None
        ]
        outputs = ", ".join(f"{_name(value)}: {value.type}" for value in op.outputs)
        yield f"{outputs} = {op.type}({', '.join(arguments)})"
        for name, function in inner.items():
            yield from (f"  {line}" for line in function_lines(function, name))


def function_lines(function: "Function", name: str = "function") -> Iterator[str]:
    yield f"{name}({', '.join(f'{_name(p)}: {p.type}' for p in function.parameters)}):"
    yield from (f"  {line}" for line in listing(function.operations))
    yield f"  return {', '.join(map(_name, function.results))}"


def _name(value: "Output") -> str:
    return value.op.name if value.op.num_outputs == 1 else f"{value.op.name}:{value.index}"


def _brief(attr: Any) -> str:
    if isinstance(attr, np.ndarray):
        return str(attr.tolist()) if attr.size <= 6 else "..."
    return "..." if isinstance(attr, tuple | Mapping) and len(attr) > 12 else str(attr)
