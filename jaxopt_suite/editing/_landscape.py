"""How well two models merge, and the experiment that makes two such models."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.typing import ArrayLike

from jaxopt_suite._core import checks
from jaxopt_suite._numerics import descend, matmul, maximum, safe_norm
from jaxopt_suite.editing._merge import average, interpolate, is_weight, same_structure


class MergeCurve(NamedTuple):
    """A loss along the line between two models.

    Attributes:
        alphas: The shares of the second model, from 0 to 1.
        losses: The loss at each.
        barrier: The most by which a loss exceeds the line between the ends' losses.
        gain: The ends' mean loss less the midpoint's. Merging helped if it is positive.
        gain_over_best: The same from the better end's loss.
    """

    alphas: Array
    losses: Array
    barrier: Array
    gain: Array
    gain_over_best: Array


def merge_curve(
    loss_fn: Callable[..., Array],
    a: Any,
    b: Any,
    *,
    args: tuple = (),
    num_points: int = 21,
) -> MergeCurve:
    """Measures the barrier between two models, and the gain of merging them.

    One interpolated model is held at a time. For accuracy, pass the error rate.

    Args:
        loss_fn: `loss_fn(model, *args)` is a scalar, and lower is better.
        a: A pytree or an Equinox model.
        b: Another of the same structure.
        args: Such as held-out data.
        num_points: An odd number of points, at least 3.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxopt_suite import editing
        >>> a = jnp.ones(1)
        >>> float(editing.merge_curve(lambda w: w @ w, a, -a, num_points=3).gain)
        1.0
    """
    checks.function("loss_fn", loss_fn)
    same_structure(a=a, b=b)
    if checks.count("num_points", num_points, 3) % 2 == 0:
        raise ValueError(f"num_points must be odd, got {num_points}.")
    return _curve(loss_fn, a, b, checks.arguments(args), int(num_points))


@eqx.filter_jit
def _curve(
    loss_fn: Callable[..., Array], a: Any, b: Any, args: tuple, count: int
) -> MergeCurve:
    dtype = checks.float_dtype(*filter(is_weight, jax.tree.leaves(a)))
    alphas = jnp.arange(count, dtype=dtype) / (count - 1)
    losses = lax.map(
        lambda x: checks.objective("loss_fn", loss_fn(interpolate(a, b, x), *args)),
        alphas,
    )
    excess = losses - ((1 - alphas) * losses[0] + alphas * losses[-1])
    best = jnp.minimum(losses[0], losses[-1]) - losses[count // 2]
    return MergeCurve(alphas, losses, maximum(excess), -excess[count // 2], best)


def linear_cka(x: ArrayLike, y: ArrayLike) -> Array:
    """Returns how alike two models' features are: `|Y'X|^2 / (|X'X| |Y'Y|)`, centred.

    It is 1 for features that differ by a rotation and a scale, and 0 for constant ones.
    From "Similarity of Neural Network Representations Revisited" (ICML 2019).

    Args:
        x: Shape (examples, features).
        y: Shape (examples, other features).

    Examples:
        >>> from jaxopt_suite import editing
        >>> round(float(editing.linear_cka([[1], [2], [4]], [[-2], [-4], [-8]])), 3)
        1.0
    """
    x, y = checks.real_array("x", x), checks.real_array("y", y)
    checks.shape("x", x, "examples", "features")
    checks.shape("y", y, len(x), "features", because="like x")
    dtype = checks.float_dtype(x, y)
    return _cka(jnp.asarray(x, dtype), jnp.asarray(y, dtype))


@jax.jit
def _cka(x: Array, y: Array) -> Array:
    def ratio(top: Array, bottom: Array) -> Array:
        return top / jnp.where(bottom == 0, 1, bottom)

    x, y = (ratio(z, safe_norm(z)) for z in (x - x.mean(0), y - y.mean(0)))
    sizes = safe_norm(matmul(x.T, x)) * safe_norm(matmul(y.T, y))
    return ratio((matmul(y.T, x) ** 2).sum(), sizes)


def branch_and_merge(
    loss_fn: Callable[..., Array],
    optimizer: optax.GradientTransformation,
    model: Any,
    *,
    trunk_steps: int,
    branch_steps: int,
    num_branches: int = 2,
    args: tuple = (),
    key: Array,
) -> tuple[Any, list[Any]]:
    """Trains a trunk, and from it branches that differ in their randomness alone.

    The branches go on from the trunk's optimizer state, so one schedule covers both
    phases: hold it constant, and decay it to 0 at the end. Build the optimizer inside
    your own jitted function to sweep its settings with one compilation. The protocol of
    "How does the optimizer implicitly bias the model merging loss landscape?" (ICLR
    2026).

    Args:
        loss_fn: `loss_fn(model, key, *args)` draws a batch, and returns its loss.
        optimizer: An optax optimizer.
        model: A pytree or an Equinox model, whose arrays of floats are trained.
        trunk_steps: The steps before the fork.
        branch_steps: The steps after it.
        num_branches: How many branches.
        args: Such as the training data.
        key: A random key.

    Returns:
        The `average` of the branches, and a list of them, for `merge_curve`.

    Examples:
        >>> import jax, jax.numpy as jnp, optax
        >>> from jaxopt_suite import editing
        >>> merged, branches = editing.branch_and_merge(
        ...     lambda w, key: (w - 3) ** 2, optax.sgd(0.5), jnp.zeros(()),
        ...     trunk_steps=2, branch_steps=2, key=jax.random.key(0),
        ... )
        >>> float(merged)
        3.0
    """
    checks.function("loss_fn", loss_fn)
    checks.optimizer("optimizer", optimizer)
    same_structure(model=model)
    counts = (
        checks.count("trunk_steps", trunk_steps),
        checks.count("branch_steps", branch_steps),
        checks.count("num_branches", num_branches, 1),
    )
    return _branch(
        loss_fn, optimizer, model, checks.arguments(args), checks.key(key), *counts
    )


@eqx.filter_jit
def _branch(
    loss_fn: Callable[..., Array],
    optimizer: optax.GradientTransformation,
    model: Any,
    args: tuple,
    key: Array,
    trunk_steps: int,
    branch_steps: int,
    count: int,
) -> tuple[Any, list[Any]]:
    weights, rest = eqx.partition(model, is_weight)

    def loss(weights: Any, key: Array) -> Array:
        return checks.objective(
            "loss_fn", loss_fn(eqx.combine(weights, rest), key, *args)
        )

    def train(weights: Any, state: Any, key: Array, steps: int) -> tuple[Any, Any]:
        keys = jax.random.split(key, steps)
        found = descend(loss, optimizer, weights, keys, state=state)
        return found.params, found.state

    keys = jax.random.split(key, count + 1)
    trunk = train(weights, None, keys[0], trunk_steps)
    ends = lax.map(lambda key: train(*trunk, key, branch_steps)[0], keys[1:])
    branches = [jax.tree.map(lambda x, i=i: x[i], ends) for i in range(count)]
    branches = [eqx.combine(x, rest) for x in branches]
    return average(branches), branches
