"""`beamfed inspect`."""

import os
import re
from typing import Any

import click

from beamfed.cli.common import Command, example, json_option, print_json
from beamfed.errors import InputError
from beamfed.records import files
from beamfed.terminal import print_table, show

_DATA_FILE = r"(?i)\.(csv|tsv|txt|data|jsonl|parquet|arrow|feather|tfrecords?|sqlite)(\.gz)?$"


@click.command("inspect", cls=Command, epilog=example("beamfed inspect runs/digits"))
@click.argument("path")
@click.option("--job", is_flag=True, help="For a run: print a job file that would repeat it.")
@json_option
def command(path: str, job: bool, as_json: bool) -> None:
    """Describe a run, a study, a store, a model, a budget or an events file."""
    from beamfed.data.store import is_store
    from beamfed.privacy.budget import is_budget, open_budget
    from beamfed.runs.directory import is_run
    from beamfed.workflows.study_folder import RESULTS, is_study

    names = files.list_names(path)
    if job:
        from beamfed.cli.jobs.writing import job_of
        from beamfed.runs.stored import StoredRun

        text = job_of(StoredRun(path))
        if as_json:
            print_json({"job": text})
        else:
            click.echo(text, nl=False)
    elif is_run(path):
        from beamfed.cli.inspect_run import show_run
        from beamfed.workflows.run import Run

        show_run(Run(path), path, as_json)
    elif RESULTS in names or (names and is_study(path)):
        from beamfed.workflows.comparing.study import Study

        study = Study(path)
        if as_json:
            print_json(study.summary())
        else:
            click.echo(str(study))
    elif is_store(path):
        from beamfed.cli.inspect_store import show_store

        show_store(path, as_json)
    elif not names and not files.exists(path):
        raise InputError(f"There is no file or folder {path}.")
    elif is_budget(path):
        from beamfed.cli.budget import show_budget

        show_budget(open_budget(path), path, as_json)
    elif any("tfevents" in name for name in names or [os.path.basename(path)]):
        _show_events(path, as_json)
    elif names or os.path.isdir(path):
        raise InputError(f"{path} is not a run or a store, and has no events files.")
    elif re.search(_DATA_FILE, path):
        raise InputError(
            f"{path} is data, not a model. To see its clients and columns, make a store of it "
            "with `beamfed partition`."
        )
    else:
        from beamfed.cli.inspect_model import show_model

        show_model(path, as_json)


def _show_events(path: str, as_json: bool) -> None:
    from beamfed.records.events import read_events
    from beamfed.records.summaries import scalars_of

    tags: dict[str, dict[str, Any]] = {}
    count = 0
    for event in read_events(path):
        count += 1
        scalars = scalars_of(event)
        for value in event.summary.value:
            seen = tags.get(value.tag, {}).get("count", 0)
            tags[value.tag] = {
                "count": seen + 1,
                "last_step": event.step,
                "last_value": scalars.get(value.tag),
            }
    if as_json:
        print_json({"events": count, "tags": tags})
        return
    click.echo(f"{show(path)}: {count:,} events")
    rows = ([tag, *("" if x is None else x for x in found.values())] for tag, found in tags.items())
    print_table([("tag", "count", "last step", "last value"), *rows])
