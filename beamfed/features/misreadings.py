"""Signs that a column's kind was guessed wrongly.

Each function returns a warning that names the setting to change, or None if it sees no such sign.
"""

import math
import re

from beamfed.data import limits
from beamfed.data.names import quote
from beamfed.data.store import Column

_FEW_VALUES = 20
# Finds the words in movieId, movie_id and MOVIE ID.
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_CODES = frozenset({"id", "code", "key", "sku", "zip", "zipcode", "postcode"})
_JOINED_ID = re.compile(r"(user|item|movie|product|customer|client|patient|store|order|row)id")
_CLASSES = _CODES | {"class", "category", "type"}
_PACKED_DATE = re.compile(r"(19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])")
_LEAST_ALPHABET = 10


def of_number(column: Column) -> str | None:
    """Warns if a column that is read as a number looks like dates or ids."""
    name, summary = column.name, column.summary
    if column.is_date or not summary.integral or len(summary.values) in (1, 2):
        return None
    if summary.values and all(map(_PACKED_DATE.fullmatch, summary.values)):
        return (
            f"Column {name!r} is read as a number, and looks like dates, as in "
            f"{summary.values[0]}. If it is, write them with hyphens, or leave it out with "
            f"`exclude=[{quote(name)}]`."
        )
    if not _is_named(name, _CODES):
        return None
    start = f"Column {name!r} is read as a number, and its name suggests ids."
    exclude = f"`exclude=[{quote(name)}]`"
    if _is_nearly_unique(column):
        return f"{start} Nearly every row has its own, so leave it out with {exclude}."
    return (
        f"{start} If their order means nothing, use {_kind(name, 'id')}, or leave it out "
        f"with {exclude}."
    )


def of_category(column: Column) -> str | None:
    """Warns if a column that is read as a category has a different value in nearly every row."""
    name, summary = column.name, column.summary
    if summary.many_values:
        values = f"over {limits.DISTINCT_VALUES:,} different values"
    elif _is_nearly_unique(column):
        values = f"{len(summary.values):,} different values in {sum(summary.counts):,} cells"
    else:
        return None
    return (
        f"Column {name!r} is read as a category, and has {values}. If they are ids, use "
        f"`exclude=[{quote(name)}]`, or {_kind(name, 'id')} if each comes up again; if they are "
        f"words, use {_kind(name, 'text')}."
    )


def of_context(column: Column, label: Column) -> str | None:
    """Warns if the label may be the character that follows this text, as in LEAF's Shakespeare."""
    values = label.summary.values
    letters = sum(value.isalpha() and value.islower() for value in values)
    is_alphabet = letters >= _LEAST_ALPHABET and all(len(value) == 1 for value in values)
    if not is_alphabet or column.summary.mean_words < 2:
        return None
    return (
        f"The label {label.name!r} is one character, and column {column.name!r} is not read as "
        "characters. If the label is the character that comes next, use "
        f"`model=bf.models.lstm()`, or {_kind(column.name, 'characters')}."
    )


def of_unscaled_array(column: Column) -> str:
    """Warns that an array reaches the model unscaled."""
    summary = column.summary
    measured = f"({summary.mean:.4g}, {math.sqrt(summary.variance):.4g})"
    standardized, unchanged = (
        f"`scales={{{quote(column.name)}: {scale}}}`" for scale in (measured, "(0, 1)")
    )
    return (
        f"Column {column.name!r} holds arrays of numbers from {summary.min:.4g} to "
        f"{summary.max:.4g}, which are used as they are. To standardize them, use {standardized}. "
        f"To keep them unscaled without this warning, use {unchanged}."
    )


def of_quantity(label: Column) -> str | None:
    """Warns if a label that is predicted as a number has a name that suggests classes."""
    if label.is_date or not (label.summary.integral and _is_named(label.name, _CLASSES)):
        return None
    return (
        f"The label {label.name!r} is predicted as a quantity, and its name suggests classes. If "
        "it holds classes, use `task='classification'`."
    )


def of_name_lists(label: Column) -> str | None:
    """Warns if each row of a multi-label column has one name, and some names have spaces.

    The user may have meant the spaces as separators. We never split at spaces, because a name may
    contain them.
    """
    spaced = [name for name in label.summary.values if " " in name]
    if not (spaced and math.isclose(label.summary.mean_words, 1)):
        return None
    return (
        f"Each row of the label {label.name!r} has one name, such as {quote(spaced[0])}. If that "
        "is several, put | between them. If a store made this text of lists, partition the files "
        "again with that `label`."
    )


def _is_named(name: str, endings: frozenset[str]) -> bool:
    last = (_WORD.findall(name) or [""])[-1].lower()
    return last in endings or bool(_JOINED_ID.fullmatch(last))


def _is_nearly_unique(column: Column) -> bool:
    return len(column.summary.values) > max(_FEW_VALUES, 0.9 * sum(column.summary.counts))


def _kind(name: str, kind: str) -> str:
    return f"`columns={{{quote(name)}: {kind!r}}}`"
