"""The errors that beamfed raises, and checks of arguments."""

import difflib
import importlib
import math
import numbers
from collections.abc import Iterable, Mapping
from typing import Any


class InputError(ValueError):
    """The user's files, flags or settings are wrong. The command line exits with status 2."""


class JobError(RuntimeError):
    """A job failed while it ran. The command line exits with status 1."""

    run: str | None = None  # the folder of the run that the error ended, if any


class DivergedError(JobError):
    """Training diverged. The run keeps the rounds before that, and has the status `diverged`."""


class GateError(RuntimeError):
    """A gate's condition was not met, so nothing was written.

    A gate is a check that guards a step, such as `require` on an export. The command line exits
    with status 3.
    """

    def __init__(self, message: str, findings: Mapping[str, Any] | None = None) -> None:
        super().__init__(message)
        self.findings = dict(findings or {})  # what the gate found, as values that JSON can hold


def suggest(word: str, known: Iterable[str]) -> str:
    """Returns " Did you mean X?" for the known word nearest to `word`, or "" if none is near."""
    nearest = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def import_extra(module: str, extra: str) -> Any:
    """Imports an optional dependency. If it is missing, the error names the extra to install."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(
            f"This needs the '{extra}' extra ({error}). "
            f"Install it from beamfed's checkout with: pip install '.[{extra}]'"
        ) from None


def check_format_version(what: str, found: int, supported: int) -> None:
    """Raises InputError if a stored file's format version is missing or is too new to read."""
    if found > supported:
        raise InputError(
            f"{what} has format version {found}, and this beamfed reads up to version "
            f"{supported}. Upgrade beamfed to open it."
        )
    if found < 1:
        raise InputError(f"{what} is damaged: it has no format version.")


def check_count(what: str, value: int, least: int, most: float = math.inf) -> None:
    """Raises InputError unless `value` is a whole number from `least` to `most`."""
    if not isinstance(value, numbers.Integral) or not least <= value <= most:
        span = f"at least {least}" if most == math.inf else f"from {least} to {most}"
        raise InputError(f"{what} must be a whole number, {span}, not {value!r}.")


def check_positive(what: str, value: float) -> None:
    _check(what, value, "above 0", isinstance(value, numbers.Real) and 0 < value < math.inf)


def check_not_negative(what: str, value: float) -> None:
    _check(what, value, "0 or more", isinstance(value, numbers.Real) and 0 <= value < math.inf)


def check_share(what: str, value: float) -> None:
    _check(
        what, value, "0 or more, and under 1", isinstance(value, numbers.Real) and 0 <= value < 1
    )


def _check(what: str, value: float, rule: str, holds: bool) -> None:
    if not holds:
        raise InputError(f"{what} must be a finite number, {rule}, not {value!r}.")
