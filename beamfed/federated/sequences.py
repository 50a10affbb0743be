"""The intrinsics on sequences. Each also takes a placed sequence, and runs at its placement."""

from collections.abc import Callable
from typing import Any

from beamfed.federated.computation import spread
from beamfed.federated.placed import Placed, federated_map, has_placed
from beamfed.graph import tracing
from beamfed.graph.locations import at_user_line
from beamfed.graph.ops.loops import Rows


def sequence_map(fn: Callable[..., Any], arg: Any) -> Any:
    """Returns the sequence of `fn` applied to each element of `arg`, which may be placed."""
    return _on_rows(lambda rows: rows.map(lambda row: spread(fn, row)), arg)


def sequence_reduce(value: Any, zero: Any, op: Callable[[Any, Any], Any]) -> Any:
    """Folds a sequence from the left: `op(op(zero, first), second)` and so on.

    `value` may be placed, and `zero` may then have the same placement.
    """
    if has_placed(zero):
        return federated_map(lambda rows, start: sequence_reduce(rows, start, op), (value, zero))
    return _on_rows(lambda rows: rows.reduce(zero, op), value)


def sequence_sum(value: Any) -> Any:
    """Returns the sum of the elements of a sequence, which may be placed."""
    return _on_rows(Rows.sum, value)


def _on_rows(function: Callable[[Rows], Any], value: Any) -> Any:
    if isinstance(value, Placed):
        return federated_map(lambda rows: _on_rows(function, rows), value)
    if not isinstance(value, Rows):
        raise TypeError(at_user_line(f"Expected a sequence, got {tracing.type_of(value)}."))
    return function(value)
