"""A second-order finish, for the samples that splitting is slow on.

It minimises |x|^2 / 2 subject to g + Z x lying in the pieces, by the method of
multipliers with a growing penalty, and semismooth Newton steps inside. Unlike
splitting, it does not slow down much where active rows are nearly dependent.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import jax.scipy.linalg
from jax import Array, lax

from jaxopt_suite._kernels import vary_like
from jaxopt_suite._numerics.host_linalg import dot, largest, norm
from jaxopt_suite.layers._dual import Dual, Tolerance

_FIRST_PENALTY = 30.0
_GROWTH = 10.0
_BISECTIONS = 30


class NewtonState(NamedTuple):
    """The point, and the multipliers and penalty of the present subproblem."""

    x: Array
    mu: Array
    penalty: Array


def start(root: Array, mu: Array) -> NewtonState:
    """Returns the state that goes on from some multipliers."""
    return NewtonState(-dot(mu, root), mu, jnp.asarray(_FIRST_PENALTY, mu.dtype))


def step(
    dual: Dual, root: Array, spectrum: Array, state: NewtonState
) -> tuple[NewtonState, Array]:
    """Takes one Newton step. Returns the state, and an estimate of the multipliers."""
    x, mu, penalty = state
    eps = float(jnp.finfo(x.dtype).eps)

    def outside(w: Array) -> Array:
        return w - dual.project(w)

    w = dual.g + dot(root, x) + mu / penalty
    beyond, outside_jvp = jax.linearize(outside, w)
    # An identity, but for the rounding that it removes along a cone's or a ball's
    # surface, which the penalty would magnify and no step would make up for.
    beyond = outside_jvp(beyond)
    active = jax.vmap(outside_jvp)(root.T)
    hessian = jnp.eye(len(x), dtype=x.dtype) + penalty * dot(active, root)
    factor = jax.scipy.linalg.cho_factor(hessian, lower=True)
    move = -jax.scipy.linalg.cho_solve(factor, x + penalty * dot(beyond, root))
    along = dot(root, move)
    # Taken from the linear model, the estimate has no rounding that grows with penalty.
    predicted = beyond + dot(move, active)
    estimate = penalty * predicted

    def bisect(_: int, ends: tuple[Array, Array]) -> tuple[Array, Array]:
        t = (ends[0] + ends[1]) / 2
        slope = dot(x + t * move, move) + penalty * dot(outside(w + t * along), along)
        return jnp.where(slope > 0, ends[0], t), jnp.where(slope > 0, t, ends[1])

    ends = vary_like((jnp.zeros((), x.dtype), jnp.ones((), x.dtype)), w)
    length = lax.fori_loop(0, _BISECTIONS, bisect, ends)[1]

    error = largest(outside(w + along) - predicted)
    change = largest(predicted - mu / penalty)
    noise = 8 * eps * jnp.maximum(largest(w), largest(dual.g))
    settled = error <= noise + change / (2 * jnp.sqrt(penalty))
    # Beyond this the identity in the Hessian is lost to rounding.
    most = jnp.minimum(0.2 / (eps * jnp.maximum(spectrum[0], 1)), 1e11)
    broken = ~jnp.isfinite(move).all()
    grown = jnp.where(settled, jnp.minimum(_GROWTH * penalty, most), penalty)
    following = NewtonState(
        jnp.where(broken, x, x + jnp.where(settled, 1, length) * move),
        jnp.where(settled, estimate, mu),
        jnp.where(broken, penalty / _GROWTH, grown),
    )
    return following, estimate


def proves_empty(
    dual: Dual, root: Array, tolerance: Tolerance, x: Array, mu: Array
) -> Array:
    """Whether the rows at x are outside the pieces, and can come no closer.

    With d = z - P(z), no feasible point lies within |d|^2 / |Z' d| of x. So a gap d
    above the tolerance, with Z' d = 0, is a certificate. Where rounding hides whether
    Z' d is zero or the set a thin wedge, the multipliers must have diverged as well.
    """
    z = dual.g + dot(root, x)
    gap = z - dual.project(z)
    eps = float(jnp.finfo(z.dtype).eps)
    noise = 4 * eps * norm(jnp.where(gap != 0, abs(z) + abs(dual.g), 0))
    flat = eps**0.6
    diverged = norm(x) <= flat * norm(mu)
    allowed = flat * norm(gap) + jnp.where(diverged, noise, 0)
    return (norm(dot(gap, root)) <= allowed) & (largest(gap) > tolerance.limit(z))
