"""Deals rows out to simulated clients. Each row goes to one client, and no client is empty."""

import numpy as np

from beamfed.data import limits
from beamfed.data.settings import Settings
from beamfed.errors import InputError
from beamfed.records.tensors import Array

_QUANTILES = 10  # the classes into which a numeric label is cut for a Dirichlet split


def check(settings: Settings, rows: int, clients: int) -> None:
    if settings.scheme != "iid" and settings.label is None:
        raise InputError(f"`scheme={settings.scheme!r}` splits by label. Name it with `label`.")
    each = settings.shards_per_client if settings.scheme == "shards" else 1
    if clients * each > rows:
        raise InputError(
            f"{rows:,} rows are too few for {clients:,} clients. "
            f"Lower `split_into` to {max(1, rows // each):,} or less."
        )


def assign(labels: Array, settings: Settings, clients: int) -> Array:
    """Returns the client of each row. Labels are numbers, and only their order matters."""
    random = np.random.default_rng([settings.seed, clients])
    rows = len(labels)
    by_label = random.permutation(rows)
    by_label = by_label[np.argsort(labels[by_label], kind="stable")]
    if settings.scheme == "iid":
        # Dealt like cards, so that each client has its share of every label.
        dealt = random.permutation(clients)[np.arange(rows) % clients]
    elif settings.scheme == "shards":
        shards = clients * settings.shards_per_client
        dealt = (random.permutation(shards) % clients)[np.arange(rows) * shards // rows]
    else:
        sizes = _class_sizes(labels, settings.task)
        dealt = _fill_empty(_dirichlet(sizes, clients, settings.alpha, random), clients, random)
    assigned = np.empty(rows, np.int32)
    assigned[by_label] = dealt
    return assigned


def _class_sizes(labels: Array, task: str | None) -> Array:
    values, sizes = np.unique(labels, return_counts=True)
    continuous = len(values) > limits.DISTINCT_VALUES or (values != np.trunc(values * 1.0)).any()
    if task == "regression" or (task is None and continuous):
        return np.diff(np.arange(_QUANTILES + 1) * len(labels) // _QUANTILES)
    if len(values) > limits.DISTINCT_VALUES:
        raise InputError(
            f"The label has {len(values):,} classes, over the limit of "
            f"{limits.DISTINCT_VALUES:,}. If it is a quantity, pass `task='regression'`."
        )
    return sizes


def _dirichlet(sizes: Array, clients: int, alpha: float, random: np.random.Generator) -> Array:
    """Shares out each class among the clients, in proportions drawn from Dirichlet(alpha)."""
    shares = (random.dirichlet(np.full(clients, alpha)) for _ in sizes)
    return np.concatenate(
        [random.choice(clients, size, p=share) for size, share in zip(sizes, shares, strict=True)]
    )


def _fill_empty(dealt: Array, clients: int, random: np.random.Generator) -> Array:
    """Gives each empty client one row from a client that can spare it."""
    owners, first_rows = np.unique(dealt, return_index=True)
    empty = np.setdiff1d(np.arange(clients), owners, assume_unique=True)
    spare = np.delete(np.arange(len(dealt)), first_rows)
    dealt[random.choice(spare, len(empty), replace=False)] = empty
    return dealt
