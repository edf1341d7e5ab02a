"""Levenberg-Marquardt shortens the wait between fitting and generalising.

Learns addition modulo 23 from nine tenths of the pairs, with a quadratic network.
"""

import pathlib
import sys
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
from _regression import trainer
from jax import Array
from tqdm import tqdm

from jaxopt_suite import optimizers

sys.path.append(str(pathlib.Path(__file__).parents[1]))
from _common import command_line, save_figure

MODULUS, WIDTH = 23, 96
TRAIN = int(0.9 * MODULUS**2)
# So much damping leaves only the gradient: a step is it, over the largest eigenvalue.
_HUGE = 1e4
OPTIMIZERS = {
    "gradient descent": optimizers.levenberg_marquardt(
        _HUGE, _HUGE, relative=True, method="cg", cg_steps=1, line_search=False
    ),
    "Levenberg-Marquardt": optimizers.levenberg_marquardt(
        0.5, 0.01, relative=True, method="cg", cg_steps=20, line_search=False
    ),
}


def model(params: Any, pairs: Array, scale: float) -> Array:
    left, right, heights = params
    hidden = left[pairs[:, 0]] + right[pairs[:, 1]]
    return scale * hidden**2 @ heights / (2 * MODULUS * WIDTH)


def residuals(params: Any, pairs: Array, scale: float) -> Array:
    targets = jnp.eye(MODULUS)[pairs[:TRAIN].sum(1) % MODULUS]
    return model(params, pairs[:TRAIN], scale) - targets


def accuracies(params: Any, pairs: Array, scale: float) -> Array:
    right = model(params, pairs, scale).argmax(1) == pairs.sum(1) % MODULUS
    return jnp.stack([right[:TRAIN].mean(), right[TRAIN:].mean()])


def experiment(
    runs: Sequence[tuple[float, int]], steps: tuple[int, int] = (500, 30)
) -> dict[str, np.ndarray]:
    """Returns for each run, a scale and a seed, both accuracies after each step."""

    def problem(scale: float, seed: int) -> tuple[Any, np.ndarray, float]:
        rng = np.random.default_rng(seed)
        left, right, heights = rng.normal(size=(3, MODULUS, WIDTH))
        pairs = rng.permutation(np.indices((MODULUS, MODULUS)).reshape(2, -1).T)
        return (left, right, heights.T), pairs, scale

    results = {}
    for (name, optimizer), count in zip(OPTIMIZERS.items(), steps, strict=True):
        train = trainer(optimizer, residuals, accuracies, count)
        results[name] = np.stack([train(*problem(*run)).T for run in tqdm(runs, name)])
    return results


def delay(train: np.ndarray, test: np.ndarray) -> float:
    """Returns the steps from 99% training accuracy to 90% test accuracy.

    It is NaN if the run never fitted, and infinite if it never generalised.
    """
    fitted, general = train >= 0.99, test >= 0.9
    if not fitted.any():
        return np.nan
    return float(general.argmax() - fitted.argmax()) if general.any() else np.inf


def main() -> None:
    parser = command_line(__doc__)
    quick = parser.parse_args().quick
    runs = [(4.0, 0)] if quick else [(x, seed) for x in (4.0, 16.0) for seed in (0, 1)]
    results = experiment(runs, (60, 15)) if quick else experiment(runs)
    figure, axes = plt.subplots(figsize=(8.5, 3.6), layout="constrained")
    for index, (name, records) in enumerate(results.items()):
        for (scale, seed), (train, test) in zip(runs, records, strict=True):
            wait = delay(train, test)
            print(
                f"{name:20} scale {scale:2g}, seed {seed}: delay {wait:3.0f} steps, "
                f"final accuracy {train[-1]:.0%} (train), {test[-1]:.0%} (test)"
            )
        for curve, style, part in zip(
            records[0], ("--", "-"), ("train", "test"), strict=True
        ):
            steps = np.arange(1, len(curve))
            axes.semilogx(steps, curve[1:], f"C{index}{style}", label=f"{name}, {part}")
    axes.set(xlabel="step", ylabel="accuracy")
    figure.legend(loc="outside right upper")
    save_figure("grokking", figure)


if __name__ == "__main__":
    main()
