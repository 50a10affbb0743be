"""The C kernels, which run a whole function without holding Python's global interpreter lock.

They are an optional extension, which is built when beamfed is installed. Their results differ from
those of NumPy's kernels in the last bits, so a run keeps the kernels that it began with.
"""

import contextlib
import functools
import os

from beamfed.errors import InputError

NUMPY_KERNELS = "numpy"


@functools.cache
def installed_kernels() -> str:
    """Returns the C kernels' name, such as `c1`, or `numpy` if they cannot be used here.

    They can be used if they were built, and if this processor can run them.
    """
    with contextlib.suppress(ImportError):
        from beamfed.backends.native import machine

        return f"c{machine.VERSION}"
    return NUMPY_KERNELS


def kernels_for_new_run(backend: str) -> str:
    """Returns the name of the kernels that a new run uses. `BEAMFED_KERNELS` can force NumPy's."""
    wanted = os.environ.get("BEAMFED_KERNELS", "")
    if wanted not in ("", NUMPY_KERNELS):
        raise InputError(f"BEAMFED_KERNELS is {wanted!r}. Set it to numpy, or leave it unset.")
    return NUMPY_KERNELS if wanted or backend != "numpy" else installed_kernels()


def backend_with(kernels: str, backend: str) -> str:
    """Returns the backend to pass to `compile_function` for a run that uses these kernels.

    It raises an `InputError` if this process does not have the kernels.
    """
    if kernels == NUMPY_KERNELS:
        return backend
    if (installed := installed_kernels()) != kernels:
        raise InputError(
            f"This run computes with the kernels {kernels}, and beamfed on this machine has "
            f"{installed}, which would give other bits. Install the same beamfed here, which "
            "needs Linux, an x86-64 processor with AVX2, and a C compiler. Or start a new run "
            "with BEAMFED_KERNELS=numpy in the environment, and with `init_from` to keep what "
            "this one has learnt."
        )
    return "native"
