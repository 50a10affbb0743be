"""A study's page: the answer, the table, and what federating costs and who gains by it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from beamfed.report.charts import Level, Line, chart, style_of
from beamfed.report.markup import Markup, table, tag
from beamfed.terminal import in_bytes
from beamfed.workflows.comparing import wording
from beamfed.workflows.comparing.wording import Result, Row


def study_parts(result: Result) -> Iterator[Markup]:
    groups = wording.groups_of(result)
    for (data, rows), answer in zip(groups.items(), wording.answers(result), strict=True):
        group = _Group(result, rows)
        if len(groups) > 1:
            yield tag("h2", data)
        yield tag("p", answer, class_="answer")
        yield group.table()
        charts = group.curves(), group.by_epsilon(), group.by_bytes(), group.gains()
        yield tag("div", *charts, class_="charts study")
        if left_out := [row["name"] for row in rows if not group.is_drawn(row)]:
            yield tag("p", f"The charts leave out the rows that diverged: {', '.join(left_out)}.")
        yield from group.losers()
    yield tag("h2", "How to read this")
    yield tag("ul", *(tag("li", note) for note in wording.notes(result)))


@dataclass(frozen=True)
class _Group:
    """The table and the charts for the rows that share their data and their baselines."""

    result: Result
    rows: Sequence[Row]

    @property
    def metric(self) -> str:
        return str(self.result["metric"])

    @property
    def word(self) -> str:
        return self.metric.partition("/")[2]

    @property
    def federated(self) -> list[Row]:
        return [row for row in self.rows if row["kind"] == "federated"]

    def style(self, row: Row) -> int | str:
        return self.rows.index(row) if row["kind"] == "federated" else str(row["kind"])

    def is_drawn(self, row: Row) -> bool:
        """Returns whether the charts show this row.

        A metric such as RMSE has no upper bound, so a diverged row would flatten the other lines.
        """
        return self.result["sign"] > 0 or row["best"] or not row["diverged"]

    def _drawn(self, rows: Sequence[Row]) -> list[Row]:
        return list(filter(self.is_drawn, rows))

    def table(self) -> Markup:
        header, *lines = wording.table_of({**self.result, "rows": self.rows})
        for row, line in zip(self.rows, lines, strict=True):
            name = tag("b", line[0]) if row["best"] and len(self.federated) > 1 else line[0]
            line[0] = tag("span", name, class_=f"key {style_of(self.style(row))}")
        return tag("div", table(header, lines), class_="figures")

    def _line(self, row: Row, x: str) -> Line:
        curve = [point for point in row["curve"] if x in point]
        points = [(point[x], point["mean"]) for point in curve]
        return Line(self.style(row), row["name"], points, [point["std"] for point in curve])

    def _levels(self, rows: Sequence[Row]) -> list[Level]:
        means = ((row, wording.mean_of(row, self.metric)) for row in self._drawn(rows))
        return [Level(self.style(row), row["name"], y) for row, y in means if y is not None]

    @property
    def _baselines(self) -> list[Row]:
        return [row for row in self.rows if row["kind"] != "federated"]

    def curves(self) -> Markup:
        lines = [self._line(row, "round") for row in self._drawn(self.rows)]
        return chart(f"Test {self.word} by round", "round", lines)

    def by_bytes(self) -> Markup:
        lines = [self._line(row, "upload_bytes") for row in self._drawn(self.federated)]
        title, levels = f"Test {self.word} against bytes uploaded", self._levels(self._baselines)
        return chart(title, "uploaded by all clients", lines, levels=levels, log_x=in_bytes)

    def by_epsilon(self) -> Markup:
        """Charts the score against epsilon. A grey line joins rows that differ only in privacy."""
        drawn = self._drawn(self.federated)
        private = [row for row in drawn if row["privacy"] and self.metric in row["metrics"]]
        private.sort(key=lambda row: row["privacy"]["epsilon"])
        series: dict[str, list[Row]] = {}
        for row in private:
            series.setdefault(wording.apart_from_privacy(row), []).append(row)

        def line(style: int | str, name: str, rows: Sequence[Row]) -> Line:
            found = [(row["privacy"]["epsilon"], row["metrics"][self.metric]) for row in rows]
            return Line(
                style, name, [(x, y["mean"]) for x, y in found], [y["std"] for _, y in found]
            )

        lines = [line("joint", name or "private", rows) for name, rows in series.items()]
        lines += [line(self.style(row), row["name"], [row]) for row in private]
        plain = [
            row
            for row in self.federated
            if not row["privacy"] and wording.apart_from_privacy(row) in series
        ]
        title, levels = f"Test {self.word} against ε", self._levels([*plain, *self._baselines])
        return chart(
            title, "ε (lower is more private)", lines, levels=levels, log_x="{:.3g}".format
        )

    def gains(self) -> Markup:
        lines = []
        for row in self._drawn(self.rows):
            gains = row["clients"]["ranking"] if row["clients"] else []
            steps = [
                (100 * (at + end) / len(gains), gain)
                for at, gain in enumerate(gains)
                for end in (0, 1)
            ]
            lines.append(Line(self.style(row), row["name"], steps, has_dots=False))
        title = f"Each client's gain in {self.word} over training alone"
        return chart(
            title, "% of clients, lowest first", lines, levels=[Level("local", "local", 0)]
        )

    def losers(self) -> Iterator[Markup]:
        best = next((row for row in self.rows if row["best"]), None)
        if not (best and best["clients"] and (worst := best["clients"]["lose_most"])):
            return
        which = f" with {best['name']}" if len(self.federated) > 1 else ""
        yield tag("h2", f"Clients that lose most{which}")
        lines = (
            [
                each["client"],
                *(wording.figure(each[key]) for key in ("local", "score")),
                wording.figure(-each["gain"], each["local"]),
                each["examples"],
            ]
            for each in worst
        )
        header = ["client", f"{self.word} alone", "federated", "worse by", "test examples"]
        yield tag("div", table(header, lines), class_="figures")
