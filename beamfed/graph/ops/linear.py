"""Matrix products."""

import math
from collections.abc import Sequence

from beamfed.graph.core import Value
from beamfed.graph.locations import at_user_line
from beamfed.graph.ops import elementwise, reductions, rules, shapes
from beamfed.graph.registry import register_op
from beamfed.graph.types import ShapeError, TensorType
from beamfed.records.tensors import Array


def _matmul_type(
    a: TensorType, b: TensorType, *, transpose_a: bool = False, transpose_b: bool = False
) -> TensorType:
    dtype = rules.common_dtype([a, b], rules.NUMBER)
    if a.shape is None or b.shape is None:
        return TensorType(dtype, None)
    if min(len(a.shape), len(b.shape)) < 2:
        raise ShapeError("it takes matrices, or stacks of them")
    rows, inner_a = a.shape[-2:][:: -1 if transpose_a else 1]
    inner_b, columns = b.shape[-2:][:: -1 if transpose_b else 1]
    rules.same_dim([inner_a, inner_b], "the inner dimensions")
    stack = rules.broadcast_shapes(a.shape[:-2], b.shape[:-2]) or ()
    return TensorType(dtype, (*stack, rows, columns))


def _matmul(a: Array, b: Array, transpose_a: bool, transpose_b: bool) -> Array:
    a, b = a.mT if transpose_a else a, b.mT if transpose_b else b
    if a.ndim > 2 == b.ndim and a.flags.c_contiguous and a.size:
        # One tall product is faster than a stack of short ones.
        return (a.reshape(-1, a.shape[-1]) @ b).reshape(*a.shape[:-1], b.shape[1])
    if transpose_b and 4 * a.shape[-2] <= min(b.shape[-2:]):
        # BLAS is slow to repack a transposed right operand, so we move the large operand to the
        # left.
        return (b.mT @ a.mT).mT
    return a @ b


def _matmul_gradient(
    g: Value, y: Value, a: Value, b: Value, transpose_a: bool, transpose_b: bool
) -> list[Value]:
    if transpose_a:
        for_a = MATMUL(b, g, transpose_a=transpose_b, transpose_b=True)
    else:
        for_a = MATMUL(g, b, transpose_b=not transpose_b)
    if a.ndim > 2 == b.ndim and not transpose_a:
        # Summing over the stack inside the product avoids a separate gradient of `b` for each
        # matrix.
        left, g = (shapes.reshape(v, (-1, shapes.size(v, -1))) for v in (a, g))
    else:
        left = a
    if transpose_b:
        for_b = MATMUL(g, left, transpose_a=True, transpose_b=transpose_a)
    else:
        for_b = MATMUL(left, g, transpose_a=not transpose_a)
    return [_over_stack(for_a, a, b), _over_stack(for_b, b, left)]


def _over_stack(g: Value, x: Value, other: Value) -> Value:
    return shapes.unbroadcast(g, x, [TensorType(x.dtype, (*other.shape[:-2], 1, 1))])


MATMUL = register_op(
    "MatMul",
    "a, b -> product",
    type_rule=_matmul_type,
    kernel=_matmul,
    gradient=_matmul_gradient,
    memory="new",
)


def matmul(a: Value, b: Value) -> Value:
    """Returns the matrix product `a @ b`, with NumPy's rules for vectors and stacks of matrices."""
    a, b = rules.promote(a, b)
    if len(b.shape or ()) == 1:
        return shapes.squeeze(matmul(a, shapes.expand_dims(b, 1)), -1)
    if len(a.shape or ()) == 1:
        return shapes.squeeze(matmul(shapes.expand_dims(a, 0), b), -2)
    return MATMUL(a, b)


def dot(a: Value, b: Value) -> Value:
    """Returns NumPy's `dot` of `a` and `b`, where `b` is a scalar, a vector or a matrix."""
    a, b = rules.promote(a, b)
    if a.ndim and b.ndim > 2:
        raise ShapeError(at_user_line("dot takes no stack of matrices. Use matmul or einsum."))
    return matmul(a, b) if a.ndim and b.ndim else elementwise.multiply(a, b)


def outer(a: Value, b: Value) -> Value:
    """Returns the matrix of each element of `a` times each element of `b`. Both are flattened."""
    return elementwise.multiply(shapes.expand_dims(shapes.ravel(a), 1), shapes.ravel(b))


def norm(x: Value, ord: float = 2, axis: reductions.Axes = None, keepdims: bool = False) -> Value:
    """Returns the p-norm of order `ord`, over the given axes or over all elements.

    An order other than 2 needs a vector or a single axis. The gradient at zero is zero.
    """
    (x,) = rules.promote(x, at_least_float=True)
    if ord <= 0:
        raise ValueError(at_user_line(f"A norm's order is positive, not {ord}."))
    if ord != 2 and len(rules.checked_axes(axis, x.ndim)) > 1:
        # NumPy would give a matrix norm here.
        raise ValueError(at_user_line(f"The norm of order {ord} needs a vector, or one axis."))
    if ord == math.inf:
        return reductions.max(elementwise.abs(x), axis, keepdims)
    powers = elementwise.square(x) if ord == 2 else elementwise.abs(x) ** ord
    total = reductions.sum(powers, axis, keepdims)
    is_zero = elementwise.equal(total, 0)
    safe = elementwise.where(is_zero, 1, total)
    return elementwise.where(is_zero, 0, elementwise.sqrt(safe) if ord == 2 else safe ** (1 / ord))


def einsum(subscripts: str, *operands: Value) -> Value:
    """Returns the sum of products that `subscripts` describes, such as `"ij,jk->ik"`.

    It multiplies the operands from left to right. Unlike in NumPy, the subscripts may not hold
    `...`, or the same letter twice for one operand.
    """
    left, arrow, output = subscripts.replace(" ", "").partition("->")
    terms, values = left.split(","), rules.promote(*operands)
    if not arrow:
        output = "".join(sorted(c for c in left if c != "," and left.count(c) == 1))
    if (
        [len(term) for term in terms] != [x.ndim for x in values]
        or any(len(set(term)) < len(term) or "." in term for term in [*terms, output])
        or not set(output) <= set(left)
    ):
        given = ", ".join(str(TensorType(x.dtype, x.shape)) for x in values)
        rule = "Each operand needs one letter for each axis, and none twice."
        raise ShapeError(at_user_line(f"einsum cannot apply '{subscripts}' to {given}. {rule}"))
    letters, x = terms[0], values[0]
    for at in range(1, len(terms)):
        later = output + "".join(terms[at + 1 :])
        letters, x = _contract(letters, x, terms[at], values[at], later)
    return _arranged(letters, x, output)


def _contract(a_letters: str, a: Value, b_letters: str, b: Value, later: str) -> tuple[str, Value]:
    """Multiplies two operands as one stacked matrix product. Returns its letters and its value.

    The result keeps only the axes whose letters are in `later`.
    """
    both = [c for c in a_letters if c in b_letters]
    stack, inner = [c for c in both if c in later], [c for c in both if c not in later]
    rows, columns = ([c for c in t if c in later and c not in both] for t in (a_letters, b_letters))
    a, b = (
        _arranged(a_letters, a, stack + rows + inner),
        _arranged(b_letters, b, stack + inner + columns),
    )

    def as_matrices(x: Value, split: int) -> Value:
        dims = shapes.shape(x)
        at = len(stack) + split
        height, width = math.prod(dims[len(stack) : at]), math.prod(dims[at:])
        return shapes.reshape(x, (*dims[: len(stack)], height, width))

    product = MATMUL(as_matrices(a, len(rows)), as_matrices(b, len(inner)))
    heights = shapes.shape(a)[len(stack) : len(stack) + len(rows)]
    dims = (*shapes.shape(product)[:-2], *heights, *shapes.shape(b)[len(stack) + len(inner) :])
    return "".join(stack + rows + columns), shapes.reshape(product, dims)


def _arranged(letters: str, x: Value, wanted: Sequence[str]) -> Value:
    """Sums over the axes whose letters are not wanted, and puts the others in order."""
    if summed := [axis for axis, c in enumerate(letters) if c not in wanted]:
        x = reductions.sum(x, summed)
    kept = [c for c in letters if c in wanted]
    return x if kept == list(wanted) else shapes.transpose(x, [kept.index(c) for c in wanted])
