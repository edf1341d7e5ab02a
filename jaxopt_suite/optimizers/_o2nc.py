"""Derandomized online-to-non-convex conversion: momentum, clipped or restarted.

Ji and Yuan, "Derandomized Online-to-Non-convex Conversion for Stochastic Weakly Convex
Optimization", ICLR 2026, OpenReview Snfqe4lU3G.

The step d is itself learnt, by online gradient descent. At step n, with the gradient g,

    d <- clip(d - eta (gamma d + g), radius),    or 0 if the period divides n,
    x <- x + d.

That is the `step` of `derandomized_o2nc`, which `_online_descent` clips and restarts.
`solvers.o2nc_minimize` adds the paper's settings and its certificate.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from jaxopt_suite._core import checks
from jaxopt_suite._numerics import safe_norm
from jaxopt_suite.optimizers._common import (
    Mask,
    at_step,
    check_period,
    decayed_weights,
    like_gradient,
    real_leaves,
    scale_by_rate,
    zeros,
)


class ScaleByO2NCState(NamedTuple):
    """The step count, and the last update that was returned, in float32 or wider."""

    count: Array
    trace: optax.Updates


def _clip(leaves: list[Array], radius: ArrayLike) -> list[Array]:
    """Projects on a ball. Unlike optax's, its norm neither overflows nor underflows."""
    if not leaves:
        return leaves
    norm = safe_norm(jnp.stack([safe_norm(leaf) for leaf in leaves]))
    inside = norm <= radius
    factor = jnp.where(inside, 1, radius / jnp.where(inside, 1, norm))
    return [factor.astype(leaf.dtype) * leaf for leaf in leaves]


def _online_descent(
    step_fn: Callable[[Array, Array, Array], Array],
    radius: ArrayLike | None,
    restart_every: ArrayLike | None,
    keep_gradient: bool,
) -> optax.GradientTransformationExtraArgs:
    """Sets `trace = step_fn(trace, gradient, count)`, then clips and restarts it."""
    least = 1 if checks.flag("keep_gradient", keep_gradient) else 2
    if radius is not None:
        checks.scalar("radius", radius, ends="(]")
    if restart_every is not None:
        check_period("restart_every", restart_every, least)
    elif keep_gradient:
        raise ValueError("keep_gradient needs restart_every, got None.")

    def init(params: optax.Params) -> ScaleByO2NCState:
        leaves, structure = real_leaves("params", params)
        trace = structure.unflatten(map(zeros, leaves))
        return ScaleByO2NCState(jnp.zeros((), jnp.int32), trace)

    def update(
        updates: optax.Updates, state: Any, params: Any = None, **extra_args: Any
    ) -> tuple[optax.Updates, ScaleByO2NCState]:
        del params, extra_args
        grads, structure = real_leaves("updates", updates)
        count = jnp.asarray(optax.safe_increment(state.count))

        def step(trace: Array, grad: Array) -> Array:
            grad = jnp.asarray(grad, trace.dtype)
            new = step_fn(trace, grad, state.count)
            if restart_every is None:
                return new
            period = jnp.asarray(restart_every)
            fresh = step_fn(0 * trace, grad, state.count) if keep_gradient else 0 * new
            new = jnp.where(count % period == 0, fresh, new)
            return jnp.where(period >= least, new, jnp.nan)

        trace = list(map(step, structure.flatten_up_to(state.trace), grads))
        if radius is not None:
            trace = _clip(trace, radius)
        updates = structure.unflatten(map(like_gradient, trace, grads))
        return updates, ScaleByO2NCState(count, structure.unflatten(trace))

    return optax.GradientTransformationExtraArgs(init, update)


def scale_by_o2nc(
    momentum: ArrayLike = 0.9,
    *,
    radius: ArrayLike | None = None,
    restart_every: ArrayLike | None = None,
    keep_gradient: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """`optax.trace`, with its momentum clipped, restarted, or both.

    At step n, counted from 1::

        u <- clip(momentum * u + g, radius),  but 0 when restart_every divides n

    Nothing is static for `inject_hyperparams`.

    Args:
        momentum: The decay rate.
        radius: The largest norm of u over the whole tree, or None for no clip.
        restart_every: The period, at least 2, or None for no restarts. It may be
            traced, and too short a one then gives NaN.
        keep_gradient: Whether a restart sets u to g, not to 0. This is not the paper's
            rule. It allows a period of 1.

    Returns:
        The transformation.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxopt_suite import optimizers
        >>> core = optimizers.scale_by_o2nc(0.5, restart_every=3)
        >>> state = core.init(jnp.zeros(()))
        >>> for _ in range(4):
        ...     direction, state = core.update(jnp.ones(()), state)
        ...     print(direction)
        1.0
        1.5
        0.0
        1.0

    References:
        Ji and Yuan, "Derandomized Online-to-Non-convex Conversion for Stochastic Weakly
        Convex Optimization", ICLR 2026.
    """
    checks.scalar("momentum", momentum, 0, 1)

    def step(trace: Array, grad: Array, count: Array) -> Array:
        del count
        return jnp.asarray(momentum, trace.dtype) * trace + grad

    return _online_descent(step, radius, restart_every, keep_gradient)


def restarted_sgdm(
    learning_rate: optax.ScalarOrSchedule,
    momentum: ArrayLike = 0.9,
    restart_every: ArrayLike = 50,
    *,
    weight_decay: optax.ScalarOrSchedule = 0.0,
    mask: Mask = None,
    keep_gradient: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """SGD whose momentum is cleared at fixed intervals, and so allows a larger rate.

    At step n, counted from 1::

        u <- momentum * u + g,  but 0 when restart_every divides n
        x <- x - learning_rate * (u + weight_decay * x)

    For `inject_hyperparams`, a `mask` that is callable is static.

    Args:
        learning_rate: The step size, or a schedule of it.
        momentum: The decay rate of the momentum.
        restart_every: The period, at least 2. It may be traced.
        weight_decay: The strength of decoupled decay, or a schedule of it.
        mask: The leaves to decay, as for `optax.adamw`.
        keep_gradient: Whether a restart sets u to g, not to 0, unlike the paper's.

    Returns:
        The optimizer.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxopt_suite import optimizers
        >>> optimizer = optimizers.restarted_sgdm(0.5, momentum=0.99, restart_every=20)
        >>> grads = jnp.array([1.0, -2.0])
        >>> print(optimizer.update(grads, optimizer.init(grads))[0])
        [-0.5  1. ]

    References:
        Ji and Yuan, "Derandomized Online-to-Non-convex Conversion for Stochastic Weakly
        Convex Optimization", ICLR 2026.
    """
    core = scale_by_o2nc(
        momentum, restart_every=restart_every, keep_gradient=keep_gradient
    )
    decay = decayed_weights(weight_decay, mask)
    return optax.chain(core, decay, scale_by_rate(learning_rate))


def derandomized_o2nc(
    learning_rate: optax.ScalarOrSchedule,
    gamma: ArrayLike,
    *,
    radius: ArrayLike | None = None,
    restart_every: ArrayLike | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Derandomized O2NC in the paper's terms: online gradient descent on the step.

    At step n, counted from 1::

        d <- clip(d - learning_rate * (gamma * d + g), radius)
        d <- 0  when restart_every divides n
        x <- x + d

    `radius` gives the paper's option I, and `restart_every` its option II. With neither
    and a constant rate, this is `optax.sgd` with momentum `1 - learning_rate * gamma`.
    `solvers.o2nc_minimize` picks the settings, and certifies the result. Nothing is
    static for `inject_hyperparams`.

    Args:
        learning_rate: The paper's eta, or a schedule of it. It is at most `1 / gamma`;
            a larger one that is traced or scheduled gives NaN.
        gamma: The weight of the quadratic term. The guarantee needs
            `f + gamma * norm(x)**2 / 2` to be convex.
        radius: The longest step, over the whole tree, or None for no clip.
        restart_every: The period, at least 2, or None for no restarts.

    Returns:
        The optimizer.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxopt_suite import optimizers
        >>> optimizer = optimizers.derandomized_o2nc(0.1, gamma=1.0, radius=0.5)
        >>> grads = jnp.array([30.0, -40.0])
        >>> print(optimizer.update(grads, optimizer.init(grads))[0].round(3))
        [-0.3  0.4]

    References:
        Ji and Yuan, "Derandomized Online-to-Non-convex Conversion for Stochastic Weakly
        Convex Optimization", ICLR 2026.
    """
    checks.scalar_or_schedule("learning_rate", learning_rate)
    checks.scalar("gamma", gamma, ends="()")
    if isinstance(learning_rate, int | float) and isinstance(gamma, int | float):
        checks.in_range("learning_rate * gamma", learning_rate * gamma, 0, 1, "[]")

    def step(delta: Array, grad: Array, count: Array) -> Array:
        rate = jnp.asarray(at_step(learning_rate, count), delta.dtype)
        weight = jnp.asarray(gamma, delta.dtype)
        rate = jnp.where(rate * weight <= 1 + 1e-6, rate, jnp.nan)
        # The momentum 1 - rate * gamma is never formed: it may round to 1.
        return delta - rate * (weight * delta + grad)

    return _online_descent(step, radius, restart_every, keep_gradient=False)
