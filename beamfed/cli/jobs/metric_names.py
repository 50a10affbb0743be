"""Notices a misspelt metric in a gate, before the job has trained the run that it judges."""

from collections.abc import Mapping
from typing import Any

from beamfed.data.names import quote
from beamfed.errors import InputError, suggest
from beamfed.workflows.conditions import Condition

_TEST_METRICS = (
    *("loss", "accuracy", "auc", "average_precision", "balanced_accuracy", "macro_f1", "f1"),
    *("precision", "recall", "hamming_loss", "rmse", "mae", "r2", "perplexity", "examples"),
    *("bits_per_character", "unseen_labels", "clients"),
)
_OTHERS = ("train/loss", "privacy/epsilon", "round")


def check_metric_names(export: Mapping[str, Any], train: Mapping[str, Any]) -> None:
    """Refuses a requirement of an `export` step whose metric looks like a misspelling.

    Only the finished run knows all of its metrics, so a name that resembles no usual one passes.
    """
    if ":" in (train["algorithm"] or "") or train["algorithm_json"]:
        return  # A user's own algorithm may report any metric.
    names = [*_TEST_METRICS, *(text.rpartition(":")[2] for text in train["metrics"])]
    for metric in (Condition.parse(text).metric for text in export["require"]):
        if hint := _suggestion(metric, names):
            raise InputError(f"`require` names {quote(metric)}, which the run will not have.{hint}")


def _suggestion(metric: str, names: list[str]) -> str:
    """Returns a sentence with the name that was probably meant, or nothing."""
    side, _, rest = metric.partition("/")
    if metric in names:
        return f" Did you mean test/{metric}?"
    if side == "test":
        name = rest.rpartition("/")[2]  # With several labels, the form is test/LABEL/NAME.
        is_known = any(f"_{known}_" in f"_{name}_" for known in names)  # such as baseline_rmse
        return "" if is_known else suggest(name, names)
    if side in ("train", "validation", "privacy", "spread") or metric in ("round", "seconds"):
        return ""
    return suggest(metric, [*_OTHERS, *(f"test/{name}" for name in names)])
