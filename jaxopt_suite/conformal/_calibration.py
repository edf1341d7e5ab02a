"""Split conformal calibration, exact for any number of points."""

import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxopt_suite._core import checks
from jaxopt_suite._numerics import all_finite
from jaxopt_suite.conformal._data import labeled


def allowed_misses(alpha: ArrayLike, count: ArrayLike) -> Array:
    """`floor(alpha * count)`, where rounding does not push a whole product down."""
    alpha = jnp.asarray(alpha, checks.float_dtype(jnp.asarray(alpha)))
    nudge = 1 + 2 * jnp.finfo(alpha.dtype).eps
    return jnp.floor(alpha * count * nudge).astype(jnp.int32)


def conformal_quantile(
    scores: ArrayLike, alpha: ArrayLike, *, mask: ArrayLike | None = None
) -> Array:
    """Returns the k-th smallest of m scores, with `k = ceil((1 - alpha) * (m + 1))`.

    A new score that is exchangeable with these is at most that large with probability
    `k / (m + 1)` or more, which is at least `1 - alpha`. With too few scores, k exceeds
    m and the result is infinite. A NaN among the scores gives NaN.

    Args:
        scores: Of shape `(m,)`.
        alpha: The allowed share of misses, between 0 and 1.
        mask: True for the scores that count.

    Examples:
        >>> from jaxopt_suite import conformal
        >>> [float(conformal.conformal_quantile([3, 1, 2], x)) for x in (0.5, 0.2)]
        [2.0, inf]
    """
    scores = checks.real_array("scores", scores)
    checks.shape("scores", scores, "m")
    if mask is None:
        mask = jnp.ones(len(scores), bool)
    mask = checks.boolean_array("mask", mask)
    checks.shape("mask", mask, len(scores), because="to match scores")
    alpha = checks.scalar("alpha", alpha, 0, 1, "()")
    return _quantile(jnp.asarray(scores, checks.float_dtype(scores)), alpha, mask)


@jax.jit
def _quantile(scores: Array, alpha: Array, mask: Array) -> Array:
    scores, count = jnp.where(mask, scores, jnp.inf), mask.sum()
    ranked = jnp.sort(jnp.pad(scores, (0, 1), constant_values=jnp.inf))
    found = ranked[jnp.maximum(count - allowed_misses(alpha, count + 1), 0)]
    valid = (alpha > 0) & (alpha < 1) & ~jnp.isnan(scores).any()
    return jnp.where(valid, found, jnp.nan)


def _ends(model: Callable[[Array], Any], rows: Array) -> tuple[Array, Array]:
    """Returns the model's lower and upper prediction for each row."""
    outputs = jax.vmap(lambda x: jnp.asarray(model(x)).ravel())(rows)
    if outputs.shape[1] not in (1, 2):
        raise ValueError(
            "model must give a row's median, or its lower and upper quantile, got "
            f"{outputs.shape[1]} numbers."
        )
    return outputs[:, 0], outputs[:, -1]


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

    def interval(self, x: ArrayLike) -> tuple[Array, Array]:
        """Returns `(lower, upper)` for one row, or for rows along leading axes.

        Where the two ends would cross, both are their midpoint.
        """
        x = checks.real_array("x", x)
        checks.shape("x", x, ..., *self._row_shape)
        batch = x.shape[: x.ndim - len(self._row_shape)]
        rows = jnp.asarray(x, self.margin.dtype).reshape(
            math.prod(batch), *self._row_shape
        )
        low, high = _ends(self.model, rows)
        middle = low / 2 + high / 2
        return (
            jnp.minimum(low - self.margin, middle).reshape(batch),
            jnp.maximum(high + self.margin, middle).reshape(batch),
        )

    def evaluate(self, X: ArrayLike, y: ArrayLike) -> tuple[Array, Array]:
        """Returns the share of labels inside their intervals, and the mean length."""
        X, y = labeled(X, y, 1)
        lower, upper = self.interval(X)
        checks.shape("y", y, *lower.shape, because="to match X")
        length = (upper - lower).mean()
        covered = ((lower <= y) & (y <= upper)).mean(dtype=length.dtype)
        valid = all_finite(X, y) & ~jnp.isnan(length)
        return jnp.where(valid, covered, jnp.nan), length


def calibrate(
    model: Callable[[Array], Any], X: ArrayLike, y: ArrayLike, *, alpha: ArrayLike
) -> ConformalRegressor:
    """Widens a trained model's predictions until they cover a share `1 - alpha`.

    The margin is `conformal_quantile` of `max(lower - y, y - upper)`. Two outputs make
    this conformalized quantile regression (Romano, Patterson and Candès), and one
    output conformalized median regression. Coverage holds on average over rows that are
    exchangeable with these, and not for each x.

    Args:
        model: Any JAX function from one row to a point prediction, or to a lower and an
            upper quantile.
        X: Rows that the model was not trained on.
        y: Their labels. A NaN or an infinity in either is an error or, under `jit`,
            makes the intervals NaN.
        alpha: The allowed share of misses. Fewer than `1 / alpha - 1` rows give
            infinite intervals.

    Examples:
        >>> from jaxopt_suite import conformal
        >>> X, y = [1, 2, 3], [2, 5, 4]
        >>> found = conformal.calibrate(lambda x: 2 * x, X, y, alpha=0.5)
        >>> [round(float(end), 3) for end in found.interval(10)]
        [19.0, 21.0]
    """
    checks.function("model", model)
    X, y = labeled(X, y)
    low, high = _ends(model, X)
    scores = jnp.maximum(low - y, y - high).astype(y.dtype)
    margin = conformal_quantile(scores, alpha)
    # A label that ties with the margin must not fall outside by the rounding of an end.
    size = jnp.where(scores == margin, abs(y) + abs(scores), 0).max(initial=0)
    margin += jax.lax.stop_gradient(
        jnp.finfo(y.dtype).eps * jnp.where(size < jnp.inf, size, 0)
    )
    return ConformalRegressor(
        model, jnp.where(all_finite(X, y), margin, jnp.nan), X.shape[1:]
    )
