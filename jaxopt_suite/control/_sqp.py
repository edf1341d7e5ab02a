"""The loop of the elastic SQP, on any `Model`: its scales, penalties and status.

The penalties rise while the iterates settle at a point that is not feasible.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import optax
from jax import Array, lax

from jaxopt_suite._core import (
    Report,
    Solution,
    Status,
    first_status,
    iterate,
    while_loop,
)
from jaxopt_suite._kernels import vary_like
from jaxopt_suite._numerics import largest
from jaxopt_suite.control._certificates import (
    Verdict,
    examine,
    is_unbounded,
    lost_in_rounding,
    no_verdict,
    on_plateau,
)
from jaxopt_suite.control._local_model import local_model
from jaxopt_suite.control._model import Model, Quadratic
from jaxopt_suite.control._optimality import (
    Point,
    Tolerances,
    has_multiplier,
    measure,
    row_norms,
)
from jaxopt_suite.control._scaling import (
    Scales,
    block_max,
    estimate_scales,
    first_scales,
    row_mean,
)
from jaxopt_suite.control._step import Move, Search, overshoot, take_step

_PATIENCE = 6  # failed line searches in a row
_SPOILED = 25  # steps in a row that would lead to a NaN
_RESCALE_EVERY = 4  # steps, after the first two
_ALIKE = 100  # penalties within this factor of the largest are made equal to it
_RAISES_BEFORE_PROOF = 2  # of the penalties, before a conflict is looked for


class Result(NamedTuple):
    """What a solve finds beside its `Solution`."""

    y: Array
    violation: Array
    active: Array
    row_tolerance: Array
    slope_scale: Array  # the typical size of each entry of the Lagrangian's gradient
    row_scale: Array
    multiplier_scale: Array
    qp_steps: Array
    singular: Array  # whether rounding leaves the derivative of x open


class _Summary(NamedTuple):
    """What a result needs of a point."""

    total: Array  # of the violations
    x: Array
    y: Array
    value: Array
    residual: Array
    broken: Array


class _State(NamedTuple):
    point: Point
    scales: Scales
    search: Search
    verdict: Verdict
    least: _Summary  # of the least-violating point
    unbounded: Array
    raises: Array  # how often the penalties were raised
    count: Array


def _summary(point: Point) -> _Summary:
    total = point.broken.sum()
    return _Summary(total, point.x, point.y, point.value, point.residual, point.broken)


def _penalties(
    model: Model, quadratic: Quadratic, rows: Array, length: Array, cost: Array
) -> Array:
    """Ten times the multipliers that these costs of the variables suggest."""
    norms = row_norms(quadratic, length)
    distance = jnp.minimum(abs(rows - model.lower), abs(rows - model.upper))
    # Where a row is nearly flat, its distance from the bound tells its size.
    norms = jnp.maximum(norms, jnp.where(jnp.isfinite(distance), distance / _ALIKE, 0))
    penalty = 10 * row_mean(quadratic, length, cost) / jnp.where(norms > 0, norms, 1)
    return jnp.where(model.soft, penalty, 0)


def _levelled(model: Model, penalty: Array) -> Array:
    """Rows in similar units get one penalty, so their total violation counts."""
    top = largest(penalty)
    return jnp.where(
        model.soft, jnp.where(_ALIKE * penalty > top, top, penalty), jnp.inf
    )


def warm_multipliers(model: Model, y: Array, status: Array) -> Array:
    """Keeps of an earlier solve's multipliers what this problem can use."""
    bounded = jnp.isfinite(jnp.where(y > 0, model.upper, model.lower))
    return jnp.where(bounded & (status <= Status.MAX_STEPS), y, 0)


def start(
    model: Model, x: Array, y: Array, rtol: Array, atol: Array
) -> tuple[_State, Tolerances]:
    """Returns the first state, and what the solve keeps."""
    eps = jnp.finfo(x.dtype).eps
    x = jnp.where(jnp.isfinite(x), jnp.clip(x, model.lb, model.ub), jnp.nan)
    evaluated = _, rows = model.evaluate(x)
    # Under `shard_map`, a gradient in an x that all devices share would be their sum.
    x, y, one = vary_like((x, y, jnp.ones_like(rtol)), evaluated, x, y, rtol, atol)
    quadratic = model.expand(x, y, one)
    scales = first_scales(model, x, y, rows, quadratic)
    penalty = _penalties(model, quadratic, rows, scales.length, scales.cost)
    penalty = _levelled(model, jnp.maximum(penalty, 2 * model.soft * abs(y)))
    tolerances = Tolerances(rtol, atol, x, quadratic.gradient, scales.length)
    point = measure(model, tolerances, scales, x, y, evaluated, quadratic, penalty)
    count, no = jnp.int32(0), jnp.bool_(False)
    damping = jnp.clip(point.stationarity + point.infeasibility, 20 * eps, 1) / 5
    search = Search(
        penalty, jnp.zeros_like(y), damping, one, count, count, count, no, count, 0 * x
    )
    # The proofs are compiled once, in the step. A start that passes stays put for it.
    verdict = no_verdict(point)._replace(jump=point.passed)
    state = _State(point, scales, search, verdict, _summary(point), no, count, count)
    return vary_like(state, state), tolerances


def _move(model: Model, state: _State, rtol: Array) -> Move:
    def jump() -> Move:
        x, y = state.verdict.x, state.verdict.y
        value, rows = model.evaluate(x)
        left, one = 0 * rows, jnp.ones_like(value)
        move = Move(
            x, y, value, rows, one, left, jnp.bool_(True), 0 * one, state.search
        )
        return vary_like(move, state)

    def step() -> Move:
        move = take_step(model, state.scales, state.point, state.search, rtol)
        return vary_like(move, state)

    return lax.cond(state.verdict.jump, jump, step)


def _expand(model: Model, move: Move, like: Quadratic, twice: Array) -> Any:
    """Returns the Lagrangian's model and, if `twice`, one without the objective."""

    def expand(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        weight, first, _ = carry
        found = model.expand(move.x, move.y, weight)
        return weight - 1, optax.tree.where(weight == 1, found, first), found

    # A loop, so that the user's Hessian is compiled once.
    return while_loop(
        lambda carry: (carry[0] == 1) | (carry[0] == 0) & twice,
        expand,
        (jnp.ones_like(move.value), like, like),
    )[1:]


def _rescale(
    model: Model, state: _State, move: Move, quadratic: Quadratic
) -> tuple[Scales, Array]:
    """Returns new scales, and the penalties with any raised that were far too low."""
    scales = estimate_scales(model, move.x, move.y, move.rows, quadratic, state.scales)
    cost = block_max(quadratic, scales.block, scales.length * abs(quadratic.gradient))
    wanted = _penalties(model, quadratic, move.rows, scales.length, cost)
    penalty = state.search.penalty
    return scales, jnp.where(wanted > _ALIKE * penalty, wanted, penalty)


def _share_left(model: Model, point: Point, move: Move) -> Array:
    """The share of the violation for which the QP paid, and which it did not remove."""
    left = jnp.where(move.left > point.row_tolerance, move.left, 0)
    penalty = jnp.where(model.soft, move.search.penalty, 0)
    before, after = (penalty * point.broken).sum(), (penalty * left).sum()
    return jnp.where(before > 0, after / before, jnp.sign(after) * 0.9)


def _settles_infeasible(point: Point, moved: Point) -> Array:
    unchanged = abs(moved.broken - point.broken) <= point.broken / 1000
    return moved.broken.any() & ((moved.stationarity < 0.1) | unchanged.all())


def _needs_higher_penalty(
    state: _State, scales: Scales, moved: Point, left: Array, rtol: Array
) -> Array:
    """After the first raises, only if the objective holds the iterates back."""
    quadratic, length = moved.quadratic, scales.length
    pull = block_max(quadratic, scales.block, abs(quadratic.gradient) * length)
    held_back = abs(moved.slope) * length <= pull + jnp.sqrt(rtol) * moved.cost / 10
    early = state.raises < _RAISES_BEFORE_PROOF
    settles = _settles_infeasible(state.point, moved) & (left > 0.5)
    settles &= early | held_back.all(where=moved.involved)
    return settles | (left > jnp.where(early, 0.95, 1.1))


def _needs_local_model(
    model: Model, state: _State, move: Move, moved: Point, still: Array, rtol: Array
) -> Array:
    """Whether the first-order test passes, or the QP's steps no longer get it there."""
    point, concave = state.point, move.search.concave
    near = moved.stationarity <= jnp.sqrt(rtol)
    slow = (move.length < 1) | (moved.stationarity > point.stationarity / 2)
    # Variables on a saddle never move, and the shift that they need slows the others.
    idle = ((moved.x == point.x) & ~model.unused & (moved.terms == 0)).any()
    trapped = (concave > 1) & (concave % jnp.where(idle, 2, 2 * _PATIENCE) == 1)
    polishing = near & state.verdict.jump & ~moved.relaxed.any()
    stuck = ~moved.broken.any() & (trapped | still | near & slow)
    return moved.passed | polishing | stuck


def _step(model: Model, tolerances: Tolerances, reach: Array, state: _State) -> _State:
    point, rtol, count = state.point, tolerances.rtol, state.count + 1
    eps = jnp.finfo(rtol.dtype).eps
    move = _move(model, state, rtol)
    search, left = move.search, _share_left(model, point, move)
    conflict = (left > 0.5) & (state.raises >= _RAISES_BEFORE_PROOF)
    quadratic, of_rows = _expand(model, move, point.quadratic, conflict)
    scales, penalty = lax.cond(
        (count <= 2) | (count % _RESCALE_EVERY == 0),
        lambda: vary_like(_rescale(model, state, move, quadratic), state),
        lambda: (state.scales, search.penalty),
    )
    evaluated = move.value, move.rows
    moved = measure(
        model, tolerances, scales, move.x, move.y, evaluated, quadratic, penalty
    )
    usable, relaxed = jnp.isfinite(moved.residual), moved.relaxed.any()
    still = (abs(moved.x - point.x) <= 10 * moved.x_tolerance).all()

    def examined() -> Verdict:
        chosen = optax.tree.where(relaxed, of_rows.without_gradient(), quadratic)
        local = local_model(model, moved, chosen, scales.length)
        return vary_like(examine(local, state.verdict, penalty, rtol), state)

    conflict &= relaxed & _settles_infeasible(point, moved)
    verdict = lax.cond(
        usable
        & (conflict | _needs_local_model(model, state, move, moved, still, rtol)),
        examined,
        lambda: vary_like(no_verdict(moved), state),
    )

    # A conflict is not proven while an earlier point is better in every row.
    earlier = state.least.broken
    outdone = (earlier <= moved.broken).all() & (2 * earlier < moved.broken).any()
    outdone &= verdict.infeasible
    back = verdict._replace(
        infeasible=~outdone, jump=outdone, x=state.least.x, y=state.least.y
    )
    verdict = optax.tree.where(outdone, back, verdict)

    stuck = outdone | _needs_higher_penalty(state, scales, moved, left, rtol)
    hidden = moved.passed | (moved.stationarity <= rtol) & (moved.infeasibility <= rtol)
    focus = jnp.maximum(search.focus / 100, eps)
    search = search._replace(
        penalty=jnp.where(stuck, 10 * penalty, penalty),
        focus=jnp.where(hidden & ~verdict.jump, focus, search.focus),
        failures=jnp.where(usable, search.failures, state.search.failures + 1),
        spoiled=jnp.where(
            move.finite & usable, still * search.spoiled, search.spoiled + 1
        ),
        retreat=~usable,
    )
    summary = _summary(moved)
    better = summary.total <= state.least.total * (1 + jnp.sqrt(eps))
    unbounded = is_unbounded(model, moved, moved.x - point.x, tolerances.start, reach)
    found = _State(
        moved,
        scales,
        search,
        verdict,
        optax.tree.where(better, summary, state.least),
        unbounded,
        state.raises + stuck,
        count,
    )
    damping = overshoot(state.scales, point, moved, move, rtol)
    search = search._replace(
        penalty=state.search.penalty, damping=jnp.maximum(search.damping, damping)
    )
    kept = state._replace(search=search, verdict=no_verdict(point), count=count)
    return optax.tree.where(usable & ((damping == 0) | moved.passed), found, kept)


def minimize(
    model: Model,
    x: Array,
    y: Array,
    rtol: Array,
    atol: Array,
    *,
    any_point: Array | bool = False,
    **options: Any,
) -> tuple[Solution, Result]:
    """Solves from a start. Not differentiable; `options` go to `iterate`.

    With `any_point`, the first feasible iterate counts as the solution.
    """
    first, tolerances = start(model, x, y, rtol, atol)
    reach = jnp.maximum(first.scales.length + abs(first.point.x), 1)
    bounds = jnp.concatenate([model.lower, model.upper])
    empty = (model.lb > model.ub) | (model.lb == jnp.inf) | (model.ub == -jnp.inf)
    farthest = jnp.finfo(x.dtype).eps ** -1.75  # as in `is_unbounded`
    most_raises = 2 * jnp.finfo(x.dtype).precision

    def report(state: _State) -> Report:
        point, search, verdict = state.point, state.search, state.verdict
        stalled = (search.failures >= _PATIENCE) & ~verdict.jump
        diverged = largest((point.x - tolerances.start) / reach) > farthest
        plateau = on_plateau(model, point, tolerances.start)
        plateau |= lost_in_rounding(point, state.scales, tolerances, verdict.singular)
        plateau = verdict.solved & (plateau | verdict.singular & diverged)
        status = first_status(
            (jnp.isnan(bounds).any(), Status.NON_FINITE),
            (~((rtol >= 0) & (atol >= 0)), Status.INVALID_INPUT),
            (empty.any(), Status.INFEASIBLE),
            (search.spoiled >= jnp.where(stalled, 1, _SPOILED), Status.NON_FINITE),
            (state.unbounded, Status.UNBOUNDED),
            (verdict.infeasible & (state.least.total > 0), Status.INFEASIBLE),
            (
                stalled | plateau | verdict.infeasible | (state.raises > most_raises),
                Status.STALLED,
            ),
        )
        solved = verdict.solved & ~plateau | any_point & ~point.broken.any()
        passed = jnp.where(solved, point.residual, -1)
        return Report((), point.value, point.residual, passed, status)

    found, last = iterate(
        lambda state: _step(model, tolerances, reach, state), report, first, **options
    )
    point = last.point
    gave_up = (found.status == Status.INFEASIBLE) | (found.status == Status.STALLED)
    gave_up &= last.least.total < point.broken.sum()
    _, x, y, value, residual, broken = optax.tree.where(
        gave_up, last.least, _summary(point)
    )
    x, y = (jnp.where(jnp.isfinite(a), a, 0) for a in (x, y))
    rows = point.row_scales
    units = (
        (point.cost + point.curvature) / last.scales.length,
        jnp.minimum(rows.norm, 10 * point.quadratic.map_entries(abs).rows(point.size)),
        (rows.cost + rows.curvature) / rows.norm,
    )
    of_slope, of_rows, of_y = (
        jnp.where(jnp.isfinite(a) & (a > 0), a, 1) for a in units
    )
    return (
        Solution(x, value, found.status, found.steps, residual, found.history),
        Result(
            y,
            broken,
            last.verdict.active & has_multiplier(model, point),
            point.row_tolerance,
            of_slope,
            of_rows,
            of_y,
            last.search.qp_steps,
            last.verdict.singular,
        ),
    )
