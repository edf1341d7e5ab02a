"""An optimization proxy on the DC3 benchmark, beside a penalty-trained network.

For a context x, minimise sum(q y^2) / 2 + p . y, or with sin(y) in the second term,
subject to A y = x and G y <= h. The benchmark is from "DC3: A learning method for
optimization with hard constraints" (Donti, Rolnick and Kolter, 2021).
"""

import pathlib
import sys
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import _proxy
import equinox as eqx
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import scipy.optimize
from jax import Array

from jaxopt_suite import layers, sets

sys.path.append(str(pathlib.Path(__file__).parents[1]))
from _common import command_line, save_figure

Problem = dict[str, np.ndarray]
KINDS = ("convex", "nonconvex")


class Score(NamedTuple):
    suboptimality: np.ndarray  # for each test context
    violation: np.ndarray
    seconds: float  # of training, with compilation


def objective(problem: Problem, kind: str, y: Any) -> Any:
    wave = jnp.sin if isinstance(y, Array) else np.sin
    linear = y if kind == "convex" else wave(y)
    return (problem["Q_diag"] * y**2 / 2 + problem["p"] * linear).sum(-1)


def generate(n: int, contexts: int) -> Problem:
    """Draws an instance by DC3's recipe, and solves its test contexts with SLSQP."""
    rng = np.random.default_rng(0)
    (q, p), (A, G) = rng.uniform(size=(2, n)), rng.normal(size=(2, n // 2, n))
    inverse, X = np.linalg.pinv(A), rng.uniform(-1, 1, (contexts, n // 2))
    h = np.abs(G @ inverse).sum(1)
    problem = {"Q_diag": q, "p": p, "A": A, "G": G, "h": h, "X": X}

    def optimum(kind: str, x: np.ndarray) -> float:
        return scipy.optimize.minimize(
            lambda y: objective(problem, kind, y),
            inverse @ x,
            jac=lambda y: q * y + p * (1 if kind == "convex" else np.cos(y)),
            method="SLSQP",
            constraints=[
                {"type": "eq", "fun": lambda y: A @ y - x, "jac": lambda y: A},
                {"type": "ineq", "fun": lambda y: h - G @ y, "jac": lambda y: -G},
            ],
            options={"maxiter": 500},
        ).fun

    return problem | {f"obj_{k}": np.array([optimum(k, x) for x in X]) for k in KINDS}


def experiment(
    problem: Problem, kind: str, steps: int, weights: Sequence[float]
) -> dict[str, Score]:
    """Trains with the layer, and with each penalty weight. Needs float64 on."""
    A, G, h, X = (problem[name] for name in "AGhX")
    layer = layers.ProjectionLayer(
        {"context": sets.Equality(A, 0), "limits": sets.Inequality(G, upper=h)}
    )
    network = eqx.nn.MLP(len(A), A.shape[1], 200, 2, key=jax.random.key(0))

    def project(raw: Array, x: Any) -> Array:
        return layer(raw, {"context": {"b": x}})

    def fit(loss_fn: Any, label: str) -> tuple[Array, float]:
        start = time.perf_counter()
        trained = _proxy.train(
            network,
            loss_fn,
            lambda key: jax.random.uniform(key, (len(A),), minval=-1),
            num_steps=steps,
            learning_rate=1e-2,
            label=f"{kind}, {label}",
        )
        return jax.vmap(trained)(X), time.perf_counter() - start

    def score(y: Any, seconds: float) -> Score:
        y, best = np.asarray(y), problem[f"obj_{kind}"]
        gap = np.maximum((objective(problem, kind, y) - best) / np.abs(best), 0)
        violation = np.maximum(np.abs(y @ A.T - X).max(1), (y @ G.T - h).max(1))
        return Score(gap, violation, seconds)

    raw, seconds = fit(
        lambda network, x: objective(problem, kind, project(network(x), x)), "layer"
    )
    scores = {"projection layer": score(jax.vmap(project)(raw, X), seconds)}
    for weight in weights:

        def penalized(network: Any, x: Array, weight: float = weight) -> Array:
            y = network(x)
            missed = jnp.concatenate([A @ y - x, jax.nn.relu(G @ y - h)])
            return objective(problem, kind, y) + weight * (missed**2).sum()

        name = f"penalty {weight:g}"
        raw, seconds = fit(penalized, name)
        scores[name] = score(raw, seconds)
        scores[f"{name}, then projected"] = score(jax.vmap(project)(raw, X), seconds)
    return scores


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument(
        "--data",
        help="an .npz file of Q_diag, p, A, G, h, X, obj_convex and obj_nonconvex",
    )
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    if options.data:
        problem = dict(np.load(options.data))
    else:
        problem = generate(*((10, 8) if options.quick else (100, 64)))
    settings = (50, (1,)) if options.quick else (1500, (0.1, 1))

    kinds = KINDS[1:] if options.quick else KINDS
    figure = plt.figure(figsize=(6 * len(kinds), 4.5), layout="constrained")
    for column, kind in enumerate(kinds, 1):
        scores = experiment(problem, kind, *settings)
        ax = figure.add_subplot(1, len(kinds), column)
        print(f"{kind:30}{'suboptimality':>14}{'violation':>11}{'training':>10}")
        for name, (gap, violation, seconds) in scores.items():
            print(
                f"  {name:28}{gap.mean():14.3%}{violation.max():11.1e}{seconds:8.0f} s"
            )
            ax.loglog(violation + 1e-16, gap + 1e-6, ".", label=name)
        ax.set(xlabel="violation", ylabel="suboptimality + 1e-6", title=kind)
        ax.legend(
            fontsize="small", loc="upper center", bbox_to_anchor=(0.5, -0.13), ncols=2
        )
    save_figure("dc3_proxy", figure)


if __name__ == "__main__":
    main()
