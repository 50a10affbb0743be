"""The XLA backend, through JAX.

XLA compiles once for each set of shapes, so it gets only nodes whose shapes are fixed, and the
NumPy backend runs the rest. A loop over batches is stepped from Python, with its carry on the
device: full batches go to XLA, and a last, shorter one to NumPy. No client's size is compiled for.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeAlias

import numpy as np

from beamfed.backends import Compiled, numpy_backend
from beamfed.backends.failures import KernelError
from beamfed.backends.passes import count_uses, simplify
from beamfed.backends.xla_ops import jax, lower
from beamfed.backends.xla_plan import FullBatches, Place, Stage, full_batches, plan, specialize
from beamfed.graph.core import Operation, Output
from beamfed.graph.function import Function
from beamfed.graph.ops.loops import elements_of
from beamfed.graph.types import TensorType

_OPTIONS = {
    # Clients run side by side, so a product that takes every core only gets in the others' way.
    "xla_cpu_multi_thread_eigen": False,
    # The library's sums are left out: their order, and so their bits, follow the number of cores.
    "xla_cpu_experimental_ynn_fusion_type": (
        "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT,LIBRARY_FUSION_TYPE_INDIVIDUAL_CONVOLUTION"
    ),
}
_MOST_PENDING = 32  # steps that may be queued before their checks are read


class _Checks:
    """XLA cannot raise, so a stage returns whether its inputs were valid. Reading that waits."""

    def __init__(self) -> None:
        self._pending: list[Any] = []

    def add(self, passed: Any) -> None:
        if passed is not None:
            self._pending.append(passed)
        if len(self._pending) > _MOST_PENDING:
            self.verify()

    def verify(self) -> None:
        if not all(self._pending):
            raise KernelError("a range check failed on the XLA backend")
        self._pending.clear()


_Step: TypeAlias = Callable[[_Checks, list[Any]], Sequence[Any]]


def compile_function(function: Function, donate: Collection[int] = ()) -> Compiled:
    program = _Program(specialize(simplify(function), function.parameter_types), {})
    on_numpy = functools.cache(lambda: numpy_backend.compile_function(function))
    owned = set(donate)

    def run(*arguments: Any) -> list[Any]:
        checks = _Checks()
        try:
            with jax.enable_x64(True):  # for this thread, until the block ends
                results = _to_host(checks, program(checks, arguments))
                checks.verify()
        except Exception:
            # The arguments are intact, so NumPy's kernels can say what is wrong with them.
            on_numpy()(*arguments)
            raise
        return [np.array(x, order="C") if i in owned else x for i, x in enumerate(results)]

    return run


class _Program:
    """A function as a row of stages. Its first `num_carry` results return as its parameters."""

    def __init__(self, function: Function, batches: FullBatches, num_carry: int = 0) -> None:
        self.function = function
        stages = plan(function)
        batches = {**batches, **full_batches(function)}
        self.device_only = {
            value
            for value in count_uses(function)
            if all(s.place is Place.DEVICE for s in stages if value in s.function.parameters)
            and function.results.count(value) <= (value not in function.parameters)
        }
        self._steps: list[tuple[_Step, Function, list[Output]]] = []
        for at, stage in enumerate(stages):
            later = {v for s in stages[at + 1 :] for v in s.function.parameters}
            done = [v for v in stage.function.parameters if v not in later | {*function.results}]
            step = self._compile(stage, batches, done, num_carry)
            self._steps.append((step, stage.function, done))

    def _compile(
        self, stage: Stage, batches: FullBatches, done: list[Output], num_carry: int
    ) -> _Step:
        part = stage.function
        if stage.place is Place.HOST:
            return _on_host(part)
        if stage.place is Place.LOOP:
            return _Loop(part, batches)
        carried = zip(self.function.parameters[:num_carry], self.function.results, strict=False)
        donated = [
            part.parameters.index(old)
            for old, new in carried
            if old in done and new in part.results and {old, new} <= self.device_only
            if old.type == new.type
        ]
        return _OnDevice(part, donated)

    def __call__(self, checks: _Checks, arguments: Sequence[Any]) -> list[Any]:
        values = dict(zip(self.function.parameters, arguments, strict=True))
        for step, part, done in self._steps:
            results = step(checks, [values[value] for value in part.parameters])
            values.update(zip(part.results, results, strict=True))
            for value in done:
                del values[value]
        return [values[value] for value in self.function.results]


class _OnDevice:
    def __init__(self, function: Function, donated: list[int]) -> None:
        def traced(*arguments: Any) -> Any:
            # The host program may have made JAX stricter than NumPy.
            with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
                return lower(function, arguments)

        self._run = jax.jit(traced, donate_argnums=donated, compiler_options=_known_options())
        self._compiling = threading.Lock()
        self._compiled = False

    def __call__(self, checks: _Checks, arguments: list[Any]) -> Sequence[Any]:
        results: Sequence[Any]
        if self._compiled:
            results, passed = self._run(*arguments)
        else:
            with self._compiling:  # or each thread would compile its own copy
                results, passed = self._run(*arguments)
                self._compiled = True
        checks.add(passed)
        return results


class _Loop:
    """A `Scan` that Python steps, since XLA's own loops are slow around a convolution."""

    def __init__(self, function: Function, batches: FullBatches) -> None:
        op = function.operations[-1]
        self._operands = [function.parameters.index(value) for value in op.inputs]
        self._kept = [value.index for value in function.results]
        self._reverse, body = op.attrs["reverse"], op.attrs["body"]
        self._num_carry = op.attrs["num_carry"]
        self._end = self._num_carry + op.attrs["num_xs"]
        self._num_ys = op.num_outputs - self._num_carry
        self._short_step = functools.cache(lambda: _on_host(body))
        self._full_shapes, self._step = self._for_full_batches(op, batches)
        # These would be copied to the device at every step.
        self._resident = [
            value in self._step.device_only and isinstance(value.type, TensorType)
            for value in self._step.function.parameters[self._end :]
        ]

    def _for_full_batches(
        self, op: Operation, batches: FullBatches
    ) -> tuple[dict[int, Any], _Program]:
        body: Function = op.attrs["body"]
        columns = op.inputs[self._num_carry : self._end]
        full = {at: batches[value] for at, value in enumerate(columns) if value in batches}
        types = [full.get(at - self._num_carry, t) for at, t in enumerate(body.parameter_types)]
        try:
            body = specialize(body, types) if full else body
        except (TypeError, ValueError, IndexError):
            full = {}  # the body suits short batches only, and fails when it meets a full one
        shared = zip(body.parameters[self._end :], op.inputs[self._end :], strict=True)
        inherited = {inner: batches[outer] for inner, outer in shared if outer in batches}
        shapes = {at: kind.shape for at, kind in full.items()}
        return shapes, _Program(body, inherited, self._num_carry)

    def __call__(self, checks: _Checks, arguments: list[Any]) -> Sequence[Any]:
        # A step uses up the carry that is on the device, so the first gets one that is not.
        operands = _to_host(checks, [arguments[at] for at in self._operands])
        carry, shared = operands[: self._num_carry], operands[self._end :]
        columns = [c[::-1] if self._reverse else c for c in operands[self._num_carry : self._end]]
        resident = [
            jax.device_put(x) if is_resident else x
            for x, is_resident in zip(shared, self._resident, strict=True)
        ]
        ys: list[list[Any]] = [[] for _ in range(self._num_ys)]
        for row in zip(*map(elements_of, columns), strict=True):
            if all(row[at].shape == shape for at, shape in self._full_shapes.items()):
                results = self._step(checks, [*carry, *row, *resident])
            else:
                results = list(self._short_step()(checks, [*carry, *row, *shared]))
            carry = results[: self._num_carry]
            for collected, y in zip(ys, results[self._num_carry :], strict=True):
                collected.append(y)
        outputs = [*carry, *(_to_host(checks, y[::-1] if self._reverse else y) for y in ys)]
        return [outputs[at] for at in self._kept]


@functools.cache
def _known_options() -> dict[str, Any]:
    """XLA's options come and go between versions, and it refuses one that it does not know."""
    known = {}
    probe = jax.jit(lambda: ()).lower()
    for name, value in _OPTIONS.items():
        with contextlib.suppress(jax.errors.JaxRuntimeError):
            probe.compile(compiler_options={name: value})
            known[name] = value
    return known


def _on_host(function: Function) -> _Step:
    run = numpy_backend.compile_function(function)
    return lambda checks, arguments: run(*_to_host(checks, arguments))


def _to_host(checks: _Checks, values: Sequence[Any]) -> list[Any]:
    """On the CPU, this copies nothing."""
    on_device = [isinstance(value, jax.Array) for value in values]
    if any(on_device):
        checks.verify()
    return [np.asarray(x) if moved else x for x, moved in zip(values, on_device, strict=True)]
