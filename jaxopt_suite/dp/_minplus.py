"""The min-plus matrix product."""

import functools
from typing import Literal, overload

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int

from jaxopt_suite import _kernels
from jaxopt_suite._core import checks, keep_rule
from jaxopt_suite._kernels import Backend, Engine


@overload
def minplus_matmul(
    x: ArrayLike,
    A: ArrayLike,
    *,
    return_argmin: Literal[False] = False,
    backend: Backend = "auto",
) -> Float[Array, "*batch n"]: ...
@overload
def minplus_matmul(
    x: ArrayLike,
    A: ArrayLike,
    *,
    return_argmin: Literal[True],
    backend: Backend = "auto",
) -> tuple[Float[Array, "*batch n"], Int[Array, "*batch n"]]: ...
def minplus_matmul(
    x: ArrayLike,
    A: ArrayLike,
    *,
    return_argmin: bool = False,
    backend: Backend = "auto",
) -> Array | tuple[Array, Array]:
    """Multiplies vectors by matrices, with min for the sum and + for the product.

    ::

        out[..., j] = min over i of (x[..., i] + A[..., i, j])

    This is one stage of a dynamic program. The batch axes broadcast, so a matrix `x`
    of shape (m, k) and one `A` give the (m, n) min-plus product of the two.

    +inf means "no such arc". A NaN or -inf gives NaN in the entries whose minimum it
    takes part in. The derivative follows the argmin alone, also at a tie, and is zero
    where the result is not finite.

    Args:
        x: Shape (..., k).
        A: Shape (..., k, n).
        return_argmin: Whether to return the minimising i too.
        backend: "native" is the CPU kernel, and "jax" runs anywhere. "auto" takes the
            kernel where it can. "cuda" is the GPU kernel, which is untested on a GPU.

    Returns:
        Floats of shape (..., n), also for integer input. With `return_argmin`, a pair
        of those and the lowest minimising i, which is -1 where they are not finite.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxopt_suite import dp
        >>> A = jnp.array([[5.0, 1.0], [2.0, jnp.inf]])
        >>> dp.minplus_matmul(jnp.array([0.0, 1.0]), A, return_argmin=True)
        (Array([3., 1.], dtype=float32), Array([1, 0], dtype=int32))

    References:
        Zhao et al., "From Sequential to Parallel: Reformulating Dynamic Programming as
        GPU Kernels for Large-Scale Stochastic Combinatorial Optimization", ICLR 2026.
    """
    x, A = checks.real_array("x", x), checks.real_array("A", A)
    checks.shape("x", x, ..., "k")
    checks.shape("A", A, ..., x.shape[-1], "n", because=f"to match x {x.shape}")
    checks.broadcast_batch(x=x.shape[:-1], A=A.shape[:-2])
    track = checks.flag("return_argmin", return_argmin)
    value, argmin = _broadcast_product(
        x, A, track, _kernels.choose_engine(backend, has_cuda=True)
    )
    return (value, argmin) if track else value


@functools.partial(jax.jit, static_argnums=(2, 3))
def _broadcast_product(
    x: Array, A: Array, track: bool, engine: Engine
) -> tuple[Array, Array]:
    dtype = checks.float_dtype(x, A)
    one = functools.partial(vector_product, track=track, engine=engine)
    return jnp.vectorize(one, signature="(k),(k,n)->(n),(m)")(
        x.astype(dtype), A.astype(dtype)
    )


def vector_product(
    x: Float[Array, " k"], A: Float[Array, "k n"], *, track: bool, engine: Engine
) -> tuple[Float[Array, " n"], Int[Array, " n_or_0"]]:
    """The differentiable product of one vector; `vmap` makes it one of a matrix."""
    return keep_rule(functools.partial(_product, track, engine))(x, A)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _product(track: bool, engine: Engine, x: Array, A: Array) -> tuple[Array, Array]:
    value, argmin = _kernels.minplus(x[None], A, argmin=track, engine=engine)
    return value[0], argmin[0]


@_product.defjvp
def _(track: bool, engine: Engine, primals: tuple, tangents: tuple) -> tuple:
    value, argmin = vector_product(*primals, track=True, engine=engine)
    dx, dA = tangents
    change = jnp.zeros_like(value)
    if len(dx) > 0:
        row = jnp.maximum(argmin, 0)
        change = jnp.where(argmin >= 0, dx[row] + dA[row, jnp.arange(len(row))], 0)
    argmin = argmin if track else argmin[:0]
    return (value, argmin), (change, jax.custom_derivatives.zero_from_primal(argmin))
