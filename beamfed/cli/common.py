"""What all commands share: Beam's flags, `--json`, tables, and small pieces of text."""

import json
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import click

F = TypeVar("F", bound=Callable[..., Any])

_TEXT_OR_NON_FINITE = re.compile(r'"(?:[^"\\]++|\\.)*+"|NaN|Infinity')
_SPELLINGS = {"NaN": "null", "Infinity": "1e999"}

json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")


class BeamCommand(click.Command):
    """A command that passes flags it does not know to Beam, as the argument `beam_flags`."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        options = [p for p in self.get_params(ctx) if isinstance(p, click.Option)]
        known = {name: p for p in options for name in (*p.opts, *p.secondary_opts)}
        ours: list[str] = []
        beam_flags: list[str] = []
        pending = list(args)
        while pending:
            word = pending.pop(0)
            name, has_value = word.split("=")[0], "=" in word
            if name in known:
                into, takes_value = ours, not known[name].is_flag
            elif word.startswith("--"):
                into, takes_value = beam_flags, not (pending or ["--"])[0].startswith("--")
            else:
                into, takes_value = ours, False
            into.append(word)
            if takes_value and not has_value and pending:
                into.append(pending.pop(0))
        if beam_flags:
            from beamfed.runners.options import parse_flags

            parse_flags(beam_flags, known)
        rest = super().parse_args(ctx, ours)
        ctx.params["beam_flags"] = beam_flags
        return rest


def options(*decorators: Callable[[Any], Any]) -> Callable[[F], F]:
    """Several click options as one decorator, listed in help in the order given."""

    def decorate(function: F) -> F:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return decorate


def example(*lines: str) -> str:
    """A help epilog whose lines click does not rewrap."""
    return "\b\nExample:\n" + "\n".join(f"  {line}" for line in lines)


def print_json(result: dict[str, Any]) -> None:
    """JSON has no NaN or infinity: NaN becomes null, and an infinity 1e999, which reads as one."""
    click.echo(_TEXT_OR_NON_FINITE.sub(lambda m: _SPELLINGS.get(m[0], m[0]), json.dumps(result)))


def print_table(rows: Iterable[Sequence[object]], *, err: bool = False) -> None:
    cells = [[show(value) for value in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        line = "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True))
        click.echo(f"  {line}".rstrip(), err=err)


def show(value: object) -> str:
    """A value for a terminal. Control characters in the data's text are shown, not obeyed."""
    if isinstance(value, float):
        return f"{value:,.0f}" if 1e4 <= abs(value) < 1e15 else f"{value:.4g}"
    if isinstance(value, int) and not isinstance(value, bool):
        return f"{value:,}"
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(value))


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def shortened(text: str, width: int) -> str:
    return text if len(text) <= width else text[: width - 3] + "..."


def comma_list(text: str | None) -> list[str]:
    """The items of an option such as `--features A,B`."""
    return [item.strip() for item in (text or "").split(",") if item.strip()]
