"""Equilibrates the matrices of a QP. All scales are powers of two.

Ruiz's method is cheap, and enough for the active-set method, which no scaling changes.
But its result depends on the units that the problem came in. So the other methods and
the derivative first undo those by geometric scaling, and treat each block of variables
that shares no row and no entry of P with the rest as a problem of its own.
"""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxopt_suite._core import do_while
from jaxopt_suite._numerics import largest
from jaxopt_suite._numerics.host_linalg import inverse_or_one
from jaxopt_suite.qp._constants import TUNING, precision_of
from jaxopt_suite.qp._forms import Form, Pair


def power_of_two(x: Array) -> Array:
    """The nearest power of two: scaling by it rounds nothing."""
    info = jnp.finfo(x.dtype)
    bits = lax.bitcast_convert_type(x * 2**0.5, jnp.dtype(f"int{info.bits}"))
    return lax.bitcast_convert_type(bits >> info.nmant << info.nmant, x.dtype)


class Scaling(NamedTuple):
    """Equilibrates the matrices as `cost D P D` and `E C D`."""

    cost: Array  # one number, or for each variable that of its block
    variables: Array  # D
    rows: Array  # E, for the stored rows
    curved: Array  # whether P is not zero; as `cost`
    finite: Array  # whether the matrices are

    def apply(self, form: Form) -> Form:
        """Returns the scaled matrices."""
        return form.scaled(self.cost, self.variables, self.rows)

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


def equilibrate(form: Form) -> Scaling:
    """Ruiz's method in the 2-norm: rows of norm 1, and columns of about equal norm."""
    first = inverse_or_one(largest(form.diagonal()))
    ones = jnp.ones(form.size, first.dtype)
    rows = jnp.ones_like(form.stored_jvp(ones))
    squares = form.scaled(first, ones, rows).map_entries(jnp.square)
    limit = precision_of(first).scale_limit

    def sweep(last: _Ruiz) -> tuple[_Ruiz, Array]:
        proposal = last.proposal
        of_rows = squares.stored_jvp(proposal)
        of_p = proposal * squares.hvp(proposal)
        rows, size = inverse_or_one(of_rows), of_p.max()
        of_c = proposal * squares.stored_vjp(rows)
        # P weighs as much as the largest column. With less, a variable in few rows
        # could never catch up, and its scale would grow until it hid the others' costs.
        norms = of_p * (inverse_or_one(size) * of_c.max(initial=1)) + of_c
        ratio = jnp.where(
            norms > TUNING.roundoff**2 * norms.mean(), norms / norms.mean(), 1
        )
        following = jnp.clip(proposal / jnp.sqrt(ratio), limit**-2, limit**2)
        uneven = ((ratio > 4) | (ratio < 1 / 4)).any()
        total = of_p.sum() + of_rows.sum()
        return _Ruiz(proposal, rows, size, total, following), uneven

    blank = _Ruiz(ones, rows, first, first, ones)
    variables, rows, size, total, _ = do_while(
        sweep, blank, max_steps=TUNING.scaling_passes
    )
    return Scaling(
        power_of_two(first * jnp.sqrt(inverse_or_one(size))),
        power_of_two(jnp.sqrt(variables)),
        power_of_two(jnp.sqrt(rows)),
        size > 0,
        jnp.isfinite(total),
    )


def find_blocks(form: Form) -> Blocks:
    """Labels the connected components, each by its first variable."""

    def spread(last: Blocks) -> tuple[Blocks, Array]:
        variables, rows = form.least_neighbours(last.variables)
        # Each label also passes on what its variables have found, which saves passes.
        variables = variables.at[last.variables].min(variables)
        return Blocks(variables[variables], rows), (variables != last.variables).any()

    labels = jnp.arange(form.size, dtype=jnp.int32)
    variables, rows = do_while(spread, Blocks(labels, form.least_neighbours(labels).y))
    return Blocks(variables, jnp.concatenate([rows, variables]) if form.box else rows)


def _without_noise(form: Form) -> Form:
    """Returns the magnitudes, with 0 for those that look like rounding noise."""
    form = form.map_entries(abs)
    ones = jnp.ones_like(form.diagonal())
    of_p, of_c = form.hvp(ones), form.stored_jvp(ones)
    columns = inverse_or_one(of_p + form.stored_vjp(jnp.ones_like(of_c)))
    in_row = form.scaled(inverse_or_one(of_p), ones, inverse_or_one(of_c))
    in_column = form.scaled(1 / columns, columns, jnp.ones_like(of_c))

    def keep(entries: Array, a: Array, b: Array) -> Array:
        if not eqx.is_inexact_array(entries):
            return entries
        return jnp.where(
            (jnp.maximum(a, b) > TUNING.noise) & (a > TUNING.roundoff), entries, 0
        )

    return jax.tree.map(keep, form, in_row, in_column)


def _geometric(form: Form) -> tuple[Array, Array]:
    """Curtis and Reid's least squares on the logarithms, over the rows of P and C."""
    form = _without_noise(form)
    pattern = form.map_entries(lambda a: (a != 0).astype(a.dtype))
    logs = form.map_entries(lambda a: jnp.log2(jnp.where(a != 0, abs(a), 1)))
    ones = jnp.ones_like(form.diagonal())
    p_counts, p_sums = pattern.hvp(ones), logs.hvp(ones)
    c_counts, c_sums = pattern.stored_jvp(ones), logs.stored_jvp(ones)
    # A row with one entry says nothing of its column, and would only slow the sweeps.
    links = (c_counts > 1).astype(ones.dtype)
    counts, sums = p_counts + pattern.stored_vjp(links), p_sums + logs.stored_vjp(links)

    def sweep(last: Pair) -> tuple[Pair, Array]:
        of_p = -(p_sums + pattern.hvp(last.x)) / jnp.maximum(p_counts, 1)
        of_c = -(c_sums + pattern.stored_jvp(last.x)) / jnp.maximum(c_counts, 1)
        total = sums + pattern.hvp(of_p) + pattern.stored_vjp(links * of_c)
        variables = -total / jnp.maximum(counts, 1)
        return Pair(variables, of_c), (abs(variables - last.x) > 0.1).any()

    first = Pair(0 * sums, c_sums)
    variables, rows = do_while(sweep, first, max_steps=TUNING.scaling_passes)
    return power_of_two(jnp.exp2(variables)), power_of_two(jnp.exp2(rows))


def is_one_even_block(scaled: Form, scaling: Scaling) -> Array:
    """Whether `equilibrate` has left `equilibrate_blocks` nothing to gain."""
    ones = jnp.ones_like(scaling.variables)
    linked = scaled.hvp(jnp.zeros_like(ones).at[0].set(1)) != 0
    norms = scaled.map_entries(jnp.square).stored_vjp(jnp.ones_like(scaling.rows))
    return (linked & (scaling.variables == 1) & (100 * norms >= largest(norms))).all()


def equilibrate_blocks(form: Form) -> tuple[Scaling, Blocks]:
    """A scaling that does not depend on the units that the problem came in."""
    blocks = find_blocks(form)

    def curvature(variables: Array) -> Array:
        diagonal = abs(form.diagonal()) * variables * variables
        return blocks.largest(diagonal, 0.0)[blocks.variables]

    variables, rows = _geometric(form)
    cost = power_of_two(inverse_or_one(curvature(variables)))
    ruiz = equilibrate(form.scaled(cost, variables, rows))
    variables, rows = variables * ruiz.variables, rows * ruiz.rows
    size = curvature(variables)
    cost = power_of_two(inverse_or_one(size))
    return Scaling(cost, variables, rows, size > 0, ruiz.finite), blocks
