"""Packs a spec for the worker that will plan the run.

The spec's code is pickled into the job, because we never store a pickle in a file. Its large
arrays, such as an imported model's weights, would make the job too big, so they are written to the
run's folder.
"""

import hashlib
import pickle
from dataclasses import dataclass
from typing import Any

from beamfed.errors import InputError, JobError
from beamfed.records import files
from beamfed.runners.sealing import seal
from beamfed.runs.directory import RunDirectory
from beamfed.runs.permit import Permit

SUBMITTED = "submitted"
_LARGE_BYTES = 1 << 12


@dataclass(frozen=True)
class Parcel:
    """A pickled value, and the file that holds its large arrays."""

    sealed: bytes
    path: str  # The file holds the large arrays end to end, and is named by their digest.
    sizes: tuple[int, ...]

    @classmethod
    def of(cls, value: Any, directory: RunDirectory) -> "Parcel":
        large: list[memoryview] = []

        def keeps_inside(buffer: pickle.PickleBuffer) -> bool:
            if is_large := buffer.raw().nbytes >= _LARGE_BYTES:
                large.append(buffer.raw())
            return not is_large

        try:
            sealed = seal(value, (), keeps_inside)
        except (TypeError, pickle.PicklingError) as error:
            raise InputError(
                f"The job must plan this run, and cannot take its model along: {error}. "
                "Partition the data first and give the store, so that the run is planned here."
            ) from None
        digest = hashlib.sha256()
        for array in large:
            digest.update(array)
        path = directory.file(SUBMITTED, digest.hexdigest())
        if large:
            with files.open_atomic(path) as stream:
                for array in large:
                    stream.write(array)
        return cls(sealed, path, tuple(array.nbytes for array in large))

    def open(self) -> Any:
        arrays, digest = [], hashlib.sha256()
        if self.sizes:
            with files.open_read(self.path) as stream:
                arrays = [bytearray(stream.read(size)) for size in self.sizes]
            for array in arrays:
                digest.update(array)
            if not self.path.endswith(digest.hexdigest()):
                raise JobError(f"{self.path} is damaged. Submit the job again.")
        return pickle.loads(self.sealed, buffers=arrays)


def clear(permit: Permit) -> None:
    """Deletes the files of all parcels in the run's folder."""
    folder = files.join(permit.run, SUBMITTED)
    if names := files.list_names(folder):
        permit.check()  # Checked after the listing, so that no listed file is a later job's.
        files.delete(files.join(folder, name) for name in names)
