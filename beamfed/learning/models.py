"""The built-in models. Each function here returns a model, `model(net, x)`."""

from collections.abc import Sequence
from dataclasses import dataclass

from beamfed.errors import InputError
from beamfed.graph import ops
from beamfed.graph.core import Value
from beamfed.graph.net import Model, Net

__all__ = ["cnn", "linear", "mlp"]


@dataclass(frozen=True)
class _Mlp:
    hidden: tuple[int, ...]

    def __call__(self, net: Net, x: Value) -> Value:
        x = ops.reshape(x, (None, -1))
        for units in self.hidden:
            x = ops.relu(net.dense(x, units))
        return net.dense(x, net.outputs, name="output")

    def __repr__(self) -> str:
        return f"mlp({list(self.hidden)})" if self.hidden else "linear"


class _Cnn:
    def __call__(self, net: Net, x: Value) -> Value:
        if x.ndim not in (3, 4) or min(x.shape[1:3]) < 4:
            raise InputError(
                "The cnn model takes one column of images, [height, width] or [height, width, "
                f"channels], of at least 4 by 4. A row here is {list(x.shape[1:])}. "
                "Try --model mlp."
            )
        x = x[..., None] if x.ndim == 3 else x
        for filters in (32, 64):
            # The same function as pooling after the ReLU, on a quarter of the values.
            x = ops.relu(ops.max_pool(net.conv(x, filters, 5)))
        x = ops.relu(net.dense(ops.reshape(x, (None, -1)), 512))
        return net.dense(x, net.outputs, name="output")

    def __repr__(self) -> str:
        return "cnn"


def linear() -> Model:
    """Softmax regression, or linear regression."""
    return _Mlp(())


def mlp(hidden: Sequence[int] = (200, 200)) -> Model:
    """Dense ReLU layers: by default the 2NN of McMahan et al. (2017)."""
    return _Mlp(tuple(hidden))


def cnn() -> Model:
    """5x5x32, pool, 5x5x64, pool, dense 512: the CNN of McMahan et al. (2017)."""
    return _Cnn()
