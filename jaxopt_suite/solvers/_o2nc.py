"""Derandomized O2NC as a solver, with a certificate of stationarity.

Ji and Yuan, "Derandomized Online-to-Non-convex Conversion for Stochastic Weakly Convex
Optimization", ICLR 2026.

The step is `optimizers.derandomized_o2nc`. This solver runs it in blocks of T steps,
with the settings of the paper's theorems, and returns the mean of one block's iterates.
"""

import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike
from jaxtyping import Array, Float, PyTree

from jaxopt_suite._core import (
    Method,
    Objective,
    Report,
    Solution,
    Status,
    checks,
    first_status,
    grad,
    repeat,
    settings,
    solve,
    value_and_grad,
)
from jaxopt_suite._numerics import all_finite, minibatch, safe_norm
from jaxopt_suite.optimizers import derandomized_o2nc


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
    loss: Array
    residual: Array
    radius: Array  # an upper bound


class _Sums(NamedTuple):
    offset: Array  # from the block's start. A sum of the iterates would lose digits
    loss: Array
    gradient: Array
    low: Array  # the corners of the box around the offsets
    high: Array


class _State(NamedTuple):
    point: _Point
    last: _Block
    chosen: _Block
    best: _Block
    residuals: Array
    radii: Array
    status: Array


class O2NC(Method):
    """The method. Its settings are the arguments of `o2nc_minimize`."""

    name, best_by = "o2nc", "last"
    solution = resumes = O2NCSolution

    num_steps: int
    block_size: int
    key: Array = settings.checked(lambda _, key: checks.key(key))
    sample_fn: Any = settings.checked(checks.optional_function)
    delta: settings.Real = settings.positive(optional=True)
    mu: settings.Real = settings.positive(optional=True)
    learning_rate: settings.Real = settings.positive()
    gamma: settings.Real = settings.positive()
    output: str = settings.choice("random", "last", "best")

    @property
    def optimizer(self) -> optax.GradientTransformation:
        """Option I clips the step. Option II restarts the momentum after each block."""
        if self.delta is None:
            return derandomized_o2nc(
                self.learning_rate, self.gamma, restart_every=self.block_size
            )
        radius = (self.delta / float(self.num_steps) ** 2) ** (1 / 3)
        return derandomized_o2nc(self.learning_rate, self.gamma, radius=radius)

    def _run_block(
        self, f: Objective, start: _Point, visit_fn: Callable[..., Any], sums: Any
    ) -> tuple[_Point, Any]:
        """The minibatches depend on the step alone, so a block can be run again."""
        key, _ = jax.random.split(self.key)

        def step(carry: tuple[_Point, Any]) -> tuple[_Point, Any]:
            (x, state, steps), sums = carry
            batch = minibatch(self.sample_fn, f.args, key, steps)
            loss, gradient = value_and_grad(
                lambda x: checks.objective("f", f.f(f.whole(x), *batch))
            )(x)
            update, state = self.optimizer.update(gradient, state)
            moved = _Point(x + jnp.asarray(update), state, steps + 1)
            return moved, visit_fn(sums, x, loss.astype(x.dtype), gradient)

        return repeat(self.block_size, step, (start, sums))

    def _block(self, f: Objective, start: _Point) -> tuple[_Point, _Block]:
        def visit(sums: _Sums, x: Array, loss: Array, gradient: Array) -> _Sums:
            offset = x - start.x
            box = jnp.minimum(sums.low, offset), jnp.maximum(sums.high, offset)
            return _Sums(
                sums.offset + offset, sums.loss + loss, sums.gradient + gradient, *box
            )

        zero = jnp.zeros_like(start.x)
        end, sums = self._run_block(
            f, start, visit, _Sums(zero, zero.sum(), zero, zero, zero)
        )
        offset = sums.offset / self.block_size
        residual = safe_norm(sums.gradient / self.block_size)
        # The mean is known only now, so the box around the iterates bounds the radius.
        radius = safe_norm(jnp.maximum(sums.high - offset, offset - sums.low))
        return end, _Block(
            start, start.x + offset, sums.loss / self.block_size, residual, radius
        )

    def _certificate(self, f: Objective, block: _Block) -> tuple[Array, Array]:
        """Runs a block again, for the full objective's residual and its true radius."""

        def visit(sums: tuple[Array, Array], x: Array, *_: Array) -> Any:
            total, radius = sums
            return total + grad(f)(x), jnp.maximum(radius, safe_norm(x - block.mean))

        zero = jnp.zeros_like(block.mean)
        _, (total, radius) = self._run_block(f, block.start, visit, (zero, zero.sum()))
        return safe_norm(total / self.block_size), radius

    def init(self, problem: Objective, x: Array, warm: O2NCSolution | None) -> _State:
        if warm is not None:
            x = problem.vector("init.last_iterate", warm.last_iterate)
        value, gradient = jax.value_and_grad(problem)(x)
        start = _Point(x, self.optimizer.init(x), jnp.int32(0))
        first = _Block(start, x, value, safe_norm(gradient), jnp.zeros_like(value))
        status = first_status(
            (self.learning_rate * self.gamma > 1, Status.INVALID_INPUT),
            (~all_finite(x), Status.NON_FINITE),
        )
        blank = jnp.full(self.num_steps // self.block_size, jnp.nan, x.dtype)
        return _State(start, first, first, first, blank, blank, status)

    def step(self, problem: Objective, state: _State) -> _State:
        index = state.point.steps // self.block_size
        end, block = self._block(problem, state.point)
        finite = all_finite(end.x, block.mean, block.loss, block.residual, block.radius)
        better = (index == 0) | (block.residual <= state.best.residual)
        best = optax.tree.where(finite & better, block, state.best)
        chosen = best if self.output == "best" else block
        if self.output == "random":
            # Reservoir sampling: block k is chosen with the chance 1 / k.
            key = jax.random.fold_in(jax.random.split(self.key)[1], index)
            wins = jax.random.randint(key, (), 0, index + 1, jnp.int32) == 0
            chosen = optax.tree.where(wins, block, state.chosen)
        return _State(
            point=optax.tree.where(finite, end, state.point),
            last=block,
            chosen=optax.tree.where(finite, chosen, best),
            best=best,
            residuals=state.residuals.at[index].set(block.residual),
            radii=state.radii.at[index].set(block.radius),
            status=first_status(
                (~finite, Status.NON_FINITE),
                (index + 1 == len(state.radii), Status.FINISHED),
            ),
        )

    def report(self, problem: Objective, state: _State) -> Report:
        return Report((), state.last.loss, state.last.residual, None, state.status)

    def fields(
        self, problem: Objective, found: Solution, state: _State
    ) -> dict[str, Any]:
        block, value = state.chosen, problem(state.chosen.mean)
        at_start = block.residual, block.radius
        certificate = self._certificate(problem, block)
        residual, radius = optax.tree.where(
            state.point.steps > 0, certificate, at_start
        )
        failed = found.success & ~all_finite(value, residual)
        return {
            "x": block.mean,
            "value": value,
            "status": first_status((failed, Status.NON_FINITE), (True, found.status)),
            "residual": residual,
            "radius": radius,
            "last_iterate": problem.whole(state.point.x),
            "block_residuals": state.residuals,
            "block_radii": state.radii,
        }

    def refusal(self, problem: Objective) -> str:
        return (
            "o2nc_minimize has no derivative: its result is not the root of a smooth "
            "equation. Apply jax.lax.stop_gradient to its inputs."
        )


def _gamma(name: str, scale: Any, n: int) -> Array:
    if name == "delta":
        return (n / scale**2) ** (1 / 3)
    return n ** (3 / 7) * scale ** (2 / 7)


def _block_size(name: str, scale: Any, n: int) -> int:
    known = checks.concrete(scale)
    if known is None:
        raise TypeError(
            f"{name} sets the length of the blocks, so without block_size it must be "
            "static, got a traced value."
        )
    scale = float(known)
    checks.in_range(name, scale, ends="()")
    size = (scale * n) ** (2 / 3) if name == "delta" else (n**2 / scale) ** (2 / 7)
    return min(max(math.ceil(size), 1 if name == "delta" else 2), n)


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
    if (delta is None) == (mu is None):
        found = "neither" if delta is None else "both"
        raise ValueError(f"Exactly one of delta and mu must be given, got {found}.")
    name, scale, least = ("delta", delta, 1) if mu is None else ("mu", mu, 2)
    n = checks.count("num_steps", num_steps, least)
    given = {name: scale, "learning_rate": learning_rate, "gamma": gamma}
    for label, value in given.items():
        if value is not None:  # before the defaults are computed from it
            checks.scalar(label, value, ends="()")
    if block_size is None:
        block_size = _block_size(name, scale, n)
    block_size = checks.count("block_size", block_size, least)
    checks.in_range("block_size", block_size, least, n, "[]")

    if learning_rate is None:
        learning_rate = 1 / (8 * n)
    if gamma is None:
        gamma = _gamma(name, scale, n)
    checks.in_range("learning_rate * gamma", learning_rate * gamma, 0, 1, "(]")
    method = O2NC(
        n, block_size, key, sample_fn, delta, mu, learning_rate, gamma, output
    )
    problem = Objective(f, x0, args)
    return solve(method, problem, init, n, history, progress, stride=block_size)
