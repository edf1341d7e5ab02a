"""SPRIG's edits of a genome: component numbers, packed to the left and padded by -1.

Each takes uniform numbers in place of a key, so that one draw serves a generation.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import ndtri

from jaxopt_suite._numerics import draw

OPERATORS = ("crossover", "swap", "delete", "add", "rephrase", "merge")


def length(genome: Array) -> Array:
    """Counts the components along the last axis."""
    return (genome >= 0).sum(-1, dtype=jnp.int32)


def matches(genomes: Array, rows: Array) -> Array:
    """Compares each genome with each row. Unrolled, this is one vectorised pass."""
    equal = (genomes[..., i, None] == rows[:, i] for i in range(rows.shape[1]))
    return functools.reduce(jnp.logical_and, equal)


def below(count: Array | int, uniform: Array) -> Array:
    """Turns a uniform number into an integer below `count`, or 0."""
    return jnp.maximum(jnp.minimum((uniform * count).astype(jnp.int32), count - 1), 0)


def packed(genome: Array) -> Array:
    """Moves the padding to the end."""
    slots = jnp.where(genome >= 0, jnp.cumsum(genome >= 0) - 1, len(genome))
    return jnp.full_like(genome, -1).at[slots].set(genome, mode="drop")


def without(genome: Array, position: Array) -> Array:
    """Drops one position."""
    shifted = jnp.append(genome[1:], jnp.int32(-1))
    return jnp.where(jnp.arange(len(genome)) < position, genome, shifted)


def _crossover(genome: Array, partner: Array, size: Array, order: Array) -> Array:
    a, b, joined = length(genome), length(partner), jnp.append(genome, partner)
    normal = ndtri(jnp.clip(size, 1e-6, 1 - 1e-6))
    keep = ((a + b) / 2 + jnp.maximum(a, b) / 4 * normal).astype(jnp.int32)
    shuffled = joined[jnp.argsort(jnp.where(joined >= 0, order, 2))][: len(genome)]
    return jnp.where(jnp.arange(len(genome)) < jnp.maximum(keep, 1), shuffled, -1)


def _swap(genome: Array, u: Array) -> Array:
    n, index = length(genome), jnp.arange(len(genome))
    i = below(n, u[0])
    j = (i + 1 + below(n - 1, u[1])) % jnp.maximum(n, 1)
    return jnp.where(index == i, genome[j], jnp.where(index == j, genome[i], genome))


def _insert(genome: Array, component: Array, uniform: Array) -> Array:
    index, position = jnp.arange(len(genome)), below(length(genome) + 1, uniform)
    moved = jnp.where(index == position, component, jnp.roll(genome, 1))
    return jnp.where(
        (index < position) | (genome[-1] >= 0) | (component < 0), genome, moved
    )


def _rephrase(genome: Array, alternatives: Array, u: Array) -> tuple[Array, Array]:
    options = jnp.where(genome[:, None] >= 0, alternatives[genome], -1)
    chosen = draw((options >= 0).ravel(), u)
    here = jnp.arange(len(genome)) == chosen // options.shape[1]
    return jnp.where(here, options.ravel()[chosen], genome), (options >= 0).any()


def _merge(genome: Array, merges: Array, u: Array) -> tuple[Array, Array]:
    parts = merges[:, 1:]
    found = (parts[..., None] == genome) & (genome >= 0)
    possible = (found.any(-1) | (parts < 0)).all(-1) & (length(parts) >= 2)
    row = draw(possible, u)
    gone = (found[row] & (jnp.cumsum(found[row], -1) == 1)).any(0)
    first = jnp.arange(len(genome)) == jnp.argmax(gone)
    merged = jnp.where(first, merges[row, 0], jnp.where(gone, -1, genome))
    return packed(merged), possible.any()


def edit(
    genome: Array,
    partner: Array,
    additions: Array,
    u: Array,
    probs: Array,
    alternatives: Array | None,
    merges: Array | None,
) -> tuple[Array, Array]:
    """Returns a child by one of the operators that apply, and that operator's index.

    `additions` holds two components for "add", of which the second may be -1, and `u`
    holds 3 + 2 * len(genome) uniform numbers.
    """
    n, never = length(genome), (genome, jnp.array(False))
    children, applies = zip(
        (_crossover(genome, partner, u[1], u[3:]), n + length(partner) > 0),
        (_swap(genome, u[1:]), n > 1),
        (without(genome, below(n, u[1])), n > 0),
        (
            _insert(_insert(genome, additions[0], u[1]), additions[1], u[2]),
            n < len(genome),
        ),
        never if alternatives is None else _rephrase(genome, alternatives, u[1]),
        never if merges is None else _merge(genome, merges, u[1]),
        strict=True,
    )
    weights = probs * jnp.stack(applies)
    operator = draw(weights, u[0])
    return jnp.where(weights.any(), jnp.stack(children)[operator], genome), operator


edit_all = jax.vmap(edit, (0, 0, 0, 0, None, None, None))
