"""One round of a process: `(<S@SERVER,{D}@CLIENTS> -> <S@SERVER,X@SERVER>)`.

If the clients keep a state, the round also takes and returns a `{C}@CLIENTS`, after the server's
state.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from beamfed.federated.computation import Computation, federated_computation, tensor_computation
from beamfed.federated.placed import (
    federated_eval,
    federated_map,
    federated_value,
    has_placed,
    placed_at,
)
from beamfed.graph import tracing
from beamfed.graph.locations import at_user_line, blamed_on
from beamfed.graph.types import (
    CLIENTS,
    SERVER,
    FederatedType,
    Placement,
    StructType,
    TensorType,
    Type,
    is_assignable,
    leaf_types,
    type_at_clients,
)

# In a plan, the name of the computation that gives a client's state before its first round.
FIRST_CLIENT_STATE = "first_client_state"


class RoundTypes(NamedTuple):
    state: Type
    data: Type
    output: Type


class Process(NamedTuple):
    """An iterative process, as a pair of computations.

    `initialize()` returns the first state, and `next(state, data)` returns (state, output).
    """

    initialize: Computation
    next: Computation


class ProcessWithClientState(NamedTuple):
    """A process whose clients each keep a state.

    `next(state, mine, data)` returns (state, mine, output), where `mine` is each client's state.
    """

    initialize: Computation
    next: Computation
    first_client_state: Computation


def process(
    state: Any, *, client_state: Any = None
) -> Callable[[Callable[..., Any]], Callable[[Any], Any]]:
    """Decorates a round, `(state, data) -> (state, output)`, with the state to start from.

    The round needs no declared types. The decorated function takes the type of one client's data
    and returns a `Process`; `bf.run` and `beamfed run` call it with that type.

    Args:
        state: The server's first state, or a function that computes it at the server.
        client_state: Each client's first state, or a function that computes it at the client. The
            round is then `(state, mine, data) -> (state, mine, output)`.
    """

    def decorate(one_round: Callable[..., Any]) -> Callable[[Any], Any]:
        @federated_computation()
        def initialize() -> Any:
            return federated_eval(state if callable(state) else lambda: state, SERVER)

        placed = initialize.type_signature.result
        assert isinstance(placed, FederatedType)
        first = None if client_state is None else first_of_each_client(client_state)

        @functools.wraps(one_round)
        def next_round(*arguments: Any) -> Any:
            new, *rest = results(one_round(*arguments), first)
            return federated_map(lambda found: conformed(found, placed.member), new), *rest

        def make(data: Any) -> Any:
            with blamed_on(one_round):
                traced = federated_computation(next_round, *parameter_types(placed, first, data))
            if first is None:
                return Process(initialize, traced)
            return ProcessWithClientState(initialize, traced, first)

        return make

    return decorate


def first_of_each_client(state: Any) -> Computation:
    """Returns the computation of a client's first state, from a value or a function."""
    first: Computation = tensor_computation()(state if callable(state) else lambda: state)
    check_client_state(first.type_signature.result)
    return first


def check_client_state(state: Type) -> None:
    for leaf in leaf_types(state):
        if not isinstance(leaf, TensorType) or leaf.size is None:
            message = f"A client's state holds tensors of a fixed shape, not {leaf}."
            raise TypeError(at_user_line(message))


def parameter_types(state: Type, first_client_state: Computation | None, data: Any) -> list[Type]:
    """Returns the types of a round's parameters: the state, any client's state, and the data."""
    own = [] if first_client_state is None else [first_client_state.type_signature.result]
    return [state, *map(type_at_clients, [*own, data])]


def traced(function: Callable[..., Any], types: Sequence[Type]) -> Computation:
    """Traces a function of a round's parameters, naming them `state`, `mine` and `data`."""

    def without(state: Any, data: Any) -> Any:
        return function(state, data)

    def with_client_state(state: Any, mine: Any, data: Any) -> Any:
        return function(state, mine, data)

    named = without if len(types) == 2 else with_client_state
    named.__name__ = function.__name__
    computation: Computation = federated_computation(named, *types)
    return computation


def results(found: Any, first_client_state: Computation | None = None) -> tuple[Any, ...]:
    """Checks what a user's round returned, and places each part at the server or the clients."""
    count = len(found) if isinstance(found, tuple | list) else 0
    if first_client_state is None:
        if count != 2:
            raise TypeError(at_user_line("A round returns a pair: the state and an output."))
        return at_server(found[0]), at_server(found[1])
    if count != 3:
        raise TypeError(
            at_user_line(
                "A round with `client_state` returns three values: the server's state, each "
                "client's state and an output."
            )
        )
    wanted, mine = first_client_state.type_signature.result, found[1]
    mine = mine if has_placed(mine) else federated_value(mine, CLIENTS)
    mine = placed_at(mine, CLIENTS, "The second result of a round")
    mine = federated_map(lambda own: conformed(own, wanted, "The client's state"), mine)
    return at_server(found[0]), mine, at_server(found[2])


def conformed(state: Any, wanted: Type, what: str = "The state") -> Any:
    leaves = tracing.flatten_as(state, wanted, f"{what} that a round returns")
    return tracing.wrap(wanted, iter(leaves))


def at_server(value: Any) -> Any:
    if has_placed(value):
        return placed_at(value, SERVER, "The result of a round")
    return federated_value(value, SERVER)


def round_types(comp: Computation, *, allow_client_state: bool = False) -> RoundTypes:
    """Returns a round's types, or raises `TypeError` if the computation is not a round.

    A structure of placed values is accepted wherever a placed structure is.
    """
    if not isinstance(comp, Computation):
        raise TypeError(
            at_user_line(f"A round is a federated computation with declared types, not {comp!r}.")
        )
    if client_state_type(comp) is not None and not allow_client_state:
        raise TypeError(
            at_user_line(
                f"{comp.name} keeps a state at each client, which neither the two forms nor "
                "RunRound can express. Run it with bf.run or bf.Train, or call it with lists."
            )
        )
    placements = SERVER, CLIENTS, SERVER, SERVER
    members = map(member_at, slots(comp), placements)
    found = [member for member in members if member is not None]
    if len(found) != len(placements) or not is_assignable(found[0], found[2]):
        raise not_a_round(comp)
    return RoundTypes(found[0], found[1], found[3])


def slots(comp: Computation) -> list[Type]:
    """Returns the types of the state, data, new state and output, or [] if it has other parts."""
    parameter, result = comp.type_signature.parameter, comp.type_signature.result
    if not (isinstance(parameter, StructType) and isinstance(result, StructType)):
        return []
    if len(parameter) == len(result) == 2 or client_state_type(comp) is not None:
        return [parameter[0], parameter[-1], result[0], result[-1]]
    return []


def client_state_type(comp: Computation) -> Type | None:
    """Returns the type of the state that a round keeps at each client, or None if it keeps none."""
    parameter, result = comp.type_signature.parameter, comp.type_signature.result
    if not (isinstance(parameter, StructType) and isinstance(result, StructType)):
        return None
    if not len(parameter) == len(result) == 3:
        return None
    taken, given = member_at(parameter[1], CLIENTS), member_at(result[1], CLIENTS)
    return (
        taken if taken is not None and given is not None and is_assignable(taken, given) else None
    )


def not_a_round(comp: Computation, advice: str = "") -> TypeError:
    wanted = "A round has the type (<S@SERVER,{D}@CLIENTS> -> <S@SERVER,X@SERVER>)"
    return TypeError(at_user_line(f"{wanted}, but {comp.name} has {comp.type_signature}.{advice}"))


def member_at(whole: Type, placement: Placement) -> Type | None:
    """Returns the member of a placed type, or of a structure of placed types.

    It returns None unless all of them are at `placement`.
    """
    if isinstance(whole, FederatedType):
        return whole.member if whole == FederatedType(whole.member, placement) else None
    if not isinstance(whole, StructType):
        return None
    fields = [(name, member_at(member, placement)) for name, member in whole.fields]
    return (
        None if any(member is None for _, member in fields) else StructType(fields, whole.container)
    )
