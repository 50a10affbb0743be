"""A model is a function `model(net, x)` of NumPy-like ops that asks `net` for its weights.

In place of `x`, a model may take columns by name, as `features/by_name.py` describes.
"""

import enum
import fnmatch
import functools
import itertools
import math
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from beamfed.errors import InputError
from beamfed.graph import ops, tracing
from beamfed.graph.arrays import as_array, may_change
from beamfed.graph.core import Value
from beamfed.graph.frozen import FrozenWeights
from beamfed.graph.locations import at_user_line
from beamfed.graph.scope import hash_text
from beamfed.graph.types import TensorType, Type, format_shape
from beamfed.records.tensors import Array

Model: TypeAlias = Callable[..., Value]
Initializer: TypeAlias = Callable[[np.random.Generator, tuple[int, ...]], Any]
# The largest number of weights that an error message lists.
_MOST_NAMED = 40


class Role(enum.Enum):
    TRAINABLE = "trainable"
    FROZEN = "frozen"
    STATISTIC = "statistic"  # set by the model as it trains, and averaged over clients


def glorot_uniform(rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
    limit = math.sqrt(6 / (math.prod(shape[:-2]) * (sum(shape[-2:]) or 1)))
    return (rng.random(shape, np.float32) * 2 - 1) * np.float32(limit)


def small_normal(rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
    return rng.standard_normal(shape, np.float32) * np.float32(0.1)


class Net:
    """The first argument of a model function, which gives the model its weights and layers.

    A layer that has no name is numbered in the order of the calls: `dense1`, `dense2` and so on.

    Attributes:
        outputs: The number of classes, or 1 for regression.
        training: A Python bool that tells whether the model is being trained.
        id_counts: For each `id` column, the number of rows that its embedding table needs.
        mask: If `x` is a padded sequence, this is 1.0 at each real step and 0.0 at the padding.
            Otherwise it is None.
    """

    def __init__(
        self, weights: Mapping[str, Value], outputs: int, key: Value | None = None
    ) -> None:
        self.outputs = outputs
        self.training = key is not None
        self.id_counts: Mapping[str, int] = {}
        self.mask: Value | None = None
        self._weights, self._key = weights, key
        self._updates: dict[str, Value] = {}
        self._calls: Counter[str] = Counter()

    def weight(
        self,
        name: str,
        shape: Sequence[int] | None = None,
        init: Initializer | Value = glorot_uniform,
        trainable: bool = True,
    ) -> Value:
        """Returns the weight with this name, which is created when the model first asks for it.

        Args:
            name: The weight's name. Asking for the same name again shares the weight.
            shape: The weight's shape. It may be left out if `init` is an array.
            init: The initial value, or a function of `(rng, shape)` that returns it.
            trainable: If false, the weight is frozen and keeps its initial value.
        """
        return self._get(name, shape, init, Role.TRAINABLE if trainable else Role.FROZEN)

    def statistic(self, name: str, init: Value) -> Value:
        """Returns a value that the model sets itself with `update`, such as a running mean.

        The value starts as `init`, and is averaged over the clients after each round, unless each
        client keeps its own. A private run leaves the server's value as it is.
        """
        return self._get(name, None, init, Role.STATISTIC)

    def update(self, name: str, value: Value) -> None:
        """Sets a new value for a declared `statistic`. This has an effect only in training."""
        self._updates[name] = ops.stop_gradient(value)

    def key(self) -> Value:
        """Returns a new random key at each call. It may be called only while `training` is true."""
        if self._key is None:
            raise TypeError(at_user_line("A model has random keys only while net.training."))
        return ops.fold_in(self._key, self._next_name("key"))

    def dense(
        self, x: Value, units: int, name: str | None = None, init: Any = glorot_uniform
    ) -> Value:
        """Returns `x @ kernel + bias`: a fully connected layer with `units` outputs.

        `init` initializes the kernel, as in `weight`. The bias starts at zero.
        """
        name = name or self._next_name("dense")
        kernel = self.weight(f"{name}/kernel", (x.shape[-1], units), init)
        return ops.matmul(x, kernel) + self.weight(f"{name}/bias", (units,), 0.0)

    def conv(
        self, x: Value, filters: int, size: int, strides: int = 1, name: str | None = None
    ) -> Value:
        """Returns a convolution of the images `x` with `filters` output channels, plus a bias.

        The window is `size` by `size`. The padding is "SAME", which keeps the image's size if
        `strides` is 1.
        """
        name = name or self._next_name("conv")
        kernel = self.weight(f"{name}/kernel", (size, size, x.shape[-1], filters))
        return ops.conv2d(x, kernel, strides) + self.weight(f"{name}/bias", (filters,), 0.0)

    def embedding(
        self, ids: Value, rows: int, width: int, name: str | None = None, init: Any = small_normal
    ) -> Value:
        """Looks up each id in a trainable table of `rows` by `width`, and adds a last axis."""
        table = self.weight(name or self._next_name("embedding"), (rows, width), init)
        return ops.embedding(table, ids)

    def dropout(self, x: Value, rate: float) -> Value:
        """Applies `bf.ops.dropout` in training, and otherwise returns `x` unchanged."""
        return ops.dropout(x, rate, self.key()) if self.training and rate else x

    def _next_name(self, kind: str) -> str:
        self._calls[kind] += 1
        return f"{kind}{self._calls[kind]}"

    def _get(self, name: str, shape: Sequence[int] | None, init: Any, role: Role) -> Value:
        return self._weights[name]


class _Collector(Net):
    """Adds each weight to `built` as the model first asks for it."""

    def __init__(self, built: "BuiltModel", seed: int, key: Value | None, unknown: Value) -> None:
        super().__init__({}, built.outputs, key)
        self._built, self._seed, self._unknown = built, seed, unknown

    def collect(self, x: Value) -> Value:
        output = self._built.model(self, x)
        for name in self._updates:
            if self._built.roles.get(name) is not Role.STATISTIC:
                raise TypeError(
                    f"The model updates '{name}', which is not one of its statistics. "
                    "Declare it with net.statistic."
                )
        return output

    def _get(self, name: str, shape: Sequence[int] | None, init: Any, role: Role) -> Value:
        if name not in self._built.weights:
            self._built.weights[name] = self._first_value(name, shape, init, role)
            self._built.roles[name] = role
        weight = self._built.weights[name]
        if shape is not None and tuple(shape) != weight.shape:
            raise TypeError(
                at_user_line(
                    f"The weight '{name}' has the shape {format_shape(weight.shape)}, and is asked "
                    f"for again as {format_shape(tuple(shape))}. Give each layer its own name."
                )
            )
        # Return a stand-in that takes no memory and is not a constant, so that tracing neither
        # copies the weight nor computes with it.
        return ops.zeros(weight.shape, weight.dtype) + ops.cast(self._unknown, weight.dtype)

    def _first_value(self, name: str, shape: Sequence[int] | None, init: Any, role: Role) -> Array:
        if (shape is None and callable(init)) or None in (shape or ()):
            raise TypeError(at_user_line(f"The weight '{name}' needs a known shape, not {shape}."))
        if callable(init):
            rng = np.random.default_rng(hash_text(f"{self._seed}/{name}"))
            init = init(rng, tuple(shape or ()))
        value = as_array(init)
        if role is Role.TRAINABLE or value.dtype.kind == "f":
            value = as_array(value, np.dtype(np.float32))
        if shape is None and value.flags.c_contiguous and not may_change(value):
            # Avoid a needless copy, since a pretrained model may be large.
            return value
        return np.array(value if shape is None else np.broadcast_to(value, shape), order="C")


@dataclass(frozen=True)
class BuiltModel:
    """A model with its initial weights, in the order in which the model asks for them."""

    model: Model
    outputs: int
    weights: dict[str, Array]
    roles: dict[str, Role]

    def names(self, role: Role) -> list[str]:
        return [name for name, own in self.roles.items() if own is role]

    @property
    def changing(self) -> dict[str, Array]:
        """The weights that are not frozen, which are those that the server's state holds."""
        return {name: w for name, w in self.weights.items() if self.roles[name] is not Role.FROZEN}

    @functools.cached_property
    def frozen(self) -> FrozenWeights:
        arrays = {name: self.weights[name] for name in self.names(Role.FROZEN)}
        for array in arrays.values():
            array.flags.writeable = False  # a run's readers and workers may share it
        return FrozenWeights(lambda: arrays)

    def whole(self, changing: Mapping[str, Value]) -> dict[str, Value]:
        """Returns all of the weights in order, by adding the frozen weights to `changing`.

        Call it outside any loop, so that all of the loop's steps share the result.
        """
        found = self.frozen.values() | dict(changing)
        return {name: found[name] for name in self.weights}

    def predict(self, weights: Mapping[str, Value], x: Value) -> Value:
        return self.model(Net(weights, self.outputs), x)

    def train(
        self, weights: Mapping[str, Value], x: Value, key: Value
    ) -> tuple[Value, dict[str, Value]]:
        """Returns the model's output in training mode, and the new value of every statistic."""
        net = Net(weights, self.outputs, key)
        output = self.model(net, x)
        return output, {n: net._updates.get(n, weights[n]) for n in self.names(Role.STATISTIC)}


def build_model(
    model: Model,
    input_type: Type,
    outputs: int,
    seed: int = 0,
    freeze: Sequence[str] = (),
    train_only: Sequence[str] = (),
) -> BuiltModel:
    """Traces a model, in training and in prediction, to find and initialize its weights.

    A weight is frozen if its name matches a pattern in `freeze`. If `train_only` has any patterns,
    a weight that matches none of them is frozen too.
    """
    built = BuiltModel(model, outputs, {}, {})

    def collect(x: Value, key: Value, unknown: Value) -> Value:
        _Collector(built, seed, key, unknown).collect(x)
        return _Collector(built, seed, None, unknown).collect(x)

    tracing.trace(collect, input_type, TensorType(np.uint64), TensorType(np.float32))
    frozen = matching(built.roles, freeze)
    if train_only:
        frozen |= built.roles.keys() - matching(built.roles, train_only)
    built.roles.update(dict.fromkeys(frozen, Role.FROZEN))
    return built


def matching(names: Collection[str], patterns: Sequence[str]) -> set[str]:
    """Returns the names that match a wildcard pattern, or whose layer a pattern names.

    It raises an `InputError` if a pattern matches nothing.
    """
    found = set()
    for pattern in patterns:
        layer = f"{pattern}/", f"{pattern}."
        matched = {n for n in names if fnmatch.fnmatchcase(n, pattern) or n.startswith(layer)}
        if not matched:
            rest = f" and {len(names) - _MOST_NAMED:,} more" if len(names) > _MOST_NAMED else ""
            shown = ", ".join(itertools.islice(names, _MOST_NAMED))
            raise InputError(f"No weight matches '{pattern}'. The weights are: {shown}{rest}.")
        found |= matched
    return found
