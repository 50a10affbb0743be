"""The options for differential privacy.

They include the options that declare facts about the columns, which a private run would otherwise
have to estimate with noise.
"""

from collections.abc import Sequence
from typing import Any

import click

from beamfed.cli.common import comma_list, options
from beamfed.errors import InputError

_budget_option = click.option(
    "--budget",
    metavar="FILE",
    help="Charge the privacy that this spends to a budget, made by `beamfed budget`.",
)

# For the commands that release a few numbers: `analyze`, `evaluate` and `export`.
answer_options = options(
    click.option(
        "--epsilon",
        type=float,
        metavar="X",
        help="Add noise to what is measured, for differential privacy of each client. A "
        "lower X is more private.",
    ),
    click.option(
        "--delta",
        type=float,
        metavar="X",
        help="The delta that goes with --epsilon.  [default: 1e-6]",
    ),
    _budget_option,
)

reproducible_option = click.option(
    "--reproducible-noise",
    is_flag=True,
    help="Draw the noise from the seed. This is for experiments, and protects no one.",
)

privacy_options = options(
    click.option(
        "--epsilon",
        type=float,
        metavar="X",
        help="Train with differential privacy for each client, and spend at most X over all "
        "the rounds. A lower X is more private.",
    ),
    click.option(
        "--noise-multiplier",
        type=float,
        metavar="Z",
        help="Set the noise directly, in place of --epsilon, as a multiple of the clipping bound.",
    ),
    click.option(
        "--delta",
        type=float,
        metavar="X",
        help="The delta of the privacy guarantee.  [default: 1e-5, or 0.1 / clients if that "
        "is less]",
    ),
    _budget_option,
    click.option(
        "--mechanism",
        type=click.Choice(["gaussian", "blt"]),
        help="With gaussian, clients are sampled at random. With blt, they take fixed "
        "turns, and the noise is correlated across rounds.  [default: gaussian]",
    ),
    click.option(
        "--labels", metavar="A,B", help="Declare the classes, in place of finding them in the data."
    ),
    click.option(
        "--scale",
        multiple=True,
        metavar="COL=MEAN:STD",
        help="Declare a column's mean and standard deviation, in place of measuring them. "
        "May be repeated.",
    ),
    click.option(
        "--categories",
        multiple=True,
        metavar="COL=A,B",
        help="Declare a column's categories, in place of finding them in the data. May be "
        "repeated.",
    ),
    click.option(
        "--public-statistics",
        is_flag=True,
        help="Declare that the columns' statistics and categories are not secret, so that a "
        "private run may measure them without noise.",
    ),
    click.option(
        "--public-init",
        is_flag=True,
        help="Declare that the data of the --init-from run is not secret.",
    ),
    click.option(
        "--reproducible-noise",
        "reproducible",
        is_flag=True,
        help="Draw the noise from --seed. This is for experiments, and protects no one.",
    ),
)


def privacy_from(arguments: dict[str, Any]) -> dict[str, Any]:
    """Removes the privacy options from `arguments`, and returns them as arguments for `train`."""
    from beamfed.privacy.settings import Privacy

    amounts = {key: arguments.pop(key) for key in ("epsilon", "noise_multiplier")}
    keys = ("delta", "budget", "mechanism", "public_statistics", "public_init", "reproducible")
    others = {key: arguments.pop(key) for key in keys}
    is_private = any(amount is not None for amount in amounts.values())
    for key, value in others.items():
        if not is_private and value is not None and value is not False:
            flag = "reproducible-noise" if key == "reproducible" else key.replace("_", "-")
            raise InputError(f"--{flag} is for a private run. Add --epsilon or --noise-multiplier.")
    given = {key: value for key, value in others.items() if value is not None}
    return {
        "privacy": Privacy(**amounts, **given) if is_private else None,
        "labels": comma_list(arguments.pop("labels")),
        "scales": dict(map(_scale, arguments.pop("scale"))) or None,
        "categories": dict(map(_categories, arguments.pop("categories"))) or None,
    }


def _categories(text: str) -> tuple[str, Sequence[str]]:
    name, _, names = text.partition("=")
    if not (name and (listed := comma_list(names))):
        raise InputError(f"--categories takes COL=A,B, such as size=S,M,L, not {text!r}.")
    return name, listed


def _scale(text: str) -> tuple[str, tuple[float, float]]:
    name, _, numbers = text.rpartition("=")
    try:
        mean, deviation = map(float, numbers.split(":"))
    except ValueError:
        name = ""
    if not name:
        raise InputError(f"--scale takes COL=MEAN:STD, such as age=50:15, not {text!r}.")
    return name, (mean, deviation)
