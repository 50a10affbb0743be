"""Computes a model so that a row's result does not depend, even in its last bit, on other rows.

BLAS rounds a row differently depending on the size of the matrix, and on some CPUs on the row's
position in it. So the model is applied to one row at a time. For a small model, a fixed number of
rows share each array operation, as batched clients do, but each row still gets its own matrix
product.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from beamfed.backends import compile_function
from beamfed.backends.batching import NotBatchableError, batch_function
from beamfed.backends.batching_rules import RULES, Lane
from beamfed.graph import ops
from beamfed.graph.core import CONST, Operation, Value
from beamfed.graph.function import Function, copy_node
from beamfed.graph.ops import linear
from beamfed.graph.types import tensor_within
from beamfed.records.tensors import Array

_MOST_ROWS = 64
# Above this, the products take so long that sharing array operations between rows gains nothing.
_WEIGHTS_TIMES_ROWS = 2**24

Map = Callable[[Callable[[int], Any], Iterable[int]], Iterable[Any]]


class RowByRow:
    """Applies `function`, which takes batches of rows and returns one batch, to each row.

    The model's weights must be constants of the function.
    """

    def __init__(self, function: Function) -> None:
        constants = (op.attrs["value"] for op in function.walk() if op.definition is CONST)
        self.rows = min(_MOST_ROWS, _WEIGHTS_TIMES_ROWS // (sum(map(np.size, constants)) + 1))
        shared = _batched_over_rows(function) if self.rows > 1 else None
        self.rows = 1 if shared is None else self.rows
        self._function = compile_function(shared or function)

    def __call__(self, inputs: Sequence[Array], map_over: Map = map) -> Array:
        """Returns the rows' results. `map_over` may spread a large model's rows over threads."""

        def alone(at: int) -> Array:
            return np.atleast_1d(self._function(*(x[at : at + 1] for x in inputs))[0])

        def together(start: int) -> Array:
            rows = np.minimum(np.arange(start, start + self.rows), count - 1)
            (y,) = self._function(np.int32(self.rows), *(x[rows, None] for x in inputs))
            return np.reshape(y[: count - start], (-1, *y.shape[2:]))

        count = len(inputs[0])
        starts = range(0, count, self.rows)
        return np.concatenate(
            list(map_over(alone, starts) if self.rows == 1 else map(together, starts))
        )


def _batched_over_rows(function: Function) -> Function | None:
    """Returns the function batched over one-row batches, or None if it cannot be batched."""
    types = list(map(tensor_within, function.parameter_types))
    if not all(t.shape and t.shape[0] in (None, 1) for t in types):
        return None
    rules = RULES | {linear.MATMUL: _separate_products}
    try:
        return batch_function(function, [True] * len(types), rules)
    except NotBatchableError:
        return None


def _separate_products(rows: Value, op: Operation, lanes: list[Lane]) -> list[Lane]:
    """The batching rule for `MatMul` that keeps a separate product for each row.

    It makes both operands stacks, because the kernel joins a stack into one tall product if the
    right operand is a plain matrix.
    """
    rank = len(op.outputs[0].shape or ())
    operands = [lane.value if lane.batched else ops.expand_dims(lane.value, 0) for lane in lanes]
    stacks = [ops.expand_dims(x, tuple(range(1, rank + 2 - x.ndim))) for x in operands]
    return [Lane(copy_node(op, stacks)[0], True)]
