"""Describes what a round would do, without running it."""

from collections.abc import Sequence
from typing import Any

from beamfed.federated.split import split
from beamfed.graph.function import Function
from beamfed.graph.scope import Scope
from beamfed.graph.types import TensorType, Type
from beamfed.records.tensors import STRING
from beamfed.rounds.engine import Engine
from beamfed.workflows.starting import Setup


def explain_plan(setup: Setup) -> dict[str, Any]:
    """Returns a round's type, its stages, and the bytes to and from each client.

    A number of bytes is None if it depends on the data.
    """
    comp = setup.computations["next"]
    parts = split(comp.function)
    # A private run has no secret key before it starts, so we sample with a stand-in.
    scope = Scope(setup.spec.seed, 1, secret=lambda: bytes(32))
    groups = setup.cohort.groups(scope, Engine(comp.function).grouping(setup.spec.work_units))
    names = (f"{a.name} (secure)" if a.secure else a.name for a in parts.aggregations)
    stages = {
        "SampleCohort": f"{sum(map(len, groups)):,} clients in {len(groups):,} groups",
        "ClientWork": f"ParDo: {_ops(parts.work)} at each client",
        "Aggregate": f"CombineGlobally: {', '.join(names) or 'nothing'}",
        "OnServer": f"{_ops(parts.update)}, then the state's TFRecord sink",
        **({"Evaluate": "the same four stages over the test clients"} if setup.test else {}),
        **({"Validate": "the same again over the validation rows"} if setup.validation else {}),
        "Commit": "the round's commit, then the events' TFRecord sink",
    }
    return {
        "type_signature": str(comp.type_signature),
        "stages": stages,
        "bytes_to_each_client": _bytes(parts.prepare.result_types),
        "bytes_from_each_client": _bytes(parts.work.result_types),
    }


def _ops(function: Function) -> str:
    count = sum(op.type != "Const" for op in function.walk())
    return "1 op" if count == 1 else f"{count} ops"


def _bytes(leaves: Sequence[Type]) -> int | None:
    total = 0
    for leaf in leaves:
        if not isinstance(leaf, TensorType) or leaf.size is None or leaf.dtype == STRING:
            return None
        total += leaf.size * leaf.dtype.itemsize
    return total
