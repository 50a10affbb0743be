"""Loops as ops, and the sequences that they run over.

The carry of a loop is the state that each step passes to the next. At run time, a sequence is
anything that has a length and elements: an array, or a list of arrays.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from beamfed.graph import gradients, tracing, tree
from beamfed.graph.arrays import empty_stack
from beamfed.graph.core import Output, Value
from beamfed.graph.function import Function
from beamfed.graph.locations import at_user_line
from beamfed.graph.ops import indexing, reductions, rules, shapes
from beamfed.graph.ops.random import random_permutation
from beamfed.graph.registry import register_op
from beamfed.graph.types import (
    SequenceType,
    ShapeError,
    StructType,
    TensorType,
    Type,
    is_assignable,
    leaf_types,
    sequence_of,
)
from beamfed.records.tensors import Array


def _element_of(sequence: Type) -> Type:
    if not isinstance(sequence, SequenceType):
        raise TypeError(f"{sequence} is not a sequence")
    return sequence.element


def _scan_type(
    *operands: Type, body: Function, num_carry: int, num_xs: int, reverse: bool = False
) -> list[Type]:
    """Checks a loop's operands: the carry, the sequences, then the values that all steps share."""
    end = num_carry + num_xs
    seen = [*operands[:num_carry], *map(_element_of, operands[num_carry:end]), *operands[end:]]
    carry = body.parameter_types[:num_carry]
    wanted = StructType([*body.parameter_types, *carry])
    given = StructType([*seen, *body.result_types[:num_carry]])
    if num_xs < 1 or end > len(operands) or not is_assignable(wanted, given):
        raise TypeError(f"the body takes {StructType(body.parameter_types)} and returns its carry")
    return [*carry, *map(SequenceType, body.result_types[num_carry:])]


def _scan(*operands: Any, body: Any, num_carry: int, num_xs: int, reverse: bool) -> list[Any]:
    carry, shared = operands[:num_carry], operands[num_carry + num_xs :]
    columns = operands[num_carry : num_carry + num_xs]
    if len({len(column) for column in columns}) > 1:
        raise ValueError(f"the sequences' lengths differ: {[len(column) for column in columns]}")
    rows = zip(*(elements_of(c[::-1] if reverse else c) for c in columns), strict=True)
    ys: list[list[Any]] = [[] for _ in body.results[num_carry:]]
    for row in rows:
        results = body(*carry, *row, *shared)
        carry = results[:num_carry]
        for collected, y in zip(ys, results[num_carry:], strict=True):
            collected.append(y)
    return [*carry, *(y[::-1] if reverse else y for y in ys)]


def elements_of(sequence: Any) -> Any:
    """Returns an iterable of the elements. Text comes as arrays, never as a bare `str`."""
    if isinstance(sequence, np.ndarray) and sequence.dtype == object:
        return (sequence[i, ...] for i in range(len(sequence)))
    return sequence


def _scan_gradient(
    gs: list[Value],
    ys: list[Value],
    *operands: Value,
    body: Function,
    num_carry: int,
    num_xs: int,
    reverse: bool,
) -> list[Value]:
    """Runs the loop backwards, computing each step again from the carry that it started with."""
    end = num_carry + num_xs
    carried = body.parameters[:num_carry]
    if all(value in body.results[num_carry:] for value in carried):
        history = [ys[body.results.index(value, num_carry)] for value in carried]
    else:
        recorder = Function(body.parameters, [*body.results[:num_carry], *carried])
        attrs = {"num_carry": num_carry, "num_xs": num_xs, "reverse": reverse}
        history = SCAN(*operands, body=recorder, **attrs)[num_carry:]
    floats = [i for i, value in enumerate(body.parameters) if gradients.is_float(value)]
    looped = [i for i in floats if i < num_carry]
    shared = [i for i in floats if i >= end]
    per_step = [i for i in floats if num_carry <= i < end]
    seeded = [i for i in range(num_carry, len(gs)) if gs[i] is not None]

    def backward(carry: Any, row: Any) -> Any:
        seeds = dict(zip([*looped, *seeded], tracing.flatten((carry[0], row[1])), strict=True))
        # Copy the shared values into this step's graph, so that gradients can be taken for them.
        inputs = [*tracing.flatten(row[0]), *map(IDENTITY, operands[end:])]
        results = body.inline(*inputs)
        found = gradients.backpropagate(results, list(map(seeds.get, range(len(results)))), inputs)
        totals = [
            total if found[i] is None else gradients.add(total, found[i])
            for i, total in zip(shared, tracing.flatten(carry[1]), strict=True)
        ]
        to_carry, to_xs = (
            [gradients.or_zeros(found[i], inputs[i]) for i in s] for s in (looped, per_step)
        )
        return (to_carry, totals), to_xs

    start = (
        [gradients.or_zeros(gs[i], ys[i]) for i in looped],
        [gradients.or_zeros(None, operands[i]) for i in shared],
    )
    columns = [[*history, *operands[num_carry:end]], [gs[i] for i in seeded]]
    rows = tree.map_structure(lambda column: Rows(column.type, [column]), columns)
    ends, steps = loop(backward, start, rows, reverse=not reverse)
    flat = tracing.flatten((ends, steps))
    by_operand = dict(zip([*looped, *shared, *per_step], flat, strict=True))
    return [by_operand.get(i) for i in range(len(operands))]


def _stack(sequence: Any, element: TensorType) -> Array:
    if isinstance(sequence, np.ndarray):
        return sequence
    return np.stack(sequence) if len(sequence) else empty_stack(element)


def _stack_type(sequence: Type, *, element: TensorType) -> TensorType:
    if not is_assignable(element, _element_of(sequence)):
        raise TypeError(f"the elements must be {element}")
    return TensorType(element.dtype, (None, *element.dims))


def _zip_type(*sequences: Type, element: TensorType) -> SequenceType:
    if not all(is_assignable(element, kind) for kind in set(map(_element_of, sequences))):
        raise TypeError(f"the elements must be {element}")
    return SequenceType(TensorType(element.dtype, (*element.dims, len(sequences))))


def zip_sequences(*sequences: Any, element: TensorType) -> Array:
    return np.stack([_stack(sequence, element) for sequence in sequences], -1)


def _batch_type(x: TensorType, *, size: int, axis: int = 0) -> SequenceType:
    if size < 1:
        raise ValueError(f"a batch has at least one row, not {size}")
    return SequenceType(TensorType(x.dtype, rules.splice(x, axis, None)))


def _batch(x: Array, size: int, axis: int) -> list[Array]:
    before = (slice(None),) * (axis % x.ndim)
    return [x[(*before, slice(at, at + size))] for at in range(0, x.shape[axis], size)]


IDENTITY = register_op(
    "Identity",
    "input -> output",
    type_rule=lambda x: x,
    kernel=lambda x: x,
    gradient=lambda g, *_: g,
)
SCAN = register_op(
    "Scan",
    "operands* -> results*",
    type_rule=_scan_type,
    kernel=_scan,
    gradient=_scan_gradient,
    scoped=True,  # because its body may hold a scoped op
)
UNSTACK = register_op(
    "ToSequence",
    "tensor -> sequence",
    type_rule=lambda x: SequenceType(TensorType(x.dtype, rules.splice(x, 0))),
    kernel=lambda x: x,
    gradient=lambda g, y, x: _stacked(g),
)
STACK = register_op(
    "FromSequence",
    "sequence -> tensor",
    type_rule=_stack_type,
    kernel=_stack,
    gradient=lambda g, y, x, element: UNSTACK(g),
)
ZIP = register_op(
    "ZipSequences", "sequences* -> sequence", type_rule=_zip_type, kernel=zip_sequences
)
BATCH = register_op("Batch", "tensor -> sequence", type_rule=_batch_type, kernel=_batch)


def _stacked(column: Output) -> Value:
    element = _element_of(column.type)
    if not isinstance(element, TensorType):
        raise TypeError(at_user_line(f"Only tensors are stacked, and not {element}."))
    return STACK(column, element=element)


class Rows(tracing.Composite, wraps=SequenceType):
    """A traced sequence, such as a client's data set. `rows["x"]` is the sequence of one field.

    The functions of `bf.ops` take a sequence of tensors as one tensor with a new first axis.
    """

    @classmethod
    def of(cls, tensors: Any) -> "Rows":
        """Returns the sequence of the slices along the first axis of a structure of tensors."""
        return cls.zip(tree.map_structure(lambda x: UNSTACK(rules.as_value(x)), tensors))

    @classmethod
    def zip(cls, columns: Any) -> "Rows":
        """Turns a structure of sequences into one sequence of structures."""
        return cls(SequenceType(_row_type(tracing.type_of(columns))), tracing.flatten(columns))

    @classmethod
    def side_by_side(cls, columns: Sequence["Rows"]) -> "Rows":
        """Joins sequences of one tensor type, by stacking their elements along a new last axis."""
        joined = ZIP(*tracing.flatten(columns), element=columns[0].type_signature.element)
        return cls(joined.type, [joined])

    def columns(self) -> Any:
        """Returns the elements' structure with a sequence at each leaf, which undoes `zip`."""

        def spread(element: Type) -> Type:
            if not isinstance(element, StructType):
                return sequence_of(element)
            return StructType([(n, spread(t)) for n, t in element.fields], element.container)

        return tracing.wrap(spread(self.type_signature.element), iter(self._outputs))

    def __getitem__(self, key: int | str) -> "Rows":
        if not isinstance(self.type_signature.element, StructType):
            raise TypeError(
                at_user_line(f"{self.type_signature} has no fields. Use .stack()[...].")
            )
        return self.zip(tree.Struct(tree.fields_of(self.columns()))[key])

    def __iter__(self) -> Any:
        raise TypeError(
            at_user_line("`for` cannot loop over a traced sequence. Use .reduce or .map.")
        )

    def stack(self) -> Any:
        """Returns the elements' structure, with each leaf stacked along a new first axis."""
        return tree.map_structure(lambda column: _stacked(column._outputs[0]), self.columns())

    def count(self) -> Value:
        """Returns the number of elements, as an int32."""
        first = Rows(self._outputs[0].type, self._outputs[:1])
        element = first.type_signature.element
        if isinstance(element, TensorType) and element.size is not None:
            return shapes.size(first.stack(), 0)
        return first.reduce(0, lambda n, _: n + 1)

    def reduce(self, initial: Any, function: Callable[[Any, Any], Any]) -> Any:
        """Folds from the left: `function(function(initial, first), second)` and so on."""
        return loop(lambda carry, row: (function(carry, row), ()), initial, self)[0]

    def map(self, function: Callable[[Any], Any]) -> "Rows":
        """Returns the sequence of `function(element)` for each element."""
        return loop(lambda _, row: ((), function(row)), (), self)[1]

    def batch(self, size: int) -> "Rows":
        """Returns a sequence of batches of `size` elements. The last batch may be smaller."""
        return self.zip(tree.map_structure(lambda x: BATCH(x, size=size), self.stack()))

    def shuffle(self, key: Value) -> "Rows":
        """Returns the elements in a random order, which the random `key` determines."""
        order = random_permutation(key, self.count())
        return self.of(tree.map_structure(lambda x: indexing.take(x, order, 0), self.stack()))

    def sum(self) -> Any:
        """Returns the sum of the elements, which has the structure of one element."""
        return tree.map_structure(lambda x: reductions.sum(x, 0), self.stack())


def _row_type(columns: Type) -> Type:
    if isinstance(columns, StructType):
        return StructType([(n, _row_type(t)) for n, t in columns.fields], columns.container)
    return _element_of(columns)


def loop(
    step: Callable[[Any, Any], Any], initial: Any, rows: Any, reverse: bool = False
) -> tuple[Any, Rows]:
    """Adds a `Scan` over a structure of sequences, where `step(carry, row)` returns `(carry, y)`.

    It returns the last carry and the sequence of the `y`s.
    """
    row_type = _row_type(tracing.type_of(rows))
    carry_type, traced = settled_carry(step, initial, row_type)
    start = tracing.flatten_as(initial, carry_type, "The loop's start")
    columns = tracing.flatten(rows)
    results = iter(
        SCAN(
            *start,
            *columns,
            *traced.captures,
            body=traced.function,
            num_carry=len(start),
            num_xs=len(columns),
            reverse=reverse,
        )
    )
    assert isinstance(traced.result, StructType)
    return tracing.wrap(carry_type, results), Rows(SequenceType(traced.result[1]), results)


class _Widen(Exception):
    """The carry's type must be widened to `args[0]`, and the step traced again."""


def settled_carry(
    step: Callable[[Any, Any], Any], initial: Any, row_type: Type
) -> tuple[Type, tracing.Traced]:
    """Returns a type for the carry that the step preserves, and the step traced for that type.

    A Python number in `initial` takes the dtype that the step gives it. A dimension that is unknown
    after a step is treated as unknown in every step.
    """
    carry_type = tracing.type_of(initial)

    def checked(carry: Any, row: Any) -> Any:
        found = step(carry, row)
        if not isinstance(found, tuple | list) or len(found) != 2:
            raise TypeError(at_user_line("A loop's step returns a pair: the carry and an output."))
        try:
            leaves = tracing.flatten_as(found[0], carry_type, "The carry that a step returns")
        except TypeError:
            if (wider := _widened(carry_type, initial, found[0])) == carry_type:
                raise
            raise _Widen(wider) from None
        return tracing.wrap(carry_type, iter(leaves)), found[1]

    for _ in range(4 * len(leaf_types(carry_type)) + 2):
        try:
            return carry_type, tracing.trace(checked, carry_type, row_type)
        except _Widen as widen:
            carry_type = widen.args[0]
    raise ShapeError(at_user_line(f"The carry {carry_type} keeps changing."))


def _widened(current: Type, initial: Any, returned: Any) -> Type:
    if isinstance(current, StructType):
        items = tree.align(returned, current.names)
        if items is None:
            return current
        members = map(_widened, current, (item for _, item in tree.fields_of(initial)), items)
        return StructType(list(zip(current.names, members, strict=True)), current.container)
    found = tracing.type_of(returned)
    if not isinstance(current, TensorType) or not isinstance(found, TensorType):
        return current
    dims = current.shape
    if dims is not None and found.shape is not None and len(dims) == len(found.shape):
        dims = tuple(
            None if new is None else old for old, new in zip(dims, found.shape, strict=True)
        )
    return TensorType(found.dtype if type(initial) in (int, float) else current.dtype, dims)


def scan(
    step: Callable[[Any, Any], Any], initial: Any, xs: Any, reverse: bool = False
) -> tuple[Any, Any]:
    """Runs a differentiable loop over the first axis of `xs`.

    It returns the last carry, and the steps' `y`s stacked along a new first axis.

    Args:
        step: A function `(carry, x)` that returns `(carry, y)`. It is traced, not called for each
            `x`.
        initial: The first carry, which is the state that each step passes to the next.
        xs: A tensor, or a structure of tensors whose first axes have the same length.
        reverse: Whether to run from the last element to the first.
    """

    def recording_step(carry: Any, x: Any) -> Any:
        found: Sequence[Any] = step(carry, x)
        if not isinstance(found, tuple | list) or len(found) != 2:
            return found
        # The gradient needs each step's carry. If no gradient is taken, the backend drops this
        # output.
        return found[0], (() if found[1] is None else found[1], carry)

    def run(xs: Any) -> Any:
        rows = xs if isinstance(xs, Rows) else Rows.of(xs)
        tensors = [] if isinstance(xs, Rows) else [x for x in tree.leaves(xs) if hasattr(x, "ndim")]
        lengths = sorted({x.shape[0] for x in tensors} - {None})
        if len(lengths) > 1:
            raise ShapeError(at_user_line(f"A scan's tensors have different lengths: {lengths}."))
        carry, ys = loop(recording_step, initial, rows, reverse)
        stacked = ys[0].stack()
        # A sequence's type has no length, so restore the length that `xs` is known to have.
        if lengths:
            stacked = tree.map_structure(
                lambda y: shapes.reshape(y, [*lengths, *[None] * (y.ndim - 1)]), stacked
            )
        return carry, stacked

    carry, stacked = tracing.call(run, xs)
    return carry, stacked
