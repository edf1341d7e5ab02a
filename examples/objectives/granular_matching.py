"""An encoder learns the density and the slope of a cloud of chirps, from sound alone.

The grains' onsets and pitches are drawn anew for every sound, so no spectrogram lines
up with its target. SCRAPL's parts are added one at a time, beside a multi-scale STFT
loss. Each method takes the better of two learning rates, by its error on a validation
set.
"""

import pathlib
import sys
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from _matching import METHODS, Task, show, train
from jax import Array

from jaxopt_suite import objectives

sys.path.append(str(pathlib.Path(__file__).parents[1]))
from _common import command_line

RATE, LENGTH, GRAIN, GRAINS = 8192, 2048, 512, 12


def granular(theta: Array, key: Array) -> Array:
    """Chirps in Hann windows. Each sweeps up to an octave, down or up."""
    (density, slope), (onset, pitch) = theta, jax.random.uniform(key, (2, GRAINS, 1))
    time = (jnp.arange(LENGTH) - onset * (LENGTH - GRAIN)) / GRAIN - 0.5
    time = jnp.clip(time, -0.5, 0.5)
    bend = np.log(2) * (2 * slope - 1) * time
    cycles = 256 * 8**pitch * GRAIN / RATE * time * (1 + bend / 2 + bend**2 / 6)
    loudness = jax.nn.sigmoid(2 * (1 + (GRAINS - 1) * density - jnp.arange(GRAINS)))
    sound = loudness @ (jnp.cos(np.pi * time) ** 2 * jnp.sin(2 * np.pi * cycles))
    return sound / jnp.sqrt((sound**2).mean()) / 4


def experiment(
    methods: Sequence[str],
    steps: int = 1500,
    rates: Sequence[float] = (1e-3, 4e-3),
    count: int = 384,
    J: int = 9,
) -> tuple[dict[str, np.ndarray], dict[str, Array]]:
    """Returns each method's errors on held-out sounds, and what it makes of one."""
    task = Task(objectives.JTFS(LENGTH, J, Q=(6, 1), J_fr=2, Q_fr=1), granular)
    key = jax.random.key(0)
    truth = np.random.default_rng(0).uniform(0.02, 0.98, (count, 2))
    truth[0] = 0.5, 0.95  # the one that is shown
    sounds = jax.jit(task.render)(jnp.log(truth / (1 - truth)), key)
    features, held = task.features(sounds), count // 3
    errors, made = {}, {"target": sounds[0]}
    for method in methods:
        encoders = [
            train(task, method, features[held:], sounds[held:], 2, steps=steps, rate=x)
            for x in rates
        ]
        thetas = np.array(
            [jax.nn.sigmoid(jax.vmap(f)(features[:held])) for f in encoders]
        )
        gaps = abs(thetas - truth[:held])
        best = gaps[:, 1::2].mean((1, 2)).argmin()
        errors[method] = gaps[best, ::2].mean(0)
        made[method] = granular(thetas[best, 0], key)
    return errors | {"always 0.5": abs(truth[:held:2] - 0.5).mean(0)}, made


def main() -> None:
    parser = command_line(__doc__)
    quick = parser.parse_args().quick
    errors, made = (
        experiment(METHODS[3:4], 10, [1e-3], 6, 3) if quick else experiment(METHODS)
    )
    print(f"{'Mean error':18}{'density':>9}{'slope':>9}")
    for name, (density, slope) in errors.items():
        print(f"{name:18}{density:9.3f}{slope:9.3f}")
    show(made, "granular", RATE)


if __name__ == "__main__":
    main()
