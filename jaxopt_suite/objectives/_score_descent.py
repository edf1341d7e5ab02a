"""Gradient descent on a mixture's score, and the noise from which it converges."""

import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.typing import ArrayLike

from jaxopt_suite._core import Progress, Solution, Status, checks
from jaxopt_suite._kernels import vary_like
from jaxopt_suite._numerics import apply_gradients, safe_norm
from jaxopt_suite.objectives import _mixture as mixture
from jaxopt_suite.objectives._score_losses import (
    denoising_score_loss,
    implicit_score_loss,
)


class ScoreSolution(Solution):
    """What `fit_score` returns. `x` is the means at time 0, and `value` their loss.

    `residual` is the norm of the last gradient.

    Attributes:
        trajectory: The means at the start and after every `record_every` steps.
        losses: The loss of each of those.
    """

    trajectory: Array
    losses: Array


def fit_score(
    means: ArrayLike,
    target: ArrayLike,
    t: ArrayLike = 0.0,
    *,
    loss: str = "population",
    optimizer: optax.GradientTransformation | None = None,
    num_steps: int = 1000,
    record_every: int | None = None,
    quadrature: str = "auto",
    num_nodes: int | None = None,
    key: Array | None = None,
    progress: bool = False,
) -> ScoreSolution:
    """Fits the means of a `GaussianMixtureScore` at one noise time, by descent.

    As in "Convergence Dynamics of Over-Parameterized Score Matching for a Single
    Gaussian", the steps act on the shrunken means `exp(-t) * means`. The status is
    `FINISHED`, or `NON_FINITE` with the last finite record. A small loss does not mean
    that all means found the target: some may be running away.

    Args:
        means: The start, of shape `(components, d)`.
        target: The true mean `(d,)` for the population loss; else samples `(m, d)`.
        t: The noise time.
        loss: "population", "denoising" or "implicit".
        optimizer: By default `optax.sgd(0.01)`.
        num_steps: The number of steps.
        record_every: Steps between records; it must divide `num_steps`. By default
            only the two ends are recorded.
        quadrature: As for `population_score_loss`.
        num_nodes: The same.
        key: For samples or noise, which are drawn anew at each step.
        progress: Whether to show a bar.

    Examples:
        >>> from jaxopt_suite import objectives
        >>> found = objectives.fit_score([[1.0], [2.0]], [0.5], num_steps=5000).check()
        >>> print(f"{found.x.mean():.1f}")
        0.5
    """
    means = mixture.checked_means("means", means)
    target, d = checks.real_array("target", target), means.shape[1]
    checks.choice("loss", loss, ("population", "denoising", "implicit"))
    checks.shape(
        "target",
        target,
        *(d,) if loss == "population" else ("m", d),
        because=f'for loss="{loss}"',
    )
    rule = None
    if loss == "population":
        quadrature, size, key = mixture.checked_nodes(d, quadrature, num_nodes, key)
        rule = quadrature, size
    elif (quadrature, num_nodes) != ("auto", None):
        raise ValueError(
            f'quadrature and num_nodes are for loss="population", got "{loss}".'
        )
    elif (
        key is not None or loss == "denoising" or (isinstance(t, int | float) and t > 0)
    ):
        key = checks.key(key)
    if optimizer is not None:
        checks.optimizer("optimizer", optimizer)
    num_steps = checks.count("num_steps", num_steps, 1)
    stride = checks.count(
        "record_every", num_steps if record_every is None else record_every, 1
    )
    if num_steps % stride:
        raise ValueError(
            f"record_every must divide num_steps, {num_steps}, got {stride}."
        )
    t = checks.scalar("t", t, ends="()" if loss == "denoising" else "[)")
    target, t = jnp.asarray(target, means.dtype), jnp.asarray(t, means.dtype)
    progress = checks.flag("progress", progress)
    return _fit(
        means, target, t, key, loss, rule, optimizer, num_steps, stride, progress
    )


@eqx.filter_jit
def _fit(
    means: Array,
    target: Array,
    t: Array,
    key: Array | None,
    loss: str,
    rule: tuple[str, int] | None,
    optimizer: optax.GradientTransformation | None,
    num_steps: int,
    stride: int,
    progress: bool,
) -> ScoreSolution:
    optimizer = optimizer or optax.sgd(0.01)
    bar = Progress("fit_score", num_steps) if progress else None

    @jax.value_and_grad
    def objective(small: Array, count: Array) -> Array:
        fresh: Any = None if key is None else jax.random.fold_in(key, count)
        if rule is not None:
            nodes = mixture.nodes_and_weights(len(target), small.dtype, *rule, fresh)
            return mixture.population_loss(small - mixture.shrunk(target, t), *nodes)
        fn = denoising_score_loss if loss == "denoising" else implicit_score_loss
        return fn(
            lambda x, _: mixture.posterior_mean(small, x) - x, target, t, key=fresh
        )

    def step(carry: tuple[Any, ...], _: None) -> tuple[tuple[Any, ...], None]:
        small, state, count, (_, grads) = carry
        small, state = apply_gradients(optimizer, small, state, grads)
        found = objective(small, count + 1)
        if bar:
            bar.update(count + 1, found[0])
        return (small, state, count + 1, found), None

    def record(carry: tuple[Any, ...]) -> tuple[Array, Array, Array]:
        small, _, _, (value, grads) = carry
        return small * jnp.exp(t), value, safe_norm(grads)

    def stretch(carry: tuple[Any, ...], _: None) -> tuple[Any, Any]:
        carry = lax.scan(step, carry, length=stride)[0]
        return carry, record(carry)

    small = vary_like(mixture.shrunk(means, t), target, key)
    start = small, optimizer.init(small), jnp.int32(0), objective(small, jnp.int32(0))
    _, records = lax.scan(stretch, vary_like(start, small), length=num_steps // stride)
    path, losses, norms = jax.tree.map(
        lambda x, xs: jnp.concatenate([x[None], xs]), record(start), records
    )
    finite = jnp.isfinite(path).all((1, 2)) & jnp.isfinite(losses)
    last = jnp.maximum(jnp.cumprod(finite).sum(dtype=jnp.int32) - 1, 0)
    status = jnp.where(finite.all(), Status.FINISHED, Status.NON_FINITE).astype(
        jnp.int32
    )
    if bar:
        bar.close(last * stride, losses[last])
    return ScoreSolution(
        path[last], losses[last], status, last * stride, norms[last], None, path, losses
    )


def large_noise_threshold(means: ArrayLike, target_mean: ArrayLike) -> Array:
    """Returns `log(components) + log(M) + 2`, with M the start's largest distance.

    From this noise time on, gradient descent takes every mean to the target
    ("Convergence Dynamics of Over-Parameterized Score Matching for a Single Gaussian").
    It is never below 0.

    Args:
        means: The start, of shape `(components, d)`.
        target_mean: Of shape `(d,)`.

    Examples:
        >>> from jaxopt_suite import objectives
        >>> float(objectives.large_noise_threshold([[1.0]], [0.0]))
        2.0
    """
    means = mixture.checked_means("means", means)
    target = checks.real_array("target_mean", target_mean)
    checks.shape("target_mean", target, means.shape[1], because="to match means")
    distances = safe_norm(means - jnp.asarray(target, means.dtype), 1)
    found = jnp.log(jnp.maximum(len(means) * distances.max(), math.exp(-2))) + 2
    return jnp.where(jnp.isnan(distances).any(), jnp.nan, jnp.maximum(found, 0))
