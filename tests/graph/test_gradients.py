"""`grad` and `scan` as users meet them. Each op's own gradient is in the op suite."""

import dataclasses
import inspect

import jax
import numpy as np
import pytest

from beamfed.backends import compile_function
from beamfed.graph import ops, tracing, tree
from beamfed.graph.gradients import grad, value_and_grad
from beamfed.graph.ops.loops import Rows
from beamfed.graph.types import SequenceType, TensorType
from tests.graph import checks
from tests.graph.op_cases import CASES, python_scan

RNG = np.random.default_rng(0)


@dataclasses.dataclass
class Line:
    slope: float
    offset: float


def test_a_gradient_has_the_structure_of_the_first_argument():
    def loss(p, x, *, target):
        error = p["line"].slope * x + p["line"].offset - target
        return error**2, {"error": error}

    point = {"line": Line(2.0, 1.0), "unused": [np.ones(2)]}
    (value, aux), found = value_and_grad(loss, has_aux=True)(point, 3.0, target=5.0)
    assert (value, aux, found["line"]) == (4, {"error": 2}, Line(12, 4))
    checks.assert_all_same(found["unused"], [np.zeros(2)])


def test_a_gradient_keeps_its_functions_signature():
    def loss(weights, scale=2):
        return scale * weights

    assert inspect.signature(grad(loss)) == inspect.signature(value_and_grad(loss))
    assert list(inspect.signature(grad(loss)).parameters) == ["weights", "scale"]


@pytest.mark.parametrize(
    ("function", "x", "expected"),
    [
        (lambda x: x * ops.stop_gradient(x), 3.0, 3),
        (lambda x: ops.cast(x, np.float64) ** 2, 3.0, 6),
        (lambda x: x * ops.cast(x, np.int32), 3.5, 3),
        (lambda x: 1.0, 3.0, 0),
        (lambda x: x**0 + x**1 + x**2, 0.0, 1),
        (lambda x: ops.maximum(x, x) + ops.stack([x, x]).max(), 3.0, 2),
        (ops.relu, 0.0, 0),
        (ops.norm, 0.0, 0),
        (lambda x: ops.logaddexp(x, x), 900.0, 1),
        (ops.softplus, 0.0, 0.5),
        (grad(ops.softplus), 0.0, 0.25),
        (grad(grad(lambda x: x**4)), 2.0, 48),
        # The inner gradient must not take the outer x for its own.
        (lambda x: x * grad(lambda y: x + y)(x), 3.0, 1),
    ],
)
def test_corners(function, x, expected):
    checks.assert_same(grad(function)(x), np.float32(expected))


@pytest.mark.parametrize(
    "case",
    [c for c in CASES if c.smooth and checks.floats(c.inputs) and c.op != "MaxPool"],
    ids=lambda case: case.name,
)
def test_second_derivatives(case):
    def squares(*inputs):
        results = case.trace("open batch").inline(*inputs)
        return [ops.square(results[at]) for at in checks.floats(results)]

    function = tracing.trace_flat(squares, case.types("open batch"))
    first = checks.with_gradient(function, checks.weights_for(function(*case.inputs)))
    results = first(*case.inputs)
    weights = checks.weights_for(results)
    second = compile_function(checks.with_gradient(first, weights))(*case.inputs)
    checks.assert_gradient_holds(first, case.inputs, weights, second[len(results) :])


def test_a_gradient_through_training_steps_equals_jaxs():
    def after_training(np, grad, scan):
        def loss(w, x):
            return np.tanh(x @ w).var()

        def run(w, batches):
            def step(carry, x):
                return (carry[0] - 0.5 * grad(loss)(carry[0], x), carry[1] + 1), loss(carry[0], x)

            (w, steps), losses = scan(step, (w, 0), batches)
            return loss(w, batches[0]) + losses.sum() / steps

        return grad(run)

    arguments = RNG.normal(size=(3, 2)).astype("f"), RNG.normal(size=(4, 5, 3)).astype("f")
    expected = jax.jit(after_training(jax.numpy, jax.grad, jax.lax.scan))(*arguments)
    checks.assert_same(after_training(ops, grad, ops.scan)(*arguments), expected)


def test_scan_takes_structures_and_settles_the_carrys_type():
    xs = {"a": np.float64([1, 2, 3]), "b": np.int32([4, 5, 6])}
    (total, count), ys = ops.scan(
        lambda c, x: ((c[0] + x["a"], c[1] + 1), {"product": x["a"] * x["b"]}), (0, 0), xs
    )
    checks.assert_all_same([total, count], [np.float64(6), np.int32(3)])
    checks.assert_same(ys["product"], np.float64([4, 10, 18]))
    assert ops.scan(lambda c, x: (c + x, None), 0, xs["b"]) == (15, ())


def test_a_carry_may_take_a_batch_dimension_that_is_not_known():
    def run(scan):
        return lambda h, xs: scan(lambda h, x: (np.tanh(h + x), h.sum()), h, xs)

    h, xs = RNG.normal(size=(1, 2)), RNG.normal(size=(3, 4, 2))
    types = TensorType(h.dtype, h.shape), TensorType(xs.dtype, (3, None, 2))
    function = tracing.trace(run(ops.scan), *types).function
    checks.assert_all_same(function(h, xs), run(python_scan)(h, xs))
    weights = checks.weights_for(function(h, xs))
    found = checks.with_gradient(function, weights)(h, xs)[2:]
    checks.assert_gradient_holds(function, (h, xs), weights, found)


def test_a_gradient_through_a_clients_rows():
    def slope(w, rows):
        def loss(w):
            return rows.batch(2).reduce(0.0, lambda total, x: total + (w * x).sum() ** 2)

        return grad(loss)(w)

    function = tracing.trace(slope, TensorType("f"), SequenceType("f")).function
    assert function(np.float32(1), np.float32([1, 2, 4])) == [2 * (3**2 + 4**2)]


def test_a_sequence_that_every_step_reads_has_a_gradient():
    def loss(x):
        rows = Rows.of(x)
        return rows.reduce(0.0, lambda total, a: total + rows.reduce(0.0, lambda t, b: t + a * b))

    x = np.float32([1, 2, 4])
    checks.assert_all_same(tree.leaves(grad(loss)(x)), [np.full(3, 2 * x.sum())])
