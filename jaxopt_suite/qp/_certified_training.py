"""`train_certified_policy`: training a stochastic policy on its PAC-Bayes bound."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.flatten_util import ravel_pytree
from jax.typing import ArrayLike
from jaxtyping import Array

from jaxopt_suite._core import checks
from jaxopt_suite.qp import _family, _training
from jaxopt_suite.qp._certificate import (
    Certificate,
    StochasticPolicy,
    confidence,
    gaussian_divergence,
    pac_bayes_bound,
)
from jaxopt_suite.qp._family import Family
from jaxopt_suite.qp._policy import DeepFlexQP
from jaxopt_suite.qp._problem import Problem


def train_certified_policy(
    problems: Family,
    *,
    key: Array,
    init: DeepFlexQP | None = None,
    prior_share: float = 0.3,
    scale: ArrayLike = 0.003,
    prior_steps: int = 500,
    num_steps: int = 200,
    unroll_length: int = 30,
    num_samples: int = 2000,
    delta: ArrayLike = 0.01,
    progress: bool = False,
) -> tuple[StochasticPolicy, Certificate]:
    """Trains a stochastic policy on its PAC-Bayes bound, and certifies it.

    The problems are split at random. `train_policy` trains the prior's mean on one
    part. On the other, Adam trains the posterior's means and scales to lower
    `(sqrt(loss + c / 2) + sqrt(c / 2))^2`, a smooth form of the last step's bound,
    where c is the second argument of the outer `kl_inverse` in `pac_bayes_bound`. That
    function then sees the second part alone. From "Deep FlexQP: Accelerated Nonlinear
    Programming via Deep Unfolding".

    Args:
        problems: One dict of independent problems, as for `train_policy`. A bound below
            0.1 takes some hundreds.
        key: For the split, the training and the certificate.
        init: The policy to start from, which must not have seen these problems.
        prior_share: The share of the problems that the prior gets.
        scale: The standard deviation of the prior's weights.
        prior_steps: The number of Adam's steps for the prior.
        num_steps: That for the posterior.
        unroll_length: The number of ADMM steps to train and to certify.
        num_samples: As for `pac_bayes_bound`.
        delta: The probability that the bound may fail.
        progress: Whether to show bars.

    Returns:
        The posterior and its `Certificate`.

    Examples:
        >>> import jax
        >>> from jaxopt_suite import qp
        >>> policy, certificate = qp.train_certified_policy(
        ...     problems, key=jax.random.key(0)
        ... )  # doctest: +SKIP
        >>> steps = certificate.budget(1e-4)  # doctest: +SKIP
    """
    problems = _family.checked(problems)
    count = len(problems["q"])
    checks.instance("prior_share", prior_share, float, "a Python float")
    checks.in_range("prior_share", prior_share, 0, 1, "()")
    if not 0 < round(prior_share * count) < count:
        raise ValueError(
            f"prior_share must leave problems for both parts, got {prior_share} of "
            f"{count}."
        )
    keys = jax.random.split(checks.key(key), 5)
    init = DeepFlexQP(key=keys[4]) if init is None else init
    checks.instance("init", init, DeepFlexQP, "a DeepFlexQP")
    # All is checked before minutes go into training.
    checks.in_range(
        "unroll_length",
        checks.count("unroll_length", unroll_length, 1),
        1,
        init.horizon,
        "[]",
    )
    checks.count("num_samples", num_samples, 1)
    checks.count("prior_steps", prior_steps)
    checks.count("num_steps", num_steps)
    checks.scalar("scale", scale, ends="()")
    checks.scalar("delta", delta, 0, 1, "()")

    parts = jnp.split(
        jax.random.permutation(keys[0], count), [round(prior_share * count)]
    )
    for_prior, for_bound = (_family.take(jax.device_put(problems), x) for x in parts)
    shared: dict[str, Any] = {"unroll_length": unroll_length, "progress": progress}
    mean = _training.train_policy(
        for_prior, key=keys[1], init=init, num_steps=prior_steps, **shared
    )
    prior = StochasticPolicy(mean, scale)
    posterior = _train_posterior(
        prior, _family.scaled(for_bound), keys[2], delta, num_steps=num_steps, **shared
    )
    return posterior, pac_bayes_bound(
        posterior,
        prior,
        for_bound,
        key=keys[3],
        unroll_length=unroll_length,
        num_samples=num_samples,
        delta=delta,
    )


@functools.partial(jax.jit, static_argnames=("num_steps", "unroll_length", "progress"))
def _train_posterior(
    prior: StochasticPolicy,
    family: tuple[Problem, Array],
    key: Array,
    delta: Array,
    *,
    num_steps: int,
    unroll_length: int,
    progress: bool,
) -> StochasticPolicy:
    """Works on the offsets and log ratios of `gaussian_divergence`."""
    (center, unravel), count = ravel_pytree(prior.mean), len(family[1])

    def posterior(moved: Array) -> StochasticPolicy:
        mean = unravel(center + prior.scale * moved[0])
        return StochasticPolicy(mean, prior.scale * jnp.exp(moved[1]))

    def bound(loss: Array, moved: Array) -> Array:
        half = (
            (gaussian_divergence(*moved) + confidence(count, unroll_length, delta))
            / count
            / 2
        )
        return (jnp.sqrt(loss + half) + jnp.sqrt(half)) ** 2

    def gradient(moved: Array, _: Array, key: Array) -> tuple[Array, Array]:
        def one(key: Array) -> tuple[Array, Array]:
            weight_key, problem_key = jax.random.split(key)
            index = jax.random.randint(problem_key, (), 0, count)
            problem, valid = _family.take(family, index)

            def loss(moved: Array) -> Array:
                policy = posterior(moved).sample(key=weight_key)
                least = _training.log_residuals(problem, policy, unroll_length).min()
                return jnp.clip(1 - least / jnp.log(problem.rtol), 0, 1)

            return _training.clipped(*jax.value_and_grad(loss)(moved), valid)

        loss, slope = (x.mean(0) for x in lax.map(one, jax.random.split(key, 8)))
        value, (weight, rest) = jax.value_and_grad(bound, (0, 1))(loss, moved)
        return value, weight * slope + rest

    first = jnp.zeros((2, len(center)), jnp.float32)
    return posterior(
        _training.descend(
            gradient, first, key, 3e-3, num_steps=num_steps, progress=progress
        )
    )
