"""Collects evidence of what a column holds, from which its type is later decided."""

import math
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from beamfed.data.ingest import arrays, cells
from beamfed.data.ingest.cells import READINGS, RIVALS
from beamfed.data.names import quote
from beamfed.data.rows import Rows
from beamfed.records.tensors import DType

FLOAT32_MAX = float(np.finfo(np.float32).max)
STRAY_SHARE = 0.05  # text was probably meant as numbers if at most this share is not numbers


@dataclass
class Fit:
    """How well one reading fits a column's text.

    Each `first_` field has the place and text of the first such cell, for messages.
    """

    hits: int = 0
    misses: int = 0
    first_miss: str = ""
    whole: bool = True  # all numbers are whole, and int64 holds them
    fractions: bool = False
    first_padded: str = ""  # a cell like 007
    first_long: str = ""  # a cell of more digits than float64 is sure to hold
    first_fraction: str = ""
    low: float = math.inf
    high: float = -math.inf


@dataclass
class Evidence:
    """What one column of one part was seen to hold."""

    present: int = 0  # rows that have a value
    gaps: bool = False  # some value that is present is, or contains, a missing number
    # Each shape of a row's value, with the first place that has it; the key None means ragged
    # lists.
    shapes: dict[tuple[int, ...] | None, str] = field(default_factory=dict)
    # The types of the values that came as numbers, and not as text.
    dtypes: set[DType] = field(default_factory=set)
    dates: bool = False
    items: int = 0  # how many values came as numbers, alone or in lists
    whole: bool = True
    low: float = math.inf
    high: float = -math.inf
    first_huge: str = ""  # a number that float32 cannot hold
    first_gap: str = ""  # the place of a row that has no value
    first_fraction: str = ""  # among numbers that came as numbers
    text_bytes: int = 0
    typed_text: bool = False  # the file has types, and says that this column is text
    fits: dict[str, Fit] = field(default_factory=dict)  # empty if nothing came as text
    # By option, a cell that rivals read differently.
    disputes: dict[str, str] = field(default_factory=dict)


def observe(seen: Evidence, name: str, values: pa.Array, rows: Rows, kinds: list[str]) -> None:
    """Adds one block of a column to `seen`. Text is parsed as each of `kinds`, to see what fits."""
    present = pc.invert(arrays.is_missing(values))
    if present.false_count and not seen.first_gap:
        seen.first_gap = rows.place(present.index(False).as_py())
    if not present.true_count:
        if pa.types.is_floating(values.type):
            seen.dtypes.add(np.dtype(f"f{values.type.byte_width}"))
        return
    if present.false_count:
        values = values.filter(present)
        rows = Rows({}, rows.places[present.to_numpy(False)], rows.unit, rows.untyped, rows.sparse)
    seen.present += len(values)
    if values.type != pa.string():
        _observe_numbers(seen, values, rows)
        return
    seen.shapes.setdefault((), rows.place(0))
    seen.text_bytes += text_bytes(values)
    if name not in rows.untyped:
        # Programs often quote the numbers that they write as JSON.
        seen.typed_text |= not _is_json(rows)
        values = pc.utf8_trim_whitespace(values)
    _observe_text(seen, values, rows, kinds)


def _is_json(rows: Rows) -> bool:
    return rows.sparse and rows.unit != "record"  # the other sparse format is tf.Example


def _observe_numbers(seen: Evidence, values: pa.Array, rows: Rows) -> None:
    is_list = arrays.is_list(values.type)
    lengths = pc.list_value_length(values).to_numpy() if is_list else np.ones(len(values), int)

    def place_of(step: int) -> str:
        return rows.place(int(np.searchsorted(np.cumsum(lengths), step, "right")))

    try:
        items, of_step = arrays.unnest(values.flatten() if is_list else values)
    except arrays.RaggedError as error:
        seen.shapes.setdefault(None, place_of(error.row))
        return
    # Only the shortest and the longest list are recorded, which is enough to decide the shape.
    for row in sorted({int(lengths.argmin()), int(lengths.argmax())}):
        seen.shapes.setdefault((int(lengths[row]), *of_step) if is_list else (), rows.place(row))
    seen.items += len(items)
    seen.dates |= arrays.is_date(items.type)
    seen.gaps |= items.null_count > 0
    if items.null_count < len(items):
        numbers = arrays.as_numbers(items).drop_null().to_numpy(zero_copy_only=False)
        seen.dtypes.add(numbers.dtype)
        seen.whole &= numbers.dtype.kind != "f" or bool((numbers == np.trunc(numbers)).all())
        if not (seen.whole or seen.first_fraction or seen.gaps):
            at = int((numbers != np.trunc(numbers)).argmax())
            seen.first_fraction = f"{place_of(at // math.prod(of_step))}: {numbers[at]:g}"
        seen.low = min(seen.low, numbers.min().item())
        seen.high = max(seen.high, numbers.max().item())
        if max(-seen.low, seen.high) > FLOAT32_MAX and not seen.first_huge:
            every = arrays.as_numbers(items).to_numpy(zero_copy_only=False).astype(np.float64)
            if (is_huge := np.isfinite(every) & (np.abs(every) > FLOAT32_MAX)).any():
                at = int(is_huge.argmax())
                seen.first_huge = f"{place_of(at // math.prod(of_step))}: {every[at]:g}"


def _observe_text(seen: Evidence, text: pa.Array, rows: Rows, kinds: list[str]) -> None:
    def show(index: int) -> str:
        return f"{rows.place(index)}: {quote(text[index].as_py())}"

    head = enumerate(text[:4].to_pylist())
    start = {row: cell for row, cell in head if cell.lower() not in cells.BLANKS}
    parsed, is_read = {}, False
    for name, reading in READINGS.items():
        fit = seen.fits.setdefault(name, Fit())
        # After a reading misses a cell, we keep trying it only while the column nearly fits, so
        # that a note can count the stray cells.
        odd = [row for row, cell in start.items() if not reading.may_fit(cell)]
        hopeless = len(odd) > (0 if is_read else 2) or fit.misses > max(2, STRAY_SHARE * fit.hits)
        if hopeless or (name if name == "clock" else reading.kind) not in kinds:
            fit.misses += len(text)
            fit.first_miss = fit.first_miss or show(min(odd, default=0))
            continue
        numbers = reading.parse(text)
        missed = cells.is_null(numbers)
        if missed.any():
            blank = cells.is_blank(text).to_numpy(zero_copy_only=False)
            seen.gaps |= bool(blank.any())
            missed &= ~blank
            fit.misses += int(missed.sum())
            fit.first_miss = fit.first_miss or (show(int(missed.argmax())) if missed.any() else "")
        is_read |= not fit.misses
        fit.hits += len(numbers) - numbers.null_count
        parsed[name] = numbers.cast(pa.float64(), safe=False)
        found = parsed[name].drop_null().to_numpy()
        fit.fractions |= not (found == np.trunc(found)).all()
        fit.low, fit.high = found.min(initial=fit.low), found.max(initial=fit.high)
        if fit.fractions and not fit.first_fraction:
            is_fraction = pc.not_equal(parsed[name], pc.trunc(parsed[name]))
            fit.first_fraction = show(is_fraction.index(True).as_py())
        is_long = bool((np.abs(found) >= 2**53).any())
        fit.whole &= not fit.fractions and not (is_long and numbers.type == pa.float64())
        if name == "." and not fit.fractions:  # plain digits are the same in every reading
            if not fit.first_padded and (row := cells.first_padded(text)) is not None:
                fit.first_padded = show(row)
            if is_long and not fit.first_long:
                large = pc.greater_equal(pc.abs(parsed[name]), float(2**53))
                row = cells.first_match(text, large, r"^[-+]?\d+$")
                fit.first_long = "" if row is None else show(row)
    for option, (one, other) in RIVALS.items():
        if one in parsed and other in parsed and option not in seen.disputes:
            differ = pc.not_equal(parsed[one], parsed[other])
            if differ.true_count:
                seen.disputes[option] = show(differ.index(True).as_py())


def text_bytes(text: pa.Array) -> int:
    return int(pc.sum(pc.binary_length(text)).as_py() or 0)
