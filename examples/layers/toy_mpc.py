"""Model predictive control by one forward pass.

A planar single integrator has 20 steps to approach a target outside its box. The
network maps the start to all states and inputs, and the layer makes them a trajectory.
"""

import pathlib
import sys
from typing import Any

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

STEPS, ROOM = 20, 10.0
TARGET = np.array([3.0, -12.0])
# The two axes have the same constraints, and share a layer. For each, the variables are
# 21 states and 20 inputs, and the rows say x[0] = start and x[t + 1] - x[t] - u[t] = 0.
DYNAMICS = np.hstack(
    [np.eye(STEPS + 1) - np.eye(STEPS + 1, k=-1), -np.eye(STEPS + 1, STEPS, k=-1)]
)
LIMITS = np.repeat([ROOM, 1.0], [STEPS + 1, STEPS])


def draw(key: Array) -> Array:
    return jax.random.uniform(key, (2,), minval=-ROOM, maxval=ROOM)


def cost(plan: Any) -> Any:
    states, inputs = plan[..., : STEPS + 1], plan[..., STEPS + 1 :]
    return ((states - TARGET[:, None]) ** 2).sum((-2, -1)) + (inputs**2).sum((-2, -1))


def optimal_plan(start: np.ndarray) -> np.ndarray:
    sums = np.tri(STEPS + 1, STEPS, -1)

    def along(x0: float, target: float) -> np.ndarray:
        inside: Any = scipy.optimize.LinearConstraint(sums[1:], -ROOM - x0, ROOM - x0)
        inputs = scipy.optimize.minimize(
            lambda u: (((x0 + sums @ u - target) ** 2).sum() + u @ u) / 100,
            np.zeros(STEPS),
            method="SLSQP",
            bounds=[(-1, 1)] * STEPS,
            constraints=inside,
            tol=1e-10,
        ).x
        return np.concatenate([x0 + sums @ inputs, inputs])

    return np.array([along(*pair) for pair in zip(start.tolist(), TARGET, strict=True)])


def experiment(steps: int, tests: int) -> tuple[np.ndarray, np.ndarray, float]:
    """Returns the network's plans, the optimal ones, and the largest violation."""
    layer = layers.ProjectionLayer(
        {"dynamics": sets.Equality(DYNAMICS, 0), "limits": sets.Box(-LIMITS, LIMITS)}
    )

    def plan(network: Any, start: Array) -> Array:
        raw = network(start / ROOM).reshape(2, -1) * LIMITS
        b = jnp.zeros((2, STEPS + 1)).at[:, 0].set(start)
        return jax.vmap(layer)(raw, {"dynamics": {"b": b}})

    network = _proxy.train(
        eqx.nn.MLP(2, 2 * len(LIMITS), 64, 2, key=jax.random.key(0)),
        lambda network, start: cost(plan(network, start)),
        draw,
        num_steps=steps,
        learning_rate=3e-3,
        batch_size=32,
    )
    starts = jax.vmap(draw)(jax.random.split(jax.random.key(2), tests))
    plans = np.asarray(eqx.filter_jit(jax.vmap(plan, (None, 0)))(network, starts))
    missed = plans @ DYNAMICS.T
    missed[..., 0] -= starts
    violation = max(np.abs(missed).max(), (np.abs(plans) - LIMITS).max())
    return plans, np.array([optimal_plan(x) for x in np.asarray(starts)]), violation


def main() -> None:
    quick = command_line(__doc__).parse_args().quick
    plans, best, violation = experiment(*((20, 4) if quick else (600, 32)))
    print(f"mean cost: network {cost(plans).mean():.1f}, SLSQP {cost(best).mean():.1f}")
    print(f"largest violation by the network: {violation:.1e}")

    figure, ax = plt.subplots(layout="constrained")
    for ours, theirs in zip(plans[:8], best, strict=False):
        ax.plot(*theirs[:, : STEPS + 1], color="0.8", linewidth=4)
        ax.plot(*ours[:, : STEPS + 1], ".-")
    ax.plot(
        *(ROOM * np.array([[-1, 1, 1, -1, -1], [-1, -1, 1, 1, -1]])), "k--", label="box"
    )
    ax.plot(*TARGET, "k*", markersize=11, label="target")
    ax.set(aspect="equal", xlabel="x", ylabel="y")
    ax.set_title("The network's plans, over the optimal ones in grey")
    ax.legend(loc="lower left", ncols=2)
    save_figure("toy_mpc", figure)


if __name__ == "__main__":
    main()
