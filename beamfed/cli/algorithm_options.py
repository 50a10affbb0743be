"""The options of `train` that choose the algorithm and its parts."""

import dataclasses
import json
import re
from collections.abc import Mapping
from typing import Any

import click

from beamfed.cli.common import comma_list, options
from beamfed.cli.user_code import import_object
from beamfed.errors import InputError, suggest

_NAMES = (
    "fedavg",
    "fedsgd",
    "fedprox",
    "fedavgm",
    "fedadam",
    "fedyogi",
    "fedadagrad",
    "kmeans",
    "scaffold",
    "ditto",
    "fedbuff",
)
# These options reach the algorithm's function unchanged, under the same names.
_PASSED_ON = (
    "epochs",
    "batch_size",
    "weighting",
    "dropout",
    "freeze",
    "train_only",
    "local_steps",
    "mu",
    "personal",
    "error_feedback",
    "robust",
    "attackers",
    "attack",
    "speed_spread",
    "deadline",
    "concurrency",
    "max_staleness",
)
_ADAM_RATE = 0.001
_SCHEDULES = "exponential:FACTOR, cosine:ROUNDS or warmup:ROUNDS"


class _NameOrReference(click.Choice[str]):
    """One of the choices, or `module:name` for the user's own."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> str:
        return str(value) if ":" in str(value) else super().convert(value, param, ctx)


def _number(help: str, metavar: str = "X", type: type = float) -> dict[str, Any]:
    return {"type": type, "metavar": metavar, "help": help}


_OPTIONS: dict[str, dict[str, Any]] = {
    "--model": {
        "metavar": "NAME",
        "help": "The model to train: linear, mlp, cnn, lstm, a .tflite or .onnx file, or "
        "module:function for your own function of (net, x).  [default: mlp]",
    },
    "--freeze": {
        "multiple": True,
        "metavar": "PATTERN",
        "help": "Do not train the weights whose names match PATTERN. May be repeated.",
    },
    "--train-only": {
        "multiple": True,
        "metavar": "PATTERN",
        "help": "Train only the weights whose names match PATTERN. May be repeated.",
    },
    "--algorithm": {
        "type": _NameOrReference(_NAMES),
        "metavar": "NAME",
        "help": f"The federated algorithm: {', '.join(_NAMES)}, or module:name for your own "
        "@bf.process with a model.  [default: fedavg]",
    },
    "--epochs": _number(
        "How many passes a client makes over its rows in each round.  [default: 1]", "E", int
    ),
    "--batch-size": _number(
        "How many rows a client takes in each step. With 0, it takes all of its rows.  "
        "[default: 10]",
        "B",
        int,
    ),
    "--local-steps": _number("Stop each client's training after N steps in a round.", "N", int),
    "--class-weight": {
        "metavar": "balanced|CLASS=X,...",
        "help": "Weigh each row's loss by its class. With balanced, rarer classes weigh more.",
    },
    "--loss": {
        "metavar": "MODULE:NAME",
        "help": "Use your own loss, a function of (outputs, labels). The data then needs no label.",
    },
    "--metrics": {
        "multiple": True,
        "metavar": "MODULE:NAME",
        "help": "Also report your own metric, a function of (outputs, labels), under the "
        "function's name. May be repeated.",
    },
    "--client-optimizer": {
        "type": click.Choice(["sgd", "adam"]),
        "help": "The optimizer that the clients train with.  [default: sgd]",
    },
    "--client-lr": _number(
        "The clients' learning rate.  [default: 0.1; for lstm, 1, which is damped on sound; for "
        f"adam, {_ADAM_RATE}; for regression, a damped rate that depends on the data]"
    ),
    "--client-momentum": _number(
        "The momentum of the clients' optimizer. No velocity carries over between "
        "rounds.  [default: 0; for adam, 0.9]"
    ),
    "--client-schedule": {
        "metavar": "KIND:X",
        "help": f"Change the clients' learning rate over the rounds: {_SCHEDULES}.",
    },
    "--weight-decay": _number("The weight decay of the clients' optimizer.  [default: 0]"),
    "--mu": _number(
        "How strongly FedProx or Ditto pulls a client's model towards the shared one.  "
        "[default: 0; for fedprox, 0.01; for ditto, 0.1]"
    ),
    "--server-lr": _number(
        "The server's learning rate.  [default: 1; for fedadam and fedyogi, 0.01; for "
        "fedadagrad, 0.03]"
    ),
    "--server-momentum": _number(
        "The momentum of the server's optimizer.  [default: 0; for fedavgm, fedadam "
        "and fedyogi, 0.9]"
    ),
    "--server-schedule": {
        "metavar": "KIND:X",
        "help": "Change the server's learning rate over the rounds. It takes the same values "
        "as --client-schedule.",
    },
    "--tau": _number(
        "For fedadam, fedyogi and fedadagrad: the higher it is, the less the server "
        "adapts its step to each weight.  [default: 0.001]"
    ),
    "--weighting": {
        "type": click.Choice(["examples", "uniform"]),
        "help": "Whether a client's update counts by its number of examples, or all count "
        "equally.  [default: examples; with privacy or --secure-sum, uniform]",
    },
    "--dropout": _number("The chance that a client of the cohort fails to report.", "P"),
    "--aggregator": {
        "multiple": True,
        "metavar": "MODULE:NAME",
        "help": "Use your own aggregator. It is applied before the built-in ones. May be repeated.",
    },
    "--top-k": _number(
        "Compress each update: send only the largest values of each tensor, such as 0.1 of them.",
        "SHARE",
    ),
    "--quantize": _number(
        "Compress each update: round each value up or down at random, to this many bits.",
        "BITS",
        int,
    ),
    "--clip": _number(
        "Scale down any update whose norm is greater than X.  [default: no limit; in a "
        "private run, 1]"
    ),
    "--adaptive-clip": {
        "is_flag": True,
        "default": None,
        "help": "Let the clipping bound follow the median norm of the updates. It starts at "
        "--clip, or else at 0.1.",
    },
    "--secure-sum": _number(
        "Simulate secure aggregation: add the clipped updates as integers of this many bits.",
        "BITS",
        int,
    ),
    "--error-feedback": {
        "is_flag": True,
        "default": None,
        "help": "Each client adds to its update what --top-k or --quantize removed from its "
        "earlier ones.",
    },
    "--personal": {
        "multiple": True,
        "metavar": "PATTERN",
        "help": "Each client keeps its own copy of the weights whose names match PATTERN. May "
        "be repeated.",
    },
    "--robust": {
        "metavar": "RULE",
        "help": "Combine the updates by a rule that resists attackers, in place of the mean: "
        "median, trimmed-mean:SHARE, krum:COUNT or geometric-median.",
    },
    "--attackers": _number(
        "Simulate hostile clients: this share of all clients carries out --attack.", "SHARE"
    ),
    "--attack": {
        "metavar": "KIND",
        "help": "What the attackers do: scale:FACTOR, label-flip or little-is-enough.",
    },
    "--speed-spread": _number(
        "Simulate clients of unequal speed. X is the standard deviation of the "
        "logarithm of their speeds.  [default: 1 with --deadline or fedbuff]"
    ),
    "--deadline": _number(
        "Leave out the clients that would take longer than this, in simulated time.", "SECONDS"
    ),
    "--concurrency": _number(
        "For fedbuff: how many clients are at work at once.  [default: 4 times the cohort]",
        "N",
        int,
    ),
    "--max-staleness": _number(
        "For fedbuff: how many old versions of the model the server keeps.  [default: 16]", "N", int
    ),
    "--clusters": _number("For kmeans: the number of clusters.", "K", int),
    "--algorithm-json": {
        "metavar": "JSON",
        "help": "The whole algorithm, as `beamfed inspect RUN --job` prints it. Give no other "
        "flag for the model or the algorithm with it.",
    },
}

algorithm_options = options(*(click.option(flag, **details) for flag, details in _OPTIONS.items()))


def algorithm_from(arguments: dict[str, Any], usual_model: Any = None) -> Any:
    """Removes the algorithm's options from `arguments`, and returns the algorithm that they make.

    Args:
      arguments: A command's keyword arguments.
      usual_model: The model to use if `--model` is not given, in place of an MLP.
    """
    from beamfed.learning import fedavg
    from beamfed.learning.kmeans import kmeans
    from beamfed.learning.optimizers import adam, sgd

    keys = (flag.removeprefix("--").replace("-", "_") for flag in _OPTIONS)
    given = {key: value for key in keys if (value := arguments.pop(key, None)) not in (None, ())}
    if "algorithm_json" in given:
        return _from_json(given.pop("algorithm_json"), given)
    name = given.pop("algorithm", "fedavg")
    if ":" in name:
        _refuse(given, name, *given, advice="Set it in the process itself.")
        return import_object(name)
    if name == "kmeans":
        _refuse(given, name, *(given.keys() - {"clusters"}))
        if "clusters" not in given:
            raise InputError("--algorithm kmeans needs --clusters K.")
        return kmeans(given["clusters"])
    _refuse(given, name, "clusters")
    if name == "fedsgd":
        fixed = "epochs", "batch_size", "local_steps"
        _refuse(given, name, *fixed, advice="Leave it out, or use fedavg.")
    model = (
        usual_model if usual_model and "model" not in given else _model(given.get("model", "mlp"))
    )
    make = getattr(fedavg, name)
    usual = make(model)
    if not hasattr(usual.server, "tau"):
        _refuse(given, name, "tau")
    if name != "fedbuff":
        _refuse(given, name, "concurrency", "max_staleness")
    settings = {key: given[key] for key in _PASSED_ON if key in given} | _scoring(given)
    client = adam(_ADAM_RATE) if given.get("client_optimizer") == "adam" else sgd()
    if name == "fedsgd":
        settings["batch_size"] = usual.batch_size
    if name not in ("scaffold", "ditto", "fedbuff"):
        # The others are FedProx with other defaults, which `usual` holds. FedAvg has a `mu` of 0.
        make = fedavg.fedprox
        settings["mu"] = given.get("mu", getattr(usual.penalty, "mu", 0))
    elif name != "ditto":
        _refuse(given, name, "mu")
    return make(
        model,
        client=_tuned(client, given, "client", "weight_decay"),
        server=_tuned(usual.server, given, "server", "tau"),
        aggregators=_aggregators(given),
        **settings,
    )


def _from_json(text: str, others: Mapping[str, Any]) -> Any:
    from beamfed.workflows import spec_json

    def imported(stored: dict[str, Any]) -> Any:
        is_code = isinstance(stored.get("code"), str)
        return import_object(spec_json.reference_of(stored)) if is_code else stored

    if others:
        flag = f"--{min(others).replace('_', '-')}"
        raise InputError(f"--algorithm-json is the whole algorithm, so leave out {flag}.")
    try:
        return spec_json.decode(json.loads(text, object_hook=imported))
    except InputError:
        raise
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
        raise InputError(
            f"--algorithm-json is not as `beamfed inspect RUN --job` prints it: {error!r}."
        ) from None


def _refuse(
    given: Mapping[str, Any], algorithm: str, *keys: str, advice: str = "Leave it out."
) -> None:
    """Raises an error if any of `keys` was given, since this algorithm does not take it."""
    if misplaced := sorted(given.keys() & keys):
        flag = f"--{misplaced[0].replace('_', '-')}"
        raise InputError(f"{flag} does not apply to --algorithm {algorithm}. {advice}")


def _tuned(optimizer: Any, given: Mapping[str, Any], side: str, extra: str) -> Any:
    """Applies the flags of one side, `client` or `server`, to that side's optimizer.

    `extra` is the one field that only this side has a flag for.
    """
    keys = {"rate": f"{side}_lr", "momentum": f"{side}_momentum", extra: extra}
    changes = {field: given[key] for field, key in keys.items() if key in given}
    try:
        if f"{side}_schedule" in given:
            changes["schedule"] = _schedule(given[f"{side}_schedule"])
        return dataclasses.replace(optimizer, **changes)
    except InputError as error:
        # An optimizer does not know its side, which the message needs to name the right flag.
        text = re.sub(r"`(?:bf\.)?(rate|momentum|schedule)[\w.]*`", rf"`{side}.\1`", str(error))
        raise InputError(text) from None


def _schedule(text: str) -> Any:
    from beamfed.learning import schedules

    kind, _, number = text.partition(":")
    try:
        argument = float(number) if kind == "exponential" else int(number)
    except ValueError:
        argument = None
    if kind not in schedules.__all__ or argument is None:
        raise InputError(f"A schedule is {_SCHEDULES}, such as cosine:100, not {text!r}.")
    return getattr(schedules, kind)(argument)


def _scoring(given: Mapping[str, Any]) -> dict[str, Any]:
    metrics = given.get("metrics", ())
    if plain := [text for text in metrics if ":" not in text]:
        raise InputError(
            f"--metrics takes a function of your own as module:name, not {plain[0]!r}. The usual "
            "ones, such as AUC and F1, need no flag: `beamfed evaluate` prints them all."
        )
    return {
        "loss": import_object(given["loss"]) if "loss" in given else None,
        "metrics": {text.rpartition(":")[2]: import_object(text) for text in metrics},
        "class_weight": _class_weight(given["class_weight"]) if "class_weight" in given else None,
    }


def _class_weight(text: str) -> str | dict[str, float]:
    if "=" not in text:
        return text
    try:
        pairs = (item.rsplit("=", 1) for item in comma_list(text))
        return {name.strip(): float(weight) for name, weight in pairs}
    except ValueError:
        raise InputError(
            f"--class-weight takes balanced, or weights as in yes=10,no=1, not {text!r}."
        ) from None


def _aggregators(given: Mapping[str, Any]) -> list[Any]:
    from beamfed.learning import aggregators

    stack = list(map(import_object, given.get("aggregator", ())))
    stack += [
        getattr(aggregators, key)(given[key]) for key in ("top_k", "quantize") if key in given
    ]
    if given.get("adaptive_clip"):
        start = {"start": given["clip"]} if "clip" in given else {}
        stack.append(aggregators.adaptive_clip(**start))
    elif "clip" in given:
        stack.append(aggregators.clip(given["clip"]))
    if "secure_sum" in given:
        stack.append(aggregators.secure_sum(given["secure_sum"]))
    return stack


def _model(name: str) -> Any:
    from beamfed.learning import models

    if name in models.__all__:
        return getattr(models, name)()
    if name.lower().endswith((".tflite", ".onnx")):
        from beamfed.interop.model_files import import_model

        return import_model(name)
    if ":" in name:
        return import_object(name)
    if name.lower().endswith((".pt", ".pth")):
        raise InputError(
            f"{name} is a PyTorch file, which needs the model's code too. Give module:name for a "
            "`bf.from_torch(module)` in your own Python file, or export the model to ONNX."
        )
    raise InputError(
        f"There is no model '{name}'.{suggest(name, models.__all__)} Choose "
        f"{', '.join(models.__all__)}, a .tflite or .onnx file, or module:function."
    )
