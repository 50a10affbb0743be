"""Loads test data that is given separately from the training data."""

import dataclasses
import re

from beamfed.data import builtin, formats
from beamfed.data.dataset import Dataset, files_of, load
from beamfed.data.formats import split_names
from beamfed.data.ingest import sources
from beamfed.data.media.folders import NoMatchError
from beamfed.data.names import listing, quote
from beamfed.errors import InputError


def load_test_data(source: str, like: Dataset) -> Dataset:
    """Loads test data with the options of the training data `like`, except for `split_into`.

    If `source` is the file that is trained on, this picks the test split that goes with the
    training split.
    """
    if builtin.is_named(source):
        return load(source, seed=like.seed)
    shared = ["client", "client_per_file", "label", "features", "exclude"]
    shared += ["header", "delimiter", "decimal", "date_order", "encoding", "split_name"]
    options = {name: getattr(like, name) for name in shared}
    try:
        test = load(source, path=like.path, **options)
    except NoMatchError:  # Test data may lack the clients' folders, or be a file of arrays.
        test = load(source, **options)
    for name, splits in _splits_of_shared_files(like, test):
        trained = split_names.choose(splits, like.split_name, is_test=False)
        if trained is None:
            continue  # The reader will raise an error that lists the splits.
        tested = split_names.choose(splits, test.split_name, is_test=True)
        if tested in (None, trained):
            others = [re.sub("train$", "test", trained), "test"]
            tested = next((split for split in others if split in splits and split != trained), None)
            if tested is None:
                raise _same_split(name, trained, splits)
            test = dataclasses.replace(test, split_name=None if tested == "test" else tested)
    return test


def check_splits_differ(data: Dataset, test: Dataset) -> None:
    """Raises InputError if the training and test data are the same split of the same file."""
    for name, splits in _splits_of_shared_files(data, test):
        trained = split_names.choose(splits, data.split_name, is_test=False)
        if trained and trained == split_names.choose(splits, test.split_name, is_test=True):
            raise _same_split(name, trained, splits)


def with_training_split(data: Dataset) -> Dataset:
    """Returns the data with `split_name` set explicitly to its training split.

    Data that is read to match another store counts as test data, and would otherwise get the test
    split. A run that starts from an earlier run reads its training data in that way.
    """
    if found := files_of(data):
        splits = formats.splits(found[0].path, found[0].name)
        trained = split_names.choose(splits, data.split_name, is_test=False)
        if trained and trained != split_names.choose(splits, data.split_name, is_test=True):
            return dataclasses.replace(data, split_name=trained)
    return data


def _splits_of_shared_files(data: Dataset, test: Dataset) -> list[tuple[str, list[str]]]:
    """Returns the name and splits of each file in both data sets, even as a copy."""
    by_size: dict[int, list[sources.File]] = {}
    for file in files_of(data):
        by_size.setdefault(file.size, []).append(file)
    return [
        (file.name, splits)
        for file in files_of(test)
        if file.size in by_size
        and (splits := formats.splits(file.path, file.name))
        and any(
            own.path == file.path or own.digest() == file.digest() for own in by_size[file.size]
        )
    ]


def _same_split(name: str, split: str, splits: list[str]) -> InputError:
    return InputError(
        f"The split {quote(split)} of {name} would be both trained and tested on. Its splits are: "
        f"{listing(splits)}. Give other test data, or none, so that a share is held out."
    )
