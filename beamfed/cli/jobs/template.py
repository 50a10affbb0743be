"""Writes a job file as a Dataflow template, which is exactly one Beam job."""

from collections.abc import Callable, Sequence
from typing import Any

from beamfed.cli import run, train
from beamfed.cli.jobs.steps import Step
from beamfed.cli.user_code import users_mistakes
from beamfed.runners.importing import import_beam
from beamfed.workflows.exporting import ExportSpec
from beamfed.workflows.spec import RunSpec

_SPEC_MAKERS: dict[str, Callable[..., RunSpec]] = {"train": train.spec_from, "run": run.spec_from}
_ONE_JOB = (
    "A template is one Beam job, so it holds one train or run step and then only export steps. "
    "Apply any other job file with a driver, such as a Cloud Run job that has the template's image."
)


def write_job_as_template(steps: Sequence[Step], location: str) -> None:
    """Writes one Beam job with a `train` or `run` step and the `export` steps after it."""
    import_beam()
    from beamfed.workflows.templates import write_template

    first, *others = steps
    exports = []
    for step in others:
        if step.name != "export":
            step.node.refuse(_ONE_JOB)
        given = _values(step)
        exports.append((given.pop("run"), ExportSpec(**given)))
    given = _values(first)
    if first.name not in _SPEC_MAKERS or given.pop("explain"):
        first.node.refuse(_ONE_JOB)
    first.reach_remote_files()
    spec = _SPEC_MAKERS[first.name](**given | {"detach": True})
    with users_mistakes():
        write_template(spec, exports, location)


def _values(step: Step) -> dict[str, Any]:
    return {name: value for name, value in step.context.params.items() if name != "as_json"}
