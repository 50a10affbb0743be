"""The options that say how to read DATA, shared by every command that takes it."""

import logging
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import click

from beamfed.cli.common import comma_list, options
from beamfed.errors import InputError

if TYPE_CHECKING:
    from beamfed.data.dataset import Dataset

_log = logging.getLogger(__name__)
_OPTIONS: dict[str, dict[str, Any]] = {
    "--client": {
        "multiple": True,
        "metavar": "COL",
        "help": "The column that says which client (a person, device or site) each row belongs "
        "to. Repeat it if the id spans several columns.",
    },
    "--label": {
        "multiple": True,
        "metavar": "COL",
        "help": "The column to predict. Repeat it to predict several.",
    },
    "--client-per-file": {"is_flag": True, "help": "Treat each file as one client."},
    "--split-into": {
        "type": int,
        "metavar": "N",
        "help": "Deal the rows out to N simulated clients. With 1, training is centralized.",
    },
    "--scheme": {
        "type": click.Choice(["iid", "dirichlet", "shards"]),
        "help": "How --split-into deals the rows. With iid the clients are alike; with the "
        "others, their labels differ.  [default: iid]",
    },
    "--alpha": {
        "type": float,
        "metavar": "X",
        "help": "For --scheme dirichlet: the lower it is, the more the clients differ.  "
        "[default: 0.5]",
    },
    "--shards-per-client": {
        "type": int,
        "metavar": "N",
        "help": "For --scheme shards: the rows are sorted by label and cut into shards, and "
        "each client gets N of them.  [default: 2]",
    },
    "--features": {
        "multiple": True,
        "metavar": "A,B",
        "help": "The columns that the model takes as input.  [default: all but the client and "
        "the label]",
    },
    "--exclude": {
        "multiple": True,
        "metavar": "A,B",
        "help": "Columns to leave out of the model's input.",
    },
    "--task": {
        "type": click.Choice(
            ["classification", "regression", "multilabel", "next-token", "unlabelled"]
        ),
        "metavar": "NAME",
        "help": "The kind of prediction: classification, regression, multilabel, next-token or "
        "unlabelled.  [default: guessed from the data]",
    },
    "--kind": {
        "multiple": True,
        "metavar": "COL=KIND",
        "help": "Read a column as number, category, id, text, characters or date. May be repeated.",
    },
    "--header/--no-header": {
        "default": None,
        "help": "Whether the first row of a CSV file has the columns' names.  [default: guessed]",
    },
    "--delimiter": {
        "metavar": "TEXT",
        "help": "What separates the cells of a text file, such as '::'.  [default: guessed]",
    },
    "--decimal": {
        "type": click.Choice([".", ","]),
        "help": "The decimal mark, which decides how a number such as 1,234 is read.",
    },
    "--date-order": {
        "type": click.Choice(["dmy", "mdy"]),
        "help": "Whether the day or the month comes first in a date such as 01/02/24.",
    },
    "--encoding": {
        "metavar": "NAME",
        "help": "The encoding of a text file. UTF-8, UTF-16 and Windows-1252 are recognized "
        "without it.",
    },
    "--split-name": {
        "metavar": "NAME",
        "help": "The split of a TensorFlow Federated database, or the sheet of a workbook, to "
        "read.",
    },
    "--path": {
        "metavar": "PATTERN",
        "help": "Read each matching picture or sound file in DATA as a row. The parts in "
        "braces become columns, as in '{client}/{label}/*.png'.",
    },
    "--resize": {"type": int, "metavar": "N", "help": "Stretch pictures to N by N pixels."},
    "--channels": {
        "type": int,
        "metavar": "1|3",
        "help": "Read pictures as grey (1) or in colour (3).  [default: grey if all pictures are]",
    },
    "--clip-seconds": {
        "type": float,
        "metavar": "X",
        "help": "Cut or pad sound to this length.  [default: one that suits most clips]",
    },
}
_KEYS = [flag.split("/")[0].removeprefix("--").replace("-", "_") for flag in _OPTIONS]

data_options = options(*(click.option(flag, **details) for flag, details in _OPTIONS.items()))


def warn_of_unused(command: str, options: Mapping[str, Any], *keys: str) -> None:
    """Warns if any of the data options in `keys` was given, since `command` ignores them."""
    if flags := ["--" + key.replace("_", "-") for key in keys if options.get(key)]:
        _log.warning("%s has no use for %s.", command, " or ".join(flags))


def dataset_from(source: str | Sequence[str], options: dict[str, Any], seed: int = 0) -> "Dataset":
    """Removes the data options from a command's keyword arguments, and loads DATA with them."""
    from beamfed.data.dataset import load

    return load(source, seed=seed, **load_arguments(options))


def load_arguments(options: dict[str, Any]) -> dict[str, Any]:
    """Removes the data options from `options`, and returns them as arguments for `load`."""
    given = {key: value for key in _KEYS if (value := options.pop(key, None)) not in (None, ())}
    for key in ("features", "exclude"):
        if key in given:
            given[key] = comma_list(",".join(given[key]))
    columns: dict[str, str] = {}
    for item in comma_list(",".join(given.pop("kind", ()))):
        name, has_kind, kind = map(str.strip, item.rpartition("="))
        if not has_kind:
            raise InputError(f"--kind takes COL=KIND, as in --kind {item}=category.")
        if columns.get(name, kind) != kind:
            _log.warning("--kind gives %r twice, and only its last kind, %r, counts.", name, kind)
        columns[name] = kind
    for key, scheme in (("alpha", "dirichlet"), ("shards_per_client", "shards")):
        if key in given and given.get("scheme") != scheme:
            raise InputError(f"--{key.replace('_', '-')} goes with --scheme {scheme}.")
    return given | {"columns": columns}
