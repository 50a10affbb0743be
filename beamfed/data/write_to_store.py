"""`WriteToStore`, which builds a store from rows in a user's pipeline. This imports Beam.

The functions that Beam calls have no annotations, since it would build coders from them.
"""

import dataclasses
import functools
import os
import uuid
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import apache_beam as beam

from beamfed.data.changes import appending, known_sources
from beamfed.data.dataset import load
from beamfed.data.ingest import attempts, messages, orders, row_lines, sources, staging
from beamfed.data.ingest.attempts import Attempt
from beamfed.data.ingest.orders import Order
from beamfed.data.ingest.stages import BuildStore
from beamfed.data.names import column_name, fold, parents
from beamfed.data.rows import Request
from beamfed.data.store import Store, is_store
from beamfed.errors import InputError, JobError
from beamfed.records import files
from beamfed.runners.failures import located
from beamfed.runners.theirs import RunnerOf

_BUCKETED = beam.typehints.Tuple[int, Any]
_FILE_OPTIONS = ("header", "delimiter", "encoding", "split_name")


class _Places(NamedTuple):
    """The two places where rows may be staged: the store's folder, or an append's segment.

    Both are prepared, because only a worker can see whether the store exists yet.
    """

    store: Attempt
    segment: Attempt | None

    def choose(self) -> Attempt:
        return self.segment if self.segment and is_store(self.store.folder) else self.store


class _Built(NamedTuple):
    folder: str
    segment: Order | None = None  # the appended rows, if they have yet to join the store
    is_new: bool = True


class WriteToStore(beam.PTransform):
    """Builds a store from a PCollection of rows, and emits its absolute path once it is done.

    Rows are dicts, `beam.Row` or named tuples, and a key that a row lacks is a missing value. The
    store is the same for any order and bundling of the rows. If `out` holds a store of the same
    rows and options, it is left as it is. Any other store there fails the job, and is not changed.

    Args:
      out: The store's folder, which every worker must be able to reach.
      order_by: One column or several by which each client's rows are sorted. Rows that tie, or
        all rows if this is not given, are sorted by their content.
      append: Add the rows to the store at `out`, unless it already took in exactly these rows.
        They follow each client's earlier rows. A store is made if there is none.
      options: The arguments of `load`, such as `client` and `label`.
    """

    def __init__(
        self,
        out: files.PathLike,
        *,
        order_by: str | Sequence[str] | None = None,
        append: bool = False,
        **options: Any,
    ) -> None:
        super().__init__()
        folder = files.absolute(out)
        sources.check_scheme(folder)
        request = _request(order_by, options)
        self._order = Order(folder, os.fspath(out), request, (), public=False)
        self._append = append

    def display_data(self) -> dict[str, Any]:
        return orders.display_data(self._order)

    def expand(self, rows: Any) -> Any:
        _check_input(rows)
        order = self._order
        segment = appending.segment_folder(order.folder, uuid.uuid4().hex)
        places = _Places(
            attempts.new_staging(order.folder),
            attempts.new_staging(segment) if self._append else None,
        )
        RunnerOf(rows.pipeline).check_paths(order.folder)
        if not files.is_remote(order.folder):  # a submitter may lack the workers' credentials
            attempts.check(order.folder)
        lines = rows | "Encode" >> beam.Map(_encode, order.request).with_output_types(_BUCKETED)
        # Without this element, no later step would run to say that there are no rows.
        start = rows.pipeline | "Start" >> beam.Impulse()
        nothing = start | "Nothing" >> beam.Map(_nothing).with_output_types(_BUCKETED)
        flow = (lines, nothing) | beam.Flatten()
        for name in ("Buckets", "Neighbours"):
            grouped = flow | f"To{name}" >> beam.GroupByKey()
            flow = grouped | name >> beam.FlatMap(_settle, places).with_output_types(_BUCKETED)
        return (
            flow
            | "ToOne" >> beam.GroupByKey()
            | BuildStore(functools.partial(_begin, order, places), located, {})
            | "Report" >> beam.Map(_report).with_output_types(str)
        )


def _request(order_by: str | Sequence[str] | None, options: dict[str, Any]) -> Request:
    if given := [name for name in _FILE_OPTIONS if options.get(name) is not None]:
        raise InputError(f"WriteToStore reads no file, so it has no use for `{given[0]}`.")
    request = load({}, **options)._request(None)
    if not (request.client_columns or request.settings.split_into):
        raise InputError(
            "Say who the clients are: a column (`client=COL`), or simulated ones (`split_into=N`)."
        )
    listed = order_by if isinstance(order_by, list | tuple) else [order_by]
    # Another option may spell the same column differently, and a column can have only one name.
    spelling = {fold(name): name for name in request.named}
    names = [column_name(name) for name in listed if name is not None]
    names = [name if name in request.named else spelling.get(fold(name), name) for name in names]
    if both := [name for name in names if name in request.client_columns]:
        raise InputError(f"{both[0]!r} names the clients, so it cannot be in `order_by` too.")
    return dataclasses.replace(request, order_by=tuple(names))


def _check_input(rows: Any) -> None:
    if not isinstance(rows, beam.PCollection):
        raise InputError("WriteToStore takes one PCollection of rows: `rows | WriteToStore(...)`.")
    if not rows.is_bounded:
        raise InputError(
            "WriteToStore needs all of the rows, and this input is unbounded. Write the stream to "
            "files or a table, and build the store from those in a batch job."
        )
    if not rows.windowing.is_default():
        raise InputError(
            "WriteToStore makes one store of all rows, and this input has windows or a trigger. "
            "Put `beam.WindowInto(beam.window.GlobalWindows())` before it."
        )


def _is_used(request: Request, name: str) -> bool:
    """Whether this top-level field, or any field nested in it, may be needed."""
    settings = request.settings
    if fold(name) in map(fold, settings.exclude):
        return False
    named = (outer for inner in request.named for outer in (inner, *parents(inner)))
    return settings.features is None or fold(name) in map(fold, named)


def _encode(row, request):  # type: ignore[no-untyped-def]
    line = row_lines.to_line(row, functools.partial(_is_used, request))
    return staging.bucket_of(line), line


def _nothing(_impulse):  # type: ignore[no-untyped-def]
    return 0, b""


def _settle(group, places):  # type: ignore[no-untyped-def]
    bucket, contents = group
    for content in (b"", *staging.settled(places.choose(), contents, is_last=False)):
        yield bucket // staging.NEIGHBOURS, content


def _begin(
    order: Order, places: _Places, group: tuple[int, Iterable[staging.Content]]
) -> Iterator[messages.Message]:
    place = places.choose()
    found = staging.settled(place, group[1], is_last=True)
    staged = sorted({file for file in found if isinstance(file, staging.Staged)})
    if place is places.segment:
        order = appending.for_store(order)
    part = staging.StagedRows(place, staged)
    own = dataclasses.replace(order, folder=place.folder, parts=(part,))
    if place is places.store:
        return messages.begin(own, _Built(order.folder), place)
    if _has_rows(order.folder, own):
        appending.discard(order.folder, place.folder)
        return messages.begin(None, _Built(order.folder, is_new=False))
    return messages.begin(own, _Built(order.folder, own), place)


def _has_rows(folder: str, segment: Order) -> bool:
    return not known_sources.sort_out(Store(folder), segment.parts, is_thorough=True).new


def _report(built):  # type: ignore[no-untyped-def]
    folder, segment, is_new = built
    if segment:
        with located():
            _join(folder, segment)
    elif is_new:
        orders.warn_of_findings(Store(folder), with_notes=True)
    return folder


def _join(folder: str, segment: Order) -> None:
    try:
        appending.join(folder, segment.folder)
    except appending.OvertakenError:
        if not _has_rows(folder, segment):
            raise JobError(
                f"Clients were forgotten in {folder} while these rows were written, or the job "
                "took over two days. Nothing was appended. Run it again."
            ) from None
