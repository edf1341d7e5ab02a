"""`solve_nlp` and `nlp_subproblem`."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int, PyTree

from jaxopt_suite import qp
from jaxopt_suite._core import Solution, checks, detached, refuse_derivative
from jaxopt_suite.control import _arguments, _dense, _solve, _sqp
from jaxopt_suite.control._model import Model
from jaxopt_suite.control._step import convexify


class NLPSolution(Solution):
    """A `Solution` with multipliers, for which `f + y'eq + z'ineq + z_box'x` is flat.

    `residual` is the largest of the violation, the Lagrangian's gradient, and each
    multiplier times its slack.

    Attributes:
        y: The multipliers of the equalities, flattened in the order of their leaves.
        z: Those of the inequalities, likewise.
        z_box: Those of the bounds, shaped like x: positive at `ub`, negative at `lb`.
        violation: How far each constraint is broken, or 0 within the tolerance, as a
            `qp.Violation` of flat vectors. It has no derivative.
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
    function and a second-order correction. Each QP may break its constraints at a
    price, as in "Deep FlexQP: Accelerated Nonlinear Programming via Deep Unfolding", so
    an infeasible linearization never stops it.

    The variables and the rows may have any units. `SOLVED` means that the first-order
    conditions hold entry by entry, a Newton step is within the tolerance, and no
    direction of negative curvature was found. `INFEASIBLE` means that the violation has
    a local minimum above 0; x is then the least-violating point found, and another
    start may do better. The matrices are dense, which suits up to a few hundred
    variables. A solved x, multipliers and value have implicit derivatives
    in `args`, the bounds and what the functions close over.

    Args:
        f: The objective, called as `f(x, *args)`.
        x0: The start, a pytree of arrays. It need not be feasible.
        eq_fn: Returns a pytree of arrays that must be 0. Called like `f`.
        ineq_fn: Returns a pytree of arrays that must not be positive.
        lb: Lower bounds: one number for all, or a pytree like `x0` whose leaves
            broadcast. No function is called outside the bounds.
        ub: Upper bounds, likewise.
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
    problem, dtype = _checked(f, x0, eq_fn, ineq_fn, lb, ub, args, init)
    if policy is not None:
        checks.instance("policy", policy, qp.DeepFlexQP, "a qp.DeepFlexQP")
    return _solve_nlp(
        problem,
        policy,
        *_solve.tolerances(rtol, atol, dtype),
        max_qp_steps=checks.count("max_qp_steps", max_qp_steps, 1),
        **checks.loop_options(max_steps, history, progress),
    )


def nlp_subproblem(
    f: Callable[..., ArrayLike],
    x0: PyTree[ArrayLike],
    *,
    eq_fn: Callable[..., Any] | None = None,
    ineq_fn: Callable[..., Any] | None = None,
    lb: PyTree[ArrayLike] | None = None,
    ub: PyTree[ArrayLike] | None = None,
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
        args: Likewise.
        init: Likewise.

    Returns:
        The arguments of `qp.solve_qp`, whose solution is the flattened step.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxopt_suite import control, qp
        >>> problem = control.nlp_subproblem(
        ...     lambda x: x @ x, jnp.zeros(2), eq_fn=lambda x: x[0] + x[1] - 1
        ... )
        >>> print(problem["A"], problem["b"], qp.solve_qp(**problem).success)
        [[1. 1.]] [1.] True
    """
    problem, dtype = _checked(f, x0, eq_fn, ineq_fn, lb, ub, args, init)
    return _subproblem(problem, *_solve.tolerances(None, None, dtype))


class _Problem(eqx.Module):
    fns: tuple[Any, Any, Any]
    x0: Any
    bounds: tuple[Any, Any] | None
    args: tuple[Any, ...]
    init: Any


def _checked(
    f: Any, x0: Any, eq_fn: Any, ineq_fn: Any, lb: Any, ub: Any, args: Any, init: Any
) -> tuple[_Problem, Any]:
    _arguments.functions({"f": f}, {"eq_fn": eq_fn, "ineq_fn": ineq_fn})
    x0 = jax.tree.map(lambda x: checks.real_array("x0", x), x0)
    leaves, structure = jax.tree.flatten(x0)
    if not sum(x.size for x in leaves):
        raise ValueError(f"x0 must hold a number, got {structure} with none.")

    def bound(name: str, value: Any, fill: float) -> list[Array]:
        given = [value] * len(leaves)
        if structure.num_nodes > 1 and jax.tree.structure(value).num_nodes > 1:
            try:
                given = structure.flatten_up_to(value)
            except ValueError:
                raise ValueError(
                    f"{name} must be a number or have the structure {structure} of x0, "
                    f"got {jax.tree.structure(value)}."
                ) from None
        pairs = zip(given, leaves, strict=True)
        return [_arguments.bound(name, x, like.shape, fill) for x, like in pairs]

    bounds = None
    if lb is not None or ub is not None:
        bounds = bound("lb", lb, -jnp.inf), bound("ub", ub, jnp.inf)
    if init is not None:
        checks.instance("init", init, NLPSolution, "an earlier result of solve_nlp")
        wanted, found = (jax.tree.map(jnp.shape, x) for x in (x0, init.x))
        if jax.tree.flatten(wanted) != jax.tree.flatten(found):
            raise ValueError(f"init.x must have x0's shapes {wanted}, got {found}.")
        init = init.x, init.y, init.z, init.z_box, init.status
    args = checks.arguments(args)
    data = filter(eqx.is_array, jax.tree.leaves(args))
    floats = [x for x in leaves if jnp.issubdtype(x.dtype, jnp.floating)]
    typed = [x for x in floats if not getattr(x, "weak_type", False)]
    dtype = checks.float_dtype(*(typed or data))
    return _Problem((f, eq_fn, ineq_fn), x0, bounds, args, init), dtype


def _prepare(
    problem: _Problem, dtype: Any, **qp_options: Any
) -> tuple[Model, Array, Array, list[int], Callable[[Array], Any]]:
    """Returns the model, the start, where the blocks of rows end, and x's shape."""

    def flat(tree: Any) -> Array:
        pairs = zip(jax.tree.leaves(tree), jax.tree.leaves(problem.x0), strict=True)
        parts = [jnp.broadcast_to(x, like.shape).ravel() for x, like in pairs]
        return jnp.concatenate(parts, dtype=dtype)

    x, unravel = ravel_pytree(jax.tree.map(lambda x: jnp.asarray(x, dtype), problem.x0))
    f, eq_fn, ineq_fn = problem.fns
    fns = (
        _arguments.shaped_fn("f", f, problem.args, dtype),
        _arguments.rows_fn("eq_fn", eq_fn, problem.args, dtype),
        _arguments.rows_fn("ineq_fn", ineq_fn, problem.args, dtype),
    )
    model, ends = _dense.dense_model(
        lambda x: tuple(fn(unravel(x)) for fn in fns),
        x,
        problem.bounds and (flat(problem.bounds[0]), flat(problem.bounds[1])),
        **qp_options,
    )
    if problem.init is None:
        return model, x, jnp.zeros_like(model.lower), ends, unravel
    x, y, z, z_box, status = problem.init
    checks.shape("init.y", y, ends[0], because="to match eq_fn")
    checks.shape("init.z", z, ends[1] - ends[0], because="to match ineq_fn")
    y = jnp.concatenate([y, z, flat(z_box)], dtype=dtype)[: len(model.lower)]
    return model, flat(x), _sqp.warm_multipliers(model, y, status), ends, unravel


@eqx.filter_jit
def _solve_nlp(
    problem: _Problem,
    policy: qp.DeepFlexQP | None,
    rtol: Array,
    atol: Array,
    *,
    max_qp_steps: int,
    **options: Any,
) -> NLPSolution:
    model, x, y, ends, unravel = _prepare(
        problem, rtol.dtype, max_steps=max_qp_steps, policy=policy
    )
    found, result = _solve.solve(model, x, y, rtol, atol, name="solve_nlp", **options)

    def by_block(rows: Array) -> tuple[Array, Array, Array]:
        eq, ineq, box = jnp.split(rows, ends)
        return eq, ineq, box if len(box) else jnp.zeros_like(x)

    y, z, z_box = by_block(result.y)
    return NLPSolution(
        unravel(found.x),
        found.value,
        found.status,
        found.steps,
        found.residual,
        found.history,
        y,
        z,
        unravel(z_box),
        qp.Violation(*by_block(result.violation)),
        result.qp_steps,
    )


@eqx.filter_jit
def _subproblem(problem: _Problem, rtol: Array, atol: Array) -> dict[str, Any]:
    model, x, y, ends, _ = _prepare(problem, rtol.dtype)

    def build() -> dict[str, Any]:
        state, _ = _sqp.start(model, x, y, rtol, atol)
        point, search = state.point, state.search
        quadratic, *_ = convexify(model, state.scales, point, search.damping)
        vectors = model.lower - point.rows, model.upper - point.rows, search.penalty
        return _dense.qp_arguments(quadratic, vectors, ends)

    data = model.evaluate(x), model.lower, model.upper
    found = detached(build, looped=True), data
    return refuse_derivative(found, "nlp_subproblem has no derivative.")[0]
