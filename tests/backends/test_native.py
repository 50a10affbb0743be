"""The C kernels, against NumPy in float64 and against the node-by-node reference."""

import dataclasses
import gc
import re
import resource
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from beamfed.backends import compile_function
from beamfed.backends.failures import KernelError
from beamfed.graph import ops, tracing
from beamfed.graph.gradients import backpropagate, grad
from beamfed.graph.ops.loops import Rows
from beamfed.graph.types import TensorType
from tests.graph import checks
from tests.graph.op_cases import CASES

machine = pytest.importorskip("beamfed.backends.native.machine", reason="no C kernels were built")
program = pytest.importorskip("beamfed.backends.native.program")


def traced(function, *arguments):
    return tracing.trace(function, *map(tracing.type_of, arguments)).function


def native(function, *arguments):
    return compile_function(traced(function, *arguments), "native")(*arguments)


def backwards(x):
    return np.flip(np.flip(x).copy()) if x.ndim else x


def with_gaps(x):
    return np.stack([x, x], -1)[..., 0]


def by_columns(x):
    return np.array(x, order="F")


LAYOUTS = [np.array, backwards, with_gaps, by_columns]


def in_float32(case):
    """The case, with the gradient of its sum if it has one. The kernels mostly take float32."""
    inputs = tuple(x.astype("f") if x.dtype == "d" else x for x in case.inputs)
    floats = checks.floats(case.inputs) if case.smooth else []

    def function(*xs):
        results = dataclasses.replace(case, inputs=inputs).trace().inline(*xs)
        sums = [y.sum() for y in results if y.dtype == np.float32]
        seeds, sources = [np.float32(1)] * len(sums), [xs[at] for at in floats]
        found = backpropagate(sums, seeds, sources) if sums and floats else []
        return [*results, *(slope for slope in found if slope is not None)]

    return traced(function, *inputs), inputs


def float32_cases():
    for case in CASES:
        try:
            yield case.name, *in_float32(case)
        except TypeError:  # it mixes its inputs with constants in float64
            continue


@pytest.fixture
def fallbacks(monkeypatch):
    """The ops that were left to NumPy's kernels as they ran."""
    seen, fall_back = [], program._fall_back
    monkeypatch.setattr(program, "_fall_back", lambda op, *a: seen.append(op) or fall_back(op, *a))
    return seen


def test_the_op_suite_in_float32_and_in_any_layout_reaches_every_kernel(fallbacks, monkeypatch):
    asked, reached, call_for = {}, set(), program.call_for
    monkeypatch.setattr(program, "call_for", lambda op: asked.setdefault(op, call_for(op)))
    for name, function, inputs in [*float32_cases(), ("training", *training())]:
        run, expected = compile_function(function, "native"), function(*inputs)
        for layout in LAYOUTS:
            given = list(map(layout, inputs))
            for found, wanted in zip(run(*given), expected, strict=True):
                assert_close(found, wanted, name)
            np.testing.assert_equal(given, list(inputs), f"{name} changed an argument")
            reached |= {call.kernel for op, call in asked.items() if call and op not in fallbacks}
            fallbacks.clear()
        asked.clear()
    source = Path(program.__file__).with_name("machine.c").read_text()
    assert reached == set(re.findall(r"KERNEL\((\w+)\),", source))


def assert_close(found, expected, name=""):
    try:
        checks.assert_same(found, expected)
    except AssertionError as error:
        raise AssertionError(f"{name}: {error}") from None


def training():
    """Shuffled SGD on a small network, and its arguments."""

    def run(first, second, x, labels):
        def step(w, batch):
            def loss(w):
                logits = ops.relu(batch[0] @ w[0]) @ w[1]
                return ops.softmax_cross_entropy(logits, batch[1]).mean()

            return [old - 0.1 * slope for old, slope in zip(w, grad(loss)(w), strict=True)]

        rows = Rows.of((x, labels)).shuffle(ops.fold_in(np.uint64(7), labels[0]))
        return rows.batch(4).reduce([first, second], step)

    rng = np.random.default_rng(0)
    floats = (np.float32(rng.normal(size=s) / 8) for s in [(70, 64), (64, 3), (10, 70)])
    arguments = *floats, rng.integers(0, 3, 10, np.int32)
    types = (
        *map(tracing.type_of, arguments[:2]),
        TensorType("f", (None, 70)),
        TensorType("i", [None]),
    )
    return tracing.trace(run, *types).function, arguments


def test_a_step_of_training_never_takes_pythons_lock(fallbacks):
    function, arguments = training()
    compile_function(function, "native")(*arguments)
    assert fallbacks == []


@pytest.fixture
def both_widths():
    """Computes with AVX-512, where there is one, and with AVX2, and checks that the bits agree."""

    def compute(function, *arguments):
        run = compile_function(traced(function, *arguments), "native")
        wide = run(*arguments)
        machine.allow_avx512(False)
        narrow = run(*arguments)
        machine.allow_avx512(True)
        assert [x.tobytes() for x in narrow] == [x.tobytes() for x in wide]
        return wide

    yield compute
    machine.allow_avx512(True)


def assert_within_rounding(found, exact):
    assert found.shape == exact.shape
    np.testing.assert_allclose(found, exact, 0, 1e-5 * np.abs(exact).max(initial=1))


@pytest.mark.parametrize("seed", range(4))
def test_random_products_equal_those_in_float64(seed, both_widths, fallbacks):
    rng = np.random.default_rng(seed)
    for _ in range(30):
        sizes = [0, 1, 2, 5, 6, 7, 15, 16, 17, 33, 64, 100, 257, 700]
        height, depth, width = rng.choice(sizes, 3).tolist()
        stacks = [[], [2], [1]]
        a, b = (
            LAYOUTS[rng.integers(4)](rng.standard_normal([*stacks[rng.integers(3)], *s], "f"))
            for s in [(height, depth), (depth, width)]
        )
        exact = np.float64(a) @ np.float64(b)
        c = rng.standard_normal(exact.shape, "f")
        (product,) = both_widths(lambda a, b: a @ b, a, b)
        (stepped,) = both_widths(lambda a, b, c: c - 0.5 * (a.swapaxes(-1, -2) @ b), a.mT, b, c)
        assert_within_rounding(product, exact)
        assert_within_rounding(stepped, c - 0.5 * exact)
    assert not [op for op in fallbacks if op.type == "MatMul" and op.inputs[0].type.size]


@pytest.mark.parametrize("seed", range(4))
def test_random_convolutions_and_pools_equal_those_in_float64(seed, both_widths):
    rng = np.random.default_rng(seed)
    for _ in range(15):
        size, strides, dilations, pool = rng.integers(1, [[5], [4], [3], [4]], (4, 2)).tolist()
        padding, pool_padding = rng.choice(["SAME", "VALID"], 2).tolist()
        channels, filters = rng.choice([1, 3, 8, 17, 32, 70], 2).tolist()
        x = rng.standard_normal((rng.integers(1, 4), *rng.integers(14, 20, 2), channels), "f")
        w = rng.standard_normal((*size, channels, filters), "f")
        # After a pool, most of a gradient is zero, and other kernels take it.
        is_pooled = rng.random() < 0.6

        def layer(
            both, geometry=(strides, padding, dilations), pooled=(is_pooled, pool, pool_padding)
        ):
            y = ops.conv2d(*both, *geometry)
            return ops.max_pool(ops.relu(y), pooled[1], padding=pooled[2]) if pooled[0] else y

        def with_slopes(x, w, layer=layer):
            return layer((x, w)), grad(lambda both: (layer(both) ** 2).sum())((x, w))

        exact = np.float64(x), np.float64(w)
        found = both_widths(with_slopes, LAYOUTS[rng.integers(4)](x), w)
        for pair in zip(found, traced(with_slopes, *exact)(*exact), strict=True):
            assert_within_rounding(*pair)


@pytest.mark.parametrize("special", [np.nan, np.inf, -np.inf])
def test_values_that_are_not_finite_come_through_as_on_numpy(special):
    x = np.random.default_rng(0).standard_normal((2, 4, 4, 9), "f")
    x[1, 2, 1, 3] = special

    def function(x):
        entropy = ops.softmax_cross_entropy(x.reshape(-1, 9), np.zeros(32, np.int32))
        products = (
            x.reshape(-1, 9) @ np.ones((9, 5), "f"),
            ops.conv2d(x, np.ones((2, 2, 9, 3), "f")),
        )
        return ops.relu(x), ops.sigmoid(x), ops.max_pool(x), x.max(3), entropy, products

    with np.errstate(all="ignore"):
        checks.assert_all_same(native(function, x), traced(function, x)(x))


@pytest.mark.parametrize(
    "function",
    [
        lambda i: ops.take(np.zeros((3, 2), "f"), i, 0),
        lambda i: ops.scatter_add(np.zeros(3, "f"), i, np.ones(2, "f")),
        lambda i: ops.softmax_cross_entropy(np.zeros((2, 3), "f"), i),
        lambda i: ops.check(i, i * i < 9, "too large"),
        lambda i: ops.reshape(ops.zeros(4), (ops.abs(i[1]), 2)),
        lambda i: ops.zeros(ops.abs(i[1])) + ops.zeros(2),
    ],
)
@pytest.mark.parametrize("wrong", [3, -7])
def test_wrong_input_gets_numpys_message(function, wrong):
    right, messages = np.int32([0, 2]), []
    plain = traced(function, right)
    for backend in ("numpy", "native"):
        run = compile_function(plain, backend)
        with pytest.raises(KernelError) as error:
            run(np.int32([0, wrong]))
        messages.append(str(error.value))
        checks.assert_all_same(run(right), plain(right))
    assert messages[0] == messages[1]


def test_a_donated_argument_is_overwritten_only_if_it_is_writable():
    total, x = np.ones(5000, "f"), np.ones(5000, "f")  # small arrays are always copied
    run = compile_function(traced(lambda total, x: total + x, total, x), "native", donate=[0])
    assert np.shares_memory(run(total, x)[0], total) and (total == 2).all()
    total.flags.writeable = False
    (result,) = run(total, x)
    assert result.flags.writeable and (result == 3).all() and (total == 2).all()


def test_threads_that_share_a_program_get_the_same_bits():
    function, arguments = training()
    run = compile_function(function, "native")
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda _: b"".join(x.tobytes() for x in run(*arguments)), range(200))
        assert len(set(results)) == 1


def test_calls_that_succeed_or_fail_keep_no_memory_and_no_reference():
    x, right, wrong = np.ones((3, 1 << 18), "f"), np.int32([0]), np.int32([3])
    run = compile_function(traced(lambda x, i: (ops.take(x + x, i, 0), x.T), x, right), "native")

    def memory_after(calls):
        for _ in range(calls):
            run(x, right)
            with pytest.raises(KernelError):
                run(x, wrong)
            gc.collect(0)
        gc.collect()
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        return pages * resource.getpagesize(), sys.getrefcount(x)

    (before, references), (after, later) = memory_after(20), memory_after(200)
    assert later == references
    assert after - before < 100e6  # one array left by each call would be 600 MB
