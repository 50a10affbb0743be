"""Decides the type and shape with which a column of numbers is stored."""

import math
from collections.abc import Sequence

import numpy as np

from beamfed.data import limits
from beamfed.data.ingest import padding
from beamfed.data.ingest.survey import (
    Sightings,
    holds_id_lists,
    is_needed,
)
from beamfed.data.rows import Request
from beamfed.data.settings import ForModel, label_columns
from beamfed.errors import InputError
from beamfed.records.tensors import STRING, DType

_FLOAT = np.dtype(np.float64)


def common_dtype(seen: Sightings, readings: Sequence[str | None], rows: int) -> DType:
    dtypes = {dtype for _, evidence in seen for dtype in evidence.dtypes}
    for (_, evidence), reading in zip(seen, readings, strict=True):
        if reading is not None:
            number = np.int64 if evidence.fits[reading].whole else np.float64
            dtypes.add(np.dtype(bool if reading == "truth" else number))
    dtype: DType = np.result_type(*sorted(dtypes, key=str)) if dtypes else _FLOAT
    return _FLOAT if dtype.kind != "f" and has_gaps(seen, rows) else dtype


def type_and_shape(
    name: str, dtype: DType, seen: Sightings, rows: int, request: Request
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
        and not has_gaps(seen, rows)
        and _holds_all_values(like.dtype, dtype, seen)
    ):
        return like.dtype, like.shape
    if shape and np.uint8 in (dtype, like.dtype):  # only uint8 is scaled for a model
        raise InputError(
            f"Column {name!r} holds {dtype} ({places[shape]}), and in {request.like_name} "
            f"{like.dtype}. Give it the same type and scale."
        )
    return dtype, like.shape


def padded_type(
    name: str, seen: Sightings, rows: int, request: Request, notes: list[str]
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


def check_no_arrays_wanted(name: str, request: Request) -> None:
    if (like := (request.like or {}).get(name)) and like.shape and like.dtype != STRING:
        raise InputError(
            f"Column {name!r} must hold numbers of shape {list(like.shape)} in every row, as in "
            f"{request.like_name}. Mend the other rows, or leave them out."
        )


def check_stays_uint8(name: str, dtype: DType, seen: Sightings) -> None:
    """Raises InputError if private work would store a uint8 array as another type.

    Only uint8 is scaled for a model, so one client's missing value would change everyone's inputs.
    """
    if dtype != np.uint8 and any(np.dtype(np.uint8) in e.dtypes for _, e in seen):
        raise InputError(
            f"Column {name!r} holds bytes, but some rows have gaps or other numbers. In private "
            "work those must not change how the rest are read. Mend those rows, or leave them out."
        )


def has_gaps(seen: Sightings, rows: int) -> bool:
    return sum(e.present for _, e in seen) < rows or any(e.gaps for _, e in seen)


def _holds_all_values(target: DType, dtype: DType, seen: Sightings) -> bool:
    if np.can_cast(dtype, target):
        return True
    low, high = (0, 1) if target.kind == "b" else (np.iinfo(target).min, np.iinfo(target).max)
    return all(not e.fits and e.whole and low <= e.low and e.high <= high for _, e in seen)
