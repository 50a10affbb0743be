"""Decides one type and shape for each column, from the surveys of all parts.

`converting.py` then converts the rows to those types.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from beamfed.data import limits
from beamfed.data.by_rule import Rule
from beamfed.data.ingest import fitting
from beamfed.data.ingest.kinds import decide_kind, has_name_lists, number_or_code
from beamfed.data.ingest.readings import (
    choose_reading,
    notes_on_decimal_points,
    notes_on_overruled_options,
    proven_readings,
)
from beamfed.data.ingest.stored_types import (
    check_no_arrays_wanted,
    check_stays_uint8,
    common_dtype,
    padded_type,
    type_and_shape,
)
from beamfed.data.ingest.survey import (
    Survey,
    covering,
    is_as_written,
    is_needed,
    too_many_columns,
    wanted_kind,
)
from beamfed.data.media import columns as media
from beamfed.data.names import listing, parents, respell
from beamfed.data.rows import Request
from beamfed.data.store import Column
from beamfed.errors import InputError
from beamfed.protos import store_pb2 as pb
from beamfed.records.tensors import STRING

_MOST_NOTES = 20
# Maps each of the store's columns to its name in one part, and to the reading of its text there.
Recipe = dict[str, tuple[str, str | None]]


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
    proven = [proven_readings(survey) for survey in surveys]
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
        has_names = has_name_lists(name, seen, request, notes)
        kind = "text" if has_names else decide_kind(name, seen, request, type_notes)
        is_padded = False
        readings = [
            choose_reading(name, kind, survey, evidence, proven[part], seen, request)
            for part, (survey, evidence) in zip(owners, seen, strict=True)
        ]
        if kind == "number" and "" not in readings and not wanted_kind(name, request):
            kind = number_or_code(name, seen, readings, rows, request, type_notes)
        if kind == "text" or "" in readings:
            if request.by_rule and is_needed(name, request):
                check_no_arrays_wanted(name, request)
            readings = [None] * len(seen)
            dtype, shape = STRING, tuple[int, ...]()
            size += 4 * rows + sum(evidence.text_bytes for _, evidence in seen)
        elif padded := padded_type(name, seen, rows, request, notes):
            (dtype, shape), is_padded = padded, True
            size += rows * dtype.itemsize * math.prod(shape)
        else:
            dtype = np.dtype(np.float64) if kind == "date" else common_dtype(seen, readings, rows)
            if request.appending and request.like:
                dtype = fitting.stored_dtype(request.like[name], dtype, seen, readings, surveys)
            dtype, shape = type_and_shape(name, dtype, seen, rows, request)
            if request.by_rule and shape and is_needed(name, request):
                check_stays_uint8(name, dtype, seen)
            size += rows * dtype.itemsize * math.prod(shape)
            notes += notes_on_overruled_options(name, seen, readings, request)
            pairs = zip(readings, seen, strict=True)
            if not all(rule.agrees_with(r, evidence) for r, (_, evidence) in pairs if r):
                inferred.add(name)
            if request.by_rule:
                notes += notes_on_decimal_points(name, seen, request)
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
