"""A decoder in GPT-2's or Llama's form, whose stacked blocks run in one `scan`."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxopt_suite._core import checks, scan

# Attention's keys and values, each [heads, positions, head size].
KeysValues = tuple[Array, Array]


class Linear(eqx.Module):
    """`x @ weight + bias`, and a low-rank term if `add_lora` gave it one."""

    weight: Array
    bias: Array | None = None
    lora_a: Array | None = None
    lora_b: Array | None = None
    lora_scale: float = eqx.field(static=True, default=1.0)

    def __call__(self, x: Array) -> Array:
        y = x @ self.weight
        if self.lora_a is not None and self.lora_b is not None:
            y += self.lora_scale * (x @ self.lora_a) @ self.lora_b
        return y if self.bias is None else y + self.bias


class Norm(eqx.Module):
    """LayerNorm, or RMSNorm if there is no bias."""

    weight: Array
    bias: Array | None
    eps: float = eqx.field(static=True)

    def __call__(self, x: Array) -> Array:
        if self.bias is not None:
            x -= x.mean(-1, keepdims=True)
        x *= lax.rsqrt((x * x).mean(-1, keepdims=True) + self.eps) * self.weight
        return x if self.bias is None else x + self.bias


def _rotate(x: Array, positions: Array, base: float) -> Array:
    """Rotary positions, which pair the first half of a head with the second."""
    half = x.shape[-1] // 2
    rates = base ** (-jnp.arange(half, dtype=x.dtype) / half)
    angles = positions[:, None].astype(x.dtype) * rates
    cos, sin, a, b = jnp.cos(angles), jnp.sin(angles), x[..., :half], x[..., half:]
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)


class Block(eqx.Module):
    """Attention and an MLP, each after a norm. GPT-2 has no gate and no rotary base."""

    attention_norm: Norm
    query: Linear
    key: Linear
    value: Linear
    output: Linear
    mlp_norm: Norm
    gate: Linear | None
    up: Linear
    down: Linear
    head_size: int = eqx.field(static=True)
    rotary_base: float | None = eqx.field(static=True)

    def __call__(
        self, x: Array, positions: Array, visible: Array, past: KeysValues | None
    ) -> tuple[Array, Array, KeysValues]:
        """Returns the output, the input of `down`, and the new keys and values.

        `visible[t, s]` says whether position t sees s, with those of `past` first.
        """
        normed = self.attention_norm(x)
        q, k, v = (
            layer(normed).reshape(len(x), -1, self.head_size).swapaxes(0, 1)
            for layer in (self.query, self.key, self.value)
        )
        if self.rotary_base is not None:
            q, k = (_rotate(y, positions, self.rotary_base) for y in (q, k))
        # Several heads of queries may share one of keys. The past is kept apart from
        # the present, so that a past which a batch shares is not copied for each row.
        q = q.reshape(len(k), -1, *q.shape[1:]) * self.head_size**-0.5
        parts = [(k, v)] if past is None else [past, (k, v)]
        scores = [jnp.einsum("hgtd,hsd->hgts", q, keys) for keys, _ in parts]
        scores = jnp.where(visible, jnp.concatenate(scores, -1), -1e30)
        probs = jax.nn.softmax(scores)
        mixed = jnp.einsum("hgts,hsd->thgd", probs[..., -len(x) :], v)
        if past is not None:
            mixed += jnp.einsum("hgts,hsd->thgd", probs[..., : -len(x)], past[1])
        x += self.output(mixed.reshape(len(x), -1))

        normed = self.mlp_norm(x)
        if self.gate is None:
            inner = jax.nn.gelu(self.up(normed))
        else:
            inner = jax.nn.silu(self.gate(normed)) * self.up(normed)
        return x + self.down(inner), inner, (k, v)


class Cache(NamedTuple):
    """Attention's keys and values, [blocks, heads, S, head size], and the real S."""

    keys: Array
    values: Array
    mask: Array


def padded_tokens(tokens: Any, mask: Any) -> tuple[Array, Array]:
    """Accepts tokens [..., T] and their mask."""
    tokens = checks.integer_array("tokens", tokens)
    if tokens.ndim == 0 or tokens.shape[-1] == 0:
        raise ValueError(f"tokens must hold a token or more, got shape {tokens.shape}.")
    if mask is None:
        return jnp.asarray(tokens), jnp.ones(tokens.shape, bool)
    mask = checks.shaped("mask", mask, *tokens.shape, because="like tokens")
    return jnp.asarray(tokens), jnp.asarray(mask != 0)


def over_rows(fn: Callable[..., Any], tokens: Array) -> Callable[..., Any]:
    """Maps a function of one sequence over the leading axes of `tokens`."""
    return functools.reduce(lambda fn, _: jax.vmap(fn), tokens.shape[:-1], fn)


class LanguageModel(eqx.Module):
    """GPT-2 or Llama, as `load_language_model` returns it.

    Every leaf is a weight, so the model can be an argument of `jax.jit`; closed over,
    it would be compiled in as a constant. A `mask` is false at padding, which may stand
    anywhere and changes nothing. A token outside the vocabulary gives NaN.

    The methods from `activations` on make the class an `editing.Adapter`.

    Attributes:
        embedding: Shape (vocabulary, width).
        position_embedding: Shape (max_length, width), or None for rotary positions.
        blocks: All blocks as one, each weight with a leading axis of layers. Its linear
            maps are `query`, `key`, `value`, `output`, `gate`, `up` and `down`, with
            weights of shape (layers, inputs, outputs).
        norm: The last norm.
        head: Shape (vocabulary, width), or None if `embedding` serves for it.
        max_length: The most tokens in a sequence.
    """

    embedding: Array
    position_embedding: Array | None
    blocks: Block
    norm: Norm
    head: Array | None
    max_length: int = eqx.field(static=True)

    @property
    def num_layers(self) -> int:
        """The number of blocks."""
        return len(self.blocks.down.weight)

    def __call__(
        self, tokens: ArrayLike, mask: ArrayLike | None = None, *, key: Any = None
    ) -> Array:
        """Returns the logits of each next token, [..., T, vocabulary]."""
        return self.logits(self.hidden(tokens, mask))

    def hidden(self, tokens: ArrayLike, mask: ArrayLike | None = None) -> Array:
        """Returns the states after the last norm, [..., T, width], without logits."""
        return _hidden(self, *padded_tokens(tokens, mask))

    def logits(self, hidden: Array) -> Array:
        """Turns states [..., width] into logits [..., vocabulary]."""
        head = self.embedding if self.head is None else self.head
        return jnp.einsum("...d,vd->...v", hidden, head)

    def extend(
        self, tokens: ArrayLike, mask: ArrayLike | None = None, cache: Any = None
    ) -> tuple[Array, Any]:
        """Continues one sequence [T], and returns its `hidden` and the longer cache.

        Under `vmap`, many continuations can share the cache of one prompt.
        """
        tokens, mask = padded_tokens(tokens, mask)
        checks.shape("tokens", tokens, "T")
        self._check_length(len(tokens) + (0 if cache is None else len(cache.mask)))
        hidden, (keys, values) = self._step(tokens, mask, cache)
        if cache is not None:
            keys = jnp.concatenate([cache.keys, keys], 2)
            values = jnp.concatenate([cache.values, values], 2)
            mask = jnp.concatenate([cache.mask, mask])
        return hidden, Cache(keys, values, mask)

    def activations(self, tokens: Array, layer: int) -> tuple[Array, Array]:
        """Returns the input of a block's `down`, and the block's output, for [T]."""
        self._check_layer(layer)
        self._check_length(len(tokens))
        mask = jnp.ones(len(tokens), bool)
        x = self._embed(tokens, mask, jnp.arange(len(tokens)))
        x, inner, _ = self._run(x, mask, None, slice(layer + 1))
        return inner[-1], x

    def resume(
        self, hidden: Array, layer: int, cache: Any = None, start: ArrayLike = 0
    ) -> Array:
        """Takes a block's output [T, width] through the rest, up to the logits.

        With the result of `remember`, `hidden` holds the positions from `start` on.
        """
        self._check_layer(layer)
        if cache is not None:
            keys, values = cache
            cache = Cache(keys, values, jnp.arange(keys.shape[2]) < start)
        mask = jnp.ones(len(hidden), bool)
        hidden, _, _ = self._run(hidden, mask, cache, slice(layer + 1, None))
        return self.norm(hidden)

    def remember(self, hidden: Array, layer: int) -> Any:
        """Returns the cache that a block's output [T, width] leaves in the rest."""
        self._check_layer(layer)
        mask = jnp.ones(len(hidden), bool)
        _, _, cache = self._run(hidden, mask, None, slice(layer + 1, None))
        return cache

    def add_to_projection(self, layer: int, change: Array) -> "LanguageModel":
        """Returns the model with a matrix (inputs, width) added to a block's `down`."""
        self._check_layer(layer)
        weight = self.blocks.down.weight
        checks.shape("change", change, *weight.shape[1:])
        weight = weight.at[layer].add(change.astype(weight.dtype))
        return eqx.tree_at(lambda model: model.blocks.down.weight, self, weight)

    def _check_layer(self, layer: int) -> None:
        if checks.count("layer", layer) >= self.num_layers:
            raise ValueError(f"layer must be below {self.num_layers}, got {layer}.")

    def _check_length(self, length: int) -> None:
        if length > self.max_length:
            raise ValueError(
                f"The model takes {self.max_length} tokens at most, got {length}."
            )

    def _embed(self, tokens: Array, mask: Array, positions: Array) -> Array:
        rows = jnp.asarray(self.embedding).at[jnp.where(mask, tokens, 0)]
        x = rows.get(mode="fill", wrap_negative_indices=False)
        if self.position_embedding is None:
            return x
        return x + jnp.asarray(self.position_embedding)[positions]

    def _step(
        self, tokens: Array, mask: Array, cache: Cache | None
    ) -> tuple[Array, KeysValues]:
        x = self._embed(tokens, mask, _positions(mask, cache))
        x, _, new = self._run(x, mask, cache, slice(None))
        return self.norm(x), new

    def _run(
        self, x: Array, mask: Array, cache: Cache | None, layers: slice
    ) -> tuple[Array, Array, KeysValues]:
        positions = _positions(mask, cache)
        visible = jnp.tri(len(x), dtype=bool) & mask
        if cache is not None:
            visible = jnp.hstack([jnp.tile(cache.mask, (len(x), 1)), visible])

        def run_block(x: Array, layer: tuple[Block, Any]) -> tuple[Array, Any]:
            block, cached = layer
            x, inner, new = block(x, positions, visible, cached)
            return x, (inner, new)

        blocks = jax.tree.map(lambda weight: weight[layers], self.blocks)
        stacked = blocks, None if cache is None else (cache.keys, cache.values)
        x, (inner, new) = scan(run_block, x, stacked)
        return x, inner, new


def _positions(mask: Array, cache: Cache | None) -> Array:
    return jnp.cumsum(mask) - mask + (0 if cache is None else cache.mask.sum())


@jax.jit
def _hidden(model: LanguageModel, tokens: Array, mask: Array) -> Array:
    model._check_length(tokens.shape[-1])
    return over_rows(lambda x, m: model._step(x, m, None)[0], tokens)(tokens, mask)
