"""Recognizes a file's format from its first bytes."""

import re

from beamfed.data.formats import idx, streams, text
from beamfed.errors import InputError
from beamfed.records import tfrecord

START_BYTES = 4096
_MAGIC = {
    b"PAR1": "Parquet",
    b"ORC": "ORC",
    b"ARROW1": "Arrow",
    b"\xff\xff\xff\xff": "an Arrow stream",
    b"Obj\1": "Avro",
    b"\x93NUMPY": "NPY",
    streams.ZIP_MAGIC: "a zip archive",
    b"SQLite format 3\0": "SQLite",
}
_BINARY_SUFFIX = re.compile(r"\.(parquet|orc|avro|np[yz]|tfrecords?|sqlite|arrow|feather|xlsx)$")
_WITH_PANDAS = "Save it as Parquet or CSV, for instance with pandas."
# Formats that users try and that we do not read: how each begins, what it is, and what to do.
_OTHER_BINARY = (
    (
        rb"\x89HDF\r\n",
        "an HDF5 file",
        "Read its arrays with h5py, and save them with numpy.savez or pass them to bf.load.",
    ),
    (rb"\xd0\xcf\x11\xe0", "an .xls or an encrypted workbook", "Save it as plain .xlsx or as CSV."),
    (
        rb"\x80[\2-\5]",
        "a Python pickle",
        "Loading one can run code. If you trust it, load it yourself and save it as Parquet.",
    ),
    (rb"MATLAB \d", "a MATLAB file", "Read it with scipy.io.loadmat, and save it as NPZ."),
    (rb"RD[AXB]\d\n|X\n\0\0\0", "an R data file", "Save it from R with write.csv."),
    (rb"<stata_dta>|\$FL[23]@|\0{12}\xc2\xea", "a Stata, SPSS or SAS file", _WITH_PANDAS),
    (rb"FEA1", "a Feather file of version 1", _WITH_PANDAS),
    (rb"(?s).{257}ustar|7z\xbc\xaf|Rar!\x1a", "a tar, 7z or RAR archive", "Unpack it first."),
)
_OTHER_TEXT = (
    (
        r"version https://git-lfs\.github\.com/spec/",
        "a Git LFS pointer, and not the data itself",
        "Fetch the data with `git lfs pull`.",
    ),
    (
        r"/annex/objects/\S+\s*$",
        "a git-annex pointer, and not the data itself",
        "Fetch the data with `git annex get`.",
    ),
    (
        # An ARFF file's opening comment may fill all the bytes that we look at.
        r"(?i)(%.*+\s*+)*+@relation\s|(% .*+\s*+|%\s++){40,}+\Z",
        "an ARFF file, which beamfed does not read",
        "Save it as CSV, with Weka or with scipy.io.arff and pandas.",
    ),
    (
        r"(?i)<(!doctype html|html[\s>]|\?xml\s)",
        "a web page or XML, which beamfed does not read",
        "If you downloaded it, check the address; otherwise save its rows as CSV.",
    ),
    (r"%PDF-\d", "a PDF document, which beamfed does not read", "Save its table as CSV."),
)


def binary_format(start: bytes) -> str | None:
    if tfrecord.is_header(start):
        return "TFRecord"
    if idx.is_idx(start):
        return "IDX"
    if _is_binary(start):
        return next((kind for magic, kind in _MAGIC.items() if start.startswith(magic)), None)
    return None


def _is_binary(start: bytes) -> bool:
    """Whether the bytes are not text. Magic alone is no proof: a CSV may begin with `ORCID,`."""
    return bool(re.search(rb"[\0-\x08]", start)) or start.startswith(b"PAR1\x15")


def decoded(start: bytes, encoding: str | None) -> str:
    encoding = encoding or ("ascii" if text.is_plain_ascii(start) else text.encoding_of(start))
    return text.with_newlines(start.decode(encoding, "replace")).lstrip("\ufeff").lstrip()


def is_leaf(beginning: str) -> bool:
    return bool(
        re.match(r'\{\s*"(users|num_samples|hierarchies|user_data)"\s*:\s*[\[{]', beginning)
    )


def format_of(
    start: bytes, path: str, name: str, encoding: str | None, delimiter: str | None
) -> str:
    """Returns the format's name. If beamfed cannot read it, the error says what the file is."""
    if kind := binary_format(start):
        return kind
    if _is_binary(start):
        for pattern, what, advice in _OTHER_BINARY:
            if re.match(pattern, start):
                raise InputError(f"{name} is {what}, which beamfed does not read. {advice}")
    beginning = decoded(start, encoding)
    for text_pattern, what, advice in _OTHER_TEXT:
        if re.match(text_pattern, beginning):
            raise InputError(f"{name} is {what}. {advice}")
    if is_leaf(beginning):
        return "LEAF JSON"
    if re.match(r'\{\s*["}]', beginning):
        return "JSON Lines"
    if re.match(r"\[\s*[{\]]", beginning):
        return "JSON"
    if re.search(r"\.(nd)?jsonl?$", path):
        return "JSON Lines"  # Its reader says what is wrong with the file.
    _check_is_text(beginning.replace(delimiter or ",", ","), path, name)
    return "CSV"


def _check_is_text(beginning: str, path: str, name: str) -> None:
    if "\0" in beginning and (suffix := _BINARY_SUFFIX.search(path)):
        raise InputError(f"{name} is damaged: it does not start as {suffix[0]} files do.")
    if len(re.findall(r"[\0-\x08\x0e-\x19]", beginning)) > max(4, len(beginning) // 12):
        raise InputError(
            f"{name} is in no format that beamfed reads: CSV, JSON, .xlsx, Parquet, ORC, Avro, "
            "Arrow, NPY, NPZ, IDX, TFRecord or SQLite. Save it as one of those. If it is text, "
            "give its `encoding`, such as utf-16-le, or its `delimiter`."
        )
