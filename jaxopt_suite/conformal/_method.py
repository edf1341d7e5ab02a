"""Split conformal regression, on quantiles that are fitted by stochastic descent.

Yao, He and Gastpar, "Non-Asymptotic Analysis of Efficiency in Conformalized
Regression", arXiv 2510.07093.

On the first part of the data, `fit_quantiles` fits lo and hi to the levels alpha / 2
and 1 - alpha / 2, or both to the median, by the pinball loss. On the other m rows,

    s_i = max(lo(x_i) - y_i, y_i - hi(x_i)),
    q = the ceil((1 - alpha) (m + 1))-th smallest s_i,

and the interval is [lo(x) - q, hi(x) + q]. That is `calibrate`. The paper's bound on
its length is in `_efficiency`.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from jax.typing import ArrayLike

from jaxopt_suite._core import checks, filter_jit, jit
from jaxopt_suite._numerics import all_finite, descend, safe_norm

_SPREAD_QUANTILE = 0.8  # of the labels' distances from their median

_LOST = 3e-3  # the most of a column's range that rounding may move an entry
_NOISE = 1e-13  # a column that varies by less is a constant
_RATE = 0.01  # Adam's first, for standardized data

_NOT_JAX = (
    "model must be a JAX function of one row, got {}. For any other model, use "
    "calibrate_predictions(model.predict(X), y, alpha=alpha)."
)

Model = TypeVar("Model")


class ConformalRegressor(eqx.Module):
    """A model with calibrated intervals, from `fit_conformal` or `calibrate`.

    Attributes:
        model: Maps one row to its median, or to its lower and upper quantile.
        margin: What calibration adds at each end. It is negative where the model's own
            intervals were too long, and infinite after too few calibration points.
    """

    model: Callable[[Array], Any]
    margin: Array
    _row_shape: tuple[int, ...] = eqx.field(static=True)
    _columns: tuple[Any, ...] | None = eqx.field(static=True, default=None)

    def interval(self, x: ArrayLike) -> tuple[Array, Array]:
        """Returns `(lower, upper)` for one row, or for rows along leading axes.

        Where the two ends would cross, both are their midpoint. After a fit on a data
        frame, a frame with other columns, or with them in another order, is refused.
        """
        check_columns("x", x, self._columns)
        x = checks.shaped("x", x, ..., *self._row_shape)
        batch = x.shape[: x.ndim - len(self._row_shape)]
        rows = jnp.asarray(x, self.margin.dtype).reshape(
            math.prod(batch), *self._row_shape
        )
        low, high = (end.reshape(batch) for end in _ends(self.model, rows))
        return widened(low, high, self.margin)

    def evaluate(self, X: ArrayLike, y: ArrayLike) -> tuple[Array, Array]:
        """Returns the fraction of labels that are covered, and the mean length."""
        check_columns("X", X, self._columns)
        X, y = _labeled(X, y, 1, learns=False)
        lower, upper = self.interval(X)
        checks.shape("y", y, *lower.shape, because="to match X")
        covered, length = coverage_and_length(lower, upper, y)
        return jnp.where(all_finite(X), covered, jnp.nan), length


def column_names(X: Any) -> tuple[Any, ...] | None:
    """Returns those of a data frame, and None for anything else."""
    return tuple(X.columns) if hasattr(X, "columns") else None


def check_columns(name: str, x: Any, known: tuple[Any, ...] | None) -> None:
    """Refuses a frame, or a frame's row, whose columns are not the known ones."""
    is_row = hasattr(x, "to_frame") and hasattr(x, "index")
    given = tuple(x.index) if is_row else column_names(x)
    if known is None or given is None or given == known:
        return
    missing = [column for column in known if column not in given]
    unseen = [column for column in given if column not in known]
    fault = f"{unseen[:5]} unseen and {missing[:5]} missing"
    raise ValueError(
        f"{name} must have the columns of the fit, which begin {list(known[:5])}, got "
        f"{fault if missing or unseen else 'them in another order'}."
    )


def widened(low: Any, high: Any, margin: Any) -> tuple[Array, Array]:
    """Returns the interval, in NumPy if all came in it."""
    xp: Any = np if isinstance(margin, np.ndarray) else jnp
    middle = low / 2 + high / 2
    return xp.minimum(low - margin, middle), xp.maximum(high + margin, middle)


def coverage_and_length(lower: Any, upper: Any, y: Any) -> tuple[Array, Array]:
    """Returns the fraction that is covered, NaN for bad data, and the mean length."""
    length = jnp.asarray(upper - lower).mean()
    covered = jnp.mean((lower <= y) & (y <= upper), dtype=length.dtype)
    return jnp.where(all_finite(y) & ~jnp.isnan(length), covered, jnp.nan), length


def calibrated_margin(low: Any, high: Any, y: Any, alpha: ArrayLike) -> Array:
    """Returns `conformal_quantile` of `max(low - y, y - high)`; NaN for a bad label."""
    scores = jnp.maximum(low - y, y - high).astype(checks.float_dtype(y))
    margin = conformal_quantile(scores, alpha)
    # A label that ties with the margin must not fall outside by the rounding of an end.
    rounding = jnp.finfo(y.dtype).eps * abs(y) + jnp.finfo(scores.dtype).eps * abs(
        scores
    )
    rounding = jnp.where(scores == margin, rounding, 0).max(initial=0)
    margin += lax.stop_gradient(jnp.where(rounding < jnp.inf, rounding, 0))
    return jnp.where(all_finite(y), margin, jnp.nan)


def calibrate(
    model: Callable[[Array], Any], X: ArrayLike, y: ArrayLike, *, alpha: ArrayLike
) -> ConformalRegressor:
    """Widens a trained model's predictions until they cover a fraction `1 - alpha`.

    The margin is `conformal_quantile` of `max(lower - y, y - upper)`. Two outputs make
    this conformalized quantile regression (Romano, Patterson and Candès), and one
    output conformalized median regression. Coverage holds on average over rows that are
    exchangeable with these, and not for each x.

    Args:
        model: Any JAX function from one row to a point prediction, or to a lower and an
            upper quantile. For any other model, see `calibrate_predictions`.
        X: Rows that the model was not trained on.
        y: Their labels. A NaN or an infinity in either is an error or, under `jit`,
            makes the intervals NaN.
        alpha: The allowed fraction of misses. Fewer than `1 / alpha - 1` rows give
            infinite intervals.

    Examples:
        >>> from jaxopt_suite import conformal
        >>> X, y = [1, 2, 3], [2, 5, 4]
        >>> found = conformal.calibrate(lambda x: 2 * x, X, y, alpha=0.5)
        >>> [round(float(end), 3) for end in found.interval(10)]
        [19.0, 21.0]
    """
    if hasattr(model, "predict") and not callable(model):
        raise TypeError(_NOT_JAX.format(type(model).__name__))
    checks.function("model", model)
    columns, (X, y) = column_names(X), _labeled(X, y)
    try:
        low, high = _ends(model, X)
    except jax.errors.JAXTypeError as error:
        raise TypeError(_NOT_JAX.format("one that JAX cannot trace")) from error
    margin = jnp.where(all_finite(X), calibrated_margin(low, high, y, alpha), jnp.nan)
    return ConformalRegressor(model, margin, X.shape[1:], columns)


def conformal_quantile(
    scores: ArrayLike, alpha: ArrayLike, *, mask: ArrayLike | None = None
) -> Array:
    """Returns the k-th smallest of m scores, with `k = ceil((1 - alpha) * (m + 1))`.

    A new score that is exchangeable with these is at most that large with probability
    `k / (m + 1)` or more, which is at least `1 - alpha`. With too few scores, k exceeds
    m and the result is infinite. A NaN among the scores gives NaN.

    Args:
        scores: Of shape `(m,)`.
        alpha: The allowed fraction of misses, between 0 and 1.
        mask: True for the scores that count.

    Examples:
        >>> from jaxopt_suite import conformal
        >>> [float(conformal.conformal_quantile([3, 1, 2], x)) for x in (0.5, 0.2)]
        [2.0, inf]
    """
    (scores,) = checks.floats(scores=scores)
    checks.shape("scores", scores, "m")
    if mask is None:
        mask = jnp.ones(len(scores), bool)
    mask = checks.boolean_array("mask", mask)
    checks.shape("mask", mask, len(scores), because="to match scores")
    alpha = checks.scalar("alpha", alpha, 0, 1, "()")
    return _quantile(scores, alpha, mask)


@jit
def _quantile(scores: Array, alpha: Array, mask: Array) -> Array:
    scores, count = jnp.where(mask, scores, jnp.inf), mask.sum()
    ranked = jnp.sort(jnp.pad(scores, (0, 1), constant_values=jnp.inf))
    found = ranked[jnp.maximum(count - allowed_misses(alpha, count + 1), 0)]
    valid = (alpha > 0) & (alpha < 1) & ~jnp.isnan(scores).any()
    return jnp.where(valid, found, jnp.nan)


def allowed_misses(alpha: ArrayLike, count: ArrayLike) -> Array:
    """`floor(alpha * count)`, where rounding does not lower a whole product."""
    alpha = jnp.asarray(alpha, checks.float_dtype(jnp.asarray(alpha)))
    nudge = 1 + 2 * jnp.finfo(alpha.dtype).eps
    return jnp.floor(alpha * count * nudge).astype(jnp.int32)


def _ends(model: Callable[[Array], Any], rows: Array) -> tuple[Array, Array]:
    """Returns the model's lower and upper prediction for each row."""
    outputs = jax.vmap(lambda x: jnp.asarray(model(x)).ravel())(rows)
    if outputs.shape[1] not in (1, 2):
        raise ValueError(
            "model must give a row's median, or its lower and upper quantile, got "
            f"{outputs.shape[1]} numbers."
        )
    return outputs[:, 0], outputs[:, -1]


class _Linear(eqx.Module):
    weight: Array
    bias: Array

    def __call__(self, x: Array) -> Array:
        return (self.weight * x.ravel()).sum(1) + self.bias


class _Units(eqx.Module):
    center: Array
    spread: Array

    def remove(self, x: Array) -> Array:
        return (x - self.center) / self.spread


class _InUnits(eqx.Module):
    """A model of standardized data, called in the data's own units."""

    model: Any
    x_units: _Units
    y_units: _Units

    def __call__(self, x: Array) -> Array:
        predicted = self.model(self.x_units.remove(x))
        return self.y_units.center + self.y_units.spread * predicted


def _feature_units(X: Array) -> _Units:
    """One mean and deviation for each column of a table; one for all of an image."""
    columns = X if X.ndim == 2 else X.ravel()
    shifted = columns - columns[0]  # so that a constant column is exactly 0
    spread = safe_norm(shifted - shifted.mean(0), 0) / len(columns) ** 0.5
    return _Units(columns[0] + shifted.mean(0), jnp.where(spread == 0, 1, spread))


def _label_units(y: Array) -> _Units:
    """A centre and a spread that a few wild labels do not move."""
    center = jnp.median(y)
    distances = abs(y - center)
    usual = jnp.quantile(distances, _SPREAD_QUANTILE)
    spread = jnp.where(usual > 0, usual, distances.mean())
    return _Units(center, jnp.where(spread == 0, 1, spread))


def fit_conformal(
    X: ArrayLike,
    y: ArrayLike,
    *,
    alpha: ArrayLike,
    key: Array,
    method: str = "cqr",
    model: Any = None,
    train_size: int | None = None,
    optimizer: optax.GradientTransformation | None = None,
    num_steps: int = 20_000,
    batch_size: int = 32,
    progress: bool = False,
) -> ConformalRegressor:
    """Fits intervals that hold a new label with probability at least `1 - alpha`.

    It splits the rows at random, standardizes by the first part, trains on it with
    `fit_quantiles`, and runs `calibrate` on the second ("Non-Asymptotic Analysis of
    Efficiency in Conformalized Regression", Yao, He and Gastpar).

    Args:
        X: The rows, along the first axis, in any units. A data frame may have boolean
            and nullable columns, and their names are remembered.
        y: The labels, of shape `(n,)`. A NaN or an infinity in either is an error or,
            under `jit`, makes the intervals NaN.
        alpha: The allowed fraction of misses. Fewer than `1 / alpha - 1` calibration
            rows give infinite intervals.
        key: For the split and the batches.
        method: "cqr" fits two quantiles, so that the length follows x. "cmr" fits the
            median, and gives all intervals one length.
        model: An untrained Equinox model from one row to two numbers ("cqr") or one
            ("cmr"). By default it is linear.
        train_size: The rows to train on: half by default. See `recommend_split`.
        optimizer: By default Adam, with a rate that decays from 0.01 to 0.
        num_steps: The number of batches.
        batch_size: Rows in a batch.
        progress: Whether to show a bar.

    Examples:
        >>> import jax, numpy as np
        >>> from jaxopt_suite import conformal
        >>> x, noise = np.random.default_rng(0).uniform(-1, 1, (2, 4000))
        >>> y, key = 3 * x + noise, jax.random.key(0)
        >>> found = conformal.fit_conformal(x, y, alpha=0.1, key=key)
        >>> print("{:.1f} {:.1f}".format(*found.interval(0.0)))
        -0.9 0.9
    """
    columns, (X, y) = column_names(X), _labeled(X, y, 2)
    checks.choice("method", method, ("cqr", "cmr"))
    if model is not None:
        checks.instance("model", model, eqx.Module, "an Equinox model")
    train_size = checks.count(
        "train_size", len(y) // 2 if train_size is None else train_size, 1
    )
    if train_size >= len(y):
        raise ValueError(
            f"train_size must leave some of the {len(y)} rows, got {train_size}."
        )
    fitted = _fit(
        X,
        y,
        checks.scalar("alpha", alpha, 0, 1, "()"),
        checks.key(key),
        method,
        model,
        train_size,
        optimizer=optimizer,
        num_steps=checks.count("num_steps", num_steps, 1),
        batch_size=checks.count("batch_size", batch_size, 1),
        progress=checks.flag("progress", progress),
    )
    return dataclasses.replace(fitted, _columns=columns)


@filter_jit
def _fit(
    X: Array,
    y: Array,
    alpha: Array,
    key: Array,
    method: str,
    model: Any,
    size: int,
    **training: Any,
) -> ConformalRegressor:
    split_key, train_key = jax.random.split(key)
    train, rest = jnp.split(jax.random.permutation(split_key, len(y)), [size])
    x_units, y_units = _feature_units(X[train]), _label_units(y[train])
    rows, labels = x_units.remove(X[train]), y_units.remove(y[train])
    levels = jnp.array(
        [alpha / 2, 1 - alpha / 2] if method == "cqr" else [0.5], y.dtype
    )
    if model is None:
        weight = jnp.zeros((len(levels), math.prod(X.shape[1:])), y.dtype)
        model = _Linear(weight, jnp.zeros_like(levels))
    model = fit_quantiles(model, rows, labels, levels, key=train_key, **training)
    return calibrate(_InUnits(model, x_units, y_units), X[rest], y[rest], alpha=alpha)


def pinball_loss(prediction: ArrayLike, y: ArrayLike, level: ArrayLike) -> Array:
    """Returns `max(level * e, (level - 1) * e)` with `e = y - prediction`, entrywise.

    Its mean is least where the prediction is y's quantile at that level.

    Args:
        prediction: Predicted quantiles.
        y: Labels.
        level: Between 0 and 1; an entry outside gives NaN. All three broadcast.

    Examples:
        >>> from jaxopt_suite import conformal
        >>> conformal.pinball_loss([0, 2], 1, 0.75).tolist()
        [0.75, 0.25]
    """
    checks.in_range("level", level, 0, 1, "[]")
    named = {"prediction": prediction, "y": y, "level": level}
    arrays = {name: checks.real_array(name, x) for name, x in named.items()}
    checks.broadcast_batch(**{name: x.shape for name, x in arrays.items()})
    dtype = checks.float_dtype(arrays["prediction"], arrays["y"])
    prediction, y, level = (jnp.asarray(x, dtype) for x in arrays.values())
    error = y - prediction
    slope = jnp.where(error < 0, level - 1, level)
    return jnp.where((level >= 0) & (level <= 1), slope, jnp.nan) * error


def fit_quantiles(
    model: Model,
    X: ArrayLike,
    y: ArrayLike,
    levels: ArrayLike,
    *,
    key: Array,
    optimizer: optax.GradientTransformation | None = None,
    num_steps: int = 20_000,
    batch_size: int = 32,
    average: bool = True,
    radius: ArrayLike | None = None,
    progress: bool = False,
) -> Model:
    """Trains a model to predict quantiles of y, by descent on the pinball loss.

    The rows are shuffled once and taken in turn. So `num_steps=len(y)` with
    `batch_size=1`, `average=False`, `optax.sgd` and a `radius` is the single pass of
    projected SGD that "Non-Asymptotic Analysis of Efficiency in Conformalized
    Regression" (Yao, He and Gastpar) analyses.

    Args:
        model: An Equinox model that maps one row to one number for each level.
        X: The rows, along the first axis. The default optimizer suits standardized
            ones.
        y: The labels, of shape `(n,)`. A NaN or an infinity in either is an error or,
            under `jit`, makes every weight NaN.
        levels: The quantiles' levels, such as `[0.05, 0.95]`, or 0.5 for the median.
        key: For the shuffle.
        optimizer: By default Adam, with a rate that decays from 0.01 to 0.
        num_steps: The number of batches.
        batch_size: Rows in a batch, or all if they are fewer.
        average: Whether to return the mean of the weights over the second half of the
            steps, and not the last ones.
        radius: If given, the weights are projected on this ball after each step.
        progress: Whether to show a bar.

    Examples:
        >>> import equinox as eqx, jax, numpy as np
        >>> from jaxopt_suite import conformal
        >>> key, y = jax.random.key(0), np.linspace(0, 1, 101)
        >>> model, X = eqx.nn.Linear(1, 2, key=key), np.zeros((101, 1))
        >>> model = conformal.fit_quantiles(model, X, y, [0.1, 0.9], key=key)
        >>> print(np.round(model.bias, 1))
        [0.1 0.9]
    """
    checks.function("model", model)
    X, y = _labeled(X, y, 1)
    for level in jax.tree.leaves(levels):
        checks.in_range("levels", level, 0, 1, "()")
    wanted = jnp.atleast_1d(jnp.asarray(checks.real_array("levels", levels), y.dtype))
    checks.shape("levels", wanted, "k")
    if not any(map(eqx.is_inexact_array, jax.tree.leaves(model))):
        raise TypeError(
            f"model must be a module with float weights, got {model!r:.40}."
        )
    if optimizer is not None:
        checks.optimizer("optimizer", optimizer)
    if radius is not None:
        radius = jnp.asarray(checks.scalar("radius", radius, ends="()"), y.dtype)
    return _fit_quantiles(
        *checks.parameters("model", model, y.dtype),
        (X, y, wanted),
        checks.key(key),
        optimizer,
        radius,
        num_steps=checks.count("num_steps", num_steps, 1),
        batch_size=min(checks.count("batch_size", batch_size, 1), len(y)),
        average=checks.flag("average", average),
        progress=checks.flag("progress", progress),
    )


@filter_jit
def _fit_quantiles(
    params: Any,
    rest: Any,
    data: tuple[Array, Array, Array],
    key: Array,
    optimizer: optax.GradientTransformation | None,
    radius: Array | None,
    *,
    num_steps: int,
    batch_size: int,
    average: bool,
    progress: bool,
) -> Any:
    X, y, levels = data
    optimizer = optimizer or optax.adam(optax.cosine_decay_schedule(_RATE, num_steps))
    order = jax.random.permutation(key, len(y))
    order = jnp.concatenate([order, order[:batch_size]])
    shuffled = X[order], y[order]

    def loss(params: Any, start: Array) -> Array:
        X, y = (lax.dynamic_slice_in_dim(x, start, batch_size) for x in shuffled)
        predicted = jax.vmap(eqx.combine(params, rest))(X).reshape(batch_size, -1)
        if predicted.shape[1] != len(levels):
            raise ValueError(
                f"model must give {len(levels)} outputs, one for each level, got "
                f"{predicted.shape[1]}."
            )
        return pinball_loss(predicted, y[:, None], levels).mean(0).sum()

    found = descend(
        loss,
        _projected_and_averaged(optimizer, radius, num_steps // 2),
        params,
        (np.arange(num_steps) * batch_size % len(y)).astype(np.int32),
        progress="fit_quantiles" if progress else None,
    )
    params, finite = found.state.mean if average else found.params, all_finite(X, y)
    return eqx.combine(
        jax.tree.map(lambda x: jnp.where(finite, x, jnp.nan), params), rest
    )


class _Averaged(NamedTuple):
    inner: optax.OptState
    mean: Any
    steps: Array


def _projected_and_averaged(
    optimizer: optax.GradientTransformation, radius: Array | None, burn_in: int
) -> optax.GradientTransformation:
    """Projects the weights on a ball, and keeps their mean from `burn_in` on."""

    def update(updates: Any, state: Any, params: Any = None) -> tuple[Any, _Averaged]:
        updates, inner = optimizer.update(updates, state.inner, params)
        new = optax.apply_updates(params, updates)
        if radius is not None:
            new = optax.projections.projection_l2_ball(new, radius)
            updates = optax.tree.sub(new, params)
        weight = 1 / jnp.maximum(state.steps + 1 - burn_in, 1)
        mean = jax.tree.map(
            lambda m, x: m + weight.astype(m.dtype) * (x - m), state.mean, new
        )
        return updates, _Averaged(inner, mean, state.steps + 1)

    return optax.GradientTransformation(
        lambda params: _Averaged(optimizer.init(params), params, jnp.int32(0)), update
    )


def _labeled(
    X: Any, y: Any, least: int = 0, *, learns: bool = True
) -> tuple[Array, Array]:
    """Accepts rows and their labels. Where they are concrete, all must be finite."""
    X, y = checks.real_array("X", X), checks.shaped("y", y, "n")
    if X.shape[:1] != y.shape:
        raise ValueError(
            f"X must have a row for each of y's {len(y)} labels, got shape {X.shape}."
        )
    if len(y) < least:
        raise ValueError(f"y must hold at least {least} labels, got {len(y)}.")
    check_finite(X=X, y=y)
    if learns:
        _check_digits(checks.float_dtype(X, y), X=X, y=y)
    X, y = checks.floats(X=X, y=y)
    return X, y


def _check_digits(dtype: Any, **arrays: Array) -> None:
    """Refuses a concrete column whose differences the dtype would round away."""
    for name, array in arrays.items():
        known = checks.concrete(array)
        if known is None or not known.size:
            continue
        columns = known.reshape(len(known), -1).astype(float)
        with np.errstate(over="ignore"):
            errors = abs(columns.astype(dtype) - columns).max(0)
        spreads = np.ptp(columns, 0)
        varies = spreads > _NOISE * abs(columns).max(0)
        if (lost := varies & (errors > _LOST * spreads)).any():
            at = lost.argmax()
            place = f" in column {at}" if known.ndim > 1 else ""
            raise ValueError(
                f"{name} must keep its digits in {np.dtype(dtype)}, got values near "
                f"{columns[0, at]:.3g} that span {spreads[at]:.3g}{place}. Subtract a "
                "constant, or turn on jax_enable_x64."
            )


def check_finite(**arrays: Array) -> None:
    """Refuses a concrete NaN or infinity, and names its row."""
    for name, array in arrays.items():
        known = checks.concrete(array)
        if known is not None and not np.isfinite(known).all():
            known = np.atleast_1d(known)
            first = tuple(np.argwhere(~np.isfinite(known))[0])
            raise ValueError(
                f"{name} must be finite, got {known[first]} in row {first[0]}. "
                "Dropping such rows can void the coverage, so that is left to you."
            )
