"""The `local` baseline: every client trains a model on its own rows, all in one Beam job."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from beamfed.backends.native import kernels_for_new_run
from beamfed.data.holdout import hold_out_rows
from beamfed.data.sampling import Everyone, Population
from beamfed.data.store import Store
from beamfed.features.objective import Objective
from beamfed.features.scoring import metrics_of
from beamfed.federated import rounds, values
from beamfed.federated.aggregations import federated_sum
from beamfed.federated.computation import Computation
from beamfed.federated.placed import federated_broadcast, federated_map
from beamfed.graph import ops, tracing, tree
from beamfed.graph.ops.loops import Rows, loop
from beamfed.graph.types import type_at_server
from beamfed.learning.local import LocalTraining, drifted
from beamfed.records import files
from beamfed.records.tensors import sha256_of
from beamfed.rounds.jobs import invoke
from beamfed.rounds.keyed import Record
from beamfed.rounds.stages import Compute
from beamfed.runners import Runner
from beamfed.runs.best import Choice, Standing
from beamfed.runs.stored import StoredRun
from beamfed.workflows import reading, tables
from beamfed.workflows.comparing.baselines import TRAINING_ROWS, Try
from beamfed.workflows.comparing.trials import Trial, read_clients
from beamfed.workflows.comparing.variants import digest
from beamfed.workflows.finetuning import rows_in
from beamfed.workflows.keeping_best import main_metric

_SIDES = {"validation": Population(1, "validation"), "test": Population(1, "test")}


def train_alone(tried: Try, pooled: str, store: Store, folder: str, runner: Runner) -> Trial:
    """Trains each client alone, from the first weights of the run at `pooled`.

    The results are kept in `folder`, and are not computed again.
    """
    start, spec = StoredRun(pooled), tried.spec
    start.commits = []  # This shows the run as it was before its first round.
    seed, weights = start.manifest.settings["seed"], start.weights()
    features = start.features.for_training_on(store.columns)
    metric, _ = main_metric(features)
    choice = Choice.from_setting(start.manifest.settings["keep_best"], spec.patience)
    evaluated = [*range(spec.eval_every, spec.rounds, spec.eval_every), spec.rounds]
    training, turns = tried.algorithm.training_alone(features, seed), tried.local_turns(store)
    # The pooled run's id stands for the settings and the user's code, since that run refuses to
    # resume if they have changed.
    key = digest(start.directory.run_id, sha256_of(list(weights.values())), evaluated, turns)
    path = files.join(folder, f"local-{key}")
    if not files.exists(f"{path}.json"):
        comp = _computation(training, weights, evaluated, turns, metric)
        clients = replace(hold_out_rows(store).test, rows="all")
        cohort = reading.cohort_for(features, store, clients, Everyone())
        records: list[Record] = []

        def take(groups: Iterator[list[Record]]) -> None:
            records.extend(record for group in groups for record in group)

        compute = Compute(
            seed, spec.backend, spec.threads, kernels=kernels_for_new_run(spec.backend)
        )
        leaves = invoke(comp, list(weights.values()), cohort, runner, compute, take)
        result: Any = comp.type_signature.result
        totals = values.from_leaves(result[0], iter(leaves))
        curve, best = _chosen(_curve(training.task.objective, totals, evaluated), choice)
        if best:
            _write_clients(f"{path}.parquet", records, metric, evaluated.index(best))
        files.write_atomic(f"{path}.json", json.dumps({"curve": curve, "round": best}).encode())
    with files.open_read(f"{path}.json") as stream:
        kept = json.load(stream)
    if not kept["round"]:
        return Trial(kept["curve"], 0, diverged=True)
    return Trial(kept["curve"], kept["round"], read_clients(f"{path}.parquet", metric))


def _computation(
    training: LocalTraining,
    first: Mapping[str, Any],
    evaluated: Sequence[int],
    turns: int,
    metric: str,
) -> Computation:
    """Returns the computation in which each client trains and scores its own model.

    For each evaluation, it gives the totals over all clients and each client's own test metric. A
    client's turns are spread evenly over the rounds, so that a schedule runs its whole course.
    """
    task, last = training.task, evaluated[-1]
    ends = np.array([0, *(math.ceil(number * turns / last) for number in evaluated)], np.int32)

    def at_client(weights: Any, rows: Rows) -> Any:
        seen = rows_in(TRAINING_ROWS, rows)
        held_out = {name: rows_in(side, rows) for name, side in _SIDES.items()}

        def turn(own: Any, number: Any) -> Any:
            finished = ops.cast(ops.cast(number, np.int64) * last // turns, np.int32)
            found = replace(training, turn=number)({**weights, **own}, finished, seen)
            stepped = {name: own[name] - update for name, update in found["update"].items()}
            return {**own, **stepped, **drifted(own, found["drift"])}

        def stretch(own: Any, span: Any) -> Any:
            own = Rows.of(span[0] + ops.arange(span[1])).reduce(own, turn)
            now = {**weights, **own}
            totals = {n: task.totals(now, side, detailed=False) for n, side in held_out.items()}
            return own, (totals, metrics_of(task.objective, totals["test"])[metric])

        start = {name: weights[name] for name in task.model.changing}
        _, found = loop(stretch, start, Rows.of((ends[:-1], np.diff(ends))))
        totals, scores = tree.map_structure(
            lambda x: ops.reshape(x, (len(evaluated), *x.shape[1:])), found.stack()
        )
        return totals, (totals["test"]["examples"][0], scores)

    def alone(weights: Any, data: Any) -> Any:
        found = federated_map(at_client, (federated_broadcast(weights), data))
        return federated_sum(found[0]), found[1]

    at_server = type_at_server(tracing.type_of(first))
    return rounds.traced(alone, rounds.parameter_types(at_server, None, task.data_type))


def _curve(objective: Objective, totals: Any, evaluated: Sequence[int]) -> Iterator[dict[str, Any]]:
    for at, number in enumerate(evaluated):
        point: dict[str, Any] = {"round": number}
        for side in _SIDES:
            with np.errstate(divide="ignore", invalid="ignore"):
                found = metrics_of(objective, {n: x[at] for n, x in dict(totals[side]).items()})
            point |= {f"{side}/{name}": float(x) for name, x in found.items() if np.isfinite(x)}
        yield point


def _chosen(curve: Iterator[dict[str, Any]], choice: Choice) -> tuple[list[dict[str, Any]], int]:
    """Returns the curve up to where patience ends, and its best round, as a run would."""
    standing, seen = Standing(), []
    for point in curve:
        seen.append(point)
        standing = choice.after(standing, point["round"], point)
        if choice.stops(standing):
            break
    return seen, standing.round


def _write_clients(path: str, records: Sequence[Record], metric: str, at: int) -> None:
    columns = {
        "client": [record.client for record in records],
        "examples": [int(record.leaves[0]) for record in records],
        metric: [float(record.leaves[1][at]) for record in records],
    }
    tables.write_table(path, [pa.table(columns).sort_by("client")])
