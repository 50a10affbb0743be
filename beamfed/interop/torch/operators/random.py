"""Random ops. In training they draw from the run's keys, so their values are not PyTorch's."""

from typing import Any

import numpy as np

from beamfed.graph import ops
from beamfed.graph.core import Value
from beamfed.graph.net import Net
from beamfed.interop.torch.operators.registry import Call, rule

DRAWS = ("bernoulli", "normal_functional", "rand", "rand_like", "randn", "randn_like", "uniform")


def _key(net: Net) -> Value:
    """Returns a random key. Prediction has no key of its own, so it always gets the same noise."""
    return net.key() if net.training else np.uint64(0)


def dropout(net: Net, x: Value, rate: float) -> Value:
    return x * 0 if rate == 1 and net.training else net.dropout(x, rate)


@rule("dropout")
def _dropout(call: Call, x: Value, rate: float, training: bool) -> Value:
    return dropout(call.net, x, rate) if training else x


@rule("native_dropout")
def _native_dropout(call: Call, x: Value, rate: float, training: bool | None) -> list[Value]:
    return [x if training is False else dropout(call.net, x, rate)]


@rule("bernoulli")
def _bernoulli(call: Call, x: Value, chance: Value = None) -> Value:
    uniform = ops.random_uniform(_key(call.net), call.shape())
    return uniform >= 1 - (x if chance is None else chance)


@rule("rand", "rand_like")
def _rand(call: Call, *_: Any) -> Value:
    return ops.random_uniform(_key(call.net), call.shape())


@rule("randn", "randn_like")
def _randn(call: Call, *_: Any) -> Value:
    return ops.random_normal(_key(call.net), call.shape())


@rule("uniform")
def _uniform(call: Call, x: Value, low: float, high: float) -> Value:
    return low + (high - low) * _rand(call)


@rule("normal_functional")
def _normal(call: Call, x: Value, mean: float, deviation: float) -> Value:
    return mean + deviation * _randn(call)
