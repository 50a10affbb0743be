"""The part of an evaluation that has a row for each class."""

from collections.abc import Sequence

import numpy as np

from beamfed.features import ranking
from beamfed.features.objective import Table, Totals


def class_table(names: Sequence[str], totals: Totals) -> dict[str, Table]:
    """Returns each class's number of examples and its metrics, under the key "by_class".

    A ratio over zero rows is NaN. A class that is neither present nor predicted is left out.
    """
    actual, predicted, hits = (np.asarray(totals[n]) for n in ("actual", "predicted", "hits"))
    columns = {
        "examples": actual.astype(np.int64),
        "precision": hits / predicted,
        "recall": hits / actual,
        "f1": 2 * hits / (actual + predicted),
    }
    if len(totals.get(ranking.HISTOGRAM, ())) == len(names):
        ranked = ranking.by_class(totals[ranking.HISTOGRAM])
        columns |= {name: ranked[name] for name in ("auc", "average_precision")}
    rows = np.flatnonzero(actual + predicted).tolist()
    return {"by_class": {names[i]: {n: c[i].item() for n, c in columns.items()} for i in rows}}
