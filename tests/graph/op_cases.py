"""Cases for every op of `beamfed.graph`, each with NumPy code for what it should give."""

import hashlib
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from beamfed.graph import ops, tracing, tree
from beamfed.graph.arrays import as_array
from beamfed.graph.definitions import OPS
from beamfed.graph.gradients import grad
from beamfed.graph.ops.loops import Rows
from beamfed.graph.types import TensorType

# How much of the inputs' shapes a trace knows: all, all but the first axis, or only the rank.
KNOWLEDGE = ("static", "open batch", "open")
# They have no kernel, so the tests of the builder and of tracing cover them.
# `Frozen` takes its value from a run, and is covered by tests/runs/test_frozen.py.
INPUT_OPS = {"Parameter", "Placeholder", "Frozen"}


@dataclass(frozen=True)
class Case:
    op: str
    name: str
    function: Callable  # of traced tensors
    expected: Callable  # of arrays
    inputs: tuple
    fixed: tuple  # the inputs whose shapes must always be known
    smooth: bool  # whether finite differences give its gradient

    def types(self, knowledge="static"):
        def shape(at, x):
            hidden = {"static": 0, "open batch": 1, "open": x.ndim}[knowledge]
            return [d if i >= hidden or at in self.fixed else None for i, d in enumerate(x.shape)]

        return [TensorType(x.dtype, shape(at, x)) for at, x in enumerate(self.inputs)]

    def trace(self, knowledge="static"):
        """A `Function` from the inputs to the leaves of the result."""
        return tracing.trace(lambda *xs: self.function(*xs), *self.types(knowledge)).function

    def results(self):
        with np.errstate(all="ignore"):
            return [_array(leaf) for leaf in tree.leaves(self.expected(*self.inputs))]


def _array(leaf):
    return np.asarray(leaf, object if isinstance(leaf, str) else None)


CASES: list[Case] = []
_rng = np.random.default_rng(0)


def case(op, function, expected, *inputs, fixed=(), smooth=True):
    name = f"{op}-{sum(known.op == op for known in CASES)}"
    arrays = tuple(np.array(as_array(x)) for x in inputs)
    for array in arrays:
        array.flags.writeable = False
    CASES.append(Case(op, name, function, expected, arrays, fixed, smooth))


def real(*shape):
    return _rng.normal(size=shape)


def positive(*shape):
    return _rng.uniform(0.5, 2, shape)


def ints(low, high, *shape, dtype=np.int32):
    return _rng.integers(low, high, shape, dtype)


def flags(*shape):
    return _rng.random(shape) < 0.5


def int32(function):
    return lambda *xs: np.asarray(function(*xs)).astype(np.int32)


def like_numpy(op, function, *inputs, **options):
    """A case whose code runs on arrays as well, where NumPy computes it."""
    case(op, function, function, *inputs, **options)


TEXT = np.array([["b", "", "é\0"], ["a", "b", "zebra"]], object)
ODD = np.array([0.0, -0.0, 1.5, -2.5, np.inf, -np.inf, np.nan], np.float32)

# Element by element.
for _op, _function in [
    ("Add", np.add),
    ("Sub", np.subtract),
    ("Mul", np.multiply),
    ("RealDiv", np.divide),
    ("FloorDiv", np.floor_divide),
    ("FloorMod", np.mod),
    ("Maximum", np.maximum),
    ("Minimum", np.minimum),
]:
    like_numpy(_op, _function, real(2, 1, 3), real(4, 1))
like_numpy("Add", np.add, real(1, 3), real(4, 3))
like_numpy("Add", np.add, TEXT, "!")
like_numpy("Round", lambda x: [np.round(x, d) for d in (2, -1, -3)], [123456789, -25, 35])
like_numpy("GatherV2", lambda x: x[:, [0, 1], ..., [2, 0]], real(5, 2, 3))
case("AddN", OPS["AddN"], lambda *xs: sum(xs), real(2, 3), real(3), real(2, 3))
like_numpy("Mul", lambda x, y: x * x * y, real(3), real())
like_numpy("Mul", np.multiply, ints(0, 256, 4, dtype=np.uint8), ints(0, 256, 4, dtype=np.uint8))
like_numpy("FloorDiv", np.floor_divide, [7, -7, 7, -7, 3, -3], [2, 2, -2, -2, 0, 0])
like_numpy("FloorMod", np.mod, [7, -7, 7, -7, 3], [2, 2, -2, -2, 0])
like_numpy("Maximum", np.maximum, ODD, ODD[::-1])
like_numpy("Pow", np.power, positive(2, 3), real(3))
like_numpy("Pow", lambda x: x**2, real(4))
like_numpy("Pow", np.power, [2, -3, 0, 1], [5, 3, 0, 100])
for _op, _function in [
    ("Equal", np.equal),
    ("NotEqual", np.not_equal),
    ("Less", np.less),
    ("LessEqual", np.less_equal),
    ("Greater", np.greater),
    ("GreaterEqual", np.greater_equal),
]:
    like_numpy(_op, _function, ODD[:, None], ODD)
    like_numpy(_op, _function, TEXT, "b")
like_numpy("IsFinite", np.isfinite, ODD)
like_numpy("IsNan", np.isnan, ODD)
like_numpy("LogicalAnd", np.logical_and, flags(4, 1), flags(5))
like_numpy("LogicalOr", np.logical_or, flags(4, 1), flags(5))
like_numpy("LogicalNot", np.logical_not, flags(5))
like_numpy("BitwiseAnd", np.bitwise_and, ints(-99, 99, 4), ints(-99, 99, 4))
like_numpy("BitwiseOr", np.bitwise_or, ints(-99, 99, 4), ints(-99, 99, 4))
like_numpy("BitwiseXor", np.bitwise_xor, flags(4, 1), flags(5))
like_numpy("Invert", np.invert, ints(-99, 99, 4))
like_numpy("LeftShift", np.left_shift, [1, -3, 5, 7], [0, 4, 31, 40])
like_numpy("RightShift", np.right_shift, [9, -9, -5, 7], [1, 1, 40, 40])
like_numpy("RightShift", lambda x: x >> 60, np.array([2**64 - 1, 5], np.uint64))
for _op, _function in [
    ("Neg", np.negative),
    ("Abs", np.abs),
    ("Sign", np.sign),
    ("Floor", np.floor),
    ("Ceil", np.ceil),
    ("Round", np.rint),
    ("Square", np.square),
    ("Exp", np.exp),
    ("Expm1", np.expm1),
    ("Sin", np.sin),
    ("Cos", np.cos),
    ("Tanh", np.tanh),
]:
    like_numpy(_op, _function, 2 * real(2, 3))
like_numpy("Round", np.rint, ODD)
like_numpy("Sqrt", np.sqrt, positive(4))
like_numpy("Log", np.log, positive(4))
like_numpy("Log1p", np.log1p, positive(4))
case("Sigmoid", ops.sigmoid, lambda x: (1 + np.tanh(x / 2)) / 2, np.array([-900, -1, 0.3, 900]))
case("Erf", ops.erf, np.vectorize(math.erf), real(2, 3))
case("Erf", ops.erf, np.vectorize(math.erf, [np.float32]), ODD)
case("Relu", ops.relu, lambda x: x * (x > 0), real(2, 4))
case("ReluGrad", OPS["ReluGrad"], lambda g, x: g * (x > 0), real(2, 4), real(2, 4))
like_numpy("SelectV2", np.where, flags(4, 1), real(3), real(4, 3))
like_numpy("SelectV2", np.where, flags(3), TEXT, TEXT[::-1])
like_numpy("Cast", lambda x: x.astype(np.int16), 9 * real(4))
like_numpy("Cast", lambda x: x.astype(bool), ODD)
like_numpy("Cast", lambda x: x.astype(np.float32), real(4), smooth=False)
case("StopGradient", ops.stop_gradient, lambda x: x, real(3), smooth=False)
case("Identity", OPS["Identity"], lambda x: x, real(3))
case("Check", lambda x: ops.check(x, x > 0, "not positive"), lambda x: x, positive(3))
like_numpy("Const", lambda x: x + np.array([1.0, 2.0, 4.0]), real(2, 3))

# Reductions.
for _op, _function in [("Sum", np.sum), ("Prod", np.prod), ("Max", np.max), ("Min", np.min)]:
    like_numpy(_op, _function, real(2, 3))
    like_numpy(_op, lambda x, f=_function: f(x, (0, -1)), real(2, 3, 2))
like_numpy("Sum", lambda x: x.sum(1, keepdims=True), real(2, 3))
like_numpy("Sum", lambda x: x.sum(0), real(0, 3))
case("Sum", ops.sum, int32(np.sum), ints(0, 256, 9, dtype=np.uint8))
like_numpy("Prod", lambda x: x.prod(1), np.array([[2.0, 0, 3], [0, 0, 5]]))
like_numpy("Max", np.max, ODD)
case("Max", ops.max, lambda x: np.float32(-np.inf), np.zeros(0, np.float32))
case("Min", ops.min, lambda x: np.int32(2**31 - 1), np.zeros(0, np.int32))
like_numpy("Any", lambda x: x.any(1), flags(6, 2))
like_numpy("All", lambda x: x.all(1), flags(6, 2))
case("ArgMax", lambda x: x.argmax(1), int32(lambda x: x.argmax(1)), ints(0, 2, 4, 5))
case("ArgMax", ops.argmax, int32(np.argmax), ODD)
case("ArgMin", ops.argmin, int32(np.argmin), real(2, 3))
like_numpy("Cumsum", lambda x: x.cumsum(-2), real(3, 2))

# Shapes.
case("Size", lambda x: OPS["Size"](x), int32(np.size), real(2, 3))
case("Size", lambda x: OPS["Size"](x, axis=-1), int32(lambda x: 3), real(2, 3))
like_numpy("Reshape", lambda x: x.reshape(-1, 2), real(3, 4))
like_numpy("Reshape", lambda x: x.reshape(np.shape(x)[0], -1), real(2, 3, 2))
like_numpy("Reshape", lambda x, n: x.reshape(n, -1), real(3, 4), 6)
like_numpy("ExpandDims", lambda x: np.expand_dims(x, (0, -1)), real(2, 3))
like_numpy("ExpandDims", lambda x: x[None], np.array("a", object))
like_numpy("Squeeze", lambda x: x.squeeze(1), real(2, 1, 3))
like_numpy("Transpose", lambda x: x.transpose(1, -1, 0), real(2, 3, 4))
like_numpy("BroadcastTo", lambda x: np.broadcast_to(x, (2, 4, 3)), real(1, 3))
like_numpy("BroadcastTo", lambda x, y: np.broadcast_to(x, np.shape(y)), real(), real(2, 3))
case(
    "SumTo",
    lambda x: OPS["SumTo"](x, shape=(3, 1)),
    lambda x: x.sum((0, 2))[:, None],
    real(2, 3, 4),
)
case("Range", ops.arange, int32(np.arange), 9, 2, -3)
case("Range", ops.arange, int32(np.arange), 2, 9, 3)

# Indexing and joining.
like_numpy("StridedSlice", lambda x: x[1:, ::-2], real(3, 5))
like_numpy("StridedSlice", lambda x: x[5:], real(3, 2))


def _unsliced(dy):
    dx = np.zeros((3, 5))
    dx[1:, ::-2] = dy
    return dx


def _scattered(x, indices, updates, axis=0):
    x = x.copy()
    np.add.at(x, (*[slice(None)] * axis, indices), updates)
    return x


case(
    "StridedSliceGrad",
    lambda dy: OPS["StridedSliceGrad"](
        dy, shape=(3, 5), slices=[(1, None, None), (None, None, -2)]
    ),
    _unsliced,
    real(2, 3),
)
like_numpy("GatherV2", lambda x, i: x[i], real(4, 2), [[3, -1], [0, 3]])
like_numpy("GatherV2", lambda x, i: x[:, i], real(2, 3), np.uint8(2))
like_numpy("GatherV2", lambda x, i: x[i], real(0, 2), np.zeros(0, np.int64))
like_numpy("GatherV2", lambda x: x[1, 2], TEXT)
case("ScatterAdd", ops.scatter_add, _scattered, real(4, 2), [3, -1, 0], real(3, 2))
case(
    "ScatterAdd",
    lambda x, i, u: ops.scatter_add(x, i, u, -1),
    lambda x, i, u: _scattered(x, i, u, 1),
    *(real(2, 4), [1, 1, 2], real(3)),
)
case("FlatNonZero", ops.flatnonzero, int32(np.flatnonzero), flags(2, 4))
like_numpy("FlatNonZero", lambda x: x[x > 0], real(3, 4))
like_numpy("ConcatV2", lambda *xs: np.concatenate(xs), real(1, 2), real(3, 2), real(0, 2))
like_numpy("ConcatV2", lambda x, y: np.stack([x, y, x], -1), real(2, 3), real(2, 3))
like_numpy("Split", lambda x: np.split(x, 3, 1), real(2, 6))
like_numpy("Split", lambda x: np.split(x, 2)[1], real(4, 2))
like_numpy("PadV2", lambda x, v: np.pad(x, [(1, 0), (0, 2)], constant_values=v), real(2, 3), real())

# Products.
like_numpy("MatMul", np.matmul, real(2, 3), real(3, 4))
like_numpy("MatMul", np.matmul, real(2, 2, 3), real(3, 4))
like_numpy("MatMul", np.matmul, real(2, 1, 2, 3), real(3, 3, 2))
like_numpy("MatMul", np.matmul, real(3), real(2, 3, 4))
like_numpy("MatMul", np.matmul, ints(-9, 9, 2, 3), ints(-9, 9, 3))
for _a, _b in [(True, False), (False, True), (True, True)]:
    case(
        "MatMul",
        lambda x, y, a=_a, b=_b: OPS["MatMul"](x, y, transpose_a=a, transpose_b=b),
        lambda x, y, a=_a, b=_b: (x.mT if a else x) @ (y.mT if b else y),
        real(2, 3, 2) if _a else real(2, 2, 3),
        real(4, 3) if _b else real(3, 4),
    )


# Order.
def _top_3(x):
    order = np.argsort(-x, kind="stable")[..., :3]
    return np.take_along_axis(x, order, -1), order.astype(np.int32)


def _unique(x):
    values = sorted(set(x))
    return np.array(values, x.dtype), np.int32([values.index(item) for item in x])


like_numpy("ArgSort", lambda x: np.sort(x, 0), real(4, 2))
case("ArgSort", ops.argsort, int32(lambda x: x.argsort(stable=True)), np.tile(ODD, 2))
case("ArgSort", ops.argsort, int32(lambda x: x.argsort(stable=True)), TEXT)
case("TopKIndices", lambda x: ops.top_k(x, 3), _top_3, real(2, 5))
case("TopKIndices", lambda x: ops.top_k(x, 3), _top_3, ints(-4, 4, 40))
case("TopKIndices", lambda x: ops.top_k(x, 3), _top_3, np.tile(ODD, 6))
case("Unique", lambda x: ops.unique(x, True), _unique, ints(0, 4, 9))
case("Unique", lambda x: ops.unique(x, True), _unique, TEXT.ravel())
for _side in ("left", "right"):
    case(
        "SearchSorted",
        lambda a, v, side=_side: ops.searchsorted(a, v, side),
        int32(lambda a, v, side=_side: np.searchsorted(a, v, side)),
        *([1, 3, 3, 7], ints(0, 9, 3, 4)),
    )


# Classes and sparse tensors.
def _softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


def _cross_entropy(x, labels):
    hot = np.eye(x.shape[-1])[labels]
    return -(hot * np.log(_softmax(x))).sum(-1), _softmax(x) - hot


def _dense(shape):
    def expected(indices, values, default):
        dense = np.full(shape, default, values.dtype)
        points = indices.reshape(-1, len(shape))
        for point, value in zip(points, np.broadcast_to(values, len(points)), strict=True):
            dense[tuple(point)] = value
        return dense

    return expected


def _sparse(shape, validate=True):
    return lambda i, v, default: ops.sparse_to_dense(i, shape, v, default, validate)


case("Softmax", ops.softmax, _softmax, real(2, 3))
case("LogSoftmax", lambda x: ops.log_softmax(x, 0), lambda x: np.log(_softmax(x.T)).T, real(2, 3))
_LOSS = "SparseSoftmaxCrossEntropyWithLogits"
case(_LOSS, OPS[_LOSS], _cross_entropy, real(2, 3, 4), ints(0, 4, 2, 3))
case(_LOSS, ops.softmax_cross_entropy, lambda *xs: _cross_entropy(*xs)[0], real(3), np.uint8(2))
case("OneHot", lambda i: ops.one_hot(i, 4), lambda i: np.eye(4, dtype="f")[i], ints(0, 4, 2, 3))
case("SparseToDense", _sparse([2, 3]), _dense([2, 3]), [[0, 2], [1, 0]], real(2), real())
case("SparseToDense", _sparse([5]), _dense([5]), [1, 3], real(), real())
case("SparseToDense", _sparse([4]), _dense([4]), 2, real(), real())
case("SparseToDense", _sparse([4], False), _dense([4]), [3, 1, 3], real(3), real())
case("SparseToDense", _sparse([3]), _dense([3]), np.zeros((0, 1), int), real(0), real())
case("SparseToDense", _sparse([4]), _dense([4]), [0, 1, 3], TEXT[0], "none")
case(
    "SparseToDense",
    lambda i, shape, v: ops.sparse_to_dense(i, shape, v),
    lambda i, shape, v: _dense(shape)(i, v, 0),
    *([[0, 2], [1, 0]], [2, 3], real(2)),
    fixed=(1,),
)


# Images.
def _windows(x, size, strides, pads, dilations=(1, 1), filler=0.0):
    """[batch, out height, out width, window height, window width, channels]"""
    x = np.pad(x, [(0, 0), *pads, (0, 0)], constant_values=filler)
    spans = [(k - 1) * d + 1 for k, d in zip(size, dilations, strict=True)]
    views = np.lib.stride_tricks.sliding_window_view(x, spans, (1, 2))
    views = views[:, :: strides[0], :: strides[1], :, :: dilations[0], :: dilations[1]]
    return np.moveaxis(views, 3, -1)


def _transposed(linear, shape, dy):
    """The transpose of a linear map, from what it does to each unit vector."""
    units = np.eye(math.prod(shape)).reshape(-1, *shape)
    return np.array([(linear(unit) * dy).sum() for unit in units]).reshape(shape)


def _convolution_cases(op, subscripts, x, w, strides, padding, pads, dilations):
    def expected(x, w):
        y = np.einsum(subscripts, _windows(x, w.shape[:2], strides, pads, dilations), w)
        return y.reshape(*y.shape[:3], -1)

    geometry = {"strides": strides, "padding": padding, "dilations": dilations}
    dy = real(*expected(x, w).shape)
    case(op, lambda x, w: OPS[op](x, w, **geometry), expected, x, w, fixed=(1,))
    case(
        f"{op}BackpropInput",
        lambda w, dy: OPS[f"{op}BackpropInput"](w, dy, shape=x.shape, **geometry),
        lambda w, dy: _transposed(lambda unit: expected(unit, w), x.shape, dy),
        *(w, dy),
        fixed=(0,),
    )
    case(
        f"{op}BackpropFilter",
        lambda x, dy: OPS[f"{op}BackpropFilter"](x, dy, shape=w.shape, **geometry),
        lambda x, dy: _transposed(lambda unit: expected(x, unit), w.shape, dy),
        *(x, dy),
    )


def _pooling_cases(x, size, strides, padding, pads):
    def maximum(x):
        return _windows(x, size, strides, pads, filler=-np.inf).max((3, 4))

    def average(x):
        return np.nanmean(_windows(x, size, strides, pads, filler=np.nan), (3, 4))

    def to_winners(x, dy):
        places = np.arange(x.size).reshape(x.shape)
        seen, at = (
            _windows(a, size, strides, pads, filler=filler).reshape(*dy.shape[:3], -1, x.shape[3])
            for a, filler in [(x, -np.inf), (places, 0)]
        )
        winners = np.take_along_axis(at, seen.argmax(3)[:, :, :, None], 3)
        return np.bincount(winners.ravel(), dy.ravel(), x.size).reshape(x.shape)

    def through(pool):
        def gradient(x, dy):
            return grad(lambda x: ops.sum(pool(x, size, strides, padding) * dy))(x)

        return gradient

    dy = real(*maximum(x).shape)
    case("MaxPool", lambda x: ops.max_pool(x, size, strides, padding), maximum, x)
    case("AvgPool", lambda x: ops.avg_pool(x, size, strides, padding), average, x)
    # Rounding makes ties, of which the first takes the gradient.
    case("MaxPoolGrad", through(ops.max_pool), to_winners, x.round(), dy, smooth=False)
    case(
        "AvgPoolGrad", through(ops.avg_pool), lambda x, dy: _transposed(average, x.shape, dy), x, dy
    )


for (_op, _subscripts), _geometry in itertools.product(
    [("Conv2D", "nhwijc,ijco->nhwo"), ("DepthwiseConv2dNative", "nhwijc,ijcm->nhwcm")],
    [
        ((1, 1), "SAME", [(1, 1), (0, 1)], (1, 1)),
        ((2, 1), ((1, 0), (2, 1)), [(1, 0), (2, 1)], (1, 2)),
    ],
):
    _convolution_cases(_op, _subscripts, real(2, 5, 4, 2), real(3, 2, 2, 3), *_geometry)
_pooling_cases(real(2, 4, 5, 2), (2, 2), (2, 2), "VALID", [(0, 0), (0, 0)])
_pooling_cases(real(2, 5, 4, 2), (3, 2), (2, 1), "SAME", [(1, 1), (0, 1)])


# Keys and text.
def _split_mix(z):
    """The output function of Steele, Lea and Flood's SplitMix64, in Python's integers."""
    z %= 2**64
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
    return z ^ z >> 31


def _blake(text):
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little")


def _fold(key, data):
    return _split_mix(_split_mix(int(key) + _GOLDEN) ^ int(data))


def _stream(key, shape):
    bits = [_split_mix(int(key) + (i + 1) * _GOLDEN) for i in range(math.prod(shape))]
    return np.array(bits, np.uint64).reshape(shape)


_GOLDEN = 0x9E3779B97F4A7C15
_KEY = np.uint64(2**63 + 5)
case(
    "RandomBits",
    lambda key, x: ops.random_bits(key, ops.shape(x)),
    lambda key, x: _stream(key, x.shape),
    *(_KEY, real(2, 3)),
)
case("FoldIn", ops.fold_in, lambda k, d: np.uint64([_fold(k, i) for i in d]), _KEY, [0, 1, 7])
case("ScopeKey", lambda: ops.random_key("a"), lambda: np.uint64(_fold(_blake("0/0"), _blake("a"))))
case("StringHash", ops.string_hash, np.vectorize(_blake, [np.uint64]), TEXT)
case("StringLength", ops.string_length, np.vectorize(len, [np.int32]), TEXT)


# Loops.
def python_scan(step, carry, xs, reverse=False):
    ys = []
    for x in xs[::-1] if reverse else xs:
        carry, y = step(carry, x)
        ys.append(y)
    return carry, np.stack(ys[::-1] if reverse else ys)


def _recurrent(scan, reverse):
    def run(h, xs, w):
        return scan(lambda h, x: (np.tanh(h @ w + x), (h * x).sum()), h, xs, reverse)

    return run


def _nested(scan):
    def outer(total, row):
        return scan(lambda t, x: (np.sin(t) + x * total, t), total, row)

    return lambda start, xs: scan(outer, start, xs)


def _descend(w, batch):
    return w - 0.1 * batch.T @ np.tanh(batch @ w)


for _reverse in (False, True):
    _loops = _recurrent(ops.scan, _reverse), _recurrent(python_scan, _reverse)
    case("Scan", *_loops, real(2, 3), real(4, 2, 3), real(3, 3))
case("Scan", _nested(ops.scan), _nested(python_scan), real(), real(3, 2))
case(
    "Scan",
    lambda xs: ops.scan(lambda t, x: (t + x, 2 * x), 0.0, xs),
    lambda xs: (xs.sum(), xs),
    real(0),
)
case("Scan", lambda xs: Rows.of(xs).reduce("", lambda a, b: a + b), "".join, TEXT[1])
case("ToSequence", lambda x: Rows.of(x).map(np.sum).stack(), lambda x: x.sum(1), real(3, 2))
case("FromSequence", lambda x: Rows.of(x).stack(), lambda x: x, real(3, 2))
case(
    "ZipSequences",
    lambda x: Rows.side_by_side([Rows.of(x), Rows.of(-x)]).stack(),
    lambda x: np.stack([x, -x], -1),
    np.arange(6.0).reshape(3, 2),
    fixed=(0,),
    smooth=False,
)
case(
    "Batch",
    lambda w, x: Rows.of(x).batch(2).reduce(w, _descend),
    lambda w, x: _descend(_descend(_descend(w, x[:2]), x[2:4]), x[4:]),
    *(real(3), real(5, 3)),
    fixed=(0,),
    smooth=False,
)
