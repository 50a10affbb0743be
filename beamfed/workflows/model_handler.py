"""A model handler for Beam's `RunInference`. Importing this module imports Beam."""

import dataclasses
import logging
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from apache_beam.ml.inference import base

from beamfed.data.dataset import load
from beamfed.data.ingest.in_order import Reader
from beamfed.errors import InputError
from beamfed.graph.function import extension_ops
from beamfed.records import files
from beamfed.runs.stored import RunView
from beamfed.workflows import other_data
from beamfed.workflows.kept_states import kept_state
from beamfed.workflows.loose_rows import LooseRows, Sorter
from beamfed.workflows.predictor import Findings, Predictor, Query

_log = logging.getLogger(__name__)
_NAME = "The input"
_MOST_WARNINGS = 20  # This limit is for each worker.


class ModelHandler(base.ModelHandler[Any, base.PredictionResult, Any]):
    """Lets Beam's `RunInference` predict with a run or an exported model.

    Use it as `rows | RunInference(ModelHandler(model))`, on dicts, `beam.Row` or named tuples. Each
    result's `example` is the row, and its `inference` is a dict with the columns that `predict`
    gives. A result does not depend on the other rows of its batch.

    Args:
      model: A run, or a `.tflite`, `.onnx` or `.npz` file. Workers read it from its path. For an
        earlier round or a personal model, give `run.at_round(n)` or `run.as_client(id)`.
      keep: Columns to copy into each inference, as text. The client columns are always copied.
      probabilities: Whether to add a column for each class.
      min_batch_size, max_batch_size, max_batch_duration_secs: As in Beam's own handlers.
      reading: Arguments of `load`: `client`, `decimal` and `date_order`. A model that beamfed did
        not train may also need `features`, or `resize` and `channels` for pictures.
    """

    def __init__(
        self,
        model: RunView | files.PathLike,
        *,
        keep: Sequence[str] = (),
        probabilities: bool = False,
        min_batch_size: int = 1,
        max_batch_size: int = 1024,
        max_batch_duration_secs: int | None = None,
        **reading: Any,
    ) -> None:
        super().__init__()
        self._batching = {
            "min_batch_size": min_batch_size,
            "max_batch_size": max(min_batch_size, max_batch_size),
            "max_batch_duration_secs": max_batch_duration_secs,
        }
        self._path = model.path if isinstance(model, RunView) else files.absolute(model)
        self._round, self._client = None, None
        if isinstance(model, RunView):
            self._client = model._client
            if model.round < RunView(model.path).round:
                self._round = model.round
        self._keep, self._probabilities = keep, probabilities
        self._data = dataclasses.replace(load({}, **reading), name=_NAME, _parts=())
        predictor = Predictor.open(model)  # A mistake then shows before the pipeline runs.
        if predictor.features:
            other_data.warn_of_ignored(self._data, predictor.features)
        # We carry the user's own ops, because unpickling them registers them on a worker.
        self._ops = extension_ops(predictor.saved.function)

    def load_model(self) -> Any:
        predictor = Predictor.open(self._model())
        return _Server(predictor, predictor.query(self._data, self._keep, self._probabilities))

    def _model(self) -> RunView | str:
        """Reopens the model on a worker, at the round and as the client that were chosen."""
        if self._round is None and self._client is None:
            return self._path
        run = RunView(self._path)
        run = run if self._round is None else kept_state(run, self._round)
        return run if self._client is None else run.as_client(self._client)

    def run_inference(
        self, batch: Sequence[Any], model: Any, inference_args: dict[str, Any] | None = None
    ) -> Iterable[base.PredictionResult]:
        self.validate_inference_args(inference_args)
        answers = zip(batch, model.answers(batch), strict=True)
        return [base.PredictionResult(row, answer, model.path) for row, answer in answers]

    def batch_elements_kwargs(self) -> dict[str, Any]:
        return self._batching

    def validate_inference_args(self, inference_args: dict[str, Any] | None) -> None:
        if inference_args:
            raise InputError("The model takes no `inference_args`. Give options to ModelHandler.")

    def update_model_path(self, model_path: str | None = None) -> None:
        if model_path:
            self._path, self._round, self._client = model_path, None, None

    def get_metrics_namespace(self) -> str:
        return "BeamML_beamfed"


class _Server:
    """A loaded model, which the threads of a worker share."""

    def __init__(self, predictor: Predictor, query: Query) -> None:
        self._predictor, self._query, self.path = predictor, query, predictor.name
        self._sorter = Sorter(query.request, query.keep, self._warn_once)
        self._told: set[str] = set()

    def answers(self, batch: Sequence[Any]) -> list[dict[str, Any]]:
        rows = [self._sorter.cells_of(row) for row in batch]
        answers: dict[int, dict[str, Any]] = {}
        for group in self._sorter.groups(rows):
            answers.update(zip(group, self._answer_group([rows[at] for at in group]), strict=True))
        return [answers[at] for at in range(len(rows))]

    def _answer_group(self, rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
        try:
            return list(self._predicted(rows))
        except InputError:
            if len(rows) == 1:
                raise
        # Rows that are valid alone may be refused together, as when their lists have different
        # shapes. So we try each half.
        half = len(rows) // 2
        return self._answer_group(rows[:half]) + self._answer_group(rows[half:])

    def _predicted(self, rows: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
        reader, findings = Reader([LooseRows(rows, _NAME)], self._query.request, _NAME), Findings()
        for block in reader:
            yield from self._predictor.table(block, self._query, 0, findings).to_pylist()
        for note in reader.decided.notes:
            self._warn_once(note)
        for column, counts in findings.new_values.items():
            if self._is_news(f"new values in {column}"):
                self._predictor.warn_of_new_values({column: counts})

    def _warn_once(self, message: str) -> None:
        if self._is_news(message):
            _log.warning("%s", message)

    def _is_news(self, subject: str) -> bool:
        """Returns whether to warn of `subject`, and if so remembers not to warn of it again."""
        if subject in self._told or len(self._told) >= _MOST_WARNINGS:
            return False
        self._told.add(subject)
        return True
