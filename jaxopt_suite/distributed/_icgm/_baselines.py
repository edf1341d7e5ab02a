"""FedAvg, SCAFFOLD and gradient descent, on the ledger of I-CGM."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, PyTree

from jaxopt_suite._core import checks, fori_loop, settings, solve
from jaxopt_suite.distributed._icgm._federated import (
    Clients,
    Federated,
    FederatedSolution,
    FederatedState,
    Ledger,
    Setup,
    optional_count,
)
from jaxopt_suite.distributed._nodes import mesh_of

if TYPE_CHECKING:
    import lineax as lx


class Baseline(Federated):
    """The methods. They keep no estimate of the gradient, so each point is tested."""

    method: str = settings.choice("fedavg", "scaffold", "gradient_descent")
    learning_rate: settings.Real = settings.positive()
    local_steps: int = settings.count(1)

    def init(
        self, problem: Setup, x: Array, warm: FederatedSolution | None
    ) -> FederatedState:
        shape, ledger = (
            (problem.clients.count, len(x)),
            Ledger(*jnp.zeros(4, jnp.int32)),
        )
        controls = jnp.zeros(shape, x.dtype) if self.method == "scaffold" else None
        fresh = FederatedState(jnp.int32(0), x, jnp.zeros_like(x), ledger, controls)
        return fresh if warm is None else problem.restored(warm, fresh)

    def step(self, problem: Setup, state: FederatedState) -> FederatedState:
        state = state._replace(count=state.count + 1)
        clients, x, controls = problem.clients, state.x, state.memory
        rate = self.learning_rate
        if self.method == "gradient_descent":
            x -= rate * clients.mean_gradient(x)
            return state._replace(x=x, ledger=state.ledger.plus(clients.full_pass))

        def work(data: Any, correction: Array) -> Array:
            """Returns the mean of the client's own gradients along its path."""

            def descend(_: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
                y, summed = carry
                gradient = clients.gradient(y, data)
                return y - rate * (gradient + correction), summed + gradient

            _, summed = fori_loop(0, self.local_steps, descend, (x, 0 * x))
            return summed / self.local_steps

        chosen = clients.draw(jax.random.fold_in(self.key, state.count))
        corrections = jnp.zeros((len(chosen), len(x)), x.dtype)
        if controls is not None:
            corrections = controls.mean(0) - controls[chosen]
        gradients = clients.some(chosen, work, corrections)
        return state._replace(
            x=x - rate * self.local_steps * (gradients + corrections).mean(0),
            ledger=state.ledger.plus(
                Ledger(random_rounds=1, local_calls=self.local_steps)
            ),
            memory=None if controls is None else controls.at[chosen].set(gradients),
        )


def federated_baseline(
    f: Callable[..., Any],
    x0: PyTree[ArrayLike],
    data: PyTree[ArrayLike],
    *,
    method: Literal["fedavg", "scaffold", "gradient_descent"],
    learning_rate: ArrayLike,
    key: Array,
    args: tuple[Any, ...] = (),
    clients_per_round: int | None = None,
    local_steps: int | None = None,
    devices: Sequence[Any] | None = None,
    rtol: ArrayLike | None = None,
    atol: ArrayLike | None = None,
    max_steps: int = 10_000,
    max_cost: ArrayLike | None = None,
    prices: ArrayLike | Sequence[float] = (1.0, 1.0),
    init: FederatedSolution | None = None,
    linear_solver: "lx.AbstractLinearSolver | None" = None,
    history: bool = False,
    progress: bool = False,
) -> FederatedSolution:
    """Solves the problem of `icgm` by a standard method, on the same ledger.

    The true gradient is tested after every step, free of charge.

    Args:
        f: One client's loss, `f(x, its_data, *args)`.
        x0: The start, a pytree or an Equinox model.
        data: A pytree of arrays with a first axis of clients.
        method: In "fedavg", random clients take local gradient steps, and their results
            are averaged; it stops short of the solution unless they are alike.
            "scaffold" corrects those steps by each client's mean gradient in its last
            round. "gradient_descent" asks all clients in every step.
        learning_rate: The size of a gradient step.
        key: The random key.
        args: More arguments for `f`.
        clients_per_round: How many a round reaches. None is the root of their number.
        local_steps: A client's steps in a round. None is 20. Not for gradient descent.
        devices: Spreads the clients over these devices.
        rtol: The relative tolerance, as for `icgm`.
        atol: The absolute tolerance. None is 0.
        max_steps: The step limit.
        max_cost: Ends the run as `MAX_STEPS` once the ledger costs this much.
        prices: For `max_cost`, those of a freely chosen round and of a random one.
        init: An earlier solution by the same method, to go on from.
        linear_solver: A lineax solver for the Hessian in derivatives.
        history: Whether to record the objective and the gradient's norm at each step.
        progress: Whether to show a bar.

    Returns:
        A `FederatedSolution`.

    Examples:
        >>> import jax
        >>> import jax.numpy as jnp
        >>> from jaxopt_suite import distributed
        >>> found = distributed.federated_baseline(
        ...     lambda x, own: (x - own) ** 2, 0.0, jnp.array([1.0, 2.0, 3.0, 6.0]),
        ...     method="scaffold", learning_rate=0.01, key=jax.random.key(0))
        >>> print(f"{found.check().x:.1f}")
        3.0

    References:
        McMahan et al., "Communication-Efficient Learning of Deep Networks from
        Decentralized Data", 2017. Karimireddy et al., "SCAFFOLD: Stochastic Controlled
        Averaging for Federated Learning", 2020.
    """
    shows_value = checks.flag("history", history) | checks.flag("progress", progress)
    shared = shows_value, key, rtol, atol, max_cost, prices, linear_solver
    steps = 20 if local_steps is None else local_steps
    baseline = Baseline(*shared, method, learning_rate, steps)
    if method == "gradient_descent" and local_steps is not None:
        raise ValueError(
            f"local_steps must be None for gradient descent, got {local_steps}."
        )
    per_round = optional_count("clients_per_round", clients_per_round)
    problem = Clients(f, x0, data, args, per_round, mesh_of(devices))
    return solve(baseline, problem, init, max_steps, history, progress)
