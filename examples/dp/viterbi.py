"""Viterbi decoding as a layered graph: costs are minus the log-probabilities.

Recovers signals that jump between a few levels from noisy readings, many at once.
"""

import pathlib
import sys

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

from jaxopt_suite import dp

sys.path.append(str(pathlib.Path(__file__).parents[1]))
from _common import command_line, save_figure

LEVELS, STAY, NOISE = 4, 0.95, 0.7


def decode(readings: np.ndarray) -> np.ndarray:
    """Returns the most likely levels for readings of shape (signals, steps)."""
    level = jnp.arange(LEVELS)
    moves = -jnp.log(
        jnp.where(level[:, None] == level, STAY, (1 - STAY) / (LEVELS - 1))
    )

    def step(t: jax.Array, readings: jax.Array) -> jax.Array:
        return moves + (readings[t] - level) ** 2 / (2 * NOISE**2)

    result = dp.layered_dp(
        jnp.zeros(LEVELS),
        step,
        num_stages=readings.shape[1],
        scenarios=readings,
        return_path=True,
    )
    return np.asarray(result.path)[:, 1:]  # the first layer comes before any reading


def main() -> None:
    parser = command_line(__doc__)
    shape = 20 if parser.parse_args().quick else 10_000, 200
    rng = np.random.default_rng(0)
    jumps = (rng.random(shape) > STAY) * rng.integers(1, LEVELS, shape)
    truth = (rng.integers(LEVELS, size=(shape[0], 1)) + jumps.cumsum(1)) % LEVELS
    readings = rng.normal(truth, NOISE)

    decoded = decode(readings)
    nearest = readings.round().clip(0, LEVELS - 1)
    for name, guess in {"Viterbi": decoded, "nearest level": nearest}.items():
        print(f"{name:>13}: {(guess != truth).mean():.1%} of the levels are wrong")

    figure, ax = plt.subplots(figsize=(9, 3.2), layout="constrained")
    ax.plot(readings[0], ".", color="0.7", label="readings")
    ax.plot(truth[0], drawstyle="steps-mid", linewidth=3, label="truth")
    ax.plot(decoded[0], drawstyle="steps-mid", label="decoded")
    ax.set(xlabel="step", ylabel="level")
    figure.legend(loc="outside upper center", ncols=3)
    save_figure("viterbi", figure)


if __name__ == "__main__":
    main()
