"""Score matching of one Gaussian by a mixture that has too many components.

"Convergence Dynamics of Over-Parameterized Score Matching for a Single Gaussian",
OpenReview VDIH6L8ANo.

At the noise time t the means are mu = exp(-t) means, and the target is N(mu*, I) with
mu* shrunk alike. With w(x) = softmax(-|x - mu|^2 / 2),

    s(x) = sum_i w_i(x) mu_i - x,    L = E |sum_i w_i(x) mu_i - mu*|^2.

Those are `posterior_mean` and `population_loss`, and `fit_score` descends on L in mu.
The file ends with two losses on samples, for any score function.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jaxopt_suite._core import (
    Progress,
    Solution,
    Status,
    checkpoint,
    checks,
    filter_jit,
    first_status,
    grad,
    jit,
    linearize,
    scan,
)
from jaxopt_suite._numerics import all_finite, descend, matmul, safe_norm

_NODES = {"grid": 361, "hermite": 14, "monte_carlo": 20_000}
# Limits on a rule: its nodes in all, and Gauss-Hermite's along an axis.
_MOST_NODES, _MOST_HERMITE = 10**7, 300
_GRID_END = 9  # in standard deviations
_AXES_AT_ONCE = 128  # of a divergence
_RATE = 0.01  # of gradient descent, by default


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


def population_loss(offsets: Array, nodes: Array, weights: Array) -> Array:
    """The loss of means given relative to the target's."""
    return (weights * (posterior_mean(offsets, nodes) ** 2).sum(1)).sum()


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
        x = checks.shaped("x", x, self.means.shape[1], because="to match means")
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
    means = checks.shaped(name, means, "components", "d")
    if not means.size:
        raise ValueError(f"{name} must not be empty, got shape {means.shape}.")
    return jnp.asarray(means, checks.float_dtype(means))


def _checked_target(means: Array, target_mean: Any) -> Array:
    target = checks.shaped(
        "target_mean", target_mean, means.shape[1], because="to match means"
    )
    return jnp.asarray(target, means.dtype)


def checked_nodes(
    d: int, quadrature: str, num_nodes: Any, key: Any
) -> tuple[str, int, Any]:
    """Resolves the defaults of a rule for Gaussian means in d dimensions."""
    checks.choice("quadrature", quadrature, ("auto", "grid", "hermite", "monte_carlo"))
    if quadrature == "auto":
        quadrature = "grid" if d == 1 else "hermite" if d <= 3 else "monte_carlo"
    size = _NODES[quadrature] if num_nodes is None else num_nodes
    size = checks.count("num_nodes", size, 2)
    if quadrature == "monte_carlo":
        return quadrature, size, checks.key(key)
    if key is not None:
        raise ValueError(
            f'key is for quadrature="monte_carlo" alone, got "{quadrature}".'
        )
    if size**d > _MOST_NODES or (quadrature == "hermite" and size > _MOST_HERMITE):
        raise ValueError(f"num_nodes is too large for {d} dimensions, got {size}.")
    return quadrature, size, None


def nodes_and_weights(
    d: int, dtype: DTypeLike, quadrature: str, size: int, key: Any
) -> tuple[Array, Array]:
    """A rule for means over a standard normal."""
    if quadrature == "monte_carlo":
        return jax.random.normal(key, (size, d), dtype), jnp.full(size, 1 / size, dtype)
    line = np.linspace(-_GRID_END, _GRID_END, size)
    mass = np.exp(-(line**2) / 2)
    if quadrature == "hermite":
        line, mass = np.polynomial.hermite_e.hermegauss(size)
    index = np.indices((size,) * d).reshape(d, -1).T
    weights = (mass / mass.sum())[index].prod(1)
    return jnp.asarray(line[index], dtype), jnp.asarray(weights, dtype)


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
    offsets = means - _checked_target(means, target_mean)
    rule = checked_nodes(means.shape[1], quadrature, num_nodes, key)
    return _population(offsets, checks.scalar("t", t), *rule)


@functools.partial(jit, static_argnums=(2, 3))
def _population(
    offsets: Array, t: Array, quadrature: str, size: int, key: Any
) -> Array:
    rule = nodes_and_weights(offsets.shape[1], offsets.dtype, quadrature, size, key)
    return population_loss(shrunk(offsets, t), *rule)


class ScoreSolution(Solution):
    """What `fit_score` returns. `x` is the means at time 0, and `value` their loss.

    `residual` is the norm of the last gradient.

    Attributes:
        trajectory: The means at the start and after every `record_every` steps.
        losses: The loss of each of those.
    """

    trajectory: Array
    losses: Array


def fit_score(
    means: ArrayLike,
    target: ArrayLike,
    t: ArrayLike = 0.0,
    *,
    loss: str = "population",
    optimizer: optax.GradientTransformation | None = None,
    num_steps: int = 1000,
    record_every: int | None = None,
    quadrature: str = "auto",
    num_nodes: int | None = None,
    key: Array | None = None,
    progress: bool = False,
) -> ScoreSolution:
    """Fits the means of a `GaussianMixtureScore` at one noise time, by descent.

    As in "Convergence Dynamics of Over-Parameterized Score Matching for a Single
    Gaussian", the steps act on the shrunken means `exp(-t) * means`. The status is
    `FINISHED`, `NON_FINITE` with the last finite record, or `INVALID_INPUT` for a
    traced t out of range. A small loss does not mean that all means found the target:
    some may be running away.

    Args:
        means: The start, of shape `(components, d)`.
        target: The true mean `(d,)` for the population loss; else samples `(m, d)`.
        t: The noise time.
        loss: "population", "denoising" or "implicit".
        optimizer: By default `optax.sgd(0.01)`.
        num_steps: The number of steps.
        record_every: Steps between records; it must divide `num_steps`. By default
            only the two ends are recorded.
        quadrature: As for `population_score_loss`.
        num_nodes: The same.
        key: For samples or noise, which are drawn anew at each step.
        progress: Whether to show a bar.

    Examples:
        >>> from jaxopt_suite import objectives
        >>> found = objectives.fit_score([[1.0], [2.0]], [0.5], num_steps=5000).check()
        >>> print(f"{found.x.mean():.1f}")
        0.5
    """
    means = checked_means("means", means)
    checks.choice("loss", loss, ("population", "denoising", "implicit"))
    d = means.shape[1]
    shape = (d,) if loss == "population" else ("m", d)
    target = checks.shaped("target", target, *shape, because=f'for loss="{loss}"')
    rule = None
    if loss == "population":
        quadrature, size, key = checked_nodes(d, quadrature, num_nodes, key)
        rule = quadrature, size
    elif (quadrature, num_nodes) != ("auto", None):
        raise ValueError(
            f'quadrature and num_nodes are for loss="population", got "{loss}".'
        )
    elif (
        key is not None or loss == "denoising" or (isinstance(t, int | float) and t > 0)
    ):
        key = checks.key(key)
    if optimizer is not None:
        checks.optimizer("optimizer", optimizer)
    num_steps = checks.count("num_steps", num_steps, 1)
    stride = checks.count(
        "record_every", num_steps if record_every is None else record_every, 1
    )
    if num_steps % stride:
        raise ValueError(
            f"record_every must divide num_steps, {num_steps}, got {stride}."
        )
    t = checks.scalar("t", t, ends="()" if loss == "denoising" else "[)")
    target, t = jnp.asarray(target, means.dtype), jnp.asarray(t, means.dtype)
    progress = checks.flag("progress", progress)
    return _fit(
        means, target, t, key, loss, rule, optimizer, num_steps, stride, progress
    )


@filter_jit
def _fit(
    means: Array,
    target: Array,
    t: Array,
    key: Array | None,
    loss: str,
    rule: tuple[str, int] | None,
    optimizer: optax.GradientTransformation | None,
    num_steps: int,
    stride: int,
    progress: bool,
) -> ScoreSolution:
    optimizer = optimizer or optax.sgd(_RATE)
    bar = Progress("fit_score", num_steps) if progress else None
    bad_time = ~jnp.isfinite(t) | (t <= 0 if loss == "denoising" else t < 0)
    valid, given = all_finite(means, target) & ~bad_time, means
    # Bad input is replaced, so that nothing of it enters a derivative.
    means, target, t = (jnp.where(valid, x, 1) for x in (means, target, t))

    def objective(mu: Array, count: Array) -> Array:
        fresh: Any = None if key is None else jax.random.fold_in(key, count)
        if rule is not None:
            nodes = nodes_and_weights(len(target), mu.dtype, *rule, fresh)
            return population_loss(mu - shrunk(target, t), *nodes)
        fn = denoising_score_loss if loss == "denoising" else implicit_score_loss
        return fn(lambda x, _: posterior_mean(mu, x) - x, target, t, key=fresh)

    def shown(mu: Array, count: Array) -> Array:
        value = objective(mu, count)
        if bar:
            bar.update(count + 1, value)
        return value

    def to_next_record(carry: tuple[Array, Any], first: Array) -> tuple[Any, Any]:
        mu, state = carry
        counts = first + jnp.arange(stride, dtype=jnp.int32)
        found = descend(shown, optimizer, mu, counts, state=state)
        return (found.params, found.state), (mu, found.losses[0])

    mu, firsts = shrunk(means, t), jnp.arange(0, num_steps, stride, jnp.int32)
    (mu, _), (path, losses) = scan(to_next_record, (mu, optimizer.init(mu)), firsts)
    path = jnp.concatenate([path, mu[None]])
    losses = jnp.append(losses, objective(mu, jnp.int32(num_steps)))
    finite = valid & jnp.isfinite(path).all((1, 2)) & jnp.isfinite(losses)
    last = jnp.maximum(jnp.cumprod(finite).sum(dtype=jnp.int32) - 1, 0)
    steps = last * stride
    residual = safe_norm(grad(objective)(path[last], steps))
    path, losses, residual = (
        jnp.where(valid, x, jnp.nan) for x in (path * jnp.exp(t), losses, residual)
    )
    status = first_status(
        (bad_time, Status.INVALID_INPUT),
        (~finite.all(), Status.NON_FINITE),
        (True, Status.FINISHED),
    )
    if bar:
        bar.close(steps, losses[last])
    x = jnp.where(valid, path[last], given)
    return ScoreSolution(x, losses[last], status, steps, residual, None, path, losses)


def large_noise_threshold(means: ArrayLike, target_mean: ArrayLike) -> Array:
    """Returns `log(components) + log(M) + 2`, with M the start's largest distance.

    From this noise time on, gradient descent takes every mean to the target
    ("Convergence Dynamics of Over-Parameterized Score Matching for a Single Gaussian").
    It is never below 0.

    Args:
        means: The start, of shape `(components, d)`.
        target_mean: Of shape `(d,)`.

    Examples:
        >>> from jaxopt_suite import objectives
        >>> float(objectives.large_noise_threshold([[1.0]], [0.0]))
        2.0
    """
    means = checked_means("means", means)
    distances = safe_norm(means - _checked_target(means, target_mean), 1)
    found = jnp.log(jnp.maximum(len(means) * distances.max(), math.exp(-2))) + 2
    return jnp.where(jnp.isnan(distances).any(), jnp.nan, jnp.maximum(found, 0))


def _checked_samples(
    score_fn: Any, samples: Any, t: Any, ends: str
) -> tuple[Array, Array]:
    checks.function("score_fn", score_fn)
    samples = checks.real_array("samples", samples)
    if samples.ndim < 2 or not samples.size:
        raise ValueError(
            f"samples must have shape (m, ...) with entries, got {samples.shape}."
        )
    t = checks.real_array("t", t) if jnp.ndim(t) else checks.scalar("t", t, ends=ends)
    if t.ndim:
        checks.shape("t", t, len(samples), because="to match samples")
    dtype = checks.float_dtype(samples)
    times = jnp.broadcast_to(jnp.asarray(t, dtype), len(samples))
    return jnp.asarray(samples, dtype), times


def _score(score_fn: Callable[..., Any], x: Array, t: Array) -> Array:
    return checks.shaped("the result of score_fn", score_fn(x, t), *x.shape)


def _noised(x: Array, t: Array, noise: Array) -> tuple[Array, Array]:
    sigma = jnp.sqrt(-jnp.expm1(-2 * t))
    return jnp.exp(-t) * x + sigma * noise, sigma


def denoising_score_loss(
    score_fn: Callable[[Array, Array], Array],
    samples: ArrayLike,
    t: ArrayLike,
    *,
    key: Array,
) -> Array:
    """Returns the mean of `|score_fn(x_t, t) + z / sigma|^2` over noised samples.

    Here `x_t = exp(-t) x + sigma z` and `sigma^2 = 1 - exp(-2t)`. In expectation it is
    the score's squared error plus a constant ("A Connection Between Score Matching and
    Denoising Autoencoders", Vincent).

    Args:
        score_fn: Any score of one point and a time, such as a `GaussianMixtureScore`.
        samples: Clean data, along the first axis.
        t: A positive noise time, or one for each sample.
        key: For z.

    Examples:
        >>> import jax, numpy as np
        >>> from jaxopt_suite import objectives
        >>> def exact(x, t):  # for data that is always 0
        ...     return x / jax.numpy.expm1(-2 * t)
        >>> key, zeros = jax.random.key(0), np.zeros((5, 2))
        >>> round(float(objectives.denoising_score_loss(exact, zeros, 1.0, key=key)), 6)
        0.0
    """
    return _denoising(
        score_fn, *_checked_samples(score_fn, samples, t, "()"), checks.key(key)
    )


@filter_jit
def _denoising(score_fn: Any, samples: Array, times: Array, key: Array) -> Array:
    def one(x: Array, t: Array, noise: Array) -> Array:
        x, sigma = _noised(x, t, noise)
        return ((_score(score_fn, x, t) + noise / sigma) ** 2).sum()

    return jax.vmap(one)(
        samples, times, jax.random.normal(key, samples.shape, samples.dtype)
    ).mean()


def implicit_score_loss(
    score_fn: Callable[[Array, Array], Array],
    samples: ArrayLike,
    t: ArrayLike = 0.0,
    *,
    key: Array | None = None,
) -> Array:
    """Returns the mean of `|s|^2 + 2 div s` over the samples, for `s = score_fn(x, t)`.

    In expectation it is the score's squared error plus a constant ("Estimation of
    Non-Normalized Statistical Models by Score Matching", Hyvärinen). The divergence is
    exact, and costs one derivative for each dimension.

    Args:
        score_fn: Any score of one point and a time, such as a `GaussianMixtureScore`.
        samples: Clean data, along the first axis.
        t: The noise time, or one for each sample.
        key: For the noise that takes the samples to time t. Without it, a positive time
            is an error or, if traced, gives NaN.

    Examples:
        >>> from jaxopt_suite import objectives
        >>> float(objectives.implicit_score_loss(lambda x, t: -x, [[3.0]]))
        7.0
    """
    if key is not None or (isinstance(t, int | float) and t > 0):
        key = checks.key(key)
    return _implicit(score_fn, *_checked_samples(score_fn, samples, t, "[)"), key)


@filter_jit
def _implicit(score_fn: Any, samples: Array, times: Array, key: Array | None) -> Array:
    def one(x: Array, t: Array) -> Array:
        score, slope_fn = linearize(lambda x: _score(score_fn, x, t), x)

        def slope_along(index: Array) -> Array:
            axis = jax.nn.one_hot(index, x.size, dtype=x.dtype).reshape(x.shape)
            return (slope_fn(axis) * axis).sum()

        indices = jnp.arange(x.size)
        if x.size <= _AXES_AT_ONCE:
            slopes = jax.vmap(slope_along)(indices)
        else:
            slopes = lax.map(checkpoint(slope_along), indices, batch_size=_AXES_AT_ONCE)
        return (score**2).sum() + 2 * slopes.sum()

    if key is None:
        return jnp.where(
            (times == 0).all(), jax.vmap(one)(samples, times).mean(), jnp.nan
        )
    noise = jax.random.normal(key, samples.shape, samples.dtype)
    return jax.vmap(one)(jax.vmap(_noised)(samples, times, noise)[0], times).mean()
