"""The one problem that all methods solve, and its scaling.

    minimize  x'Px / 2 + q'x + sum_i penalty_i distance(C_i x, [lower_i, upper_i])

An infinite penalty makes a row hard. Scaling has two parts: one depends on the matrices
alone, so `factor_qp` can keep it, and the other is two numbers, for the whole problem
or for each block, that bring x and the multipliers near 1. All are powers of two.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxopt_suite._core import only_if
from jaxopt_suite._numerics import (
    cholesky,
    cholesky_solve,
    finite_or_zero,
    largest,
    matmul,
)
from jaxopt_suite.qp._constants import TUNING, precision_of
from jaxopt_suite.qp._forms import Block, Dense, Form, make_form
from jaxopt_suite.qp._scaling import (
    Scaling,
    equilibrate,
    equilibrate_blocks,
    is_one_even_block,
    power_of_two,
)

_GOLDEN_RATIO = 0.6180339887498949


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

    @property
    def matrices(self) -> tuple[Block, Block, Block]:
        """P, A and G."""
        return self.P, self.A, self.G

    def form(self) -> Form:
        """Returns the matrices to solve with."""
        return make_form(*self.matrices, box=self.box)

    def operator(self) -> Form:
        """Returns the matrices to multiply by, without a copy."""
        return Form(self.box, self.P, (self.A, self.G))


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
    x_cost: Array  # the objective's unit: one number, or that of each variable's block
    row_cost: Array  # the same for the rows
    relative_penalty: Array  # of each hard row, once they are relaxed
    rtol: Array
    atol: Array
    floor: Array  # the fraction of the largest unknown under which terms count as 0
    exact: Array  # whether those are the default ones, so that a solution is polished

    @property
    def y_unit(self) -> Array:
        """The unit of the multipliers."""
        return self.row_cost / self.row_unit

    def gradient(self, x: Array, y: Array) -> Array:
        """Returns that of the Lagrangian, which is the dual residual."""
        return self.form.hvp(x) + self.q + self.form.vjp(y)


def _is_regular(diagonal: Array, factor: Array) -> Array:
    """Pivots can hide a singular P, which two steps of inverse iteration reveal."""
    counts = np.arange(1, len(diagonal) + 1)
    probe = jnp.asarray(counts**2 * _GOLDEN_RATIO % 1 - 0.45, diagonal.dtype)
    once = cholesky_solve(factor, probe * jnp.sqrt(diagonal))
    twice = cholesky_solve(factor, diagonal * once)
    eigenvalue = jnp.sqrt(matmul(diagonal, once**2) / matmul(diagonal, twice**2))
    return eigenvalue > precision_of(factor).pivot / 4


def factorize(form: Form, *, gram: bool, tall: bool = False) -> Factors:
    """Scales and tests the matrices; with `gram`, also for the active-set method.

    A `tall` problem has too many rows for W'W itself.
    """
    scaling = equilibrate(form)
    form = scaling.apply(form)
    if not isinstance(form, Dense):
        convex = form.is_convex()
        return Factors(scaling, convex, jnp.zeros_like(convex))
    lower = cholesky(form.P)
    diagonal = form.P.diagonal()
    pivots = lower.diagonal() ** 2 / diagonal
    least = jnp.where(jnp.isfinite(pivots), pivots, 0).min()

    def inspect() -> tuple[Array, Array]:
        definite = (least > precision_of(lower).pivot) & _is_regular(diagonal, lower)
        return definite, only_if(~definite, lambda: form.is_convex(), definite)

    safe = least > TUNING.safe_pivot * jnp.finfo(lower.dtype).eps
    definite, convex = only_if(~safe, inspect, (safe, safe))
    if not gram:
        return Factors(scaling, convex, definite)
    whitened = form.whiten(lower)
    square = None if tall else matmul(whitened.T, whitened)
    return Factors(scaling, convex, definite, lower, whitened, square)


class _Whole:
    """Stands in for `Blocks` where the problem is scaled as one."""

    variables = rows = ()

    def largest(self, of_variables: Any, of_rows: Any) -> Array:
        """Returns the largest entry of whichever is an array."""
        values = of_rows if isinstance(of_rows, Array) else of_variables
        return largest(values) if values.ndim else values


def _scaled(
    data: Data, form: Form, scaling: Scaling, blocks: Any, **fields: Array
) -> Problem:
    rows = scaling.of_all_rows(form.box)
    lower, upper = rows * data.lower, rows * data.upper
    q = scaling.cost * scaling.variables * data.q
    of_x, of_rows = blocks.variables, blocks.rows

    def or_one(size: Array) -> Array:
        return jnp.where(size > 0, size, 1)

    # x is at least as large as the bounds demand. Beyond that it follows q, as far as
    # the bounds allow; but bounds may be inactive, so only the nearest raises it.
    demanded = blocks.largest(0.0, abs(jnp.clip(0, lower, upper)))
    bounds = abs(finite_or_zero(jnp.stack([lower, upper])))
    farthest = blocks.largest(0.0, bounds.max(0))
    nearest = 1 / blocks.largest(0.0, jnp.where(bounds > 0, 1 / bounds, 0).max(0))
    unbounded = blocks.largest(jnp.where(form.diagonal() > 0, abs(q), 0), 0.0)
    limit = jnp.where(
        farthest > 0, jnp.clip(1, nearest, farthest), jnp.maximum(unbounded, 1)
    )
    slope, cost = blocks.largest(abs(q), 0.0), or_one(blocks.largest(scaling.cost, 0.0))
    curved = blocks.largest(scaling.curved.astype(q.dtype), 0.0)
    guess = jnp.where(curved > 0, jnp.minimum(slope, limit), limit)
    length = power_of_two(or_one(jnp.maximum(demanded, guess)))
    gradient = power_of_two(or_one(jnp.maximum(slope, curved * length)))
    curvature, cost_unit = curved * length / gradient, length * (gradient / cost)

    # The hard rows of a block all get one penalty in the user's units.
    row_unit = length[of_rows] / rows
    hard = jnp.isinf(data.penalty) & (jnp.isfinite(lower) | jnp.isfinite(upper))
    most, least = (
        jnp.sqrt(blocks.largest(0.0, jnp.where(hard, a, 0)))
        for a in (row_unit, 1 / row_unit)
    )
    return Problem(
        form=form.scaled(
            scaling.cost * curvature[of_x], scaling.variables, scaling.rows
        ),
        q=q / gradient[of_x],
        lower=lower / length[of_rows],
        upper=upper / length[of_rows],
        penalty=data.penalty * (row_unit / cost_unit[of_rows]),
        curvature=curvature.max(),
        x_unit=length[of_x] * scaling.variables,
        row_unit=row_unit,
        x_cost=cost_unit[of_x],
        row_cost=cost_unit[of_rows],
        relative_penalty=row_unit / power_of_two(or_one(most) / or_one(least))[of_rows],
        **fields,
    )


def scale(
    data: Data,
    form: Form,
    factors: Factors,
    rtol: Array,
    atol: Array,
    exact: bool = False,
) -> Problem:
    """Returns the problem in the scaling of its factors."""
    fields = {"definite": factors.definite, "exact": jnp.bool_(exact)}
    fields |= {"rtol": rtol, "atol": atol, "floor": jnp.zeros_like(rtol)}
    return _scaled(data, form, factors.scaling, _Whole(), **fields)


def scale_blocks(data: Data, form: Form, factors: Factors, plain: Problem) -> Problem:
    """Returns the same problem with each of its independent blocks at unit size."""
    fields = {k: getattr(plain, k) for k in ("definite", "exact", "rtol", "atol")}
    fields["floor"] = jnp.minimum(plain.rtol, TUNING.floor)
    if not form.direct:  # a sparse P is never one dense block
        return _scaled(data, form, *equilibrate_blocks(form), **fields)
    plain = plain._replace(
        floor=fields["floor"],
        x_cost=jnp.broadcast_to(plain.x_cost, plain.q.shape),
        row_cost=jnp.broadcast_to(plain.row_cost, plain.lower.shape),
    )
    return only_if(
        ~is_one_even_block(plain.form, factors.scaling),
        lambda: _scaled(data, form, *equilibrate_blocks(form), **fields),
        plain,
    )


def relaxed(problem: Problem, weight: Array) -> Problem:
    """Gives the hard rows a penalty, unless the weight is inf."""
    hard = jnp.isinf(problem.penalty)
    return problem._replace(
        penalty=jnp.where(hard, weight * problem.relative_penalty, problem.penalty)
    )
