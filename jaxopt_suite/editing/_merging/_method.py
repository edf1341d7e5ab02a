"""The size of SGD's noise, which predicts how well its branches merge.

"How does the optimizer implicitly bias the model merging loss landscape?", ICLR 2026,
arXiv 2510.04686.

With the rate eta, the batch size B, the momentum mu and the gradients' covariance S,

    noise scale = eta trace(S) / (B (1 - mu)),
    gain of merging a and b = (L(a) + L(b)) / 2 - L((a + b) / 2).

Those are `effective_noise_scale` and `merge_curve`. The gain peaks at a middling noise
scale, and `branch_and_merge` is the experiment that shows it.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.typing import ArrayLike

from jaxopt_suite._core import checks, filter_jit, flatten, grad, scan
from jaxopt_suite._numerics import descend, matmul, maximum, ratio, safe_norm, unit
from jaxopt_suite.editing._merging._merge import (
    average,
    interpolate,
    is_weight,
    same_structure,
)


def _per_rate(name: str, value: Any, batch_size: Any, momentum: Any, trace: Any) -> Any:
    """Returns the value as an array, and the noise scale at a learning rate of 1."""
    checks.in_range(name, value)
    checks.in_range("batch_size", batch_size, ends="()")
    checks.in_range("momentum", momentum, 0, 1)
    checks.in_range("noise_trace", trace)
    given = {"batch_size": batch_size, "momentum": momentum, "noise_trace": trace}
    x, size, mu, trace = arrays = checks.floats(**{name: value}, **given)
    checks.broadcast_batch(
        **{k: v.shape for k, v in zip([name, *given], arrays, strict=True)}
    )
    legal = (x >= 0) & (size > 0) & (mu >= 0) & (mu < 1) & (trace >= 0)
    return x, jnp.where(legal, trace / (size * (1 - mu)), jnp.nan)


def effective_noise_scale(
    learning_rate: ArrayLike,
    batch_size: ArrayLike,
    momentum: ArrayLike = 0.0,
    noise_trace: ArrayLike = 1.0,
) -> Array:
    """Returns `learning_rate noise_trace / (batch_size (1 - momentum))`.

    The gain of merging rises with it, peaks and falls. The arguments broadcast. From
    "How does the optimizer implicitly bias the model merging loss landscape?" (ICLR
    2026).

    Args:
        learning_rate: SGD's. For Adam the result only ranks runs.
        batch_size: The examples in a step.
        momentum: Summed, as in `optax.sgd`. Leave it at 0 for an averaged one.
        noise_trace: From `gradient_noise_trace`. Not needed to compare runs that share
            their data and augmentation.

    Examples:
        >>> from jaxopt_suite import editing
        >>> round(float(editing.effective_noise_scale(0.064, 64, 0.9)), 5)
        0.01
    """
    rate, per_rate = _per_rate(
        "learning_rate", learning_rate, batch_size, momentum, noise_trace
    )
    return rate * per_rate


def learning_rate_for_noise_scale(
    noise_scale: ArrayLike,
    batch_size: ArrayLike,
    momentum: ArrayLike = 0.0,
    noise_trace: ArrayLike = 1.0,
) -> Array:
    """Inverts `effective_noise_scale`, to carry a good scale over to other settings.

    Args:
        noise_scale: The scale to reach.
        batch_size: The examples in a step.
        momentum: Summed, as in `optax.sgd`.
        noise_trace: From `gradient_noise_trace`.

    Examples:
        >>> from jaxopt_suite import editing
        >>> round(float(editing.learning_rate_for_noise_scale(0.01, 16, 0.9)), 5)
        0.016
    """
    scale, per_rate = _per_rate(
        "noise_scale", noise_scale, batch_size, momentum, noise_trace
    )
    return scale / per_rate


def gradient_noise_trace(
    loss_fn: Callable[..., Array],
    model: Any,
    examples: Any,
    *,
    args: tuple = (),
    chunk_size: int = 32,
) -> Array:
    """Returns the trace of the sample covariance of the examples' gradients.

    Chunks are joined by their centred sums, so a large mean gradient does not cancel.

    Args:
        loss_fn: `loss_fn(model, example, *args)` is one example's loss. If an example
            is a whole minibatch, multiply the result by its size.
        model: A pytree or an Equinox model.
        examples: A pytree of arrays with a leading axis of 2 examples or more. To count
            augmentation, put a random key for each among them.
        args: Passed on whole.
        chunk_size: How many gradients are held at a time.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxopt_suite import editing
        >>> x = jnp.array([1.0, 2.0, 3.0])
        >>> float(editing.gradient_noise_trace(lambda w, x: w * x, jnp.ones(()), x))
        1.0
    """
    checks.function("loss_fn", loss_fn)
    same_structure(model=model)
    examples = checks.data("examples", examples)
    shapes = [getattr(x, "shape", ()) for x in jax.tree.leaves(examples)]
    counts = {shape[0] if shape else 0 for shape in shapes}
    if len(counts) != 1 or min(counts) < 2:
        raise ValueError(
            f"examples must be arrays with one leading axis of 2 or more, got {shapes}."
        )
    size = min(checks.count("chunk_size", chunk_size, 1), *counts)
    return _trace(loss_fn, model, examples, checks.arguments(args), min(counts), size)


@filter_jit
def _trace(
    loss_fn: Callable[..., Array],
    model: Any,
    examples: Any,
    args: tuple,
    count: int,
    size: int,
) -> Array:
    weights, rest = eqx.partition(model, is_weight)
    point, unflatten = flatten("model", weights)

    def loss(point: Array, i: Array) -> Array:
        example = jax.tree.map(lambda x: x[i], examples)
        found = loss_fn(eqx.combine(unflatten(point), rest), example, *args)
        return checks.objective("loss_fn", found)

    def join(carry: tuple[Array, Array], first: Array) -> tuple[tuple, None]:
        mean, squares = carry
        chosen = first + jnp.arange(size)
        grads = jax.vmap(grad(loss), (None, 0))(point, jnp.minimum(chosen, count - 1))
        real = (chosen < count)[:, None]
        seen = jnp.minimum(first + size, count).astype(mean.dtype)
        old, new = first.astype(mean.dtype), real.sum().astype(mean.dtype)
        centre = jnp.where(real, grads, 0).sum(0) / new
        squares += (jnp.where(real, grads - centre, 0) ** 2).sum()
        squares += ((centre - mean) ** 2).sum() * old * new / seen
        return (mean + (centre - mean) * new / seen, squares), None

    start = jnp.zeros_like(point), jnp.zeros((), point.dtype)
    (_, squares), _ = scan(join, start, jnp.arange(0, count, size))
    return squares / (count - 1)


class MergeCurve(NamedTuple):
    """A loss along the line between two models.

    Attributes:
        alphas: The fractions of the second model, from 0 to 1.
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
    x, y = checks.floats(x=x, y=y)
    checks.shape("x", x, "examples", "features")
    checks.shape("y", y, len(x), "features", because="like x")
    return _cka(x, y)


@jax.jit
def _cka(x: Array, y: Array) -> Array:
    x, y = (unit(z - z.mean(0), None) for z in (x, y))
    sizes = safe_norm(_gram(x)) * safe_norm(_gram(y))
    if len(x) ** 2 < x.shape[1] * y.shape[1]:
        products = (matmul(x, x.T) * matmul(y, y.T)).sum()
        return ratio(jnp.maximum(products, 0), sizes)
    return ratio((matmul(y.T, x) ** 2).sum(), sizes)


def _gram(x: Array) -> Array:
    """Returns the smaller of X'X and XX', which have the same norm."""
    return matmul(x, x.T) if len(x) < x.shape[1] else matmul(x.T, x)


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

    def branch(key: Array) -> Any:
        batches = jax.random.split(key, branch_steps)
        return descend(loss, optimizer, trunk.params, batches, state=trunk.state).params

    keys = jax.random.split(key, count + 1)
    trunk = descend(loss, optimizer, weights, jax.random.split(keys[0], trunk_steps))
    ends = lax.map(branch, keys[1:])
    branches = [jax.tree.map(lambda x, i=i: x[i], ends) for i in range(count)]
    branches = [eqx.combine(x, rest) for x in branches]
    return average(branches), branches
