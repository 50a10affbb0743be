"""Wraps a PyTorch module as a `model(net, x)`, which chooses columns and declares weights."""

import inspect
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from beamfed.data.names import listing
from beamfed.errors import InputError
from beamfed.graph.core import Value
from beamfed.graph.net import Net
from beamfed.graph.types import TensorType
from beamfed.interop.torch.program import SOURCE, TIED, Program
from beamfed.interop.torch.snapshot import Inputs, Snapshot
from beamfed.interop.trainable import as_logits, fitted

_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


class ModuleAsModel:
    def __init__(self, module: Any, input_shape: Sequence[int] | None) -> None:
        self._snapshot, self._parameters = Snapshot(module, input_shape), _parameters(module)

    def choose_columns(self, offered: Mapping[str, TensorType]) -> Sequence[str]:
        named, runs_on = _named_columns(self._parameters, offered), self._snapshot.runs_on
        if len(named) > 1 or (named and named[0] != next(iter(self._parameters))):
            return named
        if named:
            # `forward(x)` may want all the features, though one of them is called x.
            return named if runs_on(_inputs(named, [offered[named[0]]])) else ()
        # A lone column of integers is passed as integers if the module cannot take floats.
        (name, only), *others = offered.items()
        if others or only.dtype.kind != "i":
            return ()
        takes_floats = runs_on(_inputs((), [TensorType(np.float32, only.shape)]))
        return [name] if not takes_floats and runs_on(_inputs((), [only])) else ()

    def __call__(self, net: Net, x: Value | Mapping[str, Value]) -> Value:
        columns = x if isinstance(x, Mapping) else {"": x}
        keywords = [name for name in self._parameters if name in columns]
        given = [columns[name] for name in keywords or columns]
        inputs = self._snapshot.arranged(_inputs(keywords, given))
        batch = [fitted(*pair, SOURCE) for pair in zip(given, inputs.types, strict=True)]
        program = self._snapshot.program(inputs, net.training)
        return as_logits(program.run(net, self._declare(net, program), batch), net.outputs, SOURCE)

    def _declare(self, net: Net, program: Program) -> dict[str, Value]:
        """Declares every entry of the state_dict, even unused ones, so that all load back."""
        weights = {}
        for name, first in self._snapshot.first_names.items():
            value = self._snapshot.weights[first]
            if first != name:
                net.weight(f"{TIED}{name}={first}", init=np.float32(0), trainable=False)
            elif name in program.updates or name.rpartition(".")[2] in _STATISTICS:
                weights[name] = net.statistic(name, value)
            else:
                weights[name] = net.weight(name, None, value, name in self._snapshot.trainable)
        return weights


def _parameters(module: Any) -> dict[str, bool]:
    """Returns the parameters of `forward`, each with whether it is required.

    A PEFT wrapper passes its arguments on to its base model, so the base's parameters count too.
    """
    wrapped = [module.get_base_model()] if hasattr(module, "get_base_model") else []
    found: dict[str, bool] = {}
    for layer in (*wrapped, module):
        for name, parameter in inspect.signature(layer.forward).parameters.items():
            if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                found.setdefault(name, parameter.default is parameter.empty)
    return found


def _named_columns(parameters: Mapping[str, bool], offered: Mapping[str, TensorType]) -> list[str]:
    """Returns the columns that are named like parameters, or [] if they are too few for a call."""
    required = [name for name, is_required in parameters.items() if is_required]
    arrays = [name for name in parameters if name in offered and len(offered[name].dims) > 1]
    if len(required) < 2:
        return arrays if set(required) <= set(arrays) else []
    if absent := [name for name in required if name not in offered]:
        raise InputError(
            f"{SOURCE} takes {listing(required)}, as the columns of those names, and there is no "
            f"column for {listing(absent)}. The data has: {listing(offered)}. Rename them."
        )
    return list(dict.fromkeys([*required, *arrays]))


def _inputs(keywords: Sequence[str], columns: Iterable[Any]) -> Inputs:
    types = (
        TensorType(np.float32 if x.dtype.kind == "f" else np.int64, (None, *x.shape[1:]))
        for x in columns
    )
    return Inputs(tuple(keywords), tuple(types))
