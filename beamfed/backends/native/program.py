"""Compiles a function into a program for the C interpreter, which `machine.h` describes."""

import functools
from collections import Counter
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

import numpy as np

from beamfed.backends import Compiled
from beamfed.backends.failures import kernel_error
from beamfed.backends.fusion import fuse_products
from beamfed.backends.native import machine
from beamfed.backends.native.rules import Call, call_for
from beamfed.backends.passes import last_uses, simplify
from beamfed.graph.core import CONST, Operation, Output
from beamfed.graph.function import Function, run_kernel
from beamfed.graph.ops.loops import SCAN
from beamfed.graph.types import TensorType
from beamfed.records.tensors import DType

_NONE = np.iinfo(np.int64).min


class _Node(NamedTuple):
    """The fields of `Node` in machine.h, in the order in which machine.c reads them."""

    kernel: str
    inputs: bytes
    outputs: bytes
    freed: bytes
    is_last_use: bytes
    declared: bytes
    attrs: bytes
    input_dtype: DType
    output_dtype: DType
    ufunc: np.ufunc | None
    body: machine.Program | None
    fallback: Any


def compile_function(function: Function, donate: Collection[int] = ()) -> Compiled:
    """Compiles a function. A donated argument may be read-only, and is then left unchanged."""
    return _program(simplify(function), donate)


def _program(function: Function, donate: Collection[int] = ()) -> machine.Program:
    function = fuse_products(function)
    constants = [op for op in function.operations if op.definition is CONST]
    computed = [(n, op) for n, op in enumerate(function.operations) if op.definition is not CONST]
    variables = [*function.parameters, *(value for _, op in computed for value in op.outputs)]
    slots = {value: slot for slot, value in reversed(list(enumerate(variables)))}
    slots |= {op.outputs[0]: ~number for number, op in enumerate(constants)}
    last_use, first_output = last_uses(function), len(function.parameters)
    nodes = []
    for step, op in computed:
        ending = {v for v in (*op.inputs, *op.outputs) if last_use[v] == step and slots[v] >= 0}
        nodes.append(_node(op, slots, first_output, ending))
        first_output += op.num_outputs
    return machine.Program(
        len(variables),
        _numbers(i in donate for i in range(len(function.parameters))),
        _numbers(slots[value] for value in function.results),
        [op.attrs["value"] for op in constants],
        tuple(nodes),
    )


def _node(op: Operation, slots: dict[Output, int], first: int, ending: set[Output]) -> _Node:
    """Describes one node for the C interpreter.

    The node's outputs take the slots from `first` on. `ending` holds the values that no later node
    reads.
    """
    if op.definition.kernel is None:
        raise ValueError(f"{op} has no value. Give it one in the feeds.")
    call, attrs, uses = call_for(op) or Call(""), dict(op.attrs), Counter(op.inputs)
    body = _program(attrs["body"]) if op.definition is SCAN else None
    if body:
        attrs["body"] = _Body(body, attrs["body"])
    tensors = op.inputs if call.kernel and call.takes_tensors else ()
    return _Node(
        call.kernel,
        _numbers(slots[value] for value in op.inputs),
        _numbers(range(first, first + op.num_outputs)),
        _numbers(slots[value] for value in ending),
        _numbers(value in ending and uses[value] == 1 for value in op.inputs),
        _numbers(number for value in tensors for number in (value.dtype.num, value.ndim)),
        _numbers(call.attrs),
        _dtype_of_first(op.inputs),
        _dtype_of_first(op.outputs),
        call.ufunc,
        body,
        functools.partial(_fall_back, op, attrs),
    )


class _Body:
    """A loop's compiled body, in the form that the NumPy kernel of `Scan` expects."""

    def __init__(self, program: machine.Program, function: Function) -> None:
        self._program, self.results = program, function.results

    def __call__(self, *arguments: Any) -> list[Any]:
        return self._program(*arguments)


def _fall_back(op: Operation, attrs: dict[str, Any], inputs: list[Any]) -> list[Any]:
    try:
        # Overflow silently gives inf or NaN, as on an accelerator. The algorithms test for those.
        with np.errstate(all="ignore"):
            return run_kernel(op, inputs, attrs)
    except Exception as error:
        raise kernel_error(op, error) from error


def _dtype_of_first(values: tuple[Output, ...]) -> DType:
    kind = values[0].type if values else None
    kind = getattr(kind, "element", kind)
    return kind.dtype if isinstance(kind, TensorType) else np.dtype(object)


def _numbers(numbers: Iterable[int | None]) -> bytes:
    return np.array([_NONE if n is None else n for n in numbers], np.int64).tobytes()
