"""The two forms of a round, and the functions that convert them to and from a computation."""

from beamfed.federated.forms import (
    DistributeAggregateForm,
    MapReduceForm,
    get_computation_for_distribute_aggregate_form,
    get_computation_for_map_reduce_form,
    get_distribute_aggregate_form_for_computation,
    get_map_reduce_form_for_computation,
)

__all__ = [
    "DistributeAggregateForm",
    "MapReduceForm",
    "get_computation_for_distribute_aggregate_form",
    "get_computation_for_map_reduce_form",
    "get_distribute_aggregate_form_for_computation",
    "get_map_reduce_form_for_computation",
]
