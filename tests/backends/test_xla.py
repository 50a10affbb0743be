"""What is particular to XLA. The values and gradients of its ops are in the op suite."""

import hashlib
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

from beamfed.backends import compile_function, xla, xla_segments
from beamfed.backends.failures import KernelError
from beamfed.backends.vectorized import FOR_EACH_CLIENT
from beamfed.backends.xla_ops import RULES
from beamfed.graph import ops, register_op, tracing
from beamfed.graph.gradients import grad
from beamfed.graph.ops.loops import SCAN, Rows
from beamfed.graph.scope import Scope, scoped
from beamfed.graph.types import SequenceType, TensorType
from tests.graph.checks import assert_all_same
from tests.graph.op_cases import CASES

BATCH = 4
RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.normal(size=shape).astype(np.float32)


def cnn(w, x):
    pooled = ops.max_pool(ops.relu(ops.conv2d(x[..., None], w[0]) + w[1]))
    return pooled.reshape(-1, 18) @ w[2]


def recurrent(w, x):
    start = ops.zeros((ops.size(x, 0), 3))
    return ops.scan(lambda h, x: (ops.tanh(x @ w[0] + h @ w[1]), ()), start, x.swapaxes(0, 1))[0]


WEIGHTS = {
    cnn: [normal(3, 3, 1, 2), normal(2), normal(18, 3)],
    recurrent: [normal(6, 3), normal(3, 3)],
}


def training(model):
    """Two epochs of SGD that stays near the first weights, as a client would run it."""

    def run(first, rows):
        def step(weights, batch):
            def loss(w):
                return ops.softmax_cross_entropy(model(w, batch[0]), batch[1]).mean()

            moves = zip(weights, grad(loss)(weights), first, strict=True)
            return [w - 0.1 * (g + w - start) for w, g, start in moves]

        def epoch(weights, number):
            key = ops.fold_in(ops.random_key(), number)
            return rows.shuffle(key).batch(BATCH).reduce(weights, step)

        return Rows.of(ops.arange(2)).reduce(first, epoch)

    data = SequenceType((TensorType(np.float32, (6, 6)), np.int32))
    return tracing.trace(run, tracing.type_of(WEIGHTS[model]), data).function


def client(size):
    return normal(size, 6, 6), RNG.integers(0, 3, size, np.int32)


def traced(function, *arguments):
    return tracing.trace(function, *map(tracing.type_of, arguments)).function


@pytest.fixture(scope="module")
def trained():
    return compile_function(training(cnn), "xla")


@pytest.fixture
def compilations():
    seen = []

    def listener(event, duration, **_):
        if event == "/jax/core/compile/backend_compile_duration":
            seen.append(event)

    xla._known_options()
    jax.monitoring.register_event_duration_secs_listener(listener)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listener)


def test_every_rule_is_reached_by_a_case_of_the_op_suite():
    reached = set()
    for case in CASES:
        function = case.trace()
        for segment in xla_segments.cut(
            xla_segments.specialize(function, function.parameter_types)
        ):
            if segment.place is xla_segments.Place.DEVICE:
                reached |= {op.definition for op in segment.function.walk()}
    # ForEachClient comes only from batching, which tests/rounds/test_passes.py covers.
    assert reached == {*RULES, SCAN} - {FOR_EACH_CLIENT}


@pytest.mark.parametrize("model", [cnn, recurrent])
def test_training_equals_numpy_and_compiles_once_for_all_client_sizes(model, compilations):
    function = training(model)
    run, on_numpy = compile_function(function, "xla"), compile_function(function)
    for size in (0, 1, 3, 4, 5, 8, 11, 14):
        data = client(size)
        with scoped(Scope(client=str(size))):
            assert_all_same(run(*WEIGHTS[model], *data), on_numpy(*WEIGHTS[model], *data))
    # One is the training step. The others copy each weight on the device.
    assert len(compilations) <= 1 + len(WEIGHTS[model])


def test_a_clients_whole_data_is_not_compiled_for(compilations):
    def statistic(w, x):
        return ops.tanh((x.T @ x) @ w), x[x[:, 0] > 0].sum(), ops.sort(x[:, 1])

    w = normal(2, 2)
    function = tracing.trace(statistic, tracing.type_of(w), TensorType("f", (None, 2))).function
    run = compile_function(function, "xla")
    for size in range(5):
        x = normal(size, 2)
        assert_all_same(run(w, x), function(w, x))
    assert len(compilations) == 1


def test_threads_give_the_same_bits_and_leave_the_arguments_alone(trained):
    clients = [client(size) for size in range(8, 24)]
    # JAX shares the memory of an aligned array, where a donated buffer would be overwritten.
    weights = [np.asarray(jax.numpy.array(w)) for w in WEIGHTS[cnn]]

    def bits(data):
        return [w.tobytes() for w in trained(*weights, *data)]

    alone = list(map(bits, clients))
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(bits, clients)) == alone
    assert [w.tobytes() for w in weights] == [w.tobytes() for w in WEIGHTS[cnn]]


def long_sums():
    """A digest of sums and products long enough for XLA to share them between cores."""
    x, y = np.random.default_rng(1).normal(size=(2, 20, 28, 28, 32)).astype(np.float32)

    def sums(x, y):
        a, b = x.reshape(-1, 32), y.reshape(-1, 32)
        return (
            x.sum(),
            x.sum((0, 1, 2)),
            a.sum(0),
            a.T @ b,
            grad(lambda w: (a @ w * b).sum())(a[:32]),
        )

    results = compile_function(traced(sums, x, y), "xla")(x, y)
    return [hashlib.sha256(result.tobytes()).hexdigest() for result in results]


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs to hide cores")
@pytest.mark.slow
def test_the_bits_do_not_follow_the_number_of_cores(request):
    one_core = (
        "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]);"
        "from tests.backends.test_xla import long_sums; print(*long_sums())"
    )
    command = [sys.executable, "-c", one_core]
    assert (
        subprocess.check_output(command, cwd=request.config.rootpath, text=True).split()
        == long_sums()
    )


def test_a_wrong_label_in_a_loop_is_named_as_on_numpy(trained):
    x, labels = client(4 * BATCH)
    labels[5] = 3
    with pytest.raises(KernelError, match=r"test_xla.py:\d+: the index 3 is out of bounds"):
        trained(*WEIGHTS[cnn], x, labels)
    assert np.isfinite(trained(*WEIGHTS[cnn], x, labels % 3)[0]).all()


@pytest.mark.parametrize(
    ("function", "wrong", "message"),
    [
        (lambda i: ops.take(np.arange(3), i), 3, "GatherV2.*index 3 is out of bounds"),
        (lambda i: ops.take(np.arange(3), i), -4, "GatherV2.*index -4 is out of bounds"),
        (lambda i: ops.scatter_add(np.zeros(3), i, 1.0), 3, "ScatterAdd.*index 3"),
        (lambda i: ops.one_hot(i, 3), -1, "OneHot.*index -1"),
        (lambda i: 2**i, -1, "Pow.*negative"),
        (lambda i: ops.arange(ops.check(i, i < 5, "too long")[1]), 2**31 - 1, "Check.*too long"),
        (lambda i: ops.scan(lambda n, i: (n + ops.one_hot(i, 3)[0], ()), 0.0, i)[0], 3, "OneHot"),
    ],
)
def test_range_checks_raise(function, wrong, message):
    right = np.int32([0, 2])
    plain = traced(function, right)
    run = compile_function(plain, "xla")
    assert_all_same(run(right), plain(right))
    with pytest.raises(KernelError, match=message):
        run(np.int32([0, wrong]))


def test_text_and_a_users_op_run_between_compiled_segments(compilations):
    cube_root = register_op("XlaTestCubeRoot", "x -> y", type_rule=lambda x: x, kernel=np.cbrt)
    arguments = np.array(["a", "bcd"], object), normal(2)
    function = traced(lambda s, x: (cube_root(ops.string_length(s) * x) + x, s + "!"), *arguments)
    assert_all_same(compile_function(function, "xla")(*arguments), function(*arguments))
    assert len(compilations) == 2


def test_a_stepped_loop_runs_backwards_and_keeps_each_carry():
    def run(w, xs):
        return ops.scan(lambda h, x: (ops.conv2d(h, w) + x, h), xs[0], xs, reverse=True)

    arguments = normal(2, 2, 1, 1) / 3, normal(40, 1, 2, 2, 1)
    function = traced(run, *arguments)
    assert_all_same(compile_function(function, "xla")(*arguments), function(*arguments))


def test_a_batch_size_that_no_client_reaches_compiles_nothing(compilations):
    def run(w, rows):
        return rows.batch(2**31 - 1).reduce(w, lambda w, x: w + ops.sort(x @ w, 0)[0])

    w, x = normal(2, 2), normal(5, 2)
    function = tracing.trace(run, tracing.type_of(w), SequenceType((np.float32, [2]))).function
    assert_all_same(compile_function(function, "xla")(w, x), function(w, x))
    assert not compilations


def test_batches_that_every_epoch_shares_and_a_large_shared_array(compilations):
    def run(w, rows):
        def step(h, x):
            return ops.tanh(h + (x @ w).mean(0))

        batches = rows.batch(BATCH)
        return Rows.of(ops.arange(3)).reduce(w[0], lambda h, _: batches.reduce(h, step))

    w, x = normal(64, 64) / 8, normal(11, 64)
    function = tracing.trace(run, tracing.type_of(w), SequenceType((np.float32, [64]))).function
    assert_all_same(compile_function(function, "xla")(w, x), function(w, x))
    assert len(compilations) == 1


def test_a_loop_whose_shapes_follow_the_data_is_left_to_numpy(compilations):
    x, w = normal(3, 6, 6), WEIGHTS[recurrent]
    slope = grad(lambda w, x: recurrent(w, x).sum())
    function = tracing.trace(slope, tracing.type_of(w), TensorType("f", (None, 6, 6))).function
    assert_all_same(compile_function(function, "xla")(*w, x), function(*w, x))
    assert not compilations


def test_a_sequence_passes_between_compiled_segments():
    def run(w, xs):
        rows = Rows.of(xs).map(ops.sin)
        start = ops.zeros(2) + xs[xs > 0].sum()
        return rows.reduce(start, lambda h, x: h @ w + x)

    arguments = normal(2, 2), normal(3, 2)
    function = traced(run, *arguments)
    assert_all_same(compile_function(function, "xla")(*arguments), function(*arguments))


def test_a_long_maximum_keeps_nan():
    x = normal(4, 5000)
    x[1, 77] = np.nan
    function = traced(lambda x: (x.max(), x.min(1), x.max(0), ops.relu(x)), x)
    assert_all_same(compile_function(function, "xla")(x), function(x))


def test_a_donated_result_stays_on_the_device_and_serves_the_next_call():
    total, x = normal(5000), normal(5000)
    run = compile_function(traced(lambda total, x: total + x, total, x), "xla", donate=[0])
    (once,) = run(total.copy(), x)
    assert isinstance(once, jax.Array)
    assert_all_same(run(once, x), [total + x + x])


def test_weights_that_cannot_change_go_to_the_device_once(monkeypatch):
    w, x, moved, put = normal(80, 80), normal(80), [], jax.device_put
    monkeypatch.setattr(jax, "device_put", lambda array: moved.append(array.shape) or put(array))
    run = compile_function(traced(lambda w, x: x @ w, w, x), "xla")
    for _ in range(2):
        w *= 0.5
        assert_all_same(run(w, x), [x @ w])
    fixed = np.frombuffer(w.tobytes(), w.dtype).reshape(w.shape)
    for _ in range(3):
        assert_all_same(run(fixed, x), [x @ w])
    assert moved == [w.shape]


def test_the_hosts_jax_settings_neither_change_nor_matter():
    x = np.array([[2**40 + 0.5, 1.0]])
    run = compile_function(traced(lambda x: x + x[0], x), "xla")
    with jax.numpy_rank_promotion("raise"):
        assert run(x)[0].tolist() == [[2**41 + 1, 2.0]]
    assert jax.numpy.ones(1).dtype == np.float32
