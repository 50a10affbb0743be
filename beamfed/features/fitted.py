"""`Features`, which turns a store's columns into a model's input and target."""

import dataclasses
import functools
import itertools
import json
import math
import typing
from collections import Counter
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from beamfed.data.by_rule import Rule
from beamfed.data.media import preparation
from beamfed.data.names import listing, require
from beamfed.data.settings import Settings, client_setting, covering_fields, label_columns
from beamfed.data.store import Column
from beamfed.errors import InputError, check_format_version
from beamfed.features import objective_choice
from beamfed.features.by_name import chosen_by, may_choose
from beamfed.features.encoding_choice import EncodingChooser, as_image, offered
from beamfed.features.encodings import Category, Encoding, HashedCategory, Number, Padded
from beamfed.features.guessing import Declared, KnownColumns
from beamfed.features.integers import Ids, Integers, real_steps
from beamfed.features.multilabel import MultiLabel
from beamfed.features.objective import OBJECTIVES, Objective
from beamfed.features.objectives import NextCharacter
from beamfed.features.packs import CategoryPack, NumberPack, Pack, category_packs
from beamfed.features.unlabelled import Unlabelled
from beamfed.graph import ops, tracing
from beamfed.graph.core import Value
from beamfed.graph.ops.loops import Rows
from beamfed.graph.types import SequenceType, StructType, TensorType, Type, tensor_within
from beamfed.protos.store_pb2 import ColumnSummary
from beamfed.records.tensors import STRING

__all__ = ["Declared", "Features", "fit_features"]

FORMAT_VERSION = 1
_ENCODINGS = {part.kind: part for part in typing.get_args(Encoding)}
# With more columns than this, `describe` gives one line to similar neighbours.
_MOST_DESCRIBED = 30
_MOST_LINES = 100
_PLURALS = {
    Number.kind: "numbers, standardized",
    Category.kind: "categories, one-hot",
    HashedCategory.kind: "categories, hashed",
}


@dataclass(frozen=True)
class Features:
    """The encoding of each input column, and the objective.

    A run saves its features, and applies them in the same way in training, evaluation and
    prediction. A pack is a set of similar columns that are encoded together as one matrix (see
    `packs.py`).
    """

    encodings: tuple[Encoding, ...]
    objective: Objective | None
    as_written: tuple[str, ...] = ()  # text columns that keep their spaces and words like NA
    client: str | tuple[str, ...] | None = None  # how the training files named their clients
    client_per_file: bool = False
    by_name: tuple[str, ...] = ()  # the inputs of a model that takes them by name
    # For each column of pictures or sound, its name and how it was prepared, as JSON.
    preparations: tuple[tuple[str, str], ...] = ()
    by_rule: Rule | None = None  # how a private run reads each cell by itself; see `views.py`

    @property
    def columns(self) -> list[str]:
        """The names of all the columns that training reads from the store."""
        return list(self._cell_types)

    @functools.cached_property
    def data_type(self) -> SequenceType:
        """The type of one client's rows.

        Numbers are floats, because later data may have missing values.
        """
        return SequenceType(self._cell_types)

    @functools.cached_property
    def like(self) -> dict[str, Column]:
        """Columns that make `Dataset.partition` read other data as it read the training data."""
        id_lists = (e.column for e in self.encodings if isinstance(e, Ids) and e.padded)
        as_written = {*self.as_written, *id_lists}
        label = self.objective
        names = label.column if isinstance(label, MultiLabel) and label.known_labels else None
        dates = {part.column for part in self._parts if getattr(part, "date", False)}
        padded = {e.column for e in self.encodings if _is_padded(e)}
        prepared = dict(self.preparations)
        return {
            name: Column(
                name,
                cell.dtype,
                tuple(d or 0 for d in cell.dims),
                name in dates,
                ColumnSummary(
                    as_written=name in as_written, padded=name in padded, name_lists=name == names
                ),
                prepared.get(name, ""),
            )
            for name, cell in self._cell_types.items()
        }

    @functools.cached_property
    def keeps_apart(self) -> bool:
        """Whether `x` is a dict of columns, which `learning/feeding.py` then gives to the model."""
        apart = Ids | Integers | Padded
        return bool(self.by_name) or any(isinstance(e, apart) for e in self.encodings)

    @property
    def batch_type(self) -> StructType:
        """The type of the batch that `packed` returns."""
        columns = {n: TensorType(t.dtype, (None, *t.dims)) for n, t in self._cell_types.items()}
        packed = self._with_packs(columns, lambda t: TensorType(t[0].dtype, (None, len(t))))
        return StructType(packed, dict)

    @property
    def input_type(self) -> StructType:
        """The type of the dict that `inputs` returns."""

        def of_one_column(matrix: Type) -> TensorType:
            return TensorType(tensor_within(matrix).dtype, (None,))

        prepared = tracing.trace(self._prepared, self.batch_type).result
        assert isinstance(prepared, StructType)
        types = {str(name): kind for name, kind in prepared.fields}
        for name, pack in self._category_packs.items():
            types |= dict.fromkeys(_columns_of(pack), of_one_column(types[name]))
        return StructType({name: types[name] for name in self._input_names}, dict)

    def inputs(self, rows: Mapping[str, Value]) -> dict[str, Value]:
        """Returns the numeric inputs of an exported model, from a batch of raw columns."""
        found = self._prepared(self.packed(rows))
        for name, pack in self._category_packs.items():
            found |= {column: found[name][:, at] for at, column in enumerate(_columns_of(pack))}
        return {name: found[name] for name in self._input_names}

    def encode(self, inputs: Mapping[str, Value]) -> Value:
        """Returns the model's `x`, from the result of `inputs`. An exported model includes this."""
        matrices = {
            name: _side_by_side([inputs[column] for column in _columns_of(pack)])
            for name, pack in self._category_packs.items()
        }
        return self._encoded({**inputs, **matrices})

    def x(self, rows: Mapping[str, Value]) -> Value:
        """Returns the same as `encode(inputs(rows))`, without splitting the packs in between."""
        return self._encoded(self._prepared(self.packed(rows)))

    def packed(self, rows: Mapping[str, Value]) -> Mapping[str, Value]:
        """Returns the batch with each pack's columns joined into one matrix.

        `inputs` and `x` take a batch whether or not it is packed.
        """
        return self._with_packs(rows, _stacked)

    def packed_rows(self, rows: Rows) -> Rows:
        """Packs a client's rows, so that shuffling and batching need no op for each column."""
        if not self._packs:
            return rows
        return Rows.zip(self._with_packs(rows.columns(), Rows.side_by_side))

    def for_training_on(self, columns: Mapping[str, Column]) -> "Features":
        """Returns these features with the class sizes of other data, to train further on it.

        It raises an error if that data has classes that the model has no outputs for.
        """
        if self.objective is None:
            return self
        own = {name: columns[require(name, columns)] for name in self.objective.reads}
        for label in self.objective.by_label:
            known = label.known_labels
            if known and (new := sorted(set(own[label.column].summary.values) - set(known))):
                raise InputError(
                    f"The label {label.column!r} has classes that the earlier run did not: "
                    f"{listing(new, 5)}. Start a new run, or leave those rows out."
                )
        return dataclasses.replace(self, objective=self.objective.with_counts(own))

    def describe(self) -> list[tuple[str, str]]:
        """Returns a (column, description) pair for each column and label, for printing.

        In a wide table, neighbouring columns of one kind share a pair.
        """
        if len(self.encodings) <= _MOST_DESCRIBED:
            made = {name: f"{preparation.describe(text)}: " for name, text in self.preparations}
            lines = [(e.column, made.get(e.column, "") + self._describe(e)) for e in self.encodings]
        else:
            lines = _described_in_spans(self.encodings)
        labels = self.objective.by_label if self.objective else ()
        return lines + [(label.column, label.describe()) for label in labels]

    def _describe(self, part: Encoding) -> str:
        # A private run compresses the tails because its estimate is rough. It has not seen that
        # they are heavy, so the description must not say so.
        if self.by_rule and isinstance(part, Number) and part.heavy_tailed:
            return f"{dataclasses.replace(part, heavy_tailed=False).describe()}, roughly"
        return part.describe()

    def to_json(self) -> dict[str, Any]:
        prepared = {name: json.loads(text) for name, text in self.preparations}
        return {
            "format_version": FORMAT_VERSION,
            "columns": list(map(_to_json, self.encodings)),
            "label": self.objective and _to_json(self.objective),
            "as_written": list(self.as_written),
            "client": self.client,
            "client_per_file": self.client_per_file,
            "by_name": list(self.by_name),
            **({"preparations": prepared} if prepared else {}),
            **({"by_rule": dataclasses.asdict(self.by_rule)} if self.by_rule else {}),
        }

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> "Features":
        try:
            check_format_version("The list of features", saved["format_version"], FORMAT_VERSION)
            label = saved["label"] and _from_json(saved["label"])
            encodings, as_written = map(_from_json, saved["columns"]), saved["as_written"]
            clients = client_setting(saved["client"]), saved["client_per_file"]
            by_name = tuple(saved.get("by_name", ()))
            prepared = tuple((n, json.dumps(p)) for n, p in saved.get("preparations", {}).items())
            rule = Rule(**saved["by_rule"]) if "by_rule" in saved else None
            parts = tuple(encodings), label, tuple(as_written)
            return cls(*parts, *clients, by_name, prepared, rule)
        except (AttributeError, KeyError, TypeError):
            raise InputError(
                "The list of features saved with the model is damaged. Export the model again."
            ) from None

    @property
    def _parts(self) -> list[Encoding | Objective]:
        return [*self.encodings, *(self.objective.by_label if self.objective else ())]

    @functools.cached_property
    def _cell_types(self) -> dict[str, TensorType]:
        inputs = {e.column: e.type for e in self.encodings}
        return inputs | (self.objective.reads if self.objective else {})

    @functools.cached_property
    def _masks(self) -> dict[str, str]:
        """The name of each mask's column, by the name of the mask."""
        return {mask: e.column for e in self.encodings if (mask := getattr(e, "mask", ""))}

    @functools.cached_property
    def _packs(self) -> dict[str, Pack]:
        """The packs, each under a name that no column has."""
        numbers = [e for e in self.encodings if isinstance(e, Number)]
        packs: dict[str, Pack] = {"numbers": NumberPack(numbers)} if numbers else {}
        if not self.by_name:
            packs |= {f"categories {i}": p for i, p in enumerate(category_packs(self.encodings))}
        taken = set(self.columns)
        return {_unused_name(taken, name): pack for name, pack in packs.items()}

    @property
    def _category_packs(self) -> dict[str, CategoryPack]:
        return {name: p for name, p in self._packs.items() if isinstance(p, CategoryPack)}

    @functools.cached_property
    def _packed_columns(self) -> set[str]:
        return {column for pack in self._packs.values() for column in _columns_of(pack)}

    @functools.cached_property
    def _encoders(self) -> dict[str, Any]:
        """The packs, and the encodings of the columns that are in no pack, by name."""
        if self.objective and self.objective.makes_input:
            return {self.objective.column: self.objective}
        alone = (e for e in self.encodings if e.column not in self._packed_columns)
        return self._packs | {e.column: e for e in alone}

    @functools.cached_property
    def _input_names(self) -> list[str]:
        if self.objective and self.objective.makes_input:
            return [self.objective.column]
        numbers = (name for name, pack in self._packs.items() if isinstance(pack, NumberPack))
        others = (e.column for e in self.encodings if not isinstance(e, Number))
        return [*numbers, *others, *self._masks]

    def _with_packs(
        self, columns: Mapping[str, Any], join: Callable[[list[Any]], Any]
    ) -> Mapping[str, Any]:
        if all(name in columns for name in self._packs):
            return columns
        packs = {n: join([columns[c] for c in _columns_of(p)]) for n, p in self._packs.items()}
        return packs | {n: columns[n] for n in columns if n not in self._packed_columns}

    def _prepared(self, packed: Mapping[str, Value]) -> dict[str, Value]:
        found = {name: encoder.prepare(packed[name]) for name, encoder in self._encoders.items()}
        return found | {mask: real_steps(packed[name]) for mask, name in self._masks.items()}

    def _encoded(self, prepared: Mapping[str, Value]) -> Value:
        parts = {name: encoder.encode(prepared[name]) for name, encoder in self._encoders.items()}
        if self.keeps_apart:
            return self._apart(parts) | {mask: prepared[mask] for mask in self._masks}
        if len(parts) == 1 and not self._category_packs:
            return parts.popitem()[1]
        parts = {name: ops.reshape(x, (None, -1)) for name, x in parts.items()}
        x = ops.concatenate(list(parts.values()), 1)
        return self._in_input_order(x, parts) if self._category_packs else x

    def _apart(self, parts: dict[str, Value]) -> dict[str, Value]:
        """Splits each pack into its columns, if the model takes its columns by name."""
        if not self.by_name:
            return parts
        for name, pack in self._packs.items():
            matrix = parts.pop(name)
            parts |= {column: matrix[:, at] for at, column in enumerate(_columns_of(pack))}
        return parts

    def _in_input_order(self, x: Value, parts: Mapping[str, Value]) -> Value:
        """Moves the entries of each packed category to that column's place among the inputs."""
        place = {name: at for at, name in enumerate(self._input_names)}
        packs, places = self._category_packs, []
        for name, part in parts.items():
            inputs = _columns_of(packs[name]) if name in packs else [name]
            places.append(np.repeat([place[n] for n in inputs], part.shape[1] // len(inputs)))
        order = np.argsort(np.concatenate(places), kind="stable").astype(np.int32)
        return x if (np.diff(order) > 0).all() else ops.take(x, order, 1)


def _described_in_spans(encodings: Sequence[Encoding]) -> list[tuple[str, str]]:
    lines, described = list[tuple[str, str]](), 0
    for kind, span_of_kind in itertools.groupby(encodings, lambda e: e.kind):
        alike = list(span_of_kind)
        if kind in _PLURALS and len(alike) > 3:
            span = f"{alike[0].column} to {alike[-1].column}"
            lines.append((span, f"{len(alike):,} {_PLURALS[kind]}"))
        else:
            lines += [(e.column, e.describe()) for e in alike]
        described += len(alike)
        if len(lines) >= _MOST_LINES and (rest := encodings[described:]):
            kinds = Counter(e.kind for e in rest)
            counts = ", ".join(f"{count:,} {kind}" for kind, count in kinds.items())
            return [*lines, (f"{rest[0].column} to {rest[-1].column}", f"by kind: {counts}")]
    return lines


def _is_padded(encoding: Encoding) -> bool:
    return isinstance(encoding, Padded) or getattr(encoding, "padded", False)


def _columns_of(pack: Pack) -> list[str]:
    return [member.column for member in pack.members]


def _unused_name(taken: Container[str], name: str) -> str:
    while name in taken:
        name += "_"
    return name


def _stacked(columns: list[Value]) -> Value:
    # We stack arrays with NumPy, because the op would check the type of each column.
    return (np.stack if isinstance(columns[0], np.ndarray) else ops.stack)(columns, 1)


def _side_by_side(columns: list[Value]) -> Value:
    """Joins columns into a matrix. Unlike `ops.stack`, this needs no op for each column."""
    return ops.transpose(ops.reshape(ops.concatenate(columns), (len(columns), -1)))


def fit_features(
    columns: Mapping[str, Column],
    data: Settings,
    *,
    model: Any = None,
    labelled: bool = True,
    public: bool = True,
    declared: Declared | None = None,
    has_loss: bool = False,
) -> Features:
    """Decides how the columns become a model's input and target.

    Args:
      columns: The store's columns, with their summaries.
      data: The user's settings for the data, such as the label and the task.
      model: The model, whose attributes can ask for other encodings. If `reads_characters` is true,
        it takes text as characters, and it predicts the next character when the label is such text
        or there is no label. If `reads_images` is true, it takes a lone flat array of a square
        length as an image. Arrays are scaled only if `wants_scaled_arrays` is true, because other
        models may expect raw pixels or token ids. `by_name.py` says how a model takes its columns
        by name.
      labelled: If false, as for k-means, there is no objective, and any label column is only left
        out of the input.
      public: If false, the columns' statistics are not used, so `declared` must give all that is
        needed.
      declared: The classes, scales and categories that the user gave.
      has_loss: Whether the user gives the loss, in which case the data needs no label.
    """
    data = covering_fields(data, columns)
    scales_arrays = labelled and (model is None or getattr(model, "wants_scaled_arrays", False))
    known = KnownColumns(columns, data, public, declared or Declared(), scales_arrays)
    reads_characters = getattr(model, "reads_characters", False)
    labels = list(dict.fromkeys(require(name, columns) for name in label_columns(data)))
    names = [require(name, columns) for name in dict.fromkeys(data.features or columns)]
    left_out = {*labels, *data.exclude}
    names = [name for name in names if name not in left_out]
    objective: Objective | None = None
    predicts = labelled and data.task != "unlabelled"
    if labelled and data.task == "next-token":
        objective, names = objective_choice.next_token(known, names, model)
    elif (
        predicts
        and len(labels) == 1
        and _is_text_to_predict(known, columns[labels[0]], reads_characters, data.task)
    ):
        objective, names = NextCharacter(labels[0]), []
    elif predicts and not labels and (reads_characters or "characters" in data.columns.values()):
        objective, names = objective_choice.next_character(known, names), []
    elif predicts and not labels and (data.task or not has_loss):
        raise InputError(
            f"Name the column to predict with `label`. The columns are: {listing(columns)}."
        )
    elif not names:
        raise InputError(
            f"No column is left for the model's input. The columns are: {listing(columns)}."
        )
    elif predicts and labels:
        objective = objective_choice.for_labels(known, labels, names)
    by_name = tuple(chosen_by(model, offered(known, names, objective)) if may_choose(model) else ())
    chooser = EncodingChooser(known, by_name, objective)
    names = chooser.needed(names)
    for_classes = bool(objective and objective.labels and not objective.has_unbounded_gradient)
    encodings = tuple(chooser.encoding(name, reads_characters, for_classes) for name in names)
    if len(encodings) == 1 and getattr(model, "reads_images", False):
        encodings = (as_image(encodings[0]),)
    if labelled and objective is None:
        objective = Unlabelled(width=_width_of(Features(encodings, None, by_name=by_name)))
    if objective and public:
        objective = objective.with_counts(columns)
    used = Features(encodings, objective).columns
    # `as_written` records a setting of the reader, and says nothing of the rows.
    kept = (n for n in used if columns[n].dtype == STRING and columns[n].summary.as_written)
    prepared = tuple(
        (name, columns[name].preparation) for name in used if columns[name].preparation
    )
    if not public:
        for _, text in prepared:
            preparation.check_declared(text)
    clients = data.client, data.client_per_file
    return Features(encodings, objective, tuple(kept), *clients, by_name, prepared)


def _is_text_to_predict(
    known: KnownColumns, label: Column, reads_characters: bool, task: str | None
) -> bool:
    if task == "multilabel" or label.summary.name_lists:
        return False
    kind = known.kind(label.name)
    return kind == "characters" or (kind == "text" and reads_characters)


def _width_of(features: Features) -> int:
    """Returns how many numbers `x` has for each row, or 1 if `x` is not one tensor."""
    x = tracing.trace(features.x, features.batch_type).result
    return math.prod(size or 1 for size in x.dims[1:]) if isinstance(x, TensorType) else 1


def _to_json(part: Any) -> dict[str, Any]:
    names = (f.name for f in dataclasses.fields(part) if f.metadata.get("saved", True))
    saved = {name: getattr(part, name) for name in names}
    return {"kind": part.kind} | {
        k: _listed(v) if type(v) is tuple else v for k, v in saved.items()
    }


def _listed(items: tuple[Any, ...]) -> list[Any]:
    return [_to_json(item) if isinstance(item, Objective) else item for item in items]


def _from_json(saved: Mapping[str, Any]) -> Any:
    given = {k: tuple(v) if isinstance(v, list) else v for k, v in saved.items()}
    if "each" in given:
        given["each"] = tuple(map(_from_json, given["each"]))
    return (_ENCODINGS | OBJECTIVES)[given.pop("kind")](**given)
