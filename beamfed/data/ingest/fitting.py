"""Checks that rows which are to be appended fit the store's columns."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from beamfed.data.ingest.evidence import Evidence
from beamfed.data.ingest.stored_types import has_gaps
from beamfed.data.ingest.survey import Sightings, Survey
from beamfed.data.names import listing
from beamfed.data.rows import Request
from beamfed.data.settings import is_used
from beamfed.data.store import Column
from beamfed.errors import InputError
from beamfed.records.tensors import DType

_REBUILD = "or partition all of the files into a new store, and repeat any `forget` on it"


def stored_columns(
    surveys: Sequence[Survey],
    names: Mapping[str, dict[int, str]],
    request: Request,
    notes: list[str],
) -> dict[str, dict[int, str]]:
    """Returns the store's columns in order, each with its name in every part that has it.

    Raises InputError if a part lacks one of them, or has a used column that the store lacks. A part
    whose rows may omit columns, as in JSON, may lack any.
    """
    stored = request.like or {}
    for part, survey in enumerate(surveys):
        lacks = [name for name in stored if part not in names.get(name, ())]
        if lacks and survey.rows and not survey.sparse:
            raise InputError(
                f"{survey.name} lacks columns that the store has: {listing(lacks, 5)}. "
                f"Give it the store's columns, {_REBUILD}."
            )
    extra = [name for name in names if name not in stored]
    if used := [name for name in extra if is_used(name, request.settings)]:
        raise InputError(
            f"{surveys[min(names[used[0]])].name} has columns that the store lacks: "
            f"{listing(used, 5)}. Leave them out with `exclude`, {_REBUILD}."
        )
    if extra:
        notes.append(f"Columns that the store lacks were left out: {listing(extra, 5)}.")
    return {name: names.get(name, {}) for name in stored}


def stored_dtype(
    column: Column,
    dtype: DType,
    seen: Sightings,
    readings: Sequence[str | None],
    surveys: Sequence[Survey],
) -> DType:
    """Returns the type for a column's new values, or raises if the store cannot hold them.

    It is the store's type, except that whole numbers become float64 if a value is missing.
    """
    if column.shape and dtype == np.uint8 and column.dtype != np.uint8:
        return dtype  # only uint8 is scaled for a model, so `type_and_shape` refuses this change
    gaps = has_gaps(seen, sum(survey.rows for survey in surveys))
    causes = [
        f"{survey.name}{cause}"
        for (survey, evidence), reading in zip(seen, readings, strict=True)
        if (cause := _misfit(column, evidence, reading))
    ]
    if gaps and column.shape and column.dtype.kind != "f":
        places = (f"{survey.name}, {e.first_gap}" for survey, e in seen if e.first_gap)
        causes.append(f"{next(places, 'A row')} lacks a value")
    if causes:
        holds = "dates" if column.is_date else column.dtype.name
        raise InputError(
            f"{causes[0]} in column {column.name!r}, which holds {holds} in the store. "
            f"Mend the file, {_REBUILD}."
        )
    return np.dtype(np.float64) if gaps and column.dtype.kind != "f" else column.dtype


def _misfit(column: Column, evidence: Evidence, reading: str | None) -> str | None:
    """Says what the column's type cannot hold, as a phrase to follow a file's name, or None."""
    if evidence.dtypes and evidence.present and evidence.dates != column.is_date:
        return " has dates" if evidence.dates else " has plain numbers"
    fit = evidence.fits[reading] if reading else evidence
    low, high = min(fit.low, evidence.low), max(fit.high, evidence.high)
    if column.dtype.kind == "f":
        limit = float(np.finfo(column.dtype).max)
        too_large = [number for number in (low, high) if limit < abs(number) < math.inf]
        return f" has {too_large[0]:g}" if too_large else None
    if fraction := fit.first_fraction or evidence.first_fraction:
        return f", {fraction} is a fraction"
    least, most = (0, 1) if column.dtype.kind == "b" else _range_of(column.dtype)
    outside = [number for number in (low, high) if not least <= number <= most]
    if not fit.whole and not outside and not evidence.gaps:
        return " has a number with too many digits"
    finite = [number for number in outside if math.isfinite(number)]
    return f" has {finite[0]:,.0f}" if finite else None


def _range_of(dtype: DType) -> tuple[int, int]:
    return np.iinfo(dtype).min, np.iinfo(dtype).max
