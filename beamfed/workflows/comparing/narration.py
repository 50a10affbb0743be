"""Reports a study's progress."""

import contextlib
import logging
from collections.abc import Iterator, Mapping
from typing import Any

import click

from beamfed.terminal import counted, print_table, show
from beamfed.workflows.progress import Progress, Watchers, listed, new_bar


class Narrator:
    """Reports each job to the watchers. For True, it prints a line and shows a bar of rounds."""

    def __init__(self, progress: Watchers) -> None:
        asked = listed(progress)
        self._speaks = any(each is True for each in asked)
        self._others = [each for each in asked if each is not True]
        self._has_described = False
        self._begun = self.total = 0

    def begin(self, name: str, seed: int) -> None:
        self._begun += 1
        if self._speaks:
            click.echo(f"[{self._begun}/{self.total}] {show(name)}, seed {seed}", err=True)

    @contextlib.contextmanager
    def watching(self, name: str, seed: int, rounds: int) -> Iterator[list[Any]]:
        """Yields the watchers of one run. A callback also gets the run's name and seed."""

        def told(callback: Any) -> Any:
            return lambda metrics: callback({"name": name, "seed": seed, **metrics})

        self.begin(name, seed)
        watchers = [each if isinstance(each, Progress) else told(each) for each in self._others]
        with contextlib.closing(_Bar(rounds, describes=not self._has_described)) as bar:
            self._has_described = True
            yield [*watchers, bar] if self._speaks else watchers


class _Bar:
    def __init__(self, rounds: int, describes: bool) -> None:
        self._rounds, self._describes = rounds, describes
        self._bar: Any = None

    def start(self, committed: int, notes: Mapping[str, Any]) -> None:
        if self._describes and not committed:
            click.echo(f"Running on {counted(notes['clients'], 'client')}.", err=True)
            print_table(notes.get("inferred", ()), err=True)
        self._bar = new_bar(self._rounds, committed, "round")

    def advance(self, number: int, metrics: Mapping[str, Any]) -> None:
        self._bar.update()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


@contextlib.contextmanager
def each_message_once() -> Iterator[None]:
    """Drops repeated log messages, since every run of a study logs the same about the data."""
    seen: set[str] = set()

    def is_new(record: logging.LogRecord) -> bool:
        known = len(seen)
        seen.add(record.getMessage())
        return len(seen) > known

    names = [name for name in logging.root.manager.loggerDict if name.startswith("beamfed.")]
    loggers = list(map(logging.getLogger, names))
    for logger in loggers:
        logger.addFilter(is_new)
    try:
        yield
    finally:
        for logger in loggers:
            logger.removeFilter(is_new)
