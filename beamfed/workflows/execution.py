"""Takes a spec to its run. Both Python and the command line go through here."""

import logging
from functools import partial
from typing import TYPE_CHECKING, Any

from beamfed.data.dataset import build_store
from beamfed.rounds.jobs import job_for, scratch_folder
from beamfed.runners import Runner
from beamfed.runners.importing import import_beam
from beamfed.runs import outcome
from beamfed.runs.claim import claimed
from beamfed.runs.directory import RunDirectory
from beamfed.runs.permit import Permit
from beamfed.workflows.driver import drive
from beamfed.workflows.explain import explain_plan
from beamfed.workflows.latest import with_starting_run
from beamfed.workflows.model_file import write_model_of_stopped
from beamfed.workflows.progress import Watchers, watcher
from beamfed.workflows.setting_up import set_up
from beamfed.workflows.spec import RunSpec

if TYPE_CHECKING:
    from beamfed.workflows.run import Run

_log = logging.getLogger(__name__)


def execute(spec: RunSpec, progress: Watchers = None) -> "Run":
    """Starts or resumes the run. Returns when it has ended, or when a detached job has it."""
    # The runner comes first, because its flags may say how to reach the bucket of the runs.
    runner = Runner(spec.beam_flags)
    spec = with_starting_run(spec)
    if spec.detach:
        _detach(spec, runner)
    else:
        with watcher(progress, spec) as shown, claimed(spec.out, spec.beam_flags) as directory:
            try:
                drive(directory, spec, runner, shown)
            except KeyboardInterrupt:
                write_model_of_stopped(directory.path)
                raise
    # This import is slow, so it comes last, where the first round does not wait for it.
    from beamfed.workflows.run import Run

    return Run(spec.out)


def explain(spec: RunSpec) -> dict[str, Any]:
    """Describes what a round would do. Files are partitioned locally, in a temporary folder."""
    runner, spec = Runner(), with_starting_run(spec)
    with scratch_folder(runner) as folder:
        return explain_plan(set_up(spec, RunDirectory(folder), partial(build_store, runner=runner)))


def _detach(spec: RunSpec, runner: Runner) -> None:
    """Submits one job that runs without a driver, and returns without waiting for it."""
    runner.check_detachable()
    import_beam()
    from beamfed.workflows.whole_run import prepare

    with claimed(spec.out, spec.beam_flags) as directory:
        submission = prepare(
            directory, spec, runner, Permit.new(directory.path, "job", spec.rounds)
        )
        if not submission.numbers and outcome.status_of(directory.path) == "finished":
            _log.info("The run already has %d rounds, so no job is submitted.", submission.done)
            return
        submission.permit.take()
    # We release the folder's lock before submitting, because the job's first step takes it.
    with submission.permit.driving():
        whole_run = submission.transform(distributed=not runner.is_direct)
        job = job_for(runner, lambda first: first | whole_run, spec.backend, name=directory.path)
        submission.permit.record(job=job.detach(submission.first).to_json(), process=0)
    if not submission.is_whole:
        _log.warning(
            "One job holds at most %d rounds, so this one stops after round %d of %d. When it has "
            "ended, run the same command again to go on.",
            *(len(submission.numbers), submission.numbers[-1], submission.rounds),
        )
