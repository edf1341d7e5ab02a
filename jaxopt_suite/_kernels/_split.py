"""The split kernel: the native call, and the choice between it and its twin."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Real, UInt8

from jaxopt_suite._kernels import _call, _cuda, _split_twin
from jaxopt_suite._kernels._loader import Engine
from jaxopt_suite._kernels._rows import all_problems, each_problem, run_on_rows
from jaxopt_suite._kernels._split_plan import SplitPlan


def solve_split(
    plan: SplitPlan,
    demands: Real[Array, "scenarios n+1"],
    *,
    hard: bool,
    max_vehicles: int | None,
    marks: bool,
    engine: Engine,
) -> tuple[Float[Array, " scenarios"], UInt8[Array, "scenarios n_or_0"]]:
    """Splits one tour under each scenario. Not differentiable.

    Args:
        plan: From `plan_split`.
        demands: In the plan's dtype or, beside float32, in int32.
        hard: Whether `plan.penalty` is known to be +inf, which saves the twin work.
        max_vehicles: At most n, or None.
        marks: Whether to trace the routes back.
        engine: The implementation.

    Returns:
        The costs and, if asked for, `ROUTE_START | OVERLOADED` bits for each position
        of the tour, all zero where the cost is not finite.
    """
    native = functools.partial(
        _native, max_vehicles=max_vehicles, marks=marks, engine=engine
    )
    twin = functools.partial(
        _split_twin.solve, hard=hard, max_vehicles=max_vehicles, marks=marks
    )

    def wide(plans: SplitPlan, demands: Array) -> tuple[Array, Array]:
        solve = functools.partial(twin, side_by_side=len(plans.tour))
        return all_problems(solve)(plans, demands)

    return run_on_rows(engine, native, each_problem(twin), wide, plan, demands)


def _native(
    plans: SplitPlan,
    demands: Array,
    *,
    max_vehicles: int | None,
    marks: bool,
    engine: Engine,
) -> tuple[Array, ...]:
    (tours, n), scenarios = plans.tour.shape, demands.shape[1]
    results = (
        jax.ShapeDtypeStruct((tours, scenarios), plans.cut_cost.dtype),
        jax.ShapeDtypeStruct((tours, scenarios, n if marks else 0), jnp.uint8),
    )
    if engine.cuda_target:
        arrays = 3 + ((max_vehicles or 1) if marks else 0)
        scratch = _cuda.Scratch(tours, scenarios, entries=(n + 1) * arrays)
        operands = *plans, demands
        return _cuda.call(
            "split", results, operands, engine, scratch, max_vehicles or 0
        )
    return _call.native_call(
        "jaxopt_suite_split",
        results,
        *plans,
        demands,
        simd=engine.simd,
        max_vehicles=np.int64(max_vehicles or 0),
    )
