"""The probability of given tokens, and drawing new ones with a key-value cache."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxopt_suite._core import checks, while_loop
from jaxopt_suite.pretrained._language_model import (
    Cache,
    LanguageModel,
    over_rows,
    padded_tokens,
)


def _latest_real(mask: Array) -> Array:
    """Returns for each position the last real one up to it, or -1."""
    axis = mask.ndim - 1
    return lax.cummax(jnp.where(mask, jnp.arange(mask.shape[axis]), -1), axis)


def _log_prob(logits: Array, tokens: Array) -> Array:
    tokens = jnp.where(tokens < 0, logits.shape[-1], tokens)  # out of bounds gives NaN
    chosen = jnp.take_along_axis(logits, tokens[..., None], -1, mode="fill")
    return chosen[..., 0] - jax.nn.logsumexp(logits, -1)


def log_probs(
    model: LanguageModel,
    tokens: ArrayLike,
    mask: ArrayLike | None = None,
    *,
    last: int | None = None,
) -> Array:
    """Returns the log-probability of each token, given the real ones before it.

    Padding and a row's first real token get 0, so a row's sum is its log-likelihood.

    Args:
        model: A `LanguageModel`.
        tokens: Shape (..., T).
        mask: Shape (..., T), false at padding, which may stand anywhere.
        last: Scores this many positions at the end, such as a completion's, and
            computes no logits for the others.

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
    return _log_probs(model, tokens, mask, last)


@functools.partial(jax.jit, static_argnums=3)
def _log_probs(model: LanguageModel, tokens: Array, mask: Array, last: int) -> Array:
    before = jnp.roll(_latest_real(mask), 1, -1).at[..., 0].set(-1)[..., -last:]
    scored = mask[..., -last:] & (before >= 0)
    hidden = jnp.take_along_axis(model.hidden(tokens, mask), before[..., None], -2)
    found = _log_prob(model.logits(hidden), jnp.where(scored, tokens[..., -last:], 0))
    return jnp.where(scored, found, 0)


class Completion(NamedTuple):
    """What `generate` drew. Each field has shape (..., max_tokens).

    Attributes:
        tokens: The new tokens, and 0 where `mask` is false.
        mask: True up to and including the stop token.
        log_probs: Each token's log-probability under the model itself, whatever the
            temperature and `top_k`, and 0 where `mask` is false. NaN shows a prompt
            that is empty or has a token outside the vocabulary.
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
    stop_token: ArrayLike | None = None,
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
        top_k: Draws among this many of the likeliest tokens.
        stop_token: The token, or a list of the tokens, after which a row ends.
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
    stop = checks.integer_array("stop_token", -1 if stop_token is None else stop_token)
    if key is not None or checks.concrete(temperature) != 0:
        key = checks.key(key)
    return _generate(model, tokens, mask, temperature, stop, key, max_tokens, top_k)


def _draw(
    logits: Array, temperature: Array, top_k: int | None, key: Array | None
) -> Array:
    if key is None:
        return logits.argmax(-1)
    names = None
    if top_k is not None:
        logits, names = lax.top_k(logits, top_k)
    # The Gumbel trick with the noise scaled, not the logits, also holds at 0.
    noise = jax.random.gumbel(key, logits.shape, logits.dtype)
    best = (logits + temperature.astype(logits.dtype) * noise).argmax(-1)
    return best if names is None else jnp.take_along_axis(names, best[:, None], 1)[:, 0]


class _Decoding(NamedTuple):
    last: Array  # the index of the newest token
    cache: Cache
    out: Completion


@functools.partial(jax.jit, static_argnums=(6, 7))
def _generate(
    model: LanguageModel,
    tokens: Array,
    mask: Array,
    temperature: Array,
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
    hidden = hidden[jnp.arange(rows), _latest_real(mask)[:, -1]]
    hidden = jnp.where(mask.any(1, keepdims=True) & (temperature >= 0), hidden, jnp.nan)
    new_slots = 0, max_tokens - 1
    keys, values = (jnp.pad(x, [(0, 0)] * 3 + [new_slots, (0, 0)]) for x in new)
    cache = Cache(keys, values, jnp.pad(mask, [(0, 0), new_slots]))

    def add(i: Array, hidden: Array, live: Array, out: Completion) -> Completion:
        logits = model.logits(hidden)
        subkey = None if key is None else jax.random.fold_in(key, i)
        token = _draw(logits, temperature, top_k, subkey).astype(jnp.int32)
        column = token * live, live, jnp.where(live, _log_prob(logits, token), 0)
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
