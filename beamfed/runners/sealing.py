"""Pickles a value, with the code that it needs, to travel inside an element of a job."""

import contextlib
import pickle
from collections.abc import Callable, Collection
from typing import Any

from beamfed.runners.importing import import_beam
from beamfed.runners.staging import code_by_value


def seal(
    value: Any,
    modules: Collection[str] | None = None,
    keeps_inside: Callable[[pickle.PickleBuffer], bool] | None = None,
) -> bytes:
    """Returns bytes from which `pickle.loads` restores the value on a worker.

    Args:
        value: What to pickle.
        modules: Given if the worker is another process. The code of these modules is then included,
            as `code_by_value` describes.
        keeps_inside: Called with each array's buffer. If it returns False, the buffer is left out
            of the pickle, and the caller must deliver it.
    """
    import_beam()
    from apache_beam.internal.cloudpickle import cloudpickle

    with contextlib.nullcontext() if modules is None else code_by_value(modules):
        return bytes(cloudpickle.dumps(value, protocol=5, buffer_callback=keeps_inside))
