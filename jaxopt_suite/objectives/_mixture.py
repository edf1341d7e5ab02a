"""The score of a mixture of unit Gaussians, and its loss against one Gaussian."""

import functools
import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxopt_suite._core import checks
from jaxopt_suite._numerics import matmul

_MOST_NODES = 10**7


def _logits(means: Array, x: Array) -> tuple[Array, Array]:
    """Returns the components' log-weights at x, up to a constant; and their centre.

    Measured from the centre, means that are close together keep their differences.
    """
    center = jax.lax.stop_gradient(means.mean(0))
    near = means - center
    return matmul(near, (x - center).T).T - (near**2).sum(1) / 2, center


def posterior_mean(means: Array, x: Array) -> Array:
    """The weighted mean of the components, at one point or at rows of points."""
    logits, center = _logits(means, x)
    return center + matmul(jax.nn.softmax(logits), means - center)


def shrunk(means: Array, t: ArrayLike) -> Array:
    """The means at noise time t; NaN for a negative time."""
    t = jnp.asarray(t, means.dtype)
    return means * jnp.where(t < 0, jnp.nan, jnp.exp(-t))


class GaussianMixtureScore(eqx.Module):
    """The score of an equal mixture of unit Gaussians, as noise is added to it.

    At time t the means are `mu = exp(-t) * means`, and the score at x is
    `softmax(-|x - mu|^2 / 2) @ mu - x` ("Convergence Dynamics of Over-Parameterized
    Score Matching for a Single Gaussian").

    Attributes:
        means: Of shape `(components, d)`.

    Examples:
        >>> from jaxopt_suite import objectives
        >>> objectives.GaussianMixtureScore([[3.0, 0.0]])([1.0, 1.0]).tolist()
        [2.0, -1.0]
    """

    means: Array

    def __init__(self, means: ArrayLike) -> None:
        self.means = checked_means("means", means)

    def _at(self, x: ArrayLike, t: ArrayLike) -> tuple[Array, Array]:
        x = checks.real_array("x", x)
        checks.shape("x", x, self.means.shape[1], because="to match means")
        means = shrunk(self.means, checks.scalar("t", t))
        return means, jnp.asarray(x, self.means.dtype)

    def __call__(self, x: ArrayLike, t: ArrayLike = 0.0, *, key: Any = None) -> Array:
        """Returns the score at one point, of shape `(d,)`."""
        means, x = self._at(x, t)
        return posterior_mean(means, x) - x

    def log_prob(self, x: ArrayLike, t: ArrayLike = 0.0) -> Array:
        """Returns the log density at one point."""
        means, x = self._at(x, t)
        constant = math.log(len(means)) + len(x) / 2 * math.log(2 * math.pi)
        return jax.nn.logsumexp(-((x - means) ** 2).sum(1) / 2) - constant


def checked_means(name: str, means: Any) -> Array:
    """Accepts a matrix with a row for each component."""
    means = checks.real_array(name, means)
    checks.shape(name, means, "components", "d")
    if not means.size:
        raise ValueError(f"{name} must not be empty, got shape {means.shape}.")
    return jnp.asarray(means, checks.float_dtype(means))


def checked_nodes(
    d: int, quadrature: str, num_nodes: Any, key: Any
) -> tuple[str, int, Any]:
    """Resolves the defaults of a rule for Gaussian means in d dimensions."""
    checks.choice("quadrature", quadrature, ("auto", "grid", "hermite", "monte_carlo"))
    if quadrature == "auto":
        quadrature = "grid" if d == 1 else "hermite" if d <= 3 else "monte_carlo"
    default = {"grid": 361, "hermite": 14, "monte_carlo": 20_000}[quadrature]
    size = checks.count("num_nodes", default if num_nodes is None else num_nodes, 2)
    if quadrature == "monte_carlo":
        return quadrature, size, checks.key(key)
    if key is not None:
        raise ValueError(
            f'key is for quadrature="monte_carlo" alone, got "{quadrature}".'
        )
    if size**d > _MOST_NODES or (quadrature == "hermite" and size > 300):
        raise ValueError(f"num_nodes is too large for {d} dimensions, got {size}.")
    return quadrature, size, None


def nodes_and_weights(
    d: int, dtype: DTypeLike, quadrature: str, size: int, key: Any
) -> tuple[Array, Array]:
    """A rule for means over a standard normal."""
    if quadrature == "monte_carlo":
        return jax.random.normal(key, (size, d), dtype), jnp.full(size, 1 / size, dtype)
    line = np.linspace(-9, 9, size)
    mass = np.exp(-(line**2) / 2)
    if quadrature == "hermite":
        line, mass = np.polynomial.hermite_e.hermegauss(size)
    index = np.indices((size,) * d).reshape(d, -1).T
    weights = (mass / mass.sum())[index].prod(1)
    return jnp.asarray(line[index], dtype), jnp.asarray(weights, dtype)


def population_loss(offsets: Array, nodes: Array, weights: Array) -> Array:
    """The loss of means given relative to the target's."""
    return (weights * (posterior_mean(offsets, nodes) ** 2).sum(1)).sum()


def population_score_loss(
    means: ArrayLike,
    target_mean: ArrayLike,
    t: ArrayLike = 0.0,
    *,
    quadrature: str = "auto",
    num_nodes: int | None = None,
    key: Array | None = None,
) -> Array:
    """Returns the mean squared error of a mixture's score against one Gaussian's.

    The mean is over `N(exp(-t) * target_mean, I)`, with no factor 1/2 ("Convergence
    Dynamics of Over-Parameterized Score Matching for a Single Gaussian").

    Args:
        means: The mixture's, of shape `(components, d)`.
        target_mean: Of shape `(d,)`.
        t: The noise time.
        quadrature: "grid" is even on [-9, 9], and alone resolves the tails, which far
            means feel. "hermite" is Gauss-Hermite, and "monte_carlo" samples. "auto"
            takes them for d = 1, up to 3 and beyond.
        num_nodes: Along each axis (361 and 14 by default), or samples (20,000).
        key: For "monte_carlo".

    Examples:
        >>> from jaxopt_suite import objectives
        >>> round(float(objectives.population_score_loss([[3, 4]], [0, 0])), 3)
        25.0
    """
    means = checked_means("means", means)
    target = checks.real_array("target_mean", target_mean)
    checks.shape("target_mean", target, means.shape[1], because="to match means")
    rule = checked_nodes(means.shape[1], quadrature, num_nodes, key)
    return _population(
        means - jnp.asarray(target, means.dtype), checks.scalar("t", t), *rule
    )


@functools.partial(jax.jit, static_argnums=(2, 3))
def _population(
    offsets: Array, t: Array, quadrature: str, size: int, key: Any
) -> Array:
    rule = nodes_and_weights(offsets.shape[1], offsets.dtype, quadrature, size, key)
    return population_loss(shrunk(offsets, t), *rule)
