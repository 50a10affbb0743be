"""The interface between `train` and an algorithm."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Protocol

from beamfed.features.fitted import Features
from beamfed.federated.computation import Computation
from beamfed.graph import ops, tree
from beamfed.graph.core import Value
from beamfed.graph.frozen import FrozenWeights
from beamfed.privacy.blt import Blt


@dataclass(frozen=True)
class Noising:
    """The privacy settings that an algorithm must apply in each round of a private run."""

    multiplier: float
    expected_cohort: int
    clip: float | None
    blt: Blt | None = None  # If None, each round's noise is independent.


class Scale(NamedTuple):
    """The number of training clients, and the number in one round's cohort."""

    population: int = 1
    cohort: int = 1


@dataclass(frozen=True)
class Program:
    """An algorithm that is bound to data: its first state and its computations."""

    # The first state, with at least the fields "weights" and "round". It holds arrays and is not a
    # computation, so that the weights never enter the plan.
    state: dict[str, Any]
    computations: Mapping[str, Computation]  # "next", "evaluate", "predict" and any others
    clip: str = ""  # The clip, in words. A private run is refused if this is empty.
    frozen: FrozenWeights | None = None  # The weights that are not in the state.
    # The rate of the clients' SGD. Fine-tuning uses it by default.
    client_rate: float | None = None


class Algorithm(Protocol):
    """A training algorithm: a frozen dataclass whose fields become the run's settings."""

    labelled: ClassVar[bool]

    def bind(self, features: Features, seed: int, noising: Noising | None = None) -> Program: ...


def select(condition: Value, chosen: Any, otherwise: Any) -> Any:
    """Returns `chosen` if `condition` holds, and else `otherwise`. Both have one structure."""
    return tree.map_structure(lambda a, b: ops.where(condition, a, b), chosen, otherwise)
