"""Chooses what a model predicts, from the label columns and the user's `task`."""

import logging
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from beamfed.data import limits
from beamfed.data.names import fold, listing
from beamfed.data.store import Column
from beamfed.errors import InputError
from beamfed.features import misreadings
from beamfed.features.by_name import TOKEN_MASK, TOKENS
from beamfed.features.guessing import (
    MOST_GUESSED_CLASSES,
    OR_PUBLIC,
    KnownColumns,
    is_too_fine,
    spelled,
)
from beamfed.features.multilabel import fit_multilabel
from beamfed.features.next_token import NextToken
from beamfed.features.objective import Objective
from beamfed.features.objectives import Classification, NextCharacter, Regression
from beamfed.features.several import Several
from beamfed.records.tensors import STRING

_log = logging.getLogger(__name__)
_MOST_LABELS = 100  # The limit applies when each label has an objective of its own.
_MOST_CLASSES_OF_ARRAYS = 1000  # Images often have more classes than a table does.
_LOOKS_LIKE = {
    "date": re.compile(r"(\d{4}([-/.]\d\d?){2}|(\d\d?[-/.]){2}\d{4}|(\d\d?/){2}\d\d)([T ].*)?"),
    "number": re.compile(r"[-+]?[.,]?\d[\d.,]*([eE][-+]?\d+)?"),
}
_LIST_OF_NAMES = re.compile(r"""\[\s*(["'].*["'])?\s*\]""")


def for_labels(known: KnownColumns, names: Sequence[str], features: Sequence[str]) -> Objective:
    """Returns the objective for the label columns `names`, given the input columns `features`."""
    labels, task = [known.columns[name] for name in names], known.data.task
    has_lists = len(labels) == 1 and _holds_sets(labels[0])
    if has_lists and not (task or known.public):
        raise InputError(
            f"A private run does not read from the data that {names[0]!r} has several classes "
            "in a row. Say so with `task='multilabel'`."
        )
    if task == "multilabel" or (has_lists and not task):
        if has_lists:
            known.warn(misreadings.of_name_lists(labels[0]))
        return fit_multilabel(labels, list(map(str, known.classes)), known.public)
    if len(labels) > _MOST_LABELS:
        raise InputError(
            f"`label` names {len(labels):,} columns, over the limit of {_MOST_LABELS}. If they "
            "hold 0 and 1, `task='multilabel'` takes more."
        )
    each = tuple(_objective_of(known, label, features) for label in labels)
    return each[0] if len(each) == 1 else Several(names[0], each)


def next_character(known: KnownColumns, candidates: Sequence[str]) -> NextCharacter:
    """Returns the objective of predicting the characters of the one text column in `candidates`."""
    texts = [name for name in candidates if known.columns[name].dtype == STRING]
    for chosen in (
        [name for name in texts if known.kind(name) == "characters"],
        [name for name in texts if known.kind(name) == "text"],
        texts,
    ):
        if len(chosen) == 1:
            return NextCharacter(chosen[0])
    raise InputError(
        "Name the one text column whose characters to predict with `features`, or a column "
        f"to predict with `label`. The columns are: {listing(known.columns)}."
    )


def next_token(
    known: KnownColumns, names: Sequence[str], model: Any
) -> tuple[NextToken, list[str]]:
    """Returns the next-token objective and the columns offered to the model, the tokens first."""
    lists = [n for n in names if len(known.columns[n].shape) == 1 and known.is_integer(n)]
    candidates = [name for name in lists if fold(name) != TOKEN_MASK]
    if known.label:
        candidates = [known.label.name]
    elif TOKENS in candidates:
        candidates = [TOKENS]
    column = known.columns[candidates[0]] if len(candidates) == 1 else None
    if not (column and len(column.shape) == 1 and known.is_integer(column.name)):
        raise InputError(
            f"`task='next-token'` needs a list of integers in each row, in a column that is "
            f"called {TOKENS} or is named with `label`. The columns are: "
            f"{listing(known.columns) or 'none'}."
        )
    mask = known.mask_of(column.name)
    if given := next((name for name in lists if fold(name) == TOKEN_MASK), None):
        mask = given
        if known.columns[mask].shape != column.shape:
            raise InputError(f"{mask!r} and {column.name!r} must have the same length.")
    # A pretrained model knows more tokens than the data has, so it keeps its own vocabulary.
    vocabulary = 0 if hasattr(model, "choose_columns") else int(column.summary.max) + 1
    if not known.public:
        vocabulary = 0
        if known.scales_arrays:
            raise InputError(
                "A private run does not read the number of tokens from the data, and a "
                f"built-in model needs it. Give a `model` of your own. {OR_PUBLIC}"
            )
    # We hold back a column named "labels": given it, Hugging Face's models return a loss.
    others = (name for name in names if name not in (column.name, "labels"))
    return NextToken(column.name, column.shape[0], vocabulary, mask), [column.name, *others]


def _objective_of(known: KnownColumns, column: Column, features: Sequence[str]) -> Objective:
    """Returns a classification or a regression for one label."""
    name = column.name
    if column.shape or column.summary.name_lists:
        raise InputError(
            f"The label {name!r} holds lists, but this task needs one class or number in each "
            "row. For any number of classes in a row, make it the only label, with "
            "`task='multilabel'`."
        )
    if (known.data.task or _guess_task(known, column, features)) == "classification":
        return _classification(known, column)
    if column.dtype == STRING:
        raise InputError(
            f"Regression needs numbers, and the label {name!r} holds text. Use "
            "`task='classification'`, or find the cells that are not numbers with "
            f"`columns={{{name!r}: 'number'}}`."
        )
    if not (known.data.task or name in known.kinds or name in known.scales):
        known.warn(misreadings.of_quantity(column))
    mean, deviation = known.scale(column)
    outside = column.is_date or is_too_fine(mean, deviation or 1.0)
    return Regression(name, mean, deviation or 1.0, column.is_date, outside, not known.public)


def _guess_task(known: KnownColumns, label: Column, features: Sequence[str]) -> str:
    """Returns "classification" or "regression", whichever the label's values suggest."""
    if label.dtype == STRING and not (known.classes or label.summary.as_written):
        _refuse_quantities(label)
    # With several labels, `labels` names the classes only of those that have no declared scale.
    is_listed = known.classes and (known.label or label.name not in known.scales)
    if is_listed or label.dtype == STRING or known.kind(label.name) == "category":
        return "classification"
    if label.name in known.scales or label.is_date:
        return "regression"
    if not known.public:
        raise InputError(
            f"The clients are too few to tell privately what the label {label.name!r} holds. "
            "Name its classes with `labels=[A, B]`, or give `task='regression'`. "
            f"{OR_PUBLIC}"
        )
    summary, distinct = label.summary, len(label.summary.values)
    of_arrays = any(known.columns[name].shape for name in features) and summary.min in (0, 1)
    most = _MOST_CLASSES_OF_ARRAYS if of_arrays else MOST_GUESSED_CLASSES
    few = not summary.many_values and distinct <= min(most, max(3, sum(summary.counts) / 2))
    return "classification" if summary.integral and few else "regression"


def _classification(known: KnownColumns, label: Column) -> Classification:
    name, summary = label.name, label.summary
    cells = {"b": "boolean", **dict.fromkeys("iuf", "number")}.get(label.dtype.kind, "text")
    seen = tuple(summary.values)
    if declared := known.categories.get(name) or known.classes:
        classes = tuple(spelled(value, name, cells) for value in declared)
        if len(set(classes)) < max(len(classes), 2):
            raise InputError(f"`labels` needs two or more different names: {listing(classes)}.")
        if others := [value for value in seen if value not in classes]:
            raise InputError(f"`labels` lacks values that {name!r} has: {listing(others, 5)}.")
        return Classification(name, classes, cells, complete=known.public)
    if not known.public:
        raise InputError(
            f"The classes of {name!r} are too many, or the clients too few, to find them "
            f"privately at this epsilon. Name them with `labels=[A, B]`. {OR_PUBLIC}"
        )
    if summary.many_values:
        raise InputError(
            f"The label {name!r} has over {limits.DISTINCT_VALUES:,} different values, which "
            "is the limit on classes. Choose another label, or `task='regression'`."
        )
    are_lists = all(map(_LIST_OF_NAMES.fullmatch, seen)) and any("," in v for v in seen)
    if are_lists and not known.data.task:
        raise InputError(
            f"The label {name!r} holds lists, such as {listing(seen, 1)}. Use "
            "`task='multilabel'`, or if each list is one class, `task='classification'`."
        )
    if len(seen) < 2:
        raise InputError(
            f"The label {name!r} is {listing(seen)} in every row, so there is nothing to "
            "learn. Choose another `label`."
        )
    if cells == "number" and len({float(value) for value in seen}) < len(seen):
        raise InputError(
            f"The label {name!r} has very long numbers. Use `columns={{{name!r}: 'category'}}`."
        )
    spellings = Counter(value.casefold() for value in seen)
    if alike := [value for value in seen if spellings[value.casefold()] > 1]:
        _log.warning(
            "The label %r has classes that differ only in case: %s. If they mean the same, "
            "spell them alike.",
            name,
            listing(sorted(alike, key=str.casefold), 6),
        )
    # Class numbers keep their positions even if a few never occur, as a pretrained model expects.
    numbered = cells != "text" and summary.integral and summary.min == 0
    if numbered and summary.max < 2 * len(seen):
        classes = tuple(map(str, range(int(summary.max) + 1)))
        absent = tuple(sorted(set(classes) - set(seen), key=int))
        return Classification(name, classes, cells, absent, complete=True)
    return Classification(name, seen, cells, complete=True)


def _holds_sets(label: Column) -> bool:
    """Returns whether each row of the label holds a set of classes.

    A set is a list of names or a multi-hot array. Partitioning stores a label as an array of
    booleans only if it is multi-hot.
    """
    return label.summary.name_lists or (len(label.shape) == 1 and label.dtype == np.bool_)


def _refuse_quantities(label: Column) -> None:
    """Raises an error if a text label holds many dates, or many numbers and a few stray words.

    The user is unlikely to mean such values as classes.
    """
    name, counts = label.name, dict(zip(label.summary.values, label.summary.counts, strict=True))
    if len(counts) <= MOST_GUESSED_CLASSES:
        return
    for kind, pattern in _LOOKS_LIKE.items():
        strays = [value for value in counts if not pattern.fullmatch(value)]
        if len(strays) <= len(counts) / 10 and (strays or kind == "date"):
            other = f", and also {listing(strays, 3)}" if strays else ""
            step = "mend or empty those cells" if strays else f"use `columns={{{name!r}: 'date'}}`"
            raise InputError(
                f"The label {name!r} holds {kind}s{other}, which would make {len(counts):,} "
                f"classes. To predict a {kind}, {step}. For classes, use `task='classification'`."
            )
