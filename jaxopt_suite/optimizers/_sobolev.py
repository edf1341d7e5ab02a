"""The Sobolev gradient, for parameters that are functions on a grid."""

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from jaxopt_suite._core import checks
from jaxopt_suite._numerics import solve_poisson
from jaxopt_suite.optimizers._common import like_gradient
from jaxopt_suite.optimizers._sharding import partitioned


def scale_by_sobolev(
    spacing: ArrayLike | None = None, *, ndim: int | None = None
) -> optax.GradientTransformationExtraArgs:
    """Applies the inverse Laplacian, with reflecting walls, to each leaf.

    ::

        updates = inverse(-Laplacian)(grads - mean(grads))

    This turns a gradient into the Sobolev gradient of "Sobolev Gradient Ascent for
    Optimal Transport: Barycenter Optimization and Convergence Analysis" (Kim, Zhou, Zhu
    and Chen, 2026). Chain it with any optimizer. A grid's mean gets no update, so it
    suits unknowns that matter only up to a constant; a scalar leaf gets none either.
    `ndim` is static under `optax.inject_hyperparams`.

    Args:
        spacing: The side of a cell, or one for each axis of the grid. By default cells
            are square, and each grid's longest side has length 1.
        ndim: How many of a leaf's last axes are the grid. By default all of them.

    Returns:
        A transformation with no state.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxopt_suite import optimizers
        >>> smooth = optimizers.scale_by_sobolev(spacing=1.0)
        >>> grads = jnp.array([1.0, -1.0])
        >>> print(smooth.update(grads, smooth.init(grads))[0].round(3))
        [ 0.5 -0.5]
    """
    ndim = None if ndim is None else checks.count("ndim", ndim, 1)
    sides = None if spacing is None else checks.positive_array("spacing", spacing)

    def smooth(leaf: Array) -> Array:
        leaf = jnp.asarray(checks.real_array("updates", leaf))
        axes = leaf.ndim if ndim is None else ndim
        if leaf.ndim < axes:
            raise ValueError(f"ndim is {ndim}, but got a leaf of shape {leaf.shape}.")
        if not (axes and leaf.size):
            return jnp.zeros_like(leaf)
        if sides is not None and sides.ndim:
            checks.shape("spacing", sides, axes, because="or be a scalar")
        dtype = checks.float_dtype(leaf)
        cell = 1 / max(leaf.shape[-axes:]) if sides is None else sides
        cell = jnp.broadcast_to(jnp.asarray(cell, dtype), axes)
        smoothed = partitioned(solve_poisson, leaf, leaf.astype(dtype), cell)
        return like_gradient(smoothed, leaf)

    return optax.with_extra_args_support(
        optax.stateless(lambda updates, _: jax.tree.map(smooth, updates))
    )
