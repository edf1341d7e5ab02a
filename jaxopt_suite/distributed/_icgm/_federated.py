"""What the federated methods share: the clients, the ledger and the stopping test."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import Mesh
from jax.typing import ArrayLike
from jaxtyping import Array, PyTree

from jaxopt_suite._core import (
    Method,
    Objective,
    Optimality,
    Report,
    Solution,
    Status,
    checks,
    cond,
    first_status,
    grad,
    jvp,
    settings,
)
from jaxopt_suite._numerics import all_finite, safe_norm
from jaxopt_suite.distributed._accuracy import hessian_diagonal, is_accurate
from jaxopt_suite.distributed._nodes import (
    AXIS,
    check_even,
    leading_size,
    on_devices,
    total,
)


class Ledger(NamedTuple):
    """Counts of rounds, by how their clients were chosen.

    Attributes:
        chosen_rounds: Rounds with freely chosen clients. A gradient of all clients
            takes `ceil(clients / clients_per_round)` of them.
        random_rounds: Rounds with a uniformly random set of clients.
        delegate_rounds: Rounds with the delegate alone.
        local_calls: The sum over all rounds of the most gradients that one client took.

    Examples:
        >>> from jaxopt_suite import distributed
        >>> print(distributed.Ledger(20, 130, 130).cost(chosen=10))
        460.0
    """

    chosen_rounds: Any = 0
    random_rounds: Any = 0
    delegate_rounds: Any = 0
    local_calls: Any = 0

    def cost(self, *, chosen: ArrayLike = 1.0, random: ArrayLike = 1.0) -> Array:
        """Returns the total at these prices for a round. The delegate's costs 1."""
        rounds = chosen * self.chosen_rounds + random * self.random_rounds
        return jnp.asarray(rounds + self.delegate_rounds)

    def plus(self, other: "Ledger") -> "Ledger":
        """Adds the counts of another ledger."""
        return Ledger(*(jnp.int32(a + b) for a, b in zip(self, other, strict=True)))


class Clients(Objective):
    """The mean over the clients of `f(x, its_data, *args)`.

    The functions that ask the clients serve only inside `on_each_device`.
    """

    data: Any
    count: int
    per_round: int
    mesh: Mesh | None
    unit: Array | float  # of each unknown, in which steps are measured

    def __init__(
        self,
        f: Any,
        x0: Any,
        data: Any,
        args: Any,
        per_round: int | None,
        mesh: Mesh | None,
        name: str = "x0",
    ) -> None:
        super().__init__(f, x0, args, name)
        if isinstance(data, list):
            raise TypeError(
                "data must be arrays with a first axis of clients, alone or in a tuple "
                "or a dict, got a list. For a list of clients, use stack_nodes."
            )
        self.data = jax.tree.map(lambda x: checks.real_array("data", x), data)
        self.count = leading_size("data", self.data, "clients")
        self.mesh, self.unit = mesh, 1.0
        if self.count == 0:
            raise ValueError("data must hold at least one client, got none.")
        check_even(mesh, self.count, "clients")
        self.per_round = per_round or math.ceil(math.sqrt(self.count))
        if self.per_round > self.count:
            raise ValueError(
                f"clients_per_round must be at most the {self.count} clients that data "
                f"holds, got {per_round}."
            )

    def loss(self, x: Array, data: Any) -> Array:
        """One client's loss."""
        return self.scalar("f", lambda x, *args: self.f(x, data, *args), x)

    def __call__(self, x: Array) -> Array:
        return jax.vmap(self.loss, (None, 0))(x, self.data).mean()

    def on_each_device(self, fn: Callable[..., Any], *shared: Any) -> Any:
        """Returns `fn(local, *shared)`, for the problem with one device's data."""

        def on_device(data: Any, shared: Any) -> tuple[None, Any]:
            return None, fn(eqx.tree_at(lambda x: x.data, self, data), *shared)

        return on_devices(on_device, self.mesh, self.data, shared)[1]

    def run(self, loop_fn: Callable[..., Any], method: Any, init: Any) -> Any:
        found, state, fields = self.on_each_device(
            lambda local, method, init: loop_fn(method, local, init), method, init
        )
        return found, state, fields | {"state": state._replace(x=self.whole(state.x))}

    @property
    def full_pass(self) -> Ledger:
        """What one gradient of every client costs."""
        rounds = math.ceil(self.count / self.per_round)
        return Ledger(chosen_rounds=rounds, local_calls=rounds)

    def gradient(self, x: Array, data: Any) -> Array:
        """One client's gradient."""
        return grad(self.loss)(x, data)

    def hessian_product(self, x: Array, v: Array, data: Any) -> Array:
        """One client's Hessian times v."""
        return jvp(lambda x: self.gradient(x, data), x, v)[1]

    def draw(self, key: Array) -> Array:
        """Returns a uniformly random set of clients."""
        chosen = jax.random.choice(key, self.count, (self.per_round,), replace=False)
        return chosen.astype(jnp.int32)

    def some(self, chosen: Array, fn: Callable[..., Any], *each: Any) -> Any:
        """Returns `fn(data, *each)` for some clients. It runs where their data is."""

        def at(index: Array, each: Any) -> Any:
            return fn(jax.tree.map(lambda x: x[index], self.data), *each)

        if self.mesh is None:
            return jax.vmap(at)(chosen, each)
        per_shard = self.count // self.mesh.size

        def if_local(slot: tuple[Array, Any]) -> Any:
            client, each = slot
            device, index = jnp.divmod(client, per_shard)
            shapes = jax.eval_shape(at, index, each)
            zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes)
            here = device == lax.axis_index(AXIS)
            return lax.cond(here, lambda: at(index, each), lambda: zeros)

        return total(lax.map(if_local, (chosen, each)), self.mesh)

    def one(self, index: int, fn: Callable[[Any], Any]) -> Any:
        """Returns `fn(data)` for one client."""
        if self.mesh is None:
            return fn(jax.tree.map(lambda x: x[index], self.data))
        return jax.tree.map(lambda x: x[0], self.some(jnp.array([index]), fn))

    def mean(self, fn: Callable[..., Any], *each: Any) -> Any:
        """Returns the mean over all clients of `fn(data, *each)`."""
        sums = jax.tree.map(lambda x: x.sum(0), jax.vmap(fn)(self.data, *each))
        return jax.tree.map(lambda x: x / self.count, total(sums, self.mesh))

    def mean_gradient(self, x: Array) -> Array:
        """The gradient of the objective."""
        return self.mean(lambda data: self.gradient(x, data))

    def mean_value(self, x: Array) -> Array:
        """The objective."""
        return self.mean(lambda data: self.loss(x, data))

    def mean_hessian_product(self, x: Array, v: Array) -> Array:
        """The objective's Hessian times v."""
        return self.mean(lambda data: self.hessian_product(x, v, data))

    def all_gradients(self, x: Array) -> Array:
        """Every client's gradient, (clients, unknowns)."""
        own = jax.vmap(lambda data: self.gradient(x, data))(self.data)
        return own if self.mesh is None else lax.all_gather(own, AXIS, tiled=True)


def optional_count(name: str, value: int | None) -> int | None:
    return None if value is None else checks.count(name, value, 1)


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


class Setup(NamedTuple):
    """The clients, and what the start says of the problem's scale."""

    clients: Clients
    curved: Array  # whether the Hessian's diagonal is positive
    diagonal: Array  # that diagonal, made positive
    value: Array
    gradient: Array
    floor: Array  # what the tolerance is relative to if all clients' gradients vanish
    typical: Array  # the mean norm of those

    def restored(
        self, warm: FederatedSolution, fresh: FederatedState
    ) -> FederatedState:
        """Accepts an earlier run's last state, in the types of a fresh one."""
        last = warm.state._replace(x=self.clients.vector("init.x", warm.state.x))
        checks.same_shapes("init.state", last, "this method and problem", fresh)
        return jax.tree.map(lambda a, b: a.astype(b.dtype), last, fresh)


def _gradients(clients: Clients, x: Array) -> tuple[Array, Array, Array]:
    """The means of the clients' gradients, their magnitudes and their norms."""

    def own(data: Any) -> tuple[Array, Array, Array]:
        gradient = clients.gradient(x, data)
        return gradient, abs(gradient), safe_norm(gradient)

    return clients.mean(own)


def _checked_prices(name: str, prices: Any) -> Array:
    prices = checks.shaped(name, prices, 2, because="for a chosen and a random round")
    return prices.astype(jnp.float32)


class Federated(Method):
    """All of a federated method but `init` and `step`. Its states hold x as a vector.

    It runs until the true gradient passes, or the budget is spent.
    """

    name = "federated"
    solution = resumes = FederatedSolution

    shows_value: bool  # in a history or a bar; it takes a pass over all clients
    key: Array = settings.checked(lambda _, key: checks.key(key))
    rtol: settings.Real = settings.rtol()
    atol: settings.Real = settings.atol()
    max_cost: settings.Real = settings.real(ends="[]", if_none=math.inf)
    prices: Any = settings.checked(_checked_prices)
    linear_solver: Any = settings.linear_solver()

    def prepare(self, problem: Clients, x: Array) -> Setup:
        x0 = problem.x0
        diagonal = hessian_diagonal(lambda v: problem.mean_hessian_product(x0, v), x0)
        curved, diagonal = diagonal.min() > 0, abs(diagonal)
        most = diagonal.max()
        diagonal = jnp.where(diagonal > 0, diagonal, jnp.where(most > 0, most, 1))
        gradient, _, typical = _gradients(problem, x0)
        floor = (safe_norm(gradient) + safe_norm(diagonal * x0)) / 100
        value = problem.mean_value(x0)
        return Setup(problem, curved, diagonal, value, gradient, floor, typical)

    def _tolerance(self, problem: Setup, typical: Array) -> Array:
        return self.atol + self.rtol * (typical + problem.floor)

    def _tested(self, problem: Setup, x: Array, wanted: Array) -> tuple[Array, Array]:
        """Returns the norm of the true gradient, and whether x is a solution."""
        gradient, terms, typical = _gradients(problem.clients, x)
        norm = safe_norm(gradient)
        accurate = is_accurate(
            lambda v: problem.clients.mean_hessian_product(x, v),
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

    def report(self, problem: Setup, state: FederatedState) -> Report:
        # Only the true gradient can end the run. It is asked for once the estimate
        # passes, and like the value is no part of the method, so it is not charged.
        estimate = safe_norm(state.gradient)
        trigger = self._tolerance(problem, problem.typical)
        wanted = estimate <= trigger
        residual, solved = cond(
            wanted,
            lambda: self._tested(problem, state.x, wanted),
            lambda: (estimate, wanted),
        )
        value = problem.value
        if self.shows_value:
            value = problem.clients.mean_value(state.x)
        chosen, random = prices = self.prices.astype(value.dtype)
        spent = state.ledger.cost(chosen=chosen, random=random) >= self.max_cost
        status = first_status(
            (~(prices >= 0).all(), Status.INVALID_INPUT),
            (~all_finite(problem.value + trigger, estimate), Status.NON_FINITE),
            (spent & ~solved, Status.MAX_STEPS),
        )
        return Report(state.x, value, residual, solved, status)

    def fields(
        self, problem: Setup, found: Solution, state: FederatedState
    ) -> dict[str, Any]:
        return {
            "value": problem.clients.mean_value(found.x),
            "residual": safe_norm(problem.clients.mean_gradient(found.x)),
            "ledger": state.ledger,
        }

    def optimality(
        self, problem: Clients, found: Solution, state: FederatedState
    ) -> Optimality:
        return Optimality(found.x, problem, linear_solver=self.linear_solver)
