"""Douglas-Rachford splitting, in the reduced and in the lifted form."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxopt_suite._numerics.host_linalg import apply, dot
from jaxopt_suite.layers._dual import Dual
from jaxopt_suite.layers._factors import Factors

_REDUCED_RELAXATION = 1.8
_LIFTED_RELAXATION = 1.7


class Splitting(NamedTuple):
    """A first state, and a step that gives the next one with its estimates mu and z."""

    start: Array
    step_fn: Callable[[Array], tuple[Array, Array, Array]]


def reduced(dual: Dual, factors: Factors, rho: Array, mu: Array, z: Array) -> Splitting:
    """Iterates on the rows alone: one product with a matrix of their number a step."""

    def smooth(v: Array) -> Array:
        if factors.smoother is not None:
            return dot(v, factors.smoother)
        return apply(factors.root, dot(v, factors.root) / (factors.spectrum + 1 / rho))

    def step(v: Array) -> tuple[Array, Array, Array]:
        nearest = dual.clip(v)
        reflected = 2 * nearest - v
        z = dual.g - smooth(dual.g - reflected)
        return v + _REDUCED_RELAXATION * (z - nearest), rho * (z - reflected), z

    return Splitting(dual.clip(z + mu) + mu / rho, step)


def lifted(dual: Dual, factors: Factors, rho: Array, mu: Array, z: Array) -> Splitting:
    """Iterates on the variables and a copy of each row, as the paper does.

    Its sigma is 1 / (2 rho). The variables are taken from y0, which is the paper's
    iteration with y0 as the raw point, and has the same solution.
    """
    assert factors.lifting is not None
    scale, projector = factors.lifting
    n = factors.rows.shape[1]
    of_variables, of_rows = scale[:n], scale[n:]
    anchor = jnp.concatenate([jnp.zeros(n, z.dtype), dual.g]) / scale

    def step(s: Array) -> tuple[Array, Array, Array]:
        affine = anchor + dot(s - anchor, projector)
        reflected = 2 * affine - s
        variables = reflected[:n] / (1 + of_variables**2 / rho)
        rows = dual.clip(of_rows * reflected[n:]) / of_rows
        mu = rho * (reflected[n:] - rows) / of_rows
        moved = jnp.concatenate([variables, rows]) - affine
        return s + _LIFTED_RELAXATION * moved, mu, dual.g - dual.pull(mu)

    shift = -dot(mu, factors.rows)
    point, slope = jnp.concatenate([shift, z]), jnp.concatenate([shift, mu])
    return Splitting(point / scale - scale * slope / rho, step)
