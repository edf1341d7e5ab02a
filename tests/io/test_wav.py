import struct
import wave

import numpy as np
import pytest
import scipy.io.wavfile

from jaxopt_suite import io


def tone(rate):
    return 0.5 * np.sin(2 * np.pi * 440 * np.arange(rate // 10) / rate)


def write(path, samples, width=2, channels=1, rate=44100):
    whole = np.round(np.repeat(samples, channels) * 2 ** (8 * width - 1)) + 128 * (
        width == 1
    )
    with wave.open(str(path), "wb") as file:
        file.setparams((channels, width, rate, 0, "NONE", ""))
        file.writeframes(
            whole.astype("<i4").view("u1").reshape(-1, 4)[:, :width].tobytes()
        )
    return path


@pytest.mark.parametrize("channels", [1, 2])
@pytest.mark.parametrize("width", [1, 2, 3, 4])
def test_every_width_gives_the_same_sound(width, channels, tmp_path):
    found = io.read_wav(write(tmp_path / "a.wav", tone(44100), width, channels))
    assert (found.sample_rate, found.samples.dtype) == (44100, np.float32)
    np.testing.assert_allclose(
        found.samples, tone(44100), atol=max(2.0 ** (-8 * width), 1e-7)
    )


def test_floats_metadata_and_another_rate(tmp_path):
    path = tmp_path / "a.wav"
    scipy.io.wavfile.write(path, 48000, tone(48000))
    body = path.read_bytes()[12:]
    body = b"WAVEbext" + struct.pack("<I", 3) + b"abc\0" + body
    path.write_bytes(b"RIFF" + struct.pack("<I", len(body)) + body)
    found = io.read_wav(path, sample_rate=22050)
    assert found.sample_rate == 22050
    np.testing.assert_allclose(found.samples[20:-20], tone(22050)[20:-20], atol=2e-3)


def test_a_cut_or_damaged_file_is_refused_by_name(tmp_path):
    path = write(tmp_path / "broken.wav", tone(100))
    good = path.read_bytes()
    damaged = {good[:n]: "not a whole" for n in range(len(good))}
    damaged[good[:4] + bytes(4) + good[8:]] = "not a whole"
    damaged[good[:20] + b"\x55\0" + good[22:]] = "MPEGLAYER3"
    damaged[good[:22] + b"\0\0" + good[24:]] = ""
    damaged[good[:24] + struct.pack("<II", 10**9, 2 * 10**9) + good[32:]] = "limit"
    for content, cause in damaged.items():
        path.write_bytes(content)
        with pytest.raises(ValueError, match=f"broken.wav.*({cause})"):
            io.read_wav(path)


def test_tags_pipes_and_other_containers_change_nothing(tmp_path):
    path = write(tmp_path / "a.wav", tone(8000))
    good, expected = path.read_bytes(), io.read_wav(path).samples
    form, sound, unknown = good[12:36], good[44:], b"\xff" * 4

    def piped(size):
        sizes = struct.pack("<I", min(size + 36, 2**32 - 1)), struct.pack("<I", size)
        return b"RIFF%bWAVE%bdata%b" % (sizes[0], form, sizes[1]) + sound

    ds64 = struct.pack("<4sIQQQI", b"ds64", 28, len(good) + 28, len(sound), 0, 0)
    header = "4sI4s4sIHHIIHH4sI"
    fields = b"RIFX", *struct.unpack("<" + header, good[:44])[1:]
    for content in (
        good + b"TAG" + bytes(125),
        *map(piped, (2**32 - 1, 2**31, 2**31 - 4096)),
        b"RF64%bWAVE%b%bdata%b" % (unknown, ds64, form, unknown) + sound,
        struct.pack(">" + header, *fields)
        + np.frombuffer(sound, "<i2").byteswap().tobytes(),
    ):
        path.write_bytes(content)
        np.testing.assert_array_equal(io.read_wav(path).samples, expected)
