"""The result of `torch.export` as plain data that needs no PyTorch, and its replay as graph ops."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from beamfed.errors import InputError
from beamfed.graph import ops
from beamfed.graph.core import Output, Value
from beamfed.graph.net import Net
from beamfed.interop.torch.formulas import Applied, Formula, Symbol, evaluate, parts_of
from beamfed.interop.torch.operators import Call, find_rule
from beamfed.records.tensors import Array, DType

SOURCE = "The PyTorch module"
# A tensor with several names is one weight, under its first name. `to_state_dict` sees only the
# weights, so we record each further name as a placeholder weight called "tied:OTHER=FIRST".
TIED = "tied:"
_USUAL_SIZES = range(2, 257)


@dataclass(frozen=True)
class Ref:
    """Stands for an input, a weight, a constant, or the result of a node."""

    name: str


@dataclass(frozen=True)
class Result:
    """The type that PyTorch gives a tensor."""

    dtype: DType
    shape: tuple[Formula, ...]


@dataclass(frozen=True)
class Node:
    name: str
    op: str  # with its overload, as in "add.Tensor"
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    result: Result | Symbol | None  # None for several tensors
    place: str  # the op and its module, for messages


@dataclass(frozen=True)
class Guard:
    """A condition on sizes. The module was traced only for the sizes at which it holds."""

    condition: Formula
    text: str


@dataclass(frozen=True)
class Program:
    inputs: Mapping[str, Result]
    weights: Mapping[str, str]  # the name in the state_dict, by the name in the program
    constants: Mapping[str, Array]
    nodes: Sequence[Node]
    output: Ref
    updates: Mapping[str, Ref]  # the new values of buffers, by their names in the state_dict
    guards: Sequence[Guard]

    def run(self, net: Net, weights: Mapping[str, Value], inputs: Sequence[Value]) -> Value:
        symbols: dict[Symbol, Value] = {}
        values = {**self.constants, **{own: weights[name] for own, name in self.weights.items()}}
        for (name, wanted), x in zip(self.inputs.items(), inputs, strict=True):
            values[name] = _conformed(x, wanted, symbols)
        first = next(iter(self.inputs))
        values[first] = self._guarded(values[first], symbols)

        def resolve(argument: Any) -> Any:
            if isinstance(argument, Ref):
                return values[argument.name]
            if isinstance(argument, tuple):
                return list(map(resolve, argument))
            is_formula = isinstance(argument, Symbol | Applied)
            return evaluate(argument, symbols) if is_formula else argument

        for node in self.nodes:
            rule = find_rule(node.op)
            assert rule is not None
            with blaming(node.place):
                dtype, shape = (getattr(node.result, key, ()) for key in ("dtype", "shape"))
                call = Call(net, dtype, lambda shape=shape: resolve(shape))  # type: ignore[misc]
                keywords = {key: resolve(given) for key, given in node.kwargs.items()}
                found = rule(call, *resolve(node.args), **keywords)
                if isinstance(node.result, Result):
                    found = _conformed(found, node.result, symbols)
                elif isinstance(node.result, Symbol):
                    symbols[node.result] = found
            values[node.name] = found
        if net.training:
            for name, new in self.updates.items():
                net.update(name, resolve(new))
        return resolve(self.output)

    def check_batch_sizes(self) -> None:
        """Raises an error before training if `forward` branches on a usual batch size."""
        batch = next(iter(self.inputs.values())).shape[0]
        assert isinstance(batch, Symbol)
        for guard in self.guards:
            is_of_batch = {p for p in parts_of(guard.condition) if isinstance(p, Symbol)} == {batch}
            if is_of_batch and not all(evaluate(guard.condition, {batch: n}) for n in _USUAL_SIZES):
                raise InputError(
                    f"{SOURCE} must treat all batch sizes alike, and its forward takes another "
                    f"path unless {guard.text}. Rewrite that part."
                )

    def _guarded(self, x: Value, symbols: Mapping[Symbol, Value]) -> Value:
        # PyTorch assumes that a free size is at least 2. We take the same path when it is 1.
        sizes = {
            symbol: ops.maximum(size, 2) if isinstance(size, Output) else max(size, 2)
            for symbol, size in symbols.items()
        }
        for guard in self.guards:
            holds = evaluate(guard.condition, sizes)
            message = f"{SOURCE} was traced only for inputs where {guard.text}."
            if isinstance(holds, Output):
                x = ops.check(x, holds, message)
            elif not holds:
                raise InputError(message)
        return x


def _conformed(x: Value, wanted: Result, symbols: dict[Symbol, Value]) -> Value:
    """Returns `x` with the dtype and the known dimensions that PyTorch gives it.

    Any symbol in the wanted shape that is new is added to `symbols`.
    """
    x = ops.cast(x, wanted.dtype)
    if x.ndim != len(wanted.shape):
        raise ValueError(f"it gives {x.ndim} axes here, and {len(wanted.shape)} in PyTorch")
    for axis, dim in enumerate(wanted.shape):
        if isinstance(dim, Symbol) and dim not in symbols:
            symbols[dim] = ops.size(x, axis)
    known = [symbols[dim] if isinstance(dim, Symbol) else dim for dim in wanted.shape]
    pairs = list(zip(x.shape, known, strict=True))
    if any(own is None and isinstance(dim, int) for own, dim in pairs):
        return ops.reshape(x, [dim if isinstance(dim, int) else None for _, dim in pairs])
    return x


@contextlib.contextmanager
def blaming(place: str) -> Iterator[None]:
    try:
        yield
    except (IndexError, TypeError, ValueError) as error:
        reason = str(error).partition("\n")[0].rstrip(".")
        raise InputError(f"Cannot import {place}: {reason}.") from None
