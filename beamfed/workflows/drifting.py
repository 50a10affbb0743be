"""Before a run's first round, compares its data with the data of the run of `init_from`."""

import logging
import math
from collections.abc import Iterator, Sequence
from typing import Any

from beamfed.data.names import fold, listing
from beamfed.data.settings import client_columns, covering_fields, is_used
from beamfed.data.store import Store
from beamfed.errors import GateError, InputError
from beamfed.features import drift
from beamfed.features.drift import Comparison
from beamfed.features.encodings import Category, scale_in_words
from beamfed.features.fitted import Features
from beamfed.features.profile import Profile
from beamfed.runs.stored import StoredRun
from beamfed.terminal import table_lines
from beamfed.workflows import other_data
from beamfed.workflows.spec import TrainSpec

_MOST_SHOWN = 30
_MOST_TOLD = 10
_log = logging.getLogger(__name__)


def profile_of(spec: TrainSpec, store: Store, features: Features) -> Profile | None:
    """Returns the statistics that a later run compares its data with.

    A private run has none, unless the statistics of its data are public.
    """
    if spec.privacy and not (spec.privacy.public_statistics or store.manifest.public):
        if spec.on_drift == "fail":
            raise InputError(
                "`on_drift='fail'` would release exact figures of a private run's data. Leave it "
                "out, or say that those figures are no secret, with `public_statistics=True`."
            )
        if spec.init_from is not None:
            _log.info("This run is private, so its data is not compared with the earlier run's.")
        return None
    read = {name: store.column(name) for name in features.columns}
    taken = {column.name for column in read.values()}
    others = {name: column for name, column in store.columns.items() if name not in taken}
    return Profile.of(read | others, store.examples, features)


def compared(
    spec: TrainSpec, store: Store, profile: Profile, earlier: StoredRun
) -> list[dict[str, Any]]:
    """Logs how the data differs from the earlier run's, and returns the comparisons to store.

    If the data has drifted, it warns, or raises `GateError` under `on_drift='fail'`.
    """
    old = earlier.manifest.facts.profile or Profile.implied_by(earlier.features)
    found = [*drift.compare(old, profile), *_new_columns(spec, old, profile)]
    found += _far_dates(store, earlier.features)
    found.sort(key=lambda comparison: not comparison.drifted)
    drifted = [comparison for comparison in found if comparison.drifted]
    kept = [comparison._asdict() for comparison in found[: max(len(drifted), _MOST_SHOWN)]]
    _log.info("How the data compares with that of %s\n%s", earlier.path, "\n".join(as_table(kept)))
    _tell_of_new_categories(store, earlier.features)
    if not drifted:
        _log.info("Nothing has drifted.")
        return kept
    causes = [comparison.describe() for comparison in drifted[:_MOST_TOLD]]
    if len(drifted) > _MOST_TOLD:
        causes.append(f"There are {len(drifted) - _MOST_TOLD:,} more such changes.")
    message = "\n  ".join([f"The data has drifted from that of {earlier.path}.", *causes])
    if spec.on_drift == "fail":
        raise GateError(
            f"{message}\nNothing was trained. Mend the data, or accept it with `on_drift='warn'`.",
            {"drift": kept},
        )
    _log.warning("%s\nThe model keeps its old scales and categories.", message)
    return kept


def as_table(comparisons: Sequence[dict[str, Any]]) -> list[str]:
    rows = [
        (c["column"], c["what"], c["before"], c["now"], "drifted" if c["drifted"] else "")
        for c in comparisons[:_MOST_SHOWN]
    ]
    return table_lines([("column", "figure", "before", "now", ""), *rows])


def _new_columns(spec: TrainSpec, old: Profile, new: Profile) -> Iterator[Comparison]:
    """Yields the new columns that a run without `init_from` would have taken as input.

    If the earlier run did not record its unused columns, we cannot tell whether a column is new, so
    it does not count as drift.
    """
    settings = covering_fields(spec.data, new.others or ())
    known = (*(old.others or ()), *settings.exclude, *client_columns(settings.client))
    passed_over = set(map(fold, known))
    for name in new.others or ():
        if fold(name) not in passed_over and is_used(name, settings):
            is_sure = old.others is not None
            yield Comparison(name, "column", "absent" if is_sure else "unused", "unused", is_sure)


def _far_dates(store: Store, features: Features) -> Iterator[Comparison]:
    """Yields the date columns that have left the model's scale.

    They are compared with the model's scale and not with the earlier run's data, because a
    timestamp moves only a little from one run of a series to the next.
    """
    for date, column in other_data.far_dates(store, features):
        before = scale_in_words(date.mean, date.deviation, date=True)
        now = scale_in_words(column.summary.mean, math.sqrt(column.summary.variance), date=True)
        yield Comparison(date.column, "dates", before, now, True)


def _tell_of_new_categories(store: Store, features: Features) -> None:
    """Logs the new categories. They are never stored, since one may identify a single client."""
    for category in features.encodings:
        if isinstance(category, Category):
            known, summary = set(category.values), store.column(category.column).summary
            by_count = sorted(zip(summary.counts, summary.values, strict=True), reverse=True)
            if new := [value for _, value in by_count if value not in known]:
                _log.info("New in %r, and ignored: %s.", category.column, listing(new, 5))
