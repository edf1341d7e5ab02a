"""The gain of merging two branches of SGD, over the effective noise scale.

Trains a character-level MLP at several learning rates, with two batch sizes, with
weight decay and with augmentation.
"""

import functools
import pathlib
import sys
from collections.abc import Sequence
from pydoc_data import topics
from typing import NamedTuple

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
from jax import Array
from tqdm import tqdm

from jaxopt_suite import editing

sys.path.append(str(pathlib.Path(__file__).parents[1]))
from _common import command_line, save_figure

SCALES, MOMENTUM, CONTEXT = (0.0025, 0.005, 0.01, 0.02, 0.04), 0.9, 8


class Setting(NamedTuple):
    batch_size: int
    weight_decay: float = 0.0
    corruption: float = 0.0  # the share of input characters replaced at random


SETTINGS = {
    "batch 16": Setting(16),
    "batch 64": Setting(64),
    "batch 16, weight decay": Setting(16, weight_decay=1e-3),
    "batch 16, augmentation": Setting(16, corruption=0.15),
}


def loss(weights: list[Array], windows: Array) -> Array:
    x = weights[0][windows[:, :-1]].reshape(len(windows), -1)
    for matrix in weights[1:-1]:
        x = jax.nn.relu(x @ matrix)
    return -jax.nn.log_softmax(x @ weights[-1])[
        jnp.arange(len(x)), windows[:, -1]
    ].mean()


@functools.partial(jax.jit, static_argnums=(0, 1))
def run(
    size: int, steps: int, weights: list, data: tuple, settings: tuple, key: Array
) -> tuple[editing.MergeCurve, Array]:
    """Returns the curve between two branches, and the gradient noise at their merge."""
    (text, held_out), (scale, decay, corruption) = data, settings

    def draw(key: Array, count: int) -> Array:
        a, b, c = jax.random.split(key, 3)
        starts = jax.random.randint(a, (count, 1), 0, len(text) - CONTEXT)
        windows = text[starts + jnp.arange(CONTEXT + 1)]
        hit = jax.random.bernoulli(b, corruption, windows.shape).at[:, -1].set(False)
        return jnp.where(
            hit, text[jax.random.randint(c, hit.shape, 0, len(text))], windows
        )

    peak = editing.learning_rate_for_noise_scale(scale, size, MOMENTUM)

    def schedule(step: jax.typing.ArrayLike) -> Array:
        done = jnp.asarray(step) / steps
        return peak * jnp.minimum(jnp.minimum(25 * done, 1), 5 * (1 - done))

    merged, (a, b) = editing.branch_and_merge(
        lambda weights, key: loss(weights, draw(key, size)),
        optax.chain(optax.add_decayed_weights(decay), optax.sgd(schedule, MOMENTUM)),
        weights,
        trunk_steps=2 * steps // 5,
        branch_steps=3 * steps // 5,
        key=key,
    )
    noise = editing.gradient_noise_trace(loss, merged, draw(key, 256)[:, None])
    return editing.merge_curve(loss, a, b, args=(held_out,), num_points=3), noise


def experiment(
    text: bytes, names: Sequence[str], seeds: int, steps: int = 1250
) -> dict[str, np.ndarray]:
    """Returns for each setting the mean gain and noise trace, shape (scales, 2)."""
    symbols, tokens = np.unique(np.frombuffer(text, np.uint8), return_inverse=True)
    train, rest = np.split(tokens.astype(np.int32), [len(tokens) * 9 // 10])
    data = jax.device_put(
        (train, np.lib.stride_tricks.sliding_window_view(rest, 9)[::13])
    )
    shapes = (len(symbols), 16), (128, 128), (128, 128), (128, len(symbols))
    deviations = 1, 128**-0.5, 128**-0.5, 0.1 * 128**-0.5

    def measure(setting: Setting, scale: float, seed: int) -> tuple[Array, Array]:
        rng = np.random.default_rng(seed)
        weights = [
            rng.normal(0, d, s).astype("f4")
            for d, s in zip(deviations, shapes, strict=True)
        ]
        numbers, key = (scale, *setting[1:]), jax.random.key(seed)
        curve, noise = run(setting.batch_size, steps, weights, data, numbers, key)
        return curve.gain, noise

    return {
        name: np.mean(
            [[measure(SETTINGS[name], s, i) for i in range(seeds)] for s in SCALES], 1
        )
        for name in tqdm(names)
    }


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("--data", type=pathlib.Path, help="default: Python's reference")
    options = parser.parse_args()
    text = " ".join(" ".join(topics.topics.values()).split()).encode()
    text = options.data.read_bytes() if options.data else text
    if len(text) < 1000:
        parser.error(f"--data must hold at least 1000 bytes, got {len(text)}.")
    names = ["batch 16"] if options.quick else list(SETTINGS)
    results = experiment(text, names, *((1, 100) if options.quick else (2, 1250)))

    figure, axes = plt.subplots(
        1, 2, figsize=(9, 3.6), sharey=True, layout="constrained"
    )
    print(f"{'noise scale':31}" + "".join(f"{x:9}" for x in SCALES))
    for name, table in results.items():
        for label, row in zip(("gain", "trace"), table.T, strict=True):
            print(f"{f'{label}, {name}':31}" + "".join(f"{x:9.3f}" for x in row))
        rates = np.multiply(SCALES, SETTINGS[name].batch_size * (1 - MOMENTUM))
        axes[0].semilogx(rates, table[:, 0], "o-", label=name)
        axes[1].semilogx(SCALES, table[:, 0], "o-")
    axes[0].set(xlabel="learning rate", ylabel="gain in validation loss")
    axes[0].set_yscale("symlog", linthresh=0.05, linscale=3)
    ticks = [-0.2, -0.04, -0.02, 0, 0.02, 0.04]
    axes[0].set_yticks(ticks, map(str, ticks))
    axes[1].set(xlabel="effective noise scale")
    axes[1].set_xticks(SCALES, map(str, SCALES))
    axes[1].minorticks_off()
    axes[0].legend()
    save_figure("merging", figure)


if __name__ == "__main__":
    main()
