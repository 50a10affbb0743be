"""Matrix products."""


from beamfed.graph.core import Value
from beamfed.graph.ops import rules, shapes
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
    return a @ b


def _matmul_gradient(
    g: Value, y: Value, a: Value, b: Value, transpose_a: bool, transpose_b: bool
) -> list[Value]:
    if transpose_a:
        for_a = MATMUL(b, g, transpose_a=transpose_b, transpose_b=True)
    else:
        for_a = MATMUL(g, b, transpose_b=not transpose_b)
    if a.ndim > 2 == b.ndim and not transpose_a:
        # Summing over the stack inside the product spares a copy of `b` for each matrix.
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
    """As in NumPy, with its rules for vectors and stacks."""
    a, b = rules.promote(a, b)
    if len(b.shape or ()) == 1:
        return shapes.squeeze(matmul(a, shapes.expand_dims(b, 1)), -1)
    if len(a.shape or ()) == 1:
        return shapes.squeeze(matmul(shapes.expand_dims(a, 0), b), -2)
    return MATMUL(a, b)
