"""Turns `keep_best` and `patience` into the rule by which a run chooses its best round."""

import logging

from beamfed.data.names import listing, quote
from beamfed.errors import InputError, suggest
from beamfed.features.fitted import Features
from beamfed.federated.computation import Computation
from beamfed.rounds.stages import leaf_paths
from beamfed.runs.best import VALIDATION, Choice
from beamfed.workflows.spec import MAIN_METRIC, TrainSpec

TEST = "test/"
_SIGNS = {
    **dict.fromkeys(("loss", "rmse", "perplexity"), -1),
    **dict.fromkeys(("accuracy", "auc", "average_precision", "f1", "precision", "recall"), 1),
    "min": -1,
    "max": 1,
}
_log = logging.getLogger(__name__)


def main_metric(features: Features) -> tuple[str, int]:
    """Returns the task's main metric, and its sign: 1 if higher is better, and -1 if lower is."""
    objective = features.objective
    if objective is None or not objective.metric:
        return "loss", -1
    return objective.metric, 1 if objective.error_unit is None else -1


def choice_for(spec: TrainSpec, features: Features, evaluate: Computation) -> Choice:
    if spec.keep_best in (None, MAIN_METRIC):
        name, sign = main_metric(features)
    else:
        paths = leaf_paths(evaluate.type_signature.result)
        known = [path.removeprefix(TEST) for path in paths if path.startswith(TEST)]
        name, sign = _named(str(spec.keep_best), known)
    is_personal = getattr(spec.algorithm, "is_personal", False)
    return Choice(VALIDATION + name, sign, spec.patience, is_personal)


def _named(text: str, known: list[str]) -> tuple[str, int]:
    """Returns the metric and the sign that a value of `keep_best`, such as `min:loss`, means."""
    direction = text[:3] if text.startswith(("min:", "max:")) else ""
    given = text[4:] if direction else text
    name = given.removeprefix(TEST).removeprefix(VALIDATION)
    if name not in known:
        hint = suggest(name, known) or f" It has: {listing(known, 20)}."
        raise InputError(f"`keep_best` names {quote(given)}, which no evaluation gives.{hint}")
    sign = _SIGNS.get(direction or name.rpartition("/")[2])
    if sign is None:
        raise InputError(
            f"Is a higher {quote(name)} better, or a lower? Give `keep_best={f'max:{name}'!r}` or "
            f"`keep_best={f'min:{name}'!r}`."
        )
    if given.startswith(TEST):
        _log.warning(
            "The best round is chosen by %s, so that %s stays a fair score.",
            *(VALIDATION + name, given),
        )
    return name, sign
