"""Code written for NumPy gives the same on traced values."""

import re

import numpy as np
import pytest

from beamfed.backends import compile_function
from beamfed.graph import ops, tracing, tree
from beamfed.graph.types import TensorType
from tests.graph import checks
from tests.graph.op_cases import KNOWLEDGE, Case

RNG = np.random.default_rng(0)
X, Y, V = RNG.normal(size=(3, 4, 5)), RNG.normal(size=(5, 2)), RNG.normal(size=5)
INDICES = np.int32([2, 0, -1])

# Each runs on arrays, and on traced values.
EXPRESSIONS = """
x[1]; x[-1, 2, 3]; x[:, 1:3]; x[..., ::-2]; x[None, ..., None]; x[1, None, ::2, -1]; x[()]
x[i]; x[:, i]; x[..., i[:, None]]; x[i, i]; x[:, i, i]; x[i, :, i]; x[0, :, i]; x[i, None, i]
x[i[:, None], i]; x[[0, 2]]; x[[]]; x[np.int64(1)]; x[i[0]]; x[i[0]:]; x[:, i[1]:i[2]]
x[:, -i[0]::2]
x[x > 0]; x[x[..., 0] > 0]; x[:, x[0] > 0]; x[..., v > 0]; x[1, :, v > 0]; x[[True, False, True]]
x + v; 2 - x; 3 / x; 2.0 ** v; x // 0.3; x % 0.7; -x; +x; abs(x); np.arange(5.0) * x
np.float64(2) + v
(x > 0) & (x < 1) | ~(x >= -1); (x > 0) * (v > 0); (x > 0) + (v > 0); (x > 0) * x
(i == 0) != (i > 0)
i // 2; i % 2; i << 1; 7 ^ i; np.logical_and(i, 1); np.logical_xor(i, i > 0); np.where(i, v[:3], 0)
x @ y; v @ y; x @ v; v @ v; np.dot(x, y); v.dot(v); np.dot(2.0, v); np.outer(v, y)
np.ones((2, 5)) @ y
np.einsum("abc,cd->dba", x, y); np.einsum("abc,adc->abd", x, x); np.einsum("cd", y)
np.einsum("c,c", v, v)
np.einsum("abc,c,cd->b", x, v, y); np.einsum("a,bc->cab", v, y); np.einsum("ba", y)
np.linalg.norm(x); np.linalg.norm(x, axis=1, keepdims=True); np.linalg.norm(v, 1)
np.linalg.norm(v, np.inf)
x.sum((0, 2)); x.mean(); x.mean(-1, keepdims=True); np.var(x, 1); x.std(axis=0, ddof=1)
np.amax(x, 1)
x.cumsum(); np.median(x); np.median(x, 1); np.quantile(x, [0.1, 1.0], 2); np.diff(x, 2, 1)
x.T; x.mT; x.swapaxes(0, 1); np.moveaxis(x, 0, -1); x.ravel(); x.reshape(2, -1); x.reshape((6, 10))
np.expand_dims(v, np.int64(0)); np.flip(x, 1); np.roll(x, 2); np.roll(x, i[2], 1); np.tile(y, 2)
np.tile(v, (2, 3)); np.repeat(x, 2, 1); v.repeat(3); np.tril(x); np.triu(x, 1); np.pad(y, 1)
np.concatenate([y, y * 2], -1); np.stack([v, np.ones(5)]); np.hstack([v, 1.0]); np.vstack([v, y.T])
np.split(x, [1, 3], 2); np.split(v, np.array([2])); np.sort(x, 1); np.take(x, i); x.take(i, 1)
np.take_along_axis(x, np.argsort(x, 0)[:1], 0); np.zeros_like(x); np.full_like(i, 7)
np.ones_like(v)
np.clip(x, -0.5, v ** 2); x.clip(0); np.round(x, 1); np.round(i); np.log2(v * v); np.log10(v * v)
np.logaddexp(900 * x, v); np.isinf(v / (v > 0)); np.nan_to_num(np.log(v), nan=3.0)
np.bincount(i + 1, v[:3], 5)
x.sum() / x.size; x.sum() * np.ndim(x); np.unique(i); np.where(np.count_nonzero(x > 0, 1) > 1, v, 0)
"""


@pytest.mark.parametrize("source", EXPRESSIONS.strip().replace("\n", "; ").split("; "))
def test_traced_values_act_as_arrays(source):
    def function(x, y, v, i):
        return eval(source)

    case = Case("", source, function, function, (X, Y, V, INDICES), (), True)
    expected = case.results()
    weights = checks.weights_for(expected)
    for knowledge in KNOWLEDGE[::2]:
        plain = case.trace(knowledge)
        both = checks.with_gradient(plain, weights)
        checks.assert_types_hold(both, case.inputs)
        found = compile_function(both)(*case.inputs)
        checks.assert_all_same(found[: len(expected)], expected)
        if "nan" not in source and "900" not in source:
            checks.assert_gradient_holds(plain, case.inputs, weights, found[len(expected) :])


def on_traced(function, *arguments):
    return tracing.call(lambda *xs: function(*xs), *arguments)


@pytest.mark.parametrize(
    ("function", "dtypes", "result"),
    [
        (lambda a: a + 1, ["uint8"], "uint8"),
        (lambda a: a * 0.5, ["float16"], "float16"),
        (lambda a: a * 0.5, ["int64"], "float32"),
        (lambda a: a + 1, ["bool"], "int32"),
        (lambda a: a * np.float64(2), ["float32"], "float64"),
        (lambda a: ops.divide(a, a), ["int32"], "float32"),
        (ops.add, ["int32", "float32"], "float32"),
        (ops.add, ["int8", "uint8"], "int16"),
        (ops.add, ["float32", "float64"], "float64"),
        (ops.sum, ["bool"], "int32"),
        (ops.sum, ["int64"], "int64"),
        *((f, ["int32"], "float32") for f in (ops.mean, ops.std, ops.softmax, ops.normalize)),
        *((f, ["uint8"], "float32") for f in (ops.gelu, ops.softplus, ops.median, ops.norm)),
        (ops.argmax, ["float64"], "int32"),
    ],
)
def test_promotion(function, dtypes, result):
    arguments = [np.ones(2, dtype) for dtype in dtypes]
    assert on_traced(function, *arguments).dtype == result
    if function.__name__ != "<lambda>":
        assert function(*arguments).dtype == result


def test_python_numbers_are_rounded_once():
    assert on_traced(lambda x: x * 0.1, np.float64(1)) == 0.1
    assert ops.cast([0.1], np.float64)[0] == ops.full((), 0.1, np.float64) == 0.1
    assert on_traced(lambda x: x + 2**40, np.int64(1)) == 2**40 + 1


def test_a_long_half_precision_mean_does_not_overflow():
    assert ops.mean(np.full(70000, 2, np.float16)) == 2


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (lambda x: x.reshape(ops.size(x, 0), -1), (None, 20)),
        (lambda x: x.reshape(None, -1), (None, 20)),
        (lambda x: x.reshape(ops.size(x, -3), 2, -1), (None, 2, 10)),
        (lambda x: x.mean(0) + np.zeros((7, 1, 1)), (7, 4, 5)),
        (lambda x: ops.reshape(np.arange(6), (ops.size(x, 0), 2)), (None, 2)),
        (lambda x: ops.einsum("nij,nkj->nik", x, x), (None, 4, 4)),
        (lambda x: ops.scan(lambda c, x: (c, x), (), x.T)[1], (5, 4, None)),
        (lambda x: ops.sparse_to_dense([[0, 0]], [ops.size(x, 0), 3], 1), (None, 3)),
    ],
)
def test_what_can_be_known_of_a_shape_is_known(function, shape):
    traced = tracing.trace(function, TensorType(np.float64, (None, 4, 5)))
    assert traced.result.shape == shape
    checks.assert_types_hold(traced.function, [X])


def test_layers_equal_jaxs():
    import jax

    x, labels = np.float32([[-30, -1, 0, 2], [0.5, 3, 40, 1]]), np.float32([0.1, 0.2, 0.3, 0.4])
    nn = jax.nn
    expected = jax.jit(
        lambda x: [
            nn.softplus(x),
            nn.leaky_relu(x, 0.2),
            nn.gelu(x, approximate=False),
            nn.gelu(x, approximate=True),
            nn.standardize(x, -1, epsilon=1e-5),
            nn.logsumexp(3 * x, 1),
            -(labels * nn.log_softmax(x)).sum(-1),
            -labels * nn.log_sigmoid(x) - (1 - labels) * nn.log_sigmoid(-x),
        ]
    )(x)

    def ours(x):
        return [
            ops.softplus(x),
            ops.leaky_relu(x, 0.2),
            ops.gelu(x),
            ops.gelu(x, approximate=True),
            ops.normalize(x),
            ops.logsumexp(3 * x, 1),
            ops.softmax_cross_entropy(x, labels),
            ops.sigmoid_cross_entropy(x, labels),
        ]

    checks.assert_all_same(ours(x), expected)
    checks.assert_all_same(on_traced(ours, x), expected)


def test_grouped_and_transposed_convolutions_equal_jaxs():
    from jax import lax

    x, layout = RNG.normal(size=(2, 5, 6, 4)).astype("f"), ("NHWC", "HWIO", "NHWC")
    for groups in (2, 4):
        w = RNG.normal(size=(3, 3, 4 // groups, 8)).astype("f")
        expected = lax.conv_general_dilated(x, w, (2, 2), "SAME", None, None, layout, groups)
        checks.assert_same(ops.conv2d(x, w, 2, groups=groups), expected)
    w = RNG.normal(size=(3, 3, 2, 4)).astype("f")
    expected = lax.conv_transpose(x, w, (2, 2), "SAME", None, layout, transpose_kernel=True)
    checks.assert_same(ops.conv2d_transpose(x, w, (10, 12), 2), expected)


def test_random_numbers_follow_their_laws_and_their_keys():
    key, n = ops.random_key("test"), 40000
    uniform, normal = ops.random_uniform(key, n), ops.random_normal(key, n)
    assert uniform.min() >= 0 and uniform.max() < 1
    # Kolmogorov and Smirnov's statistic, at a level of one in a thousand.
    for shares in (uniform, (1 + ops.erf(normal / 2**0.5)) / 2):
        assert np.abs(np.sort(shares) - np.arange(n) / n).max() < 1.95 / n**0.5
    others = [ops.random_normal(ops.fold_in(key, data), n) for data in (0, 1, "1")]
    assert np.abs(np.corrcoef([normal, *others]) - np.eye(4)).max() < 4 / n**0.5
    assert (on_traced(lambda key: ops.random_normal(key, n), key) == normal).all()
    order = ops.random_permutation(key, 50).tolist()
    assert order != sorted(order) == list(range(50))
    values, counts = np.unique(ops.dropout(np.ones(n), 0.75, key), return_counts=True)
    assert values.tolist() == [0, 4] and abs(counts[0] / n - 0.75) < 0.01


def test_text_is_hashed_into_buckets_and_looked_up():
    table = np.arange(14.0).reshape(7, 2)
    rows = on_traced(lambda s: ops.embedding(table, ops.string_hash(s, 7)), np.array(["a", "b"]))
    assert rows.tolist() == [table[int(ops.string_hash(s)) % 7].tolist() for s in "ab"]


def test_structures_keep_their_containers():
    value = {"b": [1, (2.0, "c")], "a": tree.Struct([("k", True)])}
    assert str(tracing.type_of(value)) == "<b=<int32,<float32,str>>,a=<k=bool>>"
    assert on_traced(lambda same: same, value) == value


def test_the_manual_lists_every_function_once(request):
    page = (request.config.rootpath / "docs/ops.md").read_text()
    table = page.partition("| Family | Functions |")[2].partition("\n\n")[0]
    functions = " ".join(row.split("|")[2] for row in table.strip().splitlines())
    assert sorted(re.findall(r"`(\w+)`", functions)) == sorted(ops.__all__)
