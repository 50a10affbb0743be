"""Computations: Python functions traced into the graph, with a type signature."""

import functools
import importlib
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias, overload

from beamfed.errors import check_format_version
from beamfed.federated import nodes
from beamfed.federated.contexts import context_stack
from beamfed.graph import encoding, serialization, tracing, tree
from beamfed.graph.core import Output, current_graph
from beamfed.graph.definitions import home_of, is_extension
from beamfed.graph.function import Function
from beamfed.graph.locations import at_user_line
from beamfed.graph.tree import Struct
from beamfed.graph.types import FunctionType, StructType, Type, leaf_types, to_type
from beamfed.protos import graph_pb2
from beamfed.records.tensors import DType

_TypeSpec: TypeAlias = Type | type | DType | Sequence[Any] | Mapping[str, Any]


class Computation:
    """A traced function with a type signature.

    Calling it inside another computation adds its nodes to that computation. Anywhere else, the
    current context runs it.
    """

    def __init__(
        self,
        function: Function,
        type_signature: FunctionType,
        name: str,
        keywords: Sequence[str] = (),
    ) -> None:
        """Wraps a traced function. `keywords` names its parameters, which its type may not do."""
        self.function, self.type_signature, self.name = function, type_signature, name
        self.keywords = tuple(keywords)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        packed = Struct([*((None, value) for value in args), *kwargs.items()])
        if current_graph() is None:
            return context_stack().current.invoke(self, packed)
        leaves = self._traced_leaves(self.bind(packed))
        return tracing.wrap(self.type_signature.result, iter(self.function.inline(*leaves)))

    def bind(self, arguments: Struct) -> Any:
        """Returns a call's arguments as one value of the parameter's type, or None if it has none.

        Several arguments may also be given as one structure.
        """
        parameter = self.type_signature.parameter
        names = [name for name, _ in tree.fields_of(arguments)]
        if parameter is None and not names:
            return None
        if parameter is not None:
            if any(names) and (ordered := tree.align(arguments, self.keywords)) is not None:
                return ordered[0] if len(ordered) == 1 else tuple(ordered)
            if names == [None]:
                return arguments[0]
        if (
            isinstance(parameter, StructType)
            and set(names) <= {None, *parameter.names}
            and tree.align(arguments, parameter.names) is not None
        ):
            return arguments
        wanted = "no arguments" if parameter is None else parameter
        given = ", ".join(name or "_" for name in names)
        raise TypeError(at_user_line(f"{self.name} takes {wanted}, but was called with ({given})."))

    def _traced_leaves(self, argument: Any) -> list[Any]:
        if (parameter := self.type_signature.parameter) is None:
            return []
        return tracing.flatten_as(argument, parameter, f"The argument of {self.name}")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Computation) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())

    def _identity(self) -> tuple[object, ...]:
        return self.function, self.type_signature

    def __repr__(self) -> str:
        return f"<computation {self.name}: {self.type_signature}>"

    def __reduce__(self) -> tuple[Any, ...]:
        # The ops come first, since unpickling one registers it.
        used = {op.definition for op in self.function.walk()}
        extensions = list(filter(is_extension, used))
        homes = sorted({home_of(op) for op in used.difference(extensions)})
        content = encode_computation(self).SerializeToString()
        # Unlike its protobuf form, the signature keeps the user's container classes.
        return _unpickle, (extensions, homes, content, self.type_signature, self.keywords)


def encode_computation(comp: Computation) -> graph_pb2.Computation:
    parameter = comp.type_signature.parameter
    return graph_pb2.Computation(
        format_version=serialization.FORMAT_VERSION,
        function=encoding.encode_function(comp.function),
        parameter=None if parameter is None else encoding.encode_type(parameter),
        result=encoding.encode_type(comp.type_signature.result),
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


def _unpickle(
    _extensions: object,
    homes: Sequence[str],
    content: bytes,
    signature: FunctionType,
    keywords: Sequence[str],
) -> Computation:
    for module in homes:  # Importing them registers the built-in ops that the computation uses.
        importlib.import_module(module)
    decoded = decode_computation(graph_pb2.Computation.FromString(content))
    return Computation(decoded.function, signature, decoded.name, keywords)


class PolymorphicComputation:
    """A function with no declared types, which is traced for the arguments of each use."""

    def __init__(self, function: Callable[..., Any], federated: bool) -> None:
        functools.update_wrapper(self, function)
        self._function, self._federated = function, federated

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if current_graph() is not None:
            return self._function(*args, **kwargs)

        def called(arguments: Any) -> Any:
            return self._function(*arguments[0], **arguments[1])

        called.__name__ = _name_of(self._function)
        return _trace(called, [tracing.type_of((args, kwargs))], self._federated)((args, kwargs))

    @property
    def type_signature(self) -> FunctionType:
        name = _name_of(self._function)
        raise AttributeError(f"{name} has no one type. Give its decorator the parameters' types.")

    def __repr__(self) -> str:
        return f"<computation {_name_of(self._function)}, with no declared types>"


class _Decorator(Protocol):
    @overload
    def __call__(  # type: ignore[overload-overlap]  # a dtype's class is callable too
        self, *types: _TypeSpec
    ) -> Callable[[Callable[..., Any]], Computation]: ...

    @overload
    def __call__(self, function: Callable[..., Any], /) -> Callable[..., Any]: ...

    @overload
    def __call__(self, function: Callable[..., Any], /, *types: Any) -> Computation: ...


def _decorator(function: Callable[..., Any]) -> _Decorator:
    """Declares to a type checker the ways in which the decorator can be called."""
    return function


@_decorator
def tensor_computation(*args: Any) -> Any:
    """Decorates a function of tensors and sequences: `@tensor_computation(np.int32, np.int32)`.

    The arguments are the types of the function's parameters. With no types, the function is traced
    at each use. It can also be called as `tensor_computation(function, *types)`.
    """
    return _decorate(args, federated=False)


@_decorator
def federated_computation(*args: Any) -> Any:
    """Decorates a function of placed values, which it combines with the federated intrinsics.

    It takes the types of the parameters in the same way as `tensor_computation`.
    """
    return _decorate(args, federated=True)


def _decorate(args: tuple[Any, ...], federated: bool) -> Any:
    if not args or not callable(args[0]) or isinstance(args[0], type):
        return lambda function: _decorate((function, *args), federated)
    function, *types = args
    if not types and _parameters(function) != _Parameters((), 0, False):
        return PolymorphicComputation(function, federated)
    return _trace(function, [to_type(spec) for spec in types], federated)


class _Parameters(NamedTuple):
    """The parameters of a Python function that can be given by position."""

    names: tuple[str, ...]
    required: int
    variadic: bool

    def take(self, count: int) -> bool:
        return self.required <= count and (self.variadic or count <= len(self.names))


def _parameters(function: Callable[..., Any]) -> _Parameters:
    if isinstance(function, Computation):
        count = int(function.type_signature.parameter is not None)
        return _Parameters(("argument",) * count, count, False)
    try:
        found = inspect.signature(function).parameters.values()
    except ValueError:
        return _Parameters((), 0, True)
    positional = [p for p in found if p.kind <= p.POSITIONAL_OR_KEYWORD]
    return _Parameters(
        tuple(p.name for p in positional),
        sum(p.default is p.empty for p in positional),
        any(p.kind is p.VAR_POSITIONAL for p in found),
    )


def spread(function: Callable[..., Any], argument: Any) -> Any:
    """Calls a function on one value, which is unpacked if the function needs several."""
    if not callable(function):
        raise TypeError(at_user_line(f"Expected a function as first argument, got {function!r}."))
    wanted = _parameters(function)
    if tree.is_container(argument) and (wanted.variadic or wanted.required > 1):
        items = [item for _, item in tree.fields_of(argument)]
        if wanted.take(len(items)):
            return function(*(tree.align(argument, wanted.names[: len(items)]) or items))
    if not wanted.take(1):
        takes = f"{_name_of(function)} takes ({', '.join(wanted.names)})"
        raise TypeError(at_user_line(f"{takes}, but gets {tracing.type_of(argument)}."))
    return function(argument)


def _name_of(function: Callable[..., Any]) -> str:
    return str(getattr(function, "__name__", getattr(function, "name", "computation")))


def _trace(function: Callable[..., Any], types: list[Type], federated: bool) -> Computation:
    name, wanted = _name_of(function), _parameters(function)
    for leaf in leaf_types(StructType(types)):
        if isinstance(leaf, FunctionType):
            advice = "Call the other computation by its name instead."
            raise TypeError(at_user_line(f"{name} cannot take the function {leaf}. {advice}"))
    keywords = wanted.names[: max(len(types), wanted.required)]
    parameter = types[0] if types else None
    if len(types) == 1:
        body = functools.partial(spread, function)
        traced = tracing.trace(functools.update_wrapper(body, function, updated=()), *types)
    elif wanted.take(len(types)):
        traced = tracing.trace(function, *types)
        labels = keywords if len(keywords) == len(types) else [None] * len(types)
        parameter = StructType(list(zip(labels, types, strict=True))) if types else None
    else:
        takes = f"{name} takes ({', '.join(wanted.names)})"
        raise TypeError(at_user_line(f"{takes}, but has the types {StructType(types)}."))
    signature = FunctionType(parameter, traced.result)
    _check_level(name, signature, traced, federated)
    if traced.captures:
        return _Closure(traced, signature, name, keywords)
    comp = Computation(traced.function, signature, name, keywords)
    comp.__doc__ = function.__doc__
    return comp


def _check_level(
    name: str, signature: FunctionType, traced: tracing.Traced, federated: bool
) -> None:
    function = traced.function
    leaves = (*leaf_types(signature.parameter), *function.result_types)
    placed = [leaf for leaf in leaves if nodes.placement_of(leaf)]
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
    """A computation that uses values of the computation around it, and can be called only there."""

    def __init__(self, traced: tracing.Traced, *details: Any) -> None:
        super().__init__(traced.function, *details)
        self._captures: tuple[Output, ...] = traced.captures

    def bind(self, arguments: Struct) -> Any:
        if current_graph() is None:
            raise TypeError(at_user_line(f"{self.name} uses values of the computation around it."))
        return super().bind(arguments)

    def _traced_leaves(self, argument: Any) -> list[Any]:
        return [*super()._traced_leaves(argument), *self._captures]
