"""Refusals of settings that are out of range."""

import math
import numbers

from beamfed.errors import InputError


def check_count(what: str, value: int, least: int, most: float = math.inf) -> None:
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
