"""The decoder's block and its parts. Weights may be bfloat16; states never are."""

import dataclasses
import itertools
import math
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

# Attention's keys and values, each [heads, positions, head size].
KeysValues = tuple[Array, Array]
# Marks the results of a block's linear maps, which are what is costly to compute again.
PROJECTION = "projection"
# Queries attend in at most this many spans, of at least this many positions.
_SPANS, _SPAN = 4, 64


def project(x: Array, weight: Array, axis: int = 0) -> Array:
    """Contracts the last axis of x with an axis of a matrix, in float32 at least."""
    dtype = jnp.promote_types(jnp.result_type(x, weight), jnp.float32)
    if weight.dtype.itemsize < 4:
        x = x.astype(weight.dtype)
    spec = "...v,dv->...d" if axis else "...d,dv->...v"
    return jnp.einsum(spec, x, weight, preferred_element_type=dtype)


class Linear(eqx.Module):
    """`x @ weight + bias`, and a low-rank term if `add_lora` gave it one.

    `layer_scale` is a further factor on that term, which is not trained. A map with B
    and no A uses the query's: see `Block.unshared`.
    """

    weight: Array
    bias: Array | None = None
    lora_a: Array | None = None
    lora_b: Array | None = None
    lora_scale: float = eqx.field(static=True, default=1.0)
    layer_scale: Array | None = None

    def __call__(self, x: Array) -> Array:
        y = project(x, self.weight)
        if self.lora_a is not None and self.lora_b is not None:
            scale = 1 if self.layer_scale is None else self.layer_scale
            y += self.lora_scale * scale * (x @ self.lora_a) @ self.lora_b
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


class RotaryScaling(NamedTuple):
    """Slows the rotary positions by `factor`, for a longer context.

    Llama 3 spares the frequencies that make over `high` turns in the original context,
    and blends those from `low` turns on. By default none is spared.
    """

    factor: float
    length: int = 0
    low: float = 0.0
    high: float = 1.0

    def __call__(self, rates: np.ndarray) -> np.ndarray:
        turns = self.length * rates / (2 * math.pi)
        spared = np.clip((turns - self.low) / (self.high - self.low), 0, 1)
        return rates * (spared + (1 - spared) / self.factor)


def _rotate(x: Array, cos: Array, sin: Array) -> Array:
    """Rotary positions, which pair the first half of a head with the second."""
    a, b = jnp.split(x, 2, -1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)


def _attend(q: Array, visible: Array, parts: list[KeysValues]) -> Array:
    """Mixes values for queries [heads of keys, heads that share one, T, head size]."""
    scores = [jnp.einsum("hgtd,hsd->hgts", q, keys) for keys, _ in parts]
    scores = jnp.where(visible, jnp.concatenate(scores, -1), -1e30)
    weights = jnp.exp(scores - lax.stop_gradient(scores).max(-1, keepdims=True))
    (keys, values), *past = parts[::-1]
    own = keys.shape[1]
    mixed = jnp.einsum("hgts,hsd->hgtd", weights[..., -own:], values)
    for _, values in past:
        mixed += jnp.einsum("hgts,hsd->hgtd", weights[..., :-own], values)
    return mixed / weights.sum(-1, keepdims=True)


def _causal_attention(
    q: Array, new: KeysValues, past: KeysValues | None, visible: Array
) -> Array:
    """Takes the queries in spans, and computes no score for the keys after a span.

    The past is kept apart from the present, so that a past which a batch shares is not
    copied for each row.
    """
    length, before = q.shape[2], [] if past is None else [past]
    count = min(max(length // _SPAN, 1), _SPANS)
    mixed = []
    for i, j in itertools.pairwise(length * n // count for n in range(count + 1)):
        seen = visible[i:j, : visible.shape[1] - length + j]
        parts = [*before, (new[0][:, :j], new[1][:, :j])]
        mixed.append(_attend(q[:, :, i:j], seen, parts))
    return jnp.concatenate(mixed, 2)


class Block(eqx.Module):
    """Attention and an MLP, each after a norm.

    GPT-2 has no gate and no rotary base. Qwen 3 norms each head's queries and keys, and
    in Mistral a token sees only a window of tokens, itself included.
    """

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
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    rotary_scaling: RotaryScaling | None = eqx.field(static=True, default=None)
    window: int | None = eqx.field(static=True, default=None)

    def unshared(self) -> "Block":
        """Gives the query's A to a key and value that share it, as in peft's GPT-2."""
        if self.key.lora_a is not None or self.key.lora_b is None:
            return self
        key, value = (
            dataclasses.replace(x, lora_a=self.query.lora_a)
            for x in (self.key, self.value)
        )
        return dataclasses.replace(self, key=key, value=value)

    def rotation(self, positions: Array, dtype: np.dtype) -> tuple[Array, Array] | None:
        """Returns the cosines and sines of the rotary positions, for all layers."""
        if self.rotary_base is None:
            return None
        rates = self.rotary_base ** -(np.arange(0, self.head_size, 2) / self.head_size)
        if self.rotary_scaling is not None:
            rates = self.rotary_scaling(rates)
        angles = positions[:, None].astype(dtype) * rates.astype(dtype)
        return jnp.cos(angles), jnp.sin(angles)

    def __call__(
        self,
        x: Array,
        rotation: tuple[Array, Array] | None,
        visible: Array,
        past: KeysValues | None,
    ) -> tuple[Array, Array, KeysValues]:
        """Returns the output, the input of `down`, and the new keys and values.

        `visible[t, s]` says whether position t sees s, with those of `past` first.
        """

        def through(layer: Linear, x: Array) -> Array:
            return checkpoint_name(layer(x), PROJECTION)

        normed, maps = self.attention_norm(x), self.unshared()
        q, k, v = (
            through(layer, normed).reshape(len(x), -1, self.head_size).swapaxes(0, 1)
            for layer in (maps.query, maps.key, maps.value)
        )
        if self.query_norm is not None and self.key_norm is not None:
            q, k = self.query_norm(q), self.key_norm(k)
        if rotation is not None:
            q, k = _rotate(q, *rotation), _rotate(k, *rotation)
        q = q.reshape(len(k), -1, *q.shape[1:]) * self.head_size**-0.5
        mixed = _causal_attention(q, (k, v), past, visible)
        x += through(self.output, jnp.moveaxis(mixed, 2, 0).reshape(len(x), -1))

        normed = self.mlp_norm(x)
        inner = through(self.up, normed)
        if self.gate is None:
            inner = jax.nn.gelu(inner)
        else:
            inner *= jax.nn.silu(through(self.gate, normed))
        return x + self.down(inner), inner, (k, v)
