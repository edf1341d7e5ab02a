"""Regret matching takes exponentially long on the spiral game, and RM+ does not.

Also counts sweeps on quadratics over five simplices, beside projected gradient
descent with the step 1 / L.
"""

import pathlib
import sys
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
from _spiral import spiral_game
from jax import Array
from tqdm import tqdm

from jaxopt_suite import Solution, solvers

sys.path.append(str(pathlib.Path(__file__).parents[1]))
from _common import command_line, save_figure

VARIANTS: dict[str, Any] = {
    "RM, simultaneous": {"plus": False, "alternating": False},
    "RM, alternating": {"plus": False},
    "RM+, simultaneous": {"alternating": False},
    "RM+, alternating": {},
    "RM+, discount 0.1": {"discount": 0.1},
}
BLOCKS, SWEEPS, GAP = (5, 10), 3000, 1e-6


def climb(size: int, max_steps: int, name: str, history: bool = False) -> Solution:
    start = np.eye(size)[0]
    with jax.enable_x64(True):  # the debts outgrow float32's digits
        return solvers.solve_potential_game(
            spiral_game(size),
            (start, start),
            rtol=0,
            atol=1 / (2 * size),
            max_steps=max_steps,
            history=history,
            **VARIANTS[name],
        )


def rounds(found: Solution) -> float:
    return float(found.steps) if found.success else np.inf


def quadratic(x: Array, matrix: Array, slope: Array) -> Array:
    return x.ravel() @ matrix @ x.ravel() / 2 + slope @ x.ravel()


@jax.jit
def projected_gradient(args: tuple[Array, Array], rate: Array) -> Array:
    def step(x: Array, _: None) -> tuple[Array, Array]:
        gradient = jax.grad(quadratic)(x, *args)
        moved = jax.vmap(optax.projections.projection_simplex)(x - rate * gradient)
        return moved, solvers.kkt_gap(gradient, x)

    return jax.lax.scan(step, jnp.full(BLOCKS, 1 / BLOCKS[1]), length=SWEEPS)[1]


def quadratics(
    convex: bool, names: Sequence[str], seeds: int
) -> dict[str, list[float]]:
    """Returns the sweeps to a gap of 1e-6 for each seed, or inf."""
    results: dict[str, list[float]] = {x: [] for x in (*names, "projected gradient")}
    for seed in range(seeds):
        rng = np.random.default_rng(seed)
        root, slope = rng.normal(size=(50, 50)), rng.normal(size=50)
        args = root @ root.T / 50 if convex else (root + root.T) / 10, slope
        with jax.enable_x64(True):
            for name in names:
                found = solvers.minimize_on_simplices(
                    quadratic,
                    np.ones(BLOCKS),
                    args=args,
                    rtol=0,
                    atol=GAP,
                    max_steps=SWEEPS,
                    **VARIANTS[name],
                )
                results[name].append(rounds(found))
            gaps = projected_gradient(args, 1 / np.linalg.norm(args[0], 2))
        done = np.asarray(gaps) <= GAP
        results["projected gradient"].append(
            int(done.argmax()) if done.any() else np.inf
        )
    return results


def main() -> None:
    parser = command_line(__doc__)
    quick = parser.parse_args().quick
    size, limit = (4, 2000) if quick else (6, 1_500_000)
    names = [*VARIANTS][1::2] if quick else [*VARIANTS]
    figure, axes = plt.subplots(figsize=(6, 3.6), layout="constrained")
    print(f"Rounds to an equilibrium of the spiral game with {size} actions")
    for name in tqdm(names):
        found = climb(size, limit, name, history=True)
        assert found.history is not None
        payoffs = np.asarray(found.history.value)[: int(found.steps)]
        axes.semilogx(1 + np.arange(len(payoffs)), payoffs, label=name)
        tqdm.write(f"  {name:22}{rounds(found):10.0f}")
    for convex in (True,) if quick else (False, True):
        print(f"Sweeps on {'convex' if convex else 'indefinite'} quadratics")
        chosen = ["RM+, simultaneous"] if quick else [*VARIANTS][2:]
        for name, sweeps in quadratics(convex, chosen, 5).items():
            print(f"  {name:22}", *(f"{count:6.0f}" for count in sweeps))
    axes.set(xlabel="round", ylabel="payoff")
    axes.legend()
    save_figure("spiral_game", figure)


if __name__ == "__main__":
    main()
