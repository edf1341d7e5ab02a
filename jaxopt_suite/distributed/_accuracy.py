"""Confirms a point that a test on the gradient's norm has passed.

A norm hides an unknown whose units are small, and an error along a flat valley. So each
entry of the gradient is judged by its own terms, and a Newton step must be short in
each unknown. Both take only sums over the nodes.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from jaxopt_suite._kernels import vary_like
from jaxopt_suite._numerics import conjugate_gradients

# An entry may pass its share of a norm's tolerance by this factor.
_ENTRY_FACTOR = 10
# If the nodes share a minimiser their slopes all vanish. An unknown's error is then
# relative to this share of its size.
_FLOOR = 1e-2
_CG_STEPS = 50
# Up to so many unknowns, the Hessian's diagonal is found by one product for each.
EXACT_DIAGONAL = 100
_PROBES = 4


def _irregular(like: Array, phase: Array | float = 1.0) -> Array:
    """Numbers in [-1, 1] without a pattern that a problem is likely to share."""
    return jnp.sin(phase * jnp.arange(1, len(like) + 1, dtype=like.dtype) ** 1.5)


def hessian_diagonal(hessian_fn: Callable[[Array], Array], x: Array) -> Array:
    """Returns the diagonal or, for many unknowns, an estimate of the rows' norms."""
    if len(x) <= EXACT_DIAGONAL:
        indices = jnp.arange(len(x))
        return lax.map(
            lambda j: hessian_fn(vary_like((indices == j).astype(x.dtype), x))[j],
            indices,
        )
    phases = 1 + jnp.arange(_PROBES, dtype=x.dtype) / _PROBES
    return abs(
        lax.map(lambda p: hessian_fn(vary_like(jnp.sign(_irregular(x, p)), x)), phases)
    ).mean(0)


def is_accurate(
    hessian_fn: Callable[[Array], Array],
    diagonal: Array,
    x: Array,
    slope: Array,
    *,
    terms: Array,
    noise: Array | float,
    rtol: Array,
    atol: Array | float,
    apart: Array | float = 0.0,
    wanted: Array,
) -> Array:
    """Whether the distance to the minimum is within the tolerance in each unknown.

    Args:
        hessian_fn: Multiplies by the mean Hessian.
        diagonal: Its diagonal, or any positive curvature in an unknown that has none.
        x: The point.
        slope: The nodes' mean slope.
        terms: The mean magnitude of their slopes. Over the curvature, it is how far
            their own minima lie apart, which the tolerance is relative to.
        noise: The slope's rounding, beyond that of its terms and of x.
        rtol: The relative tolerance.
        atol: The absolute one, in the units of x.
        apart: How far the nodes' copies lie from x.
        wanted: If False the answer is False, and costs next to nothing.
    """
    eps, root = jnp.finfo(x.dtype).eps, jnp.sqrt(diagonal)
    coupled = abs(hessian_fn(jnp.sign(_irregular(x)) * x)) / diagonal
    size = _ENTRY_FACTOR * terms / diagonal + _FLOOR * (abs(x) + coupled / 10)
    tolerance = atol + rtol * size + 4 * eps * coupled
    rounding = noise + eps * (4 * terms + diagonal * (abs(x) + coupled))
    slope -= jnp.clip(slope, -rounding, rounding)
    errors = jnp.maximum(abs(slope) / diagonal, apart - 4 * eps * abs(x))
    wanted &= (errors <= tolerance).all()

    def solve(slope: Array) -> Array:
        scaled = conjugate_gradients(
            lambda v: hessian_fn(v / root) / root + 8 * eps * v,
            jnp.where(wanted, slope / root, 0),
            rtol=eps**2,  # a small block is solved only after a large one
            max_steps=min(3 * len(x), _CG_STEPS),
        ).x
        return scaled / root

    step, blur = lax.map(solve, jnp.stack([slope, rounding * _irregular(x)]))
    # Along a null space every point is a minimum. Along a valley so flat that rounding
    # hides its slope, this precision cannot tell where the minimum is.
    direction = blur / abs(blur * root).max()
    singular = (direction * hessian_fn(direction)).sum() < eps**1.25
    tolerance += singular * 4 * abs(blur * root).max() / root
    return wanted & (jnp.maximum(abs(step), abs(blur) / 3) <= tolerance).all()
