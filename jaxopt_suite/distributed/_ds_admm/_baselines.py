"""NIDS and PG-EXTRA: decentralized proximal gradient methods."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, PyTree

from jaxopt_suite._core import linearize, settings, solve
from jaxopt_suite._numerics import largest_eigenvalue
from jaxopt_suite.distributed._ds_admm._consensus import (
    Consensus,
    ConsensusSolution,
    Decentralized,
    Iterate,
    Nodes,
    Setup,
)
from jaxopt_suite.distributed._ds_admm._network import Network
from jaxopt_suite.distributed._ds_admm._terms import Prox, Term
from jaxopt_suite.distributed._nodes import AXIS

# The default step size is this fraction of the largest that converges.
_SAFETY = 0.95


class GradientState(NamedTuple):
    """Each node's variables."""

    x: Array
    z: Array  # of which x is the proximal point
    gradient: Array
    last_x: Array
    last_gradient: Array
    memory: Any


class ProximalGradient(Decentralized):
    """The methods. The settings are the arguments of `decentralized_gradient`."""

    name = "decentralized_gradient"

    method: str = settings.choice("nids", "pg_extra")
    learning_rate: settings.Real = settings.positive(optional=True)

    def step(self, problem: Setup, state: Iterate) -> Iterate:
        x, z, gradient, last_x, last_gradient, memory = state.variables
        nodes, change = problem.nodes, problem.step_size * (gradient - last_gradient)
        if self.method == "nids":
            message = 2 * x - last_x - change
            z += (message + nodes.mix(message)) / 2 - x
        else:
            z += nodes.mix(x - last_x / 2) - last_x / 2 - change
        g = nodes.regularizer.prox(z, self.prox_weight(problem.step_size), memory)
        f = Prox(g.x, nodes.loss.gradient(g.x), None, jnp.zeros_like(g.distance))
        return Iterate.of(
            GradientState(g.x, z, f.subgradient, x, gradient, g.memory), f, g
        )

    def first_variables(self, nodes: Nodes) -> GradientState:
        x, memory = nodes.x0, nodes.regularizer.first_memory(nodes.x0)
        return GradientState(x, x, nodes.loss.gradient(x), x, jnp.zeros_like(x), memory)

    def given_step_size(self) -> Array | None:
        return self.learning_rate

    def default_step_size(self, nodes: Nodes, curvature: Array) -> Array:
        def smoothness(data: Any, x: Array) -> Array:
            _, hessian_fn = linearize(lambda x: nodes.loss.term._gradient(data, x), x)
            return largest_eigenvalue(hessian_fn, x)[0]

        # The logistic loss has its largest curvature at 0.
        most = nodes.loss.each(smoothness, 0 * nodes.x0).max()
        most = most if nodes.mesh is None else lax.pmax(most, AXIS)
        limit = 2 if self.method == "nids" else 1 + nodes.network._extremes.least
        return _SAFETY * limit / jnp.where(most == 0, curvature, most)

    def prox_weight(self, step_size: Array) -> Array:
        return 1 / step_size

    def rescaled(
        self, nodes: Nodes, variables: GradientState, factor: Array
    ) -> GradientState:
        return variables._replace(
            x=variables.x * factor,
            z=variables.z * factor,
            gradient=variables.gradient / factor,
            last_x=variables.last_x * factor,
            last_gradient=variables.last_gradient / factor,
        )

    def traffic(self) -> tuple[int, int]:
        return 1, 1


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
    if isinstance(loss, Term) and not loss._smooth:
        raise TypeError(
            f"loss must be smooth, got a {type(loss).__name__}: use ds_admm."
        )
    descent = ProximalGradient(rtol, atol, method, learning_rate)
    problem = Consensus(loss, regularizer, network, x0, mixing, devices)
    return solve(
        descent, problem, init, max_steps, history, progress, check_every=check_every
    )
