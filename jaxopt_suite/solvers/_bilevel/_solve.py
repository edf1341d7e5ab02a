"""Bilevel optimization in one call."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float, PyTree

from jaxopt_suite._core import (
    RUNNING,
    Method,
    Problem,
    Report,
    Solution,
    Status,
    checks,
    first_status,
    solve,
)
from jaxopt_suite._numerics import all_finite
from jaxopt_suite.solvers._bilevel._method import F2SA, F2SAState, Optimizer, tree_norm


class BilevelSolution(Solution):
    """What `solve_bilevel` returns.

    `value` is f at x and y on all of `args`. `residual` is the norm of the last
    hypergradient estimate, and the history holds minibatch estimates.

    Attributes:
        y: The inner solution, as it stood before the last move of x.
        inner_residual: The norm of g's gradient in y at x and y, on all of `args`. If
            it is not small, neither `value` nor the hypergradients are accurate.
        state: The `F2SAState`, from which `init` or `F2SA.step` goes on.
    """

    y: PyTree
    inner_residual: Float[Array, "*batch"]
    state: F2SAState


class _Bilevel(Problem):
    first: F2SAState
    args: tuple[Any, ...]
    key: Array | None

    @property
    def dtype(self) -> Any:
        return self.first.first_norm.dtype


class _State(NamedTuple):
    arrays: F2SAState  # without what else a model holds
    value: Array
    residual: Array
    status: Array


class _Steps(Method):
    """A fixed number of `F2SA`'s steps."""

    name, best_by = "F2SA", "last"
    solution = resumes = BilevelSolution

    f2sa: F2SA

    def _evaluate(
        self, problem: _Bilevel, state: F2SAState
    ) -> tuple[Any, Array, Array]:
        """Returns y, and f and the inner gradient's norm on all the data."""
        y = self.f2sa.inner_solution(state)
        gradient_fn = eqx.filter_grad(
            lambda y: self.f2sa._values(state.x, y, problem.args)[::-1], has_aux=True
        )
        gradient, value = gradient_fn(y)
        return y, value.astype(problem.dtype), tree_norm(gradient)

    def init(self, problem: _Bilevel, x: None, warm: BilevelSolution | None) -> _State:
        state = problem.first
        if warm is not None:
            found, wanted = eqx.filter((warm.state, state), eqx.is_array)
            checks.same_shapes("init.state", found, "these starts and settings", wanted)
            state = eqx.combine(
                jax.tree.map(lambda a, b: a.astype(b.dtype), found, wanted), state
            )
        state = self.f2sa._per_device(state, problem.args, problem.key)
        _, value, norm = self._evaluate(problem, state)
        arrays = eqx.filter(state, eqx.is_array)
        status = first_status(
            (self.f2sa._invalid(), Status.INVALID_INPUT),
            (~all_finite(norm, arrays.x, arrays.ys), Status.NON_FINITE),
        )
        return _State(arrays, value, jnp.zeros_like(value), status)

    def step(self, problem: _Bilevel, state: _State) -> _State:
        whole = eqx.combine(state.arrays, problem.first)
        whole, info = self.f2sa._step(whole, problem.args, problem.key)
        status = jnp.where(info.status == Status.FINISHED, RUNNING, info.status)
        return _State(
            eqx.filter(whole, eqx.is_array),
            info.value,
            tree_norm(info.hypergradient),
            status,
        )

    def report(self, problem: _Bilevel, state: _State) -> Report:
        return Report((), state.value, state.residual, None, state.status)

    def fields(
        self, problem: _Bilevel, found: Solution, state: _State
    ) -> dict[str, Any]:
        whole = eqx.combine(state.arrays, problem.first)
        y, value, norm = self._evaluate(problem, whole)
        failed = found.success & ~all_finite(value, norm)
        status = first_status((failed, Status.NON_FINITE), (True, found.status))
        return {
            "x": whole.x,
            "y": y,
            "value": value,
            "status": status,
            "inner_residual": norm,
            "state": whole,
        }

    def refusal(self, problem: _Bilevel) -> str:
        return (
            "solve_bilevel has no derivative: a fixed number of steps ends at no root. "
            "Apply jax.lax.stop_gradient to its inputs."
        )


def solve_bilevel(
    f: Callable[..., Any],
    inner_fn: Callable[..., Any],
    x0: PyTree[ArrayLike],
    y0: PyTree[ArrayLike],
    *,
    inner_optimizer: Optimizer,
    outer_optimizer: Optimizer = 0.1,
    args: tuple[Any, ...] = (),
    sample_fn: Callable[..., tuple[Any, ...]] | None = None,
    key: Array | None = None,
    num_steps: int = 1000,
    order: int = 2,
    nu: ArrayLike = 0.1,
    inner_steps: int = 10,
    shared_batches: bool = True,
    normalize: bool = True,
    one_sided: bool = False,
    recenter: bool = False,
    init: BilevelSolution | None = None,
    history: bool = False,
    progress: bool = False,
) -> BilevelSolution:
    """Minimises `f(x, y)` over x, where y minimises `g(x, y)`, by F2SA-p.

    It takes only gradients, on minibatches if you like; `F2SA` gives the rule. There is
    no optimality test: `FINISHED` says that the steps were taken. An inner problem that
    diverges ends the run as `UNBOUNDED`, or `NON_FINITE` if it overflows at once. Then
    lower the inner rate or `nu`, or pass `one_sided=True`.

    Args:
        f: The outer objective, `f(x, y, *args)`.
        inner_fn: The inner objective g, likewise. It should be strongly convex in y.
        x0: The first outer unknowns, a pytree or an Equinox model.
        y0: The first inner unknowns, likewise.
        inner_optimizer: An optax optimizer for y, or a learning rate or a schedule for
            plain SGD. A new optimizer object compiles again, and a new rate does not.
        outer_optimizer: The same for x.
        args: More arguments for `f`, `inner_fn` and `sample_fn`.
        sample_fn: `sample_fn(key, *args)` returns the `args` of one minibatch, as a
            tuple. None uses `args` whole.
        key: The random key, if there is a `sample_fn`.
        num_steps: The number of outer steps.
        order: The paper's p. The bias is of order `nu ** order`.
        nu: The spacing of the nodes. `g - (order // 2) * nu * f` must stay convex in y.
        inner_steps: The inner steps in each outer one.
        shared_batches: Whether all nodes see the same batches.
        normalize: Whether the outer optimizer gets the hypergradient scaled to norm 1.
        one_sided: Whether the nodes are 0 to p, and none is negative.
        recenter: Whether each step first levels the nodes on each side of 0.
        init: An earlier solution with the same optimizers and nodes, to go on from.
        history: Whether to record f and the hypergradient's norm at each step.
        progress: Whether to show a bar.

    Returns:
        A `BilevelSolution`, with the last iterate of a step that did not fail. It has
        no derivative.

    Examples:
        The ridge weight `exp(x)` that shrinks a fit of 2 to the wanted 1:

        >>> import jax.numpy as jnp
        >>> from jaxopt_suite import solvers
        >>> found = solvers.solve_bilevel(
        ...     lambda x, y: (y - 1) ** 2,
        ...     lambda x, y: (y - 2) ** 2 + jnp.exp(x) * y**2,
        ...     1.0,
        ...     0.0,
        ...     inner_optimizer=0.1,
        ...     outer_optimizer=0.5,
        ...     normalize=False,
        ...     num_steps=100,
        ... ).check()
        >>> print(f"{jnp.exp(found.x):.2f} {found.y:.2f}")
        1.00 1.00

    References:
        Chen, Li, Chayti and Zhang, "Faster Gradient Methods for Highly-Smooth
        Stochastic Bilevel Optimization", arXiv 2509.02937.
    """
    method = F2SA(
        f,
        inner_fn,
        inner_optimizer=inner_optimizer,
        outer_optimizer=outer_optimizer,
        order=order,
        nu=nu,
        inner_steps=inner_steps,
        sample_fn=sample_fn,
        shared_batches=shared_batches,
        normalize=normalize,
        one_sided=one_sided,
        recenter=recenter,
    )
    problem = _Bilevel(
        method.init(x0, y0), checks.arguments(args), method._check_key(key)
    )
    num_steps = checks.count("num_steps", num_steps)
    return solve(_Steps(method), problem, init, num_steps, history, progress)
