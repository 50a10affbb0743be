"""Marks, by which a store remembers its sources, so that an append can skip one that it has.

A mark is a digest of one fact about a source, such as its content or its path. No name is stored as
text, since a file's name may be a client's id.
"""

import hashlib
import os
from collections.abc import Iterable
from typing import Literal, NamedTuple, get_args

import numpy as np

from beamfed.data.entries import EntryFile
from beamfed.protos import store_pb2 as pb
from beamfed.records import files
from beamfed.records.tensors import Array

MARK = np.dtype([("key", "<u8"), ("check", "<u4"), ("kind", "<u4")])
# A stamp is quick to get, and changes whenever its file does. Stamps and sizes let an append tell
# most known files from new ones without reading them.
Kind = Literal["content", "stamp", "size", "place"]


class Fact(NamedTuple):
    kind: Kind
    text: str


ANY_SIZE = Fact("size", "any")  # stands for every size, since release 1 recorded no file sizes


def place_of(path: str, names_client: bool) -> Fact:
    """Returns where a source came from: its path, or its folder if its name is a client's id."""
    return Fact("place", os.path.dirname(path) if names_client else path)


def marks_of(facts: Iterable[Fact]) -> Array:
    found = (
        hashlib.sha256(repr(tuple(fact)).encode()).digest()[:12] + _code(fact.kind)
        for fact in facts
    )
    return np.frombuffer(b"".join(found), MARK)


def of_kind(marks: Array, kind: Kind) -> Array:
    chosen: Array = marks[marks["kind"] == get_args(Kind).index(kind)]
    return chosen


def _code(kind: Kind) -> bytes:
    return get_args(Kind).index(kind).to_bytes(4, "little")


def marks_file(folder: str, tier: pb.Tier) -> EntryFile:
    return EntryFile(files.join(folder, f"{tier.name}.marks"), MARK, tier.marks)


def write_first(folder: str, marks: Array, prefix: str = "") -> pb.Tier:
    """Writes the marks of the sources that first build a store.

    The file's name holds a digest of the marks, so racing attempts cannot overwrite each other's.
    """
    distinct = np.unique(marks)
    digest = hashlib.sha256(distinct.tobytes()).hexdigest()[:16]
    tier = pb.Tier(name=f"{prefix}sources-{digest}", marks=len(distinct))
    marks_file(folder, tier).write(distinct)
    return tier
