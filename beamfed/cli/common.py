"""What the commands share: the parsing of flags, common options, and the output of `--json`."""

import collections
import contextlib
import logging
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import click

from beamfed.cli.headings import grouped
from beamfed.terminal import json_text, show

F = TypeVar("F", bound=Callable[..., Any])

_log = logging.getLogger(__name__)
_KEPT = "beamfed.result"

json_option = click.option(
    "--json", "as_json", is_flag=True, help="Print the result as one JSON object."
)
threads_option = click.option(
    "--threads",
    type=int,
    metavar="N",
    help="How many threads each worker uses.  [default: all cores on a local runner, otherwise 1]",
)
as_client_option = click.option(
    "--as-client",
    metavar="ID",
    help="If the run has a personal model for each client, use this client's.",
)


def _round(context: click.Context, parameter: click.Parameter, text: str | None) -> Any:
    return int(text) if text and text.isascii() and text.isdigit() else text


round_option = click.option(
    "--round",
    metavar="N|best",
    callback=_round,
    help="Use the model of round N, which the run must have kept, or of the best "
    "round.  [default: the last round]",
)


class Command(click.Command):
    """A command that warns when a flag's last value replaces an earlier one.

    A repeated flag is not an error, because scripts often append a flag to override their defaults.
    """

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        known = self._options(ctx)
        latest: dict[click.Option, _Flag] = {}
        for flag in _flags(args, known):
            option = known.get(flag.name)
            if option is None or option.multiple:
                continue
            earlier, latest[option] = latest.get(option, flag), flag
            if _meaning(option, earlier) != _meaning(option, flag):
                _warn_of_replaced(earlier, flag)
        return super().parse_args(ctx, args)

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        listed = [p for p in self.get_params(ctx) if isinstance(p, click.Option) and not p.hidden]
        for heading, own in grouped(listed).items():
            with formatter.section(heading):
                formatter.write_dl([row for p in own if (row := p.get_help_record(ctx))])

    def _options(self, ctx: click.Context) -> dict[str, click.Option]:
        options = [p for p in self.get_params(ctx) if isinstance(p, click.Option)]
        return {name: p for p in options for name in (*p.opts, *p.secondary_opts)}


class BeamCommand(Command):
    """A command that passes flags it does not know to Beam, as the argument `beam_flags`."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        known = self._options(ctx)
        ours: list[str] = []
        theirs: list[_Flag] = []
        for flag in _flags(args, known):
            if flag.name.startswith("--") and flag.name not in known:
                theirs.append(flag)
            else:
                ours += flag.words
        beam_flags = [word for flag in theirs for word in flag.words]
        if beam_flags:
            from beamfed.runners.options import parse_flags

            parse_flags(beam_flags, known)
            _check_beam_repeats(theirs)
        rest = super().parse_args(ctx, ours)
        ctx.params["beam_flags"] = beam_flags
        return rest


class _Flag(NamedTuple):
    """A flag with its value, or a positional argument."""

    name: str
    value: str | None
    words: list[str]


def _flags(args: Sequence[str], known: Mapping[str, click.Option]) -> Iterator[_Flag]:
    """Groups the words of a command line into flags with their values, and arguments."""
    pending = collections.deque(args)
    while pending:
        word = pending.popleft()
        name, has_value, value = word.partition("=")
        if has_value or not pending:
            takes_next = False
        elif name in known:
            takes_next = not known[name].is_flag
        else:
            takes_next = word.startswith("--") and not pending[0].startswith("--")
        if takes_next:
            yield _Flag(name, pending[0], [word, pending.popleft()])
        else:
            yield _Flag(name, value if has_value else None, [word])


def _meaning(option: click.Option, flag: _Flag) -> object:
    """Returns the value that a flag gives its option: for `--no-header`, that is False."""
    return flag.name in option.opts if option.is_flag else flag.value


def _check_beam_repeats(flags: Sequence[_Flag]) -> None:
    """Warns of each repeated flag whose earlier value Beam would drop.

    Beam keeps only the last value of most flags, but collects all values of a few, such as
    --experiments. Parsing both values shows which kind a flag is.
    """
    from beamfed.runners.importing import import_beam
    from beamfed.runners.options import STALL_FLAG

    def read(words: list[str]) -> Any:
        return import_beam().options.pipeline_options.PipelineOptions(words).get_all_options()

    latest: dict[str, _Flag] = {}
    for flag in flags:
        earlier, latest[flag.name] = latest.get(flag.name, flag), flag
        if earlier.value == flag.value:
            continue
        if flag.name == STALL_FLAG or read(earlier.words + flag.words) == read(flag.words):
            # The values are not shown, since some of Beam's flags hold credentials.
            _log.warning("%s is given twice, and only its last value counts.", show(flag.name))


def _warn_of_replaced(earlier: _Flag, later: _Flag) -> None:
    shown = (show(shlex.join(flag.words)) for flag in (earlier, later))
    _log.warning("%s is ignored, since %s follows it.", *shown)


def options(*decorators: Callable[[Any], Any]) -> Callable[[F], F]:
    """Combines click options into one decorator. `--help` lists them in the order given."""

    def decorate(function: F) -> F:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return decorate


def example(*lines: str) -> str:
    """Returns the examples for the end of `--help`, marked so that click does not rewrap them."""
    return "\b\nExample:\n" + "\n".join(f"  {line}" for line in lines)


def print_json(result: dict[str, Any]) -> None:
    """Prints a command's result as JSON, unless `results_kept` is collecting it."""
    context = click.get_current_context(silent=True)
    if context and _KEPT in context.meta:
        context.meta[_KEPT].update(result)
    else:
        click.echo(json_text(result))


@contextlib.contextmanager
def results_kept(context: click.Context) -> Iterator[dict[str, Any]]:
    """Collects the JSON result of a step of `apply`, which the step would otherwise print."""
    context.meta[_KEPT] = {}
    try:
        yield context.meta[_KEPT]
    finally:
        del context.meta[_KEPT]


def shortened(text: str, width: int) -> str:
    """Cuts a text to `width` characters, ending in dots if any were cut."""
    return text if len(text) <= width else text[: width - 3] + "..."


def comma_list(text: str | None) -> list[str]:
    """Returns the items of an option such as `--features A,B`."""
    return [item.strip() for item in (text or "").split(",") if item.strip()]
