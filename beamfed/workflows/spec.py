"""The spec of a run: all that a user says about it, with each default and each check.

`bf.train`, `bf.run` and the command line each build a spec, and a run's manifest stores it. The
command line reads its defaults from here, so this module imports nothing that is slow.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

from beamfed.errors import InputError, check_count

if TYPE_CHECKING:
    from beamfed.data.dataset import Dataset
    from beamfed.data.holdout import Mode
    from beamfed.learning.algorithm import Algorithm
    from beamfed.privacy.settings import Privacy
    from beamfed.records.files import PathLike

USUAL_COHORT = 20
BACKENDS = ("numpy", "xla")
HOLD_OUT_MODES = ("clients", "rows")
ON_DRIFT = ("warn", "fail")
MAIN_METRIC = "main"  # As `keep_best`, it means accuracy, RMSE or F1, as suits the task.
_MOST_ROUNDS_A_JOB = 1000
_MOST_THREADS = 4096
_MOST_WORK_UNITS = 1 << 16


@dataclass(frozen=True, kw_only=True)
class RunSpec:
    """The settings that every run has. `bf.train` describes the fields."""

    data: "Dataset"
    out: "PathLike"
    rounds: int
    cohort: int | None = None
    seed: int = 0
    backend: str = "numpy"
    init_from: "PathLike | None" = None
    work_units: int | None = None
    # These say where and how quickly it runs, and change no bit of the result.
    threads: int | None = None
    rounds_per_job: int | None = None
    retries: int = 0
    detach: bool = False
    beam_flags: Sequence[str] = ()

    def __post_init__(self) -> None:
        check_count("`rounds`", self.rounds, 1)
        check_threads(self.threads)
        if self.backend not in BACKENDS:
            raise InputError(f"There is no backend {self.backend!r}. `backend` is numpy or xla.")
        if self.cohort is not None:
            check_count("`cohort`", self.cohort, 1)
        if self.work_units is not None:
            check_count("`work_units`", self.work_units, 1, _MOST_WORK_UNITS)
        check_count("`retries`", self.retries, 0)
        if self.retries and self.detach:
            raise InputError(
                "`retries` needs a driver, and with `detach=True` there is none. Leave one out. "
                "A cluster retries a job's failed steps by itself."
            )
        if self.rounds_per_job is not None:
            check_count("`rounds_per_job`", self.rounds_per_job, 1)
            if min(self.rounds_per_job, self.rounds) > _MOST_ROUNDS_A_JOB:
                raise InputError(f"`rounds_per_job` is at most {_MOST_ROUNDS_A_JOB:,}.")

    @property
    def validates(self) -> bool:
        return False

    def with_absolute_paths(self) -> Self:
        """Returns the spec with absolute paths, since a worker starts in another folder."""
        init_from = None if self.init_from is None else _absolute(self.init_from)
        return replace(self, out=_absolute(self.out), init_from=init_from)

    def about(self) -> dict[str, str | int]:
        """Returns the settings that a runner shows beside the job."""
        shown = {"rounds": self.rounds, "cohort": self.cohort, "work_units": self.work_units}
        known = {name: int(value) for name, value in shown.items() if value}
        return {"run": str(self.out), **known, "seed": int(self.seed), "backend": self.backend}


@dataclass(frozen=True, kw_only=True)
class ProcessSpec(RunSpec):
    """The spec of a run of the user's own process, as `bf.run` takes it."""

    process: Any  # a pair (initialize, next), or a function that makes one
    rounds: int = 1


@dataclass(frozen=True, kw_only=True)
class TrainSpec(RunSpec):
    """The spec of a training run. `bf.train` describes the fields."""

    algorithm: "Algorithm"
    rounds: int = 100
    test: "Dataset | None" = None
    hold_out: "Mode | None" = None
    eval_every: int = 10
    privacy: "Privacy | None" = None
    labels: Sequence[object] = ()
    scales: Mapping[str, tuple[float, float]] | None = None
    categories: Mapping[str, Sequence[object]] | None = None
    on_drift: str = "warn"
    validation: bool = False
    keep_best: str | None = None
    patience: int | None = None
    pooled: bool = False

    @property
    def chooses(self) -> bool:
        """Whether the run keeps track of its best round."""
        return self.keep_best is not None or self.patience is not None

    @property
    def validates(self) -> bool:
        """Whether the run sets rows aside for validation."""
        return self.validation or self.chooses

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("`eval_every`", self.eval_every, 0)
        if not hasattr(self.algorithm, "bind"):
            raise InputError(
                f"train takes an algorithm, such as bf.fedavg(model), not {self.algorithm!r}."
            )
        if self.privacy is not None and not hasattr(self.privacy, "noise_multiplier"):
            raise InputError(f"Give privacy as in bf.Privacy(epsilon=3), not as {self.privacy!r}.")
        if self.hold_out not in (None, *HOLD_OUT_MODES):
            raise InputError(f"`hold_out` is 'clients' or 'rows', not {self.hold_out!r}.")
        if self.hold_out and (self.test is not None or not self.eval_every):
            raise InputError("With `test` or `eval_every=0` nothing is held out. Drop `hold_out`.")
        if self.init_from is not None and _absolute(self.init_from) == _absolute(self.out):
            raise InputError("`init_from` starts a new run, so `out` must be another folder.")
        if self.on_drift not in ON_DRIFT:
            raise InputError(f"`on_drift` is 'warn' or 'fail', not {self.on_drift!r}.")
        if self.pooled and (self.privacy is not None or self.cohort is not None):
            raise InputError("With `pooled` there is one client, so no `cohort` and no privacy.")
        if self.pooled and getattr(self.algorithm, "is_personal", False):
            raise InputError("With `pooled` there is one client, so there are no personal models.")
        if self.privacy is not None and hasattr(self.algorithm, "check_parts_are_private"):
            self.algorithm.check_parts_are_private()
        self._check_choosing()

    def _check_choosing(self) -> None:
        if not isinstance(self.keep_best, str | None):
            raise InputError(f"`keep_best` names a metric, such as loss, not {self.keep_best!r}.")
        if self.patience is not None:
            check_count("`patience`", self.patience, 1)
        if self.validates and not self.eval_every:
            raise InputError(
                "With `eval_every=0` nothing is evaluated. Raise it, or leave out `validation`, "
                "`keep_best` and `patience`."
            )
        if self.chooses and self.privacy is not None:
            raise InputError(
                "A private run's metrics have no noise, so choosing a round by them would reveal "
                "something of the data, and epsilon would not hold. Leave out `keep_best` and "
                "`patience`."
            )


def _absolute(path: "PathLike") -> str:
    from beamfed.records import files

    return files.absolute(path)


def check_threads(threads: int | None) -> None:
    if threads is not None:
        check_count("`threads`", threads, 1)
        if threads > _MOST_THREADS:
            raise InputError(f"`threads` is at most {_MOST_THREADS:,}.")
