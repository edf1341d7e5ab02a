"""EAMET's measures of how far the residuals' similarities are from the keys'."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxopt_suite._numerics import matmul, safe_norm

_TEMPERATURE, _NEAREST = 0.07, 50


def unit(x: Array) -> Array:
    """Scales rows to length 1, and leaves zero rows."""
    norm = safe_norm(x, -1, keepdims=True)
    return x / jnp.where(norm > 0, norm, 1)


def cosines(a: Array, b: Array) -> Array:
    """Returns the cosine of each row of `a` with each of `b`."""
    return matmul(unit(a), unit(b).T)


def alignment_terms(s: Array, c: Array, mask: Array) -> tuple[Array, Array]:
    """Returns each row's divergence and squared error, over the columns in the mask.

    `s` holds the cosines of the keys and `c` those of the residuals.
    """
    logits = jnp.where(mask, s / _TEMPERATURE, -1e9)
    p = jax.nn.log_softmax(logits)
    q = jax.nn.log_softmax(jnp.where(mask, c / _TEMPERATURE, -1e9))
    least = lax.top_k(logits, min(_NEAREST, s.shape[-1]))[0][..., -1:]
    weights = jax.nn.softmax(jnp.where(logits >= least, logits, -1e9))
    terms = jnp.exp(p) * (p - q), weights * (s - c) ** 2
    return jnp.where(mask, terms[0], 0).sum(-1), jnp.where(mask, terms[1], 0).sum(-1)


@jax.jit
def misalignment(keys: Array, residuals: Array) -> Array:
    """Returns the mean divergence of each fact from all the others."""
    s, c = cosines(keys, keys), cosines(residuals, residuals)
    return alignment_terms(s, c, ~jnp.eye(len(keys), dtype=bool))[0].mean()
