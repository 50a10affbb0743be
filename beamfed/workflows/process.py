"""Works out the setup of a run of the user's own process from its spec and its data."""

import inspect
from collections.abc import Sequence
from functools import partial
from types import FunctionType
from typing import Any

from beamfed.data.sampling import Population, Uniform
from beamfed.data.store import as_it_was
from beamfed.errors import InputError
from beamfed.federated.computation import Computation
from beamfed.federated.evaluation import evaluate
from beamfed.federated.rounds import (
    FIRST_CLIENT_STATE,
    check_client_state,
    client_state_type,
    member_at,
    round_types,
)
from beamfed.federated.split import split
from beamfed.graph.scope import Scope, scoped
from beamfed.graph.types import SERVER, TensorType, Type, is_assignable, leaf_types
from beamfed.records import files
from beamfed.rounds.cohorts import StoreCohort, data_type, offered_columns
from beamfed.runs.directory import RunDirectory, is_run
from beamfed.runs.manifest import Facts
from beamfed.runs.stored import StoredRun
from beamfed.workflows.spec import ProcessSpec
from beamfed.workflows.starting import GetStore, Setup, cohort_size


def set_up_process(spec: ProcessSpec, directory: RunDirectory, get_store: GetStore) -> Setup:
    process, data = spec.process, spec.data
    # A wrong pair is refused before the data is read.
    pair = None if isinstance(process, FunctionType | partial) else _checked(process)
    store = get_store(data, directory.file("data"), labelled=False)
    if is_run(directory.path):
        store = as_it_was(store, directory.read_manifest().settings.get("data"))
    columns = offered_columns(data, store)
    initialize, next_round, *first = pair or _checked(_made(process, data_type(store, columns)))
    types = round_types(next_round, allow_client_state=True)
    size = cohort_size(spec.cohort, store.clients)

    def initial_state() -> Sequence[Any]:
        if spec.init_from is not None:
            return state_of(StoredRun(spec.init_from), types.state)
        try:
            with scoped(Scope(spec.seed)):
                return evaluate(initialize.function, [])
        except ValueError as error:
            raise InputError(f"initialize failed: {error}") from None

    everyone = Population.of(store.clients)
    return Setup(
        spec=spec,
        settings={
            "data": store.fingerprint,
            "columns": list(columns),
            "initialize": initialize.function.fingerprint,
            "cohort": size,
            "seed": spec.seed,
            "backend": spec.backend,
            "work_units": spec.work_units,
            "init_from": spec.init_from and files.absolute(spec.init_from),
        },
        facts=Facts(data=data.name, clients=store.clients),
        computations={"next": next_round} | ({FIRST_CLIENT_STATE: first[0]} if first else {}),
        initial_state=initial_state,
        cohort=StoreCohort.of(store, types.data, everyone, Uniform(size), columns),
    )


def state_of(earlier: StoredRun, wanted: Type) -> Sequence[Any]:
    """Returns the leaves of an earlier run's last state, which must have the type `wanted`."""
    found = earlier.state_type()
    if not is_assignable(wanted, found):
        raise InputError(f"The state of {earlier.path} is {found}, and this run needs {wanted}.")
    return earlier.state_leaves()


def _made(make: Any, data: Type) -> Any:
    return make(data) if inspect.signature(make).parameters else make()


def _checked(process: Any) -> Sequence[Computation]:
    """Checks a process, and returns `initialize` and `next`.

    If the clients keep a state, a third computation follows, which gives a client's first state.
    """
    if hasattr(process, "initialize") and hasattr(process, "next"):
        first = getattr(process, FIRST_CLIENT_STATE, None)
        process = process.initialize, process.next, *([] if first is None else [first])
    if not isinstance(process, tuple | list) or len(process) not in (2, 3):
        raise InputError(
            f"A process is a pair (initialize, next) of computations, not {process!r}."
        )
    initialize, next_round, *first = process
    try:
        types = round_types(next_round, allow_client_state=True)
        if (kept := client_state_type(next_round)) is not None:
            check_client_state(kept)
        split(next_round.function, keyed=True)
    except (TypeError, ValueError) as error:
        raise InputError(str(error)) from None
    if kept is None and first:
        raise InputError("A round whose clients keep no state makes a pair: (initialize, next).")
    if kept is not None and not (first and _gives(first[0], kept)):
        raise InputError(
            f"The clients of {next_round.name} keep a state, so its process has a third "
            f"computation, of the type ( -> {kept}), which gives a client's first state."
        )
    if not _gives(initialize, types.state):
        raise InputError(
            f"initialize must have the type ( -> {types.state}@SERVER), but is {initialize!r}."
        )
    for leaf in [*leaf_types(types.state), *leaf_types(types.output)]:
        if not isinstance(leaf, TensorType):
            raise InputError(f"A run's state and output hold tensors, not {leaf}. Use .stack().")
    return process


def _gives(initialize: Any, state: Type) -> bool:
    """Returns whether `initialize` takes nothing and gives `state`, at the server or unplaced."""
    if not isinstance(initialize, Computation) or initialize.type_signature.parameter is not None:
        return False
    result = initialize.type_signature.result
    placed = member_at(result, SERVER)
    return is_assignable(state, result if placed is None else placed)
