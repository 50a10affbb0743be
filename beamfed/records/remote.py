"""The file system of a remote path, set up from Beam's flags and kept between calls."""

import errno
import os
import re
import threading
from typing import Any

from beamfed.errors import InputError, import_extra
from beamfed.records.beam_files import BeamFiles
from beamfed.records.file_system import FileSystem
from beamfed.runners import clients
from beamfed.runners.importing import host_logging_kept, import_beam
from beamfed.runners.options import file_system_options

_lock = threading.Lock()
_systems: dict[tuple[str, str], tuple[object, FileSystem]] = {}
_obstore_process: int | None = None


def system_of(path: str) -> FileSystem:
    scheme, _, rest = path.partition("://")
    if scheme not in clients.EXTRAS:
        return BeamFiles(path)
    _check_not_forked(path)
    place = scheme, rest.partition("/")[0]
    options = file_system_options()
    setup = options, *map(os.getenv, clients.VARIABLES)
    with _lock:
        if place not in _systems or _systems[place][0] != setup:
            try:
                with host_logging_kept():
                    _systems[place] = setup, _open_bucket(*place, options)
            except InputError:
                raise
            except Exception as error:  # the libraries that find credentials have many kinds
                cause = error.strerror if isinstance(error, PermissionError) else error
                raise OSError(getattr(error, "errno", errno.EIO), str(cause), path) from error
        return _systems[place][1]


def _open_bucket(scheme: str, name: str, options: Any) -> FileSystem:
    stores = import_extra("obstore.store", clients.EXTRAS[scheme])
    from beamfed.records.buckets import Bucket

    if not re.fullmatch(r"[\w.-]+", name, re.ASCII):
        raise InputError(
            f"{scheme}:// must be followed by the whole name of a bucket, not {name!r}."
        )
    options_type = import_beam().options.pipeline_options.PipelineOptions
    if not isinstance(options, options_type):
        options = options_type.from_dictionary(options or {})
    if scheme == "s3":
        return Bucket(stores.S3Store, name, clients.s3_settings(options, name))
    return Bucket(stores.GCSStore, name, clients.cloud_storage_settings(options))


def _check_not_forked(path: str) -> None:
    """Refuses a forked process, where a request would wait for ever for obstore's lost threads."""
    global _obstore_process
    _obstore_process = _obstore_process or os.getpid()
    if _obstore_process != os.getpid():
        raise InputError(
            f"{path} cannot be reached from a process that was forked after its parent used an "
            'object store. Start it with multiprocessing\'s "spawn" method.'
        )
