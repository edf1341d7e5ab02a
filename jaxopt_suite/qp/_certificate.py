"""A PAC-Bayes bound on a stochastic policy's error."""

import functools
import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.flatten_util import ravel_pytree
from jax.scipy.special import rel_entr
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from jaxopt_suite._core import checks, refuse_derivative
from jaxopt_suite.qp import _family, _learned
from jaxopt_suite.qp._family import Family
from jaxopt_suite.qp._optimality import measure
from jaxopt_suite.qp._policy import DeepFlexQP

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
        array, count = checks.real_array("scale", scale), _size(mean)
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


def _size(policy: DeepFlexQP) -> int:
    return sum(x.size for x in policy._weights.values())


def gaussian_divergence(offset: Array, log_ratio: Array) -> Array:
    """Of Gaussians whose means differ by `offset` standard deviations of the prior."""
    return (offset**2 + jnp.expm1(2 * log_ratio) - 2 * log_ratio).sum() / 2


def kl_inverse(mean: Array, budget: Array) -> Array:
    """The largest p with a Bernoulli divergence `kl(mean, p) <= budget`, rounded up."""

    def halve(_: Any, ends: tuple[Array, Array]) -> tuple[Array, Array]:
        p = (ends[0] + ends[1]) / 2
        outside = rel_entr(mean, p) + rel_entr(1 - mean, 1 - p) > budget
        return jnp.where(outside, ends[0], p), jnp.where(outside, p, ends[1])

    low = jnp.where(jnp.isnan(budget), 1, mean)
    return lax.fori_loop(0, 50, halve, (low, jnp.ones_like(low)))[1]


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

    The error after k steps from a cold start is the least `rtol` at which `solve_qp`
    would have stopped by then. The loss is `1 - log(error) / log(floor)`, clipped to
    [0, 1], where the floor is 1e-8, or 1e-5 in float32. For N problems, M draws and K
    steps, with probability `1 - delta` the expected loss at every step is at most::

        kl_inverse(kl_inverse(mean loss, log(2 K / delta) / M),
                   (KL(posterior, prior) + log(4 K sqrt(N) / delta)) / N)

    The problems must be independent draws from the family, and the prior must have been
    chosen without them; the posterior may have been trained on them. From "Deep FlexQP:
    Accelerated Nonlinear Programming via Deep Unfolding".

    Args:
        posterior: The policy to certify.
        prior: One of the same size, fixed before the problems were seen.
        problems: One dict, as for `train_policy`. A problem that is not finite or not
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
    given = posterior, prior, _family.checked(problems)
    return _certify(
        *refuse_derivative(given, "pac_bayes_bound has no derivative."),
        checks.key(key),
        checks.scalar("delta", delta, 0, 1, "()"),
        unroll_length=unroll_length,
        num_samples=checks.count("num_samples", num_samples, 1),
    )


@functools.partial(jax.jit, static_argnames=("unroll_length", "num_samples"))
def _certify(
    posterior: StochasticPolicy,
    prior: StochasticPolicy,
    problems: dict[str, Any],
    key: Array,
    delta: Array,
    *,
    unroll_length: int,
    num_samples: int,
) -> Certificate:
    family, count = _family.scaled(problems), len(problems["q"])
    floor = family[0].rtol[0]

    def draw(key: Array) -> Array:
        weight_key, problem_key = jax.random.split(key)
        index = jax.random.randint(problem_key, (), 0, count)
        problem, valid = _family.take(family, index)
        loose = problem._replace(rtol=jnp.full_like(floor, _LOOSE))
        errors = _learned.unroll(
            problem,
            posterior.sample(key=weight_key),
            unroll_length,
            lambda state: measure(loose, state.x, state.y).error * (_LOOSE / floor),
        )
        # The test's error is in multiples of the floor.
        losses = jnp.clip(jnp.log(errors) / -jnp.log(floor), 0, 1)
        return lax.cummin(jnp.where(valid & ~jnp.isnan(losses), losses, 1))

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
