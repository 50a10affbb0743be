"""Importing Beam: late, quickly, and with no socket and no change to the host program's logging."""

import contextlib
import gc
import importlib
import logging
import socket
import sys
from collections.abc import Iterator, Sequence
from typing import Any

# Beam imports each of these if it is installed, and does without it otherwise.
_CONNECTORS = (
    *("apitools", "google.api_core", "google.auth", "google.cloud", "oauth2client"),
    *("absl", "boto3", "botocore", "bson", "pandas", "pymongo"),
)
_left_out: list[str] = []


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
        with host_logging_kept(), _without_collection(), _hidden(_left_out):
            _import_urllib3()
            importlib.import_module("apache_beam")
        if _left_out:
            gc.freeze()  # no later collection need walk Beam's modules
    return importlib.import_module("apache_beam")


def leave_out_connectors() -> None:
    """For a process of our own that runs local jobs on local files: halves what Beam imports."""
    _left_out[:] = _CONNECTORS


@contextlib.contextmanager
def _hidden(names: Sequence[str]) -> Iterator[None]:
    hidden = [name for name in names if name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    try:
        yield
    finally:
        for name in hidden:
            del sys.modules[name]


@contextlib.contextmanager
def _without_collection() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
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
