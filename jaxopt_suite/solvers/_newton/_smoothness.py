"""An estimate of the gradient-normalized smoothness, by sampling."""

from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, PyTree

from jaxopt_suite._core import (
    Objective,
    checks,
    filter_jit,
    fori_loop,
    refuse_derivative,
)
from jaxopt_suite._numerics import matmul, safe_norm
from jaxopt_suite.solvers._newton._curvature import (
    Metric,
    check_curvature,
    check_metric,
    curvature_at,
    hessian,
)


@filter_jit
def _estimate(
    problem: Objective,
    curvature: Any,
    matrix: Array | None,
    key: Array,
    num_samples: int,
) -> Array:
    (problem, x), metric = problem.start(None), Metric.of(matrix)
    refuse_derivative(
        (problem(x), matrix), "The smoothness estimate has no derivative."
    )
    gradient, eps = jax.grad(problem)(x), float(jnp.finfo(x.dtype).eps)
    size, exact = metric.dual_norm(gradient), hessian(problem, x)
    linear = curvature_at(curvature, problem, x)

    def along(whitened: Array) -> Array:
        """Returns the least gamma that a step in one direction rules out."""
        unit = metric.restore(whitened / safe_norm(whitened))
        slope = matmul(gradient, unit)
        unit = jnp.where(slope > 0, -unit, unit)
        second_derivative, image = matmul(unit, exact.matvec(unit)), linear.matvec(unit)

        def error(length: Array) -> Array:
            there = jax.grad(problem)(x + length * unit)
            noise = 8 * eps * (size + metric.dual_norm(there))
            found = metric.dual_norm(there - gradient - length * image) - noise
            return jnp.where(jnp.isnan(found), jnp.inf, jnp.maximum(found, 0))

        def bisect(_: Any, bracket: tuple[Array, Array]) -> tuple[Array, Array]:
            low, high = bracket
            middle = jnp.sqrt(low) * jnp.sqrt(high)
            over = error(middle) >= size
            return jnp.where(over, low, middle), jnp.where(over, middle, high)

        # A step h rules out each gamma above max(|h|, |g| |h| / error), which is least
        # where the error reaches |g|, or at the region's edge.
        far = 2**20 * (1 + metric.norm(x))
        edge = jnp.minimum(
            jnp.where(second_derivative > 0, abs(slope) / second_derivative, far), far
        )
        _, top = fori_loop(0, 20, bisect, (edge * 2.0**-40, edge))
        lengths = top / 2 ** jnp.arange(4, dtype=x.dtype)
        ratios = jnp.maximum(1, size / lax.map(error, lengths))
        return jnp.where(top > 0, lengths * ratios, jnp.inf).min()

    draws = jax.random.normal(key, (num_samples, len(x)), x.dtype)
    draws = draws.at[0].set(metric.whiten(gradient))
    least = lax.map(along, draws, batch_size=min(num_samples, 16)).min()
    return jnp.where(jnp.isfinite(size), jnp.where(size == 0, 0, least), jnp.nan)


def gradient_normalized_smoothness(
    f: Callable[..., Any],
    x: PyTree[ArrayLike],
    *,
    key: Array,
    args: tuple[Any, ...] = (),
    curvature: Literal["exact", "zero"] | Callable[..., Any] = "exact",
    metric: ArrayLike | None = None,
    num_samples: int = 64,
) -> Array:
    """Estimates, from above, how long a step a curvature can be trusted for at x.

    The smoothness is the largest gamma such that::

        |grad f(x + h) - grad f(x) - H @ h| <= |grad f(x)| * |h| / gamma

    for all `|h| <= gamma` with `h @ hessian @ h + grad f(x) @ h <= 0`. Only sampled h
    are tried, so the true value may be lower. The search of `regularized_newton`
    accepts any gamma up to the true value.

    Args:
        f: `f(x, *args)` gives a scalar.
        x: The point, a pytree or an Equinox model.
        key: The source of the directions.
        args: More arguments for `f` and `curvature`.
        curvature: H, as for `regularized_newton`.
        metric: The norms' matrix, as for `regularized_newton`.
        num_samples: The number of directions, the gradient's among them. Each costs 24
            gradients.

    Returns:
        The estimate: inf if no error shows, 0 where the gradient is 0, and NaN where it
        is not finite.

    Examples:
        >>> import jax
        >>> from jaxopt_suite import solvers
        >>> gamma = solvers.gradient_normalized_smoothness(
        ...     lambda x: x**3 / 3, 2.0, key=jax.random.key(0))
        >>> print(f"{gamma:.2f}")
        4.00

    References:
        Semenov, Jaggi and Doikov, "Gradient-Normalized Smoothness for Optimization with
        Approximate Hessians", arXiv 2506.13710.
    """
    problem = Objective(f, x, args, "x")
    check_curvature("curvature", curvature)
    matrix = check_metric(metric, problem)
    count = checks.count("num_samples", num_samples, 1)
    return _estimate(problem, curvature, matrix, checks.key(key), count)
