"""The table of ops. Each op has one definition: a signature, a type rule, a kernel, a gradient."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import numpy as np

from beamfed.errors import suggest
from beamfed.graph.arrays import as_array, may_change
from beamfed.graph.locations import at_user_line
from beamfed.graph.types import ShapeError, TensorType, Type, shape_fits
from beamfed.records.tensors import Array, canonical_dtype

REQUIRED = inspect.Parameter.empty
OPS: dict[str, "OpDef"] = {}
# These built-in ops are registered only when their modules are imported. Their names are reserved,
# so that a user's op cannot take one of them first.
RESERVED = {
    "AddProduct",
    "ByteWindows",
    "ClientId",
    "OwnId",
    "CompactTable",
    "FederatedAggregate",
    "FederatedBroadcast",
    "FederatedMap",
    "FederatedValue",
    "FloatBits",
    "ForEachClient",
    "Frozen",
    "LastBytes",
    "ListedNames",
    "Require",
    "SecretNormal",
    "SecretSeal",
    "SecretUniform",
    "SecretUnseal",
    "SplitWords",
    "SumByKey",
    "WordCounts",
}


class Constant(TensorType):
    """The type that a type rule is given for an input whose value is known. It holds that value."""

    value: Array

    def __init__(self, value: Array) -> None:
        super().__init__(value.dtype, value.shape)
        object.__setattr__(self, "value", value)


@dataclass(frozen=True)
class Argument:
    """One named input or output in an op's signature."""

    name: str
    is_list: bool
    # A static input must be a constant. The node stores its value as the attribute of the same
    # name.
    is_static: bool


@dataclass(frozen=True, eq=False, repr=False)
class OpDef:
    """The definition of an op. `registry.register_op` describes the fields."""

    name: str
    inputs: tuple[Argument, ...]
    outputs: tuple[Argument, ...]
    defaults: Mapping[str, Any]
    type_rule: Callable[..., Any]
    kernel: Callable[..., Any] | None
    gradient: Callable[..., Any] | None
    memory: Literal["new", "shared"]
    reuses: tuple[int, ...]
    scoped: bool

    @property
    def has_many_outputs(self) -> bool:
        return len(self.outputs) != 1 or self.outputs[0].is_list

    def __repr__(self) -> str:
        return f"<op {self.name}>"

    def __reduce__(self) -> tuple[Any, ...]:
        # Unpickling registers the op, which is how a user's op reaches the workers.
        fields = {f.name: getattr(self, f.name) for f in dataclasses.fields(self)}
        return _restore, (type(self), fields)

    def complete(self, attrs: Mapping[str, Any]) -> dict[str, Any]:
        """Returns all of the op's attributes, with defaults filled in, in their stored form."""
        if unknown := attrs.keys() - self.defaults.keys():
            name = min(unknown)
            raise ValueError(
                f"{self.name} has no attribute '{name}'.{suggest(name, self.defaults)}"
            )
        merged = {**self.defaults, **attrs}
        for name, value in merged.items():
            if value is REQUIRED:
                raise ValueError(f"{self.name} needs the attribute '{name}'.")
        return {name: _stored(name, value) for name, value in merged.items()}

    def infer(self, types: Sequence[Type], attrs: Mapping[str, Any]) -> list[Type]:
        """Returns the output types. An error names the op, its inputs and the user's line."""
        plain = [a.name for a in self.inputs if not a.is_list and not a.is_static]
        try:
            if len(types) < len(plain) or (
                len(types) > len(plain) and not any(a.is_list for a in self.inputs)
            ):
                raise ValueError(f"it takes the inputs ({', '.join(plain)})")
            found = self.type_rule(*types, **attrs)
        except (TypeError, ValueError, IndexError) as error:
            message = f"{self.name}({', '.join(map(str, types))}): {error}"
            raise type(error)(at_user_line(message)) from None
        results = found if self.has_many_outputs else [found]
        if not isinstance(results, Sequence) or not all(isinstance(t, Type) for t in results):
            raise TypeError(f"{self.name}'s type rule must give a bf.TensorType for each output.")
        return [TensorType(t.dtype, t.shape) if isinstance(t, Constant) else t for t in results]


Definition = TypeVar("Definition", bound=OpDef)


def define(
    kind: type[Definition],
    name: str,
    signature: str,
    *,
    type_rule: Callable[..., Any],
    kernel: Callable[..., Any] | None,
    gradient: Callable[..., Any] | None = None,
    memory: Literal["new", "shared"] = "shared",
    reuses: tuple[int, ...] = (),
    scoped: bool = False,
) -> Definition:
    """Adds an op to the table. `registry.register_op` describes the arguments."""
    left, _, right = signature.partition("->")
    parameters = inspect.signature(type_rule).parameters.values()
    defaults = {p.name: p.default for p in parameters if p.kind is p.KEYWORD_ONLY}
    inputs, outputs = _arguments(left), _arguments(right)
    op = kind(name, inputs, outputs, defaults, type_rule, kernel, gradient, memory, reuses, scoped)
    is_reserved = name in RESERVED and is_extension(op)
    if is_reserved or (name in OPS and not is_extension(OPS[name])):
        raise ValueError(f"There is a built-in op named {name}. Choose another name.")
    if kernel is not None and is_extension(op):
        op = dataclasses.replace(op, kernel=_held_to_type_rule(op, kernel))
    OPS[name] = op
    return op


def _held_to_type_rule(op: OpDef, kernel: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a user's kernel, so that its results get the dtypes that the type rule declares.

    The wrapper raises an error if a result does not have the declared shape.
    """
    # The closure must not hold `op`, because unpickling it would register the unwrapped kernel.
    name, type_rule, many = op.name, op.type_rule, op.has_many_outputs

    def checked(*inputs: Any, **attrs: Any) -> Any:
        found = kernel(*inputs, **attrs)
        attrs.pop("out", None)
        declared = type_rule(*(Constant(np.asarray(x)) for x in inputs), **attrs)
        results = []
        pairs = zip(found, declared, strict=True) if many else [(found, declared)]
        for result, kind in pairs:
            results.append(as_array(result, kind.dtype))
            if not shape_fits(kind.shape, results[-1].shape):
                given = TensorType(kind.dtype, results[-1].shape)
                raise ShapeError(f"{name}'s kernel gave {given}, and its type rule says {kind}")
        return results if many else results[0]

    vars(checked)["__wrapped__"] = kernel  # so that `inspect.getsource` gives the user's code
    return checked


def find_op(name: str) -> OpDef:
    if name not in OPS:
        raise ValueError(
            f"There is no op named {name!r}.{suggest(name, OPS)} "
            "If it is your own, import the module that registers it first."
        )
    return OPS[name]


def is_extension(op: OpDef) -> bool:
    """Returns whether this is a user's op, which another process must be sent or must import."""
    return home_of(op).partition(".")[0] != __name__.partition(".")[0]


def home_of(op: OpDef) -> str:
    """Returns the name of the module that defines the op's type rule."""
    return str(getattr(op.type_rule, "__module__", ""))


def _restore(kind: type[OpDef], fields: dict[str, Any]) -> OpDef:
    return OPS.setdefault(fields["name"], kind(**fields))


def _arguments(text: str) -> tuple[Argument, ...]:
    words = text.replace(",", " ").split()
    return tuple(Argument(w.strip("@*"), w.endswith("*"), w.startswith("@")) for w in words)


def _stored(name: str, value: Any) -> Any:
    """Returns an attribute in its stored form: a read-only array, a dtype, a tuple or a scalar."""
    if name != "value" and isinstance(value, np.ndarray) and not value.ndim:
        # An op on constants gives a scalar as an array, and that scalar may be used as an axis.
        return value.item()
    if name == "value" or isinstance(value, np.ndarray):
        array = as_array(value)
        if may_change(array):
            array = array.copy()
            array.flags.writeable = False
        return array
    if isinstance(value, type | np.dtype) or (name == "dtype" and value is not None):
        return canonical_dtype(value)
    if isinstance(value, list | tuple | range):
        return tuple(_stored("", item) for item in value)
    return value.item() if isinstance(value, np.generic) else value
