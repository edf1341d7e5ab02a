"""The one problem that all engines solve, and its scaling.

    minimize  x'Px / 2 + q'x + sum_i penalty_i distance(C_i x, [lower_i, upper_i])

An infinite penalty makes a row hard. Scaling has two parts: one depends on the matrices
alone, so `factor_qp` can keep it, and the other is two numbers that bring x and the
multipliers near 1. All scales are powers of two.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxopt_suite._core import while_loop
from jaxopt_suite._numerics import largest, matmul
from jaxopt_suite.qp._arrays import finite_or_zero, power_of_two
from jaxopt_suite.qp._forms import Block, Dense, Form, cholesky
from jaxopt_suite.qp._precision import precision_of

_PASSES = 10


class Data(NamedTuple):
    """A problem in the user's units, with `lower <= upper`."""

    P: Block
    A: Block
    G: Block
    q: Array
    lower: Array
    upper: Array
    penalty: Array

    @property
    def box(self) -> bool:
        """Whether the rows end with bounds on the variables."""
        return self.lower.shape[-1] > self.A.shape[-2] + self.G.shape[-2]


class Scaling(NamedTuple):
    """Equilibrates the matrices as `cost D P D` and `E C D`."""

    cost: Array
    variables: Array  # D
    rows: Array  # E, for the stored rows
    curved: Array  # whether P is not zero
    finite: Array  # whether the matrices are

    def of_all_rows(self, box: bool) -> Array:
        """E, extended so that the identity stays one."""
        return jnp.concatenate([self.rows, 1 / self.variables]) if box else self.rows


class Factors(NamedTuple):
    """All that depends on the matrices alone. The last three are for dense forms."""

    scaling: Scaling
    convex: Array
    definite: Array
    cholesky: Array | None = None  # L, of the equilibrated P
    whitened: Array | None = None  # W = inverse(L) C'
    gram: Array | None = None  # W'W


class Problem(NamedTuple):
    """A scaled problem. A quantity times its unit is in the user's units."""

    form: Form
    q: Array
    lower: Array
    upper: Array
    penalty: Array
    curvature: Array  # the size of P, or 0
    definite: Array
    x_unit: Array
    row_unit: Array
    cost_unit: Array
    rtol: Array
    atol: Array


class _Ruiz(NamedTuple):
    """One pass of `equilibrate`, in the squares of all scales and norms."""

    variables: Array
    rows: Array
    size: Array  # of P
    total: Array  # finite if the matrices are
    proposal: Array  # the next pass's `variables`
    uneven: Array


def _inverse_or_one(x: Array) -> Array:
    return jnp.where(x > 0, 1 / x, 1)


def equilibrate(form: Form) -> Scaling:
    """Ruiz's method in the 2-norm: rows of norm 1, and columns of about equal norm."""
    first = _inverse_or_one(form.largest_curvature())
    ones = jnp.ones(form.size, first.dtype)
    rows = jnp.ones_like(form.stored_rows(ones))
    squares = form.scaled(first, ones, rows).map_entries(jnp.square)
    reach = precision_of(first).reach

    def sweep(last: _Ruiz) -> _Ruiz:
        proposal = last.proposal
        of_rows = squares.stored_rows(proposal)
        of_p = proposal * squares.hessian(proposal)
        rows, size = _inverse_or_one(of_rows), of_p.max()
        of_c = proposal * squares.stored_columns(rows)
        # P weighs as much as the largest column. With less, a variable in few rows
        # could never catch up, and its scale would grow until it hid the others' costs.
        norms = of_p * (_inverse_or_one(size) * of_c.max(initial=1)) + of_c
        ratio = jnp.where(norms > 0, norms / norms.mean(), 1)
        following = jnp.clip(proposal / jnp.sqrt(ratio), reach**-2, reach**2)
        uneven = ((ratio > 4) | (ratio < 1 / 4)).any()
        total = of_p.sum() + of_rows.sum()
        return _Ruiz(proposal, rows, size, total, following, uneven)

    variables, rows, size, total, *_ = while_loop(
        lambda last: last.uneven,
        sweep,
        _Ruiz(ones, rows, first, first, ones, jnp.bool_(True)),
        max_steps=_PASSES,
    )
    return Scaling(
        power_of_two(first * jnp.sqrt(_inverse_or_one(size))),
        power_of_two(jnp.sqrt(variables)),
        power_of_two(jnp.sqrt(rows)),
        size > 0,
        jnp.isfinite(total),
    )


def factorize(form: Form, *, gram: bool) -> Factors:
    """Scales and tests the matrices; with `gram`, also for the active-set method."""
    scaling = equilibrate(form)
    form = form.scaled(*scaling[:3])
    if not isinstance(form, Dense):
        convex = form.is_convex()
        return Factors(scaling, convex, jnp.zeros_like(convex))
    lower = cholesky(form.P)
    least = precision_of(lower).pivot * form.P.diagonal()
    definite = (lower.diagonal() ** 2 > least).all()
    # A loop of at most one pass: a definite P needs no second factorization.
    convex, _ = while_loop(
        lambda carry: ~carry[1],
        lambda _: (form.is_convex(), jnp.bool_(True)),
        (definite, definite),
    )
    if not gram:
        return Factors(scaling, convex, definite)
    whitened = form.whiten(lower)
    return Factors(
        scaling, convex, definite, lower, whitened, matmul(whitened.T, whitened)
    )


def scale(
    data: Data, form: Form, factors: Factors, rtol: Array, atol: Array
) -> Problem:
    """Returns the scaled problem."""
    scaling = factors.scaling
    rows = scaling.of_all_rows(form.box)
    lower, upper = rows * data.lower, rows * data.upper
    q = scaling.cost * scaling.variables * data.q

    # x is at least as large as the bounds demand. Beyond that it follows q, as far as
    # the bounds allow; but bounds may be idle, so they never raise the guess.
    demanded = largest(jnp.clip(0, lower, upper))
    allowed = largest(
        jnp.maximum(abs(finite_or_zero(lower)), abs(finite_or_zero(upper)))
    )
    pull = largest(q)
    guess = jnp.minimum(
        jnp.where(scaling.curved, pull, 1), jnp.where(allowed > 0, allowed, 1)
    )
    length = jnp.maximum(demanded, jnp.minimum(guess, 1))
    length = power_of_two(jnp.where(length > 0, length, 1))
    force = jnp.maximum(pull, scaling.curved * length)
    force = power_of_two(jnp.where(force > 0, force, 1))

    curvature = scaling.curved * length / force
    row_unit, cost_unit = length / rows, length * (force / scaling.cost)
    return Problem(
        form.scaled(scaling.cost * curvature, scaling.variables, scaling.rows),
        q / force,
        lower / length,
        upper / length,
        data.penalty * (row_unit / cost_unit),
        curvature,
        factors.definite,
        length * scaling.variables,
        row_unit,
        cost_unit,
        rtol,
        atol,
    )
