"""Gradient descent learns high frequencies last, and Gauss-Newton learns all at once.

Fits a sum of three sines with one tanh layer of width 80, in float64.
"""

import pathlib
import sys
from typing import Any

import jax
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

POINTS = np.arange(100) / 100
WAVES = np.stack([np.sin((2 * k + 1) * np.pi * POINTS - k) for k in (1, 2, 3)])
TARGET = np.array([1, 2, 3]) @ WAVES / 3
FREQUENCIES = np.array([1.5, 2.5, 3.5])
COLORS = "tab:blue", "tab:orange", "tab:green"


def residuals(params: Any) -> Array:
    slopes, biases, heights = params
    return jnp.tanh(POINTS[:, None] * slopes + biases) @ heights - TARGET


def record(params: Any) -> Array:
    errors = residuals(params)
    components = 2 * abs((WAVES * errors).mean(1))
    amplitudes = optimizers.frequency_errors(errors, POINTS, FREQUENCIES)
    return jnp.hstack([components, amplitudes, (errors**2).mean()])


def experiment(seed: int, quick: bool = False) -> dict[str, np.ndarray]:
    """Returns seven numbers for each step.

    They are the errors of the target's three sines, the errors at their frequencies in
    any phase, and the mean squared error.
    """
    rng = np.random.default_rng(seed)
    slopes = rng.normal(0, 8, 80)
    params = slopes, -slopes * rng.uniform(size=80), rng.normal(0, 0.011, 80)
    long, medium, short = (500, 300, 30) if quick else (20_000, 5000, 200)
    with jax.enable_x64(True):
        kernel = optimizers.empirical_ntk(residuals, params)
        eigenvalues, _ = optimizers.mode_errors(residuals(params), kernel)
        runs = {
            "gradient descent": (optax.sgd(1 / eigenvalues[0]), long),
            "Adam": (optax.adam(1e-2), medium),
            "LM, damping 10": (
                optimizers.levenberg_marquardt(0.1, 10.0, line_search=False),
                short,
            ),
            "LM, damping 0.1": (
                optimizers.levenberg_marquardt(0.1, 0.1, line_search=False),
                short,
            ),
            "Gauss-Newton": (
                optimizers.gauss_newton(0.1, cutoff=1e-4, line_search=False),
                short,
            ),
        }
        if quick:
            runs = {name: runs[name] for name in ("gradient descent", "Gauss-Newton")}
        return {
            name: trainer(optimizer, residuals, record, steps)(params)
            for name, (optimizer, steps) in tqdm(runs.items())
        }


def steps_to_a_tenth(records: np.ndarray) -> np.ndarray:
    """Returns when each of the six errors fell below a tenth of its start for good."""
    above = ~(records[:, :6] < records[0, :6] / 10)
    return np.where(above[-1], np.inf, len(above) - above[::-1].argmax(0))


def main() -> None:
    parser = command_line(__doc__)
    results = experiment(0, parser.parse_args().quick)
    figure, axes = plt.subplots(
        1,
        len(results),
        figsize=(2.8 * len(results), 3),
        sharex=True,
        sharey=True,
        layout="constrained",
    )
    print(f"{'steps to a tenth':20}{'of each sine':>21}{'in any phase':>21}")
    print(f"{'frequency':20}", *2 * [f"{x:6}" for x in FREQUENCIES], "final MSE")
    for panel, (name, records) in zip(axes, results.items(), strict=True):
        steps = (f"{x:6.0f}" for x in steps_to_a_tenth(records))
        print(f"{name:20}", *steps, f"{records[-1, -1]:9.0e}")
        panel.set_prop_cycle(color=COLORS, linestyle=["-", "--", ":"])
        panel.loglog(1 + np.arange(len(records)), records[:, :3] / records[0, :3])
        panel.set(title=name, xlabel="step", ylim=(1e-4, 3))
    axes[0].set_ylabel("error, as a share of the first")
    labels = [f"frequency {x}" for x in FREQUENCIES]
    figure.legend(axes[0].lines, labels, loc="outside lower center", ncols=3)
    save_figure("spectral_bias", figure)


if __name__ == "__main__":
    main()
