"""Decodes picture files into uint8 arrays of one size and one number of channels."""

import io
import re
import threading
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from beamfed.data import limits
from beamfed.data.media.preparation import Picture
from beamfed.data.media.seen import Files, Seen, UnreadableError
from beamfed.data.settings import Settings
from beamfed.errors import InputError
from beamfed.records.tensors import Array

# The formats that we accept, by Pillow's names. Pillow can open others too, but it opens some of
# those by running another program.
_FORMATS = {
    "PNG": rb"\x89PNG\r\n",
    "JPEG": rb"\xff\xd8\xff",
    "GIF": rb"GIF8[79]a",
    "BMP": rb"BM.{12}[\x0c\x28\x34\x38\x40\x6c\x7c]\0\0\0",
    "TIFF": rb"II[*+]\0|MM\0[*+]",
    "WEBP": rb"RIFF....WEBP",
    "PPM": rb"P[1-6](?:\n#|\s+\d+\s+\d+\s)",
    "AVIF": rb"....ftypavi[fs]",
    "JPEG2000": rb"\0\0\0\x0cjP  |\xff\x4f\xff\x51",
}
_START = re.compile(b"|".join(b"(?P<%s>%s)" % (n.encode(), s) for n, s in _FORMATS.items()), re.S)
_MOST_PIXELS = 80_000_000
_MOST_PIXELS_UNRESIZED = 2**20
_OPENING = threading.Lock()  # `catch_warnings` changes the whole process


@dataclass(frozen=True)
class Pictures:
    """Decodes a column of pictures.

    `like` is how the earlier data was prepared, if there is any.
    """

    settings: Settings
    like: Picture | None

    @staticmethod
    def recognizes(content: bytes) -> bool:
        return _START.match(content) is not None

    def decode(self, content: bytes, where: str, seen: Seen) -> Array:
        """Returns the picture's pixels, of shape [height, width, channels]."""
        from PIL import Image, ImageOps

        like, side = self.like, self.settings.resize
        size = (like.width, like.height) if like else (side, side) if side else None
        channels = like.channels if like else self.settings.channels
        image = _opened(content)
        if size is None:
            _check_small(image.size, where)
        elif min(image.size) >= 8 * max(size):
            # A JPEG decodes several times faster at a fraction of its size.
            image.draft(None, (4 * max(size),) * 2)
        # A camera's MPO is one photo with its previews.
        if image.format != "MPO" and getattr(image, "is_animated", False):
            seen.note("changes", "frames", where)
        ImageOps.exif_transpose(image, in_place=True)
        image = _in_bytes(image)
        if channels and channels != len(image.mode):
            if channels == 1:
                seen.note("changes", "colour", where)
            image = image.convert("L" if channels == 1 else "RGB")
        if size and image.size != size:
            seen.note("changes", "size", where)
            image = image.resize(size, Image.Resampling.BILINEAR)
        seen.note("sizes", image.size, where)
        seen.note("channels", len(image.mode), where)
        _check_one_size(seen.facts["sizes"])
        return np.atleast_3d(np.asarray(image))

    def settle(self, seen: Seen) -> tuple[Picture, list[str]]:
        """Returns the preparation that suits all of the column's files, and notes for the user."""
        like, worded = self.like, {"frames": "have several frames, of which the first is read"}
        if like:
            worded["colour"] = "are in colour, and become grey as the earlier data is"
        if like and not like.resized:
            worded["size"] = f"are resized to the earlier data's {like.width} by {like.height}"
        notes = [
            f"Pictures that {worded[what]}: {files.count:,}, such as {files.first}."
            for what, files in seen.facts.get("changes", {}).items()
            if what in worded
        ]
        if like:
            return like, notes
        _check_one_size(seen.facts["sizes"])
        ((width, height),), channels = seen.facts["sizes"], seen.facts["channels"]
        resized, path, guessed = bool(self.settings.resize), self.settings.path, len(channels) > 1
        return Picture(height, width, max(channels), resized, path=path, guessed=guessed), notes

    @staticmethod
    def place(pixels: Array, row: Array) -> None:
        """Writes what `decode` gave into a row of the column. Grey fills all three channels."""
        np.atleast_3d(row)[:] = pixels


def encoded(image: Any) -> bytes:
    """Encodes one of Pillow's images losslessly, as the bytes of a file."""
    content = io.BytesIO()
    is_png = image.mode in ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")
    options = {"format": "PNG", "compress_level": 0} if is_png else {"format": "TIFF"}
    image.copy().save(content, exif=image.getexif(), **options)
    return content.getvalue()


def _opened(content: bytes) -> Any:
    """Opens and checks a picture. Its header is read, and its pixels are not yet decoded."""
    from PIL import Image, UnidentifiedImageError

    start = _START.match(content)
    if start is None or start.lastgroup is None:
        raise UnreadableError(f"is not a picture in a known format ({', '.join(_FORMATS)})")
    too_large = UnreadableError(f"has over {_MOST_PIXELS:,} pixels, which is the limit")
    try:
        with _OPENING, warnings.catch_warnings(action="ignore"):
            image = Image.open(io.BytesIO(content), formats=[start.lastgroup])
    except Image.DecompressionBombError:
        raise too_large from None
    except UnidentifiedImageError:
        raise UnreadableError("is damaged or cut short") from None
    if image.width * image.height > _MOST_PIXELS:
        raise too_large
    if image.format == "PNG":  # Decoding alone does not look at the checksums of the pixels.
        Image.open(io.BytesIO(content), formats=["PNG"]).verify()
    return image


def _in_bytes(image: Any) -> Any:
    """Converts a picture to 8 bits a channel, in Pillow's mode L (grey) or RGB."""
    from PIL import Image

    if image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM"):
        return Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.mode in ("I", "F"):
        values = np.asarray(image)
        if image.mode == "I" or not ((values >= 0) & (values <= 1)).all():
            raise UnreadableError("has pixels that are not 8-bit, 16-bit or floats from 0 to 1")
        return Image.fromarray(np.round(values * 255).astype(np.uint8))
    is_grey = image.mode in ("1", "L", "LA")
    if image.mode in ("P", "PA"):
        is_grey = not np.ptp(np.reshape(image.getpalette(), (-1, 3)), axis=1).any()
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    mode = "L" if is_grey else "RGB"
    return image if image.mode == mode else image.convert(mode)


def _check_small(size: tuple[int, int], where: str) -> None:
    if size[0] * size[1] > _MOST_PIXELS_UNRESIZED or max(size) > limits.PICTURE_SIDE:
        raise InputError(
            f"{where} is {size[0]:,} by {size[1]:,} pixels, which is too large to store as it is. "
            "Choose a size with `resize=N`, such as 64."
        )


def _check_one_size(sizes: Mapping[tuple[int, int], Files]) -> None:
    if len(sizes) > 1:
        one, other, *_ = (f"{files.first} is {w:,} by {h:,}" for (w, h), files in sizes.items())
        raise InputError(
            f"The pictures differ in size: {one}, and {other}. "
            "Give them all one size with `resize=N`."
        )
