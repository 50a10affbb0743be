"""Answers without privacy. Each is exact, or else states its error."""

from collections.abc import Callable
from typing import Any

import numpy as np

from beamfed.analytics import groups, statistics
from beamfed.analytics.columns import numbers
from beamfed.analytics.questions import DEFAULT_TOP, Answer, Question, Source, by_value, spell
from beamfed.analytics.tables import CAPACITY
from beamfed.graph import ops
from beamfed.graph.core import Value
from beamfed.records.tensors import STRING

_TOO_MANY = f"There are over {CAPACITY:,} different values, so"


def answer(question: Question, source: Source) -> Answer:
    """Computes the answer to `question` over the column `source`."""

    def ask(statistic: Callable[..., Any], *settings: Any) -> Any:
        ends = question.range
        return source.ask(lambda x: statistic(numbers(x).clip(*ends) if ends else x, *settings))

    if question.by is not None or question.statistic in ("variance", "deviation"):
        return _moments(question, source)
    match question.statistic:
        case "count" | "sum" | "mean":
            return Answer(ask(getattr(statistics, question.statistic)).item())
        case "quantiles":
            at = question.at or statistics.QUARTILES
            found = ask(statistics.quantiles, at)
            result = dict(zip(map(spell, np.asarray(at)), found["values"].tolist(), strict=True))
            error = float(found["relative_error"])
            note = f"they were rounded towards zero, by at most {error:.2g} of their size"
            return _approximate(result, "relative_error", error, note)
        case "distinct":
            found = ask(statistics.distinct)
            error = float(found["relative_deviation"])
            note = f"this is an estimate, with a standard deviation of {error:.2%}"
            return _approximate(int(found["count"]), "relative_deviation", error, note)
        case "histogram" if source.dtype != STRING:
            return _binned(question, ask)
    top = CAPACITY if question.statistic == "histogram" else question.top or DEFAULT_TOP
    found = ask(statistics.heavy_hitters, top)
    error = int(found["undercount"])
    note = f"each count, shown or not, may be too low by up to {error:,}"
    return _approximate(by_value(found["values"], found["counts"]), "undercount", error, note)


def _moments(question: Question, source: Source) -> Answer:
    """Computes a count, sum, mean, variance or deviation, for each group if there are groups."""

    def own(keys: Value, x: Value) -> groups.Totals:
        x = ops.clip(x, *question.range) if question.range else x
        ones = ops.ones(ops.shape(x), np.float64)
        return groups.by_key(keys, ops.stack([ones, x, 0 * ones], 1), centred=True)

    keys, rows = source.ask_by_group(lambda x: groups.federated_totals(x, own, 3, centred=True))
    count, total, scatter = rows.T
    found = {
        "count": count.astype(np.int64),
        "sum": total,
        "mean": total / count,
        "variance": scatter / count,
        "deviation": np.sqrt(scatter / count),
    }[question.statistic].tolist()
    if question.by is None:
        return Answer(found[0] if found else np.nan)
    return Answer(dict(zip(keys, found, strict=True)))


def _approximate(result: Any, kind: str, error: float, note: str) -> Answer:
    return Answer(result, {kind: error}, (f"{_TOO_MANY} {note}.",)) if error else Answer(result)


def _binned(question: Question, ask: Callable[..., Any]) -> Answer:
    """Computes a histogram of numbers, after a first pass that finds their range."""

    def survey(values: Any) -> tuple[Any, ...]:
        vectors = numbers(values)
        return *statistics.extent(vectors), statistics.sum(vectors != vectors.round())

    least, most, fractions = ask(survey)
    if least > most:
        return Answer({})
    low, high = question.range or (float(least), float(most))
    edges, names = question.edges(low, high, whole=not fractions)
    counts = by_value(names, ask(statistics.histogram, edges).tolist())
    if names[0].startswith("["):
        return Answer(counts, edges=edges)
    return Answer({value: count for value, count in counts.items() if count})
