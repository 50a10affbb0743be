"""`load`, which describes a data set, and `Dataset`, which builds the store of one."""

import dataclasses
import logging
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from beamfed.data import builtin, formats, origin
from beamfed.data.ingest import sources
from beamfed.data.media import folders
from beamfed.data.media.preparation import are_mostly_media
from beamfed.data.names import column_name, listing, require_all, respell, with_fields
from beamfed.data.rows import Part, Request
from beamfed.data.settings import (
    ForModel,
    Settings,
    client_columns,
    client_setting,
    label_columns,
    label_setting,
)
from beamfed.data.store import Column, Store, bare, is_store
from beamfed.errors import InputError
from beamfed.records import files
from beamfed.records.tensors import Array
from beamfed.runners import Runner

# The code that builds stores is imported where it is used, so training on a store starts sooner.
if TYPE_CHECKING:
    from beamfed.data.changes.appending import Appended
    from beamfed.data.ingest.orders import Order

_log = logging.getLogger(__name__)
_FILE_OPTIONS = ("header", "delimiter", "decimal", "date_order", "encoding", "split_name", "path")


@dataclass(frozen=True, kw_only=True)
class Dataset(Settings):
    """A data set and the settings for reading it. Make one with `load`."""

    name: str
    _parts: tuple[Part, ...] = field(repr=False)
    _source: tuple[str, ...] = field(default=(), repr=False)  # empty for data in memory
    _store: Store | None = field(default=None, repr=False)
    _public: bool = field(default=False, repr=False)
    # Test data need not name its clients, unless the user gave `client` for this very data.
    _expects_clients: bool = field(default=False, repr=False)
    _by_rule: bool = field(default=False, repr=False)

    def partition(
        self, out: files.PathLike, *, append: bool = False, beam_flags: Sequence[str] = ()
    ) -> Store:
        """Builds the client store of this data, and returns it.

        Nothing is built if `out` already holds this store, or if the data was loaded from a store
        that can be used as it is. Data from a store is rebuilt only to change its clients or its
        columns' types, or to drop rows that lack the label.

        Args:
          out: The folder for the store.
          append: Add the data to the store at `out`, or make that store if there is none. Files
            that the store already has are skipped.
          beam_flags: Beam's flags for the pipeline, such as `--runner=FlinkRunner`.
        """
        runner = Runner(beam_flags) if beam_flags else None
        if append:
            return append_to_store(self, out, runner).store
        return build_store(self, out, runner, labelled=False)

    def batches(self, like: Mapping[str, Column] | None = None) -> Iterator[dict[str, Array]]:
        """Yields all rows in file order, as dicts of arrays with the types that a store would use.

        It writes nothing and leaves no row out. If `client` names columns that the files have, the
        client ids are given under those names.

        Args:
          like: The columns of another store, whose names and types these rows should take.
        """
        from beamfed.data.ingest.in_order import Reader

        reader = Reader(self._parts, self._request(like), self.name)
        warn_of_reading(self, reader.decided.notes, reader.names_clients)
        yield from reader

    def _request(self, like: Mapping[str, Column] | None, labelled: bool = False) -> Request:
        given = {f.name: getattr(self, f.name) for f in dataclasses.fields(Settings)}
        settings = ForModel(**given) if labelled else Settings(**given)
        return Request(settings, None if like is None else bare(like), by_rule=self._by_rule)


def source_of(data: Dataset) -> tuple[str, ...]:
    """Returns the paths or the built-in name that the data was loaded from."""
    return data._source


def read_by_rule(data: Dataset) -> Dataset:
    """Returns the data set up for private work, where no client's cells affect another's."""
    return dataclasses.replace(data, _by_rule=not data._public)


def files_of(data: Dataset) -> list[sources.File]:
    return [part for part in data._parts if isinstance(part, sources.File)]


def paths_of(data: Dataset) -> list[str]:
    """Returns the paths that workers must be able to read."""
    stores = {part.store.path for part in data._parts if isinstance(part, sources.StoredClients)}
    media = (part.files[0].path for part in data._parts if isinstance(part, folders.Files))
    return [*(file.path for file in files_of(data)), *stores, *media]


def is_folder_of_media(data: Dataset) -> bool:
    return bool(data._parts) and isinstance(data._parts[0], folders.Files)


def store_of(data: Dataset) -> Store | None:
    """Returns the store that the data was loaded from, if it can be used without rebuilding."""
    return data._store


def as_dataset(data: Dataset | Store) -> Dataset:
    if not isinstance(data, Dataset | Store):
        raise InputError(
            f"The data must be a store or the result of bf.load, not a {type(data).__name__}."
        )
    return load(data) if isinstance(data, Store) else data


def build_store(
    data: Dataset,
    out: files.PathLike,
    runner: Runner | None,
    like: Mapping[str, Column] | None = None,
    *,
    labelled: bool = True,
) -> Store:
    """Does what `Dataset.partition` does, on the given runner. None means the default runner.

    For test data, `like` gives the columns of the training data's store. The rows are then read
    with the same names and types, and need not name their clients. `labelled` says that a model
    will predict the label, so a one-hot label is stored as its class number.
    """
    order = order_for(data, out, like, labelled)
    if order is None:
        assert data._store is not None
        if labelled:
            _warn_of_infinite_labels(data._store)
        return data._store
    from beamfed.data.ingest import attempts, orders, pipeline

    is_new = not is_store(order.folder)
    if is_new:
        runner = runner or Runner()
        runner.check_paths(order.folder, *paths_of(data))
        pipeline.build(order, runner)
    store = orders.open_store(order)
    # An earlier process may have been killed just after it wrote the manifest.
    attempts.tidy(order.folder)
    orders.warn_of_findings(store, with_notes=is_new)
    if store.manifest.arbitrary_clients:
        _warn_of_no_clients(data)
    if labelled:
        _warn_of_infinite_labels(store)
    return store


def append_to_store(data: Dataset, out: files.PathLike, runner: Runner | None) -> "Appended":
    """Adds the data to the store at `out`, and makes that store if there is none."""
    from beamfed.data.changes import appending
    from beamfed.data.ingest.orders import Order

    folder, name = files.absolute(out), os.fspath(out)
    sources.check_scheme(folder)
    if folder in paths_of(data):
        raise InputError(f"{name} cannot be appended to itself. Give the new data.")
    if runner:
        runner.check_paths(folder, *paths_of(data))
    order = Order(folder, name, data._request(None), data._parts, data._public)
    if made := appending.make_if_absent(order, runner):
        return made
    order = appending.for_store(order)
    if files_of(data) and order.request.settings.client_per_file != data.client_per_file:
        order = dataclasses.replace(order, parts=sources.of_paths(data._source, True))
    return appending.append(order, runner)


def order_for(
    data: Dataset, out: files.PathLike, like: Mapping[str, Column] | None, labelled: bool
) -> "Order | None":
    """Returns the order for `build_store`, or None if the data's own store can be used as is."""
    labelled = labelled and data.task not in ("next-token", "unlabelled")
    if data._store is not None and _columns_match(data._store, like):
        labels = [data._store.columns[name] for name in label_columns(data)]
        needs_names = data.task == "multilabel" and len(labels) == 1
        is_raw = any(c.shape or (needs_names and not c.summary.name_lists) for c in labels)
        if not (labelled and is_raw and like is None):
            return None
    from beamfed.data.ingest.orders import Order

    folder, request = files.absolute(out), data._request(like, labelled)
    sources.check_scheme(folder)
    return Order(folder, os.fspath(out), request, data._parts, data._public)


def warn_of_reading(data: Dataset, notes: Iterable[str], names_clients: bool) -> None:
    for note in notes:
        _log.warning("%s", note)
    if not names_clients:
        _warn_of_no_clients(data)


def _warn_of_no_clients(data: Dataset) -> None:
    if data._expects_clients:
        naming = listing(client_columns(data.client))
        _log.warning(
            "%s lacks a column that `client` names (%s), so it has no clients.", data.name, naming
        )


def _warn_of_infinite_labels(store: Store) -> None:
    """Warns of infinite labels, which older stores may hold. Partitioning now leaves them out."""
    label = store.columns.get(store.manifest.label)
    if label and label.dtype.kind == "f" and not label.shape and label.summary.missing:
        _log.warning(
            "Rows whose label %r is infinite or missing, so that their clients cannot train: %s. "
            "Partition the files again with `columns={%r: 'number'}`, which leaves them out.",
            *(label.name, f"{label.summary.missing:,}", label.name),
        )


def _columns_match(store: Store, like: Mapping[str, Column] | None) -> bool:
    """Whether the columns that the store shares with `like` have the same names and types."""
    for own, name in respell(store.columns, like or ()).items():
        ours, theirs = store.columns[own], (like or {}).get(name)
        if theirs and (own, ours.dtype, ours.shape) != (name, theirs.dtype, theirs.shape):
            return False
        if theirs and ours.summary.name_lists != theirs.summary.name_lists:
            return False
    return True


def load(
    source: Any,
    *,
    client: str | Sequence[str] | None = None,
    label: str | Sequence[str] | None = None,
    client_per_file: bool = False,
    split_into: int | None = None,
    scheme: str = "iid",
    alpha: float = 0.5,
    shards_per_client: int = 2,
    features: Sequence[str] | None = None,
    exclude: Sequence[str] = (),
    task: str | None = None,
    columns: Mapping[str, str] | None = None,
    seed: int = 0,
    header: bool | None = None,
    delimiter: str | None = None,
    decimal: str | None = None,
    date_order: str | None = None,
    encoding: str | None = None,
    split_name: str | None = None,
    path: str | None = None,
    resize: int | None = None,
    channels: int | None = None,
    clip_seconds: float | None = None,
) -> Dataset:
    """Describes a data set and how to read it. Nothing is written until it is partitioned.

    Args:
      source: A store; `digits` or `synthetic`; a file, folder or glob, or a list of them; a
        DataFrame, an Arrow table, or a dict of arrays whose first axis is the rows.
      client: The column of client ids. With several, each combination of their cells is a client.
      label: The column to predict, or several. Rows that lack one are counted and left out.
      client_per_file: Treat each file as one client.
      split_into: Deal the rows to this many simulated clients.
      scheme: How `split_into` deals the rows: `iid`, `dirichlet` or `shards`.
      alpha: The concentration of the `dirichlet` scheme. A lower value skews the labels more.
      shards_per_client: How many shards each client gets under the `shards` scheme. A shard is
        a run of consecutive rows, once the rows are sorted by label.
      features: The model's input columns. By default, they are all but the label and `exclude`.
        The name of a nested column stands for all of its fields, here and in `exclude`.
      exclude: The columns that are not inputs of the model.
      task: `classification`, `regression`, `multilabel`, `next-token` or `unlabelled`. By
        default, it is guessed from the label.
      columns: Maps a column's name to its kind, which overrides the guess. A kind is `number`,
        `date`, or one of `category`, `id`, `text` and `characters`, which keep cells as written.
      seed: Fixes how `split_into` deals the rows, and the rows of `synthetic`.
      header: Whether a CSV file has a row of column names. By default, this is guessed.
      delimiter: What separates the cells of a text file, such as `::`. By default, it is guessed.
      decimal: The decimal mark, `.` or `,`, for a file that does not show what `1,234` means.
      date_order: `dmy` or `mdy`, for a file that does not show what `01/02/2024` means.
      encoding: The encoding of text files that are not in UTF-8, UTF-16 or Windows-1252.
      split_name: The split of a TensorFlow Federated database, or the sheet of a workbook, to
        read. By default it is `train`, or `test` for test data. A workbook with no such sheet
        gives its first.
      path: A pattern such as `{client}/{label}/*.png`, which makes each matching picture or sound
        file of a folder a row. The pattern's fields become columns, and the file's content
        becomes the column `image` or `audio`.
      resize: Stretch pictures to a square with this many pixels a side.
      channels: 1 for grey or 3 for colour. By default, it is 1 only if all pictures are grey.
      clip_seconds: Cut or pad sound to this length. By default, the length suits most clips.
    """
    given: dict[str, Any] = {
        "client": None if client is None else client_setting(_names(client)),
        "label": None if label is None else label_setting(_names(label)),
        "client_per_file": client_per_file,
        "split_into": None if split_into is None else int(split_into),
        "scheme": scheme,
        "alpha": float(alpha),
        "shards_per_client": int(shards_per_client),
        "features": None if features is None else _names(features),
        "exclude": _names(exclude),
        "task": task,
        "columns": {column_name(name): kind for name, kind in (columns or {}).items()},
        "seed": int(seed),
        "header": header,
        "delimiter": delimiter,
        "decimal": decimal,
        "date_order": date_order,
        "encoding": encoding,
        "split_name": split_name,
        "path": None if path is None else os.fspath(path),
        "resize": None if resize is None else int(resize),
        "channels": channels,
        "clip_seconds": None if clip_seconds is None else float(clip_seconds),
    }
    if isinstance(source, list | tuple) and len(source) == 1:
        source = source[0]
    if isinstance(source, str) and builtin.is_named(source):
        return _of_builtin(source, given)
    if isinstance(source, Store):
        return _of_store(source, source.path, given)
    listed = source if isinstance(source, list | tuple) else [source]
    if listed and all(isinstance(path, str | os.PathLike) for path in listed):
        return _of_paths([os.fspath(path) for path in listed], given)
    if path is not None:
        raise InputError("`path` describes the files of a folder, and this data is in memory.")
    if client_per_file:
        raise InputError(
            "`client_per_file=True` needs files, and this data is in memory. "
            "Name the column of ids with `client=COL`."
        )
    part = sources.in_memory(source)
    return Dataset(name=part.name, _parts=(part,), **given)


def _names(names: object) -> tuple[str, ...]:
    """Returns a tuple of column names, given one name or several."""
    if isinstance(names, Iterable) and not isinstance(names, str):
        return tuple(map(column_name, names))
    return (column_name(names),)


def _warn_of_file_options(name: str, given: Mapping[str, Any]) -> None:
    ignored = [f"`{key}`" for key in _FILE_OPTIONS if given[key] is not None]
    if ignored:
        _log.warning("No file is read for %s, so it ignores %s.", name, " and ".join(ignored))


def _of_builtin(name: str, given: dict[str, Any]) -> Dataset:
    if given["client"] is not None or given["client_per_file"]:
        raise InputError(f"{name} comes with its clients. To change them, use `split_into=N`.")
    _warn_of_file_options(name, given)
    parts, defaults = builtin.find(name, given["seed"])
    given |= {key: value for key, value in defaults.items() if given[key] is None}
    return Dataset(name=name, _source=(name,), _parts=tuple(parts), _public=True, **given)


def _of_store(store: Store, name: str, given: dict[str, Any]) -> Dataset:
    if not store.clients:
        raise InputError(f"{name} has no clients, since all were forgotten. Append data to it.")
    saved = origin.saved_settings(store)
    _warn_of_file_options(name, given)
    client = given["client"]
    if given["client_per_file"] and not saved.get("client_per_file"):
        _log.warning("%s has its clients already, so it ignores `client_per_file=True`.", name)
    if absent := [c for c in client_columns(client) if c not in store.columns]:
        if client != client_setting(saved.get("client")):
            _log.warning("%s has its clients already, and no column %r.", store.path, absent[0])
        client = None

    def own(names: Iterable[str]) -> tuple[str, ...]:
        return tuple(require_all(names, store.columns, store.path))

    if given["features"] is None and not given["exclude"]:
        given["features"] = saved.get("features")
        excluded = with_fields(saved.get("exclude", ()), store.columns)
        given["exclude"] = [name for name in excluded if name in store.columns]
    stored = client_columns(saved.get("label") or store.manifest.label or None)
    labels = stored
    if given["task"] == "next-token" and saved.get("task") != "next-token":
        labels = ()
    if given["label"] is not None:
        labels = own(client_columns(given["label"]))
    chosen = given["features"]
    if chosen:  # the fields of a nested column may include the label
        inputs = [name for name in store.columns if name not in labels]
        chosen = own(with_fields(chosen, inputs))
    kinds = {name: kind for name, kind in saved.get("columns", {}).items() if name in store.columns}
    given |= {
        "client": client,
        "client_per_file": False,
        "label": label_setting(labels),
        "features": chosen,
        "exclude": own(with_fields(given["exclude"], store.columns)),
        "task": given["task"] or (saved.get("task") if labels == stored else None),
        "columns": kinds | dict(zip(own(given["columns"]), given["columns"].values(), strict=True)),
    }
    # A label that was not named when the store was built may be missing from some rows.
    unlabelled = any(store.columns[n].summary.missing for n in labels if n not in stored)
    return Dataset(
        name=name,
        _source=(name,),
        _parts=tuple(sources.of_store(store)),
        _store=None if given["split_into"] or client or unlabelled else store,
        _public=store.manifest.public,
        **given,
    )


def _of_paths(paths: list[str], given: dict[str, Any]) -> Dataset:
    for path in paths:
        sources.check_scheme(path)
        if len(paths) > 1 and builtin.is_named(path) and not os.path.exists(path):
            others = " ".join(other for other in paths if other != path) or "itself"
            raise InputError(
                f"{path} is built in, and cannot be read with {others}. Give it alone."
            )
    if len(paths) == 1 and is_store(paths[0]):
        return _of_store(Store(paths[0]), paths[0], given)
    # A remote path with a suffix is most often a file, and asking an object store about each one is
    # slow. So such paths are not checked.
    for path in paths:
        if not (files.is_remote(path) and os.path.splitext(path)[1]) and is_store(path):
            raise InputError(
                f"{path} is a store, and a store cannot be read together with other data. Give "
                "it alone, or partition all of the original files into one store."
            )
    name = paths[0] if len(paths) == 1 else f"{paths[0]} and {len(paths) - 1:,} more"
    parts = sources.of_paths(paths, given["client_per_file"]) if given["path"] is None else []
    if not parts or are_mostly_media([part.name for part in parts]):
        media = folders.find(paths, name, given["path"])
        given |= folders.defaults(media[0].folder, given)
        return Dataset(name=name, _source=tuple(paths), _parts=tuple(media), **given)
    words = {w for part in parts for w in re.split("[^a-z0-9]+", os.path.basename(part.name))}
    if "train" in words and words & {"test", "t10k"}:
        _log.warning("%s has both training and test files, and all are read as one.", paths[0])
    if given["label"] is None and given["task"] != "next-token":
        given["label"] = formats.default_label(parts[0].path, parts[0].name)
    return Dataset(name=name, _source=tuple(paths), _parts=tuple(parts), **given)
