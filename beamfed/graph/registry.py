"""Registers ops, and makes each op callable as a function."""

from collections.abc import Callable
from typing import Any, Literal

from beamfed.graph.core import apply
from beamfed.graph.definitions import OpDef, define


class Op(OpDef):
    """An op that can be called. It computes at once on arrays, and adds a node on graph values."""

    def __call__(self, *inputs: Any, **attrs: Any) -> Any:
        results = apply(self, inputs, self.complete(attrs))
        return results if self.has_many_outputs else results[0]


def register_op(
    name: str,
    signature: str,
    *,
    type_rule: Callable[..., Any],
    kernel: Callable[..., Any] | None,
    gradient: Callable[..., Any] | None = None,
    memory: Literal["new", "shared"] = "shared",
    reuses: tuple[int, ...] = (),
    scoped: bool = False,
) -> Op:
    """Defines an op, and returns a function that applies it.

    Args:
        name: The op's name, which saved graphs hold. It must not be that of a built-in op.
        signature: The names of the inputs and outputs, such as `"x, y -> z"`. One argument on each
            side may be a list, written `values*`. An input written `@axis` must be a constant, and
            the three functions below receive it as an attribute.
        type_rule: A function `(*input_types, **attrs)` that returns the output's type, or a list of
            types. Its keyword-only parameters declare the op's attributes and their defaults.
        kernel: A function `(*arrays, **attrs)` that returns the output, or a list of outputs. It
            must not change its inputs.
        gradient: A function `(g, output, *inputs, **attrs)` that returns a gradient, or None, for
            each input, where `g` is the output's gradient. If the op has several outputs, `g` and
            `output` are lists, and `g` has None for an output that was not used.
        memory: "new" promises that the outputs share memory with no other array, so that a backend
            may overwrite them. With "shared", they may be views of the inputs.
        reuses: The positions of the inputs whose buffers the kernel can accept as `out=`.
        scoped: Whether the kernel depends on the running round, client or run. Such an op is never
            computed while tracing.
    """
    return define(
        Op,
        name,
        signature,
        type_rule=type_rule,
        kernel=kernel,
        gradient=gradient,
        memory=memory,
        reuses=reuses,
        scoped=scoped,
    )
