"""Decides one type and shape for each column, from the surveys of all parts.

`converting.py` then converts the rows to those types.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from beamfed.data import limits
from beamfed.data.by_rule import Rule
from beamfed.data.ingest import fitting, padding
from beamfed.data.ingest.cells import READINGS, RIVALS
from beamfed.data.ingest.evidence import STRAY_SHARE, Evidence, Fit
from beamfed.data.ingest.survey import (
    Survey,
    covering,
    holds_id_lists,
    is_as_written,
    is_needed,
    too_many_columns,
    wanted_kind,
)
from beamfed.data.media import columns as media
from beamfed.data.names import listing, parents, respell
from beamfed.data.rows import Request
from beamfed.data.settings import ForModel, label_columns
from beamfed.data.store import Column
from beamfed.errors import InputError
from beamfed.protos import store_pb2 as pb
from beamfed.records.tensors import STRING, DType

_FLOAT = np.dtype(np.float64)
_MOST_NOTES = 20
_HOW_TO_SETTLE = {
    "decimal": (
        "has a decimal mark or a thousands mark. Say which with `decimal='.'` or `decimal=','`"
    ),
    "date_order": "starts with the day or the month. Say which with `date_order='dmy'` or mdy",
}
# Maps each of the store's columns to its name in one part, and to the reading of its text there.
Recipe = dict[str, tuple[str, str | None]]
# One column's evidence in each part that has the column, with that part's survey.
_Seen = list[tuple[Survey, Evidence]]


@dataclass(frozen=True)
class Schema:
    columns: dict[str, Column]
    recipes: list[Recipe]  # one for each part
    bytes: int  # of all rows once they are typed, whatever format they came in
    notes: list[str]
    inferred_readings: set[str]  # the columns in which a `Rule` would read some cell differently


def decide(surveys: Sequence[Survey], request: Request) -> Schema:
    """Decides the columns of the store, and how each part's cells are to be converted."""
    notes = media.check([survey.decoded for survey in surveys], request)
    own_names = _match_names(surveys, request)
    request = covering(request, own_names)
    if request.appending:
        own_names = fitting.stored_columns(surveys, own_names, request, notes)
    _check_alike(surveys, own_names, request)
    rows = sum(survey.rows for survey in surveys)
    proven = [_proven_readings(survey) for survey in surveys]
    columns, size = {}, sum(survey.client_bytes for survey in surveys)
    recipes: list[Recipe] = [{} for _ in surveys]
    rule, inferred = Rule(request.settings.decimal, request.settings.date_order), set()
    # Private work parses stored text by itself, so it needs no notes on what became text.
    type_notes = [] if request.by_rule else notes
    for name, owners in own_names.items():
        if any(own in surveys[part].decoded for part, own in owners.items()):
            columns[name], remarks = _media_column(name, owners, surveys, request)
            notes += remarks
            size += rows * columns[name].dtype.itemsize * math.prod(columns[name].shape)
            for part, own in owners.items():
                recipes[part][name] = own, media.PACKED
            continue
        seen = [(surveys[part], surveys[part].columns[own]) for part, own in owners.items()]
        has_names = _has_name_lists(name, seen, request, notes)
        kind = "text" if has_names else _decide_kind(name, seen, request, type_notes)
        is_padded = False
        readings = [
            _choose_reading(name, kind, survey, evidence, proven[part], seen, request)
            for part, (survey, evidence) in zip(owners, seen, strict=True)
        ]
        if kind == "number" and "" not in readings and not wanted_kind(name, request):
            kind = _number_or_code(name, seen, readings, rows, request, type_notes)
        if kind == "text" or "" in readings:
            if request.by_rule and is_needed(name, request):
                _check_no_arrays_wanted(name, request)
            readings = [None] * len(seen)
            dtype, shape = STRING, tuple[int, ...]()
            size += 4 * rows + sum(evidence.text_bytes for _, evidence in seen)
        elif padded := _padded_type(name, seen, rows, request, notes):
            (dtype, shape), is_padded = padded, True
            size += rows * dtype.itemsize * math.prod(shape)
        else:
            dtype = _FLOAT if kind == "date" else _dtype(seen, readings, rows)
            if request.appending and request.like:
                dtype = fitting.stored_dtype(request.like[name], dtype, seen, readings, surveys)
            dtype, shape = _type_and_shape(name, dtype, seen, rows, request)
            if request.by_rule and shape and is_needed(name, request):
                _check_stays_uint8(name, dtype, seen)
            size += rows * dtype.itemsize * math.prod(shape)
            notes += _notes_on_overruled_options(name, seen, readings, request)
            pairs = zip(readings, seen, strict=True)
            if not all(rule.agrees_with(r, evidence) for r, (_, evidence) in pairs if r):
                inferred.add(name)
            if request.by_rule:
                notes += _notes_on_decimal_points(name, seen, request)
        summary = pb.ColumnSummary(
            as_written=is_as_written(name, request), padded=is_padded, name_lists=has_names
        )
        is_date = kind == "date" and dtype != STRING
        prepared = surveys[0].preparations.get(name, "")
        columns[name] = Column(name, dtype, shape, is_date, summary, prepared)
        for (part, own), reading in zip(owners.items(), readings, strict=True):
            recipes[part][name] = own, reading
    for survey in surveys:
        notes += survey.notes if survey.rows else [f"{survey.name} has no usable rows."]
    return Schema(columns, recipes, size, notes[:_MOST_NOTES], inferred)


def _media_column(
    name: str, owners: Mapping[int, str], surveys: Sequence[Survey], request: Request
) -> tuple[Column, list[str]]:
    """Returns a column of pictures or sound, and notes on it. A part may have only nulls in it."""
    parts = [
        (surveys[part].decoded.get(own), surveys[part].columns[own]) for part, own in owners.items()
    ]
    kinds = {seen.kind for seen, _ in parts if seen}
    if len(kinds) > 1 or any(evidence.present for _, evidence in parts):
        raise InputError(
            f"Column {name!r} holds pictures or sound in some rows, and something else in "
            "others. Separate those rows into another data set."
        )
    return media.settle(
        name, [seen for seen, _ in parts if seen], sum(s.rows for s in surveys), request
    )


def _match_names(surveys: Sequence[Survey], request: Request) -> dict[str, dict[int, str]]:
    """Matches the parts' columns by name.

    Returns each column's own name in each part that has it.
    """
    names: dict[str, dict[int, str]] = {}
    for part, survey in enumerate(surveys):
        # In private work, the first client to have a key must not choose its spelling for all.
        earlier = () if request.by_rule and survey.sparse else names
        for own, name in respell(survey.columns, earlier).items():
            names.setdefault(name, {})[part] = own
        if len(names) > limits.COLUMNS:
            raise too_many_columns(survey.name)
    # In JSON, a null in place of an object is not a column beside that object's fields.
    nested = {parent for name in names for parent in parents(name)}
    for name in nested.intersection(names):
        found = [(surveys[part], own) for part, own in names[name].items()]
        is_empty = all(survey.sparse and not survey.columns[own].present for survey, own in found)
        if is_empty and name not in (request.like or ()):
            del names[name]
    return names


def _check_alike(
    surveys: Sequence[Survey], names: dict[str, dict[int, str]], request: Request
) -> None:
    for part, survey in enumerate(surveys):
        lacks = [n for n, owners in names.items() if part not in owners and is_needed(n, request)]
        if lacks and survey.rows and not survey.sparse:
            other = surveys[next(iter(names[lacks[0]]))].name
            raise InputError(
                f"{survey.name} lacks columns that {other} has: {listing(lacks, 5)}. "
                "Give the files the same columns, or leave those out with `exclude`."
            )


def _fitting_readings(evidence: Evidence, kind: str) -> list[str]:
    fits = evidence.fits.items()
    return [name for name, fit in fits if READINGS[name].kind == kind and not fit.misses]


def _has_name_lists(name: str, seen: _Seen, request: Request, notes: list[str]) -> bool:
    if like := (request.like or {}).get(name):
        return like.summary.name_lists
    if not any(name in survey.name_lists for survey, _ in seen):
        return False
    for survey, evidence in seen:
        if place := next((place for shape, place in evidence.shapes.items() if shape), None):
            raise InputError(
                f"{survey.name}, {place}: the label {name!r} looks like zeros and ones for each "
                "class here, and like a list of classes elsewhere. If all are lists of classes, "
                f"give `columns={{{name!r}: 'category'}}`."
            )
    if not request.settings.task and any(survey.skipped["no label"] for survey, _ in seen):
        notes.append(
            f"To be sure that a row with an empty list in {name!r} is kept, as one that has none "
            "of the classes, give `task='multilabel'`."
        )
    return True


def _padded_type(
    name: str, seen: _Seen, rows: int, request: Request, notes: list[str]
) -> tuple[DType, tuple[int, ...]] | None:
    """Returns the type and shape of a column whose lists are to be padded, or else None."""
    evidence = [e for _, e in seen]
    shapes, longest = {shape for e in evidence for shape in e.shapes}, padding.longest(evidence)
    if like := (request.like or {}).get(name):
        if not like.summary.padded:
            return None
        if shapes and (longest is None or longest[1:] != like.shape[1:]):
            raise InputError(
                f"Column {name!r} must hold lists of numbers, of shapes up to {list(like.shape)}, "
                "as it did before."
            )
        if like.dtype == np.float64 and not all(e.whole for e in evidence):
            raise InputError(f"Column {name!r} has fractions in its lists, which held integers.")
        if longest and longest > like.shape and request.appending:
            raise InputError(
                f"Column {name!r} has lists of up to {longest[0]:,} items, and the store has room "
                f"for {like.shape[0]:,}. Cut them, or partition all of the files into a new store."
            )
        if longest and longest > like.shape:
            notes.append(
                f"Column {name!r} has lists of up to {longest[0]:,} items, and the training data "
                f"had up to {like.shape[0]:,}. A longer one keeps only its end."
            )
        return like.dtype, like.shape
    is_label = isinstance(request.settings, ForModel) and name in label_columns(request.settings)
    if is_label or not longest or not (len(shapes) > 1 or holds_id_lists(name, request)):
        return None
    padding.check_growth(name, longest, rows, evidence)
    if huge := [f"{survey.name}, {e.first_huge}" for survey, e in seen if e.first_huge]:
        raise InputError(f"{huge[0]} in column {name!r} is too large for float32. Mend it.")
    has_floats = any(dtype.kind == "f" for e in evidence for dtype in e.dtypes)
    return np.dtype(np.float32 if has_floats else np.float64), longest


def _decide_kind(name: str, seen: _Seen, request: Request, notes: list[str]) -> str:
    """Decides whether a column is read as "number", "date" or "text"."""
    shapes = {shape for _, evidence in seen for shape in evidence.shapes}
    is_odd = (() in shapes and len(shapes) > 1) or (None in shapes and seen[0][0].sparse)
    if request.by_rule and is_odd:
        return "text"
    if wanted := wanted_kind(name, request):
        if not (any(shapes) and holds_id_lists(name, request)):
            return wanted
        if () in shapes:
            raise InputError(f"Column {name!r} has both lists of ids and single ones. Use lists.")
        return "number"
    if not is_needed(name, request) and (None in shapes or len(shapes) > 1):
        return "text"
    texts = [(survey, evidence) for survey, evidence in seen if evidence.fits]
    typed = {evidence.dates for _, evidence in seen if evidence.dtypes and evidence.present}
    is_typed_text = any(evidence.typed_text for _, evidence in texts)
    for kind in ("number", "date"):
        hits = sum(fit.hits for _, evidence in texts for fit in evidence.fits.values())
        if typed <= {kind == "date"} and all(
            _fitting_readings(evidence, kind) for _, evidence in texts
        ):
            # A label of 0, 1 and "none" has three classes.
            blanks = name in label_columns(request.settings) and any(e.gaps for _, e in texts)
            if blanks or not (hits or typed or not texts):
                return "text"
            is_clock = all("clock" in _fitting_readings(evidence, kind) for _, evidence in texts)
            if kind == "number" and is_typed_text and not is_clock:
                notes += _notes_on_numbers_as_text(name, texts, request)
                return "text"
            return kind
    for kind in ("date",) if is_typed_text else ("number", "date"):
        best = [(survey, _best_fit(evidence, kind)) for survey, evidence in texts]
        misses = sum(fit.misses for _, fit in best)
        total = sum(evidence.present for _, evidence in seen)
        most_strays = max(1 if total > 3 else 0, STRAY_SHARE * total)
        if 0 < misses <= most_strays and is_needed(name, request):
            survey, fit = next(pair for pair in best if pair[1].misses)
            notes.append(
                f"Column {name!r} is read as text, since {misses:,} of its {total:,} cells hold no "
                f"{kind} ({survey.name}, {fit.first_miss}). If it should be {kind}s, mend those."
            )
    return "text"


def _notes_on_numbers_as_text(name: str, texts: _Seen, request: Request) -> Iterator[str]:
    """Yields a note on numbers that a typed file holds as text, unless they are clearly codes."""
    fits = [evidence.fits[_fitting_readings(evidence, "number")[0]] for _, evidence in texts]
    is_label = name in label_columns(request.settings)
    are_classes = is_label and not any(fit.fractions for fit in fits)
    are_truths = all("truth" in _fitting_readings(evidence, "number") for _, evidence in texts)
    are_codes = any(fit.first_padded or fit.first_long for fit in fits)
    if is_needed(name, request) and not (are_classes or are_truths or are_codes):
        yield (
            f"Column {name!r} holds numbers as text, and is read as text. Give "
            f"`columns={{{name!r}: 'number'}}` if they are amounts, or "
            f"`columns={{{name!r}: 'category'}}` if they are codes."
        )


def _number_or_code(
    name: str,
    seen: _Seen,
    readings: Sequence[str | None],
    rows: int,
    request: Request,
    notes: list[str],
) -> str:
    """Returns "text" for whole numbers that would lose digits as numbers, and else "number"."""
    settings = request.settings
    is_target = name in label_columns(settings) and settings.task == "regression"
    fits = [(s, e.fits[r]) for (s, e), r in zip(seen, readings, strict=True) if r is not None]
    is_plain = all(e.whole and set(e.shapes) <= {()} for _, e in seen)
    if is_target or not is_plain or any(fit.fractions for _, fit in fits):
        return "number"
    causes = [f"{s.name}, {f.first_padded} has a leading zero" for s, f in fits if f.first_padded]
    if _dtype(seen, readings, rows).kind == "f":
        long = [f"{s.name}, {fit.first_long}" for s, fit in fits if fit.first_long]
        long += [
            f"{survey.name}, {extreme}"
            for survey, e in seen
            if any(dtype.kind in "iu" for dtype in e.dtypes)
            and abs(extreme := max(e.low, e.high, key=abs)) > 2**53
        ]
        causes += [f"{cell} has too many digits to be held exactly" for cell in long]
    if causes and is_needed(name, request):
        notes.append(
            f"Column {name!r} is read as text, since {causes[0]}. "
            f"If it holds amounts and not codes, give `columns={{{name!r}: 'number'}}`."
        )
    return "text" if causes else "number"


def _best_fit(evidence: Evidence, kind: str) -> Fit:
    fits = (fit for name, fit in evidence.fits.items() if READINGS[name].kind == kind)
    return min(fits, key=lambda fit: fit.misses)


def _proven_readings(survey: Survey) -> set[str]:
    """Returns the readings that this part is known to use.

    A reading is known if it fits some column of the part which its rival does not fit.
    """
    return {
        one
        for evidence in survey.columns.values()
        for pair in RIVALS.values()
        for one, other in (pair, pair[::-1])
        if evidence.fits and not evidence.fits[one].misses and evidence.fits[other].misses
    }


def _choose_reading(
    name: str,
    kind: str,
    survey: Survey,
    evidence: Evidence,
    proven: set[str],
    seen: _Seen,
    request: Request,
) -> str | None:
    """Chooses the reading for one part's text in this column.

    Returns None if there is no text to parse, and "" if the whole column must stay text.
    """
    if kind == "text" or not evidence.fits:
        return None
    if request.by_rule:
        rule = Rule(request.settings.decimal, request.settings.date_order)
        return rule.reading_for(kind, evidence) or ""
    fits = _fitting_readings(evidence, kind)
    if not fits and not is_needed(name, request):
        return ""
    if not fits:
        why = f"{request.like_name} has" if name in (request.like or ()) else "`columns` asks for"
        raise InputError(
            f"{survey.name}, {_best_fit(evidence, kind).first_miss} is not a {kind}, which is "
            f"what {why} in column {name!r}. Mend the cell, or empty it."
        )
    option = "decimal" if kind == "number" else "date_order"
    pair = RIVALS[option]
    if option not in evidence.disputes or not set(pair) <= set(fits):
        return fits[0]
    if said := getattr(request.settings, option):
        return str(said)
    if len(known := proven.intersection(pair)) == 1:
        return known.pop()
    if option == "decimal" and "." in evidence.disputes[option] and not survey.semicolons:
        return "."
    elsewhere = {found[0] for _, other in seen if len(found := _fitting_readings(other, kind)) == 1}
    if len(elsewhere) == 1 and elsewhere <= set(pair):
        return elsewhere.pop()
    if not is_needed(name, request):
        return ""
    raise InputError(
        f"{survey.name}, {evidence.disputes[option]} is ambiguous: nothing shows whether column "
        f"{name!r} {_HOW_TO_SETTLE[option]}"
    )


def _notes_on_overruled_options(
    name: str, seen: _Seen, readings: Sequence[str | None], request: Request
) -> Iterator[str]:
    """Yields a note for each part where a cell rules out the user's `decimal` or `date_order`."""
    for (survey, evidence), reading in zip(seen, readings, strict=True):
        for option, pair in RIVALS.items():
            said = getattr(request.settings, option)
            if said and reading in pair and evidence.fits[said].misses and is_needed(name, request):
                yield (
                    f"Column {name!r} is read with `{option}={reading!r}` and not "
                    f"{said} because of {survey.name}, {evidence.fits[said].first_miss}. "
                    "If that cell is the mistake, mend it."
                )


def _notes_on_decimal_points(name: str, seen: _Seen, request: Request) -> Iterator[str]:
    """Yields a note for each part whose semicolons suggest that a decimal point is misread."""
    if not is_needed(name, request):
        return
    for survey, evidence in seen:
        if survey.semicolons and "decimal" in evidence.disputes and not request.settings.decimal:
            yield (
                f"{survey.name}, {evidence.disputes['decimal']} in column {name!r} is read with a "
                "decimal point, as private work reads all numbers. Otherwise give `decimal=','`."
            )


def _check_no_arrays_wanted(name: str, request: Request) -> None:
    if (like := (request.like or {}).get(name)) and like.shape and like.dtype != STRING:
        raise InputError(
            f"Column {name!r} must hold numbers of shape {list(like.shape)} in every row, as in "
            f"{request.like_name}. Mend the other rows, or leave them out."
        )


def _check_stays_uint8(name: str, dtype: DType, seen: _Seen) -> None:
    """Raises InputError if private work would store a uint8 array as another type.

    Only uint8 is scaled for a model, so one client's missing value would change everyone's inputs.
    """
    if dtype != np.uint8 and any(np.dtype(np.uint8) in e.dtypes for _, e in seen):
        raise InputError(
            f"Column {name!r} holds bytes, but some rows have gaps or other numbers. In private "
            "work those must not change how the rest are read. Mend those rows, or leave them out."
        )


def _has_gaps(seen: _Seen, rows: int) -> bool:
    return sum(e.present for _, e in seen) < rows or any(e.gaps for _, e in seen)


def _dtype(seen: _Seen, readings: Sequence[str | None], rows: int) -> DType:
    dtypes = {dtype for _, evidence in seen for dtype in evidence.dtypes}
    for (_, evidence), reading in zip(seen, readings, strict=True):
        if reading is not None:
            number = np.int64 if evidence.fits[reading].whole else np.float64
            dtypes.add(np.dtype(bool if reading == "truth" else number))
    dtype: DType = np.result_type(*sorted(dtypes, key=str)) if dtypes else _FLOAT
    return _FLOAT if dtype.kind != "f" and _has_gaps(seen, rows) else dtype


def _type_and_shape(
    name: str, dtype: DType, seen: _Seen, rows: int, request: Request
) -> tuple[DType, tuple[int, ...]]:
    """Returns the column's type and shape, and raises InputError if its rows differ in shape.

    If the data must match another store, that store's type is used wherever it loses nothing.
    """
    places = {
        shape: f"{survey.name}, {place}"
        for survey, evidence in reversed(seen)
        for shape, place in evidence.shapes.items()
    }
    if None in places or len(places) > 1:
        place = places.get(None) or " and ".join(list(places.values())[:2])
        if name in label_columns(request.settings):
            raise InputError(
                f"The rows of the label {name!r} differ in form ({place}). If a row may have "
                "several classes, give `task='multilabel'`."
            )
        raise InputError(
            f"The lists in column {name!r} differ in length ({place}). Pad them to one length, "
            f"read them as words with `columns={{{name!r}: 'text'}}`, "
            "or leave them out with `exclude`."
        )
    like = (request.like or {}).get(name)
    shape = next(iter(places), like.shape if like else ()) or ()
    if dtype.itemsize * math.prod(shape) > limits.ROW_BYTES:
        raise InputError(
            f"One row of column {name!r} has shape {list(shape)}, which is over the limit of "
            f"{limits.ROW_BYTES >> 20} MiB. The first axis of an array must be its rows."
        )
    if like is None:
        return dtype, shape
    flat = len(shape) < 2 or len(like.shape) < 2
    squeezed = [n for n in shape if n != 1] == [n for n in like.shape if n != 1]
    if math.prod(shape) != math.prod(like.shape) or not (flat or squeezed):
        raise InputError(
            f"Column {name!r} has rows of shape {list(shape)} ({places[shape]}), and in "
            f"{request.like_name} {list(like.shape)}. Give it the same shape."
        )
    if like.dtype.kind == "f" and (not shape or dtype != np.uint8):
        huge = [f"{survey.name}, {e.first_huge}" for survey, e in seen if e.first_huge]
        if huge and like.dtype == np.float32 and is_needed(name, request):
            raise InputError(
                f"{huge[0]} in column {name!r} is too large for float32, which is the column's "
                "type in training. Mend the number, or make it NaN."
            )
        return like.dtype, like.shape
    if (
        like.dtype.kind != "f"
        and not _has_gaps(seen, rows)
        and _holds_all_values(like.dtype, dtype, seen)
    ):
        return like.dtype, like.shape
    if shape and np.uint8 in (dtype, like.dtype):  # only uint8 is scaled for a model
        raise InputError(
            f"Column {name!r} holds {dtype} ({places[shape]}), and in {request.like_name} "
            f"{like.dtype}. Give it the same type and scale."
        )
    return dtype, like.shape


def _holds_all_values(target: DType, dtype: DType, seen: _Seen) -> bool:
    if np.can_cast(dtype, target):
        return True
    low, high = (0, 1) if target.kind == "b" else (np.iinfo(target).min, np.iinfo(target).max)
    return all(not e.fits and e.whole and low <= e.low and e.high <= high for _, e in seen)
