"""A named round, which gives access to both of its forms."""

import functools
import re
from typing import Any

from beamfed.federated.computation import Computation
from beamfed.federated.forms import (
    DistributeAggregateForm,
    MapReduceForm,
    get_distribute_aggregate_form_for_computation,
    get_map_reduce_form_for_computation,
)
from beamfed.federated.rounds import not_a_round, round_types, slots
from beamfed.federated.split import split
from beamfed.graph.types import FederatedType

_NAME = r"\w+(/\w+)*"


class FederatedComputation(Computation):
    """A named round, checked to have one broadcast phase and then one aggregation phase.

    Args:
        comp: A computation of the type `(<S@SERVER,{D}@CLIENTS> -> <S@SERVER,X@SERVER>)`.
        name: Words of letters, digits and underscores, separated by slashes, as in `visits/tally`.
    """

    def __init__(self, comp: Computation, *, name: str) -> None:
        round_types(comp)
        if not all(isinstance(slot, FederatedType) for slot in slots(comp)):
            raise not_a_round(comp, " Place each with bf.federated_zip or bf.federated_value.")
        if not re.fullmatch(_NAME, name):
            raise ValueError(f'name must match "{_NAME}"')
        split(comp.function)
        super().__init__(comp.function, comp.type_signature, name, comp.keywords)
        self.wrapped_computation = comp

    @functools.cached_property
    def map_reduce_form(self) -> MapReduceForm:
        """The round as a `MapReduceForm`."""
        return get_map_reduce_form_for_computation(self)

    @functools.cached_property
    def distribute_aggregate_form(self) -> DistributeAggregateForm:
        """The round as a `DistributeAggregateForm`."""
        return get_distribute_aggregate_form_for_computation(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial(FederatedComputation, name=self.name), (self.wrapped_computation,)

    def _identity(self) -> tuple[object, ...]:
        return (*super()._identity(), self.name)
