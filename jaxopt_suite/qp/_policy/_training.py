"""`train_policy`: gradient descent through the unrolled ADMM."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.typing import ArrayLike

from jaxopt_suite._core import checks, jit
from jaxopt_suite._numerics import descend
from jaxopt_suite.qp._flexqp import Iterate
from jaxopt_suite.qp._policy._families import Family, Scaled, checked, scaled
from jaxopt_suite.qp._policy._method import residuals, unroll
from jaxopt_suite.qp._policy._network import DeepFlexQP

_WARM_UP = 10  # of Adam's steps


def train_policy(
    problems: Family | Sequence[Family],
    *,
    key: Array,
    init: DeepFlexQP | None = None,
    num_steps: int = 500,
    unroll_length: int = 20,
    batch_size: int = 8,
    learning_rate: ArrayLike = 1e-2,
    progress: bool = False,
) -> DeepFlexQP:
    """Trains a `DeepFlexQP` on your own family of problems.

    Adam minimizes the logarithm of the residuals, averaged over the unrolled steps of
    the ADMM, so no solutions are needed. Train on small problems: a policy carries over
    to larger ones of the same kind. From "Deep FlexQP: Accelerated Nonlinear
    Programming via Deep Unfolding".

    Args:
        problems: A dict of the arguments of `solve_qp` from `P` to `ub`, `h_lower`,
            `penalty` and `init`, all dense and with a leading axis of problems; a bound
            or a penalty may be one number for all. Or a batch of `control.StageQP`. Or
            a list of either, whose shapes may differ: they take turns. A problem that
            is not finite or not convex is skipped.
        key: For the first weights and the batches.
        init: The policy to start from, which also sets `hidden_size`, `horizon` and
            `refactor_every`. By default a new one. Start from
            `DeepFlexQP.pretrained()` to need fewer steps.
        num_steps: The number of Adam's steps.
        unroll_length: The number of ADMM steps to differentiate through.
        batch_size: The number of problems in each of Adam's steps.
        learning_rate: Adam's, at its peak. It falls along a cosine.
        progress: Whether to show a bar with the loss.

    Returns:
        The trained policy.

    Examples:
        >>> import jax
        >>> import numpy as np
        >>> from jaxopt_suite import qp
        >>> q = np.random.default_rng(0).normal(size=(50, 3))
        >>> problems = {"P": np.tile(np.eye(3), (50, 1, 1)), "q": q, "lb": 0}
        >>> qp.train_policy(problems, key=jax.random.key(0), num_steps=20).horizon
        100
    """
    listed = problems if isinstance(problems, list | tuple) and problems else [problems]
    families = [scaled(checked(x)) for x in listed]
    first_key, key = jax.random.split(checks.key(key))
    if init is None:
        init = DeepFlexQP(key=first_key)
    checks.instance("init", init, DeepFlexQP, "a DeepFlexQP")
    for family in families:
        known = checks.concrete(family.valid)
        if known is not None and not known.any():
            raise ValueError("problems must hold a finite and convex one, got none.")
    return _train(
        init,
        families,
        key,
        checks.scalar("learning_rate", learning_rate, ends="()"),
        num_steps=checks.count("num_steps", num_steps),
        unroll_length=checks.count("unroll_length", unroll_length, 1),
        batch_size=checks.count("batch_size", batch_size, 1),
        progress=checks.flag("progress", progress),
    )


def log_residuals(one: Scaled, policy: DeepFlexQP, count: int) -> Array:
    """Returns the log of the residuals' norm after each step, down to the tolerance."""

    def watch(now: Iterate) -> Array:
        unit = 1 if one.first is None else one.first
        squares = sum(((x / unit) ** 2).sum() for x in residuals(one.problem, now))
        return jnp.log(squares + (one.problem.rtol / unit) ** 2) / 2

    return unroll(one, policy, count, watch)


def clipped(value: Array, gradient: Any, valid: Array) -> tuple[Array, Any]:
    """Limits one problem's gradient to norm 1. One that is not finite gives zeros.

    Unrolled gradients have heavy tails: a single one would dominate its batch.
    """
    norm = optax.tree.norm(gradient)
    usable = valid & jnp.isfinite(value) & jnp.isfinite(norm)
    gradient = jax.tree.map(lambda x: x / jnp.maximum(norm, 1), gradient)
    found = value.astype(jnp.float32), gradient
    return jax.tree.map(lambda x: jnp.where(usable, x, 0), found)


def run_adam(
    gradient_fn: Callable[[Any, Array], tuple[Array, Any]],
    params: Any,
    learning_rate: Any,
    num_steps: int,
    progress: bool,
) -> Any:
    """Descends on `gradient_fn(params, step) -> (loss, gradient)`."""
    warm_up = optax.linear_schedule(1 / _WARM_UP, 1, _WARM_UP - 1)
    decay = optax.cosine_decay_schedule(learning_rate, max(num_steps, 1))
    adam = optax.adam(lambda step: jnp.multiply(warm_up(step), decay(step)), b2=0.99)
    steps, label = jnp.arange(num_steps), "training" if progress else None
    return descend(
        gradient_fn, adam, params, steps, has_grad=True, progress=label
    ).params


@functools.partial(
    jit, static_argnames=("num_steps", "unroll_length", "batch_size", "progress")
)
def _train(
    policy: DeepFlexQP,
    families: list[Scaled],
    key: Array,
    learning_rate: Array,
    *,
    num_steps: int,
    unroll_length: int,
    batch_size: int,
    progress: bool,
) -> DeepFlexQP:
    def of_family(family: Scaled, policy: DeepFlexQP, key: Array) -> tuple[Array, Any]:
        def one(index: Array) -> tuple[Array, Any]:
            problem = family.at(index)
            found = jax.value_and_grad(
                lambda policy: log_residuals(problem, policy, unroll_length).mean()
            )(policy)
            return clipped(*found, problem.valid)

        chosen = jax.random.randint(key, (batch_size,), 0, len(family.valid))
        return jax.tree.map(lambda x: x.mean(0), lax.map(one, chosen))

    def gradient(policy: DeepFlexQP, step: Array) -> tuple[Array, Any]:
        branches = [functools.partial(of_family, x) for x in families]
        own_key = jax.random.fold_in(key, step)
        return lax.switch(step % len(families), branches, policy, own_key)

    return run_adam(gradient, policy, learning_rate, num_steps, progress)
