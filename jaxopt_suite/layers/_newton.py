"""A second-order finish, for the samples that splitting is slow on.

It minimises |x|^2 / 2 subject to g + Z x lying in the pieces, by the method of
multipliers with a growing penalty, and semismooth Newton steps inside. Unlike
splitting, it does not slow down much where active rows are nearly dependent.

Each subproblem is posed at the last one's point, and solved for the change of the
multipliers. So it is also iterative refinement: large terms are rounded once, and do
not limit the accuracy of the small ones.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import jax.scipy.linalg
from jax import Array, lax

from jaxopt_suite._kernels import vary_like
from jaxopt_suite._numerics.host_linalg import dot, largest
from jaxopt_suite.layers._dual import Dual, rounding
from jaxopt_suite.layers._factors import Factors

_FIRST_PENALTY = 30.0
_GROWTH = 10.0
_BISECTIONS = 30


class NewtonState(NamedTuple):
    """The move from the subproblem's own point, and the subproblem's penalty."""

    x: Array
    penalty: Array


def start(root: Array) -> NewtonState:
    """Returns the state of the first subproblem."""
    penalty = jnp.asarray(_FIRST_PENALTY, root.dtype)
    return NewtonState(jnp.zeros(root.shape[1], root.dtype), penalty)


def step(
    dual: Dual, factors: Factors, mu: Array, noise: Array, state: NewtonState
) -> tuple[NewtonState, Array, Array]:
    """Takes one Newton step.

    Args:
        dual: Centred at the subproblem's point.
        factors: Of the rows.
        mu: The subproblem's multipliers.
        noise: For each row, a mismatch that is only rounding.
        state: The last state.

    Returns:
        The state, the estimated change of mu, and whether the subproblem is solved.
    """
    (x, penalty), root = state, factors.root
    eps = float(jnp.finfo(x.dtype).eps)
    shift = mu / penalty
    # A large row that is down to its rounding would only disturb the small ones, so it
    # is taken as met.
    first = dual.g - dual.clip(dual.g + shift)
    g = dual.g - jnp.where((abs(first) <= noise) & (first != -shift), first, 0)

    def outside(w: Array) -> Array:
        return w - dual.project(w)

    def mismatch(z: Array) -> Array:
        """`outside(z + shift) - shift`, without the rounding of a large shift."""
        nearest = dual.project(z + shift)
        return jnp.where(nearest == z + shift, -shift, z - nearest)

    z = g + dot(root, x)
    missed, outside_jvp = mismatch(z), jax.linearize(outside, z + shift)[1]
    # This term is zero, but for the rounding that it removes along a cone's or a
    # ball's surface, which the penalty would magnify and no step would make up for.
    missed -= missed + shift - outside_jvp(missed + shift)
    active = jax.vmap(outside_jvp)(root.T)
    hessian = jnp.eye(len(x), dtype=x.dtype) + penalty * dot(active, root)
    factor = jax.scipy.linalg.cho_factor(hessian, lower=True)
    move = -jax.scipy.linalg.cho_solve(factor, x + penalty * dot(missed, root))
    along = dot(root, move)
    # Taken from the linear model, the estimate has no rounding that grows with penalty.
    predicted = missed + dot(move, active)

    def bisect(_: int, ends: tuple[Array, Array]) -> tuple[Array, Array]:
        t = (ends[0] + ends[1]) / 2
        slope = dot(x + t * move, move) + penalty * dot(mismatch(z + t * along), along)
        return jnp.where(slope > 0, ends[0], t), jnp.where(slope > 0, t, ends[1])

    ends = vary_like((jnp.zeros((), x.dtype), jnp.ones((), x.dtype)), z, shift)
    length = lax.fori_loop(0, _BISECTIONS, bisect, ends)[1]

    error = (abs(mismatch(z + along) - predicted) - 4 * noise).max()
    allowed = rounding(x.dtype) * largest(along)
    settled = error <= allowed + largest(predicted) / (2 * jnp.sqrt(penalty))
    # Beyond this the identity in the Hessian is lost to rounding.
    most = jnp.minimum(0.2 / (eps * jnp.maximum(factors.spectrum[0], 1)), 1e11)
    broken = ~jnp.isfinite(move).all()
    grown = jnp.where(settled, jnp.minimum(_GROWTH * penalty, most), penalty)
    following = NewtonState(
        jnp.where(broken, x, x + jnp.where(settled, 1, length) * move),
        jnp.where(broken, penalty / _GROWTH, grown),
    )
    return following, jnp.where(broken, 0, penalty * predicted), settled & ~broken
