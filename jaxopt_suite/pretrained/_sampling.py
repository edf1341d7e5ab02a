"""The probability of given tokens, and drawing new ones with a key-value cache."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxopt_suite._core import checks, jit, while_loop
from jaxopt_suite._numerics import least_level
from jaxopt_suite.pretrained._head import log_prob, token_scores
from jaxopt_suite.pretrained._language_model import (
    Cache,
    LanguageModel,
    latest,
    over_rows,
    padded_tokens,
    previous,
)


def log_probs(
    model: LanguageModel,
    tokens: ArrayLike,
    mask: ArrayLike | None = None,
    *,
    answer_mask: ArrayLike | None = None,
    last: int | None = None,
) -> Array:
    """Returns the log-probability of each token, given the real ones before it.

    Padding and a row's first real token get 0, so a row's sum is its log-likelihood.
    The logits are computed for a few positions at a time, also in the gradient.

    Args:
        model: A `LanguageModel`.
        tokens: Shape (..., T).
        mask: Shape (..., T), false at padding, which may stand anywhere.
        answer_mask: Shape (..., T), true at the tokens to score. The others get 0.
        last: Returns this many positions at the end alone. It suits completions that
            all start in one column; for other answers pass `answer_mask`.

    Returns:
        Shape (..., T), or (..., last).

    Examples:
        >>> import jax
        >>> from jaxopt_suite import pretrained
        >>> model = pretrained.random_language_model(key=jax.random.key(0))
        >>> tokens, mask = [[5, 6, 7], [0, 8, 9]], [[1, 1, 1], [0, 1, 1]]
        >>> pretrained.log_probs(model, tokens, mask) < 0
        Array([[False,  True,  True],
               [False, False,  True]], dtype=bool)
    """
    checks.instance("model", model, LanguageModel, "a LanguageModel")
    tokens, mask = padded_tokens(tokens, mask)
    length = tokens.shape[-1]
    last = length if last is None else checks.count("last", last, 1)
    checks.in_range("last", last, 1, length, "[]")
    scored = mask
    if answer_mask is not None:
        like = "like tokens"
        scored &= (
            checks.shaped("answer_mask", answer_mask, *mask.shape, because=like) != 0
        )
    return _log_probs(model, tokens, mask, scored, last)


@functools.partial(jit, static_argnums=4)
def _log_probs(
    model: LanguageModel, tokens: Array, mask: Array, scored: Array, last: int
) -> Array:
    before = previous(mask)
    ends = (x[..., -last:] for x in (tokens, before, scored & (before >= 0)))
    return token_scores(model._head, model.hidden(tokens, mask), *ends)


class Completion(NamedTuple):
    """What `generate` drew. Each field has shape (..., max_tokens).

    Attributes:
        tokens: The new tokens, and 0 where `mask` is false.
        mask: True up to and including the stop token.
        log_probs: Each token's log-probability under the model itself, whatever the
            temperature, `top_k` and `top_p`, and 0 where `mask` is false. NaN shows a
            prompt that is empty or has a token outside the vocabulary.
    """

    tokens: Array
    mask: Array
    log_probs: Array


def generate(
    model: LanguageModel,
    tokens: ArrayLike,
    mask: ArrayLike | None = None,
    *,
    max_tokens: int,
    temperature: ArrayLike = 1.0,
    top_k: int | None = None,
    top_p: ArrayLike | None = None,
    stop_token: ArrayLike | Sequence[int] | None = None,
    key: Array | None = None,
) -> Completion:
    """Continues a batch of prompts, and ends once every row has stopped.

    Each prompt runs once, and then each new token alone, against a key-value cache.
    It has no reverse derivative: differentiate `log_probs` of what it drew.

    Args:
        model: A `LanguageModel`.
        tokens: The prompts, shape (..., T).
        mask: Shape (..., T), false at padding, which may stand anywhere.
        max_tokens: The most tokens to add.
        temperature: Divides the logits. 0 takes the likeliest token.
        top_k: Draws among this many of the likeliest tokens, and their equals.
        top_p: Draws among the fewest likeliest tokens, and their equals, that hold this
            share of the probability, after the temperature and `top_k`.
        stop_token: The token, or a list of the tokens, after which a row ends, such as
            a tokenizer's `stop_tokens`.
        key: A random key. It is not needed at a temperature of 0.

    Examples:
        >>> import jax
        >>> from jaxopt_suite import pretrained
        >>> model = pretrained.random_language_model(key=jax.random.key(0))
        >>> pretrained.generate(model, [5, 6], max_tokens=3, temperature=0).tokens.shape
        (3,)
    """
    checks.instance("model", model, LanguageModel, "a LanguageModel")
    tokens, mask = padded_tokens(tokens, mask)
    max_tokens = checks.count("max_tokens", max_tokens, 1)
    model._check_length(tokens.shape[-1] + max_tokens)
    temperature = checks.scalar("temperature", temperature)
    if top_k is not None:
        top_k = min(checks.count("top_k", top_k, 1), len(model.embedding))
    if top_p is not None:
        top_p = checks.scalar("top_p", top_p, 0, 1, "(]")
    none = stop_token is None or (isinstance(stop_token, tuple) and not stop_token)
    stop = checks.integer_array("stop_token", -1 if none else stop_token)
    if key is not None or checks.concrete(temperature) != 0:
        key = checks.key(key)
    settings = temperature, top_p, stop, key
    return _generate(model, tokens, mask, *settings, max_tokens, top_k)


def _likeliest(gaps: Array, weights: Array, needed: Array | int) -> Array:
    """Keeps the tokens of least gap whose weights add up to what is needed.

    It searches for the last gap. XLA's `top_k` would gather a sharded batch.
    """

    def too_low(level: Array) -> Array:
        return weights.sum(-1, where=gaps <= level, keepdims=True) < needed

    last = least_level(too_low, jnp.zeros_like(gaps[:, :1]))
    return jnp.where(gaps > last, jnp.inf, gaps)


def _draw(
    logits: Array,
    temperature: Array,
    top_k: int | None,
    top_p: Array | None,
    key: Array | None,
) -> Array:
    if key is None:
        return logits.argmax(-1)
    gaps = lax.stop_gradient(logits.max(-1, keepdims=True) - logits)
    temperature = temperature.astype(logits.dtype)
    if top_k is not None:
        gaps = _likeliest(gaps, jnp.ones_like(gaps), top_k)
    if top_p is not None:
        probs = jax.nn.softmax(-gaps / jnp.where(temperature > 0, temperature, 1))
        gaps = _likeliest(gaps, probs, top_p)
    # The Gumbel trick with the noise scaled, not the logits, also holds at 0.
    noise = jax.random.gumbel(key, logits.shape, logits.dtype)
    return (temperature * noise - gaps).argmax(-1)


class _Decoding(NamedTuple):
    last: Array  # the index of the newest token
    cache: Cache
    out: Completion


@functools.partial(jit, static_argnums=(7, 8))
def _generate(
    model: LanguageModel,
    tokens: Array,
    mask: Array,
    temperature: Array,
    top_p: Array | None,
    stop: Array,
    key: Array | None,
    max_tokens: int,
    top_k: int | None,
) -> Completion:
    *batch, length = tokens.shape
    rows = math.prod(batch)
    tokens, mask = tokens.reshape(rows, length), mask.reshape(rows, length)
    step = over_rows(model._step, tokens)
    hidden, new = step(tokens, mask, None)
    hidden = jnp.take_along_axis(hidden, latest(mask)[:, -1:, None], 1)[:, 0]
    valid = mask.any(1, keepdims=True) & (temperature >= 0)
    if top_p is not None:
        valid &= checks.within(top_p, 0, 1, "(]")
    hidden = jnp.where(valid, hidden, jnp.nan)
    new_slots = 0, max_tokens - 1
    keys, values = (jnp.pad(x, [(0, 0)] * 3 + [new_slots, (0, 0)]) for x in new)
    cache = Cache(keys, values, jnp.pad(mask, [(0, 0), new_slots]))

    def add(i: Array, hidden: Array, live: Array, out: Completion) -> Completion:
        logits = model.logits(hidden)
        subkey = None if key is None else jax.random.fold_in(key, i)
        token = _draw(logits, temperature, top_k, top_p, subkey).astype(jnp.int32)
        column = token * live, live, jnp.where(live, log_prob(logits, token), 0)
        return Completion(
            *(x.at[:, i].set(y) for x, y in zip(out, column, strict=True))
        )

    def running(i: Array, out: Completion) -> Array:
        return out.mask[:, i] & ~(out.tokens[:, i, None] == stop.ravel()).any(1)

    def advance(decoding: _Decoding) -> _Decoding:
        i, cache, out = decoding
        hidden, (keys, values) = step(
            out.tokens[:, i, None], out.mask[:, i, None], cache
        )
        cache = Cache(
            lax.dynamic_update_slice_in_dim(cache.keys, keys, length + i, 3),
            lax.dynamic_update_slice_in_dim(cache.values, values, length + i, 3),
            cache.mask.at[:, length + i].set(True),
        )
        return _Decoding(i + 1, cache, add(i + 1, hidden[:, 0], running(i, out), out))

    kinds = jnp.int32, bool, hidden.dtype
    out = Completion(*(jnp.zeros((rows, max_tokens), kind) for kind in kinds))
    out = add(jnp.int32(0), hidden, jnp.ones(rows, bool), out)
    if max_tokens > 1:
        out = while_loop(
            lambda x: (x.last < max_tokens - 1) & running(x.last, x.out).any(),
            advance,
            _Decoding(jnp.int32(0), cache, out),
        ).out
    return Completion(*(x.reshape(*batch, max_tokens) for x in out))
