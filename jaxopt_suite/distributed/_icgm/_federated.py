"""What the federated methods share: the stopping test, the budget and the result."""

import abc
import dataclasses
import math
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, PyTree

from jaxopt_suite._core import (
    Method,
    Optimality,
    Report,
    Solution,
    Status,
    checks,
    cond,
    first_status,
    settings,
)
from jaxopt_suite._numerics import all_finite, safe_norm
from jaxopt_suite.distributed._accuracy import (
    EXACT_DIAGONAL,
    hessian_diagonal,
    is_accurate,
)
from jaxopt_suite.distributed._icgm._clients import Clients, Federation, Ledger

# Unknowns whose curvatures differ by more than this factor are rescaled.
_ALIKE = 300


class FederatedState(NamedTuple):
    """What a federated method carries from step to step.

    Attributes:
        count: The number of steps taken.
        x: The unknowns.
        gradient: The server's estimate of the gradient at x, as one vector.
        ledger: What has been spent.
        memory: The method's own variables.
    """

    count: Array
    x: PyTree
    gradient: Array
    ledger: Ledger
    memory: Any


class FederatedSolution(Solution):
    """What the federated methods return. `residual` is the norm of the true gradient.

    Attributes:
        ledger: The rounds that the method used, those of a run that it went on from
            too.
        state: The last `FederatedState`, from which `init` goes on.
    """

    ledger: Ledger
    state: FederatedState


class UpdateRule(eqx.Module):
    """How a federated method moves. Its states hold x as a vector."""

    @abc.abstractmethod
    def _start(self, clients: Clients, x: Array, key: Array) -> FederatedState: ...

    @abc.abstractmethod
    def _advance(
        self, clients: Clients, state: FederatedState, key: Array
    ) -> FederatedState: ...

    def _chooses_steps(self) -> bool:
        """Whether its step sizes are its own, so that it may rescale the unknowns."""
        return False

    def _resumed(
        self, warm: FederatedState, fresh: FederatedState, rescaled: Array
    ) -> FederatedState:
        """Returns the state from which an earlier run goes on."""
        return warm

    def _invalid(self) -> Array:
        """Whether a traced setting that `settings` does not declare is invalid."""
        return jnp.array(False)

    def _first(self, clients: Clients, x: Array, key: Array) -> FederatedState:
        state = self._start(clients, x, jax.random.fold_in(key, 0))
        return state._replace(ledger=state.ledger.plus(Ledger()))

    def _next(
        self, clients: Clients, state: FederatedState, key: Array
    ) -> FederatedState:
        count = state.count + 1
        found = self._advance(clients, state, jax.random.fold_in(key, count))
        return found._replace(count=count)


class _Setup(NamedTuple):
    """The clients, and what the start says of the problem's scale."""

    problem: Federation
    clients: Clients
    rescaled: Array
    diagonal: Array  # of the Hessian, made positive
    value: Array
    gradient: Array
    floor: Array  # what the tolerance is relative to if all clients' gradients vanish
    typical: Array  # the mean norm of those


def _gradients(clients: Clients, x: Array) -> tuple[Array, Array, Array]:
    """The means of the clients' gradients, their magnitudes and their norms."""

    def own(data: Any) -> tuple[Array, Array, Array]:
        gradient = clients.gradient(x, data)
        return gradient, abs(gradient), safe_norm(gradient)

    return clients.mean(own)


class Federated(Method):
    """Runs an update rule until the true gradient passes, or the budget is spent."""

    name = "federated"
    solution = resumes = FederatedSolution

    rule: UpdateRule
    shows_value: bool  # in a history or a bar; it takes a pass over all clients
    key: Array = settings.checked(lambda _, key: checks.key(key))
    rtol: settings.Real = settings.rtol()
    atol: settings.Real = settings.atol()
    max_cost: settings.Real = settings.real(ends="[]", if_none=math.inf)
    prices: Any = settings.checked(lambda name, x: _checked_prices(name, x))
    linear_solver: Any = settings.linear_solver()

    def prepare(self, problem: Federation, x: Array) -> _Setup:
        clients, x0 = problem.clients, problem.x0
        diagonal = hessian_diagonal(lambda v: _hessian_product(clients, x0, v), x0)
        rescaled = (diagonal.min() > 0) & (diagonal.max() > _ALIKE * diagonal.min())
        rescaled &= self.rule._chooses_steps() and len(x0) <= EXACT_DIAGONAL
        clients = dataclasses.replace(
            clients, unit=jnp.where(rescaled, lax.rsqrt(diagonal), 1)
        )
        diagonal = abs(diagonal)
        most = diagonal.max()
        diagonal = jnp.where(diagonal > 0, diagonal, jnp.where(most > 0, most, 1))
        gradient, _, typical = _gradients(clients, x0)
        floor = (safe_norm(gradient) + safe_norm(diagonal * x0)) / 100
        value = clients.mean_value(x0)
        return _Setup(
            problem, clients, rescaled, diagonal, value, gradient, floor, typical
        )

    def init(
        self, problem: _Setup, x: Array, warm: FederatedSolution | None
    ) -> FederatedState:
        state = self.rule._first(problem.clients, problem.problem.x0, self.key)
        if warm is None:
            return state
        last = warm.state._replace(x=problem.problem.vector("init.x", warm.state.x))
        checks.same_shapes("init.state", last, "this method and problem", state)
        last = jax.tree.map(lambda a, b: a.astype(b.dtype), last, state)
        return self.rule._resumed(last, state, problem.rescaled)

    def step(self, problem: _Setup, state: FederatedState) -> FederatedState:
        return self.rule._next(problem.clients, state, self.key)

    def _tolerance(self, problem: _Setup, typical: Array) -> Array:
        return self.atol + self.rtol * (typical + problem.floor)

    def _tested(self, problem: _Setup, x: Array, wanted: Array) -> tuple[Array, Array]:
        """Returns the norm of the true gradient, and whether x is a solution."""
        gradient, terms, typical = _gradients(problem.clients, x)
        norm = safe_norm(gradient)
        accurate = is_accurate(
            lambda v: _hessian_product(problem.clients, x, v),
            problem.diagonal,
            x,
            gradient,
            terms=terms,
            noise=jnp.finfo(x.dtype).eps ** 2 * abs(problem.gradient),
            rtol=self.rtol,
            atol=0.0,
            wanted=wanted & (norm <= self._tolerance(problem, typical)),
        )
        return norm, accurate | (norm <= self.atol)

    def report(self, problem: _Setup, state: FederatedState) -> Report:
        # Only the true gradient can end the run. It is asked for once the estimate
        # passes, and like the value is no part of the method, so it is not charged.
        estimate, trigger = (
            safe_norm(state.gradient),
            self._tolerance(problem, problem.typical),
        )
        wanted = estimate <= trigger
        residual, solved = cond(
            wanted,
            lambda: self._tested(problem, state.x, wanted),
            lambda: (estimate, wanted),
        )
        value = (
            problem.clients.mean_value(state.x) if self.shows_value else problem.value
        )
        chosen, random = prices = self.prices.astype(value.dtype)
        spent = state.ledger.cost(chosen=chosen, random=random) >= self.max_cost
        status = first_status(
            (~(prices >= 0).all() | self.rule._invalid(), Status.INVALID_INPUT),
            (~all_finite(problem.value + trigger, estimate), Status.NON_FINITE),
            (spent & ~solved, Status.MAX_STEPS),
        )
        return Report(state.x, value, residual, solved, status)

    def fields(
        self, problem: _Setup, found: Solution, state: FederatedState
    ) -> dict[str, Any]:
        return {
            "value": problem.clients.mean_value(found.x),
            "residual": safe_norm(problem.clients.mean_gradient(found.x)),
            "ledger": state.ledger,
        }

    def optimality(
        self, problem: Federation, found: Solution, state: FederatedState
    ) -> Optimality:
        return Optimality(found.x, problem, linear_solver=self.linear_solver)


def _hessian_product(clients: Clients, x: Array, v: Array) -> Array:
    return clients.mean(lambda data: clients.hessian_product(x, v, data))


def _checked_prices(name: str, prices: Any) -> Array:
    prices = checks.real_array(name, prices)
    checks.shape(name, prices, 2, because="for a chosen and a random round")
    return prices
