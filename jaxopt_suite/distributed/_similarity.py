"""How alike the clients' losses are."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, PyTree

from jaxopt_suite._core import checks, refuse_derivative
from jaxopt_suite._kernels import vary_like
from jaxopt_suite._numerics import largest_eigenvalue
from jaxopt_suite.distributed._clients import Clients, Federation, check_data
from jaxopt_suite.distributed._devices import mesh_of


class Similarity(NamedTuple):
    """The constants that I-CGM's settings follow from. f is the mean of the f_i.

    Attributes:
        delegate_gap: The Lipschitz constant of the gradient of f less the delegate's
            loss.
        spread: The root mean square of that constant over all clients.
        smoothness: The Lipschitz constant of the delegate's gradient.
    """

    delegate_gap: Any
    spread: Any
    smoothness: Any


def check_delegate(delegate: int, count: int) -> None:
    """Refuses a client that does not exist."""
    if delegate >= count:
        raise ValueError(
            f"delegate must be one of the {count} clients, got {delegate}."
        )


def similarity_at(clients: Clients, x: Array, delegate: int) -> Similarity:
    """Runs power iterations on the Hessians at x."""

    def bend(data: Any, v: Array) -> Array:
        v = clients.unit * v
        return (
            clients.unit * jax.jvp(lambda x: clients.gradient(x, data), (x,), (v,))[1]
        )

    def own(v: Array) -> Array:
        return clients.one(delegate, lambda data: bend(data, v))

    def mean(v: Array) -> Array:
        return clients.mean(lambda data: bend(data, v))

    x = vary_like(x, clients.mean_gradient(x))
    smoothness = largest_eigenvalue(own, 0 * x)[0]
    gap = largest_eigenvalue(lambda v: mean(v) - own(v), 0 * x)[0]
    unit = jnp.where(smoothness + gap > 0, smoothness + gap, 1)  # squares may overflow

    def variance(v: Array) -> Array:
        # The mean of (H_i - H)^2 v. The outer H drops out, as the deviations sum to 0.
        common = mean(v)
        return (
            clients.mean(lambda data: bend(data, (bend(data, v) - common) / unit))
            / unit
        )

    spread = unit * jnp.sqrt(largest_eigenvalue(variance, 0 * x)[0])
    return Similarity(gap, spread, smoothness)


@eqx.filter_jit
def _estimate(problem: Federation, delegate: int) -> Similarity:
    found = problem.run(
        lambda clients, x: similarity_at(clients, x, delegate), problem.start
    )
    return refuse_derivative(found, "estimate_similarity has no derivative.")


def estimate_similarity(
    f: Callable[..., Any],
    x: PyTree[ArrayLike],
    data: PyTree[ArrayLike],
    *,
    args: tuple[Any, ...] = (),
    delegate: int = 0,
    devices: Sequence[Any] | None = None,
) -> Similarity:
    """Estimates how differently the clients' gradients change around a point.

    The constants are norms of the Hessians at x and of their differences, from power
    iterations that approach them from below. They are exact for quadratics. For other
    losses take the largest over some points, such as the iterates of a short run.

    Args:
        f: One client's loss, `f(x, its_data, *args)`.
        x: The point, a pytree or an Equinox model.
        data: A pytree of arrays with a first axis of clients.
        args: More arguments for `f`.
        delegate: The client that will do the local work.
        devices: Spreads the clients over these devices.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxopt_suite import distributed
        >>> found = distributed.estimate_similarity(
        ...     lambda x, bend: bend * x**2 / 2, 0.0, jnp.array([9.0, 11.0]))
        >>> print(*(f"{constant:.1f}" for constant in found))
        1.0 1.0 9.0
    """
    checks.function("f", f)
    like, data = checks.parameters("x", x), check_data(data)
    problem = Federation(f, like, data, checks.arguments(args), None, mesh_of(devices))
    check_delegate(checks.count("delegate", delegate), problem.count)
    return _estimate(problem, int(delegate))
