"""Matrix sensing's two iterations."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from jaxopt_suite._kernels import vary_like
from jaxopt_suite._numerics import eigh, largest_eigenvalue, matmul, safe_norm
from jaxopt_suite.manifolds._factors import symmetric
from jaxopt_suite.manifolds._stiefel import Stiefel, tangent_part


def spectral_norm(matrix: Array) -> Array:
    """Estimates a symmetric matrix's norm from below."""
    return largest_eigenvalue(lambda v: matmul(matrix, v), 0 * matrix[0])[0]


class Iterate(NamedTuple):
    """The matrix `x @ theta @ x.T`, and how it fits."""

    x: Array
    theta: Array
    misfit: Array  # the residual's norm
    pull: Array  # the adjoint of the residual
    damping: Array  # what is left of the rates, after steps that failed

    def only_if(self, due: Array, test_fn: Callable[[], Array]) -> Array:
        """Runs a costly test when it is due, and is otherwise false."""
        return lax.cond(due, test_fn, lambda: vary_like(jnp.array(False), self))

    def is_saddle(self, stationary: Array) -> Array:
        """Whether a stationary point would gain by trading its weakest direction."""
        return self.only_if(
            stationary,
            lambda: spectral_norm(self.pull) > 2 * abs(eigh(self.theta)[0]).min(),
        )

    def looks_like_noise(self, n: int) -> Array:
        """Gaussian noise gives the pull a norm of `sqrt(2 m / n)` times the misfit."""
        moment = matmul(self.pull, self.x)
        slopes = matmul(moment, self.theta), matmul(self.x.T, moment)
        level = min(1.5 * (2 * len(self.x) / n) ** 0.5, 0.5) * self.misfit
        return self.only_if(
            jnp.hypot(*map(safe_norm, slopes)) < 0.01 * self.misfit,
            lambda: spectral_norm(self.pull) < level,
        )


class Sensing(NamedTuple):
    """A problem scaled so that the operator is near an isometry, and the matrix 1."""

    measure_fn: Callable[[Array], Array]
    y: Array
    learning_rate: Array
    magnitude_rate: Array

    def at(self, x: Array, theta: Array, damping: Any) -> Iterate:
        """Applies the operator and its adjoint once."""
        matrix = vary_like(matmul(matmul(x, theta), x.T), self.y)
        measured, adjoint_fn = jax.vjp(self.measure_fn, matrix)
        residual = measured - self.y
        pull = symmetric(adjoint_fn(residual)[0])
        found = Iterate(x, theta, safe_norm(residual), pull, damping)
        return vary_like(found, found)

    def _unless_worse(self, old: Iterate, new: Iterate) -> Iterate:
        """Takes back a step that raised the misfit, and shortens the later ones."""
        rounding = 8 * jnp.finfo(self.y.dtype).eps * safe_norm(self.y)
        better = new.misfit <= old.misfit + rounding
        again = old._replace(damping=0.7 * old.damping)
        return optax.tree.where(better, new, again)

    def weight_norm_step(self, stiefel: Stiefel, old: Iterate) -> Iterate:
        """Turns the direction, and then moves the magnitude at the new direction."""
        gradient = tangent_part(old.x, matmul(matmul(old.pull, old.x), old.theta))
        x = stiefel.retract(old.x, -old.damping * self.learning_rate * gradient)
        slope = matmul(x.T, matmul(self.at(x, old.theta, old.damping).pull, x))
        theta = symmetric(old.theta - old.damping * self.magnitude_rate / 2 * slope)
        return self._unless_worse(old, self.at(x, theta, old.damping))

    def factored_step(self, old: Iterate) -> Iterate:
        """Gradient descent on a plain factor x, with theta the identity."""
        x = old.x - old.damping * self.learning_rate * matmul(old.pull, old.x)
        return self._unless_worse(old, self.at(x, old.theta, old.damping))
