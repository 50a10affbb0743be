"""Runs `torch.export` on a module, and reads what it finds into a `Program`."""

import contextlib
import functools
import io
import logging
import operator
import warnings
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np
import sympy
import torch

from beamfed.errors import InputError
from beamfed.interop.torch.formulas import Symbol, from_sympy, parts_of
from beamfed.interop.torch.operators import find_rule
from beamfed.interop.torch.program import SOURCE, Guard, Node, Program, Ref, Result
from beamfed.interop.torch.stand_ins import traceable
from beamfed.records.tensors import Array, DType

_SIZES = torch.SymInt | torch.SymFloat | torch.SymBool
_OF_THE_RESULT = {"dtype", "layout", "device", "pin_memory", "memory_format", "generator"}
_PREFIX = "module."  # Names in the wrapped module have this prefix within `Logits`.


class Logits(torch.nn.Module):
    """Wraps a module so that it takes a list of inputs and returns only its logits.

    The inputs are passed under `keywords`, or by position if there are no keywords.
    """

    def __init__(self, module: Any, keywords: Collection[str]) -> None:
        super().__init__()
        self.module, self.keywords = module, keywords

    def forward(self, inputs: list[Any]) -> Any:
        if self.keywords:
            found = self.module(**dict(zip(self.keywords, inputs, strict=True)))
        else:
            found = self.module(*inputs)
        is_mapping = isinstance(found, Mapping)
        logits = found.get("logits") if is_mapping else getattr(found, "logits", found)
        if not isinstance(logits, torch.Tensor):
            fields = f" of {', '.join(map(str, found))}" if is_mapping else ""
            raise InputError(
                f"{SOURCE} returns a {type(found).__name__}{fields}. It must return one tensor, or "
                "a result that has `.logits`. Add a head, or wrap it in a module that does."
            )
        return logits


def export(root: Logits, examples: list[Any], free_axes: list[list[int]]) -> Program:
    """Traces `root` into a program that works for any lengths of each input's `free_axes`."""
    shapes = [dict.fromkeys(axes, torch.export.Dim.AUTO) for axes in free_axes]
    try:
        with _quietly():
            with traceable(root):
                exported = torch.export.export(
                    root, (examples,), dynamic_shapes=(shapes,), strict=False
                )
            exported = exported.run_decompositions(_decompositions())
    except Exception as error:  # `forward` is the user's code, so it may raise anything.
        raise _untraceable(error, root.module) from error
    program = _read(exported, root.module)
    for found, axes in zip(program.inputs.values(), free_axes, strict=True):
        if fixed := [axis for axis in axes if isinstance(found.shape[axis], int)]:
            size = "the batch size" if fixed[0] == 0 else f"the length of axis {fixed[0]}"
            raise InputError(
                f"{SOURCE} must take any size, and its forward fixes {size}. The usual causes are "
                "a Python loop over that axis, and int() or len() in place of x.shape."
            )
    program.check_batch_sizes()
    return program


def as_array(tensor: Any) -> Array:
    """Returns a read-only NumPy view of the tensor, so that nothing has to copy it."""
    array: Array = tensor.detach().numpy()
    array.flags.writeable = False
    return array


def first_names(module: Any) -> dict[int, str]:
    """Returns the first name that each tensor has in the state_dict, by the tensor's id."""
    tensors = module.state_dict(keep_vars=True)
    return {id(tensor): name for name, tensor in reversed(tensors.items())}


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Silences PyTorch, which logs a traceback and prints a partial graph when an export fails."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(before)


def _untraceable(error: Exception, module: Any) -> InputError:
    """Returns an error that names the innermost layer whose `forward` was running."""
    paths = {id(layer): path for path, layer in module.named_modules()}
    culprit, step = module, error.__traceback__
    while step:
        if id(layer := step.tb_frame.f_locals.get("self")) in paths:
            culprit = layer
        step = step.tb_next
    where = f" in '{paths[id(culprit)]}'" if culprit is not module else ""
    reason = str(error).strip().partition("\n")[0].rstrip(".")
    if "data-dependent" in reason:
        reason = "it takes a decision in Python on a tensor's values. Use torch.where for that"
    return InputError(
        f"torch.export cannot trace {type(culprit).__name__}.forward{where}: {reason}."
    )


@functools.cache
def _decompositions() -> dict[Any, Any]:
    """Returns PyTorch's rewrites into simpler ops, for the ops that we have no rule for."""
    table = torch.export.default_decompositions().materialize()
    resizes = [torch.ops.aten.upsample_nearest2d.vec, torch.ops.aten.upsample_bilinear2d.vec]
    table |= torch._decomp.get_decompositions(resizes)
    return {op: rewrite for op, rewrite in table.items() if not find_rule(_name_of(op))}


def _name_of(target: Any) -> str:
    if target is operator.getitem:
        return "getitem"
    return str(target).removeprefix("aten.").removeprefix("beamfed.")


def _read(exported: Any, module: Any) -> Program:
    signature, nodes = exported.graph_signature, {node.name: node for node in exported.graph.nodes}
    first, own = first_names(module), module.state_dict(keep_vars=True)
    names = {_PREFIX + name: first[id(tensor)] for name, tensor in own.items()}
    sources = {spec.arg.name: spec.target for spec in signature.input_specs if spec.target}
    changed = {name: new for new, name in signature.buffers_to_mutate.items()}
    if illegal := (changed.keys() - names.keys()) | set(signature.parameters_to_mutate.values()):
        raise InputError(
            f"{SOURCE} changes '{min(illegal).removeprefix(_PREFIX)}' as it runs. It may change "
            "only buffers that are in its state_dict."
        )
    (output,) = signature.user_outputs
    needed = _ancestors([nodes[name] for name in (output, *changed.values())])
    inputs = {name: nodes[name].meta["val"] for name in signature.user_inputs}
    return Program(
        inputs={name: _tensor_result(value) for name, value in inputs.items()},
        weights={key: names[name] for key, name in sources.items() if name in names},
        constants={
            key: np.array(as_array(_widened(exported.constants[name])))
            for key, name in sources.items()
            if name not in names and nodes[key] in needed
        },
        nodes=[_node(node) for node in nodes.values() if node in needed and _is_computed(node)],
        output=Ref(output),
        updates={names[name]: Ref(new) for name, new in changed.items()},
        guards=_guards(list(inputs.values())),
    )


def _ancestors(results: list[Any]) -> set[Any]:
    found, pending = set(), list(results)
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += node.all_input_nodes
    return found


def _is_computed(node: Any) -> bool:
    """Returns whether the program needs this node.

    Arithmetic on sizes is left out, because each size comes with its own formula.
    """
    if node.op != "call_function":
        return False
    is_item = _name_of(node.target).startswith(("_local_scalar_dense.", "item."))
    return is_item or not isinstance(node.meta.get("val"), _SIZES | int | float)


def _node(node: Any) -> Node:
    op, place = _name_of(node.target), _place(node)
    if not find_rule(op):
        raise InputError(
            f"Cannot import {place}: the op {op} is not among those that docs/interop.md lists."
        )
    args, kwargs = list(node.args), dict(node.kwargs)
    schema = node.target._schema.arguments if op != "getitem" else []
    for argument in schema[len(args) :]:
        given = kwargs.pop(argument.name, argument.default_value)
        if not argument.kwarg_only:
            args.append(given)
        elif argument.name not in _OF_THE_RESULT:
            kwargs[argument.name] = given
    try:
        keywords = {key: _argument(given) for key, given in kwargs.items()}
        return Node(node.name, op, _argument(args), keywords, _result(node.meta["val"]), place)
    except TypeError as error:
        raise InputError(f"Cannot import {place}: {error}.") from None


def _place(node: Any) -> str:
    """Names the function that the user called and the innermost module around it, for errors."""
    called = node.meta.get("torch_fn", ("", _name_of(node.target).partition(".")[0]))[1]
    path, kind = [("", ""), *node.meta.get("nn_module_stack", {}).values()][-1]
    is_inner = path.startswith(_PREFIX)
    layer = f"{kind.rpartition('.')[2]} '{path.removeprefix(_PREFIX)}'" if is_inner else "forward"
    return f"{called.rpartition('.')[2]} in {layer}"


def _argument(given: Any) -> Any:
    if isinstance(given, list | tuple):
        return tuple(map(_argument, given))
    if isinstance(given, torch.fx.Node):
        value = given.meta.get("val")
        return _size(value) if isinstance(value, _SIZES | int | float) else Ref(given.name)
    return given if isinstance(given, int | float | str) else None  # a dtype or a device


def _size(value: Any) -> Any:
    return from_sympy(value.node.expr) if isinstance(value, _SIZES) else value


def _result(value: Any) -> Result | Symbol | None:
    if isinstance(value, _SIZES) and isinstance(symbol := _size(value), Symbol):
        return symbol
    return _tensor_result(value) if isinstance(value, torch.Tensor) else None


def _tensor_result(tensor: Any) -> Result:
    return Result(_dtype(tensor.dtype), tuple(map(_size, tensor.shape)))


def _dtype(dtype: Any) -> DType:
    """Returns the NumPy dtype to compute in. Half precision becomes float32, as the weights do."""
    if dtype.is_complex:
        raise TypeError("complex numbers are not supported")
    is_narrow = dtype.is_floating_point and dtype.itemsize < 4
    return np.dtype("float32" if is_narrow else str(dtype).removeprefix("torch."))


def _widened(tensor: Any) -> Any:
    return tensor.float() if tensor.is_floating_point() and tensor.itemsize < 4 else tensor


def _guards(inputs: list[Any]) -> list[Guard]:
    """Returns what tracing assumed about the free sizes, such as a branch that `forward` took."""
    free = [(axis, d) for x in inputs for axis, d in enumerate(x.shape) if isinstance(d, _SIZES)]
    if not free:
        return []
    words = {d.node.expr: sympy.Symbol("length" if axis else "batch_size") for axis, d in free}
    known = set(map(from_sympy, words))
    environment = free[0][1].node.shape_env
    guards = []
    for assumed in dict.fromkeys(environment.replace(g.expr) for g in environment.guards):
        condition = from_sympy(assumed)
        symbols = {part for part in parts_of(condition) if isinstance(part, Symbol)}
        if symbols and symbols <= known:
            guards.append(Guard(condition, str(assumed.xreplace(words))))
    return guards
