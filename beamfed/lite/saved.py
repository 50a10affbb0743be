"""A trained model apart from its run: what every exporter writes."""

from dataclasses import dataclass
from typing import Any

from beamfed.graph.function import Function
from beamfed.graph.tracing import trace_flat
from beamfed.records.tensors import Array


@dataclass(frozen=True)
class SavedModel:
    """`function` takes the weights, then the inputs, which are numeric and have a free batch size.

    `metadata` is JSON: what cannot be inside the model, such as category and label names.
    """

    function: Function
    weights: dict[str, Array]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    metadata: dict[str, Any]

    def frozen(self) -> Function:
        """The function of the inputs alone, with the weights folded in as constants."""
        types = self.function.parameter_types[len(self.weights) :]
        return trace_flat(lambda *x: self.function.inline(*self.weights.values(), *x), types)
