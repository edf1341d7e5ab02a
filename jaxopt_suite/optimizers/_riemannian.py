"""Training with parameters that must stay on a manifold."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from jaxopt_suite._core import Manifold, checks
from jaxopt_suite.optimizers._common import (
    check_params,
    keeping_dtypes,
    like_gradient,
    scale_by_rate,
    state_dtype,
)
from jaxopt_suite.optimizers._sharding import partitioned


def _is_entry(node: Any) -> bool:
    return node is None or isinstance(node, Manifold)


def _on_points(manifold: Any, retract: bool) -> optax.GradientTransformationExtraArgs:
    """Projects updates onto the tangent spaces, and may retract them."""
    entries, structure = jax.tree.flatten(manifold, is_leaf=_is_entry)
    if not any(entries) or not all(map(_is_entry, entries)):
        expected = "a manifolds.Manifold, or a pytree of those and None"
        checks.instance("manifold", manifold, Manifold, expected)

    def on_point(space: Manifold, given: Any, update: Any) -> Any:
        if update is None:
            return None
        space._check_point("params", given)
        x = jax.tree.map(lambda x: jnp.asarray(x, state_dtype(x)), given)
        v = space.project(x, jax.tree.map(lambda u, x: u.astype(x.dtype), update, x))
        if retract:
            v = jax.tree.map(jnp.subtract, space.retract(x, v), x)
        return jax.tree.map(like_gradient, v, update)

    def on_branch(space: Manifold | None, params: Any, updates: Any) -> Any:
        if space is None:
            return updates
        return jax.tree.map(
            lambda x, u: partitioned(on_point, u, space, x, u),
            params,
            updates,
            is_leaf=space._is_point,
        )

    def update(updates: optax.Updates, params: Any) -> optax.Updates:
        check_params("A step on a manifold", params)
        branches = map(structure.flatten_up_to, (params, updates))
        return structure.unflatten(map(on_branch, entries, *branches))

    return optax.with_extra_args_support(optax.stateless(update))


def scale_by_retraction(manifold: Any) -> optax.GradientTransformationExtraArgs:
    """Turns an update u into `retract(x, project(x, u)) - x`.

    So `optax.apply_updates` lands on the manifold. It must come last in a chain, after
    the learning rate. `manifold` is static for `inject_hyperparams`.

    Args:
        manifold: A `manifolds.Manifold`, which each parameter then lies on. Or a prefix
            of the parameters' tree, with None for those that are free.

    Returns:
        The transformation. Its `update` needs `params`.

    Examples:
        >>> import jax.numpy as jnp
        >>> import optax
        >>> from jaxopt_suite import manifolds, optimizers
        >>> last = optimizers.scale_by_retraction(manifolds.Stiefel(3, 2))
        >>> optimizer, x = optax.chain(optax.adam(0.1), last), jnp.eye(3, 2)
        >>> updates, _ = optimizer.update(jnp.ones((3, 2)), optimizer.init(x), x)
        >>> print(f"{(optax.apply_updates(x, updates) ** 2).sum():.3f}")
        2.000

    References:
        "On the Benefits of Weight Normalization for Overparameterized Matrix Sensing",
        arXiv 2510.01175.
    """
    return _on_points(manifold, retract=True)


def riemannian_sgd(
    manifold: Any,
    learning_rate: optax.ScalarOrSchedule,
    *,
    momentum: ArrayLike | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Stochastic gradient descent on a manifold.

    With a gradient g, and a momentum m that starts at 0::

        m <- momentum * m + project(x, g)
        x <- retract(x, -learning_rate * project(x, m))

    All parameters move at once: on a `manifolds.WeightNormFactor` that is not the
    paper's alternating update. Nothing may follow it in a chain. `manifold` is static
    for `inject_hyperparams`.

    Args:
        manifold: As for `scale_by_retraction`.
        learning_rate: A rate or a schedule.
        momentum: The momentum's decay, or None for none.

    Returns:
        The optimizer. Its `update` needs `params`.

    Examples:
        >>> import jax.numpy as jnp
        >>> import optax
        >>> from jaxopt_suite import manifolds, optimizers
        >>> spaces = {"w": manifolds.Stiefel(2, 1), "b": None}
        >>> optimizer = optimizers.riemannian_sgd(spaces, 0.75)
        >>> params = {"w": jnp.array([[0.0], [1.0]]), "b": jnp.zeros(())}
        >>> grads = {"w": -jnp.ones((2, 1)), "b": jnp.ones(())}
        >>> updates, _ = optimizer.update(grads, optimizer.init(params), params)
        >>> params = optax.apply_updates(params, updates)
        >>> print(f"{params['w'][0, 0]:.2f} {params['w'][1, 0]:.2f} {params['b']}")
        0.60 0.80 -0.75

    References:
        "On the Benefits of Weight Normalization for Overparameterized Matrix Sensing",
        arXiv 2510.01175.
    """
    steps = [scale_by_rate(learning_rate), scale_by_retraction(manifold)]
    if momentum is not None:
        checks.scalar("momentum", momentum, 0, 1)
        trace = keeping_dtypes(optax.trace(momentum))
        steps = [_on_points(manifold, retract=False), trace, *steps]
    return optax.chain(*steps)
