"""Finds out which sources a store has already taken in."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from beamfed.data import marks, origin
from beamfed.data.ingest.source_facts import quick_facts, stamps_of_files
from beamfed.data.marks import ANY_SIZE, Fact
from beamfed.data.media.folders import Files
from beamfed.data.rows import Part
from beamfed.data.store import Store
from beamfed.errors import InputError
from beamfed.records import files
from beamfed.records.tensors import Array


class Sorted(NamedTuple):
    new: list[Part]
    passed_over: list[str]
    changed: list[str]  # the new sources that come from a path which the store has read before


def sort_out(store: Store, parts: Sequence[Part], is_thorough: bool) -> Sorted:
    """Sorts the parts into those that are new to the store and those that it already has.

    A file is read only if it may be one that the store has, or a copy of another of these parts.
    With `is_thorough`, every file whose stamp is unknown is read.
    """
    if media := [part for part in parts if isinstance(part, Files)]:
        return _sort_out_media(store, media)
    facts = quick_facts(parts)
    known = _known(store, [ANY_SIZE, *(fact for own in facts for fact in own.values())])
    sizes = Counter(own.get("size") for own in facts)
    found, digests = Sorted([], [], []), dict[int, Fact]()
    for number, (part, own) in enumerate(zip(parts, facts, strict=True)):
        size = own.get("size")
        is_alike = size is None or sizes[size] > 1 or known & {ANY_SIZE, *own.values()}
        if own.get("stamp") not in known and (is_alike or is_thorough):
            digests[number] = Fact("content", part.digest())
    known |= _known(store, list(digests.values()))
    for number, (part, own) in enumerate(zip(parts, facts, strict=True)):
        if own.get("stamp") in known or digests.get(number) in known:
            found.passed_over.append(part.name)
            continue
        found.new.append(part)
        if number in digests:
            known.add(digests[number])
        if own.get("place") in known:
            found.changed.append(part.name)
    return found


def _sort_out_media(store: Store, parts: Sequence[Files]) -> Sorted:
    """Sorts pictures or clips file by file, since one part may hold both new and known files."""
    found = Sorted([], [], [])
    for part in parts:
        new = part.only(~holds(store, marks.marks_of(stamps_of_files(part))))
        if new is not None:
            new = new.only(~holds(store, marks.marks_of(Fact("content", d) for d in new.digests())))
        if new is not None:
            found.new.append(new)
        kept = set(new.files if new else ())
        found.passed_over.extend(file.name for file in part.files if file not in kept)
    return found


def _known(store: Store, facts: Sequence[Fact]) -> set[Fact]:
    return {f for f, has in zip(facts, holds(store, marks.marks_of(facts)), strict=True) if has}


def holds(store: Store, wanted: Array) -> Array:
    """Returns whether the store has each of these marks."""
    manifest = store.manifest
    if manifest.first_sources.name:
        listed = [
            marks.marks_file(store.path, t) for t in (manifest.first_sources, *manifest.tiers)
        ]
        found = list(files.map_requests(store.path, lambda f: f.search(wanted["key"]), listed))
    elif (old := of_release_1(store)) is not None:
        found = [old]
    else:
        raise InputError(
            f"{store.path} is from release 1, which recorded only some of its many files, so an "
            "append could repeat one. Partition all of the files into a new store, and append to "
            "that."
        )
    as_bytes = f"S{marks.MARK.itemsize}"
    return np.isin(wanted.view(as_bytes), np.concatenate(found).view(as_bytes))


def of_release_1(store: Store) -> Array | None:
    """Makes marks for a store of release 1, from the sources that its manifest lists.

    Returns None if the manifest does not list all of the store's sources.
    """
    listed, count = origin.saved_sources(store.manifest)
    if not listed or len(listed) < count:
        return None
    per_file = bool(origin.saved_settings(store).get("client_per_file"))
    facts = [ANY_SIZE]
    for name, digest in listed:
        facts += [Fact("content", digest), marks.place_of(files.absolute(name), per_file)]
    return marks.marks_of(facts)
