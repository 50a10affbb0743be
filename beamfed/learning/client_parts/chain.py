"""The interface of client parts, and how a chain of them runs.

A turn is one client's training in one round. Each part may change the turn, calls the rest of the
chain to carry it out, and may then change the result. A part may keep a state at the server, which
its methods call `shared`, and a state at each client, which they call `mine`.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple, TypeAlias

from beamfed.errors import InputError
from beamfed.federated import rounds
from beamfed.federated.aggregations import federated_max, federated_sum
from beamfed.federated.placed import federated_broadcast, federated_map, federated_zip
from beamfed.graph import tree
from beamfed.graph.core import Value
from beamfed.graph.ops.loops import Rows
from beamfed.graph.types import leaf_types
from beamfed.learning.algorithm import Scale
from beamfed.learning.local import GradientStep, LocalTraining, Penalty
from beamfed.learning.stacking import Aggregator, Uploads
from beamfed.learning.task import Task, Weights

_STATE = "client_parts"  # The field of the server's state that holds the parts' states.


@dataclass(frozen=True)
class Setting:
    """The facts of a run that a part may need."""

    task: Task
    shared: Weights  # The initial values of the weights that the server trains.
    scale: Scale
    seed: int


@dataclass(frozen=True)
class Turn:
    """One client's training in one round."""

    local: LocalTraining
    weights: Weights
    finished: Value  # The number of rounds before this one.
    rows: Rows
    client: Value  # The client's id.

    @property
    def step(self) -> GradientStep:
        assert isinstance(self.local.step, GradientStep)
        return self.local.step

    def with_step(self, **changes: Any) -> "Turn":
        return replace(self, local=replace(self.local, step=replace(self.step, **changes)))

    def with_penalty(self, added: Penalty) -> "Turn":
        if (given := self.step.penalty) is None:
            return self.with_step(penalty=added)
        return self.with_step(penalty=lambda own, start: given(own, start) + added(own, start))


@dataclass(frozen=True)
class Taken:
    """What one part returns from a turn."""

    found: Mapping[str, Any]  # The client's result, in the form that `LocalTraining` returns.
    mine: Any = ()  # The part's next state at this client.
    # The server gets the sums and the maxima of these values over the cohort.
    sums: Mapping[str, Any] = field(default_factory=dict)
    maxima: Mapping[str, Any] = field(default_factory=dict)


Rest: TypeAlias = Callable[[Turn], Mapping[str, Any]]


class ClientPart:
    """The base class of client parts. A subclass defines `take`, and any other hook it needs."""

    name: ClassVar[str]  # Its key in the states. A chain has at most one part of each name.
    title: ClassVar[str]  # What error messages call it.
    place: ClassVar[int]  # Parts with a lower place come first in the chain.
    not_private: ClassVar[str] = ""  # Why it would void a private run's epsilon, if it would.
    counts_clients_equally: ClassVar[bool] = False
    needs_plain_steps: ClassVar[bool] = False  # If true, the default rate is not damped.

    def stays(self, task: Task) -> Sequence[str]:
        """Returns the names of the weights that never leave a client."""
        return ()

    def init(self, setting: Setting) -> Any:
        """Returns the part's first state at the server. Each round broadcasts that state."""
        return ()

    def first(self, setting: Setting) -> Any:
        """Returns the part's first state at each client."""
        return ()

    def take(self, setting: Setting, turn: Turn, shared: Any, mine: Any, rest: Rest) -> Taken:
        """Takes one client's turn. `rest(turn)` runs the later parts and the training itself."""
        raise NotImplementedError

    def update(
        self, setting: Setting, shared: Any, totals: Any, weights: Weights
    ) -> tuple[Any, dict[str, Value]]:
        """Returns the part's next state at the server, and its metrics.

        `totals` has the cohort's `sums` and `maxima`. `weights` are the weights before the round.
        """
        return shared, {}

    def stacked(self, stack: Sequence[Aggregator]) -> Sequence[Aggregator]:
        """Returns the stack of aggregators, with any that this part needs added."""
        return stack

    def sent(self, uploads: Uploads, found: Any) -> Uploads:
        """Returns the uploads, with whatever this part adds to them."""
        return uploads

    def settled(self, mine: Any, taps: Mapping[str, Any]) -> Any:
        """Returns the part's final state at the clients, once the aggregators have run."""
        return mine


class Trained(NamedTuple):
    """The results of the cohort's turns, at the clients."""

    found: Any  # In the form that `LocalTraining` returns.
    # Each of these has an entry for each part's name. They are None if there are no parts.
    mine: Any = None
    sums: Any = None
    maxima: Any = None


class Chain:
    """Runs an algorithm's client parts in its round. An empty chain adds nothing to the plan."""

    def __init__(self, parts: Sequence[ClientPart], setting: Setting) -> None:
        self._parts, self._setting = parts, setting
        self.state = {_STATE: {part.name: part.init(setting) for part in parts}} if parts else {}
        kept = {p.name: first for p in parts if tree.leaves(first := p.first(setting))}
        self._keeping = [part for part in parts if part.name in kept]
        self.first_client_state = rounds.first_of_each_client(kept) if kept else None

    def train(self, local: LocalTraining, state: Any, *at_clients: Any) -> Trained:
        """Runs each client's turn. `at_clients` is (data,), or (client states, data)."""
        sent, data = federated_broadcast((state.weights, state.round)), at_clients[-1]
        if not self._parts:
            return Trained(federated_map(local, (*sent, data)))

        def at_client(shared: Any, start: Any, client: Value, *own: Any) -> Any:
            taken: dict[str, Taken] = {}

            def run(parts: Sequence[ClientPart], turn: Turn) -> Mapping[str, Any]:
                if not parts:
                    return turn.local(turn.weights, turn.finished, turn.rows)
                part, rest = parts[0], functools.partial(run, parts[1:])
                mine = own[0][part.name] if part in self._keeping else ()
                taken[part.name] = part.take(self._setting, turn, shared[part.name], mine, rest)
                return taken[part.name].found

            return (
                dict(run(self._parts, Turn(local, start[0], start[1], own[-1], client))),
                {part.name: taken[part.name].mine for part in self._keeping},
                {part.name: dict(taken[part.name].sums) for part in self._parts},
                {part.name: dict(taken[part.name].maxima) for part in self._parts},
            )

        arguments = federated_broadcast(state[_STATE]), sent, data.client_id, *at_clients
        return Trained(*federated_map(at_client, arguments))

    def sent(self, uploads: Uploads, found: Any) -> Uploads:
        for part in self._parts:
            uploads = part.sent(uploads, found)
        return uploads

    def finish(
        self, trained: Trained, before: Any, after: Any, taps: Mapping[str, Any]
    ) -> tuple[Any, ...]:
        """Returns the server's next state, the clients' states if they keep any, and metrics."""
        if not self._parts:
            return after, {}

        def at_server(before: Any, after: Any, sums: Any, maxima: Any) -> Any:
            shared, metrics = {}, dict[str, Value]()
            for part in self._parts:
                name, totals = part.name, {**sums[part.name], **maxima[part.name]}
                shared[name], own = part.update(
                    self._setting, before[_STATE][name], totals, before["weights"]
                )
                metrics |= own
            return {**after, _STATE: shared}, metrics

        totals = _total(federated_sum, trained.sums), _total(federated_max, trained.maxima)
        state, metrics = federated_map(at_server, (before, after, *totals))
        mine = {part.name: part.settled(trained.mine[part.name], taps) for part in self._keeping}
        named = {name: metrics[name] for name in metrics.type_signature.member.names}
        return state, *([federated_zip(mine)] if mine else []), named


def _total(aggregation: Callable[[Any], Any], values: Any) -> Any:
    """Aggregates the parts' values, and skips the aggregation if they hold no tensors."""
    if leaf_types(values.type_signature.member):
        return aggregation(values)
    return {name: {} for name in values.type_signature.member.names}


def checked_chain(parts: Sequence[Any]) -> tuple[ClientPart, ...]:
    """Returns the parts in the order in which they run, and refuses two of the same name."""
    seen: dict[str, ClientPart] = {}
    for part in parts:
        if not isinstance(part, ClientPart):
            raise InputError(f"`client_parts` takes parts from bf.client_parts, not {part!r}.")
        if (other := seen.setdefault(part.name, part)) is not part:
            raise InputError(f"A run cannot have both {other.title} and {part.title}. Choose one.")
    return tuple(sorted(parts, key=lambda part: part.place))


def is_counted(found: Mapping[str, Any]) -> Value:
    """Returns whether the client reported an update."""
    return found["examples"] > 0


def with_update(found: Mapping[str, Any], change: Callable[..., Value], *others: Any) -> Any:
    """Returns `found` with `change` applied to each tensor of its update.

    `change` also gets the matching tensor of each structure in `others`.
    """
    return {**found, "update": tree.map_structure(change, found["update"], *others)}
