"""Two losses on samples, for any score function."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxopt_suite._core import checks
from jaxopt_suite._kernels import vary_like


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
    score = checks.real_array("the result of score_fn", score_fn(x, t))
    checks.shape("the result of score_fn", score, *x.shape)
    return score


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


@eqx.filter_jit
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


@eqx.filter_jit
def _implicit(score_fn: Any, samples: Array, times: Array, key: Array | None) -> Array:
    def one(x: Array, t: Array) -> Array:
        score, slope_fn = jax.linearize(lambda x: _score(score_fn, x, t), x)
        axes = vary_like(jnp.eye(x.size, dtype=x.dtype).reshape(x.size, *x.shape), x)
        divergence = jax.vmap(lambda axis: (slope_fn(axis) * axis).sum())(axes).sum()
        return (score**2).sum() + 2 * divergence

    if key is None:
        return jnp.where(
            (times == 0).all(), jax.vmap(one)(samples, times).mean(), jnp.nan
        )
    noise = jax.random.normal(key, samples.shape, samples.dtype)
    return jax.vmap(one)(jax.vmap(_noised)(samples, times, noise)[0], times).mean()
