"""Runs the library's own checks on a step's values, before any step has run.

The checks are chosen by the flags that a command has, so a new command with the same flags is
checked too.
The data is not read, since an earlier step may write it.
"""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

from beamfed.analytics.questions import Question
from beamfed.cli import analyze
from beamfed.cli.algorithm_options import algorithm_from
from beamfed.cli.data_options import load_arguments
from beamfed.cli.privacy_options import privacy_from
from beamfed.cli.user_code import import_object
from beamfed.cli.varying import each_combination
from beamfed.data import builtin
from beamfed.data.dataset import load
from beamfed.data.settings import Settings, client_setting
from beamfed.data.store import Store, is_store
from beamfed.errors import check_count
from beamfed.privacy.answers import Spending
from beamfed.records import files
from beamfed.workflows import tables
from beamfed.workflows.comparing.variants import naming
from beamfed.workflows.exporting import ExportSpec, unnoised_gate_error
from beamfed.workflows.spec import ProcessSpec, TrainSpec, check_threads


def check_without_data(command: str, given: dict[str, Any]) -> None:
    """Raises `InputError` if a step's values are wrong whatever its data is. It changes `given`."""
    if "vary" in given:
        check_count("`seeds`", given.pop("seeds"), 1)
        for settings, own in each_combination(given.pop("vary"), given):
            with naming(settings):
                # A study gives these two only to its runs that are not private.
                check_without_data("train", own | {"keep_best": None, "patience": None})
        return
    stand_in = load({"column": [0]})
    check_threads(given.get("threads"))
    if "client_per_file" in given:
        settings = load_arguments(given) | {"seed": given.get("seed", 0), "label": None}
        _check_fields(Settings, settings | {"client": client_setting(settings.get("client"))})
    if "algorithm" in given:
        if (given["model"] or "").lower().endswith((".tflite", ".onnx")):
            given["model"] = None
        algorithm, privacy = algorithm_from(given), privacy_from(given)
        _check_fields(TrainSpec, given | privacy | {"algorithm": algorithm, "data": stand_in})
    if "process" in given:
        import_object(given["process"])
        _check_fields(ProcessSpec, given | {"data": stand_in})
    if "require" in given:
        _check_fields(ExportSpec, given)
    if "statistic" in given:
        _check_fields(
            Question, given | {key: analyze.numbers(key, given[key]) for key in ("range", "at")}
        )
    if "epsilon" in given and command in ("analyze", "evaluate"):
        _check_fields(Spending, given)
    if table := given["out"] if command == "predict" else given.get("per_client"):
        tables.checked_path(table, stand_in)


def check_private_gate(export: Mapping[str, Any], train: Mapping[str, Any]) -> None:
    """Refuses a gate that a private run cannot have, before the `train` step spends epsilon."""
    if train["epsilon"] is None and train["noise_multiplier"] is None:
        return
    test = export["test"] or train["test"]
    # `public_test` cannot cover rows that are held out of the private data.
    is_declared = export["epsilon"] is not None or (export["public_test"] and test)
    if is_declared or not _check_fields(ExportSpec, export).needs_test_metrics:
        return
    if not any(map(_may_be_built_in, filter(None, [*train["data"], test]))):
        raise unnoised_gate_error(export["run"])


def _may_be_built_in(source: str) -> bool:
    """Whether a source may be built-in data, which is public. A name with a suffix is a file."""
    # A check must work without a connection, so it does not look into a bucket.
    if not files.is_remote(source) and is_store(source):
        return Store(source).manifest.public
    return builtin.is_named(source) or not os.path.splitext(source)[1]


def _check_fields(kind: type, given: Mapping[str, Any]) -> Any:
    """Makes an instance of the dataclass `kind`, whose constructor checks its fields."""
    return kind(**{f.name: given[f.name] for f in dataclasses.fields(kind) if f.name in given})
