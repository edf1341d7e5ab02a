"""A plan's cost and potentials, and its derivatives in the masses.

A plan's entries form a forest over the sources and the targets. With the forest fixed,

    f[i] + g[j] = distance(i, j)^p  on each entry,     cost^p = a . f + b . g,

and an entry's mass is what the subtree below it has to spare. So the potentials are
sums along the paths to the roots, and the masses are the transposed sums. Each root has
its dual from the network's flow.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxopt_suite._core import only_if, scan, stop_gradient
from jaxopt_suite._numerics import matmul, maximum
from jaxopt_suite.transport._wp._metric import Metric
from jaxopt_suite.transport._wp._networks import AS_INFINITE, Flowed, TransportPlan

# The coordinates that one block of distances may touch.
_BLOCK = 2**21


class Priced(NamedTuple):
    """A plan, its cost and its potentials, all differentiable."""

    plan: TransportPlan
    value: Array
    potentials: tuple[Array, Array]


def price(
    points: tuple[Array, Array],
    masses: tuple[Array, Array],
    p: Array,
    metric: Metric,
    lengths: Array,
    found: Flowed,
) -> Priced:
    """Takes each entry's length, or 0. No power overflows, and no slope is NaN."""
    plan, n, longest = found.plan, len(masses[0]), maximum(lengths)
    summed = (p < jnp.inf) & (longest < jnp.inf)
    moves = summed & (lengths > 0)
    unit = jnp.where(moves.any(), lax.stop_gradient(longest), 1)
    power = jnp.where(moves.any(), p, 1)
    costs = jnp.where(moves, jnp.where(moves, lengths / unit, 1) ** power, 0)
    total = (plan.mass * costs).sum()

    solved = plan.mass.any()
    mass = jnp.where(solved, jnp.concatenate(masses), 1)
    fixed = lax.stop_gradient(mass)
    sign = jnp.where(jnp.arange(len(mass)) < n, 1, -1).astype(mass.dtype)
    change = mass - fixed  # zero, with the masses' derivative
    change -= sign * fixed / fixed.sum() * matmul(sign, change)  # the totals stay equal

    ends = plan.rows, n + plan.columns
    child = jnp.where(found.parents[ends[0]] == ends[1], *ends)
    child = jnp.where(plan.mass > 0, child, len(mass))
    signs = jnp.append(sign, 0)
    duals = signs * jnp.append(found.duals, 0)
    duals *= lax.stop_gradient(total) / (fixed.sum() / 2)
    steps = (duals - duals[found.parents]).at[child].set(signs[child] * costs)
    paths, subtrees = _tree_sums(found.parents, steps, jnp.append(sign * change, 0))

    potentials = sign * paths[:-1]
    potentials -= sign * matmul(sign * fixed / fixed.sum(), potentials)
    live, priced = fixed > 0, summed & (p < AS_INFINITE)
    constant = stop_gradient((points, metric, unit, p, live, potentials))
    extended = only_if(priced & ~live.all(), lambda: _extended(*constant), 0 * fixed)
    potentials = jnp.where(priced, jnp.where(live, potentials, extended), 0)

    value = unit * (total + matmul(change, potentials)) ** (1 / power)
    scale = unit**power
    potentials *= jnp.where(scale < jnp.inf, scale, 0)
    potentials = jnp.where(solved & (scale < jnp.inf), potentials, jnp.nan)
    return Priced(
        plan._replace(mass=plan.mass + (signs * subtrees)[child]),
        jnp.where(summed, value, longest),
        (potentials[:n], potentials[n:]),
    )


def _tree_sums(parents: Array, up: Array, down: Array) -> tuple[Array, Array]:
    """Sums `up` over each node's ancestors, and `down` over its descendants.

    The last node is above all roots. Each pass doubles the reach.
    """

    def double(carry: tuple[Array, Array, Array], _: None) -> tuple[tuple, None]:
        jump, up, down = carry
        return (jump[jump], up + up[jump], down.at[jump].add(down).at[-1].set(0)), None

    return scan(double, (parents, up, down), length=len(parents).bit_length())[0][1:]


def _extended(
    points: tuple[Array, Array],
    metric: Metric,
    unit: Array,
    p: Array,
    live: Array,
    potentials: Array,
) -> Array:
    """Returns the highest potentials that the points without mass can have, or 0."""
    x, y = points

    def c_transform(own: Array, others: Array, given: Array, fn: Metric) -> Array:
        def least(point: Array) -> Array:
            lengths = jax.vmap(fn, (None, 0))(point, others)
            slack = (lengths / unit) ** p - given
            return jnp.where(slack > -jnp.inf, slack, jnp.inf).min()

        return lax.map(least, own, batch_size=max(_BLOCK // max(others.size, 1), 1))

    f, g = jnp.split(jnp.where(live, potentials, jnp.inf), [len(x)])
    f = jnp.where(live[: len(x)], f, c_transform(x, y, g, metric))
    reverse = Metric(lambda y, x: metric(x, y), (), metric.dtype)
    found = jnp.concatenate([f, c_transform(y, x, f, reverse)])
    return jnp.where(found < jnp.inf, found, 0)
