"""The headings under which `--help` lists the flags of a command that has many."""

from collections.abc import Sequence

import click

_OTHERS = "Options"
_FEW = 12  # Up to this many flags are easier to read as one list.
# Only the commands that have --rounds begin with this heading. The others list their own flags
# first.
_FIRST = {"Start here": "client label out vary seeds rounds model algorithm cohort test epsilon"}
_DATA = {
    "Clients": "client client-per-file split-into scheme alpha shards-per-client",
    "Columns": "label features exclude task kind labels scale categories",
    "Reading files": "header delimiter decimal date-order encoding split-name",
    "Pictures and sound": "path resize channels clip-seconds",
}
_TRAINING = {
    "Testing and stopping": "hold-out eval-every validation keep-best patience pooled",
    "Going on from another run": "init-from on-drift",
    "The model and its loss": "freeze train-only class-weight loss metrics clusters algorithm-json",
    "Each client's training": "epochs batch-size local-steps client-optimizer client-lr "
    "client-momentum client-schedule weight-decay mu personal",
    "The server's step": "server-lr server-momentum server-schedule tau",
    "Aggregation": "weighting aggregator top-k quantize error-feedback clip adaptive-clip "
    "secure-sum robust",
    "Slow, failing and hostile clients": "dropout speed-spread deadline concurrency max-staleness "
    "attackers attack",
    "Privacy": "noise-multiplier delta budget mechanism public-statistics public-init "
    "reproducible-noise",
    "Running": "seed threads backend rounds-per-job work-units retries detach",
}
_ANSWERS = {"Privacy": "epsilon delta budget max-per-client max-groups reproducible-noise"}
_OUTPUT = {"Output": "explain json log help"}


def grouped(options: Sequence[click.Option]) -> dict[str, list[click.Option]]:
    """Returns the options by heading.

    An option goes under the first heading that names it. Options that no heading names come first.
    """
    if len(options) <= _FEW:
        return {_OTHERS: list(options)}
    left = {max(option.opts, key=len).removeprefix("--"): option for option in options}
    headings = (_FIRST | _DATA | _TRAINING if "rounds" in left else _ANSWERS | _DATA) | _OUTPUT
    groups = {
        heading: [left.pop(flag) for flag in flags.split() if flag in left]
        for heading, flags in headings.items()
    }
    return {name: own for name, own in ({_OTHERS: list(left.values())} | groups).items() if own}
