"""Decodes sound files into log-mel spectrograms of one length."""

import functools
import io
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from beamfed.data.media.preparation import BANDS, DECADES, FLOOR, HOP, SAMPLE_RATE, WINDOW, Sound
from beamfed.data.media.seen import Files, Seen, UnreadableError
from beamfed.data.settings import Settings
from beamfed.errors import import_extra
from beamfed.records.tensors import Array

_START = re.compile(
    rb"(RIF[FX]|RF64)....WAVE|fLaC[\0\x80]|OggS\0|FORM....AIF[FC]|\.snd\0|caff\0|NIST_1A\n"
    rb"|ID3[\x02-\x04]|\xff[\xe2\xe3\xf2\xf3\xfa\xfb]",
    re.S,
)
_FRAMES_A_SECOND = SAMPLE_RATE // HOP
_LONGEST_GUESS = 10 * _FRAMES_A_SECOND
_MOST_SAMPLES = 2**26  # read from one file, over all its channels
# libsndfile reads what is left of a file that was cut short, and says so only in its log.
_CLAIMED_LENGTH = re.compile(r"^ *(?:data|SSND) : (\d+) \(should be (\d+)\)", re.M)
_OPEN_ENDED = 0x7F000000  # a recorder that cannot go back to the header claims over this length


@dataclass(frozen=True)
class Clips:
    """Decodes a column of sound. `like` is how the earlier data was prepared, if there is any."""

    settings: Settings
    like: Sound | None

    @property
    def _frames(self) -> int:
        """The column's length in frames, or 0 if it is to be chosen from the files."""
        declared = round((self.settings.clip_seconds or 0) * _FRAMES_A_SECOND)
        return self.like.frames if self.like else declared

    @staticmethod
    def recognizes(content: bytes) -> bool:
        return _START.match(content) is not None

    def decode(self, content: bytes, where: str, seen: Seen) -> Array:
        """Returns the clip's spectrogram, of shape [frames, bands, 1]."""
        # Resampling depends on all the samples that are read. So we read as much when the length is
        # known as when it is not, and a clip gives the same values in both cases.
        most = max(self._frames, _LONGEST_GUESS) / _FRAMES_A_SECOND + 0.1
        samples, rate, seconds = _read(content, most)
        seen.note("lengths", math.ceil(max(round(seconds * SAMPLE_RATE), 1) / HOP), where)
        return log_mel(_resampled(samples, rate))[: self._frames or _LONGEST_GUESS, :, None]

    def settle(self, seen: Seen) -> tuple[Sound, list[str]]:
        """Returns the preparation that suits all of the column's files, and notes for the user."""
        lengths, like = seen.facts.get("lengths", {}), self.like
        frames = self._frames or _fitting_length(lengths)
        guessed = not self._frames and len(lengths) > 1
        sound = like or Sound(frames, path=self.settings.path, guessed=guessed)
        cut = sum(files.count for length, files in lengths.items() if length > frames)
        if not cut or (self._frames and not like):
            return sound, []
        advice = "" if like else " Choose another length with `clip_seconds=N`."
        return sound, [
            f"Clips that are cut to their first {sound.seconds:g} s: {cut:,}, such as "
            f"{lengths[max(lengths)].first} of {max(lengths) / _FRAMES_A_SECOND:g} s.{advice}"
        ]

    @staticmethod
    def place(spectrogram: Array, row: Array) -> None:
        """Writes what `decode` gave into a row of the column, which holds zeros."""
        kept = spectrogram[: len(row), :, 0]
        levels = np.maximum(1 + (kept - max(kept.max(), math.log10(FLOOR) + DECADES)) / DECADES, 0)
        # Clips are aligned at their ends: a recurrent model predicts from its last state, and a
        # dense model gains from any alignment.
        heard = levels[: np.flatnonzero(levels.any(1)).max(initial=-1) + 1]
        row[len(row) - len(heard) :] = heard


def _fitting_length(lengths: Mapping[int, Files]) -> int:
    """Chooses a length that most clips fit, so that a few long ones do not pad all the others."""
    counts = [files.count for files in lengths.values()]
    usual = np.quantile(list(lengths), 0.9, weights=counts, method="inverted_cdf")
    return min(max(lengths), int(1.5 * usual), _LONGEST_GUESS)


class _Bytes(io.BytesIO):
    """A stream that never seeks to a negative offset.

    A damaged header can make libsndfile try that, which would print a traceback.
    """

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        return super().seek(max(offset, 0) if whence == io.SEEK_SET else offset, whence)


def _read(content: bytes, most_seconds: float) -> tuple[Array, int, float]:
    """Returns the clip's start in one channel, its sample rate, and its full length in seconds."""
    soundfile = import_extra("soundfile", "audio")
    try:
        file = soundfile.SoundFile(_Bytes(content))
    except soundfile.LibsndfileError:
        if Clips.recognizes(content):
            raise UnreadableError("is damaged or cut short") from None
        raise UnreadableError("is not sound in a known format, such as WAV, FLAC or MP3") from None
    with file:
        rate, count = file.samplerate, min(file.frames, math.ceil(most_seconds * file.samplerate))
        if count * file.channels > _MOST_SAMPLES:
            raise UnreadableError(f"has over {_MOST_SAMPLES:,} samples to read, which is the limit")
        claim = _CLAIMED_LENGTH.search(file.extra_info)
        samples = file.read(count, "float32", always_2d=True)
        # The length of an MP3 may be only an estimate.
        is_short = len(samples) < count and file.format != "MP3"
        if is_short or (claim and int(claim[2]) + 1 < int(claim[1]) < _OPEN_ENDED):
            raise UnreadableError("is cut short")
        whole = len(samples) if len(samples) < count else file.frames
    if not len(samples):
        raise UnreadableError("holds no sound")
    if not np.isfinite(samples).all():
        raise UnreadableError("has samples that are not finite")
    return samples.mean(1, np.float64), rate, whole / rate


def _resampled(samples: Array, rate: int) -> Array:
    """Resamples by cutting or extending the spectrum, which avoids aliasing."""
    if rate == SAMPLE_RATE:
        return samples
    count = max(round(len(samples) * SAMPLE_RATE / rate), 1)
    resampled: Array = np.fft.irfft(np.fft.rfft(samples), count) * (count / len(samples))
    return resampled


def log_mel(samples: Array) -> Array:
    """Returns the log power of each band, [frames, bands], as `Sound.steps` describes."""
    extended = np.pad(samples, (0, WINDOW - 1))
    frames = np.lib.stride_tricks.sliding_window_view(extended, WINDOW)[::HOP]
    power = np.abs(np.fft.rfft(frames * np.hanning(WINDOW + 1)[:-1])) ** 2
    # Unlike a product in BLAS, this gives the same bits on any number of threads.
    bands = np.einsum("tf,bf->tb", power, _filters())
    logarithms: Array = np.log10(np.maximum(bands, FLOOR))
    return logarithms.astype(np.float32)


@functools.cache
def _filters() -> Array:
    mels = np.linspace(0, 2595 * math.log10(1 + SAMPLE_RATE / 2 / 700), BANDS + 2)
    corners, hertz = 700 * (10 ** (mels / 2595) - 1), np.fft.rfftfreq(WINDOW, 1 / SAMPLE_RATE)
    return np.array([np.interp(hertz, corners[at : at + 3], [0, 1, 0]) for at in range(BANDS)])
