"""The Flex Template's launcher, against the mock. The tests take the service's part."""

import datetime
import json
import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import beamfed as bf
from tests.runners.test_dataflow import WORKER, cloud, staged  # noqa: F401
from tests.workflows.visits import visits, write_csv

ROOT = Path(__file__).parents[2]
FOLDER = ROOT / "pipelines/flex_template"
LOCATION = "gs://bucket/staging/template_launches/1/job_object"
FROM_THE_SERVICE = [
    f"--template_location={LOCATION}",
    "--staging_location=gs://bucket/staging",
    "--job_name=nightly",
    "--service_account_email=worker@project.iam.gserviceaccount.com",
    '--labels={"goog-dataflow-provided-template-type":"flex"}',
    "--sdk_container_image=image",
    "--a_flag_of_the_future=1",
]


@pytest.fixture
def launch(cloud, cli):  # noqa: F811
    cloud.objects["job.yaml"] = (FOLDER / "job.yaml").read_bytes()
    apply_command = runpy.run_path(FOLDER / "launcher.py")["apply_command"]

    def launch(day, rounds=2):
        words = ["--job_file=gs://bucket/job.yaml", "--yesterday=date"]
        words += [f"--job_parameters=bucket=bucket rounds={rounds}"]
        today = datetime.date(2026, 1, day + 1)
        return cli(*apply_command([*words, *cloud.flags, *FROM_THE_SERVICE], today))

    launch.cloud = cloud
    return launch


def test_the_files_agree_with_the_launcher_and_googles_schema():
    from google.cloud.dataflow_v1beta3 import TemplateMetadata

    metadata = TemplateMetadata.from_json((FOLDER / "metadata.json").read_text())
    flags = re.findall(
        r'add_argument\("--(\w+)"(, required)?', (FOLDER / "launcher.py").read_text()
    )
    assert [(p.name, not p.is_optional) for p in metadata.parameters] == [
        (name, bool(required)) for name, required in flags
    ]
    docker = (FOLDER / "Dockerfile").read_text()
    [beam] = re.findall(r"FROM apache/beam_python3.11_sdk:(\S+)", docker)
    assert f"apache-beam=={beam}\n" in (ROOT / "constraints.txt").read_text()
    for sources in re.findall(r"^COPY (?!--)(.*) \S+$", docker, re.MULTILINE):
        assert all((ROOT / source).exists() for source in sources.split())


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (
            "  - export:",
            "  - report: {runs: a}\n  - export:",
            "line 15: A template is one Beam job",
        ),
        ("file: gs://${bucket}/", "file: ", "cannot reach the local path model.tflite"),
        ("rounds: ${rounds}", "rounds: 9999", "holds at most"),
    ],
)
def test_what_one_job_cannot_do_is_refused_at_the_launch(old, new, message, launch):
    objects = launch.cloud.objects
    objects["job.yaml"] = objects["job.yaml"].replace(old.encode(), new.encode())
    objects["visits/2026-01-01/a.csv"] = b"user,x,bought\na,1,yes\n"
    refused = launch(1)
    assert refused.status == 2 and message in json.loads(refused.err.splitlines()[-1])["message"]
    assert sorted(objects) == ["job.yaml", "visits/2026-01-01/a.csv"]


@pytest.mark.slow
def test_each_launch_writes_one_job_that_trains_and_publishes_behind_its_gate(launch, tmp_path):
    objects = launch.cloud.objects

    def night(day, table):
        file = write_csv(
            tmp_path / "a.csv", dict(zip(("user", "x", "bought"), table.values(), strict=True))
        )
        objects[f"visits/2026-01-{day:02}/a.csv"] = file.read_bytes()
        objects.pop(LOCATION.removeprefix("gs://bucket/"), None)
        launched = launch(day, rounds=3)
        assert launched.status == 0 and not launch.cloud.jobs, launched.err
        job = json.loads(launch.cloud.read(LOCATION))
        assert job["name"] == "nightly"
        pipeline, _ = staged(launch.cloud, job)
        worker = [sys.executable, "-c", WORKER]
        return subprocess.run(worker, input=pipeline, cwd=ROOT, capture_output=True)

    good = visits(range(40), rows=20)
    ran = night(1, good)
    assert ran.returncode == 0, ran.stderr.decode()
    data = bf.load(tmp_path / "a.csv", client="user", label="bought")
    direct = bf.train(bf.fedavg(bf.models.mlp()), data, rounds=3, out=tmp_path / "direct")
    direct.export(tmp_path / "direct.tflite")
    published = (tmp_path / "direct.tflite").read_bytes()
    assert objects.pop("model.tflite") == published
    # The same night again has no round to run, and publishes.
    assert night(1, good).returncode == 0 and objects["model.tflite"] == published

    scaled = night(2, good | {"x": good["x"] * 100})
    assert scaled.returncode and b"has drifted" in scaled.stderr
    with pytest.raises(bf.GateError, match="has drifted"):
        bf.open_run("gs://bucket/runs/2026-01-02").wait()

    noise = night(3, good | {"y": np.random.default_rng(0).permutation(good["y"])})
    assert noise.returncode and b"does not pass" in noise.stderr
    third = bf.open_run("gs://bucket/runs/2026-01-03")
    assert (third.status, third.settings["init_from"]) == (
        "finished",
        "gs://bucket/runs/2026-01-01",
    )
    assert objects["model.tflite"] == published
