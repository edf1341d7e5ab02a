"""`safety_filter`: the least change of an input that keeps a safe plan in reach."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float

from jaxopt_suite._core import (
    Solution,
    Status,
    checks,
    detached,
    stop_gradient,
    while_loop,
)
from jaxopt_suite._numerics import largest
from jaxopt_suite.control import _arguments, _plans, _solve, _sqp, _stage_qp, _stages
from jaxopt_suite.control._model import violation
from jaxopt_suite.control._plans import Function, Plan
from jaxopt_suite.control._stages import Rows

_LATER_WEIGHT = 1e-4  # of the inputs after the first: it makes the plan unique


class FilterSolution(Solution):
    """A `Solution` whose `x` is the input to apply, and `value` its squared change.

    Attributes:
        violation: The largest violation of any constraint along the plan. If it is 0
            the plan is safe within the tolerance, whatever the status: a constraint
            may be passed by about `rtol` times the size of its terms, so leave a
            margin. It has no derivative.
        modified: Whether the input differs from the wanted one.
        plan: The `Plan` that begins with this input.
        multipliers: As in `OCPSolution`.
    """

    violation: Float[Array, "*batch"]
    modified: Bool[Array, "*batch"]
    plan: Plan
    multipliers: Rows


def safety_filter(
    dynamics_fn: Function,
    x0: ArrayLike,
    wanted: ArrayLike,
    *,
    horizon: int,
    ineq_fn: Function | None = None,
    state_ineq_fn: Function | None = None,
    terminal_ineq_fn: Function | None = None,
    terminal_eq_fn: Function | None = None,
    lb: ArrayLike | None = None,
    ub: ArrayLike | None = None,
    backup_fn: Function | None = None,
    args: tuple[Any, ...] = (),
    previous: FilterSolution | None = None,
    rtol: ArrayLike | None = None,
    atol: ArrayLike | None = None,
    max_steps: int = 50,
) -> FilterSolution:
    """Returns the input nearest to the wanted one from which a safe plan exists.

    A plan is safe if it meets the constraints for `horizon` steps and ends in the
    terminal set, such as standing still. If one begins with the wanted input, that
    input comes back unchanged, bit for bit. Otherwise the filter minimizes
    `|u[0] - wanted|^2`, plus 1e-4 times the squares of the later inputs. This is the
    predictive safety filter of "Deep FlexQP: Accelerated Nonlinear Programming via Deep
    Unfolding", on the SQP of `solve_ocp`.

    If the search fails, or `wanted` is NaN, the filter goes on with the previous plan,
    unless the new one is less unsafe. So with an exact model, a `backup_fn` that keeps
    the terminal set, and one safe plan, all later plans are safe. There is always an
    input, and `violation` says whether it is safe within the tolerance. A solved input
    has implicit derivatives, as in `solve_ocp`.

    Args:
        dynamics_fn: As for `solve_ocp`. Its t counts from now.
        x0: The current state.
        wanted: The input that your controller asks for, a vector.
        horizon: The number of steps of a plan. It must suffice to reach the terminal
            set.
        ineq_fn: As for `solve_ocp`.
        state_ineq_fn: Likewise. Obstacles belong here.
        terminal_ineq_fn: Likewise. With `terminal_eq_fn` it defines the terminal set,
            without which nothing beyond the horizon is promised.
        terminal_eq_fn: Likewise.
        lb: Lower bounds on the inputs. They always hold.
        ub: Upper bounds on the inputs.
        backup_fn: Returns the input that keeps a state in the terminal set, called as
            `backup_fn(x, *args)`. It extends the previous plan, or gives the first
            guess. By default it returns zeros.
        args: Further arguments of all the functions.
        previous: The result of the time step before, whose input was applied. Its plan
            is shifted, and is the start and the fallback.
        rtol: As for `solve_ocp`.
        atol: Likewise.
        max_steps: The limit for each of the two searches.

    Returns:
        A `FilterSolution`.

    Examples:
        A cart at position 0 with speed 1 must be able to stop before a wall at 1.5.

        >>> import jax.numpy as jnp
        >>> from jaxopt_suite import control
        >>> found = control.safety_filter(
        ...     lambda x, u, t: x + jnp.append(x[1], u),
        ...     jnp.array([0.0, 1.0]),
        ...     jnp.array([1.0]),
        ...     horizon=4,
        ...     state_ineq_fn=lambda x, t: x[0] - 1.5,
        ...     terminal_eq_fn=lambda x: x[1],
        ...     lb=-1,
        ...     ub=1,
        ... )
        >>> print(f"{found.x[0]:.2f}", found.modified, found.violation)
        -0.50 True 0.0
    """
    fns = {
        "ineq_fn": ineq_fn,
        "state_ineq_fn": state_ineq_fn,
        "terminal_ineq_fn": terminal_ineq_fn,
        "terminal_eq_fn": terminal_eq_fn,
        "backup_fn": backup_fn,
    }
    _arguments.functions({"dynamics_fn": dynamics_fn}, fns)
    x0, wanted = _arguments.vector("x0", x0), _arguments.vector("wanted", wanted)
    shape = checks.count("horizon", horizon, 1), len(wanted)
    if previous is not None:
        expected = "an earlier result of safety_filter"
        checks.instance("previous", previous, FilterSolution, expected)
        because = "to match this problem"
        checks.shape(
            "previous.plan.inputs", previous.plan.inputs, *shape, because=because
        )
    return _filter(
        fns | {"dynamics_fn": dynamics_fn},
        checks.arguments(args),
        x0,
        wanted,
        _arguments.input_bounds(lb, ub, shape),
        previous and (previous.plan.inputs, previous.multipliers, previous.status),
        *_solve.tolerances(rtol, atol, checks.float_dtype(x0, wanted)),
        horizon=shape[0],
        max_steps=checks.count("max_steps", max_steps),
    )


@eqx.filter_jit
def _filter(
    given: dict[str, Any],
    args: tuple[Any, ...],
    x0: Array,
    wanted: Array,
    bounds: tuple[Array, Array] | None,
    previous: Any,
    rtol: Array,
    atol: Array,
    *,
    horizon: int,
    max_steps: int,
) -> FilterSolution:
    dtype, shape = rtol.dtype, (horizon, len(wanted))
    x0, wanted = x0.astype(dtype), wanted.astype(dtype)
    fns = _plans.bind(given, args, x0)
    backup_fn = _arguments.shaped_fn(
        "backup_fn", given["backup_fn"], args, dtype, shape[1]
    )
    lb, ub = _plans.full_bounds(bounds, shape, dtype)

    kept = jnp.zeros(shape, dtype) if previous is None else _plans.shifted(previous[0])
    count = 0 if previous is None else horizon - 1

    def follow(x: Array, t: Array) -> Array:
        u = jnp.where(t < count, kept[t].astype(dtype), backup_fn(x))
        return jnp.clip(jnp.where(jnp.isfinite(u), u, 0), lb[t], ub[t])

    backup = _plans.rollout(fns, x0, follow, horizon)
    init = previous and (backup, _plans.shifted_rows(previous[1]), previous[2])

    def prepare(pinned: Any) -> tuple[Any, _stages.Layout, Array]:
        """While the first input is pinned, the system gets the wanted one instead."""

        def applied(u: Array, t: Array) -> Array:
            return jnp.where(pinned & (t == 0), wanted, u)

        def cost(x: Array, u: Array, t: Array) -> Array:
            return jnp.where(t == 0, (u - wanted) ** 2, _LATER_WEIGHT * u**2).sum()

        changed = fns._replace(
            dynamics=lambda x, u, t: fns.dynamics(x, applied(u, t), t),
            ineq=lambda x, u, t: fns.ineq(x, applied(u, t), t),
            cost=cost,
        )
        problem = changed, x0, backup.inputs, bounds, init, _stage_qp.solve
        return _plans.prepare(*problem, init_name="previous")

    def feasible(found: Solution, result: _sqp.Result) -> Array:
        return (found.status < Status.INFEASIBLE) & (result.violation == 0).all()

    def search() -> tuple[Any, ...]:
        def attempt(carry: tuple[Any, ...]) -> tuple[Any, ...]:
            _, pinned, steps, _ = carry
            model, _, y = prepare(pinned)
            first = jnp.where(pinned, wanted, backup.inputs[0])
            x = _stages.pack(backup.states, backup.inputs.at[0].set(first))
            found = _sqp.minimize(
                model, x, y, rtol, atol, any_point=pinned, max_steps=max_steps, name=""
            )
            safe = pinned & feasible(*found)
            return pinned & ~safe, safe, steps + found[0].steps, found

        allowed = ((lb[0] <= wanted) & (wanted <= ub[0])).all()
        first = jnp.bool_(True), allowed, jnp.int32(0)
        # One trace serves for the shapes and for the loop.
        attempt = jax.jit(attempt)
        blank = attempt.eval_shape((*first, None))[3]
        blank = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), blank)
        return while_loop(
            lambda carry: carry[0],
            lambda carry: attempt((*carry[:3], None)),
            (*first, blank),
        )[1:]

    pinned, steps, outcome = detached(search, looped=True)
    model, layout, _ = prepare(pinned)
    found, result = _solve.differentiable(model, *outcome)
    plan = Plan(*_stages.unpack(layout, x0, found.x))
    plan = plan._replace(
        inputs=plan.inputs.at[0].set(jnp.where(pinned, wanted, plan.inputs[0]))
    )

    # An unfinished plan may break the dynamics: judge it by what its inputs really do.
    tried = _plans.rollout(fns, x0, lambda x, t: stop_gradient(plan.inputs)[t], horizon)
    both = stop_gradient(jnp.stack([_stages.pack(*tried), _stages.pack(*backup)]))
    rows = jax.vmap(prepare(jnp.bool_(False))[0].evaluate)(both)[1]
    excess = stop_gradient(violation(model, rows))
    within = (excess <= result.row_tolerance).all(1)
    broken = jnp.where(within, 0, jax.vmap(largest)(excess))
    safe = feasible(found, result)
    better = (broken[0] < broken[1]) & (found.status < Status.NON_FINITE)
    unsafe = Plan(tried.states, plan.inputs), broken[0]
    plan, broken = optax.tree.where(
        safe, (plan, 0 * rtol), optax.tree.where(better, unsafe, (backup, broken[1]))
    )
    u = plan.inputs[0]
    return FilterSolution(
        u,
        ((u - wanted) ** 2).sum(),
        jnp.where(pinned, jnp.int32(Status.SOLVED), found.status),
        steps,
        found.residual,
        None,
        broken,
        (u != wanted).any(),
        plan,
        layout.unflatten(result.y),
    )
