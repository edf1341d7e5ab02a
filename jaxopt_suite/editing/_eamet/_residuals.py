"""Finds the vector that, added to a subject's hidden state, gives its target."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from tqdm import tqdm

from jaxopt_suite._numerics import cosines, safe_norm, unit
from jaxopt_suite.editing._eamet._facts import Context, padded, rounded

# The paper's temperature, and its number of neighbours in the squared error.
_TEMPERATURE, _NEAREST = 0.07, 50
_HUGE = 1e9  # for masked logits, where an infinity would make a gradient NaN

_MOMENTUM = 0.6  # of the default optimizer
_NORMALIZE = optax.stateless(lambda updates, _: unit(jnp.asarray(updates)))
# Steps of one length along the gradient reach a target by a shorter way than Adam's.
_STEEPEST = optax.chain(_NORMALIZE, optax.trace(_MOMENTUM), _NORMALIZE, optax.scale(-1))


def alignment_terms(s: Array, c: Array, mask: Array) -> tuple[Array, Array]:
    """Returns each row's divergence and squared error, over the columns in the mask.

    `s` holds the cosines of the keys and `c` those of the residuals.
    """
    logits = jnp.where(mask, s / _TEMPERATURE, -_HUGE)
    p = jax.nn.log_softmax(logits)
    q = jax.nn.log_softmax(jnp.where(mask, c / _TEMPERATURE, -_HUGE))
    least = lax.top_k(logits, min(_NEAREST, s.shape[-1]))[0][..., -1:]
    weights = jax.nn.softmax(jnp.where(logits >= least, logits, -_HUGE))
    terms = jnp.exp(p) * (p - q), weights * (s - c) ** 2
    return jnp.where(mask, terms[0], 0).sum(-1), jnp.where(mask, terms[1], 0).sum(-1)


@jax.jit
def misalignment(keys: Array, residuals: Array) -> Array:
    """Returns the mean divergence of each fact from all the others."""
    s, c = cosines(keys, keys), cosines(residuals, residuals)
    return alignment_terms(s, c, ~jnp.eye(len(keys), dtype=bool))[0].mean()


class Search(NamedTuple):
    """The settings. Arrays are traced, and the rest is static."""

    layer: int
    contexts_per_step: int
    optimizer: optax.GradientTransformation | Array
    max_steps: Array
    margin: Array
    keep_weight: Array | None
    alignment: Array


class Subjects(NamedTuple):
    """For each fact its key, its hidden state, and its longest residual."""

    keys: Any
    hidden: Any
    radius: Any


class Block(NamedTuple):
    """B facts in C contexts. A fact's owner is the first one with its subject."""

    tokens: Any  # [B, C, T]
    subject: Any  # [B, C], the position of its last token
    target: Any  # [B, C, M], padded with -1
    offset: Any  # [B, C], from the subject to the position that predicts the target
    bare: Any  # [B, S], the subject alone
    bare_end: Any  # [B]
    index: Any  # [B], among all facts
    owner: Any  # [B], in this block
    earlier: Any  # [B, facts], whom each is aligned to
    window: int


@eqx.filter_jit
def _optimize(
    adapter: Any,
    model: Any,
    block: Block,
    residuals: Array,
    subjects: Subjects,
    search: Search,
) -> Array:
    size, contexts = block.subject.shape
    prepare = jax.vmap(lambda tokens: _prepare(adapter, model, tokens, search.layer))
    states = jax.vmap(prepare, 1)(block.tokens)
    keys, hidden, radius = (x[block.index] for x in subjects)
    similarity = cosines(keys, subjects.keys)

    def finish(window: int, *rows: Any) -> Array:
        return jax.vmap(
            lambda *row: _finish(adapter, model, search.layer, window, *row)
        )(*rows)

    def predictions(hidden: Array) -> Array:
        return jax.nn.log_softmax(adapter.logits(model, hidden))

    start = residuals[block.index]
    # Without a weight the subjects alone are never used, and the compiler drops them.
    bare, num_bare = prepare(block.bare), 0 if search.keep_weight is None else size
    before = predictions(finish(1, bare, block.bare_end, 0 * start)[:, 0])

    def target_states(c: Array, r: Array) -> Array:
        state = jax.tree.map(lambda x: x[c], states)
        last = finish(block.window, state, block.subject[:, c], r)
        places = block.offset[:, c, None] + jnp.arange(block.target.shape[2])
        return jnp.take_along_axis(last, places[..., None], 1, mode="clip")

    def loss(r: Array, step: Array) -> tuple[Array, Array]:
        r, count = r[block.owner], search.contexts_per_step
        chosen = (step * count + jnp.arange(count)) % contexts
        hidden = jax.vmap(target_states, (0, None), 1)(chosen, r)
        hidden = hidden.reshape(-1, hidden.shape[-1])
        if num_bare:  # one product with the vocabulary serves both terms
            hidden = jnp.vstack([finish(1, bare, block.bare_end, r)[:, 0], hidden])
        table, target = predictions(hidden), block.target[:, chosen]
        found = jnp.take_along_axis(table[num_bare:], target.reshape(-1, 1), 1)
        found, real = found.reshape(target.shape), target >= 0
        nll = -found.mean((1, 2), where=real)
        if search.keep_weight is not None:
            drift = (jnp.exp(table[:size]) * (table[:size] - before)).sum(1)
            nll += search.keep_weight * drift
        others = lax.stop_gradient(residuals.at[block.index].set(r))
        # At 0 a residual has no direction, and its cosines' slopes mean nothing.
        aligned = block.earlier & r.any(1, keepdims=True)
        kl, error = alignment_terms(similarity, cosines(r, others), aligned)
        a, b = search.alignment
        margin = _least_margin(table[num_bare:], target, found)
        return (nll + a * kl + b * error).sum(), margin

    def gradient_fn(r: Array, step: Array) -> tuple[Array, Array]:
        grads, margin = jax.grad(loss, has_aux=True)(r, step)
        # A subject's residual passes if all its facts do, and a spare row always.
        least = margin.at[block.owner].min(margin)[block.owner]
        return grads, (least > search.margin) | (block.index >= len(residuals))

    found = descend_until(
        gradient_fn,
        search.optimizer,
        start,
        scale=safe_norm(hidden, 1),
        radius=radius,
        cycle=-(-contexts // search.contexts_per_step),
        max_steps=search.max_steps,
    )
    return residuals.at[block.index].set(found[block.owner])


def _prepare(adapter: Any, model: Any, tokens: Array, layer: int) -> tuple[Array, Any]:
    _, hidden = adapter.activations(model, tokens, layer)
    cached = hasattr(adapter, "remember")
    return hidden, adapter.remember(model, hidden, layer) if cached else None


def _finish(
    adapter: Any, model: Any, layer: int, window: int, state: Any, at: Array, r: Array
) -> Array:
    """Adds r at one position, and returns the last states from there on."""
    hidden, cache = state
    places = jnp.minimum(at + jnp.arange(window), len(hidden) - 1)
    if cache is None:
        return adapter.resume(model, hidden.at[at].add(r), layer)[places]
    return adapter.resume(model, hidden[places].at[0].add(r), layer, cache, at)


def _least_margin(table: Array, target: Array, found: Array) -> Array:
    """Returns by how many nats, at least, each fact's targets lead all other tokens."""
    wrong = jnp.arange(table.shape[1]) != target.reshape(-1, 1)
    runner_up = lax.stop_gradient(table).max(1, where=wrong, initial=-_HUGE)
    margins = found - runner_up.reshape(target.shape)
    return margins.min((1, 2), where=target >= 0, initial=_HUGE)


def blocks_of(
    contexts: Sequence[Sequence[Context]], bare: Sequence[list[int]], size: int
) -> Iterator[Block]:
    """Packs facts of like shape together, and never parts those of one subject.

    `bare` holds each fact's subject as tokens.
    """

    def shape(facts: Sequence[int]) -> tuple[int, int, int]:
        rows = [x for i in facts for x in contexts[i]]
        return (
            max(len(x.target) for x in rows),
            rounded(max(len(x.tokens) - x.subject for x in rows)),
            max(len(x.tokens) for x in rows),
        )

    def field(facts: Sequence[int], fn: Any) -> np.ndarray:
        return np.array([[fn(x) for x in contexts[i]] for i in facts], np.int32)

    groups: dict[tuple[int, ...], list[int]] = {}
    for i, subject in enumerate(bare):
        groups.setdefault(tuple(subject), []).append(i)
    size = min(max(size, *map(len, groups.values())), len(bare))
    packs: list[list[int]] = [[]]
    for group in sorted(groups.values(), key=shape):
        if len(packs[-1]) + len(group) > size:
            packs.append([])
        packs[-1] += group
    rank = np.argsort(np.concatenate(packs))
    short = rounded(max(map(len, bare)))
    # Each shape is a compilation, so blocks with one window get one length.
    lengths = {(most, window): n for most, window, n in sorted(map(shape, packs))}
    for pack in packs:
        # Spare rows repeat a fact. Their index is out of bounds, so they are dropped.
        facts = pack + [pack[0]] * (size - len(pack))
        owners = [pack.index(groups[tuple(bare[i])][0]) for i in pack]
        owners += range(len(pack), size)
        most, window, _ = shape(pack)
        length = lengths[most, window]
        yield Block(
            tokens=np.stack(
                [padded([x.tokens for x in contexts[i]], length) for i in facts]
            ),
            subject=field(facts, lambda x: x.subject),
            target=field(facts, lambda x, m=most: (x.target + [-1] * m)[:m]),
            offset=field(facts, lambda x: len(x.tokens) - len(x.target) - x.subject),
            bare=padded([bare[i] for i in facts], short),
            bare_end=np.array([len(bare[i]) - 1 for i in facts]),
            index=np.array(pack + [len(bare)] * (size - len(pack))),
            owner=np.array(owners),
            earlier=rank < rank[np.array(facts)[owners], None],
            window=window,
        )


def optimize_residuals(
    adapter: Any,
    model: Any,
    blocks: list[Block],
    subjects: Subjects,
    search: Search,
    progress: bool,
) -> np.ndarray:
    """Returns a residual for each fact."""
    residuals, subjects = jax.device_put((np.zeros_like(subjects.hidden), subjects))
    for block in tqdm(blocks, "edit_facts", unit="block", disable=not progress):
        residuals = _optimize(adapter, model, block, residuals, subjects, search)
        residuals.block_until_ready()
    return np.asarray(residuals)


class _Rows(NamedTuple):
    step: Array
    point: Array
    state: Any
    streak: Array  # the steps in a row at which the point passed its test


def descend_until(
    gradient_fn: Callable[[Array, Array], tuple[Array, Array]],
    optimizer: optax.GradientTransformation | Array,
    start: Array,
    *,
    scale: Array,
    radius: Array,
    cycle: int,
    max_steps: Array,
) -> Array:
    """Returns for each row the first point that passed, or else its last one.

    Unlike `descend`, it ends as soon as all rows have passed.

    Args:
        gradient_fn: From the rows and the step, gives gradients and which rows pass.
        optimizer: For one row, or the length of a step in units of `scale`.
        start: Shape (rows, size).
        scale: Each row's unit of length.
        radius: Each row's greatest length.
        cycle: A point must pass at this many steps in a row, without moving.
        max_steps: The limit.
    """
    if isinstance(optimizer, optax.GradientTransformation):
        rule, rate = optimizer, jnp.ones_like(scale)
    else:
        rule, rate = _STEEPEST, optimizer * scale

    def advance(rows: _Rows) -> _Rows:
        grads, passes = gradient_fn(rows.point, rows.step)
        updates, state = jax.vmap(rule.update)(grads, rows.state, rows.point)
        point = rows.point + rate[:, None] * jnp.asarray(updates)
        point *= jnp.minimum(1, radius / safe_norm(point, 1))[:, None]
        point = jnp.where(passes[:, None], rows.point, point)
        return _Rows(rows.step + 1, point, state, jnp.where(passes, rows.streak + 1, 0))

    def running(rows: _Rows) -> Array:
        return (rows.streak < cycle).any() & (rows.step < max_steps)

    state, streak = jax.vmap(rule.init)(start), jnp.zeros(len(start), jnp.int32)
    first = _Rows(jnp.int32(0), start, state, streak)
    return lax.while_loop(running, advance, first).point
