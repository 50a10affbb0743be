import math
from html.parser import HTMLParser

import numpy as np
import pytest

import beamfed as bf
from beamfed.report.charts import Line, chart, ticks
from beamfed.runs.stored import stored

HOSTILE = '</style><script>alert("x")</script>'


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(text)

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.texts.append(data)

    def lines(self):
        listed = (attrs["points"].split() for tag, attrs in self.tags if tag == "polyline")
        return [np.array([point.split(",") for point in points], float) for points in listed]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder, x = tmp_path_factory.mktemp("runs"), np.random.default_rng(0).normal(size=200)
    data = bf.load({HOSTILE: x, "y": np.where(x > 0, HOSTILE, "no")}, split_into=20, label="y")
    data = bf.load(data.partition(folder / "store"))
    algorithm = bf.fedavg(bf.models.linear())
    privacy = bf.Privacy(noise_multiplier=2, clip=1, delta=1e-3, public_statistics=True)
    return [
        bf.train(algorithm, data, out=folder / "<b>plain", rounds=3, eval_every=2),
        bf.train(algorithm, data, out=folder / "private", rounds=2, privacy=privacy),
    ]


@pytest.mark.slow
def test_the_page_has_each_figure_and_text_stays_text(runs, cli, tmp_path):
    out = tmp_path / "page.html"
    assert cli("report", *(run.path for run in runs), "--out", out, "--json").status == 0
    page = Page(out.read_text())
    assert not {tag for tag, _ in page.tags} & {"script", "link", "img", "iframe", "a"}
    assert HOSTILE in page.texts and runs[0].path in page.texts
    titles = {attrs["aria-label"] for tag, attrs in page.tags if tag == "svg"}
    assert titles >= {"train/loss", "accuracy of each test client", "privacy spent (ε)"}
    assert f"ε {runs[1].summary()['privacy']['epsilon']:.4g} at δ 0.001" in page.texts
    assert f"{runs[0].history[-1]['test/loss']:.4g}" in page.texts
    assert "864 B" in page.texts  # 18 clients upload four float32 weights, three times


def test_the_spread_is_not_in_the_history_or_the_events(runs):
    events = bf.events.read_events(f"{runs[0].path}/events")
    tags = {value.tag for event in events for value in event.summary.value}
    assert tags == set(runs[0].history[-1]) - {"round"}
    assert all(tag == "seconds" or tag.startswith(("train/", "test/")) for tag in tags)
    assert sum(stored(runs[0]).last_spread()[1]["counts"]) == 2


def test_a_process_of_ones_own_is_reported(tmp_path):
    @bf.process(0)
    def count(total, data):
        total = total + bf.federated_sum(data.count())
        return total, {"rows": total, "text": bf.federated_value(HOSTILE, bf.SERVER)}

    run = bf.run(count, bf.load({"x": [1, 2, 3]}, split_into=3), out=tmp_path / "run", rounds=2)
    bf.write_report(run, tmp_path / "page.html")
    texts = Page((tmp_path / "page.html").read_text()).texts
    assert HOSTILE in texts and "run, round 2: 6" in texts
    with pytest.raises(bf.InputError, match="not made by `beamfed train`"):
        run.evaluate("digits")


def test_a_report_does_not_replace_another_kind_of_file(runs, cli, tmp_path):
    found = cli("report", runs[0].path, "--out", tmp_path / "data.csv")
    assert found.status == 2 and ".html" in found.err and not list(tmp_path.iterdir())


def test_a_line_is_to_scale_and_breaks_where_it_is_not_finite():
    points = [(1, 1.0), (2, 3.0), (4, 2.0), (5, math.nan), (6, math.inf), (7, 1.0)]
    first, second = Page(chart("t", "round", [Line(0, "a", points)])).lines()
    (x, y), last = first.T, second[0]
    assert (x[2] - x[0]) / (x[1] - x[0]) == pytest.approx(3, abs=0.01)
    assert y[1] < y[2] == pytest.approx((y[0] + y[1]) / 2, abs=0.1) and last[1] == y[0]


def test_a_long_line_is_thinned_and_keeps_its_spike():
    points = [(i, float(i == 12_345)) for i in range(50_000)]
    (line,) = Page(chart("t", "round", [Line(0, "a", points)])).lines()
    assert len(line) < 700 and len(set(line[:, 1])) == 2


@pytest.mark.parametrize(
    ("low", "high"),
    [(0, 0), (5, 5), (-3, -3), (0.1, 0.93), (-1e299, 1e299), (0, 1e-320), (1, 1.001)],
)
def test_ticks_are_few_and_cover_the_values(low, high):
    found = ticks(low, high)
    assert 2 <= len(found) <= 8 and found == sorted(set(found))
    assert found[0] <= low and high <= found[-1] + 1e-200
