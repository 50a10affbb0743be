"""A trial: the result of one row of a study with one seed, from a run or the local baseline."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pyarrow.parquet

from beamfed.data.holdout import hold_out_rows
from beamfed.data.store import Store
from beamfed.records import files
from beamfed.runners import Runner
from beamfed.runs.best import VALIDATION
from beamfed.runs.stored import RunView, stored
from beamfed.workflows.evaluation import OnEachClient, measure
from beamfed.workflows.keeping_best import TEST, main_metric
from beamfed.workflows.kept_states import at_round

UPLOADED = "upload_bytes"


class Score(NamedTuple):
    """A client's main metric on its test rows."""

    value: float
    examples: int


@dataclass(frozen=True)
class Trial:
    curve: Sequence[Mapping[str, float]]  # Each evaluation's round, metrics and bytes so far.
    round: int  # The round that is reported, or 0 if none can be.
    clients: Mapping[str, Score] = field(default_factory=dict)  # Only clients with test rows.
    run: str | None = None
    diverged: bool = False
    privacy: Mapping[str, Any] | None = None

    @property
    def reported(self) -> Mapping[str, float]:
        """The point of the curve that the table shows. It is empty if no round can be reported."""
        return next((point for point in self.curve if point["round"] == self.round), {})


def trial_of(run: RunView, store: Store, folder: str, runner: Runner, threads: int | None) -> Trial:
    """Returns a run's trial. The clients' scores take a Beam job, so they are kept in `folder`."""
    privacy, diverged = run.summary().get("privacy"), run.status == "diverged"
    # A run reports its best round, even if it diverged later. A private run has no best round, so
    # it reports its last, unless it diverged.
    number = (0 if diverged else run.round) if privacy else run.best_round or 0
    clients: dict[str, Score] = {}
    if number:
        path = files.join(folder, f"{stored(run).directory.run_id}-{number}.parquet")
        if not files.exists(path):
            how = OnEachClient(own_model=stored(run).is_personal)
            tested = hold_out_rows(store).test
            measure(at_round(run, number), store, tested, runner, threads, path, how)
        clients = read_clients(path, main_metric(stored(run).features)[0])
    return Trial(_curve(run.history), number, clients, run.path, diverged, privacy)


def read_clients(path: str, metric: str) -> dict[str, Score]:
    with files.open_read(path) as stream:
        rows = pyarrow.parquet.read_table(stream).to_pylist()
    return {row["client"]: Score(row[metric], row["examples"]) for row in rows if row["examples"]}


def uploads(history: Sequence[Mapping[str, Any]]) -> dict[int, float]:
    """Returns the bytes that all clients have uploaded up to each round, if the run counts them."""
    found, total = {}, 0
    for row in history:
        if {"train/upload_bytes", "train/clients"} <= row.keys():
            senders = row["train/clients"] - row.get("train/dropouts", 0)
            found[row["round"]] = total = total + row["train/upload_bytes"] * senders
    return found


def _curve(history: Sequence[Mapping[str, Any]]) -> list[dict[str, float]]:
    sent, curve = uploads(history), []
    for row in history:
        metrics = {
            name: value
            for name, value in row.items()
            if name.startswith((TEST, VALIDATION)) and isinstance(value, float)
        }
        if metrics:
            cost = {UPLOADED: sent[row["round"]]} if row["round"] in sent else {}
            curve.append({"round": row["round"], **metrics, **cost})
    return curve
