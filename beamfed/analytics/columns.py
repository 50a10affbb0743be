"""A client's values, made ready for a statistic."""

import re
from typing import Any

import numpy as np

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


_WORDS = register_op(
    "SplitWords", "texts -> words", type_rule=lambda _: TensorType(STRING, [None]), kernel=_words
)
_CLIENT_ID = register_op(
    "ClientId",
    "-> id",
    type_rule=lambda: TensorType(STRING),
    kernel=lambda: np.array(current_scope().client, object),
    scoped=True,
)
_FLOAT_BITS = register_op(
    "FloatBits",
    "x -> bits",
    type_rule=lambda x: TensorType(np.uint64, x.shape),
    kernel=lambda x: np.asarray(x, np.float64).view(np.uint64),
)


def client_ids(rows: Any) -> Any:
    """At each client, its id once for each of its rows."""
    return federated_map(lambda own: ops.broadcast_to(_CLIENT_ID(), [own.count()]), rows)


def present(values: Any) -> Any:
    """At each client, one vector of its values but the missing: empty text, NaN and infinities."""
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
            x = ops.where(x == 0, 0, x)  # negative zero has other bits
            return ops.take(x, ops.flatnonzero(ops.isfinite(x)), 0)
        return ops.cast(x, np.int64) if x.dtype.kind == "b" else x

    return federated_map(kept, placed)


def numbers(values: Any) -> Any:
    """As `present`, in float64."""
    vectors = present(values)
    if vectors.type_signature.member.dtype == STRING:
        raise TypeError(at_user_line(f"This statistic takes numbers, not {values.type_signature}."))
    return vectors.astype(np.float64)


def words(values: Any) -> Any:
    """At each client, the words of its texts in lower case. An inner apostrophe splits none."""
    return federated_map(lambda texts: _WORDS(texts), present(values))


def hashed(x: Value) -> Value:
    """Evenly spread uint64s. Different numbers never share one, and texts hardly ever."""
    return ops.fold_in(np.uint64(0), _FLOAT_BITS(x) if x.dtype.kind == "f" else x)
