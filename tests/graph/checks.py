"""What the tests of ops, gradients and backends compare."""

import functools

import numpy as np

from beamfed.backends import compile_function
from beamfed.backends.native import installed_kernels
from beamfed.graph import gradients, tracing
from beamfed.graph.types import TensorType, is_assignable

HAS_C_KERNELS = installed_kernels() != "numpy"
HOST_BACKENDS = ("numpy", "native") if HAS_C_KERNELS else ("numpy",)
BACKENDS = (*HOST_BACKENDS, "xla")
EVALUATORS = ("reference", *BACKENDS)


def evaluator(function, name):
    return function if name == "reference" else compile_function(function, name)


def assert_same(found, expected):
    """Equal dtypes and shapes, and values that are equal up to their dtype's rounding."""
    found, expected = np.asarray(found), np.asarray(expected)
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    if expected.dtype.kind == "f":
        tolerance = {2: 1e-2, 4: 1e-5, 8: 1e-10}[expected.dtype.itemsize]
        np.testing.assert_allclose(found, expected, rtol=tolerance, atol=tolerance)
    else:
        assert found.tolist() == expected.tolist()


def assert_all_same(found, expected):
    for pair in zip(found, expected, strict=True):
        assert_same(*pair)


def assert_types_hold(function, inputs):
    """Every node's kernel gives what its type rule promised."""

    def step(op, arguments):
        found = op.definition.kernel(*arguments, **op.attrs)
        results = list(found) if op.definition.has_many_outputs else [found]
        for at, value in enumerate(op.outputs):
            if isinstance(value.type, TensorType):
                array = np.asarray(results[at], object if isinstance(results[at], str) else None)
                assert is_assignable(value.type, TensorType(array.dtype, array.shape)), op
                if op.definition.memory == "new":
                    arrays = (x for x in arguments if isinstance(x, np.ndarray))
                    assert not any(np.shares_memory(array, x) for x in arrays), op
                results[at] = array
        return results

    with np.errstate(all="ignore"):
        function.interpret(inputs, step)


def floats(values):
    return [at for at, value in enumerate(values) if value.dtype == np.float64]


def weights_for(results):
    rng = np.random.default_rng(1)
    return {at: rng.normal(size=results[at].shape) for at in floats(results)}


def with_gradient(function, weights):
    """The function's results, then the gradient of their weighted sum for each float64 input."""

    def both(*inputs):
        results = function.inline(*inputs)
        sources = [inputs[at] for at in floats(inputs)]
        seeded = [results[at] for at in weights]
        found = gradients.backpropagate(seeded, list(weights.values()), sources)
        return [*results, *map(gradients.or_zeros, found, sources)]

    return tracing.trace_flat(both, function.parameter_types)


def assert_gradient_holds(function, inputs, weights, found):
    """Compares with central differences, along a few random directions of each input."""
    rng, step = np.random.default_rng(2), 1e-6

    def total(at, direction, distance):
        moved = [x + distance * direction if i == at else x for i, x in enumerate(inputs)]
        results = function(*moved)
        return sum((results[i] * weight).sum() for i, weight in weights.items())

    for at, gradient in zip(floats(inputs), found, strict=True):
        assert (gradient.dtype, gradient.shape) == (inputs[at].dtype, inputs[at].shape)
        for _ in range(3):
            direction = rng.normal(size=inputs[at].shape)
            along = functools.partial(total, at, direction)
            slope = (along(step) - along(-step)) / (2 * step)
            np.testing.assert_allclose((gradient * direction).sum(), slope, rtol=1e-6, atol=1e-7)
