"""The privacy settings of a run."""

import logging
import os
from dataclasses import dataclass

from beamfed.errors import InputError, check_not_negative, check_positive
from beamfed.privacy.accounting import MOST_NOISE
from beamfed.records import files

MECHANISMS = ("gaussian", "blt")
_log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Privacy:
    """The settings of user-level differential privacy, for `bf.train(privacy=...)`.

    Give either `epsilon` or `noise_multiplier`.

    Attributes:
      epsilon: The most that the run may spend. The run uses the least noise that keeps its planned
        rounds within it. Unless there is a `budget`, it includes what was spent by the run that
        this one starts from.
      noise_multiplier: The standard deviation of the noise, as a multiple of the clip.
      delta: The default is 1e-5, or 0.1 divided by the number of training clients if that is less.
        A run that continues an earlier run's ledger takes that ledger's delta by default.
      clip: The norm to which updates are clipped. The default is 1, unless an aggregator clips.
      public_statistics: Declares that the columns' statistics, categories and label names are not
        secret, so that they are measured without noise.
      public_init: Declares that the run that this one starts from saw only public data.
      reproducible: Derives the secret key from the seed. This is for experiments, and gives no
        privacy.
      budget: A file that `bf.budget` created. The run is charged to it before it begins.
      mechanism: `gaussian`, the default, samples clients at random and draws independent noise.
        `blt` gives each client its turn at fixed intervals, and draws correlated noise.
    """

    epsilon: float | None = None
    noise_multiplier: float | None = None
    delta: float | None = None
    clip: float | None = None
    public_statistics: bool = False
    public_init: bool = False
    reproducible: bool = False
    budget: files.PathLike | None = None
    mechanism: str = MECHANISMS[0]

    def __post_init__(self) -> None:
        if (self.epsilon is None) == (self.noise_multiplier is None):
            raise InputError("A private run takes one of `epsilon` and `noise_multiplier`.")
        if self.epsilon is not None:
            check_positive("`epsilon`", self.epsilon)
        if self.noise_multiplier is not None:
            check_not_negative("`noise_multiplier`", self.noise_multiplier)
            if self.noise_multiplier and not 1 / MOST_NOISE <= self.noise_multiplier <= MOST_NOISE:
                raise InputError("`noise_multiplier` must be 0, or from 1e-6 to 1e6. Try 1.")
        if self.clip is not None:
            check_positive("The clip", self.clip)
        if self.delta is not None:
            check_delta(self.delta)
        if self.mechanism not in MECHANISMS:
            raise InputError(f"`mechanism` is gaussian or blt, not {self.mechanism!r}.")
        if self.budget is not None:
            if self.reproducible or self.noise_multiplier == 0:
                raise InputError(
                    "A run with no noise, or with reproducible noise, has no privacy, so it cannot "
                    "be charged to a `budget`. Leave out `budget`, or use secret noise."
                )
            # The path must be absolute, because workers start in another folder.
            object.__setattr__(self, "budget", files.absolute(os.fspath(self.budget)))

    def to_json(self) -> dict[str, float | bool | str]:
        """Returns the settings that were given, as a dict for JSON."""
        given = {k: v for k, v in vars(self).items() if v is not None and v is not False}
        if self.mechanism == MECHANISMS[0]:
            del given["mechanism"]
        return {k: v if isinstance(v, bool | str) else float(v) for k, v in given.items()}


def check_delta(delta: float) -> None:
    if not 0 < delta < 1:
        raise InputError(f"`delta` must be between 0 and 1, such as 1e-5, not {delta}.")


def warn_of_large_delta(delta: float, clients: int) -> None:
    if delta >= 1 / clients:
        _log.warning(
            "Delta %g allows a whole client of %d to be revealed. Choose one far under %.2g.",
            *(delta, clients, 1 / clients),
        )
