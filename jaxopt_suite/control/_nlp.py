"""`solve_nlp` and `nlp_subproblem`."""

from collections.abc import Callable, Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int, PyTree

from jaxopt_suite import qp
from jaxopt_suite._core import (
    Objective,
    Solution,
    checks,
    detached,
    filter_jit,
    settings,
    solve,
)
from jaxopt_suite.control import _arguments, _dense
from jaxopt_suite.control._sqp._method import convexify, subproblem
from jaxopt_suite.control._sqp._model import Model
from jaxopt_suite.control._sqp._soft_rows import with_prices
from jaxopt_suite.control._sqp._solver import SQP, warm_multipliers


class NLPSolution(Solution):
    """A `Solution` with multipliers, at which the Lagrangian is stationary.

    That is `f + y'eq + z'ineq + z_box'x`. `residual` is the largest of the violation,
    the Lagrangian's gradient, and each multiplier times its slack.

    Attributes:
        y: The multipliers of the equalities, flattened in the order of their leaves.
        z: Those of the inequalities, likewise.
        z_box: Those of the bounds, shaped like x: positive at `ub`, negative at `lb`.
        violation: How far each constraint is violated, or 0 within the tolerance, as
            a `qp.Violation` of flat vectors. It has no derivative.
        qp_steps: The steps of all the QPs together.
    """

    y: Float[Array, "*batch equalities"]
    z: Float[Array, "*batch inequalities"]
    z_box: PyTree[Array]
    violation: qp.Violation
    qp_steps: Int[Array, "*batch"]


def solve_nlp(
    f: Callable[..., ArrayLike],
    x0: PyTree[ArrayLike],
    *,
    eq_fn: Callable[..., Any] | None = None,
    ineq_fn: Callable[..., Any] | None = None,
    lb: PyTree[ArrayLike] | None = None,
    ub: PyTree[ArrayLike] | None = None,
    penalty: ArrayLike | Mapping[str, ArrayLike | None] | None = None,
    args: tuple[Any, ...] = (),
    init: NLPSolution | None = None,
    policy: qp.DeepFlexQP | None = None,
    max_qp_steps: int = 10_000,
    rtol: ArrayLike | None = None,
    atol: ArrayLike | None = None,
    max_steps: int = 200,
    history: bool = False,
    progress: bool = False,
) -> NLPSolution:
    """Finds a local minimum of a smooth function under smooth constraints.

    Minimizes `f(x)` subject to `eq_fn(x) = 0`, `ineq_fn(x) <= 0` and `lb <= x <= ub` by
    sequential quadratic programming, with exact Hessians, a line search on the l1 merit
    function and a second-order correction. Each QP may violate its constraints at a
    penalty, as in "Deep FlexQP: Accelerated Nonlinear Programming via Deep Unfolding",
    so an infeasible linearization never stops it.

    The variables and the rows may have any units. `SOLVED` means that the first-order
    conditions hold entry by entry, a Newton step is within the tolerance, and no
    direction of negative curvature was found. `INFEASIBLE` means that the violation has
    a local minimum above 0; x is then the least-violating point found, and another
    start may do better. The matrices are dense, which suits up to a few hundred
    variables. A solved x, multipliers and value have implicit derivatives
    in `args`, the bounds, the penalties and what the functions close over.

    Args:
        f: The objective, called as `f(x, *args)`.
        x0: The start, a pytree or an Equinox model. It need not be feasible.
        eq_fn: Returns a pytree of arrays that must be 0. Called like `f`.
        ineq_fn: Returns a pytree of arrays that must not be positive.
        lb: Lower bounds: one number for all, or a pytree like `x0` whose leaves
            broadcast. No function is called outside the bounds.
        ub: Upper bounds, likewise.
        penalty: Makes constraints soft, at this cost for each unit of violation. That
            optimum is `SOLVED`, and `value` includes the cost. One number for all, or a
            dict with a number or a vector for "eq" or "ineq". What is None, inf or left
            out is hard, as the bounds always are.
        args: Further arguments of all three functions.
        init: An earlier solution, whose point and multipliers replace `x0`.
        policy: Solves the QPs by the ADMM with this learned policy.
        max_qp_steps: The budget of each QP, such as `Certificate.budget` gives. A QP
            that it cuts short still gives a step, and the status stays exact. One that
            gained nothing is tried from a cold start; if that keeps failing, the status
            is `STALLED`.
        rtol: The tolerance on each entry of the Lagrangian's gradient and on each
            constraint, relative to its own terms, and on each variable, relative to its
            size. By default 1e-8, or 1e-4 in float32.
        atol: An absolute tolerance on the gradient and the constraints. By default 0.
        max_steps: The limit on the steps. x is then the last iterate.
        history: Whether to record the objective and the residual.
        progress: Whether to show a bar.

    Returns:
        An `NLPSolution`.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxopt_suite import control
        >>> found = control.solve_nlp(
        ...     lambda p: p["a"] + p["b"],
        ...     {"a": 0.0, "b": 0.0},  # where the circle has no linearization
        ...     eq_fn=lambda p: p["a"] ** 2 + p["b"] ** 2 - 2,
        ... )
        >>> print(found.success, f"{found.x['a']:.2f} {found.x['b']:.2f}")
        True -1.00 -1.00
    """
    given = f, x0, args, eq_fn, ineq_fn, lb, ub, penalty
    problem = _Program(*given, policy, max_qp_steps)
    return solve(_DenseSQP(rtol, atol), problem, init, max_steps, history, progress)


def nlp_subproblem(
    f: Callable[..., ArrayLike],
    x0: PyTree[ArrayLike],
    *,
    eq_fn: Callable[..., Any] | None = None,
    ineq_fn: Callable[..., Any] | None = None,
    lb: PyTree[ArrayLike] | None = None,
    ub: PyTree[ArrayLike] | None = None,
    penalty: ArrayLike | Mapping[str, ArrayLike | None] | None = None,
    args: tuple[Any, ...] = (),
    init: NLPSolution | None = None,
) -> dict[str, Any]:
    """Returns the QP of the first step that `solve_nlp` would take.

    Under `jax.vmap` it gives a family for `qp.train_policy` and `qp.pac_bayes_bound`.
    For the QPs of later steps, pass as `init` a solve that `max_steps` cut short. It
    has no derivative.

    Args:
        f: As for `solve_nlp`.
        x0: Likewise.
        eq_fn: Likewise.
        ineq_fn: Likewise.
        lb: Likewise.
        ub: Likewise.
        penalty: Likewise.
        args: Likewise.
        init: Likewise.

    Returns:
        The arguments of `qp.solve_qp`, whose solution is the flattened step. Their
        `init` is the warm start that `solve_nlp` gives it.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxopt_suite import control, qp
        >>> problem = control.nlp_subproblem(
        ...     lambda x: x @ x, jnp.zeros(2), eq_fn=lambda x: x[0] + x[1] - 1
        ... )
        >>> print(problem["A"], problem["b"], qp.solve_qp(**problem).success)
        [[1. 1.]] [1.] True
    """
    if init is not None:
        checks.instance("init", init, NLPSolution, "an earlier NLPSolution")
    return _first_qp(_Program(f, x0, args, eq_fn, ineq_fn, lb, ub, penalty), init)


@filter_jit
def _first_qp(problem: "_Program", init: NLPSolution | None) -> dict[str, Any]:
    def build() -> dict[str, Any]:
        method = settings.in_dtype(SQP(None, None), problem.dtype)
        setup = method.prepare(*problem.start(init))
        model, state = setup.model, method.init(setup, None, None)
        at = model, state.scales, state.point
        quadratic, _, _ = convexify(*at, state.search.damping)
        task = subproblem(*at, state.search, method.rtol)
        return _dense.qp_arguments(quadratic, task, model.by_kind)[0]

    return detached(build, looped=True, refusal="nlp_subproblem has no derivative.")


class _DenseSQP(SQP):
    name, solution, resumes = "solve_nlp", NLPSolution, NLPSolution


class _Program(Objective):
    """The arguments of `solve_nlp`. A bound is a list with an array for each leaf."""

    eq_fn: Any
    ineq_fn: Any
    bounds: tuple[list[Array], list[Array]] | None
    penalty: dict[str, Array] | None
    policy: qp.DeepFlexQP | None
    max_qp_steps: int

    def __init__(
        self,
        f: Any,
        x0: Any,
        args: Any,
        eq_fn: Any,
        ineq_fn: Any,
        lb: Any,
        ub: Any,
        penalty: Any,
        policy: Any = None,
        max_qp_steps: Any = 1,
    ) -> None:
        super().__init__(f, x0, args)
        # Python numbers and integers follow the dtype of `args`.
        floats = filter(eqx.is_inexact_array, jax.tree.leaves(x0))
        if all(getattr(leaf, "weak_type", False) for leaf in floats):
            data = filter(eqx.is_array, jax.tree.leaves(self.args))
            self.unknowns, _ = checks.parameters("x0", x0, checks.float_dtype(*data))
        self.eq_fn = checks.optional_function("eq_fn", eq_fn)
        self.ineq_fn = checks.optional_function("ineq_fn", ineq_fn)
        self.bounds = None
        if lb is not None or ub is not None:
            self.bounds = (
                self._bound("lb", lb, -jnp.inf),
                self._bound("ub", ub, jnp.inf),
            )
        self.penalty = _arguments.penalties(penalty, {"eq": eq_fn, "ineq": ineq_fn})
        if policy is not None:
            checks.instance("policy", policy, qp.DeepFlexQP, "a qp.DeepFlexQP")
        self.policy = policy
        self.max_qp_steps = checks.count("max_qp_steps", max_qp_steps, 1)

    def _bound(self, name: str, value: Any, fill: float) -> list[Array]:
        leaves, structure = jax.tree.flatten(self.unknowns, is_leaf=lambda x: x is None)
        given = [value] * len(leaves)
        if structure.num_nodes > 1 and jax.tree.structure(value).num_nodes > 1:
            try:
                given = structure.flatten_up_to(value)
            except ValueError:
                raise ValueError(
                    f"{name} must be a number or have the structure {structure} of x0, "
                    f"got {jax.tree.structure(value)}."
                ) from None
        return [
            _arguments.bound(name, x, leaf.shape, fill)
            for x, leaf in zip(given, leaves, strict=True)
            if leaf is not None
        ]

    def _flat(self, tree: Any) -> Array:
        pairs = zip(jax.tree.leaves(tree), jax.tree.leaves(self.unknowns), strict=True)
        parts = [jnp.broadcast_to(x, leaf.shape).ravel() for x, leaf in pairs]
        return jnp.concatenate(parts, dtype=self.dtype)

    def _evaluate(self, x: Array) -> tuple[Array, Array, Array]:
        point, given = self.whole(x), (self.args, self.dtype)
        return (
            _arguments.shaped_fn("f", self.f, *given)(point),
            _arguments.rows_fn("eq_fn", self.eq_fn, *given)(point),
            _arguments.rows_fn("ineq_fn", self.ineq_fn, *given)(point),
        )

    def model(self) -> Model:
        bounds: Any = self.bounds and tuple(map(self._flat, self.bounds))
        options = {"max_steps": self.max_qp_steps, "policy": self.policy}
        model = _dense.dense_model(
            self._evaluate, self.x0, bounds, self.as_tree, **options
        )
        if self.penalty is None:
            return model
        eq, ineq, _ = model.by_kind(model.lower)
        shapes = {
            "eq": eq.shape,
            "ineq": ineq.shape,
            "box": (self.size * bool(bounds),),
        }
        prices = _arguments.prices(self.penalty, shapes)
        prices = list(map(jnp.broadcast_to, prices, shapes.values()))
        return with_prices(model, jnp.concatenate(prices, dtype=self.dtype))

    def start(self, init: Any) -> tuple["_Program", Any]:
        if init is None:
            return self, (self.x0, None)
        x = self.vector("init.x", init.x)
        _, eq, ineq = jax.eval_shape(self._evaluate, x)
        checks.shape("init.y", init.y, eq.size, because="to match eq_fn")
        checks.shape("init.z", init.z, ineq.size, because="to match ineq_fn")
        box = [self._flat(init.z_box)] if self.bounds else []
        y = jnp.concatenate([init.y, init.z, *box], dtype=self.dtype)
        return self, (x, warm_multipliers(y, init.status))
