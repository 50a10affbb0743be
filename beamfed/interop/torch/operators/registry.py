"""The table of rules. A rule computes one ATen op with graph ops.

It takes a `Call`, and then the arguments of the op's schema. Options that only describe the result,
such as `dtype` and `device`, are left out. The caller casts a rule's result to the dtype that
PyTorch gives it.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

from beamfed.graph.core import Value
from beamfed.graph.net import Net


@dataclass(frozen=True)
class Call:
    net: Net
    dtype: Any  # of the result, if that is one tensor
    shape: Callable[[], list[Value]]  # works out the result's shape, whose entries may be traced


Rule: TypeAlias = Callable[..., Any]
_R = TypeVar("_R", bound=Rule)

# A key is an op's name, as in "add", or the name of one of its overloads, as in "max.dim".
RULES: dict[str, Rule] = {}


def find_rule(op: str) -> Rule | None:
    return RULES.get(op) or RULES.get(op.partition(".")[0])


def rule(*names: str) -> Callable[[_R], _R]:
    def register(function: _R) -> _R:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


def plain(functions: Mapping[str, Callable[..., Any]]) -> None:
    """Registers functions that need no `Call`. A key holds op names, separated by spaces."""

    def without_call(function: Callable[..., Any]) -> Rule:
        return lambda _, *args, **kwargs: function(*args, **kwargs)

    for names, function in functions.items():
        rule(*names.split())(without_call(function))
