"""Chooses the matrices for which clients share the server's weights, instead of copying them.

`backends/factoring.py` does the rewriting. The choice changes the last bits of the result, so it
depends only on the plan and on the client's number of rows.
"""

import functools
import threading
from collections.abc import Mapping

import numpy as np

from beamfed.backends import compile_function
from beamfed.backends.factoring import Factored, Shape, factored, looped_matrices, most_rows
from beamfed.backends.failures import KernelError
from beamfed.graph.function import Function, extension_ops
from beamfed.graph.scope import Scope, scoped
from beamfed.graph.types import SequenceType, Type, tensor_within
from beamfed.records.tensors import STRING, Array
from beamfed.rounds.reducing import Reduced, Reducing

# The text is long so that the probe notices a model that takes a step for each character.
_LONG_TEXT = "a " * 500


class Sharing:
    """Builds the variants of a client's work that share weights.

    The arguments are those of `Reducing`, and `work` must already be simplified.
    """

    def __init__(
        self, work: Function, own: int, reduced: Mapping[int, Reduced], backend: str
    ) -> None:
        self._work, self._own, self._reduced, self._backend = work, own, reduced, backend
        self._lock = threading.Lock()  # Without it, each thread would compile its own copy.
        self._matrices = looped_matrices(work)
        self._factored, self._growth = functools.cache(self._factor), functools.cache(self._probe)
        self._sharing = functools.cache(self._share)

    def for_clients_of(self, rows: int) -> Reducing | None:
        """Returns the work for clients with this many rows, or None if sharing would not help."""
        wanted = {shape for shape in self._matrices if rows <= most_rows(shape)}
        with self._lock:
            if not (wanted and (growth := self._growth(frozenset(wanted)))):
                return None
            return self._sharing(frozenset(s for s in wanted if rows * growth <= most_rows(s)))

    def _share(self, wanted: frozenset[Shape]) -> Reducing | None:
        if (found := self._factored(wanted)) is None:
            return None
        return Reducing(found.function, self._own, self._reduced, self._backend, found.products)

    def _factor(self, wanted: frozenset[Shape]) -> Factored | None:
        summed = [at for at, each in self._reduced.items() if each.reducer == "sum"]
        return factored(self._work, wanted, summed) if wanted else None

    def _probe(self, wanted: frozenset[Shape]) -> int:
        """Returns how many rows a factor gains for each row of data, or 0 if that is unknown.

        It finds out by running the work on one made-up row. Several epochs, for example, give
        several rows.
        """
        # A user's op may not expect to be run on made-up data.
        if extension_ops(self._work) or (found := self._factored(wanted)) is None:
            return 0
        counting = Function(found.function.parameters, found.function.results[-1:])
        try:
            with scoped(Scope().at("")):
                run = compile_function(counting)
                return int(run(*map(_one_row, self._work.parameter_types))[0])
        except KernelError:
            return 0


def _one_row(kind: Type) -> Array:
    tensor = tensor_within(kind)
    shape = [
        *([1] if isinstance(kind, SequenceType) else []),
        *(d or 1 for d in tensor.shape or ()),
    ]
    return (
        np.full(shape, _LONG_TEXT, object)
        if tensor.dtype == STRING
        else np.zeros(shape, tensor.dtype)
    )
