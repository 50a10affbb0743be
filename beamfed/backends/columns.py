"""Joins a wide table's columns before a function is called.

The function then has few parameters, so the passes that rewrite it need not copy a parameter for
every column.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from beamfed.graph.core import Output
from beamfed.graph.function import Function
from beamfed.graph.ops.loops import ZIP, zip_sequences


class Narrowed(NamedTuple):
    """A function with fewer parameters, and the `join` that makes its arguments from the columns.

    `function(*join(columns), *rest)` gives the same results as the original function does for
    `(*columns, *rest)`. `join` also works on a batch of clients.
    """

    function: Function
    join: Callable[[Sequence[Any]], list[Any]]


def narrowed(wide: Function, columns: int) -> Narrowed:
    """Moves the nodes that zip any of the first `columns` parameters out of the function."""
    places = {value: at for at, value in enumerate(wide.parameters[:columns])}
    zips = {
        op: [places[value] for value in op.inputs]
        for op in wide.operations
        if op.definition is ZIP and all(value in places for value in op.inputs)
    }
    read = {*wide.results, *(v for op in wide.operations if op not in zips for v in op.inputs)}
    kept: dict[Output, int] = {value: at for value, at in places.items() if value in read}

    def join(given: Sequence[Any]) -> list[Any]:
        zipped = (zip_sequences(*[given[at] for at in own], **op.attrs) for op, own in zips.items())
        return [*zipped, *(given[at] for at in kept.values())]

    parameters = [*(op.outputs[0] for op in zips), *kept, *wide.parameters[columns:]]
    return Narrowed(Function(parameters, wide.results), join)
