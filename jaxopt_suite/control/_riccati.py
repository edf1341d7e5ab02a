"""The block-tridiagonal optimality system of a linear-quadratic control problem.

    minimize    sum over k = 0..T of  z_k' H_k z_k / 2 + g_k' z_k,   z_k = (x_k, u_k)
    subject to  x_0 = 0,  u_T = 0,  x_{k+1} = F_k z_k + c_k

Block elimination from the last stage to the first is Riccati's recursion. It takes time
linear in T, and needs H to be definite only along the dynamics. It makes no LAPACK
call, which would cost more than a stage's arithmetic.
"""

import functools
import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxopt_suite._core import scan
from jaxopt_suite._numerics import matmul

# Up to this size of a stage, a fused sum of products beats a call to multiply matrices.
_SMALL = 16
# Up to so many entries of a stack's matrices it is as fast, and compiles sooner.
_TINY = 64


class Riccati(NamedTuple):
    """The factors, with a leading axis of T stages."""

    cost_to_go: Array  # the Hessian in x_{k+1}
    gain: Array  # u_k = gain x_k + an offset
    inverse: Array  # of the Hessian in u_k
    closed_loop: Array  # x_{k+1} = closed_loop x_k + an offset
    actuation: Array  # the columns of F for u

    @property
    def definite(self) -> Array:
        """Whether the problem is strictly convex. If not, the factors hold NaN."""
        return jnp.isfinite(self.inverse[0, 0, 0])


def times(matrices: Array, vectors: Array) -> Array:
    """Multiplies each matrix of a stack by its vector."""
    if math.prod(matrices.shape[1:]) <= _TINY:
        return (matrices * vectors[:, None]).sum(2)
    return jnp.einsum("kij,kj->ki", matrices, vectors, precision="highest")


def transposed_times(matrices: Array, vectors: Array) -> Array:
    """Multiplies the transpose of each matrix of a stack by its vector."""
    if math.prod(matrices.shape[1:]) <= _TINY:
        return (matrices * vectors[:, :, None]).sum(1)
    return jnp.einsum("ki,kij->kj", vectors, matrices, precision="highest")


def _sweep(index: Array, matrix: Array) -> Array:
    """The sweep operator on a positive pivot: Gauss-Jordan that keeps the symmetry."""
    row, here = matrix[index], jnp.arange(len(matrix)) == index
    pivot = jnp.where(row[index] > 0, row[index], jnp.nan)
    row = jnp.where(here, -1, row)
    return jnp.where(here | here[:, None], 0, matrix) - row[:, None] * row / pivot


def factor_riccati(hessians: Array, dynamics: Array) -> Riccati:
    """Factors for H of shape (T + 1, n, n) and F of shape (T, states, n)."""
    _, states, size = dynamics.shape

    def multiply(a: Array, b: Array) -> Array:
        return matmul(a, b) if size > _SMALL else (a[:, None] * b.T).sum(2)

    def stage(following: Array, data: tuple[Array, Array]) -> tuple[Array, Array]:
        hessian, step = data
        matrix = hessian + multiply(step.T, multiply(following, step))
        matrix = lax.fori_loop(states, size, _sweep, matrix)
        cost = matrix[:states, :states]
        return (cost + cost.T) / 2, matrix

    last = hessians[-1, :states, :states]
    _, swept = scan(stage, last, (hessians[:-1], dynamics), reverse=True)
    gain, actuation = -swept[:, states:, :states], dynamics[..., states:]
    return Riccati(
        jnp.concatenate([swept[1:, :states, :states], last[None]]),
        gain,
        -swept[:, states:, states:],
        dynamics[..., :states] + matmul(actuation, gain),
        actuation,
    )


def solve_riccati(
    factors: Riccati, gradients: Array, offsets: Array
) -> tuple[Array, Array]:
    """Returns z, and the multipliers of `F_k z_k + c_k - x_{k+1} = 0`."""
    cost_to_go, gain, inverse, closed_loop, actuation = factors
    states = offsets.shape[1]
    of_x, of_u = gradients[:, :states], gradients[:-1, states:]
    of_offsets = times(cost_to_go, offsets)
    source = of_x[:-1] + transposed_times(gain, of_u)
    source += transposed_times(closed_loop, of_offsets)

    def advance(v: Array, stage: tuple[Array, Array], axis: int) -> tuple[Array, Array]:
        matrix, offset = stage
        return (matrix * jnp.expand_dims(v, 1 - axis)).sum(axis) + offset, v

    backward, forward = (functools.partial(advance, axis=axis) for axis in (0, 1))
    _, slopes = scan(backward, of_x[-1], (closed_loop, source), reverse=True)
    of_u += transposed_times(actuation, of_offsets + slopes)
    feedforward = -times(inverse, of_u)
    drift = times(actuation, feedforward) + offsets
    last, x = scan(forward, jnp.zeros_like(drift[0]), (closed_loop, drift))
    u = jnp.pad(times(gain, x) + feedforward, ((0, 1), (0, 0)))
    x = jnp.concatenate([x, last[None]])
    return jnp.hstack([x, u]), times(cost_to_go, x[1:]) + slopes
