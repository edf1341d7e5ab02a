"""Equilibrates the matrices of a QP. All scales are powers of two.

Ruiz's method is cheap, and enough for the active-set method, which no scaling changes.
But its result depends on the units that the problem came in. So the other engines and
the derivative first undo those by geometric scaling, and treat each block of variables
that shares no row and no entry of P with the rest as a problem of its own.
"""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from jaxopt_suite._core import while_loop
from jaxopt_suite._numerics import largest
from jaxopt_suite.qp._arrays import power_of_two
from jaxopt_suite.qp._forms import Form
from jaxopt_suite.qp._precision import precision_of

_PASSES = 10
# Entries such as cos(pi / 2) would drag a geometric mean down by many decades. They
# are under the first share of both their row and their column, or the second of one.
_NOISE, _ROUNDOFF = 1e-6, 1e-13


class Scaling(NamedTuple):
    """Equilibrates the matrices as `cost D P D` and `E C D`."""

    cost: Array  # one number, or for each variable that of its block
    variables: Array  # D
    rows: Array  # E, for the stored rows
    curved: Array  # whether P is not zero; as `cost`
    finite: Array  # whether the matrices are

    def of_all_rows(self, box: bool) -> Array:
        """E, extended so that the identity stays one."""
        return jnp.concatenate([self.rows, 1 / self.variables]) if box else self.rows


class Blocks(NamedTuple):
    """A label for each variable and each row. Rows without an entry have n."""

    variables: Array
    rows: Array

    def largest(self, of_variables: Array | float, of_rows: Array | float) -> Array:
        """Returns, by label, the largest of some numbers that are not negative."""
        labels = jnp.concatenate(self)
        values = jnp.concatenate(
            [
                jnp.broadcast_to(of_variables, self.variables.shape),
                jnp.broadcast_to(of_rows, self.rows.shape),
            ]
        )
        found = jax.ops.segment_max(values, labels, len(self.variables) + 1)
        return jnp.maximum(found, 0)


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
    first = _inverse_or_one(largest(form.diagonal()))
    ones = jnp.ones(form.size, first.dtype)
    rows = jnp.ones_like(form.stored_rows(ones))
    squares = form.scaled(first, ones, rows).map_entries(jnp.square)
    limit = precision_of(first).scale_limit

    def sweep(last: _Ruiz) -> _Ruiz:
        proposal = last.proposal
        of_rows = squares.stored_rows(proposal)
        of_p = proposal * squares.hessian(proposal)
        rows, size = _inverse_or_one(of_rows), of_p.max()
        of_c = proposal * squares.stored_columns(rows)
        # P weighs as much as the largest column. With less, a variable in few rows
        # could never catch up, and its scale would grow until it hid the others' costs.
        norms = of_p * (_inverse_or_one(size) * of_c.max(initial=1)) + of_c
        ratio = jnp.where(norms > _ROUNDOFF**2 * norms.mean(), norms / norms.mean(), 1)
        following = jnp.clip(proposal / jnp.sqrt(ratio), limit**-2, limit**2)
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


def find_blocks(form: Form) -> Blocks:
    """Labels the connected components, each by its first variable."""

    def spread(carry: tuple[Blocks, Array]) -> tuple[Blocks, Array]:
        last = carry[0].variables
        rows, variables = form.least_neighbours(last)
        # Each label also passes on what its variables have found, which saves passes.
        variables = variables.at[last].min(variables)
        return Blocks(variables[variables], rows), (variables != last).any()

    labels = jnp.arange(form.size, dtype=jnp.int32)
    first = Blocks(labels, form.least_neighbours(labels)[0]), jnp.bool_(True)
    variables, rows = while_loop(lambda carry: carry[1], spread, first)[0]
    return Blocks(variables, jnp.concatenate([rows, variables]) if form.box else rows)


def _without_noise(form: Form) -> Form:
    """Returns the magnitudes, with 0 for those that look like rounding noise."""
    form = form.map_entries(abs)
    ones = jnp.ones_like(form.diagonal())
    of_p, of_c = form.hessian(ones), form.stored_rows(ones)
    columns = _inverse_or_one(of_p + form.stored_columns(jnp.ones_like(of_c)))
    in_row = form.scaled(_inverse_or_one(of_p), ones, _inverse_or_one(of_c))
    in_column = form.scaled(1 / columns, columns, jnp.ones_like(of_c))

    def keep(entries: Array, a: Array, b: Array) -> Array:
        if not eqx.is_inexact_array(entries):
            return entries
        return jnp.where((jnp.maximum(a, b) > _NOISE) & (a > _ROUNDOFF), entries, 0)

    return jax.tree.map(keep, form, in_row, in_column)


def _geometric(form: Form) -> tuple[Array, Array]:
    """Curtis and Reid's least squares on the logarithms, over the rows of P and C."""
    form = _without_noise(form)
    pattern = form.map_entries(lambda a: (a != 0).astype(a.dtype))
    logs = form.map_entries(lambda a: jnp.log2(jnp.where(a != 0, abs(a), 1)))
    ones = jnp.ones_like(form.diagonal())
    p_counts, p_sums = pattern.hessian(ones), logs.hessian(ones)
    c_counts, c_sums = pattern.stored_rows(ones), logs.stored_rows(ones)
    counts = p_counts + pattern.stored_columns(jnp.ones_like(c_sums))
    sums = p_sums + logs.stored_columns(jnp.ones_like(c_sums))

    def sweep(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        of_p = -(p_sums + pattern.hessian(carry[0])) / jnp.maximum(p_counts, 1)
        of_c = -(c_sums + pattern.stored_rows(carry[0])) / jnp.maximum(c_counts, 1)
        total = sums + pattern.hessian(of_p) + pattern.stored_columns(of_c)
        variables = -total / jnp.maximum(counts, 1)
        return variables, of_c, (abs(variables - carry[0]) > 0.1).any()

    first = 0 * sums, c_sums, jnp.bool_(True)
    variables, rows, _ = while_loop(lambda c: c[2], sweep, first, max_steps=_PASSES)
    return power_of_two(jnp.exp2(variables)), power_of_two(jnp.exp2(rows))


def is_one_even_block(scaled: Form, scaling: Scaling) -> Array:
    """Whether `equilibrate` has left `equilibrate_blocks` nothing to gain."""
    ones = jnp.ones_like(scaling.variables)
    linked = scaled.hessian(jnp.zeros_like(ones).at[0].set(1)) != 0
    norms = scaled.map_entries(jnp.square).stored_columns(jnp.ones_like(scaling.rows))
    return (linked & (scaling.variables == 1) & (100 * norms >= largest(norms))).all()


def equilibrate_blocks(form: Form) -> tuple[Scaling, Blocks]:
    """A scaling that does not depend on the units that the problem came in."""
    blocks = find_blocks(form)

    def curvature(variables: Array) -> Array:
        diagonal = abs(form.diagonal()) * variables * variables
        return blocks.largest(diagonal, 0.0)[blocks.variables]

    variables, rows = _geometric(form)
    cost = power_of_two(_inverse_or_one(curvature(variables)))
    ruiz = equilibrate(form.scaled(cost, variables, rows))
    variables, rows = variables * ruiz.variables, rows * ruiz.rows
    size = curvature(variables)
    cost = power_of_two(_inverse_or_one(size))
    return Scaling(cost, variables, rows, size > 0, ruiz.finite), blocks
