"""Features that meet: each pair works, or says why it cannot."""

import pytest

import beamfed as bf
from tests.workflows.visits import train, visits, write_csv

PERSONAL = bf.ditto(bf.models.linear())


def test_a_run_stands_for_its_folder_but_an_earlier_round_does_not(tmp_path):
    first = train(visits(), tmp_path / "first", 2)
    by_path = train(visits(), tmp_path / "a", init_from=first.path)
    by_run = train(visits(), tmp_path / "b", init_from=first)
    assert by_run.state_sha256 == by_path.state_sha256
    assert by_run.export(tmp_path / "m.npz", no_worse_than=first, tolerance=1)
    with pytest.raises(bf.InputError, match="an earlier round"):
        train(visits(), tmp_path / "c", init_from=first.at_round(1))


def test_a_gate_compares_each_of_several_labels(tmp_path):
    table = visits(rows=20)
    data = bf.load(table | {"price": 10 * table["x"] + 50}, client="id", label=["y", "price"])
    good = train(data, tmp_path / "good", 8)
    poor = train(data, tmp_path / "poor", 1, bf.fedavg(bf.models.linear(), client=bf.sgd(1e-4)))
    # With this tolerance, any accuracy passes.
    with pytest.raises(bf.GateError, match="test/price/rmse is") as stop:
        poor.export(tmp_path / "m.npz", no_worse_than=good.path, tolerance=1)
    assert "accuracy" not in str(stop.value)


def test_a_gate_matches_labels_that_differ_in_case(tmp_path):
    table = visits(rows=20)
    price = 10 * table["x"] + 50
    runs = [
        train(bf.load(table | {name: price}, client="id", label=["y", name]), tmp_path / folder)
        for folder, name in [("earlier", "Price"), ("later", "price")]
    ]
    assert runs[1].export(tmp_path / "m.npz", no_worse_than=runs[0], tolerance=0.01)


def test_personal_models_need_clients_of_their_own(tmp_path, caplog):
    with pytest.raises(bf.InputError, match="no personal models"):
        train(visits(), tmp_path / "pooled", 1, PERSONAL, pooled=True)
    run = train(visits(), tmp_path / "run", 1, PERSONAL, hold_out="clients")
    assert "the test metrics are the shared model's" in caplog.text
    run.predict(visits())
    assert caplog.text.count("These predictions are the shared model's") == 1
    run.as_client("3").predict(visits())
    assert caplog.text.count("These predictions are the shared model's") == 1


def test_private_metrics_that_skip_the_runs_budget_get_a_warning(tmp_path, caplog):
    budget = bf.budget(tmp_path / "all.budget", epsilon=9).path
    privacy = bf.Privacy(epsilon=3, public_statistics=True, budget=budget)
    run = train(visits(), tmp_path / "run", privacy=privacy)
    data = bf.load(visits(), client="id")
    run.evaluate(data, epsilon=1, budget=budget)
    assert "but these metrics are not" not in caplog.text
    run.evaluate(data, epsilon=1)
    assert "but these metrics are not" in caplog.text


@pytest.mark.parametrize(
    ("more", "gate", "cause"),
    [
        ("", ", require: test/accuracy>=0.5", "its test metrics have no noise"),
        (", algorithm: scaffold", "", "Epsilon would not hold"),
        ("", ", require: test/accuracy>=0.5, epsilon: 1", None),
        ("", ", require: privacy/epsilon<=2", None),
        ("", ", require: test/accuracy>=0.5, public-test: true", "its test metrics have no noise"),
        (", test: t.csv", ", require: test/accuracy>=0.5, public-test: true", None),
    ],
)
def test_a_private_job_is_checked_before_it_spends(more, gate, cause, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_csv(tmp_path / "v.csv", visits())
    (tmp_path / "job.yaml").write_text(
        f"steps:\n- train: {{data: v.csv, client: id, label: y, epsilon: 2, out: r{more}}}\n"
        f"- export: {{run: r, file: m.npz{gate}}}\n"
    )
    checked = cli("apply", "job.yaml", "--check")
    assert checked.status == (2 if cause else 0) and (cause or "") in checked.err


@pytest.mark.parametrize(("more", "status"), [("", 0), (", epsilon: 2", 2)])
def test_checking_a_gate_does_not_open_data_in_a_bucket(more, status, cli, tmp_path, monkeypatch):
    monkeypatch.setattr("beamfed.cli.jobs.checks.is_store", pytest.fail)
    (job := tmp_path / "job.yaml").write_text(
        f"steps:\n- train: {{data: 's3://bucket/v.csv', client: id, label: y, out: r{more}}}\n"
        "- export: {run: r, file: m.npz, require: test/accuracy>=0.5}\n"
    )
    assert cli("apply", job, "--check").status == status
