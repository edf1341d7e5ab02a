"""A few steps of Levenberg-Marquardt and then AdamW, against each of them alone.

Fits a quadratic of one direction in 30 dimensions from 120 points.
"""

import pathlib
import sys
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
from _regression import trainer
from jax import Array
from tqdm import tqdm

from jaxopt_suite import optimizers

sys.path.append(str(pathlib.Path(__file__).parents[1]))
from _common import command_line, save_figure

SIZE, WIDTH, TRAIN, TEST = 30, 64, 120, 300
SWITCH = 30
FACTORS = (0.1, 0.3, 1.0, 3.0)


def model(params: Any, inputs: Array) -> Array:
    return ((inputs @ params) ** 2 / 2 + inputs @ params).mean(1)


def residuals(params: Any, inputs: Array, targets: Array) -> Array:
    return model(params, inputs[:TRAIN]) - targets[:TRAIN]


def errors(params: Any, inputs: Array, targets: Array) -> Array:
    squares = (model(params, inputs) - targets) ** 2 / (targets**2).mean()
    return jnp.stack([squares[:TRAIN].mean(), squares[TRAIN:].mean()])


def problem(seed: int) -> tuple[np.ndarray, ...]:
    rng = np.random.default_rng(seed)
    inputs = rng.normal(size=(TRAIN + TEST, SIZE)) / SIZE**0.5
    targets = (inputs @ rng.normal(size=SIZE)) ** 2 / 2
    return rng.normal(size=(SIZE, WIDTH)), inputs, targets


def build(name: str, factor: float) -> optax.GradientTransformation:
    """Returns an optimizer with its rate, or for LM alone its damping, rescaled."""
    if name == "gradient descent":
        return optax.sgd(3 * factor)
    if name == "LM":
        return optimizers.levenberg_marquardt(
            0.5, 1e-3 * factor, relative=True, line_search=False
        )
    if name == "AdamW":
        return optax.adamw(3e-2 * factor, weight_decay=0.1)
    first, second = build("LM", 1.0), build("AdamW", factor)
    return optimizers.switch_optimizer(first, second, SWITCH)


def experiment(
    seeds: int, steps: int, factors: Sequence[float]
) -> dict[str, np.ndarray]:
    """Returns both mean errors at each step, at the factor that tests best."""
    results = {}
    for name in tqdm(("gradient descent", "LM", "AdamW", "LM, then AdamW")):
        count = 2 * SWITCH if name == "LM" else steps
        trainers = (trainer(build(name, x), residuals, errors, count) for x in factors)
        tried = [np.mean([t(*problem(i)) for i in range(seeds)], 0) for t in trainers]
        results[name] = tried[np.nanargmin([records[-1, 1] for records in tried])]
    return results


def main() -> None:
    parser = command_line(__doc__)
    quick = parser.parse_args().quick
    results = experiment(1, 200, [1.0]) if quick else experiment(3, 2000, FACTORS)
    figure, axes = plt.subplots(1, 2, figsize=(9, 3.6), layout="constrained")
    print(f"{'relative squared error':22}{'train':>10}{'test':>10}")
    for name, mean in results.items():
        print(f"{name:22}{mean[-1, 0]:10.1e}{mean[-1, 1]:10.1e}")
        style = "--" if name == "LM, then AdamW" else "-"  # it starts as LM does
        for panel, curve in zip(axes, mean.T, strict=True):
            panel.loglog(1 + np.arange(len(curve)), curve, style, label=name)
    for panel, part in zip(axes, ("training", "test"), strict=True):
        panel.set(xlabel="step", ylabel=f"relative squared {part} error")
    figure.legend(handles=axes[0].lines, loc="outside lower center", ncols=4)
    save_figure("switch_to_adamw", figure)


if __name__ == "__main__":
    main()
