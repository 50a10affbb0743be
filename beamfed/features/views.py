"""How a private run reads each stored column, whichever type the store gave it.

`data/by_rule.py` explains why a private run needs views.
"""

from collections.abc import Callable

from beamfed.data.by_rule import Kind, View
from beamfed.data.store import Column
from beamfed.features.fitted import Features
from beamfed.records.tensors import STRING


def views_of(features: Features, stored: Callable[[str], Column]) -> dict[str, View]:
    """Returns a view of each column that holds single values, by name.

    It returns {} unless the features were fitted by rule, as a private run's are.
    """
    if (rule := features.by_rule) is None:
        return {}
    known = {e.column: getattr(e, "values", ()) for e in features.encodings}
    for label in features.objective.by_label if features.objective else ():
        known[label.column] = label.known_labels or ()
    views = {}
    for name, wanted in features.like.items():
        if not (wanted.shape or wanted.summary.name_lists):
            kind, spellings = _kind_of(wanted), known.get(name, ())
            views[name] = View.of(stored(name), kind, rule, spellings if kind == "name" else ())
    return views


def _kind_of(column: Column) -> Kind:
    if column.dtype == STRING:
        return "name"
    return "date" if column.is_date else "number" if column.dtype.kind == "f" else "whole"
