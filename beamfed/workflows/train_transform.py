"""`Train`: a whole run inside a user's own pipeline."""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import apache_beam as beam

from beamfed.data.dataset import Dataset, as_dataset
from beamfed.data.store import Store
from beamfed.errors import InputError, suggest
from beamfed.records import files
from beamfed.rounds.course import course_of
from beamfed.runners.theirs import RunnerOf
from beamfed.runs.claim import claimed
from beamfed.runs.permit import Permit
from beamfed.runs.stored import RunView
from beamfed.workflows.latest import with_starting_run
from beamfed.workflows.spec import ProcessSpec, RunSpec, TrainSpec
from beamfed.workflows.whole_run import for_workers, prepare, with_stores

_FOR_A_DRIVER = ("beam_flags", "detach", "progress", "retries")
_TO_COME: Any = "a store that the pipeline gives"


class Trained(NamedTuple):
    """Two PCollections, which get their elements once the run has finished."""

    metrics: Any  # a dict for each round of the run, as in `Run.history`
    run: Any  # the run's path


class Train(beam.PTransform):
    """A Beam transform that trains on a store. The result equals that of `bf.train`, bit for bit.

    Its input is a PCollection of one store or its path, such as `bf.WriteToStore` gives. If `data`
    is given, apply the transform to the pipeline itself instead. A pipeline that is run again
    resumes the run in `out`.

    Its output has two PCollections, which get their elements once the run has finished: `metrics`
    has a dict for each round, and `run` has the run's path.

    Args:
      algorithm: An algorithm such as `bf.fedavg(bf.models.mlp())`, or a process as `bf.run` takes
        it.
      data: What `bf.load` returns, or a store.
      out: The run's folder.
      settings: The other arguments of `bf.train`, or for a process those of `bf.run`. `test` may be
        a PCollection of one store too.
    """

    def __init__(
        self,
        algorithm: Any,
        data: Dataset | Store | None = None,
        *,
        out: files.PathLike,
        **settings: Any,
    ) -> None:
        super().__init__()
        for name in _FOR_A_DRIVER:
            if settings.pop(name, None):
                raise InputError(f"Train runs as its pipeline does, so it takes no `{name}`.")
        self._inputs = {}
        if isinstance(test := settings.get("test"), beam.PCollection):
            self._inputs["test"], settings["test"] = test, _TO_COME
        elif test is not None:
            settings["test"] = as_dataset(test)
        given = _TO_COME if data is None else as_dataset(data)
        self._spec = _spec(algorithm, {"data": given, "out": out, **settings})

    def display_data(self) -> dict[str, Any]:
        return dict(self._spec.about())

    # The result is a `Trained`. We do not annotate that, since Beam would take it for a type hint.
    def expand(self, stores: Any) -> Any:
        spec, pipeline, inputs = self._spec, stores.pipeline, dict(self._inputs)
        if isinstance(stores, beam.PCollection) != (spec.data is _TO_COME):
            raise InputError(
                "Give Train its data once: as in `store | bf.Train(algorithm, ...)`, or as in "
                "`pipeline | bf.Train(algorithm, data, ...)`."
            )
        if spec.data is _TO_COME:
            inputs["data"] = stores
        runner, spec = RunnerOf(pipeline), with_starting_run(spec)
        with claimed(spec.out) as directory:
            permit = Permit.new(directory.path, "pipeline", spec.rounds, runner.is_local)
            submission = (for_workers if inputs else prepare)(directory, spec, runner, permit)
            if not submission.is_whole:
                raise InputError(
                    f"One job holds at most {len(submission.numbers)} rounds, and this run needs "
                    f"{submission.rounds - submission.done:,} more. Ask for "
                    f"`rounds={submission.numbers[-1]}`, and raise it in a later pipeline, which "
                    "goes on from there. Or use `bf.train`, which submits as many jobs as it takes."
                )
        first = pipeline | "Start" >> beam.Create([submission.first], reshuffle=False)
        if inputs:
            first = _once_stores_are_there(first, inputs)
        ended = first | "Run" >> submission.transform(distributed=not runner.is_direct)
        run = ended | "Path" >> beam.Map(_path).with_output_types(str)
        return Trained(run | "History" >> beam.FlatMap(_history), run)


def _spec(algorithm: Any, settings: dict[str, Any]) -> RunSpec:
    is_process = isinstance(algorithm, tuple | list) or not hasattr(algorithm, "bind")
    kind, first = (ProcessSpec, "process") if is_process else (TrainSpec, "algorithm")
    known = [field.name for field in dataclasses.fields(kind)]
    for name in settings:
        if name not in known:
            raise InputError(f"Train takes no `{name}` for this {first}.{suggest(name, known)}")
    return kind(**{first: algorithm}, **settings)


def _once_stores_are_there(errand: Any, inputs: dict[str, Any]) -> Any:
    named = [
        elements | f"Name{name.capitalize()}" >> beam.Map(_named, name)
        for name, elements in {"errand": errand, **inputs}.items()
    ]
    return (
        named
        | beam.Flatten()
        | "WaitForStores" >> beam.GroupByKey()
        | "TakeStores" >> beam.Map(with_stores, tuple(inputs))
    )


def _named(element: Any, name: str) -> tuple[int, Any]:
    return 0, (name, element)


def _path(ticket: Any) -> str:
    return course_of(ticket).directory.path


def _history(run: str) -> Iterator[dict[str, Any]]:
    yield from RunView(run).history
