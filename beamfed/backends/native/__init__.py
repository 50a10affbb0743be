"""The C kernels, which run a whole function while other threads have Python's lock.

They are an optional extension, built when beamfed is installed. Their last bits differ from those
of NumPy's kernels, so a run keeps to the kernels that it began with.
"""

import contextlib
import functools
import os

from beamfed.errors import InputError

NUMPY_KERNELS = "numpy"


@functools.cache
def installed_kernels() -> str:
    """The name of the C kernels, such as `c1`, if they were built and can run on this processor."""
    with contextlib.suppress(ImportError):
        from beamfed.backends.native import machine

        return f"c{machine.VERSION}"
    return NUMPY_KERNELS


def kernels_for_new_run(backend: str) -> str:
    wanted = os.environ.get("BEAMFED_KERNELS", "")
    if wanted not in ("", NUMPY_KERNELS):
        raise InputError(f"BEAMFED_KERNELS is {wanted!r}. Set it to numpy, or leave it unset.")
    return NUMPY_KERNELS if wanted or backend != "numpy" else installed_kernels()


def backend_with(kernels: str, backend: str) -> str:
    """What to give `compile_function`. Raises if this process lacks the kernels."""
    if kernels == NUMPY_KERNELS:
        return backend
    if (installed := installed_kernels()) != kernels:
        raise InputError(
            f"This run computes with the kernels {kernels}, and beamfed on this machine has "
            f"{installed}, which would give other bits. Install the same beamfed here, which "
            "needs Linux, x86-64 and a C compiler. Or start a new run with BEAMFED_KERNELS=numpy "
            "in the environment, and with `init_from` to keep what this one has learnt."
        )
    return "native"
