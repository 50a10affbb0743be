"""Records what a store was built from, so that it is built once and not mistaken for another."""

import dataclasses
import hashlib
import json
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from beamfed.data.rows import Part, Request
from beamfed.data.settings import Settings
from beamfed.data.store import Store
from beamfed.protos import store_pb2 as pb

_SOURCES_LISTED = 50  # the manifest must not grow with the population


def describe(request: Request, sources: Sequence[tuple[str, str]], stamp: str) -> str:
    """Returns the JSON for the manifest's `origin` field. Each source is a name and a digest."""
    return json.dumps(
        {
            "settings": _settings(request),
            "sources": sources[:_SOURCES_LISTED],
            "source_count": len(sources),
            "content": _digest(digest for _, digest in sources),
            "stamp": stamp,
        }
    )


def stamp_of(parts: Sequence[Part]) -> str:
    return _digest(part.stamp() for part in parts)


def saved_settings(store: Store) -> dict[str, Any]:
    return dict(_saved(store).get("settings", {}))


def saved_sources(manifest: pb.StoreManifest) -> tuple[list[tuple[str, str]], int]:
    """Returns the names and digests of a store's listed sources, and the count of all sources."""
    saved = json.loads(manifest.origin or "{}")
    return list(map(tuple, saved.get("sources", ()))), saved.get("source_count", 0)


def rename_sources(manifest: pb.StoreManifest, rename: Callable[[str], str]) -> None:
    if saved := json.loads(manifest.origin or "{}"):
        saved["sources"] = [(rename(name), digest) for name, digest in saved["sources"]]
        manifest.origin = json.dumps(saved)
    for append in manifest.appends:
        append.sources[:] = list(map(rename, append.sources))


def difference(store: Store, request: Request, parts: Sequence[Part]) -> str | None:
    """Says how the store differs from one built with this request and these parts, or None."""
    saved = _saved(store)
    if not saved:
        return "it does not say what it was built from"
    if store.manifest.appends:
        return "other data was appended to it"
    if saved["settings"].get("by_rule") and not request.by_rule:
        return "it was built for a private run"
    for name, value in _settings(request).items():
        if name != "by_rule" and (before := saved["settings"].get(name)) != value:
            if name == "like":
                return "it was built to match other training data"
            return f"it was built with {shown(name, before)}, not {shown(name, value)}"
    if saved["source_count"] != len(parts):
        return f"it was built from {saved['source_count']:,} sources, not {len(parts):,}"
    if saved["stamp"] == stamp_of(parts):
        return None
    digests = [part.digest() for part in parts]
    for (name, before), part, digest in zip(saved["sources"], parts, digests, strict=False):
        if before != digest:
            if name == part.name:
                return f"{name} has changed"
            return f"it was built from {name}, not {part.name}"
    return None if saved["content"] == _digest(digests) else "one of the files has changed"


def _saved(store: Store) -> dict[str, Any]:
    saved: dict[str, Any] = json.loads(store.manifest.origin or "{}")
    return saved


def _settings(request: Request) -> dict[str, Any]:
    found = {f.name: getattr(request.settings, f.name) for f in dataclasses.fields(Settings)}
    found["columns"] = dict(found["columns"])
    if not request.settings.split_into:
        # Only `split_into` uses the seed, so runs of any seed can share the store.
        found["seed"] = None
    if request.by_rule:
        found["by_rule"] = True
    if request.order_by is not None:
        found["order_by"] = request.order_by
    if request.like is not None:
        like = request.like.values()
        found["like"] = _digest(
            repr((c.name, c.dtype.str, c.shape, c.is_date, c.summary.as_written)) + c.preparation
            for c in like
        )
    return {"like": None, **json.loads(json.dumps(found))}


def shown(name: str, value: object) -> str:
    is_off = value is None or value is False or value in ([], {})
    return f"no `{name}`" if is_off else f"`{name}={value!r}`"


def _digest(texts: Iterable[str]) -> str:
    return hashlib.sha256(json.dumps(list(texts)).encode()).hexdigest()
