"""The NumPy backend reuses buffers, merges nodes and fuses products, and none of it shows."""

import random
import tracemalloc

import numpy as np
import pytest

from beamfed.backends import compile_function
from beamfed.backends.failures import KernelError
from beamfed.backends.fusion import fuse_products
from beamfed.backends.passes import simplify
from beamfed.errors import InputError
from beamfed.graph import ops, tracing, tree
from beamfed.graph.gradients import grad
from beamfed.graph.ops.loops import Rows
from beamfed.graph.types import TensorType
from tests.graph.checks import assert_all_same

# Each makes a square matrix from three, by a view, a new buffer, or a node that a pass rewrites.
MOVES = [
    lambda a, b, c: a + b,
    lambda a, b, c: a - b[0],
    lambda a, b, c: ops.tanh(a * b),
    lambda a, b, c: a[:1] * 0.5 + b,
    lambda a, b, c: -a,
    lambda a, b, c: ops.relu(a),
    lambda a, b, c: ops.sigmoid(a),
    lambda a, b, c: ops.where(c > 0.123, a, b),
    lambda a, b, c: a.T,
    lambda a, b, c: a[::-1],
    lambda a, b, c: a.ravel().reshape(ops.shape(a)),
    lambda a, b, c: a[None].squeeze(0),
    lambda a, b, c: ops.broadcast_to(a[0], ops.shape(a)),
    lambda a, b, c: ops.concatenate(ops.split(a, 2)[::-1]),
    lambda a, b, c: ops.stop_gradient(a),
    lambda a, b, c: ops.check(a, ops.isfinite(b), "finite"),
    lambda a, b, c: ops.zeros_like(a),
    lambda a, b, c: Rows.of(a).stack().reshape(ops.shape(a)),
    lambda a, b, c: a - 0.01 * (b @ c),
    lambda a, b, c: a + (b.T @ c) * (0.01 * ops.tanh(a[0, 0])),
    lambda a, b, c: a - 0.01 * grad(lambda w: ops.tanh(b @ w).sum())(a),
    lambda a, b, c: ops.softmax(a),
]


def random_program(seed, values, results, depth=0):
    """The same program for the same seed, since a loop may trace its step twice."""
    rng, values = random.Random(seed), list(values)
    for _ in range(rng.randint(1, 8 - 2 * depth)):
        if depth == 2 or rng.random() > 0.15:
            values.append(rng.choice(MOVES)(*rng.choices(values[-5:], k=3)))
            continue
        inner, shared = rng.random(), rng.choice(values)

        def step(carry, x, inner=inner, shared=shared):
            *carry, y = random_program(inner, [shared, x, *carry], len(carry) + 1, depth + 1)
            return carry, y

        start = rng.choices(values, k=rng.randint(1, 3))
        xs = ops.stack(rng.choices(values, k=3))
        carry, ys = ops.scan(step, start, xs[: rng.choice([0, 2, 3])], rng.random() < 0.3)
        values += [*([ys[0], ys[-1]] if len(ys) else []), *carry]
    return rng.choices(values[-4:], k=results)


@pytest.mark.parametrize("block", range(4))
def test_random_programs_equal_the_reference_and_keep_their_inputs(block):
    for seed in range(50 * block, 50 * block + 50):
        rng = np.random.default_rng(seed)
        size, known = [(64, 64), (64, 64), (4, None)][seed % 3]
        inputs = list(rng.normal(size=(3, size, size)))
        function = tracing.trace_flat(
            lambda *xs, seed=seed: random_program(seed, xs, 3),
            [TensorType(np.float64, (known, known))] * 3,
        )
        expected = function(*inputs)
        donate = [i for i in range(3) if rng.random() < 0.3]
        run = compile_function(function, donate=donate)
        for _ in range(2):  # the second call shows a constant that was overwritten
            arguments = [x.copy() for x in inputs]
            results = run(*arguments)
            assert_all_same(results, expected)
            kept = [i for i in range(3) if i not in donate]
            assert all((arguments[i] == inputs[i]).all() for i in kept), seed
            for i in donate:
                others = [*results[:i], *results[i + 1 :], *(arguments[k] for k in kept)]
                assert not any(np.shares_memory(results[i], other) for other in others), seed
                results[i][...] = np.nan


def traced(function, *arguments):
    return tracing.trace(function, *map(tracing.type_of, arguments)).function


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("rows", [0, 1, 5])
def test_an_sgd_step_is_fused_into_its_product(order, rows):
    rng = np.random.default_rng(0)
    shapes = (64, 80), (rows, 64), (rows, 80)
    w, x, g = (np.array(rng.normal(size=shape), np.float32, order=order) for shape in shapes)
    function = traced(lambda w, x, g: w - 0.1 * (x.T @ g), w, x, g)
    assert "AddProduct" in {op.type for op in fuse_products(function).walk()}
    expected = w - np.float32(0.1) * (x.T @ g)
    assert_all_same(compile_function(function)(w, x, g), [expected])
    assert_all_same(compile_function(function, donate=[0])(w, x, g), [expected])


def test_a_dimension_that_turns_out_to_be_one_is_broadcast():
    function = tracing.trace(lambda a, b: -a + b, *[TensorType(np.int32, [None])] * 2).function
    assert compile_function(function)(np.int32([1]), np.int32([5, 6]))[0].tolist() == [4, 5]


def test_a_chain_of_elementwise_ops_takes_one_buffer():
    x = np.ones(1 << 18, np.float32)
    run = compile_function(traced(lambda x: ops.tanh(ops.exp(x * 2 + 1) - x) * 3, x))
    tracemalloc.start()
    run(x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.5 * x.nbytes


def test_simplify_merges_equal_nodes_and_prunes_loops():
    def wasteful(xs):
        (total, _), _ = ops.scan(lambda c, x: ((c[0] + x, c[1] * x), ops.sin(x)), (0.0, 1.0), xs)
        return ops.exp(total) + ops.exp(total)

    types = [op.type for op in simplify(traced(wasteful, np.ones(3))).walk()]
    assert (types.count("Exp"), types.count("Sin"), types.count("Mul")) == (1, 0, 0)


def test_constants_that_only_look_alike_stay_apart():
    function = traced(lambda x: (1 / (x * 0.0), 1 / (x * -0.0)), np.float32(1))
    assert tree.leaves(compile_function(function)(np.float32(1))) == [np.inf, -np.inf]


def test_a_failure_in_a_loop_names_the_inner_op_and_its_line():
    def lookups(table, indices):
        return ops.scan(lambda total, i: (total + table[i], ()), 0.0, indices)[0]

    arguments = np.ones(3), np.int32([0, 7])
    line = lookups.__code__.co_firstlineno + 1
    with pytest.raises(
        KernelError, match=f"op GatherV2 at .*test_numpy_backend.py:{line}: index 7"
    ):
        compile_function(traced(lookups, *arguments))(*arguments)


def test_an_unknown_backend_is_refused_with_the_nearest():
    with pytest.raises(InputError, match="no backend 'nunpy'. Did you mean numpy"):
        compile_function(traced(ops.exp, 1.0), "nunpy")
