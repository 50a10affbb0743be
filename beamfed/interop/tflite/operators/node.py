"""The table of translations from TFLite's operators to graph ops, and what each one is given."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from beamfed.graph.core import Value
from beamfed.interop.tflite.flatbuffer import FileOperator

# A translation takes the node and its inputs, whose shapes are all known. It returns an output, or
# a list of outputs.
Translation: TypeAlias = Callable[..., Any]

OPERATORS: dict[str, Translation] = {}


@dataclass(frozen=True)
class Node:
    """One operator of the file. `node["Name"]` is the option of that name, or 0 if it is unset."""

    operator: FileOperator
    # The inputs. One that depends only on constants and shapes is an array.
    values: Sequence[Value]
    most_elements: float  # the most elements that one tensor may have; see `reserve`

    def __getitem__(self, option: str) -> Any:
        return self.operator.options.get(option, 0)

    @property
    def num_outputs(self) -> int:
        return len(self.operator.outputs)

    def constant(self, position: int) -> Any:
        """Returns an input that must be constant, such as a shape, as Python numbers."""
        value = self.values[position]
        if not isinstance(value, np.ndarray):
            raise NotImplementedError(f"its input {position} must not depend on the data")
        return value.tolist()

    def integers(self, position: int) -> list[int]:
        return [int(number) for number in np.ravel(self.constant(position))]

    def integer(self, position: int) -> int:
        (number,) = self.integers(position)
        return number

    def reserve(self, elements: float) -> None:
        """Raises an error if a tensor would be too large, so a damaged file cannot fill memory."""
        if elements > self.most_elements:
            raise ValueError(f"it would make {elements:,} values, far more than the file declares")


def operator(*names: str) -> Callable[[Translation], Translation]:
    def register(translation: Translation) -> Translation:
        OPERATORS.update(dict.fromkeys(names, translation))
        return translation

    return register
