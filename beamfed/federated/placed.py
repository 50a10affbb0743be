"""Traced values with a placement, and the intrinsics that work within one placement."""

from collections.abc import Callable, Iterator
from typing import Any

from beamfed.errors import suggest
from beamfed.federated import nodes
from beamfed.federated.computation import spread
from beamfed.federated.identity import OWN_ID
from beamfed.graph import ops, tracing, tree
from beamfed.graph.core import current_graph
from beamfed.graph.locations import at_user_line
from beamfed.graph.operators import ArrayMethods
from beamfed.graph.ops.loops import Rows
from beamfed.graph.types import (
    CLIENTS,
    SERVER,
    FederatedType,
    Placement,
    SequenceType,
    StructType,
    Type,
)


class Placed(tracing.Composite, ArrayMethods, wraps=FederatedType):
    """A traced value at the server or at the clients.

    A placed structure gives its fields by `.name`, `[key]` and unpacking. Operators work on values
    of one placement, leaf by leaf. A placed sequence has the methods of a sequence, such as
    `count`.

    Any value at the clients has `client_id`, which is each client's id as text. Clients that are
    given as a list are numbered from "0".
    """

    type_signature: FederatedType
    __hash__ = None  # type: ignore[assignment]

    def _members(self) -> tree.Struct:
        whole = self.type_signature
        if not isinstance(whole.member, StructType):
            raise TypeError(at_user_line(f"{whole} is not a structure."))
        leaves = iter(self._outputs)
        return tree.Struct(
            (name, tracing.wrap(FederatedType(t, whole.placement, whole.all_equal), leaves))
            for name, t in whole.member.fields
        )

    def __getitem__(self, key: Any) -> Any:
        if not isinstance(self.type_signature.member, StructType):
            return _where_placed(lambda member, at: member[at], (self, key), {})
        if isinstance(key, slice):
            return tuple(self)[key]
        if isinstance(key, str) and key not in self.type_signature.member.names:
            raise KeyError(self._lacks(key))
        return self._members()[key]

    def __len__(self) -> int:
        return len(self._members())

    def __getattribute__(self, name: str) -> Any:
        # A field takes precedence over a method, so that a field may be named `sum` or `mean`.
        if not name.startswith("_") and name != "type_signature":
            member = self.type_signature.member
            if isinstance(member, StructType) and name in member.names:
                return self._members()[name]
        return super().__getattribute__(name)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "type_signature":
            raise AttributeError(name)
        member = self.type_signature.member
        if name == "client_id" and self.type_signature.placement is CLIENTS:
            return federated_eval(lambda: OWN_ID(), CLIENTS)
        if isinstance(member, SequenceType) and hasattr(Rows, name):
            return lambda *args, **kwargs: _where_placed(getattr(Rows, name), (self, *args), kwargs)
        raise AttributeError(at_user_line(self._lacks(name)))

    def _lacks(self, name: str) -> str:
        member = self.type_signature.member
        known = filter(None, member.names) if isinstance(member, StructType) else ()
        advice = suggest(name, known) or " Work on what it holds with bf.federated_map."
        return f"{self.type_signature} has no '{name}'.{advice}"

    def __iter__(self) -> Iterator[Any]:
        return iter(self._members())

    def __eq__(self, other: object) -> Any:
        return self._compute("equal", self, other)

    def __ne__(self, other: object) -> Any:
        return self._compute("not_equal", self, other)

    def _compute(self, name: str, *args: Any, **kwargs: Any) -> Any:
        structures = [i for i, a in enumerate(args) if _is_structure(a)]

        def compute(*members: Any, **settings: Any) -> Any:
            def on_leaves(*leaves: Any) -> Any:
                own = dict(zip(structures, leaves, strict=True))
                operands = (own.get(i, member) for i, member in enumerate(members))
                return getattr(ops, name)(*operands, **settings)

            nested = [members[i] for i in structures]
            if len({len(member) for member in nested}) > 1:
                kinds = " and ".join(str(args[i].type_signature) for i in structures)
                raise TypeError(at_user_line(f"The structures differ: {kinds}."))
            return tree.map_structure(on_leaves, *nested) if nested else on_leaves()

        return _where_placed(compute, args, kwargs)


def _is_structure(value: Any) -> bool:
    return isinstance(value, Placed) and isinstance(value.type_signature.member, StructType)


def _where_placed(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Maps a function at the placement of its placed arguments, passing it their members."""
    leaves = tree.leaves((args, kwargs))

    def call(members: Any) -> Any:
        remaining = iter(members)
        own = (next(remaining) if isinstance(leaf, Placed) else leaf for leaf in leaves)
        positional, named = tree.unflatten((args, kwargs), own)
        return function(*positional, **named)

    return federated_map(call, [leaf for leaf in leaves if isinstance(leaf, Placed)])


def has_placed(value: Any) -> bool:
    return any(isinstance(leaf, Placed) for leaf in tree.leaves(value))


def federated_zip(value: Any) -> Any:
    """Turns a structure of values of one placement into one placed structure."""
    if isinstance(value, Placed):
        return value
    placed = [leaf.type_signature for leaf in tree.leaves(value) if isinstance(leaf, Placed)]
    if not placed:
        advice = "Place it with bf.federated_value."
        if current_graph() is None:
            advice = "The intrinsics work inside a bf.federated_computation."
        raise TypeError(
            at_user_line(f"Expected a placed value, got {tracing.type_of(value)}. {advice}")
        )
    placement = placed[0].placement
    for other in placed:
        if other.placement is not placement:
            advice = "Bring them together with bf.federated_broadcast, or with an aggregation."
            raise TypeError(
                at_user_line(f"Placements are mixed: {placed[0]} and {other}. {advice}")
            )
    value = tree.map_structure(
        lambda x: x if isinstance(x, Placed) else federated_value(x, placement), value
    )
    whole = FederatedType(
        _member_type(tracing.type_of(value)), placement, all(t.all_equal for t in placed)
    )
    return Placed(whole, tracing.flatten(value))


def _member_type(whole: Type) -> Type:
    if isinstance(whole, StructType):
        return StructType([(n, _member_type(t)) for n, t in whole.fields], whole.container)
    return nodes.member_of(whole)


def placed_at(value: Any, placement: Placement, intrinsic: str) -> Placed:
    zipped: Placed = federated_zip(value)
    if zipped.type_signature.placement is not placement:
        wanted = FederatedType(zipped.type_signature.member, placement)
        raise TypeError(
            at_user_line(f"{intrinsic} takes {wanted}, but got {zipped.type_signature}.")
        )
    return zipped


def federated_map(fn: Callable[..., Any], arg: Any) -> Any:
    """Applies `fn` to a placed value, at the server or at each client.

    Args:
        fn: A tensor computation, or a plain Python function, which is traced here. If it has
            several parameters, the value is unpacked into them.
        arg: A placed value, or a structure of values of one placement, which is zipped first.
    """
    zipped = federated_zip(arg)
    whole = zipped.type_signature
    traced = tracing.trace(lambda member: spread(fn, member), whole.member)
    return _mapped(traced, zipped._outputs, whole.placement)


def federated_eval(fn: Callable[[], Any], placement: Placement) -> Any:
    """Runs a function of no arguments at the server, or at each client."""
    if not callable(fn):
        raise TypeError(at_user_line(f"Expected a function as first argument, got {fn!r}."))
    return _mapped(tracing.trace(fn), (), placement)


def _mapped(traced: tracing.Traced, leaves: tuple[Any, ...], placement: Placement) -> Placed:
    for captured in traced.captures:
        if nodes.placement_of(captured.type):
            advice = "Pass it as an argument, zipped with the others."
            raise TypeError(
                at_user_line(f"A mapped function cannot use the placed {captured.type}. {advice}")
            )
    whole = _placed_type(traced.result, placement)
    results = nodes.MAP(
        *leaves, *traced.captures, function=traced.function, placement=placement.value
    )
    return Placed(whole, results)


def federated_value(value: Any, placement: Placement) -> Any:
    """Places an unplaced value: the same at every client, or at the server."""
    whole = _placed_type(tracing.type_of(value), placement, all_equal=True)
    return Placed(
        whole, [nodes.VALUE(leaf, placement=placement.value) for leaf in tracing.flatten(value)]
    )


def _placed_type(member: Type, placement: Placement, all_equal: bool = False) -> FederatedType:
    try:
        return FederatedType(member, placement, all_equal)
    except TypeError as error:
        raise TypeError(at_user_line(str(error))) from None


def federated_broadcast(value: Any) -> Any:
    """Sends a value from the server to every client."""
    placed = placed_at(value, SERVER, "federated_broadcast")
    whole = FederatedType(placed.type_signature.member, CLIENTS, all_equal=True)
    return Placed(whole, map(nodes.BROADCAST, placed._outputs))
