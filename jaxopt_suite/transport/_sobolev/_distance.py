"""The W_2 distance and the transport map between two densities on a grid."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from jaxopt_suite._core import (
    RUNNING,
    Solution,
    checks,
    refuse_derivative,
    solve,
    stop_gradient,
)
from jaxopt_suite._kernels import Backend, choose_implementation
from jaxopt_suite._numerics import solve_poisson
from jaxopt_suite.transport._masses import check_mass
from jaxopt_suite.transport._sobolev._grid import (
    check_grid,
    check_spacing,
    coordinates,
    transform,
)
from jaxopt_suite.transport._sobolev._method import (
    AscentState,
    Densities,
    DualPoint,
    GridSolution,
    SobolevAscent,
    split_rate,
)


def _root(x: Array) -> Array:
    """The square root, with 0 for a value and a slope at 0 and below. NaN stays."""
    return jnp.where(x <= 0, 0, jnp.sqrt(jnp.where(x <= 0, 1, x)))


def _on_support(potential: Array, density: Array) -> Array:
    """Leaves the empty cells out of a potential's c-transform."""
    return jnp.where(density > 0, potential, -jnp.inf)


class DistanceAscent(SobolevAscent):
    """The ascent for two densities, of which the second does not move."""

    def evaluate(
        self, grid: Densities, potentials: Array, densities: Array
    ) -> DualPoint:
        (f, g), (source, target) = potentials, densities
        dual, moved = self.transformed(
            _on_support(f, target)[None], source[None], grid.spacing
        )
        smoothed = solve_poisson(moved - target, grid.spacing)
        return DualPoint(
            potentials,
            jnp.append(dual, -(g * target).mean()),
            jnp.concatenate([moved, target[None]]),
            jnp.concatenate([smoothed, jnp.zeros_like(smoothed)]),
        )

    def _best_map(self, grid: Densities, state: AscentState) -> tuple[Array, Array]:
        """Returns the source's best potential, and the indices that its cells go to."""
        (f, _), (_, target) = state.best_potentials, grid.densities
        values, cells = transform(
            _on_support(f, target), stop_gradient(grid.spacing), self.impl
        )
        return values, coordinates(cells)

    def repair_cost(
        self, grid: Densities, state: AscentState, usual: Array, unrelayed: Array
    ) -> Array:
        # A fixed target about doubles the cost. And across an empty region, the
        # potentials may not know how far the mass has come already.
        (source, _), (_, ends) = grid.densities, self._best_map(grid, state)
        moves = (ends - jnp.stack(jnp.indices(source.shape), -1)).astype(source.dtype)
        lengths = jnp.linalg.norm(moves * grid.spacing, axis=-1)
        typical = (source * lengths**2).sum() / jnp.maximum(
            (source * lengths).sum(), 1e-30
        )
        return 2 * usual + unrelayed * typical

    def in_units(
        self, grid: Densities, dual: Array, norm: Array
    ) -> tuple[Array, Array]:
        return 2 * grid.length * _root(dual), 2 * grid.length * norm

    def as_dual(self, grid: Densities, value: Array) -> Array:
        return (value / grid.length) ** 2 / 4

    def warm_potentials(self, grid: Densities, warm: GridSolution) -> Array:
        _, f = warm.potentials
        return jnp.stack([f, -f]) / grid.length**2

    def refusal(self, problem: Densities) -> None:
        return None

    def differentiate(
        self, problem: Densities, found: Solution, state: AscentState
    ) -> dict[str, Any]:
        reason = "grid_wasserstein has no derivative in spacing."
        spacing = refuse_derivative(problem.spacing, reason)
        grid = dataclasses.replace(problem, spacing=spacing).normalized()
        source, target = grid.densities
        spacing, length = stop_gradient((grid.spacing, grid.length))
        # Two more transforms can only raise the dual, and make it tight in empty cells.
        first, ends = self._best_map(grid, state)
        second, _ = transform(_on_support(first, source), spacing, self.impl)
        value = length * _root(2 * (first * source + second * target).mean())
        return {
            "x": (ends.astype(value.dtype) + 0.5) * spacing * length,
            "value": jnp.where(grid.status == RUNNING, value, jnp.nan),
            "potentials": length**2 * jnp.stack([first, second]),
        }


def grid_wasserstein(
    source: ArrayLike,
    target: ArrayLike,
    *,
    spacing: ArrayLike | None = None,
    learning_rate: optax.ScalarOrSchedule | None = None,
    init: GridSolution | None = None,
    rtol: ArrayLike | None = None,
    atol: ArrayLike | None = None,
    max_steps: int = 300,
    backend: Backend = "auto",
    history: bool = False,
    progress: bool = False,
) -> GridSolution:
    """Returns the W_2 distance and the transport map between two densities on a grid.

    It is the ascent of `sobolev_barycenter` with the target fixed, and with moves
    only to the cells where it has mass::

        f += rate * inverse(-Laplacian)(target - pushforward(source, f))

    `value` can be differentiated in both densities, by the envelope theorem; where it
    is 0, so is its gradient. On a grid, the map and the potentials are piecewise
    constant in the densities.

    Args:
        source: A grid of masses, which is normalized. Bad values are treated as by
            `sobolev_barycenter`.
        target: Likewise, of the same shape.
        spacing: As for `sobolev_barycenter`.
        learning_rate: As for `sobolev_barycenter`.
        init: An earlier solution of this function; see `sobolev_barycenter`.
        rtol: As for `sobolev_barycenter`, on the squared distance.
        atol: As for `sobolev_barycenter`; its square applies to the squared distance.
        max_steps: The most steps.
        backend: Of the c-transform; see `c_transform`.
        history: Whether to record `value` and `residual` after each step.
        progress: Whether to show a bar.

    Returns:
        A `GridSolution` with the statuses of `sobolev_barycenter`. `value` is W_2,
        approached from below. `x` has shape (n1, ..., nd, d), and holds the centre of
        the cell to which each cell goes; cell j's centre is `(j + 0.5) * spacing`.
        `potentials` holds the source's and the target's, for `|x - y|^2 / 2`.

    Examples:
        >>> from jaxopt_suite import transport
        >>> found = transport.grid_wasserstein([1, 0, 0, 0], [0, 0, 0, 1], spacing=1.0)
        >>> print(f"{found.value:.2f}", found.x[0])
        3.00 [3.5]
    """
    source, target = check_grid("source", source), check_grid("target", target)
    checks.shape("target", target, *source.shape, because="as source has")
    check_mass("source", source)
    check_mass("target", target)
    dtype = checks.float_dtype(source, target)
    problem = Densities(
        jnp.stack([jnp.asarray(x, dtype) for x in (source, target)]),
        jnp.ones(2, dtype),
        check_spacing(spacing, source.shape, dtype),
    )
    impl, (schedule, rate) = choose_implementation(backend), split_rate(learning_rate)
    ascent = DistanceAscent(
        impl, None, schedule, rate, "balanced", "argmin", rtol, atol, max_steps
    )
    return solve(ascent, problem, init, max_steps, history, progress)
