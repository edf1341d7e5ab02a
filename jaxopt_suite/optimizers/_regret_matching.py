"""Regret matching, for parameters that are probability vectors."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from jaxopt_suite._core import checks
from jaxopt_suite._numerics import RegretRule, advantages, proportional
from jaxopt_suite.optimizers._common import (
    check_params,
    like_gradient,
    real_leaves,
    scale_by_rate,
    state_dtype,
)


class ScaleByRegretMatchingState(NamedTuple):
    """The regret of each entry, in float32 or wider."""

    regrets: optax.Updates


def scale_by_regret_matching(
    *,
    plus: bool = True,
    predictive: bool = False,
    discount: ArrayLike = 0.0,
    initial_regret: ArrayLike = 0.0,
) -> optax.GradientTransformationExtraArgs:
    """Turns gradients into `params - x`, where x is what regret matching plays next.

    The last axis of each leaf is a point of a simplex, and all move at once::

        r <- (1 - discount) * r + <params, g> - g,  and with plus  r <- max(r, 0)
        x = max(r, 0) / sum(max(r, 0)),  or params if that sum is 0

    Parameters off the simplex count with their positive part, scaled to a sum of 1.
    `plus` and `predictive` are static for `inject_hyperparams`.

    Args:
        plus: Whether negative regrets are forgotten. Without it the method can take
            exponentially long.
        predictive: Whether to play as if the last round were to come again.
        discount: The fraction of the regrets that is dropped in each round. It speeds
            up potential games, and can keep other problems from converging.
        initial_regret: Starts the regrets at this multiple of the parameters, in the
            gradient's units. With 0, the first step forgets the start.

    Returns:
        The transformation. Its `update` needs `params`.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxopt_suite import optimizers
        >>> core, params = optimizers.scale_by_regret_matching(), jnp.array([0.5, 0.5])
        >>> print(core.update(jnp.array([1.0, 2.0]), core.init(params), params)[0])
        [-0.5  0.5]

    References:
        Anagnostides et al., "Convergence of Regret Matching in Potential Games and
        Constrained Optimization", arXiv 2510.17067.
    """
    rule = RegretRule(
        checks.flag("plus", plus),
        checks.flag("predictive", predictive),
        checks.scalar("discount", discount, 0, 1),
    )
    checks.scalar("initial_regret", initial_regret)

    def init(params: optax.Params) -> ScaleByRegretMatchingState:
        leaves, structure = real_leaves("params", params)
        regrets = (jnp.asarray(initial_regret * x, state_dtype(x)) for x in leaves)
        return ScaleByRegretMatchingState(structure.unflatten(regrets))

    def step(grad: Array, regrets: Array, param: Array) -> tuple[Array, Array]:
        x, g, r = (
            jnp.atleast_1d(a).astype(regrets.dtype) for a in (param, grad, regrets)
        )
        played = proportional(x, jnp.full_like(x, 1 / max(x.shape[-1], 1)))
        following, r = rule.step(played, r, advantages(played, g))
        change = (x - following).reshape(regrets.shape)
        return like_gradient(change, grad), r.reshape(regrets.shape)

    def update(
        updates: optax.Updates, state: Any, params: Any = None, **extra_args: Any
    ) -> tuple[optax.Updates, ScaleByRegretMatchingState]:
        del extra_args
        check_params("Regret matching", params)
        grads, structure = real_leaves("updates", updates)
        others = (structure.flatten_up_to(x) for x in (state.regrets, params))
        pairs = list(map(step, grads, *others))
        updates, regrets = (structure.unflatten(x[i] for x in pairs) for i in (0, 1))
        return updates, ScaleByRegretMatchingState(regrets)

    return optax.GradientTransformationExtraArgs(init, update)


def regret_matching(
    learning_rate: optax.ScalarOrSchedule = 1.0,
    *,
    plus: bool = True,
    predictive: bool = False,
    discount: ArrayLike = 0.0,
    initial_regret: ArrayLike = 0.0,
) -> optax.GradientTransformationExtraArgs:
    """Minimises over simplices with no step size and no projection: RM+ by default.

    The last axis of each leaf must hold probabilities, and goes on doing so. Entries
    reach exact zeros, so a logarithm of them needs a floor. The rule is that of
    `scale_by_regret_matching`.

    `plus` and `predictive` are static for `inject_hyperparams`.

    Args:
        learning_rate: The step size towards the next point, at most 1. The paper's
            method is 1; less damps noisy gradients.
        plus: Whether negative regrets are forgotten.
        predictive: Whether to play as if the last round were to come again.
        discount: The fraction of the regrets that is dropped in each round.
        initial_regret: Starts the regrets at this multiple of the parameters.

    Returns:
        The optimizer. Its `update` needs `params`.

    Examples:
        >>> import jax.numpy as jnp
        >>> import optax
        >>> from jaxopt_suite import optimizers
        >>> optimizer, weights = optimizers.regret_matching(), jnp.full(4, 0.25)
        >>> losses = jnp.array([0.0, 2.0, 5.0, 5.0])
        >>> updates, _ = optimizer.update(losses, optimizer.init(weights), weights)
        >>> print(optax.apply_updates(weights, updates))
        [0.75 0.25 0.   0.  ]

    References:
        Anagnostides et al., "Convergence of Regret Matching in Potential Games and
        Constrained Optimization", arXiv 2510.17067.
    """
    checks.in_range("learning_rate", learning_rate, 0, 1, "[]")
    core = scale_by_regret_matching(
        plus=plus,
        predictive=predictive,
        discount=discount,
        initial_regret=initial_regret,
    )
    return optax.chain(core, scale_by_rate(learning_rate))
