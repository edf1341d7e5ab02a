"""The clients of a federated run, on one device or spread over several."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import Mesh

from jaxopt_suite._core import checks, flatten
from jaxopt_suite._kernels import vary_like
from jaxopt_suite.distributed._devices import AXIS, check_even, on_devices, total
from jaxopt_suite.distributed._ledger import Ledger
from jaxopt_suite.distributed._stacking import leading_size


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
        # Under shard_map, a gradient in a replicated point is summed over the devices.
        return jax.grad(self.loss_fn)(vary_like(x, self.loss_fn(x, data)), data)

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
        held = self.count // self.mesh.size

        def if_held(slot: tuple[Array, Any]) -> Any:
            index, each = slot[0] % held, slot[1]
            shapes = jax.eval_shape(at, index, each)
            zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes)
            here = slot[0] // held == lax.axis_index(AXIS)
            return lax.cond(here, lambda: at(index, each), lambda: zeros)

        return total(lax.map(if_held, (chosen, each)), self.mesh)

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

    def mean_bend(self, x: Array, v: Array) -> Array:
        """The objective's Hessian times v."""

        def bend(data: Any) -> Array:
            return jax.jvp(lambda x: self.gradient(x, data), (x,), (v,))[1]

        return self.mean(bend)

    def all_gradients(self, x: Array) -> Array:
        """Every client's gradient, (clients, unknowns)."""
        own = jax.vmap(lambda data: self.gradient(x, data))(self.data)
        return own if self.mesh is None else lax.all_gather(own, AXIS, tiled=True)


def check_data(data: Any) -> Any:
    """Accepts a pytree of arrays with a first axis of clients."""
    if isinstance(data, list):
        raise TypeError(
            "data must be arrays with a first axis of clients, alone or in a tuple or "
            "a dict, got a list. For a list of clients, use stack_nodes."
        )
    data = jax.tree.map(lambda x: checks.real_array("data", x), data)
    if leading_size("data", data, "clients") == 0:
        raise ValueError("data must hold at least one client, got none.")
    return data


class Federation(eqx.Module):
    """The user's problem. The unknowns are flat for all that it runs."""

    f: Callable[..., Any]
    like: Any  # a pytree of the unknowns, as the two parts of `checks.parameters`
    data: Any
    args: tuple[Any, ...]
    per_round: int | None = eqx.field(static=True)
    mesh: Mesh | None = eqx.field(static=True)

    def __check_init__(self) -> None:
        check_even(self.mesh, self.count, "clients")
        if self.per_round is not None and self.per_round > self.count:
            raise ValueError(
                f"clients_per_round must be at most the {self.count} clients that data "
                f"holds, got {self.per_round}."
            )

    @property
    def count(self) -> int:
        """The number of clients."""
        return len(jax.tree.leaves(self.data)[0])

    @property
    def start(self) -> Array:
        """The unknowns as a vector."""
        return flatten("x0", self.like[0])[0]

    def as_tree(self, x: Array) -> Any:
        """Returns a vector in the user's form."""
        return eqx.combine(flatten("x0", self.like[0])[1](x), self.like[1])

    def loss(self, x: Array, data: Any) -> Array:
        """One client's loss."""
        value = checks.objective("f", self.f(self.as_tree(x), data, *self.args))
        return jnp.asarray(value, x.dtype)

    def objective(self, x: Array) -> Array:
        """The mean loss."""
        return jax.vmap(self.loss, (None, 0))(x, self.data).mean()

    def run(self, fn: Callable[..., Any], *shared: Any) -> Any:
        """Returns `fn(clients, *shared)`, which must be the same on all devices."""
        count = self.count
        per_round = self.per_round or math.ceil(math.sqrt(count))

        def on_device(data: Any, shared: Any) -> tuple[None, Any]:
            clients = Clients(self.loss, data, count, per_round, self.mesh)
            return None, fn(clients, *shared)

        return on_devices(on_device, self.mesh, self.data, shared)[1]
