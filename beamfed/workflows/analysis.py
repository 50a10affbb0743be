"""`analyze`: a statistic of one column, exact or private."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from beamfed.analytics import exact, private
from beamfed.analytics.questions import OF_NUMBERS, Answer, Question
from beamfed.data import by_rule
from beamfed.data.dataset import Dataset, build_store, read_by_rule, store_of
from beamfed.data.names import fold, listing
from beamfed.data.settings import TEXT_KINDS
from beamfed.data.store import Column, Store
from beamfed.errors import InputError
from beamfed.privacy.answers import Spending
from beamfed.protos.store_pb2 import ColumnSummary
from beamfed.records import files
from beamfed.records.tensors import STRING
from beamfed.rounds import jobs
from beamfed.rounds.stages import Compute
from beamfed.runners import Runner
from beamfed.workflows import reading
from beamfed.workflows.ledgers import unit_of
from beamfed.workflows.spec import check_threads
from beamfed.workflows.stored_column import StoredColumn, naming_columns

_LAST_SECOND = 2**43  # NumPy counts microseconds in 64 bits, which overflow soon after this.


def analyze(
    statistic: str,
    data: Dataset,
    column: str | None = None,
    *,
    by: str | None = None,
    words: bool = False,
    bins: int | None = None,
    range: Sequence[float] | None = None,
    at: Sequence[float] | None = None,
    top: int | None = None,
    epsilon: float | None = None,
    delta: float | None = None,
    max_per_client: int | None = None,
    max_groups: int | None = None,
    budget: files.PathLike | None = None,
    reproducible_noise: bool = False,
    seed: int = 0,
    threads: int | None = None,
    beam_flags: Sequence[str] = (),
) -> Answer:
    """Computes a statistic of one column over all clients. Missing values are left out.

    Args:
      statistic: One of count, sum, mean, variance, deviation, histogram, quantiles, heavy-hitters
        and distinct.
      data: What `bf.load` returns.
      column: The column to analyze. By default it is the label, or the only column. Without a
        column, `count` counts rows.
      by: A column whose values divide the rows into groups. The statistic, which must be one of the
        first five, is then given for each group.
      words: Whether to analyze the words of a text column, in lower case, instead of its cells.
      bins: The number of bins in a histogram of numbers, or in the histogram that private quantiles
        are read from.
      range: The pair (low, high) to which numbers are clipped.
      at: The quantiles to compute, each from 0 to 1.
      top: The number of heavy hitters to return.
      epsilon: With `delta`, makes the answer differentially private for each client.
      max_per_client: The most values that one client contributes to a private answer. If this or
        `range` is not given, it is estimated with a part of `epsilon`.
      max_groups: The most groups that one client contributes to, which is also estimated if it is
        not given. `max_per_client` then applies within each group.
      budget: A file that `bf.budget` made. The answer is charged to it before it is computed.
      reproducible_noise: Whether to draw the noise from `seed`, for experiments. Such noise gives
        no privacy.
    """
    ends, shares = (None if x is None else tuple(map(float, x)) for x in (range, at))
    name = statistic.replace("_", "-")
    question = Question(name, bins, ends, shares, top, epsilon, max_per_client, by, max_groups)
    spending = Spending(
        epsilon=epsilon,
        delta=delta,
        budget=budget,
        reproducible_noise=reproducible_noise,
        seed=seed,
    )
    check_threads(threads)
    runner = Runner(beam_flags)
    with jobs.scratch_folder(runner) as folder:
        read = data if epsilon is None else read_by_rule(data)
        store = build_store(read, files.join(folder, "store"), runner, labelled=False)
        counts_rows = name == "count" and column is None and not words
        source = StoredColumn(
            store=store,
            column=None if counts_rows else _column(store, data, column),
            by=None if by is None else _column(store, data, by),
            words=words,
            runner=runner,
            compute=Compute(seed, threads=threads),
        )
        _check_groups(source)
        if epsilon is None:
            _check_kind(question, source)
            found = exact.answer(question, source)
            found = dataclasses.replace(
                found, of_dates=bool(source.column and source.column.is_date)
            )
        else:
            found = _private_answer(question, source, data, spending)
    if found.of_dates and name not in ("count", "distinct"):
        found = _of_dates(found, name)
    column = source.column.name if source.column else None
    return dataclasses.replace(found, statistic=name, column=column)


def _private_answer(
    question: Question, source: StoredColumn, data: Dataset, spending: Spending
) -> Answer:
    store, column = source.store, source.column
    used = [c.name for c in (column, source.by) if c]
    for built in filter(None, (store_of(data), store)):
        reading.check_no_inferred_reading(built, used)
    kinds = {fold(name): kind for name, kind in data.columns.items()}
    declared = kinds.get(fold(column.name)) if column else None
    of_numbers = bool(question.statistic in OF_NUMBERS or question.bins or question.range)
    form = by_rule.DATE if declared == "date" else None
    if declared in TEXT_KINDS or source.words or (column and column.name not in store.columns):
        form = by_rule.WORD
    is_histogram_of_numbers = question.statistic == "histogram" and declared in ("number", "date")
    is_amount = (of_numbers or is_histogram_of_numbers) and form != by_rule.WORD
    rule = reading.rule_of(data, store)
    kind: by_rule.Kind = "amount" if is_amount else "name"
    source = dataclasses.replace(source, rule=rule, declared_form=form).read_as(kind)
    _check_kind(question, source)
    if column and source.dtype != STRING:
        reading.warn_of_misfits(column, by_rule.View.of(column, source.kind, rule))
    what = f"analyze {question.statistic} of {column.name if column else 'rows'}"
    what += f" by {source.by.name}" if source.by else ""
    needs_threshold = private.has_threshold(question, source)
    allowance = spending.pay(what, unit_of(store), store.clients, needs_threshold)
    found = private.answer(question, source, allowance)
    says_dates = declared == "date" and question.statistic in OF_NUMBERS
    return dataclasses.replace(found, of_dates=found.of_dates or says_dates)


def _of_dates(found: Answer, statistic: str) -> Answer:
    """Returns the answer with its bins or values written as dates.

    Statistics such as the mean stay in seconds, and get a note that says so.
    """
    if statistic in OF_NUMBERS or max(map(abs, found.edges or [0])) > _LAST_SECOND:
        note = "Dates are in seconds since 1970, UTC."
        return dataclasses.replace(found, notes=(note, *found.notes))
    seconds = np.array(list(map(float, found.edges or found.result)))
    names = by_rule.spelt(seconds, are_dates=True).tolist()
    if found.edges:
        names = [f"{start} to {stop}" for start, stop in itertools.pairwise(names)]

    def renamed(entries: Any) -> Any:
        return entries and dict(zip(names, entries.values(), strict=True))

    return dataclasses.replace(
        found, result=renamed(found.result), intervals=renamed(found.intervals)
    )


def _column(store: Store, data: Dataset, name: str | None) -> Column:
    """Returns the column to analyze, which may be one that the clients' ids were made of."""
    name = name or (data.label if isinstance(data.label, str) else None)
    if name is None and len(store.columns) != 1:
        raise InputError(f"Choose a `column`: {listing(store.columns)}.")
    if name and name not in store.columns:
        for naming in naming_columns(store):
            if fold(naming) == fold(name):
                return Column(naming, STRING, (), False, ColumnSummary())
    return store.column(name or next(iter(store.columns)))


def _check_groups(source: StoredColumn) -> None:
    if not (by := source.by):
        return
    if source.words or by.shape or (source.column and source.column.shape):
        raise InputError(
            "`by` needs columns that hold one value in each row, so it works neither with arrays "
            "nor with `words=True`."
        )
    if source.column and by.name == source.column.name:
        raise InputError(f"{by.name!r} is both the `column` and `by`. Try a histogram of it.")


def _check_kind(question: Question, source: StoredColumn) -> None:
    if not (column := source.column):
        return
    if source.dtype != STRING and source.words:
        raise InputError(f"`words=True` takes a column of text, and '{column.name}' holds numbers.")
    if source.dtype == STRING and (
        question.statistic in OF_NUMBERS or question.bins or question.range
    ):
        asked = question.statistic if question.statistic in OF_NUMBERS else "`bins` and `range`"
        raise InputError(
            f"'{column.name}' holds text, and only numbers have {asked}. Choose another "
            f"`column`, or read this one with `columns={{{column.name!r}: 'number'}}`."
        )
