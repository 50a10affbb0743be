"""Keeps a client from taking a step whose batch would fill the worker's memory."""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from beamfed.backends.failures import RefusedError
from beamfed.graph import ops, tracing, tree
from beamfed.graph.core import Value
from beamfed.graph.ops.loops import Rows
from beamfed.graph.registry import register_op
from beamfed.graph.types import TensorType, leaf_types, tensor_within
from beamfed.learning import limits
from beamfed.learning.task import Task
from beamfed.records.tensors import Array

Step: TypeAlias = Callable[[Any, Any], Any]  # Maps the carry and a batch to the next carry.
# A batch of this many rows is never refused. If it exceeds the limit, the model is very large, and
# we assume that the user has the memory for it.
_ALWAYS_ALLOWED = 256


def limited(step: Step, task: Task, batch_size: int, *, private: bool) -> Step:
    """Returns `step` with a check that fails if a batch is over the memory limit.

    A private run must not fail because of what a client holds, so it drops the client instead.
    """
    is_text = task.objective.makes_input
    if not is_text and 0 < batch_size <= _ALWAYS_ALLOWED:
        return step
    most = max(limits.STEP_BYTES // _bytes_for_each(task), _ALWAYS_ALLOWED)

    def is_within(batch: Any) -> Value:
        size = (
            ops.size(tree.leaves(task.x(batch))[0])
            if is_text
            else ops.size(tree.leaves(batch)[0], 0)
        )
        return size <= most

    def refusing(carry: Any, batch: Any) -> Any:
        fits = _REQUIRE(is_within(batch), message=_refusal(most, is_text))
        # The step depends on the checked batch, so that the refusal comes before the work.
        return step(carry, tree.map_structure(lambda x: ops.check(x, fits, "too large"), batch))

    def dropping(carry: Any, batch: Any) -> Any:
        fits = is_within(batch)
        once_or_never = Rows.of(ops.arange(ops.cast(fits, np.int32)))
        carry = once_or_never.reduce(carry, lambda carry, _: step(carry, batch))
        return {**carry, "loss": ops.where(fits, carry["loss"], np.inf)}

    return dropping if private else refusing


def _bytes_for_each(task: Task) -> int:
    """Estimates the bytes of the input and activations for one row, or one character of text."""
    x = tracing.trace(lambda rows: task.x(rows.stack()), task.data_type).result
    forward = tracing.trace(task.model.predict, tracing.type_of(task.model.weights), x).function
    allocating = (op for op in forward.walk() if op.definition.memory == "new")
    tensors = map(
        tensor_within, (*leaf_types(x), *(v.type for op in allocating for v in op.outputs))
    )
    return sum(
        math.prod(size or 1 for size in tensor.shape or ()) * tensor.dtype.itemsize
        for tensor in tensors
        if tensor.size is None  # Tensors of a fixed size do not grow with the batch.
    )


def _refusal(most: int, is_text: bool) -> str:
    """Returns the error message. It is stored in the plan, so changing it changes the plan."""
    unit = "characters with their padding" if is_text else "rows"
    message = (
        f"A batch is past the limit of {limits.STEP_BYTES / 2**30:g} GiB for one step, which for "
        f"this model is {most:,} {unit}. Use `bf.fedavg` with a small `batch_size`; fedsgd "
        "and `batch_size=0` take all of a client's rows at once."
    )
    return f"{message} Cut a long text into several rows." if is_text else message


def _require_type(condition: TensorType, *, message: str) -> TensorType:
    return TensorType(bool)


def _require(condition: Array, message: str) -> Array:
    """Fails unless `condition` holds. Unlike `ops.check`, it reports wrong input, not a fault."""
    if not condition:
        raise RefusedError(message)
    return condition


_REQUIRE = register_op("Require", "condition -> output", type_rule=_require_type, kernel=_require)
