"""The loop of a federated run: its stopping test, its budget and its result."""

import abc
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, PyTree

from jaxopt_suite._core import (
    Report,
    Solution,
    Status,
    checks,
    envelope,
    first_status,
    implicit_root,
    iterate,
    stop_gradient,
)
from jaxopt_suite._kernels import vary_like
from jaxopt_suite._numerics import flatten, safe_norm
from jaxopt_suite.distributed._clients import Clients, Federation
from jaxopt_suite.distributed._ledger import Ledger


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


class Method(eqx.Module):
    """An iteration. Its states hold x as a flat vector."""

    @abc.abstractmethod
    def _start(self, clients: Clients, x: Array, key: Array) -> FederatedState: ...

    @abc.abstractmethod
    def _advance(
        self, clients: Clients, state: FederatedState, key: Array
    ) -> FederatedState: ...

    @abc.abstractmethod
    def _invalid(self) -> Array:
        """Whether a traced setting is out of its range."""

    def _first(self, clients: Clients, x: Array, key: Array) -> FederatedState:
        x = vary_like(x, clients.mean_gradient(x), key, eqx.filter(self, eqx.is_array))
        state = self._start(clients, x, jax.random.fold_in(key, 0))
        return vary_like(state._replace(ledger=state.ledger.plus(Ledger())), x)

    def _next(
        self, clients: Clients, state: FederatedState, key: Array
    ) -> FederatedState:
        count = state.count + 1
        found = self._advance(clients, state, jax.random.fold_in(key, count))
        return found._replace(count=count)


class Limits(NamedTuple):
    """When to stop."""

    rtol: Array
    atol: Array
    max_cost: Array
    prices: Array


def _loop(
    clients: Clients,
    method: Method,
    x0: Array,
    warm: FederatedState | None,
    key: Array,
    limits: Limits,
    **options: Any,
) -> tuple[Solution, FederatedState]:
    state = method._first(clients, x0, key)
    if warm is not None:
        checks.same_shapes("init.state", warm, "this method and problem", state)
        state = vary_like(
            jax.tree.map(lambda a, b: a.astype(b.dtype), warm, state), state, warm
        )

    def examine(x: Array) -> tuple[Array, Array]:
        """Returns the norm of the mean gradient, and the mean norm of the clients'."""

        def own(data: Any) -> tuple[Array, Array]:
            gradient = clients.gradient(x, data)
            return gradient, safe_norm(gradient)

        gradient, typical = clients.mean(own)
        return safe_norm(gradient), typical

    x0 = vary_like(x0, state)
    first, typical = examine(x0)

    def tolerance_at(typical: Array) -> Array:
        # If the clients share a minimiser, all their gradients vanish there.
        return limits.atol + limits.rtol * (typical + first / 100)

    value = clients.mean(lambda data: clients.loss_fn(x0, data))
    trigger = tolerance_at(typical)
    numbers = jax.tree.leaves((eqx.filter(method, eqx.is_inexact_array), limits))
    settings = jnp.concatenate([jnp.ravel(x).astype(x0.dtype) for x in numbers])
    broken = ~jnp.isfinite(value + trigger) | jnp.isnan(settings).any()
    broken |= ~jnp.isfinite(state.gradient).all()
    invalid = (jnp.stack([limits.rtol, limits.atol, *limits.prices]) < 0).any()
    watched = options["history"] or options["progress"]

    def report(state: FederatedState) -> Report:
        # Only the true gradient can end the run. It is asked for once the estimate
        # passes, and like the value is no part of the method, so it is not charged.
        estimate = safe_norm(state.gradient)
        residual, scale = lax.cond(
            estimate <= trigger, lambda: examine(state.x), lambda: (estimate, typical)
        )
        tolerance = tolerance_at(scale)
        seen = (
            clients.mean(lambda data: clients.loss_fn(state.x, data))
            if watched
            else value
        )
        chosen, random = limits.prices
        spent = state.ledger.cost(chosen=chosen, random=random) >= limits.max_cost
        status = first_status(
            (broken, Status.NON_FINITE),
            (invalid | method._invalid(), Status.INVALID_INPUT),
            (spent & (residual > tolerance), Status.MAX_STEPS),
        )
        return Report(state.x, seen, residual, tolerance, status)

    found, state = iterate(
        lambda state: method._next(clients, state, key),
        report,
        state,
        name=type(method).__name__,
        **options,
    )
    true = safe_norm(clients.mean_gradient(found.x))
    return eqx.tree_at(lambda found: found.residual, found, true), state


@eqx.filter_jit
def _solve(
    method: Method,
    problem: Federation,
    warm: FederatedState | None,
    key: Array,
    limits: Limits,
    linear_solver: Any,
    **options: Any,
) -> FederatedSolution:
    x0 = problem.start
    if warm is not None:
        flat = flatten("init.x", eqx.filter(warm.x, eqx.is_inexact_array), x0.dtype)[0]
        warm = warm._replace(x=flat)

    def loop(clients: Clients, *shared: Any) -> Any:
        return stop_gradient(_loop(clients, *shared, **options))

    shared = stop_gradient((method, x0, warm, key, limits))
    found, state = stop_gradient(problem).run(loop, *shared)
    valid = found.status < Status.NON_FINITE
    gradient_fn = jax.grad(problem.objective)
    x = implicit_root(gradient_fn, found.x, valid=valid, linear_solver=linear_solver)
    return FederatedSolution(
        x=problem.as_tree(x),
        value=envelope(problem.objective, x, valid=valid),
        status=found.status,
        steps=found.steps,
        residual=found.residual,
        history=found.history,
        ledger=state.ledger,
        state=state._replace(x=problem.as_tree(state.x)),
    )


def solve(
    method: Method,
    problem: Federation,
    *,
    key: Any,
    init: Any,
    rtol: Any,
    atol: Any,
    max_cost: Any,
    prices: Any,
    linear_solver: Any,
    max_steps: Any,
    history: Any,
    progress: Any,
) -> FederatedSolution:
    """Checks the arguments that the methods share, and runs one."""
    checks.linear_solver(linear_solver)
    if init is not None:
        checks.instance("init", init, FederatedSolution, "an earlier FederatedSolution")
    dtype = jax.tree.leaves(problem.like[0])[0].dtype
    budget = checks.scalar(
        "max_cost", jnp.inf if max_cost is None else max_cost, ends="[]"
    )
    prices = checks.real_array("prices", prices)
    checks.shape("prices", prices, 2, because="for a chosen and a random round")
    limits = Limits(
        *checks.tolerances(rtol, atol, dtype),
        *(jnp.asarray(x, dtype) for x in (budget, prices)),
    )
    return _solve(
        method,
        problem,
        None if init is None else init.state,
        checks.key(key),
        limits,
        linear_solver,
        **checks.loop_options(max_steps, history, progress),
    )
