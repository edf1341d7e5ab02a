"""Split conformal intervals from the predictions of a model that JAX cannot trace."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxopt_suite._core import checks
from jaxopt_suite._numerics import all_finite
from jaxopt_suite.conformal._method import (
    calibrated_margin,
    check_columns,
    check_finite,
    column_names,
    coverage_and_length,
    widened,
)

Predictions = ArrayLike | tuple[ArrayLike, ArrayLike]


class ConformalIntervals(eqx.Module):
    """Turns a model's predictions into intervals. `calibrate_predictions` makes it.

    Predictions in NumPy's float64 give results in it, also with JAX's float64 off.

    Attributes:
        margin: What calibration adds at each end, as in `ConformalRegressor`.
    """

    margin: Array
    _paired: bool = eqx.field(static=True)
    _columns: tuple[Any, ...] | None = eqx.field(static=True)

    def interval(self, predictions: Predictions) -> tuple[Array, Array]:
        """Returns `(lower, upper)` for predictions of the kind that was calibrated.

        Where the two ends would cross, both are their midpoint.
        """
        check_columns("predictions", predictions, self._columns)
        array = _stacked(predictions)
        low, high = _ends(array, self._paired)
        margin = checks.concrete(self.margin)
        if _is_wide(array) and margin is not None:
            return widened(low, high, margin)
        low, high = (jnp.asarray(x, self.margin.dtype) for x in (low, high))
        return widened(low, high, self.margin)

    def evaluate(self, predictions: Predictions, y: ArrayLike) -> tuple[Array, Array]:
        """Returns the fraction of labels that are covered, and the mean length."""
        lower, upper = self.interval(predictions)
        check_finite(predictions=_stacked(predictions))
        y = checks.shaped("y", y, *lower.shape, because="to match predictions")
        check_finite(y=y)
        return coverage_and_length(lower, upper, y)


def calibrate_predictions(
    predictions: Predictions, y: ArrayLike, *, alpha: ArrayLike
) -> ConformalIntervals:
    """Does what `calibrate` does for any model, such as scikit-learn's or XGBoost's.

    Args:
        predictions: For rows that the model was not trained on. Point predictions have
            shape (n,) or (n, 1). A lower and an upper quantile are a tuple of two such
            arrays, or one of shape (n, 2).
        y: The labels, of shape (n,). A NaN or an infinity in either is an error or,
            under `jit`, makes the intervals NaN.
        alpha: The allowed fraction of misses. Fewer than `1 / alpha - 1` rows give
            infinite intervals.

    Examples:
        >>> from jaxopt_suite import conformal
        >>> found = conformal.calibrate_predictions([2, 4, 6], [2, 5, 4], alpha=0.5)
        >>> [round(float(end), 3) for end in found.interval(20)]
        [19.0, 21.0]
    """
    array, y = _stacked(predictions), checks.shaped("y", y, "n")
    if array.shape not in ((len(y),), (len(y), 1), (len(y), 2)):
        raise ValueError(
            f"predictions must have shape ({len(y)},) or ({len(y)}, 2) to match y, or "
            f"be a tuple (lower, upper), got shape {array.shape}."
        )
    check_finite(predictions=array, y=y)
    if _is_wide(array) and (known := checks.concrete(y)) is not None:
        y = known.astype(float)  # the residuals are small where the labels are not
    else:
        array, y = checks.floats(predictions=array, y=y)
    paired = array.shape[1:] == (2,)
    margin = calibrated_margin(*_ends(array, paired), y, alpha)
    margin = jnp.where(all_finite(array), margin, jnp.nan)
    return ConformalIntervals(
        margin, paired, column_names(predictions) if paired else None
    )


def _is_wide(array: Any) -> bool:
    return isinstance(array, np.ndarray) and array.dtype == np.float64


def _stacked(predictions: Any) -> Any:
    """Returns predictions as one array, with a pair along the last axis."""
    if not (isinstance(predictions, tuple) and len(predictions) == 2):
        return checks.real_array("predictions", predictions)
    low, high = (
        _ends(checks.real_array("predictions", x), False)[0] for x in predictions
    )
    checks.shape("the upper predictions", high, *low.shape, because="as the lower have")
    xp = np if _is_wide(low) and _is_wide(high) else jnp
    return xp.stack([low, high], -1)


def _ends(array: Any, paired: bool) -> tuple[Any, Any]:
    """Returns the lower and the upper prediction, of one row or of each."""
    if not paired and array.ndim < 2:
        return array, array
    if array.ndim not in (1, 2) or array.shape[-1] != 1 + paired:
        kind = "a lower and an upper quantile" if paired else "one number"
        raise ValueError(
            f"predictions must hold {kind} for each row, got shape {array.shape}."
        )
    return array[..., 0], array[..., -1]
