"""A model that came from a file or from PyTorch."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from beamfed.graph.core import Value
from beamfed.graph.net import Model, Net
from beamfed.graph.types import TensorType


def _no_columns(offered: Mapping[str, TensorType]) -> Sequence[str]:
    return ()


@dataclass(frozen=True)
class ImportedModel:
    """An imported `model(net, x)`, which may choose its columns by name.

    `x` is a dict of the columns that `choose_columns` named, or one tensor if it named none.
    `features/by_name.py` has the details. In next-token prediction `net.outputs` is 0, because the
    model has its own vocabulary.
    """

    model: Model
    file: str | None = None  # the model's file, which a run's spec records in place of the weights
    choose_columns: Callable[[Mapping[str, TensorType]], Sequence[str]] = _no_columns

    def __call__(self, net: Net, x: Value | Mapping[str, Value]) -> Value:
        return self.model(net, x)
