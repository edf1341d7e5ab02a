"""Estimates the units of a problem from its derivatives.

Each variable gets a typical length. Variables that constraints or second derivatives
connect form a block, and each block gets a cost: what the objective changes by over
such lengths. The SQP measures steps, penalties and errors by these, so it needs no
change of variables.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxopt_suite._core import do_while, repeat
from jaxopt_suite.control._sqp._model import Iterate, Model, Quadratic

# An estimate replaces the scale in use, at first the user's own unit, only if they
# differ by more than this factor. The estimates scatter by less.
_HYSTERESIS = 30
_SWEEPS = 6  # in which lengths spread along the rows
# A row that changes this many times more than its tangent suggests tells of no length.
_CURVED = 1e4
_FORGETTING = 8  # the factor by which earlier travel counts less at each estimate


class Scales(NamedTuple):
    """Each field has an entry for each variable, but `block` is pooled."""

    length: Array
    cost: Array
    block: Array  # the least index in each variable's block
    travel: Array  # how far the variable has moved of late
    anchor: Array  # the point at which these were estimated


def block_max(quadratic: Quadratic, block: Array, values: Array) -> Array:
    """Returns for each variable the largest of its block's non-negative values."""
    same = block[:, None] == block
    return quadratic.unpool(jnp.where(same, quadratic.pool(values), 0).max(1))


def block_sum(quadratic: Quadratic, block: Array, values: Array) -> Array:
    """Returns for each variable the sum of its block's values."""
    labels = quadratic.unpool(block)
    return jnp.zeros_like(values).at[labels].add(values)[labels]


def row_mean(quadratic: Quadratic, length: Array, values: Array) -> Array:
    """Returns each row's mean of its variables' values, or the largest if none."""
    absolute = quadratic.absolute
    total = absolute.jvp(length)
    return jnp.where(total > 0, absolute.jvp(length * values) / total, values.max())


def row_norms(quadratic: Quadratic, length: Array) -> Array:
    """The norm of each constraint's gradient, in these lengths of the variables."""
    return jnp.sqrt(abs(quadratic.squared.jvp(length**2)))


def positive_or(values: Array, default: Array | float) -> Array:
    """Replaces all but the finite positive entries."""
    return jnp.where(jnp.isfinite(values) & (values > 0), values, default)


def _blocks(matrix: Array) -> Array:
    """Labels the connected components of the columns, which rows connect."""
    linked, count = matrix > 0, matrix.shape[1]

    def spread(last: Array) -> tuple[Array, Array]:
        of_rows = jnp.where(linked, last, count).min(1, keepdims=True)
        labels = jnp.minimum(last, jnp.where(linked, of_rows, count).min(0))
        return labels, (labels < last).any()

    return do_while(spread, jnp.arange(count, dtype=jnp.int32))


def _alike(a: Array, b: Array | float) -> Array:
    return (a < _HYSTERESIS * b) & (b < _HYSTERESIS * a)


def _settled(estimate: Array, in_use: Array) -> Array:
    return jnp.where(_alike(estimate, in_use), in_use, positive_or(estimate, in_use))


def _distances(changes: Array, matrix: Array) -> Array:
    """How far each variable moves to change each row by so much, or inf if unknown."""
    return jnp.where((matrix > 0) & (changes > 0), changes / matrix, jnp.inf)


class _Evidence(NamedTuple):
    """The pooled magnitudes from which the lengths follow."""

    hessian: Array
    jacobian: Array
    same: Array  # whether two variables are in one block
    x: Array
    gradient: Array
    terms: Array  # of the Lagrangian's gradient
    travel: Array
    width: Array  # between the variable's bounds
    newton: Array  # the length of the variable's own Newton step
    violation: Array  # a column, with an entry for each row
    binding: Array  # likewise: whether it is an equality or violated
    to_bounds: Array  # the `_distances` to each row's farther bound

    def cost(self, length: Array) -> Array:
        """The cost of each variable's block."""
        own = length * jnp.maximum(self.gradient, (self.hessian * length).max(1) / 10)
        return jnp.where(self.same, own, 0).max(1)


def _evidence(model: Model, at: Iterate, travel: Array) -> tuple[_Evidence, Array]:
    """Returns the evidence at a point, and the blocks."""
    x, quadratic, absolute = at.x, at.quadratic, at.quadratic.absolute
    bounded = jnp.isfinite(model.lower) | jnp.isfinite(model.upper)
    hessian, jacobian = quadratic.pooled_matrices(bounded)
    identity = jnp.eye(len(hessian), dtype=x.dtype)
    block = _blocks(jnp.concatenate([hessian + identity, jacobian]))

    def pool(values: Array) -> Array:
        return quadratic.pool(jnp.where(model.unused, 0, values))

    terms = jnp.maximum(absolute.gradient, absolute.vjp(abs(at.y)))
    downhill = jnp.where(quadratic.gradient > 0, x - model.lb, model.ub - x)
    downhill = jnp.where(absolute.gradient > 0, downhill, jnp.inf)
    violation = model.violation(at.c)
    violation *= violation > 8 * jnp.finfo(x.dtype).eps * absolute.jvp(abs(x))
    violation = quadratic.pool_rows(violation)[:, None]
    slack = positive_or(jnp.stack(model.slacks(at.c)), 0).max(0)
    evidence = _Evidence(
        hessian,
        jacobian,
        same=block[:, None] == block,
        x=pool(abs(x)),
        gradient=pool(absolute.gradient),
        terms=pool(terms),
        travel=pool(travel),
        width=positive_or(pool(model.ub - model.lb), jnp.inf),
        newton=pool(jnp.fmin(terms / quadratic.unpool(jnp.diag(hessian)), downhill)),
        violation=violation,
        binding=quadratic.pool_rows(model.equality)[:, None] | (violation > 0),
        to_bounds=_distances(quadratic.pool_rows(slack)[:, None], jacobian),
    )
    return evidence, block


def _longest(e: _Evidence, in_use: Array) -> Array:
    """The length over which each variable spends its block's cost, or inf.

    Each variable suggests a cost: that of its Newton step, or of reaching a row.
    """
    diagonal, eps = jnp.diag(e.hessian), jnp.finfo(in_use.dtype).eps
    farthest = jnp.maximum(positive_or(e.to_bounds, 0).max(0, initial=0), e.travel)
    step = jnp.where(diagonal > 0, e.newton, positive_or(farthest, in_use))
    norms = (e.jacobian * in_use).max(1, keepdims=True)
    needed = positive_or(e.violation / norms * (e.jacobian > 0), 0).max(0, initial=0)
    step = jnp.maximum(jnp.maximum(step, needed * in_use), jnp.sqrt(eps) * e.x)
    spent, suggested = (
        d * jnp.maximum(e.terms, diagonal * d)
        for d in (e.travel, jnp.minimum(jnp.maximum(step, e.travel), e.width))
    )
    least = jnp.where(e.same, positive_or(suggested, jnp.inf), jnp.inf).min(1)
    least = jnp.maximum(positive_or(least, 0), jnp.where(e.same, spent, 0).max(1))
    most = positive_or(jnp.where(e.same, suggested, 0).max(1), jnp.inf)
    cost = jnp.clip(10 * e.cost(in_use), least, most)
    return positive_or(jnp.minimum(jnp.sqrt(cost / diagonal), cost / e.terms), jnp.inf)


def _lengths(e: _Evidence, in_use: Array) -> Array:
    """Limits `_longest`: a variable moves about as far as offsets a row's others."""
    longest = _longest(e, in_use)

    def spread(length: Array) -> Array:
        effects = e.jacobian * positive_or(length, 0)
        top = jnp.arange(len(length)) == effects.argmax(1)[:, None]
        second = jnp.where(top, 0, effects).max(1, keepdims=True)
        others = jnp.where(top, second, effects.max(1, keepdims=True))
        offsets = _distances(jnp.maximum(others, e.violation), e.binding * e.jacobian)
        seen = jnp.maximum(offsets.min(0, initial=jnp.inf), e.travel)
        limited = jnp.minimum(longest, jnp.maximum(in_use, seen))
        filled = jnp.where(jnp.isinf(length), seen, length)
        return jnp.where(jnp.isinf(longest), filled, limited)

    nearest = positive_or(e.to_bounds.min(0, initial=jnp.inf), 0)
    default = positive_or(jnp.maximum(nearest, e.travel), in_use)
    return jnp.minimum(positive_or(repeat(_SWEEPS, spread, longest), default), e.width)


def estimate_scales(model: Model, at: Iterate, last: Scales | None) -> Scales:
    """Returns the scales at a point, given those in use.

    A large derivative proves that a length is short, but a small one may be an
    accident. So a length shrinks at once, and grows only as far as the rows or the
    steps so far confirm.
    """
    quadratic, travel = at.quadratic, at.quadratic.variation(at.x)
    if last is not None:
        lately = jnp.maximum(abs(at.x - last.anchor), last.travel / _FORGETTING)
        travel = jnp.maximum(travel, lately)
    evidence, block = _evidence(model, at, travel)
    first = jnp.ones_like(evidence.x) if last is None else quadratic.pool(last.length)

    def refine(in_use: Array) -> Array:
        length = _lengths(evidence, in_use)
        return jnp.where(_alike(length, 1), 1, _settled(length, first))

    length = repeat(2, refine, first)
    cost = quadratic.unpool(evidence.cost(length))
    if last is not None:
        cost = _settled(cost, last.cost)
    cost = positive_or(cost, positive_or(positive_or(cost, jnp.inf).min(), 1))
    return Scales(quadratic.unpool(length), cost, block, travel, at.x)


def first_scales(model: Model, start: Iterate) -> Scales:
    """Returns the scales at the start, where no multipliers show the rows' curvature.

    Near a stationary point of a violated row, its violation over its gradient is a
    length far too long. So the lengths are tried, and found again without such rows.
    """
    x, c, quadratic = start.x, start.c, start.quadratic
    met = jnp.clip(c, model.lower, model.upper)
    uphill = jnp.sign(quadratic.vjp(jnp.sign(c - met)))

    def attempt(last: tuple[Scales, Array]) -> tuple[tuple[Scales, Array], Array]:
        _, ignored = last
        at = start._replace(c=jnp.where(ignored, met, c))
        scales = estimate_scales(model, at, None)
        expected = quadratic.absolute.jvp(scales.length) + abs(c - met)
        curved = abs(model.trial(x - uphill * scales.length).c - c) > _CURVED * expected
        curved &= model.soft & (c != met) & ~ignored
        return (scales, ignored | curved), curved.any()

    blank = Scales(x, x, jnp.zeros(quadratic.pool(x).shape, jnp.int32), x, x)
    scales, _ = do_while(attempt, (blank, jnp.zeros(c.shape, bool)), max_steps=2)
    return scales
