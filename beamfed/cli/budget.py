"""`beamfed budget`."""

from typing import TYPE_CHECKING

import click

from beamfed.cli.common import Command, example, json_option, print_json
from beamfed.cli.flags import with_flags
from beamfed.terminal import print_table, show

if TYPE_CHECKING:
    from beamfed.privacy.budget import Budget


@click.command(
    "budget", cls=Command, epilog=example("beamfed budget visits.budget --epsilon 3 --delta 1e-6")
)
@click.argument("file")
@click.option(
    "--epsilon",
    type=float,
    required=True,
    metavar="X",
    help="The epsilon that all uses may spend together.",
)
@click.option(
    "--delta",
    type=float,
    default=1e-6,
    show_default=True,
    metavar="X",
    help="The delta that all uses may spend together.",
)
@json_option
def command(file: str, epsilon: float, delta: float, as_json: bool) -> None:
    """Make a privacy budget for several commands to share.

    Give --budget FILE to train, evaluate, export or analyze. Each use is charged to the budget
    before it releases anything, and is refused if it would overspend. `beamfed inspect FILE` lists
    the uses.
    """
    from beamfed.privacy.budget import budget

    show_budget(budget(file, epsilon=epsilon, delta=delta), file, as_json)


def show_budget(budget: "Budget", path: str, as_json: bool) -> None:
    """Prints how much of a budget is spent, and on what."""
    found = budget.summary()
    for use in found["uses"]:
        use["clients"] = with_flags(use["clients"])
    if as_json:
        print_json(found)
        return
    click.echo(
        f"{show(path)}: epsilon {budget.spent:.4g} of {budget.epsilon:g} is spent, at delta "
        f"{budget.delta:g}. One more use may have epsilon {budget.room:g}."
    )
    if uses := found["uses"]:
        names = ("time", "epsilon", "what", "clients")
        print_table([names, *([use[name] for name in names] for use in uses)])
        click.echo("Each use's epsilon is what it would be alone. Together they cost less.")
