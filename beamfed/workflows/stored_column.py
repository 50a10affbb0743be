"""A store's column as the source of a statistic, with one pipeline for each pass."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from beamfed.analytics import columns
from beamfed.data import origin
from beamfed.data.by_rule import Kind, Rule, View
from beamfed.data.sampling import Everyone, Population
from beamfed.data.settings import client_columns
from beamfed.data.store import Column, Store
from beamfed.federated import values
from beamfed.federated.computation import federated_computation
from beamfed.federated.placed import federated_map, federated_zip
from beamfed.graph import ops
from beamfed.graph.types import SequenceType, TensorType, type_at_clients
from beamfed.records.tensors import STRING, DType
from beamfed.rounds import jobs
from beamfed.rounds.cohorts import StoreCohort
from beamfed.rounds.stages import Compute
from beamfed.runners import Runner


def naming_columns(store: Store) -> tuple[str, ...]:
    """Returns the columns that the store's client ids were made of."""
    saved = origin.saved_settings(store)
    return () if saved.get("split_into") else client_columns(saved.get("client"))


@dataclass(frozen=True, kw_only=True)
class StoredColumn:
    """One column of a store, over which statistics are computed.

    If `column` is None, each row has the value 1. A column that the store lacks is one that the
    clients' ids were made of, so its cells are taken from the ids.
    """

    store: Store
    column: Column | None
    by: Column | None
    words: bool
    runner: Runner
    compute: Compute
    rule: Rule | None = None  # A private answer reads each cell by this rule.
    kind: Kind = "name"
    declared_form: int | None = None

    @property
    def clients(self) -> int:
        return self.store.clients

    @property
    def dtype(self) -> DType:
        if self.column is None:
            return np.dtype(np.int8)
        view = self._views.get(self.column.name)
        return view.dtype if view else self.column.dtype

    def read_as(self, kind: Kind) -> "StoredColumn":
        return dataclasses.replace(self, kind=kind)

    def ask(self, statistic: Callable[[Any], Any]) -> Any:
        return self._run(lambda data: statistic(self._values(data)))

    def ask_by_group(self, statistic: Callable[[Any], Any]) -> Any:
        def compute(data: Any) -> Any:
            own = self._values(data)
            keys = self._cells(self.by, data) if self.by else federated_map(_one_group, own)
            return statistic(federated_zip(tuple(federated_map(ops.ravel, x) for x in (keys, own))))

        return self._run(compute)

    @property
    def _views(self) -> Mapping[str, View]:
        views = {}
        if (own := self.column) and self.rule and (not own.shape or self.kind == "form"):
            views[own.name] = View.of(own, self.kind, self.rule)
        if self.by and (self.rule or self.by.dtype != STRING):
            views[self.by.name] = View.of(self.by, "name", self.rule or Rule())
        return {name: view for name, view in views.items() if name in self.store.columns}

    def _values(self, data: Any) -> Any:
        if self.column is None:
            return federated_map(lambda x: ops.ones([x.count()], self.dtype), data)
        found = self._cells(self.column, data)
        return columns.words(found) if self.words else found

    def _cells(self, column: Column, data: Any) -> Any:
        if column.name in self.store.columns:
            return data[column.name]
        naming = naming_columns(self.store)
        return columns.client_cells(data, naming.index(column.name), len(naming))

    def _run(self, compute: Callable[[Any], Any]) -> Any:
        store, views = self.store, self._views
        read = [c for c in (self.column, self.by) if c and c.name in store.columns]
        read = read or [min(store.columns.values(), key=lambda column: math.prod(column.shape))]
        rows = SequenceType({c.name: TensorType(views.get(c.name, c).dtype, c.shape) for c in read})
        comp = federated_computation(compute, type_at_clients(rows))
        cohort = StoreCohort.of(store, rows, Population.of(self.clients), Everyone(), views=views)
        leaves = jobs.invoke(comp, [], cohort, self.runner, self.compute)
        return values.from_leaves(comp.type_signature.result, iter(leaves))


def _one_group(values: Any) -> Any:
    return ops.broadcast_to(np.array("all", object), [ops.size(ops.ravel(values))])
