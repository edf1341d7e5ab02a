"""Frank-Wolfe: minimization over a set that is known by its linear oracle."""

from collections.abc import Callable
from typing import Any, Literal

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike
from jaxtyping import Array, PyTree

from jaxopt_suite._core import (
    RUNNING,
    Report,
    Status,
    checks,
    envelope,
    first_status,
    flatten,
    implicit_root,
    iterate,
    refuse_derivative,
    stop_gradient,
)
from jaxopt_suite._kernels import vary_like
from jaxopt_suite._numerics import safe_norm
from jaxopt_suite.sets import Box, Product
from jaxopt_suite.sets._internal import (
    BudgetSet,
    SimpleSet,
    check_set,
    exact,
    linear_min,
    violation,
)
from jaxopt_suite.solvers._certified import (
    CertifiedSolution,
    Mean,
    Resume,
    WarmStart,
    gap_report,
    gap_tolerances,
    value_range,
    warm_start,
)
from jaxopt_suite.solvers._frank_wolfe_steps import Iteration, Point, State
from jaxopt_suite.solvers._problem import Problem, is_valid, settings_status

_NEED_SMOOTHNESS = "short", "primal_dual"
_RULES = "open_loop", "adaptive", "line_search", "primal_dual_line_search"


def _on_vectors(convex_set: Any, problem: Problem) -> Callable[[Array], Array]:
    def oracle(c: Array) -> Array:
        vertex = linear_min(convex_set, problem.as_tree(c))
        return vary_like(flatten("convex_set's result", vertex, c.dtype)[0], c)

    return oracle


def _parts(convex_set: Any, x: Any) -> np.ndarray:
    """Numbers the set's independent factors, and gives each entry of x its own."""
    size = sum(leaf.size for leaf in jax.tree.leaves(x))
    if not isinstance(convex_set, Product):
        return np.arange(size) * isinstance(convex_set, Box)
    found = [np.zeros(0, int)]

    def add(factor: Any, part: Any) -> None:
        found.append(sum(map(len, found)) + _parts(factor, part))

    convex_set._map(add, "x0", x)
    return np.concatenate(found)


def _repaired(iteration: Iteration, convex_set: Any, as_tree: Any, x: Array) -> Point:
    """Returns the start if it is feasible, or else its projection or a vertex."""
    if isinstance(convex_set, SimpleSet | BudgetSet):
        return iteration.at(Mean.of(convex_set.project(x)))
    slack = 16 * jnp.finfo(x.dtype).eps * abs(x).max()
    inside = (violation(convex_set, as_tree(x)) <= slack).all()
    # Outside the set f may have no gradient, and then any vertex will do.
    gradient = iteration.at(Mean.of(x)).gradient
    vertex = iteration.oracle(jnp.where(jnp.isfinite(gradient), gradient, 0))
    return iteration.at(Mean.of(jnp.where(inside | ~jnp.isfinite(x).all(), x, vertex)))


def _resumed(iteration: Iteration, point: Point, resume: Resume, gap: Array) -> State:
    """Starts again, with the longer steps of an earlier time if the gap has grown."""
    state = iteration.start(point, iteration.at(Mean.of(resume.witness)), resume.count)
    shrink = jnp.sqrt(gap / (state.record.value - state.record.bound))
    count = jnp.floor(resume.count * jnp.where(shrink < 1, shrink, 1))
    return state._replace(count=jnp.where(jnp.isfinite(gap), count, 0))


def _attach_derivatives(
    problem: Problem, convex_set: Any, iteration: Iteration, x: Array, valid: Array
) -> tuple[Array, Array]:
    """Differentiates x as a fixed point of projected gradient descent."""
    point = iteration.at(Mean.of(x))
    vertex = iteration.oracle(point.gradient)
    length = safe_norm(x - vertex) + safe_norm(x)
    curvature = jnp.maximum(
        iteration.secant_curvature(point, vertex), safe_norm(point.gradient) / length
    )
    if isinstance(convex_set, Box):  # its entries may each have their own units
        width = iteration.oracle(-jnp.ones_like(x)) - iteration.oracle(jnp.ones_like(x))
        slopes = jnp.maximum(iteration.gradient_range(point), abs(point.gradient))
        curvature = jnp.where(width > 0, slopes / width, curvature)
    rate = jnp.where(curvature > 0, 1 / curvature, 1)
    x = implicit_root(
        lambda x: x - convex_set.project(x - rate * jax.grad(problem)(x)),
        x,
        valid=valid,
    )

    # At a minimum this is f. It is stationary in x, and it sees the set's own data.
    def forward_backward(x: Array) -> Array:
        value, gradient = jax.value_and_grad(problem)(x)
        move = convex_set.project(x - rate * gradient) - x
        return value + ((gradient + move / (2 * rate)) * move).sum()

    return x, envelope(forward_backward, x, valid=valid)


@eqx.filter_jit
def _frank_wolfe(
    f: Callable[..., Any],
    convex_set: Any,
    x0: Any,
    rest: Any,
    args: tuple[Any, ...],
    penalty_fn: Callable[..., Any] | None,
    numbers: tuple[Array | None, tuple[Array, Array], WarmStart | None],
    *,
    method: str,
    step_rule: str,
    gap_every: int,
    convex: bool,
    **options: Any,
) -> CertifiedSolution:
    x0, as_tree = flatten("x0", stop_gradient(x0))
    smoothness, tolerances, warm = stop_gradient(numbers)
    problem, fixed_set = Problem(f, args, as_tree, rest), stop_gradient(convex_set)

    def penalty(x: Array) -> Array:
        if penalty_fn is None:
            return jnp.zeros((), x.dtype)
        value = checks.objective("penalty_fn", penalty_fn(problem.whole(x), *args))
        return jnp.asarray(value, x.dtype)

    oracle, exact_set = _on_vectors(fixed_set, problem), exact(fixed_set)
    approximate = jax.tree.structure(exact_set) != jax.tree.structure(fixed_set)
    x0 = vary_like(x0, problem(x0), penalty(x0), oracle(x0), numbers)
    iteration = Iteration(
        f=problem,
        penalty_fn=lambda x: stop_gradient(penalty(x)),
        oracle=lambda c: stop_gradient(oracle(c)),
        exact_oracle=_on_vectors(exact_set, problem) if approximate else None,
        origin=x0,
        method=method,
        step_rule=step_rule,
        smoothness=smoothness,
        gap_every=gap_every,
    )
    point = _repaired(iteration, fixed_set, as_tree, x0)
    iteration.origin = point.x.value
    state = iteration.start(point, point, jnp.zeros((), x0.dtype))
    first, parts = point.value, _parts(fixed_set, as_tree(x0))
    span = first - state.record.bound
    # With a zero cost, only the set itself can make the oracle fail.
    broken = ~jnp.isfinite(iteration.oracle(jnp.zeros_like(x0))).all()
    unbounded = jnp.isinf(iteration.oracle(jnp.ones_like(x0))).any()
    unbounded |= jnp.isinf(iteration.oracle(-jnp.ones_like(x0))).any()
    fields = jax.tree.leaves(eqx.filter(fixed_set, eqx.is_inexact_array))
    has_nan = jnp.stack([jnp.isnan(x).any() for x in (x0, *fields)]).any()
    fault = first_status(
        (has_nan, Status.NON_FINITE),
        (broken | unbounded, Status.INVALID_INPUT),
        (True, settings_status(tolerances, smoothness)),
    )
    if warm is not None:
        x, resume, gap = warm
        x = vary_like(x, x0)
        # A set that cannot judge a point is taken to hold its own earlier solution.
        trusted = jnp.isposinf(violation(fixed_set, as_tree(x))).any()
        found = iteration.at(Mean.of(x)), _repaired(iteration, fixed_set, as_tree, x)
        point = optax.tree.where(trusted, *found)
        state = _resumed(iteration, point, vary_like(resume, x0), gap)

    def step(state: State) -> State:
        following = iteration.step(state)
        before, after = state.point, following.point
        rise = (before.gradient * (after.x.value - before.x.value)).sum()
        noise = jnp.finfo(x0.dtype).eps ** 0.5 * (abs(before.value) + span)
        record = following.record
        bent = (after.smooth < before.smooth + rise - noise) | (
            record.bound > record.value + noise
        )
        status = first_status(
            (convex & bent, Status.NON_CONVEX), (True, following.status)
        )
        return following._replace(status=status)

    def report(state: State) -> Report:
        status = first_status((fault != RUNNING, fault), (True, state.status))
        record, point = state.record, state.point
        gap = record.value - record.bound
        if not convex:
            known = state.vertex is not None and not approximate
            vertex = state.vertex if known else iteration.certify(point.gradient)
            assert vertex is not None
            record = record._replace(x=point.x.value, value=point.value)
            gap = iteration.gap(point, vertex)

        def each_part() -> Array:
            return iteration.each_part_passes(
                record.x, jnp.asarray(parts), tolerances[0]
            )

        size = value_range(span, first - record.value)
        test = each_part if parts.any() else None
        return gap_report(record, gap, size, tolerances, status, test)

    found, state = iterate(
        step,
        report,
        vary_like(state, x0),
        name="Frank-Wolfe",
        best_by="last" if convex else "value",
        **options,
    )
    valid = is_valid(found)
    x, value = found.x, found.value
    if isinstance(convex_set, SimpleSet | BudgetSet):
        x, moving = _attach_derivatives(problem, convex_set, iteration, x, valid)
        value = _with_derivative_of(value, moving)
    else:
        refuse_derivative(
            (problem(x), penalty(x), _on_vectors(convex_set, problem)(x)),
            "frank_wolfe has derivatives only over a set with `project`. Call it on "
            "stop_gradient of the data; then differentiate f at the solution.",
        )
    sound = convex & (found.status != Status.NON_CONVEX) & (fault == RUNNING)
    bound = _with_derivative_of(found.value - found.residual, value)
    return CertifiedSolution(
        x=problem.whole(x),
        value=value,
        status=found.status,
        steps=found.steps,
        residual=jnp.where(sound | (not convex), found.residual, jnp.inf),
        history=found.history,
        lower_bound=jnp.where(sound & jnp.isfinite(bound), bound, -jnp.inf),
        _resume=Resume(state.record.witness, state.count),
    )


def _with_derivative_of(value: Array, other: Array) -> Array:
    return value + jnp.where(jnp.isfinite(other), other - stop_gradient(other), 0)


def frank_wolfe(
    f: Callable[..., Any],
    convex_set: Any,
    x0: PyTree[ArrayLike],
    *,
    args: tuple[Any, ...] = (),
    method: Literal["optimistic", "vanilla", "heavy_ball"] = "optimistic",
    step_rule: Literal[
        "open_loop",
        "short",
        "adaptive",
        "line_search",
        "primal_dual",
        "primal_dual_line_search",
    ] = "open_loop",
    smoothness: ArrayLike | None = None,
    penalty_fn: Callable[..., Any] | None = None,
    convex: bool = True,
    gap_every: int = 10,
    rtol: ArrayLike | None = None,
    atol: ArrayLike | None = None,
    max_steps: int = 50_000,
    init: CertifiedSolution | None = None,
    history: bool = False,
    progress: bool = False,
) -> CertifiedSolution:
    """Minimises a smooth f over a bounded convex set, and bounds its minimum.

    Each step is `x <- x + s * (linear_min(c) - x)`. The cost c is the gradient
    ("vanilla"), the mean of the gradients so far ("heavy_ball"), or that mean with the
    last one standing in for the next ("optimistic").

    `lower_bound` is the least that a mean of f's tangents takes on the set. **It holds
    only if f is convex**, and the oracle exact. Where f is seen to fall below a tangent
    the status is `NON_CONVEX`, but that can go unseen. The status is `SOLVED` when
    `value - lower_bound <= atol + rtol * abs(value)`. If the minimum may be 0, `rtol`
    times the gap at x0 stands in for the value, but at most 16 times the decrease. Each
    entry of a `Box` and each factor of a `Product` must also have a gap within
    `sqrt(rtol)` of its own range.

    Over a set with `project`, derivatives are implicit, and as accurate as x is. Over
    any other they are refused.

    Args:
        f: `f(x, *args)` gives a scalar.
        convex_set: A set with `linear_min`, or a function from a cost shaped like x to
            the cheapest point. A set of vectors takes all numbers of x as one vector,
            and a `sets.Product` takes each part on its own.
        x0: The start, a pytree or an Equinox model. Unless it is known to be feasible,
            its projection or else a vertex takes its place.
        args: More arguments for `f` and `penalty_fn`.
        method: Which cost the oracle gets.
        step_rule: "open_loop" is `s = 2 / (t + 2)`. The others are for "vanilla". With
            d the way to the vertex, "short" is `-(g @ d) / (L * d @ d)`; "adaptive"
            estimates that L; "primal_dual" has the gap to the mean bound for `-g @ d`.
            The line searches minimise f, or that gap.
        smoothness: L, the gradient's Lipschitz constant, for "short" and "primal_dual".
        penalty_fn: A convex term `penalty_fn(x, *args)` to add, which needs no
            gradient. `convex_set` must then be a function that minimises the sum of the
            linear cost and this term.
        convex: If False, there is no bound, and the residual is the Frank-Wolfe gap at
            x, which measures stationarity alone.
        gap_every: Steps between bounds, where a bound needs an oracle call of its own:
            for "optimistic", and for a set with `lanczos_steps`.
        rtol: The relative tolerance. None is 3.5e-4 in float32 and 1e-6 in float64.
        atol: The absolute tolerance. None is 0.
        max_steps: The step limit.
        init: An earlier solution to go on from. Its bound is computed afresh. A set
            that has no `violation` must still hold its point.
        history: Whether to record the best value and the gap at each step.
        progress: Whether to show a bar.

    Returns:
        A `CertifiedSolution`, with the best point met. An empty or unbounded set gives
        `INVALID_INPUT`.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxopt_suite import sets, solvers
        >>> def f(x):
        ...     return ((x - jnp.array([1.0, 0.5, -1.0])) ** 2).sum()
        >>> solution = solvers.frank_wolfe(f, sets.Simplex(), jnp.zeros(3)).check()
        >>> print(solution.x.round(2), solution.lower_bound <= 1.125)
        [0.75 0.25 0.  ] True

    References:
        "Beyond Short Steps in Frank-Wolfe Algorithms", OpenReview HBmZlcD8Ue.
    """
    checks.function("f", f)
    check_set("convex_set", convex_set)
    checks.choice("method", method, ("optimistic", "vanilla", "heavy_ball"))
    checks.choice("step_rule", step_rule, _RULES + _NEED_SMOOTHNESS)
    if method != "vanilla" and step_rule != "open_loop":
        raise ValueError(
            f'step_rule must be "open_loop" unless method="vanilla", got {step_rule!r}.'
        )
    if (smoothness is None) == (step_rule in _NEED_SMOOTHNESS):
        raise ValueError(
            f"smoothness must be given with the step rules {_NEED_SMOOTHNESS} and no "
            f"other, got {smoothness} with {step_rule!r}."
        )
    if not checks.flag("convex", convex) and step_rule.startswith("primal_dual"):
        raise ValueError(
            f"step_rule must need no bound unless convex, got {step_rule!r}."
        )
    if penalty_fn is not None:
        checks.function("penalty_fn", penalty_fn)
        if hasattr(convex_set, "linear_min"):
            raise ValueError(
                "With penalty_fn, convex_set must be a function that minimises the "
                f"cost and the penalty together, got a {type(convex_set).__name__}."
            )
    x0, rest = checks.parameters("x0", x0)
    dtype = jax.tree.leaves(x0)[0].dtype
    if smoothness is not None:
        smoothness = jnp.asarray(
            checks.scalar("smoothness", smoothness, ends="()"), dtype
        )
    return _frank_wolfe(
        f,
        convex_set,
        x0,
        rest,
        checks.arguments(args),
        penalty_fn,
        (smoothness, gap_tolerances(rtol, atol, dtype), warm_start(init, x0)),
        method=method,
        step_rule=step_rule,
        gap_every=checks.count("gap_every", gap_every, 1),
        convex=convex,
        **checks.loop_options(max_steps, history, progress),
    )
