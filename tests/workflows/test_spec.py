"""Python, the command line and the manifest are views of one spec."""

import dataclasses

import pytest

import beamfed as bf
from beamfed.runs.stored import StoredRun
from beamfed.workflows import spec_json
from beamfed.workflows.execution import execute
from tests.workflows.visits import train, visits, write_csv

pytestmark = pytest.mark.slow


def halved(update):
    return bf.map_structure(lambda x: x / 2, update)


def spec_of(run):
    return StoredRun(run).manifest.spec


@pytest.mark.parametrize(
    ("flags", "algorithm", "settings"),
    [
        ("", bf.fedavg(bf.models.mlp()), {}),
        ("--algorithm kmeans --clusters 2 --seed 3", bf.kmeans(2), {"seed": 3}),
        (
            "--model linear --algorithm fedsgd --client-momentum 0.5 --hold-out rows",
            bf.fedsgd(bf.models.linear(), client=bf.sgd(momentum=0.5)),
            {"hold_out": "rows"},
        ),
        (
            "--model linear --algorithm fedadam --mu 0.1 --server-schedule cosine:4 --quantize 4 "
            f"--aggregator {__name__}:halved",
            bf.fedprox(
                bf.models.linear(),
                mu=0.1,
                server=bf.adam(0.01, schedule=bf.schedules.cosine(4)),
                aggregators=[halved, bf.aggregators.quantize(4)],
            ),
            {},
        ),
        (
            "--model linear --noise-multiplier 1 --reproducible-noise "
            "--labels no,yes --scale x=0:2",
            bf.fedavg(bf.models.linear()),
            {
                "privacy": bf.Privacy(noise_multiplier=1, reproducible=True),
                "labels": ["no", "yes"],
                "scales": {"x": (0, 2)},
            },
        ),
    ],
)
def test_flags_arguments_and_the_stored_spec_give_one_run(
    flags, algorithm, settings, cli, tmp_path
):
    file = write_csv(tmp_path / "visits.csv", visits())
    usual = ("--client", "id", "--label", "y", "--rounds", 2, "--json")
    typed = cli("train", file, *usual, *flags.split(), "--out", tmp_path / "typed").json
    data = bf.load(file, client="id", label="y", seed=settings.get("seed", 0))
    called = train(data, tmp_path / "called", 2, algorithm, **settings)
    assert spec_of(tmp_path / "typed") | {"out": ""} == spec_of(called.path) | {"out": ""}
    again = dataclasses.replace(spec_json.from_json(spec_of(called.path)), out=tmp_path / "again")
    assert typed["state_sha256"] == called.state_sha256 == execute(again).state_sha256


def test_what_has_no_path_is_not_read_back_and_beams_flags_are_not_kept(tmp_path):
    train(visits(), tmp_path, beam_flags=["--s3_secret_access_key=hunter2"])
    assert b"hunter2" not in (tmp_path / "run.tfrecord").read_bytes()
    with pytest.raises(bf.InputError, match="Dataset has no path"):
        spec_json.from_json(spec_of(tmp_path))
