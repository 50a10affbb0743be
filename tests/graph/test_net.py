import numpy as np
import pytest

from beamfed.graph.net import Role, build_model
from beamfed.graph.types import TensorType

ROWS = TensorType(np.float32, (None, 3))


def test_layers_of_one_name_share_their_weights():
    built = build_model(lambda net, x: net.dense(net.dense(x, 3, "tied"), 3, "tied"), ROWS, 3)
    kernel, x = built.weights["tied/kernel"], np.eye(3, dtype=np.float32)
    assert list(built.weights) == ["tied/kernel", "tied/bias"]
    np.testing.assert_allclose(built.predict(built.weights, x), kernel @ kernel, rtol=1e-5)


def test_one_name_cannot_have_two_shapes():
    with pytest.raises(TypeError, match=r"'head/kernel' has the shape \[3,3\].*\[3,2\]"):
        build_model(lambda net, x: net.dense(net.dense(x, 3, "head"), 2, "head"), ROWS, 2)


@pytest.mark.parametrize("name", ["maen", "scale"])
def test_only_a_statistic_can_be_updated(name):
    def model(net, x):
        net.update(name, x.mean(0))
        return (x - net.statistic("mean", np.zeros(3))) * net.weight("scale", (3,), 1.0)

    with pytest.raises(TypeError, match=f"updates '{name}', which is not one of its statistics"):
        build_model(model, ROWS, 3)


def test_a_frozen_statistic_keeps_its_value():
    def model(net, x):
        net.update("mean", x.mean(0))
        return x - net.statistic("mean", np.zeros(3))

    built = build_model(model, ROWS, 3, freeze=["mean"])
    assert built.names(Role.FROZEN) == ["mean"]
    assert built.train(built.weights, np.ones((2, 3), np.float32), np.uint64(0))[1] == {}
