"""The features of a new private run. Each fact about a column is declared, or else estimated.

The store's own types and summaries depend on every client, so they are used only in warnings.
"""

import dataclasses
import logging
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from beamfed.data.dataset import Dataset
from beamfed.data.names import fold, listing, parents, require
from beamfed.data.sampling import Population
from beamfed.data.settings import TEXT_KINDS, covering_fields, is_used, label_columns
from beamfed.data.store import Column, Store
from beamfed.errors import InputError
from beamfed.features import estimates
from beamfed.features.by_name import may_choose
from beamfed.features.estimates import Estimate, Estimator
from beamfed.features.fitted import Declared, Features, fit_features
from beamfed.graph.scope import Scope
from beamfed.privacy.ledger import Ledger
from beamfed.privacy.releases import keyed_noise, safe_noise
from beamfed.privacy.sampling import Poisson
from beamfed.privacy.secret import new_key
from beamfed.protos.store_pb2 import ColumnSummary
from beamfed.records.tensors import STRING, Array
from beamfed.workflows.reading import rule_of
from beamfed.workflows.spec import TrainSpec

_SAMPLE = 10_000  # The expected number of clients that the estimates read, at most.
_CELLS_A_READ = 1 << 22
# While the noise is at most this many times the wanted noise, it pays to spread the estimates over
# more passes.
_AMPLE = 3
_USUAL_KEYS = 30  # We assume that JSON has this many columns, since the true number is not public.
_LIKE_DATES = (3e8, 5e9)  # A mean in this range may be in seconds since 1970.
# Without a `task`, these limits decide whether a label of whole numbers holds classes.
_MOST_CLASSES, _LARGEST_CLASS = 20, 64
_log = logging.getLogger(__name__)


class PrivateFeatures:
    """Works out which facts about the columns are not declared, and estimates them with noise."""

    def __init__(self, spec: TrainSpec, store: Store, declared: Declared) -> None:
        self._spec, self._store = spec, store
        columns, self._model = store.columns, getattr(spec.algorithm, "model", None)
        given = _for_json(spec.data, columns) if store.manifest.sparse else spec.data
        self._data = data = covering_fields(given, columns)
        self._rule = rule_of(data, store)
        self._labels = [require(name, columns) for name in label_columns(data)]
        self._kinds = {require(name, columns): kind for name, kind in data.columns.items()}
        self._scales = {require(name, columns): s for name, s in declared.scales.items()}
        self._names = {require(name, columns): s for name, s in declared.categories.items()}
        self._classes = declared.labels
        named = {*self._labels, *self._kinds, *self._scales, *self._names}
        chosen = [require(name, columns) for name in data.features or ()]
        used = [n for n in chosen or columns if is_used(n, data) or n in chosen]
        # In JSON, a column exists as soon as one client has its key. So unless the user names the
        # features, even the set of columns must be estimated.
        is_open = store.manifest.sparse and not chosen
        self._unsure = [columns[n] for n in used if is_open and n not in named]
        known = sorted(named.intersection(used)) if is_open else used
        self._known = [columns[name] for name in dict.fromkeys([*known, *self._labels])]
        self._is_open = is_open

    def wanted_noise(self, population: int) -> float | None:
        """Returns the noise multiplier that suits the estimates, or None if nothing needs one."""
        asked = _USUAL_KEYS if self._is_open else len(self._questions(self._known))
        return estimates.wanted_noise(min(population, _SAMPLE), asked) if asked else None

    def fit(self, population: Population, ledger: Ledger) -> Features:
        """Returns the features, estimated with the noise that the ledger has set aside for them."""
        columns, found = self._known, list[Estimate]()
        if (noise := ledger.estimates_noise) is not None:
            estimator = self._estimator(population, noise, ledger.estimates_delta)
            if self._is_open:
                columns = self._with_common_columns(estimator)
            estimator.fill(found := self._questions(columns))
        self._check(found)
        return self._features(columns, {estimate.column.name: estimate for estimate in found})

    def _estimator(self, population: Population, noise: float, delta: float) -> Estimator:
        spec, store = self._spec, self._store
        assert spec.privacy is not None
        key = new_key(f"estimates/{spec.seed}" if spec.privacy.reproducible else None)
        members = Poisson(_SAMPLE / len(population))(len(population), Scope(secret=lambda: key))
        positions = np.sort(population.positions(np.asarray(members, np.int64)))
        sizes = np.asarray(store.sizes(positions), np.int64)

        def read(names: Sequence[str]) -> Iterator[tuple[Array, Mapping[str, Array]]]:
            width = sum(math.prod(store.columns[name].shape) for name in names)
            parts = np.cumsum(sizes) * width // _CELLS_A_READ
            for some in np.split(positions, np.flatnonzero(np.diff(parts)) + 1):
                clients = store.read(some, names)
                owners = np.repeat(np.arange(len(some)), clients.sizes)
                places = 1 + np.arange(len(owners)) - np.searchsorted(owners, owners)
                if (kept := population.has_rows(places)).any():
                    yield owners[kept], {n: cells[kept] for n, cells in clients.columns.items()}

        add_noise = keyed_noise(key) if spec.privacy.reproducible else safe_noise
        ample = noise <= _AMPLE * (self.wanted_noise(len(population)) or 0)
        return Estimator(read, self._rule, add_noise, noise, delta, ample)

    def _with_common_columns(self, estimator: Estimator) -> list[Column]:
        common = estimator.common_columns(self._unsure)
        if rare := sorted({c.name for c in self._unsure} - {c.name for c in common}):
            _log.warning(
                "Too few clients have %s for a private run to tell that they exist, so they are "
                "left out. To use them, name all the inputs with `features`.",
                listing(rare, 5),
            )
        return sorted([*self._known, *common], key=lambda column: column.name)

    def _questions(self, columns: Sequence[Column]) -> list[Estimate]:
        asked = (self._question(column) for column in columns if not _is_list(column))
        return [] if self._is_lone_text(columns) else [e for e in asked if e]

    def _is_lone_text(self, columns: Sequence[Column]) -> bool:
        """Returns whether a model of characters has just one column, which must then be text."""
        return len(columns) == 1 and getattr(self._model, "reads_characters", False)

    def _question(self, column: Column) -> Estimate | None:
        """Returns what must be estimated about a column, or None if enough is declared."""
        name, kind, task = column.name, self._declared_kind(column.name), self._data.task
        if name in self._scales:
            may_be_date = not kind and _LIKE_DATES[0] < self._scales[name][0] < _LIKE_DATES[1]
            asked = Estimate(column, wants_scale=False, wants_names=False)
            return asked if may_be_date else None
        if name in self._names or kind in ("text", "characters", "id"):
            return None
        if name not in self._labels:
            return Estimate(column, kind, may_be_whole=may_choose(self._model) and not kind)
        if self._classes or task == "multilabel":
            return None
        return Estimate(column, kind, may_be_classes=task != "regression", may_be_whole=True)

    def _declared_kind(self, name: str) -> str:
        return self._kinds.get(name, "category" if name in self._names else "")

    def _check(self, found: Sequence[Estimate]) -> None:
        if odd := [e.column.name for e in found if e.kind == "undeclared"]:
            raise InputError(
                f"Many cells of {listing(odd, 5)} have a decimal comma, or a date whose day and "
                "month could be swapped. A private run cannot infer which: give `decimal=','`, "
                "`date_order='dmy'` or `date_order='mdy'`. If they are lists of numbers, every row "
                f"needs one of the same shape. If they are names, give "
                f"`columns={{{odd[0]!r}: 'category'}}`."
            )
        inputs = (e for e in found if e.column.name not in self._labels or self._is_quantity(e))
        if unclear := [e.column.name for e in inputs if e.wants_scale and not e.is_clear]:
            _log.warning(
                "There are too few clients to estimate %s privately at this epsilon. Declare "
                "numbers with `scales={%r: (MEAN, DEVIATION)}`, and text with "
                "`categories={%r: [A, B]}`.",
                *(listing(unclear, 5), unclear[0], unclear[0]),
            )

    def _is_quantity(self, label: Estimate) -> bool:
        """Returns whether the label is a quantity to regress on, as opposed to a class."""
        if self._data.task or label.kind != "number":
            return self._data.task == "regression" or label.kind == "date"
        if label.is_whole and 2 <= len(label.names) <= _MOST_CLASSES:
            return False
        # Small whole numbers may be classes that are too rare to be found, so the user must say.
        return label.is_clear and (not label.is_whole or label.top > _LARGEST_CLASS)

    def _features(self, columns: Sequence[Column], found: Mapping[str, Estimate]) -> Features:
        kinds, scales, names, taken = dict(self._kinds), dict(self._scales), dict(self._names), {}
        for column in columns:
            name, estimate = column.name, found.get(column.name)
            if _is_list(column):
                taken[name] = column
                continue
            kind = self._declared_kind(name) or self._guessed_kind(name, estimate, columns)
            is_label = name in self._labels
            if estimate and name not in scales:
                if self._is_quantity(estimate) if is_label else kind in ("number", "date"):
                    kind, scales[name] = "date" if kind == "date" else "number", estimate.scale
                elif len(estimate.names) > is_label:
                    names[name] = estimate.names
            if kind in ("text", "characters") or (kind == "category" and not is_label):
                kinds[name] = kind
            taken[name] = _as_kind(column, kind, bool(estimate and estimate.is_whole))
        estimated = frozenset(scales.keys() - self._scales.keys())
        data = dataclasses.replace(
            self._data,
            columns={name: kind for name, kind in kinds.items() if name in taken},
            exclude=tuple(name for name in self._data.exclude if name in taken),
        )
        features = fit_features(
            taken,
            data,
            model=self._model,
            labelled=self._spec.algorithm.labelled,
            has_loss=getattr(self._spec.algorithm, "loss", None) is not None,
            public=False,
            declared=Declared(
                self._classes, _among(scales, taken), _among(names, taken), estimated
            ),
        )
        return dataclasses.replace(features, by_rule=self._rule)

    def _guessed_kind(self, name: str, found: Estimate | None, columns: Sequence[Column]) -> str:
        if name in self._scales:
            return "date" if found and found.kind == "date" else "number"
        if self._is_lone_text(columns):
            return "text"
        if name in self._labels and self._classes:
            return _kind_of_classes(self._classes, self._data.task)
        if found and found.kind:
            return found.kind
        # A user who declares some scales has most likely declared those of all numeric columns, so
        # any other column is text.
        return "category" if self._scales and name not in self._labels else "number"


def _for_json(data: Dataset, columns: Mapping[str, Column]) -> Dataset:
    """Returns the settings with each excluded object's fields excluded too.

    It refuses an object among the `features`, because one client could add a field to the object,
    or put a plain value in its place.
    """
    objects = {fold(parent) for name in columns for parent in parents(name)}
    for name in data.features or ():
        if fold(name) in objects.difference(map(fold, columns)):
            raise InputError(
                f"{name!r} is an object, and a private run does not read its fields' names from "
                f"the data. Name each in `features`, as {name}.FIELD, or leave `features` out."
            )
    left_out = set(map(fold, data.exclude))
    fields = (name for name in columns if left_out.intersection(map(fold, parents(name))))
    return dataclasses.replace(data, exclude=(*data.exclude, *fields))


def _is_list(column: Column) -> bool:
    return bool(column.shape) or column.summary.name_lists


def _among(facts: Mapping[str, Any], columns: Iterable[str]) -> dict[str, Any]:
    return {name: facts[name] for name in columns if name in facts}


def _kind_of_classes(classes: Sequence[str], task: str | None) -> str:
    if task != "multilabel" and {name.lower() for name in classes} == {"false", "true"}:
        return "truth"
    is_plain = (name.removeprefix("-").replace(".", "", 1).isdecimal() for name in classes)
    return "number" if task != "multilabel" and all(is_plain) else "category"


def _as_kind(column: Column, kind: str, is_whole: bool) -> Column:
    """Returns the column as a store would have it if every cell were of this kind."""
    if kind in TEXT_KINDS:
        summary = ColumnSummary(as_written=column.summary.as_written)
        return Column(column.name, STRING, (), False, summary)
    dtype = bool if kind == "truth" else np.int64 if is_whole else np.float64
    return Column(column.name, np.dtype(dtype), (), kind == "date", ColumnSummary())
