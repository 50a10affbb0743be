"""A standalone Flink cluster on loopback, with Beam's job server and a pool of worker processes.

Tests get it from the fixture `flink`. `make flink-cluster` starts one and prints its Beam flags.
Both put it in a network of its own, because Beam's job server listens on every interface.
"""

import contextlib
import os
import signal
import sys
import tempfile
import zipfile
from pathlib import Path

import requests

from tests.runners import servers

# Flink's start scripts would work these out, and Maven's modules come without them.
TASK_MANAGER = {
    "cpu.cores": 1,
    "memory.framework.heap.size": "128m",
    "memory.framework.off-heap.size": "128m",
    "memory.task.heap.size": "640m",
    "memory.task.off-heap.size": "128m",
    "memory.managed.size": "512m",
    "memory.network.min": "128m",
    "memory.network.max": "128m",
    "memory.jvm-metaspace.size": "256m",
    "memory.jvm-overhead.min": "192m",
    "memory.jvm-overhead.max": "192m",
    "numberOfTaskSlots": 1,
    "host": "localhost",
    "bind-host": "localhost",
}
SETTINGS = {
    "jobmanager.rpc.address": "localhost",
    "jobmanager.bind-host": "localhost",
    "rest.address": "localhost",
    "rest.bind-address": "localhost",
    # Without a restart strategy, a job fails with its task manager.
    "restart-strategy.type": "fixed-delay",
    "restart-strategy.fixed-delay.attempts": 2,
    # Longer than two heartbeats, or both attempts would go to the dead task manager.
    "restart-strategy.fixed-delay.delay": "5s",
    "classloader.resolve-order": "parent-first",  # or each step would start its workers anew
    "heartbeat.interval": "2s",  # two that cannot be sent show that a task manager is dead
    # A busy machine must not count as a failure.
    "heartbeat.timeout": "300s",
    "pekko.ask.timeout": "300s",
    "taskmanager.network.request-backoff.max": 300_000,
    **{f"taskmanager.{name}": value for name, value in TASK_MANAGER.items()},
}


class FlinkCluster:
    """One job manager and two task managers of one slot each, so a job needs both.

    `flags` are Beam's for it, and `address` is that of Flink's REST interface. The logs of its
    processes are in `folder`.
    """

    def __init__(self, folder, stack):
        self.folder, self._stack, self._task_managers = Path(folder), stack, []
        rpc_port, rest_port, job_port, pool_port = servers.free_ports(4)
        self.address = f"http://localhost:{rest_port}"
        settings = {**SETTINGS, "jobmanager.rpc.port": rpc_port, "rest.port": rest_port}
        lines = [f"{name}: {value}\n" for name, value in settings.items()]
        (self.folder / "config.yaml").write_text("".join(lines))
        # Beam would upload its whole class path with each job, and this cluster has it already.
        zipfile.ZipFile(nothing := self.folder / "nothing.jar", "w").close()

        job_manager = self._flink("entrypoint.StandaloneSessionClusterEntrypoint", "job-manager")
        self.add_task_manager()
        self.add_task_manager()
        driver = self._java("org.apache.beam.runners.flink.FlinkJobServerDriver")
        driver += ["--flink-master", f"localhost:{rest_port}"]
        driver += servers.job_server_arguments(job_port, self.folder)
        job_server = self._start(driver, "job-server")
        pool = self._start(servers.worker_pool("shared", pool_port), "workers")
        for server, port in [(job_manager, rest_port), (job_server, job_port), (pool, pool_port)]:
            servers.wait_until_up(server, port)
        servers.wait_for(lambda: self.ask("overview").get("slots-total") == 2, "the task managers")
        self.flags = [
            *("--runner=PortableRunner", f"--job_endpoint=localhost:{job_port}"),
            *(f"--flink_master=localhost:{rest_port}", "--parallelism=2"),
            *("--environment_type=EXTERNAL", f"--environment_config=localhost:{pool_port}"),
            f"--files_to_stage={nothing}",
        ]

    def ask(self, path):
        """Flink's own answer, such as for "jobs/overview"."""
        return requests.get(f"{self.address}/v1/{path}", timeout=60).json()

    def jobs(self):
        """All that Flink has had, oldest first. Each has `jid`, `name` and `state`."""
        return sorted(self.ask("jobs/overview")["jobs"], key=lambda job: job["start-time"])

    def failures(self, job):
        """The errors that made Flink start the job again, or end it."""
        return self.ask(f"jobs/{job['jid']}/exceptions")["exceptionHistory"]["entries"]

    def add_task_manager(self):
        name = f"task-manager-{len(self._task_managers)}"
        self._task_managers.append(self._flink("taskexecutor.TaskManagerRunner", name))

    def kill_task_manager(self):
        """Sends SIGKILL to the oldest one."""
        servers.kill_group(next(each for each in self._task_managers if each.poll() is None))

    def cancel_jobs(self):
        """Frees the slots, whatever was left running."""
        for job in self.jobs():
            if job["end-time"] < 0:
                requests.patch(f"{self.address}/v1/jobs/{job['jid']}?mode=cancel", timeout=60)

    def _flink(self, main, name):
        java = self._java(f"org.apache.flink.runtime.{main}")
        return self._start([*java, "--configDir", self.folder], name)

    def _java(self, main):
        return servers.java(os.environ["BEAMFED_TEST_FLINK"], main, self.folder)

    def _start(self, command, name):
        return self._stack.enter_context(servers.started(command, self.folder / f"{name}.log"))


@contextlib.contextmanager
def running(folder):
    with contextlib.ExitStack() as stack:
        yield FlinkCluster(folder, stack)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with (
        contextlib.suppress(KeyboardInterrupt),
        tempfile.TemporaryDirectory(prefix="flink-") as folder,
        running(folder) as cluster,
    ):
        print(*cluster.flags, flush=True)
        # In a user namespace, the root directory seems to belong to nobody.
        user = " --user --preserve-credentials" if os.stat("/").st_uid else ""
        print(
            f"Begin a command with `nsenter --target {os.getpid()} --net{user}` to reach it. "
            f"The logs are in {folder}. Ctrl-C ends the cluster.",
            file=sys.stderr,
        )
        signal.pause()
