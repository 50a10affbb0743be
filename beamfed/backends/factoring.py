"""Keeps a client's change to a matrix as two thin factors, so that all clients share the matrix.

Under plain SGD, a dense layer's weight is `W + Aᵀ G`. W is the server's matrix, A stacks the
layer's inputs so far, and G stacks the scaled gradients of its outputs. So `x @ weight` is
`x @ W + (x @ Aᵀ) @ G`. No client needs to copy or rewrite W, and the sum of many clients' updates
is one product.

The pass knows nothing about models or optimizers. It follows matrices in this factored, or "thin",
form through the graph, and multiplies the factors out wherever a node needs the whole matrix.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from beamfed.graph import ops, tracing
from beamfed.graph.core import CONST, Operation, Output, Value
from beamfed.graph.function import Function, copy_node
from beamfed.graph.ops import elementwise, reductions, shapes
from beamfed.graph.ops.linear import MATMUL
from beamfed.graph.ops.loops import SCAN
from beamfed.graph.types import TensorType

Shape = tuple[int, int]
_ADD, _SUB, _MUL, _SQUARE, _IS_FINITE = (
    elementwise.OP_OF[f] for f in (ops.add, ops.subtract, ops.multiply, ops.square, ops.isfinite)
)
# A matrix with fewer elements than this saves less time than the extra nodes cost.
_LEAST_SIZE = 4096


class Factored(NamedTuple):
    """A rewritten function, and the positions of the results that it leaves in factored form.

    The function returns the original results, then three values for each position in `products`,
    and then the number of rows in the longest factor. The original result at such a position is
    only a placeholder. The three values are `left`, `right` and `kept`, and the true result is
    `leftᵀ right` if `kept` is true, and zero otherwise.
    """

    function: Function
    products: tuple[int, ...]


def most_rows(shape: Shape) -> int:
    """Returns the most rows that the factors can have and still be quicker than the matrix."""
    return 3 * shape[0] * shape[1] // (2 * sum(shape))


def looped_matrices(function: Function) -> set[Shape]:
    """Returns the shapes of the large matrices that the function's loops carry."""
    carried = (v for op in function.operations if op.definition is SCAN for v in op.outputs)
    return {shape for value in carried if (shape := _large_matrix_shape(value))}


def factored(
    function: Function, wanted: Collection[Shape], summed: Collection[int]
) -> Factored | None:
    """Rewrites a function so that its loops carry matrices of the `wanted` shapes as factors.

    It returns None if no loop can do that. Only the results at the positions in `summed` may be
    left in factored form.
    """
    products: list[int] = []
    rewriter = _Rewriter(function, wanted)

    def run(*arguments: Value) -> list[Value]:
        results = rewriter.run(arguments)
        products.extend(i for i in sorted(summed) if rewriter.stays_thin(results[i]))
        old = [np.float32(0) if i in products else rewriter.whole(x) for i, x in enumerate(results)]
        thin = [part for i in products for part in results[i].parts()]
        return [*old, *thin, ops.stack([np.int32(0), *rewriter.row_counts]).max()]

    found = tracing.trace_flat(run, function.parameter_types)
    return Factored(found, tuple(products)) if rewriter.row_counts else None


@dataclass(frozen=True, eq=False)
class _Changed:
    """The matrix `base + leftᵀ right`."""

    base: Value
    left: Value
    right: Value


@dataclass(frozen=True, eq=False)
class _Product:
    """The matrix `scale * leftᵀ right` if `kept` is true or absent, and otherwise zero."""

    left: Value
    right: Value
    scale: Value | None = None
    kept: Value | None = None

    def times(self, factor: Value) -> "_Product":
        scale = factor if self.scale is None else self.scale * factor
        # Zero times infinity is NaN, so a matrix stops counting as zero if the factor is not
        # finite.
        kept = self.kept if self.kept is None else self.kept | ~ops.isfinite(factor)
        return replace(self, scale=scale, kept=kept)

    def scaled(self, x: Value) -> Value:
        return x if self.scale is None else self.scale * x

    def zeroed(self, x: Value) -> Value:
        return x if self.kept is None else ops.where(self.kept, x, 0)

    def parts(self) -> list[Value]:
        kept = np.bool_(True) if self.kept is None else self.kept
        return [self.left, self.scaled(self.right), kept]


@dataclass(frozen=True, eq=False)
class _Squares:
    """The square of each element of a `_Product`."""

    of: _Product


class _Rewriter:
    def __init__(self, function: Function, wanted: Collection[Shape]) -> None:
        self._function, self._wanted = function, wanted
        self._tests = _tests_of_finiteness(function)
        self._found: dict[Output, Any] = {}
        self._multiplied: dict[tuple[int, int], tuple[Value, _Product]] = {}
        # The base of each `_Changed` matrix that had to be multiplied out.
        self.needed_whole: list[Value] = []
        self.row_counts: list[Value] = []

    def run(self, arguments: Sequence[Any]) -> list[Any]:
        return self._function.interpret(arguments, self._step)

    def whole(self, x: Any) -> Value:
        """Returns `x` as an ordinary tensor, multiplying it out if it is in factored form."""
        if isinstance(x, _Changed):
            self.needed_whole.append(x.base)
            return x.base + MATMUL(x.left, x.right, transpose_a=True)
        if isinstance(x, _Product):
            return x.zeroed(x.scaled(self._unscaled(x)))
        return ops.square(self.whole(x.of)) if isinstance(x, _Squares) else x

    def stays_thin(self, x: Any) -> bool:
        """Returns whether `x` is a product that no node has needed to multiply out.

        Clipping multiplies a product out to measure its norm. Only that matrix, with its rounding,
        is known to be within the bound, so it must also be the one that is summed.
        """
        return isinstance(x, _Product) and (id(x.left), id(x.right)) not in self._multiplied

    def _unscaled(self, x: _Product) -> Value:
        if (key := (id(x.left), id(x.right))) not in self._multiplied:
            self._multiplied[key] = MATMUL(x.left, x.right, transpose_a=True), x
        return self._multiplied[key][0]

    def _step(self, op: Operation, inputs: list[Any]) -> Sequence[Any]:
        self._found.update(zip(op.inputs, inputs, strict=True))
        if op.definition is SCAN:
            return self._scan(op, inputs)
        tested = self._found.get(self._tests.get(op))  # type: ignore[arg-type]
        if isinstance(tested, _Product):
            if op.definition is not MATMUL:
                # Of the nodes in the test, only the final product needs a real value.
                return [tested]
            return [ops.reshape(_bound_of_squares(tested), (1, 1))]
        if (found := self._kept_thin(op, inputs)) is not None:
            return [found]
        return copy_node(op, list(map(self.whole, inputs)))

    def _kept_thin(self, op: Operation, inputs: list[Any]) -> Any:
        """Returns the node's result computed from factors, or None if it needs a whole matrix."""
        kind, is_plain = op.definition, [not isinstance(x, _FACTORED_FORMS) for x in inputs]
        if kind is MATMUL and is_plain[0] and all(v.ndim == 2 for v in op.inputs):
            return self._product(op, *inputs)
        match inputs:
            case [_Product() as x, factor] | [factor, _Product() as x] if kind is _MUL:
                return x.times(factor) if any(is_plain) and np.ndim(factor) == 0 else None
            case [_Changed() as x, _Product(kept=None) as step] if kind in (_ADD, _SUB):
                step = step.times(np.float32(-1)) if kind is _SUB else step
                left = ops.concatenate([x.left, step.left])
                return _Changed(x.base, left, ops.concatenate([x.right, step.scaled(step.right)]))
            case [start, _Changed() as x] if kind is _SUB and start is x.base:
                return _Product(x.left, x.right, np.float32(-1))
            case [_Changed() as x, start] if kind is _SUB and start is x.base:
                return _Product(x.left, x.right)
            case [kept, _Product() as x, _] if kind is elementwise.SELECT and _is_zero(
                op.inputs[2]
            ):
                both = kept if x.kept is None else x.kept & kept
                return replace(x, kept=both) if np.ndim(kept) == 0 else None
            case [_Product() as x] if kind is _SQUARE:
                return _Squares(x)
            case [_Squares(of=x)] if kind is reductions.SUM and op.outputs[0].shape == ():
                return x.zeroed(x.scaled(x.scaled(ops.square(self._unscaled(x)).sum())))
        return None

    def _product(self, op: Operation, x: Value, y: Any) -> Any:
        transposed = op.attrs["transpose_a"], op.attrs["transpose_b"]
        if isinstance(y, _Changed) and not transposed[0]:
            first, second = (y.right, y.left) if transposed[1] else (y.left, y.right)
            change = MATMUL(x, first, transpose_b=True) @ second
            return MATMUL(x, y.base, transpose_b=transposed[1]) + change
        is_gradient = transposed == (True, False) and not isinstance(y, _FACTORED_FORMS)
        return (
            _Product(x, y)
            if is_gradient and _large_matrix_shape(op.outputs[0]) in self._wanted
            else None
        )

    def _scan(self, op: Operation, inputs: list[Any]) -> list[Any]:
        """Rewrites a loop to carry factors, for each large matrix that it never needs whole."""
        carried = op.outputs[: op.attrs["num_carry"]]
        thin = [i for i, value in enumerate(carried) if _large_matrix_shape(value) in self._wanted]
        while thin:
            body, failed = self._body(op, thin)
            if not failed:
                return self._thin_scan(op, inputs, thin, body)
            thin = [i for i in thin if i not in failed]
        return copy_node(op, list(map(self.whole, inputs)))

    def _body(self, op: Operation, thin: list[int]) -> tuple[Function, set[int]]:
        """Returns a loop's body for factored matrices, and the positions where that failed.

        `thin` lists the positions in the carry to factor. The new body takes the right factors,
        then the carry with the left factors at those positions, then the other operands, and then
        the bases.
        """
        body: Function = op.attrs["body"]
        inner, failed, count = _Rewriter(body, self._wanted), set[int](), len(thin)

        def step(*arguments: Value) -> list[Value]:
            given: list[Any] = list(arguments[count:-count])
            bases = dict(zip(thin, arguments[-count:], strict=True))
            for i, right in zip(thin, arguments, strict=False):
                given[i] = _Changed(bases[i], given[i], right)
            results = inner.run(given)
            new = {i: results[i] for i in thin if getattr(results[i], "base", None) is bases[i]}
            old = [new[i].left if i in new else inner.whole(x) for i, x in enumerate(results)]
            multiplied = (i for i in thin if any(bases[i] is base for base in inner.needed_whole))
            failed.update(multiplied, set(thin) - new.keys())
            return [*(x.right for x in new.values()), *old]

        types = list(body.parameter_types)
        matrices = [TensorType(np.float32, _large_matrix_shape(op.outputs[i])) for i in thin]
        for i, matrix in zip(thin, matrices, strict=True):
            types[i] = TensorType(np.float32, (None, matrix.dims[0]))
        rights = [TensorType(np.float32, (None, matrix.dims[1])) for matrix in matrices]
        return tracing.trace_flat(step, [*rights, *types, *matrices]), failed

    def _thin_scan(
        self, op: Operation, inputs: list[Any], thin: list[int], body: Function
    ) -> list[Any]:
        starts = {i: self._as_changed(inputs[i]) for i in thin}
        operands = [starts[i].left if i in starts else self.whole(x) for i, x in enumerate(inputs)]
        rights, bases = [x.right for x in starts.values()], [x.base for x in starts.values()]
        attrs = {**op.attrs, "body": body, "num_carry": op.attrs["num_carry"] + len(thin)}
        found = SCAN(*rights, *operands, *bases, **attrs)
        results: list[Any] = list(found[len(thin) :])
        for i, right in zip(thin, found, strict=False):
            results[i] = _Changed(starts[i].base, results[i], right)
            self.row_counts.append(ops.size(right, 0))
        return results

    def _as_changed(self, x: Any) -> _Changed:
        if isinstance(x, _Changed):
            return x
        base = self.whole(x)
        return _Changed(base, *(np.zeros((0, side), np.float32) for side in base.shape))


_FACTORED_FORMS = (_Changed, _Product, _Squares)


def _large_matrix_shape(value: Output) -> Shape | None:
    kind = value.type
    if (
        isinstance(kind, TensorType)
        and kind.dtype == np.float32
        and (kind.size or 0) >= _LEAST_SIZE
    ):
        match kind.shape:
            case (int(rows), int(columns)):
                return rows, columns
    return None


def _is_zero(value: Output) -> bool:
    return value.op.definition is CONST and value.shape == () and not value.op.attrs["value"]


def _bound_of_squares(x: _Product) -> Value:
    """Returns an upper bound on the sum of the matrix's squares, without multiplying it out.

    The bound is finite whenever the sum is, unless a factor is extremely large.
    """
    left, right = (ops.ravel(factor) for factor in (x.left, x.right))
    return x.zeroed(x.scaled(x.scaled((left @ left) * (right @ right))))


def _tests_of_finiteness(function: Function) -> dict[Operation, Output]:
    """Finds each `x.ravel() @ x.ravel()` whose result is used only to test that `x` is finite.

    It returns a dict that maps each node of such an expression to its `x`.
    """
    readers: dict[Output, list[Operation | None]] = defaultdict(list)
    for op in function.operations:
        for value in op.inputs:
            readers[value].append(op)
    for value in function.results:
        readers[value].append(None)
    only_tested: set[Operation | None] = set()
    for op in reversed(function.operations):
        passes_on = op.definition in (_ADD, shapes.SQUEEZE, MATMUL)
        if op.definition is _IS_FINITE or (
            passes_on and set(readers[op.outputs[0]]) <= only_tested
        ):
            only_tested.add(op)
    found: dict[Operation, Output] = {}
    for op in function.operations:
        if op in only_tested and op.definition is MATMUL and op.outputs[0].shape == (1, 1):
            row, column = (value.op for value in op.inputs)
            if {row.definition, column.definition} != {shapes.EXPAND_DIMS}:
                continue
            flat = row.inputs[0]
            is_alone = all(readers[value] == [op] for value in op.inputs)
            if (
                is_alone
                and flat.op.definition is shapes.RESHAPE
                and set(readers[flat]) == {row, column}
            ):
                found |= dict.fromkeys((flat.op, row, column, op), flat.op.inputs[0])
    return found
