"""A symmetric matrix of low rank, split into a direction and a magnitude."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from jaxopt_suite._core import refuse_derivative
from jaxopt_suite._numerics import eigh, matmul
from jaxopt_suite.manifolds._factors import symmetric
from jaxopt_suite.manifolds._stiefel import Stiefel


class WeightNormFactor(eqx.Module):
    """The m by m matrix `X @ Theta @ X.T`, for use under any loss.

    X has orthonormal columns and starts at random. Theta is symmetric and starts at 0.
    Train X with `optimizers.riemannian_sgd` on a `Stiefel` manifold, and Theta with any
    optimizer. That updates both at once, where `matrix_sensing` alternates.

    Args:
        m: The matrix's size.
        r: The number of X's columns. Choose it above the rank that is sought.
        key: A random key.

    Attributes:
        direction: X, of shape (m, r).
        magnitude: Theta, of shape (r, r). Only its symmetric part counts.

    Examples:
        >>> import jax
        >>> from jaxopt_suite import manifolds
        >>> factor = manifolds.WeightNormFactor(5, 2, key=jax.random.key(0))
        >>> factor().shape, factor.direction.shape
        ((5, 5), (5, 2))

    References:
        "On the Benefits of Weight Normalization for Overparameterized Matrix Sensing",
        arXiv 2510.01175.
    """

    direction: Array
    magnitude: Array

    def __init__(self, m: int, r: int, *, key: Array) -> None:
        self.direction = Stiefel(m, r).random_point(key)
        self.magnitude = jnp.zeros((r, r), self.direction.dtype)

    def __call__(self, *, key: Array | None = None) -> Array:
        """Returns the matrix."""
        del key
        return symmetric(
            matmul(matmul(self.direction, self.magnitude), self.direction.T)
        )

    def clipped(self) -> "WeightNormFactor":
        """Returns the nearest positive semidefinite factor; not differentiable."""
        reason = "WeightNormFactor.clipped has no derivative."
        values, vectors = eigh(symmetric(refuse_derivative(self.magnitude, reason)))
        magnitude = matmul(vectors * jnp.maximum(values, 0), vectors.T)
        return eqx.tree_at(lambda factor: factor.magnitude, self, magnitude)


def factor_of(direction: Array, magnitude: Array) -> WeightNormFactor:
    """Returns the module that holds two arrays."""
    m, r = direction.shape
    empty = eqx.filter_eval_shape(WeightNormFactor, m, r, key=jax.random.key(0))
    return jax.tree.unflatten(jax.tree.structure(empty), (direction, magnitude))
