"""Predictors of a benchmark's score from a few of its items."""

import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.typing import ArrayLike

from jaxopt_suite._core import checks
from jaxopt_suite._kernels import vary_like
from jaxopt_suite._numerics import eigh, matmul

HIDDEN = 128, 64, 32
_CHECKS = 40

# Weights and biases. One layer is a linear predictor, and more are a network.
Layers = tuple[tuple[Array, Array], ...]


class Rows(NamedTuple):
    """Some models' scores on items, their targets, and 1 for each that counts."""

    x: Array
    y: Array
    live: Array

    def at(self, items: Array) -> "Rows":
        return self._replace(x=self.x[:, items])

    def mean(self, values: Array) -> Array:
        return matmul(self.live, values) / jnp.maximum(self.live.sum(), 1)

    def errors(self, layers: Layers) -> Array:
        return predict(layers, self.x) - self.y


def predict(layers: Layers, x: Array, key: Array | None = None) -> Array:
    """Maps anchor scores `(..., k)` to estimates. A key turns dropout on."""
    for depth, (weight, bias) in enumerate(layers[:-1]):
        x = jax.nn.gelu(matmul(x, weight) + bias)
        if (
            key is not None
        ):  # a random word serves four units, as drawing costs the most
            words = jax.random.bits(
                jax.random.fold_in(key, depth), (x.size // 4,), jnp.uint32
            )
            kept = lax.bitcast_convert_type(words, jnp.uint8).reshape(x.shape) >= 26
            x = jnp.where(kept, x * (256 / 230), 0)
    out = (matmul(x, layers[-1][0]) + layers[-1][1])[..., 0]
    return jax.nn.sigmoid(out) if len(layers) > 1 else out


def ridge(rows: Rows) -> tuple[Layers, Array]:
    """Returns the ridge fit with the least leave-one-out error, and that error."""
    centre, level = rows.mean(rows.x), rows.mean(rows.y)
    x, y = rows.live[:, None] * (rows.x - centre), rows.live * (rows.y - level)
    values, vectors = eigh(matmul(x.T, x))
    # The penalties are for scores of 0 and 1, and shrink with the scores' range.
    reach = x.max() - x.min()
    penalties = jnp.logspace(-2, 3, 16, dtype=x.dtype) * jnp.clip(reach, 1e-9, 1) ** 2
    shrink, turned = (
        1 / (jnp.maximum(values, 0)[:, None] + penalties),
        matmul(x, vectors),
    )
    weights = shrink * matmul(y, turned)[:, None]
    leverage = matmul(turned**2, shrink) + 1 / jnp.maximum(rows.live.sum(), 2)
    errors = rows.mean(
        ((matmul(turned, weights) - y[:, None]) / jnp.maximum(1 - leverage, 1e-4)) ** 2
    )
    weight = matmul(vectors, weights[:, errors.argmin(), None])
    return ((weight, level - matmul(centre, weight)),), errors.min()


def tau(a: Array, b: Array, live: Array) -> Array:
    """Kendall's tau-b over the live entries, in chunks of pairs."""

    def counts(row: tuple[Array, Array, Array]) -> Array:
        s, t = (
            row[2] * live * ((u > x).astype(live.dtype) - (u < x))
            for u, x in zip(row, (a, b), strict=False)
        )
        return jnp.stack([s * t, s * s, t * t]).sum(1)

    both, first, second = lax.map(counts, (a, b, live), batch_size=256).sum(0)
    return both / (jnp.sqrt(first) * jnp.sqrt(second))


def kendall_tau(a: ArrayLike, b: ArrayLike) -> Array:
    """Returns Kendall's tau-b, the agreement of two rankings, from -1 to 1.

    It compares all pairs. A NaN, or a ranking that is one tie, gives NaN.

    Args:
        a: Scores, of shape `(n,)`.
        b: Other scores of the same things.

    Examples:
        >>> from jaxopt_suite import search
        >>> round(float(search.kendall_tau([1, 2, 3], [1, 3, 2])), 3)
        0.333
    """
    a, b = checks.real_array("a", a), checks.real_array("b", b)
    checks.shape("a", a, "n")
    checks.shape("b", b, len(a), because="to match a")
    return _kendall(a, b, jnp.ones(len(a), checks.float_dtype(a, b)))


@jax.jit
def _kendall(a: Array, b: Array, live: Array) -> Array:
    return jnp.where((jnp.isnan(a) | jnp.isnan(b)).any(), jnp.nan, tau(a, b, live))


def descend(
    train: Rows,
    valid: Rows,
    key: Array,
    hidden: tuple[int, ...],
    steps: int,
    rate: Array,
) -> tuple[Layers, Array]:
    """Trains by full-batch Adam, and returns the best checkpoint and its squared error.

    A checkpoint is kept if neither the error nor tau is worse on the validation rows.
    """
    dtype, sizes = train.x.dtype, (train.x.shape[1], *hidden, 1)
    *keys, dropout = jax.random.split(key, len(sizes))
    layers = tuple(
        (
            jax.random.uniform(key, shape, dtype, -1) / shape[0] ** 0.5,
            jnp.zeros(shape[1], dtype),
        )
        for key, shape in zip(keys, itertools.pairwise(sizes), strict=True)
    )
    optimizer = optax.adam(rate)

    def step(count: Array, carry: Any) -> Any:
        def loss(layers: Layers) -> Array:
            return train.mean(
                (predict(layers, train.x, jax.random.fold_in(dropout, count)) - train.y)
                ** 2
            )

        updates, state = optimizer.update(jax.grad(loss)(carry[0]), carry[1])
        return optax.apply_updates(carry[0], updates), state

    def check(index: Array, carry: Any) -> Any:
        trained = lax.fori_loop(
            index * steps // _CHECKS, (index + 1) * steps // _CHECKS, step, carry[0]
        )
        found = predict(trained[0], valid.x)
        new = (
            trained[0],
            valid.mean((found - valid.y) ** 2),
            tau(found, valid.y, valid.live),
        )
        # Tau is noisy, so it cannot hold back a checkpoint with a far smaller error.
        better = (new[1] <= carry[1][1]) & ~(new[2] < carry[1][2]) | (
            new[1] < 0.8 * carry[1][1]
        )
        return trained, optax.tree.where(better, new, carry[1])

    best = layers, jnp.array(jnp.inf, dtype), jnp.array(-1, dtype)
    start = vary_like(((layers, optimizer.init(layers)), best), train, key, rate)
    return lax.fori_loop(0, _CHECKS, check, start)[1][:2]
