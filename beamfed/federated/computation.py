"""Computations: Python functions traced into the graph, with a type signature."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from beamfed.errors import check_format_version
from beamfed.federated import nodes
from beamfed.federated.contexts import context_stack
from beamfed.graph import serialization, tracing, tree
from beamfed.graph.core import Output, current_graph
from beamfed.graph.function import Function
from beamfed.graph.locations import at_user_line
from beamfed.graph.tree import Struct
from beamfed.graph.types import FunctionType, StructType, Type, leaf_types, to_type
from beamfed.protos import graph_pb2


class Computation:
    """Inside another computation, a call adds its nodes there. Elsewhere the context runs it."""

    def __init__(self, function: Function, type_signature: FunctionType, name: str) -> None:
        self.function, self.type_signature, self.name = function, type_signature, name

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        packed = Struct([*((None, value) for value in args), *kwargs.items()])
        if current_graph() is None:
            return context_stack().current.invoke(self, packed)
        leaves = self.bind(packed, self._traced_leaves)
        return tracing.wrap(self.type_signature.result, iter(self.function.inline(*leaves)))

    def bind(self, arguments: Struct, convert: Callable[[Any, Type], list[Any]]) -> list[Any]:
        """The leaves of a call's arguments. Several arguments may also come as one structure."""
        parameter, fields = self.type_signature.parameter, tree.fields_of(arguments)
        if parameter is None:
            if fields:
                raise TypeError(at_user_line(f"{self.name} takes no arguments."))
            return []
        is_struct = isinstance(parameter, StructType)
        if len(fields) == 1 and not (is_struct and fields[0][0] in getattr(parameter, "names", ())):
            return convert(fields[0][1], parameter)
        if not isinstance(parameter, StructType) or tree.align(arguments, parameter.names) is None:
            given = ", ".join(name or "_" for name, _ in fields)
            raise TypeError(
                at_user_line(f"{self.name} takes {parameter}, not the arguments ({given}).")
            )
        return convert(arguments, parameter)

    def _traced_leaves(self, value: Any, expected: Type) -> list[Any]:
        return tracing.flatten_as(value, expected, f"The argument of {self.name}")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Computation) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())

    def _identity(self) -> tuple[object, ...]:
        return self.function, self.type_signature

    def __repr__(self) -> str:
        return f"<computation {self.name}: {self.type_signature}>"

    def __reduce__(self) -> tuple[Any, ...]:
        from beamfed.graph.registry import is_extension

        # The ops come first, since unpickling one registers it.
        extensions = {op.definition for op in self.function.walk() if is_extension(op.definition)}
        return _unpickle, (list(extensions), encode_computation(self).SerializeToString())


def encode_computation(comp: Computation) -> graph_pb2.Computation:
    parameter = comp.type_signature.parameter
    return graph_pb2.Computation(
        format_version=serialization.FORMAT_VERSION,
        function=serialization.encode_function(comp.function),
        parameter=None if parameter is None else serialization.encode_type(parameter),
        result=serialization.encode_type(comp.type_signature.result),
        name=comp.name,
    )


def decode_computation(
    message: graph_pb2.Computation, what: str = "The computation"
) -> Computation:
    check_format_version(what, message.format_version, serialization.FORMAT_VERSION)
    with serialization.refusing_damage(what):
        parameter = (
            serialization.decode_type(message.parameter) if message.HasField("parameter") else None
        )
        signature = FunctionType(parameter, serialization.decode_type(message.result))
        return Computation(serialization.decode_function(message.function), signature, message.name)


def _unpickle(_extensions: object, content: bytes) -> Computation:
    return decode_computation(graph_pb2.Computation.FromString(content))


class PolymorphicComputation:
    """A function with no declared types, which is traced for the arguments of each use."""

    def __init__(self, function: Callable[..., Any], federated: bool) -> None:
        functools.update_wrapper(self, function)
        self._function, self._federated = function, federated

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if current_graph() is not None:
            return self._function(*args, **kwargs)
        bound = inspect.signature(self._function).bind(*args, **kwargs).args
        types = [tracing.type_of(value) for value in bound]
        return _trace(self._function, types, self._federated)(*bound)


def tensor_computation(*args: Any) -> Any:
    """Decorates a function of tensors and sequences: `@tensor_computation(np.int32, np.int32)`.

    With no types, it is traced at each use. The function may also come first, before its types.
    """
    return _decorate(args, federated=False)


def federated_computation(*args: Any) -> Any:
    """Decorates a function of placed values, which it handles with the intrinsics."""
    return _decorate(args, federated=True)


def _decorate(args: tuple[Any, ...], federated: bool) -> Any:
    if not args or not callable(args[0]) or isinstance(args[0], type):
        return lambda function: _decorate((function, *args), federated)
    function, *types = args
    if not types and required_parameters(function) != []:
        return PolymorphicComputation(function, federated)
    return _trace(function, [to_type(spec) for spec in types], federated)


def required_parameters(function: Callable[..., Any]) -> list[str] | None:
    """The names of the positional parameters with no default; None if there can be any number."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:
        return None
    if any(p.kind is p.VAR_POSITIONAL for p in parameters):
        return None
    return [
        p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD and p.default is p.empty
    ]


def spread(function: Callable[..., Any], argument: Any) -> Any:
    """Calls a function on one value, which is unpacked if the function has several parameters."""
    names = None if isinstance(function, Computation) else required_parameters(function)
    variadic = names is None and not isinstance(function, Computation)
    if tree.is_container(argument) and (variadic or len(names or ()) > 1):
        by_name = tree.align(argument, names or ())
        items = by_name or [item for _, item in tree.fields_of(argument)]
        if names is None or len(items) == len(names):
            return function(*items)
    if len(names or ()) > 1:
        found = tracing.type_of(argument)
        raise TypeError(
            at_user_line(f"The function takes ({', '.join(names or ())}), but gets {found}.")
        )
    return function(argument)


def _trace(function: Callable[..., Any], types: list[Type], federated: bool) -> Computation:
    name = getattr(function, "__name__", "computation")
    names = required_parameters(function)
    parameter: Type | None = types[0] if types else None
    if len(types) == 1:
        traced = tracing.trace(lambda value: spread(function, value), *types)
    else:
        if names is not None and len(names) > len(types):
            raise TypeError(
                at_user_line(f"{name} has {len(names)} parameters and {len(types)} types.")
            )
        traced = tracing.trace(function, *types)
        labels = names if names is not None and len(names) == len(types) else [None] * len(types)
        parameter = StructType(list(zip(labels, types, strict=True))) if types else None
    signature = FunctionType(parameter, traced.result)
    _check_level(name, signature, traced, federated)
    if traced.captures:
        return _Closure(traced, signature, name)
    return Computation(traced.function, signature, name)


def _check_level(
    name: str, signature: FunctionType, traced: tracing.Traced, federated: bool
) -> None:
    function = traced.function
    placed = [
        t
        for t in (*leaf_types(signature.parameter), *function.result_types)
        if nodes.placement_of(t)
    ]
    if placed and not federated:
        advice = "Use bf.federated_computation, or apply it with bf.federated_map."
        raise TypeError(
            at_user_line(f"{name} is a tensor computation, and cannot handle {placed[0]}. {advice}")
        )
    if federated and any(op.definition.scoped and not op.inputs for op in function.operations):
        advice = "Call it inside bf.federated_map or bf.federated_eval."
        raise TypeError(
            at_user_line(f"{name} takes a random key, which needs a placement. {advice}")
        )


class _Closure(Computation):
    """A computation defined inside another, whose values it uses. It can be called only there."""

    def __init__(self, traced: tracing.Traced, signature: FunctionType, name: str) -> None:
        super().__init__(traced.function, signature, name)
        self._captures: tuple[Output, ...] = traced.captures

    def bind(self, arguments: Struct, convert: Callable[[Any, Type], list[Any]]) -> list[Any]:
        if current_graph() is None:
            raise TypeError(at_user_line(f"{self.name} uses values of the computation around it."))
        return [*super().bind(arguments, convert), *self._captures]
