"""The XLA backend, which compiles through JAX.

XLA compiles again for each set of shapes, so it gets only the nodes whose shapes are fixed. The
NumPy backend runs the rest. In this module, "device" means XLA and "host" means NumPy, even when
both use the CPU.

A loop over batches is stepped from Python, and its carry stays on the device. So what is compiled
is one step, for a full batch. A last, shorter batch goes to NumPy on a CPU. On another device it is
compiled too, once for each size, unless a full batch is large.
"""

import contextlib
import functools
import itertools
import threading
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from beamfed.backends import Compiled, numpy_backend
from beamfed.backends.failures import KernelError
from beamfed.backends.passes import count_uses, simplify
from beamfed.backends.xla_ops import jax, lower
from beamfed.backends.xla_segments import (
    FullBatches,
    Place,
    Segment,
    cut,
    full_batches,
    has_own_memory,
    specialize,
)
from beamfed.graph.arrays import may_change
from beamfed.graph.core import Output
from beamfed.graph.function import Function
from beamfed.graph.ops.loops import elements_of
from beamfed.graph.ops.shapes import BROADCAST_TO
from beamfed.graph.types import TensorType

_OPTIONS = {
    # Clients already run in parallel, so a product that uses every core only slows the others.
    "xla_cpu_multi_thread_eigen": False,
    # Use XLA's YNN library only for products and convolutions. The order of its sums, and so their
    # bits, depend on the number of cores.
    "xla_cpu_experimental_ynn_fusion_type": (
        "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT,LIBRARY_FUSION_TYPE_INDIVIDUAL_CONVOLUTION"
    ),
}
# The most steps that may be queued on the device before their checks are read.
_MOST_PENDING = 32
# Shorter batches are compiled for a device only if a full batch has at most this many rows.
_MOST_SHORT = 64
# An array with fewer elements than this is quicker to copy at each call than to keep on the device.
_LEAST_RESIDENT = 4096


class _Checks:
    """Collects the flags by which segments report invalid inputs, since XLA cannot raise errors.

    Reading a flag waits for the device, so the flags are read several at a time.
    """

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
    owned, resident = set(donate), _Resident()

    def run(*arguments: Any) -> list[Any]:
        checks = _Checks()
        try:
            with jax.enable_x64(True):  # for this thread, until the block ends
                pairs = zip(arguments, program.stays_off_host, strict=True)
                found = program(checks, [resident.of(x) if stays else x for x, stays in pairs])
                checks.verify()
                return [x if i in owned else _to_host(checks, [x])[0] for i, x in enumerate(found)]
        except Exception:
            # The arguments are unchanged, so run them on NumPy, whose error says what is wrong.
            on_numpy()(*_to_host(_Checks(), arguments))
            raise

    return run


class _Resident:
    """Copies each large read-only array, such as a round's weights, to the device only once."""

    def __init__(self) -> None:
        self._copies: dict[int, Any] = {}

    def of(self, x: Any) -> Any:
        if not isinstance(x, np.ndarray) or x.size < _LEAST_RESIDENT or may_change(x):
            return x
        if (found := self._copies.get(id(x))) is None:
            # A copy that shared the array's memory would keep the array alive.
            found = self._copies[id(x)] = jax.device_put(x.copy())
            weakref.finalize(x, self._copies.pop, id(x), None)
        return found


class _Program:
    """A function compiled as a list of segments that run in order.

    If the function is a loop's body, its first `num_carry` results are the next step's first
    arguments.
    """

    def __init__(self, function: Function, batches: FullBatches, num_carry: int = 0) -> None:
        batches = {**batches, **full_batches(function)}
        segments = cut(function, batches)
        off_device = {
            v for s in segments if s.place is not Place.DEVICE for v in s.function.parameters
        }
        # `device_only` tells, for each parameter, whether only XLA sees it.
        shared = {*off_device, *function.results}
        self.device_only = [p not in shared for p in function.parameters]
        on_host = {v for s in segments if s.place is Place.HOST for v in s.function.parameters}
        self.stays_off_host = [p not in on_host for p in function.parameters]
        # A step may overwrite a part of the carry if nothing outside XLA holds it, in this step or
        # in the previous step.
        successors = {
            old: new
            for old, new, is_private in zip(
                function.parameters[:num_carry], function.results, self.device_only, strict=False
            )
            if is_private and new not in off_device and function.results.count(new) == 1
        }
        made = (value for segment in segments for value in segment.function.results)
        slots = {value: slot for slot, value in enumerate([*function.parameters, *made])}
        self._results = [slots[value] for value in function.results]
        readers = count_uses(function)
        self._steps: list[tuple[_Step, list[int], list[int]]] = []
        for at, segment in enumerate(segments):
            later = (value for rest in segments[at + 1 :] for value in rest.function.parameters)
            inputs = segment.function.parameters
            done = set(inputs) - {*later, *function.results}
            replaced = {value: successors[value] for value in done & successors.keys()}
            spare = {value for value in done if readers[value] == 1 and _is_spread(value)}
            step = _compile(segment, batches, replaced, spare)
            self._steps.append((step, [slots[v] for v in inputs], [slots[v] for v in done]))

    def __call__(self, checks: _Checks, arguments: Sequence[Any]) -> list[Any]:
        values = list(arguments)
        for step, inputs, done in self._steps:
            values += step(checks, [values[slot] for slot in inputs])
            for slot in done:
                values[slot] = None
        return [values[slot] for slot in self._results]


def _compile(
    segment: Segment,
    batches: FullBatches,
    successors: Mapping[Output, Output],
    spare: Collection[Output],
) -> _Step:
    part = segment.function
    if segment.place is Place.HOST:
        return _on_host(part)
    if segment.place is Place.LOOP:
        return _Loop(part, batches, spare)
    replaced = [
        old for old, new in successors.items() if new in part.results and new.type == old.type
    ]
    return _OnDevice(part, sorted(map(part.parameters.index, replaced)))


def _is_spread(value: Output) -> bool:
    """Returns whether a value is broadcast to a higher rank, as weights are for batched clients.

    On the device, such a value has a buffer of its own, which a loop may overwrite.
    """
    return value.op.definition is BROADCAST_TO and value.ndim > value.op.inputs[0].ndim


class _OnDevice:
    def __init__(self, function: Function, donated: list[int]) -> None:
        def traced(*arguments: Any) -> Any:
            # The user's program may have set JAX's promotion rules to be stricter than NumPy's.
            with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
                return lower(function, arguments)

        self._run = jax.jit(traced, donate_argnums=donated, compiler_options=_known_options())
        self._compiling = threading.Lock()
        self._compiled = False

    def __call__(self, checks: _Checks, arguments: list[Any]) -> Sequence[Any]:
        if self._compiled:
            results, passed = self._run(*arguments)
        else:
            # Without the lock, each thread would compile its own copy.
            with self._compiling:
                results, passed = self._run(*arguments)
                self._compiled = True
        checks.add(passed)
        return list(results)


class _Loop:
    """A `Scan` that is stepped from Python, because XLA's own loops are slow with convolutions."""

    def __init__(self, function: Function, batches: FullBatches, spare: Collection[Output]) -> None:
        (op,) = function.operations
        self._is_spare = [value in spare for value in op.inputs]
        self._operands = [function.parameters.index(value) for value in op.inputs]
        self._kept = [value.index for value in function.results]
        self._body: Function = op.attrs["body"]
        self._reverse, self._num_carry = op.attrs["reverse"], op.attrs["num_carry"]
        self._end = self._num_carry + op.attrs["num_xs"]
        given = {at: batches[value] for at, value in enumerate(op.inputs) if value in batches}
        self._full = {at: kind for at, kind in given.items() if self._num_carry <= at < self._end}
        self._shared_batches = {at: kind for at, kind in given.items() if at >= self._end}
        self._steps = functools.cache(self._step_for)

    def _step_for(self, shapes: tuple[tuple[int, ...], ...]) -> _Program:
        """Compiles the body for batches of these shapes. `_steps` caches the result."""
        types = list(self._body.parameter_types)
        for (at, full), shape in zip(self._full.items(), shapes, strict=True):
            types[at] = TensorType(full.dtype, shape)
        body = specialize(self._body, types)
        batches = {body.parameters[at]: kind for at, kind in self._shared_batches.items()}
        return _Program(body, batches, self._num_carry)

    @functools.cached_property
    def _host_step(self) -> _Step:
        return _on_host(self._body)

    def __call__(self, checks: _Checks, arguments: list[Any]) -> Sequence[Any]:
        operands = [arguments[at] for at in self._operands]
        # A step overwrites a carry that is on the device, so the first step gets a copy.
        starts = zip(operands[: self._num_carry], self._is_spare, strict=False)
        carry = [x.copy() if isinstance(x, jax.Array) and not spare else x for x, spare in starts]
        columns = _to_host(checks, operands[self._num_carry : self._end])
        columns, shared = [c[::-1] if self._reverse else c for c in columns], operands[self._end :]
        resident = None
        ys: list[list[Any]] = [[] for _ in self._body.results[self._num_carry :]]
        for row in zip(*map(elements_of, columns), strict=True):
            inputs = [*carry, *row]
            shapes = tuple(inputs[at].shape for at in self._full)
            if self._is_worth_compiling(shapes):
                resident = resident or self._resident(self._steps(shapes), shared)
                results = self._steps(shapes)(checks, inputs + resident)
            else:
                results = list(self._host_step(checks, inputs + shared))
            carry = results[: self._num_carry]
            for collected, y in zip(ys, results[self._num_carry :], strict=True):
                collected.append(y)
        outputs = [*carry, *(_to_host(checks, y[::-1] if self._reverse else y) for y in ys)]
        return [outputs[at] for at in self._kept]

    def _is_worth_compiling(self, shapes: tuple[tuple[int, ...], ...]) -> bool:
        """Returns whether a batch of these shapes should run on XLA. A full batch always does.

        On a CPU, a shorter batch is left to NumPy. On another device, that would copy the weights
        to the host and back, so a shorter batch is compiled too, up to `_MOST_SHORT`.
        """
        full = tuple(kind.dims for kind in self._full.values())
        if shapes == full:
            return True
        dims = zip(itertools.chain(*full), itertools.chain(*shapes), strict=True)
        longest_cut = max(size or 0 for size, own in dims if size != own)
        return longest_cut <= _MOST_SHORT and has_own_memory()

    def _resident(self, step: _Program, shared: list[Any]) -> list[Any]:
        """Moves large shared arrays to the device once, so that no step has to copy them."""
        pairs = zip(shared, step.device_only[self._end :], strict=True)
        return [
            jax.device_put(x) if is_private and getattr(x, "size", 0) >= _LEAST_RESIDENT else x
            for x, is_private in pairs
        ]


@functools.cache
def _known_options() -> dict[str, Any]:
    """Returns the `_OPTIONS` that this version of XLA knows, since it refuses unknown ones."""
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
    """Returns the values as NumPy arrays, after reading the checks. On a CPU it copies nothing."""
    on_device = [isinstance(value, jax.Array) for value in values]
    if any(on_device):
        checks.verify()
    return [np.asarray(x) if moved else x for x, moved in zip(values, on_device, strict=True)]
