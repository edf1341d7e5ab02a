"""WAV files, as one channel of floats."""

import io
import math
import pathlib
import struct
import warnings
from typing import Any, NamedTuple

import numpy as np

from jaxopt_suite._core import checks
from jaxopt_suite.io._text import Path, naming

_MAX_RATE = 768_000


class Audio(NamedTuple):
    """What `read_wav` returns.

    Attributes:
        samples: One channel, in float32, with full scale at 1.
        sample_rate: Samples in a second.
    """

    samples: np.ndarray
    sample_rate: int


class _Stream(io.BytesIO):
    """Checks the samples' length once SciPy finds their chunk, and ends with them.

    SciPy itself takes a file that is cut short for a shorter sound.
    """

    end = 0

    def read(self, size: Any = -1) -> bytes:
        found = super().read(size)
        if not self.end and (found == b"data" or len(found) < size):
            length = int.from_bytes(super().read(4), "little")
            if not 0 < length <= len(self.getvalue()) - self.tell():
                raise ValueError(
                    "it is empty or cut short, or its header was never given the "
                    "length."
                )
            self.end = self.truncate(self.tell() + length)
            self.seek(-4, io.SEEK_CUR)
        return found


def _is_metadata(tail: bytes) -> bool:
    """Whether what follows the samples is padding, a chunk or an ID3 tag."""
    tail = tail.lstrip(b"\0")
    if len(tail) < 8 or tail.startswith((b"TAG", b"ID3")):
        return True
    name, size = struct.unpack_from("<4sI", tail)
    return name.isascii() and name.strip().isalnum() and size <= len(tail)


def _decode(content: bytes) -> tuple[int, np.ndarray, bytes]:
    """Returns the rate, the frames, and the bytes that follow them."""
    import scipy.io.wavfile

    if content[:4] != b"RIFF" or content[8:12] != b"WAVE":
        raise ValueError(
            "it does not begin as a RIFF WAVE file does. Convert it to a plain WAV."
        )
    # Writers often get the file's own length wrong, and SciPy would stop reading there.
    stream = _Stream(b"RIFF\xff\xff\xff\xff" + content[8:])
    try:
        with warnings.catch_warnings():  # about chunks of metadata
            warnings.simplefilter("ignore", scipy.io.wavfile.WavFileWarning)
            rate, raw = scipy.io.wavfile.read(stream)
    except (TypeError, ArithmeticError, struct.error, UnboundLocalError) as error:
        raise ValueError(f"its header is damaged ({error}).") from None
    if not 0 < rate <= _MAX_RATE:
        raise ValueError(
            f"its sample rate, {rate}, is outside the limit of {_MAX_RATE}."
        )
    if not raw.size or not np.isfinite(raw).all():
        raise ValueError("it holds no samples, or some that are not finite.")
    return rate, raw, content[stream.end :]


def read_wav(path: Path, *, sample_rate: int | None = None) -> Audio:
    """Reads a WAV file of 8- to 32-bit integers or floats, and averages its channels.

    Args:
        path: The file. A compressed or damaged one is refused with the cause. One
            with more sound than its header counts gives a warning.
        sample_rate: If given, the sound is resampled to it. The limit is 768 kHz.

    Examples:
        >>> import numpy as np, scipy.io.wavfile, tempfile
        >>> from jaxopt_suite import io
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     stereo = np.array([[16384, 0], [0, 0]], np.int16)
        ...     scipy.io.wavfile.write(f"{folder}/click.wav", 8000, stereo)
        ...     io.read_wav(f"{folder}/click.wav").samples.tolist()
        [0.25, 0.0]
    """
    import scipy.signal

    if sample_rate is not None:
        sample_rate = checks.count("sample_rate", sample_rate, 1)
        checks.in_range("sample_rate", sample_rate, 1, _MAX_RATE, "[]")
    with naming(path):
        rate, raw, tail = _decode(pathlib.Path(path).read_bytes())
    if not _is_metadata(tail):
        warnings.warn(
            f"{path}: read_wav ignores {len(tail)} bytes after the samples "
            "that the header counts. Was the recording interrupted?",
            stacklevel=2,
        )
    samples = raw.reshape(len(raw), -1).mean(1, dtype=float)
    if raw.dtype.kind != "f":
        samples = samples / 2 ** (8 * raw.itemsize - 1) - (raw.dtype.kind == "u")
    if sample_rate is not None and sample_rate != rate:
        common = math.gcd(rate, sample_rate)
        samples = scipy.signal.resample_poly(
            samples, sample_rate // common, rate // common
        )
    return Audio(np.asarray(samples, np.float32), sample_rate or rate)
