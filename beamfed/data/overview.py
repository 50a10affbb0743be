"""Describes a store in figures: its columns, its clients' sizes and its label skew."""

import datetime
from typing import Any

import numpy as np

from beamfed.data.store import Column, Store
from beamfed.protos import store_pb2 as pb
from beamfed.records.tensors import STRING, Array

# Label skew is measured on evenly spaced clients, so that it costs the same for any store.
_SAMPLED_CLIENTS = 2000
_SAMPLED_BYTES = 2**28
_MOST_NUMERIC_CLASSES = 100
_BINS = 10


def overview(store: Store) -> dict[str, Any]:
    sizes = store.all_sizes()
    sizes = sizes if len(sizes) else np.zeros(1, np.int64)  # every client was forgotten
    spread = np.quantile(sizes, [0, 0.1, 0.5, 0.9, 1], method="inverted_cdf").tolist()
    manifest = store.manifest
    return {
        "clients": store.clients,
        "examples": store.examples,
        "columns": {name: _column(column) for name, column in store.columns.items()},
        "client_sizes": dict(zip(["min", "p10", "median", "p90", "max"], spread, strict=True)),
        "label": manifest.label or None,
        "label_skew": _label_skew(store, store.column(manifest.label)) if manifest.label else None,
        "skipped_rows": dict(sorted(manifest.skipped_rows.items())),
        "arbitrary_clients": manifest.arbitrary_clients,
        "notes": list(manifest.notes),
        "appends": list(map(append_facts, manifest.appends)),
        "forgotten_clients": manifest.forgotten_clients,
        "fingerprint": store.fingerprint,
    }


def append_facts(append: pb.Append) -> dict[str, Any]:
    when = datetime.datetime.fromtimestamp(append.time, datetime.UTC)
    return {
        "time": when.isoformat() if append.time else None,
        "examples": append.examples,
        "clients": append.clients,
        "new_clients": append.new_clients,
        "sources": list(append.sources),
        "source_count": append.source_count,
    }


def _column(column: Column) -> dict[str, Any]:
    summary = column.summary
    kind = "text" if column.dtype == STRING else "date" if column.is_date else column.dtype.name
    shape = f"[{','.join(map(str, column.shape))}]" if column.shape else ""
    facts: dict[str, Any] = {"type": kind + shape, "missing": summary.missing}
    facts["distinct"] = None if summary.many_values else len(summary.values)
    if column.dtype == STRING:
        ranked = sorted(zip(summary.values, summary.counts, strict=True), key=lambda p: -p[1])
        return facts | {"commonest": [v for v, _ in ranked[:5]], "mean_words": summary.mean_words}
    if facts["distinct"] == 0:
        return facts
    spread = {"mean": summary.mean, "std": summary.variance**0.5}
    return facts | {"min": summary.min, "max": summary.max, **spread}


def _label_skew(store: Store, label: Column) -> dict[str, Any] | None:
    """Measures the total variation distance from a client's mix of labels to the pooled mix.

    The distance is averaged over rows. Small clients differ by chance alone, so the result also has
    the distance for the same rows shuffled.
    """
    if label.shape or store.clients < 2:
        return None
    size = sum(shard.bytes for shard in store.manifest.shards)
    count = min(store.clients, _SAMPLED_CLIENTS, max(2, _SAMPLED_BYTES * store.clients // size))
    clients = store.read(np.arange(count) * store.clients // count, [label.name])
    labels = clients.columns[label.name]
    values, classes = np.unique(labels, return_inverse=True)
    few = label.summary.integral and len(values) <= _MOST_NUMERIC_CLASSES
    binned = label.dtype != STRING and not few and len(values) > _BINS
    if binned:
        edges = np.quantile(classes, np.arange(1, _BINS) / _BINS)
        classes = np.unique(np.searchsorted(edges, classes), return_inverse=True)[1]
    owners = np.repeat(np.arange(count), clients.sizes)
    distance, held = _distance(owners, classes)
    return {
        "distance": distance,
        "by_chance": _distance(owners, np.random.default_rng(0).permutation(classes))[0],
        "classes": int(classes.max()) + 1,
        "median_classes": int(np.quantile(held, 0.5, method="inverted_cdf")),
        "binned": bool(binned),
        "clients_sampled": count,
    }


def _distance(owners: Array, classes: Array) -> tuple[float, Array]:
    """Returns the mean distance, and the number of classes that each client has."""
    pooled = np.bincount(classes) / len(classes)
    pairs, counts = np.unique(owners * len(pooled) + classes, return_counts=True)
    owner, label = np.divmod(pairs, len(pooled))
    excess = counts - np.bincount(owners)[owner] * pooled[label]
    return float(excess.clip(0).sum() / len(classes)), np.bincount(owner)
