"""One optimizer for the first steps, and another for the rest."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from jaxopt_suite._core import checks, cond
from jaxopt_suite.optimizers._common import (
    check_period,
    keeping_dtypes,
    like_gradient,
)


class SwitchState(NamedTuple):
    """The step count, and the state of each optimizer."""

    count: Array
    first: optax.OptState
    second: optax.OptState


def switch_optimizer(
    first: optax.GradientTransformation,
    second: optax.GradientTransformation,
    at_step: ArrayLike,
) -> optax.GradientTransformationExtraArgs:
    """Takes `at_step` steps with one optimizer, and all later ones with another.

    Only the one whose turn it is runs, so the first costs no time afterwards, and the
    second's moments and schedules start at the switch. Under `vmap` both run. Extra
    arguments go to both. The two optimizers are static for `inject_hyperparams`.

    Args:
        first: Such as `levenberg_marquardt`, which fits the training set quickly.
        second: Such as `optax.adamw`, which tends to generalise better.
        at_step: The number of steps that `first` takes, which for an
            `optax.MultiSteps` are its micro-batches. It may be traced.

    Returns:
        The optimizer.

    Examples:
        >>> import jax.numpy as jnp
        >>> import optax
        >>> from jaxopt_suite import optimizers
        >>> optimizer = optimizers.switch_optimizer(optax.sgd(1.0), optax.sgd(0.5), 2)
        >>> state = optimizer.init(jnp.zeros(()))
        >>> for _ in range(3):
        ...     step, state = optimizer.update(jnp.ones(()), state)
        ...     print(step)
        -1.0
        -1.0
        -0.5

    References:
        Jiang, Voronin, Cyr and Southworth, "On the Convergence Behavior of
        Preconditioned Gradient Descent Toward the Rich Learning Regime", ICLR 2026.
    """
    checks.optimizer("first", first)
    checks.optimizer("second", second)
    check_period("at_step", at_step, 0)
    phases = {"first": keeping_dtypes(first), "second": keeping_dtypes(second)}

    def init(params: optax.Params) -> SwitchState:
        count = jnp.zeros((), jnp.int32)
        return SwitchState(count, first.init(params), second.init(params))

    def update(
        updates: optax.Updates, state: Any, params: Any = None, **extra_args: Any
    ) -> tuple[optax.Updates, SwitchState]:
        updates = jax.tree.map(jnp.asarray, updates)

        def run(name: str) -> tuple[optax.Updates, SwitchState]:
            own = getattr(state, name)
            steps, own = phases[name].update(updates, own, params, **extra_args)
            steps = jax.tree.map(like_gradient, steps, updates)
            return steps, state._replace(**{name: own})

        steps, new = cond(
            state.count < at_step, lambda: run("first"), lambda: run("second")
        )
        return steps, new._replace(count=optax.safe_increment(state.count))

    return optax.GradientTransformationExtraArgs(init, update)
