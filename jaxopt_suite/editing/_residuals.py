"""Finds the vector that, added to a subject's hidden state, gives its target."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from tqdm import tqdm

from jaxopt_suite._numerics import safe_norm
from jaxopt_suite.editing._adapter import padded, rounded
from jaxopt_suite.editing._alignment import alignment_terms, cosines
from jaxopt_suite.editing._descent import descend_until
from jaxopt_suite.editing._facts import Context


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


class _Block(NamedTuple):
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


def _prepare(adapter: Any, model: Any, tokens: Array, layer: int) -> tuple[Array, Any]:
    hidden = adapter.activations(model, tokens, layer)[1]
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


@eqx.filter_jit
def _optimize(
    adapter: Any,
    model: Any,
    block: _Block,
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
    bare, watched = prepare(block.bare), 0 if search.keep_weight is None else size
    before = predictions(finish(1, bare, block.bare_end, 0 * start)[:, 0])

    def target_states(c: Array, r: Array) -> Array:
        state = jax.tree.map(lambda x: x[c], states)
        last = finish(block.window, state, block.subject[:, c], r)
        places = block.offset[:, c, None] + jnp.arange(block.target.shape[2])
        return jnp.take_along_axis(last, places[..., None], 1, mode="clip")

    def loss(r: Array, step: Array) -> tuple[Array, Array]:
        """Also returns each target's least lead, in nats, over any other token."""
        r, count = r[block.owner], search.contexts_per_step
        chosen = (step * count + jnp.arange(count)) % contexts
        hidden = jax.vmap(target_states, (0, None), 1)(chosen, r)
        hidden = hidden.reshape(-1, hidden.shape[-1])
        if watched:  # one product with the vocabulary serves both terms
            hidden = jnp.vstack([finish(1, bare, block.bare_end, r)[:, 0], hidden])
        table, target = predictions(hidden), block.target[:, chosen]
        found = jnp.take_along_axis(table[watched:], target.reshape(-1, 1), 1)
        found, real = found.reshape(target.shape), target >= 0
        nll = -found.mean((1, 2), where=real)
        if search.keep_weight is not None:
            drift = (jnp.exp(table[:size]) * (table[:size] - before)).sum(1)
            nll += search.keep_weight * drift
        others = lax.stop_gradient(residuals.at[block.index].set(r))
        # At 0 a residual has no direction, and its cosines' slopes mean nothing.
        aligned = block.earlier & r.any(1, keepdims=True)
        kl, error = alignment_terms(similarity, cosines(r, others), aligned)
        misfit = search.alignment[0] * kl + search.alignment[1] * error
        wrong = jnp.arange(table.shape[1]) != target.reshape(-1, 1)
        rival = lax.stop_gradient(table[watched:]).max(1, where=wrong, initial=-1e9)
        lead = (found - rival.reshape(target.shape)).min(
            (1, 2), where=real, initial=1e9
        )
        return (nll + misfit).sum(), lead

    def judge(r: Array, step: Array) -> tuple[Array, Array]:
        grads, lead = jax.grad(loss, has_aux=True)(r, step)
        # A subject's residual holds if all its facts do, and a spare row always.
        least = lead.at[block.owner].min(lead)[block.owner]
        return grads, (least > search.margin) | (block.index >= len(residuals))

    found = descend_until(
        judge,
        search.optimizer,
        start,
        scale=safe_norm(hidden, 1),
        radius=radius,
        cycle=-(-contexts // search.contexts_per_step),
        max_steps=search.max_steps,
    )
    return residuals.at[block.index].set(found[block.owner])


def _blocks(
    contexts: Sequence[Sequence[Context]], bare: Sequence[list[int]], size: int
) -> Iterator[_Block]:
    """Packs facts of like shape together, and never parts those of one subject."""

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
    lengths = {x[:2]: x[2] for x in sorted(map(shape, packs))}
    for pack in packs:
        # Spare rows repeat a fact. Their index is out of bounds, so they are dropped.
        facts = pack + [pack[0]] * (size - len(pack))
        owners = [pack.index(groups[tuple(bare[i])][0]) for i in pack]
        owners += range(len(pack), size)
        most, window, _ = shape(pack)
        length = lengths[most, window]
        yield _Block(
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
    contexts: Sequence[Sequence[Context]],
    bare: Sequence[list[int]],
    subjects: Subjects,
    search: Search,
    block_size: int,
    progress: bool,
) -> np.ndarray:
    """Returns a residual for each fact. `bare` holds each one's subject as tokens."""
    residuals, subjects = jax.device_put((np.zeros_like(subjects.hidden), subjects))
    blocks = list(_blocks(contexts, bare, block_size))
    for block in tqdm(blocks, "edit_facts", unit="block", disable=not progress):
        residuals = _optimize(adapter, model, block, residuals, subjects, search)
        residuals.block_until_ready()
    return np.asarray(residuals)
