"""Reads a store for a model.

A private run reads each cell by a fixed rule, whatever type the store gave to its column.
"""

import logging
from collections.abc import Iterable

import numpy as np

from beamfed.data.by_rule import Rule, View
from beamfed.data.dataset import Dataset, store_of
from beamfed.data.names import listing, respell
from beamfed.data.origin import saved_settings
from beamfed.data.sampling import Population, Sampler
from beamfed.data.store import Column, Store
from beamfed.errors import InputError
from beamfed.features.fitted import Features
from beamfed.features.views import views_of
from beamfed.records.tensors import STRING
from beamfed.rounds.cohorts import StoreCohort

_log = logging.getLogger(__name__)


def cohort_for(
    features: Features,
    store: Store,
    population: Population,
    sampler: Sampler,
    kind: type[StoreCohort] = StoreCohort,
) -> StoreCohort:
    views = views_of(features, store.column)
    return kind.of(store, features.data_type, population, sampler, views=views)


def rule_of(data: Dataset | None, store: Store) -> Rule:
    """Returns the `decimal` and `date_order` that were declared for the original files.

    If `data` is itself a store, from which `store` was built, the settings are those of `data`.
    """
    saved = saved_settings((data and store_of(data)) or store)
    return Rule(saved.get("decimal"), saved.get("date_order"))


def check_no_inferred_reading(store: Store, names: Iterable[str]) -> None:
    """Refuses columns whose decimal mark or date order the store inferred from all the rows.

    One client's values may then depend on another client's cells, which private work cannot allow.
    """
    inferred = [column.name for column in store.manifest.columns if column.inferred_reading]
    wanted = set(names)
    if used := [name for name in respell(inferred, wanted).values() if name in wanted]:
        raise InputError(
            f"{store.path} inferred from all the rows how {listing(used, 5)} write numbers or "
            "dates, so one client may have changed the others' values. For private work, "
            "partition the files again with `decimal` or `date_order`."
        )


def warn_of_misfits_in(store: Store, features: Features) -> None:
    for name, view in views_of(features, store.column).items():
        warn_of_misfits(store.column(name), view)


def warn_of_misfits(column: Column, view: View) -> None:
    """Warns if a column of text is read as numbers or dates, and some cells may be neither."""
    if column.dtype != STRING or view.dtype == STRING:
        return
    cells = np.array(column.summary.values, object)
    odd = cells[np.isnan(view(cells).astype(np.float64))].tolist()
    if odd or column.summary.many_values:
        _log.warning(
            "Column %r is read as %ss, and its other cells count as missing%s. If they are many, "
            "say what it holds with `columns`, `decimal` or `date_order`.",
            column.name,
            "date" if view.kind == "date" else "number",
            f": {listing(odd, 3)}" if odd else "",
        )
