"""WAV files, as one channel of floats."""

import io
import math
import pathlib
import struct
import warnings
from typing import NamedTuple

import numpy as np

from jaxopt_suite._core import checks
from jaxopt_suite.io._text import Path, naming

_MAX_RATE = 768_000
# A writer to a pipe cannot know its length, and declares about 2^31 or 2^32 bytes.
_PIPED = r"(2147[34]|42949)\d{5}"
# What SciPy raises on a damaged header, besides ValueError.
_DAMAGE = TypeError, ArithmeticError, struct.error, UnboundLocalError


class Audio(NamedTuple):
    """What `read_wav` returns.

    Attributes:
        samples: One channel, in float32, with full scale at 1.
        sample_rate: Samples in a second.
    """

    samples: np.ndarray
    sample_rate: int


def _decode(content: bytes) -> tuple[int, np.ndarray]:
    """Returns the rate and the frames."""
    from scipy.io import wavfile

    try:
        with warnings.catch_warnings(action="ignore", category=wavfile.WavFileWarning):
            # SciPy only warns of a file that is cut short.
            warnings.filterwarnings("error", f"Reached EOF(?!.*expected {_PIPED} )")
            rate, raw = wavfile.read(io.BytesIO(content))
    except (ValueError, wavfile.WavFileWarning) as error:
        raise ValueError(f"it is not a whole, uncompressed WAV file: {error}") from None
    except _DAMAGE:
        raise ValueError("it is not a whole WAV file: its header is damaged.") from None
    if not 0 < rate <= _MAX_RATE:
        raise ValueError(
            f"its sample rate, {rate}, is outside the limit of {_MAX_RATE}."
        )
    if not raw.size or not np.isfinite(raw).all():
        raise ValueError("it holds no samples, or some that are not finite.")
    return rate, raw


def read_wav(path: Path, *, sample_rate: int | None = None) -> Audio:
    """Reads a WAV file of 8- to 32-bit integers or floats, and averages its channels.

    Args:
        path: The file, as `scipy.io.wavfile` reads it: RIFF, RIFX or RF64, also from a
            pipe. One that is compressed, or whose end was cut off, is refused.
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
        rate, raw = _decode(pathlib.Path(path).read_bytes())
    samples = raw.reshape(len(raw), -1).mean(1, dtype=float)
    if raw.dtype.kind != "f":
        samples = samples / 2 ** (8 * raw.itemsize - 1) - (raw.dtype.kind == "u")
    if sample_rate is not None and sample_rate != rate:
        common = math.gcd(rate, sample_rate)
        samples = scipy.signal.resample_poly(
            samples, sample_rate // common, rate // common
        )
    return Audio(np.asarray(samples, np.float32), sample_rate or rate)
