"""Reverse-mode differentiation, which adds the gradient's nodes to the function's own graph."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from beamfed.graph import tracing, tree
from beamfed.graph.core import Operation, Output, Tensor, Value
from beamfed.graph.function import ancestors
from beamfed.graph.locations import at_user_line
from beamfed.graph.operators import ops
from beamfed.graph.types import SequenceType, TensorType, is_assignable, tensor_within


def value_and_grad(function: Callable[..., Any], has_aux: bool = False) -> Callable[..., Any]:
    """Returns a function that gives both the result of `function` and its gradient.

    Args:
        function: A function that returns a float scalar. The gradient is taken with respect to its
            first argument, which may be any structure of floats.
        has_aux: If true, `function` returns `(result, aux)`, and the new function returns
            `((result, aux), gradient)`. Otherwise the new function returns `(result, gradient)`.
    """

    @functools.wraps(function, updated=())
    def differentiated(first: Any, *args: Any, **kwargs: Any) -> Any:
        def both(point: Any) -> Any:
            found = function(point, *args, **kwargs)
            if has_aux and not (isinstance(found, tuple | list) and len(found) == 2):
                raise TypeError(at_user_line("With has_aux, the function returns (result, aux)."))
            result = found[0] if has_aux else found
            kind = tracing.type_of(result)
            if not isinstance(kind, TensorType) or kind.shape != () or kind.dtype.kind != "f":
                raise TypeError(at_user_line(f"A gradient needs a float scalar, not {kind}."))
            sources = tree.leaves(point)
            if not all(isinstance(leaf, Output) and is_float(leaf) for leaf in sources):
                given = tracing.type_of(point)
                raise TypeError(at_user_line(f"A gradient is taken for floats, not for {given}."))
            gradients = backpropagate([result], [np.ones((), kind.dtype)], sources)
            return found, tree.unflatten(point, map(or_zeros, gradients, sources))

        return tracing.call(both, first)

    return differentiated


def grad(function: Callable[..., Any]) -> Callable[..., Any]:
    """Returns a function that gives the gradient of `function`, which must return a float scalar.

    The gradient is taken with respect to the first argument, and has the same structure.
    """

    @functools.wraps(function, updated=())
    def gradient(first: Any, *args: Any, **kwargs: Any) -> Any:
        return value_and_grad(function)(first, *args, **kwargs)[1]

    return gradient


def backpropagate(
    results: Sequence[Value], seeds: Sequence[Value | None], sources: Sequence[Output]
) -> list[Value | None]:
    """Returns the vector-Jacobian product for each source, or None if no result depends on it.

    `seeds` holds the gradient that arrives at each result, or None where there is none.
    """
    active = {source.handle for source in sources if is_float(source)}
    graphs = {source.op.graph for source in sources}
    pairs = [
        (result.handle, seed)
        for result, seed in zip(results, seeds, strict=True)
        if isinstance(result, Output) and result.op.graph in graphs and seed is not None
    ]
    path = []
    for op in ancestors([result for result, _ in pairs], active):
        if not active.isdisjoint(op.inputs):
            active.update(filter(is_float, op.outputs))
            path.append(op)

    totals: dict[Output, Value] = {}

    def accumulate(value: Output, gradient: Value | None) -> None:
        if gradient is not None and value in active:
            totals[value] = add(totals[value], gradient) if value in totals else gradient

    for result, seed in pairs:
        accumulate(result, seed)
    for op in reversed(path):
        incoming = [totals.get(value) for value in op.outputs]
        if all(gradient is None for gradient in incoming):
            continue
        if op.definition.gradient is None:
            where = f" at {op.location}" if op.location else ""
            raise TypeError(f"{op.type}{where} has no gradient. Wrap it in bf.ops.stop_gradient.")
        outputs = [Tensor(value.op, value.index, value.type) for value in op.outputs]
        inputs = [Tensor(value.op, value.index, value.type) for value in op.inputs]
        head = (incoming, outputs) if op.definition.has_many_outputs else (incoming[0], outputs[0])
        found = op.definition.gradient(*head, *inputs, **op.attrs)
        # A rule may leave out trailing inputs that have no gradient.
        gradients = found if isinstance(found, list | tuple) else [found]
        for value, gradient in zip(op.inputs, gradients, strict=False):
            if gradient is not None and value in active:
                accumulate(value, _shaped_like(value, gradient, op))
    return [totals.get(source.handle) for source in sources]


def _shaped_like(value: Output, gradient: Value, op: Operation) -> Value:
    """Checks a gradient rule's result, and gives it the known dimensions of the input `value`."""
    wanted, found = value.type, tracing.type_of(gradient)
    if not isinstance(wanted, TensorType) or is_assignable(wanted, found):
        return gradient
    if isinstance(found, TensorType) and found.dtype == wanted.dtype:
        given = (None,) * value.ndim if found.shape is None else found.shape
        pairs = zip(wanted.dims, given, strict=False)
        if len(given) == value.ndim and all(None in (a, b) or a == b for a, b in pairs):
            return ops().reshape(gradient, ops().shape(value))
    where = f" at {op.location}" if op.location else ""
    raise TypeError(f"The gradient of {op.type}{where} is {found} for an input of {wanted}.")


def is_float(value: Output) -> bool:
    return tensor_within(value.type).dtype.kind == "f"


def or_zeros(gradient: Value | None, like: Value) -> Value:
    """Returns the gradient, or zeros with the type of `like` if the gradient is None."""
    if gradient is not None:
        return gradient
    return _each(ops().zeros_like, like)


def add(a: Value, b: Value) -> Value:
    return _each(ops().add, a, b)


def _each(function: Callable[..., Value], *values: Value) -> Value:
    """Applies a function to tensors, or to each element of sequences."""
    if not isinstance(tracing.type_of(values[0]), SequenceType):
        return function(*values)
    columns = [tracing.wrap(value.type, iter([value])) for value in values]
    _, mapped = ops().loops.loop(lambda _, row: ((), function(*row)), (), columns)
    return tracing.flatten(mapped)[0]
