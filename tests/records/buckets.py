"""Object stores on loopback: two mocks, and a real S3 server if `make test-buckets` names one."""

import contextlib
import json
import os
from typing import NamedTuple

import boto3
import pytest

from tests.records import proxy
from tests.runners import google_cloud, servers

SEAWEEDFS = (named := os.getenv("BEAMFED_TEST_SEAWEEDFS")) and os.path.abspath(named)
KEY = "for-tests"
S3_KINDS = ["seaweedfs"] if SEAWEEDFS else ["moto"]
KINDS = ["gs", "seaweedfs"] if SEAWEEDFS else ["gs"]
for_test_buckets = pytest.mark.skipif(not SEAWEEDFS, reason="`make test-buckets` runs it")


class Served(NamedTuple):
    kind: str
    url: str
    proxy: proxy.Proxy
    put: object  # writes a key by another client than ours, and past the proxy


@contextlib.contextmanager
def moto(folder):
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    try:
        yield server.get_host_and_port()[1]
    finally:
        server.stop()


@contextlib.contextmanager
def seaweedfs(folder):
    services = ("master.port", "volume.port", "filer.port", "s3.port")
    names = [*services, *(f"{name}.grpc" for name in services)]
    ports = dict(zip(names, servers.free_ports(len(names)), strict=True))
    keys = [{"accessKey": KEY, "secretKey": KEY}]
    admin = {"name": "admin", "credentials": keys, "actions": ["Admin", "Read", "Write", "List"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [admin]}))
    command = [SEAWEEDFS, "server", "-s3", "-s3.config=s3.json", f"-dir={folder}", "-ip=127.0.0.1"]
    command += ["-master.volumeSizeLimitMB=64", "-master.telemetry=false", "-volume.max=32"]
    command += [f"-{name}={port}" for name, port in ports.items()]
    with servers.serving(command, ports["s3.port"], folder):
        yield ports["s3.port"]


@contextlib.contextmanager
def serving(kind, folder):
    """A bucket behind a proxy, which the environment names meanwhile."""
    with contextlib.ExitStack() as stack:
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        if kind == "gs":
            cloud = stack.enter_context(google_cloud.running())
            front = stack.enter_context(proxy.running(cloud.server_port))
            patch.setenv("STORAGE_EMULATOR_HOST", front.url)
            yield Served(kind, "gs://bucket", front, cloud.objects.__setitem__)
            return
        port = stack.enter_context({"moto": moto, "seaweedfs": seaweedfs}[kind](folder))
        front = stack.enter_context(proxy.running(port))
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("AWS_CONFIG_FILE", str(folder / "config"))
        patch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(folder / "credentials"))
        patch.setenv("AWS_ENDPOINT_URL", front.url)
        patch.setenv("AWS_ACCESS_KEY_ID", KEY)
        patch.setenv("AWS_SECRET_ACCESS_KEY", KEY)
        client = boto3.Session().client("s3", endpoint_url=f"http://127.0.0.1:{port}")
        client.create_bucket(Bucket="bucket")

        def put(key, content):
            client.put_object(Bucket="bucket", Key=key, Body=content)

        yield Served(kind, "s3://bucket", front, put)
