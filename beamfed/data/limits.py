"""The limits on what a store accepts. docs/data.md and docs/files.md list them."""

from beamfed.errors import InputError

COLUMNS = 20_000
ROW_BYTES = 64 * 2**20
NESTING = 50  # lists and objects inside one another; Arrow and NumPy both stop at 64
CLIENT_BYTES = 4 * 2**30
CLIENTS_IN_A_SPLIT = 100_000_000
# At most this many distinct values are counted in a column, so it also limits the classes.
DISTINCT_VALUES = 10_000
MEDIA_FILE_BYTES = 2**30
PICTURE_SIDE = 4096  # in pixels, of a picture as it is stored
CLIP_SECONDS = 600


def row_too_large(where: str, what: str) -> InputError:
    return InputError(
        f"{where} has {what} of over {ROW_BYTES >> 20} MiB, the limit for a row. "
        "Cut it into several rows."
    )


def too_deep(where: str) -> InputError:
    return InputError(
        f"{where} has lists or objects nested over {NESTING} deep, which is the limit. "
        "Flatten them."
    )
