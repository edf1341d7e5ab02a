"""NIDS and PG-EXTRA: decentralized proximal gradient methods."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, PyTree

from jaxopt_suite._core import checks
from jaxopt_suite._numerics import largest_eigenvalue
from jaxopt_suite.distributed._consensus import (
    ConsensusSolution,
    Method,
    Nodes,
    Seen,
    solve,
)
from jaxopt_suite.distributed._devices import AXIS
from jaxopt_suite.distributed._network import Network
from jaxopt_suite.distributed._terms import Prox, Term


class GradientState(NamedTuple):
    """Each node's variables."""

    x: Array
    z: Array  # of which x is the proximal point
    gradient: Array
    last_x: Array
    last_gradient: Array
    memory: Any


def _gradients(nodes: Nodes, x: Array) -> Array:
    return jax.vmap(jax.grad(nodes.terms[0]._value, 1))(nodes.data[0], x)


class ProximalGradient(Method):
    """The iteration."""

    learning_rate: Array | None
    nids: bool = eqx.field(static=True)

    def step_size(self, nodes: Nodes, x: Array, curvature: Array) -> Array:
        if self.learning_rate is not None:
            return self.learning_rate

        def smoothness(data: Any, x: Array) -> Array:
            gradient_fn = jax.grad(lambda x: nodes.terms[0]._value(data, x))
            return largest_eigenvalue(jax.linearize(gradient_fn, x)[1], x)[0]

        # The logistic loss bends most at 0.
        most = jax.vmap(smoothness)(nodes.data[0], 0 * x).max()
        most = most if nodes.run.mesh is None else lax.pmax(most, AXIS)
        limit = 2 if self.nids else 1 + nodes.run.network._extremes[0]
        return 0.95 * limit / jnp.where(most == 0, curvature, most)

    def has_step_size(self) -> bool:
        return self.learning_rate is not None

    def rescaled(
        self, nodes: Nodes, state: GradientState, factor: Array
    ) -> GradientState:
        return state._replace(
            x=state.x * factor,
            z=state.z * factor,
            gradient=state.gradient / factor,
            last_x=state.last_x * factor,
            last_gradient=state.last_gradient / factor,
        )

    def stiffness(self, step_size: Array) -> Array:
        return 1 / step_size

    def traffic(self) -> tuple[int, int]:
        return 1, 1

    def start(self, nodes: Nodes, x: Array, step_size: Array) -> GradientState:
        memory = nodes.each(1, "_memory", x)
        return GradientState(x, x, _gradients(nodes, x), x, jnp.zeros_like(x), memory)

    def step(
        self, nodes: Nodes, state: GradientState, step_size: Array
    ) -> tuple[GradientState, Seen]:
        x, z, gradient, last_x, last_gradient, memory = state
        change = step_size * (gradient - last_gradient)
        if self.nids:
            message = 2 * x - last_x - change
            z += (message + nodes.mix(message)) / 2 - x
        else:
            z += nodes.mix(x - last_x / 2) - last_x / 2 - change
        g = nodes.prox(1, z, 1 / step_size, memory)
        f = Prox(g.x, _gradients(nodes, g.x), None, jnp.zeros_like(g.distance))
        return GradientState(g.x, z, f.slope, x, gradient, g.memory), Seen(f, g)


def decentralized_gradient(
    loss: Term,
    regularizer: Term | None,
    network: Network,
    x0: PyTree[ArrayLike] | None = None,
    *,
    method: Literal["nids", "pg_extra"] = "nids",
    learning_rate: ArrayLike | None = None,
    mixing: Literal["auto", "dense", "edges"] = "auto",
    devices: Sequence[Any] | None = None,
    rtol: ArrayLike | None = None,
    atol: ArrayLike | None = None,
    max_steps: int = 100_000,
    check_every: int = 1,
    init: ConsensusSolution | None = None,
    history: bool = False,
    progress: bool = False,
) -> ConsensusSolution:
    """Solves the problem of `ds_admm` for a smooth loss, at one vector sent a step.

    With `V = (I + W) / 2`, and d the learning rate times the gradient's last change::

        NIDS:      z <- z - x + V (2 x - x_last - d)
        PG-EXTRA:  z <- z + W x - V x_last - d

    and x is the regularizer's proximal point of z. The stopping test and the
    derivatives are those of `ds_admm`.

    Args:
        loss: A `LeastSquares`, a `Logistic`, or a `Proximal` with a smooth `value_fn`.
        regularizer: An `ElasticNet`, a `Proximal` or None.
        network: Who talks to whom.
        x0: Every node's start. None is 0, for a loss with features.
        method: "nids" or "pg_extra".
        learning_rate: The step size. None is 95% of the method's limit for the largest
            curvature of a node's loss at 0.
        mixing: As for `ds_admm`.
        devices: As for `ds_admm`.
        rtol: The relative tolerance. None is the root of the dtype's precision.
        atol: The absolute tolerance, in the units of x. None is 0.
        max_steps: The step limit.
        check_every: The steps between stopping tests.
        init: An earlier solution with the same learning rate, to go on from.
        history: Whether to record the objective and the residual at each step.
        progress: Whether to show a bar.

    Returns:
        A `ConsensusSolution`.

    Examples:
        >>> import numpy as np
        >>> from jaxopt_suite import distributed
        >>> loss = distributed.LeastSquares(np.ones((4, 1, 1)), [[1], [2], [3], [6]])
        >>> ring = distributed.Network.ring(4)
        >>> found = distributed.decentralized_gradient(loss, None, ring)
        >>> print(found.check().x.round(1))
        [3.]

    References:
        Li, Shi and Yan, "A Decentralized Proximal-Gradient Method with Network
        Independent Step-Sizes and Separated Convergence Rates", 2019. Shi, Ling, Wu and
        Yin, "A Proximal Gradient Algorithm for Decentralized Composite Optimization",
        2015.
    """
    checks.choice("method", method, ("nids", "pg_extra"))
    if isinstance(loss, Term) and not loss._smooth:
        raise TypeError(
            f"loss must be smooth, got a {type(loss).__name__}: use ds_admm."
        )
    rate = None
    if learning_rate is not None:
        rate = jnp.asarray(checks.scalar("learning_rate", learning_rate, ends="()"))
    return solve(
        ProximalGradient(rate, method == "nids"),
        loss,
        regularizer,
        network,
        x0,
        mixing=mixing,
        devices=devices,
        init=init,
        rtol=rtol,
        atol=atol,
        max_steps=max_steps,
        check_every=check_every,
        history=history,
        progress=progress,
    )
