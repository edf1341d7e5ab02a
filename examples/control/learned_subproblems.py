"""SQP whose QPs a learned policy solves, within a budget that its certificate sets.

The problem is a Dubins car over 8 steps, as a dense NLP in the inputs. The policy is
trained and certified on the QPs that plain SQP meets on other scenes.
"""

import functools
import pathlib
import sys
from typing import Any

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
from _vehicles import Scene, add_legend, draw, dubins_car, intrusion, scenes
from jax import Array, lax

from jaxopt_suite import control, qp

sys.path.append(str(pathlib.Path(__file__).parents[1]))
from _common import command_line, save_figure

HORIZON = 8


def path(inputs: Array, scene: Scene) -> Array:
    car = dubins_car(scene, HORIZON)

    def step(x: Array, u: Array) -> tuple[Array, Array]:
        x = car["dynamics_fn"](x, u, 0, *car["args"])
        return x, x

    return lax.scan(step, car["x0"], inputs)[1]


def problem(scene: Scene) -> dict[str, Any]:
    return {
        "f": lambda u: (u**2).sum(),
        "x0": jnp.tile(jnp.array([1.3, 0.0]), (HORIZON, 1)),
        "eq_fn": lambda u: path(u, scene)[-1, :2] - scene.goal,
        "ineq_fn": lambda u: jax.vmap(lambda x: intrusion(x, x[0], scene))(
            path(u, scene)
        ),
        "lb": -np.array([2.0, 1.0]),
        "ub": np.array([2.0, 1.0]),
    }


@jax.jit
@jax.vmap
def subproblems(scene: Scene, steps: Array) -> dict[str, Any]:
    """The QP after some steps. One for each scene keeps the samples independent."""
    given = problem(scene)
    one_step = functools.partial(control.solve_nlp, **given, max_steps=1)
    reached = lax.fori_loop(0, steps, lambda _, last: one_step(init=last), one_step())
    return control.nlp_subproblem(**given, init=reached)


@jax.jit(static_argnames="budget")
def solve(batch: Scene, policy: Any, budget: int = 10_000) -> control.NLPSolution:
    settings: Any = {"policy": policy, "max_qp_steps": budget, "rtol": 1e-6}
    return jax.vmap(lambda x: control.solve_nlp(**problem(x), **settings))(batch)


def certified_policy() -> tuple[qp.DeepFlexQP, int, float]:
    """Returns a policy, its budget for an error of 1e-4, and the bound at that step."""
    steps = np.random.default_rng(0).integers(4, size=1500)
    posterior, certificate = qp.train_certified_policy(
        subproblems(scenes(len(steps), 2, seed=1), steps),
        key=jax.random.key(0),
        init=qp.DeepFlexQP.pretrained(),
        prior_steps=300,
        num_steps=50,
        progress=True,
    )
    budget = certificate.budget(1e-4)
    bound = float(certificate.bounds[budget - 1])
    return posterior.sample(key=jax.random.key(1)), budget, bound


def main() -> None:
    parser = command_line(__doc__)
    quick = parser.parse_args().quick
    jax.config.update("jax_enable_x64", True)
    batch = scenes(3 if quick else 100, 2, seed=0)
    if quick:
        results = {
            "general policy, 20 steps": solve(batch, qp.DeepFlexQP.pretrained(), 20)
        }
    else:
        policy, budget, bound = certified_policy()
        print(
            f"{budget} steps are certified for 1e-4, with a loss of at most {bound:.2f}"
        )
        results = {
            "plain": solve(batch, None),
            f"policy, {budget} steps": solve(batch, policy, budget),
            "policy, no budget": solve(batch, policy),
        }

    print(f"{'':26}{'solved':>8}{'SQP steps':>11}{'QP steps':>10}  (medians)")
    figure, axes = plt.subplots(1, 3, figsize=(12, 3.4), layout="constrained")
    for order, (name, found) in enumerate(results.items()):
        print(
            f"{name:26}{found.success.mean():8.0%}{np.median(found.steps):11.0f}"
            f"{np.median(found.qp_steps):10.0f}"
        )
        paths = np.hstack(
            [batch.start[:, None], jax.vmap(path)(found.x, batch)[..., :2]]
        )
        for ax, points in zip(axes, paths, strict=False):
            # The paths coincide, so each is drawn thinner than the one before.
            width = 1.5 * (len(results) - order)
            ax.plot(
                *points.T, "o-", linewidth=width, markersize=2 * width + 1, label=name
            )
    for index, ax in enumerate(axes):
        draw(ax, batch, index, f"scene {index}")
    add_legend(axes[0])
    figure.suptitle("The constraints hold at the dots, and not between them")
    save_figure("learned_subproblems", figure)


if __name__ == "__main__":
    main()
