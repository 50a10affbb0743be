"""Runs parts of a hand-built graph."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

from beamfed.backends import Compiled, compile_function
from beamfed.backends.failures import KernelError
from beamfed.graph.arrays import as_array
from beamfed.graph.core import Graph, Output, check_open
from beamfed.graph.function import Function
from beamfed.graph.types import ShapeError, TensorType, shape_fits
from beamfed.records.tensors import Array


class Session:
    """Runs parts of a hand-built graph. It compiles each choice of fetches and feeds once.

    Args:
        graph: The graph to run, which must still be open when `run` is called.
        backend: "numpy" or "xla".
    """

    def __init__(self, graph: Graph, backend: str = "numpy") -> None:
        self._graph, self._backend = graph, backend
        self._compiled: dict[tuple[tuple[Output, ...], ...], Compiled] = {}

    def run(
        self, fetches: Output | Sequence[Output], feeds: Mapping[Output, Any] | None = None
    ) -> Any:
        """Computes one output and returns its value, or computes several and returns a list.

        Args:
            fetches: An output of the graph, or a list of outputs.
            feeds: A dict from outputs to the values that they should take. Any output may be fed,
                and each `Placeholder` that the fetches depend on must be.
        """
        check_open(self._graph)
        wanted = tuple(map(self._own, [fetches] if isinstance(fetches, Output) else fetches))
        fed = {self._own(output): _fitted(output, value) for output, value in (feeds or {}).items()}
        key = wanted, tuple(fed)
        if key not in self._compiled:
            function = Function(fed, wanted)
            for op in function.operations:
                if op.definition.kernel is None:
                    raise ValueError(f"{op.outputs[0]} needs a value in `feeds`.")
            try:
                self._compiled[key] = compile_function(function, self._backend)
            # An op on constants is computed during compilation, so it can fail here.
            except IndexError as error:
                raise KernelError(str(error)) from None
        results = [as_array(result).copy()[()] for result in self._compiled[key](*fed.values())]
        return results[0] if isinstance(fetches, Output) else results

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._compiled.clear()

    def _own(self, output: Output) -> Output:
        if not isinstance(output, Output) or output.op.graph is not self._graph:
            raise ValueError(f"{output!r} is not an output of this session's graph.")
        return output.handle


def _fitted(output: Output, value: Any) -> Array:
    try:
        array = as_array(value, output.dtype)
    except TypeError as error:
        raise TypeError(f"The feed for {output}: {error}") from None
    if not shape_fits(output.shape, array.shape):
        given = TensorType(array.dtype, array.shape)
        raise ShapeError(f"The feed for {output} is {given}, which does not fit that shape.")
    return array
