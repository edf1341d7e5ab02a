"""Distributions of actions: logits, or a Gaussian's (mean, scale) before its tanh."""

import jax
import jax.numpy as jnp
from jax import Array

Distribution = Array | tuple[Array, Array]


def draw(distribution: Distribution, key: Array | None) -> Array:
    """Returns a sample, or the mode if there is no key."""
    if not isinstance(distribution, tuple):
        if key is None:
            return distribution.argmax(-1).astype(jnp.int32)
        return jax.random.categorical(key, distribution).astype(jnp.int32)
    mean, scale = distribution
    if key is None:
        return mean
    return mean + scale * jax.random.normal(key, mean.shape, mean.dtype)


def squash(sample: Array) -> Array:
    """Turns a sample into the action that the environment gets."""
    return jnp.tanh(sample) if jnp.issubdtype(sample.dtype, jnp.floating) else sample


def log_prob(distribution: Distribution, sample: Array) -> Array:
    """Leaves out the terms that cancel in a ratio, the tanh's Jacobian among them."""
    if isinstance(distribution, tuple):
        mean, scale = distribution
        return -(((sample - mean) / scale) ** 2 / 2 + jnp.log(scale)).sum(-1)
    index = jnp.where(sample < 0, distribution.shape[-1], sample)[..., None]
    logp = jax.nn.log_softmax(distribution)
    return jnp.take_along_axis(logp, index, -1, mode="fill")[..., 0]


def kl(p: Distribution, q: Distribution) -> Array:
    """Returns KL(p || q); for Gaussians, the mean over the action's dimensions."""
    if isinstance(p, tuple) or isinstance(q, tuple):
        ratio, gap = p[1] / q[1], (p[0] - q[0]) / q[1]
        return ((ratio**2 + gap**2 - 1) / 2 - jnp.log(ratio)).mean(-1)
    logp, logq = jax.nn.log_softmax(p), jax.nn.log_softmax(q)
    return (jnp.exp(logp) * jnp.where(logp == -jnp.inf, 0, logp - logq)).sum(-1)


def entropy(p: Distribution) -> Array:
    """Returns the entropy; for a Gaussian, up to a constant and before the tanh."""
    if isinstance(p, tuple):
        return jnp.log(p[1]).sum(-1)
    logp = jax.nn.log_softmax(p)
    return -(jnp.exp(logp) * jnp.where(logp == -jnp.inf, 0, logp)).sum(-1)
