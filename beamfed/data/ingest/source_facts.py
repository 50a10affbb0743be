"""The facts about a source that can be found without reading it. See `marks.py`."""

import dataclasses
from collections.abc import Sequence

from beamfed.data.ingest.sources import File, StoredClients
from beamfed.data.marks import Fact, Kind, place_of
from beamfed.data.media.folders import Files
from beamfed.data.rows import Part
from beamfed.records import files


def quick_facts(parts: Sequence[Part]) -> list[dict[Kind, Fact]]:
    place = next((part.path for part in parts if isinstance(part, File)), "")
    return [{fact.kind: fact for fact in own} for own in files.map_requests(place, _facts, parts)]


def stamps_of_files(part: Part) -> list[Fact]:
    """Returns the stamp of each picture or clip in a part. Other parts have none.

    A store remembers these files one by one, since a folder that grows is cut into different parts.
    """
    return [Fact("stamp", stamp) for stamp in part.stamps()] if isinstance(part, Files) else []


def _facts(part: Part) -> list[Fact]:
    if isinstance(part, StoredClients):
        return [place_of(part.store.path, names_client=False)]
    if not isinstance(part, File):
        return []
    # The client and constants that a path implies depend on which other files are given with it, so
    # the stamp leaves them out.
    stamp = dataclasses.replace(part, client=None, constants=()).stamp()
    place = place_of(part.path, names_client=part.client is not None)
    return [Fact("stamp", stamp), Fact("size", str(part.size)), place]
