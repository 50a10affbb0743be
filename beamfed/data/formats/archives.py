"""Reads zip archives of several members, which are NPZ files or workbooks.

An archive with a single data file is unpacked by `streams.py` instead.
"""

import zipfile
from collections.abc import Iterator

from beamfed.data.formats import numpy_files, streams, workbook
from beamfed.data.names import listing
from beamfed.data.rows import Request, Rows
from beamfed.errors import InputError


def read(path: str, name: str, request: Request) -> Iterator[Rows]:
    with streams.local_copy(path) as local, zipfile.ZipFile(local) as archive:
        if workbook.is_workbook(local):
            yield from workbook.read(local, name, request)
        elif all(member.endswith(".npy") for member in archive.namelist()):
            yield from numpy_files.read_npz(archive, name, request)
        elif {"mimetype", "xl/workbook.bin"}.intersection(archive.namelist()):
            raise InputError(
                f"{name} is an .ods or .xlsb workbook, which beamfed does not read. "
                "Save it as .xlsx or as CSV."
            )
        elif members := streams.data_members(archive):
            raise InputError(
                f"{name} is a zip archive of {len(members):,} files: {listing(members, 5)}. "
                "Unpack it, and give the files or their folder."
            )
        else:
            raise InputError(f"{name} is a zip archive that holds no data files.")
