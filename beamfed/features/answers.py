"""The columns that `predict` writes for a model that scores classes."""

from typing import Any

import numpy as np
import pyarrow as pa

from beamfed.records.tensors import Array


def best_class(
    classes: pa.Array, scores: Array, every: bool, score: str = "probability"
) -> dict[str, Any]:
    """Returns columns with each row's best class and its score.

    If `every` is true, there is also a column for the score of each class.
    """
    best = scores.max(1)
    # A row with a NaN score gets a null prediction, because `argmax` would make up a class.
    chosen = classes.take(pa.array(scores.argmax(1), mask=np.isnan(best)))
    answers = {"prediction": chosen, score: best}
    if every:
        names = (str(n).lower() if isinstance(n, bool) else n for n in classes.to_pylist())
        answers |= {f"{score}_{n}": column for n, column in zip(names, scores.T, strict=True)}
    return answers
