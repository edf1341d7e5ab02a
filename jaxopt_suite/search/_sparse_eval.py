"""SparseEval: from a table of past results to a benchmark of a few items.

"SparseEval: Efficient Evaluation of Large Language Models by Sparse Optimization",
arXiv 2602.07909.

Y holds the models' scores on the items, and y their full scores. The anchors A start
from k-means. A refinement fits a predictor f, with the errors e = f(Y[:, A]) - y, and

    drops the anchor j of the least    mean_i |d sum(e^2) / d Y_ij|,
    adds the item j of the largest     |sum_i (e_i - mean(e)) (Y_ij - 1/2)|.

Those are `importances`, and `refine` makes the swaps.
"""

import functools
import itertools
import os
import zipfile
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from jax.typing import ArrayLike

from jaxopt_suite._core import (
    checks,
    filter_jit,
    grad,
    jit,
    only_if,
    refuse_derivative,
    scan,
)
from jaxopt_suite._numerics import descend, eigh, kmeans, matmul
from jaxopt_suite.search._missing_scores import filled

_FOLD = 5  # one row in so many validates
_LEAST_MODELS = _FOLD
# An anchor has at least this fraction of the scores that the fullest item has.
_LEAST_COVERAGE = 2 / 3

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
    """Some models' scores on items, their targets, and their weights from 0 to 1."""

    x: Array
    y: Array
    live: Array

    def at(self, items: Array) -> "Rows":
        return self._replace(x=self.x[:, items])

    def mean(self, values: Array) -> Array:
        return matmul(self.live, values) / jnp.maximum(self.live.sum(), 1)

    def errors(self, layers: Layers) -> Array:
        return predict(layers, self.x) - self.y


def importances(layers: Layers, rows: Rows, anchors: Array) -> tuple[Array, Array]:
    """Each anchor's mean absolute gradient; each item's product with the errors."""
    kept = rows.at(anchors)
    slopes = grad(lambda x: ((predict(layers, x) - rows.y) ** 2).sum())(kept.x)
    errors = kept.errors(layers)
    # Without its mean, a biased error does not favour items that all models get right.
    errors = rows.live * (errors - rows.mean(errors))
    return rows.mean(abs(slopes)), abs(matmul(errors, rows.x - 0.5))


def refine(
    fit_fn: Callable[[Array, Array], tuple[Layers, Array]],
    rows: Rows,
    anchors: Array,
    eligible: Array,
    count: int,
    key: Array,
) -> tuple[Array, Array]:
    """Swaps `count` anchors. Returns the set that validates best, and its swaps.

    `fit_fn(anchors, key)` gives a fresh predictor and its validation error.
    """
    if not count:
        return anchors, jnp.zeros((0, 2), jnp.int32)

    def swap(anchors: Array, key: Array) -> tuple[Array, Any]:
        layers, error = fit_fn(anchors, key)
        own, others = importances(layers, rows, anchors)
        leaving = own.argmin()
        free = eligible.at[anchors].set(False)
        entering = jnp.where(free, others, -1).argmax().astype(jnp.int32)
        entering = jnp.where(free.any(), entering, anchors[leaving])
        pair = jnp.stack([anchors[leaving], entering])
        return anchors.at[leaving].set(entering), (anchors, error, pair)

    _, (sets, errors, swaps) = scan(swap, anchors, jax.random.split(key, count + 1))
    best = errors.argmin()
    return sets[best], jnp.where(jnp.arange(count)[:, None] < best, swaps[:-1], -1)


class AnchorModel(eqx.Module):
    """Estimates a benchmark's score from a few items. `sparse_eval` makes it.

    Attributes:
        anchors: The items to evaluate, as column numbers.
        uses_network: Whether the predictor is the MLP, and not a linear one.
        validation_error: The root mean squared error, by leave-one-out for ridge and on
            the validation rows otherwise. It is optimistic, as those chose the anchors.
        num_models: How many rows of the table had a score, and so were used.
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
        x = checks.shaped(
            "anchor_scores",
            anchor_scores,
            ...,
            len(self.anchors),
            because="to match anchors",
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


def _profiles(rows: Rows) -> Array:
    """Each item as a unit vector over the models."""
    signs = (rows.live[:, None] * (2 * rows.x - 1)).T
    return signs / jnp.maximum(jnp.linalg.norm(signs, axis=1, keepdims=True), 1e-6)


def _distances(centers: Array, points: Array) -> Array:
    """Squared, for each centre and point, less the centre's own square."""
    return (points**2).sum(1) - 2 * matmul(centers, points.T)


def starting_anchors(
    rows: Rows, eligible: Array, k: int, start: str, key: Array
) -> Array:
    """Returns k different items that are eligible."""
    drawn = jax.random.permutation(key, rows.x.shape[1]).astype(jnp.int32)
    drawn = drawn[jnp.argsort(~eligible[drawn])[:k]]
    if start == "random":
        return drawn
    points = _profiles(rows)

    def nearest(taken: Array, distances: Array) -> tuple[Array, Array]:
        item = jnp.where(taken, jnp.inf, distances).argmin().astype(jnp.int32)
        return taken.at[item].set(True), item

    distances = _distances(
        kmeans(points, k, key, num_starts=2, max_steps=30).centers, points
    )
    _, central = scan(nearest, ~eligible, distances)
    if start == "kmeans":
        return central
    both = jnp.stack([central, drawn])
    _, errors = lax.map(lambda anchors: ridge(rows.at(anchors)), both)
    return both[errors.argmin()]


def cluster_weights(rows: Rows, anchors: Array, item_weights: Array) -> Layers:
    """Weighs each anchor by the items that are nearest to it."""
    points = _profiles(rows)
    owners = _distances(points, points[anchors]).argmin(1)
    weights = jax.ops.segment_sum(item_weights, owners, len(anchors))
    return ((weights[:, None], jnp.zeros(1, weights.dtype)),)


def _check_values(scores: Array, weights: Array | None) -> None:
    if (known := checks.concrete(scores)) is not None:
        finite = np.isfinite(known)
        if len(wrong := np.argwhere(finite & ((known < 0) | (known > 1)))):
            row, column = wrong[0]
            raise ValueError(
                f"scores must lie between 0 and 1, got {known[row, column]} in "
                f"row {row}, column {column}."
            )
        if (count := finite.any(1).sum()) < _LEAST_MODELS:
            raise ValueError(
                f"scores must have {_LEAST_MODELS} rows with a score, got {count}."
            )
    known = None if weights is None else checks.concrete(weights)
    if known is not None and not (known.min() >= 0 and 0 < known.max() < np.inf):
        raise ValueError(
            "weights must be finite, not negative and not all 0, got some from "
            f"{known.min()} to {known.max()}."
        )


def sparse_eval(
    scores: ArrayLike,
    num_anchors: int,
    *,
    key: Array,
    weights: ArrayLike | None = None,
    start: str = "auto",
    predictor: str = "auto",
    num_refinements: int | None = None,
    proxy_steps: int = 300,
    num_steps: int = 2000,
    learning_rate: ArrayLike = 2e-3,
) -> AnchorModel:
    """Chooses a few items of a benchmark, and learns to estimate its score from them.

    Each refinement fits a predictor, drops the anchor that its loss depends on least,
    and adds the item that follows its errors most ("SparseEval: Efficient Evaluation of
    Large Language Models by Sparse Optimization"). Estimates shrink to the range of
    the table, so they underrate a model that beats all before it. The fit is not
    differentiable.

    Args:
        scores: Past models' results, `(models, items)`, between 0 and 1. A NaN or an
            infinity is a missing score, and is filled in from all the others.
        num_anchors: How many items to keep.
        key: For the start, the validation rows and the training.
        weights: The items' weights in the full score; equal by default.
        start: "kmeans" takes the item at the centre of each cluster, and "random" any.
            "auto" takes the set with the smaller leave-one-out error under ridge.
        predictor: "ridge", the paper's "mlp", a "linear" one trained as the MLP is, or
            "cluster_weights". "auto" takes the MLP only if it beats ridge by a standard
            error on a held-out fifth of the models.
        num_refinements: The number of swaps: 10 by default, and none for
            "cluster_weights".
        proxy_steps: Adam steps of the MLP or linear predictor before each swap.
        num_steps: Those of the final one.
        learning_rate: Adam's.

    Examples:
        >>> import jax, numpy as np
        >>> from jaxopt_suite import search
        >>> three = np.random.default_rng(0).integers(2, size=(40, 3))
        >>> scores, key = np.tile(three, 10), jax.random.key(0)
        >>> model = search.sparse_eval(scores, 3, key=key, predictor="ridge")
        >>> sorted((model.anchors % 3).tolist()), round(float(model([1, 1, 0])), 2)
        ([0, 1, 2], 0.67)
    """
    checks.same_order(scores=scores, weights=weights)
    scores = checks.shaped("scores", scores, "models", "items")
    models, items = scores.shape
    if models < _LEAST_MODELS:
        raise ValueError(
            f"scores must have {_LEAST_MODELS} rows or more, got {models}."
        )
    if (k := checks.count("num_anchors", num_anchors, 1)) > items:
        raise ValueError(f"num_anchors must be at most the {items} items, got {k}.")
    if weights is not None:
        weights = checks.shaped("weights", weights, items, because="to match scores")
    _check_values(scores, weights)
    checks.choice("start", start, ("auto", "kmeans", "random"))
    checks.choice(
        "predictor", predictor, ("auto", "ridge", "mlp", "linear", "cluster_weights")
    )
    if num_refinements is None:
        num_refinements = 0 if predictor == "cluster_weights" else 10
    dtype = checks.float_dtype(scores)
    return _fit(
        jnp.asarray(scores, dtype),
        jnp.asarray(np.ones(items) if weights is None else weights, dtype),
        checks.key(key),
        jnp.asarray(checks.scalar("learning_rate", learning_rate, ends="()"), dtype),
        k,
        start,
        predictor,
        checks.count("num_refinements", num_refinements),
        checks.count("proxy_steps", proxy_steps, 1),
        checks.count("num_steps", num_steps, 1),
    )


class _Fitted(NamedTuple):
    layers: Layers
    error: Array
    anchors: Array
    swaps: Array

    def squared_errors(self, rows: Rows) -> Array:
        return rows.at(self.anchors).errors(self.layers) ** 2


def _split(every: Rows) -> tuple[Rows, Rows]:
    """Returns the rows to train on, and those to validate on."""
    live = every.live > 0
    chosen = jnp.cumsum(live) % _FOLD == 0
    order = jnp.argsort(~(live & chosen))

    def take(rows: Array, counted: Array) -> Rows:
        return Rows(every.x[rows], every.y[rows], (every.live * counted)[rows])

    return take(order, ~chosen), take(order[: len(live) // _FOLD], chosen)


def _beats(network: _Fitted, rival: _Fitted, valid: Rows) -> Array:
    """Whether the first has the smaller squared errors, by a standard error."""
    gains = rival.squared_errors(valid) - network.squared_errors(valid)
    gain, count = valid.mean(gains), valid.live.sum()
    variance = valid.mean((gains - gain) ** 2)
    return (count > 1) & (gain > jnp.sqrt(variance / (count - 1)))


@filter_jit
def _fit(
    scores: Array,
    weights: Array,
    key: Array,
    rate: Array,
    k: int,
    start: str,
    predictor: str,
    num_refinements: int,
    proxy_steps: int,
    num_steps: int,
) -> AnchorModel:
    scores, weights, rate = refuse_derivative(
        (scores, weights, rate), "sparse_eval has no derivative."
    )
    split_key, start_key, swap_key, final_key = jax.random.split(key, 4)
    scores = jax.random.permutation(split_key, scores)
    seen, item_weights = jnp.isfinite(scores), weights / weights.sum()
    scores = jnp.where(seen, scores, 0)
    fill_fn = functools.partial(filled, scores, seen, jax.random.fold_in(split_key, 1))
    expected, drawn = only_if(~seen.all(), fill_fn, (scores, scores))
    by_model, by_item = (seen.sum(axis, dtype=scores.dtype) for axis in (1, 0))
    every = Rows(drawn, matmul(expected, item_weights), by_model / by_model.max())
    least = jnp.minimum(_LEAST_COVERAGE * by_item.max(), jnp.sort(by_item)[-k])
    eligible = by_item >= least
    train, valid = _split(every)

    def fit(kind: str, rows: Rows, steps: int, anchors: Array, key: Array) -> Any:
        if kind == "ridge":
            return ridge(rows.at(anchors))
        if kind == "cluster_weights":
            layers = cluster_weights(rows, anchors, item_weights)
            return layers, valid.mean(valid.at(anchors).errors(layers) ** 2)
        hidden = HIDDEN if kind == "mlp" else ()
        return train_layers(
            rows.at(anchors), valid.at(anchors), key, hidden, steps, rate
        )

    def refined(kind: str, rows: Rows, first: Array) -> _Fitted:
        proxy_fn = functools.partial(fit, kind, rows, proxy_steps)
        anchors, swaps = refine(
            proxy_fn, rows, first, eligible, num_refinements, swap_key
        )
        layers, error = fit(kind, rows, num_steps, anchors, final_key)
        return _Fitted(layers, error, anchors, swaps)

    rows = every if predictor == "ridge" else train
    first = starting_anchors(rows, eligible, k, start, start_key)
    found = refined("mlp" if predictor == "auto" else predictor, rows, first)
    linear, network, uses_network = found.layers, (), jnp.array(predictor == "mlp")
    if predictor == "mlp":
        dtype, network = found.error.dtype, found.layers
        linear = ((jnp.zeros((k, 1), dtype), jnp.zeros(1, dtype)),)
    if predictor == "auto":
        uses_network = _beats(found, refined("ridge", train, first), valid)
        other = refined(
            "ridge", every, starting_anchors(every, eligible, k, start, start_key)
        )
        linear, network = other.layers, found.layers
        both = (x._replace(layers=()) for x in (found, other))
        found = optax.tree.where(uses_network, *both)
    count = seen.any(1).sum(dtype=jnp.int32)
    usable = ((scores >= 0) & (scores <= 1)).all() & (count >= _LEAST_MODELS)
    usable &= (weights >= 0).all() & jnp.isfinite(item_weights).all()
    error = jnp.where(usable, jnp.sqrt(found.error), jnp.nan)
    return AnchorModel(
        found.anchors, uses_network, error, count, found.swaps, linear, network
    )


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
    root, total = jnp.sqrt(rows.live), jnp.maximum(rows.live.sum(), 2)
    x, y = root[:, None] * (rows.x - center), root * (rows.y - level)
    values, vectors = eigh(matmul(x.T, x))
    # The penalties are for scores of 0 and 1, and shrink with the scores' range.
    width = x.max() - x.min()
    penalties = jnp.logspace(-2, 3, 16, dtype=x.dtype) * jnp.clip(width, 1e-9, 1) ** 2
    shrink = 1 / (jnp.maximum(values, 0)[:, None] + penalties)
    rotated = matmul(x, vectors)
    weights = shrink * matmul(y, rotated)[:, None]
    leverage = matmul(rotated**2, shrink) + rows.live[:, None] / total
    residuals = matmul(rotated, weights) - y[:, None]
    errors = ((residuals / jnp.maximum(1 - leverage, 1e-4)) ** 2).sum(0) / total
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
        trained = descend(loss, optimizer, layers, counts, state=state)
        layers, state = trained.params, trained.state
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
        trained = descend(loss, optimizer, layers, extra)
        layers, state = trained.params, trained.state
    best = _Checkpoint(layers, jnp.array(jnp.inf, dtype), jnp.array(-1, dtype))
    (*_, best), _ = scan(check, (layers, state, best), counts.reshape(num_checks, -1))
    return best.layers, best.error


@jit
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
    a = checks.shaped("a", a, "n")
    b = checks.shaped("b", b, len(a), because="to match a")
    return _kendall(a, b, jnp.ones(len(a), checks.float_dtype(a, b)))


@jit
def _kendall(a: Array, b: Array, live: Array) -> Array:
    return jnp.where((jnp.isnan(a) | jnp.isnan(b)).any(), jnp.nan, tau(a, b, live))
