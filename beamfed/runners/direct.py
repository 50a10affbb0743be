"""The DirectRunner, as one in-memory worker that builds a pipeline once and runs it many times.

Beam's own `DirectRunner` first tries to download Prism, so this goes straight to `FnApiRunner`.
All of Beam's semi-internal calls for that are in this module.
"""

import contextlib
import uuid
import weakref
from collections.abc import Callable
from typing import Any

import apache_beam as beam
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.runners.portability.fn_api_runner import FnApiRunner
from apache_beam.runners.portability.fn_api_runner.worker_handlers import EmbeddedWorkerHandler
from apache_beam.transforms.environments import EmbeddedPythonEnvironment

from beamfed.runners import handing

# The element for the next run of each live pipeline, whose worker shares this process.
_first_elements: dict[str, Any] = {}


class ReusedPipeline:
    """A pipeline that is built once, and then run in this process with different first elements."""

    def __init__(self, build: Callable[[Any], object], options: Any) -> None:
        self._token = uuid.uuid4().hex
        self._runner = _KeepingRunner()
        self._pipeline = beam.Pipeline(self._runner, options.view_as(_KeepingOptions))
        build(self._pipeline | beam.Impulse() | "Start" >> beam.Map(_first_element, self._token))
        weakref.finalize(self, _first_elements.pop, self._token, None)
        weakref.finalize(self, self._runner.release_worker)

    def run(self, element: Any) -> None:
        _first_elements[self._token] = element
        try:
            if self._runner.can_repeat:
                with handing.within_this_thread():
                    self._runner.repeat()
            else:
                self._runner.release_worker()
                self._pipeline.run(test_runner_api=False).wait_until_finish()
        except BaseException:
            self._runner.release_worker()
            raise


def serialized(fill: Callable[[Any], object], options: Any) -> bytes:
    """Returns the pipeline that `fill` builds as a serialized proto, for another process to run."""
    pipeline = beam.Pipeline(FnApiRunner(), options)
    fill(pipeline)
    proto = pipeline.to_runner_api(default_environment=EmbeddedPythonEnvironment.default())
    return bytes(proto.SerializeToString())


class _KeepingOptions(PipelineOptions):
    """Options that cache their views.

    Beam asks for a view at every transform, and each new view parses the flags again.
    """

    def view_as(self, cls: type) -> Any:
        views = self.__dict__.setdefault("_views", {})
        if cls not in views:
            views[cls] = super().view_as(cls)
        return views[cls]


class _KeepingRunner(FnApiRunner):
    """A runner that keeps a pipeline's fused stages and its worker, to run the pipeline again.

    Making the stages and setting up the DoFns is most of a small job's time. We capture them in
    `_execute_bundle`. If a later Beam stops calling that method, jobs are slower but still correct.
    """

    _worker: Any = None
    # For each stage: its bundle context, and the inputs of its first bundle.
    _stages: tuple[tuple[Any, dict[str, Any]], ...] = ()

    @property
    def can_repeat(self) -> bool:
        """Whether the stages were a plain chain, in which each feeds only the next."""
        stages = [bundles for bundles, _ in self._stages]
        if not stages or any(bundles.stage_timer_outputs for bundles in stages):
            return False
        outputs = [len(bundles.stage_data_outputs) for bundles in stages]
        is_whole = len(stages) == len(stages[0].execution_context.stages)
        return is_whole and outputs == [1] * (len(stages) - 1) + [0]

    def repeat(self) -> None:
        inputs = self._stages[0][1]
        for number, (bundles, _) in enumerate(self._stages, 1):
            outputs = bundles.stage_data_outputs
            self._get_bundle_manager(bundles).process_bundle(inputs, outputs, {}, {})
            for transform, buffer in outputs.items():
                (reader,) = self._stages[number][1]
                inputs = {reader: bundles.get_buffer(buffer, transform)}
                del bundles.execution_context.pcoll_buffers[buffer]

    def _execute_bundle(self, context: Any, bundles: Any, given: Any, *args: Any) -> Any:
        workers = getattr(bundles, "worker_handlers", [])
        # A worker reads side inputs from the job that created it, so it cannot be reused if there
        # are any.
        has_side_inputs = any(getattr(context, "side_input_descriptors_by_stage", {0: 1}).values())
        if [type(worker) for worker in workers] == [EmbeddedWorkerHandler] and not has_side_inputs:
            if self._worker is None:
                self._worker = workers[0]
                self._worker.close = lambda: None
                _stop_measuring(self._worker)
            inputs = dict.fromkeys(given.data) if self._stages else dict(given.data)
            self._stages = (*self._stages, (bundles, inputs))
        return super()._execute_bundle(context, bundles, given, *args)

    def release_worker(self) -> None:
        if self._worker is not None:
            self._worker.stop_worker()
        self._worker, self._stages = None, ()


def _stop_measuring(worker: Any) -> None:
    """Turns off the worker's metrics, which nothing reads and which cost more than a small round.

    Each bundle would start a thread that samples its time, and then wait for that thread to wake.
    """
    with contextlib.suppress(AttributeError):
        cache, get = worker.bundle_processor_cache, worker.bundle_processor_cache.get

        def unmeasured(*arguments: Any) -> Any:
            processor = get(*arguments)
            with contextlib.suppress(AttributeError):
                processor.state_sampler.start = lambda: None
                processor.monitoring_infos = list
            return processor

        cache.get = unmeasured


def _first_element(_impulse: bytes, token: str) -> Any:
    return _first_elements[token]
