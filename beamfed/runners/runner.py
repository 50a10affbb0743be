"""Where pipelines run."""

from collections.abc import Callable, Sequence
from typing import Any

from beamfed.errors import InputError
from beamfed.runners import failures
from beamfed.runners.options import host_logging_kept, import_beam, parse_flags

Build = Callable[[Any], object]


class Runner:
    """A Beam runner, chosen by Beam's own flags. With none, it is the DirectRunner."""

    def __init__(self, flags: Sequence[str] = ()) -> None:
        self.options = parse_flags(flags)
        standard = self.options.view_as(import_beam().options.pipeline_options.StandardOptions)
        self.name: str = (standard.runner or "Direct").split(".")[-1].lower().removesuffix("runner")
        if self.name == "dask":
            raise InputError("The Dask runner drops sinks silently. Choose another --runner.")

    @property
    def is_direct(self) -> bool:
        return self.name in ("direct", "switchingdirect", "fnapi")

    @property
    def rounds_per_job(self) -> int:
        """The default number of rounds in a job: more where a job is slow to start."""
        return 1 if self.is_direct else 10

    def check_paths(self, *paths: str) -> None:
        """Refuses paths that this runner's workers cannot reach."""

    def run(self, build: Build, element: Any = None) -> None:
        """Runs a pipeline once. See `Job`."""
        Job(self, build).run(element)


class Job:
    """A pipeline that may be run many times.

    `build` gets a PCollection of one element, the one given to `run`, and applies its transforms
    to it. Results leave through files. Worker code inside `reporting` fails with one message.
    """

    def __init__(self, runner: Runner, build: Build) -> None:
        self._runner = runner
        self._build = build
        self._reused: Any = None

    def run(self, element: Any = None) -> None:
        with host_logging_kept():
            try:
                self._run(element)
            except Exception as error:
                raise failures.explain(error) from error

    def _run(self, element: Any) -> None:
        if self._runner.is_direct:
            from beamfed.runners.direct import ReusedPipeline

            self._reused = self._reused or ReusedPipeline(self._build, self._runner.options)
            self._reused.run(element)
            return
        beam = import_beam()
        pipeline = beam.Pipeline(options=self._runner.options)
        self._build(pipeline | "Start" >> beam.Create([element]))
        pipeline.run().wait_until_finish()
