"""One decoder for GPT-2, Llama, Qwen and Mistral, whose blocks run in one `scan`."""

import functools
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxopt_suite._core import checkpoint, checks, jit, scan
from jaxopt_suite.optimizers import Layout
from jaxopt_suite.pretrained._blocks import PROJECTION, Block, KeysValues, Norm, project
from jaxopt_suite.pretrained._head import token_scores

# A gradient keeps the blocks' projections up to this many numbers, 1.5 GB of float32.
# Beyond it, it keeps each block's input alone, and runs the block again.
_KEPT_NUMBERS = 375_000_000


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


def latest(mask: Array) -> Array:
    """Returns for each position the last true one up to it, or -1."""
    axis = mask.ndim - 1
    return lax.cummax(jnp.where(mask, jnp.arange(mask.shape[axis]), -1), axis)


def previous(mask: Array) -> Array:
    """Returns for each position the last true one before it, or -1."""
    first = jnp.arange(mask.shape[-1]) == 0
    return jnp.where(first, -1, jnp.roll(latest(mask), 1, -1))


class _Layout(NamedTuple):
    """Each token's position [T], and which tokens it sees [T, cached + T]."""

    positions: Array
    visible: Array


class LanguageModel(eqx.Module):
    """A causal decoder, as `load_language_model` returns it.

    Every leaf is a weight, so the model can be an argument of `jax.jit`; closed over,
    it would be compiled in as a constant. A `mask` is false at padding, which may stand
    anywhere and changes nothing. A token outside the vocabulary gives NaN.

    The methods from `activations` on make the class an `editing.Adapter`, and
    `trainable` and `packed_log_probs` serve `rl.train_dpo`.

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
    stacked: ClassVar[tuple[str, ...]] = ("blocks",)

    @property
    def num_layers(self) -> int:
        """The number of blocks."""
        return len(self.blocks.down.weight)

    @property
    def parameter_layout(self) -> Layout:
        """Which weights the optimizers take for stacked layers, and for embeddings."""
        tables = "embedding", "position_embedding", "head"
        return Layout(stacked=self.stacked, embeddings=tables)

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
        return project(hidden, self._head, 1)

    def fused_leaves(self) -> list[list[str]]:
        """Returns the paths of the leaves that a checkpoint stores as one tensor."""
        if self.blocks.rotary_base is not None:
            return []
        maps = "query", "key", "value"  # GPT-2's c_attn
        return [[f"blocks.{x}.{leaf}" for x in maps] for leaf in ("weight", "bias")]

    def trainable(self) -> Any:
        """Returns a filter for `eqx.partition`: the LoRA factors, or if none, all."""
        chosen = jax.tree.map_with_path(
            lambda path, _: path[-1].name in ("lora_a", "lora_b"), self
        )
        return chosen if any(jax.tree.leaves(chosen)) else True

    def packed_log_probs(self, tokens: Array, branch: Array, scored: Array) -> Array:
        """Scores rows [..., T] that hold a prompt once, and then two continuations.

        `branch` is 0 in the prompt, 1 and 2 in the continuations, which do not see each
        other, and -1 at padding. Tokens that are not `scored` get 0. The caller checks
        the lengths, since a row may be longer than `max_length`.
        """

        def run(tokens: Array, branch: Array) -> tuple[Array, Array]:
            first, second = ((branch == 0) | (branch == i) for i in (1, 2))
            in_second = branch == 2
            one, two = self._layout(first, None), self._layout(second, None)
            layout = _Layout(
                jnp.where(in_second, two.positions, one.positions),
                jnp.where(in_second[:, None], two.visible, one.visible),
            )
            x = self._embed(tokens, branch >= 0, layout.positions)
            x, _, _ = self._run(x, layout, None, slice(None), scored.size)
            return self.norm(x), jnp.where(in_second, previous(second), previous(first))

        hidden, before = over_rows(run, tokens)(tokens, branch)
        return token_scores(self._head, hidden, tokens, before, scored & (before >= 0))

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
        x, inner, _ = self._run(x, self._layout(mask, None), None, slice(layer + 1))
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
        layout = self._layout(jnp.ones(len(hidden), bool), cache)
        hidden, _, _ = self._run(hidden, layout, cache, slice(layer + 1, None))
        return self.norm(hidden)

    def remember(self, hidden: Array, layer: int) -> Any:
        """Returns the cache that a block's output [T, width] leaves in the rest."""
        self._check_layer(layer)
        layout = self._layout(jnp.ones(len(hidden), bool), None)
        _, _, cache = self._run(hidden, layout, None, slice(layer + 1, None))
        return cache

    def add_to_projection(self, layer: int, change: Array) -> "LanguageModel":
        """Returns the model with a matrix (inputs, width) added to a block's `down`."""
        self._check_layer(layer)
        weight = self.blocks.down.weight
        checks.shape("change", change, *weight.shape[1:])
        weight = weight.at[layer].add(change.astype(weight.dtype))
        return eqx.tree_at(lambda model: model.blocks.down.weight, self, weight)

    @property
    def _head(self) -> Array:
        return jnp.asarray(self.embedding if self.head is None else self.head)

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
        x = x.astype(jnp.promote_types(x.dtype, jnp.float32))
        if self.position_embedding is None:
            return x
        return x + jnp.asarray(self.position_embedding)[positions]

    def _layout(self, mask: Array, cache: Cache | None) -> _Layout:
        every = mask if cache is None else jnp.concatenate([cache.mask, mask])
        places, cached = jnp.cumsum(every) - every, len(every) - len(mask)
        visible = jnp.tri(len(mask), len(every), cached, dtype=bool) & every
        if self.blocks.window is not None:
            visible &= places[cached:, None] - places < self.blocks.window
        return _Layout(places[cached:], visible)

    def _step(
        self, tokens: Array, mask: Array, cache: Cache | None, total: int = 0
    ) -> tuple[Array, KeysValues]:
        layout = self._layout(mask, cache)
        x = self._embed(tokens, mask, layout.positions)
        x, _, new = self._run(x, layout, cache, slice(None), total)
        return self.norm(x), new

    def _run(
        self,
        x: Array,
        layout: _Layout,
        cache: Cache | None,
        layers: slice,
        total: int = 0,
    ) -> tuple[Array, Array, KeysValues]:
        """Runs some blocks on one sequence, of a batch with `total` tokens."""
        blocks = jax.tree.map(lambda weight: weight[layers], self.blocks)
        rotation = blocks.rotation(layout.positions, x.dtype)
        depth, inner_width, width = blocks.down.weight.shape
        numbers = max(total, len(x)) * depth * (4 * width + 2 * inner_width)
        kept = [PROJECTION] if numbers <= _KEPT_NUMBERS else []
        policy = jax.checkpoint_policies.save_only_these_names(*kept)

        @functools.partial(checkpoint, policy=policy, prevent_cse=False)
        def run_block(x: Array, layer: tuple[Block, Any]) -> tuple[Array, Any]:
            block, cached = layer
            x, inner, new = block(x, rotation, layout.visible, cached)
            return x, (inner, new)

        stacked = blocks, None if cache is None else (cache.keys, cache.values)
        x, (inner, new) = scan(run_block, x, stacked)
        return x, inner, new


@jit
def _hidden(model: LanguageModel, tokens: Array, mask: Array) -> Array:
    model._check_length(tokens.shape[-1])

    def run(row: Array, mask: Array) -> Array:
        return model._step(row, mask, None, tokens.size)[0]

    return over_rows(run, tokens)(tokens, mask)
