"""The lower envelope of parabolas along an axis: the native call and its fallback."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxopt_suite._kernels._batch import batch_size, run_batched
from jaxopt_suite._kernels._call import native_call
from jaxopt_suite._kernels._loader import Implementation
from jaxopt_suite._kernels._varying import vary_like


def lower_envelope(
    values: Array, labels: Array, curvature: Array, axis: int, impl: Implementation
) -> tuple[Array, Array]:
    """Returns `min_j curvature * (i - j)^2 + values[j]`, and the label at that j.

    The kernel takes linear time, and the fallback quadratic time in linear memory. A
    NaN or -inf makes its line NaN. Where the minimum is not finite, the label is any of
    the line's. Not differentiable.
    """
    shape = values.shape
    lines = math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])
    native = functools.partial(_native, impl=impl)
    values, labels = run_batched(
        impl,
        native,
        _fallback,
        values.reshape(lines),
        labels.reshape(lines),
        curvature,
    )
    return values.reshape(shape), labels.reshape(shape)


def _native(*operands: Array, impl: Implementation) -> tuple[Array, ...]:
    shape = batch_size(operands), *operands[0].shape[1:]
    results = [jax.ShapeDtypeStruct(shape, x.dtype) for x in operands[:2]]
    return native_call("parabolas", results, operands, impl)


def _fallback(values: Array, labels: Array, curvature: Array) -> tuple[Array, Array]:
    shape = batch_size((values, labels, curvature)), *values.shape[1:]
    places = jnp.arange(shape[2], dtype=values.dtype)[:, None]
    curvature = curvature[:, None, None, None]

    def relax(j: Array, best: tuple[Array, Array]) -> tuple[Array, Array]:
        value, label = (lax.dynamic_index_in_dim(x, j, 2) for x in (values, labels))
        found = curvature * (places - places[j]) ** 2 + value
        least, chosen = best
        return jnp.minimum(found, least), jnp.where(found < least, label, chosen)

    start = jnp.full(shape, jnp.inf, values.dtype), jnp.broadcast_to(labels, shape)
    start = vary_like(start, values, labels, curvature)
    least, chosen = lax.fori_loop(0, shape[2], relax, start)
    valid = (values > -jnp.inf).all(2, keepdims=True)
    valid &= (curvature >= 0) & (curvature < jnp.inf)
    return jnp.where(valid, least, jnp.nan), chosen
