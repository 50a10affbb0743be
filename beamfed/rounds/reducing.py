"""A client's work and the sums, minima and maxima of its results, compiled as one function.

So the totals grow in place, and on a device only they come back, not each client's update.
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
    """The results of `split.work` that are only reduced, by their numbers."""
    shares = zip(split.aggregations, split.shares(range(len(split.work.results))), strict=True)
    return {
        at: Reduced(aggregation.reducer, total)
        for aggregation, share in shares
        if aggregation.reducer
        for at, total in zip(share, aggregation.zero.result_types, strict=True)
    }


class Reducing:
    """Each method takes the totals, and gives the new ones followed by the other results.

    `work` takes `own` parameters of a client's, and then the broadcast. If it has `products`, it
    is the function of a `Factored`.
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
        self._lock = threading.Lock()  # or each thread would compile its own copy
        self._compiled = functools.cache(self._compile)
        self._batched = functools.cache(self._batch)

    def alone(self, totals: Sequence[Any], arguments: Sequence[Any]) -> list[Any]:
        with self._lock:
            compiled = self._compiled()
        return compiled(*totals, *arguments)

    def together(self, totals: Sequence[Any], clients: int, arguments: Sequence[Any]) -> list[Any]:
        """The clients' own arguments are stacked, and so are their other results.

        The stacks have `sizes.padded(clients)` clients, and those past `clients` add nothing.
        """
        fixed = self.sizes.padded(clients) if self.sizes.are_powers_of_two else None
        with self._lock:
            compiled = self._compiled(True, fixed)
        return compiled(*totals, np.int32(clients), *arguments)

    def batch_size(self, rows: int) -> int:
        """By the plan and the clients' size alone, since batching changes the last bits."""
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
        """A client's largest array of a known size, and the largest row of any other, in bytes."""
        own = (op for op in self._work.walk() if op.definition is not FROZEN)  # clients share those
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
    """The rows of all clients' factors make one product. Those not kept may hold NaN."""
    kept = ops.expand_dims(kept, (-2, -1))
    left, right = (ops.reshape(ops.where(kept, x, 0), (-1, x.shape[-1])) for x in (left, right))
    return ADD_PRODUCT(total, left, right, np.float32(1), transpose_a=True)
