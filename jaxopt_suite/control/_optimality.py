"""The stopping test of the SQP."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxopt_suite._numerics import largest
from jaxopt_suite.control._model import Model, Quadratic, violation

# An entry's own terms may all vanish, so they count as at least this share of the
# largest ones.
_LEAST_SHARE = 1e-3


class Point(NamedTuple):
    """A primal and dual point, and what the stopping test says of it."""

    x: Array
    y: Array
    value: Array
    rows: Array
    quadratic: Quadratic
    norms: Array  # of the rows of the Jacobian
    broken: Array  # each row's violation, or 0 within the tolerance
    held: Array  # the rows that rest on a bound
    force: Array  # the size of the terms of the Lagrangian's gradient
    stationarity: Array  # the relative error in the penalized problem
    entrywise: Array  # the same, with each entry relative to its own terms
    infeasibility: Array  # the relative violation
    residual: Array  # the KKT residual in the user's units, or NaN


class Scales(NamedTuple):
    """The tolerances, and the sizes that they refer to."""

    rtol: Array
    atol: Array
    unit: Array  # the size of the objective's derivatives at the start
    units: Array  # the same for each variable
    floor: Array  # a gradient that counts as zero


def row_norms(quadratic: Quadratic) -> Array:
    """The norm of each constraint's gradient."""
    ones = jnp.ones_like(quadratic.gradient)
    return jnp.sqrt(abs(quadratic.map_entries(jnp.square).rows(ones)))


def _shares(
    model: Model,
    scales: Scales,
    x: Array,
    terms: Array,
    sizes: Quadratic,
    held: Array,
    force: Array,
) -> tuple[Array, Array]:
    """Returns the share of `force` that each variable and each row is judged by.

    That is its own terms and a little of the largest, among which a variable held at a
    bound does not count. So a large cost hides no error in another variable.
    """
    eps, ones = jnp.finfo(x.dtype).eps, jnp.ones_like(x)
    rtol, widths = jnp.maximum(scales.rtol, eps**2), sizes.rows(ones)
    alone = sizes.map_entries(jnp.sign).rows(ones) == 1
    free = (sizes.columns((held & alone).astype(x.dtype)) == 0) & ~model.unused

    def with_share(own: Array, share: float = _LEAST_SHARE) -> Array:
        return own + share * largest(jnp.where(free, own, 0))

    noise = 4 * eps * sizes.curve(abs(x) + jnp.minimum(largest(x), 1))
    noise = with_share(noise, _LEAST_SHARE / 100) + eps**1.5 * with_share(scales.units)
    own = with_share(terms) + (scales.atol + noise) / rtol
    # If no free variable has a cost, all their terms vanish, and give no scale.
    costly = scales.units + sizes.gradient > 0
    scaled = costly | (free & costly).any()
    shares = jnp.where(scaled, jnp.clip(own / force, eps**3, 1), 1)
    return shares, jnp.where(widths > 0, widths / sizes.rows(1 / shares), 1)


def measure(
    model: Model,
    scales: Scales,
    x: Array,
    y: Array,
    evaluated: tuple[Array, Array],
    quadratic: Quadratic,
    penalty: Array,
) -> Point:
    """Each error is relative to its terms, after `atol` and what rounding leaves."""
    (value, rows), info = evaluated, jnp.finfo(x.dtype)
    sizes, norms = quadratic.map_entries(abs), row_norms(quadratic)
    rtol = jnp.maximum(scales.rtol, info.eps**2)
    noise = 4 * info.eps * largest(sizes.curve(abs(x))) + scales.floor
    pushes = jnp.where(model.unused, 0, sizes.columns(abs(y)))
    terms = jnp.maximum(sizes.gradient, pushes)
    force = largest(terms) + (scales.atol + noise) / rtol
    extent = norms + (scales.atol + 4 * info.eps * sizes.rows(abs(x))) / rtol
    extent += info.eps
    excess = violation(model, rows)
    broken = jnp.where(excess > rtol * extent, excess, 0)

    slope = quadratic.gradient + quadratic.columns(y)
    dual = largest(slope)
    slack = jnp.where(y > 0, model.upper - rows, rows - model.lower)
    slack = jnp.where((y == 0) | (model.lower == model.upper), 0, jnp.maximum(slack, 0))
    optimality = jnp.maximum(dual, largest(y * slack))
    # A broken row must push back with its whole price.
    pushing = jnp.where(rows > model.upper, y, -y)
    unpaid = jnp.where(model.soft, (penalty - pushing) * broken / force, jnp.inf)
    unpaid = jnp.minimum(unpaid, broken / extent)
    stiffness = largest(quadratic.hessian) + info.eps * scales.unit
    held = (abs(y) * norms**2 > stiffness * slack) | (model.lower == model.upper)
    finite = jnp.isfinite(value + stiffness + dual + norms.sum() + rows.sum())
    shares, row_shares = _shares(model, scales, x, terms, sizes, held, force)
    entrywise = jnp.maximum(largest(slope / shares), largest(y * slack / row_shares))
    return Point(
        x,
        y,
        value,
        rows,
        quadratic,
        norms,
        broken,
        held & (~model.soft | (abs(y) < 0.99 * penalty)),
        force,
        jnp.maximum(optimality / force, largest(unpaid)),
        jnp.maximum(entrywise / force, largest(unpaid)),
        largest(excess / extent),
        jnp.where(finite, jnp.maximum(optimality, largest(excess)), jnp.nan),
    )
