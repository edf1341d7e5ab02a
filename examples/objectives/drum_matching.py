"""An encoder learns to set a drum synthesiser from hits whose onsets are misaligned.

Each training hit is delayed by up to 46 ms, and the synthesiser always starts on time.
Held-out hits are then compared in alignment, by both losses. The hits are synthetic
unless you give recordings, such as those of a Roland TR-808.
"""

import pathlib
import sys
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from _matching import METHODS, Task, show, train
from jax import Array

from jaxopt_suite import io, objectives

sys.path.append(str(pathlib.Path(__file__).parents[1]))
from _common import command_line

RATE, LENGTH, LEAD, KNOBS = 22050, 4096, 256, 8


def drum(theta: Array, key: Array) -> Array:
    """A falling sine and a band of noise, each with its own level and decay."""
    pitch, drop, ring, tone, color, width, rattle, hiss = theta
    time = jnp.maximum(jnp.arange(LENGTH) - LEAD, 0) / RATE
    cycles = 40 * 64**pitch * (time - 0.01 * drop * jnp.expm1(-time / 0.01))
    body = jnp.sin(2 * np.pi * cycles) * jnp.exp(-time / (0.005 * 100**ring))
    octaves = jnp.log2((jnp.fft.rfftfreq(LENGTH, 1 / RATE) + 10) / (100 * 110**color))
    band = jnp.exp(-((octaves / (0.2 + 2 * width)) ** 2))
    noise = jnp.fft.irfft(jnp.fft.rfft(jax.random.normal(key, (LENGTH,))) * band)
    noise *= (
        (time > 0) * jnp.exp(-time / (0.005 * 100**rattle)) / jnp.sqrt((band**2).mean())
    )
    return 100 ** (tone - 1) * body + 100 ** (hiss - 1) * noise


def load(path: str | None, count: int = 96) -> np.ndarray:
    """Returns shuffled hits with a peak of 1, each after a short silence."""
    rng = np.random.default_rng(0)
    if path is None:
        keys = jax.random.split(jax.random.key(0), count)
        hits = np.array(
            jax.jit(jax.vmap(drum))(jnp.array(rng.uniform(size=(count, KNOBS))), keys)
        )[:, LEAD:]
    elif path.endswith(".npz"):
        with np.load(path) as arrays:
            if arrays["sample_rate"] != RATE:
                raise SystemExit(f"{path} must have a sample_rate of {RATE}.")
            hits = arrays["audio"].astype(float)
    else:
        files = sorted(pathlib.Path(path).rglob("*.[wW][aA][vV]"))
        hits = [io.read_wav(file, sample_rate=RATE).samples for file in files]
    if len(hits) < 6:
        raise SystemExit(f"{path} must hold at least 6 hits, got {len(hits)}.")
    hits = np.array([np.pad(hit, (LEAD, LENGTH))[:LENGTH] for hit in hits], np.float32)
    return rng.permutation(hits / np.maximum(abs(hits).max(1, keepdims=True), 1e-9))


def experiment(
    hits: np.ndarray,
    steps: int = 1000,
    rates: Sequence[float] = (2e-3, 8e-3),
    J: int = 10,
) -> tuple[dict[str, np.ndarray], dict[str, Array]]:
    """Returns both held-out distances. Each method's own loss chooses its rate."""
    task = Task(objectives.JTFS(LENGTH, J, Q=(3, 1), J_fr=2, Q_fr=1), drum, log=True)
    delays = np.random.default_rng(1).integers(1024, size=len(hits))
    late = jnp.array(
        [np.pad(x, (k, 0))[:LENGTH] for x, k in zip(hits, delays, strict=True)]
    )
    features, held, key = task.features(late), len(hits) // 3, jax.random.key(0)

    def distances(pair: tuple[Array, Array]) -> Array:
        return jnp.array(
            [
                objectives.multiscale_stft_loss(*pair),
                objectives.jtfs_loss(task.jtfs, *pair, log=True),
            ]
        )

    judge = jax.jit(lambda made: jax.lax.map(distances, (made, hits[:held])))
    render = jax.jit(task.render)
    untrained = np.array(judge(render(jnp.zeros((held, KNOBS)), key)))
    errors = {"knobs at half": untrained[::2].mean(0)}
    made = {"target": jnp.asarray(hits[0])}
    for own, (name, method) in enumerate(
        {"STFT": METHODS[0], "SCRAPL": METHODS[3]}.items()
    ):
        encoders = [
            train(
                task, method, features[held:], late[held:], KNOBS, steps=steps, rate=x
            )
            for x in rates
        ]
        sounds = [render(jax.vmap(f)(features[:held]), key) for f in encoders]
        found = np.array([judge(x) for x in sounds])
        best = found[:, 1::2, own].mean(1).argmin()
        errors[name], made[name] = found[best, ::2].mean(0), sounds[best][0]
    return errors, made


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument(
        "--data", help="a folder of WAV files, or an .npz of audio and sample_rate"
    )
    options = parser.parse_args()
    hits = load(options.data)
    errors, made = (
        experiment(hits[:6], 10, [2e-3], 3) if options.quick else experiment(hits)
    )
    print(f"{'Held-out distance':18}{'STFT':>9}{'JTFS':>9}")
    for name, (stft, jtfs) in errors.items():
        print(f"{name:18}{stft:9.3f}{jtfs:9.3f}")
    show(made, "drum", RATE)


if __name__ == "__main__":
    main()
