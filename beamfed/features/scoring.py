"""Scores a model by its objective, and by any loss and metrics that the user gives."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np

from beamfed.errors import InputError
from beamfed.features.objective import Objective, Totals
from beamfed.graph import ops, tracing
from beamfed.graph.core import Output, Value

# A user's loss or metric. It maps (outputs, labels) to a value for each example.
Measure: TypeAlias = Callable[[Value, Value], Value]
# The keys of the user's measures in a client's totals. We find the measures by these keys, because
# a process that runs a saved plan does not have the user's functions.
_OWN, _COUNTED = "own/", "counted"
# A metric cannot take these names, because results already use them.
_TAKEN = {"by_class", "client", "clients", "examples", "loss", "overflowed", "round", "spread"}
# Libraries whose functions cannot be traced.
_EAGER = {"keras", "sklearn", "tensorflow", "torch", "torchmetrics"}


@dataclass(frozen=True)
class Scoring:
    """An objective, with a user's loss in place of its own and a user's metrics beside its own."""

    objective: Objective
    loss: Measure | None = None
    metrics: Mapping[str, Measure] = field(default_factory=dict)
    is_weighted: bool = False  # the objective has class weights

    def mean_loss(self, output: Value, cells: Value) -> Value:
        if self.loss is None:
            return self.objective.loss(output, cells)
        total, count = self._summed("loss", self.loss, output, cells, self.is_weighted)
        return total / ops.maximum(count, 1)

    def totals(self, output: Value, cells: Value, detailed: bool) -> Totals:
        found = self.objective.totals(output, cells, detailed)
        for name, measure in {**({"loss": self.loss} if self.loss else {}), **self.metrics}.items():
            found[_OWN + name], found[_COUNTED] = self._summed(name, measure, output, cells)
        return found

    def _summed(
        self, name: str, measure: Measure, output: Value, cells: Value, weighted: bool = False
    ) -> tuple[Value, Value]:
        """Returns the sum of a measure over the examples that count, and their number."""
        targets = self.objective.targets(cells)
        counted = self.objective.counted(targets)
        if counted is not None:
            within_rows = range(counted.ndim, targets.ndim)
            targets = ops.where(ops.expand_dims(counted, within_rows), targets, 0)
        each = measure(output, targets)
        if _crosses_rows(each, output, targets):
            raise InputError(
                f"{_called(name)} joins outputs of [rows, 1] with labels of [rows], which pairs "
                "each output with every row's label. Use outputs[:, 0]."
            )
        if getattr(each, "ndim", None) != self.objective.example_axes:
            raise InputError(
                f"{_called(name)} must give one value for each example, and gave "
                f"{tracing.type_of(each)} for labels of {tracing.type_of(targets)}."
            )
        if name == "loss" and each.dtype.kind != "f":
            raise InputError(
                f"`loss` gives {each.dtype}, which has no gradient. Give that function in "
                "`metrics`, and a smooth one as the loss."
            )
        each = ops.cast(each, np.float32)
        if weighted:
            each = each * self.objective.example_weights(targets)
        if counted is None:
            return each.sum(), ops.cast(ops.size(each), np.float32)
        return ops.where(counted, each, 0).sum(), ops.cast(counted, np.float32).sum()


def _crosses_rows(each: Value, output: Value, targets: Value) -> bool:
    """Returns whether a measure broadcasts outputs of [rows, 1] against labels of [rows].

    That is a common mistake, which pairs each output with the label of every row.
    """
    if not (
        isinstance(each, Output) and isinstance(output, Output) and isinstance(targets, Output)
    ):
        return False
    if output.shape != (None, 1) or targets.shape != (None,):
        return False
    origins = {output.handle: {"outputs"}, targets.handle: {"labels"}}
    for op in each.op.graph.operations:
        given = [(origins[x], getattr(x.type, "shape", None)) for x in op.inputs if x in origins]
        meet = ({"outputs"}, (None, 1)) in given and ({"labels"}, (None,)) in given
        for result in op.outputs if given else ():
            if meet and getattr(result.type, "shape", None) == (None, None):
                return True
            origins.setdefault(result, set().union(*(origin for origin, _ in given)))
    return False


def check_measures(loss: Measure | None, metrics: Mapping[str, Measure]) -> None:
    """Raises an error unless the user's loss and metrics are functions that can be traced."""
    if not isinstance(metrics, Mapping):
        raise InputError(f"`metrics` maps names to functions, as in {{'hit': f}}, not {metrics!r}.")
    if taken := [name for name in metrics if name in _TAKEN or not isinstance(name, str)]:
        raise InputError(f"A metric cannot be named {taken[0]!r}. Choose another name.")
    for name, measure in {**({} if loss is None else {"loss": loss}), **metrics}.items():
        if (library := str(getattr(measure, "__module__", "")).partition(".")[0]) in _EAGER:
            raise InputError(
                f"{_called(name)} is {library}'s, which beamfed cannot trace. Write it with bf.ops "
                "or NumPy, as in bf.ops.softmax_cross_entropy(outputs, labels)."
            )
        try:
            inspect.signature(measure).bind("outputs", "labels")
        except TypeError:
            raise InputError(f"{_called(name)} must be a function of (outputs, labels).") from None


def _called(name: str) -> str:
    return "`loss`" if name == "loss" else f"The metric {name!r}"


def metrics_of(objective: Objective, totals: Totals) -> Totals:
    """Returns the objective's metrics and the user's. A user's replaces one of the same name."""
    own = (name for name in totals if name.startswith(_OWN))
    means = {name.removeprefix(_OWN): totals[name] / totals[_COUNTED] for name in own}
    return objective.metrics(totals) | means
