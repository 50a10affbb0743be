"""Reads each cell by a fixed rule that does not depend on other cells, as private work must.

Partitioning chooses a column's type from all of its rows, so one client's odd cell can turn
everyone's numbers into text. A `View` gives a cell the same value whichever type its column got.
"""

import contextlib
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from beamfed.data.ingest import cells
from beamfed.data.ingest.cells import READINGS, RIVALS
from beamfed.data.ingest.evidence import Evidence
from beamfed.data.store import Column
from beamfed.records.tensors import STRING, Array, DType

# What a view reads cells as. An "amount" is a number or a date. A "name" is any cell as text, with
# numbers and dates spelt in one standard way. A "whole" number cannot be missing, so a cell that
# does not fit gives 0. A "form" is one of the codes below, which says what the cell holds.
Kind = Literal["number", "whole", "date", "amount", "name", "form"]
# UNDECLARED is a cell that would be a number or a date if `decimal` or `date_order` were given. It
# is also a list of numbers that was stored as text, because some other row has no such list.
MISSING, WHOLE, FRACTION, DATE, UNDECLARED, WORD, PROSE = FORMS = range(7)
_MOST_WORDS_OF_A_NAME = 2
_LIST_OF_NUMBERS = r"^(\[*-?\d[-+.\de]*\]*,? )+-?\d[-+.\de]*\]*$"
_MOST_REMEMBERED, _LONGEST_REMEMBERED = 20_000, 100  # cells, and characters of a cell
_LAST_SECOND = 2**43  # the latest time that NumPy can count in microseconds


@dataclass(frozen=True)
class Rule:
    """How numbers and dates are written.

    Without a `date_order`, a date is read only if it means the same day in both orders.
    """

    decimal: str | None = None
    date_order: str | None = None

    def numbers(self, text: pa.Array) -> Array:
        """Parses each cell as a number, a truth value or a time of day. Other cells give NaN."""
        found = _parsed(self.decimal or ".", text)
        for reading in ("truth", "clock"):
            left = np.isnan(found) & ~cells.is_null(text)
            found[left] = _parsed(reading, text.filter(left))
        return found

    def dates(self, text: pa.Array) -> Array:
        """Parses each cell as a date, in seconds since 1970. Other cells give NaN."""
        # Only Arrow's fast cast reads an hour without minutes, and one odd cell disables that cast
        # for the whole column. So we add the minutes first.
        text = pc.replace_substring_regex(
            text, r"^(\d{4}-\d\d-\d\d[T ]\d\d)($|[Z+-].*)", r"\1:00\2"
        )
        if self.date_order:
            return _parsed(self.date_order, text)
        one, other = (_parsed(order, text) for order in RIVALS["date_order"])
        return np.where(one == other, one, np.nan)

    def needs_declaring(self, text: pa.Array) -> Array:
        """Marks the cells that would be parsed if `decimal` or `date_order` were given."""
        others = [] if self.decimal else [","]
        others += [] if self.date_order else RIVALS["date_order"]
        fits = [~np.isnan(_parsed(reading, text)) for reading in others]
        found: Array = np.any([np.zeros(len(text), bool), *fits], 0)
        return found

    def reading_for(self, kind: str, evidence: Evidence) -> str | None:
        """Returns the reading that parses all of these cells as this rule does, or None."""
        fitting = {name for name, fit in evidence.fits.items() if not fit.misses}
        if kind == "number":
            return next((r for r in (self.decimal or ".", "truth", "clock") if r in fitting), None)
        if self.date_order:
            return self.date_order if self.date_order in fitting else None
        agree = fitting >= set(RIVALS["date_order"]) and "date_order" not in evidence.disputes
        return "dmy" if agree else None

    def agrees_with(self, reading: str, evidence: Evidence) -> bool:
        """Whether `reading`, which fits these cells, gives the same values as this rule."""
        kind = READINGS[reading].kind
        own = self.reading_for(kind, evidence)
        option = "decimal" if kind == "number" else "date_order"
        return own == reading or (own is not None and option not in evidence.disputes)


@dataclass(frozen=True)
class View:
    """A function that reads a stored column as one kind. A cell that does not fit is missing."""

    kind: Kind
    rule: Rule
    holds_dates: bool
    as_written: bool
    spellings: tuple[str, ...] = ()  # names that keep their own spelling, such as 007

    @classmethod
    def of(cls, column: Column, kind: Kind, rule: Rule, spellings: Sequence[str] = ()) -> "View":
        return cls(kind, rule, column.is_date, column.summary.as_written, tuple(spellings))

    @property
    def dtype(self) -> DType:
        if self.kind == "name":
            return STRING
        return np.dtype({"form": "int32", "whole": "int64"}.get(self.kind, "float64"))

    def __call__(self, values: Array) -> Array:
        flat = values.reshape(-1)
        if flat.dtype != object:
            found = self._of_numbers(flat)
        elif self.as_written and self.kind == "name":
            return values
        else:
            coded = pa.array(flat, pa.string()).dictionary_encode()
            found = self._of_distinct(coded.dictionary)[coded.indices.to_numpy()]
        if self.kind == "whole":
            fits = (found == np.trunc(found)) & (abs(found) < 2**63)
            found = np.where(fits, found, 0).astype(np.int64)
        elif self._respelt:
            found = np.array([self._respelt.get(name, name) for name in found], object)
        return found.reshape(values.shape)

    @functools.cached_property
    def _respelt(self) -> dict[str, str]:
        if not self.spellings:
            return {}
        names = self._of_text(cells.clean(pa.array(self.spellings, pa.string())))
        # Among numbers, a word such as "none" is stored as missing. So if such a word is one of the
        # spellings, every missing cell gets that name.
        pairs = zip(names, self.spellings, strict=True)
        return {name: own for name, own in pairs if name not in self.spellings}

    def _of_numbers(self, values: Array) -> Array:
        if self.dtype == STRING:
            return spelt(values, self.holds_dates)
        numbers = values.astype(np.float64)
        if self.kind == "form":
            return _forms_of(numbers, self.holds_dates)
        is_wanted = self.kind == "amount" or self.holds_dates == (self.kind == "date")
        return numbers if is_wanted else np.full(len(numbers), np.nan)

    def _of_distinct(self, distinct: pa.Array) -> Array:
        """Reads distinct cells, and remembers the short ones.

        Parsing takes milliseconds however few the cells are, and a round reads the same categories
        for every block of clients.
        """
        known, texts = _remembered(self.kind, self.rule), distinct.to_pylist()
        if all(text in known for text in texts):
            dtype = {"name": object, "form": np.int32}.get(self.kind, np.float64)
            return np.array([known[text] for text in texts], dtype)
        found = self._of_text(cells.clean(distinct))
        if len(known) + len(texts) <= _MOST_REMEMBERED:
            pairs = zip(texts, found.tolist(), strict=True)
            known.update(pair for pair in pairs if len(pair[0]) <= _LONGEST_REMEMBERED)
        return found

    def _of_text(self, text: pa.Array) -> Array:
        words: Array = text.fill_null("").to_numpy(zero_copy_only=False)
        if self.kind == "date":
            return self.rule.dates(text)
        numbers = self.rule.numbers(text)
        if self.kind in ("number", "whole"):
            return numbers
        dates = self.rule.dates(cells.only(text, pa.array(np.isnan(numbers))))
        is_number, is_date = ~np.isnan(numbers), ~np.isnan(dates)
        if self.kind == "amount":
            return np.where(is_date, dates, numbers)
        # Among numbers a word like "none" is stored as missing, so it must be missing here too.
        is_word = ~(is_number | is_date | _truths(cells.is_blank(text)) | cells.is_null(text))
        if self.kind == "name":
            is_long = _truths(pc.match_substring_regex(text, r"^-?[1-9]\d{15,}$"))
            names = np.where(is_date, spelt(dates, True), spelt(numbers, False))
            return np.where(is_word | is_long, words, names)
        forms = np.where(is_date, _forms_of(dates, True), _forms_of(numbers, False))
        lengths = np.array([len(word.split()) for word in words[is_word]], int)
        plain = np.where(lengths > _MOST_WORDS_OF_A_NAME, PROSE, WORD)
        others = text.filter(is_word)
        is_list = _truths(pc.match_substring_regex(others, _LIST_OF_NUMBERS))
        forms[is_word] = np.where(is_list | self.rule.needs_declaring(others), UNDECLARED, plain)
        return forms


@functools.cache
def _remembered(kind: Kind, rule: Rule) -> dict[str, str | float]:
    """Returns the values of the cells that this process has read in this way so far."""
    return {}


def spelt(values: Array, are_dates: bool) -> Array:
    """Returns numbers or dates as text. A missing value gives empty text."""
    distinct, places = np.unique(values, return_inverse=True)
    found: Array = np.array([_spell(x, are_dates) for x in distinct], object)[places]
    return found


def _spell(number: np.generic, is_date: bool) -> str:
    value = number.item()
    if not np.isfinite(value):
        return ""
    if is_date and abs(value) < _LAST_SECOND:
        return str(np.datetime_as_string(np.datetime64(round(value * 1e6), "us"), unit="auto"))
    with contextlib.suppress(OverflowError):
        if value == int(value) and abs(value) < 2**63:
            return str(int(value))
    return str(number)


def _forms_of(numbers: Array, are_dates: bool) -> Array:
    forms = np.where(numbers == np.trunc(numbers), WHOLE, FRACTION)
    return np.where(np.isfinite(numbers), DATE if are_dates else forms, MISSING).astype(np.int32)


def _parsed(reading: str, text: pa.Array) -> Array:
    if text.null_count == len(text):
        return np.full(len(text), np.nan)
    numbers = READINGS[reading].parse(text).cast(pa.float64(), safe=False)
    return np.array(numbers.to_numpy(zero_copy_only=False))


def _truths(flags: pa.Array) -> Array:
    found: Array = flags.fill_null(False).to_numpy(zero_copy_only=False)
    return found
