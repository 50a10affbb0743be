"""Records how a column of pictures or sound became arrays. Stores, runs and exports keep this."""

import dataclasses
import json
from collections.abc import Collection
from dataclasses import dataclass
from typing import ClassVar, TypeAlias

import numpy as np

from beamfed.data.limits import CLIP_SECONDS, PICTURE_SIDE
from beamfed.errors import InputError
from beamfed.records.tensors import DType

SAMPLE_RATE = 16_000
WINDOW, HOP = 400, 160  # samples: 25 ms, every 10 ms
BANDS = 40
FLOOR = 1e-8  # the least power that a band is given
DECADES = 4  # powers of ten below a clip's peak that are kept, which is 40 dB


@dataclass(frozen=True, kw_only=True)
class _Common:
    path: str | None = None  # the pattern of the files, if they came from a folder
    # Whether the files differed, so that the shape had to be chosen from them. A private run must
    # not release such a shape.
    guessed: bool = False


@dataclass(frozen=True)
class Picture(_Common):
    kind: ClassVar[str] = "image"
    dtype: ClassVar[DType] = np.dtype(np.uint8)
    # HEIC cannot be read. It is listed so that such a file gives an error, and is not skipped.
    suffixes: ClassVar[tuple[str, ...]] = (
        *(".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".gif", ".bmp", ".tif", ".tiff", ".webp"),
        *(".pbm", ".pgm", ".ppm", ".pnm", ".avif", ".jp2", ".heic", ".heif"),
    )
    height: int
    width: int
    channels: int
    resized: bool

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.height, self.width) if self.channels == 1 else (self.height, self.width, 3)

    def describe(self) -> str:
        colours = "grey" if self.channels == 1 else "RGB"
        return f"{colours} picture{', resized' if self.resized else ''}"

    def steps(self) -> list[str]:
        colours = "grey, as 0.299 R + 0.587 G + 0.114 B" if self.channels == 1 else "RGB"
        return [
            "Turn the picture upright, as its EXIF orientation says.",
            "Put it on white where it is transparent. Of 16-bit values, keep the upper 8 bits.",
            f"Convert it to {colours}.",
            f"Stretch it to a width of {self.width} and a height of {self.height}, with bilinear "
            "interpolation and antialiasing, as Pillow's resize does.",
            f"Give it as uint8 from 0 to 255, in the shape {list(self.shape)}, top row first.",
        ]


@dataclass(frozen=True)
class Sound(_Common):
    kind: ClassVar[str] = "audio"
    dtype: ClassVar[DType] = np.dtype(np.float32)
    # The last four cannot be read. They are listed so that such files give an error.
    suffixes: ClassVar[tuple[str, ...]] = (
        *(".wav", ".flac", ".ogg", ".oga", ".opus", ".mp3", ".aif", ".aiff", ".aifc", ".au"),
        *(".caf", ".sph", ".m4a", ".aac", ".wma", ".amr"),
    )
    frames: int

    @property
    def shape(self) -> tuple[int, ...]:
        return self.frames, BANDS

    @property
    def seconds(self) -> float:
        return self.frames * HOP / SAMPLE_RATE

    def describe(self) -> str:
        return f"log-mel spectrogram of {self.seconds:g} s"

    def steps(self) -> list[str]:
        return [
            f"Average the channels, as values from -1 to 1, and resample to {SAMPLE_RATE} Hz.",
            f"Take a frame of {WINDOW} samples at each multiple of {HOP} within the clip, with "
            "zeros after its end.",
            "Multiply each by a periodic Hann window, and square the magnitudes of its Fourier "
            f"transform of {WINDOW} points.",
            f"Sum these in {BANDS} triangular filters of height 1, from 0 to {SAMPLE_RATE // 2} "
            "Hz, whose corners are evenly spaced on the mel scale 2595 log10(1 + f / 700).",
            f"Keep the first {self.frames} frames. Let peak be their largest sum, or "
            f"{FLOOR * 10**DECADES:g} if that is more.",
            f"Take 1 + log10(sum / peak) / {DECADES}, and 0 where that is negative.",
            f"Drop the frames of zeros at the end, and put zeros in front to make {self.frames}.",
            f"Give it as float32, in the shape {list(self.shape)}.",
        ]


Preparation: TypeAlias = Picture | Sound


def kind_by_suffix(name: str) -> str | None:
    lowered = name.lower()
    return next((kind.kind for kind in (Picture, Sound) if lowered.endswith(kind.suffixes)), None)


def are_mostly_media(names: Collection[str]) -> bool:
    return 2 * sum(kind_by_suffix(name) is not None for name in names) > len(names)


def to_json(prepared: Preparation) -> str:
    """Returns the saved form. Its steps are for whoever feeds an exported model, and not for us."""
    fields = dataclasses.asdict(prepared)
    return json.dumps({"kind": prepared.kind, **fields, "steps": prepared.steps()})


def from_json(text: str) -> Preparation | None:
    """Reads what `to_json` wrote. Returns None for the empty text that other columns have."""
    if not text:
        return None
    try:
        saved = json.loads(text)
        kind = {Picture.kind: Picture, Sound.kind: Sound}[saved["kind"]]
        prepared: Preparation = kind(**{f.name: saved[f.name] for f in dataclasses.fields(kind)})
        most = PICTURE_SIDE if kind is Picture else CLIP_SECONDS * SAMPLE_RATE // HOP
        fits = all(type(size) is int and 0 < size <= most for size in prepared.shape)
        if fits and isinstance(prepared.path, str | None):
            return prepared
    except (KeyError, TypeError, ValueError):
        pass
    raise InputError(
        "The record of how pictures or sound were prepared is damaged. Export the model again, "
        "or partition the files again."
    )


def describe(text: str) -> str:
    return found.describe() if (found := from_json(text)) else ""


def check_declared(text: str) -> None:
    """Raises InputError if the shape was chosen from the files, as one client could change it."""
    if (found := from_json(text)) and found.guessed:
        what = "Some pictures are grey and some in colour. Choose with `channels=3`"
        if isinstance(found, Sound):
            what = "The clips differ in length. Choose one with `clip_seconds=N`"
        raise InputError(
            f"A private run does not read the shape of its input from the data. {what}, when the "
            "files are read. If such facts are no secret, pass `public_statistics=True`."
        )
