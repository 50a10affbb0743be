"""Random numbers that are a pure function of a uint64 key. There is no generator with a state.

The bits are SplitMix64 of a counter. They are not cryptographic, so the noise for differential
privacy does not use them.
"""

import math
from typing import Any

import numpy as np

from beamfed.graph.core import Value
from beamfed.graph.ops import elementwise as ew
from beamfed.graph.ops import rules, shapes, sorting, strings
from beamfed.graph.registry import register_op
from beamfed.graph.scope import current_scope, hash_text
from beamfed.graph.types import Dims, TensorType
from beamfed.records.tensors import STRING, Array, canonical_dtype

GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def mix(z: Any) -> Any:
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return z ^ (z >> np.uint64(31))


def _check_keys(*keys: TensorType) -> None:
    if rules.common_dtype(keys) != np.uint64:
        raise TypeError("a key is a uint64, as bf.ops.random_key gives")


def _bits_type(key: TensorType, *sizes: TensorType, shape: Dims) -> TensorType:
    _check_keys(key)
    return TensorType(np.uint64, (*key.dims, *shapes.known_shape(shape, sizes)))


def _bits(key: Array, *sizes: Any, shape: Dims) -> Any:
    dims = shapes.join_shape(shape, sizes)
    counters = np.arange(1, math.prod(map(int, dims)) + 1, dtype=np.uint64) * GOLDEN
    return mix(np.asarray(key)[..., None] + counters).reshape((*key.shape, *dims))


def _fold_in_type(key: TensorType, data: TensorType) -> TensorType:
    _check_keys(key, data)
    return TensorType(np.uint64, rules.broadcast_shapes(key.shape, data.shape))


def _scope_key(batched: bool) -> Array:
    scope = current_scope()
    if isinstance(scope.client, tuple):
        return np.frombuffer(bytearray(scope.keys(scope.client)), "<u8")
    return np.array(scope.key(scope.client), np.uint64)


BITS = register_op(
    "RandomBits", "key, @shape, sizes* -> bits", type_rule=_bits_type, kernel=_bits, memory="new"
)
FOLD_IN = register_op(
    "FoldIn",
    "key, data -> output",
    type_rule=_fold_in_type,
    kernel=lambda key, data: mix(mix(key + GOLDEN) ^ data),
    memory="new",
)
SCOPE_KEY = register_op(
    "ScopeKey",
    "-> key",
    type_rule=lambda *, batched=False: TensorType(np.uint64, [None] if batched else ()),
    kernel=_scope_key,
    memory="new",
    scoped=True,
)


def random_key(purpose: str = "") -> Value:
    """Returns a random key for `purpose`, a word that tells it apart from other keys.

    The key also depends on the run's seed, the round, and the client or server that asks for it.
    """
    return fold_in(SCOPE_KEY(), purpose)


def fold_in(key: Value, data: Value) -> Value:
    """Derives a new key from a key and an integer or text.

    Two different values of `data` give unrelated keys.
    """
    if isinstance(data, str):
        data = np.uint64(hash_text(data))
    elif canonical_dtype(rules.as_value(data).dtype) == STRING:
        data = strings.string_hash(data)
    return FOLD_IN(ew.cast(key, np.uint64), ew.cast(data, np.uint64))


def random_bits(key: Value, shape: Any = ()) -> Value:
    """Returns uniformly random uint64 values of this shape, which `key` determines."""
    dims, sizes = shapes.split_shape(shape)
    return BITS(ew.cast(key, np.uint64), *sizes, shape=dims)


def random_uniform(key: Value, shape: Any = (), dtype: Any = np.float32) -> Value:
    """Returns floats of this shape, drawn uniformly from [0, 1), which `key` determines."""
    digits = np.finfo(dtype).nmant + 1
    return ew.cast(random_bits(key, shape) >> (64 - digits), dtype) * 2.0**-digits


def random_normal(key: Value, shape: Any = (), dtype: Any = np.float32) -> Value:
    """Returns standard normal floats of this shape, which `key` determines."""
    radius, turn = (random_uniform(fold_in(key, i), shape, np.float64) for i in range(2))
    return ew.cast(ew.sqrt(-2 * ew.log1p(-radius)) * ew.cos(2 * math.pi * turn), dtype)


def random_permutation(key: Value, n: Value) -> Value:
    """Returns the integers from 0 to `n - 1` in a random order, which `key` determines."""
    return sorting.argsort(random_bits(key, (n,)))
