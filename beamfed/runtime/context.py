"""The context that runs each call as a Beam pipeline."""

import contextlib
from collections.abc import Sequence
from typing import Any

from beamfed.data.dataset import Dataset
from beamfed.data.sampling import Everyone, Population
from beamfed.data.store import Store
from beamfed.federated import nodes, values
from beamfed.federated.computation import Computation
from beamfed.federated.contexts import FederatedContext
from beamfed.federated.evaluation import IN_PROCESS
from beamfed.federated.split import split
from beamfed.graph.tree import Struct
from beamfed.graph.types import CLIENTS, FederatedType, StructType, Type
from beamfed.records import files
from beamfed.runners import Runner
from beamfed.runtime import jobs
from beamfed.runtime.cohorts import Cohort, ListCohort, StoreCohort


class BeamContext(FederatedContext):
    """An argument at the clients is a list, or a store or data set, all of whose clients take part.

    A computation with no such argument has no client work, and is evaluated in process.
    """

    def __init__(
        self, beam_flags: Sequence[str] = (), *, seed: int = 0, threads: int | None = None
    ) -> None:
        self._runner = Runner(beam_flags)
        self._settings = {"seed": seed, "threads": threads}

    def invoke(self, comp: Computation, arg: Struct) -> Any:
        pieces = comp.bind(arg, _pieces)
        at_clients = [(value, t) for value, t in pieces if nodes.placement_of(t) is CLIENTS]
        if not at_clients:
            return IN_PROCESS.invoke(comp, arg)
        split(comp.function)
        at_server = [
            leaf
            for value, whole in pieces
            if nodes.placement_of(whole) is not CLIENTS
            for leaf in values.to_leaves(value, whole)
        ]
        with contextlib.ExitStack() as cleanup:
            cohort = self._cohort(at_clients, cleanup)
            results = jobs.invoke(comp, at_server, cohort, self._runner, **self._settings)
        return values.from_leaves(comp.type_signature.result, iter(results))

    def _cohort(
        self, pieces: list[tuple[Any, FederatedType]], cleanup: contextlib.ExitStack
    ) -> Cohort:
        if any(isinstance(value, Store | Dataset) for value, _ in pieces):
            if len(pieces) > 1:
                raise TypeError("A store must be a call's only argument at the clients.")
            ((store, whole),) = pieces
            if isinstance(store, Dataset):
                folder = cleanup.enter_context(jobs.scratch_folder(self._runner))
                store = store.partition(files.join(folder, "store"), runner=self._runner)
            return StoreCohort.of(store, whole.member, Population.of(store.clients), Everyone())
        lists = [(value if whole.all_equal else list(value), whole) for value, whole in pieces]
        counts = {len(value) for value, whole in lists if not whole.all_equal}
        if len(counts) != 1:
            raise ValueError(
                f"The arguments must agree on the number of clients, not {sorted(counts)}."
            )
        count = counts.pop()
        leaves = [
            [leaf] * count if whole.all_equal else leaf
            for value, whole in lists
            for leaf in values.to_leaves(value, whole)
        ]
        return ListCohort(count, leaves)


def _pieces(value: Any, whole: Type) -> list[tuple[Any, Any]]:
    if not isinstance(whole, StructType):
        return [(value, whole)]
    pairs = zip(values.fields_in_order(value, whole), whole, strict=True)
    return [piece for item, member in pairs for piece in _pieces(item, member)]
