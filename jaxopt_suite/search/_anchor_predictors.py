"""Predictors of a benchmark's score from a few of its items."""

import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from jaxopt_suite._kernels import vary_like
from jaxopt_suite._numerics import apply_gradients, eigh, matmul
from jaxopt_suite.search._kendall import tau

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
        if key is not None:
            # A random word serves four units, as drawing costs the most.
            words = jax.random.bits(
                jax.random.fold_in(key, depth), (x.size // 4,), jnp.uint32
            )
            kept = lax.bitcast_convert_type(words, jnp.uint8).reshape(x.shape) >= 26
            x = jnp.where(kept, x * (256 / 230), 0)
    out = (matmul(x, layers[-1][0]) + layers[-1][1])[..., 0]
    return jax.nn.sigmoid(out) if len(layers) > 1 else out


def ridge(rows: Rows) -> tuple[Layers, Array]:
    """Returns the ridge fit with the least leave-one-out error, and that error."""
    center, level = rows.mean(rows.x), rows.mean(rows.y)
    x, y = rows.live[:, None] * (rows.x - center), rows.live * (rows.y - level)
    values, vectors = eigh(matmul(x.T, x))
    # The penalties are for scores of 0 and 1, and shrink with the scores' range.
    reach = x.max() - x.min()
    penalties = jnp.logspace(-2, 3, 16, dtype=x.dtype) * jnp.clip(reach, 1e-9, 1) ** 2
    shrink = 1 / (jnp.maximum(values, 0)[:, None] + penalties)
    turned = matmul(x, vectors)
    weights = shrink * matmul(y, turned)[:, None]
    leverage = matmul(turned**2, shrink) + 1 / jnp.maximum(rows.live.sum(), 2)
    errors = rows.mean(
        ((matmul(turned, weights) - y[:, None]) / jnp.maximum(1 - leverage, 1e-4)) ** 2
    )
    weight = matmul(vectors, weights[:, errors.argmin(), None])
    return ((weight, level - matmul(center, weight)),), errors.min()


def train_layers(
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

    def loss(layers: Layers, count: Array) -> Array:
        predicted = predict(layers, train.x, jax.random.fold_in(dropout, count))
        return train.mean((predicted - train.y) ** 2)

    def step(count: Array, carry: Any) -> Any:
        layers, state = carry
        return apply_gradients(optimizer, layers, state, jax.grad(loss)(layers, count))

    def check(index: Array, carry: Any) -> Any:
        trained, best = carry
        first, last = index * steps // _CHECKS, (index + 1) * steps // _CHECKS
        layers, state = lax.fori_loop(first, last, step, trained)
        found = predict(layers, valid.x)
        error = valid.mean((found - valid.y) ** 2)
        agreement = tau(found, valid.y, valid.live)
        _, best_error, best_agreement = best
        better = (error <= best_error) & ~(agreement < best_agreement)
        # Tau is noisy, so it cannot hold back a checkpoint with a far smaller error.
        better |= error < 0.8 * best_error
        best = optax.tree.where(better, (layers, error, agreement), best)
        return (layers, state), best

    best = layers, jnp.array(jnp.inf, dtype), jnp.array(-1, dtype)
    start = vary_like(((layers, optimizer.init(layers)), best), train, key, rate)
    return lax.fori_loop(0, _CHECKS, check, start)[1][:2]
