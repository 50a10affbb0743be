"""The context that runs each call as a Beam pipeline."""

import contextlib
import os
from collections.abc import Sequence
from typing import Any

from beamfed.data.dataset import Dataset, build_store, load
from beamfed.data.sampling import Everyone, Population
from beamfed.data.store import Store
from beamfed.federated import nodes, values
from beamfed.federated.computation import Computation
from beamfed.federated.contexts import IN_PROCESS, FederatedContext
from beamfed.federated.exchanges import check_portable, exchanges, gathered
from beamfed.graph.scope import Scope, scoped
from beamfed.graph.tree import Struct
from beamfed.graph.types import CLIENTS, FunctionType, StructType, Type, leaf_types
from beamfed.records import files
from beamfed.rounds import jobs
from beamfed.rounds.cohorts import Cohort, ListCohort, StoreCohort, offered_columns
from beamfed.rounds.stages import Compute
from beamfed.runners import Runner

_Pieces = list[tuple[str, Any, Type]]


class BeamContext(FederatedContext):
    """A context that runs each call of a computation on Beam.

    An argument at the clients is a list, a store or a data set, and all of its clients take part.
    Each exchange between the server and the clients is one pipeline. A computation with no argument
    at the clients needs no pipeline, and is evaluated in process.

    Args:
        beam_flags: Beam's flags, such as `["--runner=FlinkRunner"]`.
        seed: The seed of the computation's random numbers.
        threads: The number of threads on each worker. By default, the DirectRunner uses every core,
            and another runner's worker uses one.
    """

    def __init__(
        self, beam_flags: Sequence[str] = (), *, seed: int = 0, threads: int | None = None
    ) -> None:
        self._runner, self._compute = Runner(beam_flags), Compute(seed, threads=threads)

    def invoke(self, comp: Computation, arg: Struct) -> Any:
        """Calls `comp` with these arguments on Beam, and returns the result as Python values."""
        pieces = values.pieces(comp.bind(arg), comp.type_signature.parameter)
        if not any(values.holds_each_client(whole) for *_, whole in pieces):
            with scoped(Scope(self._compute.seed)):
                return IN_PROCESS.invoke(comp, arg)
        at_clients = [piece for piece in pieces if nodes.placement_of(piece[2]) is CLIENTS]
        at_server = [piece for piece in pieces if nodes.placement_of(piece[2]) is not CLIENTS]
        for leaf in leaf_types(StructType([whole for *_, whole in at_server])):
            check_portable(leaf)
        known, _ = values.argument_leaves(at_server)
        steps = exchanges(gathered(comp))
        with contextlib.ExitStack() as cleanup:
            if any(_is_stored(value) for _, value, t in at_clients if values.holds_each_client(t)):
                cohort, clients = self._stored(comp, at_clients, cleanup)
            else:
                cohort, clients = _listed(at_clients)
            for step in steps:
                signature = FunctionType(
                    StructType(step.parameter_types), StructType(step.result_types)
                )
                results = jobs.invoke(
                    Computation(step, signature, comp.name),
                    known,
                    cohort,
                    self._runner,
                    self._compute,
                )
                known += results
        return values.from_leaves(comp.type_signature.result, iter(results), clients)

    def _stored(
        self, comp: Computation, pieces: _Pieces, cleanup: contextlib.ExitStack
    ) -> tuple[Cohort, int]:
        if len(pieces) > 1:
            raise TypeError("A store must be a call's only argument at the clients.")
        if any(map(values.holds_each_client, leaf_types(comp.type_signature.result))):
            raise ValueError(
                f"{comp.name} leaves a result at each client of a store. Aggregate it."
            )
        ((_, source, whole),) = pieces
        data = source if isinstance(source, Dataset) else load(source)
        folder = cleanup.enter_context(jobs.scratch_folder(self._runner))
        store = build_store(data, files.join(folder, "store"), self._runner, labelled=False)
        everyone, columns = Population.of(store.clients), offered_columns(data, store)
        cohort = StoreCohort.of(store, nodes.member_of(whole), everyone, Everyone(), columns)
        return cohort, store.clients


def _is_stored(value: Any) -> bool:
    return isinstance(value, Store | Dataset | str | os.PathLike)


def _listed(pieces: _Pieces) -> tuple[Cohort, int]:
    leaves, clients = values.argument_leaves(pieces)
    assert clients is not None
    types = [leaf for *_, whole in pieces for leaf in leaf_types(whole)]
    pairs = zip(leaves, types, strict=True)
    columns = [leaf if values.holds_each_client(t) else [leaf] * clients for leaf, t in pairs]
    return ListCohort(clients, columns), clients
