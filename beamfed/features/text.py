"""Ops that turn text into numbers. They run before a model, so an export leaves them out."""

import functools
import json
import math
import re
from collections import Counter
from collections.abc import Sequence

import numpy as np

from beamfed.graph import ops
from beamfed.graph.core import Value
from beamfed.graph.registry import register_op
from beamfed.graph.scope import hash_text
from beamfed.graph.types import TensorType
from beamfed.records.tensors import Array

BYTES = 256  # 0 stands for the start of a text, and for padding
# Chinese and Japanese put no spaces between words, so each of their characters counts as one.
_WORD = re.compile(r"[\u3040-\u30ff\u3400-\u9fff]|[^\W\u3040-\u30ff\u3400-\u9fff]+")
_SPACED_WORD = re.compile(r"[\u3040-\u30ff\u3400-\u9fff]|[^\s\u3040-\u30ff\u3400-\u9fff]+")
_hash_word = functools.lru_cache(maxsize=1 << 16)(hash_text)


def position_in(values: Sequence[str], column: Value) -> Value:
    """Returns the position of each cell among `values`, or -1. Numbers are compared as numbers."""
    if column.dtype.kind in "biuf":
        known = np.array([float(value or "nan") for value in values])
        column = ops.cast(column, np.float64)
    else:
        known, column = np.array(list(map(hash_text, values)), np.uint64), ops.string_hash(column)
    matches = ops.cast(ops.equal(column[..., None], known), np.int32)
    return ops.max(matches * np.arange(1, len(values) + 1, dtype=np.int32), -1) - 1


def names_among(names: Sequence[str], lists: Value) -> Value:
    """Returns a multi-hot row over `names` for each cell of `lists`, which is a JSON list."""
    known = np.array(list(map(hash_text, names)), np.uint64)
    order = np.argsort(known).astype(np.int32)
    rows, hashes = _LISTED_NAMES(lists)
    at = ops.minimum(ops.searchsorted(known[order], hashes), len(names) - 1)
    is_known = ops.cast(ops.take(known[order], at, 0) == hashes, np.float32)
    empty = ops.zeros(ops.size(lists, 0) * len(names))
    found = ops.scatter_add(empty, rows * len(names) + ops.take(order, at, 0), is_known)
    return ops.reshape(ops.minimum(found, 1), (-1, len(names)))


def count_words(text: str) -> int:
    """Counts words. Punctuation does not split them here, so an id or a time of day is one word."""
    return len(_SPACED_WORD.findall(text))


def bag_of_words(texts: Value, buckets: int) -> Value:
    """Returns the counts of each text's words in hash buckets, scaled to length 1."""
    indices, counts = _WORD_COUNTS(texts, buckets=buckets)
    return ops.sparse_to_dense(indices, [ops.size(texts, 0), buckets], counts)


def _word_counts_type(texts: TensorType, *, buckets: int) -> list[TensorType]:
    return [TensorType(np.int32, (None, 2)), TensorType(np.float32, (None,))]


def _word_counts(texts: Array, buckets: int) -> list[Array]:
    indices, scaled = [], []
    for row, text in enumerate(texts):
        counts = Counter(_hash_word(word) % buckets for word in _WORD.findall(text.casefold()))
        length = math.hypot(*counts.values())
        for bucket, count in sorted(counts.items()):
            indices.append((row, bucket))
            scaled.append(count / length)
    return [np.array(indices, np.int32).reshape(-1, 2), np.array(scaled, np.float32)]


def _listed_names_type(lists: TensorType) -> list[TensorType]:
    return [TensorType(np.int32, (None,)), TensorType(np.uint64, (None,))]


def _listed_names(lists: Array) -> list[Array]:
    hashes = [list(map(_hash_word, json.loads(cell or "[]"))) for cell in lists]
    rows = np.repeat(np.arange(len(hashes), dtype=np.int32), list(map(len, hashes)))
    return [rows, np.array([one for row in hashes for one in row], np.uint64)]


def _last_bytes_type(texts: TensorType, *, length: int) -> TensorType:
    return TensorType(np.int32, (*texts.dims, length))


def _last_bytes(texts: Array, length: int) -> Array:
    """Returns the last `length` bytes of each text. A short text is padded in front with zeros."""
    joined = b"".join(utf8(text)[-length:].rjust(length, b"\0") for text in texts)
    return np.frombuffer(joined, np.uint8).reshape(-1, length).astype(np.int32)


def _byte_windows_type(texts: TensorType, *, length: int) -> TensorType:
    return TensorType(np.int32, (None, None))


def _byte_windows(texts: Array, length: int) -> Array:
    """Cuts each text into pieces of up to `length` bytes, and returns a row for each piece.

    A row starts with the byte before its piece, which is 0 at the start of a text.
    """
    pieces = [
        content[start : start + length + 1]
        for content in (b"\0" + utf8(text) for text in texts)
        for start in range(0, len(content) - 1, length)
    ] or [b"\0\0"]
    width = max(map(len, pieces))
    joined = b"".join(piece.ljust(width, b"\0") for piece in pieces)
    return np.frombuffer(joined, np.uint8).reshape(-1, width).astype(np.int32)


def utf8(text: str) -> bytes:
    return text.encode(errors="replace").replace(b"\0", b"")


_WORD_COUNTS = register_op(
    "WordCounts",
    "texts -> indices, counts",
    type_rule=_word_counts_type,
    kernel=_word_counts,
    memory="new",
)
_LISTED_NAMES = register_op(
    "ListedNames",
    "lists -> rows, hashes",
    type_rule=_listed_names_type,
    kernel=_listed_names,
    memory="new",
)
last_bytes = register_op(
    "LastBytes", "texts -> bytes", type_rule=_last_bytes_type, kernel=_last_bytes, memory="new"
)
byte_windows = register_op(
    "ByteWindows",
    "texts -> windows",
    type_rule=_byte_windows_type,
    kernel=_byte_windows,
    memory="new",
)
