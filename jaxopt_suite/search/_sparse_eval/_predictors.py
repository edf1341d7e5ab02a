"""Predictors of a benchmark's score from a few items, their file, and Kendall's tau."""

import itertools
import os
import zipfile
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from jax.typing import ArrayLike

from jaxopt_suite._core import checks, scan
from jaxopt_suite._numerics import descend, eigh, matmul

HIDDEN = 128, 64, 32  # the paper's MLP
_DROPPED = 26  # of 256, for the paper's dropout of 0.1
_CHECKS = 40  # on the validation rows, in one training
# Tau is noisy, so it cannot veto a checkpoint that cuts the error by this factor.
_CLEARLY_BETTER = 0.8

# Weights and biases. One layer is a linear predictor, and more are a network.
Layers = tuple[tuple[Array, Array], ...]

_FORMAT = 1
_MAX_BYTES = 2**28
_PLAIN = "anchors", "uses_network", "validation_error", "num_models", "swaps"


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
            kept = (
                lax.bitcast_convert_type(words, jnp.uint8).reshape(x.shape) >= _DROPPED
            )
            x = jnp.where(kept, x * (256 / (256 - _DROPPED)), 0)
    weight, bias = layers[-1]
    out = (matmul(x, weight) + bias)[..., 0]
    return jax.nn.sigmoid(out) if len(layers) > 1 else out


def ridge(rows: Rows) -> tuple[Layers, Array]:
    """Returns the ridge fit with the least leave-one-out error, and that error."""
    center, level = rows.mean(rows.x), rows.mean(rows.y)
    x, y = rows.live[:, None] * (rows.x - center), rows.live * (rows.y - level)
    values, vectors = eigh(matmul(x.T, x))
    # The penalties are for scores of 0 and 1, and shrink with the scores' range.
    width = x.max() - x.min()
    penalties = jnp.logspace(-2, 3, 16, dtype=x.dtype) * jnp.clip(width, 1e-9, 1) ** 2
    shrink = 1 / (jnp.maximum(values, 0)[:, None] + penalties)
    rotated = matmul(x, vectors)
    weights = shrink * matmul(y, rotated)[:, None]
    leverage = matmul(rotated**2, shrink) + 1 / jnp.maximum(rows.live.sum(), 2)
    errors = rows.mean(
        ((matmul(rotated, weights) - y[:, None]) / jnp.maximum(1 - leverage, 1e-4)) ** 2
    )
    weight = matmul(vectors, weights[:, errors.argmin(), None])
    return ((weight, level - matmul(center, weight)),), errors.min()


class _Checkpoint(NamedTuple):
    layers: Layers
    error: Array
    tau: Array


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

    def check(carry: Any, counts: Array) -> tuple[Any, None]:
        layers, state, best = carry
        layers, state, *_ = descend(loss, optimizer, layers, counts, state=state)
        found = predict(layers, valid.x)
        error = valid.mean((found - valid.y) ** 2)
        new = _Checkpoint(layers, error, tau(found, valid.y, valid.live))
        better = (error <= best.error) & ~(new.tau < best.tau)
        better |= error < _CLEARLY_BETTER * best.error
        return (layers, state, optax.tree.where(better, new, best)), None

    # Steps that do not divide evenly among the checks come first.
    num_checks, state = min(_CHECKS, steps), optimizer.init(layers)
    extra, counts = jnp.split(jnp.arange(steps), [steps % num_checks])
    if len(extra):
        layers, state, *_ = descend(loss, optimizer, layers, extra)
    best = _Checkpoint(layers, jnp.array(jnp.inf, dtype), jnp.array(-1, dtype))
    (*_, best), _ = scan(check, (layers, state, best), counts.reshape(num_checks, -1))
    return best.layers, best.error


class AnchorModel(eqx.Module):
    """Estimates a benchmark's score from a few items. `sparse_eval` makes it.

    Attributes:
        anchors: The items to evaluate, as column numbers.
        uses_network: Whether the predictor is the MLP, and not a linear one.
        validation_error: The root mean squared error, by leave-one-out for ridge and on
            the validation rows otherwise. It is optimistic, as those chose the anchors.
        num_models: How many rows of the table were complete, and so were used.
        swaps: For each refinement, the item that left and the one that came; -1 for
            those that were undone, as they validated worse.
    """

    anchors: Array
    uses_network: Array
    validation_error: Array
    num_models: Array
    swaps: Array
    _linear: Layers
    _network: Layers

    def __call__(self, anchor_scores: ArrayLike, *, key: Any = None) -> Array:
        """Maps scores `(..., k)`, in the order of `anchors`, to estimates `(...)`.

        A score that is not between 0 and 1 gives NaN.
        """
        x = checks.real_array("anchor_scores", anchor_scores)
        checks.shape(
            "anchor_scores", x, ..., len(self.anchors), because="to match anchors"
        )
        return _estimate(self, jnp.asarray(x, self.validation_error.dtype))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the model to exactly this path, as a NumPy .npz file."""
        arrays: dict[str, Any] = {name: getattr(self, name) for name in _PLAIN}
        for depth, (weight, bias) in enumerate(self._linear + self._network):
            arrays |= {f"weight_{depth}": weight, f"bias_{depth}": bias}
        arrays = jax.tree.map(np.asarray, arrays | {"format": _FORMAT})
        with open(path, "wb") as file:
            np.savez(file, **arrays)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Reads what `save` wrote. Another file, or one above 256 MB, is refused."""
        try:
            with zipfile.ZipFile(path) as archive:
                if sum(entry.file_size for entry in archive.infolist()) > _MAX_BYTES:
                    raise ValueError("it is above the limit of 256 MB")
            with np.load(path) as stored:
                if stored["format"] != _FORMAT:
                    raise ValueError(
                        f"its format, {stored['format']}, needs a newer release"
                    )
                plain = [jnp.asarray(stored[name]) for name in _PLAIN]
                k = len(plain[0])
                sizes = (k, *HIDDEN, 1) if "weight_1" in stored else ()
                layers = []
                for depth, shape in enumerate([(k, 1), *itertools.pairwise(sizes)]):
                    weight, bias = stored[f"weight_{depth}"], stored[f"bias_{depth}"]
                    if (weight.shape, bias.shape) != (shape, shape[1:]):
                        raise ValueError(f"layer {depth} does not fit {k} anchors")
                    layers.append((jnp.asarray(weight), jnp.asarray(bias)))
        except (zipfile.BadZipFile, KeyError, ValueError, TypeError) as error:
            raise ValueError(f"{path} is not a whole AnchorModel: {error}.") from error
        fields = dict(zip(_PLAIN, plain, strict=True))
        return cls(**fields, _linear=tuple(layers[:1]), _network=tuple(layers[1:]))


@jax.jit
def _estimate(model: AnchorModel, x: Array) -> Array:
    found = jnp.clip(predict(model._linear, x), 0, 1)
    if model._network:
        found = jnp.where(model.uses_network, predict(model._network, x), found)
    valid = ((x >= 0) & (x <= 1)).all(-1) & ~jnp.isnan(model.validation_error)
    return jnp.where(valid, found, jnp.nan)


def tau(a: Array, b: Array, live: Array) -> Array:
    """Kendall's tau-b over the live entries, in chunks of pairs."""

    def counts(row: tuple[Array, Array, Array]) -> Array:
        a_i, b_i, live_i = row
        s, t = (
            live_i * live * ((u > x).astype(live.dtype) - (u < x))
            for u, x in ((a_i, a), (b_i, b))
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
