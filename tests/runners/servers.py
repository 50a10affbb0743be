"""Servers that the tests start on loopback."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple


class Cluster(NamedTuple):
    flags: list
    server: subprocess.Popen
    pool: subprocess.Popen


def free_ports(count):
    with contextlib.ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [each.getsockname()[1] for each in sockets]


def wait_for(condition, what, seconds=240):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"Waited in vain for {what}."
        time.sleep(0.02)


@contextlib.contextmanager
def serving(command, port, folder):
    """Runs a server in a folder of its own, and ends it with all that it started."""
    log = Path(folder) / f"server-{port}.log"
    # Beam's worker pool starts the bare `python`.
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    with log.open("w") as stream:
        server = subprocess.Popen(
            list(map(str, command)),
            cwd=folder,
            env={**os.environ, "PATH": path},
            stdout=stream,
            stderr=stream,
            start_new_session=True,
        )

    def is_up():
        assert server.poll() is None, log.read_text()[-4000:]
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    try:
        wait_for(is_up, f"the server that writes {log}")
        yield server
    finally:
        kill_group(server)


def kill_group(server):
    if server.returncode is None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


@contextlib.contextmanager
def cluster(kind, folder):
    """A job server with workers outside this process. With "threads" they share the server's."""
    python_port, pool_port, port = free_ports(3)
    workers = "threads" if kind == "threads" else "processes"
    serve = [sys.executable, Path(__file__).with_name("serve.py"), python_port, pool_port, workers]
    flags = ["--environment_type=EXTERNAL", f"--environment_config=localhost:{pool_port}"]
    with contextlib.ExitStack() as stack:
        server = pool = stack.enter_context(serving(serve, python_port, folder))
        if kind in ("threads", "processes"):
            port = python_port
        else:
            command = {"prism": _prism, "flink": _flink}[kind](port, folder)
            server = stack.enter_context(serving(command, port, folder))
        flags += ["--runner=PortableRunner", f"--job_endpoint=localhost:{port}"]
        if kind == "flink":
            flags += ["--parallelism=2", "--max_bundle_size=500"]  # only the server knows the last
        yield Cluster(flags, server, pool)


def _prism(port, folder):
    return [os.environ["BEAMFED_TEST_PRISM"], "--job_port", port, "--serve_http=false"]


def _flink(port, folder):
    classpath = Path(os.environ["BEAMFED_TEST_FLINK"]).read_text().strip()
    opened = [f"--add-opens=java.base/java.{name}=ALL-UNNAMED" for name in ("lang", "util", "nio")]
    return [
        *("java", "-XX:TieredStopAtLevel=1", f"-Djava.io.tmpdir={folder}", *opened),
        *("-cp", classpath, "org.apache.beam.runners.flink.FlinkJobServerDriver"),
        *("--flink-master", "[local]", "--job-host", "localhost", "--job-port", port),
        *("--artifact-port", 0, "--expansion-port", 0, "--artifacts-dir", folder / "artifacts"),
    ]
