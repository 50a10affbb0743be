"""The errors that every backend raises when an op fails at run time."""

from beamfed.errors import InputError
from beamfed.graph.core import Operation


class KernelError(ValueError):
    """An op failed on the values that it was given."""


class RefusedError(KernelError, InputError):
    """An op found that the user's data exceeds a limit."""


def kernel_error(op: Operation, error: Exception) -> KernelError:
    """Wraps an error so that it names the op, and the user's line that created the node.

    An error that is wrapped already is left alone, so an error in a loop names the innermost op.
    """
    if isinstance(error, KernelError):
        return error
    where = f" at {op.location}" if op.location else ""
    return KernelError(f"op {op.type}{where}: {str(error) or type(error).__name__}")
