"""The clients of a federated run, and the ledger of the rounds with them."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import Mesh
from jax.typing import ArrayLike

from jaxopt_suite._core import Objective, checks, grad, jvp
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


@dataclasses.dataclass(frozen=True)
class Clients:
    """The loss on flat vectors, and the data of this device's clients."""

    loss_fn: Callable[[Array, Any], Array]
    data: Any
    count: int
    per_round: int
    mesh: Mesh | None
    unit: Array | float = 1.0  # of each unknown, in which steps are measured

    @property
    def full_pass(self) -> Ledger:
        """What one gradient of every client costs."""
        rounds = math.ceil(self.count / self.per_round)
        return Ledger(chosen_rounds=rounds, local_calls=rounds)

    def gradient(self, x: Array, data: Any) -> Array:
        """One client's gradient."""
        return grad(self.loss_fn)(x, data)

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
        return self.mean(lambda data: self.loss_fn(x, data))

    def all_gradients(self, x: Array) -> Array:
        """Every client's gradient, (clients, unknowns)."""
        own = jax.vmap(lambda data: self.gradient(x, data))(self.data)
        return own if self.mesh is None else lax.all_gather(own, AXIS, tiled=True)


class Federation(Objective):
    """The mean over the clients of `f(x, its_data, *args)`."""

    data: Any
    count: int
    per_round: int
    mesh: Mesh | None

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
        self.count, self.mesh = leading_size("data", self.data, "clients"), mesh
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

    @property
    def clients(self) -> Clients:
        """The clients. Ask for them only inside `on_each_device`."""
        return Clients(self.loss, self.data, self.count, self.per_round, self.mesh)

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


def optional_count(name: str, value: int | None) -> int | None:
    return None if value is None else checks.count(name, value, 1)
