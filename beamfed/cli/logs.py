"""What a command says on stderr: lines of text, or with `--log json` lines of JSON."""

import contextlib
import itertools
import logging
import os
import sys
import threading
from collections.abc import Iterator, Sequence

import click

from beamfed.cli.flags import with_flags
from beamfed.terminal import JsonLines, escaped_lines


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        message = self.format(record)
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        say(record.levelname.lower(), with_flags(message), prefix)


def say(level: str, message: str, prefix: str = "") -> None:
    """Writes a message to stderr. A line of JSON has `level`, and a line of text has `prefix`."""
    if isinstance(sys.stderr, JsonLines):
        sys.stderr.emit(level, message)
        return
    with contextlib.suppress(OSError):  # a closed pipe must not end a run
        click.echo(prefix + escaped_lines(message), err=True)


def set_up() -> None:
    """Sets up logging for the whole process, so only the `beamfed` program may call it."""
    if os.environ.get("BEAMFED_DEBUG"):
        logging.basicConfig(level=logging.INFO, handlers=[_Handler()])
        logging.getLogger("beamfed").setLevel(logging.DEBUG)
        return
    # When a job fails, Beam logs tracebacks and its threads print more. We hide them, because the
    # driver reports the same failure in one message.
    logging.root.addHandler(logging.NullHandler())
    threading.excepthook = lambda _: None
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    logging.getLogger("beamfed").addHandler(_Handler())
    logging.getLogger("beamfed").setLevel(logging.INFO)


@contextlib.contextmanager
def as_asked(arguments: Sequence[str]) -> Iterator[None]:
    """Turns stderr into lines of JSON if the arguments have `--log json`.

    The flag is read before click parses the others, so that their errors are in JSON too.
    """
    words = [word for argument in arguments for word in argument.split("=", 1)]
    asked = [value for flag, value in itertools.pairwise(words) if flag == "--log"]
    if asked[-1:] != ["json"]:
        yield
        return
    with JsonLines(sys.stderr) as lines, contextlib.redirect_stderr(lines):
        yield
