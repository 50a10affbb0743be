"""A Beam job, which can be run and waited for, or detached."""

import contextlib
import logging
import re
import uuid
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from beamfed.runners import failures
from beamfed.runners.importing import host_logging_kept, import_beam
from beamfed.runners.reference import JobRef
from beamfed.runners.watch import Watch, repeating

if TYPE_CHECKING:
    from beamfed.runners.runner import Runner

Build = Callable[[Any], object]

_ROUND_STALL_SECONDS = 3600
_JOB_STALL_SECONDS = 6 * 3600  # for a job that shows no progress until it ends
_log = logging.getLogger(__name__)


class Job:
    """A pipeline that may be run many times.

    Its results leave through files. If worker code fails inside `reporting`, the driver raises one
    clear message.

    Args:
        runner: Where the job runs.
        build: A function that applies the job's transforms to a PCollection of one element, which
            is the element given to `run`.
        packages: The distributions that workers install beside beamfed, at the driver's versions.
        modules: The modules whose code is pickled into the job.
        name: Text, such as a run's path, from which the job's name on the runner is made.
    """

    def __init__(
        self,
        runner: "Runner",
        build: Build,
        packages: Collection[str] = ("numpy",),
        modules: Collection[str] = (),
        name: str = "",
    ) -> None:
        self._runner, self._build, self._name = runner, build, name
        self._packages, self._modules = packages, modules
        self._reused: Any = None

    def run(self, element: Any = None, watch: Watch | None = None) -> None:
        """Runs the job and waits for it. After a `RunnerError`, another try may succeed."""
        watch = watch or Watch()
        with _using_beam():
            if self._runner.is_direct:
                return self._run_here(element, watch)
            usual = _ROUND_STALL_SECONDS if watch.advanced else _JOB_STALL_SECONDS
            with self._submitted(element, detached=False) as job:
                job.follow(watch, self._runner.stall_seconds or usual)

    def detach(self, element: Any = None) -> JobRef:
        """Submits the job, and returns as soon as it no longer needs this process."""
        self._runner.check_detachable()
        with _using_beam():
            if self._runner.is_local:
                return self._start_in_background(element)
            with self._submitted(element, detached=True) as job:
                ref: JobRef = job.reference()
            return ref

    def write_template(self, element: Any, location: str) -> None:
        """Stages the job's files, and writes a Dataflow template for it to `location`."""
        flag = f"--template_location={location}"
        with _using_beam(), self._submitted(element, detached=True, more_flags=[flag]) as job:
            # This returns once the template is written, since no job is submitted.
            job.follow(Watch(), _JOB_STALL_SECONDS)

    def _run_here(self, element: Any, watch: Watch) -> None:
        from beamfed.runners.direct import ReusedPipeline

        self._reused = self._reused or ReusedPipeline(self._build, self._runner.options)
        with repeating(watch.has_advanced, 0.2) if watch.advanced else contextlib.nullcontext():
            self._reused.run(element)

    def _start_in_background(self, element: Any) -> JobRef:
        from beamfed.runners import background, direct

        with self._for_other_processes():
            proto = direct.serialized(lambda p: self._fill(p, element), self._runner.options)
        ref = background.start(proto, self._runner.flags, job_name(self._name))
        _log.info("Started the job %s, as process %d.", ref.id, ref.process)
        return ref

    @contextlib.contextmanager
    def _submitted(
        self, element: Any, detached: bool, more_flags: Sequence[str] = ()
    ) -> Iterator[Any]:
        from beamfed.runners.submission import submitted

        def fill(pipeline: Any) -> None:
            self._fill(pipeline, element)

        runner, name = self._runner, job_name(self._name)
        with (
            self._for_other_processes(),
            submitted(
                runner.engine,
                [*runner.flags, *more_flags],
                fill,
                self._packages,
                runner.extras,
                name,
                detached,
            ) as job,
        ):
            yield job

    def _fill(self, pipeline: Any, element: Any) -> None:
        self._build(pipeline | "Start" >> import_beam().Create([element], reshuffle=False))

    @contextlib.contextmanager
    def _for_other_processes(self) -> Iterator[None]:
        from beamfed.runners.host import own_shuffle_keys
        from beamfed.runners.staging import code_by_value

        with code_by_value(self._modules), own_shuffle_keys():
            yield


def job_name(run: str) -> str:
    """Returns a unique name for a job. Dataflow allows 63 lowercase letters, digits and hyphens."""
    last_two = "-".join(run.rpartition("://")[2].rstrip("/").split("/")[-2:])
    words = re.sub("[^a-z0-9]+", "-", last_two.lower())[-46:].strip("-")
    return "-".join(filter(None, ["beamfed", words, uuid.uuid4().hex[:8]]))


@contextlib.contextmanager
def _using_beam() -> Iterator[None]:
    import_beam()
    from beamfed.runners.host import adapt_beam

    adapt_beam()
    with host_logging_kept(), failures.told_once():
        try:
            yield
        except Exception as error:
            explained = failures.explain(error)
            if explained is error:
                raise
            raise explained from error
