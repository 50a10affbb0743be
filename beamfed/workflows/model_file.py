"""Adds the privacy guarantee to a run's model, and writes the run's own `model.npz`."""

import contextlib
import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from beamfed.errors import InputError
from beamfed.interop.model_files import MODEL_SUFFIXES
from beamfed.interop.saved import FILE_IN_RUN, SavedModel, to_npz
from beamfed.privacy.ledger import spent
from beamfed.privacy.statement import NO_GUARANTEE, guarantee, taken_as_public
from beamfed.records import files
from beamfed.runs import outcome
from beamfed.runs.directory import REACHED_FILE, is_run
from beamfed.runs.permit import Permit, RevokedError
from beamfed.runs.stored import RunView, stored


def is_model_file(path: files.PathLike) -> bool:
    """Returns whether `path` is named like a model file and is not a run's folder."""
    return str(path).lower().endswith(MODEL_SUFFIXES) and not is_run(path)


def write_model(run: RunView, permit: Permit) -> None:
    if stored(run).manifest.facts.ledger:
        permit.write(files.join(run.path, REACHED_FILE), b"%d\n" % stored(run).rounds_spent)
    permit.write(files.join(run.path, FILE_IN_RUN), to_npz(with_guarantee(run)))


def with_guarantee(run: RunView, gate: Mapping[str, Any] | None = None) -> SavedModel:
    """Returns the run's model, with its privacy guarantee in its metadata.

    `gate` has the epsilon and delta of the private test that the export passed, if there was one.
    """
    model, facts = run.saved_model(), stored(run).manifest.facts
    told: dict[str, Any] = {"guarantee": NO_GUARANTEE, "privacy": None}
    if ledger := facts.ledger:
        rounds = stored(run).rounds_spent
        privacy = spent(ledger, rounds) | {"clients": facts.unit.to_json()}
        privacy |= {"taken_as_public": taken_as_public(ledger), **({"gate": gate} if gate else {})}
        has_noise = math.isfinite(ledger.epsilon(rounds))
        told = {"guarantee": guarantee(ledger, rounds), "privacy": privacy if has_noise else None}
    return dataclasses.replace(model, metadata=model.metadata | told)


def write_model_of_stopped(path: str) -> None:
    """Writes the last round's model of a run that was interrupted or cancelled, if it has one."""
    found = outcome.read(path)
    if found is None or found.status != "stopped" or not is_run(path):
        return
    # An error here must not hide the interruption from the user. A later attempt will write the
    # model anyway.
    with contextlib.suppress(InputError, OSError, RevokedError):
        run = RunView(path)
        if stored(run).manifest.facts.features and run.round:
            # We may borrow a stopped run's token: nobody holds it, and the next attempt replaces
            # it.
            write_model(run, Permit(path, found.keeper, found, found.token))
