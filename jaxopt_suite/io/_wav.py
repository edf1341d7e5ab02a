"""WAV files, as one channel of floats."""

import math
import os
import pathlib
import struct
import warnings
from typing import NamedTuple

import numpy as np

from jaxopt_suite._core import checks

_MAX_RATE = 768_000


class Audio(NamedTuple):
    """What `read_wav` returns.

    Attributes:
        samples: One channel, in float32, with full scale at 1.
        sample_rate: Samples in a second.
    """

    samples: np.ndarray
    sample_rate: int


def _check_chunks(content: bytes) -> None:
    """Refuses samples that the header promises and the file lacks."""
    if content[:4] != b"RIFF" or content[8:12] != b"WAVE":
        raise ValueError("it does not begin as a RIFF WAVE file does")
    place = 12
    while place + 8 <= len(content):
        name, size = struct.unpack_from("<4sI", content, place)
        place += 8
        if size > len(content) - place:
            break
        if name == b"data":
            return
        place += size + size % 2
    raise ValueError("it is cut short, or its header was never given the length")


def read_wav(path: str | os.PathLike[str], *, sample_rate: int | None = None) -> Audio:
    """Reads a WAV file of 8- to 32-bit integers or floats, and averages its channels.

    Args:
        path: The file. A compressed or damaged one is refused with the cause.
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
    import scipy.io.wavfile
    import scipy.signal

    if sample_rate is not None:
        sample_rate = checks.count("sample_rate", sample_rate, 1)
        checks.in_range("sample_rate", sample_rate, 1, _MAX_RATE, "[]")
    try:
        _check_chunks(pathlib.Path(path).read_bytes())
        with warnings.catch_warnings():  # about chunks of metadata
            warnings.simplefilter("ignore", scipy.io.wavfile.WavFileWarning)
            rate, raw = scipy.io.wavfile.read(path)
        if not 0 < rate <= _MAX_RATE:
            raise ValueError(
                f"its sample rate, {rate}, is outside the limit of {_MAX_RATE}"
            )
        if not raw.size or not np.isfinite(raw).all():
            raise ValueError("it holds no samples, or some that are not finite")
    except (
        ValueError,
        TypeError,
        ArithmeticError,
        struct.error,
        UnboundLocalError,
    ) as error:
        raise ValueError(f"{path} cannot be read as a WAV file: {error}.") from error
    samples = raw.reshape(len(raw), -1).mean(1, dtype=float)
    if raw.dtype.kind != "f":
        samples = samples / 2 ** (8 * raw.itemsize - 1) - (raw.dtype.kind == "u")
    if sample_rate is not None and sample_rate != rate:
        common = math.gcd(rate, sample_rate)
        samples = scipy.signal.resample_poly(
            samples, sample_rate // common, rate // common
        )
    return Audio(np.asarray(samples, np.float32), sample_rate or rate)
