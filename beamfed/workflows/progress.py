"""Reports a run's progress to a bar, or to the user's own watchers."""

import contextlib
import re
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import click

from beamfed.errors import InputError
from beamfed.terminal import JsonLines, counted, print_table, show
from beamfed.workflows.spec import USUAL_COHORT, ProcessSpec, RunSpec


@runtime_checkable
class Progress(Protocol):
    """A watcher of a run."""

    def start(self, committed: int, notes: Mapping[str, Any]) -> None:
        """Called once, with the number of rounds already done and the facts of the run."""

    def advance(self, number: int, metrics: Mapping[str, Any]) -> None:
        """Called when a round is committed, possibly on another thread."""


Callback = Callable[[dict[str, Any]], object]
Watchers = Progress | Callback | bool | Sequence[Progress | Callback | bool] | None


def listed(progress: Watchers) -> list[Any]:
    """Returns the `progress` argument as a list of watchers, in which True stands for a bar."""
    given = progress if isinstance(progress, list | tuple) else [progress]
    asked = [each for each in given if each is not None and each is not False]
    for each in asked:
        if not (each is True or isinstance(each, Progress) or callable(each)):
            raise InputError(
                "progress is True, a function, an object with the methods start and advance, or "
                f"a list of those, not {each!r}."
            )
    return asked


@contextlib.contextmanager
def watcher(progress: Watchers, spec: RunSpec) -> Iterator[Progress | None]:
    """Yields one watcher that passes each call on to all of `progress`, or None if it is empty."""
    watchers: list[Progress] = []
    with contextlib.ExitStack() as stack:
        for each in listed(progress):
            if each is True:
                cohort = spec.cohort or USUAL_COHORT if isinstance(spec, ProcessSpec) else None
                each = stack.enter_context(ProgressBar(spec.rounds, cohort))
            watchers.append(each if isinstance(each, Progress) else _Calling(each))
        yield _Several(watchers) if watchers else None


@dataclass(frozen=True)
class _Calling:
    callback: Callback

    def start(self, committed: int, notes: Mapping[str, Any]) -> None:
        pass

    def advance(self, number: int, metrics: Mapping[str, Any]) -> None:
        self.callback({"round": number, **metrics})


@dataclass(frozen=True)
class _Several:
    watchers: Sequence[Progress]

    def start(self, committed: int, notes: Mapping[str, Any]) -> None:
        for each in self.watchers:
            each.start(committed, notes)

    def advance(self, number: int, metrics: Mapping[str, Any]) -> None:
        for each in self.watchers:
            each.advance(number, metrics)


def new_bar(total: int, done: int, unit: str) -> Any:
    """Returns a progress bar, which is disabled unless it is on a terminal or in a notebook."""
    with warnings.catch_warnings(action="ignore"):  # tqdm warns if a notebook has no widgets.
        from tqdm.auto import tqdm

    disable = False if "ipykernel" in sys.modules else None
    return tqdm(total=total, initial=done, unit=unit, disable=disable, leave=False)


class ProgressBar(contextlib.AbstractContextManager["ProgressBar"]):
    """A bar on a terminal or in a notebook. A log gets a line for each tenth of the run."""

    def __init__(self, rounds: int, cohort: int | None = None) -> None:
        self._rounds = rounds
        self._cohort = cohort
        self._bar: Any = None
        self._tested: dict[str, str] = {}  # The last test metrics, which stay in view.

    def start(self, committed: int, notes: Mapping[str, Any]) -> None:
        if committed >= self._rounds:
            click.echo(f"The run already has {committed} rounds. Ask for more to go on.", err=True)
            return
        count = notes["clients"]
        share = f", {self._cohort:,} of them a round" if (self._cohort or count) < count else ""
        clients = counted(count, "client")
        click.echo(f"Running on {clients} of {show(notes['data'])}{share}.", err=True)
        print_table(notes.get("inferred", ()), err=True)
        if "features" in notes and re.fullmatch("synthetic(:.*)?", notes["data"]):
            click.echo(
                "Each synthetic client labels its rows by a rule of its own, so accuracy on "
                "held-out clients may stay near chance. Watch train/loss.",
                err=True,
            )
        if committed:
            click.echo(f"Resuming after round {committed}.", err=True)
        self._bar = new_bar(self._rounds, committed, "round")

    def advance(self, number: int, metrics: Mapping[str, Any]) -> None:
        scalars = {k: v for k, v in metrics.items() if isinstance(v, int | float)}
        main = ("loss", "accuracy", "rmse", "f1", "perplexity")
        headline = [k for k in scalars if k.partition("/")[2] in main and k != "test/loss"]
        headline = [k for k in headline if not k.startswith("validation/")]
        if "test/loss" in scalars and not any(k.startswith("test/") for k in headline):
            headline.append("test/loss")
        if not headline and "train/dropped" not in scalars:  # This is a user's own process.
            headline = list(scalars)[:3]
        shown = {name: f"{show(name)} {show(scalars[name])}" for name in headline}
        parts = [*shown.values(), *(old for k, old in self._tested.items() if k not in shown)]
        self._tested |= {
            k: f"{new} (round {number})" for k, new in shown.items() if k.startswith("test/")
        }
        if (dropped := scalars.get("train/dropped")) and "train/clients" in scalars:
            parts.append(
                f"{show(dropped)} of {show(scalars['train/clients'])} clients dropped: non-finite"
            )
        text = ", ".join(parts)
        self._bar.set_postfix_str(text, refresh=False)
        self._bar.update()
        line = f"Round {number}/{self._rounds}: {text}".removesuffix(": ")
        if isinstance(sys.stderr, JsonLines):
            sys.stderr.emit("info", line, round=number, metrics=scalars)
        elif self._bar.disable and number % max(self._rounds // 10, 1) == 0:
            click.echo(line, err=True)

    def __exit__(self, *exception: object) -> None:
        if self._bar is not None:
            self._bar.close()
