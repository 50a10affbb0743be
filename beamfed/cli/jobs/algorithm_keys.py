"""Works out the keys of a `train` step from the algorithm that a run has stored.

This imports none of the user's code.
"""

import json
from collections.abc import Mapping
from typing import Any

from beamfed.cli.algorithm_options import algorithm_from
from beamfed.errors import InputError
from beamfed.learning import models
from beamfed.workflows import spec_json

_Stored = Mapping[str, Any]
_SAME_NAMES = ("epochs", "batch_size", "local_steps", "weighting", "dropout", "clusters")


def algorithm_keys(stored: _Stored) -> dict[str, Any]:
    """Returns the keys that make exactly this algorithm.

    It guesses the keys, checks the guess by making the algorithm again, and then drops each key
    that makes no difference. If the guess is wrong, it returns `algorithm_json` instead.
    """
    whole = {"algorithm_json": json.dumps(stored)}
    if "part" not in stored:
        return whole
    own_code_keys, fields = _own_code(stored["fields"])
    keys = _guess_keys(stored["part"], fields)

    def makes_the_same(keys: Mapping[str, Any]) -> bool:
        try:
            made = spec_json.encode(algorithm_from(dict(keys)))
        except InputError:
            return False
        wanted = _without_automatic_rate(fields)
        return made["part"] == stored["part"] and _without_automatic_rate(made["fields"]) == wanted

    if not makes_the_same(keys):
        return whole
    for name in list(keys):
        fewer = {key: value for key, value in keys.items() if key != name}
        # `model` always stays, because with `init_from` its default is the earlier run's model.
        if name != "model" and makes_the_same(fewer):
            keys = fewer
    return keys | own_code_keys


def _own_code(fields: _Stored) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the keys that name the user's code and files, and the fields with those taken out."""
    keys, rest = dict[str, Any](), dict(fields)
    if model := _path_of(fields.get("model")):
        keys["model"], rest["model"] = model, spec_json.encode(models.mlp())
    if loss := _path_of(fields.get("loss")):
        keys["loss"], rest["loss"] = loss, None
    metrics = [(name, _path_of(function)) for name, function in fields.get("metrics", ())]
    if metrics and all(path.endswith(f":{name}") for name, path in metrics):
        keys["metrics"], rest["metrics"] = [path for _, path in metrics], []
    for part in fields.get("aggregators", ()):
        if not (path := _path_of(part.get("fields", {}).get("function", part))):
            break
        keys.setdefault("aggregator", []).append(path)
        rest["aggregators"] = rest["aggregators"][1:]
    return keys, rest


def _path_of(stored: _Stored | None) -> str:
    if stored and "code" in stored:
        return spec_json.reference_of(stored)
    return str((stored or {}).get("model_file", ""))


def _without_automatic_rate(fields: _Stored) -> _Stored:
    """Blanks a clients' rate that the user did not give, since that rate depends on the model."""
    if not fields.get("automatic_rate"):
        return fields
    return {**fields, "client": {**fields["client"]["fields"], "rate": None}}


def _guess_keys(part: str, fields: _Stored) -> dict[str, Any]:
    """Guesses the keys from the stored fields. The caller checks the guess."""
    usual = {name: spec_json.encode(getattr(models, name)()) for name in models.__all__}
    client, server, penalty = (_fields(fields.get(n)) for n in ("client", "server", "penalty"))
    weights = fields.get("class_weight")
    keys = {
        "model": next((name for name in usual if usual[name] == fields.get("model")), None),
        "algorithm": f"fed{server['rule']}" if "rule" in server else part,
        **{name: fields.get(name) for name in _SAME_NAMES},
        **{name: tuple(fields.get(name, ())) for name in ("freeze", "train_only")},
        "class_weight": weights if isinstance(weights, str | None) else _pairs(weights),
        "client_optimizer": client.get("rule"),
        "client_lr": None if fields.get("automatic_rate") else client.get("rate"),
        "weight_decay": client.get("weight_decay"),
        "mu": penalty.get("mu"),
        "server_lr": server.get("rate"),
        "tau": server.get("tau"),
    }
    for side, optimizer in (("client", client), ("server", server)):
        keys[f"{side}_momentum"] = optimizer.get("momentum")
        if values := _fields(schedule := optimizer.get("schedule") or {}).values():
            keys[f"{side}_schedule"] = f"{schedule['part']}:{next(iter(values))}"
    for aggregator in fields.get("aggregators", ()):
        name, first = aggregator.get("part"), next(iter(_fields(aggregator).values()), None)
        if name == "adaptive_clip":
            keys |= {name: True, "clip": first}
        elif name in ("top_k", "quantize", "clip", "secure_sum"):
            keys[name] = first
        elif name in ("median", "trimmed_mean", "krum", "geometric_median"):
            keys["robust"] = name.replace("_", "-") + ("" if first is None else f":{first}")
    for client_part in fields.get("client_parts", ()):
        keys |= _keys_of_client_part(client_part.get("part"), _fields(client_part))
    return {name: value for name, value in keys.items() if value not in (None, ())}


def _keys_of_client_part(name: str, own: _Stored) -> dict[str, Any]:
    match name:
        case "control_variates":
            return {"algorithm": "scaffold"}
        case "personal_model":
            return {"algorithm": "ditto", "mu": own["mu"]}
        case "personal_layers":
            return {"personal": tuple(own["patterns"])}
        case "error_feedback":
            return {"error_feedback": True}
        case "attackers":
            attack = f"scale:{own['factor']}" if own["kind"] == "scale" else own["kind"]
            return {"attackers": own["share"], "attack": attack}
        case "speeds":
            return {"speed_spread": own["spread"], "deadline": own["deadline"]}
        case "buffered":
            timing = {"speed_spread": own["spread"], "concurrency": own["concurrency"]}
            return {"algorithm": "fedbuff", "max_staleness": own["versions"], **timing}
    return {}


def _fields(stored: Any) -> _Stored:
    return dict((stored or {}).get("fields", {}))


def _pairs(stored: Any) -> str:
    pairs = stored["map"].items() if "map" in stored else stored
    return ",".join(f"{name}={value}" for name, value in pairs)
