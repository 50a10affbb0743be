"""Makes Python's operators and NumPy's functions work on graph values."""

import importlib
from collections.abc import Callable
from typing import Any, NoReturn

from beamfed.graph.locations import at_user_line

_NUMPY_NAMES = {
    "absolute": "abs",
    "remainder": "mod",
    "rint": "round",
    "amax": "max",
    "amin": "min",
    "around": "round",
    "astype": "cast",
}


def ops() -> Any:
    """Returns `beamfed.graph.ops`. It is imported late, because it imports the graph values."""
    return importlib.import_module("beamfed.graph.ops")


def _forward(name: str) -> Callable[..., Any]:
    """Returns a method that calls the function `name` of `bf.ops`, with `self` first."""

    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        return self._compute(name, self, *args, **kwargs)

    method.__doc__ = f"Applies `bf.ops.{name}` to this value."
    return method


def _reflected(name: str) -> Callable[..., Any]:
    return lambda self, other: self._compute(name, other, self)


class Arithmetic:
    """A mixin whose operators call the function of `bf.ops` that has NumPy's name for each."""

    __slots__ = ()

    def _compute(self, name: str, *args: Any, **kwargs: Any) -> Any:
        for operand in args:
            # A placed value overrides `_compute`, and its version handles plain tensors too.
            if isinstance(operand, Arithmetic) and type(operand)._compute != Arithmetic._compute:
                return operand._compute(name, *args, **kwargs)
        return getattr(ops(), name)(*args, **kwargs)

    __add__, __radd__ = _forward("add"), _reflected("add")
    __sub__, __rsub__ = _forward("subtract"), _reflected("subtract")
    __mul__, __rmul__ = _forward("multiply"), _reflected("multiply")
    __truediv__, __rtruediv__ = _forward("divide"), _reflected("divide")
    __floordiv__, __rfloordiv__ = _forward("floor_divide"), _reflected("floor_divide")
    __mod__, __rmod__ = _forward("mod"), _reflected("mod")
    __pow__, __rpow__ = _forward("power"), _reflected("power")
    __matmul__, __rmatmul__ = _forward("matmul"), _reflected("matmul")
    __and__, __rand__ = _forward("bitwise_and"), _reflected("bitwise_and")
    __or__, __ror__ = _forward("bitwise_or"), _reflected("bitwise_or")
    __xor__, __rxor__ = _forward("bitwise_xor"), _reflected("bitwise_xor")
    __lshift__, __rlshift__ = _forward("left_shift"), _reflected("left_shift")
    __rshift__, __rrshift__ = _forward("right_shift"), _reflected("right_shift")
    __lt__, __le__ = _forward("less"), _forward("less_equal")
    __gt__, __ge__ = _forward("greater"), _forward("greater_equal")
    __neg__, __abs__, __invert__ = _forward("negative"), _forward("abs"), _forward("invert")

    def __pos__(self) -> Any:
        return self

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        return (
            self.__array_function__(ufunc, (), args, kwargs)
            if method == "__call__"
            else NotImplemented
        )

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        name = _NUMPY_NAMES.get(function.__name__, function.__name__)
        if "out" in kwargs:
            _refuse("A traced value cannot be written into an array. Write a = a + b, not a += b.")
        if name == "ndim":
            return args[0].ndim
        if name not in ops().__all__:
            _refuse(
                f"numpy.{function.__name__} cannot take a traced value. See bf.ops for what can."
            )
        return self._compute(name, *args, **kwargs)

    def __bool__(self) -> bool:
        _refuse(
            "A traced value is not known until the computation runs, "
            "so `if`, `while`, `and` and `or` cannot test it. "
            "Use bf.ops.where(condition, a, b) to choose, & and | to combine, "
            "and bf.ops.scan to loop."
        )

    def _no_value(self, *args: Any, **kwargs: Any) -> NoReturn:
        _refuse(
            "A traced value has no content until the computation runs, so it cannot become a "
            "Python number or a NumPy array, nor index one. Use the functions of bf.ops, such as "
            "cast, stack and take."
        )

    __array__ = __float__ = __int__ = __index__ = _no_value


class ArrayMethods(Arithmetic):
    """A mixin with the methods of a NumPy array, each of which calls a function of `bf.ops`."""

    __slots__ = ()

    __getitem__ = _forward("index")
    astype = _forward("cast")
    sum, mean, prod = _forward("sum"), _forward("mean"), _forward("prod")
    var, std, cumsum = _forward("var"), _forward("std"), _forward("cumsum")
    max, min, clip = _forward("max"), _forward("min"), _forward("clip")
    any, all = _forward("any"), _forward("all")
    argmax, argmin = _forward("argmax"), _forward("argmin")
    squeeze, ravel, flatten = _forward("squeeze"), _forward("ravel"), _forward("ravel")
    dot, round, take = _forward("dot"), _forward("round"), _forward("take")
    repeat, swapaxes, argsort = _forward("repeat"), _forward("swapaxes"), _forward("argsort")
    T, size = property(_forward("transpose")), property(_forward("size"))

    @property
    def mT(self) -> Any:
        """This value with its last two axes swapped, which transposes each matrix of a stack."""
        return ops().swapaxes(self, -1, -2)

    def reshape(self, *shape: Any) -> Any:
        """Applies `bf.ops.reshape`. The shape may be one tuple, or separate arguments."""
        return ops().reshape(self, _unpacked(shape))

    def transpose(self, *axes: Any) -> Any:
        """Applies `bf.ops.transpose`. The axes may be one tuple, or separate arguments."""
        return ops().transpose(self, _unpacked(axes) or None)

    def __setitem__(self, key: Any, value: Any) -> None:
        _refuse("A traced value cannot be changed. Use bf.ops.where or bf.ops.scatter_add.")


def _unpacked(items: tuple[Any, ...]) -> Any:
    return items[0] if len(items) == 1 and isinstance(items[0], list | tuple) else items


def _refuse(message: str) -> NoReturn:
    raise TypeError(at_user_line(message))
