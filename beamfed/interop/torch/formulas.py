"""Arithmetic on the sizes that an exported program leaves free, such as the batch size."""

import functools
import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from beamfed.graph import ops
from beamfed.graph.core import Value


@dataclass(frozen=True)
class Symbol:
    name: str


@dataclass(frozen=True)
class Applied:
    function: str  # SymPy's name for it, or PyTorch's
    arguments: tuple["Formula", ...]


Formula: TypeAlias = int | float | Symbol | Applied


def _folding(function: Callable[[Value, Value], Value]) -> Callable[..., Value]:
    return lambda *terms: functools.reduce(function, terms)


def _to_integer(rounding: Callable[[Value], Value]) -> Callable[[Value], Value]:
    return lambda x: ops.cast(rounding(x), np.int32)


_FUNCTIONS: dict[str, Callable[..., Value]] = {
    "Add": _folding(operator.add),
    "Mul": _folding(operator.mul),
    "Max": _folding(ops.maximum),
    "Min": _folding(ops.minimum),
    "And": _folding(ops.logical_and),
    "Or": _folding(ops.logical_or),
    "Not": ops.logical_not,
    **dict.fromkeys(["Pow", "PowByNatural", "FloatPow"], operator.pow),
    **dict.fromkeys(["FloorDiv", "CleanDiv"], operator.floordiv),
    **dict.fromkeys(["IntTrueDiv", "FloatTrueDiv"], operator.truediv),
    **dict.fromkeys(["Mod", "PythonMod"], operator.mod),
    "OpaqueUnaryFn_sqrt": lambda x: x**0.5,
    "ToFloat": lambda x: x * 1.0,
    "FloorToInt": _to_integer(ops.floor),
    "CeilToInt": _to_integer(ops.ceil),
    "TruncToInt": _to_integer(lambda x: x),
    "Equality": operator.eq,
    "Unequality": operator.ne,
    "LessThan": operator.le,
    "StrictLessThan": operator.lt,
    "GreaterThan": operator.ge,
    "StrictGreaterThan": operator.gt,
}


def from_sympy(expression: Any) -> Formula:
    if expression.is_Symbol:
        return Symbol(expression.name)
    if expression.is_Integer:
        return int(expression)
    if expression.is_Number:
        return float(expression)
    if not expression.args:
        return bool(expression)
    return Applied(type(expression).__name__, tuple(map(from_sympy, expression.args)))


def parts_of(formula: Formula) -> Iterator[Formula]:
    yield formula
    if isinstance(formula, Applied):
        for argument in formula.arguments:
            yield from parts_of(argument)


def evaluate(formula: Formula, symbols: Mapping[Symbol, Value]) -> Value:
    """Returns the formula's value: a Python number if it is known, or else a traced scalar."""
    if isinstance(formula, Symbol):
        if formula not in symbols:
            raise ValueError("it needs a size that does not follow from the shapes of the inputs")
        return symbols[formula]
    if not isinstance(formula, Applied):
        return formula
    if formula.function not in _FUNCTIONS:
        raise ValueError(f"it computes a size with {formula.function}, which is not supported")
    found = _FUNCTIONS[formula.function](*(evaluate(a, symbols) for a in formula.arguments))
    return found.item() if isinstance(found, np.ndarray) else found
