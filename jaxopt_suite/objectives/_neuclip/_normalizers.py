"""The normalizers of a contrastive loss, and the two baselines that estimate them."""

import functools
import math
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxopt_suite._core import checkpoint, checks
from jaxopt_suite._numerics import matmul

LOG_FLOOR = math.log(1e-14)  # the paper's epsilon, added to every normalizer


def unit(x: Array) -> Array:
    """As `_numerics.unit`, with a reciprocal root in place of a second division."""
    peak = lax.stop_gradient(abs(x).max(-1, keepdims=True))
    x = x / jnp.where(peak == 0, 1, peak)
    return x * lax.rsqrt(jnp.where(peak == 0, 1, (x * x).sum(-1, keepdims=True)))


def checked_pairs(a: Any, b: Any, least: int = 1, d: int | str = "d") -> Array:
    """Accepts two sides' embeddings, and stacks them as `(2, batch, d)`."""
    a, b = checks.floats(a=a, b=b)
    checks.shape("a", a, "batch", d)
    checks.shape("b", b, *a.shape, because="to match a")
    if len(a) < least:
        raise ValueError(f"a must hold at least {least} embeddings, got {len(a)}.")
    return jnp.stack([a, b])


def checked_batch(
    a: Any, b: Any, temperature: Any, axis_name: Hashable, d: int | str = "d"
) -> tuple[Array, Array]:
    """Accepts a batch with negatives in it, and a temperature; NaN if not positive."""
    devices = 1 if axis_name is None else lax.axis_size(axis_name)
    pairs = checked_pairs(a, b, 2 if devices == 1 else 1, d)
    temperature = jnp.asarray(
        checks.scalar("temperature", temperature, ends="()"), pairs.dtype
    )
    return pairs, jnp.where(temperature > 0, temperature, jnp.nan)


def gathered(x: Array, axis_name: Hashable, axis: int = 1) -> Array:
    """Joins the devices' batches by a sum, which `shard_map` types as equal on all."""
    if axis_name is None:
        return x
    mine = jnp.arange(lax.axis_size(axis_name)) == lax.axis_index(axis_name)
    x = jnp.expand_dims(x, axis)
    x = lax.psum(
        jnp.where(mine.reshape(-1, *[1] * (x.ndim - axis - 1)), x, 0), axis_name
    )
    return lax.collapse(x, axis, axis + 2)


def log_mean_exp(
    pairs: Array, others: Array, counted: Array, temperature: Array
) -> Array:
    """`log mean_k exp((anchor . other_k - a . b) / temperature)`, as `(2, batch)`.

    `others` holds both sides as `pairs` does, and each anchor meets the opposite one.
    """
    logits = matmul(pairs / temperature, others[::-1].mT)
    total = jax.nn.logsumexp(jnp.where(counted, logits, -jnp.inf), 2)
    own = (pairs[0] * pairs[1]).sum(1) / temperature
    return total - own - jnp.log(counted.sum(-1).astype(total.dtype))


def in_batch(pairs: Array, temperature: Array, axis_name: Hashable) -> Array:
    """The log-normalizers of unit embeddings over the other pairs of the batch."""
    others, rows = gathered(pairs, axis_name), jnp.arange(pairs.shape[1])
    if axis_name is not None:
        rows += pairs.shape[1] * lax.axis_index(axis_name)
    return log_mean_exp(
        pairs, others, rows[:, None] != jnp.arange(others.shape[1]), temperature
    )


def floored(logs: Array) -> Array:
    """Adds the floor that keeps a log-normalizer bounded below."""
    return jnp.logaddexp(logs, LOG_FLOOR)


def dual_objective(logs: Array, alphas: Array, temperature: Array) -> Array:
    """Both sides' means of `temperature * (g exp(-alpha) + alpha - 1)`, added."""
    return temperature * (jnp.expm1(floored(logs) - alphas) + alphas).mean(1).sum()


def clip_loss(
    a: ArrayLike, b: ArrayLike, temperature: ArrayLike, *, axis_name: Hashable = None
) -> Array:
    """Returns CLIP's loss: the cross-entropy of finding each pair within the batch.

    It is the mean over both directions ("Learning Transferable Visual Models From
    Natural Language Supervision", Radford et al.).

    Args:
        a: One side's embeddings, of shape `(batch, d)`. They are normalized here.
        b: Their partners.
        temperature: Divides the cosines.
        axis_name: A mapped axis over which to gather negatives. The loss is then this
            device's share: average it, or its gradient, over the axis.

    Examples:
        >>> import numpy as np
        >>> from jaxopt_suite import objectives
        >>> round(float(objectives.clip_loss(np.eye(2), np.eye(2), 1.0)), 4)
        0.3133
    """
    return _clip(*checked_batch(a, b, temperature, axis_name), axis_name)


@functools.partial(jax.jit, static_argnums=2)
def _clip(pairs: Array, temperature: Array, axis_name: Hashable) -> Array:
    size = pairs.shape[1] * (1 if axis_name is None else lax.axis_size(axis_name))
    return jax.nn.softplus(
        in_batch(unit(pairs), temperature, axis_name) + math.log(size - 1)
    ).mean()


def exact_log_normalizers(a: ArrayLike, b: ArrayLike, temperature: ArrayLike) -> Array:
    """Returns each anchor's term of the global contrastive loss, as `(2, n)`.

    For `a[i]` it is `log(1e-14 + mean_j exp((a_i . b_j - a_i . b_i) / temperature))`
    over all j but i. It works in chunks, and keeps no n x n array.

    Args:
        a: One side's embeddings of the whole data set, of shape `(n, d)`.
        b: Their partners. Both are normalized here.
        temperature: Divides the cosines.

    Examples:
        >>> import numpy as np
        >>> from jaxopt_suite import objectives
        >>> a = np.eye(2)
        >>> objectives.exact_log_normalizers(a, a, 0.5).round(3).tolist()
        [[-2.0, -2.0], [-2.0, -2.0]]
    """
    return _exact(*checked_batch(a, b, temperature, None))


@jax.jit
def _exact(pairs: Array, temperature: Array) -> Array:
    pairs, rows = unit(pairs), jnp.arange(pairs.shape[1])

    def one(row: Array) -> Array:
        return log_mean_exp(pairs[:, row, None], pairs, rows != row, temperature)[:, 0]

    return floored(lax.map(checkpoint(one), rows, batch_size=256).T)


def sogclr_loss(
    averages: ArrayLike,
    indices: ArrayLike,
    a: ArrayLike,
    b: ArrayLike,
    temperature: ArrayLike,
    *,
    gamma: ArrayLike = 0.8,
    axis_name: Hashable = None,
) -> tuple[Array, Array]:
    """Returns the global contrastive loss by moving averages, and the new averages.

    Each pair keeps `u <- (1 - gamma) u + gamma g` of its in-batch normalizers g, and
    the loss is `neuclip_objective` at `alpha = log u` ("Provable Stochastic
    Optimization for Global Contrastive Learning", Yuan et al.).

    Args:
        averages: `log u`, of shape `(2, n)`. Start from -inf, which stands for unseen.
        indices: Each pair's place in the data set. One out of range gives a NaN loss.
        a: One side's embeddings, of shape `(batch, d)`. They are normalized here.
        b: Their partners.
        temperature: Divides the cosines.
        gamma: The weight of the new value, in (0, 1].
        axis_name: As for `clip_loss`. The averages stay equal on all devices.

    Examples:
        >>> import numpy as np
        >>> from jaxopt_suite import objectives
        >>> unseen, a = np.full((2, 3), -np.inf), np.eye(2)
        >>> objectives.sogclr_loss(unseen, [0, 2], a, a, 0.5)[1][0].round(3).tolist()
        [-2.0, -inf, -2.0]
    """
    pairs, temperature = checked_batch(a, b, temperature, axis_name)
    averages = jnp.asarray(checks.real_array("averages", averages), pairs.dtype)
    checks.shape("averages", averages, 2, "n")
    indices = checks.integer_array("indices", indices)
    checks.shape("indices", indices, pairs.shape[1], because="to match a")
    gamma = jnp.asarray(checks.scalar("gamma", gamma, 0, 1, "(]"), pairs.dtype)
    return _sogclr(averages, indices, pairs, temperature, gamma, axis_name)


@functools.partial(jax.jit, static_argnums=5)
def _sogclr(
    averages: Array,
    indices: Array,
    pairs: Array,
    temperature: Array,
    gamma: Array,
    axis_name: Hashable,
) -> tuple[Array, Array]:
    logs = in_batch(unit(pairs), temperature, axis_name)
    old, now = averages[:, indices], lax.stop_gradient(logs)
    old = jnp.where(old == -jnp.inf, now, old)
    new = lax.stop_gradient(
        jnp.logaddexp(jnp.log1p(-gamma) + old, jnp.log(gamma) + now)
    )
    new = jnp.where((indices >= 0) & (indices < averages.shape[1]), new, jnp.nan)
    rows, values = gathered(indices, axis_name, 0), gathered(new, axis_name)
    kept = jnp.where(jnp.isfinite(values), values, averages[:, rows])
    averages = averages.at[:, rows].set(kept, mode="drop")
    return dual_objective(logs, floored(new), temperature), averages
