"""Beam's flags, checked. Beam itself only warns of one that it does not know."""

import argparse
import contextlib
import logging
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NoReturn

from beamfed.errors import InputError, suggest


@contextlib.contextmanager
def host_logging_kept() -> Iterator[None]:
    """Stops Beam from configuring the root logger, which it does only if that has no handler."""
    placeholder = logging.NullHandler()
    logging.root.addHandler(placeholder)
    try:
        yield
    finally:
        logging.root.removeHandler(placeholder)


def import_beam() -> Any:
    """Beam takes over a second to import and logs as it does, so it is imported late."""
    with host_logging_kept():
        import apache_beam

    return apache_beam


def parse_flags(flags: Sequence[str], other_known: Iterable[str] = ()) -> Any:
    """`PipelineOptions` of these flags alone. A misspelt flag may resemble `other_known` too."""
    options_type = import_beam().options.pipeline_options.PipelineOptions
    if flags:
        parser = _beam_parser(options_type)
        if unknown := parser.parse_known_args(flags)[1]:
            name = unknown[0].split("=")[0]
            known = [*other_known, *parser._option_string_actions]
            kind = "flag" if name.startswith("-") else "argument"
            raise InputError(f"Unknown {kind} {name}.{suggest(name, known)}")
    return options_type(list(flags))


def _beam_parser(options_type: Any) -> argparse.ArgumentParser:
    from apache_beam.options.pipeline_options import _BeamArgumentParser

    class Parser(_BeamArgumentParser):
        def error(self, message: str) -> NoReturn:
            raise InputError(f"In Beam's flags: {message}.")

    parser = Parser(allow_abbrev=False, add_help=False, conflict_handler="resolve")
    for group in options_type.__subclasses__():
        if "_add_argparse_args" in vars(group):
            group._add_argparse_args(parser)
    return parser
