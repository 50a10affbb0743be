"""The names under which a run stores the built-in parts of an algorithm.

These names are a file format. They are written out here, and never taken from the name of a class
or a field, so that renaming something in Python changes no stored run.
"""

import dataclasses
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from beamfed.interop.imported import ImportedModel
from beamfed.learning import aggregators, models, robust, schedules
from beamfed.learning.client_parts import attacks, feedback, personal, scaffold, stragglers
from beamfed.learning.fedavg import FedAvg
from beamfed.learning.kmeans import KMeans
from beamfed.learning.local import Proximal
from beamfed.learning.optimizers import Adaptive, Sgd
from beamfed.learning.stacking import AtClients


class Part(NamedTuple):
    """How one built-in class is stored."""

    name: str  # Its name in a run's spec.
    fields: tuple[str, ...]  # The stored names of its fields, in the class's order.
    title: str = ""  # A run's settings show it as `Title(field=value)`, unless `text` is given.
    text: Callable[[dict[str, Any]], str] | None = None


def _optimizer_text(fields: dict[str, Any]) -> str:
    rate, rule = float(fields.pop("rate")), fields.pop("rule", "sgd")
    given = (f", {name}={_inner_text(value, str)}" for name, value in fields.items() if value)
    return f"{rule}({rate}{''.join(given)})"


def _mlp_text(fields: dict[str, Any]) -> str:
    return f"mlp({list(fields['hidden'])})" if fields["hidden"] else "linear"


def _lstm_text(fields: dict[str, Any]) -> str:
    return f"lstm({list(fields['hidden'])}, embedding={fields['embedding']})"


_DESCENT = ("rate", "momentum", "weight_decay", "schedule")
_FEDAVG = (
    *("model", "client", "automatic_rate", "server", "aggregators", "penalty"),
    *("epochs", "batch_size", "weighting", "dropout", "freeze", "loss", "metrics"),
    *("class_weight", "local_steps", "train_only", "client_parts"),
)
PARTS: dict[type, Part] = {
    FedAvg: Part("fedavg", _FEDAVG),
    KMeans: Part("kmeans", ("clusters", "memory")),
    models.Mlp: Part("mlp", ("hidden",), text=_mlp_text),
    models.Cnn: Part("cnn", (), text=lambda _: "cnn"),
    models.Lstm: Part("lstm", ("hidden", "embedding"), text=_lstm_text),
    Sgd: Part("sgd", _DESCENT, text=_optimizer_text),
    Adaptive: Part("adaptive", (*_DESCENT, "rule", "beta2", "tau"), text=_optimizer_text),
    schedules.Exponential: Part("exponential", ("factor",), "Exponential"),
    schedules.Cosine: Part("cosine", ("rounds",), "Cosine"),
    schedules.Warmup: Part("warmup", ("rounds",), "Warmup"),
    Proximal: Part("proximal", ("mu",), "Proximal"),
    AtClients: Part("at_clients", ("function",), "AtClients"),
    aggregators.Clip: Part("clip", ("norm",), "Clip"),
    aggregators.AdaptiveClip: Part("adaptive_clip", ("start", "quantile", "rate"), "AdaptiveClip"),
    aggregators.Quantize: Part("quantize", ("bits",), "Quantize"),
    aggregators.TopK: Part("top_k", ("share",), "TopK"),
    aggregators.SecureSum: Part("secure_sum", ("bits", "limit"), "SecureSum"),
    robust.Median: Part("median", (), "Median"),
    robust.TrimmedMean: Part("trimmed_mean", ("share",), "TrimmedMean"),
    robust.Krum: Part("krum", ("count",), "Krum"),
    robust.GeometricMedian: Part("geometric_median", (), "GeometricMedian"),
    scaffold.ControlVariates: Part("control_variates", (), "ControlVariates"),
    personal.PersonalLayers: Part("personal_layers", ("patterns",), "PersonalLayers"),
    personal.PersonalModel: Part("personal_model", ("mu",), "PersonalModel"),
    feedback.ErrorFeedback: Part("error_feedback", (), "ErrorFeedback"),
    attacks.Attackers: Part("attackers", ("share", "kind", "factor"), "Attackers"),
    stragglers.Speeds: Part("speeds", ("spread", "deadline"), "Speeds"),
    stragglers.Buffered: Part("buffered", ("spread", "concurrency", "versions"), "Buffered"),
}
# In release 1 an imported model was a nested function, and runs stored that function's name. The
# key says whether the model came from a file.
_IMPORTED = {True: "as_model.<locals>.model", False: "from_torch.<locals>.model"}


def fields_of(part: Any) -> dict[str, Any]:
    """Returns the fields of a built-in part, under their stored names."""
    own = dataclasses.fields(part) if dataclasses.is_dataclass(part) else ()
    values = (getattr(part, field.name) for field in own)
    return dict(zip(PARTS[type(part)].fields, values, strict=True))


def settings_of(algorithm: Any) -> dict[str, Any]:
    """Returns the settings that a resumed run must match, as JSON that is equal in any process."""
    if type(algorithm) in PARTS:
        name, fields = PARTS[type(algorithm)].name, fields_of(algorithm)
        # If this changes the training, it changes the plan too, and plans are compared.
        fields.pop("automatic_rate", None)
        if "metrics" in fields:
            fields["metrics"] = tuple(f"{key}={setting_of(f)}" for key, f in fields["metrics"])
    else:
        name = type(algorithm).__name__.lower()
        fields = {key: value for key, value in vars(algorithm).items() if not key.startswith("_")}
    return {"algorithm": name, **{key: setting_of(value) for key, value in fields.items()}}


def setting_of(value: Any) -> Any:
    """Returns one setting as JSON. A function or a part is described by a string."""
    if isinstance(value, tuple):
        return list(map(setting_of, value))
    if isinstance(value, bool | int | float | str | None):
        return value
    if isinstance(value, ImportedModel):
        return _IMPORTED[value.file is not None]
    return getattr(value, "__qualname__", None) or _inner_text(value, repr)


def _inner_text(value: Any, show: Callable[[Any], str]) -> str:
    if (part := PARTS.get(type(value))) is None:
        return re.sub(r" at 0x\w+", "", show(value))
    fields = fields_of(value)
    if part.text:
        return part.text(fields)
    return f"{part.title}({', '.join(f'{k}={_inner_text(v, repr)}' for k, v in fields.items())})"
