"""The settings for reading and splitting data. They are sent to workers, so they hold no data."""

import codecs
import dataclasses
import functools
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from beamfed.data import limits
from beamfed.data.names import fold, with_fields
from beamfed.errors import InputError, suggest

SCHEMES = ("iid", "dirichlet", "shards")
TASKS = ("classification", "regression", "multilabel", "next-token", "unlabelled")
TEXT_KINDS = ("category", "text", "characters", "id")
KINDS = ("number", "date", *TEXT_KINDS)


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The arguments of `load`, whose docstring describes them."""

    client: str | tuple[str, ...] | None = None  # as `client_setting` gives it
    label: str | tuple[str, ...] | None = None  # as `label_setting` gives it
    client_per_file: bool = False
    split_into: int | None = None
    scheme: str = "iid"
    alpha: float = 0.5
    shards_per_client: int = 2
    features: tuple[str, ...] | None = None
    exclude: tuple[str, ...] = ()
    task: str | None = None
    columns: Mapping[str, str] = field(default_factory=dict)
    seed: int = 0
    header: bool | None = None
    delimiter: str | None = None
    decimal: str | None = None
    date_order: str | None = None
    encoding: str | None = None
    split_name: str | None = None
    path: str | None = None
    resize: int | None = None
    channels: int | None = None
    clip_seconds: float | None = None

    def __post_init__(self) -> None:
        _choose("`scheme`", self.scheme, SCHEMES)
        _choose("`task`", self.task, TASKS)
        _choose("`decimal`", self.decimal, (".", ","))
        _choose("`date_order`", self.date_order, ("dmy", "mdy"))
        for name, kind in self.columns.items():
            _choose(f"In `columns`, the kind of {name!r}", kind, KINDS)
        if self.client is not None and self.client_per_file:
            raise InputError("Give `client` or `client_per_file=True`, not both.")
        labels = label_columns(self)
        for name in client_columns(self.client):
            if name in (*labels, *(self.features or ())):
                raise InputError(
                    f"{name!r} names the clients, so it cannot be the label or a feature too. "
                    "For clients of one label each, use `split_into=N` with `scheme='shards'`."
                )
        if both := [name for name in labels if name in self._chosen]:
            raise InputError(f"{both[0]!r} is the label. Take it out of `features`.")
        if len(labels) > 1 and self.task == "next-token":
            raise InputError("`task='next-token'` takes one column of tokens. Give one `label`.")
        if self.split_into is None and self.scheme != "iid":
            raise InputError(
                f"`scheme={self.scheme!r}` needs `split_into=N`, the number of clients."
            )
        if self.split_into is not None and not 1 <= self.split_into <= limits.CLIENTS_IN_A_SPLIT:
            raise InputError(f"`split_into` must be from 1 to {limits.CLIENTS_IN_A_SPLIT:,}.")
        if not 0 < self.alpha < math.inf:
            raise InputError("`alpha` must be above zero.")
        if self.shards_per_client < 1:
            raise InputError("`shards_per_client` must be above zero.")
        if self.resize is not None and not 1 <= self.resize <= limits.PICTURE_SIDE:
            raise InputError(f"`resize` must be from 1 to {limits.PICTURE_SIDE:,}.")
        if self.channels not in (None, 1, 3):
            raise InputError("`channels` must be 1, for grey, or 3, for colour.")
        if self.clip_seconds is not None and not 0.01 <= self.clip_seconds <= limits.CLIP_SECONDS:
            raise InputError(f"`clip_seconds` must be from 0.01 to {limits.CLIP_SECONDS}.")
        if self.seed < 0:
            raise InputError("`seed` must not be negative.")
        try:
            "".encode(codecs.lookup(self.encoding or "utf-8").name)
        except LookupError:
            raise InputError(
                f"`encoding={self.encoding!r}` is unknown. Give a name such as shift_jis or cp1251."
            ) from None

    # Every column is looked up in these sets. Searching the tuples would take quadratic time.
    @functools.cached_property
    def _chosen(self) -> frozenset[str]:
        return frozenset(self.features or ())

    @functools.cached_property
    def _excluded(self) -> frozenset[str]:
        return frozenset(self.exclude)


class ForModel(Settings):
    """The settings of data that a model learns from, whose label must be one value in each row.

    With plain `Settings`, as for a user's own process, a label of arrays is kept as it is.
    """


_Settings = TypeVar("_Settings", bound=Settings)


def covering_fields(settings: _Settings, columns: Collection[str]) -> _Settings:
    """Returns the settings with each nested column in `features` and `exclude` as its fields."""
    if not (settings.features or settings.exclude):
        return settings
    features = settings.features
    if features:
        others = {*label_columns(settings), *client_columns(settings.client)}
        features = tuple(name for name in with_fields(features, columns) if name not in others)
    exclude = with_fields(settings.exclude, columns)
    return dataclasses.replace(settings, features=features, exclude=exclude)


def client_columns(client: str | Sequence[str] | None) -> tuple[str, ...]:
    """Returns the columns that name the clients, given the `client` setting or its saved form."""
    return (client,) if isinstance(client, str) else tuple(client or ())


def client_setting(client: str | Sequence[str] | None) -> str | tuple[str, ...] | None:
    """Returns the standard form of `client`: one name, or several in alphabetical order.

    A client's id, and so its side of the hold-out, must not depend on the order of the flags.
    """
    names = sorted(dict.fromkeys(client_columns(client)), key=fold)
    return names[0] if len(names) == 1 else tuple(names) or None


def label_columns(settings: Settings) -> tuple[str, ...]:
    return client_columns(settings.label)


def label_setting(labels: str | Sequence[str] | None) -> str | tuple[str, ...] | None:
    """Returns the standard form of `label`: one name, or several in the model's output order."""
    names = tuple(dict.fromkeys(client_columns(labels)))
    return names[0] if len(names) == 1 else names or None


def named_columns(settings: Settings) -> list[str]:
    """Returns every column that the settings name."""
    names = [*client_columns(settings.client), *label_columns(settings), *(settings.features or ())]
    return [*names, *settings.exclude, *settings.columns]


def is_used(name: str, settings: Settings) -> bool:
    """Whether this column is a label or a feature."""
    chosen = settings.features is None or name in settings._chosen
    return name in label_columns(settings) or (chosen and name not in settings._excluded)


def _choose(what: str, value: str | None, choices: Collection[str]) -> None:
    if value is not None and value not in choices:
        listed = ", ".join(map(repr, choices))
        raise InputError(f"{what} must be one of {listed}, not {value!r}.{suggest(value, choices)}")
