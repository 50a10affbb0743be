"""`train` and `run`, which build a run's spec from their arguments and execute it."""

from collections.abc import Callable, Mapping, Sequence

from beamfed.data.dataset import Dataset, as_dataset
from beamfed.data.holdout import Mode
from beamfed.data.store import Store
from beamfed.federated.computation import Computation
from beamfed.graph.types import Type
from beamfed.learning.algorithm import Algorithm
from beamfed.privacy.settings import Privacy
from beamfed.records import files
from beamfed.workflows.execution import execute
from beamfed.workflows.progress import Watchers
from beamfed.workflows.run import Run
from beamfed.workflows.spec import ProcessSpec, RunSpec, TrainSpec


def train(
    algorithm: Algorithm,
    data: Dataset | Store,
    *,
    out: files.PathLike,
    rounds: int = TrainSpec.rounds,
    cohort: int | None = None,
    test: Dataset | Store | None = None,
    hold_out: Mode | None = None,
    eval_every: int = TrainSpec.eval_every,
    privacy: Privacy | None = None,
    labels: Sequence[object] = (),
    scales: Mapping[str, tuple[float, float]] | None = None,
    categories: Mapping[str, Sequence[object]] | None = None,
    on_drift: str = TrainSpec.on_drift,
    validation: bool = False,
    keep_best: str | None = None,
    patience: int | None = None,
    pooled: bool = False,
    seed: int = RunSpec.seed,
    threads: int | None = None,
    backend: str = RunSpec.backend,
    init_from: files.PathLike | None = None,
    work_units: int | None = None,
    rounds_per_job: int | None = None,
    retries: int = RunSpec.retries,
    detach: bool = False,
    beam_flags: Sequence[str] = (),
    progress: Watchers = None,
) -> Run:
    """Trains until `rounds` are committed in `out`. The same call resumes an unfinished run.

    Args:
      algorithm: An algorithm, such as `bf.fedavg(bf.models.mlp())`.
      data: What `bf.load` returns, or a store.
      out: The run's folder.
      cohort: The number of clients in a round, or in a private run their expected number. By
        default it is 20.
      test: The data to test on. By default, a share of `data` is held out.
      hold_out: What to hold out: `clients`, or `rows` of each client. By default it is clients, if
        there are ten or more.
      eval_every: The number of rounds between evaluations. With 0 there are no evaluations, and
        nothing is held out.
      privacy: A `bf.Privacy`, which makes the run differentially private for each client.
      labels: The names of the classes, in place of those found in the data.
      scales: The mean and standard deviation of numeric columns, in place of those of the data.
      categories: The names that each of these columns may hold. Any other name counts as missing.
      init_from: A run whose last state, features and privacy ledger this run starts from.
        `latest:runs/*` means the newest finished run in `runs`.
      on_drift: What to do if the data is unlike that of `init_from`: `warn`, or `fail` with a
        `GateError`.
      validation: Whether to set some of each training client's rows aside, and report
        `validation/...` on them. The test rows stay the same. `keep_best` and `patience` imply it.
      keep_best: A validation metric, such as `loss`. The run keeps the state that is best by it,
        for `round="best"`. `main` means the task's main metric. Put `min:` or `max:` before a
        metric of your own.
      patience: The run finishes after this many evaluations in a row without a new best.
      pooled: Whether to train on all the clients' rows as if one client had them. The test data
        stays the same.
      threads: The number of threads that a worker computes clients on.
      backend: `numpy` or `xla`.
      work_units: The number of parts that a cohort is cut into, which is how many workers it can
        occupy. It fixes the order of the sums, and so the last bits of the result.
      rounds_per_job: The number of rounds in one Beam job. By default it is chosen to suit the
        runner.
      retries: How many times in a row a failed job is submitted again.
      detach: Whether to submit one job that does all the work, and return at once. `Run.wait` waits
        for that job.
      beam_flags: Beam's flags, such as `["--runner=FlinkRunner"]`.
      progress: True shows a progress bar. A function is called after each round with a dict of
        `round` and its metrics. A list may hold both.

    Raises:
      DivergedError: If the loss blew up, or the last round had no client with a finite update.
    """
    spec = TrainSpec(
        algorithm=algorithm,
        data=as_dataset(data),
        test=None if test is None else as_dataset(test),
        hold_out=hold_out,
        eval_every=eval_every,
        privacy=privacy,
        labels=labels,
        scales=scales,
        categories=categories,
        on_drift=on_drift,
        validation=validation,
        keep_best=keep_best,
        patience=patience,
        pooled=pooled,
        out=out,
        rounds=rounds,
        cohort=cohort,
        seed=seed,
        threads=threads,
        backend=backend,
        init_from=init_from,
        work_units=work_units,
        rounds_per_job=rounds_per_job,
        retries=retries,
        detach=detach,
        beam_flags=beam_flags,
    )
    return execute(spec, progress)


def run(
    process: Sequence[Computation] | Callable[[Type], Sequence[Computation]],
    data: Dataset | Store,
    *,
    out: files.PathLike,
    rounds: int = ProcessSpec.rounds,
    cohort: int | None = None,
    seed: int = RunSpec.seed,
    threads: int | None = None,
    backend: str = RunSpec.backend,
    init_from: files.PathLike | None = None,
    work_units: int | None = None,
    rounds_per_job: int | None = None,
    retries: int = RunSpec.retries,
    detach: bool = False,
    beam_flags: Sequence[str] = (),
    progress: Watchers = None,
) -> Run:
    """Runs rounds of your own process. The same call resumes an unfinished run.

    `process` is a pair of computations (initialize, next), or a function that makes the pair from
    the type of one client's data. The other arguments are as in `train`.
    """
    spec = ProcessSpec(
        process=process,
        data=as_dataset(data),
        out=out,
        rounds=rounds,
        cohort=cohort,
        seed=seed,
        threads=threads,
        backend=backend,
        init_from=init_from,
        work_units=work_units,
        rounds_per_job=rounds_per_job,
        retries=retries,
        detach=detach,
        beam_flags=beam_flags,
    )
    return execute(spec, progress)
