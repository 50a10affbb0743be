"""Supplies a stage with its clients' states."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from beamfed.federated.rounds import FIRST_CLIENT_STATE
from beamfed.graph.scope import Scope
from beamfed.rounds.engine import EngineKey, cached_engine
from beamfed.runs.client_states import ClientStates
from beamfed.runs.directory import RunDirectory


@dataclass(frozen=True)
class Keeping:
    """Reads each client's stored state, or computes the first state of a client that has none."""

    states: ClientStates
    first: EngineKey  # the computation that gives a new client's state
    seed: int
    # The round to read, for a job such as `evaluate` that is not itself a round of the run.
    fixed_round: int | None = None

    @classmethod
    def of(cls, directory: RunDirectory, seed: int, fixed_round: int | None = None) -> "Keeping":
        load = functools.partial(directory.read_computation, FIRST_CLIENT_STATE)
        return cls(
            directory.clients,
            EngineKey.of(load(), "numpy", f"{directory.path} {directory.run_id}", load),
            seed,
            fixed_round,
        )

    def read(self, number: int, ids: Sequence[str]) -> Iterator[Sequence[Any]]:
        number = number if self.fixed_round is None else self.fixed_round
        for client, kept in zip(ids, self.states.read(number, ids), strict=True):
            if kept is None:
                # The scope is that of round 0, so that the first state does not depend on when the
                # client is first sampled.
                kept = cached_engine(self.first).finish([], [], Scope(self.seed).at(client))
            yield kept
