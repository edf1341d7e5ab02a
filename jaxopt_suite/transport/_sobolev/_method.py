"""Sobolev gradient ascent on the dual of the Wasserstein barycenter problem.

Kim, Zhou, Zhu and Chen, "Sobolev Gradient Ascent for Optimal Transport: Barycenter
Optimization and Convergence Analysis", arXiv 2505.13660. For densities mu_i, it solves

    maximize  sum_i w_i <f_i^c, mu_i>   with sum_i w_i f_i = 0.

With rho_i the pushforward of mu_i by f_i, and m the potential that the others fix:

    f_i <- f_i + eta w_i inverse(-Laplacian)(rho_m - rho_i)     for i != m.

`SobolevAscent._parallel` moves all f_i so, and `_move_one` a single one. `_balanced` is
our default. Here densities have mean 1, the grid has length 1, and integrals are means.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from jax.typing import ArrayLike

from jaxopt_suite._core import (
    RUNNING,
    Method,
    Problem,
    Report,
    Solution,
    Status,
    checks,
    first_status,
    fori_loop,
    only_if,
    settings,
    solve,
)
from jaxopt_suite._kernels import Backend, Implementation, choose_implementation
from jaxopt_suite._numerics import all_finite, solve_poisson
from jaxopt_suite.transport._masses import check_mass
from jaxopt_suite.transport._sobolev._channels import (
    check_channel_axis,
    mix,
    separate,
)
from jaxopt_suite.transport._sobolev._grid import (
    PUSHFORWARDS,
    Pushforward,
    check_spacing,
    scatter,
    splat,
    transform,
)

_MOMENTUM = 0.6
# While the duality gap is large, the momentum at step t is raised to 1 - this / t.
_FORGETTING = 15
# The largest estimated gap of a finished run, over the dual. Half of it ends one early.
_LARGEST_GAP = 0.05
# The steps over which the dual's increase is judged.
_WINDOW = 50


class GridSolution(Solution):
    """The result of `sobolev_barycenter` and of `grid_wasserstein`.

    Attributes:
        potentials: The best dual point, one grid for each density.
    """

    potentials: Array
    _clock: Array  # the steps, and the sum of the squared gradient norms
    _channel_values: Array | None = None

    @property
    def lower_bound(self) -> Array:
        """The same as `value`, which comes from the dual."""
        return self.value


class Densities(Problem):
    """Densities on a grid with their weights. `normalized` fills in the rest."""

    densities: Array
    weights: Array
    spacing: Array
    length: Any = None  # of the user's grid
    status: Any = None  # of the input

    def normalized(self) -> "Densities":
        """Scales the data. Bad data is replaced, which stops its derivatives too."""
        densities, weights, spacing = self.densities, self.weights, self.spacing
        axes = tuple(range(1, densities.ndim))
        peaks = lax.stop_gradient(densities.max(axes, keepdims=True))
        empty = ((peaks.ravel() == 0) & (weights > 0)).any() | (weights == 0).all()
        negative = (densities < 0).any() | (weights < 0).any()
        finite = all_finite(densities, weights)
        status = first_status(
            (~finite, Status.NON_FINITE),
            (empty | negative | jnp.isnan(spacing).any(), Status.INVALID_INPUT),
        )
        used = (status == RUNNING) & (peaks > 0)
        # Two divisions by the root, as the reciprocal of a huge peak would underflow.
        root = jnp.sqrt(jnp.where(used, peaks, 1))
        densities = (
            lax.optimization_barrier(jnp.where(used, densities, 1) / root) / root
        )
        weights = jnp.where(status == RUNNING, weights / weights.max(), 1)
        spacing = jnp.where(status == RUNNING, spacing, 1)
        length = (spacing * np.array(densities.shape[1:], spacing.dtype)).max()
        densities /= densities.mean(axes, keepdims=True)
        return Densities(
            densities, weights / weights.sum(), spacing / length, length, status
        )

    @property
    def last(self) -> Array:
        """The index m, of the largest weight."""
        return jnp.argmax(self.weights)

    @property
    def other_weights(self) -> Array:
        """The weights, with 0 at m."""
        return jnp.where(jnp.arange(len(self.weights)) == self.last, 0, self.weights)


class DualPoint(NamedTuple):
    """Potentials, and what their c-transforms give for each density."""

    potentials: Array
    duals: Array
    pushforwards: Array
    smoothed: Array  # the inverse Laplacian of each pushforward, less a shared term


class AscentState(NamedTuple):
    """An iterate, and what is kept of the earlier ones."""

    point: DualPoint
    velocity: Array | None
    momentum: Array
    count: Array
    clock: Array  # as in `GridSolution`, and with the steps of `init`
    residual: Array
    average: Array
    average_smoothed: Array
    average_cost: Array  # of the plans that gave those pushforwards
    best_potentials: Array
    recent: Array  # a ring of the best duals so far
    gap: Array  # the last estimate of the duality gap


class _Setup(NamedTuple):
    grid: Densities
    atol: Array  # on the dual
    peak: Array  # of the densities
    equal: Array  # whether they differ by their rounding alone


class SobolevAscent(Method):
    """The method. Its settings are the arguments of `sobolev_barycenter`."""

    name, best_by = "Sobolev ascent", "last"
    solution = resumes = GridSolution

    impl: Implementation
    key: Array | None
    schedule: optax.Schedule | None
    learning_rate: settings.Real = settings.positive(optional=True)
    method: str = settings.choice("balanced", "parallel", "sequential", "random")
    pushforward: str = settings.choice(*PUSHFORWARDS)
    rtol: settings.Real = settings.rtol()
    atol: settings.Real = settings.atol()
    max_steps: int = settings.count()

    def step(self, problem: _Setup, state: AscentState) -> AscentState:
        state = state._replace(clock=state.clock + state.residual ** jnp.array([0, 2]))
        if self.method == "balanced":
            state = self._balanced(problem, state)
        else:
            move_fn = self._parallel if self.method == "parallel" else self._in_turn
            state = state._replace(point=move_fn(problem, state))
        state = _averaged(problem.grid, state)
        check = self._is_flat(problem, state) | (state.count % _WINDOW == 0)
        check |= state.count == self.max_steps
        gap = only_if(check, lambda: self._duality_gap(problem.grid, state), state.gap)
        return state._replace(gap=gap)

    def _parallel(self, problem: _Setup, state: AscentState) -> DualPoint:
        grid, point, w = problem.grid, state.point, problem.grid.other_weights
        curvature = w.max() + (w**2).sum() / grid.weights[grid.last]
        eta = self._step_size(problem, state, curvature)
        change = _along(eta * w, grid.densities) * (
            point.smoothed[grid.last] - point.smoothed
        )
        return self._at(grid, point.potentials + change)

    def _move_one(
        self, problem: _Setup, state: AscentState, i: Array, point: DualPoint
    ) -> DualPoint:
        grid, m, w = problem.grid, problem.grid.last, problem.grid.other_weights[i]
        eta = self._step_size(problem, state, w + w**2 / grid.weights[m])
        change = eta * w * (point.smoothed[m] - point.smoothed[i])
        potentials = _feasible(grid, point.potentials.at[i].add(change))
        pair = jnp.stack([i, m]).astype(jnp.int32)
        fresh = self.evaluate(grid, potentials[pair], grid.densities[pair])
        return jax.tree.map(lambda x, new: x.at[pair].set(new), point, fresh)

    def _in_turn(self, problem: _Setup, state: AscentState) -> DualPoint:
        """Moves each potential in turn or, with a key, a random one."""
        grid, move_fn = problem.grid, functools.partial(self._move_one, problem, state)
        if self.key is None:
            count = len(grid.weights) - 1
            return fori_loop(
                0, count, lambda i, x: move_fn(i + (i >= grid.last), x), state.point
            )
        steps, _ = state.clock
        key = jax.random.fold_in(self.key, steps.astype(jnp.int32))
        movable = jnp.cumsum(grid.other_weights > 0)
        drawn = jax.random.randint(key, (), 0, movable[-1])
        return move_fn(jnp.argmax(movable > drawn), state.point)

    def _balanced(self, problem: _Setup, state: AscentState) -> AscentState:
        """Moves each potential towards the mean pushforward, with momentum."""
        assert state.velocity is not None
        grid, point, momentum = problem.grid, state.point, state.momentum
        if self.learning_rate is None and self.schedule is None:
            # A long memory cancels the zigzag, and adds up a faint steady gradient.
            rises = (state.count % _WINDOW == 0) & (state.count > 0)
            rises &= ~self._gap_is_below(problem, state, _LARGEST_GAP)
            high = 1 - _FORGETTING / state.count.astype(momentum.dtype)
            momentum = jnp.where(rises, jnp.minimum(high, 0.99), momentum)
        gradient = _mix(grid.weights, point.smoothed) - point.smoothed
        velocity = momentum * state.velocity + gradient
        damping = ((1 - momentum) / (1 - _MOMENTUM)) ** 0.5
        change = damping * self._step_size(problem, state, 1.0) * velocity
        point = self._at(grid, point.potentials + change)
        return state._replace(point=point, velocity=velocity, momentum=momentum)

    def _step_size(
        self, problem: _Setup, state: AscentState, curvature: Array | float
    ) -> Array:
        steps, squares = state.clock
        if self.schedule is not None:
            return jnp.asarray(self.schedule(steps.astype(jnp.int32) - 1), steps.dtype)
        if self.learning_rate is not None:
            return self.learning_rate
        # The optimal potentials' norm is about sqrt(2 dual), and at least this second
        # term. AdaGrad's step for that distance is made to shrink.
        best = jnp.maximum(state.recent.max(), 0)
        distance = jnp.maximum(jnp.sqrt(2 * best), state.residual / problem.peak)
        shrink = jnp.sqrt(jnp.where(squares > 0, squares, 1) * steps)
        return 2 * distance / shrink / jnp.where(curvature > 0, curvature, 1)

    def transformed(
        self, potentials: Array, densities: Array, spacing: Array
    ) -> tuple[Array, Array]:
        """Returns `<f^c, mu>` and the pushforward, for each potential and density."""

        def one(potential: Array, density: Array) -> tuple[Array, Array]:
            values, cells = transform(potential, spacing, self.impl)
            dual = (values * density).mean()
            if self.pushforward == "argmin":
                return dual, scatter(density, cells)
            return dual, splat(density, values, spacing)

        return jax.vmap(one)(potentials, densities)

    def evaluate(
        self, grid: Densities, potentials: Array, densities: Array
    ) -> DualPoint:
        """Returns the dual point of some of the densities."""
        duals, moved = self.transformed(potentials, densities, grid.spacing)
        smoothed = solve_poisson(moved - grid.densities[grid.last], grid.spacing)
        return DualPoint(potentials, duals, moved, smoothed)

    def _at(self, grid: Densities, potentials: Array) -> DualPoint:
        return self.evaluate(grid, _feasible(grid, potentials), grid.densities)

    def in_units(
        self, grid: Densities, dual: Array, norm: Array
    ) -> tuple[Array, Array]:
        """Returns the user's `value` and `residual`."""
        return grid.length**2 * dual, grid.length * norm

    def as_dual(self, grid: Densities, value: Array) -> Array:
        """The inverse of that for a value."""
        return value / grid.length**2

    def warm_potentials(self, grid: Densities, warm: GridSolution) -> Array:
        """Returns an earlier solution's potentials, as the iteration has them."""
        return warm.potentials / grid.length**2

    def prepare(self, problem: Densities, x: None) -> _Setup:
        grid = problem.normalized()
        densities, unused = grid.densities, _along(grid.weights == 0, grid.densities)
        rounding = 10 * jnp.finfo(densities.dtype).eps * densities[grid.last]
        equal = ((abs(densities - densities[grid.last]) <= rounding) | unused).all()
        peak = jnp.where(unused, 0, densities).max()
        return _Setup(grid, self.as_dual(grid, self.atol), peak, equal)

    def init(self, problem: _Setup, x: None, warm: GridSolution | None) -> AscentState:
        grid = problem.grid
        weights, densities = grid.weights, grid.densities
        potentials = zero = jnp.zeros_like(densities)
        clock = jnp.zeros(2, zero.dtype)
        if warm is not None:
            checks.shape("init.potentials", warm.potentials, *densities.shape)
            # Potentials of an unrelated problem take longer to undo than a cold start.
            potentials = self.warm_potentials(grid, warm)
            duals = self._at(grid, potentials).duals
            stale = (weights * duals).sum() <= jnp.maximum(
                self.as_dual(grid, warm.value) / 2, 0
            )
            potentials, clock = (
                jnp.where(stale, 0, x) for x in (potentials, warm._clock)
            )
        point = self._at(grid, potentials)
        window = _WINDOW * (max(len(weights) - 1, 1) if self.method == "random" else 1)
        return AscentState(
            point=point,
            velocity=zero if self.method == "balanced" else None,
            momentum=jnp.asarray(_MOMENTUM, zero.dtype),
            count=jnp.int32(0),
            clock=clock,
            residual=_gradient_norm(grid, point),
            average=_mix(weights, point.pushforwards),
            average_smoothed=point.smoothed,
            average_cost=_transport_cost(weights, point),
            best_potentials=point.potentials,
            recent=jnp.full(window + 1, (weights * point.duals).sum()),
            gap=jnp.asarray(jnp.inf, zero.dtype),
        )

    def report(self, problem: _Setup, state: AscentState) -> Report:
        at_limit = state.count == self.max_steps
        done = self._is_flat(problem, state) & self._gap_is_below(
            problem, state, _LARGEST_GAP / 2
        )
        done |= at_limit & self._gap_is_below(problem, state, _LARGEST_GAP)
        # Equal densities have no dual to measure a gap by.
        done |= (state.residual == 0) | problem.equal
        status = first_status(
            (problem.grid.status != RUNNING, problem.grid.status),
            (done, Status.FINISHED),
            (at_limit, Status.MAX_STEPS),
        )
        value, residual = self.in_units(
            problem.grid, state.recent.max(), state.residual
        )
        return Report(state.average, value, residual, status=status)

    def _is_flat(self, problem: _Setup, state: AscentState) -> Array:
        """Whether the best dual has stopped rising."""
        best = state.recent.max()
        tolerance = problem.atol + self.rtol * best
        flat = best - state.recent.min() < tolerance
        # One iterate can stay the best for long, while the others are far below it.
        if self.pushforward == "argmin":  # a splat's dual peaks, and then falls
            flat &= (
                best - (problem.grid.weights * state.point.duals).sum() < 3 * tolerance
            )
        return flat & (state.count >= len(state.recent) - 1)

    def _gap_is_below(
        self, problem: _Setup, state: AscentState, fraction: float
    ) -> Array:
        return state.gap <= problem.atol + (self.rtol + fraction) * state.recent.max()

    def _duality_gap(self, grid: Densities, state: AscentState) -> Array:
        """Estimates the cost of the averaged plans, made feasible, less the best dual.

        Their pushforwards differ by the divergence of a flux. To first order, moving
        that mass costs what the best potentials say. Beyond that a unit of flux costs
        half the length of a hop: at least a cell, more where the density that relays it
        is thin, and the width of an empty region. So a little mass with far to go
        shows, although the dual looks flat. That last part is no strict bound.
        """
        weights, spacing = grid.weights, grid.spacing
        smoothed = state.average_smoothed - _mix(weights, state.average_smoothed)
        fluxes, gradients = (
            _slopes(x, spacing) for x in (smoothed, state.best_potentials)
        )
        linear = sum(_mean(x * y) for x, y in zip(fluxes, gradients, strict=True))
        slack = state.average_cost - (weights * linear).sum() - state.recent.max()
        flux = _mix(weights, jnp.sqrt(sum(x**2 for x in fluxes)))
        cells = jnp.sqrt(sum((x * fluxes[i]) ** 2 for i, x in enumerate(spacing)))
        # Between two densities the flux is twice that from each to their mean.
        relayed = 2 * flux < state.average
        hop = jnp.where(relayed, 2 * flux / state.average, 1)
        # The least over y of hypot(hop[y], 2 |x - y|): a detour through denser cells.
        hop = jnp.sqrt(8 * transform(-(hop**2) / 8, spacing, self.impl)[0])
        # The potentials price a part of a hop of one cell: half, on random problems.
        repair = (_mix(weights, cells) / 2 + flux * hop) / 2
        repair = self.repair_cost(grid, state, repair, jnp.where(relayed, 0, flux))
        return jnp.maximum(slack, 0) + repair.mean()

    def repair_cost(
        self, grid: Densities, state: AscentState, usual: Array, unrelayed: Array
    ) -> Array:
        """Returns what it costs in each cell to make the pushforwards agree."""
        return usual

    def fields(
        self, problem: _Setup, found: Solution, state: AscentState
    ) -> dict[str, Any]:
        return {
            "x": found.x / found.x.sum(),
            "value": jnp.where(problem.grid.status == RUNNING, found.value, jnp.nan),
            "potentials": problem.grid.length**2 * state.best_potentials,
            "_clock": state.clock,
        }

    def refusal(self, problem: Densities) -> str | None:
        return (
            "sobolev_barycenter has no derivative. For that of the objective at a "
            "fixed density, use grid_wasserstein; otherwise apply stop_gradient to the "
            "inputs."
        )


def _feasible(grid: Densities, potentials: Array) -> Array:
    """Sets the m-th potential so that the weighted sum is 0."""
    others = _mix(grid.other_weights, potentials)
    return potentials.at[grid.last].set(-others / grid.weights[grid.last])


def _gradient_norm(grid: Densities, point: DualPoint) -> Array:
    # Differences first, so that equal pushforwards give exactly 0.
    differences = (x - x[grid.last] for x in (point.pushforwards, point.smoothed))
    moved, smoothed = (x - _mix(grid.weights, x) for x in differences)
    return jnp.sqrt(jnp.maximum((grid.weights * _mean(moved * smoothed)).sum(), 0))


def _transport_cost(weights: Array, point: DualPoint) -> Array:
    return (
        weights * (point.duals + _mean(point.potentials * point.pushforwards))
    ).sum()


def _averaged(grid: Densities, state: AscentState) -> AscentState:
    """Adds a new point to the averages, and to the record of the best duals."""
    point, steps, best = state.point, state.count + 1, state.recent.max()
    dual, residual = (grid.weights * point.duals).sum(), _gradient_norm(grid, point)
    # Weights of about t^3 put 94% of the average in the second half of any run.
    # But pushforwards that agree are the barycenter.
    t = jnp.where(residual == 0, 1, 4 / (steps + 3).astype(dual.dtype))
    cost = _transport_cost(grid.weights, point)
    return state._replace(
        count=steps,
        residual=residual,
        average=(1 - t) * state.average + t * _mix(grid.weights, point.pushforwards),
        average_smoothed=(1 - t) * state.average_smoothed + t * point.smoothed,
        average_cost=(1 - t) * state.average_cost + t * cost,
        best_potentials=jnp.where(dual > best, point.potentials, state.best_potentials),
        recent=state.recent.at[steps % len(state.recent)].set(jnp.maximum(dual, best)),
    )


def _mean(x: Array) -> Array:
    return x.reshape(len(x), -1).mean(1)


def _mix(weights: Array, x: Array) -> Array:
    # On a CPU, XLA's sum over a short first axis is many times slower than this.
    return jnp.tensordot(weights, x, 1, precision="highest")


def _along(numbers: Array, x: Array) -> Array:
    return numbers.reshape(-1, *[1] * (x.ndim - 1))


def _slopes(x: Array, spacing: Array) -> list[Array]:
    """Returns the forward differences along each axis, with 0 at the far wall."""
    return [
        jnp.diff(x, axis=axis, append=lax.slice_in_dim(x, -1, None, axis=axis)) / side
        for axis, side in enumerate(spacing, 1)
    ]


def split_rate(learning_rate: Any) -> tuple[Any, Any]:
    """Returns a schedule and a number, of which at least one is None."""
    return (learning_rate, None) if callable(learning_rate) else (None, learning_rate)


def sobolev_barycenter(
    densities: ArrayLike | Sequence[ArrayLike],
    weights: ArrayLike | Sequence[float] | None = None,
    *,
    channel_axis: int | None = None,
    spacing: ArrayLike | None = None,
    method: Literal["balanced", "parallel", "sequential", "random"] = "balanced",
    pushforward: Pushforward = "argmin",
    learning_rate: optax.ScalarOrSchedule | None = None,
    key: Array | None = None,
    init: GridSolution | None = None,
    rtol: ArrayLike | None = None,
    atol: ArrayLike | None = None,
    max_steps: int = 300,
    backend: Backend = "auto",
    history: bool = False,
    progress: bool = False,
) -> GridSolution:
    """Finds the Wasserstein barycenter of densities on a grid, with no regularization.

    It minimises `sum_i w_i W_2(densities[i], x)^2 / 2` by ascent on the dual, whose
    potentials have `sum_i w_i f_i = 0`. With `rho_i = pushforward(densities[i], f_i)`
    and m the index of the largest weight::

        balanced:    f_i += rate * inverse(-Laplacian)(sum_j w_j rho_j - rho_i)
        the others:  f_i += rate * w_i * inverse(-Laplacian)(rho_m - rho_i)

    The balanced step also has a momentum of 0.6, which by default rises while the
    duality gap is large. See "Sobolev Gradient Ascent for Optimal Transport:
    Barycenter Optimization and Convergence Analysis" (Kim, Zhou, Zhu and Chen, 2026).

    Negative entries, and a density of all zeros that has weight, are refused; if they
    are traced, the status is `INVALID_INPUT`. There is no derivative.

    Args:
        densities: Shape (m, n1, ..., nd), or a list of m grids of one shape. Each is
            normalized, so images of any brightness will do.
        weights: Shape (m,), normalized too; equal by default. A zero leaves one out.
        channel_axis: The axis of `densities` that holds colours, such as -1 for shape
            (m, height, width, 3). No mass moves along it: each channel gets its own
            barycenter. Its share of `x` is the weighted mean of its shares in the
            images, and `value` is the channels' mean by those shares.
        spacing: The side of a cell, or one for each axis. By default cells are square,
            and the grid's longest side has length 1.
        method: "balanced" treats all densities alike. The paper's "parallel" moves all
            potentials at once, "sequential" one after the other, and "random" one in
            each step, so that it needs m - 1 times the steps.
        pushforward: "argmin" ascends the grid's exact dual. "splat" is the paper's; its
            result is smoother, and its dual ends lower.
        learning_rate: A number or an optax schedule, for densities of mean 1 on a grid
            of length 1. By default it adapts to the dual and the gradients.
        key: For the random method.
        init: An earlier solution, whose potentials and step size are taken up. It is
            ignored if its dual objective on this problem is under half its old value.
        rtol: The run ends when the best dual has gained less than `atol + rtol * dual`
            in 50 steps, and the last is within three times that of the best, and the
            duality gap is small. By default the square root of the dtype's precision.
        atol: See `rtol`; 0 by default.
        max_steps: The most steps.
        backend: Of the c-transform; see `c_transform`.
        history: Whether to record `value` and `residual` after each step.
        progress: Whether to show a bar.

    Returns:
        A `GridSolution`. `x` is the barycenter, with a sum of 1: the mean pushforward,
        averaged over the later steps. `value` is the best dual, a lower bound on every
        density's objective. `residual` is the last gradient's Sobolev norm. The status
        is `FINISHED` if the estimated duality gap is at most `atol + (0.05 + rtol) *
        value`, and otherwise `MAX_STEPS`, as when the densities differ only faintly.

    Examples:
        >>> import numpy as np
        >>> from jaxopt_suite import transport
        >>> ends = np.eye(5)[[0, 4]]
        >>> found = transport.sobolev_barycenter(ends, [3, 1], spacing=1.0).check()
        >>> print(found.x.argmax(), f"{found.value:.2f}")
        1 1.50
    """
    if isinstance(densities, list | tuple) and densities:
        grids = [checks.real_array("densities", x) for x in densities]
        if len(shapes := dict.fromkeys(x.shape for x in grids)) > 1:
            raise ValueError(f"densities must all have one shape, got {[*shapes]}.")
        known = all(checks.concrete(x) is not None for x in grids)
        densities = np.stack(grids) if known else jnp.stack(grids)
    densities = checks.real_array("densities", densities)
    if densities.ndim < 2 or not densities.size:
        raise ValueError(
            "densities must have shape (m, n1, ...) and some cells, got shape "
            f"{densities.shape}."
        )
    m = len(densities)
    weights = np.ones(m, bool) if weights is None else weights
    weights = checks.shaped("weights", weights, m, because="as densities has")
    check_mass("weights", weights)
    if (known := checks.concrete(densities)) is not None:
        known_weights = checks.concrete(weights)
        for i, density in enumerate(known):
            unused = known_weights is None or known_weights[i] == 0
            check_mass(f"densities[{i}]", density, may_be_empty=unused)
    if method != "random" and key is not None:
        raise ValueError(f"key is for method='random' alone, got {method!r}.")
    dtype, shape = checks.float_dtype(densities), list(densities.shape)
    if channel_axis is not None:
        del shape[channel_axis := check_channel_axis(channel_axis, len(shape))]
    problem = Densities(
        jnp.asarray(densities, dtype),
        jnp.asarray(weights, dtype),
        check_spacing(spacing, tuple(shape[1:]), dtype),
    )
    key = checks.key(key) if method == "random" else None
    schedule, rate = split_rate(learning_rate)
    impl = choose_implementation(backend)
    ascent = SobolevAscent(
        impl, key, schedule, rate, method, pushforward, rtol, atol, max_steps
    )

    def solve_fn(problem: Densities, init: GridSolution | None) -> GridSolution:
        return solve(ascent, problem, init, max_steps, history, progress)

    if isinstance(init, GridSolution):
        checks.shape("init.potentials", init.potentials, *densities.shape)
        if (init._channel_values is None) != (channel_axis is None):
            raise ValueError("init must come from a run with the same channel_axis.")
    if channel_axis is None:
        return solve_fn(problem, init)
    return _by_channel(solve_fn, problem, init, channel_axis)


def _by_channel(
    solve_fn: Callable[..., GridSolution], problem: Densities, init: Any, axis: int
) -> GridSolution:
    """Solves for each channel in turn, so that none waits for the slowest."""
    grids, shares = separate(jnp.moveaxis(problem.densities, axis, 1), problem.weights)

    def channel(c: int) -> GridSolution:
        warm = init
        if isinstance(init, GridSolution) and init._channel_values is not None:
            own = {"value": init._channel_values[c], "_clock": init._clock[c]}
            potentials = jnp.take(init.potentials, c, axis)
            warm = dataclasses.replace(init, potentials=potentials, **own)
        return solve_fn(dataclasses.replace(problem, densities=grids[c]), warm)

    found = jax.tree.map(lambda *x: jnp.stack(x), *map(channel, range(len(grids))))
    fields = mix(found, shares)
    fields["x"] = jnp.moveaxis(fields["x"], 0, axis - 1)
    return GridSolution(
        **fields,
        potentials=jnp.moveaxis(found.potentials, 0, axis),
        _clock=found._clock,
        _channel_values=found.value,
    )
