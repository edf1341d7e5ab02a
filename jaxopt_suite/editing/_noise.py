"""The size of SGD's noise, which predicts how well its branches merge."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxopt_suite._core import checks, flatten
from jaxopt_suite._kernels import vary_like
from jaxopt_suite.editing._merge import is_weight, same_structure


def _per_rate(name: str, value: Any, batch_size: Any, momentum: Any, trace: Any) -> Any:
    """Returns the value as an array, and the noise scale at a learning rate of 1."""
    checks.in_range(name, value)
    checks.in_range("batch_size", batch_size, ends="()")
    checks.in_range("momentum", momentum, 0, 1)
    checks.in_range("noise_trace", trace)
    given = {
        name: value,
        "batch_size": batch_size,
        "momentum": momentum,
        "noise_trace": trace,
    }
    arrays = {k: checks.real_array(k, v) for k, v in given.items()}
    checks.broadcast_batch(**{k: v.shape for k, v in arrays.items()})
    dtype = checks.float_dtype(*arrays.values())
    x, size, mu, trace = (jnp.asarray(v, dtype) for v in arrays.values())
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
    rate, unit = _per_rate(
        "learning_rate", learning_rate, batch_size, momentum, noise_trace
    )
    return rate * unit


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
    scale, unit = _per_rate(
        "noise_scale", noise_scale, batch_size, momentum, noise_trace
    )
    return scale / unit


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
    shapes = [getattr(x, "shape", ()) for x in jax.tree.leaves(examples)]
    counts = {shape[0] if shape else 0 for shape in shapes}
    if len(counts) != 1 or min(counts) < 2:
        raise ValueError(
            f"examples must be arrays with one leading axis of 2 or more, got {shapes}."
        )
    size = min(checks.count("chunk_size", chunk_size, 1), *counts)
    return _trace(loss_fn, model, examples, checks.arguments(args), min(counts), size)


@eqx.filter_jit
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
    point = vary_like(point, eqx.filter((examples, args), eqx.is_array))

    def loss(point: Array, i: Array) -> Array:
        example = jax.tree.map(lambda x: x[i], examples)
        found = loss_fn(eqx.combine(unflatten(point), rest), example, *args)
        return checks.objective("loss_fn", found)

    def join(carry: tuple[Array, Array], first: Array) -> tuple[tuple, None]:
        mean, squares = carry
        chosen = first + jnp.arange(size)
        grads = jax.vmap(jax.grad(loss), (None, 0))(
            point, jnp.minimum(chosen, count - 1)
        )
        real = (chosen < count)[:, None]
        seen = jnp.minimum(first + size, count).astype(mean.dtype)
        old, new = first.astype(mean.dtype), real.sum().astype(mean.dtype)
        centre = jnp.where(real, grads, 0).sum(0) / new
        squares += (jnp.where(real, grads - centre, 0) ** 2).sum()
        squares += ((centre - mean) ** 2).sum() * old * new / seen
        return (mean + (centre - mean) * new / seen, squares), None

    start = vary_like((jnp.zeros_like(point), jnp.zeros((), point.dtype)), point)
    return lax.scan(join, start, jnp.arange(0, count, size))[0][1] / (count - 1)
