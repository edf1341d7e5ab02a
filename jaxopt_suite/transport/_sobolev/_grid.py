"""What acts on grids: the c-transform, pushforwards, and the Poisson solve."""

import itertools
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jaxopt_suite._core import checks, filter_jit, jit, scan
from jaxopt_suite._kernels import (
    Backend,
    Implementation,
    choose_implementation,
    lower_envelope,
)
from jaxopt_suite._numerics import solve_poisson
from jaxopt_suite.transport._masses import check_mass

Pushforward = Literal["argmin", "splat"]
PUSHFORWARDS = ("argmin", "splat")


def check_grid(name: str, value: Any) -> Array:
    """Accepts an array with at least one axis and one cell."""
    array = checks.real_array(name, value)
    if not (array.ndim and array.size):
        raise ValueError(f"{name} must be a grid of cells, got shape {array.shape}.")
    return array


def check_spacing(spacing: Any, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """Returns the sides of a cell, NaN unless they are positive and finite."""
    array = checks.real_array("spacing", 1 / max(shape) if spacing is None else spacing)
    if array.ndim:
        checks.shape("spacing", array, len(shape), because="or be a scalar")
    known = checks.concrete(array)
    if known is not None and (known <= 0).any():
        raise ValueError(f"spacing must be positive, got {known}.")
    array = jnp.broadcast_to(jnp.asarray(array, dtype), len(shape))
    return jnp.where((array > 0) & (array < jnp.inf), array, jnp.nan)


def transform(
    potential: Array, spacing: Array, impl: Implementation
) -> tuple[Array, Array]:
    """Returns the c-transform, and the flat index of the cell that attains it."""
    values = -potential
    cells = jnp.arange(values.size, dtype=jnp.int32).reshape(values.shape)
    for axis in range(values.ndim):
        curvature = spacing[axis] ** 2 / 2
        values, cells = lower_envelope(values, cells, curvature, axis, impl)
    return values, cells


def coordinates(cells: Array) -> Array:
    """Turns a grid of flat indices into indices, along a new last axis."""
    return jnp.stack(jnp.unravel_index(cells, cells.shape), -1).astype(jnp.int32)


def scatter(density: Array, cells: Array) -> Array:
    """Moves each cell's mass to the cell of a flat index."""
    moved = jnp.zeros(density.size, density.dtype).at[cells.ravel()]
    return moved.add(density.ravel(), mode="promise_in_bounds").reshape(density.shape)


def _between(x: Array, axis: int, fraction: Any) -> Array:
    """Interpolates between neighbours along an axis."""
    low, high = (lax.slice_in_dim(x, *ends, axis=axis) for ends in ((0, -1), (1, None)))
    return low + fraction * (high - low)


def splat(density: Array, transformed: Array, spacing: Array) -> Array:
    """Moves 2^d samples of each cell by `-grad(transformed)`, and spreads them."""
    shape, axes = density.shape, range(density.ndim)
    padded = transformed
    for axis in axes:  # continued linearly, so that mass can leave a wall
        widths = [(int(other == axis),) * 2 for other in axes]
        odd = jnp.pad(padded, widths, "reflect", reflect_type="odd")
        padded = odd if shape[axis] > 1 else jnp.pad(padded, widths, "edge")
    slopes = []  # at the cells' corners, in cells
    for axis in axes:
        slope = jnp.diff(padded, axis=axis) / spacing[axis] ** 2
        for other in set(axes) - {axis}:
            slope = _between(slope, other, 0.5)
        slopes.append(slope)

    def add_sample(moved: Array, offset: Array) -> tuple[Array, None]:
        cells = jnp.zeros(shape, jnp.int32)[None]
        masses = density[None] / 2 ** len(axes)
        for axis, slope in enumerate(slopes):
            for other in axes:
                slope = _between(slope, other, offset[other])
            start = lax.broadcasted_iota(density.dtype, shape, axis) + offset[axis]
            place = jnp.clip(start - 0.5 - slope, 0, shape[axis] - 1)
            low = jnp.floor(lax.stop_gradient(place))
            upper, low = place - low, low.astype(jnp.int32)
            high = jnp.minimum(low + 1, shape[axis] - 1)
            cells = jnp.concatenate([cells * shape[axis] + x for x in (low, high)])
            masses = jnp.concatenate([masses * (1 - upper), masses * upper])
        return moved.at[cells.ravel()].add(masses.ravel()), None

    offsets: Any = np.array([*itertools.product((0.25, 0.75), repeat=len(shape))])
    empty = jnp.zeros(density.size, density.dtype)
    return scan(add_sample, empty, offsets.astype(density.dtype))[0].reshape(shape)


@filter_jit
def _c_transform(
    potential: Array, spacing: Array, impl: Implementation
) -> tuple[Array, Array]:
    values, cells = transform(*lax.stop_gradient((potential, spacing)), impl)
    own = jnp.stack(jnp.indices(cells.shape, jnp.int32), -1)
    moves = (coordinates(cells) - own).astype(spacing.dtype) * spacing
    attained = (moves**2).sum(-1) / 2 - potential.ravel()[cells]
    return jnp.where(jnp.isfinite(values), attained, values), cells


def c_transform(
    potential: ArrayLike, *, spacing: ArrayLike | None = None, backend: Backend = "auto"
) -> Array:
    """Returns the c-transform of a potential on a grid, for half the squared distance.

    ::

        out[x] = min over cells y of (|x - y|^2 / 2 - potential[y])

    A potential of -inf leaves its cell out. A NaN or +inf takes part in every minimum,
    and makes all of them NaN. The derivative follows the minimising cell.

    Args:
        potential: A grid with any number of axes.
        spacing: The side of a cell, or one for each axis. By default cells are square,
            and the grid's longest side has length 1.
        backend: "native" is the CPU kernel, which takes linear time. "jax" runs
            anywhere, in time of the cells times the longest side. "auto" takes the
            kernel where it can.

    Returns:
        A grid of the same shape.

    Examples:
        >>> from jaxopt_suite import transport
        >>> print(transport.c_transform([3.0, 0.0, 0.0, 0.0], spacing=1.0))
        [-3.  -2.5 -1.   0. ]
    """
    potential = check_grid("potential", potential)
    dtype = checks.float_dtype(potential)
    spacing = check_spacing(spacing, potential.shape, dtype)
    impl = choose_implementation(backend)
    return _c_transform(jnp.asarray(potential, dtype), spacing, impl)[0]


@filter_jit
def _pushforward(
    density: Array, potential: Array, spacing: Array, method: str, impl: Implementation
) -> Array:
    values, cells = _c_transform(potential, spacing, impl)
    if method == "argmin":
        moved = scatter(density, cells)
    else:
        moved = splat(density, values, spacing)
    valid = jnp.isfinite(values).all() & ~(density < 0).any()
    return jnp.where(valid, moved, jnp.nan)


def pushforward(
    density: ArrayLike,
    potential: ArrayLike,
    *,
    method: Pushforward = "argmin",
    spacing: ArrayLike | None = None,
    backend: Backend = "auto",
) -> Array:
    """Moves a density by the transport map of a potential, and keeps its total.

    The map sends x to the y that attains `c_transform(potential)[x]`, which in the
    continuum is `x - grad c_transform(potential)(x)`.

    Args:
        density: A grid of masses. A negative one is refused, or gives NaN if traced.
        potential: A grid of the same shape.
        method: "argmin" moves whole cells, and is piecewise constant in the potential.
            "splat" follows finite differences from 2^d samples of each cell, and
            spreads each over its neighbours: smoother, but blurred by about a cell.
        spacing: As for `c_transform`.
        backend: As for `c_transform`.

    Returns:
        A grid of the same shape.

    Examples:
        >>> from jaxopt_suite import transport
        >>> print(transport.pushforward([1, 2, 3, 4], [3.0, 0, 0, 0], spacing=1.0))
        [6. 0. 0. 4.]
    """
    density = check_grid("density", density)
    potential = check_grid("potential", potential)
    checks.shape("potential", potential, *density.shape, because="as density has")
    checks.choice("method", method, PUSHFORWARDS)
    check_mass("density", density)
    dtype = checks.float_dtype(density, potential)
    return _pushforward(
        jnp.asarray(density, dtype),
        jnp.asarray(potential, dtype),
        check_spacing(spacing, density.shape, dtype),
        method,
        choose_implementation(backend),
    )


_poisson = jit(solve_poisson)


def poisson_neumann(source: ArrayLike, *, spacing: ArrayLike | None = None) -> Array:
    """Solves Poisson's equation on a grid whose walls let nothing through.

    ::

        -Laplacian u = source - mean(source),    mean(u) = 0

    The Laplacian is that of second differences along each axis, which the DCT
    diagonalises.

    Args:
        source: A grid with any number of axes.
        spacing: As for `c_transform`.

    Returns:
        u, a grid of the same shape.

    Examples:
        >>> from jaxopt_suite import transport
        >>> print(transport.poisson_neumann([1.0, -1.0], spacing=1.0).round(3))
        [ 0.5 -0.5]
    """
    source = check_grid("source", source)
    dtype = checks.float_dtype(source)
    spacing = check_spacing(spacing, source.shape, dtype)
    return _poisson(jnp.asarray(source, dtype), spacing)
