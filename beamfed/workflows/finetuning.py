"""Evaluation after each client has fine-tuned the model on some of its rows."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from beamfed.data.sampling import Population
from beamfed.errors import InputError, check_count, check_positive
from beamfed.graph import ops, tree
from beamfed.graph.core import Value
from beamfed.graph.gradients import grad
from beamfed.graph.ops.loops import Rows
from beamfed.learning import limits
from beamfed.learning.task import TRAINING_LOSS, Weights
from beamfed.runs.stored import StoredRun

_USUAL_BATCH = 10
_ALL_ROWS = np.iinfo(np.int32).max


@dataclass(frozen=True)
class Finetuning:
    """Plain SGD at each client, on the rows that a run with `hold_out='rows'` would train on."""

    epochs: int
    rate: float | None = None

    def __post_init__(self) -> None:
        check_count("`finetune_epochs`", self.epochs, 0, limits.EPOCHS)
        if self.rate is not None:
            check_positive("`finetune_lr`", self.rate)

    def adapted(self, run: StoredRun, weights: Weights, rows: Rows) -> tuple[Weights, Rows]:
        """Returns one client's fine-tuned weights, and its rows that they were not trained on."""
        if TRAINING_LOSS not in run.manifest.provenance.plan:
            raise InputError(
                f"{run.path} has no loss to fine-tune on. If an older beamfed trained it, start a "
                "run from it with `init_from`, and evaluate that."
            )
        loss = run.directory.read_computation(TRAINING_LOSS)
        parameter: Any = loss.type_signature.parameter
        start = {name: weights[name] for name in parameter[0].names}
        others = {name: weight for name, weight in weights.items() if name not in start}
        if not (rate := self.rate or run.manifest.facts.client_rate):
            raise InputError(
                f"{run.path} has no plain rate of SGD to fine-tune with. The default step is "
                "damped for regression and for an lstm on sound, and other optimizers and "
                "processes have no such rate. Give `finetune_lr`."
            )
        size = min(run.manifest.settings.get("batch_size", _USUAL_BATCH) or _ALL_ROWS, _ALL_ROWS)
        seen = run.features.packed_rows(rows_in(Population(1, "train"), rows))

        def step(carry: Any, batch: Any) -> Any:
            own, key = carry
            gradients = grad(lambda own: loss(own, others, batch, key))(own)
            stepped = tree.map_structure(lambda w, g: w - rate * g, own, gradients)
            return stepped, ops.fold_in(key, 0)

        def epoch(carry: Any, index: Value) -> Any:
            order = ops.fold_in(ops.random_key("shuffle"), index)
            return seen.shuffle(order).batch(size).reduce(carry, step)

        tuned, _ = Rows.of(ops.arange(self.epochs)).reduce((start, ops.random_key("model")), epoch)
        return {**weights, **tuned}, rows_in(Population(1, "test"), rows)


def rows_in(side: Population, rows: Rows) -> Rows:
    """Returns those of a client's rows that belong to `side`. `rows` must be all of them."""
    places = ops.cast(ops.arange(rows.count()) + 1, np.float64)
    chosen = ops.flatnonzero(side.has_rows(places))
    return Rows.of(tree.map_structure(lambda x: ops.take(x, chosen, 0), rows.stack()))
