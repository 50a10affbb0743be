"""Every op's cases, computed for several clients at once, equal those computed one by one."""

import itertools

import numpy as np
import pytest

from beamfed.backends import compile_function
from beamfed.backends.batching import NotBatchableError, batch_function
from beamfed.backends.passes import simplify
from tests.graph import checks
from tests.graph.op_cases import CASES

CLIENTS = 3
# Clients are computed one by one if their work has any of these.
NEVER = ("Conv2D", "Depthwise", "MaxPool", "AvgPool", "FlatNonZero", "Unique", "SearchSorted")
NEVER += ("SparseToDense",)
# These batch unless a size or a bound is a client's own, or the axis is not the first.
SOMETIMES = {"BroadcastTo", "GatherV2", "PadV2", "RandomBits", "Range", "Reshape", "ScatterAdd"}


def variant(x, client):
    """Another client's input: other floats, and the same indices in another order."""
    if x.dtype.kind == "f":
        return np.asarray(x * x.dtype.type(1 + client / 8))
    return np.roll(x, client, 0) if x.ndim else x


def assert_batches(function, inputs, flags):
    rows = [
        [variant(x, client) if own else x for x, own in zip(inputs, flags, strict=True)]
        for client in range(CLIENTS)
    ]
    try:
        batched = batch_function(simplify(function), flags)
    except NotBatchableError:
        assert any(op.type.startswith(NEVER) or op.type in SOMETIMES for op in function.walk())
        return False
    columns = zip(zip(*rows, strict=True), flags, strict=True)
    arguments = [np.stack(column) if own else column[0] for column, own in columns]
    found = compile_function(batched)(np.int32(CLIENTS), *arguments)
    for client, row in enumerate(rows):
        checks.assert_all_same([result[client, ...] for result in found], function(*row))
    return True


def assert_batches_any_inputs(case):
    function = case.trace("open batch")
    if case.smooth and checks.floats(case.inputs):
        function = checks.with_gradient(function, checks.weights_for(case.results()))
    choices = itertools.product([True, False], repeat=len(case.inputs))
    return [assert_batches(function, case.inputs, flags) for flags in choices if any(flags)]


@pytest.mark.parametrize("case", [c for c in CASES if c.op != "ScopeKey"], ids=lambda c: c.name)
def test_batched_values_and_gradients_equal_each_clients_own(case):
    assert_batches_any_inputs(case)


@pytest.mark.parametrize("op", sorted(SOMETIMES - {"Range"}))
def test_ops_that_sometimes_batch_do(op):
    assert any(any(assert_batches_any_inputs(case)) for case in CASES if case.op == op)
