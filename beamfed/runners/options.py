"""Parses and checks Beam's flags. Beam itself only warns about an unknown flag."""

import argparse
import difflib
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn

from beamfed.errors import InputError, suggest
from beamfed.runners.importing import import_beam

STALL_FLAG = "--stall_timeout"  # beamfed's own, given among Beam's


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"In Beam's flags: {message}.")


def split_stall_timeout(flags: Sequence[str]) -> tuple[float | None, list[str]]:
    """Returns the seconds given with `--stall_timeout`, and the other flags."""
    if isinstance(flags, str):
        raise InputError(f"Give Beam's flags as a list, such as {flags.split()}.")
    parser = _Parser(allow_abbrev=False, add_help=False)
    parser.add_argument(STALL_FLAG, type=float, dest="seconds")
    found, others = parser.parse_known_args(list(flags))
    if found.seconds is not None and not found.seconds > 0:
        raise InputError(f"{STALL_FLAG} takes a number of seconds above 0.")
    return found.seconds, others


def parse_flags(flags: Sequence[str], other_known: Iterable[str] = ()) -> Any:
    """Returns `PipelineOptions` for these flags alone, and refuses unknown flags.

    `other_known` lists further flags to suggest for a misspelt one. From this call on, remote files
    are reached as the flags say, for example at `--s3_endpoint_url`.
    """
    beam, flags = import_beam(), split_stall_timeout(flags)[1]
    options_type = beam.options.pipeline_options.PipelineOptions
    if flags:
        parser = _beam_parser(options_type)
        found, unknown = parser.parse_known_args(flags)
        known = [*other_known, *parser._option_string_actions, STALL_FLAG]
        if re.search("flink|spark|portable", found.runner or "", re.IGNORECASE):
            # These job servers have flags of their own, so only near misses are refused here.
            # `check_server_flags` checks the rest.
            unknown = [w for w in _names(unknown) if difflib.get_close_matches(w, known, 1, 0.9)]
        _refuse(unknown, known)
        beam.io.filesystems.FileSystems.set_options(options_type(flags))
    return options_type(flags)


def beam_options(flags: Sequence[str]) -> Any:
    """Returns `PipelineOptions` for these flags, with no check and no effect on remote files."""
    options_type = import_beam().options.pipeline_options.PipelineOptions
    return options_type(split_stall_timeout(flags)[1])


def file_system_options() -> Any:
    """Returns the options by which Beam reaches remote files: the flags', or else the worker's."""
    beam = import_beam()
    # Beam has `set_options` for this attribute, but no getter.
    given = beam.io.filesystems.FileSystems._pipeline_options
    return given or beam.options.value_provider.RuntimeValueProvider.runtime_options


def check_server_flags(options: Any, server_flags: Callable[[], Iterable[str]]) -> None:
    """Refuses a flag that neither Beam nor the job server knows."""
    parser = _beam_parser(type(options))
    if unknown := _names(parser.parse_known_args(options._flags)[1]):
        known = [*parser._option_string_actions, *server_flags()]
        _refuse([name for name in unknown if name not in known], known)


def add_default_flag(options: Any, flag: str) -> None:
    """Adds a flag that only the job server knows. The user's own flag overrides it."""
    options._flags.insert(0, flag)


def _names(words: Iterable[str]) -> list[str]:
    return [word.split("=")[0] for word in words if word.startswith("--")]


def _refuse(unknown: Sequence[str], known: Iterable[str]) -> None:
    if unknown:
        name = unknown[0].split("=")[0]
        kind = "flag" if name.startswith("-") else "argument"
        known = list(known)
        # Suggest flags that end with the unknown one, such as --client-lr for --lr.
        longer = [flag for flag in known if flag.endswith("-" + name.lstrip("-"))]
        hint = f" Did you mean {' or '.join(longer)}?" if longer else suggest(name, known)
        raise InputError(f"Unknown {kind} {name}.{hint}")


def _beam_parser(options_type: Any) -> argparse.ArgumentParser:
    from apache_beam.options.pipeline_options import _BeamArgumentParser

    class Parser(_Parser, _BeamArgumentParser):
        pass

    parser = Parser(allow_abbrev=False, add_help=False, conflict_handler="resolve")
    for group in options_type.__subclasses__():
        if "_add_argparse_args" in vars(group):
            group._add_argparse_args(parser)
    return parser
