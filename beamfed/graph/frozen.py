"""Weights that never change. A graph holds only their names, which keeps it small."""

import threading
from collections.abc import Callable, Mapping

from beamfed.graph.core import Value, current_graph
from beamfed.graph.encoding import Unstored
from beamfed.graph.function import Function
from beamfed.graph.registry import register_op
from beamfed.graph.types import TensorType
from beamfed.records.tensors import Array


class FrozenWeights(Unstored):
    """Named arrays that are fetched on first use, and then shared by all threads."""

    def __init__(self, fetch: Callable[[], Mapping[str, Array]]) -> None:
        self._fetch, self._lock = fetch, threading.Lock()
        self._arrays: Mapping[str, Array] | None = None

    @property
    def arrays(self) -> Mapping[str, Array]:
        with self._lock:
            if self._arrays is None:
                self._arrays = self._fetch()
            return self._arrays

    def values(self) -> dict[str, Value]:
        """Returns the weights by name: `Frozen` nodes inside a trace, and arrays outside."""
        if current_graph() is None:
            return dict(self.arrays)
        return {
            name: FROZEN(name=name, type=TensorType(array.dtype, array.shape), source=self)
            for name, array in self.arrays.items()
        }

    def supply(self, function: Function) -> None:
        """Links a loaded function's `Frozen` nodes to these weights. The link is not saved."""
        for op in function.walk():
            if op.definition is FROZEN:
                op.attrs = {**op.attrs, "source": self}

    def __repr__(self) -> str:
        return "<frozen weights>"


def _frozen_type(*, name: str, type: TensorType, source: FrozenWeights | None) -> TensorType:
    return type


def _frozen(name: str, type: TensorType, source: FrozenWeights | None) -> Array:
    if source is None:
        raise ValueError(f"the frozen weight '{name}' is kept by a run, and has not been loaded")
    return source.arrays[name]


FROZEN = register_op("Frozen", "-> weight", type_rule=_frozen_type, kernel=_frozen, scoped=True)
