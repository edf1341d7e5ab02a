"""Products with the stages of a control problem, and Riccati's recursion.

    minimize    sum over k = 0..T of  z_k' H_k z_k / 2 + g_k' z_k,   z_k = (x_k, u_k)
    subject to  x_0 = 0,  u_T = 0,  x_{k+1} = F_k z_k + c_k

Block elimination from the last stage to the first takes time linear in T, and needs H
to be definite only along the dynamics. G holds each stage's other rows.

On a CPU, XLA spends more on starting each small product than on its arithmetic, and
compiles each anew. So every function here is one call of csrc/stages.h, and its body is
the fallback. It takes an `Implementation` first, and only the fallback has derivatives.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxopt_suite._core import scan
from jaxopt_suite._kernels import (
    Implementation,
    batch_size,
    map_batch,
    native_call,
    run_batched,
)
from jaxopt_suite._numerics import matmul

# In the order of `StageOperation` in csrc/kernels.h.
_OPERATIONS = "times", "transposed_times", "jvp", "vjp", "regularize", "factor", "solve"
# Up to this size of a stage, a fused sum of products beats a call to multiply matrices.
_SMALL = 16
# Up to so many entries of a stack's matrices it is as fast, and compiles sooner.
_TINY = 64
_JAX = Implementation()


class _Sizes(NamedTuple):
    stages: int
    rows: int
    size: int
    states: int = 0


def is_native(impl: Implementation) -> bool:
    """Whether the kernels will run."""
    return impl.simd is not None and (impl.cpu_only or jax.default_backend() == "cpu")


def _with_kernel(sizes_fn: Callable[..., _Sizes]) -> Callable[..., Any]:
    """Makes a function the fallback of the kernel's operation of the same name."""

    def decorate(fallback: Callable[..., Array]) -> Callable[..., Array]:
        operation = np.int32(_OPERATIONS.index(fallback.__name__))

        @jax.jit
        @functools.wraps(fallback)
        def call(impl: Implementation, *operands: Array) -> Array:
            if not is_native(impl):
                return fallback(*operands)
            count, rows, size, states = map(np.int64, sizes_fn(*operands))
            sizes: Any = {"count": count, "rows": rows, "size": size, "states": states}
            like = jax.eval_shape(fallback, *operands)

            def native(*operands: Array) -> Array:
                shape = batch_size(operands), *like.shape
                results = [jax.ShapeDtypeStruct(shape, like.dtype)]
                return native_call(
                    "stages", results, operands, impl, operation=operation, **sizes
                )[0]

            batched = functools.partial(map_batch, fallback)
            return run_batched(impl, native, batched, *operands)

        return call

    return decorate


@_with_kernel(lambda matrices, _: _Sizes(*matrices.shape))
def times(matrices: Array, vectors: Array) -> Array:
    """Multiplies each matrix of a stack by its vector."""
    if math.prod(matrices.shape[1:]) <= _TINY:
        return (matrices * vectors[:, None]).sum(2)
    return jnp.einsum("kij,kj->ki", matrices, vectors, precision="highest")


@_with_kernel(lambda matrices, _: _Sizes(*matrices.shape))
def transposed_times(matrices: Array, vectors: Array) -> Array:
    """Multiplies the transpose of each matrix of a stack by its vector."""
    if math.prod(matrices.shape[1:]) <= _TINY:
        return (matrices * vectors[:, :, None]).sum(1)
    return jnp.einsum("ki,kij->kj", vectors, matrices, precision="highest")


@_with_kernel(lambda F, G, *_: _Sizes(*G.shape, states=F.shape[1]))
def jvp(F: Array, G: Array, link: Array, d: Array) -> Array:
    """Returns all `F_k z_k + link x_{k+1}` and then all `G_k z_k`, for a flat z."""
    z = d.reshape(len(G), -1)
    defects = times(_JAX, F, z[:-1]) + link * z[1:, : F.shape[1]]
    return jnp.concatenate([defects.ravel(), times(_JAX, G, z).ravel()])


@_with_kernel(lambda F, G, *_: _Sizes(*G.shape, states=F.shape[1]))
def vjp(F: Array, G: Array, link: Array, y: Array) -> Array:
    """The transpose of `jvp`."""
    count, states, size = F.shape
    costates, y = jnp.split(y, [count * states])
    costates, y = costates.reshape(count, states), y.reshape(G.shape[:2])
    own = jnp.pad(transposed_times(_JAX, F, costates), ((0, 1), (0, 0)))
    linked = jnp.pad(link * costates, ((1, 0), (0, size - states)))
    return (own + linked + transposed_times(_JAX, G, y)).ravel()


@_with_kernel(lambda H, G, *_: _Sizes(*G.shape))
def regularize(H: Array, G: Array, shift: Array, weights: Array) -> Array:
    """Returns each `H + diag(shift) + G' diag(weights) G`."""
    return H + matmul(G.mT * weights[:, None], G) + jax.vmap(jnp.diag)(shift)


def _sweep(index: Array, matrix: Array) -> Array:
    """The sweep operator on a positive pivot: Gauss-Jordan that keeps the symmetry."""
    row, here = matrix[index], jnp.arange(len(matrix)) == index
    pivot = jnp.where(row[index] > 0, row[index], jnp.nan)
    row = jnp.where(here, -1, row)
    return jnp.where(here | here[:, None], 0, matrix) - row[:, None] * row / pivot


@_with_kernel(lambda H, F: _Sizes(len(H), 0, H.shape[1], F.shape[1]))
def factor(H: Array, F: Array) -> Array:
    """Returns each stage's Hessian with the cost-to-go, swept on its inputs.

    That is `[[P, -K'], [-K, -inverse]]`, with the cost-to-go P, the gain K and the
    inverse of the Hessian in u. The last is H's own. Unless the problem is strictly
    convex, the first stage holds NaN.
    """
    _, states, size = F.shape

    def multiply(a: Array, b: Array) -> Array:
        return matmul(a, b) if size > _SMALL else (a[:, None] * b.T).sum(2)

    def stage(following: Array, data: tuple[Array, Array]) -> tuple[Array, Array]:
        hessian, step = data
        matrix = hessian + multiply(step.T, multiply(following, step))
        matrix = lax.fori_loop(states, size, _sweep, matrix)
        cost = matrix[:states, :states]
        return (cost + cost.T) / 2, matrix

    _, swept = scan(stage, H[-1, :states, :states], (H[:-1], F), reverse=True)
    return jnp.concatenate([swept, H[-1:]])


@_with_kernel(lambda H, F, *_: _Sizes(len(H), 0, H.shape[1], F.shape[1]))
def solve(factors: Array, F: Array, g: Array, c: Array) -> Array:
    """Returns z and then the multipliers of `F_k z_k + c_k - x_{k+1} = 0`, flat."""
    states = F.shape[1]
    g, c = g.reshape(factors.shape[:2]), c.reshape(F.shape[:2])
    cost_to_go, actuation = factors[1:, :states, :states], F[..., states:]
    gain = -factors[:-1, states:, :states]
    closed_loop = F[..., :states] + matmul(actuation, gain)
    of_x, of_u, of_offsets = g[:, :states], g[:-1, states:], times(_JAX, cost_to_go, c)
    source = of_x[:-1] + transposed_times(_JAX, gain, of_u)
    source += transposed_times(_JAX, closed_loop, of_offsets)

    def advance(v: Array, stage: tuple[Array, Array], axis: int) -> tuple[Array, Array]:
        matrix, offset = stage
        return (matrix * jnp.expand_dims(v, 1 - axis)).sum(axis) + offset, v

    backward, forward = (functools.partial(advance, axis=axis) for axis in (0, 1))
    _, slopes = scan(backward, of_x[-1], (closed_loop, source), reverse=True)
    of_u += transposed_times(_JAX, actuation, of_offsets + slopes)
    feedforward = times(_JAX, factors[:-1, states:, states:], of_u)
    drift = times(_JAX, actuation, feedforward) + c
    last, x = scan(forward, jnp.zeros_like(drift[0]), (closed_loop, drift))
    u = jnp.pad(times(_JAX, gain, x) + feedforward, ((0, 1), (0, 0)))
    x = jnp.concatenate([x, last[None]])
    costates = times(_JAX, cost_to_go, x[1:]) + slopes
    return jnp.concatenate([jnp.hstack([x, u]).ravel(), costates.ravel()])
