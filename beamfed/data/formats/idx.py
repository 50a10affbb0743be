"""Reads IDX, the format of MNIST: a file of images, with a file of labels beside it."""

import contextlib
import re
import struct
from collections.abc import Iterator

import numpy as np

from beamfed.data.formats import streams
from beamfed.data.formats.numpy_files import ArrayStream, read_streams
from beamfed.data.rows import Request, Rows
from beamfed.records import files

_DTYPES = {0x08: ">u1", 0x09: ">i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


def is_idx(start: bytes) -> bool:
    return len(start) >= 8 and start[:2] == b"\0\0" and start[2] in _DTYPES and 1 <= start[3] <= 8


def labels_beside(path: str) -> str | None:
    """Returns the labels file for an images file such as `train-images-idx3-ubyte`, if any."""
    labels, found = re.subn(r"images([-._])idx\d([^/]*?)(\.gz)?$", r"labels\1idx1\2", path)
    return next(filter(files.exists, [labels, labels + ".gz"]), None) if found else None


def read(path: str, name: str, request: Request) -> Iterator[Rows]:
    members = {"image": (path, name)}
    if labels := labels_beside(path):
        members["label"] = labels, labels
    with contextlib.ExitStack() as stack:
        arrays = {}
        for column, (member, where) in members.items():
            stream = stack.enter_context(streams.open_bytes(member))
            if not is_idx((start := stream.read(4)) + bytes(4)):
                raise ValueError(f"{where} does not start as IDX does")
            shape = struct.unpack(f">{start[3]}I", stream.read(4 * start[3]))
            arrays[column] = ArrayStream(stream, np.dtype(_DTYPES[start[2]]), shape, where)
        yield from read_streams(arrays, name)
