"""The base class of objectives: what a model predicts, with its loss and its metrics.

Metrics are computed from totals, which are sums and so add up over batches and over clients. The
`detailed` totals cost more, so only `evaluate` asks for them.
"""

import abc
from collections.abc import Callable, Mapping, Sequence
from dataclasses import field
from typing import Any, ClassVar, TypeAlias

from beamfed.data.store import Column
from beamfed.errors import InputError
from beamfed.features.class_weights import ClassWeight
from beamfed.graph.core import Value
from beamfed.graph.types import Dims, TensorType
from beamfed.records.tensors import Array

Totals: TypeAlias = dict[str, Value]
Table: TypeAlias = dict[str, dict[str, float]]  # rows by name
OBJECTIVES: dict[str, type["Objective"]] = {}  # by kind, to read a saved one back
BATCH_ROWS = 256


def unsaved(default: Any) -> Any:
    """Returns a dataclass field for training only, which manifests and exported models omit."""
    return field(default=default, compare=False, metadata={"saved": False})


class Objective(abc.ABC):
    """What a model predicts, and how its predictions are scored.

    A subclass is a frozen dataclass whose fields can be saved as JSON. Defining it registers it
    under its `kind`. In the methods, `output` is the model's output for a batch, and `cells` is
    what `cells_of` returns for that batch, which is usually the raw label column.
    """

    kind: ClassVar[str]  # its name in a saved run
    # Whether it makes the model's input from its own column, as a sequence with a target at each
    # step.
    makes_input: ClassVar[bool] = False
    # How many leading axes of the targets index the examples: 1 for rows, 2 for rows and steps.
    example_axes: ClassVar[int] = 1
    # A sentence for a warning, which says what happens to labels outside `known_labels`.
    unknown_labels: ClassVar[str] = "Their rows teach nothing, and count as wrong."
    column: str

    def __init_subclass__(cls) -> None:
        if "kind" in vars(cls):
            OBJECTIVES[cls.kind] = cls

    @property
    @abc.abstractmethod
    def metric(self) -> str:
        """The name of the main metric, whose spread across clients is kept. It may be empty."""

    @property
    @abc.abstractmethod
    def reads(self) -> dict[str, TensorType]:
        """The cell type of each column that the objective reads, apart from the model's inputs."""

    @property
    @abc.abstractmethod
    def outputs(self) -> int:
        """How many numbers the model gives for an example."""

    @abc.abstractmethod
    def targets(self, cells: Value) -> Value:
        """Returns the labels in the form that a loss takes."""

    @abc.abstractmethod
    def loss(self, output: Value, cells: Value) -> Value:
        """Returns the mean loss over a batch."""

    @abc.abstractmethod
    def totals(self, output: Value, cells: Value, detailed: bool) -> Totals:
        """Returns named sums over a batch, which must include `examples`."""

    @abc.abstractmethod
    def metrics(self, totals: Totals) -> Totals:
        """Returns the metrics of these totals, which include `loss` and the main `metric`."""

    @abc.abstractmethod
    def predictions(self, output: Value) -> dict[str, Value]:
        """Returns the outputs of an exported model, by name."""

    @abc.abstractmethod
    def answers(self, output: Array, every: bool) -> dict[str, Any]:
        """Returns the columns that `predict` writes, from a matrix of `predictions`.

        If `every` is true, there is a column for each class too.
        """

    @abc.abstractmethod
    def describe(self) -> str:
        """Returns one line about the objective, for printing."""

    @property
    def labels(self) -> list[str]:
        """The columns that a user names with `label`."""
        return [] if self.makes_input else list(self.reads)

    @property
    def by_label(self) -> Sequence["Objective"]:
        """The objective of each of its labels. With one label, that is the objective itself."""
        return (self,)

    @property
    def has_unbounded_gradient(self) -> bool:
        """Whether the gradient grows with the error. If so, the default optimizer is damped."""
        return False

    @property
    def terms(self) -> int:
        """The number of losses that a row's loss averages.

        The default learning rate grows with this number.
        """
        return 1

    @property
    def shares(self) -> Array | None:
        """For each of the `terms`, the share of the rows that have its class, if it is known."""
        return None

    @property
    def predicted(self) -> int:
        """How many numbers `answers` takes for a row, or 0 if only the model knows."""
        return self.outputs

    @property
    def batch_rows(self) -> int:
        """How many rows are evaluated at once."""
        return BATCH_ROWS

    def cells_of(self, batch: Mapping[str, Value], x: Any) -> Value:
        """Returns the `cells` for the other methods, from a batch and the model's input `x`."""
        return batch[self.column]

    def output_for(
        self, inputs: Mapping[str, Array], model: Callable[[Mapping[str, Array]], Array]
    ) -> Array:
        """Runs an exported model on a batch of its inputs, and returns what `answers` takes."""
        return model(inputs)

    def details(self, totals: Totals) -> Totals:
        """Returns the further metrics that come from the `detailed` totals."""
        return {}

    def tables(self, totals: Totals) -> dict[str, Table]:
        """Returns tables of each class's metrics, from the `detailed` totals as arrays."""
        return {}

    def histograms(self, detailed: bool) -> dict[str, tuple[int, ...]]:
        """Returns the shapes of the totals that are too large to keep for each batch separately."""
        return {}

    def with_counts(self, columns: Mapping[str, Column]) -> "Objective":
        """Returns a copy that knows its class sizes in these columns, which `weighted` may need."""
        return self

    def weighted(self, class_weight: ClassWeight) -> "Objective":
        """Returns a copy whose `loss` weighs each row by its class."""
        raise InputError(f"`class_weight` needs a label of classes, and the task is {self.kind}.")

    def example_weights(self, targets: Value) -> Value:
        """Returns each example's class weight, to apply to a user's own loss."""
        raise InputError(
            f"In the task {self.kind!r}, `class_weight` cannot apply to a `loss` of your own. "
            "Weigh the classes within that loss."
        )

    def counted(self, targets: Value) -> Value | None:
        """Returns a mask of the targets that are neither padding nor unknown, or None for all."""
        return None

    @property
    def output_shapes(self) -> list[Dims]:
        """The shapes that the model's output may have for a batch. The first is the usual one."""
        return [(None, self.outputs)]

    @property
    def known_labels(self) -> list[str] | None:
        """The labels that training saw, if they are names or codes."""
        return None

    @property
    def error_unit(self) -> float | None:
        """The usual size of `metric` if it is an error such as RMSE, or None if it is a share."""
        return None

    # Only an objective whose `makes_input` is true needs the members below. `prepare` and `encode`
    # are the two steps of an encoding (see `encodings.py`).

    def prepare(self, cells: Value) -> Value:
        raise NotImplementedError

    def encode(self, prepared: Value) -> Value:
        return prepared

    @property
    def input_type(self) -> TensorType:
        """The type of an exported model's input."""
        raise NotImplementedError

    def continue_from(self, cells: Array, model: Callable[[Array], Array]) -> Array:
        """Returns the model's output for the step that follows the end of each cell."""
        raise NotImplementedError
