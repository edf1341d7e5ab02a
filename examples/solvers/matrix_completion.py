"""Fills in a matrix of rank 3 from 40% of its entries, in a nuclear-norm ball."""

import pathlib
import sys
from typing import Literal

import jax
import matplotlib.pyplot as plt
import numpy as np

from jaxopt_suite import sets, solvers

sys.path.append(str(pathlib.Path(__file__).parents[1]))
from _common import command_line, save_figure


def misfit(x: jax.Array, observed: jax.Array, known: jax.Array) -> jax.Array:
    return (known * (x - observed) ** 2).sum() / 2


def complete(
    side: int, method: Literal["optimistic", "vanilla"], steps: int
) -> tuple[solvers.CertifiedSolution, float]:
    """Returns the solution, and its relative error on the hidden entries."""
    rng = np.random.default_rng(0)
    truth = rng.normal(size=(side, 3)) @ rng.normal(size=(3, side))
    known, observed = rng.random(truth.shape) < 0.4, rng.normal(truth, 0.1)
    ball = sets.NuclearBall(np.linalg.norm(truth, "nuc"), lanczos_steps=12)
    found = solvers.frank_wolfe(
        misfit,
        ball,
        np.zeros_like(truth),
        args=(observed, known),
        method=method,
        gap_every=50,
        max_steps=steps,
        history=True,
        progress=True,
    )
    error = (np.asarray(found.x) - truth)[~known]
    return found, float(np.linalg.norm(error) / np.linalg.norm(truth[~known]))


def main() -> None:
    options = command_line(__doc__).parse_args()
    figure, axes = plt.subplots(figsize=(6, 3.6), layout="constrained")
    side, steps = (40, 200) if options.quick else (100, 2000)
    for method in ("optimistic",) if options.quick else ("optimistic", "vanilla"):
        found, error = complete(side, method, steps)
        print(f"{method:11}{found}, error on hidden entries {error:.3f} (zeros: 1)")
        assert found.history is not None
        axes.loglog(np.arange(steps) + 1, found.history.residual, label=method)
    axes.set(xlabel="step", ylabel="certified gap")
    axes.legend()
    save_figure("matrix_completion", figure)


if __name__ == "__main__":
    main()
