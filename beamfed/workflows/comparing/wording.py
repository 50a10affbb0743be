"""Puts a study's results into sentences and a table of text, for the terminal and the page."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from beamfed.terminal import counted, in_bytes, show
from beamfed.workflows.comparing.variants import name_of

_AMOUNTS = ("epsilon", "noise-multiplier", "privacy")

Result = Mapping[str, Any]  # a study's JSON
Row = Mapping[str, Any]


def groups_of(result: Result) -> dict[str, list[Row]]:
    """Groups the rows that share their data and their baselines. Most studies have one group."""
    groups: dict[str, list[Row]] = {}
    for row in result["rows"]:
        groups.setdefault(row["data"], []).append(row)
    return groups


def baseline(rows: Sequence[Row], kind: str) -> Row:
    return next(row for row in rows if row["kind"] == kind)


def mean_of(row: Row, metric: str) -> float | None:
    mean: float | None = row["metrics"].get(metric, {}).get("mean")
    return mean


def figure(value: float, beside: float | None = None) -> str:
    """Formats a number with three decimals if it is under 10, and otherwise with four digits.

    If `beside` is given, its size chooses the format, so that the two numbers line up.
    """
    size = abs(value if beside is None else beside)
    if size and not 1e-3 <= size < 1e15:
        return f"{value:.4g}"
    return f"{value:,.{3 if size < 10 else max(3 - int(math.log10(size)), 0)}f}"


def table_of(result: Result) -> list[list[str]]:
    """Returns the header and a line for each row, without any column that is wholly empty."""
    metric = result["metric"]
    last = [] if metric == "test/loss" else ["test/loss"]
    header = ["", metric, "clients gain", "lose", "ε", "uploaded", "round", *last]
    lines = [
        [row["name"], _score(row, metric), *_cells(row), *(_score(row, name) for name in last)]
        for row in result["rows"]
    ]
    kept = [at for at in range(len(header)) if any(line[at] for line in lines)]
    return [[line[at] for at in kept] for line in (header, *lines)]


def _score(row: Row, metric: str) -> str:
    if not (found := row["metrics"].get(metric)):
        return "diverged" if row["diverged"] else ""
    spread = f" ± {figure(found['std'], found['mean'])}" if len(found["values"]) > 1 else ""
    return figure(found["mean"]) + spread


def _cells(row: Row) -> Iterator[str]:
    for key in ("gain", "lose"):
        yield _share(row["clients"][key], row["clients"]["count"]) if row["clients"] else ""
    yield f"{row['privacy']['epsilon']:.3g}" if row["privacy"] else ""
    yield "" if row["upload_bytes"] is None else in_bytes(row["upload_bytes"])
    rounds = sorted(set(row["rounds"])) if all(row["rounds"]) else []
    yield " to ".join(map(show, rounds[:1] + rounds[1:][-1:]))


def _share(part: int, whole: int) -> str:
    if whole < 20:
        return f"{part} of {whole}"
    return "<1%" if 0 < part < whole / 100 else f"{math.floor(100 * part / whole + 0.5)}%"


def answers(result: Result) -> Iterator[str]:
    """Yields a few sentences for each group, which say whether federating is worth it."""
    metric = result["metric"]
    for data, rows in groups_of(result).items():
        prefix = f"With {data}: " if data else ""
        best = next((row for row in rows if row["best"]), None)
        if best is None or (score := mean_of(best, metric)) is None:
            yield f"{prefix}No federated row has a score. Try a lower learning rate."
            continue
        which = ""
        if sum(row["kind"] == "federated" for row in rows) > 1:
            which = f" with {best['name']}, the setting that is best on the validation rows"
        how = f" at ε {best['privacy']['epsilon']:.3g}" if best["privacy"] else ""
        word = metric.partition("/")[2]
        parts = [f"Federating{how} gives a test {word} of {figure(score)}{which}."]
        gains = {
            what: result["sign"] * (score - other)
            for kind, what in (("local", "training alone"), ("pooled", "pooling the data"))
            if (other := mean_of(baseline(rows, kind), metric)) is not None
        }
        if gains:
            against = (_against(gain, score, what) for what, gain in gains.items())
            parts.append(f"That is {', and '.join(against)}.")
        if any(0 < abs(gain) < _standard_error(best) for gain in gains.values()):
            parts.append(f"A difference under {_standard_error(best):.3f} may well be chance.")
        if clients := best["clients"]:
            parts.append(
                f"Of {counted(clients['count'], 'client')}, {clients['gain']:,} would gain by "
                f"federating and {clients['lose']:,} would lose."
            )
        yield prefix + " ".join([*parts, *_price_of_privacy(rows, best, metric)])


def _price_of_privacy(rows: Sequence[Row], best: Row, metric: str) -> Iterator[str]:
    """Yields the scores of the private rows that differ from the best row only in their privacy."""
    like = apart_from_privacy(best)
    found = [
        (row["privacy"]["epsilon"], score)
        for row in rows
        if row["privacy"] and row is not best and apart_from_privacy(row) == like
        if (score := mean_of(row, metric)) is not None
    ]
    if found:
        scores = (f"{figure(score)} at ε {epsilon:.3g}" for epsilon, score in sorted(found)[::-1])
        when = "At other privacy levels" if best["privacy"] else "With privacy"
        yield f"{when}, the test {metric.partition('/')[2]} is {', '.join(scores)}."


def apart_from_privacy(row: Row) -> str:
    return name_of({key: value for key, value in row["settings"].items() if key not in _AMOUNTS})


def _against(gain: float, score: float, what: str) -> str:
    size = figure(abs(gain), score)
    if size == figure(0, score):
        return f"the same as {what}"
    return f"{size} {'better' if gain > 0 else 'worse'} than {what}"


def notes(result: Result) -> Iterator[str]:
    """Yields what a reader must know to trust the table."""
    groups, seeds = groups_of(result), len(result["seeds"])
    spread = f"± is the standard deviation over {seeds} seeds. " if seeds > 1 else ""
    if len(groups) > 1:
        yield (
            f"{spread}Settings that read the data differently have their own test examples and "
            "baselines, so compare each setting only with its own baselines."
        )
    else:
        yield spread + _of_the_test(result)
    yield f"Rounds and settings were chosen by {result['chosen_by']}, never on the test rows."
    for rows in groups.values():
        yield from _of_baselines(rows)
        yield from _unfinished(rows)
    for row in result["rows"]:
        if row["diverged"]:
            kept = " Such a seed counts with its best round." if row["metrics"] else ""
            share = f"{row['diverged']} of {counted(seeds, 'seed')}"
            yield f"{row['name']} diverged with {share}.{kept}"
    yield from _of_privacy([row for row in result["rows"] if row["privacy"]], seeds)


def _of_the_test(result: Result) -> str:
    examples = max(row["test_examples"] for row in result["rows"])
    text = (
        f"Every row of the table is scored on the same {counted(examples, 'test example')}, a "
        "fifth of each client's examples."
    )
    best = next((row for row in result["rows"] if row["best"]), None)
    if best and (error := _standard_error(best)):
        text += f" With that many examples, an accuracy has a standard error of about {error:.3f}."
    return text


def _standard_error(row: Row) -> float:
    """Returns the standard error of the row's test accuracy, or 0 if it has no accuracy.

    The error comes from the number of test rows, so more seeds do not lower it.
    """
    share = mean_of(row, "test/accuracy") or 0
    return round(math.sqrt(share * (1 - share) / max(row["test_examples"], 1)), 3)


def _of_baselines(rows: Sequence[Row]) -> Iterator[str]:
    pooled, local = (baseline(rows, kind) for kind in ("pooled", "local"))
    yield (
        f"In {pooled['name']}, one model trains on all the clients' examples, and sees as many in "
        f"a round as a whole cohort does. In {local['name']}, each client trains a model of its "
        f"own, with as much training as it would do by taking part in "
        f"{counted(local['turns'], 'round')} of the federation."
    )
    if pooled["tries"] > 1:
        chose = (
            f"{row['name']} chose {', '.join(f'{k}={v}' for k, v in row['settings'].items())}"
            for row in (pooled, local)
            if row["settings"]
        )
        yield "; ".join([f"Each baseline is the best of {pooled['tries']} settings", *chose]) + "."


def _unfinished(rows: Sequence[Row]) -> Iterator[str]:
    """Yields a note if a row that the answer rests on was best in its last round.

    Private rows are skipped, since they have no best round.
    """
    names = [
        row["name"]
        for row in rows
        if (row["best"] or row["kind"] != "federated") and not row["privacy"]
        if len(row["curve"]) > 1 and min(n or 0 for n in row["rounds"]) >= row["curve"][-1]["round"]
    ]
    if names:
        yield (
            "These rows were at their best in the last round, so more rounds may change the "
            f"answer: {', '.join(names)}."
        )


def _of_privacy(rows: Sequence[Row], seeds: int) -> Iterator[str]:
    if not rows:
        return
    epsilon, delta = (seeds * sum(r["privacy"][key] for r in rows) for key in ("epsilon", "delta"))
    together = ""
    if (runs := seeds * len(rows)) > 1:
        together = f": the {runs} private runs add up to at most ε {epsilon:.3g} at δ {delta:.2g}"
    yield (
        "Each ε covers the model of one run, after its last round. Choosing among runs spends "
        f"privacy too{together}. The scores in the table and the baselines' models have no noise, "
        "so no ε covers them, or any choice that is based on them."
    )
    if any(row["privacy"].get("reproducible") for row in rows):
        yield (
            "The noise was drawn from the seed, so anyone can reproduce it, and it protects no one."
        )
