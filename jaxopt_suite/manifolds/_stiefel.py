"""Matrices with orthonormal columns."""

from typing import Any, Literal

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxopt_suite._core import Manifold, checks, filter_jit, jit
from jaxopt_suite._numerics import matmul, maximum
from jaxopt_suite.manifolds._matrices import (
    inverse,
    matrices,
    polar_factor,
    q_factor,
    symmetric,
)

Retraction = Literal["polar", "qr", "cayley"]


def tangent_part(x: Array, v: Array) -> Array:
    """Projects v onto the tangent space at x."""
    return v - matmul(x, symmetric(matmul(x.T, v)))


def polished(x: Array) -> Array:
    """One Newton-Schulz step, which squares a small distance from the manifold."""
    return 1.5 * x - 0.5 * matmul(x, matmul(x.T, x))


def _cayley(x: Array, v: Array) -> Array:
    """The skew matrix `left @ right.T` has rank 2r, so Woodbury's identity serves."""
    half = v - matmul(x, matmul(x.T, v)) / 2
    left, right = jnp.hstack([half, x]), jnp.hstack([x, -half])
    small = jnp.eye(left.shape[1], dtype=x.dtype) - matmul(right.T, left) / 2
    # A rotation keeps whatever rounding errors x has gathered, unless it is polished.
    return polished(x + matmul(left, matmul(inverse(small), matmul(right.T, x))))


class Stiefel(Manifold):
    """The m by r matrices X with `X.T @ X = I`. With r = 1 it is the sphere.

    Each retraction costs O(m r^2), and can be differentiated, also at a step of 0.

    Args:
        m: The number of rows.
        r: The number of columns, at most m.
        retraction: "polar" is the nearest point to `x + v`, "qr" orthonormalizes its
            columns in turn, and "cayley" rotates x, which must be on the manifold.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxopt_suite import manifolds
        >>> x, v = jnp.array([[0.0], [1.0]]), jnp.array([[0.75], [0.0]])
        >>> print([f"{y:.2f}" for y in manifolds.Stiefel(2, 1).retract(x, v)[:, 0]])
        ['0.60', '0.80']
    """

    m: int = eqx.field(static=True)
    r: int = eqx.field(static=True)
    retraction: Retraction = eqx.field(static=True)

    def __init__(self, m: int, r: int, *, retraction: Retraction = "polar") -> None:
        self.m, self.r = checks.count("m", m, 1), checks.count("r", r, 1)
        if self.r > self.m:
            raise ValueError(f"r must be at most m = {m}, got {r}.")
        checks.choice("retraction", retraction, ("polar", "qr", "cayley"))
        self.retraction = retraction

    def project(self, x: ArrayLike, v: ArrayLike) -> Array:
        """Returns `v - x @ sym(x.T @ v)`."""
        return tangent_part(*matrices((self.m, self.r), x=x, v=v))

    def retract(self, x: ArrayLike, v: ArrayLike) -> Array:
        """Returns the point that a tangent step v from x leads to."""
        x, v = matrices((self.m, self.r), x=x, v=v)
        return _retract(x, v, self.retraction)

    def random_point(self, key: Array) -> Array:
        """Returns a uniformly distributed point."""
        return _polar(jax.random.normal(checks.key(key), (self.m, self.r)))

    def violation(self, x: ArrayLike) -> Array:
        """Returns the largest entry of `abs(x.T @ x - I)`."""
        (x,) = matrices((self.m, self.r), x=x)
        return maximum(abs(matmul(x.T, x) - jnp.eye(self.r, dtype=x.dtype)))

    def _check_point(self, name: str, x: Any) -> None:
        matrices((self.m, self.r), **{name: x})

    def _chart(self, x: Array, face: None, v: Array) -> Array:
        return polished(polished(x + v))


_polar = jit(polar_factor)


@filter_jit
def _retract(x: Array, v: Array, retraction: Retraction) -> Array:
    if retraction == "cayley":
        return _cayley(x, v)
    return polar_factor(x + v) if retraction == "polar" else q_factor(x + v)
