"""Quantile regression by stochastic gradient descent."""

from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.typing import ArrayLike

from jaxopt_suite._core import Progress, checks
from jaxopt_suite._kernels import vary_like
from jaxopt_suite._numerics import all_finite, apply_gradients
from jaxopt_suite.conformal._data import labeled

Model = TypeVar("Model")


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
    X, y = labeled(X, y, 1)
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
    return _fit(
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


@eqx.filter_jit
def _fit(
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
    optimizer = optimizer or optax.adam(optax.cosine_decay_schedule(0.01, num_steps))
    order = jax.random.permutation(key, len(y))
    order = jnp.concatenate([order, order[:batch_size]])
    shuffled = X[order], y[order]
    bar = Progress("fit_quantiles", num_steps) if progress else None

    def loss(params: Any, X: Array, y: Array) -> Array:
        predicted = jax.vmap(eqx.combine(params, rest))(X).reshape(batch_size, -1)
        if predicted.shape[1] != len(levels):
            raise ValueError(
                f"model must give {len(levels)} outputs, one for each level, got "
                f"{predicted.shape[1]}."
            )
        return pinball_loss(predicted, y[:, None], levels).mean(0).sum()

    def step(count: Array, carry: tuple[Any, ...]) -> tuple[Any, ...]:
        params, state, mean, start, _ = carry
        batch = (lax.dynamic_slice_in_dim(x, start, batch_size) for x in shuffled)
        value, grads = jax.value_and_grad(loss)(params, *batch)
        params, state = apply_gradients(optimizer, params, state, grads)
        if radius is not None:
            params = optax.projections.projection_l2_ball(params, radius)
        if average:
            share = (1 / jnp.maximum(count + 1 - num_steps // 2, 1)).astype(y.dtype)
            mean = jax.tree.map(lambda m, x: m + share * (x - m), mean, params)
        if bar:
            bar.update(count + 1, value)
        return params, state, mean, (start + batch_size) % len(y), value

    carry = params, optimizer.init(params), params, jnp.int32(0), jnp.zeros((), y.dtype)
    carry = vary_like(carry, carry, shuffled, levels, radius)
    last, _, mean, _, value = lax.fori_loop(0, num_steps, step, carry)
    if bar:
        bar.close(jnp.asarray(num_steps), value)
    finite = all_finite(X, y)
    params = jax.tree.map(
        lambda x: jnp.where(finite, x, jnp.nan), mean if average else last
    )
    return eqx.combine(params, rest)
