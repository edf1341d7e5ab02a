"""Derandomized O2NC as a solver, with a certificate of stationarity."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax.flatten_util import ravel_pytree
from jax.typing import ArrayLike
from jaxtyping import Array, Float, PyTree

from jaxopt_suite._core import (
    RUNNING,
    History,
    Progress,
    Solution,
    Status,
    checks,
    first_status,
    refuse_derivative,
)
from jaxopt_suite._kernels import vary_like
from jaxopt_suite._numerics import all_finite, safe_norm
from jaxopt_suite.optimizers import derandomized_o2nc
from jaxopt_suite.solvers._o2nc_settings import Settings, settings
from jaxopt_suite.solvers._problem import like_start, minibatch


class O2NCSolution(Solution):
    """The mean `x` of a block of iterates, and how near it is to being stationary.

    The certificate is `residual` and `radius`: some average of subgradients of the full
    objective, all taken within `radius` of `x`, has the norm `residual`.

    Attributes:
        radius: The largest distance from `x` to an iterate of its block.
        last_iterate: Where the last finite block ended, and where `init` goes on.
        block_residuals: For each block, the norm of the mean of the gradients that its
            steps used. With minibatches it is only an estimate. NaN if not reached.
        block_radii: For each block, an upper bound on its radius.
    """

    radius: Float[Array, "*batch"]
    last_iterate: PyTree[Array]
    block_residuals: Float[Array, "*batch blocks"]
    block_radii: Float[Array, "*batch blocks"]


class _Point(NamedTuple):
    """All that is needed to run a block, or to run it again."""

    x: Array
    state: Any
    steps: Array


class _Block(NamedTuple):
    start: _Point
    mean: Array
    residual: Array


class _Carry(NamedTuple):
    point: _Point
    chosen: _Block
    best: _Block
    records: Array  # for each block: the mean loss, the residual and the radius
    steps: Array
    status: Array


class _Walk:
    """The iteration, on flat vectors. Its randomness depends on the step alone."""

    def __init__(
        self, loss_fn: Callable[[Array, Array], Array], plan: Settings
    ) -> None:
        self._evaluate, self._size = jax.value_and_grad(loss_fn), plan.block_size
        self._optimizer = derandomized_o2nc(
            plan.learning_rate,
            plan.gamma,
            radius=plan.radius,
            restart_every=plan.block_size if plan.radius is None else None,
        )

    def start(self, x: Array) -> _Point:
        return _Point(x, self._optimizer.init(x), jnp.int32(0))

    def _fold(self, visit_fn: Callable[..., Any], start: _Point, sums: Any) -> Any:
        def step(_: Array, carry: tuple[_Point, Any]) -> tuple[_Point, Any]:
            (x, state, steps), sums = carry
            loss, gradient = self._evaluate(x, steps)
            delta, state = self._optimizer.update(gradient, state)
            moved = _Point(x + jnp.asarray(delta), state, steps + 1)
            return moved, visit_fn(sums, x, loss.astype(x.dtype), gradient)

        return lax.fori_loop(0, self._size, step, vary_like((start, sums), start))

    def block(self, start: _Point) -> tuple[_Point, _Block, Array]:
        """Runs one block, and returns its end, its summary and its records."""

        def visit(sums: Any, x: Array, loss: Array, gradient: Array) -> Any:
            *totals, low, high = sums
            offset = x - start.x  # a sum of the iterates themselves would lose digits
            totals = map(jnp.add, totals, (offset, loss, gradient))
            return *totals, jnp.minimum(low, offset), jnp.maximum(high, offset)

        zero = jnp.zeros_like(start.x)
        sums = zero, zero.sum(), zero, zero, zero
        end, (*totals, low, high) = self._fold(visit, start, sums)
        offset, loss, gradient = (total / self._size for total in totals)
        residual = safe_norm(gradient)
        # The mean is known only now, so the box around the iterates bounds the radius.
        radius = safe_norm(jnp.maximum(high - offset, offset - low))
        block = _Block(start, start.x + offset, residual)
        return end, block, jnp.stack([loss, residual, radius])

    def certify(
        self, block: _Block, objective: Callable[[Array], Array]
    ) -> tuple[Array, Array]:
        """Runs a block again, for its true radius and the full objective's residual."""

        def visit(sums: Any, x: Array, *_: Array) -> Any:
            distance = safe_norm(x - block.mean)
            return sums[0] + jax.grad(objective)(x), jnp.maximum(sums[1], distance)

        zero = jnp.zeros_like(block.mean)
        total, radius = self._fold(visit, block.start, (zero, zero.sum()))[1]
        return safe_norm(total / self._size), radius


_NO_DERIVATIVE = (
    "o2nc_minimize has no derivative: its result is not the root of a smooth "
    "equation. Apply jax.lax.stop_gradient to its inputs."
)


@eqx.filter_jit
def _minimize(
    f: Callable[..., Array],
    sample_fn: Callable[..., tuple[Any, ...]] | None,
    x0: Any,
    rest: Any,
    args: tuple[Any, ...],
    key: Array,
    plan: Settings,
    *,
    num_steps: int,
    output: str,
    history: bool,
    progress: bool,
) -> O2NCSolution:
    x0, unravel = ravel_pytree(x0)
    sample_key, choice_key = jax.random.split(key)
    size, blocks = plan.block_size, num_steps // plan.block_size

    def as_tree(x: Array) -> Any:
        return eqx.combine(unravel(x), rest)

    def objective(x: Array, args: tuple[Any, ...] = args) -> Array:
        return checks.objective("f", f(as_tree(x), *args))

    def sampled(x: Array, step: Array) -> Array:
        return objective(x, minibatch(sample_fn, args, sample_key, step))

    walk = _Walk(sampled, plan)
    bar = Progress("o2nc", blocks * size, stride=size) if progress else None

    def advance(carry: _Carry) -> _Carry:
        index = carry.steps // size
        end, block, records = walk.block(carry.point)
        finite = all_finite(end.x, block.mean, records)
        best = optax.tree.where(
            finite & (block.residual <= carry.best.residual), block, carry.best
        )
        chosen = best if output == "best" else block
        if output == "random":  # a reservoir of one: block k stays with chance 1 / k
            key = jax.random.fold_in(choice_key, index)
            wins = jax.random.randint(key, (), 0, index + 1, jnp.int32) == 0
            chosen = optax.tree.where(wins, block, carry.chosen)
        if bar:
            bar.update(end.steps, records[0])
        return _Carry(
            optax.tree.where(finite, end, carry.point),
            chosen,
            best,
            carry.records.at[index].set(records),
            end.steps,
            first_status((~finite, Status.NON_FINITE)),
        )

    first_value, first_gradient = jax.value_and_grad(objective)(x0)
    numbers = jnp.stack([x for x in plan[:3] if x is not None])
    valid = (numbers > 0).all() & (plan.learning_rate * plan.gamma <= 1)
    status = first_status(
        (~all_finite(x0, first_value, first_gradient, numbers), Status.NON_FINITE),
        (~valid, Status.INVALID_INPUT),
    )
    start = walk.start(x0)
    nothing = _Block(start, x0, jnp.asarray(jnp.inf, x0.dtype))
    records = jnp.full((blocks, 3), jnp.nan, x0.dtype)
    carry = _Carry(start, nothing, nothing, records, jnp.int32(0), status)
    carry = lax.while_loop(
        lambda carry: (carry.status == RUNNING) & (carry.steps < blocks * size),
        advance,
        vary_like(carry, carry, key),
    )

    block = optax.tree.where(carry.status == RUNNING, carry.chosen, carry.best)
    at_start = safe_norm(first_gradient), jnp.zeros((), x0.dtype)
    certificate = walk.certify(block, objective)
    residual, radius = optax.tree.where(
        jnp.isfinite(block.residual), certificate, at_start
    )
    value = objective(block.mean).astype(x0.dtype)
    status = first_status(
        (carry.status != RUNNING, carry.status),
        (~all_finite(value, residual), Status.NON_FINITE),
        (True, Status.FINISHED),
    )
    if bar:
        bar.close(carry.steps, value)
    trace = None
    if history:
        per_step = jnp.repeat(carry.records[:, :2], size, 0)
        unused = (0, num_steps - blocks * size), (0, 0)
        trace = History(*jnp.pad(per_step, unused, constant_values=jnp.nan).T)
    solution = O2NCSolution(
        x=as_tree(block.mean),
        value=value,
        status=status,
        steps=carry.steps,
        residual=residual,
        history=trace,
        radius=radius,
        last_iterate=as_tree(carry.point.x),
        block_residuals=carry.records[:, 1],
        block_radii=carry.records[:, 2],
    )
    arrays, others = eqx.partition(solution, eqx.is_inexact_array)
    return eqx.combine(refuse_derivative(arrays, _NO_DERIVATIVE), others)


def o2nc_minimize(
    f: Callable[..., Array],
    x0: PyTree[ArrayLike],
    *,
    key: Array,
    num_steps: int,
    args: tuple[Any, ...] = (),
    sample_fn: Callable[..., tuple[Any, ...]] | None = None,
    delta: ArrayLike | None = None,
    mu: ArrayLike | None = None,
    learning_rate: ArrayLike | None = None,
    gamma: ArrayLike | None = None,
    block_size: int | None = None,
    output: Literal["random", "last", "best"] = "random",
    init: O2NCSolution | None = None,
    history: bool = False,
    progress: bool = False,
) -> O2NCSolution:
    """Finds a nearly stationary point of a weakly convex, perhaps non-smooth function.

    It runs `optimizers.derandomized_o2nc` for N = `num_steps` steps in blocks of T, and
    returns the mean of one block's iterates. Give one of `delta` and `mu`::

        delta:  T = (delta N)^(2/3),      gamma = (N / delta^2)^(1/3),
                and no step is longer than (delta / N^2)^(1/3)
        mu:     T = N^(4/7) / mu^(2/7),   gamma = N^(3/7) mu^(2/7),
                and the momentum restarts after each block

    The learning rate is 1 / (8 N). These values assume that gradients, and the gap to
    the minimum, are of order 1: scale `f` so that they are. The result has no
    derivative.

    Args:
        f: The objective, `f(x, *args)`.
        x0: The start, a pytree of arrays. Of an Equinox model, the float arrays are
            the unknowns, and `x` is the whole model.
        key: Draws the minibatches and the block.
        num_steps: The budget, which is rounded down to whole blocks. Certifying the
            result takes T more gradients of the full objective.
        args: Passed to `f` and `sample_fn`.
        sample_fn: `sample_fn(key, *args)` returns a tuple that takes the place of
            `args` in one step, such as a minibatch. By default all steps see `args`.
        delta: Asks for option I: about the radius within which to be stationary.
        mu: Asks for option II: the weight of that radius's square against the residual.
        learning_rate: Replaces the paper's value.
        gamma: Replaces the paper's value.
        block_size: Replaces T. With it, `delta` and `mu` may be traced.
        output: Which block: a "random" one, as the guarantee needs; the "last", which
            is usually nearest the minimum; or the "best" by `block_residuals`.
        init: An earlier solution. The run starts at its `last_iterate`, not at `x0`.
        history: Whether to record, for each step, its block's mean loss and residual.
        progress: Whether to show a bar.

    Returns:
        An `O2NCSolution`. There is no stopping test, so a normal end is `FINISHED`:
        read `residual` and `radius`. After `NON_FINITE`, `x` is from the best finite
        block.

    Examples:
        >>> import jax
        >>> import jax.numpy as jnp
        >>> from jaxopt_suite import solvers
        >>> solution = solvers.o2nc_minimize(
        ...     lambda x: abs(x**2 - 1), 2.0,
        ...     key=jax.random.key(0), num_steps=4000, mu=1.0, output="best")
        >>> print(f"{solution.x:.2f}", solution.residual < 0.1, solution.radius < 0.1)
        1.00 True True

    References:
        Ji and Yuan, "Derandomized Online-to-Non-convex Conversion for Stochastic Weakly
        Convex Optimization", ICLR 2026.
    """
    checks.function("f", f)
    if sample_fn is not None:
        checks.function("sample_fn", sample_fn)
    checks.choice("output", output, ("random", "last", "best"))
    x0, rest = checks.parameters("x0", x0)
    start, dtype = x0, jax.tree.leaves(x0)[0].dtype
    if init is not None:
        checks.instance("init", init, O2NCSolution, "a result of o2nc_minimize")
        start = like_start("init.last_iterate", init.last_iterate, x0)
    return _minimize(
        f,
        sample_fn,
        start,
        rest,
        checks.arguments(args),
        checks.key(key),
        settings(num_steps, delta, mu, learning_rate, gamma, block_size, dtype),
        num_steps=checks.count("num_steps", num_steps),
        output=output,
        history=checks.flag("history", history),
        progress=checks.flag("progress", progress),
    )
