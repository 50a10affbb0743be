"""The conditions that a model must meet to be exported, such as `test/accuracy>=0.9`."""

import math
import operator
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from beamfed.data.names import quote
from beamfed.errors import InputError

_RELATIONS = {
    ">=": operator.ge,
    "<=": operator.le,
    "==": operator.eq,
    ">": operator.gt,
    "<": operator.lt,
}
_FORM = re.compile(rf"([^<>=!]+)({'|'.join(_RELATIONS)})([^<>=]+)")


@dataclass(frozen=True)
class Condition:
    metric: str
    relation: str
    bound: float
    source: str = ""  # Where the bound comes from, if it was measured on another run.

    @classmethod
    def parse(cls, text: str) -> "Condition":
        found = _FORM.fullmatch(str(text))
        try:
            if found and found[1].strip() and math.isfinite(bound := float(found[3])):
                return cls(found[1].strip(), found[2], bound)
        except ValueError:
            pass
        raise InputError(
            "`require` takes a metric, one of >=, <=, ==, > and <, and a number, as in "
            f"'test/accuracy>=0.9', not {quote(str(text))}. In a shell it needs the quotes."
        )

    def check(self, value: Any, interval: Sequence[float] | None = None) -> dict[str, Any]:
        """Returns the condition with its verdict, as JSON. An absent or non-finite value fails.

        A value that has noise comes with its 95% `interval`, which does not change the verdict.
        """
        is_number = isinstance(value, int | float) and math.isfinite(value)
        return {
            "metric": self.metric,
            "relation": self.relation,
            "bound": self.bound,
            **({"source": self.source} if self.source else {}),
            "value": value if is_number else None,
            **({"interval": list(interval)} if interval else {}),
            "holds": is_number and _RELATIONS[self.relation](value, self.bound),
        }


def describe(checked: dict[str, Any]) -> str:
    """Returns a sentence about a result of `Condition.check`."""
    value, bound = checked["value"], checked["bound"]
    # Show enough digits to tell the value from the bound.
    digits = next((n for n in range(4, 18) if f"{value or 0:.{n}g}" != f"{bound:.{n}g}"), 4)
    found = "has no finite value" if value is None else f"is {value:.{digits}g}"
    source = f" ({checked['source']})" if "source" in checked else ""
    wanted = f"{checked['relation']} {bound:.{digits}g}{source}"
    doubt = ""
    if "interval" in checked:
        low, high = checked["interval"]
        found += f" with noise (95% interval {low:.4g} to {high:.4g})"
        if low < bound < high:
            doubt = " The noise may have decided this."
    return f"{checked['metric']} {found}, and must be {wanted}.{doubt}"
