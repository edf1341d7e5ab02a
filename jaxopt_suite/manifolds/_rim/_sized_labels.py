"""Labels of high score, in classes whose sizes keep to their bounds."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxopt_suite._core import fori_loop, repeat, scan
from jaxopt_suite.manifolds._rim._sums import Sums

# Passes over the prices: from a cold start, and from those of the last round.
_SWEEPS, _WARM_SWEEPS = 10, 3
# The steps of diffusion in each round. Long ones move regions, and short ones nodes.
_DIFFUSIONS = np.array([32, 16, 8, 4, 2, 1], np.int32).repeat(4)


def whole_sizes(sums: Sums) -> Sums:
    """Rounds the bounds inward or, if no labels would then meet them, outward."""
    rounding = 1 + 2 * jnp.finfo(sums.lower.dtype).eps
    lower, upper = jnp.ceil(sums.lower / rounding), jnp.floor(sums.upper * rounding)
    n = len(sums.rows)
    fits = (lower <= upper).all() & (lower.sum() <= n) & (n <= upper.sum())
    lower = jnp.where(fits, lower, jnp.floor(sums.lower))
    upper = jnp.where(fits, upper, jnp.ceil(sums.upper))
    return Sums(sums.rows, jnp.clip(lower, 0, n), jnp.clip(upper, 0, n))


def sized_labels(scores: Array, sizes: Sums) -> Array:
    """Takes each node's score for k clusters, which may be in another order.

    The larger clusters get the larger bounds. Prices on the clusters bring the sizes
    near those, and a greedy pass makes sure of them.
    """
    natural = jnp.bincount(scores.argmax(1), length=scores.shape[1])
    wanted = sizes.lower + sizes.upper
    matched = jnp.argsort(natural)[jnp.argsort(jnp.argsort(wanted))]
    scores = jnp.where((wanted == wanted[0]).all(), scores, scores[:, matched])
    prices = _prices(scores, sizes, jnp.zeros_like(scores[0]), _SWEEPS)
    return _greedy(scores - prices, sizes)


def smoothed_labels(
    labels: Array, sizes: Sums, diffuse_fn: Callable[[Array], Array]
) -> Array:
    """Diffuses labels over a graph and assigns them anew. Returns each round's.

    Jacobs, Merkurjev and Esedoglu, "Auction dynamics: A volume constrained MBO scheme".
    """

    def assign(carry: tuple[Array, Array], steps: Array) -> tuple[tuple, Array]:
        labels, prices = carry
        members = jax.nn.one_hot(labels, len(prices), dtype=prices.dtype)
        scores = repeat(steps, diffuse_fn, members)
        prices = _prices(scores, sizes, prices, _WARM_SWEEPS)
        labels = _greedy(scores - prices, sizes)
        return (labels, prices), labels

    return scan(assign, (labels, jnp.zeros_like(sizes.lower)), _DIFFUSIONS)[1]


def _prices(scores: Array, sizes: Sums, start: Array, sweeps: int) -> Array:
    """Coordinate ascent on the dual of the assignment with bounded sizes."""
    k = scores.shape[1]

    def update(step: Array, prices: Array) -> Array:
        c = step % k
        gains = scores[:, c] - (scores - prices.at[c].set(jnp.inf)).max(1)
        # At `levels[s]`, the cluster is the best one of s nodes.
        gains = jnp.pad(-jnp.sort(-gains), 1, constant_values=(jnp.inf, -jnp.inf))
        levels = (gains[:-1] + gains[1:]) / 2
        low, high = (levels[x[c].astype(jnp.int32)] for x in (sizes.upper, sizes.lower))
        return prices.at[c].set(
            jnp.nan_to_num(jnp.clip(0, low, high), posinf=0, neginf=0)
        )

    return fori_loop(0, sweeps * k, update, start)


def _greedy(scores: Array, sizes: Sums) -> Array:
    """Gives each node its best cluster that the sizes still allow, the surest first."""
    n, k = scores.shape
    best = lax.top_k(scores, 2)[0]
    order = jnp.argsort(best[:, 1] - best[:, 0])

    def place(counts: Array, row: Array) -> tuple[Array, Array]:
        lacking = jnp.maximum(sizes.lower - counts, 0)
        spare = n - counts.sum() > lacking.sum()
        allowed = (counts < sizes.upper) & (spare | (lacking > 0))
        label = jnp.where(allowed, row, -jnp.inf).argmax().astype(jnp.int32)
        return counts.at[label].add(1), label

    _, labels = scan(place, jnp.zeros(k, scores.dtype), scores[order])
    return jnp.zeros_like(labels).at[order].set(labels)
