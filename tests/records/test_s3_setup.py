"""How a process finds its S3 server and keys, and how workers come by the libraries."""

import multiprocessing
import os
import zipfile

import boto3
import pytest
from apache_beam.io.filesystems import FileSystems
from apache_beam.options.pipeline_options import SetupOptions
from botocore.stub import Stubber

import beamfed as bf
from beamfed.records import files
from beamfed.runners import clients, submission
from beamfed.runners.options import parse_flags
from tests.records import buckets
from tests.runners.cases import outcome, training, write_visits
from tests.runners.servers import free_ports

KEYS = {"aws_access_key_id": buckets.KEY, "aws_secret_access_key": buckets.KEY}


@pytest.fixture(scope="module", params=buckets.S3_KINDS)
def served(request, tmp_path_factory):
    with buckets.serving(request.param, tmp_path_factory.mktemp("server")) as found:
        yield found


@pytest.fixture(autouse=True)
def no_flags(monkeypatch):
    monkeypatch.setattr(FileSystems, "_pipeline_options", None)


@pytest.fixture
def dead_end(served, monkeypatch):
    """The environment names a port of loopback where nothing listens, and wrong keys."""
    monkeypatch.setenv("AWS_ENDPOINT_URL", url := f"http://127.0.0.1:{free_ports(1)[0]}")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "wrong")
    return url


def signed_as(proxy):
    key, _, region, *_ = proxy.requests[-1].headers["authorization"].split("=")[1].split("/")
    return key, region


@buckets.for_test_buckets
def test_a_fresh_process_trains_with_no_beam_flag(folder, cli, command, tmp_path):
    visits = write_visits(tmp_path / "visits.csv")
    files.write_atomic(f"{folder}/in/visits.csv", visits.read_bytes())
    found = command(*training(f"{folder}/in/*.csv", f"{folder}/run", rounds=1)).json
    assert outcome(found) == outcome(cli(*training(visits, tmp_path / "run", rounds=1)).json)


def test_beams_flags_win_over_the_environment(folder, proxy, dead_end, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", dead_end)
    monkeypatch.setenv("AWS_SESSION_TOKEN", "of other keys")
    parse_flags(
        [
            *(f"--s3_endpoint_url={proxy.url}", "--s3_region_name=eu-west-3"),
            *(f"--s3_access_key_id={buckets.KEY}", f"--s3_secret_access_key={buckets.KEY}"),
        ]
    )
    files.write_atomic(f"{folder}/a", b"1")
    assert signed_as(proxy) == (buckets.KEY, "eu-west-3")
    assert "x-amz-security-token" not in proxy.requests[-1].headers


def test_a_profile_gives_the_server_the_region_and_the_keys(folder, proxy, monkeypatch, tmp_path):
    settings = {"endpoint_url": proxy.url, "region": "ap-south-1", **KEYS}
    lines = ["[profile other]", *(f"{name} = {value}" for name, value in settings.items())]
    (tmp_path / "config").write_text("\n".join(lines))
    for name in ("AWS_ENDPOINT_URL", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_PROFILE", "other")
    files.write_atomic(f"{folder}/a", b"1")
    assert signed_as(proxy) == (buckets.KEY, "ap-south-1")

    monkeypatch.setenv("AWS_PROFILE", "absent")
    with pytest.raises(OSError, match=r"profile \(absent\) could not be found"):
        files.exists(f"{folder}/a")


def test_a_bucket_at_amazon_is_addressed_in_its_own_region(served, monkeypatch):
    """No request is sent: boto3's answer is stubbed, and only the settings are made."""
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    client = boto3.Session(region_name="us-west-2", **KEYS).client("s3")
    monkeypatch.setattr(clients, "_boto_client", lambda options: client)
    with Stubber(client) as stub:
        headers = {"HTTPHeaders": {"x-amz-bucket-region": "eu-north-1"}}
        stub.add_client_error("head_bucket", http_status_code=403, response_meta=headers)
        found = clients.s3_settings(None, "bucket")
    assert found["region"] == "eu-north-1"
    assert found["aws_endpoint_url_s3"] == "https://s3.eu-north-1.amazonaws.com"


def test_a_server_that_was_never_reached_is_named_without_a_long_wait(
    dead_end, monkeypatch, caplog
):
    monkeypatch.setattr("beamfed.records.buckets.RETRIES", {"max_retries": 0})
    with pytest.raises(OSError, match=f"no whole answer came from {dead_end}"):
        files.exists("s3://bucket/a")
    assert "Trying again" not in caplog.text


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("s3://", "the whole name of a bucket"),
        ("s3://buck*/a.csv", "the whole name of a bucket"),
        ("s3://bucket/a//b.csv", "a name in it is empty"),
        ("s3://bucket/absent.csv", "does not exist"),
        ("s3://absent/a.csv", "No such file or bucket"),
        ("ftp://127.0.0.1/a.csv", "must be downloaded first"),
    ],
)
def test_a_wrong_path_gets_one_message(served, cli, tmp_path, path, message):
    refused = cli(*training(path, tmp_path / "run"))
    assert refused.status == 2 and message in refused.err and refused.err.count("\n") == 1


def test_a_forked_child_is_refused_and_does_not_hang(folder):
    def child():
        with pytest.raises(bf.InputError, match="spawn"):
            files.exists(f"{folder}/a")
        os._exit(7)

    assert not files.exists(f"{folder}/a")
    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(60)
    assert process.exitcode == 7


@pytest.mark.parametrize(
    "more", [[], pytest.param(["--detach", "--epsilon=3"], marks=buckets.for_test_buckets)]
)
@pytest.mark.slow
def test_workers_in_docker_are_sent_the_extras_that_the_job_needs(
    more, folder, cli, tmp_path, monkeypatch
):
    needs = []

    def read_staged_wheel(engine, options, is_long):
        with zipfile.ZipFile(options.view_as(SetupOptions).extra_packages[0]) as wheel:
            lines = wheel.read(f"beamfed-{bf.__version__}.dist-info/METADATA").decode().splitlines()
        needs.extend(line.removeprefix("Requires-Dist: ") for line in lines)
        raise bf.JobError("That is far enough.")

    monkeypatch.setattr(submission, "_connect", read_staged_wheel)
    files.write_atomic(f"{folder}/visits.csv", write_visits(tmp_path / "visits.csv").read_bytes())
    flags = ["--runner=PortableRunner", "--job_endpoint=127.0.0.1:1", "--environment_type=DOCKER"]
    assert (
        "far enough" in cli(*training(f"{folder}/visits.csv", f"{folder}/run", *flags, *more)).err
    )
    assert "apache-beam[aws]" in needs and "apache-beam[gcp]" not in needs
    assert any(need.startswith("dp-accounting") for need in needs) == bool(more)
    assert any(need.startswith("obstore") and "extra" not in need for need in needs)
