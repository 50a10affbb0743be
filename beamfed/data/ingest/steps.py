"""The steps of partitioning. Rows pass between them in files, and Beam shuffles only file names.

    divide   a large part -> spans of it, for several workers
    collect  a few parts -> chunks of tidy rows, and a survey of each part (see `survey.py`)
    decide   all surveys -> the columns' types, the number of shards, simulated clients
    scatter  a chunk     -> its typed rows, in pieces that `pieces.py` takes to their shards
    gather   the pieces  -> a shard
    commit   all shards  -> the manifest

What a step writes depends only on its input, and is written atomically, so any step may be
repeated.
"""

import itertools
import math
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from beamfed.data import limits, marks, origin
from beamfed.data.ingest import (
    attempts,
    converting,
    joining,
    pieces,
    schema,
    shards,
    sorting,
    splits,
    summary,
)
from beamfed.data.ingest.attempts import Attempt
from beamfed.data.ingest.pieces import Piece, Route, join, pack, unpack
from beamfed.data.ingest.source_facts import quick_facts, stamps_of_files
from beamfed.data.ingest.survey import Survey, check_names, check_start, surveyed_blocks
from beamfed.data.media import folders
from beamfed.data.names import fold, quote, require
from beamfed.data.rows import Divisible, Part, Request, Rows, Span
from beamfed.data.settings import client_columns, label_columns
from beamfed.data.store import FORMAT_VERSION, Column, columns_of
from beamfed.errors import InputError, JobError
from beamfed.protos import store_pb2 as pb
from beamfed.records import tfrecord
from beamfed.records.tensors import STRING, Array

CHUNK_BYTES = 32 * 2**20
SHARD_BYTES = 64 * 2**20
BLOCK_ROWS = 1000  # the rows in each made-up client, for test data that names no clients
_INCOMPLETE = "The runner repeated only a part of the job, and lost rows. Run it again."


@dataclass(frozen=True)
class Work:
    """What the steps up to `decide` need to know. Later steps read the draft manifest instead."""

    attempt: Attempt
    request: Request
    stamp: str  # of the sources, taken before they were read
    public: bool
    parts: int
    relays: int  # how many relay stages the pipeline has


class Chunk(NamedTuple):
    name: str
    blocks: list[tuple[int, int]]  # each block's part, and its number of rows


class Collect(NamedTuple):
    """A task for `collect`: some whole parts, or one share of a divided part.

    The last share of a divided part has no span. Its job is to compute the part's digest.
    """

    work: Work
    first: int  # the number of its first part
    parts: Sequence[Part]
    share: int = 0
    shares: int = 1
    span: Span | None = None

    @property
    def size(self) -> int:
        if self.shares == 1:
            return sum(part.size for part in self.parts)
        return self.span.size if self.span else 0


class Collected(NamedTuple):
    first: int
    share: int
    shares: int
    surveys: list[Survey]
    digests: list[str]
    facts: list[marks.Fact]  # of the parts
    chunks: list[Chunk]


class Scatter(NamedTuple):
    position: int  # of the chunk among all
    chunk: Chunk
    recipes: dict[int, schema.Recipe]
    shards: int
    route: Route
    simulated: int  # how many clients; 0 if the rows name their own


class Gathered(NamedTuple):
    number: int
    shard: pb.Shard
    summaries: list[pb.ColumnSummary]


def divide(task: Collect) -> list[Collect]:
    (part,) = task.parts
    assert isinstance(part, Divisible)
    check_start(part, task.work.request)  # before a pass over the whole file
    spans = part.spans(task.work.request, CHUNK_BYTES)
    if len(spans) < 2:
        return [task]
    shares = [*spans, None]
    return [task._replace(share=n, shares=len(shares), span=span) for n, span in enumerate(shares)]


def collect(task: Collect) -> Collected:
    request = task.work.request
    surveys = [Survey(part.name) for part in task.parts]
    # We take the digests before reading, so that a file which grows meanwhile is not recorded as
    # wholly read.
    whole = [] if task.span else task.parts
    facts = [fact for own in quick_facts(whole) for fact in own.values()]
    digests = ["" if isinstance(part, folders.Files) else part.digest() for part in whole]
    facts += [fact for part in whole for fact in stamps_of_files(part)]
    sources: Iterable[Iterable[Rows]] = (part.read(request) for part in task.parts)
    if task.shares > 1:
        sources = [task.span.read() if task.span else ()]
    blocks = (
        (number, rows)
        for number, source, survey in zip(itertools.count(task.first), sources, surveys)
        for rows in surveyed_blocks(source, request, survey, skip=True)
    )
    chunks: list[Chunk] = []
    for opening in blocks:
        chunks.append(Chunk(f"{task.first:08}-{task.share}-{len(chunks):06}", []))
        payloads = _fill(chunks[-1], itertools.chain([opening], blocks))
        tfrecord.write_records(task.work.attempt.scratch(f"{chunks[-1].name}.tidy"), payloads)
    for number, part in enumerate(whole):
        if isinstance(part, folders.Files):  # these files were digested as they were read
            digests[number] = folders.joined(part.read_digests)
            facts += [marks.Fact("content", digest) for digest in part.read_digests]
        else:
            facts.append(marks.Fact("content", digests[number]))
    return Collected(task.first, task.share, task.shares, surveys, digests, facts, chunks)


def _fill(chunk: Chunk, blocks: Iterator[tuple[int, Rows]]) -> Iterator[bytes]:
    size = 0
    for part, rows in blocks:
        clients = pa.nulls(len(rows.places)) if rows.clients is None else rows.clients
        payload = pack(clients, rows.columns)
        chunk.blocks.append((part, len(rows.places)))
        yield payload
        if (size := size + len(payload)) >= CHUNK_BYTES:
            return


def decide(work: Work, collected: Sequence[Collected]) -> Iterator[Scatter]:
    request, settings = work.request, work.request.settings
    surveys = list(_surveys_of_parts(collected))
    if len(surveys) != work.parts:
        raise JobError(_INCOMPLETE)
    chunks = [chunk for task in collected for chunk in task.chunks]
    rows = sum(survey.rows for survey in surveys)
    skipped = sum((survey.skipped for survey in surveys), Counter[str]())
    check(surveys, request)
    decided = schema.decide(surveys, request)
    for name in request.order_by or ():
        if decided.columns[name].shape:
            raise InputError(f"`order_by` needs one value in each row, and {name!r} holds lists.")
    arbitrary = not settings.split_into and not any(survey.names_clients for survey in surveys)
    simulated = math.ceil(rows / BLOCK_ROWS) if arbitrary else settings.split_into or 0
    if simulated and decided.bytes / simulated > limits.CLIENT_BYTES:
        raise shards.too_large(f"Each of {simulated:,} clients")
    sources = zip(surveys, (digest for task in collected for digest in task.digests), strict=True)
    names = decided.columns
    keeps_order = request.order_by is None or request.appending
    in_order = names if keeps_order else sorted(names, key=sorting.by_name)
    draft = pb.StoreManifest(
        format_version=FORMAT_VERSION,
        columns=[decided.columns[name].to_proto() for name in in_order],
        label=next(iter(label_columns(settings)), ""),
        public=work.public,
        origin=origin.describe(request, [(s.name, digest) for s, digest in sources], work.stamp),
        skipped_rows=skipped,
        arbitrary_clients=arbitrary,
        notes=decided.notes,
        sparse=any(survey.sparse for survey in surveys),
        tells_readings=True,
    )
    declared = set(map(fold, settings.columns))
    for column in draft.columns:
        column.declared = fold(column.name) in declared
        column.inferred_reading = column.name in decided.inferred_readings
    tfrecord.write_message(work.attempt.scratch("draft"), draft)
    found = marks.marks_of(fact for task in collected for fact in task.facts)
    tfrecord.write_records(work.attempt.scratch("marks"), [found.tobytes()])
    count = math.ceil(decided.bytes / SHARD_BYTES) or 1
    route = pieces.route_to(count, len(chunks), work.relays)
    tasks = [
        Scatter(at, c, {p: decided.recipes[p] for p, _ in c.blocks}, count, route, simulated)
        for at, c in enumerate(chunks)
    ]
    if simulated:
        assigned = np.arange(rows, dtype=np.int64) // BLOCK_ROWS
        if not arbitrary:
            splits.check(settings, rows, simulated)
            labels = _labels(work, tasks, decided.columns, rows)
            assigned = splits.assign(labels, settings, simulated)
        ends = np.cumsum([sum(size for _, size in chunk.blocks) for chunk in chunks])
        for chunk, own in zip(chunks, np.split(assigned, ends[:-1]), strict=True):
            path = work.attempt.scratch(f"{chunk.name}.clients")
            tfrecord.write_records(path, [own.astype("<i4").tobytes()])
    yield from tasks


def _surveys_of_parts(collected: Sequence[Collected]) -> Iterator[Survey]:
    for _, group in itertools.groupby(collected, lambda task: task.first):
        shares = list(group)
        if len(shares) != shares[0].shares:
            raise JobError(_INCOMPLETE)
        yield from map(joining.joined, zip(*(task.surveys for task in shares), strict=True))


def check(surveys: Sequence[Survey], request: Request) -> None:
    """Raises InputError if the data has no usable rows, or lacks a column that is asked for."""
    rows = sum(survey.rows for survey in surveys)
    skipped = sum((survey.skipped for survey in surveys), Counter[str]())
    names = list(dict.fromkeys(name for survey in surveys for name in survey.columns))
    where = surveys[0].name + (f" (with {len(surveys) - 1:,} more)" if len(surveys) > 1 else "")
    if not rows and not skipped:
        raise InputError(f"{where} has no rows.")
    whole = Survey(where, names_clients=any(survey.names_clients for survey in surveys))
    whole.has_client_column = any(survey.has_client_column for survey in surveys)
    check_names(whole, names, request)
    if request.like is None:
        known = [*names, *(name for survey in surveys for name in survey.left_out)]
        for name in request.settings.exclude:
            if name not in client_columns(request.settings.client):
                require(name, known, where)
    if not rows:
        causes = " and ".join(f"{count:,} have {cause}" for cause, count in skipped.items())
        raise InputError(f"{where} has no usable rows: {causes}. Check `client` and `label`.")
    nameless = [survey.name for survey in surveys if survey.rows and not survey.names_clients]
    if whole.names_clients and nameless and not request.settings.split_into:
        raise InputError(
            f"{nameless[0]} names no clients, and other files do. "
            "Load the two kinds of file separately."
        )


def _labels(work: Work, tasks: list[Scatter], columns: Mapping[str, Column], rows: int) -> Array:
    """Returns a number for each row that sorts as the row's first label does."""
    settings = work.request.settings
    column = next((columns[name] for name in label_columns(settings)), None)
    if column is None or (settings.scheme == "iid" and column.shape):
        return np.zeros(rows, np.int8)
    if column.shape:
        raise InputError(f"`scheme={settings.scheme!r}` needs a label of one value in each row.")
    labels = join(
        values[column.name]
        for task in tasks
        for _, values in _typed_blocks(work.attempt, task, {column.name: column})
    )
    ranks: Array = (
        pc.rank(labels, tiebreaker="dense").to_numpy() if column.dtype == STRING else labels
    )
    return ranks


def scatter(attempt: Attempt, task: Scatter) -> list[Piece]:
    columns = columns_of(_draft(attempt).columns)
    blocks = list(_typed_blocks(attempt, task, columns))
    values = {name: join(block.pop(name) for _, block in blocks) for name in columns}
    if task.simulated:
        (content,) = tfrecord.read_records(attempt.scratch(f"{task.chunk.name}.clients"))
        numbers = np.frombuffer(content, "<i4")
        clients, homes = pa.array(numbers), numbers.astype(np.int64) * task.shards // task.simulated
    else:
        clients = join(ids for ids, _ in blocks)
        coded = clients.dictionary_encode()
        hashes = map(zlib.crc32, coded.dictionary.cast(pa.large_binary()).to_pylist())
        homes = (np.fromiter(hashes, np.int64) % task.shards)[coded.indices.to_numpy()]
    file = f"{task.chunk.name}.typed"
    return pieces.cut(attempt, file, task.position, task.route, homes, clients, values)


def gather(
    attempt: Attempt, number: int, given: Iterable[Piece], order_by: Sequence[str] | None
) -> Gathered:
    """Writes a shard. `order_by` is as in a `Request`."""
    columns, given = columns_of(_draft(attempt).columns), set(given)
    if sum(piece.length for piece in given) > 2 * limits.CLIENT_BYTES + 4 * SHARD_BYTES:
        raise shards.too_large("A client")
    clients, values = pieces.read(attempt, given, columns)
    if order_by is not None:
        order = sorting.sorted_order(clients, values, order_by)
        clients = clients.take(order)
        for name, column in values.items():
            values[name] = column[order] if isinstance(column, np.ndarray) else column.take(order)
    shard = shards.write_shard(attempt.folder, f"shard-{number:05}", columns, values, clients)
    summaries = [summary.summarize(column, values[name]) for name, column in columns.items()]
    return Gathered(number, shard, summaries)


def commit(attempt: Attempt, gathered: Sequence[Gathered], rows: int) -> None:
    manifest = _draft(attempt)
    if sum(part.shard.examples for part in gathered) != rows:
        raise JobError(_INCOMPLETE)
    manifest.shards.extend(part.shard for part in gathered)
    for slot, column in enumerate(columns_of(manifest.columns).values()):
        width = math.prod(column.shape)
        parts = [(part.shard.examples * width, part.summaries[slot]) for part in gathered]
        manifest.columns[slot].summary.CopyFrom(summary.merge(column, parts))
        values = set(manifest.columns[slot].summary.values if column.summary.as_written else ())
        if twins := sorted(value for value in values if f"{value}.0" in values):
            manifest.notes.append(
                f"Column {column.name!r} is kept as written, so {quote(twins[0])} and "
                f"{quote(twins[0] + '.0')} differ. If they are one value, spell them alike."
            )
    (content,) = tfrecord.read_records(attempt.scratch("marks"))
    first_sources = marks.write_first(attempt.folder, np.frombuffer(content, marks.MARK))
    manifest.first_sources.CopyFrom(first_sources)
    attempts.publish(attempt, manifest)


def _draft(attempt: Attempt) -> pb.StoreManifest:
    return tfrecord.read_message(pb.StoreManifest, attempt.scratch("draft"))


def _typed_blocks(
    attempt: Attempt, task: Scatter, columns: Mapping[str, Column]
) -> Iterator[tuple[pa.Array, dict[str, Array | pa.Array]]]:
    payloads = tfrecord.read_records(attempt.scratch(f"{task.chunk.name}.tidy"))
    for (part, count), payload in zip(task.chunk.blocks, payloads, strict=True):
        clients, found = unpack(payload)
        yield clients, converting.convert(found, count, columns, task.recipes[part])
