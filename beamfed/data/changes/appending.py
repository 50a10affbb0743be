"""Adds rows to a store.

The new rows are partitioned like any other data, into a small store of their own, called a segment.
`linking.py` then makes the segment a part of the main store.
"""

import dataclasses
import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

from beamfed.data import marks, origin
from beamfed.data.changes import known_sources, linking, repeats, transaction
from beamfed.data.changes.transaction import Change
from beamfed.data.ingest import attempts, orders, pipeline
from beamfed.data.ingest.orders import Order
from beamfed.data.names import fold
from beamfed.data.rows import Request
from beamfed.data.settings import Settings, client_columns, client_setting, label_setting
from beamfed.data.states import CHANGES
from beamfed.data.store import Store, bare, is_store
from beamfed.errors import InputError
from beamfed.protos import store_pb2 as pb
from beamfed.records import files
from beamfed.runners import Runner

_NAMING = ("client", "client_per_file", "split_into")
_log = logging.getLogger(__name__)


class Appended(NamedTuple):
    store: Store
    append: pb.Append  # empty if there was nothing new
    passed_over: list[str]


class OvertakenError(Exception):
    """Another change to the store came first, and the segment cannot join it."""


def make_if_absent(order: Order, runner: Runner | None) -> Appended | None:
    """Builds the store if there is none. Returns None if the data still has to be appended.

    That is also the case if another process has just built a store of other data there.
    """
    if is_store(order.folder):
        # An earlier process may have been killed just after it wrote the manifest.
        attempts.tidy(order.folder)
        return None
    pipeline.build(order, runner or Runner())
    store = Store(order.folder)
    if origin.difference(store, order.request, order.parts):
        return None
    orders.warn_of_findings(store, with_notes=True)
    return Appended(store, linking.described(store, store.clients), [])


def for_store(order: Order) -> Order:
    """Returns the order with the settings and columns of the store that is in its folder."""
    store = Store(order.folder)
    settings = Settings(**_settings_for(store, order.request.settings, order.name))
    order_by, before = order.request.order_by, origin.saved_settings(store).get("order_by")
    if order_by is not None and before is not None:
        if order_by and _folded(order_by) != _folded(tuple(before)):
            raise _other_setting(order.name, "order_by", before, list(order_by))
        order_by = tuple(before)
    request = Request(settings, bare(store.columns), order_by, appending=True)
    return dataclasses.replace(order, request=request)


def _settings_for(store: Store, given: Settings, name: str) -> dict[str, Any]:
    """Returns the settings for reading new rows: the store's, unless the user gives others."""
    if store.manifest.arbitrary_clients:
        raise InputError(
            f"{name} holds test data that names no clients, so nothing can be appended to it. "
            "Partition all of the files into a new store."
        )
    saved, usual = origin.saved_settings(store), Settings()
    label = label_setting(saved.get("label") or store.manifest.label or None)
    saved |= {"client": client_setting(saved.get("client")), "label": label}
    own = {field.name: getattr(given, field.name) for field in dataclasses.fields(Settings)}
    chosen = {key: value for key, value in own.items() if value != getattr(usual, key)}
    # If the store's clients were named by its files' format, new files may name them in a column.
    for key in (*_NAMING, "label") if any(map(saved.get, _NAMING)) else ("label",):
        if key in chosen and _folded(chosen[key]) != _folded(saved.get(key)):
            raise _other_setting(name, key, saved.get(key), chosen[key])
        if saved.get(key):
            chosen.pop(key, None)  # the store's spelling of the name is used
    kept = {key: saved[key] for key in own if saved.get(key) is not None}
    found = own | {k: tuple(v) if isinstance(v, list) else v for k, v in kept.items()} | chosen
    return found | {"exclude": tuple(dict.fromkeys([*kept.get("exclude", ()), *given.exclude]))}


def _other_setting(name: str, key: str, before: object, now: object) -> InputError:
    return InputError(
        f"{name} was built with {origin.shown(key, before)}, and its new rows must be too, not "
        f"with {origin.shown(key, now)}."
    )


def _folded(setting: Any) -> object:
    is_names = isinstance(setting, str | tuple)
    return tuple(map(fold, client_columns(setting))) if is_names else setting or None


def append(order: Order, runner: Runner | None) -> Appended:
    """Appends the order's new sources to its store. The order must come from `for_store`."""
    was_overtaken = False
    while True:
        store = Store(order.folder)
        found = known_sources.sort_out(store, order.parts, is_thorough=was_overtaken)
        if not found.new:
            return Appended(store, pb.Append(), found.passed_over)
        folder = segment_folder(order.folder, repr([(part.name, part.size) for part in found.new]))
        segment = dataclasses.replace(order, folder=folder, parts=found.new)
        try:
            _build(order.folder, segment, runner or Runner())
            grown, joined = join(order.folder, segment.folder, found.changed)
            return Appended(grown, joined, found.passed_over)
        except OvertakenError:
            was_overtaken = True


def segment_folder(path: str, sources: str) -> str:
    """Returns a new segment's folder. `sources` must be the same for every try of one append."""
    return files.join(path, CHANGES, transaction.new_segment(sources))


def _build(path: str, segment: Order, runner: Runner) -> None:
    try:
        pipeline.build(segment, runner)
    except Exception:
        files.delete_tree(segment.folder)
        if _name_of(segment.folder) in Store(path).manifest.abandoned:
            raise OvertakenError from None
        raise


def join(path: str, folder: str, changed: Sequence[str] = ()) -> tuple[Store, pb.Append]:
    """Makes the segment in `folder` a part of the store. It is safe to repeat.

    `changed` names the segment's sources that have changed since the store took them in, and so may
    repeat rows that it has.
    """
    name, segment, warning = _name_of(folder), None, None

    def make(change: Change) -> pb.StoreManifest | None:
        nonlocal segment, warning
        manifest = change.store.manifest
        if any(append.segment == name for append in manifest.appends):
            return None
        if name in manifest.abandoned or not is_store(folder):
            raise OvertakenError
        segment = Store(folder)
        own = marks.marks_file(folder, segment.manifest.first_sources).read()
        if known_sources.holds(change.store, marks.of_kind(own, "content")).any():
            raise OvertakenError
        draft, pieces = linking.link(change, name, segment, own)
        transaction.abandon_segments(path, draft, but_for=name)
        warning = repeats.check(change.store, draft, pieces["position"], changed)
        return draft

    try:
        store = transaction.apply(path, make)
    except (InputError, OvertakenError):
        # After any other error the manifest may have been replaced, so the segment must stay.
        discard(path, folder)
        raise
    if segment:
        orders.warn_of_findings(segment, with_notes=True)
    if warning:
        _log.warning("%s", warning)
    return store, next(append for append in store.manifest.appends if append.segment == name)


def discard(path: str, folder: str) -> None:
    """Deletes a segment, unless it has joined the store."""
    if _name_of(folder) not in Store(path).manifest.changes:
        files.delete_tree(folder)


def _name_of(folder: str) -> str:
    return folder.rpartition("/")[2]
