"""Compiles a client's work and the sums, minima and maxima of its results as one function.

The totals then grow in place. On a GPU only the totals leave the device, and not each client's
update.
"""

import functools
import math
import threading
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from beamfed.backends import Compiled, compile_function
from beamfed.backends.batch_sizes import batch_sizes
from beamfed.backends.batching import NotBatchableError, batch_function
from beamfed.backends.fusion import ADD_PRODUCT
from beamfed.backends.passes import simplify
from beamfed.federated.split import Split
from beamfed.graph import ops, tracing
from beamfed.graph.core import Value
from beamfed.graph.frozen import FROZEN
from beamfed.graph.function import Function
from beamfed.graph.ops import reductions
from beamfed.graph.types import TensorType, Type, tensor_within

_REDUCERS = {
    "sum": (ops.add, reductions.SUM),
    "min": (ops.minimum, reductions.MIN),
    "max": (ops.maximum, reductions.MAX),
}


class Reduced(NamedTuple):
    reducer: str
    total: Type


def reduced_results(split: Split) -> dict[int, Reduced]:
    """Returns the results of `split.work` that feed a sum, minimum or maximum, by position."""
    shares = zip(split.aggregations, split.shares(range(len(split.work.results))), strict=True)
    return {
        at: Reduced(aggregation.reducer, total)
        for aggregation, share in shares
        if aggregation.reducer
        for at, total in zip(share, aggregation.zero.result_types, strict=True)
    }


class Reducing:
    """A client's work, fused with the reductions of its results.

    `alone` and `together` take the totals, and return the new totals followed by the results that
    are not reduced.

    Args:
        work: The client's function. It takes the client's own values, and then the broadcast.
        own: The number of parameters of `work` that are the client's own.
        reduced: The results that are reduced, by position.
        backend: The backend that compiles the function.
        products: `Factored.products`, if `work` is the function of a `Factored`.
    """

    def __init__(
        self,
        work: Function,
        own: int,
        reduced: Mapping[int, Reduced],
        backend: str,
        products: Sequence[int] | None = None,
    ) -> None:
        self._work, self._own, self._reduced, self._backend = work, own, reduced, backend
        self._products, self.sizes = products or (), batch_sizes(backend)
        self._count = len(work.results) - (0 if products is None else 3 * len(products) + 1)
        self._lock = threading.Lock()  # Without it, each thread would compile its own copy.
        self._compiled = functools.cache(self._compile)
        self._batched = functools.cache(self._batch)

    def alone(self, totals: Sequence[Any], arguments: Sequence[Any]) -> list[Any]:
        with self._lock:
            compiled = self._compiled()
        return compiled(*totals, *arguments)

    def together(self, totals: Sequence[Any], clients: int, arguments: Sequence[Any]) -> list[Any]:
        """Runs several clients at once. Their own arguments and unreduced results are stacked.

        The stacks are padded to `sizes.padded(clients)` entries. The padding adds nothing to the
        totals.
        """
        fixed = self.sizes.padded(clients) if self.sizes.are_powers_of_two else None
        with self._lock:
            compiled = self._compiled(True, fixed)
        return compiled(*totals, np.int32(clients), *arguments)

    def batch_size(self, rows: int) -> int:
        """Returns how many clients with this many rows to run at once.

        Batching changes the last bits, so the answer depends only on the plan and on `rows`.
        """
        fixed, per_row = self._largest_arrays
        size = self.sizes.for_arrays_of(max(fixed, per_row * rows))
        return size if size > 1 and self.can_batch else 1

    @functools.cached_property
    def can_batch(self) -> bool:
        if not all(isinstance(kind, TensorType) for kind in self._work.result_types):
            return False
        try:
            self._batched(None)
        except NotBatchableError:
            return False
        return True

    @functools.cached_property
    def _largest_arrays(self) -> tuple[int, int]:
        """The bytes of a client's largest fixed-size array, and of the largest row of any other."""
        # Frozen weights do not count, since all clients share them.
        own = (op for op in self._work.walk() if op.definition is not FROZEN)
        sizes = [
            (t.size is not None, math.prod(d or 1 for d in t.shape or ()) * t.dtype.itemsize)
            for t in (tensor_within(value.type) for op in own for value in op.outputs)
        ]
        fixed = max((size for is_known, size in sizes if is_known), default=0)
        return fixed, max((size for is_known, size in sizes if not is_known), default=0)

    def _batch(self, fixed: int | None) -> Function:
        flags = [at < self._own for at in range(len(self._work.parameters))]
        return batch_function(simplify(self._work), flags, self.sizes.rules, fixed)

    def _compile(self, is_batched: bool = False, fixed: int | None = None) -> Compiled:
        work, width = self._batched(fixed) if is_batched else self._work, len(self._reduced)

        def run(*arguments: Value) -> list[Value]:
            totals, results = arguments[:width], work.inline(*arguments[width:])
            is_real = None if fixed is None else ops.arange(fixed) < arguments[width]
            new = []
            for (at, (reducer, _)), total in zip(self._reduced.items(), totals, strict=True):
                if at in self._products:
                    first = self._count + 3 * self._products.index(at)
                    new.append(_with_product(total, *results[first : first + 3]))
                    continue
                x = ops.cast(results[at], total.dtype)
                x = _over_clients(reducer, x, is_real) if is_batched else x
                new.append(_REDUCERS[reducer][0](total, x))
            return [*new, *(results[at] for at in range(self._count) if at not in self._reduced)]

        types = [*(each.total for each in self._reduced.values()), *work.parameter_types]
        return compile_function(tracing.trace_flat(run, types), self._backend, range(width))


def _over_clients(reducer: str, stack: Value, is_real: Value | None) -> Value:
    if is_real is not None:
        neutral = 0 if reducer == "sum" else reductions.extreme(stack.dtype, reducer == "min")
        stack = ops.where(ops.expand_dims(is_real, tuple(range(1, stack.ndim))), stack, neutral)
    return _REDUCERS[reducer][1](stack, reduction_indices=0)


def _with_product(total: Value, left: Value, right: Value, kept: Value) -> Value:
    """Adds the product of all clients' factors to the total, as one matrix product.

    Factors that are not `kept` may hold NaN, so they are replaced by zeros first.
    """
    kept = ops.expand_dims(kept, (-2, -1))
    left, right = (ops.reshape(ops.where(kept, x, 0), (-1, x.shape[-1])) for x in (left, right))
    return ADD_PRODUCT(total, left, right, np.float32(1), transpose_a=True)
