"""Opens a new run's privacy ledger, which includes what the runs before it have spent."""

import logging
from typing import NamedTuple

from beamfed.data.names import fold
from beamfed.data.origin import saved_settings
from beamfed.data.settings import client_columns
from beamfed.data.store import Store
from beamfed.errors import InputError
from beamfed.privacy.calibration import Schedule, open_ledger
from beamfed.privacy.ledger import Ledger
from beamfed.privacy.settings import Privacy, warn_of_large_delta
from beamfed.privacy.unit import Unit
from beamfed.records import files
from beamfed.runs.directory import is_run
from beamfed.runs.stored import RunView, StoredRun, stored

_log = logging.getLogger(__name__)


class Spent(NamedTuple):
    """The privacy that earlier runs have spent, and the unit that they protected."""

    ledger: Ledger  # It is closed, so it takes no more rounds.
    unit: Unit


def unit_of(store: Store) -> Unit:
    """Returns what counts as one client in this store, which is the unit that privacy protects."""
    settings = saved_settings(store)
    if settings.get("split_into"):
        return Unit(split_into=settings["split_into"])
    columns = tuple(map(fold, client_columns(settings.get("client"))))
    return Unit(columns, per_file=bool(settings.get("client_per_file")))


def _check_charged(run: StoredRun) -> None:
    """Refuses a run that may not have been charged to its budget yet.

    A run is charged just before its first round, but it stores its private estimates earlier.
    """
    if (ledger := run.manifest.facts.ledger) and ledger.budget and not run.rounds_spent:
        raise InputError(
            f"{run.path} has finished no round, and may not have been charged to its budget yet. "
            "Repeat its command first."
        )


def spent_by(run: StoredRun) -> Spent | None:
    """Returns what the run spent, or else what the last private run that it descends from spent."""
    facts, seen = run.manifest.facts, {run.path}
    # Release 1 did not carry a ledger through a run without privacy, so for its runs we follow
    # `init_from` back to the last private one.
    while not (facts.ledger or run.manifest.run_id):
        path = run.manifest.settings.get("init_from")
        if not path or path in seen or not is_run(path):
            return None
        run = StoredRun(path)
        facts, seen = run.manifest.facts, {*seen, path}
    if facts.ledger:
        _check_charged(run)
        return Spent(facts.ledger.closed(run.rounds_spent), facts.unit)
    return Spent(*facts.spent_before) if facts.spent_before else None


def new_ledger(
    privacy: Privacy, schedule: Schedule, store: Store, earlier: StoredRun | None
) -> Ledger:
    """Returns the ledger of a new private run, which continues that of `earlier` if it has one."""
    is_public = privacy.public_statistics or store.manifest.public
    from_public = earlier is not None and not earlier.manifest.facts.ledger
    if earlier and from_public and not (privacy.public_init or earlier.manifest.facts.public):
        raise InputError(
            f"{earlier.path} was trained without privacy, so a run that starts from it has none "
            "for the same clients. If its data is no secret, say so with `public_init=True`."
        )
    spent = spent_by(earlier) if earlier else None
    if earlier and spent and spent.unit != (unit := unit_of(store)):
        # An epsilon for a person and an epsilon for a site cannot be added up.
        raise InputError(
            f"{earlier.path} protects the clients of {spent.unit.describe()}, and this run those "
            f"of {unit.describe()}, so its ledger cannot carry over. Name the clients as it did."
        )
    caveats = {
        "reproducible": privacy.reproducible,
        # A run that starts from a public run inherits its features, and so their statistics.
        "public_statistics": is_public or from_public,
        "public_init": from_public,
        "old_store": not (is_public or store.manifest.tells_readings),
    }
    held = tuple(name for name, holds in caveats.items() if holds)
    ledger = open_ledger(privacy, schedule, held, spent.ledger if spent else None)
    warn_of_large_delta(ledger.delta, schedule.population)
    if spent and ledger.budget and spent.ledger.budget != ledger.budget:
        _log.warning(
            "The run of `init_from` spent epsilon %.4g that was not charged to %s. This run's "
            "model reveals that too, so its guarantee counts it, and the budget's total does not.",
            *(spent.ledger.epsilon(0), ledger.budget),
        )
    return ledger


def warn_if_not_charged(run: RunView, budget: files.PathLike | None) -> None:
    """Warns of private metrics that have no budget, if the run itself was charged to one."""
    if budget is None and (ledger := stored(run).manifest.facts.ledger) and ledger.budget:
        _log.warning(
            "The run was charged to the budget %s, but these metrics are not. If they are about "
            "the same clients, give that file as `budget`.",
            ledger.budget,
        )


def check_rounds(ledger: Ledger, rounds: int) -> None:
    if ledger.most_rounds is not None and rounds > ledger.most_rounds:
        raise InputError(
            f"The run's noise was chosen for {ledger.most_rounds} rounds, and {rounds} would "
            f"bring epsilon to {ledger.epsilon(rounds):.4g}. To spend more, start another `out` "
            "with `init_from` and a higher `epsilon`."
        )
