"""Encodes a row from a Beam source as one line of JSON, which is the same for equal rows.

We avoid pickle, because equal rows can have different pickles, and because reading a pickle from a
shared folder could run code.
"""

import base64
import dataclasses
import datetime
import decimal
import enum
import json
import uuid
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from beamfed.data import limits
from beamfed.data.names import column_name, quote
from beamfed.errors import InputError

NAME = "The input"  # in messages
_TAG = "\0"  # the only key of an object that stands for a value of a type that JSON lacks
_PLAIN = frozenset({type(None), bool, int, float, str})
_ENCODER = json.JSONEncoder(sort_keys=True, separators=(",", ":"), check_circular=False)
_RESTORERS: dict[str, Callable[..., Any]] = {
    "bytes": base64.b64decode,
    "decimal": decimal.Decimal,
    "datetime": datetime.datetime.fromisoformat,
    "date": datetime.date.fromisoformat,
    "time": datetime.time.fromisoformat,
    "timedelta": datetime.timedelta,
    "array": lambda dtype, shape, text: np.frombuffer(base64.b64decode(text), dtype).reshape(shape),
}


class _UnknownTypeError(Exception):
    pass


def to_line(row: object, is_used: Callable[[str], bool]) -> bytes:
    """Encodes a row. A value of an unknown type is an error, unless its column is not used."""
    fields = fields_of(row)
    if fields is None:
        raise InputError(
            f"{NAME} has an element of type {type(row).__name__}, {quote(repr(row))}. Each row "
            "must be a dict, a beam.Row or a named tuple."
        )
    if not _PLAIN.issuperset(map(type, fields.values())):
        fields = {name: _cell(name, value, is_used) for name, value in fields.items()}
    line = _ENCODER.encode(fields).encode()
    if len(line) > 2 * limits.ROW_BYTES:  # as text, values take more room than in a store
        raise limits.row_too_large(NAME, "a row")
    return line


def from_lines(content: bytes) -> list[dict[str, Any]]:
    rows: list[dict[str, Any]] = json.loads(
        b"[%b]" % content.replace(b"\n", b","), object_hook=_restored
    )
    return rows


def _restored(found: dict[str, Any]) -> Any:
    if _TAG not in found:
        return found
    kind, *arguments = found[_TAG]
    return _RESTORERS[kind](*arguments)


def fields_of(value: Any) -> dict[str, Any] | None:
    """Returns the fields of a mapping, a named tuple, a `beam.Row` or a dataclass, or else None."""
    if not isinstance(value, dict | Mapping):
        if hasattr(value, "_asdict"):
            value = value._asdict()
        elif dataclasses.is_dataclass(value):
            value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        else:
            return None
    if _TAG in value:
        raise InputError(f"{NAME} has a column named {quote(_TAG)}. Rename it.")
    if type(value) is dict and set(map(type, value)) == {str}:
        return value
    return {column_name(key): item for key, item in value.items()}


def _cell(name: str, value: object, is_used: Callable[[str], bool]) -> Any:
    try:
        return _plain(value)
    except RecursionError:
        raise limits.too_deep(f"{NAME}, column {name!r},") from None
    except _UnknownTypeError as error:
        if not is_used(name):
            return None
        raise InputError(
            f"{NAME}: column {name!r} holds a {error}, which a store cannot hold. Turn it into "
            "numbers or text, or leave it out with `exclude`."
        ) from None


def _plain(value: Any) -> Any:
    if type(value) in _PLAIN:
        return value
    if isinstance(value, np.ndarray | np.generic):
        return _plain_array(value)
    if (fields := fields_of(value)) is not None:
        return {name: _plain(item) for name, item in fields.items()}
    if isinstance(value, list | tuple):
        return value if _PLAIN.issuperset(map(type, value)) else list(map(_plain, value))
    return _plain_scalar(value)


def _plain_array(array: Any) -> Any:
    if array.ndim and array.dtype.kind in "biuf" and not np.ma.is_masked(array):
        return {_TAG: ["array", array.dtype.str, array.shape, _base64(array.tobytes())]}
    if array.dtype.kind in "Mm":  # in nanoseconds they would become plain integers
        array = array.astype(f"{array.dtype.kind}8[us]")
    return _plain(float(array) if isinstance(array, np.floating) else array.tolist())


def _plain_scalar(value: Any) -> Any:
    kind = type(value)
    if kind.__name__ in ("NAType", "NaTType"):  # pandas' missing values
        return None
    if kind.__module__ == "apache_beam.utils.timestamp":
        since = datetime.timedelta(microseconds=value.micros)
        return _plain(
            since if kind.__name__ == "Duration" else datetime.datetime(1970, 1, 1) + since
        )
    match value:
        case enum.Enum():
            return _plain(value.value)
        case str() | int() | float():
            return value
        case bytes() | bytearray() | memoryview():
            return {_TAG: ["bytes", _base64(value)]}
        case decimal.Decimal():
            return {_TAG: ["decimal", str(value)]} if value.is_finite() else float(value)
        case datetime.datetime():
            in_utc = value.replace(tzinfo=None) - (value.utcoffset() or datetime.timedelta())
            return {_TAG: ["datetime", in_utc.isoformat()]}
        case datetime.date():
            return {_TAG: ["date", value.isoformat()]}
        case datetime.time():
            return {_TAG: ["time", value.isoformat()]}
        case datetime.timedelta():
            return {_TAG: ["timedelta", value.days, value.seconds, value.microseconds]}
        case uuid.UUID():
            return str(value)
    raise _UnknownTypeError(kind.__name__)


def _base64(content: bytes | bytearray | memoryview) -> str:
    return base64.b64encode(content).decode()
