"""`predict`: a model's answer for each row of some data, in the rows' order."""

import logging
import os
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa

from beamfed.data.dataset import Dataset, warn_of_reading
from beamfed.data.ingest.in_order import Reader
from beamfed.errors import InputError
from beamfed.records import files
from beamfed.rounds.threads import usable_cores
from beamfed.runners import Runner
from beamfed.runs.directory import is_run
from beamfed.runs.stored import RunView, stored
from beamfed.workflows import other_data, prediction_job, tables
from beamfed.workflows.kept_states import kept_state
from beamfed.workflows.model_file import is_model_file
from beamfed.workflows.predictor import Findings, Predictor, Query
from beamfed.workflows.study_folder import refuse_study

_log = logging.getLogger(__name__)


def predict(
    model: RunView | files.PathLike,
    data: Any,
    out: files.PathLike | None = None,
    *,
    round: int | str | None = None,
    keep: Sequence[str] = (),
    probabilities: bool = False,
    beam_flags: Sequence[str] = (),
) -> Any:
    """Predicts for each row of the data, and returns an Arrow table or writes a file.

    Args:
      model: A run, or a `.tflite`, `.onnx` or `.npz` file.
      data: A `Dataset`, or a source as `load` takes it. It needs no label and no clients.
      out: A CSV, TSV or Parquet file to write.
      round: The number of a round whose state the run has kept, or `best`. By default the last.
      keep: Columns to copy beside the predictions. The client columns are always copied.
      probabilities: Whether to add a column for each class.
      beam_flags: If there are any, a Beam job reads the data and predicts. The result is the same.

    Returns:
      The table. With `out`, a dict with the `file` and its number of `rows`.
    """
    if round is not None:
        model = _at_round(model, round)
    predictor = Predictor.open(model, usable_cores())
    _warn_if_shared(model)
    dataset = other_data.for_model(data, predictor.features)
    path = None if out is None else tables.checked_path(out, dataset)
    query, findings = predictor.query(dataset, keep, probabilities), Findings()
    if beam_flags:
        blocks = prediction_job.run(predictor, dataset, query, findings, Runner(beam_flags))
    else:
        blocks = _in_process(predictor, dataset, query, findings)
    if out is None or path is None:
        result = pa.concat_tables(blocks)
    else:
        result = {"file": os.fspath(out), "rows": tables.write_table(path, blocks)}
    predictor.warn_of(findings, query)
    return result


def _warn_if_shared(model: RunView | files.PathLike) -> None:
    """Warns if a personalized run is to predict with its shared model."""
    if not isinstance(model, RunView):
        if not is_run(model):
            return
        model = RunView(model)
    run = stored(model)
    # A private run gives out no personal models, so there is nothing to suggest.
    if run.is_personal and model._client is None and not run.manifest.facts.ledger:
        _log.warning(
            "These predictions are the shared model's, although the run has a model for each "
            "client. To use one client's model, choose it with `as_client`."
        )


def _at_round(model: RunView | files.PathLike, wanted: int | str) -> RunView:
    if isinstance(model, RunView):
        return kept_state(model, wanted)
    if is_model_file(model):
        raise InputError(
            f"`round` chooses among the rounds of a run, and {model} is a model file. Name the "
            "run's folder, or leave out `round`."
        )
    refuse_study(model)
    return kept_state(RunView(model), wanted)


def _in_process(
    predictor: Predictor, data: Dataset, query: Query, findings: Findings
) -> Iterator[pa.Table]:
    reader = Reader(data._parts, query.request, data.name)
    warn_of_reading(query.data, reader.decided.notes, reader.names_clients)
    start = 0
    for block in reader:
        yield (table := predictor.table(block, query, start, findings))
        start += len(table)
