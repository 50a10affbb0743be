"""`write_report`, and the sections of the page about runs."""

import functools
import os
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from beamfed.errors import InputError
from beamfed.features import spread
from beamfed.features.baseline import Baseline
from beamfed.privacy import ledger
from beamfed.privacy.ledger import Ledger
from beamfed.records import files
from beamfed.report.charts import Line, Point, chart, style_of
from beamfed.report.document import check_target, section, write_page
from beamfed.report.markup import Markup, shown, table, tag
from beamfed.report.seeds import by_seed
from beamfed.report.study_page import study_parts
from beamfed.runs.stored import stored
from beamfed.terminal import in_bytes
from beamfed.workflows.comparing.study import Study
from beamfed.workflows.comparing.trials import uploads
from beamfed.workflows.run import Run
from beamfed.workflows.study_folder import is_study

_HEADLINES = ("test/accuracy", "test/rmse", "test/loss", "train/loss")
_MOST_CHARTS = 24
_EPSILONS = 8  # The curve of epsilon has few points, since the accountant is slow.

_Source = Run | Study | files.PathLike


def write_report(runs: _Source | Sequence[_Source], out: files.PathLike) -> None:
    """Writes one self-contained HTML page about some runs, or about one study.

    Runs that differ only by their seed are shown as their mean, with a band of one standard
    deviation. The page has no scripts.

    Args:
      runs: A run, a list of runs, or a study. Each may be an object or the path of its folder.
      out: The file to write, whose name must end in `.html`.
    """
    listed = [runs] if isinstance(runs, Run | Study | str | os.PathLike) else list(runs)
    if not listed:
        raise InputError("Name at least one run to report on.")
    check_target(out)
    opened = [
        each if isinstance(each, Run | Study) or not is_study(each) else Study(each)
        for each in listed
    ]
    if not (studies := [each for each in opened if isinstance(each, Study)]):
        _write_runs([each for each in opened if not isinstance(each, Study)], out)
    elif len(listed) == 1:
        result = studies[0].summary()
        write_page(out, f"Is federating worth it on {result['data']}?", list(study_parts(result)))
    else:
        raise InputError("A study has a page of its own. Name it alone, or name runs inside it.")


def _write_runs(given: Sequence[Run | files.PathLike], out: files.PathLike) -> None:
    runs = [run if isinstance(run, Run) else Run(run) for run in given]
    names = [
        os.path.basename(run.path.rstrip("/")) if isinstance(run, Run) else os.fspath(run)
        for run in given
    ]
    entries = [
        _Entry(position, _name_of([names[at] for at in group]), [runs[at] for at in group])
        for position, group in enumerate(by_seed(runs))
    ]
    title = entries[0].name if len(entries) == 1 else f"{len(runs)} runs compared"
    sections = (_overview, _curves, _clients_and_costs, _other_metrics, _settings)
    write_page(out, title, [part for make in sections for part in make(entries)])


def _name_of(names: Sequence[str]) -> str:
    if len(names) == 1:
        return names[0]
    shared = os.path.commonprefix(list(names))  # noqa: RUF071 - names, not folders
    return f"{f'{shared}*' if shared else f'{names[0]} and others'} ({len(names)} seeds)"


@dataclass(frozen=True)
class _Entry:
    """One line in the charts: a run, or several runs that differ only by their seed."""

    position: int
    name: str
    runs: Sequence[Run]

    @property
    def run(self) -> Run:
        """The shortest of the runs, since the means cover only the rounds that every seed has."""
        return min(self.runs, key=lambda run: run.round)

    @property
    def key(self) -> Markup:
        return tag("span", self.name, class_=f"key {style_of(self.position)}")

    @functools.cached_property
    def _values(self) -> dict[str, dict[int, list[float]]]:
        """The seeds' values of each scalar metric, in the rounds where every seed has it."""
        found: dict[str, dict[int, list[float]]] = {}
        for row in (row for run in self.runs for row in run.history):
            for name, value in row.items():
                if name != "round" and isinstance(value, int | float):
                    found.setdefault(name, {}).setdefault(row["round"], []).append(value)
        whole = {name: self._of_every_seed(by_round) for name, by_round in found.items()}
        return {name: by_round for name, by_round in whole.items() if by_round}

    def _of_every_seed(self, values: dict[int, list[float]]) -> dict[int, list[float]]:
        return {number: each for number, each in values.items() if len(each) == len(self.runs)}

    @functools.cached_property
    def series(self) -> dict[str, list[Point]]:
        return {
            name: [(number, _mean(each)) for number, each in by_round.items()]
            for name, by_round in self._values.items()
        }

    @functools.cached_property
    def uploaded(self) -> list[Point]:
        """The bytes that all clients have uploaded up to each round."""
        sent = [uploads(run.history) for run in self.runs]
        values = {number: [each[number] for each in sent if number in each] for number in sent[0]}
        return [(number, _mean(each)) for number, each in self._of_every_seed(values).items()]

    @functools.cached_property
    def epsilons(self) -> list[Point]:
        """Epsilon by round. It is empty unless the run is private and the accountant installed."""
        if not self.privacy or not self.run.round:
            return []
        # Epsilon bends most at the start, so the points are closer there.
        rounds = np.unique(np.ceil(self.run.round * np.linspace(0, 1, _EPSILONS + 1)[1:] ** 2))
        try:
            return [(int(r), ledger.spent(self.privacy, int(r))["epsilon"]) for r in rounds]
        except InputError:
            return []

    @property
    def privacy(self) -> Ledger | None:
        return stored(self.run).manifest.facts.ledger

    def last(self, metric: str) -> object:
        if metric not in self._values:
            return None
        *_, values = self._values[metric].values()
        deviation = _deviation(values)
        return f"{shown(_mean(values))} ± {deviation:.2g}" if deviation else values[0]

    def line(self, points: Sequence[Point]) -> Line:
        return Line(self.position, self.name, points)

    def curve(self, metric: str) -> Line:
        deviations = list(map(_deviation, self._values.get(metric, {}).values()))
        return Line(self.position, self.name, self.series.get(metric, ()), deviations)

    @property
    def last_round(self) -> dict[str, Any]:
        row, number = (self.run.history or [{}])[-1], self.run.round
        return {
            name: self.last(name) if number in self._values.get(name, ()) else value
            for name, value in row.items()
        }


def _mean(values: Sequence[float]) -> float:
    return values[0] if len(values) == 1 else sum(values) / len(values)


def _deviation(values: Sequence[float]) -> float:
    is_spread = len(values) > 1 and np.isfinite(values).all()
    return statistics.stdev(values) if is_spread else 0.0


def _overview(entries: Sequence[_Entry]) -> Iterator[Markup]:
    def privacy(entry: _Entry) -> str:
        if entry.privacy and entry.epsilons:
            return f"ε {shown(entry.epsilons[-1][1])} at δ {shown(entry.privacy.delta)}"
        return "noise added" if entry.privacy else "none"

    def uploaded(entry: _Entry) -> str | None:
        return in_bytes(entry.uploaded[-1][1]) if entry.uploaded else None

    metrics = [name for name in _HEADLINES if any(name in e.series for e in entries)]
    sends = any(e.uploaded for e in entries)
    yield table(
        ["run", "rounds", "seconds", *metrics, *(["uploaded"] if sends else []), "privacy"],
        (
            [
                e.key,
                e.run.round,
                round(sum(seconds for _, seconds in e.series.get("seconds", ())), 1),
                *map(e.last, metrics),
                *([uploaded(e)] if sends else []),
                privacy(e),
            ]
            for e in entries
        ),
    )
    if any(len(entry.runs) > 1 for entry in entries):
        yield tag("p", "± and the bands are the standard deviation over the seeds.")
    for entry in entries:
        if baseline := Baseline.latest(
            [{name: points[-1][1] for name, points in entry.series.items()}]
        ):
            yield tag("p", entry.key, " ", baseline.describe())
        if entry.privacy and entry.run.round and not entry.epsilons:
            yield tag("p", f"Install beamfed's privacy extra to see the ε of {entry.name}.")
        if entry.privacy and "reproducible" in entry.privacy.caveats:
            yield tag(
                "p", f"The noise of {entry.name} was drawn from its seed, so it gives no privacy."
            )
    if any(entry.privacy for entry in entries):
        yield tag(
            "p", "ε covers a private run's model. It does not cover the metrics on this page."
        )


def _curves(entries: Sequence[_Entry]) -> Iterator[Markup]:
    yield from section("Learning curves", [_metric_chart(entries, name) for name in _HEADLINES])


def _clients_and_costs(entries: Sequence[_Entry]) -> Iterator[Markup]:
    ranked: dict[str, list[Line]] = {}
    rows: list[dict[str, Any]] = []
    for entry in entries:
        seeds = []
        for run in entry.runs:
            number, gathered = stored(run).last_spread()
            objective = stored(run).features.objective if gathered else None
            if objective and (summary := spread.summarize(objective, gathered)):
                metric, steps = objective.metric, spread.ranking(objective, gathered)
                ranked.setdefault(metric, []).append(entry.line(steps))
                seeds.append({"round": number, "clients": sum(gathered["counts"]), **summary})
        if seeds:
            means = {name: _mean([each[name] for each in seeds]) for name in seeds[0]}
            rows.append({"run": entry.key, "metric": metric, **means})
    charts = [
        *(
            chart(f"{metric} of each test client", "% of clients, lowest first", lines)
            for metric, lines in ranked.items()
        ),
        chart("privacy spent (ε)", "round", [e.line(e.epsilons) for e in entries]),
        chart("uploaded by all clients", "round", [e.line(e.uploaded) for e in entries], in_bytes),
    ]
    yield from section("Clients and costs", charts)
    if rows:
        yield tag("h2", "Spread across test clients")
        yield table(list(rows[0]), (list(row.values()) for row in rows))


def _other_metrics(entries: Sequence[_Entry]) -> Iterator[Markup]:
    names = dict.fromkeys(name for entry in entries for name in entry.series)
    varying = [
        name
        for name in sorted(names, key="seconds".__eq__)
        if name not in _HEADLINES
        and any(len({value for _, value in e.series.get(name, ())}) > 1 for e in entries)
    ]
    yield from section("By round", [_metric_chart(entries, n) for n in varying[:_MOST_CHARTS]])
    if len(varying) > _MOST_CHARTS:
        yield tag("p", f"TensorBoard shows the other {len(varying) - _MOST_CHARTS:,} metrics.")
    yield from _compared("Last round", entries, [entry.last_round for entry in entries])


def _settings(entries: Sequence[_Entry]) -> Iterator[Markup]:
    def of(entry: _Entry) -> dict[str, Any]:
        settings, found = dict(entry.run.settings), stored(entry.run).manifest.facts
        digests = {"data digest": settings.pop("data", None), "state": entry.run.state_sha256}
        if len(entry.runs) > 1:
            settings["seed"], digests["state"] = [run.settings["seed"] for run in entry.runs], None
        noise = {
            name: getattr(entry.privacy, name, None)
            for name in ("noise_multiplier", "sampling_rate")
        }
        facts = {"data": found.data, "clients": found.clients}
        return {name: _abridged(v) for name, v in (facts | settings | noise | digests).items()}

    yield from _compared("Settings", entries, list(map(of, entries)))
    inferred = [dict(stored(entry.run).manifest.facts.inferred) for entry in entries]
    yield from _compared("Columns", entries, inferred)


def _abridged(value: Any) -> Any:
    is_digest = isinstance(value, str) and len(value) == 64 and value.isalnum()
    return value[:12] if is_digest else value


def _compared(
    title: str, entries: Sequence[_Entry], values: Sequence[dict[str, Any]]
) -> Iterator[Markup]:
    """Yields a table with a column for each run. The rows in which the runs differ are bold."""
    rows = []
    for name in dict.fromkeys(name for own in values for name in own):
        cells = [own.get(name) for own in values]
        if any(map(shown, cells)):
            differs = any(cell != cells[0] for cell in cells[1:])
            rows.append([tag("b", name) if differs else name, *cells])
    if rows:
        yield tag("h2", title)
        yield table(["", *(entry.key for entry in entries)], rows)


def _metric_chart(entries: Sequence[_Entry], name: str) -> Markup:
    return chart(name, "round", [entry.curve(name) for entry in entries])
