"""The statement, in plain words, of what a private run's epsilon covers."""

import math
import textwrap
from collections.abc import Iterator

from beamfed.privacy.ledger import Ledger

NO_GUARANTEE = "This model was trained without privacy, and has no guarantee."
# What a run may take as public, with the statement's words for each.
_CAVEATS = {
    "public_statistics": (
        "The columns' kinds, statistics, categories and label names, which the exported model "
        "holds, and how their cells are read. They were marked public."
    ),
    "public_init": "The data of the run without privacy that this one started from: marked public.",
    "inferred_types": (
        "The columns' kinds, and how numbers and dates are written. An earlier version inferred "
        "them from all the rows."
    ),
    "old_store": (
        "The store's decimal mark, order of day and month, and JSON keys, if they were inferred. "
        "An earlier version built it, and did not record that."
    ),
}
_PUBLIC = (
    "The number of clients.",
    "The files' layout: their format, encoding and header, and the shapes and types of arrays.",
    "Whether a command was refused.",
)
_NOT_COVERED = (
    "The run's folder, and what commands print. The history, events and reports have metrics with "
    "no noise, and the folder holds the secret key and often the data. Share an exported model.",
    "The model's first weights, if they are pretrained, and the data that made them.",
    "A person who is several clients, as when rows are dealt to simulated ones.",
    "Anyone who sees the server or the workers at work.",
)


def guarantee(ledger: Ledger, rounds: int) -> str:
    """Returns the run's guarantee after `rounds` rounds, in one sentence."""
    if math.isinf(epsilon := ledger.epsilon(rounds)):
        return "This run adds no noise, so epsilon is infinite and it protects no one."
    promise = (
        f"After {rounds:,} rounds, the model is ({_rounded_up(epsilon)}, {ledger.delta:g})-"
        "differentially private with respect to adding or removing one training client, with all "
        "of its rows."
    )
    if "reproducible" in ledger.caveats:
        return (
            "NOT PRIVATE: the key of this run, or of one that it started from, follows from the "
            f"seed, so anyone can subtract the noise. Had it been secret: {promise}"
        )
    return promise


def taken_as_public(ledger: Ledger) -> list[str]:
    """Returns a sentence for each thing that the guarantee assumes to be public."""
    return [*_PUBLIC, *(text for name, text in _CAVEATS.items() if name in ledger.caveats)]


def statement(ledger: Ledger, rounds: int, clip: str) -> str:
    """Returns the text of `privacy.txt` after `rounds` rounds. `clip` is the clip in words."""
    covered = [
        "The server's state after each round, and the models exported from it.",
        "The model's own running statistics, if it has any: they keep their first values.",
    ]
    if "public_statistics" not in ledger.caveats:
        covered.append("The model's features, which are declared or estimated with noise.")
    others = "Other work on the same clients, such as the runs that chose this one's settings"
    others += f", unless it is charged to {ledger.budget} too." if ledger.budget else "."
    sections = {
        "Method": list(_method(ledger, clip)),
        "Covered": covered,
        "Not covered": [others, *_NOT_COVERED],
        "Taken as public": taken_as_public(ledger),
    }
    headline = f"{guarantee(ledger, rounds)} `beamfed inspect` gives epsilon for the rounds so far."
    lines = [textwrap.fill(headline, 100)]
    for title, items in sections.items():
        bullets = (textwrap.fill(f"- {item}", 100, subsequent_indent="  ") for item in items)
        lines += ["", title, *bullets]
    return "\n".join(lines) + "\n"


def _method(ledger: Ledger, clip: str) -> Iterator[str]:
    if ledger.estimates_noise is not None:
        yield (
            "What was not declared of the columns was estimated by Gaussian mechanisms, with the "
            f"noise multiplier {ledger.estimates_noise:g} for all of them together."
        )
    if ledger.blt:
        yield f"Each training client has one turn in {ledger.blt.separation:,} rounds, by its id."
    else:
        yield f"Each round takes each training client with probability {ledger.sampling_rate:.6g}."
    yield f"Each update is clipped to {clip}, and the clients count equally."
    yield (
        f"The sum gets {'correlated (BLT) ' if ledger.blt else ''}Gaussian noise, with the noise "
        f"multiplier {ledger.noise_multiplier:g}, and is divided by the cohort's expected size."
    )
    yield "Epsilon is an upper bound from dp-accounting."
    if earlier := sum(phase.rounds for phase in ledger.earlier):
        yield f"It includes {earlier:,} rounds of the runs that this one started from."


def _rounded_up(epsilon: float) -> str:
    return f"{math.ceil(epsilon * 1e4) / 1e4:.10g}"
