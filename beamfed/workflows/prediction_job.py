"""`predict` as a Beam job. Rows pass between its steps in files; Beam shuffles only their names.

    Divide   a large part -> spans of it, for several workers
    Read     a few parts  -> pieces of tidy rows, and a survey of each part
    Decide   all surveys  -> the columns' types, and each piece's place among the rows
    Predict  a piece      -> its predictions

The driver then joins the predictions in order. Any step may be repeated.
"""

import functools
import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from beamfed.data.dataset import Dataset, paths_of, warn_of_reading
from beamfed.data.ingest import in_order, joining, messages, pieces, schema
from beamfed.data.ingest.sources import InMemory
from beamfed.data.ingest.steps import CHUNK_BYTES
from beamfed.data.ingest.survey import Survey, surveyed_blocks
from beamfed.data.rows import Divisible, Part, Rows, Span
from beamfed.data.store import Column
from beamfed.errors import JobError
from beamfed.graph.definitions import OpDef, home_of
from beamfed.graph.function import extension_ops
from beamfed.interop import saved
from beamfed.records import files, tfrecord
from beamfed.rounds.jobs import scratch_folder
from beamfed.runners import Job, Runner, reporting
from beamfed.runners.importing import import_beam
from beamfed.workflows.predictor import Findings, Predictor, Query

# The work in a piece is its rows times the model's weights. A large model thus gets small pieces,
# which spread over many workers.
_WORK_IN_A_PIECE, _LEAST_ROWS = 2**32, 256
_FILES_AT_ONCE = 32


class _Piece(NamedTuple):
    """Consecutive rows of one part, which are stored in one file and predicted together."""

    name: str
    part: int
    rows: int


class _Share(NamedTuple):
    """What one worker reads: some whole parts of the data, or a span of one part."""

    first: int  # The index of its first part.
    parts: Sequence[Part]
    is_divided: bool
    number: int = 0  # Which span of the part this is.
    of: int = 1  # How many spans the part has.
    span: Span | None = None


class _Read(NamedTuple):
    """The result of reading one share."""

    place: tuple[int, int]  # The share's `first` and `number`.
    of: int
    surveys: list[Survey]
    pieces: list[_Piece]


class _Task(NamedTuple):
    """One piece to predict, with the types that were decided for its columns."""

    piece: _Piece
    start: int  # The number of rows before this piece.
    columns: Mapping[str, Column]
    recipe: schema.Recipe


@dataclass(frozen=True)
class _Steps:
    folder: str
    query: Query
    model_name: str
    rows_in_a_piece: int
    parts: int
    ops: tuple[OpDef, ...]  # The user's own ops. Unpickling registers them on a worker.

    def divide(self, share: _Share) -> list[_Share]:
        part, spans = share.parts[0], list[Span]()
        if share.is_divided and isinstance(part, Divisible):
            spans = list(part.spans(self.query.request, CHUNK_BYTES))
        shares = [share._replace(number=n, of=len(spans), span=s) for n, s in enumerate(spans)]
        return shares or [share]

    def read(self, share: _Share) -> _Read:
        request, surveys = self.query.request, [Survey(part.name) for part in share.parts]
        found: list[_Piece] = []
        for number, part, survey in zip(itertools.count(share.first), share.parts, surveys):
            blocks = share.span.read() if share.span else part.read(request)
            for rows in surveyed_blocks(blocks, request, survey, skip=False):
                clients = pa.nulls(len(rows.places)) if rows.clients is None else rows.clients
                for at in range(0, len(clients), self.rows_in_a_piece):
                    own = slice(at, at + self.rows_in_a_piece)
                    name = f"{number}-{share.number}-{len(found)}"
                    found.append(_Piece(name, number, len(clients[own])))
                    payload = pieces.pack(
                        clients[own], {n: v[own] for n, v in rows.columns.items()}
                    )
                    tfrecord.write_records(self._file(f"{name}.tidy"), [payload])
        return _Read((share.first, share.number), share.of, surveys, found)

    def decide(self, reads: Sequence[_Read]) -> list[_Task]:
        reads = [read for _, read in sorted({read.place: read for read in reads}.items())]
        surveys: list[Survey] = []
        for _, group in itertools.groupby(reads, lambda read: read.place[0]):
            if len(shares := list(group)) == shares[0].of:
                surveys += map(joining.joined, zip(*(s.surveys for s in shares), strict=True))
        if len(surveys) != self.parts:
            raise JobError("The runner lost a part of the data. Run the job again.")
        decided = in_order.decide(surveys, self.query.request, self.query.data.name)
        every = [piece for read in reads for piece in read.pieces]
        names_clients = any(survey.names_clients for survey in surveys)
        found = [[piece.name for piece in every], decided.notes, names_clients]
        files.write_atomic(self._file("decided"), json.dumps(found).encode())
        starts = itertools.accumulate((piece.rows for piece in every), initial=0)
        return [
            _Task(piece, start, decided.columns, decided.recipes[piece.part])
            for piece, start in zip(every, starts, strict=False)
        ]

    def predict(self, task: _Task) -> None:
        (payload,) = tfrecord.read_records(self._file(f"{task.piece.name}.tidy"))
        clients, columns = pieces.unpack(payload)
        named = None if pa.types.is_null(clients.type) else clients
        rows, findings = Rows(columns, np.arange(task.piece.rows), clients=named), Findings()
        block = in_order.typed(rows, task.columns, task.recipe, self.query.request)
        predictor = _predictor(self._file(saved.FILE_IN_RUN), self.model_name)
        table = predictor.table(block, self.query, task.start, findings)
        answers = {name: table[name].combine_chunks() for name in table.column_names}
        found = json.dumps([findings.new_values, findings.has_classes, findings.dates]).encode()
        payloads = [pieces.pack(pa.nulls(len(table)), answers), found]
        tfrecord.write_records(self._file(f"{task.piece.name}.predicted"), payloads)

    def results(self, findings: Findings) -> Iterator[pa.Table]:
        def records(name: str) -> list[bytes]:
            return list(tfrecord.read_records(self._file(f"{name}.predicted")))

        with files.open_read(self._file("decided")) as stream:
            names, notes, names_clients = json.load(stream)
        warn_of_reading(self.query.data, notes, names_clients)
        for at in range(0, len(names), _FILES_AT_ONCE):
            some = names[at : at + _FILES_AT_ONCE]
            for payload, found in files.map_requests(self.folder, records, some):
                new_values, findings.has_classes, dates = json.loads(found)
                for column, counts in new_values.items():
                    findings.count_new(column, *counts.popitem())
                for column, (total, count) in dates.items():
                    findings.add_dates(column, total, count)
                yield pa.table(pieces.unpack(payload)[1])

    def _file(self, name: str) -> str:
        return files.join(self.folder, name)


def run(
    predictor: Predictor, data: Dataset, query: Query, findings: Findings, runner: Runner
) -> Iterator[pa.Table]:
    """Runs the job, and then yields its predictions a piece at a time."""
    model, parts = predictor.saved, data._parts
    runner.check_paths(*paths_of(data))
    with scratch_folder(runner) as folder:
        # We copy the model, so that all workers use the same one even if the run is still training.
        saved.save_npz(model, files.join(folder, saved.FILE_IN_RUN))
        weights = sum(weight.size for weight in model.weights.values())
        rows = max(_LEAST_ROWS, _WORK_IN_A_PIECE // (weights + 1))
        ops = extension_ops(model.function)
        steps = _Steps(folder, query, predictor.name, rows, len(parts), ops)
        first: list[Any] = [_Share(*group) for group in messages.grouped(parts, divide=True)]
        if isinstance(parts[0], InMemory):
            # We write these rows to files here, since they would make the job itself large.
            first = list(map(steps.read, first))
        Job(runner, functools.partial(_build, steps), modules=set(map(home_of, ops))).run(first)
        yield from steps.results(findings)


def _build(steps: _Steps, start: Any) -> None:
    beam = import_beam()
    hints = beam.typehints
    keyed = hints.Tuple[hints.Tuple[int, int], hints.Any]
    elements = start | "Tasks" >> beam.FlatMap(_numbered).with_output_types(keyed)
    by_name = {"Divide": _divide, "Read": _read, "Decide": _decide, "Predict": _predict}
    for name, step in by_name.items():
        grouped = elements | f"To{name}" >> beam.GroupByKey()
        elements = grouped | name >> beam.FlatMap(step, steps).with_output_types(keyed)


# Beam would build coders from annotations, so the steps have none.
def _numbered(tasks):  # type: ignore[no-untyped-def]
    return [((number, 0), task) for number, task in enumerate(tasks)]


def _divide(group, steps):  # type: ignore[no-untyped-def]
    task = next(iter(group[1]))
    if isinstance(task, _Read):
        return [(task.place, task)]
    with reporting():
        return [((share.first, share.number), share) for share in steps.divide(task)]


def _read(group, steps):  # type: ignore[no-untyped-def]
    task = next(iter(group[1]))
    with reporting():
        return [((0, 0), task if isinstance(task, _Read) else steps.read(task))]


def _decide(group, steps):  # type: ignore[no-untyped-def]
    with reporting():
        return [((n, 0), task) for n, task in enumerate(steps.decide(list(group[1])))]


def _predict(group, steps):  # type: ignore[no-untyped-def]
    with reporting():
        steps.predict(next(iter(group[1])))
    return ()


@functools.lru_cache(maxsize=1)
def _predictor(path: str, name: str) -> Predictor:
    return Predictor(saved.from_npz(saved.read_model_file(path), path), name)
