"""`train_policy`: gradient descent through the unrolled ADMM."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.typing import ArrayLike

from jaxopt_suite._core import Progress, checks
from jaxopt_suite.qp import _family, _learned
from jaxopt_suite.qp._family import Family
from jaxopt_suite.qp._policy import DeepFlexQP
from jaxopt_suite.qp._problem import Problem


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
        problems: A dict of the arguments of `solve_qp` from `P` to `ub`, `h_lower` and
            `penalty`, all dense and with a leading axis of problems; a bound or a
            penalty may be one number for all. Or a list of such dicts, whose shapes may
            differ: they take turns. A problem that is not finite or not convex is
            skipped.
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
    families = [_family.scaled(_family.checked(x)) for x in listed]
    first_key, key = jax.random.split(checks.key(key))
    if init is None:
        init = DeepFlexQP(key=first_key)
    checks.instance("init", init, DeepFlexQP, "a DeepFlexQP")
    for _, valid in families:
        known = checks.concrete(valid)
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


def log_residuals(problem: Problem, policy: DeepFlexQP, count: int) -> Array:
    """Returns the log of the residuals' norm after each step, down to the tolerance."""

    def watch(state: _learned.State) -> Array:
        squares = sum((x**2).sum() for x in _learned.residuals(problem, state))
        return jnp.log(squares + problem.rtol**2) / 2

    return _learned.unroll(problem, policy, count, watch)


def clipped(value: Array, gradient: Any, valid: Array) -> tuple[Array, Any]:
    """Limits one problem's gradient to norm 1. One that is not finite gives zeros.

    Unrolled gradients have heavy tails: a single one would drown its batch.
    """
    norm = optax.tree.norm(gradient)
    usable = valid & jnp.isfinite(value) & jnp.isfinite(norm)
    gradient = jax.tree.map(lambda x: x / jnp.maximum(norm, 1), gradient)
    found = value.astype(jnp.float32), gradient
    return jax.tree.map(lambda x: jnp.where(usable, x, 0), found)


def descend(
    gradient_fn: Any,
    first: Any,
    key: Array,
    learning_rate: ArrayLike,
    *,
    num_steps: int,
    progress: bool,
) -> Any:
    """Runs Adam on `gradient_fn(parameters, step, key) -> (loss, gradient)`."""
    adam = optax.scale_by_adam(b2=0.99)
    bar = Progress("training", num_steps) if progress else None

    def advance(step: Array, carry: tuple[Any, Any, Array]) -> tuple[Any, Any, Array]:
        now, state, mean = carry
        loss, gradient = gradient_fn(now, step, jax.random.fold_in(key, step))
        updates, state = adam.update(gradient, state)
        rate = learning_rate * jnp.minimum((step + 1) / 10, 1)
        rate *= (1 + jnp.cos(jnp.pi * step / max(num_steps, 1))) / 2
        now = jax.tree.map(lambda x, dx: (x - rate * dx).astype(x.dtype), now, updates)
        mean += ((loss - mean) / jnp.minimum(step + 1, 20)).astype(mean.dtype)
        if bar:
            bar.update(step + 1, mean)
        return now, state, mean

    carry = first, adam.init(first), jnp.float32(0)
    last, _, mean = lax.fori_loop(0, num_steps, advance, carry)
    if bar:
        bar.close(jnp.int32(num_steps), mean)
    return last


@functools.partial(
    jax.jit, static_argnames=("num_steps", "unroll_length", "batch_size", "progress")
)
def _train(
    policy: DeepFlexQP,
    families: list[tuple[Problem, Array]],
    key: Array,
    learning_rate: Array,
    *,
    num_steps: int,
    unroll_length: int,
    batch_size: int,
    progress: bool,
) -> DeepFlexQP:
    def of_family(family: Any, policy: DeepFlexQP, key: Array) -> tuple[Array, Any]:
        def one(index: Array) -> tuple[Array, Any]:
            problem, valid = _family.take(family, index)
            found = jax.value_and_grad(
                lambda policy: log_residuals(problem, policy, unroll_length).mean()
            )(policy)
            return clipped(*found, valid)

        chosen = jax.random.randint(key, (batch_size,), 0, len(family[1]))
        return jax.tree.map(lambda x: x.mean(0), lax.map(one, chosen))

    def gradient(policy: DeepFlexQP, step: Array, key: Array) -> tuple[Array, Any]:
        branches = [functools.partial(of_family, x) for x in families]
        return lax.switch(step % len(families), branches, policy, key)

    return descend(
        gradient, policy, key, learning_rate, num_steps=num_steps, progress=progress
    )
