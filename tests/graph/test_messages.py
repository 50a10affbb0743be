"""A mistake in traced code names its cause, and shows the user's line."""

import inspect
import re

import numpy as np
import pytest

from beamfed.graph import ops, tracing
from beamfed.graph.gradients import grad, value_and_grad
from beamfed.graph.types import TensorType

MISTAKES = {
    "Add(float32[?,3], float32[4]): [?,3] and [4] do not broadcast": lambda x: x + np.ones(4, "f"),
    "MatMul(float32[?,3], float32[2,2]): the inner": lambda x: x @ np.eye(2, dtype="f"),
    "Text and numbers do not combine: float32[?,3] and str": lambda x: x + "a",
    "Use bf.ops.where(condition, a, b)": lambda x: x if x.sum() > 0 else -x,
    "cannot become a Python number": lambda x: float(x.sum()),
    "nor index one": lambda x: np.arange(3)[x.argmax()],
    "Write a = a + b, not a += b": lambda x: np.zeros(3).__iadd__(x[0]),
    "cannot be changed. Use bf.ops.where": lambda x: x.__setitem__(0, 1),
    "numpy.arctan cannot take a traced value": lambda x: np.arctan(x),
    "Use bf.ops.size(x, 0) for its length": lambda x: list(x),
    "Use bf.ops.shape(x) in place of x.shape": lambda x: ops.zeros(x.shape),
    "Index 3 is outside an axis of 3": lambda x: x[:, 3],
    "Too many indices for the shape [?,3]": lambda x: x[0, 0, 0],
    "A mask of shape [2] does not fit": lambda x: x[:, [True, False]],
    "it takes integers": lambda x: x[x[0]],
    "axis 2 is out of range for rank 2": lambda x: x.mean(2),
    "3 elements cannot take the shape [2]": lambda x: x[0].reshape(2),
    "300 does not fit in uint8": lambda x: x.astype(np.uint8) + 300,
    "einsum cannot apply 'i' to float32[?,3]": lambda x: ops.einsum("i", x),
    "A dropout rate is at least 0 and below 1": lambda x: ops.dropout(x, 1, 0),
    "A gradient needs a float scalar, not float32[?,3]": lambda x: grad(ops.exp)(x),
    "A gradient is taken for floats, not for int32": lambda x: grad(ops.exp)(x.argmax()),
    "the function returns (result, aux)": lambda x: value_and_grad(ops.sum, has_aux=True)(x),
    "must be float32, but is float32[3]": lambda x: ops.scan(lambda c, r: (r, ()), x.sum(), x),
    "A loop's step returns a pair": lambda x: ops.scan(lambda c, r: c, 0.0, x),
    "different lengths: [2, 3]": lambda x: ops.scan(lambda c, r: (c, r), 0, (x[0], x[0, :2])),
}


@pytest.mark.parametrize(("message", "mistake"), MISTAKES.items(), ids=list(MISTAKES))
def test_a_mistake_shows_its_cause_and_the_users_line(message, mistake):
    with pytest.raises((TypeError, ValueError, IndexError), match=re.escape(message)) as caught:
        tracing.trace(mistake, TensorType(np.float32, (None, 3)))
    line = f"{__file__}:{mistake.__code__.co_firstlineno}: {inspect.getsource(mistake).strip()}"
    assert str(caught.value).endswith(f"\n  at {line}")
    assert str(caught.value).count("\n") == 1


def test_a_value_that_escapes_its_function_is_refused():
    kept = []
    tracing.trace(lambda x: kept.append(x) or x, TensorType(np.float32))
    with pytest.raises(TypeError, match="used outside the function that traced it"):
        tracing.trace(lambda x: x + kept[0], TensorType(np.float32))


def test_a_function_that_returns_nothing_is_named():
    def forgetful(x):
        x + 1

    with pytest.raises(TypeError, match="forgetful returned nothing"):
        tracing.trace(forgetful, TensorType(np.float32))
