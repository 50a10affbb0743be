"""The objective of a language model whose text was turned into tokens beforehand."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa

from beamfed.features.answers import best_class
from beamfed.features.objective import BATCH_ROWS, Objective, Totals
from beamfed.graph import ops
from beamfed.graph.core import Value
from beamfed.graph.types import Dims, TensorType
from beamfed.records.tensors import Array

_LOGITS_AT_ONCE = 2**24  # This bounds the size of a batch in evaluation and prediction.
_USUAL_VOCABULARY = 2**16


@dataclass(frozen=True)
class NextToken(Objective):
    """Predicts the following token at each step. The model gives [rows, steps, vocabulary].

    An example is one predicted token. It counts only if the mask is nonzero both at that token and
    at the step before. A token that the model has no output for counts as wrong, and adds nothing
    to the loss.
    """

    kind: ClassVar[str] = "next-token"
    metric: ClassVar[str] = "accuracy"
    example_axes: ClassVar[int] = 2
    predicted: ClassVar[int] = 0
    column: str
    length: int
    vocabulary: int = 0  # 0 if the model has a vocabulary of its own
    mask: str = ""  # the name of the input that holds the mask, if there is one

    @property
    def reads(self) -> dict[str, TensorType]:
        return {}

    @property
    def outputs(self) -> int:
        return self.vocabulary

    @property
    def output_shapes(self) -> list[Dims]:
        return [(None, None, None)]

    @property
    def batch_rows(self) -> int:
        logits = self.length * (self.vocabulary or _USUAL_VOCABULARY)
        return int(np.clip(_LOGITS_AT_ONCE // logits, 1, BATCH_ROWS))

    def cells_of(self, batch: Mapping[str, Value], x: Any) -> Value:
        """Returns the tokens, with -1 in place of those that the mask leaves out."""
        tokens = ops.cast(x[self.column], np.int32)
        return ops.where(x[self.mask] != 0, tokens, -1) if self.mask else tokens

    def targets(self, cells: Value) -> Value:
        # We shift the tokens, since a slice of the logits would copy them and their gradient.
        following = ops.concatenate([cells[:, 1:], ops.full_like(cells[:, :1], -1)], 1)
        return ops.where(cells >= 0, following, -1)

    def counted(self, targets: Value) -> Value:
        return targets >= 0

    def loss(self, logits: Value, cells: Value) -> Value:
        totals = self.totals(logits, cells, detailed=False)
        return totals["loss"] / ops.cast(ops.maximum(totals["known"], 1), np.float32)

    def totals(self, logits: Value, cells: Value, detailed: bool) -> Totals:
        labels = self.targets(cells)
        known = (labels >= 0) & (labels < ops.size(logits, 2))
        losses = ops.softmax_cross_entropy(logits, ops.where(known, labels, 0))
        return {
            "examples": (labels >= 0).sum(),
            "known": known.sum(),
            "loss": ops.where(known, losses, 0).sum(),
            "right": (logits.argmax(-1) == labels).sum(),
        }

    def metrics(self, totals: Totals) -> Totals:
        loss = totals["loss"] / totals["known"]
        accuracy = totals["right"] / totals["examples"]
        return {"loss": loss, "accuracy": accuracy, "perplexity": ops.exp(loss)}

    def details(self, totals: Totals) -> Totals:
        return {"unseen_labels": ops.cast(totals["examples"] - totals["known"], np.int64)}

    def predictions(self, logits: Value) -> dict[str, Value]:
        return {"logits": logits}

    def describe(self) -> str:
        return "tokens, each predicted from those before it"

    def output_for(
        self, inputs: Mapping[str, Array], model: Callable[[Mapping[str, Array]], Array]
    ) -> Array:
        """Returns the probabilities of the token that follows each row's last real token."""
        tokens, size = self.cells_of({}, inputs), self.batch_rows
        last = self.length - 1 - (tokens[:, ::-1] >= 0).argmax(1)
        found = []
        for at in range(0, len(tokens), size):
            logits = model({name: x[at : at + size] for name, x in inputs.items()})
            found.append(ops.softmax(logits[np.arange(len(logits)), last[at : at + size]]))
        return np.concatenate(found)

    def answers(self, output: Array, every: bool) -> dict[str, Any]:
        return best_class(pa.array(np.arange(output.shape[1])), output, every)
