"""Motion planning for five vehicles, with non-convex preferences.

Each is a planar double integrator with limits on position, velocity, acceleration and
jerk, and must go from rest at its start to rest at its goal. The cost adds effort and a
potential, and subtracts the area that the fleet covers. The baseline is the plan of
least effort. There are no collision constraints.
"""

import pathlib
import sys
from typing import Any, NamedTuple

import _proxy
import equinox as eqx
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
from jax import Array

from jaxopt_suite import layers, sets

sys.path.append(str(pathlib.Path(__file__).parents[1]))
from _common import command_line, save_figure

VEHICLES, STEPS, DT, ROOM, PIXELS = 5, 25, 0.25, 5.0, 16

# The variables of one axis of one vehicle are its start and its 25 accelerations. These
# matrices give the rest, and all ten axes of a fleet share one small layer.
_ELAPSED = DT * np.tri(STEPS + 1, STEPS, -1)
START, ACCELERATION = np.split(np.eye(STEPS + 1), [1])
VELOCITY = _ELAPSED @ ACCELERATION
POSITION = START + _ELAPSED @ (VELOCITY[:-1] + DT / 2 * ACCELERATION)
JERK = np.diff(ACCELERATION, axis=0) / DT
ENDS = np.vstack([START, POSITION[-1], VELOCITY[-1]])
ROWS = np.vstack([POSITION, VELOCITY, ACCELERATION, JERK])
LIMITS = np.repeat([ROOM, 20, 5, 1.5], [STEPS + 1, STEPS + 1, STEPS, STEPS - 1])


class Plans(NamedTuple):
    paths: np.ndarray  # (contexts, vehicles, 2, steps + 1)
    cost: float
    violation: float


def draw(key: Array) -> Array:
    """Starts and goals. Crossing the whole room takes a jerk of 0.5, so all work."""
    return jax.random.uniform(key, (VEHICLES, 2, 2), minval=-ROOM, maxval=ROOM)


def potential(x: Any, y: Any) -> Array:
    x, y = 1.25 * x, 1.25 * y
    return jnp.sin(x) * (1 + 0.1 * ((x + y) / 2) ** 4) + 7 * jnp.sin(y) ** 2


def cost(plan: Array) -> Array:
    x, y = jnp.moveaxis(plan @ POSITION.T, 1, 0).reshape(2, -1)
    effort = DT * jnp.sqrt((plan[..., 1:] ** 2).sum(1) + 1e-12).mean()

    def blur(x: Array) -> Array:
        pixel = (x + ROOM) / (2 * ROOM) * (PIXELS - 1)
        return jnp.exp(-((pixel[:, None] - jnp.arange(PIXELS)) ** 2) / 2)

    coverage = jnp.minimum(200 * blur(x).T @ blur(y), 255).mean() / 255
    return effort + 0.05 * potential(x, y).mean() - coverage


def experiment(steps: int, tests: int) -> dict[str, Plans]:
    """Trains the planner, and scores it on fresh contexts. Needs float64 on."""
    layer = layers.ProjectionLayer(
        {
            "ends": sets.Equality(ENDS, 0),
            "limits": sets.Inequality(ROWS, -LIMITS, LIMITS),
        }
    )

    def right_sides(context: Array) -> Array:
        return jnp.pad(context, [(0, 0)] * (context.ndim - 1) + [(0, 1)])

    def project(raw: Array, context: Array) -> Array:
        return jax.vmap(jax.vmap(layer))(raw, {"ends": {"b": right_sides(context)}})

    def propose(network: Any, context: Array) -> Array:
        """Each vehicle applies one network to its own task and the fleet's centre."""
        own = context.reshape(VEHICLES, 4) / ROOM
        inputs = jnp.hstack([own, jnp.broadcast_to(own.mean(0), own.shape)])
        return jax.vmap(network)(inputs).reshape(VEHICLES, 2, STEPS + 1)

    network = _proxy.train(
        eqx.nn.MLP(8, 2 * (STEPS + 1), 64, 2, key=jax.random.key(0)),
        lambda network, context: cost(project(propose(network, context), context)),
        draw,
        num_steps=steps,
        learning_rate=5e-3,
        batch_size=16,
    )
    contexts = jax.vmap(draw)(jax.random.split(jax.random.key(2), tests))
    raw = jax.vmap(propose, (None, 0))(network, contexts)

    @jax.jit
    def evaluate(raw: Array) -> tuple[Array, Array, Array]:
        plans = jax.vmap(project)(raw, contexts)
        missed = abs(plans @ ENDS.T - right_sides(contexts)).max()
        violation = jnp.maximum(missed, (abs(plans @ ROWS.T) - LIMITS).max())
        return plans @ POSITION.T, jax.vmap(cost)(plans).mean(), violation

    # The feasible plan nearest to zero has the least sum of squared accelerations.
    found = {"least effort": evaluate(0 * raw), "network": evaluate(raw)}
    return {
        name: Plans(np.asarray(paths), float(value), float(violation))
        for name, (paths, value, violation) in found.items()
    }


def main() -> None:
    quick = command_line(__doc__).parse_args().quick
    jax.config.update("jax_enable_x64", True)
    found = experiment(*((20, 4) if quick else (800, 128)))

    figure, axes = plt.subplots(1, 2, figsize=(10, 5), layout="constrained")
    grid = np.meshgrid(*2 * [np.linspace(-ROOM, ROOM, 100)])
    for ax, (name, plans) in zip(axes, found.items(), strict=True):
        print(f"{name}: mean cost {plans.cost:.4f}, violation {plans.violation:.1e}")
        ax.contourf(*grid, potential(*grid).clip(-10, 15), 20, cmap="Greys", alpha=0.5)
        for path in plans.paths[0]:
            (line,) = ax.plot(*path, ".-")
            ax.plot(*path[:, -1], "*", color=line.get_color(), markersize=14)
        ax.set(aspect="equal", xlabel="x", ylabel="y")
        ax.set(title=f"{name}: mean cost {plans.cost:.3f}")
    figure.suptitle("Stars are goals; dark ground has a high potential")
    save_figure("motion_planning", figure)


if __name__ == "__main__":
    main()
