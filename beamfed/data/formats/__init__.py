"""Readers of users' files. A file's format is recognized by its content."""

import contextlib
import errno
import re
from collections.abc import Callable, Iterator

from beamfed.data.formats import columnar, delimited, examples, idx, jsons, streams
from beamfed.data.names import quote
from beamfed.data.rows import Request, Rows
from beamfed.errors import InputError
from beamfed.records import tfrecord

_READERS: dict[str, Callable[[str, str, Request], Iterator[Rows]]] = {
    "Arrow": columnar.read_arrow,
    "CSV": delimited.read,
    "IDX": idx.read,
    "JSON": jsons.read_array,
    "JSON Lines": jsons.read_lines,
    "LEAF JSON": jsons.read_leaf,
    "NPZ": columnar.read_npz,
    "Parquet": columnar.read_parquet,
    "SQLite": examples.read_sqlite,
    "TFRecord": examples.read_tfrecord,
}
_MAGIC = {b"PAR1": "Parquet", b"ARROW1": "Arrow", b"PK\3\4": "NPZ", b"SQLite format 3\0": "SQLite"}
_CLOUD_PACKAGES = ("apache_beam", "botocore", "google", "requests", "urllib3")
_SUFFIXES = r"\.(parquet|npz|tfrecords?|sqlite|arrow|feather)$"


def read(path: str, name: str, request: Request) -> Iterator[Rows]:
    """`name` is the file's name in messages."""
    kind = _format(path, name)
    with _blamed(name, kind):
        yield from _READERS[kind](path, name, request)


def default_label(path: str, name: str) -> str | None:
    kind = _format(path, name)
    return "y" if kind == "LEAF JSON" else "label" if idx.labels_beside(path) else None


def _format(path: str, name: str) -> str:
    with _blamed(name, "a compressed file"), streams.open_bytes(path) as stream:
        start = stream.read(4096)
    if tfrecord.is_header(start):
        return "TFRecord"
    if idx.is_idx(start):
        return "IDX"
    for magic, kind in _MAGIC.items():
        if start.startswith(magic):
            return kind
    text = start.decode(streams.encoding_of(start), "replace").lstrip()
    if re.match(r'\{\s*"(users|num_samples|hierarchies|user_data)"\s*:\s*[\[{]', text):
        return "LEAF JSON"
    if re.match(r'\{\s*["}]', text):
        return "JSON Lines"
    if re.match(r"\[\s*[{\]]", text):
        return "JSON"
    if re.search(r"\.(nd)?jsonl?$", path):
        return "JSON Lines"  # whose reader says what is wrong with it
    if start and (suffix := re.search(_SUFFIXES, path)) and "\0" in text:
        raise InputError(f"{name} is damaged: it does not start as {suffix[0]} files do.")
    if len(re.findall(r"[\0-\x08\x0e-\x19]", text)) > max(4, len(text) // 12):
        raise InputError(
            f"{name} is in no format that beamfed reads: CSV, TSV, JSON Lines, LEAF JSON, Parquet, "
            "Arrow, NPZ, IDX, TFRecord or SQLite. Save it as one of those."
        )
    return "CSV"


@contextlib.contextmanager
def _blamed(name: str, kind: str) -> Iterator[None]:
    """A damaged file makes the libraries that parse it raise nearly anything."""
    try:
        yield
    except InputError:
        raise
    except UnicodeError:
        raise InputError(
            f"{name} has bytes that are not text in its encoding. Save it as UTF-8, or name the "
            "encoding with --encoding."
        ) from None
    except (FileNotFoundError, PermissionError) as error:
        raise InputError(f"{name} cannot be opened: {error.strerror}.") from None
    except Exception as error:
        if _is_the_systems_fault(error):
            raise
        cause = quote(str(error) or type(error).__name__, 120)
        raise InputError(
            f"{name} is damaged or cut short. Read as {kind}, it gave {cause}."
        ) from None


def _is_the_systems_fault(error: Exception) -> bool:
    """True of a full disk or a failed download, which say nothing of the file."""
    home = type(error).__module__.partition(".")[0]
    is_network = isinstance(error, ConnectionError | TimeoutError) or home in _CLOUD_PACKAGES
    return is_network or getattr(error, "errno", None) in (errno.ENOSPC, errno.EIO, errno.EMFILE)
