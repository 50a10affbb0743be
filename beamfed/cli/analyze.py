"""`beamfed analyze`."""

import dataclasses
import itertools
import math
from typing import TYPE_CHECKING, Any

import click

from beamfed.cli.common import (
    BeamCommand,
    example,
    json_option,
    print_json,
    shortened,
    threads_option,
)
from beamfed.cli.data_options import data_options, dataset_from, warn_of_unused
from beamfed.cli.flags import with_flags
from beamfed.cli.privacy_options import answer_options, reproducible_option
from beamfed.errors import InputError
from beamfed.terminal import print_table, show

if TYPE_CHECKING:
    from beamfed.analytics.questions import Answer

_MOMENTS = ("count", "sum", "mean", "variance", "deviation")
_STATISTICS = (*_MOMENTS, "histogram", "quantiles", "heavy-hitters", "distinct")
_BAR_WIDTH = 40
_MOST_BARS = 100
_LABEL_WIDTH = 48


@click.command(
    "analyze",
    cls=BeamCommand,
    epilog=example(
        "beamfed analyze histogram digits --column label",
        "beamfed analyze mean visits.csv --client user --column age --epsilon 1 --range 0,100",
    ),
)
@click.argument("statistic", type=click.Choice(_STATISTICS))
@click.argument("data", nargs=-1, required=True)
@click.option("--column", metavar="COL", help="The column to analyze.  [default: the label]")
@click.option(
    "--by", metavar="COL", help="Give the statistic separately for each value of this column."
)
@click.option("--words", is_flag=True, help="Analyze the words of a text column, in lower case.")
@click.option(
    "--bins", type=int, metavar="N", help="How many bins a histogram of numbers has.  [default: 10]"
)
@click.option(
    "--range",
    metavar="LOW,HIGH",
    help="Clip the numbers to this range.  [default: found from the data]",
)
@click.option("--at", metavar="Q,Q", help="The quantiles to give.  [default: 0,0.25,0.5,0.75,1]")
@click.option(
    "--top",
    type=int,
    metavar="N",
    help="How many of the commonest values heavy-hitters lists.  [default: 20]",
)
@answer_options
@click.option(
    "--max-per-client",
    type=int,
    metavar="N",
    help="With --epsilon: the most values that one client may contribute.  [default: estimated]",
)
@click.option(
    "--max-groups",
    type=int,
    metavar="N",
    help="With --epsilon and --by: the most groups that one client may contribute to.  "
    "[default: estimated]",
)
@reproducible_option
@click.option(
    "--seed",
    type=int,
    default=0,
    metavar="S",
    help="The seed of every random choice except the noise.",
)
@threads_option
@json_option
@data_options
def command(statistic: str, data: tuple[str, ...], as_json: bool, **given: Any) -> None:
    """Compute a statistic of one column over all clients.

    Missing values are left out. Flags that are not listed here, such as --runner, are passed to
    Beam.
    """
    from beamfed.workflows.analysis import analyze

    warn_of_unused("analyze", given, "features")
    dataset = dataset_from(data, given, given["seed"])
    for name in ("range", "at"):
        given[name] = numbers(name, given[name])
    answer = analyze(statistic, dataset, **given)
    answer = dataclasses.replace(answer, notes=tuple(map(with_flags, answer.notes)))
    if as_json:
        names = ("interval", "intervals", "edges", "error", "privacy", "notes")
        details = {name: getattr(answer, name) for name in names}
        print_json(
            {"result": answer.result} | {k: v for k, v in details.items() if v not in (None, ())}
        )
    else:
        _print_answer(answer)


def numbers(flag: str, text: str | None) -> list[float] | None:
    """Parses the value of a flag that takes numbers with commas between them."""
    try:
        return None if text is None else [float(item) for item in text.split(",")]
    except ValueError:
        raise InputError(f"--{flag} takes numbers with commas between, not '{text}'.") from None


def _print_answer(answer: "Answer") -> None:
    title = show(f"{answer.statistic} of {answer.column or 'rows'}")
    if not isinstance(answer.result, dict):
        click.echo(f"{title}: {_in_full(answer.result, answer)}{_within(answer.interval)}")
    else:
        click.echo(title if answer.result else f"{title}: none")
        shown = dict(itertools.islice(answer.result.items(), _MOST_BARS))
        if answer.statistic in (*_MOMENTS, "quantiles"):
            ends = answer.intervals or {}
            print_table(
                (shortened(name, _LABEL_WIDTH), _in_full(x, answer) + _within(ends.get(name)))
                for name, x in shown.items()
            )
        else:
            _print_bars(shown)
        if (hidden := len(answer.result) - _MOST_BARS) > 0:
            click.echo(f"  and {hidden:,} more, which --json prints")
    for note in answer.notes:
        click.echo(show(note))


def _print_bars(counts: dict[str, int]) -> None:
    most = max([1, *counts.values()])
    print_table(
        (
            shortened(label, _LABEL_WIDTH),
            show(count).rjust(len(show(most))),
            "#" * math.ceil(count * _BAR_WIDTH / most),
        )
        for label, count in counts.items()
    )


def _within(ends: list[float] | None) -> str:
    return " (95%: {:,.6g} to {:,.6g})".format(*ends) if ends else ""


def _in_full(value: float, answer: "Answer") -> str:
    """Formats a value with 12 digits, or with 6 if the answer is approximate or has noise."""
    if (answer.error or answer.privacy) and isinstance(value, float):
        value = float(f"{value:.6g}")
    return f"{value:,.12g}" if isinstance(value, float) else show(value)
