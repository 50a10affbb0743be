"""An order, which describes a store to build, and the checks of it that need no Beam job."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from beamfed.data import origin
from beamfed.data.ingest import attempts, steps
from beamfed.data.ingest.survey import Survey, check_start, surveyed
from beamfed.data.rows import Part, Request
from beamfed.data.settings import label_columns
from beamfed.data.store import Store
from beamfed.errors import InputError
from beamfed.records import files, ownership
from beamfed.terminal import counted

_log = logging.getLogger(__name__)
_RUN_MANIFEST = "run.tfrecord"  # a store beside this file is a run's own copy of its data
_UNSTARTED_RUN = (ownership.MARK, "status.json")  # what a job leaves if it stops before round 1
_BYTES_CHECKED_WHOLE = 2**22


@dataclass(frozen=True)
class Order:
    folder: str
    name: str  # of the folder, as the user wrote it
    request: Request
    parts: Sequence[Part]
    public: bool


def open_store(order: Order) -> Store:
    """Opens the store in the order's folder. Raises InputError if it is not the ordered store."""
    store = Store(order.folder)
    difference = origin.difference(store, order.request, order.parts)
    if difference is None:
        return store
    above = os.path.dirname(order.folder)
    if files.exists(files.join(above, _RUN_MANIFEST)):
        raise InputError(
            f"The run {os.path.dirname(order.name)} began with other data than this: {difference}. "
            f"Choose another `out`, or give the run's own copy as the data: {order.name}"
        )
    if all(files.exists(files.join(above, name)) for name in _UNSTARTED_RUN):
        raise InputError(
            f"An earlier attempt at the run {os.path.dirname(order.name)} trained nothing, but "
            f"left a copy of other data than this: {difference}. Delete that copy, {order.name}, "
            "and repeat the command."
        )
    raise InputError(
        f"{order.name} holds another store: {difference}. Choose another `out`, or delete it. "
        "To add rows to it, partition with `append=True`."
    )


def warn_of_findings(store: Store, with_notes: bool) -> None:
    for cause, count in sorted(store.manifest.skipped_rows.items()):
        _log.warning("Left out %s with %s.", counted(count, "row"), cause)
    if with_notes:
        for note in store.manifest.notes:
            _log.warning("%s", note)


def check_new(order: Order) -> None:
    """Raises for the mistakes that show in the folder and in the first few megabytes of data."""
    attempts.check(order.folder)
    if sum(part.size for part in order.parts) > _BYTES_CHECKED_WHOLE:
        check_start(order.parts[0], order.request)
        return
    surveys = [Survey(part.name) for part in order.parts]
    for part, survey in zip(order.parts, surveys, strict=True):
        for _ in surveyed(part, order.request, survey, skip=True):
            pass
    steps.check(surveys, order.request)


def display_data(order: Order) -> dict[str, Any]:
    """Returns what a runner's page shows about the job."""
    settings = order.request.settings
    shown = {
        "store": order.folder,
        "first_source": order.parts[0].name if order.parts else None,
        "sources": len(order.parts),
        "client": ", ".join(order.request.client_columns),
        "label": ", ".join(label_columns(settings)),
        "split_into": settings.split_into,
        "order_by": ", ".join(order.request.order_by or ()),
    }
    return {key: value for key, value in shown.items() if value}
