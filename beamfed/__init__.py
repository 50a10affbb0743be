"""Federated learning and analytics on Apache Beam.

`__init__.pyi` lists the public names. Each is imported on first use, so that the command line and
the `.tflite` interpreter start without importing Beam.
"""

from typing import Any

import lazy_loader

_public_name, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


def __getattr__(name: str) -> Any:
    if name == "__version__":
        from importlib.metadata import version

        return version(__name__)
    return _public_name(name)
