"""`safety_filter`: the least change of an input that leaves a safe plan possible."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float

from jaxopt_suite import qp
from jaxopt_suite._core import (
    Solution,
    Status,
    checks,
    do_while,
    is_among,
    is_valid,
    solve,
    stop_gradient,
)
from jaxopt_suite._kernels import Backend
from jaxopt_suite._numerics import finite_or_zero, largest
from jaxopt_suite.control import _arguments
from jaxopt_suite.control._problem import (
    ControlProblem,
    Function,
    Plan,
    QPOptions,
    shifted,
    shifted_rows,
)
from jaxopt_suite.control._sqp._derivative import Outcome
from jaxopt_suite.control._sqp._model import Model
from jaxopt_suite.control._sqp._solver import SQP
from jaxopt_suite.control._stage_admm import StageQP
from jaxopt_suite.control._stages import AnyRows, Functions, pack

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
        subproblem: Likewise.
    """

    violation: Float[Array, "*batch"]
    modified: Bool[Array, "*batch"]
    plan: Plan
    multipliers: AnyRows


class SampledFilterSolution(FilterSolution):
    """The result with a `sample_key`."""

    subproblem: StageQP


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
    state_lb: ArrayLike | None = None,
    state_ub: ArrayLike | None = None,
    backup_fn: Function | None = None,
    args: tuple[Any, ...] = (),
    previous: FilterSolution | None = None,
    policy: qp.DeepFlexQP | None = None,
    max_qp_steps: int | None = None,
    sample_key: Array | None = None,
    backend: Backend = "auto",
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
        state_lb: Lower bounds on the states, as for `solve_ocp`.
        state_ub: Upper bounds on the states.
        backup_fn: Returns the input that keeps a state in the terminal set, called as
            `backup_fn(x, *args)`. It extends the previous plan, or gives the first
            guess. By default it returns zeros.
        args: Further arguments of all the functions.
        previous: The result of the time step before, whose input was applied. Its plan
            is shifted, and is the start and the fallback. See `cold_start`.
        policy: As for `solve_ocp`. Safety does not rest on it: each plan is tested.
        max_qp_steps: Likewise.
        sample_key: Likewise.
        backend: Likewise.
        rtol: Likewise.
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
        "dynamics_fn": dynamics_fn,
        "ineq_fn": ineq_fn,
        "state_ineq_fn": state_ineq_fn,
        "terminal_ineq_fn": terminal_ineq_fn,
        "terminal_eq_fn": terminal_eq_fn,
        "backup_fn": backup_fn,
    }
    x0, wanted = _arguments.vector("x0", x0), _arguments.vector("wanted", wanted)
    horizon = checks.count("horizon", horizon, 1)
    if previous is not None:
        expected = "an earlier result of safety_filter"
        checks.instance("previous", previous, FilterSolution, expected)
    options = QPOptions.checked(policy, max_qp_steps, sample_key, backend)
    given = fns, args, x0, wanted, horizon, (lb, ub), (state_lb, state_ub), options
    problem = _Filtering(*given).after("previous", "plan", previous)
    method = (_FilterSQP if sample_key is None else _SamplingSQP)(rtol, atol)
    return solve(method, problem, None, max_steps, False, False)


class _Search(NamedTuple):
    """One run of the SQP. Its steps include those of the run before."""

    found: Solution
    outcome: Outcome
    multipliers: AnyRows
    pinned: Array

    @property
    def safe(self) -> Array:
        ended = Status.SOLVED, Status.MAX_STEPS, Status.STALLED
        return is_among(self.found.status, *ended) & ~self.outcome.point.violation.any()


class _Filtering(ControlProblem):
    """The problem of `safety_filter`, whose `u` is the wanted input.

    Attributes:
        pinned: Whether the system gets that input first, whatever the plan says. Any
            safe plan will then do.
    """

    pinned: Any

    def __init__(self, *given: Any) -> None:
        super().__init__(*given)
        self.pinned = False

    def pin(self, pinned: Array) -> Self:
        return eqx.tree_at(lambda problem: problem.pinned, self, pinned)

    def functions(self) -> Functions:
        fns = super().functions()

        def applied(u: Array, t: Array) -> Array:
            return jnp.where(self.pinned & (t == 0), self.u, u)

        def cost(x: Array, u: Array, t: Array) -> Array:
            return jnp.where(t == 0, (u - self.u) ** 2, _LATER_WEIGHT * u**2).sum()

        return fns._replace(
            dynamics=lambda x, u, t: fns.dynamics(x, applied(u, t), t),
            ineq=lambda x, u, t: fns.ineq(x, applied(u, t), t),
            cost=cost,
        )

    def model(self) -> Model:
        return super().model()._replace(any_point=self.pinned)

    def backup(self) -> Plan:
        """Follows the rest of the previous plan, and then `backup_fn`."""
        backup_fn = self.shaped_fn("backup_fn", len(self.u))
        lb, ub = self.input_bounds()

        def follow(x: Array, t: Array) -> Array:
            planned = shifted(self.earlier.plan.inputs)[t].astype(self.dtype)
            left = (t < self.horizon - 1) & ~self.earlier.cold
            u = jnp.where(left, planned, backup_fn(x))
            return jnp.clip(finite_or_zero(u), lb[t], ub[t])

        return self.rollout(follow)

    def as_applied(self, plan: Plan) -> Plan:
        first = jnp.where(self.pinned, self.u, plan.inputs[0])
        return plan._replace(inputs=plan.inputs.at[0].set(first))

    def plan(self, x: Array) -> Plan:
        return self.as_applied(super().whole(x))

    def whole(self, x: Array) -> Any:
        return x

    def start(self, init: Any) -> tuple[Self, Any]:
        rows = shifted_rows(self.earlier_rows("previous"))
        return self, self.packed(self.as_applied(init), rows)

    def _search(self, loop_fn: Callable[..., Any], method: SQP, guess: Plan) -> _Search:
        """Looks for a safe plan with the wanted input, and else for the nearest."""

        @jax.jit  # one trace serves for the shapes and for the loop
        def search(pinned: Array, steps: Array, sample: Any) -> _Search:
            problem = self.with_earlier(self.earlier._replace(subproblem=sample))
            found, outcome, fields = loop_fn(method, problem.pin(pinned), guess)
            found = dataclasses.replace(found, steps=steps + found.steps)
            return _Search(found, outcome, fields["multipliers"], pinned)

        def attempt(last: _Search) -> tuple[_Search, Array]:
            found = search(last.pinned, last.found.steps, last.outcome.sample)
            again = found.pinned & ~found.safe
            return found._replace(pinned=found.pinned & found.safe), again

        lb, ub = self.input_bounds()
        allowed = ((lb[0] <= self.u) & (self.u <= ub[0])).all()
        sample = self.model().sample
        shapes = search.eval_shape(allowed, jnp.int32(0), sample)
        blank = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes)
        outcome = blank.outcome._replace(sample=sample)
        return do_while(attempt, blank._replace(pinned=allowed, outcome=outcome))

    def run(self, loop_fn: Callable[..., Any], method: Any, init: None) -> Any:
        backup = self.backup()
        search = self._search(loop_fn, method, backup)
        found, plan = search.found, self.pin(search.pinned).plan(search.outcome.point.x)
        # An unfinished plan may violate the dynamics: judge what its inputs really do.
        tried, model = self.rollout(lambda x, t: plan.inputs[t]), self.model()
        _, c = jax.vmap(model.evaluate)(jnp.stack([pack(*tried), pack(*backup)]))
        within = (model.violation(c) <= search.outcome.row_tolerance).all(1)
        own, of_backup = jnp.where(within, 0, largest(model.violation(c), 1))
        backs_up = ~search.safe & ~((own < of_backup) & is_valid(found.status))
        fields = self.fields(tried) | {
            "status": jnp.where(search.pinned, jnp.int32(Status.SOLVED), found.status),
            "residual": search.outcome.point.residual,
            "violation": jnp.where(search.safe, 0, jnp.where(backs_up, of_backup, own)),
            "multipliers": search.multipliers,
        }
        fields |= self.sample_field(search.outcome.sample)
        return found, (search, backs_up), fields

    def fields(self, plan: Plan) -> dict[str, Any]:
        """Those of the solution that follow from its plan."""
        u = plan.inputs[0]
        value, modified = ((u - self.u) ** 2).sum(), (u != self.u).any()
        return {"x": u, "value": value, "modified": modified, "plan": plan}


class _FilterSQP(SQP):
    solution = FilterSolution

    def differentiate(self, problem: Any, found: Any, state: Any) -> dict[str, Any]:
        """Chooses the plan. The backup plan has the derivative of its rollout."""
        (search, backs_up), valid = state, is_valid(found.status)
        given = problem.x0, problem.u
        given = optax.tree.where(valid, given, stop_gradient(given))
        problem = eqx.tree_at(lambda p: (p.x0, p.u), problem.pin(search.pinned), given)
        solved = super().differentiate(problem, search.found, search.outcome)
        plan = problem.plan(solved["x"])
        plan = plan._replace(
            states=jnp.where(search.safe, plan.states, found.plan.states)
        )
        plan = optax.tree.where(backs_up, problem.backup(), plan)
        return problem.fields(plan) | {"multipliers": solved["multipliers"]}


class _SamplingSQP(_FilterSQP):
    solution = SampledFilterSolution
