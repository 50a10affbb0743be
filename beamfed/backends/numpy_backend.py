"""The default backend, which turns a function into straight-line Python that calls the kernels.

The generated source holds only numbered names. No name or text from a graph enters it, so a saved
graph cannot inject code.
"""

import functools
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from beamfed.backends import Compiled
from beamfed.backends.buffers import Buffers
from beamfed.backends.failures import kernel_error
from beamfed.backends.fusion import fuse_products
from beamfed.backends.passes import simplify
from beamfed.graph.core import CONST, Operation, Output
from beamfed.graph.function import Function, holds_text
from beamfed.graph.ops import shapes
from beamfed.graph.ops.loops import SCAN


def compile_function(function: Function, donate: Collection[int] = ()) -> Compiled:
    program = _Program(fuse_products(simplify(function)), donate)

    def run(*arguments: Any) -> list[Any]:
        # Overflow silently gives inf or NaN, as on an accelerator. The algorithms test for those.
        with np.errstate(all="ignore"):
            return program(*arguments)

    return run


class _Program:
    def __init__(self, function: Function, donated: Collection[int]) -> None:
        self.results = function.results
        self.overwritten: set[Output] = set()
        self._buffers = Buffers(function, donated)
        self._names = {value: f"p{i}" for i, value in enumerate(function.parameters)}
        self._globals: dict[str, Any] = {"copy": _copy, "text": _text}
        self._lines = [f"def run({', '.join(self._names.values())}):"]
        self._op_on_line: dict[int, Operation] = {}
        for step, op in enumerate(function.operations):
            self._emit(op, step)
        self.copied = {i for i in donated if not self._buffers.is_sole_result(function, i)}
        results = [self._names[value] for value in function.results]
        returned = (f"copy({name})" if i in self.copied else name for i, name in enumerate(results))
        self._lines.append(f" return [{', '.join(returned)}]")
        exec(compile("\n".join(self._lines), "<beamfed graph>", "exec"), self._globals)
        self._run: Compiled = self._globals["run"]

    def __call__(self, *arguments: Any) -> list[Any]:
        try:
            return self._run(*arguments)
        except Exception as error:
            inside = error.__traceback__ and error.__traceback__.tb_next
            if inside is None or inside.tb_lineno not in self._op_on_line:
                raise
            raise kernel_error(self._op_on_line[inside.tb_lineno], error) from error

    def _emit(self, op: Operation, step: int) -> None:
        if op.definition is CONST:
            self._names[op.outputs[0]] = self._bind(op.attrs["value"])
            return
        if op.definition.kernel is None:
            raise ValueError(f"{op} has no value. Give it one in the feeds.")
        arguments = [self._names[value] for value in op.inputs]
        owners = op.outputs if op.definition.memory == "new" else ()
        attrs = dict(op.attrs)
        if op.definition is SCAN:
            attrs["body"], carried = _loop_body(attrs["body"], attrs["num_carry"])
            owners = tuple(op.outputs[i] for i in carried)
            for i in carried:
                arguments[i] = arguments[i] if self._take(op, step, i) else f"copy({arguments[i]})"
        elif op.definition is shapes.RESHAPE and self._buffers.can_take(op, step, 0):
            owners = op.outputs
        elif (spare := self._spare_buffer(op, step)) is not None:
            arguments.append(f"out={spare}")
        self._buffers.record(op, owners)

        kernel: Callable[..., Any] = op.definition.kernel
        call = self._bind(functools.partial(kernel, **attrs) if attrs else kernel)
        targets = [self._names.setdefault(v, f"v{step}_{v.index}") for v in op.outputs]
        left = f"[{', '.join(targets)}]" if op.definition.has_many_outputs else targets[0]
        self._lines.append(f" {left} = {call}({', '.join(arguments)})")
        self._op_on_line[len(self._lines)] = op
        self._lines += [
            f" {self._names[v]} = text({self._names[v]})" for v in op.outputs if holds_text(v)
        ]
        for value in dict.fromkeys([*op.inputs, *op.outputs]):
            is_local = value.op.definition is not CONST
            if is_local and value.shape != () and self._buffers.last_use[value] == step:
                self._lines.append(f" del {self._names[value]}")

    def _spare_buffer(self, op: Operation, step: int) -> str | None:
        """Returns source code for an input's buffer that can hold the node's result, or None."""
        for position in op.definition.reuses:
            value = op.inputs[position]
            if value.type == op.outputs[0].type and self._take(op, step, position):
                name = self._names[value]
                # An unknown dimension may turn out to be 1. The input may then be broadcast, and be
                # too small to hold the result.
                return (
                    f"None if 1 in {name}.shape else {name}"
                    if None in (value.shape or ())
                    else name
                )
        return None

    def _take(self, op: Operation, step: int, position: int) -> bool:
        free = self._buffers.can_take(op, step, position)
        if free:
            self.overwritten.add(op.inputs[position])
        return free

    def _bind(self, value: Any) -> str:
        name = f"g{len(self._globals)}"
        self._globals[name] = value
        return name


def _loop_body(body: Function, num_carry: int) -> tuple[_Program, list[int]]:
    """Returns the compiled body, and the positions in the carry that it updates in place."""
    body = fuse_products(body)
    carried = list(range(num_carry))
    while True:
        program = _Program(body, carried)
        gains = [
            i
            for i in carried
            if body.parameters[i] in program.overwritten and i not in program.copied
        ]
        if gains == carried:
            return program, carried
        carried = gains


def _copy(value: Any) -> Any:
    return value if isinstance(value, list) else np.array(value, order="C")


def _text(value: Any) -> Any:
    return np.asarray(value, object)
