"""SparseEval: from a table of past results to a benchmark of a few items."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.typing import ArrayLike

from jaxopt_suite._core import checks, refuse_derivative
from jaxopt_suite._numerics import matmul
from jaxopt_suite.search._anchor_choice import cluster_weights, refine, starting_anchors
from jaxopt_suite.search._anchor_model import AnchorModel
from jaxopt_suite.search._anchor_predictors import (
    HIDDEN,
    Layers,
    Rows,
    ridge,
    train_layers,
)

_LEAST_MODELS = 5


def _check_values(scores: Array, weights: Array | None) -> None:
    if (known := checks.concrete(scores)) is not None:
        finite = np.isfinite(known)
        if len(wrong := np.argwhere(finite & ((known < 0) | (known > 1)))):
            row, column = wrong[0]
            raise ValueError(
                f"scores must lie between 0 and 1, got {known[row, column]} in "
                f"row {row}, column {column}."
            )
        if (complete := finite.all(1).sum()) < _LEAST_MODELS:
            raise ValueError(
                f"scores must have {_LEAST_MODELS} complete rows, got {complete}. "
                f"Column {finite.sum(0).argmin()} lacks the most: drop or fill it."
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
    Large Language Models by Sparse Optimization"). Estimates pull towards the range of
    the table, so they underrate a model that beats all before it. The fit is not
    differentiable.

    Args:
        scores: Past models' results, `(models, items)`, between 0 and 1. A row with a
            NaN or an infinity counts as a failed run, and is left out.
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
    scores = checks.real_array("scores", scores)
    checks.shape("scores", scores, "models", "items")
    models, items = scores.shape
    if models < _LEAST_MODELS:
        raise ValueError(
            f"scores must have {_LEAST_MODELS} rows or more, got {models}."
        )
    if (k := checks.count("num_anchors", num_anchors, 1)) > items:
        raise ValueError(f"num_anchors must be at most the {items} items, got {k}.")
    if weights is not None:
        weights = checks.real_array("weights", weights)
        checks.shape("weights", weights, items, because="to match scores")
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
        (
            checks.count("proxy_steps", proxy_steps, 1),
            checks.count("num_steps", num_steps, 1),
        ),
    )


@eqx.filter_jit
def _fit(
    scores: Array,
    weights: Array,
    key: Array,
    rate: Array,
    k: int,
    start: str,
    predictor: str,
    num_refinements: int,
    steps: tuple[int, int],
) -> AnchorModel:
    scores, weights, rate = refuse_derivative(
        (scores, weights, rate), "sparse_eval has no derivative."
    )
    split_key, start_key, swap_key, final_key = jax.random.split(key, 4)
    scores = jax.random.permutation(split_key, scores)
    live = jnp.isfinite(scores).all(1)
    scores, shares = jnp.where(live[:, None], scores, 0), weights / weights.sum()
    every = Rows(scores, matmul(scores, shares), live.astype(scores.dtype))
    # Every fifth complete row validates.
    rank = jnp.cumsum(live)
    order = jnp.argsort(~(live & (rank % 5 == 0)))
    held = len(live) // 5
    train = jax.tree.map(
        lambda x: x[order], every._replace(live=every.live * (rank % 5 != 0))
    )
    valid = jax.tree.map(
        lambda x: x[order[:held]], every._replace(live=every.live * (rank % 5 == 0))
    )

    def pipeline(
        kind: str, rows: Rows, first: Array
    ) -> tuple[Layers, Array, Array, Array]:
        def fit(
            anchors: Array, key: Array, steps: int = steps[0]
        ) -> tuple[Layers, Array]:
            if kind == "ridge":
                return ridge(rows.at(anchors))
            if kind == "cluster_weights":
                layers = cluster_weights(rows, anchors, shares)
                return layers, valid.mean(valid.at(anchors).errors(layers) ** 2)
            hidden = HIDDEN if kind == "mlp" else ()
            return train_layers(
                rows.at(anchors), valid.at(anchors), key, hidden, steps, rate
            )

        anchors, swaps = refine(fit, rows, first, num_refinements, swap_key)
        return *fit(anchors, final_key, steps[1]), anchors, swaps

    def from_start(kind: str, rows: Rows) -> tuple[Any, Array]:
        first = starting_anchors(rows, k, start, start_key)
        return pipeline(kind, rows, first), first

    network, uses_network = (), jnp.array(predictor == "mlp")
    if predictor == "auto":
        (network, *rest), first = from_start("mlp", train)
        rival, _, anchors, _ = pipeline("ridge", train, first)
        gains = (
            valid.at(anchors).errors(rival) ** 2
            - valid.at(rest[1]).errors(network) ** 2
        )
        gain, count = valid.mean(gains), valid.live.sum()
        uses_network = (count > 1) & (
            gain > jnp.sqrt(valid.mean((gains - gain) ** 2) / (count - 1))
        )
        (linear, *others), _ = from_start("ridge", every)
        error, anchors, swaps = optax.tree.where(uses_network, rest, others)
    else:
        (linear, error, anchors, swaps), _ = from_start(
            predictor, every if predictor == "ridge" else train
        )
        if predictor == "mlp":
            network = linear
            linear = ((jnp.zeros((k, 1), error.dtype), jnp.zeros(1, error.dtype)),)
    count = live.sum(dtype=jnp.int32)
    sound = (
        ((scores >= 0) & (scores <= 1)).all()
        & (weights >= 0).all()
        & (count >= _LEAST_MODELS)
    )
    error = jnp.where(sound & jnp.isfinite(shares).all(), jnp.sqrt(error), jnp.nan)
    return AnchorModel(anchors, uses_network, error, count, swaps, linear, network)
