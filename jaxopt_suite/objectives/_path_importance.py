"""Which terms of a finite sum say most about each output of an encoder."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.flatten_util import ravel_pytree
from jax.typing import ArrayLike

from jaxopt_suite._core import Progress, checks, refuse_derivative
from jaxopt_suite._kernels import vary_like
from jaxopt_suite._numerics import safe_norm


def theta_importance(
    encoder: Callable[[Any], Array],
    loss_fn: Callable[[Array, Any, Array], Array],
    batch: Any,
    num_paths: int,
    *,
    key: Array,
    num_steps: int = 20,
    uniform_share: ArrayLike = 0.0,
    progress: bool = False,
) -> Array:
    """Returns a probability for each path, to draw from with `jax.random.choice`.

    For each output theta_u of the encoder and each path, it takes the loss's gradient
    in the weights through theta_u alone, and finds the largest eigenvalue, by
    magnitude, of that gradient's Jacobian. Each output then shares an equal probability
    among the paths in proportion ("SCRAPL: Scattering Transform with Random Paths for
    Machine Learning"). Run it once, before training. It is not differentiable.

    Args:
        encoder: An Equinox model from one example to a vector theta.
        loss_fn: `loss_fn(theta, example, path)` synthesises from theta, with fixed
            noise, and returns that path's loss for one example.
        batch: Examples along the first axis: an array, or a pytree of them.
        num_paths: The number of paths.
        key: For the start of the power iteration.
        num_steps: Power iterations. They pass through the encoder alone.
        uniform_share: The share of probability that is spread evenly.
        progress: Whether to show a bar.

    Examples:
        >>> import equinox as eqx, jax, numpy as np
        >>> from jaxopt_suite import objectives
        >>> def loss_fn(theta, example, path):
        ...     return (1 + 2 * path) * theta @ theta
        >>> key = jax.random.key(0)
        >>> encoder, batch = eqx.nn.Linear(3, 1, key=key), np.eye(3)
        >>> found = objectives.theta_importance(encoder, loss_fn, batch, 2, key=key)
        >>> print(found.round(3))
        [0.25 0.75]
    """
    checks.function("encoder", encoder)
    checks.function("loss_fn", loss_fn)
    return _importance(
        *checks.parameters("encoder", encoder),
        loss_fn,
        jax.tree.map(lambda x: checks.real_array("batch", x), batch),
        checks.count("num_paths", num_paths, 1),
        checks.key(key),
        checks.count("num_steps", num_steps, 1),
        checks.scalar("uniform_share", uniform_share, 0, 1, "[]"),
        checks.flag("progress", progress),
    )


@eqx.filter_jit
def _importance(
    params: Any,
    rest: Any,
    loss_fn: Callable[..., Array],
    batch: Any,
    num_paths: int,
    key: Array,
    num_steps: int,
    share: Array,
    progress: bool,
) -> Array:
    params, batch = refuse_derivative(
        (params, batch), "theta_importance has no derivative."
    )
    weights, unravel = ravel_pytree(vary_like(params, params, batch, key))
    bar = Progress("theta_importance", num_paths, unit="path") if progress else None

    def encode(weights: Array) -> Array:
        return jax.vmap(eqx.combine(unravel(weights), rest))(batch)

    theta = encode(weights)
    checks.shape("the batch of the encoder's results", theta, "examples", "outputs")
    start = vary_like(jax.random.normal(key, weights.shape, weights.dtype), weights)

    def curvatures(path: Array) -> Array:
        def twice(theta: Array, example: Any) -> tuple[Array, Array]:
            slope = jax.grad(
                lambda x: checks.objective("loss_fn", loss_fn(x, example, path))
            )(theta)
            return slope, slope

        # The loss enters by its quadratic model in theta, so it runs only here.
        hessians, slopes = jax.vmap(jax.jacfwd(twice, has_aux=True))(theta, batch)

        def largest(output: Array) -> Array:
            def gradient(weights: Array) -> Array:
                moved, pull_back = jax.vjp(encode, weights)
                slope = slopes + (hessians * (moved - theta)[:, None]).sum(2)
                return pull_back(output * slope / len(theta))[0]

            def step(_: Any, vector: Array) -> Array:
                norm = safe_norm(vector)
                return jax.jvp(
                    gradient, (weights,), (vector / jnp.where(norm == 0, 1, norm),)
                )[1]

            return safe_norm(lax.fori_loop(0, num_steps, step, start))

        found = jax.vmap(largest)(jnp.eye(theta.shape[1], dtype=theta.dtype))
        if bar:
            bar.update(path + 1, found.max())
        return found

    found = lax.map(curvatures, jnp.arange(num_paths, dtype=jnp.int32))
    if bar:
        bar.close(jnp.asarray(num_paths), found.max())
    peak, share = found.max(0), share.astype(found.dtype)
    found = jnp.maximum(found / jnp.where(peak == 0, 1, peak), 1e-12)
    return (1 - share) * (found / found.sum(0)).mean(1) + share / num_paths
