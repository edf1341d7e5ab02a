"""Matches the left half of a digit to its right half, with batches of 16.

NeuCLIP's predicted normalizers meet the in-batch and the moving-average ones. Each
method is then given the same remedies, a decaying rate and clipping, to choose from by
its recall on a validation set.
"""

import itertools
import pathlib
import sys
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
import sklearn.datasets
from jax import Array
from tqdm import tqdm

from jaxopt_suite import objectives

sys.path.append(str(pathlib.Path(__file__).parents[1]))
from _common import command_line, save_figure

TAU, TRAIN, STRETCH = 0.1, 1500, 50
METHODS: dict[str, dict[str, Any]] = {
    "in-batch": {"method": "in_batch"},
    "moving average": {"method": "moving_average", "num_pairs": TRAIN},
    "NeuCLIP": {"num_prototypes": 256},
    "average, gamma 0.3": {
        "method": "moving_average",
        "num_pairs": TRAIN,
        "gamma": 0.3,
    },
    "NeuCLIP, restart 50": {"num_prototypes": 256, "restart_every": 50},
}


def halves() -> np.ndarray:
    images = np.asarray(sklearn.datasets.load_digits(return_X_y=True)[0]) / 16
    images = np.random.default_rng(0).permutation(images).reshape(-1, 8, 2, 4)
    return images.transpose(2, 0, 1, 3).reshape(2, -1, 32).astype(np.float32)


def embed(encoders: Any, pairs: Any) -> list[Array]:
    return [jax.vmap(f)(x) for f, x in zip(encoders, pairs, strict=True)]


def log_normalizer_error(state: Any, pairs: Array, rows: Array) -> tuple[Array, Array]:
    """Returns the squared error of a batch's estimates, and the global loss."""
    a, b = embed(state.encoders, pairs)
    exact, estimator = objectives.exact_log_normalizers(a, b, TAU), state.estimator
    if estimator is None:
        found = objectives.exact_log_normalizers(a[rows], b[rows], TAU)
    elif isinstance(estimator, objectives.NeuCLIPState):
        found = jax.vmap(estimator.network, (0, 0, None), 1)(a[rows], b[rows], TAU)
    else:
        found = estimator[:, rows]
    return ((found - exact[:, rows]) ** 2).mean(), exact.mean(1).sum()


@eqx.filter_jit
def train(
    name: str, steps: int, pairs: Array, seed: Array, settings: Array
) -> dict[str, Array]:
    """`settings` holds the rate, the share of it left at the end, and the clipping."""
    (rate, left, clip), (x, y) = settings, pairs
    *keys, order = jax.random.split(jax.random.key(seed), 3)

    def schedule(step: Any) -> Array:
        return rate * (left + (1 - left) * optax.cosine_decay_schedule(1, steps)(step))

    optimizer = optax.chain(optax.clip_by_global_norm(clip), optax.adam(schedule))
    trainer = objectives.ContrastiveTrainer(optimizer, temperature=TAU, **METHODS[name])
    first, second = (eqx.nn.MLP(32, 16, 64, 1, key=key) for key in keys)
    start, rest = eqx.partition(trainer.init((first, second), x, y), eqx.is_array)

    def step(state: Any, rows: Array) -> tuple[Any, None]:
        state, _ = trainer.step(eqx.combine(state, rest), x[rows], y[rows], rows)
        return eqx.filter(state, eqx.is_array), None

    def stretch(state: Any, batches: Array) -> tuple[Any, Any]:
        state = jax.lax.scan(step, state, batches)[0]
        return state, log_normalizer_error(
            eqx.combine(state, rest), pairs[:, :TRAIN], batches[-1]
        )

    epochs = jnp.tile(jnp.arange(TRAIN), (steps // (TRAIN // 16) + 1, 1))
    epochs = jax.random.permutation(order, epochs, 1, independent=True)
    epochs = epochs[:, : TRAIN // 16 * 16]
    state, (errors, losses) = jax.lax.scan(
        stretch, start, epochs.ravel()[: 16 * steps].reshape(-1, STRETCH, 16)
    )
    a, b = embed(eqx.combine(state, rest).encoders, pairs[:, TRAIN:])
    scores = a @ (b / jnp.linalg.norm(b, axis=1, keepdims=True)).T
    hits = (scores > scores.diagonal()[:, None]).sum(1) < 5
    return {
        "errors": errors,
        "loss": losses[-1],
        "valid": hits[::2].mean(),
        "test": hits[1::2].mean(),
        "recall": hits.mean(),
    }


def run(
    name: str,
    settings: tuple[float, ...] = (2e-3, 1, 1e9),
    steps: int = 2000,
    seeds: int = 3,
) -> dict[str, Any]:
    """Returns the means over seeds. The error is over the second half of training."""
    pairs = jnp.array(halves())
    runs = [
        train(name, steps, pairs, jnp.array(x), jnp.array(settings))
        for x in range(seeds)
    ]
    found = jax.tree.map(lambda *x: np.mean(x, 0), *runs)
    return found | {"error": found["errors"][steps // STRETCH // 2 :].mean()}


def main() -> None:
    parser = command_line(__doc__)
    quick = parser.parse_args().quick
    figure, axes = plt.subplots(figsize=(6, 3.6), layout="constrained")
    print(f"{'Adam at 0.002':20}{'error':>8}{'global loss':>13}{'recall@5':>10}")
    for name in list(METHODS)[2:3] if quick else METHODS:
        found = run(name, steps=500, seeds=1) if quick else run(name)
        print(
            f"{name:20}{found['error']:8.2f}{found['loss']:13.2f}"
            f"{found['recall']:10.3f}"
        )
        axes.semilogy(
            STRETCH * (1 + np.arange(len(found["errors"]))), found["errors"], label=name
        )
    grid = list(itertools.product([3e-3], (1, 0), (1e9, 0.05)))
    for name in () if quick else METHODS:
        runs = {x: run(name, x) for x in tqdm(grid, name)}
        best = max(runs, key=lambda x: runs[x]["valid"])
        print(
            f"{name}: best with decay {best[1] == 0}, "
            f"clipping {best[2] < 1}: global loss {runs[best]['loss']:.2f}, "
            f"test recall@5 {runs[best]['test']:.3f}"
        )
    axes.set(xlabel="step", ylabel="squared error of the log-normalizer")
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1))
    save_figure("neuclip", figure)


if __name__ == "__main__":
    main()
