"""`evaluate`: a run's model on other data, overall and client by client."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from beamfed.data.dataset import Dataset, build_store, read_by_rule, store_of
from beamfed.data.sampling import Everyone, Population
from beamfed.data.store import Column, Store
from beamfed.errors import InputError
from beamfed.features import spread
from beamfed.features.encodings import Category
from beamfed.features.fitted import Features
from beamfed.features.objective import Objective
from beamfed.features.scoring import metrics_of
from beamfed.federated import rounds, values
from beamfed.federated.aggregations import federated_sum
from beamfed.federated.computation import Computation
from beamfed.federated.placed import federated_broadcast, federated_map
from beamfed.graph import ops, tracing
from beamfed.graph.types import StructType, type_at_server
from beamfed.learning.client_parts.personal import PERSONAL, own_weights
from beamfed.privacy.answers import Allowance, Spending
from beamfed.records import files
from beamfed.records.tensors import STRING, Array
from beamfed.rounds.cohorts import StoreCohort
from beamfed.rounds.jobs import invoke, scratch_folder
from beamfed.rounds.keeping import Keeping
from beamfed.rounds.keyed import Record
from beamfed.rounds.stages import Compute, leaf_paths
from beamfed.runners import Runner
from beamfed.runs.stored import RunView, StoredRun, stored
from beamfed.workflows import labels, other_data, private_metrics, reading, tables
from beamfed.workflows.finetuning import Finetuning
from beamfed.workflows.kept_states import kept_state
from beamfed.workflows.ledgers import warn_if_not_charged
from beamfed.workflows.model_file import is_model_file
from beamfed.workflows.spec import check_threads
from beamfed.workflows.study_folder import refuse_study

_log = logging.getLogger(__name__)


class OnEachClient(NamedTuple):
    """Which model each client is measured with. By default it is the run's shared model."""

    own_model: bool = False
    finetuning: Finetuning | None = None


def evaluate(
    run: RunView | files.PathLike,
    data: Any,
    *,
    round: int | str | None = None,
    per_client: files.PathLike | None = None,
    shared: bool = False,
    finetune_epochs: int | None = None,
    finetune_lr: float | None = None,
    epsilon: float | None = None,
    delta: float | None = None,
    budget: files.PathLike | None = None,
    reproducible_noise: bool = False,
    threads: int | None = None,
    beam_flags: Sequence[str] = (),
) -> dict[str, Any]:
    """Measures a run's model on every row of the data, in a Beam pipeline.

    Args:
      run: A `Run`, or the path of its folder.
      data: A `Dataset`, or a source as `load` takes it.
      round: The number of a round whose state the run has kept, or `best`. By default the last.
      per_client: A CSV or Parquet file to write each client's metrics to.
      shared: In a personalized run, whether to measure the shared model instead of each client's
        own model.
      finetune_epochs: Each client first trains for this many epochs on four fifths of its rows, and
        is then measured on the rest. With 0, the unchanged model is measured on that rest.
      finetune_lr: The learning rate of the fine-tuning. By default it is the run's client rate.
      epsilon: With `delta`, makes the metrics differentially private for each client of `data`.
      budget: A file that `bf.budget` made. The metrics are charged to it before they are computed.
      reproducible_noise: Whether to draw the noise from the run's seed. Such noise gives no
        privacy.

    Returns:
      A dict with `loss`, `accuracy` or `rmse`, and further metrics, over all examples. It also has
      precision and recall under `by_class`, the numbers of `examples` and `clients`, and the
      `spread` of the main metric across the clients. `clients` and `spread` are None if the data
      names no clients. With `epsilon`, the only metrics are the loss and the main metric. They are
      then means over clients, and come with `intervals`.
    """
    run = run if isinstance(run, RunView) else run_to_evaluate(run)
    run = run if round is None else kept_state(run, round)
    check_threads(threads)
    features, runner = stored(run).features, Runner(beam_flags)
    spending = Spending(
        epsilon=epsilon,
        delta=delta,
        budget=budget,
        reproducible_noise=reproducible_noise,
        seed=run.settings.get("seed", 0),
    )
    if per_client is not None and epsilon is not None:
        raise InputError("A client's own metrics cannot be private. Leave out `per_client`.")
    if per_client is not None and features.objective is None:
        raise InputError("`per_client` needs a model with a label. Try `beamfed predict`.")
    if finetune_lr is not None and finetune_epochs is None:
        raise InputError("`finetune_lr` goes with `finetune_epochs`.")
    finetuning = None if finetune_epochs is None else Finetuning(finetune_epochs, finetune_lr)
    dataset = other_data.for_model(data, features)
    out = None if per_client is None else tables.checked_path(per_client, dataset)
    with scratch_folder(runner) as folder:
        store = store_for(dataset, features, folder, runner, private=epsilon is not None)
        _warn_of_new_values(store, features)
        for date, _ in other_data.far_dates(store, features):
            other_data.warn_of_far_dates(date)
        labels.warn_of_others(features, store, "The data")
        has_clients = not store.manifest.arbitrary_clients
        if (out or finetuning) and not has_clients:
            raise InputError(
                f"{dataset.name} names no clients to {'write a row' if out else 'fine-tune'} for. "
                "Give `client=COL` or `client_per_file=True`."
            )
        everyone = Population.of(store.clients)
        personal = stored(run).is_personal and not shared and run._client is None
        if personal and not has_clients:
            _log.warning("%s names no clients, so the shared model is measured.", dataset.name)
        elif personal:
            _log.info("Each client's own model is measured. For the shared one, give `shared`.")
        how = OnEachClient(personal and has_clients, finetuning)
        if epsilon is not None:
            warn_if_not_charged(run, budget)
            allowance = private_metrics.pay(spending, f"evaluate {run.path}", features, store)
            return measure_privately(run, store, everyone, runner, allowance, threads, how)
        metrics, gathered = measure(run, store, everyone, runner, threads, out, how)
    if unseen := sum(x for name, x in metrics.items() if name.endswith("unseen_labels")):
        _log.warning(
            "Rows whose label training never saw count as wrong, and are not in the loss: %s.",
            f"{unseen:,}",
        )
    across, objective = None, features.objective
    if objective and objective.metric and has_clients:
        across = {"metric": objective.metric, **spread.summarize(objective, gathered)}
    return {
        "examples": store.examples,
        **metrics,
        "round": run.round,
        "clients": store.clients if has_clients else None,
        "spread": across,
    }


def measure(
    run: RunView,
    store: Store,
    population: Population,
    runner: Runner,
    threads: int | None = None,
    out: str | None = None,
    how: OnEachClient = OnEachClient(),  # noqa: B008 - it is immutable
) -> tuple[dict[str, Any], Any]:
    """Returns the metrics over these clients, and the result of `spread.gather`.

    If `out` is given, each client's metrics are written to that file.
    """
    directory, features = stored(run).directory, stored(run).features
    cohort = reading.cohort_for(features, store, population, Everyone())
    if objective := features.objective:
        weights = run.weights
        gather = functools.partial(_gather, objective, out is not None)
        comp = _scoring(stored(run), weights, how, gather)
        state = list(weights.values())
    elif how.finetuning:
        raise InputError("`finetune_epochs` needs a model with a loss.")
    else:
        comp, state = directory.read_computation("evaluate"), stored(run).state_leaves()
    result = comp.type_signature.result
    write = None
    if out:
        assert isinstance(result, StructType)
        (_, result), (_, own) = result.fields
        write = functools.partial(_write_scores, out, list(leaf_paths(own)))
    leaves = _invoke(run, comp, state, cohort, runner, threads, how, write)
    found = values.from_leaves(result, iter(leaves))
    return _reported(objective, dict(found["test"])), found["spread"] if objective else None


def measure_privately(
    run: RunView,
    store: Store,
    population: Population,
    runner: Runner,
    allowance: Allowance,
    threads: int | None = None,
    how: OnEachClient = OnEachClient(),  # noqa: B008 - it is immutable
) -> dict[str, Any]:
    """Returns the metrics over these clients, with the noise that `allowance` has paid for."""
    features = stored(run).features
    assert features.objective is not None
    by_rule = dataclasses.replace(features, by_rule=reading.rule_of(None, store))
    reading.warn_of_misfits_in(store, by_rule)
    cohort = reading.cohort_for(by_rule, store, population, Everyone())
    weights = run.weights
    gather = functools.partial(private_metrics.gather, features.objective)
    comp = _scoring(stored(run), weights, how, gather)
    (gathered,) = _invoke(run, comp, list(weights.values()), cohort, runner, threads, how)
    return private_metrics.released(features.objective, gathered, allowance) | {"round": run.round}


def _invoke(
    run: RunView,
    comp: Computation,
    state: Sequence[Any],
    cohort: StoreCohort,
    runner: Runner,
    threads: int | None,
    how: OnEachClient,
    write: Callable[[Iterator[list[Record]]], None] | None = None,
) -> list[Any]:
    seed = run.settings.get("seed", 0)
    keeping = Keeping.of(stored(run).directory, seed, run.round) if how.own_model else None
    return invoke(comp, state, cohort, runner, Compute(seed, threads=threads), write, keeping)


def _reported(objective: Objective | None, found: dict[str, Any]) -> dict[str, Any]:
    """Returns the metrics as Python numbers.

    `found` holds the objective's totals, or the metrics themselves if the run has no objective.
    """
    by_class = {}
    if objective:
        with np.errstate(divide="ignore", invalid="ignore"):
            by_class = objective.tables(found)
            found = metrics_of(objective, found) | objective.details(found) | _examples(found)
    return {name: np.asarray(x).item() for name, x in found.items()} | by_class


def run_to_evaluate(path: files.PathLike) -> RunView:
    """Opens the run at `path`, with a clear message if that is a model file or a study."""
    if is_model_file(path):
        raise InputError(
            f"evaluate takes a run's folder, and {path} is a model file. Name the run that it "
            "came from, or use `beamfed predict`."
        )
    refuse_study(path)
    return RunView(path)


def store_for(
    data: Dataset, features: Features, folder: str, runner: Runner, private: bool = False
) -> Store:
    """Returns a store that has the data as the model reads it, and builds one if need be."""
    like, store = features.like, store_of(data)
    if store and private:
        reading.check_no_inferred_reading(store, features.columns)
    if store and all(_is_compatible(store.column(name), like[name]) for name in features.columns):
        return store
    predicted = features.objective.labels if features.objective else ()
    aligned = other_data.aligned(data, features, features.columns, predicted)
    read = read_by_rule(aligned) if private else aligned
    return build_store(read, files.join(folder, "data"), runner, like=like)


def _warn_of_new_values(store: Store, features: Features) -> None:
    for category in features.encodings:
        if not isinstance(category, Category):
            continue
        summary = store.column(category.column).summary
        if summary.many_values:
            _log.warning(
                "Column %r has more different values than the %s that training saw. The model "
                "ignores the new ones.",
                category.column,
                f"{len(category.values):,}",
            )
        counts = dict(zip(summary.values, summary.counts, strict=True))
        other_data.warn_of_new_values(category, counts)


def _is_compatible(column: Column, wanted: Column) -> bool:
    """Returns whether a stored column needs at most a conversion between types of number."""
    exact = (STRING, np.dtype(np.uint8)) if wanted.shape else (STRING,)
    same_type = column.dtype == wanted.dtype or not {column.dtype, wanted.dtype} & set(exact)
    same_type &= column.summary.name_lists == wanted.summary.name_lists
    return same_type and (column.shape, column.is_date) == (wanted.shape, wanted.is_date)


def _scoring(
    run: StoredRun, weights: Mapping[str, Array], how: OnEachClient, gather: Callable[[Any], Any]
) -> Computation:
    """Returns a computation that scores the model at each client, and then applies `gather`."""
    score = run.directory.read_computation("score")
    first = run.directory.read_computation(rounds.FIRST_CLIENT_STATE) if how.own_model else None

    def at_client(weights: Any, *own: Any) -> Any:
        weights, rows = own_weights(weights, own[0][PERSONAL]) if first else weights, own[-1]
        if how.finetuning:
            weights, rows = how.finetuning.adapted(run, weights, rows)
        return score(weights, rows)

    def overall(weights: Any, *at_clients: Any) -> Any:
        return gather(federated_map(at_client, (federated_broadcast(weights), *at_clients)))

    at_server = type_at_server(tracing.type_of(weights))
    return rounds.traced(overall, rounds.parameter_types(at_server, first, run.features.data_type))


def _gather(objective: Objective, each_client: bool, totals: Any) -> Any:
    """Returns the totals over all clients, and with `each_client` also every client's metrics."""
    found = {"test": federated_sum(totals), "spread": spread.gather(objective, totals)}
    if not each_client:
        return found
    return found, federated_map(lambda own: _examples(own) | metrics_of(objective, own), totals)


def _examples(totals: Any) -> dict[str, Any]:
    return {"examples": ops.cast(totals["examples"], np.int64)}


def _write_scores(path: str, names: Sequence[str], groups: Iterator[list[Record]]) -> None:
    def table_of(records: list[Record]) -> pa.Table:
        rows = ((r.client, *(np.asarray(x).item() for x in r.leaves)) for r in records)
        return pa.table(list(map(list, zip(*rows, strict=True))), names=["client", *names])

    tables.write_table(path, [pa.concat_tables(map(table_of, groups)).sort_by("client")])
