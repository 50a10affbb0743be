"""Writes a run and its exports as a Dataflow template: one job that the service starts later."""

import dataclasses
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import apache_beam as beam

from beamfed.data import builtin
from beamfed.errors import InputError
from beamfed.rounds.jobs import job_for
from beamfed.runners import Runner
from beamfed.runners.failures import located
from beamfed.runs import outcome
from beamfed.runs.claim import claimed
from beamfed.runs.permit import Permit
from beamfed.runs.stored import RunView
from beamfed.workflows.exporting import ExportSpec, export
from beamfed.workflows.latest import with_starting_run
from beamfed.workflows.spec import RunSpec
from beamfed.workflows.whole_run import prepare

Exports = Sequence[tuple[str, ExportSpec]]  # each with the path of its run


def write_template(spec: RunSpec, exports: Exports, location: str) -> None:
    """Writes the job to `location`.

    A finished run gets a job too, because a launch without a job fails. That job only exports.
    """
    runner = Runner(spec.beam_flags)
    if runner.name != "dataflow":
        raise InputError("A template is for --runner=DataflowRunner.")
    runner.check_detachable()
    spec = with_starting_run(spec)
    for run, wanted in exports:
        paths = run, wanted.file, wanted.no_worse_than, wanted.test
        runner.check_paths(
            *(str(path) for path in paths if path and not builtin.is_named(str(path)))
        )
    exports = [(run, dataclasses.replace(wanted, beam_flags=())) for run, wanted in exports]
    with claimed(spec.out, spec.beam_flags) as directory:
        last = outcome.read(directory.path)
        if last and last.keeper == "pipeline" and outcome.status_of(directory.path) == "running":
            raise InputError(
                f"An earlier job may still be running {directory.path}. Launch this one when that "
                "has ended, or after `beamfed cancel`."
            )
        # The job's id is not known here, and the service may never start the job. So the job takes
        # the permit itself, as a user's own pipeline does.
        permit = Permit.new(directory.path, "pipeline", spec.rounds, ends_with_process=False)
        submission = prepare(directory, spec, runner, permit)
        if not submission.is_whole:
            raise InputError(
                f"A template is one job, which holds at most {len(submission.numbers)} rounds. Ask "
                f"for `rounds={submission.numbers[-1]}`, and raise it in a later launch."
            )

    def build(first: Any) -> None:
        ended = first | submission.transform(distributed=True)
        if exports:
            ended | "Export" >> beam.Map(_export, exports)

    job_for(runner, build, spec.backend, name=directory.path).write_template(
        submission.first, location
    )


def _export(_: object, exports: Exports) -> None:
    """Runs the exports. A gate that does not hold fails the job, but the run stays finished."""
    # A gate may run a local pipeline of its own. That needs another thread, because Beam keeps the
    # state of the running step in this one.
    with located(), ThreadPoolExecutor(1) as aside:
        for run, wanted in exports:
            aside.submit(export, RunView(run), wanted).result()
