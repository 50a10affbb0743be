"""A backend compiles a graph's `Function` into a callable that takes and returns arrays."""

import importlib
from collections.abc import Callable, Collection
from typing import Any, TypeAlias

from beamfed.errors import InputError, suggest
from beamfed.graph.function import Function

Compiled: TypeAlias = Callable[..., list[Any]]

BACKENDS = {
    "native": "beamfed.backends.native.program",
    "numpy": "beamfed.backends.numpy_backend",
    "xla": "beamfed.backends.xla",
}


def compile_function(
    function: Function, backend: str = "numpy", donate: Collection[int] = ()
) -> Compiled:
    """Returns a callable that computes the function, and returns the list of its results.

    Threads may share the callable. If an op fails, it raises a `KernelError`.

    The callable never changes its arguments, except those whose positions are in `donate`. For each
    such position, the caller gives up a writable array, and owns the result at the same position.
    XLA leaves that result on its device, so the caller may only donate it again or pass it to
    `np.asarray`.
    """
    if backend not in BACKENDS:
        raise InputError(f"There is no backend '{backend}'.{suggest(backend, BACKENDS)}")
    compiled: Compiled = importlib.import_module(BACKENDS[backend]).compile_function(
        function, donate
    )
    return compiled
