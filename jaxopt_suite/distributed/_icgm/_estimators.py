"""Estimates of the mean gradient from one round of sampled clients."""

import abc
import dataclasses
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxopt_suite._core import checks, cond, settings
from jaxopt_suite.distributed._icgm._federated import Clients, Ledger


@dataclasses.dataclass(frozen=True)
class Round:
    """What a `GradientEstimator` may ask in one round. Points are flat vectors.

    Attributes:
        x: The point whose gradient is wanted.
        last_x: The point of the round before.
        chosen: The sampled clients.
        key: A random key for the estimator's own use.
    """

    x: Array
    last_x: Array
    chosen: Array
    key: Array
    _clients: Clients

    @property
    def num_clients(self) -> int:
        """The number of all clients."""
        return self._clients.count

    @property
    def full_pass(self) -> Ledger:
        """The cost of `mean_gradient` or `all_gradients`."""
        return self._clients.full_pass

    def gradients(self, x: Array) -> Array:
        """Returns the sampled clients' gradients, (sampled, unknowns)."""
        clients = self._clients
        return clients.some(self.chosen, lambda data: clients.gradient(x, data))

    def mean_gradient(self, x: Array) -> Array:
        """Returns the mean gradient of all clients."""
        return self._clients.mean_gradient(x)

    def all_gradients(self, x: Array) -> Array:
        """Returns every client's gradient, (clients, unknowns)."""
        return self._clients.all_gradients(x)


class GradientEstimator(eqx.Module):
    """The base class of estimators for `icgm`. Subclass it to bring your own.

    Both methods return the estimate of the mean gradient at `round.x`, a state of
    arrays, and the `Ledger` of what they used.

    Examples:
        >>> from jaxopt_suite import distributed
        >>> class Sampled(distributed.GradientEstimator):
        ...     def init(self, round):
        ...         return round.mean_gradient(round.x), None, round.full_pass
        ...     def update(self, state, round, gradients):
        ...         return gradients.mean(0), state, distributed.Ledger()
        >>> estimator = distributed.RecursiveGradient(Sampled())
    """

    @abc.abstractmethod
    def init(self, round: Round) -> tuple[Array, Any, Ledger]:
        """Starts at the first point. Nothing has been charged for this round."""

    @abc.abstractmethod
    def update(
        self, state: Any, round: Round, gradients: Array
    ) -> tuple[Array, Any, Ledger]:
        """Gets `round.gradients(round.x)`, which is charged already with the round."""


def _or_sampled_fraction(fraction: Array | None, round: Round) -> Array:
    """Fills in the default. A traced number out of range becomes NaN."""
    default = len(round.chosen) / round.num_clients
    fraction = jnp.asarray(default if fraction is None else fraction, round.x.dtype)
    return jnp.where((fraction >= 0) & (fraction <= 1), fraction, jnp.nan)


def _times(condition: Array, ledger: Ledger) -> Ledger:
    return Ledger(*(jnp.where(condition, count, 0) for count in ledger))


class SAGAState(NamedTuple):
    """Each client's last gradient, and their mean."""

    count: Array
    table: Array
    mean: Array


class SAGA(GradientEstimator):
    """Corrects the sample by each client's last gradient b.

    The estimate is `mean(g - b)[sampled] + mean(b)`. It stores one gradient for each
    client.

    Args:
        num_full_passes: At how many of the first points all clients are asked: 2, 1 or
            0. With 0 the stored gradients start as zeros.

    Examples:
        >>> from jaxopt_suite import distributed
        >>> never_all = distributed.SAGA(num_full_passes=0)
        >>> estimator = distributed.RecursiveGradient(never_all)
    """

    num_full_passes: int = eqx.field(static=True)

    def __init__(self, *, num_full_passes: int = 2) -> None:
        self.num_full_passes = checks.count("num_full_passes", num_full_passes)
        if num_full_passes > 2:
            raise ValueError(
                f"num_full_passes must be 0, 1 or 2, got {num_full_passes}."
            )

    def init(self, round: Round) -> tuple[Array, SAGAState, Ledger]:
        """Fills the table."""
        if self.num_full_passes:
            table, ledger = round.all_gradients(round.x), round.full_pass
            estimate = table.mean(0)
        else:
            gradients = round.gradients(round.x)
            table = jnp.zeros((round.num_clients, len(round.x)), round.x.dtype)
            table = table.at[round.chosen].set(gradients)
            estimate, ledger = gradients.mean(0), Ledger(random_rounds=1, local_calls=1)
        return estimate, SAGAState(jnp.int32(0), table, table.mean(0)), ledger

    def update(
        self, state: SAGAState, round: Round, gradients: Array
    ) -> tuple[Array, SAGAState, Ledger]:
        """Corrects the sample, and stores it."""
        count, table, mean = state
        again = (count == 1) & (self.num_full_passes == 2)
        if self.num_full_passes == 2:
            table = cond(again, lambda: round.all_gradients(round.x), lambda: table)
        # Rounding makes a running mean drift.
        period = -(-round.num_clients // len(gradients))
        mean = cond(again | (count % period == 0), lambda: table.mean(0), lambda: mean)
        change = gradients - table[round.chosen]
        state = SAGAState(
            count + 1,
            table.at[round.chosen].set(gradients),
            mean + change.sum(0) / round.num_clients,
        )
        return change.mean(0) + mean, state, _times(again, round.full_pass)


class SVRGState(NamedTuple):
    """A past point, and the mean gradient there."""

    anchor: Array
    gradient: Array


class SVRG(GradientEstimator):
    """Corrects the sample at a past point w: `mean(g(x) - g(w))[sampled] + mean(g(w))`.

    Clients store nothing, but all are asked whenever w moves.

    Args:
        probability: That with which w moves to x in a round. None is the fraction of
            the clients that are sampled.

    Examples:
        >>> from jaxopt_suite import distributed
        >>> base = distributed.SVRG(probability=0.05)
        >>> estimator = distributed.RecursiveGradient(base, beta=0.05)
    """

    probability: settings.Real = settings.real(0, 1, "(]", optional=True)

    def __init__(self, *, probability: ArrayLike | None = None) -> None:
        self.probability = probability

    def init(self, round: Round) -> tuple[Array, SVRGState, Ledger]:
        """Takes the first point as w."""
        gradient = round.mean_gradient(round.x)
        return gradient, SVRGState(round.x, gradient), round.full_pass

    def update(
        self, state: SVRGState, round: Round, gradients: Array
    ) -> tuple[Array, SVRGState, Ledger]:
        """Perhaps moves w, and corrects the sample."""
        probability = _or_sampled_fraction(self.probability, round)
        moves = jax.random.uniform(round.key, dtype=jnp.float32) < probability
        state = cond(moves, lambda: self.init(round)[1], lambda: state)
        change = (gradients - round.gradients(state.anchor)).mean(0) + 0 * probability
        ledger = _times(moves, round.full_pass).plus(Ledger(local_calls=1))
        return change + state.gradient, state, ledger


class RecursiveGradient(GradientEstimator):
    """Lowers the variance of any unbiased estimator, by following how gradients change.

    With G the base's estimate at the last point, from the same sampled clients::

        g <- (1 - beta) * g + beta * G + mean(g_i(x) - g_i(last_x))[sampled]

    Args:
        base: A `SAGA`, an `SVRG` or your own `GradientEstimator`.
        beta: The base's weight. None is the fraction of the clients that are sampled.
            With 0 this is SARAH, whose error never fades.

    Examples:
        >>> from jaxopt_suite import distributed
        >>> rg_saga = distributed.RecursiveGradient(distributed.SAGA())
    """

    base: GradientEstimator
    beta: settings.Real = settings.real(0, 1, "[]", optional=True)

    def __init__(
        self, base: GradientEstimator, *, beta: ArrayLike | None = None
    ) -> None:
        checks.instance("base", base, GradientEstimator, "a GradientEstimator")
        self.base, self.beta = base, beta

    def init(self, round: Round) -> tuple[Array, Any, Ledger]:
        """Starts from the base's estimate."""
        estimate, state, ledger = self.base.init(round)
        return estimate, (estimate, state), ledger

    def update(
        self, state: Any, round: Round, gradients: Array
    ) -> tuple[Array, Any, Ledger]:
        """Moves the last estimate to the new point."""
        (last, base_state), beta = state, _or_sampled_fraction(self.beta, round)
        before = round.gradients(round.last_x)
        earlier = dataclasses.replace(round, x=round.last_x)
        unbiased, base_state, ledger = self.base.update(base_state, earlier, before)
        estimate = last + beta * (unbiased - last) + (gradients - before).mean(0)
        return estimate, (estimate, base_state), ledger.plus(Ledger(local_calls=1))
