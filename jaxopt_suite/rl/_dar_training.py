"""DAR's online loop of sampling, scoring and updating."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.typing import ArrayLike

from jaxopt_suite._core import Progress, checks
from jaxopt_suite._kernels import vary_like
from jaxopt_suite._numerics import apply_finite_gradients
from jaxopt_suite.rl._advantages import group_advantages
from jaxopt_suite.rl._arguments import floats, split_trainable
from jaxopt_suite.rl._dual_kl import dar_loss, strengths


def train_dar(
    sample_fn: Callable[..., Any],
    log_prob_fn: Callable[..., Array],
    reward_fn: Callable[..., Array],
    params: Any,
    optimizer: optax.GradientTransformation,
    *,
    key: Array,
    num_steps: int,
    alpha: ArrayLike = 0.1,
    beta: ArrayLike = 0.05,
    max_weight: ArrayLike = 20.0,
    normalize_weights: bool = False,
    scale: str = "batch",
    reference: Any = None,
    filter_spec: Any = None,
    args: tuple[Any, ...] = (),
    progress: bool = False,
) -> tuple[Any, dict[str, Array]]:
    """Draws answers, scores them and takes a step on `dar_loss`, in one compiled loop.

    From "Unifying Stable Optimization and Reference Regularization in RLHF".

    Args:
        sample_fn: `sample_fn(params, key, *args)` picks P prompts and draws K answers
            to each, K being 2 or more. It may return any pytree of arrays.
        log_prob_fn: `log_prob_fn(params, samples, *args)` gives shape (P, K).
        reward_fn: `reward_fn(samples, *args)` gives shape (P, K). A reward that runs in
            Python goes through `jax.pure_callback`.
        params: A pytree or an Equinox model.
        optimizer: Any optax optimizer.
        key: A random key.
        num_steps: The number of batches, each of which gives one step.
        alpha: As in `dar_loss`.
        beta: As in `dar_loss`.
        max_weight: As in `dar_loss`.
        normalize_weights: As in `dar_loss`.
        scale: As in `group_advantages`.
        reference: The starting policy's parameters. By default `params`.
        filter_spec: Picks the leaves that train, as in `eqx.partition`. By default
            every float array does.
        args: More arguments of the three functions, such as frozen weights.
        progress: Shows a bar with the mean reward.

    Returns:
        The trained parameters, and a dict with a value for each step: `loss`, `reward`,
        `kl`, `clipped_share`, `effective_sample_size` and `skipped_share`. The last is
        that of the prompts left out, as one of their rewards was not finite. A step
        with no prompt left, or whose loss or gradient is not finite, is skipped and has
        a `loss` of NaN.

    Examples:
        >>> import jax
        >>> import optax
        >>> from jaxopt_suite import rl
        >>> logits, history = rl.train_dar(
        ...     lambda logits, key: jax.random.categorical(key, logits, shape=(4, 4)),
        ...     lambda logits, arms: jax.nn.log_softmax(logits)[arms],
        ...     lambda arms: arms == 2,
        ...     jax.numpy.zeros(3), optax.sgd(0.1), key=jax.random.key(0), num_steps=20,
        ... )
        >>> int(logits.argmax())
        2
    """
    fns = {"sample_fn": sample_fn, "log_prob_fn": log_prob_fn, "reward_fn": reward_fn}
    for name, fn in fns.items():
        checks.function(name, fn)
    checks.optimizer("optimizer", optimizer)
    moving, fixed = split_trainable(params, filter_spec)
    alpha, beta = strengths(alpha, beta, checks.float_dtype(*jax.tree.leaves(moving)))
    settings = {
        "alpha": alpha,
        "beta": beta,
        "max_weight": checks.scalar("max_weight", max_weight, ends="(]"),
        "normalize_weights": normalize_weights,
    }
    moving, history = _train(
        (sample_fn, log_prob_fn, reward_fn),
        optimizer,
        (moving, fixed, reference),
        checks.key(key),
        checks.count("num_steps", num_steps, 1),
        settings,
        scale,
        checks.arguments(args),
        checks.flag("progress", progress),
    )
    return eqx.combine(moving, fixed), history


@eqx.filter_jit
def _train(
    fns: tuple[Callable[..., Any], ...],
    optimizer: optax.GradientTransformation,
    models: tuple[Any, Any, Any],
    key: Array,
    num_steps: int,
    settings: dict[str, Any],
    scale: str,
    args: tuple[Any, ...],
    progress: bool,
) -> tuple[Any, dict[str, Array]]:
    sample_fn, log_prob_fn, reward_fn = fns
    moving, fixed, reference = models
    reference = eqx.combine(moving, fixed) if reference is None else reference
    bar = Progress("train_dar", num_steps) if progress else None

    def step(carry: tuple[Any, Any], i: Array) -> tuple[Any, dict[str, Array]]:
        params = eqx.combine(carry[0], fixed)
        samples = sample_fn(params, jax.random.fold_in(key, i), *args)
        results = {
            "the result of log_prob_fn": log_prob_fn(reference, samples, *args),
            "the result of reward_fn": reward_fn(samples, *args),
        }
        logp_ref, rewards = floats(**results)
        checks.shape("the result of log_prob_fn", logp_ref, "P", "K")
        checks.count("K, the number of answers to a prompt,", rewards.shape[1], 2)
        scored = jnp.isfinite(rewards).all(1, keepdims=True)
        mask = jnp.broadcast_to(scored, rewards.shape)
        share = scored.mean(dtype=rewards.dtype)
        advantages = group_advantages(jnp.where(mask, rewards, 0), scale=scale)
        if scale == "batch":  # the zeros must not count in the spread
            advantages *= jnp.sqrt(share)

        def loss_fn(moving: Any) -> tuple[Array, dict[str, Array]]:
            logp = log_prob_fn(eqx.combine(moving, fixed), samples, *args)
            return dar_loss(logp, logp_ref, logp, advantages, mask, **settings)

        (loss, aux), grads = jax.value_and_grad(loss_fn, has_aux=True)(carry[0])
        loss = jnp.where(scored.any(), loss, jnp.nan)
        moving, state, loss = apply_finite_gradients(optimizer, *carry, loss, grads)
        del aux["weights"]
        reward = jnp.mean(rewards, where=mask)
        if bar:
            bar.update(i + 1, reward)
        figures = {"loss": loss, "reward": reward, "skipped_share": 1 - share}
        return (moving, state), aux | figures

    inputs = eqx.filter((models, key, settings, args), eqx.is_array)
    start = vary_like((moving, optimizer.init(moving)), inputs)
    (moving, _), history = lax.scan(step, start, jnp.arange(num_steps))
    if bar:
        bar.close(jnp.asarray(num_steps), history["reward"][-1])
    return moving, history
