"""Fuses a scaled matrix product with its sum, so that `w - rate * (x.T @ g)` is one call."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from beamfed.backends.passes import count_uses
from beamfed.graph import blas
from beamfed.graph.core import Operation, Output, Value, apply
from beamfed.graph.definitions import OpDef
from beamfed.graph.function import Function, copy_node
from beamfed.graph.ops import elementwise, linear
from beamfed.graph.registry import register_op
from beamfed.graph.tracing import trace_flat
from beamfed.graph.types import TensorType
from beamfed.records.tensors import Array

_ADD, _SUB, _MUL = (
    elementwise.OP_OF[f] for f in (elementwise.add, elementwise.subtract, elementwise.multiply)
)
# A product with fewer elements than this saves less time than the fused call costs.
_LEAST_SIZE = 4096


def _sum_type(
    c: TensorType, *factors: TensorType, transpose_a: bool = False, transpose_b: bool = False
) -> TensorType:
    return c


def _add_product(
    c: Array,
    a: Array,
    b: Array,
    alpha: Any,
    transpose_a: bool,
    transpose_b: bool,
    out: Array | None = None,
) -> Array:
    total = out
    if total is None:
        stack = np.broadcast_shapes(a.shape[:-2], b.shape[:-2], c.shape[:-2])
        total = np.array(np.broadcast_to(c, (*stack, *c.shape[-2:])), order="C")
    blas.add_product(total, a.mT if transpose_a else a, b.mT if transpose_b else b, alpha)
    return total


ADD_PRODUCT = register_op(
    "AddProduct",
    "c, a, b, alpha -> output",
    type_rule=_sum_type,
    kernel=_add_product,
    memory="new",
    reuses=(0,),
)


def fuse_products(function: Function) -> Function:
    uses = count_uses(function)
    copies: dict[Output, Value] = {}

    def made_by(value: Output, definition: OpDef) -> bool:
        return (
            value.op.definition is definition
            and uses[value] == 1
            and value not in function.parameters
        )

    def factors(op: Operation) -> tuple[Output, Output] | None:
        """Returns the scale and the product, if the node adds or subtracts a scaled product."""
        if op.definition not in (_ADD, _SUB) or not made_by(op.inputs[1], _MUL):
            return None
        base, term = op.inputs
        for scale, product in (term.op.inputs, term.op.inputs[::-1]):
            if (
                scale.shape == ()
                and made_by(product, linear.MATMUL)
                and _worth_fusing(base, product)
            ):
                return scale, product
        return None

    fusable = {op: found for op in function.operations if (found := factors(op))}
    if not fusable:
        return function

    def step(op: Operation, inputs: list[Value]) -> Sequence[Value]:
        copies.update(zip(op.inputs, inputs, strict=True))
        if op not in fusable:
            return copy_node(op, inputs)
        scale, product = fusable[op]
        alpha = -copies[scale] if op.definition is _SUB else copies[scale]
        operands = [inputs[0], *(copies[v] for v in product.op.inputs), alpha]
        return apply(ADD_PRODUCT, operands, product.op.attrs, op.location)

    return trace_flat(lambda *args: function.interpret(args, step), function.parameter_types)


def _worth_fusing(base: Output, product: Output) -> bool:
    if base.type != product.type or base.dtype.kind != "f" or base.shape is None:
        return False
    return (TensorType(base.dtype, base.shape[-2:]).size or 0) >= _LEAST_SIZE
