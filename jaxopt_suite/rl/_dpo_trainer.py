"""Tunes a language model on preference pairs, by DPO, SimPO or Uni-DPO."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from jaxopt_suite._core import Progress, checks, filter_jit, scan, value_and_grad
from jaxopt_suite._numerics import descend
from jaxopt_suite.rl._common import loss_settings, own_filter, split_trainable
from jaxopt_suite.rl._token_pairs import (
    TokenPairs,
    checked_pairs,
    packed_log_probs,
    packed_sizes,
    plain_log_probs,
)
from jaxopt_suite.rl._uni_dpo import dpo_loss, simpo_loss, uni_dpo_loss

_LOSSES = {"dpo": dpo_loss, "simpo": simpo_loss, "uni_dpo": uni_dpo_loss}
# By default a chunk has at most this many tokens, or else one pair.
_CHUNK_TOKENS = 1024
# A chunk runs at the shortest length that holds it. The lengths are these quantiles of
# the pairs' sizes, rounded up to a multiple. Each costs a compilation.
_QUANTILES, _MULTIPLE = (0.5, 0.85, 1.0), 64


class _Plan(NamedTuple):
    """The static settings. There are no `lengths` for a model with `logits_fn`."""

    method: str
    logits_fn: Callable[..., Array] | None
    lengths: tuple[int, ...]
    batch_size: int
    chunk_size: int
    num_epochs: int
    progress: bool


def _lengths(pairs: TokenPairs) -> tuple[int, ...]:
    sizes = checks.concrete(packed_sizes(pairs))
    if sizes is None:
        return (2 * pairs.tokens.shape[-1],)
    rounded = np.ceil(np.quantile(sizes, _QUANTILES) / _MULTIPLE) * _MULTIPLE
    return tuple(sorted({max(int(min(x, sizes.max())), 1) for x in rounded}))


def train_dpo(
    model: Any,
    pairs: TokenPairs,
    optimizer: optax.GradientTransformation,
    *,
    key: Array,
    method: str = "dpo",
    num_epochs: int = 1,
    batch_size: int = 8,
    chunk_size: int | None = None,
    reference: Any = None,
    logits_fn: Callable[..., Array] | None = None,
    filter_spec: Any = None,
    args: tuple[Any, ...] = (),
    progress: bool = False,
    **settings: Any,
) -> tuple[Any, dict[str, Array]]:
    """Tunes a causal language model on preference pairs, in one compiled loop.

    The reference's log-probabilities are computed once, before the first step. Each
    step sums its gradient over chunks of the batch, so memory does not grow with
    `batch_size`. A `pretrained.LanguageModel` reads a pair's prompt once for both
    answers. From "Uni-DPO: A Unified Paradigm for Dynamic Preference Optimization of
    LLMs", and the papers of `dpo_loss` and `simpo_loss`.

    Args:
        model: A `pretrained.LanguageModel`, or with `logits_fn` any pytree.
        pairs: A `TokenPairs`, such as from `pretrained.encode_pairs`.
        optimizer: Any optax optimizer.
        key: Shuffles the pairs in each epoch.
        method: "dpo", "simpo" or "uni_dpo". Only the last uses the pairs' scores.
        num_epochs: The passes over the pairs.
        batch_size: The pairs in a step. An epoch's last step takes those that are left.
        chunk_size: The pairs that go through the model at once. It changes time and
            memory alone. By default as many as have 1024 tokens, or one.
        reference: The model to stay near. By default `model` as given. SimPO has none.
        logits_fn: `logits_fn(model, tokens, *args)` gives logits (T, V) for one
            sequence (T,), which is padded on the right.
        filter_spec: Picks the leaves that train, as in `eqx.partition`. By default a
            `LanguageModel`'s LoRA factors if it has any, and else every float array.
        args: More arguments of `logits_fn`.
        progress: Shows bars for the reference and the steps.
        **settings: Those of the method's loss, such as `beta`.

    Returns:
        The tuned model, and a dict with a mean over each step's pairs, before the step:
        `loss`, the implicit `reward_chosen` and `reward_rejected`, and `accuracy`, the
        share in which the first is greater. A step whose loss or gradient is not finite
        is skipped, and has a `loss` of NaN.

    Examples:
        >>> import jax
        >>> import numpy as np
        >>> import optax
        >>> from jaxopt_suite import rl
        >>> tokens = np.array([[[0, 1], [0, 2]]])  # after 0, 1 is preferred to 2
        >>> table, history = rl.train_dpo(
        ...     np.zeros((3, 3)), rl.TokenPairs(tokens, tokens >= 0, tokens > 0),
        ...     optax.sgd(1.0), key=jax.random.key(0), num_epochs=5,
        ...     logits_fn=lambda table, tokens: table[tokens],
        ... )
        >>> int(table[0].argmax())
        1
    """
    checks.optimizer("optimizer", optimizer)
    checks.choice("method", method, tuple(_LOSSES))
    pairs, args = checked_pairs(pairs), checks.arguments(args)
    count, _, length = pairs.tokens.shape
    if method == "simpo" and reference is not None:
        raise ValueError('reference must be None for "simpo", which has none.')
    if checks.optional_function("logits_fn", logits_fn) is None:
        if args or not hasattr(model, "packed_log_probs"):
            raise TypeError(
                "logits_fn must be given, unless model is a pretrained.LanguageModel "
                f"and there are no args, got a {type(model).__name__}."
            )
        if length > model.max_length:
            raise ValueError(
                f"pairs must have at most the {model.max_length} tokens that the model "
                f"takes, got {length}."
            )
    lengths = _lengths(pairs) if logits_fn is None else ()
    batch_size = min(checks.count("batch_size", batch_size, 1), count)
    if chunk_size is None:
        fitting = max(_CHUNK_TOKENS // max(lengths, default=2 * length), 1)
        chunk_size = max(n for n in range(1, fitting + 1) if batch_size % n == 0)
    plan = _Plan(
        method,
        logits_fn,
        lengths,
        batch_size,
        min(checks.count("chunk_size", chunk_size, 1), batch_size),
        checks.count("num_epochs", num_epochs, 1),
        checks.flag("progress", progress),
    )
    zeros = [0.0] * (2 if method == "simpo" else 4)
    settings, key = loss_settings(_LOSSES[method], zeros, settings), checks.key(key)
    moving, fixed = split_trainable(model, own_filter(model, filter_spec))
    baseline = jnp.zeros((count, 2), checks.float_dtype(*jax.tree.leaves(moving)))
    if method != "simpo":
        reference = eqx.combine(moving, fixed) if reference is None else reference
        baseline = _reference_log_probs(reference, pairs, plan, args)
    moving, history = _train(
        moving, fixed, pairs, baseline, optimizer, key, plan, settings, args
    )
    return eqx.combine(moving, fixed), history


def _chunks(rows: Array, sizes: Array, chunk_size: int) -> Array:
    """Groups rows [..., n] of like size, as [..., chunks, chunk_size]. -1 fills up."""
    widths = [(0, 0)] * (rows.ndim - 1) + [(0, -rows.shape[-1] % chunk_size)]
    rows = jnp.pad(rows, widths, constant_values=-1)
    order = jnp.argsort(jnp.where(rows < 0, 0, sizes[rows]), axis=-1)
    rows = jnp.take_along_axis(rows, order, -1)
    return rows.reshape(*rows.shape[:-1], -1, chunk_size)


def _take(tree: Any, rows: Array, batch: Array) -> Any:
    """A filler repeats the batch's shortest pair, so it adds no length and no NaN."""
    shortest = batch.ravel()[(batch >= 0).argmax()]
    return jax.tree.map(lambda x: x[jnp.where(rows < 0, shortest, rows)], tree)


def _at_own_length(
    fn: Callable[[Callable[[Any], Array]], Any],
    chunk: TokenPairs,
    plan: _Plan,
    args: tuple[Any, ...],
) -> Any:
    """Calls `fn(log_prob_fn)`, where `log_prob_fn(model)` scores the chunk."""
    if (logits_fn := plan.logits_fn) is not None:
        return fn(
            lambda model: plain_log_probs(lambda x: logits_fn(model, x, *args), chunk)
        )

    def run(length: int) -> Any:
        return fn(lambda model: packed_log_probs(model, chunk, length))

    index = (packed_sizes(chunk).max() > np.array(plan.lengths[:-1], int)).sum()
    return lax.switch(index, [functools.partial(run, n) for n in plan.lengths])


@filter_jit
def _reference_log_probs(
    reference: Any, pairs: TokenPairs, plan: _Plan, args: tuple[Any, ...]
) -> Array:
    count = len(pairs.tokens)
    chunks = _chunks(jnp.arange(count), packed_sizes(pairs), plan.chunk_size)
    bar = Progress("reference", len(chunks), unit="chunk") if plan.progress else None

    def score(done: Array, rows: Array) -> tuple[Array, Array]:
        chunk = _take(pairs, rows, chunks)
        found = _at_own_length(lambda fn: fn(reference), chunk, plan, args)
        if bar:
            bar.update(done + 1, found.mean())
        return done + 1, found

    done, found = scan(score, jnp.int32(0), chunks)
    if bar:
        bar.close(done, found.mean())
    return found.reshape(-1, 2)[jnp.argsort(chunks.ravel())[-count:]]


def _pair_losses(
    logp: Array, baseline: Array, chunk: TokenPairs, method: str, settings: Mapping
) -> dict[str, Array]:
    """Returns each pair's loss and figures, from the summed log-probabilities."""
    if method != "dpo":
        counts = jnp.maximum(chunk.answer_mask.sum(-1), 1).astype(logp.dtype)
        logp, baseline = logp / counts, baseline / counts
    if method == "dpo":
        losses = dpo_loss(*logp.T, *baseline.T, **settings)
    elif method == "simpo":
        losses = simpo_loss(*logp.T, **settings)
    else:
        data = *logp.T, *baseline.T, chunk.score_chosen, chunk.score_rejected
        losses, _ = uni_dpo_loss(*data, **settings)
    chosen, rejected = settings["beta"].astype(logp.dtype) * (logp - baseline).T
    return {
        "loss": losses,
        "reward_chosen": chosen,
        "reward_rejected": rejected,
        "accuracy": (chosen > rejected).astype(logp.dtype),
    }


@filter_jit
def _train(
    moving: Any,
    fixed: Any,
    pairs: TokenPairs,
    baseline: Array,
    optimizer: optax.GradientTransformation,
    key: Array,
    plan: _Plan,
    settings: dict[str, Array],
    args: tuple[Any, ...],
) -> tuple[Any, dict[str, Array]]:
    def chunk_gradient(moving: Any, rows: Array, batch: Array) -> Any:
        count = (batch >= 0).sum()
        chunk, reference = _take((pairs, baseline), rows, batch)

        def loss(moving: Any, log_prob_fn: Any) -> tuple[Array, Any]:
            logp = log_prob_fn(eqx.combine(moving, fixed))
            found = _pair_losses(logp, reference, chunk, plan.method, settings)
            found = {k: x.sum(where=rows >= 0) / count for k, x in found.items()}
            return found.pop("loss"), found

        gradient_fn = functools.partial(value_and_grad(loss, has_aux=True), moving)
        return _at_own_length(gradient_fn, chunk, plan, args)

    def batch_gradient(moving: Any, chunks: Array) -> Any:
        if len(chunks) == 1:
            return chunk_gradient(moving, chunks[0], chunks)

        def add(total: Any, rows: Array) -> tuple[Any, Any]:
            figures, grads = chunk_gradient(moving, rows, chunks)
            return jax.tree.map(jnp.add, total, grads), figures

        wide = jax.tree.map(lambda x: jnp.zeros_like(x, checks.float_dtype(x)), moving)
        grads, figures = scan(add, wide, chunks)
        grads = jax.tree.map(lambda g, x: g.astype(x.dtype), grads, moving)
        return jax.tree.map(jnp.sum, figures), grads

    count = len(pairs.tokens)
    keys = jax.random.split(key, plan.num_epochs)
    order = jax.vmap(lambda key: jax.random.permutation(key, count))(keys)
    order = jnp.pad(order, [(0, 0), (0, -count % plan.batch_size)], constant_values=-1)
    batches = order.reshape(-1, plan.batch_size)
    found = descend(
        batch_gradient,
        optimizer,
        moving,
        _chunks(batches, packed_sizes(pairs), plan.chunk_size),
        has_aux=True,
        has_grad=True,
        skip_non_finite=True,
        progress="train_dpo" if plan.progress else None,
    )
    return found.params, found.aux | {"loss": found.losses}
