"""One block of a decoder, in GPT-2's or Llama's form."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array, lax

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
        shares = jax.nn.softmax(scores)
        mixed = jnp.einsum("hgts,hsd->thgd", shares[..., -len(x) :], v)
        if past is not None:
            mixed += jnp.einsum("hgts,hsd->thgd", shares[..., : -len(x)], past[1])
        x += self.output(mixed.reshape(len(x), -1))

        normed = self.mlp_norm(x)
        if self.gate is None:
            inner = jax.nn.gelu(self.up(normed))
        else:
            inner = jax.nn.silu(self.gate(normed)) * self.up(normed)
        return x + self.down(inner), inner, (k, v)
