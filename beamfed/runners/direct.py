"""The DirectRunner, as one in-memory worker that builds a pipeline once and runs it many times.

Beam's own `DirectRunner` first tries to download Prism, so this goes straight to `FnApiRunner`.
All use of Beam's semi-internal calls is in this module.
"""

import uuid
import weakref
from collections.abc import Callable
from typing import Any

import apache_beam as beam
from apache_beam.runners.portability.fn_api_runner import FnApiRunner

# The element for the next run of each live pipeline, whose worker shares this process.
_first_elements: dict[str, Any] = {}


class ReusedPipeline:
    def __init__(self, build: Callable[[Any], object], options: Any) -> None:
        self._token = uuid.uuid4().hex
        self._runner = _ProtoKeepingRunner()
        self._pipeline = beam.Pipeline(self._runner, options)
        build(self._pipeline | beam.Impulse() | "Start" >> beam.Map(_first_element, self._token))
        weakref.finalize(self, _first_elements.pop, self._token, None)

    def run(self, element: Any) -> None:
        _first_elements[self._token] = element
        if self._runner.kept is None:
            self._pipeline.run(test_runner_api=False).wait_until_finish()
        else:
            self._runner.run_via_runner_api(*self._runner.kept).wait_until_finish()


class _ProtoKeepingRunner(FnApiRunner):
    """Keeps the pipeline's proto. Should Beam stop calling this hook, `run` is merely slower."""

    kept: Any = None

    def run_via_runner_api(self, pipeline_proto: Any, options: Any) -> Any:
        self.kept = pipeline_proto, options
        return super().run_via_runner_api(pipeline_proto, options)


def _first_element(_impulse: bytes, token: str) -> Any:
    return _first_elements[token]
