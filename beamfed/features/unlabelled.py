"""The objective of a model that has no label, and so trains on a loss of the user's."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from beamfed.errors import InputError
from beamfed.features.objective import Objective, Totals
from beamfed.graph import ops
from beamfed.graph.core import Value
from beamfed.graph.types import Dims, TensorType
from beamfed.records.tensors import Array

NEEDS_A_LOSS = "A model with no label needs a `loss` of your own."


@dataclass(frozen=True)
class Unlabelled(Objective):
    """Gives the loss the model's input in place of labels, as an autoencoder needs."""

    kind: ClassVar[str] = "unlabelled"
    metric: ClassVar[str] = ""
    predicted: ClassVar[int] = 0
    column: str = ""
    width: int = 1  # the width of the model's input, flattened

    @property
    def by_label(self) -> Sequence[Objective]:
        return ()

    @property
    def reads(self) -> dict[str, TensorType]:
        return {}

    @property
    def outputs(self) -> int:
        return self.width

    @property
    def output_shapes(self) -> list[Dims]:
        return [(None,) * axes for axes in (2, 1, 3, 4, 5)]

    def cells_of(self, batch: Mapping[str, Value], x: Any) -> Any:
        return x

    def targets(self, cells: Any) -> Any:
        return cells

    def loss(self, output: Value, cells: Any) -> Value:
        raise InputError(NEEDS_A_LOSS)

    def totals(self, output: Value, cells: Any, detailed: bool) -> Totals:
        return {"examples": ops.size(output, 0)}

    def metrics(self, totals: Totals) -> Totals:
        return {}

    def predictions(self, output: Value) -> dict[str, Value]:
        return {"output": output}

    def answers(self, output: Array, every: bool) -> dict[str, Any]:
        if output.shape[1] == 1:
            return {"prediction": output[:, 0]}
        return {f"prediction_{at}": cells for at, cells in enumerate(output.T)}

    def describe(self) -> str:
        return "no label"
