"""Imports Beam late and quickly, without opening a socket or changing the host's logging."""

import contextlib
import functools
import gc
import importlib
import logging
import socket
import sys
import types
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
    """Returns `apache_beam`. We import it late, since that takes a second or two and logs."""
    if "apache_beam" not in sys.modules:
        with host_logging_kept(), importing_quickly(), _mongodb_left_for_later():
            _import_urllib3()
            importlib.import_module("apache_beam")
    if "IPython" in sys.modules:
        _survive_notebook()
    return importlib.import_module("apache_beam")


@functools.cache
def _survive_notebook() -> None:
    """Turns off Beam's notebook labels if Beam's interactive tools cannot be imported.

    Under IPython, each step of a pipeline imports those tools to get a label. The import fails with
    pandas 3, and without pandas. The steps then keep their plain labels.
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
    """Declares that this process is beamfed's command line, and not a user's program."""
    global _is_own_process
    _is_own_process = True


@contextlib.contextmanager
def importing_quickly() -> Iterator[None]:
    """Pauses the garbage collector, since imports make many objects and no garbage.

    In beamfed's own process the objects are also frozen, so that later collections skip them.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    if _is_own_process:
        gc.collect()  # Otherwise, existing garbage would be frozen and never freed.
    try:
        yield
    finally:
        if _is_own_process:
            gc.freeze()
        if was_enabled:
            gc.enable()


@contextlib.contextmanager
def _mongodb_left_for_later() -> Iterator[None]:
    """In beamfed's own process, keeps Beam from importing its MongoDB connector at the start.

    That connector takes a tenth of Beam's import, and no command uses it. It can still be imported
    by its name afterwards.
    """
    name = "apache_beam.io.mongodbio"
    if _is_own_process:
        sys.modules[name] = types.ModuleType(name)
    try:
        yield
    finally:
        if _is_own_process:
            del sys.modules[name]


def _import_urllib3() -> None:
    """Imports urllib3 before Beam does, without the socket that it binds to test for IPv6."""
    if "urllib3" not in sys.modules:
        supported, socket.has_ipv6 = socket.has_ipv6, False
        try:
            vars(importlib.import_module("urllib3.util.connection"))["HAS_IPV6"] = supported
        finally:
            socket.has_ipv6 = supported
