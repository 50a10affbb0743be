"""Reads NumPy's NPY and NPZ files, a few rows at a time."""

import contextlib
import dataclasses
import io
import math
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from typing import IO

import numpy as np
import pyarrow as pa

from beamfed.data import limits
from beamfed.data.formats import streams
from beamfed.data.formats.columnar import check_lengths
from beamfed.data.names import column_name
from beamfed.data.rows import Request, Rows, from_numpy, numbered, rows_in_a_block
from beamfed.data.settings import is_used
from beamfed.errors import InputError
from beamfed.records.tensors import Array, DType


class ArrayStream:
    """Reads an array a few rows at a time, so a false size in its header allocates no memory."""

    def __init__(self, stream: IO[bytes], dtype: DType, shape: Sequence[int], where: str) -> None:
        self._stream, self.dtype, self._where = stream, dtype, where
        self.rows, *self.row_shape = shape
        self.row_bytes = dtype.itemsize * math.prod(self.row_shape)
        if not 0 < self.row_bytes <= limits.ROW_BYTES or min(shape) < 0:
            raise InputError(
                f"{where} has shape {list(shape)}. Its first axis must be the rows, and a row "
                f"must take from 1 byte to {limits.ROW_BYTES >> 20} MiB."
            )

    def take(self, count: int) -> Array:
        content = self._stream.read(count * self.row_bytes)
        if len(content) < count * self.row_bytes:
            raise InputError(f"{self._where} is damaged: it ends before its last row.")
        return np.frombuffer(content, self.dtype).reshape(count, *self.row_shape)

    def finish(self) -> None:
        """Reads to the end of the stream, which makes an archive verify its checksum."""
        if self._stream.read(1):
            raise InputError(f"{self._where} is damaged: it goes on after its last row.")


def read_streams(arrays: Mapping[str, ArrayStream], name: str) -> Iterator[Rows]:
    check_lengths({key: array.rows for key, array in arrays.items()}, name)
    rows = max((array.rows for array in arrays.values()), default=0)
    step = rows_in_a_block(sum(array.row_bytes for array in arrays.values()), 1)
    for start in range(0, rows, step):
        columns: dict[str, pa.Array] = {}
        for key, array in arrays.items():
            block = array.take(min(step, rows - start))
            fields = block.dtype.names or ()
            columns |= {f: from_numpy(block[f]) for f in fields} or {key: from_numpy(block)}
        yield numbered(columns, start)
    for array in arrays.values():
        array.finish()


def read_npz(archive: zipfile.ZipFile, name: str, request: Request) -> Iterator[Rows]:
    with contextlib.ExitStack() as stack:
        arrays = {}
        for member in archive.namelist():
            key = member.removesuffix(".npy")
            stream = stack.enter_context(archive.open(member))
            if (array := _open_npy(stream, f"{name}: array {key!r}")) is not None:
                arrays[key] = array
        if len({array.rows for array in arrays.values()}) > 1:
            # Arrays of another length, such as the classes' names, may be left out.
            arrays = {
                key: array
                for key, array in arrays.items()
                if is_used(key, request.settings) or key in request.client_columns
            }
        yield from read_streams(arrays, name)


def read_npy(path: str, name: str, request: Request) -> Iterator[Rows]:
    """Reads a matrix as a table with no header, and any other array as one column."""
    with streams.open_bytes(path) as stream:
        array = _open_npy(stream, name)
        if array is None:
            raise InputError(f"{name} holds a single value. Save an array with a row in each item.")
        # If the model was trained on one array column of this shape, the array takes its name.
        shape = tuple(array.row_shape)
        alike = [c.name for c in (request.like or {}).values() if shape and c.shape == shape]
        key = alike[0] if len(alike) == 1 else "x"
        is_table = len(shape) == 1 and shape[0] <= limits.COLUMNS and not array.dtype.names
        for rows in read_streams({key: array}, name):
            yield _as_table(rows, key) if is_table and key not in request.named else rows


def _as_table(rows: Rows, key: str) -> Rows:
    cells, width = rows.columns[key].flatten(), rows.columns[key].type.list_size
    starts = np.arange(0, len(cells), width)
    columns = {column_name(slot): cells.take(starts + slot) for slot in range(width)}
    return dataclasses.replace(rows, columns=columns)


def _open_npy(stream: IO[bytes], where: str) -> ArrayStream | None:
    """Opens an array. Returns None for a scalar, which has no rows and so is not a column."""
    npy = np.lib.format
    is_old = npy.read_magic(stream) == (1, 0)
    read_header = npy.read_array_header_1_0 if is_old else npy.read_array_header_2_0
    shape, by_column, dtype = read_header(stream)
    if not shape:
        return None
    if dtype.hasobject:
        raise InputError(
            f"{where} holds pickled Python objects, which are never loaded. "
            "Save it as numbers, or as text with .astype(str)."
        )
    if by_column and len(shape) > 1:
        whole = np.frombuffer(stream.read(), dtype).reshape(shape, order="F")
        stream = io.BytesIO(whole.tobytes())
    return ArrayStream(stream, dtype, shape, where)
