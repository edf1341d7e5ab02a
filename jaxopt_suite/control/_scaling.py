"""Estimates the units of a problem from its derivatives.

Each variable gets a typical length. Variables that constraints or second derivatives
connect form a block, and each block gets a cost: what the objective changes by over
such lengths. The SQP measures steps, penalties and errors by these, so it needs no
change of variables.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxopt_suite._core import repeat, while_loop
from jaxopt_suite.control._model import Model, Quadratic, violation

# An estimate replaces the scale in use, at first the user's own unit, only if they
# differ by more than this factor. The estimates scatter by less.
_HYSTERESIS = 30
_SWEEPS = 6  # in which lengths spread along the rows
# A row that changes this many times more than its tangent suggests tells of no length.
_CURVED = 1e4


class Scales(NamedTuple):
    """Each field has an entry for each variable, but `block` is pooled."""

    length: Array
    cost: Array
    block: Array  # the least index in each variable's block
    travel: Array  # how far the variable has moved of late
    anchor: Array  # the point at which these were estimated


def block_max(quadratic: Quadratic, block: Array, values: Array) -> Array:
    """Gives each variable the largest of its block's non-negative values."""
    same = block[:, None] == block
    return quadratic.unpool(jnp.where(same, quadratic.pool(values), 0).max(1))


def block_sum(quadratic: Quadratic, block: Array, values: Array) -> Array:
    """Gives each variable the sum of its block's values."""
    labels = quadratic.unpool(block)
    return jnp.zeros_like(values).at[labels].add(values)[labels]


def row_mean(quadratic: Quadratic, length: Array, values: Array) -> Array:
    """Gives each row the mean of its variables' values, and an empty one the most."""
    sizes = quadratic.map_entries(abs)
    total = sizes.rows(length)
    return jnp.where(total > 0, sizes.rows(length * values) / total, values.max())


def _blocks(matrix: Array) -> Array:
    """Labels the connected components of the columns, which rows connect."""
    linked, count = matrix > 0, matrix.shape[1]

    def spread(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        of_rows = jnp.where(linked, carry[0], count).min(1, keepdims=True)
        labels = jnp.minimum(carry[0], jnp.where(linked, of_rows, count).min(0))
        return labels, (labels < carry[0]).any()

    first = jnp.arange(count, dtype=jnp.int32), jnp.bool_(True)
    return while_loop(lambda carry: carry[1], spread, first)[0]


def _alike(a: Array, b: Array | float) -> Array:
    return (a < _HYSTERESIS * b) & (b < _HYSTERESIS * a)


def _settled(estimate: Array, in_use: Array) -> Array:
    return jnp.where(_alike(estimate, in_use), in_use, _known(estimate, in_use))


def _ratios(sizes: Array, matrix: Array) -> Array:
    """How far each variable moves to change each row by its size, or inf if unknown."""
    return jnp.where((matrix > 0) & (sizes > 0), sizes / matrix, jnp.inf)


def _known(values: Array, default: Array | float) -> Array:
    return jnp.where(jnp.isfinite(values) & (values > 0), values, default)


def estimate_scales(
    model: Model,
    x: Array,
    y: Array,
    rows: Array,
    quadratic: Quadratic,
    last: Scales | None,
) -> Scales:
    """Returns the scales at a point, given those in use.

    A large derivative proves that a length is short, but a small one may be an
    accident. So a length shrinks at once, and grows only as far as the rows or the
    steps so far bear out.
    """
    sizes, eps = quadratic.map_entries(abs), jnp.finfo(x.dtype).eps
    bounded = jnp.isfinite(model.lower) | jnp.isfinite(model.upper)
    hessian, jacobian = quadratic.pooled_matrices(bounded)
    identity = jnp.eye(len(hessian), dtype=x.dtype)
    block = _blocks(jnp.concatenate([hessian + identity, jacobian]))
    same = block[:, None] == block

    def pool(values: Array) -> Array:
        return quadratic.pool(jnp.where(model.unused, 0, values))

    travel = quadratic.variation(x)
    if last is not None:
        travel = jnp.maximum(travel, jnp.maximum(abs(x - last.anchor), last.travel / 8))
    moved, gradient, diagonal = pool(travel), pool(sizes.gradient), jnp.diag(hessian)
    terms = jnp.maximum(gradient, pool(sizes.columns(abs(y))))
    width = _known(pool(model.ub - model.lb), jnp.inf)
    room = jnp.where(quadratic.gradient > 0, x - model.lb, model.ub - x)
    newton = jnp.maximum(sizes.gradient, sizes.columns(abs(y))) / quadratic.unpool(
        diagonal
    )
    newton = pool(jnp.fmin(newton, jnp.where(sizes.gradient > 0, room, jnp.inf)))
    excess = violation(model, rows)
    excess *= excess > 8 * eps * sizes.rows(abs(x))  # rounding tells of no length
    excess = quadratic.pool_rows(excess)[:, None]
    gaps = jnp.stack([model.upper - rows, rows - model.lower])
    slack = quadratic.pool_rows(_known(gaps, 0).max(0))[:, None]
    binding = quadratic.pool_rows(model.lower == model.upper)[:, None] | (excess > 0)
    clearances = _ratios(slack, jacobian)

    def cost_of(length: Array) -> Array:
        own = length * jnp.maximum(gradient, (hessian * length).max(1) / 10)
        return jnp.where(same, own, 0).max(1)

    def refine(in_use: Array) -> Array:
        # Each variable suggests a cost: that of its Newton step, or of reaching a row.
        farthest = jnp.maximum(_known(clearances, 0).max(0, initial=0), moved)
        reach = jnp.where(diagonal > 0, newton, _known(farthest, in_use))
        norms = (jacobian * in_use).max(1, keepdims=True)
        needed = _known(excess / norms * (jacobian > 0), 0).max(0, initial=0) * in_use
        reach = jnp.maximum(jnp.maximum(reach, needed), jnp.sqrt(eps) * pool(abs(x)))
        spent, suggested = (
            r * jnp.maximum(terms, diagonal * r)
            for r in (moved, jnp.minimum(jnp.maximum(reach, moved), width))
        )
        least = jnp.where(same, _known(suggested, jnp.inf), jnp.inf).min(1)
        least = jnp.maximum(_known(least, 0), jnp.where(same, spent, 0).max(1))
        most = _known(jnp.where(same, suggested, 0).max(1), jnp.inf)
        cost = jnp.clip(10 * cost_of(in_use), least, most)
        longest = jnp.minimum(jnp.sqrt(cost / diagonal), cost / terms)
        longest = _known(longest, jnp.inf)

        def spread(length: Array) -> Array:
            """A variable moves about as far as it takes to offset a row's others."""
            effects = jacobian * _known(length, 0)
            top = jnp.arange(len(length)) == effects.argmax(1)[:, None]
            second = jnp.where(top, 0, effects).max(1, keepdims=True)
            others = jnp.where(top, second, effects.max(1, keepdims=True))
            offsets = _ratios(jnp.maximum(others, excess), binding * jacobian)
            offsets = offsets.min(0, initial=jnp.inf)
            borne_out = jnp.maximum(jnp.maximum(in_use, moved), offsets)
            filled = jnp.where(jnp.isinf(length), jnp.maximum(offsets, moved), length)
            return jnp.where(
                jnp.isinf(longest), filled, jnp.minimum(longest, borne_out)
            )

        length = repeat(_SWEEPS, spread, longest)
        nearest = _known(clearances.min(0, initial=jnp.inf), 0)
        length = jnp.minimum(
            _known(length, _known(jnp.maximum(nearest, moved), in_use)), width
        )
        return jnp.where(_alike(length, 1), 1, _settled(length, first))

    first = jnp.ones_like(terms) if last is None else quadratic.pool(last.length)
    length = repeat(2, refine, first)
    cost = quadratic.unpool(cost_of(length))
    if last is not None:
        cost = _settled(cost, last.cost)
    cost = _known(cost, _known(_known(cost, jnp.inf).min(), 1))
    return Scales(quadratic.unpool(length), cost, block, travel, x)


def first_scales(
    model: Model, x: Array, y: Array, rows: Array, quadratic: Quadratic
) -> Scales:
    """Returns the scales at the start, where no multipliers show the rows' curvature.

    Near a stationary point of a broken row, its violation over its gradient is a length
    far too long. So the lengths are tried, and found again without such rows.
    """
    met = jnp.clip(rows, model.lower, model.upper)
    uphill = jnp.sign(quadratic.columns(jnp.sign(rows - met)))

    def attempt(carry: tuple[Scales, Array, Array]) -> tuple[Scales, Array, Array]:
        ignored = carry[1]
        scales = estimate_scales(
            model, x, y, jnp.where(ignored, met, rows), quadratic, None
        )
        trial = jnp.clip(x - uphill * scales.length, model.lb, model.ub)
        expected = quadratic.map_entries(abs).rows(scales.length) + abs(rows - met)
        curved = abs(model.evaluate(trial)[1] - rows) > _CURVED * expected
        curved &= model.soft & (rows != met) & ~ignored
        return scales, ignored | curved, curved.any()

    blocks = jnp.zeros(quadratic.pool(x).shape, jnp.int32)
    first = Scales(x, x, blocks, x, x), jnp.zeros(rows.shape, bool), jnp.bool_(True)
    return while_loop(lambda carry: carry[2], attempt, first, max_steps=2)[0]
