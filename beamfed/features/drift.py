"""Detects drift, by comparing the figures of new data with those of the old.

Each limit is wide enough that two samples of one source stay within it. A change in a mean or a
share must also exceed three standard errors, so that a small sample is not mistaken for drift.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from beamfed.features.profile import Figures, Profile
from beamfed.terminal import show

# A column is rescaled if its deviation changes by more than this factor. A change from kilograms to
# pounds is just over it.
_SCALE = 2
# The factor that applies instead if the column has few values, or only a few may have changed.
_SCALE_OF_FEW = 10
_FEW_VALUES = 30
_LEAST_VALUES = 5
_SHIFT = 1  # how far the mean may move, in deviations of the old data
_MORE_MISSING = 0.1
_MORE_UNKNOWN = 0.05
_CLASS_MIX = 0.15  # the share of the rows whose label would have to change
# A class that is absent counts as lost only if this many of its rows were expected.
_LOST_CLASS_ROWS = 50
_ERRORS = 3  # standard errors
_NORMAL_SPAN = 3.29  # deviations from the 5th to the 95th percentile of a normal distribution
_CLASSES_SHOWN = 4


class Comparison(NamedTuple):
    """One figure of one column in the old and the new data, and whether it has drifted."""

    column: str
    what: str  # a key of `_RULES`, "column" for a new column, or "dates"
    before: str
    now: str
    drifted: bool

    def describe(self) -> str:
        if self.what == "column":
            return f"The column {self.column!r} is new, and the model ignores it."
        if self.what == "dates":
            return (
                f"The dates of {self.column!r} have {self.now}, far from those that the model was "
                f"scaled for ({self.before}). If it is a timestamp, start a new series of runs "
                "with that column in `exclude`."
            )
        return f"The {self.what} of {self.column!r} was {self.before}, and is now {self.now}."


def compare(old: Profile, new: Profile) -> Iterator[Comparison]:
    for name, now in new.figures.items():
        before = old.figures.get(name, Figures())
        for what, rule in _RULES.items():
            if found := rule(before, now):
                yield Comparison(name, what, *found)


# A rule returns the old figure and the new one as text, and whether the change is drift. It
# returns None if it does not apply to the column.
_Found = tuple[str, str, bool] | None


def _scale(old: Figures, new: Figures) -> _Found:
    if old.mean is None or new.mean is None or old.deviation is None or new.deviation is None:
        return None
    # A few extreme values set a heavy-tailed column's deviation, so we compare its percentiles.
    if old.heavy_tailed and old.span and new.span is not None:
        assert old.median is not None and new.median is not None
        before, now = (f"median {show(f.median)}, 90% within {show(f.span)}" for f in (old, new))
        shift = abs(new.median - old.median) / old.span * _NORMAL_SPAN
        is_rescaled = new.varied >= _FEW_VALUES and _factor(old.span, new.span) > _SCALE_OF_FEW
    else:
        before, now = (f"mean {show(f.mean)}, deviation {show(f.deviation)}" for f in (old, new))
        if not old.deviation or old.varied < _LEAST_VALUES:
            return before, now, False  # there is no scale to measure a change by
        shift = abs(new.mean - old.mean) / old.deviation
        is_rescaled = _is_rescaled(old, new, _factor(old.deviation, new.deviation))
    has_moved = shift > _SHIFT + _ERRORS / math.sqrt(max(min(old.varied, new.varied), 1))
    return before, now, has_moved or is_rescaled


def _is_rescaled(old: Figures, new: Figures, factor: float) -> bool:
    # The new data has only one value. That is drift, unless other values were rare anyway.
    if not new.varied:
        return old.varied / old.rows * new.rows * (1 - (new.missing or 0)) >= _FEW_VALUES
    if old.span is None or new.span is None:
        spans_agree = True
    else:
        spans_agree = bool(old.span) and _factor(old.span, new.span) > _SCALE
    count = min(old.varied, new.varied)
    limit = _SCALE if spans_agree and count >= _FEW_VALUES else _SCALE_OF_FEW
    return count >= _LEAST_VALUES and factor > limit


def _factor(old: float, new: float) -> float:
    return max(new / old, old / new) if new else math.inf


def _missing(old: Figures, new: Figures) -> _Found:
    return _share(old.missing, new.missing, _MORE_MISSING, old, new)


def _unknown(old: Figures, new: Figures) -> _Found:
    return _share(old.unknown, new.unknown, _MORE_UNKNOWN, old, new)


def _share(before: float | None, now: float | None, most: float, *sides: Figures) -> _Found:
    if now is None or not (before or now):
        return None
    if before is None:
        return "unknown", _percent(now), False
    limit = most + _ERRORS * _error(before, sides)
    return _percent(before), _percent(now), now - before > limit


def _label_mix(old: Figures, new: Figures) -> _Found:
    if new.classes is None:
        return None
    before = old.classes or {}
    changes = {name: abs(share - before.get(name, 0)) for name, share in new.classes.items()}
    shown = sorted(sorted(changes, key=lambda name: -changes[name])[:_CLASSES_SHOWN])
    if old.classes is None:
        return "unknown", _mix(new.classes, shown), False
    # Rows with several labels make the shares add up to more than 1.
    total = max(sum(before.values()), 1)
    errors = [_error(share, (old, new)) for share in before.values()]
    chance = sum(errors) / 2 + _ERRORS * max(errors)
    is_lost = (
        not new.classes.get(name) and share * new.rows >= _LOST_CLASS_ROWS
        for name, share in before.items()
    )
    drifted = sum(changes.values()) / 2 > max(_CLASS_MIX * total, chance) or any(is_lost)
    return _mix(before, shown), _mix(new.classes, shown), drifted


def _error(share: float, sides: Sequence[Figures]) -> float:
    """Returns the standard error of the difference between two samples' shares."""
    return math.sqrt(max(share * (1 - share), 0) * sum(1 / side.rows for side in sides))


def _mix(shares: Mapping[str, float], shown: Sequence[str]) -> str:
    return ", ".join(f"{_percent(shares.get(name, 0))} {name!r}" for name in shown)


def _percent(share: float) -> str:
    return f"{100 * share:.3g}%"


_RULES = {
    "scale": _scale,
    "missing share": _missing,
    "share of new categories": _unknown,
    "label mix": _label_mix,
}
