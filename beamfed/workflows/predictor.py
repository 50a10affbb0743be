"""Applies a model to typed rows. `predict`, its Beam job and `ModelHandler` all use this."""

import dataclasses
import functools
import logging
import math
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from beamfed.backends.failures import KernelError
from beamfed.backends.row_by_row import RowByRow
from beamfed.data.by_rule import View
from beamfed.data.dataset import Dataset, is_folder_of_media
from beamfed.data.ingest.evidence import FLOAT32_MAX
from beamfed.data.media.folders import FILE_COLUMN
from beamfed.data.names import listing, require, require_all, with_fields
from beamfed.data.rows import Request
from beamfed.data.settings import client_columns, covering_fields, is_used, label_columns
from beamfed.errors import InputError
from beamfed.features.answers import best_class
from beamfed.features.encodings import Category, Number
from beamfed.features.fitted import Features
from beamfed.features.objective import Objective
from beamfed.features.views import views_of
from beamfed.graph.function import Function
from beamfed.graph.types import TensorType
from beamfed.interop.model_files import load_model
from beamfed.interop.saved import SavedModel
from beamfed.interop.trainable import fitted
from beamfed.records import files
from beamfed.records.tensors import Array
from beamfed.rounds.threads import single_threaded_blas, thread_pool
from beamfed.runs.directory import is_run
from beamfed.runs.stored import RunView
from beamfed.workflows import other_data
from beamfed.workflows.study_folder import refuse_study

_log = logging.getLogger(__name__)
_BATCH = 256
_Rows = Mapping[str, Array]


@dataclass(frozen=True)
class Query:
    """How to read the data, and which columns to return. It goes to workers, so it has no rows."""

    data: Dataset  # Only its name and its settings are used.
    request: Request
    keep: tuple[str, ...]
    probabilities: bool


@dataclass
class Findings:
    """What was noticed while predicting, to warn the user of at the end."""

    # For each column, the number of cells whose value training never saw. All are counted under the
    # first such value, which the warning gives as an example.
    new_values: dict[str, Counter[str]] = field(default_factory=dict)
    has_classes: bool = False
    # For each date column, the sum of its values and how many there are.
    dates: dict[str, tuple[float, int]] = field(default_factory=dict)

    def add_dates(self, column: str, total: float, count: int) -> None:
        total_before, count_before = self.dates.get(column, (0.0, 0))
        self.dates[column] = total_before + total, count_before + count

    def count_new(self, column: str, value: str, count: int) -> None:
        counts = self.new_values.setdefault(column, Counter())
        counts[next(iter(counts), value)] += count


class Predictor:
    """A loaded model with its features. It is safe to share between threads."""

    def __init__(self, saved: SavedModel, name: str, threads: int = 1) -> None:
        self.saved, self.name, self._threads = saved, name, threads
        described = saved.metadata.get("features")
        self.features = None if described is None else Features.from_json(described)

    @classmethod
    def open(cls, model: RunView | files.PathLike, threads: int = 1) -> "Predictor":
        if isinstance(model, RunView):
            return cls(model.saved_model(), model.path, threads)
        refuse_study(model)
        saved = RunView(model).saved_model() if is_run(model) else load_model(model)
        return cls(saved, os.fspath(model), threads)

    @functools.cached_property
    def columns(self) -> list[str]:
        """The columns that the model reads. It is empty if the model has no list of features."""
        if self.features is None:
            return []
        return [e.column for e in self.features.encodings] or self.features.columns

    def query(self, data: Dataset, keep: Sequence[str], probabilities: bool) -> Query:
        keep, like = (keep,) if isinstance(keep, str) else tuple(keep), None
        keep = (FILE_COLUMN, *keep) if is_folder_of_media(data) else keep
        if self.features is None:
            _log.warning(
                "With no %s.json, classes are numbers and columns go in as they are.", self.name
            )
        else:
            like = {name: self.features.like[name] for name in self.columns}
            data = other_data.aligned(data, self.features, self.columns, None)
        # As text, an id such as 007 is copied as it was written.
        typed = {*(data.features or ()), *client_columns(data.client)}
        as_text = {name: "category" for name in keep if name not in typed}
        data = dataclasses.replace(
            data, columns={**data.columns, **as_text}, _parts=(), _source=(), _store=None
        )
        return Query(data, data._request(like), keep, probabilities)

    def table(self, block: _Rows, query: Query, start: int, findings: Findings) -> pa.Table:
        """Returns the predictions for a block of rows. `start` rows come before the block."""
        data = query.data
        require_all(with_fields(data.features or (), block), block, data.name)
        kept = [name for name in client_columns(data.client) if name in block]
        kept += require_all(query.keep, block, data.name)
        with np.errstate(all="ignore"), single_threaded_blas():
            _check_sizes(block, self.features, data, start)
            count = len(next(iter(block.values())))
            batches = (
                {name: cells[at : at + _BATCH] for name, cells in block.items()}
                for at in range(0, count, _BATCH)
            )
            answers = pa.concat_tables(self._answers(rows, query, findings) for rows in batches)
        findings.has_classes |= any(not n.startswith("prediction") for n in answers.column_names)
        columns = dict(zip(answers.column_names, answers.combine_chunks().columns, strict=True))
        return pa.table({_without_clash(n, columns): _arrow(block[n], n) for n in kept} | columns)

    def warn_of(self, findings: Findings, query: Query) -> None:
        if query.probabilities and not findings.has_classes:
            _log.warning("The model predicts no classes, so `probabilities=True` adds nothing.")
        self.warn_of_new_values(findings.new_values)
        for e in self.features.encodings if self.features else ():
            total, count = findings.dates.get(e.column, (0.0, 0))
            if isinstance(e, Number) and count and e.is_outrun_by(total / count):
                other_data.warn_of_far_dates(e)

    def warn_of_new_values(self, new_values: Mapping[str, Counter[str]]) -> None:
        for e in self.features.encodings if self.features else ():
            if isinstance(e, Category) and e.column in new_values:
                other_data.warn_of_new_values(e, new_values[e.column])

    def _answers(self, rows: _Rows, query: Query, findings: Findings) -> pa.Table:
        features = self.features
        objective = features.objective if features else None
        if features is None:
            output = self._run(_plain_inputs(self.saved, self.name, rows, query.data))
        elif objective and objective.makes_input:
            output = objective.continue_from(rows[objective.column], lambda x: self._run([x]))
        else:
            rows = {**rows, **{name: view(rows[name]) for name, view in self._views.items()}}
            inputs = features.inputs(rows)
            by_name = self._run_by_name
            output = objective.output_for(inputs, by_name) if objective else by_name(inputs)
            for e in features.encodings:
                if isinstance(e, Category):
                    _count_new(e.column, rows[e.column][inputs[e.column] < 0], findings)
                elif isinstance(e, Number) and e.date:
                    present = rows[e.column][np.isfinite(rows[e.column])]
                    findings.add_dates(e.column, float(present.sum()), len(present))
        return pa.table(_answers(objective, output, query.probabilities, self.name))

    @functools.cached_property
    def _views(self) -> dict[str, View]:
        """The views that read numbers in a column of names as a private run's training did."""
        assert self.features is not None
        views = views_of(self.features, self.features.like.__getitem__)
        return {n: views[n] for n in self.columns if n in views and views[n].kind == "name"}

    def _run_by_name(self, inputs: _Rows) -> Array:
        return self._run(_in_order(self.saved, self.name, inputs))

    def _run(self, inputs: Sequence[Array]) -> Array:
        try:
            return self._model(inputs, thread_pool(self._threads).map if self._threads > 1 else map)
        except KernelError as error:
            raise InputError(f"{self.name} failed on this data: {error}") from None

    @functools.cached_property
    def _model(self) -> RowByRow:
        """A function that gives the model's first output, or the clusters of k-means."""
        function, outputs = self.saved.frozen(), self.saved.outputs
        result = function.results[outputs.index("cluster") if "cluster" in outputs else 0]
        return RowByRow(Function(function.parameters, [result]))


def _count_new(column: str, cells: Array, findings: Findings) -> None:
    present = cells[cells != ""] if cells.dtype == object else cells[np.isfinite(cells)]
    if len(present):
        findings.count_new(column, str(present[0]), len(present))


def _check_sizes(block: _Rows, features: Features | None, data: Dataset, start: int) -> None:
    """Refuses a number that would overflow in the model, and so pass for a missing one."""
    if features is None:
        sizes = {n: block[n] for n in _plain_columns(block, data) if block[n].dtype.kind == "f"}
    else:
        varying = (e for e in features.encodings if isinstance(e, Number) and e.deviation)
        sizes = {e.column: _size_in_model(e, block[e.column]) for e in varying}
    for name, size in sizes.items():
        is_too_large = np.isfinite(block[name]) & (np.abs(size) > FLOAT32_MAX)
        if is_too_large.any():
            place = tuple(np.argwhere(is_too_large)[0])
            raise InputError(
                f"{data.name}, row {start + place[0] + 1}: {block[name][place]:g} in column "
                f"{name!r} is too large for the model, which computes in float32. Mend the cell, "
                "or empty it."
            )


def _size_in_model(number: Number, cells: Array) -> Array:
    standardized = np.abs((cells - number.mean) / number.deviation)
    return standardized if number.outside else np.maximum(standardized, np.abs(cells))


def _plain_columns(rows: _Rows, data: Dataset) -> list[str]:
    """Returns the input columns of a model that has no list of features."""
    data, others = covering_fields(data, rows), (*label_columns(data), *client_columns(data.client))
    return [n for n in data.features or rows if is_used(n, data) and n not in others]


def _in_order(saved: SavedModel, name: str, inputs: Mapping[str, Array]) -> list[Array]:
    by_name = set(saved.inputs) == set(inputs)
    ordered = [inputs[n] for n in saved.inputs] if by_name else list(inputs.values())
    given = [TensorType(x.dtype, x.shape[1:]) for x in ordered]
    if given != [TensorType(t.dtype, t.dims[1:]) for t in saved.input_types]:
        raise InputError(f"{name}.json describes another model than {name}. Export it again.")
    return ordered


def _plain_inputs(saved: SavedModel, name: str, rows: _Rows, data: Dataset) -> list[Array]:
    """Returns the inputs of a model with no list of features. Only arrays of bytes are scaled."""
    names = _plain_columns(rows, data)
    if len(saved.inputs) > 1:
        groups = [[require(wanted, rows, data.name)] for wanted in saved.inputs]
    else:
        arrays = [n for n in names if rows[n].ndim > 1]
        groups = [arrays if len(arrays) == 1 and not data.features else names]
    inputs = []
    for group, expected in zip(groups, saved.input_types, strict=True):
        if not group or any(rows[n].dtype == object for n in group):
            raise InputError(
                f"{name} takes numbers alone. Choose its columns with `features`, from: "
                f"{listing(rows)}."
            )
        parts = [rows[n] for n in group]
        if expected.dtype.kind == "f":
            parts = [
                x / np.float32(255) if x.dtype == np.uint8 and x.ndim > 1 else x for x in parts
            ]
        x = np.hstack([x.reshape(len(x), -1) for x in parts]) if len(parts) > 1 else parts[0]
        inputs.append(np.asarray(fitted(x, expected, name)))
    return inputs


def _answers(objective: Objective | None, output: Array, every: bool, name: str) -> dict[str, Any]:
    output = output.reshape(len(output), math.prod(output.shape[1:]))
    if objective and objective.predicted not in (0, output.shape[1]):
        raise InputError(f"{name}.json describes another model than {name}. Export it again.")
    if objective:
        return objective.answers(output, every)
    if output.shape[1] == 1:
        return {"prediction": output[:, 0]}
    return best_class(pa.array(range(output.shape[1])), output, every, "score")


def _without_clash(name: str, taken: Mapping[str, Any]) -> str:
    return f"{name} (data)" if name in taken else name


def _arrow(cells: Array, name: str) -> pa.Array:
    if cells.ndim > 1:
        raise InputError(f"Column {name!r} holds arrays. Take it out of `keep`.")
    return pa.array(cells, pa.string() if cells.dtype == object else None, from_pandas=True)
