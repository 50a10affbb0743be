"""Error feedback (Seide et al., 2014; Stich et al., 2018)."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from beamfed.errors import InputError
from beamfed.graph import ops, tree
from beamfed.learning.aggregators import Quantize, TopK
from beamfed.learning.client_parts.chain import (
    ClientPart,
    Rest,
    Setting,
    Taken,
    Turn,
    is_counted,
    with_update,
)
from beamfed.learning.stacking import Aggregator, Tap


@dataclass(frozen=True)
class ErrorFeedback(ClientPart):
    """Keeps at each client the residual: the part of its updates that compression removed."""

    name: ClassVar[str] = "residual"
    title: ClassVar[str] = "error feedback"
    place: ClassVar[int] = 1

    def first(self, setting: Setting) -> Any:
        return tree.map_structure(np.zeros_like, dict(setting.shared))

    def take(self, setting: Setting, turn: Turn, shared: Any, mine: Any, rest: Rest) -> Taken:
        found = rest(turn)
        owed = tree.map_structure(ops.add, mine, found["update"])
        return Taken(
            with_update(found, lambda _, x: ops.where(is_counted(found), x, 0), owed), owed
        )

    def stacked(self, stack: Sequence[Aggregator]) -> Sequence[Aggregator]:
        count = len(list(itertools.takewhile(lambda a: isinstance(a, TopK | Quantize), stack)))
        if not count:
            raise InputError(
                "`error_feedback` makes up for compression, so the aggregators must begin with "
                "`bf.aggregators.top_k` or `bf.aggregators.quantize`."
            )
        return [*stack[:count], Tap(self.name), *stack[count:]]

    def settled(self, mine: Any, taps: Mapping[str, Any]) -> Any:
        return mine - taps[self.name]


def error_feedback() -> ClientPart:
    """Returns a client part that adds to each update what compression removed from earlier ones.

    The aggregators must begin with `bf.aggregators.top_k` or `bf.aggregators.quantize`.
    """
    return ErrorFeedback()
