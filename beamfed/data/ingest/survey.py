"""The first pass over a part, which tidies its rows and records what each column could be.

Tidy rows have flat columns under the user's spelling of their names, with the client ids set apart.
Their text is not parsed yet. The record of the pass is a `Survey`.
"""

import dataclasses
import itertools
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from beamfed.data import client_ids, limits
from beamfed.data.ingest import arrays, cells, labels, name_lists, padding
from beamfed.data.ingest.evidence import Evidence, observe, text_bytes
from beamfed.data.media import columns as media
from beamfed.data.media.seen import Seen
from beamfed.data.names import listing, quote, require_all, respell
from beamfed.data.rows import Part, Request, Rows
from beamfed.data.settings import (
    TEXT_KINDS,
    ForModel,
    client_columns,
    covering_fields,
    is_used,
    label_columns,
)
from beamfed.errors import InputError
from beamfed.records.tensors import STRING

_MOST_GUESSED_CLASSES = 20  # a label with more distinct whole numbers is guessed to be an amount


@dataclass
class Survey:
    """What the first pass found in one part."""

    name: str
    rows: int = 0
    client_bytes: int = 0
    names_clients: bool = False
    sparse: bool = False
    semicolons: bool = False
    has_client_column: bool = False  # the part has every column that `client` names
    joins_ids: bool = False
    columns: dict[str, Evidence] = field(default_factory=dict)
    # Names that are known but not stored: unused binary columns, and excluded nested ones.
    left_out: set[str] = field(default_factory=set)
    word_lists: set[str] = field(default_factory=set)  # columns whose lists were joined as text
    name_lists: set[str] = field(default_factory=set)  # labels with a set of names in a row
    skipped: Counter[str] = field(default_factory=Counter)
    # For each cause, a note on its first row.
    first_skips: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    decoded: dict[str, Seen] = field(default_factory=dict)  # the columns of pictures or sound
    # For each column that a source store had already decoded, how it did so.
    preparations: dict[str, str] = field(default_factory=dict)


# One column's evidence in each part that has the column, with that part's survey.
Sightings = list[tuple[Survey, Evidence]]


def wanted_kind(name: str, request: Request) -> str | None:
    """Returns `number`, `date` or `text`, if the user or the store to match has decided it."""
    if column := (request.like or {}).get(name):
        return "text" if column.dtype == STRING else "date" if column.is_date else "number"
    kind = request.settings.columns.get(name)
    return "text" if kind in TEXT_KINDS else kind


def is_as_written(name: str, request: Request) -> bool:
    if column := (request.like or {}).get(name):
        return column.summary.as_written
    return request.settings.columns.get(name) in TEXT_KINDS


def surveyed(part: Part, request: Request, survey: Survey, *, skip: bool) -> Iterator[Rows]:
    """Yields the part's tidy rows, and fills in `survey`.

    With `skip`, rows that lack their client id or their label are counted and left out.
    """
    return surveyed_blocks(part.read(request), request, survey, skip=skip)


def surveyed_blocks(
    blocks: Iterable[Rows], request: Request, survey: Survey, *, skip: bool
) -> Iterator[Rows]:
    for raw in media.decoded(blocks, request, survey.name, survey.decoded):
        survey.preparations.update(raw.preparations)
        survey.sparse |= raw.sparse
        survey.semicolons |= raw.semicolons
        survey.notes += raw.notes
        rows = _tidy(raw, request, survey)
        if skip:
            rows = _complete_rows(rows, request, survey)
        for name, values in rows.columns.items():
            evidence = survey.columns.setdefault(name, Evidence())
            if name not in survey.decoded:
                observe(evidence, name, values, rows, _kinds_to_try(name, request, survey))
        if len(survey.columns) > limits.COLUMNS:
            raise too_many_columns(survey.name)
        survey.rows += len(rows.places)
        if rows.clients is not None:
            survey.names_clients = True
            survey.client_bytes += text_bytes(rows.clients)
        if len(rows.places):
            yield rows


def check_start(part: Part, request: Request) -> None:
    """Raises any error that `surveyed` would raise for the part's first block."""
    survey = Survey(part.name)
    blocks = media.decoded(part.read(request), request, survey.name, survey.decoded)
    for raw in itertools.islice(blocks, 1):
        _complete_rows(_tidy(raw, request, survey), request, survey)


def too_many_columns(where: str) -> InputError:
    return InputError(
        f"{where} has over {limits.COLUMNS:,} columns, which is the limit. "
        "Save them as one array column, in NPZ or Parquet."
    )


def _tidy(raw: Rows, request: Request, survey: Survey) -> Rows:
    """Gives the columns the user's spelling of their names, and sets the client ids apart."""
    settings = request.settings
    flat = dict(arrays.flatten(raw.columns))
    if len(flat) > limits.COLUMNS:
        raise too_many_columns(survey.name)
    spellings = respell(flat, request.named)
    request = covering(request, spellings.values())
    survey.left_out |= set(settings.exclude) - set(request.settings.exclude)
    columns, untyped, naming = {}, set(), client_columns(settings.client)
    for found, name in spellings.items():
        values = flat[found]
        if name in survey.decoded:
            columns[name] = values
            continue
        if name in label_columns(settings):
            if _holds_names(values, name, request):
                survey.name_lists.add(name)
                columns[name] = _as_names(values, name, found in raw.untyped)
                continue
            if arrays.is_list(values.type):
                values = _one_label(values, name, raw, request, survey)
        if arrays.is_list(values.type) and holds_id_lists(name, request):
            columns[name] = padding.numbered_ids(values)
            continue
        as_text = name in naming or wanted_kind(name, request) == "text"
        if as_text or not arrays.is_number(arrays.leaf_type(values.type)):
            if arrays.is_list(values.type):
                survey.word_lists.add(name)
            try:
                values = arrays.as_text(values)
            except pa.ArrowException:
                if name not in naming and not is_needed(name, request):
                    survey.left_out.add(name)
                    continue
                raise InputError(
                    f"{survey.name}: column {name!r} holds {values.type}, which is neither "
                    "numbers, UTF-8 text, pictures nor sound. Decode it to arrays, or leave it out "
                    "with `exclude`."
                ) from None
        if name in naming:
            columns[name] = pc.utf8_trim(values, " \t") if found in raw.untyped else values
            continue
        is_untyped = found in raw.untyped or wanted_kind(name, request) in ("number", "date")
        is_untyped |= request.by_rule
        if is_untyped and values.type == pa.string() and not is_as_written(name, request):
            values = cells.clean(values)
            untyped.add(name)
        columns[name] = values
    clients = _take_clients(columns, raw, request, survey)
    if clients is not None:
        clients = arrays.as_text(clients)
    return Rows(columns, raw.places, raw.unit, frozenset(untyped), raw.sparse, clients)


def holds_id_lists(name: str, request: Request) -> bool:
    """Whether any lists in this column are lists of ids."""
    if column := (request.like or {}).get(name):
        return column.summary.padded and column.summary.as_written
    return request.settings.columns.get(name) == "id"


def _holds_names(values: pa.Array, name: str, request: Request) -> bool:
    """Whether each row of a label is a set of names, as in ["a", "b"] and ["b", "a"] alike."""
    settings, is_list = request.settings, arrays.is_list(values.type)
    kind, has_numbers = settings.columns.get(name), arrays.is_number(arrays.leaf_type(values.type))
    if like := (request.like or {}).get(name):
        return like.summary.name_lists
    if settings.label != name:  # one of several labels
        return False
    if settings.task == "multilabel":
        is_array = is_list and has_numbers and not kind
        return not (is_array and _passes(labels.multi_hot, values))
    if settings.task or kind or has_numbers or request.by_rule:
        return False
    if is_list:
        return not _passes(labels.check_single, values)
    return values.type == pa.string() and name_lists.spells_several(values)


def _passes(check: Callable[[pa.Array], object], lists: pa.Array) -> bool:
    try:
        check(lists)
    except labels.SeveralLabelsError:
        return False
    return True


def _as_names(values: pa.Array, name: str, is_untyped: bool) -> pa.Array:
    items = values.flatten() if arrays.is_list(values.type) else values
    if arrays.is_list(items.type) or (
        pa.types.is_floating(items.type) and pc.not_equal(items, pc.trunc(items)).true_count
    ):
        raise InputError(
            f"The label {name!r} holds {values.type}, and a multi-label row is a flat list of "
            "names, of class numbers, or of zeros and ones."
        )
    return name_lists.stored(cells.clean(values) if is_untyped else values)


def _one_label(lists: pa.Array, name: str, raw: Rows, request: Request, survey: Survey) -> pa.Array:
    """Converts a label of lists to the form that a model needs."""
    settings, like = request.settings, (request.like or {}).get(name)
    kind = settings.columns.get(name)
    is_multi_hot = like and like.shape and like.dtype in (np.bool_, np.float32)
    is_as_it_was = like and (like.shape or like.dtype == STRING) and not is_multi_hot
    if kind in ("text", "characters") or is_as_it_was:
        return lists
    try:
        if not arrays.is_number(arrays.leaf_type(lists.type)):
            labels.check_single(lists)  # otherwise ["a", "b"] and ["b", "a"] would be two classes
            return lists
        if not isinstance(settings, ForModel):
            return lists
        if settings.task == "regression":
            labels.check_single(lists)
        may_be_multi_hot = settings.label == name and not (settings.task or kind or like)
        if may_be_multi_hot and not _passes(labels.single_numbers, lists):
            is_multi_hot = True
        if is_multi_hot or settings.task == "multilabel":
            return labels.multi_hot(lists)
        values, width = labels.single_numbers(lists)
    except labels.SeveralLabelsError as error:
        raise InputError(
            f"{survey.name}, {raw.place(error.row)}: the label {name!r} holds several values, "
            f"{quote(str(lists[error.row].as_py()))}. If a row may have several classes, train "
            "with `task='multilabel'`. For several numbers, save a column for each, and name them "
            "all with `label`."
        ) from None
    if kind == "category":
        return lists
    if width > _MOST_GUESSED_CLASSES and not (settings.task or like or survey.rows):
        survey.notes.append(
            f"The one-hot label {name!r} is read as the numbers 0 to {width - 1:,}. Give "
            "`task='classification'`, so that they are not taken for amounts."
        )
    return values


def _take_clients(
    columns: dict[str, pa.Array], raw: Rows, request: Request, survey: Survey
) -> pa.Array | None:
    """Returns each row's client id, and removes the columns that make it up from `columns`."""
    naming = client_columns(request.settings.client)
    found = [name for name in naming if name in columns]
    if found and len(found) == len(naming):
        survey.has_client_column = True
    elif not (raw.sparse and naming and (found or (not request.is_test and raw.clients is None))):
        return raw.clients
    survey.joins_ids = len(naming) > 1
    absent = pa.nulls(len(raw.places), pa.string())
    return client_ids.join([columns.pop(name, absent) for name in naming])


def covering(request: Request, columns: Collection[str]) -> Request:
    """Returns the request with each nested column that it names replaced by its fields."""
    return dataclasses.replace(request, settings=covering_fields(request.settings, columns))


def is_needed(name: str, request: Request) -> bool:
    if request.appending:
        return name in (request.like or ())
    return is_used(name, request.settings) and (request.like is None or name in request.like)


def check_names(survey: Survey, names: list[str], request: Request) -> None:
    """Raises InputError if the settings name a column that is not among `names`."""
    settings = covering_fields(request.settings, names)
    needed = [*label_columns(settings), *(settings.features or ()), *(request.order_by or ())]
    if not request.is_test:
        naming = client_columns(settings.client)
        needed += [name for name in settings.columns if name not in naming]
        # An append takes `client` from its store, and its own format may name the clients.
        if not (survey.has_client_column or (request.appending and survey.names_clients)):
            needed = [*naming, *needed]
        if not survey.names_clients and not (settings.split_into or settings.client):
            raise InputError(
                f"Say who the clients of {survey.name} are: a column (`client=COL`), one for each "
                f"file (`client_per_file=True`), or simulated ones (`split_into=N`). "
                f"The columns are: {listing(names)}."
            )
    require_all((name for name in needed if name is not None), names, survey.name)


def _complete_rows(rows: Rows, request: Request, survey: Survey) -> Rows:
    settings = request.settings
    if not rows.sparse:  # a mistaken name is refused at the first block, however large the file
        survey.names_clients |= rows.clients is not None
        check_names(survey, list(rows.columns), request)
    needed = []
    if (ids := rows.clients) is not None:
        needed.append(("no client id", client_ids.complete(ids) if survey.joins_ids else ids))
    for name in label_columns(settings):
        label = rows.columns.get(name, pa.nulls(len(rows.places)))
        needed.append(("no label", label))
        kind = wanted_kind(name, request) or ("number" if request.by_rule else None)
        needed.append(("an infinite label", labels.finite(label, kind)))
    keep = np.ones(len(rows.places), bool)
    for cause, values in needed:
        lacking = keep & arrays.is_missing(values).to_numpy(zero_copy_only=False)
        if lacking.any():
            if not survey.skipped[cause] and rows.places[0]:
                first = rows.place(int(lacking.argmax()))
                survey.first_skips[cause] = (
                    f"{survey.name}, {first}, is its first row with {cause}."
                )
                survey.notes.append(survey.first_skips[cause])
            survey.skipped[cause] += int(lacking.sum())
            keep &= ~lacking
    if keep.all():
        return rows
    columns = {name: values.filter(keep) for name, values in rows.columns.items()}
    clients = None if rows.clients is None else rows.clients.filter(keep)
    return Rows(columns, rows.places[keep], rows.unit, rows.untyped, rows.sparse, clients)


def _kinds_to_try(name: str, request: Request, survey: Survey) -> list[str]:
    """Returns what the column's text may be parsed as: `number`, `date` or `clock` (a time)."""
    if kind := wanted_kind(name, request):
        return [kind, "clock"] if kind == "number" else [kind]
    kinds = [] if name in survey.word_lists else ["number"]
    # A label is not parsed as a date or a time, so that its classes keep their names.
    return kinds if name in label_columns(request.settings) else [*kinds, "date", "clock"]
