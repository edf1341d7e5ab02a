"""The min-plus product: the native call and its JAX fallback."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from jaxopt_suite._kernels._call import native_call
from jaxopt_suite._kernels._loader import Implementation
from jaxopt_suite._kernels._rows import run_on_rows

_UNROLL = 8


def minplus(
    x: Float[Array, "rows k"],
    a: Float[Array, "k n"],
    *,
    argmin: bool,
    impl: Implementation,
) -> tuple[Float[Array, "rows n"], Int[Array, "rows n_or_0"]]:
    """Returns `min_i x[r, i] + a[i, j]` and, if asked for, the lowest such i.

    A NaN or -inf makes its row or column NaN. The argmin is -1 where the minimum is
    not finite. Not differentiable.
    """
    native = functools.partial(_native, argmin=argmin, impl=impl)
    fallback, parallel = (
        functools.partial(_fallback, argmin=argmin, parallel=parallel)
        for parallel in (False, True)
    )
    return run_on_rows(impl, native, fallback, parallel, a, x)


def _native(
    a: Array, x: Array, *, argmin: bool, impl: Implementation
) -> tuple[Array, ...]:
    leading, n = (len(a), x.shape[1]), a.shape[2]
    results = (
        jax.ShapeDtypeStruct((*leading, n), a.dtype),
        jax.ShapeDtypeStruct((*leading, n if argmin else 0), jnp.int32),
    )
    return native_call("minplus", results, (a, x), impl)


def _fallback(
    a: Array, x: Array, *, argmin: bool, parallel: bool
) -> tuple[Array, Array]:
    # XLA fuses the sums into the reduction, which is fastest over the last axis.
    sums = x[:, :, None, :] + a.mT[:, None, :, :]
    valid = (x > -jnp.inf).all(2)[:, :, None] & (a > -jnp.inf).all(1)[:, None, :]
    value = jnp.where(valid, sums.min(-1, initial=jnp.inf), jnp.nan)
    index = jnp.full_like(value, -1, jnp.int32)
    if not argmin:
        return value, index[..., :0]
    if parallel and x.shape[2] > 0:
        return value, jnp.where(value < jnp.inf, lax.argmin(sums, 3, jnp.int32), -1)

    # XLA's CPU backend would store all the sums for an argmin, so a loop finds it.
    def match(index: Array, step: tuple[Array, Array, Array]) -> tuple[Array, None]:
        i, x_i, a_i = step
        return jnp.where(x_i[:, :, None] + a_i[:, None, :] == value, i, index), None

    steps = (
        jnp.arange(x.shape[2], dtype=jnp.int32),
        jnp.moveaxis(x, 2, 0),
        a.swapaxes(0, 1),
    )
    index, _ = lax.scan(match, index, steps, reverse=True, unroll=_UNROLL)
    return value, jnp.where(value < jnp.inf, index, -1)
