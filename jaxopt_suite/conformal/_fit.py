"""From data to calibrated intervals in one call."""

import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from jaxopt_suite._core import checks
from jaxopt_suite._numerics import safe_norm
from jaxopt_suite.conformal._calibration import ConformalRegressor, calibrate
from jaxopt_suite.conformal._data import labeled
from jaxopt_suite.conformal._quantiles import fit_quantiles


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
    usual = jnp.quantile(distances, 0.8)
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
        X: The rows, along the first axis, in any units.
        y: The labels, of shape `(n,)`. A NaN or an infinity in either is an error or,
            under `jit`, makes the intervals NaN.
        alpha: The allowed share of misses. Fewer than `1 / alpha - 1` calibration rows
            give infinite intervals.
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
    X, y = labeled(X, y, 2)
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
    return _fit(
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


@eqx.filter_jit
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
