"""Ops on text."""

from collections.abc import Callable
from typing import Any

import numpy as np

from beamfed.graph.core import Value
from beamfed.graph.ops import elementwise, rules
from beamfed.graph.registry import Op, register_op
from beamfed.graph.scope import hash_text
from beamfed.graph.types import TensorType
from beamfed.records.tensors import Array


def _for_each_text(name: str, function: Callable[[str], int], dtype: Any) -> Op:
    def type_rule(x: TensorType) -> TensorType:
        rules.common_dtype([x], rules.TEXT)
        return TensorType(dtype, x.shape)

    def kernel(x: Array) -> Array:
        texts = x.ravel().tolist()
        # Compute each distinct text once, since a column of categories repeats a few values.
        found = {text: function(text) for text in set(texts)}
        return np.fromiter(map(found.__getitem__, texts), dtype, x.size).reshape(x.shape)

    return register_op(name, "input -> output", type_rule=type_rule, kernel=kernel, memory="new")


HASH = _for_each_text("StringHash", hash_text, np.uint64)
LENGTH = _for_each_text("StringLength", len, np.int32)


def string_hash(x: Value, buckets: int | None = None) -> Value:
    """Returns a uint64 hash of each text: the 8-byte BLAKE2b digest of its UTF-8, little-endian.

    With `buckets`, it returns the hash modulo that number, as an int32.
    """
    hashed = HASH(rules.as_value(x))
    return hashed if buckets is None else elementwise.cast(hashed % buckets, np.int32)


def string_length(x: Value) -> Value:
    """Returns the number of characters in each text, as an int32."""
    return LENGTH(rules.as_value(x))
