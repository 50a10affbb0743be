"""Tracks which buffers a function may overwrite: those that it owns and will not read again."""

from collections import Counter
from collections.abc import Collection, Iterable

from beamfed.backends.passes import last_uses
from beamfed.graph.core import Operation, Output
from beamfed.graph.function import Function
from beamfed.graph.types import TensorType


class Buffers:
    """Follows a function node by node. For each node, call `can_take` and then `record`."""

    def __init__(self, function: Function, donated: Collection[int]) -> None:
        self.last_use = last_uses(function)
        # For each value that owns its buffer, the values that may be views of it.
        self._views: dict[Output, set[Output]] = {function.parameters[i]: set() for i in donated}
        # For each value, the owners of the buffers that it may be a view of.
        self._owners: dict[Output, set[Output]] = {value: {value} for value in self._views}
        self._results = Counter(function.results)

    def can_take(self, op: Operation, step: int, position: int) -> bool:
        """Returns whether the node may overwrite the buffer of its input at `position`."""
        value = op.inputs[position]
        if value not in self._views or not isinstance(value.type, TensorType) or not value.shape:
            return False
        sharing = {value, *self._views[value]}
        others = op.inputs[:position] + op.inputs[position + 1 :]
        return sharing.isdisjoint(others) and all(self.last_use[v] <= step for v in sharing)

    def record(self, op: Operation, owners: Iterable[Output]) -> None:
        """Notes which outputs own their buffers. The others may be views of any input."""
        new = set(owners)
        if shared := set(op.outputs) - new:
            viewed = {owner for value in op.inputs for owner in self._owners.get(value, ())}
            self._owners.update(dict.fromkeys(shared, viewed))
            for owner in viewed:
                self._views[owner] |= shared
        for value in new:
            self._views[value], self._owners[value] = set(), {value}

    def is_sole_result(self, function: Function, number: int) -> bool:
        """Returns whether a result owns its buffer, and shares it with no other result."""
        value = function.results[number]
        return (
            value in self._views
            and self._results[value] == 1
            and self._results.keys().isdisjoint(self._views[value])
        )
