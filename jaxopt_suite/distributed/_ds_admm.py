"""Decentralized symmetric ADMM, with two rounds of talk in a step."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, PyTree

from jaxopt_suite._core import checks
from jaxopt_suite.distributed._consensus import (
    ConsensusSolution,
    Method,
    Nodes,
    Seen,
    solve,
)
from jaxopt_suite.distributed._network import Network
from jaxopt_suite.distributed._terms import Term

# The default beta is this times the curvature over the spectral gap.
_BETA = 0.24


class ADMMState(NamedTuple):
    """Each node's variables. The constraints are `W u = v` and `u = W v`."""

    v: Array
    u: Array
    first: Array  # the multipliers of the two constraints
    second: Array
    mixed_v: Array  # what the last round brought
    mixed_message: Array
    memories: tuple[Any, Any]


class DSADMM(Method):
    """The iteration."""

    beta: Array | None
    relaxation: Array
    tau: Array
    gossip_steps: int = eqx.field(static=True)

    def step_size(self, nodes: Nodes, x: Array, curvature: Array) -> Array:
        if self.beta is not None:
            return self.beta
        gap = 1 - (1 - nodes.run.network.spectral_gap) ** self.gossip_steps
        return _BETA * curvature / gap

    def has_step_size(self) -> bool:
        return self.beta is not None

    def rescaled(self, nodes: Nodes, state: ADMMState, factor: Array) -> ADMMState:
        memories = zip(nodes.terms, state.memories, strict=True)
        return ADMMState(
            v=state.v * factor,
            u=state.u * factor,
            first=state.first / factor,
            second=state.second / factor,
            mixed_v=state.mixed_v * factor,
            mixed_message=state.mixed_message / factor,
            memories=tuple(t._rescaled_memory(m, factor) for t, m in memories),
        )

    def stiffness(self, step_size: Array) -> Array:
        return step_size * (2 + self.tau.astype(step_size.dtype))

    def invalid(self) -> Array:
        return (self.relaxation < 0) | (self.relaxation > 1) | (self.tau <= 0)

    def traffic(self) -> tuple[int, int]:
        return 2 * self.gossip_steps, 4 * self.gossip_steps

    def start(self, nodes: Nodes, x: Array, step_size: Array) -> ADMMState:
        zero = jnp.zeros_like(x)
        memories = nodes.each(0, "_memory", x), nodes.each(1, "_memory", x)
        return ADMMState(x, x, zero, zero, x, zero, memories)

    def step(
        self, nodes: Nodes, state: ADMMState, step_size: Array
    ) -> tuple[ADMMState, Seen]:
        v, u, first, second, mixed_v, mixed_message, memories = state
        beta, k = step_size, self.stiffness(step_size)
        r, tau = self.relaxation.astype(k.dtype), self.tau.astype(k.dtype)

        def talk(*vectors: Array) -> list[Array]:
            message = jnp.concatenate(vectors, 1)
            for _ in range(self.gossip_steps):
                message = nodes.mix(message)
            return jnp.split(message, 2, 1)

        z = (mixed_v + (1 + tau) * u + (mixed_message + second) / beta) / (2 + tau)
        f = nodes.prox(0, z, k, memories[0])
        second -= r * beta * (f.x - mixed_v)
        mixed_u, mixed_message = talk(f.x, second - beta * (f.x - mixed_v))
        first -= r * beta * (mixed_u - v)

        z = (mixed_u + (1 + tau) * v - (first + mixed_message) / beta) / (2 + tau)
        g = nodes.prox(1, z, k, memories[1])
        first -= beta * (mixed_u - g.x)
        mixed_v, mixed_message = talk(g.x, first - beta * (mixed_u - g.x))
        second -= beta * (f.x - mixed_v)
        memories = f.memory, g.memory
        state = ADMMState(g.x, f.x, first, second, mixed_v, mixed_message, memories)
        return state, Seen(f, g)


def ds_admm(
    loss: Term,
    regularizer: Term | None,
    network: Network,
    x0: PyTree[ArrayLike] | None = None,
    *,
    beta: ArrayLike | None = None,
    relaxation: ArrayLike = 0.99,
    tau: ArrayLike = 0.01,
    gossip_steps: int = 1,
    mixing: Literal["auto", "dense", "edges"] = "auto",
    devices: Sequence[Any] | None = None,
    rtol: ArrayLike | None = None,
    atol: ArrayLike | None = None,
    max_steps: int = 10_000,
    check_every: int = 1,
    init: ConsensusSolution | None = None,
    history: bool = False,
    progress: bool = False,
) -> ConsensusSolution:
    """Minimises a convex loss plus a regularizer, over nodes that talk to neighbours.

    Both may be nonsmooth. Each node has a copy u for the loss and v for the
    regularizer, tied by `W u = v` and `u = W v` with the multipliers a and b. With
    `k = beta * (2 + tau)` and `T = (1 + tau) I - W^2`, a step is::

        u <- prox_loss((2 W v + T u + (W a + b) / beta) / (2 + tau), k)
        (a, b) <- (a, b) - relaxation * beta * (W u - v, u - W v)
        v <- prox_regularizer((2 W u + T v - (a + W b) / beta) / (2 + tau), k)
        (a, b) <- (a, b) - beta * (W u - v, u - W v)

    The messages are combined so that it takes two rounds, of two vectors each.

    The status is `SOLVED` when the copies agree and their subgradients cancel, entry by
    entry, and a Newton step confirms that in each unknown. The tolerance is relative to
    how far the nodes' own minima lie apart. `x` and `value` have implicit derivatives
    for `LeastSquares` and `Logistic` with an `ElasticNet` or none; otherwise asking for
    one raises.

    Args:
        loss: A `LeastSquares`, a `Logistic`, a `Hinge` or your own `Proximal`.
        regularizer: An `ElasticNet`, a `Proximal` or None.
        network: Who talks to whom.
        x0: Every node's start: a vector, or any pytree if both terms are your own. None
            is 0, for a loss with features.
        beta: The weight of agreement, which decides the speed. None is a quarter of the
            nodes' mean curvature over the spectral gap, and rescales features of very
            different sizes. `vmap` over it to tune.
        relaxation: The length of the first multiplier step. 0 gives the ordinary ADMM.
        tau: The positive weight of the proximal term.
        gossip_steps: Mixes this often in place of once, for as many times the rounds.
        mixing: "dense" multiplies by W, and "edges" takes time in proportion to the
            edges. "auto" goes by W's density.
        devices: Spreads the nodes over these devices, in equal consecutive blocks,
            which then send each other only what neighbours need. They may span
            processes. None simulates all nodes on one.
        rtol: The relative tolerance. None is the root of the dtype's precision.
        atol: The absolute tolerance, in the units of x. None is 0.
        max_steps: The step limit.
        check_every: The steps between stopping tests, which are sums over all nodes.
        init: An earlier solution on a network of this size, to go on from.
        history: Whether to record the objective and the residual at each step.
        progress: Whether to show a bar.

    Returns:
        A `ConsensusSolution`.

    Examples:
        Four nodes with one number each find their mean, shrunk by a lasso:

        >>> import numpy as np
        >>> from jaxopt_suite import distributed
        >>> found = distributed.ds_admm(
        ...     distributed.LeastSquares(np.ones((4, 1, 1)), [[1], [2], [3], [6]]),
        ...     distributed.ElasticNet(l1=0.5),
        ...     distributed.Network.ring(4),
        ... ).check()
        >>> print(found.x.round(2))
        [2.5]

    References:
        "Communication-Efficient Decentralized Optimization via Double-Communication
        Symmetric ADMM", OpenReview HZYuyNkBdD.
    """
    method = DSADMM(
        None if beta is None else jnp.asarray(checks.scalar("beta", beta, ends="()")),
        jnp.asarray(checks.scalar("relaxation", relaxation, 0, 1, "[]")),
        jnp.asarray(checks.scalar("tau", tau, ends="()")),
        checks.count("gossip_steps", gossip_steps, 1),
    )
    return solve(
        method,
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
