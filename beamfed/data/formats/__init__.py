"""Readers of users' files. A file's format is recognized by its content."""

import contextlib
import errno
import functools
from collections.abc import Callable, Iterator

from beamfed.data import limits
from beamfed.data.formats import (
    archives,
    avro,
    columnar,
    delimited,
    examples,
    idx,
    jsons,
    numpy_files,
    recognition,
    streams,
    workbook,
)
from beamfed.data.names import quote
from beamfed.data.rows import Request, Rows, Span
from beamfed.errors import InputError

_READERS: dict[str, Callable[[str, str, Request], Iterator[Rows]]] = {
    "Arrow": columnar.read_arrow,
    "an Arrow stream": columnar.read_arrow_stream,
    "Avro": avro.read,
    "CSV": delimited.read,
    "IDX": idx.read,
    "JSON": jsons.read_array,
    "JSON Lines": jsons.read_lines,
    "LEAF JSON": jsons.read_leaf,
    "NPY": numpy_files.read_npy,
    "ORC": columnar.read_orc,
    "Parquet": columnar.read_parquet,
    "SQLite": examples.read_sqlite,
    "TFRecord": examples.read_tfrecord,
    "a zip archive": archives.read,
}
_SPANS: dict[str, Callable[[str, str, Request, int], Iterator[Span]]] = {
    "Avro": avro.spans,
    "CSV": delimited.spans,
    "JSON Lines": jsons.spans_of_lines,
    "Parquet": columnar.parquet_spans,
}
_CLOUD_PACKAGES = ("apache_beam", "botocore", "google", "requests", "urllib3")


def read(path: str, name: str, request: Request) -> Iterator[Rows]:
    """Yields the rows of a file in any format. `name` is the file's name in messages."""
    kind = _kind(path, name, request)
    with _naming_the_file(name, kind):
        yield from _READERS[kind](path, name, request)


def spans(path: str, name: str, request: Request, size: int) -> list[Span]:
    """Cuts a file into spans, as `Divisible` describes. Returns none if it cannot be cut."""
    kind = _kind(path, name, request)
    if kind not in _SPANS or streams.is_packed(path):
        return []
    with _naming_the_file(name, kind):
        found = list(_SPANS[kind](path, name, request, size))
    return [Span(span.size, functools.partial(_read_span, span, name, kind)) for span in found]


def _read_span(span: Span, name: str, kind: str) -> Iterator[Rows]:
    with _naming_the_file(name, kind):
        yield from span.read()


def _kind(path: str, name: str, request: Request) -> str:
    start, settings = _start(path, name), request.settings
    with _naming_the_file(name, "text"):
        return recognition.format_of(start, path, name, settings.encoding, settings.delimiter)


def default_label(path: str, name: str) -> str | None:
    start = _start(path, name)
    if recognition.binary_format(start):
        return "label" if idx.labels_beside(path) else None
    return "y" if recognition.is_leaf(recognition.decoded(start, None)) else None


def splits(path: str, name: str) -> list[str]:
    """Returns a database's splits, or a workbook's sheets. Other files have none."""
    kind = recognition.binary_format(_start(path, name))
    if kind not in ("SQLite", "a zip archive"):
        return []
    with _naming_the_file(name, kind), streams.local_copy(path) as local:
        if kind == "SQLite":
            return examples.splits(local, name)
        return workbook.sheets(local) if workbook.is_workbook(local) else []


def _start(path: str, name: str) -> bytes:
    with _naming_the_file(name, "a compressed file"), streams.open_bytes(path) as stream:
        return stream.read(recognition.START_BYTES)


@contextlib.contextmanager
def _naming_the_file(name: str, kind: str) -> Iterator[None]:
    """Turns an error from parsing into an InputError that names the file.

    It catches every type, since a damaged file can make a library raise nearly anything.
    """
    try:
        yield
    except InputError:
        raise
    except UnicodeError:
        raise InputError(
            f"{name} has bytes that are not text in its encoding. Save it as UTF-8, or name the "
            "encoding with `encoding`."
        ) from None
    except RecursionError:
        raise limits.too_deep(name) from None
    except (FileNotFoundError, PermissionError) as error:
        raise InputError(f"{name} cannot be opened: {error.strerror}.") from None
    except Exception as error:
        if _is_the_systems_fault(error):
            raise
        if "password required" in str(error):  # as zipfile words it
            raise InputError(f"{name} is encrypted. Unpack it first.") from None
        cause = quote(str(error) or type(error).__name__, 120)
        raise InputError(
            f"{name} is damaged or cut short. Read as {kind}, it gave {cause}."
        ) from None


def _is_the_systems_fault(error: Exception) -> bool:
    """Whether the error is one such as a full disk or a failed download, and not a bad file."""
    home = type(error).__module__.partition(".")[0]
    is_network = isinstance(error, ConnectionError | TimeoutError) or home in _CLOUD_PACKAGES
    return is_network or getattr(error, "errno", None) in (errno.ENOSPC, errno.EIO, errno.EMFILE)
