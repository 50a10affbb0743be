"""Divides a round's clients into groups, and reads each group in blocks.

The groups and blocks depend on the cohort and the plan, and never on the number of workers. So
every sum is added in the same order on every runner.
"""

import functools
import itertools
import operator
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np

from beamfed.data.by_rule import View
from beamfed.data.decoded import RepeatedReader
from beamfed.data.names import fold
from beamfed.data.sampling import Population, Sampler
from beamfed.data.settings import Settings, label_columns
from beamfed.data.store import Store, open_state
from beamfed.errors import InputError
from beamfed.graph.arrays import as_array
from beamfed.graph.scope import Scope
from beamfed.graph.types import SequenceType, StructType, TensorType, Type, shape_fits
from beamfed.records import files
from beamfed.records.tensors import Array, DType
from beamfed.rounds.read_ahead import GROUPS_AHEAD, read_ahead

_MOST_SORTED = 8192
# A large cohort gets more groups, to keep them near this size: a group is summed sequentially.
_CLIENTS_A_GROUP = 256
_READ_BYTES = 1 << 22


class Grouping(NamedTuple):
    """The largest and the usual number of groups that a cohort is divided into."""

    most: int
    usual: int = 32

    def count(self, clients: int) -> int:
        return max(1, min(clients, self.most, max(self.usual, clients // _CLIENTS_A_GROUP)))


@dataclass(frozen=True)
class Block:
    """Some clients with their data: `leaves[k][i]` is leaf k of client i.

    If `stacked` is set, the clients have equal numbers of rows, and each leaf is one array of shape
    [clients, rows, ...].
    """

    ids: Sequence[str]
    leaves: Sequence[Any]
    stacked: bool
    # These two feed Beam's counters, and are known only for clients from a store.
    examples: int = 0
    bytes_read: int = 0


class Cohort(Protocol):
    """The source of a round's clients."""

    @property
    def groups_ahead(self) -> int:
        """How many groups to read ahead, by calling `blocks` before their turn to be computed."""

    def groups(self, scope: Scope, grouping: Grouping) -> list[Any]:
        """Returns at least one group. Each is a small value, since Beam may shuffle it."""

    def blocks(self, group: Any) -> Iterator[Block]: ...


def deal(members: Any, grouping: Grouping) -> list[Any]:
    """Cuts the members into consecutive groups of nearly equal size."""
    count, groups = len(members), grouping.count(len(members))
    bounds = [count * i // groups for i in range(groups + 1)]
    return [members[start:stop] for start, stop in itertools.pairwise(bounds)]


@dataclass(frozen=True)
class ListCohort:
    """Clients given as Python lists, which travel with the job."""

    count: int
    leaves: Sequence[Sequence[Any]]
    groups_ahead = 0

    def groups(self, scope: Scope, grouping: Grouping) -> list[range]:
        return deal(range(self.count), grouping)

    def blocks(self, group: range) -> Iterator[Block]:
        yield Block(
            list(map(str, group)), [leaf[group.start : group.stop] for leaf in self.leaves], False
        )


@dataclass(frozen=True)
class StoreCohort:
    """Clients that are sampled from a store in each round."""

    path: str
    fingerprint: str
    columns: tuple[tuple[str, DType], ...]
    population: Population
    sampler: Sampler
    views: tuple[tuple[str, View], ...] = ()  # for the columns that `data/by_rule.py` converts
    # Part of the key under which a process caches decoded rows, so another run reads the files
    # again.
    reading: str = field(default_factory=lambda: uuid.uuid4().hex, compare=False)

    @classmethod
    def of(
        cls,
        store: Store,
        data: Type,
        population: Population,
        sampler: Sampler,
        offered: Sequence[str] | None = None,
        views: Mapping[str, View] | None = None,
    ) -> "StoreCohort":
        """Returns a cohort that reads the columns named by `data`, the type of a client's rows.

        If the type has no names, it takes the `offered` columns in order, by default all of them.
        """
        own = {store.column(name).name: view for name, view in (views or {}).items()}
        columns = _columns_for(store, data, list(offered or store.columns), own)
        return cls(store.path, store.fingerprint, columns, population, sampler, tuple(own.items()))

    def groups(self, scope: Scope, grouping: Grouping) -> list[Array | range]:
        members, reader = self.sampler(len(self.population), scope), self._reader()
        reader.begin_pass()
        if grouping.usual < len(members) <= _MOST_SORTED:
            # Sorting puts clients of equal size in the same group, where they can be batched.
            members = np.asarray(members, np.int64)
            sizes = reader.sizes(self.population.positions(members))
            members = members[np.argsort(-sizes, kind="stable")]
        return deal(members, grouping)

    @property
    def groups_ahead(self) -> int:
        return GROUPS_AHEAD if files.is_remote(self.path) else 0

    def blocks(self, group: Array | range) -> Iterator[Block]:
        reads = self._reads(group)
        if self._reader().is_decoded:
            # Read now rather than lazily: reading several groups in a row is quicker than
            # alternating between reading and computing.
            return iter([block for blocks in reads for block in blocks])
        return itertools.chain.from_iterable(read_ahead(reads) if self.groups_ahead else reads)

    def _reads(self, group: Array | range) -> Iterator[Iterable[Block]]:
        """Yields the group's blocks, a few megabytes at a time."""
        reader = self._reader()
        positions = self.population.positions(np.asarray(group, np.int64))
        by_size = sorted(zip(reader.sizes(positions).tolist(), positions.tolist(), strict=True))
        row_bytes = max(1, reader.stored_bytes // max(reader.store.examples, 1))

        def read(parts: list[tuple[Array, int]], length: int) -> Iterable[Block]:
            blocks = files.map_requests(self.path, lambda part: self._block(reader, *part), parts)
            # A client that exceeds the limit by itself is not read ahead, to bound memory.
            return list(blocks) if self.groups_ahead and length <= _READ_BYTES else blocks

        parts, length = list[tuple[Array, int]](), 0
        for size, pairs in itertools.groupby(by_size, operator.itemgetter(0)):
            alike = [position for _, position in pairs]
            step = max(1, _READ_BYTES // max(size * row_bytes, 1))
            for start in range(0, len(alike), step):
                clients = np.array(alike[start : start + step])
                more = len(clients) * size * row_bytes
                if parts and length + more > _READ_BYTES:
                    yield read(parts, length)
                    parts, length = [], 0
                parts.append((clients, size))
                length += more
        yield read(parts, length)

    def _block(self, reader: RepeatedReader, positions: Array, size: int) -> Block:
        clients = reader.read(positions)
        kept, leaves, views = self.population.kept_rows(size), [], dict(self.views)
        for name, dtype in self.columns:
            rows = views[name](clients.columns[name]) if name in views else clients.columns[name]
            rows = rows if rows.dtype in (dtype, object) else as_array(rows, dtype)
            rows = rows.reshape(len(clients.ids), size, *rows.shape[1:])
            leaves.append(rows if kept is None else rows[:, kept])
        examples = len(clients.ids) * (leaves[0].shape[1] if leaves else size)
        return Block(clients.ids, leaves, True, examples, clients.stored_bytes)

    def _reader(self) -> RepeatedReader:
        names = tuple(name for name, _ in self.columns)
        return _reader_of(self.path, self.fingerprint, names, self.reading)


def offered_columns(data: Settings, store: Store) -> list[str]:
    """Returns the columns that a computation may read: the features (by default all) and label."""
    if data.features:
        named = [*data.features, *label_columns(data)]
        return list(dict.fromkeys(store.column(name).name for name in named))
    excluded = set(map(fold, data.exclude))
    return [name for name in store.columns if fold(name) not in excluded]


def data_type(store: Store, names: Sequence[str] | None = None) -> SequenceType:
    """Returns the type of one client's rows: a sequence of dicts with these columns, or all."""
    columns = map(store.column, store.columns if names is None else names)
    return SequenceType({column.name: TensorType(column.dtype, column.shape) for column in columns})


_open_store = functools.lru_cache(maxsize=8)(open_state)


@functools.lru_cache(maxsize=3)  # a run's cohorts for training, validation and testing
def _reader_of(path: str, fingerprint: str, names: tuple[str, ...], _: str) -> RepeatedReader:
    return RepeatedReader(_open_store(path, fingerprint), names)


def _columns_for(
    store: Store, data: Type, offered: list[str], views: Mapping[str, View]
) -> tuple[tuple[str, DType], ...]:
    """Returns the name of each column that the type `data` takes, and the dtype that it wants."""

    def mismatch() -> str:
        found = data_type(store, offered)
        return f"The computation takes {data} at each client, and the data is {found}."

    if not isinstance(data, SequenceType):
        raise InputError(mismatch())
    fields: Sequence[tuple[str | None, Type]]
    fields = data.element.fields if isinstance(data.element, StructType) else [(None, data.element)]
    if any(name is None for name, _ in fields):
        if len(fields) != len(offered):
            raise InputError(
                f"{mismatch()} Name the columns, as in bf.SequenceType({{'x': np.float32}})."
            )
        fields = [(name, t) for name, (_, t) in zip(offered, fields, strict=True)]
    columns = []
    for name, wanted in fields:
        column = store.column(str(name))
        dtype = views[column.name].dtype if column.name in views else column.dtype
        if not (
            isinstance(wanted, TensorType)
            and shape_fits(wanted.shape, column.shape)
            and (wanted.dtype == dtype or dtype.kind + wanted.dtype.kind in _CONVERSIONS)
        ):
            found = TensorType(dtype, column.shape)
            raise InputError(
                f"The computation takes {wanted} for the column '{name}', which is {found}."
            )
        columns.append((column.name, wanted.dtype))
    return tuple(columns)


# The allowed conversions, as pairs of NumPy's kinds: a boolean or an integer to any number, and a
# float to a float.
_CONVERSIONS = {source + target for source in "biu" for target in "iuf"} | {"ff"}
