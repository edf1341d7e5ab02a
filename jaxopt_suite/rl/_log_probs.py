"""Log-probabilities of tokens and of sequences, from logits."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxopt_suite._core import checks
from jaxopt_suite.rl._common import flags, masked_mean

_IGNORED = -100
# The most chunks that logits go through in, and the least entries and words in one.
_CHUNKS, _ENTRIES, _WORDS = 64, 2**18, 128


def _peak_and_spread(logits: Array, mask: Array) -> tuple[Array, Array]:
    """Returns the largest logit, and the logsumexp less that.

    The chunks cut the vocabulary, so a batch stays sharded. The last one overlaps.
    """
    words, dtype = logits.shape[-1], checks.float_dtype(logits)
    count = max(min(_CHUNKS, logits.size // _ENTRIES, words // _WORDS), 1)
    size = -(-words // count)

    def chunk(first: Array) -> tuple[Array, Array]:
        # Else XLA's CPU backend widens all of a bfloat16 input before the loop.
        whole, start = lax.optimization_barrier(
            (logits, jnp.minimum(first, words - size))
        )
        x = lax.dynamic_slice_in_dim(whole, start, size, -1).astype(dtype)
        x = jnp.where(mask[..., None], x, 0)
        x = jnp.where(start + jnp.arange(size) < first, -jnp.inf, x)
        peak = jnp.maximum(x.max(-1), jnp.finfo(dtype).min)
        return peak, jnp.exp(x - peak[..., None]).sum(-1)

    peaks, sums = lax.map(chunk, jnp.arange(0, words, size))
    peak = peaks.max(0)
    return peak, jnp.log((sums * jnp.exp(peaks - peak)).sum(0))


@jax.custom_jvp
def _scores(logits: Array, labels: Array, mask: Array) -> tuple[Array, Array]:
    """For logits [..., V], returns the labels' log-probabilities and the logsumexp."""
    peak, spread = _peak_and_spread(logits, mask)
    chosen = jnp.take_along_axis(logits, labels[..., None], -1, mode="fill")[..., 0]
    return jnp.where(mask, chosen.astype(peak.dtype) - peak - spread, 0), peak + spread


@_scores.defjvp
def _(primals: Any, tangents: Any) -> Any:
    logits, labels, mask = primals
    scores, total = _scores(logits, labels, mask)
    x, dx = (
        jnp.where(mask[..., None], y.astype(total.dtype), 0)
        for y in (logits, tangents[0])
    )
    d_total = (jnp.exp(x - total[..., None]) * dx).sum(-1)
    is_label = labels[..., None] == jnp.arange(x.shape[-1])
    return (scores, total), (jnp.where(is_label, dx, 0).sum(-1) - d_total, d_total)


@functools.partial(jax.jit, static_argnums=3)
def _log_probs(logits: Array, labels: Array, mask: Array, reduction: str) -> Array:
    size, labels = logits.shape[-1], labels.astype(jnp.int32)
    mask &= labels != _IGNORED
    labels = jnp.where(mask, jnp.where(labels < 0, size, labels), 0)
    scores = _scores(logits, labels, mask)[0]
    if reduction == "mean":
        return masked_mean(scores, mask, -1)
    return scores.sum(-1) if reduction == "sum" else scores


def _checked(logits: Any, labels: Any, mask: Any) -> tuple[Array, Array, Array]:
    logits = checks.shaped("logits", logits, ..., "T", "V")
    labels = checks.integer_array("labels", labels)
    checks.count("the last size of logits", logits.shape[-1], 1)
    checks.shape("labels", labels, *logits.shape[:-1], because="to match logits")
    return logits, labels, flags("mask", mask, labels.shape)


def token_log_probs(
    logits: ArrayLike, labels: ArrayLike, mask: ArrayLike | None = None
) -> Array:
    """Returns `log_softmax(logits)[label]` at each position, and 0 at padding.

    Nothing is shifted: for a causal model pass `logits[:, :-1]` and `tokens[:, 1:]`.
    It computes in float32 at least, in chunks, so the forward pass holds no
    second array of the logits' size. Padding may hold anything, NaN included.

    Args:
        logits: Shape (..., T, V).
        labels: Shape (..., T). -100 is padding, and any other label outside the
            vocabulary gives NaN.
        mask: Shape (..., T), false at the prompt and at padding.

    Examples:
        >>> from jaxopt_suite import rl
        >>> scores = rl.token_log_probs([[0.0, 0.0], [5.0, 1.0]], [1, -100])
        >>> [round(x, 3) for x in scores.tolist()]
        [-0.693, 0.0]
    """
    return _log_probs(*_checked(logits, labels, mask), "none")


def sequence_log_probs(
    logits: ArrayLike,
    labels: ArrayLike,
    mask: ArrayLike | None = None,
    *,
    average: bool = False,
) -> Array:
    """Returns the sum of `token_log_probs` over each sequence; 0 for an empty one.

    Args:
        logits: Shape (..., T, V), already shifted against the labels.
        labels: Shape (..., T). -100 is padding.
        mask: Shape (..., T), false at the prompt and at padding.
        average: Takes the mean over the tokens, as Uni-DPO and SimPO need.

    Examples:
        >>> from jaxopt_suite import rl
        >>> round(float(rl.sequence_log_probs([[0.0, 0.0], [3.0, 3.0]], [1, 0])), 3)
        -1.386
    """
    reduction = "mean" if checks.flag("average", average) else "sum"
    return _log_probs(*_checked(logits, labels, mask), reduction)
