"""Prepares a client's values for a statistic."""

import re
from typing import Any

import numpy as np
import pyarrow as pa

from beamfed.data import client_ids
from beamfed.federated.placed import federated_map, placed_at
from beamfed.graph import ops
from beamfed.graph.core import Value
from beamfed.graph.locations import at_user_line
from beamfed.graph.registry import register_op
from beamfed.graph.scope import current_scope
from beamfed.graph.types import CLIENTS, SequenceType, TensorType
from beamfed.records.tensors import STRING, Array

_WORD = re.compile(r"\w+(?:['\u2019]\w+)*")


def _words(texts: Array) -> Array:
    return np.array(_WORD.findall(" ".join(texts.flat).lower()), object)


def _client_cell(*, place: int, columns: int) -> Array:
    cells = client_ids.split(pa.array([current_scope().client]), columns)
    return np.array(cells[place][0].as_py(), object)


_WORDS = register_op(
    "SplitWords", "texts -> words", type_rule=lambda _: TensorType(STRING, [None]), kernel=_words
)
_CLIENT_ID = register_op(
    "ClientId",
    "-> cell",
    type_rule=lambda *, place, columns: TensorType(STRING),
    kernel=_client_cell,
    scoped=True,
)
_FLOAT_BITS = register_op(
    "FloatBits",
    "x -> bits",
    type_rule=lambda x: TensorType(np.uint64, x.shape),
    kernel=lambda x: np.asarray(x, np.float64).view(np.uint64),
)


def client_cells(rows: Any, place: int, columns: int) -> Any:
    """Returns, at each client, the cells of a column that is part of the client's id.

    The id was made of `columns` columns, and `place` is the index of the wanted one.
    """

    def cells(own: Any) -> Value:
        return ops.broadcast_to(_CLIENT_ID(place=place, columns=columns), [own.count()])

    return federated_map(cells, rows)


def present(values: Any) -> Any:
    """Returns, at each client, a vector of its values without empty text, NaN and infinities."""
    placed = placed_at(values, CLIENTS, "A statistic")
    member = placed.type_signature.member
    if not isinstance(member.element if isinstance(member, SequenceType) else member, TensorType):
        found = placed.type_signature
        raise TypeError(at_user_line(f"A statistic takes one column, not {found}. Select a field."))

    def kept(column: Value) -> Value:
        x = ops.ravel(column)
        if x.dtype == STRING:
            return ops.take(x, ops.flatnonzero(ops.string_length(x) > 0), 0)
        if x.dtype.kind == "f":
            x = ops.where(x == 0, 0, x)  # Negative zero has other bits, and would hash differently.
            return ops.take(x, ops.flatnonzero(ops.isfinite(x)), 0)
        return ops.cast(x, np.int64) if x.dtype.kind == "b" else x

    return federated_map(kept, placed)


def numbers(values: Any) -> Any:
    """Returns what `present` does, in float64. Text is a TypeError."""
    vectors = present(values)
    if vectors.type_signature.member.dtype == STRING:
        raise TypeError(at_user_line(f"This statistic takes numbers, not {values.type_signature}."))
    return vectors.astype(np.float64)


def words(values: Any) -> Any:
    """Returns, at each client, the words of its texts in lower case. "Don't" is one word."""
    return federated_map(lambda texts: _WORDS(texts), present(values))


def hashed(x: Value) -> Value:
    """Returns evenly spread uint64 hashes. Different numbers never collide, and texts rarely do."""
    return ops.fold_in(np.uint64(0), _FLOAT_BITS(x) if x.dtype.kind == "f" else x)
