"""One round of a process: `(<S@SERVER,{D}@CLIENTS> -> <S@SERVER,X@SERVER>)`."""

import functools
import re
from typing import TYPE_CHECKING, NamedTuple

from beamfed.federated.computation import Computation
from beamfed.federated.split import split
from beamfed.graph.locations import at_user_line
from beamfed.graph.types import (
    CLIENTS,
    SERVER,
    FederatedType,
    Placement,
    StructType,
    Type,
    is_assignable,
)

if TYPE_CHECKING:
    from beamfed.federated.forms import DistributeAggregateForm, MapReduceForm

_NAME = r"\w+(/\w+)*"


class RoundTypes(NamedTuple):
    state: Type
    data: Type
    output: Type


class Process(NamedTuple):
    """`initialize()` gives the first state, and `next(state, data)` gives (state, output)."""

    initialize: Computation
    next: Computation


def round_types(comp: Computation) -> RoundTypes:
    """Raises `TypeError` unless the computation is a round."""
    if not isinstance(comp, Computation):
        raise TypeError(
            at_user_line(f"A round is a federated computation with declared types, not {comp!r}.")
        )
    parameter, result = comp.type_signature.parameter, comp.type_signature.result
    if (
        isinstance(parameter, StructType)
        and isinstance(result, StructType)
        and len(parameter) == len(result) == 2
    ):
        state, data = member_at(parameter[0], SERVER), member_at(parameter[1], CLIENTS)
        after, output = member_at(result[0], SERVER), member_at(result[1], SERVER)
        if not (state is None or data is None or after is None or output is None) and is_assignable(
            state, after
        ):
            return RoundTypes(state, data, output)
    raise TypeError(
        at_user_line(
            "A round has the type (<S@SERVER,{D}@CLIENTS> -> <S@SERVER,X@SERVER>), "
            f"but {comp.name} has {comp.type_signature}."
        )
    )


def member_at(whole: Type, placement: Placement) -> Type | None:
    """The member of a placed type, or of a structure of them; None if they are not all there."""
    if isinstance(whole, FederatedType):
        return whole.member if whole == FederatedType(whole.member, placement) else None
    if not isinstance(whole, StructType):
        return None
    fields = [(name, member_at(member, placement)) for name, member in whole.fields]
    return (
        None if any(member is None for _, member in fields) else StructType(fields, whole.container)
    )


class FederatedComputation(Computation):
    """A named round, checked to have one broadcast phase and then one aggregation phase."""

    def __init__(self, comp: Computation, *, name: str) -> None:
        round_types(comp)
        if not re.fullmatch(_NAME, name):
            raise ValueError(f'name must match "{_NAME}"')
        split(comp.function)
        super().__init__(comp.function, comp.type_signature, name)
        self.wrapped_computation = comp

    @functools.cached_property
    def map_reduce_form(self) -> "MapReduceForm":
        from beamfed.federated.forms import get_map_reduce_form_for_computation

        return get_map_reduce_form_for_computation(self)

    @functools.cached_property
    def distribute_aggregate_form(self) -> "DistributeAggregateForm":
        from beamfed.federated.forms import get_distribute_aggregate_form_for_computation

        return get_distribute_aggregate_form_for_computation(self)

    def _identity(self) -> tuple[object, ...]:
        return (*super()._identity(), self.name)
