"""Submodular maximization by accelerated ascent on a relaxation, and rounding.

"Efficient Submodular Maximization for Sums of Concave over Modular Functions",
OpenReview HIi4lNsvXW.

AAPGA maximises the concave relaxation F over the constraint's polytope (`AAPGA.step`):

    x+ = project(y + grad F(y) / L),    L doubled until F(x+) is above its model,
    a+ = (1 + sqrt(1 + 4 a^2)) / 2,    y+ = x+ + (a - 1) / a+ (x+ - x).

The restarts, the upper bound and the exchanges of `_subset_search` are ours, as is
`_batched_greedy`, which the default tries first on a large sparse matrix.
"""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from jaxopt_suite._core import (
    RUNNING,
    Method,
    Problem,
    Report,
    Solution,
    Status,
    checks,
    first_status,
    is_valid,
    only_if,
    settings,
    solve,
)
from jaxopt_suite._numerics import backtrack
from jaxopt_suite.sets import Cardinality
from jaxopt_suite.sets._internal import BudgetSet, in_dtype, refuse_class
from jaxopt_suite.solvers._submodular import _subset_search as search
from jaxopt_suite.solvers._submodular._batched_greedy import (
    LEAST_CHOICES,
    batched_greedy,
)
from jaxopt_suite.solvers._submodular._incidence import Sparse
from jaxopt_suite.solvers._submodular._set_functions import (
    ConcaveOverModular,
    Rows,
    Smoothed,
)

_RTOL, _ROUNDINGS, _SEARCH_STEPS, _MAX_STEPS = 1e-3, 32, 200, 1000
# Each search begins at this multiple of the last L, so that steps can grow.
_SHRINKAGE = 0.8
# More doublings than any float's range allows.
_MOST_DOUBLINGS = 2100


class SubmodularSolution(Solution):
    """A `Solution` whose `x` is a feasible mask, and `residual` its gap to the bound.

    `steps` and `history` are those of the ascent on the relaxation.

    Attributes:
        upper_bound: No feasible subset is worth more. It is inf for invalid input.
        fractional: The relaxation's best point.
    """

    upper_bound: Float[Array, "*batch"]
    fractional: Float[Array, "*batch n"]
    # Where the bound's tangent was taken, and the smoothing there, for a warm start.
    _tangent: tuple[Array, Array]


class _Selection(Problem):
    f: ConcaveOverModular
    constraint: BudgetSet
    axis_name: Any

    @property
    def dtype(self) -> Any:
        return self.f._matrix.entries.dtype

    def run(self, loop_fn: Callable[..., Any], method: Any, init: Any) -> Any:
        result = loop_fn(method, self, init)
        if self.axis_name is None:
            return result
        # Every device holds the same result. This says so to shard_map.
        first = lax.axis_index(self.axis_name) == 0
        return jax.tree.map(
            lambda x: lax.psum(jnp.where(first, x, 0), self.axis_name).astype(x.dtype),
            result,
        )


class _Point(NamedTuple):
    x: Array
    loads: Array


class _Tangent(NamedTuple):
    heights: Array  # of each row's smoothed function
    gradient: Array
    gap: Array  # the Frank-Wolfe gap
    bound: Array


class _Relaxation:
    """The concave relaxation, without the choices that exceed a budget on their own."""

    def __init__(self, problem: _Selection, batched: bool) -> None:
        self.rows = rows = Rows(problem.f, problem.axis_name)
        self.budget = budget = problem.constraint._budget()
        self.eps = float(jnp.finfo(rows.dtype).eps)
        self.allowed = jnp.broadcast_to(
            budget.prices <= budget.each(budget.limits), rows.size
        )
        wanted = budget.spent(self.allowed)
        fraction = jnp.where(wanted > budget.limits, budget.limits / wanted, 1)
        self.uniform = self.at(self.allowed * budget.each(fraction))
        non_finite, negative = (
            rows.total(x.astype(jnp.int32)) > 0 for x in problem.f._faults()
        )
        non_finite |= (
            jnp.isnan(budget.limits).any() | ~jnp.isfinite(budget.prices).all()
        )
        self.fault = first_status(
            (non_finite, Status.NON_FINITE),
            (negative | ~budget.valid() | rows.not_concave(), Status.INVALID_INPUT),
        )
        self.greedy = None  # a subset that, if it is done, spares the ascent
        if batched:
            self.greedy = batched_greedy(rows, budget.limits[0], self.fault == RUNNING)

    def at(self, x: Array) -> _Point:
        return _Point(x, self.rows.loads(x))

    def smoothed(self, point: _Point, width: Array) -> Smoothed:
        return self.rows.tangent(point.loads, width, self.uniform.loads)

    def tangent(self, point: _Point, width: Array) -> _Tangent:
        heights, slopes, lines = self.smoothed(point, width)
        gradient = self.allowed * self.rows.gradient(slopes)
        most = (gradient * self.budget.linear_max(gradient)).sum()
        gap, top = most - (gradient * point.x).sum(), self.rows.weighted(point.x, lines)
        return _Tangent(
            heights, gradient, gap, top + gap + 8 * self.eps * (abs(top) + most)
        )


class _State(NamedTuple):
    x: _Point
    y: _Point  # extrapolated, so perhaps outside the box
    a: Array
    L: Array
    width: Array  # of the smoothing
    best: Array
    value: Array  # at the best point
    bound: Array
    tangent: tuple[Array, Array]  # the point and the width that gave the bound


class AAPGA(Method):
    """The method. Its settings are the arguments of `maximize_submodular`."""

    name, best_by = "relaxation", "last"
    solution = resumes = SubmodularSolution

    method: str
    key: Any  # None for the greedy method
    earlier: Array | None  # the subset of a warm start
    num_roundings: int = settings.count(1)
    search_steps: int = settings.count()
    rtol: settings.Real = settings.rtol(_RTOL)
    atol: settings.Real = settings.atol()

    def step(self, problem: _Relaxation, state: _State) -> _State:
        rows, y, eps = problem.rows, state.y, problem.eps
        heights, gradient, gap, bound = problem.tangent(y, state.width)

        def attempt(L: Array) -> tuple[tuple[_Point, Array], Array]:
            x = problem.at(problem.budget.project(y.x + gradient / L))
            move = x.x - y.x
            rise = rows.weighted(move, problem.smoothed(x, state.width).value - heights)
            rounding = 2 * eps * abs(state.value)
            model = ((gradient - L / 2 * move) * move).sum() - rounding
            return (x, rise), ~(rise < model) | ~jnp.isfinite(L)

        least = 128 * (eps * gradient.max() + jnp.finfo(rows.dtype).tiny)
        first = jnp.maximum(_SHRINKAGE * state.L, least)
        found = backtrack(attempt, first, 2, _MOST_DOUBLINGS, otherwise=(y, gap))
        L, (x, rise) = found.size, found.trial
        # The gradient restart of O'Donoghue and Candes (2015).
        restart = ((x.x - y.x) * (x.x - state.x.x)).sum() < 0
        a = jnp.where(restart | (self.method == "pga"), 1, state.a)
        next_a = (1 + jnp.sqrt(1 + 4 * a**2)) / 2
        next_y = jax.tree.map(
            lambda new, old: new + (a - 1) / next_a * (new - old), x, state.x
        )

        value, tighter = rows.value(*x), bound < state.bound
        best, bound = jnp.maximum(value, state.value), jnp.minimum(bound, state.bound)
        # When the smoothing is most of the gap, less is smoothed.
        narrow = (gap - rise < (bound - best) / 2) & (state.width > eps**0.5)
        return _State(
            x=x,
            y=next_y,
            a=next_a,
            L=L,
            width=jnp.where(narrow, state.width / 2, state.width),
            best=jnp.where(value > state.value, x.x, state.best),
            value=best,
            bound=bound,
            tangent=optax.tree.where(tighter, (y.x, state.width), state.tangent),
        )

    def prepare(self, problem: _Selection, x: None) -> _Relaxation:
        return _Relaxation(problem, self.method == "auto")

    def init(
        self, problem: _Relaxation, x: None, warm: SubmodularSolution | None
    ) -> _State:
        one = jnp.ones((), problem.rows.dtype)
        start = touch = problem.uniform
        width = one / 2
        if warm is not None:
            start = problem.at(
                problem.budget.project(problem.allowed * warm.fractional)
            )
            point, width = warm._tangent
            touch = problem.at(problem.allowed * point)
        tangent, value = problem.tangent(touch, width), problem.rows.value(*start)
        L = jnp.where(tangent.gradient.max() > 0, tangent.gradient.max(), 1)
        return _State(
            start, start, one, L, width, start.x, value, tangent.bound, (touch.x, width)
        )

    def report(self, problem: _Relaxation, state: _State) -> Report:
        gap, status = state.bound - state.value, problem.fault
        if problem.greedy is not None:
            status = jnp.where(problem.greedy.done, Status.FINISHED.value, status)
        return Report((), state.value, gap, gap <= self._tolerance(state.bound), status)

    def fields(
        self, problem: _Relaxation, found: Solution, state: _State
    ) -> dict[str, Any]:
        """Rounds the fractional point, and judges the subset against the bound."""
        valid, bound = is_valid(found.status), state.bound
        if (greedy := problem.greedy) is None:
            subset = self._subset(problem, state, valid)
        else:
            value = problem.rows.value(greedy.mask, greedy.loads)
            subset = only_if(
                ~greedy.done,
                lambda: self._subset(problem, state, valid & ~greedy.done),
                search.Subset(greedy.mask, greedy.loads, value),
            )
        if self.key is None or greedy is not None:
            # Submodularity bounds the optimum by the gains that are left.
            gains = problem.allowed * problem.rows.gains(subset.loads)
            gains = jnp.where(subset.mask, 0, gains)
            most = subset.value + (gains * problem.budget.linear_max(gains)).sum()
            bound = jnp.minimum(bound, most * (1 + 8 * problem.eps))
        gap = bound - subset.value
        status = first_status(
            (~valid, found.status),
            (~jnp.isfinite(gap), Status.NON_FINITE),
            (gap < -(problem.eps**0.5) * abs(bound), Status.INVALID_INPUT),
            (gap <= self._tolerance(bound), Status.SOLVED),
            (
                (found.status == Status.MAX_STEPS) & (self.key is not None),
                Status.MAX_STEPS,
            ),
            (True, Status.FINISHED),
        )
        valid = is_valid(status)
        bound = jnp.where(valid, jnp.maximum(bound, subset.value), jnp.inf)
        return {
            "x": subset.mask & valid,
            "value": jnp.where(valid, subset.value, jnp.nan),
            "status": status,
            "residual": jnp.where(valid, bound - subset.value, jnp.inf),
            "upper_bound": bound,
            "fractional": state.best,
            "_tangent": state.tangent,
        }

    def refusal(self, problem: _Selection) -> str:
        return (
            "maximize_submodular has no derivative. Call it on stop_gradient of the "
            "data, and differentiate f(solution.x)."
        )

    def _tolerance(self, value: Array) -> Array:
        return self.atol + self.rtol * abs(value)

    def _subset(
        self, problem: _Relaxation, state: _State, valid: Array
    ) -> search.Subset:
        rows, budget = problem.rows, problem.budget
        if self.key is None:
            found = search.subset(rows, jnp.zeros(rows.size, bool))
        else:
            enough = jnp.where(
                valid, state.bound - self._tolerance(state.bound), -jnp.inf
            )
            rounding, exchanges = jax.random.split(self.key)
            found = search.best_rounding(
                rows, budget, state.best, rounding, self.num_roundings, enough
            )
            if self.earlier is not None:
                kept = self.earlier & (budget.spare(self.earlier) >= 0).all()
                found = search.better(search.subset(rows, kept), found)
            found = search.exchange(
                rows,
                budget,
                found,
                enough,
                self._tolerance(found.value),
                exchanges,
                self.search_steps,
            )
        found = search.greedy(rows, budget, found, valid)
        if budget.costs is None:
            return found
        return search.better(found, search.best_single(rows, budget))


def maximize_submodular(
    f: ConcaveOverModular,
    constraint: BudgetSet,
    *,
    key: Array | None = None,
    method: Literal["auto", "aapga", "pga", "greedy"] = "auto",
    num_roundings: int | None = None,
    search_steps: int | None = None,
    rtol: ArrayLike | None = None,
    atol: ArrayLike | None = None,
    max_steps: int | None = None,
    init: SubmodularSolution | None = None,
    axis_name: Any = None,
    history: bool = False,
    progress: bool = False,
) -> SubmodularSolution:
    """Picks a subset of high value, and bounds the value of the best one.

    AAPGA maximises the concave relaxation F by projected ascent with backtracking::

        x+ = project(y + grad F(y) / L),   y = x+ + (a - 1) / a+ * (x+ - x)

    It ends when the tangents' bound U has `U - F <= atol + rtol * U`. The best of some
    random pipage roundings is then improved by exchanges, and completed greedily. The
    subset is always feasible, and is empty for invalid input. Derivatives are refused.

    Args:
        f: A `ConcaveOverModular`, as `probabilistic_coverage` makes one.
        constraint: A `sets.Cardinality`, `sets.Knapsack` or `sets.PartitionMatroid`.
        key: The source of randomness, for all methods but "greedy".
        method: "pga" is the ascent without momentum. "greedy" adds the best gain per
            cost, one pass over the matrix for each choice, and has a looser bound.
            "auto" is "aapga", but for a sparse f of 10,000 choices or more under a
            `Cardinality`, with none of the settings below. There it first tries greedy
            selection in batches, which also has the looser bound.
        num_roundings: The most roundings to compare. None is 32.
        search_steps: The most exchanges to try, each about four passes. None is 200.
            They end sooner once their gains are small beside the tolerance.
        rtol: The relative tolerance on the gap. None is 1e-3.
        atol: The absolute tolerance on it. None is 0.
        max_steps: The step limit of the ascent. None is 1000.
        init: An earlier solution, whose point and subset are starts.
        axis_name: Under `shard_map`, the axis over which the function's rows are split.
            All other arguments must be the same on each device, as is the result.
        history: Whether to record F and `U - F` at each step.
        progress: Whether to show a bar.

    Returns:
        A `SubmodularSolution`. `SOLVED` means that the subset is within the tolerance
        of `upper_bound`, and `FINISHED` that a gap is left, as is usual. A negative
        weight or cost, or a function seen not to be concave, gives `INVALID_INPUT`.

    Examples:
        >>> import jax
        >>> from jaxopt_suite import sets, solvers
        >>> p = [[0.9, 0.8, 0.0], [0.9, 0.8, 0.0], [0.0, 0.0, 0.5]]
        >>> solution = solvers.maximize_submodular(
        ...     solvers.probabilistic_coverage(p), sets.Cardinality(2),
        ...     key=jax.random.key(0))
        >>> print(solution.x, f"{solution.value:.2f}")
        [ True False  True] 2.30

    References:
        "Efficient Submodular Maximization for Sums of Concave over Modular Functions",
        OpenReview HIi4lNsvXW.
    """
    checks.instance("f", f, ConcaveOverModular, "a ConcaveOverModular")
    kinds = "a Cardinality, a Knapsack or a PartitionMatroid"
    refuse_class("constraint", constraint)
    checks.instance("constraint", constraint, BudgetSet, kinds)
    checks.choice("method", method, ("auto", "aapga", "pga", "greedy"))
    size, dtype = f._matrix.shape[1], f._matrix.entries.dtype
    if constraint._length() not in ("n", size):
        raise ValueError(
            f"constraint must be for the function's {size} choices, "
            f"got one for {constraint._length()}."
        )
    if method == "greedy":
        unused = {"num_roundings": num_roundings, "search_steps": search_steps}
        for name, value in (unused | {"max_steps": max_steps, "init": init}).items():
            if value is not None:
                raise ValueError(f'{name} is not for method="greedy", got {value}.')
        key, max_steps = None, 0
    else:
        key = checks.key(key)
    if init is not None:
        checks.instance("init", init, SubmodularSolution, "a SubmodularSolution")
        checks.shape("init.x", init.x, size, because="to match the function")
    if method == "auto":
        tuned = num_roundings, search_steps, rtol, atol, max_steps, init, axis_name
        plain = all(x is None for x in tuned) and history is progress is False
        large = isinstance(f._matrix, Sparse) and size >= LEAST_CHOICES
        if not (plain and large and isinstance(constraint, Cardinality)):
            method = "aapga"
    aapga = AAPGA(
        method,
        key,
        None if init is None else init.x,
        _ROUNDINGS if num_roundings is None else num_roundings,
        _SEARCH_STEPS if search_steps is None else search_steps,
        rtol,
        atol,
    )
    problem = _Selection(f, in_dtype(constraint, dtype), axis_name)
    max_steps = _MAX_STEPS if max_steps is None else max_steps
    return solve(aapga, problem, init, max_steps, history, progress)
