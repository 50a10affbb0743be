"""The choice of runner. If there are no flags, Beam is not imported until a pipeline runs."""

import functools
import importlib.util
import os
import re
from collections.abc import Sequence
from typing import Any

from beamfed.errors import InputError, import_extra, suggest
from beamfed.runners.clients import EXTRAS
from beamfed.runners.importing import host_logging_kept, import_beam
from beamfed.runners.job import Build, Job
from beamfed.runners.options import STALL_FLAG, parse_flags, split_stall_timeout

_LOCAL = ("direct", "switchingdirect", "fnapi")
_NAMES = [f"{name}Runner" for name in ("Direct", "Prism", "Flink", "Spark", "Portable", "Dataflow")]


class Runner:
    """A Beam runner, chosen by Beam's own flags. With none, it is the DirectRunner."""

    def __init__(self, flags: Sequence[str] = ()) -> None:
        self.stall_seconds, self.flags = split_stall_timeout(flags)
        # The extras of beamfed that the workers need. Any input file may turn out to hold sound.
        self.extras = {"audio"} if importlib.util.find_spec("soundfile") else set()
        with host_logging_kept():
            self._given: dict[str, Any] = self.options.get_all_options() if self.flags else {}
            self.name: str = (self.flag("runner") or "Direct").split(".")[-1].lower()
            self.name = self.name.removesuffix("runner")
            self._check()

    @functools.cached_property
    def options(self) -> Any:
        return parse_flags(self.flags)

    def flag(self, name: str) -> Any:
        return self._given.get(name)

    @property
    def is_direct(self) -> bool:
        """Whether the one worker is inside this process."""
        return self.name in _LOCAL and self.flag("direct_running_mode") in (None, "in_memory")

    @property
    def is_local(self) -> bool:
        """Whether it is the DirectRunner, in any of its modes."""
        return self.name in _LOCAL

    @property
    def parallelism(self) -> int | None:
        """How many workers the flags ask for, or None if they leave that to the runner."""
        if self.is_local:
            return self.flag("direct_num_workers") or (os.cpu_count() if self.flags else None)
        if self.name == "dataflow":
            names = ["max_num_workers", "num_workers"]
            return next(filter(None, map(self.flag, names)), None)
        master = re.fullmatch(r"local\[(\d+)\]", self.flag("spark_master_url") or "")
        if self.name == "spark" and master:
            return int(master[1])
        return self.flag("parallelism") if self.flag("parallelism") > 0 else None

    def check_paths(self, *paths: str) -> None:
        """Refuses paths that workers cannot reach, and records the extras that the paths need."""
        for scheme, extra in EXTRAS.items():
            if any(path.startswith(f"{scheme}://") for path in paths):
                self.extras.add(extra)
        local = next((path for path in paths if "://" not in path), None)
        if local and self.name == "dataflow":
            raise InputError(
                f"Dataflow's workers cannot reach the local path {local}. "
                "The data and `out` must both be under gs://."
            )
        if local and self._has_docker_workers():
            raise InputError(
                f"Workers in Docker cannot reach the local path {local}. Use gs:// or s3://, "
                "or workers that share this disk, such as --environment_type=LOOPBACK."
            )

    def check_detachable(self) -> None:
        """Refuses flags with which a job would end when the process that submitted it does."""
        if self.stall_seconds:
            raise InputError(f"No driver watches a detached job, so leave out {STALL_FLAG}.")
        if self.flag("dry_run"):
            raise InputError("A dry run submits no job to detach from. Leave out --dry_run.")
        if self.is_local or self.name == "dataflow":
            return
        has_server = self.flag("job_endpoint") not in (None, "embed")
        if not has_server and not (self.name == "flink" and self._has_flink_cluster()):
            other = "--flink_master=HOST:PORT of a cluster, or " if self.name == "flink" else ""
            raise InputError(
                f"Beam starts the {self.flag('runner')} inside this process, so a detached job "
                f"would end with it. Give {other}--job_endpoint=HOST:PORT of a job server that "
                "stays up. With no --runner, the job goes to a background process."
            )
        if self.flag("environment_type") == "LOOPBACK" or self._defaults_to_loopback():
            raise InputError(
                "LOOPBACK workers live inside this process, so a detached job would lose them. "
                "Give --environment_type=EXTERNAL, PROCESS or DOCKER."
            )

    def run(self, build: Build, element: Any = None, name: str = "") -> None:
        """Runs a pipeline once. See `Job`."""
        Job(self, build, name=name).run(element)

    @functools.cached_property
    def engine(self) -> Any:
        """Beam's own runner object. We avoid its `DirectRunner`, which tries to download Prism."""
        if self.name in _LOCAL:
            from apache_beam.runners.portability.fn_api_runner import FnApiRunner

            return FnApiRunner()
        given = self.flag("runner")
        try:
            return import_beam().runners.create_runner(given)
        except (ValueError, ImportError, AttributeError):
            raise InputError(
                f"There is no runner {given}.{suggest(given, _NAMES)} Choose {', '.join(_NAMES)}."
            ) from None

    def _has_docker_workers(self) -> bool:
        if self.name in _LOCAL or self.flag("environment_type"):
            return bool(self.flag("environment_type") == "DOCKER") and self.name not in _LOCAL
        return self.name in ("portable", "flink", "spark") and not self._defaults_to_loopback()

    def _defaults_to_loopback(self) -> bool:
        if self.flag("environment_type"):
            return False
        if self.name == "spark":
            return bool(self.flag("spark_master_url").startswith("local"))
        return self.name == "prism" or (self.name == "flink" and not self._has_flink_cluster())

    def _has_flink_cluster(self) -> bool:
        return self.flag("flink_master") not in ("[auto]", "[local]")

    def _check(self) -> None:
        if self.name in ("dask", "bundlebaseddirect", "interactive"):
            cause = "drops sinks silently" if self.name == "dask" else "is not supported"
            raise InputError(f"The {self.flag('runner')} {cause}. Choose another --runner.")
        if self.flag("streaming") or self.flag("template_location"):
            raise InputError(
                "Rounds are batch jobs that the driver waits for. "
                "Leave out --streaming and --template_location."
            )
        if self.is_direct:
            if self.stall_seconds:
                raise InputError(f"{STALL_FLAG} is for runners with separate workers.")
            if self.flag("job_endpoint"):
                raise InputError("--job_endpoint needs --runner=PortableRunner.")
            return
        needed = {"dataflow": ("project", "temp_location"), "portable": ("job_endpoint",)}
        if missing := [f"--{name}" for name in needed.get(self.name, ()) if not self.flag(name)]:
            raise InputError(f"The {self.flag('runner')} needs {' and '.join(missing)}.")
        if self.name == "dataflow":
            import_extra("google.cloud.storage", "gcp")
            self.check_paths(self.flag("temp_location"))
        for name in ("prism_location", "flink_job_server_jar"):
            if (path := self.flag(name)) and "://" not in path and not os.path.exists(path):
                raise InputError(f"There is no file {path}, which --{name} names.")
        _ = self.engine
