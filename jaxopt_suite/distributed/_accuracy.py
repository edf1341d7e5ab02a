"""Confirms a point that a test on the gradient's norm has passed.

A norm hides an unknown whose units are small, and an error along a flat valley. So each
entry of the gradient is judged by its own terms, and a Newton step must be short in
each unknown. Both take only sums over the nodes.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from jaxopt_suite._numerics import conjugate_gradients, irregular

# An entry may pass its part of a norm's tolerance by this factor.
_ENTRY_FACTOR = 10
# If the nodes share a minimiser their gradients all vanish. An unknown's error is then
# relative to this fraction of its size.
_FLOOR = 1e-2
_CG_STEPS = 50
# Up to so many unknowns, the Hessian's diagonal is found by one product for each.
EXACT_DIAGONAL = 100
_PROBES = 4


def hessian_diagonal(hessian_fn: Callable[[Array], Array], x: Array) -> Array:
    """Returns the diagonal or, for many unknowns, an estimate of the rows' norms."""
    if len(x) <= EXACT_DIAGONAL:
        indices = jnp.arange(len(x))
        return lax.map(
            lambda j: hessian_fn((indices == j).astype(x.dtype))[j],
            indices,
        )
    phases = 1 + jnp.arange(_PROBES, dtype=x.dtype) / _PROBES
    return abs(lax.map(lambda p: hessian_fn(jnp.sign(irregular(x, p))), phases)).mean(0)


def is_accurate(
    hessian_fn: Callable[[Array], Array],
    diagonal: Array,
    x: Array,
    gradient: Array,
    *,
    terms: Array,
    noise: Array | float,
    rtol: Array,
    atol: Array | float,
    disagreement: Array | float = 0.0,
    wanted: Array,
) -> Array:
    """Whether the distance to the minimum is within the tolerance in each unknown.

    Args:
        hessian_fn: Multiplies by the mean Hessian.
        diagonal: Its diagonal, or any positive curvature in an unknown that has none.
        x: The point.
        gradient: The nodes' mean gradient.
        terms: The mean magnitude of their gradients. Over the curvature, it is how far
            their own minima lie apart, which the tolerance is relative to.
        noise: The gradient's rounding, beyond that of its terms and of x.
        rtol: The relative tolerance.
        atol: The absolute one, in the units of x.
        disagreement: How far the nodes' copies lie from x.
        wanted: If False the answer is False, and costs next to nothing.
    """
    eps, root = jnp.finfo(x.dtype).eps, jnp.sqrt(diagonal)
    coupled = abs(hessian_fn(jnp.sign(irregular(x)) * x)) / diagonal
    size = _ENTRY_FACTOR * terms / diagonal + _FLOOR * (abs(x) + coupled / 10)
    tolerance = atol + rtol * size + 4 * eps * coupled
    rounding = noise + eps * (4 * terms + diagonal * (abs(x) + coupled))
    gradient -= jnp.clip(gradient, -rounding, rounding)
    errors = jnp.maximum(abs(gradient) / diagonal, disagreement - 4 * eps * abs(x))
    wanted &= (errors <= tolerance).all()

    def newton_step(gradient: Array) -> Array:
        scaled = conjugate_gradients(
            lambda v: hessian_fn(v / root) / root + 8 * eps * v,
            jnp.where(wanted, gradient / root, 0),
            rtol=eps**2,  # a small block is solved only after a large one
            max_steps=min(3 * len(x), _CG_STEPS),
        ).x
        return scaled / root

    step, by_noise = lax.map(
        newton_step, jnp.stack([gradient, rounding * irregular(x)])
    )
    # Along a null space every point is a minimum. Along a valley so flat that rounding
    # hides its gradient, this precision cannot tell where the minimum is.
    direction = by_noise / abs(by_noise * root).max()
    singular = (direction * hessian_fn(direction)).sum() < eps**1.25
    tolerance += singular * 4 * abs(by_noise * root).max() / root
    return wanted & (jnp.maximum(abs(step), abs(by_noise) / 3) <= tolerance).all()
