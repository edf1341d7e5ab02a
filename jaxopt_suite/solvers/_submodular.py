"""Submodular maximization by accelerated ascent on a relaxation, and rounding."""

from typing import Any, Literal

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from jaxopt_suite._core import (
    RUNNING,
    Report,
    Solution,
    Status,
    checks,
    first_status,
    iterate,
    refuse_derivative,
    stop_gradient,
)
from jaxopt_suite._kernels import vary_like
from jaxopt_suite.sets._internal import BudgetSet, in_dtype, refuse_class
from jaxopt_suite.solvers import _subset_search as search
from jaxopt_suite.solvers._relaxation import Relaxation, State
from jaxopt_suite.solvers._set_functions import ConcaveOverModular, Rows

_RTOL, _ROUNDINGS, _SEARCH_STEPS, _MAX_STEPS = 1e-3, 32, 200, 1000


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


@eqx.filter_jit
def _maximize(
    f: ConcaveOverModular,
    constraint: BudgetSet,
    key: Array | None,
    tolerances: tuple[Array, Array],
    init: SubmodularSolution | None,
    *,
    method: str,
    num_roundings: int,
    search_steps: int,
    axis_name: Any,
    **options: Any,
) -> SubmodularSolution:
    refuse_derivative(
        eqx.filter((f, constraint), eqx.is_inexact_array),
        "maximize_submodular has no derivative. Call it on stop_gradient of the data, "
        "and differentiate f(solution.x).",
    )
    (rtol, atol), init = stop_gradient((tolerances, init))
    rows, budget = Rows(f, axis_name), constraint._budget()
    broken, negative = (rows.total(x.astype(jnp.int32)) > 0 for x in f._faults())
    broken |= jnp.isnan(budget.limits).any() | ~jnp.isfinite(budget.prices).all()
    fault = first_status(
        (broken | ~jnp.isfinite(rtol + atol), Status.NON_FINITE),
        (negative | ~budget.valid() | (rtol < 0) | (atol < 0), Status.INVALID_INPUT),
        (rows.misshapen(), Status.INVALID_INPUT),
    )
    relaxation = Relaxation(rows, budget, method == "aapga")

    def report(state: State) -> Report:
        gap, tolerance = state.bound - state.value, atol + rtol * abs(state.bound)
        return Report((), state.value, gap, tolerance, fault)

    state = relaxation.start(None if init is None else (init.fractional, init._tangent))
    state = vary_like(state, state, tolerances)
    ascent, state = iterate(
        relaxation.step, report, state, name="relaxation", best_by="last", **options
    )
    fine = (fault == RUNNING) & (ascent.status != Status.NON_FINITE)
    enough = jnp.where(fine, state.bound - atol - rtol * abs(state.bound), -jnp.inf)
    if key is None:
        found = search.subset(rows, jnp.zeros(rows.size, bool))
    else:
        rounding, exchanges = jax.random.split(key)
        found = search.best_rounding(
            rows, budget, state.best, rounding, num_roundings, enough
        )
        if init is not None:
            kept = init.x & (budget.spare(init.x) >= 0).all()
            found = search.better(search.subset(rows, kept), found)
        tolerance = atol + rtol * abs(found.value)
        found = search.exchange(
            rows, budget, found, enough, tolerance, exchanges, search_steps
        )
    found = search.greedy(rows, budget, found, fine)
    if budget.costs is not None:
        found = search.better(found, search.best_single(rows, budget))
    bound = state.bound
    if key is None:
        # Submodularity bounds the optimum by the gains that are left.
        gains = jnp.where(found.mask, 0, relaxation.allowed * rows.gains(found.loads))
        left = (gains * budget.linear_max(gains)).sum()
        bound = jnp.minimum(bound, (found.value + left) * (1 + 8 * relaxation.eps))
    gap = bound - found.value
    status = first_status(
        (~fine, ascent.status),
        (~jnp.isfinite(gap), Status.NON_FINITE),
        (gap < -(relaxation.eps**0.5) * abs(bound), Status.INVALID_INPUT),
        (gap <= atol + rtol * abs(bound), Status.SOLVED),
        ((ascent.status == Status.MAX_STEPS) & (key is not None), Status.MAX_STEPS),
        (True, Status.FINISHED),
    )
    sound = (status != Status.NON_FINITE) & (status != Status.INVALID_INPUT)
    bound = jnp.where(sound, jnp.maximum(bound, found.value), jnp.inf)
    solution = SubmodularSolution(
        x=found.mask & sound,
        value=jnp.where(sound, found.value, jnp.nan),
        status=status,
        steps=ascent.steps,
        residual=jnp.where(sound, bound - found.value, jnp.inf),
        history=ascent.history,
        upper_bound=bound,
        fractional=state.best,
        _tangent=state.tangent,
    )
    if axis_name is None:
        return solution
    # Every device holds the same result. This says so to shard_map.
    first = lax.axis_index(axis_name) == 0
    return jax.tree.map(
        lambda x: lax.psum(jnp.where(first, x, 0), axis_name).astype(x.dtype), solution
    )


def maximize_submodular(
    f: ConcaveOverModular,
    constraint: BudgetSet,
    *,
    key: Array | None = None,
    method: Literal["aapga", "pga", "greedy"] = "aapga",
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
    checks.choice("method", method, ("aapga", "pga", "greedy"))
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

    def count(name: str, value: int | None, default: int, least: int = 0) -> int:
        return default if value is None else checks.count(name, value, least)

    return _maximize(
        f,
        in_dtype(constraint, dtype),
        key,
        checks.tolerances(_RTOL if rtol is None else rtol, atol, dtype),
        in_dtype(init, dtype),
        method=method,
        num_roundings=count("num_roundings", num_roundings, _ROUNDINGS, 1),
        search_steps=count("search_steps", search_steps, _SEARCH_STEPS),
        axis_name=axis_name,
        max_steps=count("max_steps", max_steps, _MAX_STEPS),
        history=checks.flag("history", history),
        progress=checks.flag("progress", progress),
    )
