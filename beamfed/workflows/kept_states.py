"""Opens a run as it was after an earlier round whose state it has kept."""

from typing import TypeVar

from beamfed.data.names import listing, quote
from beamfed.errors import InputError, check_count
from beamfed.runs.stored import RunView, stored

_View = TypeVar("_View", bound=RunView)


def check_round(wanted: int | str) -> None:
    if not isinstance(wanted, str):
        check_count("`round`", wanted, 1)
    elif wanted != "best":
        raise InputError(f"`round` is a round's number, or best, not {quote(wanted)}.")


def kept_rounds(run: RunView) -> list[int]:
    return [n for n in stored(run).directory.stored_states() if 0 < n <= run.round]


def kept_state(run: _View, wanted: int | str) -> _View:
    """Returns the run as it was after round `wanted`, which is a number or "best"."""
    check_round(wanted)
    number = run.best_round if isinstance(wanted, str) else wanted
    if number is None:
        raise InputError(f"{run.path} has no best round. Train with `keep_best` to have one.")
    if number not in (kept := kept_rounds(run)):
        raise InputError(
            f"{run.path} has not kept the state of round {number}. It has those of: "
            f"{listing(list(map(str, kept)))}."
        )
    return at_round(run, number)


def at_round(run: _View, number: int) -> _View:
    """Returns the run as it was after round `number`, without checking that the state is kept."""
    earlier = type(run)(run.path)
    stored(earlier).commits = stored(run).commits[:number]
    earlier._client = run._client
    return earlier
