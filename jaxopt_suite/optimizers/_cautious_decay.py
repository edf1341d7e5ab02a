"""Cautious weight decay: decay only where it agrees with the optimizer's step."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxopt_suite._core import checks
from jaxopt_suite.optimizers._common import Mask, at_step, map_with_params, masked


class CautiousDecayState(NamedTuple):
    """The step count, for schedules."""

    count: Array


def _inward(param: Array, *, finished: bool) -> Array:
    """Returns the sign of an update that shrinks the parameter.

    The gate multiplies by this and not by the parameter, as the product of two small
    numbers would underflow to 0, and pass.
    """
    one = jnp.ones_like(param)
    return jnp.where((param < 0) != finished, -one, one)


def _decay(
    rate: optax.ScalarOrSchedule, mask: Mask, *, finished: bool
) -> optax.GradientTransformationExtraArgs:
    """Adds the gated decay to directions, or subtracts it from `finished` updates."""

    def init(params: optax.Params) -> optax.OptState:
        del params
        if callable(rate):
            return CautiousDecayState(jnp.zeros((), jnp.int32))
        return optax.EmptyState()

    def update(
        updates: optax.Updates,
        state: Any,
        params: optax.Params | None = None,
        **extra_args: Any,
    ) -> tuple[optax.Updates, optax.OptState]:
        del extra_args
        strength = rate
        if callable(rate):
            strength = rate(state.count)
            state = CautiousDecayState(optax.safe_increment(state.count))

        def decay(update: Any, param: Any) -> Array:
            sign = _inward(param, finished=finished)
            pull = jnp.asarray(strength, jnp.result_type(update, param)) * abs(param)
            # With a second use of `update`, XLA's CPU backend would store Adam's
            # quotient in a temporary array, and the step would take twice as long.
            shrink = sign * update
            return sign * (shrink + jnp.where(shrink >= 0, pull, 0))

        return map_with_params("cautious weight decay", decay, updates, params), state

    return masked(optax.GradientTransformationExtraArgs(init, update), mask)


def add_cautious_decayed_weights(
    weight_decay: optax.ScalarOrSchedule, mask: Mask = None
) -> optax.GradientTransformationExtraArgs:
    """Adds weight decay where the update already moves the weight towards zero.

    For the incoming direction u and the parameter x, in each coordinate::

        u <- u + weight_decay * x    where u * x >= 0

    It takes the place of `optax.add_decayed_weights`: after the `scale_by_...` step
    and **before** the learning rate. After a finished optimizer such as `optax.adam`,
    it would push weights away from zero; use `with_cautious_weight_decay` there. A leaf
    frozen by a zero update still decays, unless `mask` leaves it out.

    Args:
        weight_decay: The strength, or a schedule of it.
        mask: A pytree of booleans, true for the leaves to decay, or a function of the
            parameters that returns one. A function is static for `inject_hyperparams`.

    Returns:
        The transformation. Its `update` needs the parameters, which must be real.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxopt_suite import optimizers
        >>> decay = optimizers.add_cautious_decayed_weights(0.5)
        >>> params, direction = jnp.array([2.0, -2.0]), jnp.array([1.0, 1.0])
        >>> decay.update(direction, decay.init(params), params)[0]
        Array([2., 1.], dtype=float32)

    References:
        "Cautious Weight Decay", ICLR 2026.
    """
    checks.scalar_or_schedule("weight_decay", weight_decay)
    return _decay(weight_decay, mask, finished=False)


def with_cautious_weight_decay(
    inner: optax.GradientTransformation,
    learning_rate: optax.ScalarOrSchedule,
    weight_decay: optax.ScalarOrSchedule,
    mask: Mask = None,
) -> optax.GradientTransformationExtraArgs:
    """Gives any finished optimizer cautious weight decay.

    For the update d that `inner` would add to the parameter x, in each coordinate::

        d <- d - learning_rate * weight_decay * x    where d * x <= 0

    Args:
        inner: A complete optimizer with its own weight decay off. `optax.adamw` and
            `optax.lion` decay by default. It gets the extra arguments of `update`, and
            is static for `inject_hyperparams`.
        learning_rate: The rate or schedule that `inner` uses.
        weight_decay: The strength, or a schedule of it.
        mask: As for `add_cautious_decayed_weights`.

    Returns:
        The optimizer.

    Examples:
        >>> import jax.numpy as jnp
        >>> import optax
        >>> from jaxopt_suite import optimizers
        >>> optimizer = optimizers.with_cautious_weight_decay(optax.sgd(0.5), 0.5, 0.5)
        >>> params, grads = jnp.array([2.0, -2.0]), jnp.array([1.0, 1.0])
        >>> optimizer.update(grads, optimizer.init(params), params)[0]
        Array([-1. , -0.5], dtype=float32)

    References:
        "Cautious Weight Decay", ICLR 2026.
    """
    checks.optimizer("inner", inner)
    checks.scalar_or_schedule("learning_rate", learning_rate)
    checks.scalar_or_schedule("weight_decay", weight_decay)

    def rate(count: Any) -> Any:
        return at_step(learning_rate, count) * at_step(weight_decay, count)

    scheduled = callable(learning_rate) or callable(weight_decay)
    return optax.chain(
        inner, _decay(rate if scheduled else rate(0), mask, finished=True)
    )


def cautious_decay_share(updates: optax.Updates, params: optax.Params) -> Array:
    """Returns the share of coordinates whose gate is open, as a diagnostic.

    Ordinary weight decay acts on all of them; cautious decay typically on about half.

    Args:
        updates: What a complete optimizer returned, with cautious decay or without.
        params: The parameters before those updates.

    Returns:
        A float32 scalar between 0 and 1.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxopt_suite import optimizers
        >>> optimizers.cautious_decay_share(-jnp.ones(4), jnp.array([1.0, 2, 3, -4]))
        Array(0.75, dtype=float32)
    """

    def is_open(update: Any, param: Any) -> Array:
        return (_inward(param, finished=True) * update >= 0) | (param == 0)

    gates = map_with_params("cautious_decay_share", is_open, updates, params)
    gates = jax.tree.leaves(gates)
    total = sum((gate.sum(dtype=jnp.float32) for gate in gates), jnp.float32(0))
    return jnp.divide(total, float(sum(gate.size for gate in gates)))
