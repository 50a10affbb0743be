"""The transforms that a Beam YAML provider names. `pipelines/beam_yaml.yaml` shows how."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import apache_beam as beam
import click

from beamfed.cli import train
from beamfed.cli.algorithm_options import algorithm_from
from beamfed.cli.data_options import data_options
from beamfed.cli.flags import with_flags
from beamfed.cli.jobs.keys import key_of, keys_of
from beamfed.cli.privacy_options import privacy_from
from beamfed.data.store import Store
from beamfed.data.write_to_store import WriteToStore
from beamfed.errors import InputError, suggest
from beamfed.workflows import train_transform

__all__ = ["Train", "WriteToStore"]

# `Train` does not take the options that say how to read data: those belong to `WriteToStore`.
_OF_THE_DATA = click.command()(data_options(lambda: None)).params
_NOT_KEYS = {"data", "explain", "json", "log", *map(key_of, _OF_THE_DATA)}


class Metric(NamedTuple):
    """The value of one metric in one round, as a row of `Train`'s output."""

    round: int
    name: str
    value: float


class Train(beam.PTransform):
    """`bf.Train` for Beam YAML. It takes the keys of a job file's `train` step.

    Its input is one store, or two stores named `data` and `test`. Its output has a row for each
    metric of each round.
    """

    def __init__(self, *, out: str, **keys: Any) -> None:
        super().__init__()
        try:
            given = train.command.make_context(
                "train", ["store", *_flags({"out": out, **keys})]
            ).params
            for name in ("data", "explain", "as_json", *(str(p.name) for p in _OF_THE_DATA)):
                del given[name]
            algorithm = algorithm_from(given)
            given |= privacy_from(given)
            given["test"] = given["test"] and Store(given["test"])
            self._train = functools.partial(train_transform.Train, algorithm, **given)
            self._train()  # Made once here, so that a wrong value is refused early.
        except click.ClickException as error:
            raise InputError(error.format_message()) from None
        except InputError as error:
            raise InputError(with_flags(str(error))) from None

    def expand(self, store: Any) -> Any:
        others = {}
        if isinstance(store, Mapping):
            if store.keys() != {"data", "test"} or self._train.keywords["test"]:
                raise InputError(
                    "Train's input is one store, or two that are named data and test. With two, "
                    "leave out the key test."
                )
            store, others = store["data"], {"test": store["test"]}
        metrics = (store | self._train(**others)).metrics
        return metrics | beam.FlatMap(_rows).with_output_types(Metric)


def _flags(keys: Mapping[str, Any]) -> Iterator[str]:
    """Converts the keys of the transform's config into the flags of `beamfed train`."""
    known = keys_of(train.command).keys() - _NOT_KEYS
    for given, value in keys.items():
        if (key := given.replace("_", "-")) not in known:
            hint = " WriteToStore says how the rows are read." if key in _NOT_KEYS else ""
            raise InputError(f"Train has no key {given!r}.{hint or suggest(key, known)}")
        if isinstance(value, Mapping):
            value = [f"{name}={item}" for name, item in value.items()]
        for item in value if isinstance(value, list) else [value]:
            if item is not False and item is not None:
                yield f"--{key}" if item is True else f"--{key}={item}"


def _rows(row: Any) -> Iterator[Metric]:
    for name, value in row.items():
        if name != "round" and isinstance(value, int | float):
            yield Metric(row["round"], name, float(value))
