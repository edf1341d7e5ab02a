"""Frank-Wolfe, for parameters that must stay in a convex set."""

from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxopt_suite._core import checks
from jaxopt_suite.optimizers._common import (
    check_params,
    like_gradient,
    real_leaves,
    scale_by_rate,
    state_dtype,
    zeros,
)
from jaxopt_suite.optimizers._sharding import partitioned
from jaxopt_suite.sets._internal import check_set, linear_min

_Method = Literal["optimistic", "vanilla", "heavy_ball"]


class ScaleByFrankWolfeState(NamedTuple):
    """The steps taken, and the gradients' weighted mean unless it is "vanilla"."""

    count: Array
    mean: Any


def _open_loop(count: Any) -> Any:
    return 2 / (count + 2.0)


def scale_by_frank_wolfe(
    convex_set: Any, *, method: _Method = "optimistic"
) -> optax.GradientTransformationExtraArgs:
    """Turns gradients into `params - linear_min(c)`, the way back from a vertex.

    At step t, from 0, with a gradient g and a mean m::

        "vanilla":     c = g
        "heavy_ball":  c = m <- m + 2 / (t + 2) * (g - m)
        "optimistic":  m <- m + min(1, 2 / (t + 1)) * (g - m)
                       c = m + 2 / (t + 2) * (g - m)

    `convex_set` and `method` are static for `inject_hyperparams`.

    Args:
        convex_set: A set with `linear_min`, or an oracle function. A set of vectors
            takes all parameters as one vector, and a `sets.Product` each part alone.
        method: Which cost the oracle gets.

    Returns:
        The transformation. Its `update` needs `params`.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxopt_suite import optimizers, sets
        >>> core = optimizers.scale_by_frank_wolfe(sets.Simplex())
        >>> params = jnp.array([0.5, 0.5])
        >>> print(core.update(jnp.array([1.0, 2.0]), core.init(params), params)[0])
        [-0.5  0.5]

    References:
        "Beyond Short Steps in Frank-Wolfe Algorithms", OpenReview HBmZlcD8Ue.
    """
    check_set("convex_set", convex_set)
    checks.choice("method", method, ("optimistic", "vanilla", "heavy_ball"))

    def init(params: optax.Params) -> Any:
        leaves, structure = real_leaves("params", params)
        mean = None if method == "vanilla" else structure.unflatten(map(zeros, leaves))
        return ScaleByFrankWolfeState(jnp.zeros((), jnp.int32), mean)

    def update(
        updates: optax.Updates, state: Any, params: Any = None, **extra_args: Any
    ) -> tuple[optax.Updates, Any]:
        del extra_args
        check_params("Frank-Wolfe", params)

        def towards(mean: Any, count: Array) -> Any:
            def move(m: Array, g: Array) -> Array:
                return m + _open_loop(count.astype(m.dtype)) * (g.astype(m.dtype) - m)

            return jax.tree.map(move, mean, updates)

        if method == "vanilla":
            mean = None
            cost = jax.tree.map(lambda g: jnp.asarray(g, state_dtype(g)), updates)
        elif method == "heavy_ball":
            cost = mean = towards(state.mean, state.count)
        else:
            mean = towards(state.mean, jnp.maximum(state.count - 1, 0))
            cost = towards(mean, state.count)
        vertex = partitioned(linear_min, cost, convex_set, cost)
        updates = jax.tree.map(
            lambda g, x, v: like_gradient(x - v, g), updates, params, vertex
        )
        return updates, ScaleByFrankWolfeState(optax.safe_increment(state.count), mean)

    return optax.GradientTransformationExtraArgs(init, update)


def frank_wolfe(
    convex_set: Any,
    learning_rate: optax.ScalarOrSchedule | None = None,
    *,
    method: _Method = "optimistic",
) -> optax.GradientTransformationExtraArgs:
    """Trains within a convex set, by steps towards its vertices and no projection.

    The rule is that of `scale_by_frank_wolfe`. It certifies nothing, unlike
    `solvers.frank_wolfe`. For `inject_hyperparams`, `convex_set` and `method` are
    static.

    Args:
        convex_set: As for `scale_by_frank_wolfe`.
        learning_rate: The step size towards the vertex, at most 1. None is
            `2 / (t + 2)`, whose first step lands in the set from any start. With a
            first rate below 1, start in the set.
        method: "optimistic", "vanilla" or "heavy_ball", which suits noisy gradients.

    Returns:
        The optimizer. Its `update` needs `params`.

    Examples:
        >>> import jax.numpy as jnp
        >>> import optax
        >>> from jaxopt_suite import optimizers, sets
        >>> optimizer, params = optimizers.frank_wolfe(sets.L1Ball(2)), jnp.ones(3)
        >>> grads = jnp.array([1.0, -3.0, 2.0])
        >>> updates, _ = optimizer.update(grads, optimizer.init(params), params)
        >>> print(optax.apply_updates(params, updates))
        [0. 2. 0.]

    References:
        "Beyond Short Steps in Frank-Wolfe Algorithms", OpenReview HBmZlcD8Ue.
    """
    checks.in_range("learning_rate", learning_rate, 0, 1, "[]")
    return optax.chain(
        scale_by_frank_wolfe(convex_set, method=method),
        scale_by_rate(_open_loop if learning_rate is None else learning_rate),
    )
