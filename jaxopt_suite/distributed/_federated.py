"""The loop of a federated run: its stopping test, its budget and its result."""

import abc
import dataclasses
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
    flatten,
    implicit_root,
    iterate,
    stop_gradient,
)
from jaxopt_suite._kernels import vary_like
from jaxopt_suite._numerics import safe_norm
from jaxopt_suite.distributed._accuracy import (
    EXACT_DIAGONAL,
    hessian_diagonal,
    is_accurate,
)
from jaxopt_suite.distributed._clients import Clients, Federation
from jaxopt_suite.distributed._ledger import Ledger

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

    def _chooses_steps(self) -> bool:
        """Whether its step sizes are its own, so that it may rescale the unknowns."""
        return False

    def _resumed(
        self, warm: FederatedState, fresh: FederatedState, rescaled: Array
    ) -> FederatedState:
        """Returns the state from which an earlier run goes on."""
        return warm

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
    at = vary_like(x0, clients.mean_gradient(x0))
    diagonal = hessian_diagonal(lambda v: clients.mean_bend(at, v), at)
    rescaled = (diagonal.min() > 0) & (diagonal.max() > _ALIKE * diagonal.min())
    rescaled &= method._chooses_steps() and len(x0) <= EXACT_DIAGONAL
    unit = jnp.where(rescaled, lax.rsqrt(diagonal), 1)
    clients = dataclasses.replace(clients, unit=unit)
    diagonal = jnp.where(
        abs(diagonal) > 0,
        abs(diagonal),
        jnp.where(abs(diagonal).max() > 0, abs(diagonal).max(), 1),
    )
    state = method._first(clients, x0, key)
    if warm is not None:
        checks.same_shapes("init.state", warm, "this method and problem", state)
        cast = jax.tree.map(lambda a, b: a.astype(b.dtype), warm, state)
        state = vary_like(method._resumed(cast, state, rescaled), state, warm)

    def gradients(x: Array) -> tuple[Array, Array, Array]:
        """The means of the clients' gradients, their magnitudes and their norms."""

        def own(data: Any) -> tuple[Array, Array, Array]:
            gradient = clients.gradient(x, data)
            return gradient, abs(gradient), safe_norm(gradient)

        return clients.mean(own)

    x0 = vary_like(x0, state)
    first, _, typical = gradients(x0)

    def tolerance_at(typical: Array) -> Array:
        # If the clients share a minimiser, all their gradients vanish there.
        floor = (safe_norm(first) + safe_norm(diagonal * x0)) / 100
        return limits.atol + limits.rtol * (typical + floor)

    def examine(x: Array, wanted: Array) -> tuple[Array, Array]:
        """Returns the norm of the true gradient, and whether x is a solution."""
        gradient, terms, typical = gradients(x)
        norm = safe_norm(gradient)
        accurate = is_accurate(
            lambda v: clients.mean_bend(x, v),
            diagonal,
            x,
            gradient,
            terms=terms,
            noise=jnp.finfo(x.dtype).eps ** 2 * abs(first),
            rtol=limits.rtol,
            atol=0.0,
            wanted=wanted & (norm <= tolerance_at(typical)),
        )
        return norm, accurate | (norm <= limits.atol)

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
        wanted = estimate <= trigger
        residual, solved = lax.cond(
            wanted, lambda: examine(state.x, wanted), lambda: (estimate, wanted)
        )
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
            (spent & ~solved, Status.MAX_STEPS),
        )
        return Report(state.x, seen, residual, jnp.where(solved, residual, -1), status)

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
