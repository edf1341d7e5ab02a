"""The log-probabilities of given tokens, with no array of all the logits."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from jaxopt_suite._core import anywhere, checkpoint, cond
from jaxopt_suite.pretrained._blocks import project

# A chunk has this many positions, or more if they have fewer logits than this.
_POSITIONS, _LOGITS = 256, 2**23


def log_prob(logits: Array, tokens: Array) -> Array:
    """Returns `log_softmax(logits)[token]`, or NaN outside the vocabulary."""
    tokens = jnp.where(tokens < 0, logits.shape[-1], tokens)
    chosen = jnp.take_along_axis(logits, tokens[..., None], -1, mode="fill")
    return chosen[..., 0] - jax.nn.logsumexp(logits, -1)


def _in_chunks(fn: Callable[..., Any], words: int, scored: Array, *rows: Array) -> Any:
    """Applies `fn(*rows)` to some positions at a time, and skips those not scored.

    The arrays have the leading axes of `scored`, [..., T]. Only the last is cut, so a
    batch stays sharded.
    """
    *batch, length = scored.shape
    axis, most = len(batch), max(_POSITIONS, _LOGITS // words)
    count = min(-(-scored.size // most), length)
    if count <= 1:
        return fn(*rows)
    size = -(-length // count)
    count = -(-length // size)

    def split(x: Array) -> Array:
        widths = [(0, (count * size - length) * (i == axis)) for i in range(x.ndim)]
        x = jnp.pad(x, widths).reshape(*batch, count, size, *x.shape[axis + 1 :])
        return jnp.moveaxis(x, axis, 0)

    def join(x: Array) -> Array:
        x = lax.collapse(jnp.moveaxis(x, 0, axis), axis, axis + 2)
        return lax.slice_in_dim(x, 0, length, axis=axis)

    @checkpoint
    def chunk(parts: list[Array]) -> Any:
        scored, *rows = parts
        zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(fn, *rows))
        return cond(anywhere(scored.any()), lambda: fn(*rows), lambda: zeros)

    return jax.tree.map(join, lax.map(chunk, [split(x) for x in (scored, *rows)]))


def _plain_scores(head: Array, hidden: Array, tokens: Array, scored: Array) -> Array:
    def score(hidden: Array, tokens: Array) -> Array:
        return log_prob(project(hidden, head, 1), tokens)

    return _in_chunks(score, len(head), scored, hidden, tokens)


_scores = jax.custom_jvp(_plain_scores)


def _scores_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    """With a frozen head, one pass gives each score and its slope in the state."""
    (head, hidden, tokens, scored), (d_head, d_hidden, *_) = primals, tangents
    if not isinstance(d_head, SymbolicZero):
        if isinstance(d_hidden, SymbolicZero):
            d_hidden = jnp.zeros_like(hidden)
        return jax.jvp(
            lambda head, hidden: _plain_scores(head, hidden, tokens, scored),
            (head, hidden),
            (d_head, d_hidden),
        )

    def score_and_slope(hidden: Array, tokens: Array) -> tuple[Array, Array]:
        logits = project(hidden, head, 1)
        peak = lax.stop_gradient(logits).max(-1, keepdims=True)
        weights = jnp.exp(logits - peak)
        total = weights.sum(-1, keepdims=True)
        own = head.at[tokens].get(mode="fill", wrap_negative_indices=False)
        inputs = hidden.astype(head.dtype) if head.dtype.itemsize < 4 else hidden
        chosen = (inputs.astype(logits.dtype) * own).sum(-1, keepdims=True)
        score = chosen - peak - jnp.log(total)
        return score[..., 0], own - project(weights, head) / total

    scores, slopes = _in_chunks(score_and_slope, len(head), scored, hidden, tokens)
    return scores, (slopes * d_hidden).sum(-1)


_scores.defjvp(_scores_jvp, symbolic_zeros=True)


def token_scores(
    head: Array, hidden: Array, tokens: Array, before: Array, scored: Array
) -> Array:
    """Returns each token's log-probability after the state at the position `before`.

    `hidden` is [..., S, width], and the others [..., T]. What is not scored gets 0.
    """
    order = jnp.argsort(~scored, axis=-1)  # scored ones first, so that chunks are full
    tokens, before, live = (
        jnp.take_along_axis(x, order, -1)
        for x in (jnp.where(scored, tokens, 0), before, scored)
    )
    hidden = jnp.take_along_axis(hidden, before[..., None], -2)
    found = jnp.where(live, _scores(head, hidden, tokens, live), 0)
    return jnp.take_along_axis(found, jnp.argsort(order, axis=-1), -1)
