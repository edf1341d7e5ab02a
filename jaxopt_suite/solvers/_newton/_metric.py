"""The norm in which a Newton step is regularized."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxopt_suite._core import Objective, Status, checks
from jaxopt_suite._numerics import inverse_cholesky, matmul, safe_norm


class Metric(NamedTuple):
    """A positive definite B: None for the identity, a diagonal, or a matrix."""

    matrix: Array | None
    root: Array | None  # R, with R.T @ R the inverse of B

    @classmethod
    def of(cls, matrix: Array | None) -> "Metric":
        """Factors B. The root is not finite unless B is positive definite."""
        if matrix is None:
            return cls(None, None)
        if matrix.ndim == 1:
            return cls(matrix, lax.rsqrt(matrix))
        return cls((matrix + matrix.T) / 2, inverse_cholesky(matrix))

    def faults(self) -> list[tuple[Array, Status]]:
        """Returns the cases for `first_status` in which B is no metric."""
        if self.matrix is None or self.root is None:
            return []
        return [
            (~jnp.isfinite(self.matrix).all(), Status.NON_FINITE),
            (~jnp.isfinite(self.root).all(), Status.INVALID_INPUT),
        ]

    def whiten(self, gradient: Array) -> Array:
        """Maps a gradient to the coordinates in which B is the identity."""
        if self.root is None:
            return gradient
        return (
            self.root * gradient if self.root.ndim == 1 else matmul(self.root, gradient)
        )

    def restore(self, step: Array) -> Array:
        """Maps a step back from those coordinates."""
        if self.root is None:
            return step
        return self.root * step if self.root.ndim == 1 else matmul(step, self.root)

    def dual_norm(self, gradient: Array) -> Array:
        """Returns the root of `g @ inv(B) @ g`."""
        return safe_norm(self.whiten(gradient))

    def norm(self, step: Array) -> Array:
        """Returns the root of `h @ B @ h`."""
        if self.matrix is None:
            return safe_norm(step)
        diagonal = self.matrix.ndim == 1
        return self.dual_norm(
            self.matrix * step if diagonal else matmul(self.matrix, step)
        )

    def dense(self, like: Array) -> Array:
        """Forms B."""
        if self.matrix is None:
            return jnp.eye(len(like), dtype=like.dtype)
        return jnp.diag(self.matrix) if self.matrix.ndim == 1 else self.matrix


def check_metric(metric: Any, problem: Objective) -> Array | None:
    """Accepts None, a diagonal or a matrix, for all of a problem's unknowns."""
    if metric is None:
        return None
    metric = checks.real_array("metric", metric)
    wanted = (problem.size,) * (1 if metric.ndim == 1 else 2)
    checks.shape("metric", metric, *wanted, because="to match the unknowns")
    return jnp.asarray(metric, problem.dtype)
