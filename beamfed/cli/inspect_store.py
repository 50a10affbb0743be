"""What `inspect` and `partition` print of a store."""

import datetime
from typing import Any

import click

from beamfed.cli.common import print_json, shortened
from beamfed.cli.flags import with_flags
from beamfed.terminal import counted, print_table, show

_MOST_COLUMNS = 40
_MOST_APPENDS = 5


def show_store(path: str, as_json: bool, *, with_notes: bool = True) -> None:
    """Prints a store's columns, the sizes of its clients, and its latest appends."""
    from beamfed.data.overview import overview
    from beamfed.data.store import Store

    facts = overview(Store(path))
    if as_json:
        print_json(facts)
        return
    counts = counted(facts["clients"], "client"), counted(facts["examples"], "row")
    click.echo(f"{show(path)}: {', '.join(counts)}\n")
    rows = [
        (name, column["type"], column["missing"] or "", _contents(column))
        for name, column in facts["columns"].items()
    ]
    print_table([("column", "type", "missing", "holds"), *rows[:_MOST_COLUMNS]])
    if len(rows) > _MOST_COLUMNS:
        click.echo(f"  and {len(rows) - _MOST_COLUMNS:,} more, which --json lists")
    sizes = ", ".join(f"{name} {size:,}" for name, size in facts["client_sizes"].items())
    click.echo(f"\nRows in a client: {sizes}")
    if facts["arbitrary_clients"]:
        click.echo("The files name no clients, so these are blocks of rows in file order.")
    if facts["label"]:
        click.echo(f"Label: {show(facts['label'])}")
    if skew := facts["label_skew"]:
        click.echo(
            f"Label skew: {skew['distance']:.2f}, where chance alone gives {skew['by_chance']:.2f} "
            f"(0 is every client alike, 1 is no overlap)\n"
            f"The median client has {skew['median_classes']:,} of {skew['classes']:,} "
            + ("deciles" if skew["binned"] else "classes")
        )
    for cause, count in facts["skipped_rows"].items():
        click.echo(f"Rows left out, with {cause}: {count:,}")
    for note in facts["notes"] if with_notes else ():
        click.echo(f"Note: {show(with_flags(note))}")
    if forgotten := facts["forgotten_clients"]:
        click.echo(f"Clients forgotten: {forgotten:,}")
    if appends := facts["appends"]:
        latest = f", of which the last {_MOST_APPENDS}" if len(appends) > _MOST_APPENDS else ""
        click.echo(f"\n{counted(len(appends), 'append')}{latest}:")
        heads = ("time (UTC)", "rows", "clients", "new clients", "from")
        print_table([heads, *map(_append_row, appends[-_MOST_APPENDS:])])


def _append_row(append: dict[str, Any]) -> tuple[object, ...]:
    more = append["source_count"] - 1
    source = append["sources"][0] + (f" and {more:,} more" if more else "")
    counts = (append[key] for key in ("examples", "clients", "new_clients"))
    return append["time"][:16].replace("T", " "), *counts, source


def _contents(column: dict[str, Any]) -> str:
    """Describes a column's values in a few words."""
    if "min" in column:
        if column["type"] == "date":
            return f"{_day(column['min'])} to {_day(column['max'])}"
        low, high, mean = (show(column[key]) for key in ("min", "max", "mean"))
        return f"{low} to {high}, mean {mean}"
    if column["distinct"] == 0:
        return "nothing"
    if column["distinct"] is None:
        return f"many values, of {column['mean_words']:.1f} words on average"
    common = ", ".join(shortened(value, 16) for value in column["commonest"][:3])
    return f"{counted(column['distinct'], 'value')}: {common}" + (
        ", ..." if column["distinct"] > 3 else ""
    )


def _day(seconds: float) -> str:
    try:
        return str(datetime.date(1970, 1, 1) + datetime.timedelta(seconds=seconds))
    except OverflowError:
        return f"{seconds:g} s"
