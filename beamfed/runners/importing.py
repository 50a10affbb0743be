"""Importing Beam: late, quickly, and with no socket and no change to the host program's logging."""

import contextlib
import functools
import gc
import importlib
import logging
import socket
import sys
from collections.abc import Iterator
from typing import Any

_is_own_process = False


@contextlib.contextmanager
def host_logging_kept() -> Iterator[None]:
    """Stops Beam from configuring the root logger, which it does only if that has no handler."""
    placeholder = logging.NullHandler()
    logging.root.addHandler(placeholder)
    try:
        yield
    finally:
        logging.root.removeHandler(placeholder)


def import_beam() -> Any:
    """Beam takes a second or two to import and logs as it does, so it is imported late."""
    if "apache_beam" not in sys.modules:
        with host_logging_kept(), importing_quickly():
            _import_urllib3()
            importlib.import_module("apache_beam")
    if "IPython" in sys.modules:
        _survive_notebook()
    return importlib.import_module("apache_beam")


@functools.cache
def _survive_notebook() -> None:
    """Under IPython, each step of a pipeline imports Beam's interactive tools to get a label.

    That import fails with pandas 3, and with no pandas. Then the steps keep their plain labels.
    """
    pipeline = importlib.import_module("apache_beam.pipeline")
    if not pipeline.is_in_ipython():
        return
    try:
        with host_logging_kept():
            importlib.import_module("apache_beam.runners.interactive.interactive_environment")
    except (AttributeError, ImportError):
        vars(pipeline)["alter_label_if_ipython"] = lambda transform, pvalueish: None


def own_process() -> None:
    """Says that this process is beamfed's command line, and no host program's."""
    global _is_own_process
    _is_own_process = True


@contextlib.contextmanager
def importing_quickly() -> Iterator[None]:
    """Modules make many objects and no garbage, so the collector is off meanwhile.

    In a process of our own, later collections pass over them too.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    if _is_own_process:
        gc.collect()  # or garbage that is there already would be kept for good
    try:
        yield
    finally:
        if _is_own_process:
            gc.freeze()
        if was_enabled:
            gc.enable()


def _import_urllib3() -> None:
    """Beam imports it, and it would bind a socket to see whether IPv6 works."""
    if "urllib3" not in sys.modules:
        supported, socket.has_ipv6 = socket.has_ipv6, False
        try:
            vars(importlib.import_module("urllib3.util.connection"))["HAS_IPV6"] = supported
        finally:
            socket.has_ipv6 = supported
