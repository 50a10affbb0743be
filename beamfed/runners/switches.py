"""Which flags Beam has, and which of them are switches that take no value."""

import functools
import logging
from collections.abc import Sequence
from typing import Any

from beamfed.runners.importing import import_beam
from beamfed.runners.options import _beam_parser

_log = logging.getLogger(__name__)


def known_flags(words: Sequence[str]) -> list[str]:
    """Returns the flags that Beam knows, and warns of the rest, which must each be one word."""
    unknown = _parser().parse_known_args(words)[1]
    for word in unknown:
        _log.warning("Beam has no flag %s, so it is left out.", word.partition("=")[0])
    return [word for word in words if word not in unknown]


def is_switch(name: str) -> bool:
    return f"--{name}" in _switches()


def switch_flags(name: str, is_on: bool) -> list[str]:
    """Returns the flag that turns a switch on or off, or no flag if Beam has none for that.

    A switch that is on by default, such as `use_public_ips`, has an opposite that begins with
    `no_`.
    """
    flag = f"--{name}" if is_on else f"--no_{name}"
    return [flag] if flag in _switches() else []


@functools.cache
def _switches() -> set[str]:
    return {flag for flag, action in _parser()._option_string_actions.items() if action.nargs == 0}


def _parser() -> Any:
    return _beam_parser(import_beam().options.pipeline_options.PipelineOptions)
