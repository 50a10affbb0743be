"""Chooses what a training run holds out. The choice is made once, and later runs inherit it."""

import logging
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from beamfed.data import holdout
from beamfed.data.holdout import Mode, Sides
from beamfed.data.sampling import Population
from beamfed.data.store import Store
from beamfed.errors import InputError
from beamfed.runs.manifest import Manifest

_IDS_SEEN = 3
_log = logging.getLogger(__name__)


def is_by_position(settings: Mapping[str, Any]) -> bool:
    """Returns whether these are the settings of a run that held data out as release 1 did."""
    return settings.get("test") == "held out" and "hold_out" not in settings


def inherited_mode(earlier: Manifest, asked: Mode | None) -> Mode | None:
    """Returns the hold-out mode for a run that starts from `earlier`, or None to leave it open.

    It warns if the new run may be tested on data that the earlier run trained on.
    """
    mode: Mode | None = earlier.settings.get("hold_out")
    if is_by_position(earlier.settings):
        # Release 1 left at least eight clients to train whenever it held clients out. With eight
        # or nine the mode cannot be told, and then the choice is left to the new data.
        if earlier.facts.clients < 8:
            mode = "rows"
        elif earlier.facts.clients > 9:
            mode = "clients"
    if mode is None:
        cause = "does not record what it held out, if anything"
    elif asked not in (None, mode):
        cause = f"held out {mode}, not {asked}"
    elif mode == "clients" and is_by_position(earlier.settings):
        cause = "held out other clients, since it is from release 1"
    else:
        return mode
    _log.warning(
        "The run of `init_from` %s. If it trained on what is held out now, the test metrics "
        "flatter this run.",
        cause,
    )
    return asked or mode


def split(store: Store, mode: Mode, spare_folder: str, capped: bool = True) -> Sides:
    """Divides the store into a training side and a test side.

    `capped` limits the number of test clients. A private test must not be capped, because one
    client's presence would then decide which others are in it.
    """
    most = holdout.MOST_TEST_CLIENTS if capped else store.clients
    if mode == "rows":
        return holdout.hold_out_rows(store, most)
    return holdout.hold_out_clients(store, spare_folder, most)


def choose(store: Store, spare_folder: str, private: bool) -> Mode:
    """Returns the default mode. A private run uses only the number of clients, which is public."""
    mode = holdout.usual_mode(store)
    if mode == "clients" and not private and not all(split(store, mode, spare_folder)):
        _log.warning(
            "All %d clients fall on one side by their ids, so rows are held out.", store.clients
        )
        return "rows"
    return mode


def warn_of_float_ids(store: Store) -> None:
    """Warns of ids such as `7.0`, which name another client than `7` does.

    pandas writes whole numbers in that way as soon as one cell of their column is blank.
    """
    ids = store.read(range(min(store.clients, _IDS_SEEN)), []).ids
    if all(re.fullmatch(r"\d+\.0", client) for client in ids):
        _log.warning(
            "The clients' ids look like %r, which is another client than %r, and may fall on the "
            "other side of the hold-out. Write ids in one way in all files.",
            *(ids[0], ids[0].removesuffix(".0")),
        )


def check_validation(store: Store, validation: Population) -> None:
    largest = max(store.sizes(validation.positions(np.arange(len(validation)))))
    if not validation.has_rows(np.arange(1, largest + 1)).any():
        raise InputError(
            "The clients have one row each, so none can be spared for validation. Leave out "
            "`validation`, `keep_best` and `patience`."
        )


def check_sides(sides: Sides, mode: Mode, asked: bool) -> None:
    """Refuses an empty training side. An empty test side is an error only if the user `asked`."""
    other = "rows" if mode == "clients" else "clients"
    advice = f"Give `hold_out={other!r}`, `test` data, or `eval_every=0`."
    if not sides.train:
        raise InputError(f"Every client is held out by its id, so none is left to train. {advice}")
    if not sides.test:
        cause = (
            "No client is held out by its id"
            if mode == "clients"
            else "The clients are too small to hold rows out"
        )
        if asked:
            raise InputError(f"{cause}, so nothing is left to test on. {advice}")
        _log.warning("%s, so this run has no test metrics. %s", cause, advice)
