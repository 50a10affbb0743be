"""Merges the surveys of a part's spans, which were read in parallel, into one survey."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Iterable
from typing import Any

from beamfed.data.ingest.survey import Survey

_MERGE_BY_FIELD: dict[str, Callable[[Any, Any], Any]] = {
    "whole": operator.and_,
    "low": min,
    "high": max,
}


def joined(surveys: Iterable[Survey]) -> Survey:
    """Merges the surveys, which must be in the order of the part's rows."""
    return functools.reduce(_followed_by, surveys)


def _followed_by(earlier: Survey, later: Survey) -> Survey:
    told = {note for cause, note in later.first_skips.items() if cause in earlier.first_skips}
    notes = [note for note in later.notes if note not in told and note not in earlier.notes]
    both: Survey = _merged(earlier, dataclasses.replace(later, notes=notes))
    return both


def _merged(earlier: Any, later: Any) -> Any:
    """Merges two values: counts add up, flags are or-ed, and the earlier text is kept."""
    if dataclasses.is_dataclass(earlier):
        for field in dataclasses.fields(earlier):
            pair = getattr(earlier, field.name), getattr(later, field.name)
            setattr(earlier, field.name, _MERGE_BY_FIELD.get(field.name, _merged)(*pair))
        return earlier
    if isinstance(earlier, dict):
        for key, value in later.items():
            earlier[key] = _merged(earlier[key], value) if key in earlier else value
        return earlier
    if isinstance(earlier, bool | str):
        return earlier or later
    return earlier | later if isinstance(earlier, set) else earlier + later
