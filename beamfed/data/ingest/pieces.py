"""Moves typed rows from chunks to shards, as pieces of scratch files.

If every chunk were cut into a piece for every shard, the number of reads would grow as chunks times
shards. So when there are many shards, a chunk is cut into only a few pieces, each for a run of
consecutive shards. A relay is a step that joins the pieces which neighbouring chunks have for one
run, and cuts them finer. Rows keep their order throughout.
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from beamfed.data.ingest.attempts import Attempt
from beamfed.data.store import Column
from beamfed.records import files, tfrecord
from beamfed.records.tensors import STRING, Array

MOST_PIECES = 16  # of one file, unless the pipeline has too few relays for so many shards


class Route(NamedTuple):
    fan: int  # into how many pieces a file is cut
    relays: int  # how many relays the pieces have yet to pass through
    joined: int  # how many pieces the next relay joins, to get about one shard's bytes


class Piece(NamedTuple):
    position: int  # of its file, among those that have rows for the same shards
    file: str
    offset: int
    length: int
    run: int  # which run of shards its rows are for; after the last relay, which shard
    route: Route

    @property
    def address(self) -> tuple[int, int]:
        """A key that is equal for the pieces that one task of the next step reads."""
        return self.run, self.position // self.route.joined if self.route.relays else 0


def route_to(shards: int, chunks: int, most_relays: int) -> Route:
    relays = next((n for n in range(most_relays) if MOST_PIECES ** (n + 1) >= shards), most_relays)
    fan = int(shards ** (1 / (relays + 1)))
    if fan ** (relays + 1) < shards:
        fan += 1
    return Route(fan, relays, max(1, round(fan * chunks / shards)))


def cut(
    attempt: Attempt,
    file: str,
    position: int,
    route: Route,
    homes: Array,
    clients: pa.Array,
    values: Mapping[str, Array | pa.Array],
) -> list[Piece]:
    """Writes rows to one file, in pieces. `homes` has the number of each row's shard."""
    runs = homes // route.fan**route.relays
    if route.relays:
        clients = pa.StructArray.from_arrays([clients, pa.array(homes)], ["id", "home"])
    order = np.argsort(runs, kind="stable")
    pieces, offset = [], 0
    with files.open_atomic(attempt.scratch(file)) as stream:
        for rows in np.split(order, np.flatnonzero(np.diff(runs[order])) + 1):
            taken = {name: _to_arrow(column, rows) for name, column in values.items()}
            frame = tfrecord.frame(pack(clients.take(rows), taken))
            stream.writelines(frame)
            length = sum(map(len, frame))
            pieces.append(Piece(position, file, offset, length, int(runs[rows[0]]), route))
            offset += length
    return pieces


def relay(attempt: Attempt, pieces: list[Piece]) -> list[Piece]:
    """Joins the pieces of one address, and cuts them finer."""
    (run, position), route = pieces[0].address, pieces[0].route
    blocks = list(_blocks(attempt, pieces))
    clients, homes = (join(ids.field(name) for ids, _ in blocks) for name in ("id", "home"))
    values = {name: join(block.pop(name) for _, block in blocks) for name in list(blocks[0][1])}
    file = f"{route.relays}-{run}-{position}.relayed"
    onward = Route(route.fan, route.relays - 1, route.fan)
    return cut(attempt, file, position, onward, homes.to_numpy(), clients, values)


def read(
    attempt: Attempt, pieces: Iterable[Piece], columns: Mapping[str, Column]
) -> tuple[pa.Array, dict[str, Array | pa.Array]]:
    """Reads the rows of one shard, and returns their clients and their columns."""
    blocks = list(_blocks(attempt, pieces))
    return join(ids for ids, _ in blocks), {
        name: join(_from_arrow(block[name], column) for _, block in blocks)
        for name, column in columns.items()
    }


def _blocks(
    attempt: Attempt, pieces: Iterable[Piece]
) -> Iterator[tuple[pa.Array, dict[str, pa.Array]]]:
    def fetch(piece: Piece) -> list[tuple[pa.Array, dict[str, pa.Array]]]:
        with files.open_ranges(path := attempt.scratch(piece.file)) as read_range:
            content = read_range(piece.length, piece.offset)
        return list(map(unpack, tfrecord.split_records(content, path, piece.offset)))

    in_order = sorted(set(pieces))  # a runner may deliver one twice
    return itertools.chain.from_iterable(files.map_requests(attempt.folder, fetch, in_order))


def pack(clients: pa.Array, columns: Mapping[str, pa.Array]) -> bytes:
    batch = pa.record_batch([clients, *columns.values()], ["", *columns])
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, batch.schema) as writer:
        writer.write_batch(batch)
    return bytes(sink.getvalue())


def unpack(payload: bytes) -> tuple[pa.Array, dict[str, pa.Array]]:
    batch = pa.ipc.open_stream(payload).read_next_batch()
    return batch.column(0), dict(zip(batch.schema.names[1:], batch.columns[1:], strict=True))


def join(blocks: Iterable[Any]) -> Any:
    """Concatenates NumPy or Arrow arrays. Text becomes `large_string`, so it may pass 2 GiB."""
    found = list(blocks)
    if isinstance(found[0], np.ndarray):
        return np.concatenate(found) if len(found) > 1 else found[0]
    return pa.concat_arrays([b.cast(pa.large_string()) if b.type == "string" else b for b in found])


def _to_arrow(values: Array | pa.Array, rows: Array) -> pa.Array:
    """Takes these rows as an Arrow array. Numbers of any type and shape become plain bytes."""
    if not isinstance(values, np.ndarray):
        return values.take(rows)
    taken = np.ascontiguousarray(values[rows])
    kind = pa.binary(taken.nbytes // len(rows))
    return pa.Array.from_buffers(kind, len(rows), [None, pa.py_buffer(taken)])


def _from_arrow(values: pa.Array, column: Column) -> Array | pa.Array:
    if column.dtype == STRING:
        return values
    count = len(values) * math.prod(column.shape)
    return np.frombuffer(values.buffers()[1], column.dtype, count).reshape(-1, *column.shape)
