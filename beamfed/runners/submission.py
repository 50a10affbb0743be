"""Submits a job whose workers are elsewhere, with the options and files that it needs."""

import contextlib
import logging
import os
import re
import tempfile
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import apache_beam as beam
import grpc
from apache_beam.options import pipeline_options as flags
from apache_beam.portability.api import beam_job_api_pb2
from apache_beam.runners.dataflow.dataflow_runner import DataflowRunner
from apache_beam.runners.portability.job_server import StopOnExitJobServer
from apache_beam.runners.portability.portable_runner import PortableRunner

from beamfed.errors import InputError
from beamfed.runners.failures import JAVA_STACK, RunnerError
from beamfed.runners.host import interrupt_handler_kept
from beamfed.runners.options import add_default_flag, check_server_flags, parse_flags
from beamfed.runners.running import RunningJob
from beamfed.runners.staging import build_wheel

# Beam ends its streams of a job's states after --job_server_timeout, however well the job is going.
_NO_DEADLINE = 30 * 24 * 3600
_KEEP_WORKER_MILLISECONDS = 10_000
# By default Flink starts all the steps of a job at once, and a long job runs out of buffers.
_FLINK_MODE, _MOST_SHUFFLES_AT_ONCE = "--execution_mode_for_batch", 60
# Beam warns that any wheel may not suit the workers' platform. beamfed's is pure Python.
logging.getLogger("apache_beam.runners.portability.stager").addFilter(
    lambda record: not re.search(r"beamfed-[^/]*-none-any\.whl.*binary-compatible", str(record.msg))
)


@contextlib.contextmanager
def submitted(
    engine: Any,
    user_flags: Sequence[str],
    build: Callable[[Any], object],
    packages: Collection[str],
    extras: Collection[str],
    name: str,
    detached: bool = False,
) -> Iterator[RunningJob]:
    """Submits the pipeline that `build` fills. An error in the block cancels the job."""
    options = parse_flags(user_flags)  # parsed again, since Beam's runners modify their options
    cloud = options.view_as(flags.GoogleCloudOptions)
    cloud.job_name = cloud.job_name or name
    with tempfile.TemporaryDirectory(prefix="beamfed-") as folder:
        _add_defaults(engine, options, folder, packages, extras)
        server = options.view_as(flags.JobServerOptions)
        if detached and not options.view_as(flags.PortableOptions).job_endpoint:
            _keep_artifacts(engine, server)
        try:
            pipeline = beam.Pipeline(engine, options)
        except ValueError as error:
            raise InputError(f"In Beam's flags: {str(error).strip().splitlines()[-1]}") from None
        build(pipeline)
        given = options.get_all_options()
        if isinstance(engine, PortableRunner):
            shuffles = sum(label.endswith("GroupByKey") for label in pipeline.applied_labels)
            # The pipeline has its own copy of the options by now.
            _connect(engine, pipeline.options, is_long=shuffles > _MOST_SHUFFLES_AT_ONCE)
        job = RunningJob(pipeline, given, user_flags)
        try:
            yield job
        except BaseException:
            job.cancel()
            raise
    if options.view_as(flags.TestOptions).dry_run:
        raise InputError("The job was built, and nothing ran. Leave out --dry_run to submit it.")


def _keep_artifacts(engine: Any, server: Any) -> None:
    """Keeps the staged files. A job server that Beam starts would delete them when it exits."""
    if isinstance(engine, PortableRunner) and not server.artifacts_dir:
        server.artifacts_dir = tempfile.mkdtemp(prefix="beamfed-artifacts-")
        vars(engine).pop("started_server", None)


def _add_defaults(
    engine: Any, options: Any, folder: str, packages: Collection[str], extras: Collection[str]
) -> None:
    """Adds the defaults that suit beamfed to the user's flags."""
    setup, portable = options.view_as(flags.SetupOptions), options.view_as(flags.PortableOptions)
    setup.save_main_session = bool(setup.save_main_session)
    if isinstance(engine, PortableRunner) and portable.environment_cache_millis == 0:
        # Spark would start a new worker process for each stage, and a round has several stages.
        portable.environment_cache_millis = _KEEP_WORKER_MILLISECONDS
    if isinstance(engine, PortableRunner) and not portable.job_endpoint:
        # It comes first, so that a stack size of the user's own overrides it.
        server = options.view_as(flags.JobServerOptions)
        server.job_server_jvm_properties = [JAVA_STACK, *server.job_server_jvm_properties]
    if not isinstance(engine, DataflowRunner):
        # Beam runs `pip freeze` for every job, and only Dataflow shows the result.
        debug = options.view_as(flags.DebugOptions)
        debug.add_experiment("disable_logging_submission_environment")
        if portable.environment_type == "LOOPBACK" or not isinstance(engine, PortableRunner):
            return
    given = setup.extra_packages or []
    if not any(os.path.basename(path).startswith("beamfed-") for path in given):
        # Equal bits need equal library versions, so we pin them, unless the user gave an image.
        image = options.view_as(flags.WorkerOptions).sdk_container_image
        own_image = image or portable.environment_config or portable.environment_options
        setup.extra_packages = [build_wheel(folder, () if own_image else packages, extras), *given]


def _connect(engine: Any, options: Any, is_long: bool) -> None:
    """Connects to the job server, or starts one.

    This must run on the caller's thread, because Beam sets a signal handler.
    """
    portable = options.view_as(flags.PortableOptions)
    if not portable.job_endpoint:
        server = type(engine).default_job_server(engine, options)
        if isinstance(server, StopOnExitJobServer):  # Beam would start another for every job
            server = vars(engine).setdefault("started_server", server)
        engine.default_job_server = lambda _: server
    try:
        with interrupt_handler_kept():
            service = engine.create_job_service(options).job_service
    except grpc.FutureTimeoutError:
        raise RunnerError(
            f"No job server answered at {portable.job_endpoint} in "
            f"{portable.job_server_timeout} seconds. Start it, or check --job_endpoint."
        ) from None

    def server_flags() -> list[str]:
        request = beam_job_api_pb2.DescribePipelineOptionsRequest()
        described = service.DescribePipelineOptions(request, timeout=portable.job_server_timeout)
        return [f"--{option.name}" for option in described.options]

    # With --flink_submit_uber_jar there is no job server to ask.
    if not options.view_as(flags.FlinkRunnerOptions).flink_submit_uber_jar:
        check_server_flags(options, server_flags)
        if is_long and _FLINK_MODE in server_flags():
            add_default_flag(options, f"{_FLINK_MODE}=BATCH_FORCED")
    portable.job_server_timeout = _NO_DEADLINE
