"""Rounds that several tests share."""

import numpy as np

import beamfed as bf

STATE, TEXTS = bf.type_at_server(np.int32), bf.type_at_clients(bf.SequenceType(np.str_))


@bf.tensor_computation(np.int32, np.int32)
def add(x, y):
    return x + y


@bf.federated_computation(STATE, TEXTS)
def tally(total, data):
    count = bf.tensor_computation(lambda rows: rows.reduce(0, lambda n, _: n + 1))
    sizes = bf.federated_map(count, data)
    return bf.federated_map(add, (total, bf.federated_sum(sizes))), bf.federated_value(
        (), bf.SERVER
    )


@bf.federated_computation(STATE, TEXTS)
def count_clients(total, data):
    ones = bf.federated_value(1, bf.CLIENTS)
    return total + bf.federated_sum(ones), bf.federated_value((), bf.SERVER)


@bf.federated_computation(STATE, bf.type_at_clients(bf.SequenceType(np.int32)))
def modular(modulus, data):
    """An aggregation whose parameter comes from the state."""
    return modulus + 1, bf.federated_secure_modular_sum(bf.sequence_sum(data), modulus)


def rebuilt(comp):
    wrapped = bf.FederatedComputation(comp, name="round")
    return [
        bf.forms.get_computation_for_map_reduce_form(wrapped.map_reduce_form),
        bf.forms.get_computation_for_distribute_aggregate_form(wrapped.distribute_aggregate_form),
    ]
