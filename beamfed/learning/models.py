"""The built-in models. Each function here returns a model, `model(net, x)`."""

import itertools
import numbers
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from beamfed.errors import InputError
from beamfed.features.text import BYTES
from beamfed.graph import ops
from beamfed.graph.core import Value
from beamfed.graph.net import Model, Net
from beamfed.learning import limits

__all__ = ["cnn", "linear", "lstm", "mlp"]


@dataclass(frozen=True)
class Mlp:
    """Dense ReLU layers and a linear output layer. With no hidden layer, it is a linear model."""

    wants_scaled_arrays: ClassVar[bool] = True
    pools_ids: ClassVar[bool] = True
    hidden: tuple[int, ...]

    def __call__(self, net: Net, x: Value) -> Value:
        if x.dtype.kind == "i":
            raise InputError(
                "This model cannot predict the next character or token. Use "
                "`model=bf.models.lstm()`, or a `label` that is not read as characters."
            )
        x = ops.reshape(x, (None, -1))
        count = _dense_weights(x.shape[1], *self.hidden, net.outputs)
        limits.check_weights(count, repr(self), "Use smaller layers, or fewer `features`.")
        for units in self.hidden:
            x = ops.relu(net.dense(x, units))
        return net.dense(x, net.outputs, name="output")

    def __repr__(self) -> str:
        return f"mlp({list(self.hidden)})" if self.hidden else "linear"


class Cnn:
    """Two convolutions with pooling, a dense layer and a linear output layer."""

    wants_scaled_arrays = True
    reads_images = True

    def __call__(self, net: Net, x: Value) -> Value:
        if x.ndim not in (3, 4) or min(x.shape[1:3]) < 4:
            raise InputError(
                "The cnn model takes one column of images, [height, width] or [height, width, "
                f"channels], of at least 4 by 4. A row here is {list(x.shape[1:])}. "
                "Try `model=bf.models.mlp()`."
            )
        x = x[..., None] if x.ndim == 3 else x
        for name, filters in (("conv1", 32), ("conv2", 64)):
            kernel = net.weight(f"{name}/kernel", (5, 5, x.shape[-1], filters))
            bias = net.weight(f"{name}/bias", (filters,), 0.0)
            # Pooling commutes with the bias and the ReLU. Pooling first leaves them a quarter of
            # the values to work on.
            x = ops.relu(ops.max_pool(ops.conv2d(x, kernel)) + bias)
        x = ops.reshape(x, (None, -1))
        count = _dense_weights(x.shape[1], 512, net.outputs)
        limits.check_weights(
            count, "the dense layers of the cnn", "Use smaller images, as `resize=N` gives."
        )
        x = ops.relu(net.dense(x, 512))
        return net.dense(x, net.outputs, name="output")

    def __repr__(self) -> str:
        return "cnn"


@dataclass(frozen=True)
class Lstm:
    """Stacked LSTM layers and a linear output layer."""

    wants_scaled_arrays: ClassVar[bool] = True
    reads_characters: ClassVar[bool] = True
    hidden: tuple[int, ...]
    embedding: int

    def __call__(self, net: Net, x: Value) -> Value:
        is_text = x.dtype.kind == "i"
        if net.mask is not None and not is_text and x.ndim == 2:
            x = x[..., None]
        if not is_text and x.ndim != 3:
            raise InputError(
                "The lstm model takes one column, of text or of arrays [steps, values]. A row here "
                f"is {list(x.shape[1:])}. Name that column with `features`, "
                "or try `model=bf.models.mlp()`."
            )
        count = self._weights(self.embedding if is_text else x.shape[2], net.outputs)
        count += net.outputs * self.embedding if is_text else 0
        limits.check_weights(count, repr(self), "Use smaller layers.")
        x = ops.swapaxes(x, 0, 1)
        if is_text:
            table = net.weight("embedding", (net.outputs, self.embedding), _standard_normal)
            # Data other than the training data may have tokens past the end of the table.
            x = ops.take(table, x if net.outputs == BYTES else ops.minimum(x, net.outputs - 1), 0)
        mask = None if net.mask is None else ops.transpose(net.mask)[..., None]
        for number, units in enumerate(self.hidden, 1):
            x = _lstm_layer(net, x, units, f"lstm{number}", mask)
        return net.dense(ops.swapaxes(x, 0, 1) if is_text else x[-1], net.outputs, name="output")

    def _weights(self, inputs: int, outputs: int) -> int:
        widths = inputs, *self.hidden
        layers = (_dense_weights(a + b, 4 * b) for a, b in itertools.pairwise(widths))
        return sum(layers) + _dense_weights(widths[-1], outputs)

    def __repr__(self) -> str:
        return f"lstm({list(self.hidden)}, embedding={self.embedding})"


def _lstm_layer(net: Net, x: Value, units: int, name: str, mask: Value | None) -> Value:
    """Maps [steps, batch, values] to [steps, batch, units]. A masked step keeps the state."""
    recurrent = net.weight(f"{name}/recurrent", (units, 4 * units))

    def step(carry: tuple[Value, Value], projected: Value) -> tuple[tuple[Value, Value], Value]:
        hidden, cell = carry
        enter, forget, new, leave = ops.split(projected + ops.matmul(hidden, recurrent), 4, -1)
        # A forget bias of 1 makes an untrained cell remember (Jozefowicz et al., 2015).
        cell = ops.sigmoid(forget + 1) * cell + ops.sigmoid(enter) * ops.tanh(new)
        hidden = ops.sigmoid(leave) * ops.tanh(cell)
        return (hidden, cell), hidden

    def masked_step(carry: tuple[Value, Value], row: tuple[Value, Value]) -> Value:
        projected, real = row
        stepped = zip(step(carry, projected)[0], carry, strict=True)
        hidden, cell = (new * real + old * (1 - real) for new, old in stepped)
        return (hidden, cell), hidden

    zeros, projected = ops.zeros((ops.size(x, 1), units)), net.dense(x, 4 * units, name)
    if mask is None:
        return ops.scan(step, (zeros, zeros), projected)[1]
    return ops.scan(masked_step, (zeros, zeros), (projected, mask))[1]


def _standard_normal(rng: np.random.Generator, shape: tuple[int, ...]) -> Value:
    return rng.standard_normal(shape, np.float32)


def _dense_weights(*widths: int) -> int:
    """Returns the number of weights, biases included, of dense layers between these widths."""
    return sum((int(a or 0) + 1) * int(b) for a, b in itertools.pairwise(widths))


def _checked_layers(model: str, hidden: Sequence[int]) -> tuple[int, ...]:
    if isinstance(hidden, str | bytes) or not np.iterable(hidden):
        example = f"[{hidden}]" if isinstance(hidden, numbers.Integral) else "[128, 64]"
        raise InputError(
            f"{model} takes a list with the size of each hidden layer, such as "
            f"{model}({example}), not {hidden!r}."
        )
    layers = tuple(itertools.islice(hidden, limits.LAYERS + 1))
    if len(layers) > limits.LAYERS:
        raise InputError(f"{model} takes at most {limits.LAYERS:,} hidden layers.")
    for units in layers:
        limits.check_within(f"The size of a layer of {model}", units, limits.UNITS)
    return layers


def linear() -> Model:
    """Returns a linear model: softmax regression for classes, or linear regression for numbers."""
    return Mlp(())


def mlp(hidden: Sequence[int] = (200, 200)) -> Model:
    """Returns a multilayer perceptron of dense ReLU layers.

    Args:
      hidden: The size of each hidden layer. The default is the 2NN of McMahan et al. (2017).
    """
    return Mlp(_checked_layers("mlp", hidden))


def cnn() -> Model:
    """Returns the convolutional network of McMahan et al. (2017), for one column of images.

    It has two 5x5 convolutions, with 32 and 64 filters and each followed by max pooling, and then a
    dense layer of 512 units.
    """
    return Cnn()


def lstm(hidden: Sequence[int] = (128,), embedding: int = 32) -> Model:
    """Returns an LSTM model, for one column of text, tokens or arrays of shape [steps, values].

    Without a label, it predicts the next character or token. With a label, it predicts the label
    from its last state. It skips the padding of lists of unequal length.

    Args:
      hidden: The size of each LSTM layer.
      embedding: The size of a character's or token's embedding, when it predicts the next one.
    """
    layers = _checked_layers("lstm", hidden)
    limits.check_within("The embedding of lstm", embedding, limits.UNITS)
    return Lstm(layers, embedding)
