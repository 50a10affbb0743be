"""The graph of ops, which you can build node by node or trace from NumPy-like code."""

from typing import TYPE_CHECKING, Any

from beamfed.graph import ops as ops
from beamfed.graph.core import Graph, OpBuilder, Operation, Output
from beamfed.graph.registry import register_op
from beamfed.graph.serialization import from_bytes, to_bytes

if TYPE_CHECKING:
    from beamfed.backends.session import Session

__all__ = [
    "Graph",
    "OpBuilder",
    "Operation",
    "Output",
    "Session",
    "from_bytes",
    "register_op",
    "to_bytes",
]


def __getattr__(name: str) -> Any:
    # `Session` needs a backend, and the backends import this package, so it is imported on first
    # use.
    if name == "Session":
        from beamfed.backends.session import Session

        return Session
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
