"""A PAC-Bayes bound on a stochastic policy's error, and training on that bound."""

import functools
import math
import operator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jax.flatten_util import ravel_pytree
from jax.scipy.special import rel_entr
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from jaxopt_suite._core import checks, fori_loop, jit, refuse_derivative
from jaxopt_suite.qp._constants import precision_of
from jaxopt_suite.qp._flexqp import Iterate
from jaxopt_suite.qp._optimality import measure
from jaxopt_suite.qp._policy._families import Family, Scaled, checked, count_of, scaled
from jaxopt_suite.qp._policy._method import unroll
from jaxopt_suite.qp._policy._network import DeepFlexQP
from jaxopt_suite.qp._policy._training import (
    clipped,
    log_residuals,
    run_adam,
    train_policy,
)

# Adam's batch size and peak learning rate for the posterior.
_BATCH_SIZE, _LEARNING_RATE = 8, 3e-3
# The error is measured at this tolerance, so that the test clears the noise from zeros
# as early as it would in a solve.
_LOOSE = 1e-3


class StochasticPolicy(eqx.Module):
    """A `DeepFlexQP` whose weights are independent Gaussians.

    Args:
        mean: The policy with the mean weights.
        scale: Their standard deviation: one number, or a vector with one for each.

    Examples:
        >>> import jax
        >>> from jaxopt_suite import qp
        >>> noisy = qp.StochasticPolicy(qp.DeepFlexQP.pretrained(), 0.01)
        >>> type(noisy.sample(key=jax.random.key(0))).__name__
        'DeepFlexQP'
    """

    mean: DeepFlexQP
    scale: Float[Array, " weights"]

    def __init__(self, mean: DeepFlexQP, scale: ArrayLike) -> None:
        checks.instance("mean", mean, DeepFlexQP, "a DeepFlexQP")
        checks.in_range("scale", scale, ends="()")
        array, count = checks.real_array("scale", scale), optax.tree.size(mean)
        if array.ndim:
            checks.shape("scale", array, count, because="or be a scalar")
        self.mean = mean
        self.scale = jnp.broadcast_to(jnp.asarray(array, jnp.float32), count)

    def sample(self, *, key: Array) -> DeepFlexQP:
        """Draws a policy. A certificate holds for a new draw for each problem."""
        mean, unravel = ravel_pytree(self.mean)
        noise = jax.random.normal(checks.key(key), mean.shape, mean.dtype)
        return unravel(mean + self.scale * noise)


class Certificate(eqx.Module):
    """What `pac_bayes_bound` proves. Entry k - 1 of each vector is for k steps.

    Attributes:
        bounds: Upper bounds on the expected loss on a new problem. All hold at once.
        losses: The mean losses on the problems given.
        divergence: The Kullback-Leibler divergence of the posterior from the prior.
        floor: The error at which the loss is 0.
    """

    bounds: Float[Array, " steps"]
    losses: Float[Array, " steps"]
    divergence: Float[Array, ""]
    floor: Float[Array, ""]

    @property
    def bound(self) -> Array:
        """The bound after the last step."""
        return self.bounds[..., -1]

    @property
    def errors(self) -> Array:
        """The bounds on the geometric mean of the error, clipped to [floor, 1]."""
        return self.floor[..., None] ** (1 - self.bounds)

    def budget(self, error: float) -> int:
        """Returns the fewest steps whose certified error is at most `error`.

        Call it outside `jit`.

        Raises:
            ValueError: If no step's bound is that low.
        """
        checks.in_range("error", error, 0, 1, "()")
        errors = np.asarray(self.errors)
        checks.shape("The certificate's bounds", self.bounds, "steps")
        if not (errors <= error).any():
            raise ValueError(
                f"error must be at least {errors.min():.3g}, the least certified "
                f"within {len(errors)} steps, got {error}. Certify more steps or more "
                "problems, or train for longer."
            )
        return int(np.argmax(errors <= error)) + 1


def gaussian_divergence(offset: Array, log_ratio: Array) -> Array:
    """Of Gaussians whose means differ by `offset` standard deviations of the prior."""
    return (offset**2 + jnp.expm1(2 * log_ratio) - 2 * log_ratio).sum() / 2


def kl_inverse(mean: Array, budget: Array) -> Array:
    """The largest p with a Bernoulli divergence `kl(mean, p) <= budget`, rounded up."""

    def halve(_: Any, ends: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = ends
        p = (low + high) / 2
        outside = rel_entr(mean, p) + rel_entr(1 - mean, 1 - p) > budget
        return jnp.where(outside, low, p), jnp.where(outside, p, high)

    low = jnp.where(jnp.isnan(budget), 1, mean)
    _, high = fori_loop(0, 50, halve, (low, jnp.ones_like(low)))
    return high


def _draw(family: Scaled, key: Array) -> tuple[Scaled, Array]:
    """Returns a random problem, and a key for the weights."""
    weight_key, problem_key = jax.random.split(key)
    index = jax.random.randint(problem_key, (), 0, len(family.valid))
    return family.at(index), weight_key


def confidence(count: int, unroll_length: int, delta: ArrayLike) -> Array:
    """Maurer's term, with half of delta shared among the steps."""
    return jnp.log(4 * math.sqrt(count) * unroll_length / delta)


def pac_bayes_bound(
    posterior: StochasticPolicy,
    prior: StochasticPolicy,
    problems: Family,
    *,
    key: Array,
    unroll_length: int = 30,
    num_samples: int = 2000,
    delta: ArrayLike = 0.01,
) -> Certificate:
    """Bounds a stochastic policy's expected loss on new problems of a family.

    Each problem starts from its `init`, if it has one. The error after k steps is the
    least `rtol` at which `solve_qp` would have stopped by then, or a bound on it above
    1e-3. For a `control.StageQP` it is the least fraction of the start's residual that
    a step has left. The loss is `1 - log(error) / log(floor)`, clipped to [0, 1], where
    the floor is 1e-8, or 1e-5 in float32. For N problems, M draws and K steps, with
    probability `1 - delta` the expected loss at every step is at most::

        kl_inverse(kl_inverse(mean loss, log(2 K / delta) / M),
                   (KL(posterior, prior) + log(4 K sqrt(N) / delta)) / N)

    The problems must be independent draws from the family, and the prior must have been
    chosen without them; the posterior may have been trained on them. From "Deep FlexQP:
    Accelerated Nonlinear Programming via Deep Unfolding".

    Args:
        posterior: The policy to certify.
        prior: One of the same size, fixed before the problems were seen.
        problems: One family, as for `train_policy`. A problem that is not finite or not
            convex has the loss 1.
        key: For the draws.
        unroll_length: K, at most the policy's horizon.
        num_samples: M. Each draw is a policy and one of the problems.
        delta: The probability that the bound may fail, in (0, 1).

    Returns:
        A `Certificate`.

    Examples:
        >>> import jax
        >>> import numpy as np
        >>> from jaxopt_suite import qp
        >>> q = np.random.default_rng(0).normal(size=(1000, 3))
        >>> problems = {"P": np.tile(np.eye(3), (1000, 1, 1)), "q": q, "lb": 0 * q}
        >>> noisy = qp.StochasticPolicy(qp.DeepFlexQP.pretrained(), 0.003)
        >>> found = qp.pac_bayes_bound(noisy, noisy, problems, key=jax.random.key(0))
        >>> print(found.bound < 0.1, found.budget(1e-3) < 30)
        True True
    """
    checks.instance("posterior", posterior, StochasticPolicy, "a StochasticPolicy")
    checks.instance("prior", prior, StochasticPolicy, "a StochasticPolicy")
    if posterior.mean.hidden_size != prior.mean.hidden_size:
        raise ValueError(
            f"prior must have the posterior's hidden_size "
            f"{posterior.mean.hidden_size}, got {prior.mean.hidden_size}."
        )
    unroll_length = checks.count("unroll_length", unroll_length, 1)
    checks.in_range("unroll_length", unroll_length, 1, posterior.mean.horizon, "[]")
    given = posterior, prior, checked(problems)
    posterior, prior, family = refuse_derivative(
        given, "pac_bayes_bound has no derivative."
    )
    return _certify(
        posterior,
        prior,
        family,
        checks.key(key),
        checks.scalar("delta", delta, 0, 1, "()"),
        unroll_length=unroll_length,
        num_samples=checks.count("num_samples", num_samples, 1),
    )


@functools.partial(jit, static_argnames=("unroll_length", "num_samples"))
def _certify(
    posterior: StochasticPolicy,
    prior: StochasticPolicy,
    problems: Family,
    key: Array,
    delta: Array,
    *,
    unroll_length: int,
    num_samples: int,
) -> Certificate:
    family, count = scaled(problems, differentiable=False), count_of(problems)
    floor = jnp.asarray(precision_of(family.x).policy_floor, family.x.dtype)

    def draw(key: Array) -> Array:
        one, weight_key = _draw(family, key)

        def error(now: Iterate) -> Array:
            if one.first is not None:
                return one.reduction(now.x, now.Cx, now.y) / floor
            loose = one.problem._replace(rtol=jnp.full_like(floor, _LOOSE))
            return measure(loose, now.x, now.y).error * (_LOOSE / floor)

        errors = unroll(one, posterior.sample(key=weight_key), unroll_length, error)
        # The test's error is in multiples of the floor.
        losses = jnp.clip(jnp.log(errors) / -jnp.log(floor), 0, 1)
        return lax.cummin(jnp.where(one.valid & ~jnp.isnan(losses), losses, 1))

    losses = lax.map(draw, jax.random.split(key, num_samples)).mean(0)
    offset = ravel_pytree(posterior.mean)[0] - ravel_pytree(prior.mean)[0]
    divergence = gaussian_divergence(
        offset.astype(floor.dtype) / prior.scale,
        jnp.log(posterior.scale.astype(floor.dtype) / prior.scale),
    )
    delta = jnp.where((delta > 0) & (delta < 1), delta, jnp.nan).astype(floor.dtype)
    sampled = kl_inverse(losses, jnp.log(2 * unroll_length / delta) / num_samples)
    gap = (divergence + confidence(count, unroll_length, delta)) / count
    return Certificate(kl_inverse(sampled, gap), losses, divergence, floor)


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
        problems: One family of independent problems, as for `train_policy`. A bound
            below 0.1 takes some hundreds.
        key: For the split, the training and the certificate.
        init: The policy to start from, which must not have seen these problems.
        prior_share: The fraction of the problems that the prior gets.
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
    problems = checked(problems)
    count = count_of(problems)
    checks.instance("prior_share", prior_share, float, "a Python float")
    checks.in_range("prior_share", prior_share, 0, 1, "()")
    if not 0 < round(prior_share * count) < count:
        raise ValueError(
            f"prior_share must leave problems for both parts, got {prior_share} of "
            f"{count}."
        )
    keys = jax.random.split(checks.key(key), 5)
    order_key, prior_key, posterior_key, bound_key, init_key = keys
    init = DeepFlexQP(key=init_key) if init is None else init
    checks.instance("init", init, DeepFlexQP, "a DeepFlexQP")
    # All is checked before minutes go into training.
    unroll_length = checks.count("unroll_length", unroll_length, 1)
    checks.in_range("unroll_length", unroll_length, 1, init.horizon, "[]")
    checks.count("num_samples", num_samples, 1)
    checks.count("prior_steps", prior_steps)
    checks.count("num_steps", num_steps)
    checks.scalar("scale", scale, ends="()")
    checks.scalar("delta", delta, 0, 1, "()")

    order = jax.random.permutation(order_key, count)
    for_prior, for_bound = (
        jax.tree.map(operator.itemgetter(part), jax.device_put(problems))
        for part in jnp.split(order, [round(prior_share * count)])
    )
    shared: dict[str, Any] = {"unroll_length": unroll_length, "progress": progress}
    mean = train_policy(
        for_prior, key=prior_key, init=init, num_steps=prior_steps, **shared
    )
    prior = StochasticPolicy(mean, scale)
    posterior = _train_posterior(
        prior, scaled(for_bound), posterior_key, delta, num_steps=num_steps, **shared
    )
    return posterior, pac_bayes_bound(
        posterior,
        prior,
        for_bound,
        key=bound_key,
        unroll_length=unroll_length,
        num_samples=num_samples,
        delta=delta,
    )


@functools.partial(jit, static_argnames=("num_steps", "unroll_length", "progress"))
def _train_posterior(
    prior: StochasticPolicy,
    family: Scaled,
    key: Array,
    delta: ArrayLike,
    *,
    num_steps: int,
    unroll_length: int,
    progress: bool,
) -> StochasticPolicy:
    """Works on the offsets and log ratios of `gaussian_divergence`."""
    (center, unravel), count = ravel_pytree(prior.mean), len(family.valid)

    def posterior(moved: Array) -> StochasticPolicy:
        offset, log_ratio = moved
        mean = unravel(center + prior.scale * offset)
        return StochasticPolicy(mean, prior.scale * jnp.exp(log_ratio))

    def bound(loss: Array, moved: Array) -> Array:
        total = gaussian_divergence(*moved) + confidence(count, unroll_length, delta)
        half = total / count / 2
        return (jnp.sqrt(loss + half) + jnp.sqrt(half)) ** 2

    def gradient(moved: Array, step: Array) -> tuple[Array, Array]:
        def one(key: Array) -> tuple[Array, Array]:
            problem, weight_key = _draw(family, key)

            def loss(moved: Array) -> Array:
                policy = posterior(moved).sample(key=weight_key)
                least = log_residuals(problem, policy, unroll_length).min()
                return jnp.clip(
                    1 - least / math.log(precision_of(least).policy_floor), 0, 1
                )

            return clipped(*jax.value_and_grad(loss)(moved), problem.valid)

        keys = jax.random.split(jax.random.fold_in(key, step), _BATCH_SIZE)
        loss, slope = (x.mean(0) for x in lax.map(one, keys))
        value, (weight, rest) = jax.value_and_grad(bound, (0, 1))(loss, moved)
        return value, (weight * slope + rest).astype(moved.dtype)

    first = jnp.zeros((2, len(center)), jnp.float32)
    return posterior(run_adam(gradient, first, _LEARNING_RATE, num_steps, progress))
