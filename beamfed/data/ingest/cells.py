"""The readings: ways to parse a cell of text as a number, a time of day or a date.

A reading maps a column of text to numbers, with null where a cell does not fit. The reading for a
column of a file is chosen only after all of the file has been seen.
"""

import contextlib
import functools
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from beamfed.records.tensors import Array

MISSING = ("", "?", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "\\N")
# These mean "missing" among numbers and dates, but are ordinary words in a column of text.
BLANKS = (
    *("-", "--", "\u2013", "\u2014", ".", "none", "na", "n.a.", "n/a", "nan", "null", "nat"),
    *("", "?", "#n/a", "<na>", "\\n"),
    *("#div/0!", "#value!", "#ref!", "#num!", "#name?", "#null!"),
)

_SIGN = "[-+\u2212]?"
_MONEY = "[$\u20ac\u00a3\u00a5]"
_GAPS = " '\u00a0\u202f\u2019"  # these characters can separate thousands too
_NARROW = {code + 0xFEE0: code for code in range(0x21, 0x7F)}
_MONTHS = "january february march april may june july august september october november december"
_MONTH_NUMBERS = {
    spelling: number
    for number, name in enumerate(_MONTHS.split(), 1)
    for spelling in (name, name[:3], name[:4], str(number), f"{number:02}")
}
# Hours ahead of UTC. The American names are those of RFC 5322.
_ZONES = {"": 0, "z": 0, "utc": 0, "gmt": 0, "cet": 1, "cest": 2}
_ZONES |= {"est": -5, "edt": -4, "cst": -6, "cdt": -5, "mst": -7, "mdt": -6, "pst": -8, "pdt": -7}
_WEEKDAY = r"(?:(?:mon|tues?|wed(?:nes)?|thu(?:rs)?|fri|sat(?:ur)?|sun)(?:day)?\.?,? )?"
_MINUTES = r":(?P<M>\d\d)(?::(?P<S>\d\d(?:\.\d+)?))?"
_HALF = "[ \u00a0\u202f]?" + r"(?:(?P<half>[ap])\.?m\.?)?"
_CLOCK = rf"(?P<H>\d\d?){_MINUTES}{_HALF}"
_ZONE = (
    rf" ?(?P<zone>{'|'.join(_ZONES)})"
    r"(?:(?P<sign>[-+])(?P<zh>\d\d):?(?P<zm>\d\d)?(?: \([a-z ]+\))?)?"
)
_TIME = f"(?:(?:T|:|,? +){_CLOCK}{_ZONE})?"
_DAY, _YEAR = r"(?P<d>\d\d?)", r"(?P<y>\d{4}|\d\d)"
_PLAIN_DATES = (
    rf"(?P<y>\d{{4}})[-/.](?P<m>\d\d?)[-/.]{_DAY}",
    rf"{_DAY}\.(?P<m>\d\d?)\.(?P<y>\d{{4}})",
    rf"{_DAY}[-/ ](?P<m>[a-z]{{3,9}})\.?[-/ ]{_YEAR}",
    rf"(?P<m>[a-z]{{3,9}})\.? {_DAY},? (?P<y>\d{{4}})",
)
# As C's ctime and the `date` command write it, with the time before the year.
_CTIME = rf"(?P<m>[a-z]{{3}}) +{_DAY} {_CLOCK}{_ZONE} (?P<y>\d{{4}})"


@dataclass(frozen=True)
class Reading:
    kind: str  # number or date
    pattern: re.Pattern[str]  # every cell that fits the reading matches this
    parse: Callable[[pa.Array], pa.Array]

    def may_fit(self, cell: str) -> bool:
        """Tests one cell, which rules out most readings before Arrow has to compile a pattern."""
        return bool(self.pattern.match(cell.translate(_NARROW)))


def clean(cells: pa.Array) -> pa.Array:
    """Trims the cells, and replaces each word for "missing" with null."""
    cells = pc.utf8_trim_whitespace(cells)
    return only(cells, pc.invert(pc.is_in(cells, pa.array(MISSING))))


def only(values: pa.Array, keep: pa.Array) -> pa.Array:
    """Returns the values, with null wherever `keep` is not true."""
    if keep.true_count == len(values):
        return values
    # With a scalar in place of these nulls, pyarrow before 24 garbles a slice of text.
    return pc.if_else(keep, values, pa.nulls(len(values), values.type))


def is_blank(cells: pa.Array) -> pa.Array:
    return pc.is_in(pc.utf8_lower(cells), pa.array(BLANKS))


def first_padded(cells: pa.Array) -> int | None:
    """Returns the first row that has digits with a leading zero, as in `007`, or None."""
    zeros = pc.starts_with(cells, "0")
    if not zeros.true_count:
        return None
    return first_match(cells, pc.and_(zeros, pc.greater(pc.binary_length(cells), 1)), r"^\d+$")


def first_match(cells: pa.Array, among: pa.Array, pattern: str) -> int | None:
    """Returns the first matching row, or None.

    Patterns are slow, so only rows `among` are tried.
    """
    if not among.true_count:
        return None
    rows = pc.indices_nonzero(among)
    found = pc.match_substring_regex(cells.take(rows), pattern).index(True).as_py()
    return None if found < 0 else int(rows[found].as_py())


def _numbers(decimal: str, thousands: str) -> Reading:
    whole = rf"(?:\d+|[1-9]\d{{0,2}}(?:[{thousands}{_GAPS}]\d{{3}})+)"
    digits = rf"(?:{whole}(?:[{decimal}]\d*)?|[{decimal}]\d+)(?:e[-+]?\d+)?"
    amount = f"(?:{_MONEY} ?-?)?{digits}(?:[{_GAPS}]?(?:%|{_MONEY}))?"
    # Accounts write a negative number as (5) or 5-.
    pattern = rf"(?i)^(?:{_SIGN}(?:{amount}|inf|infinity)|\({amount}\)|{amount}-)$"
    rewrites = (
        ("\u2212", "-"),
        ("%", "e-2"),
        (f"[{thousands}{_GAPS}]|{_MONEY}", ""),
        (r"^\((.*)\)$|^(.*)-$", r"-\1\2"),
        (f"[{decimal}]", "."),
    )

    def parse(cells: pa.Array) -> pa.Array:
        if decimal == "." or not pc.match_substring(cells, ".").true_count:
            with contextlib.suppress(pa.ArrowInvalid):
                return _cast_numbers(cells)
        coded = cells.dictionary_encode()
        plain = coded.dictionary
        if pc.string_is_ascii(plain).false_count:  # full-width digits
            plain = pa.array([cell.translate(_NARROW) for cell in plain.to_pylist()])
        plain = only(plain, pc.match_substring_regex(plain, pattern))
        for old, new in rewrites:
            plain = pc.replace_substring_regex(plain, old, new)
        fits = pc.match_substring_regex(plain, r"(?i)^[-+]?([\d.]+(e[-+]?\d+)?|inf|infinity)$")
        return _cast_numbers(only(plain, fits)).take(coded.indices)

    return Reading("number", re.compile(pattern), parse)


def _cast_numbers(cells: pa.Array) -> pa.Array:
    numbers = cells.cast(pa.float64())
    if (pc.max(pc.abs(numbers)).as_py() or 0) >= 2**53:
        with contextlib.suppress(pa.ArrowInvalid):
            return cells.cast(pa.int64())
    return numbers


def _truths(cells: pa.Array) -> pa.Array:
    return pc.index_in(pc.utf8_lower(cells), pa.array(["false", "true"])).cast(pa.bool_())


def _dates(*day_patterns: str) -> Reading:
    days = (*_PLAIN_DATES, *day_patterns)
    patterns = [f"(?i)^{_WEEKDAY}{form}$" for form in (*(day + _TIME for day in days), _CTIME)]
    any_form = re.sub(r"P<\w+>", ":", f"(?:{'|'.join(days)}){_TIME}|{_CTIME}")

    def parse(cells: pa.Array) -> pa.Array:
        for zone in (None, "UTC"):
            with contextlib.suppress(pa.ArrowInvalid):
                cells[:8].cast(pa.timestamp("us", zone))  # try a few first, since failing is slow
                return seconds(cells.cast(pa.timestamp("us", zone)))
        coded = cells.dictionary_encode()
        found = np.full(len(coded.dictionary), np.nan)
        # Arrow compiles a pattern at each call. Most columns need only the pattern that fits their
        # first cell, so we try that one first.
        first = "".join(coded.dictionary[:1].to_pylist())
        for pattern in sorted(patterns, key=lambda pattern: not re.match(pattern, first)):
            fields = pc.extract_regex(coded.dictionary, pattern)
            if fields.null_count < len(fields):
                found[fields.is_valid().to_numpy(False)] = _date_seconds(fields.drop_null())
            if not fields.null_count:
                break
        return pa.array(found, from_pandas=True).take(coded.indices)

    return Reading("date", re.compile(f"(?i){_WEEKDAY}(?:{any_form})$"), parse)


def _date_seconds(fields: pa.StructArray) -> Array:
    """Converts the fields of dates to seconds since 1970, or NaN if there is no such time."""
    year, day = _number(fields, "y"), _number(fields, "d")
    short = pc.utf8_length(fields.field("y")).to_numpy() == 2
    year = year + short * np.where(year < 69, 2000, 1900)  # as POSIX's strptime does
    month = _looked_up(fields, "m", _MONTH_NUMBERS)
    months = ((year - 1970) * 12 + month - 1).astype(np.int64).astype("datetime64[M]")
    first, following = ((months + n).astype("datetime64[D]").astype(np.int64) for n in (0, 1))
    exists = (month > 0) & (day >= 1) & (day <= following - first)
    offset = _number(fields, "zh") * 3600 + _number(fields, "zm") * 60
    zone = _looked_up(fields, "zone", _ZONES) * 3600
    zone = zone + offset * _looked_up(fields, "sign", {"+": 1, "-": -1})
    return np.where(exists, _clock_seconds(fields, (first + day - 1) * 86400 - zone), np.nan)


def _times_of_day() -> Reading:
    """Makes the reading for times of day. It gives seconds since midnight, as `seconds` does."""
    pattern = rf"(?i)^(?P<H>\d\d?)(?:{_MINUTES})?{_HALF}$"

    def parse(cells: pa.Array) -> pa.Array:
        coded = cells.dictionary_encode()
        # A bare number is not a time, but 8pm is.
        times = only(coded.dictionary, pc.match_substring_regex(coded.dictionary, "(?i)[:m]"))
        fields, found = pc.extract_regex(times, pattern), np.full(len(times), np.nan)
        found[fields.is_valid().to_numpy(False)] = _clock_seconds(fields.drop_null(), 0)
        return pa.array(found, from_pandas=True).take(coded.indices)

    return Reading("number", re.compile(rf"(?i)\d\d?(?=\D)(?:{_MINUTES})?{_HALF}$"), parse)


def _clock_seconds(fields: pa.StructArray, midnight: Array | int) -> Array:
    """Returns `midnight` plus each time of day in seconds, or NaN if there is no such time."""
    hour, minute, second = (_number(fields, name) for name in "HMS")
    exists = (hour < 24) & (minute < 60) & (second < 61)
    half = _looked_up(fields, "half", {"a": 1, "p": 2})
    hour = np.where(half, hour % 12 + 12 * (half - 1), hour)
    whole = midnight + hour * 3600 + minute * 60
    return np.where(exists, whole + np.round(second * 1e6) / 1e6, np.nan)


def _number(fields: pa.StructArray, name: str) -> Array:
    """Returns a field as numbers, with zero where it is empty."""
    found: Array = pc.utf8_lpad(fields.field(name), 1, "0").cast(pa.float64()).to_numpy()
    return found


def _looked_up(fields: pa.StructArray, name: str, numbers: Mapping[str, int]) -> Array:
    """Returns each field's value in `numbers`, or zero if it is not there."""
    places = pc.index_in(pc.utf8_lower(fields.field(name)), pa.array(list(numbers)))
    found: Array = np.array([*numbers.values(), 0])[places.fill_null(-1).to_numpy()]
    return found


def seconds(times: pa.Array) -> pa.Array:
    """Converts Arrow's dates, times and durations to float64 seconds, to the microsecond."""
    if pa.types.is_date(times.type):
        times = times.cast(pa.timestamp("ms"))
    ticks = times.view(pa.int64() if times.type.bit_width == 64 else pa.int32())
    scale = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}[times.type.unit]
    whole, part = np.divmod(ticks.fill_null(0).to_numpy(), scale)
    return pa.array(whole + np.round(part * (1e6 / scale)) / 1e6, mask=is_null(times))


def is_null(values: pa.Array) -> Array:
    found: Array = values.is_null().to_numpy(zero_copy_only=False)
    return found


READINGS = {
    ".": _numbers(".", ","),
    ",": _numbers(",", "."),
    "truth": Reading("number", re.compile("(?i)(true|false)$"), _truths),
    "clock": _times_of_day(),
    "dmy": _dates(rf"{_DAY}[-/](?P<m>\d\d?)[-/]{_YEAR}"),
    "mdy": _dates(rf"(?P<m>\d\d?)[-/]{_DAY}[-/]{_YEAR}"),
}
# Rivals are two readings that may both fit a column and yet disagree, as on 1,234 and 01/02/2024.
# Each pair is listed under the option that chooses between them.
RIVALS = {"decimal": (".", ","), "date_order": ("dmy", "mdy")}


@functools.lru_cache(maxsize=4096)
def looks_typed(cell: str) -> bool:
    """Whether one cell could be a number, a truth value or a date.

    Times of day do not count, since they often name columns.
    """
    return any(reading.may_fit(cell) for name, reading in READINGS.items() if name != "clock")
