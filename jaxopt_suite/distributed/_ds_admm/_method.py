"""DS-ADMM: decentralized symmetric ADMM, with two rounds of communication in a step.

"Communication-Efficient Decentralized Optimization via Double-Communication Symmetric
ADMM", OpenReview HZYuyNkBdD. For the mixing matrix W, it solves

    minimize  f(u) + g(v)   with W u = v and u = W v,

whose multipliers are a and b. With T = (1 + tau) I - W^2 and k = beta (2 + tau):

    u      <- prox_f((2 W v + T u + (W a + b) / beta) / (2 + tau), k)
    (a, b) <- (a, b) - r beta (W u - v, u - W v)
    v      <- prox_g((2 W u + T v - (a + W b) / beta) / (2 + tau), k)
    (a, b) <- (a, b) - beta (W u - v, u - W v)

That is `DSADMM.step`. It folds W^2 and the multipliers into one message a round.
"""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, PyTree

from jaxopt_suite._core import settings, solve
from jaxopt_suite.distributed._ds_admm._consensus import (
    Consensus,
    ConsensusSolution,
    Decentralized,
    Iterate,
    Nodes,
    Setup,
)
from jaxopt_suite.distributed._ds_admm._network import Network
from jaxopt_suite.distributed._ds_admm._terms import Term

# The default beta is this times the curvature over the spectral gap.
_BETA = 0.24


class ADMMState(NamedTuple):
    """Each node's variables. The constraints are `W u = v` and `u = W v`."""

    v: Array
    u: Array
    first: Array  # a
    second: Array  # b
    mixed_v: Array  # W v
    mixed_message: Array  # W (a - beta (W u - v))
    memories: tuple[Any, Any]

    @property
    def x(self) -> Array:
        """The nodes' copies."""
        return self.v


class DSADMM(Decentralized):
    """The method. Its settings are the arguments of `ds_admm`."""

    name = "ds_admm"

    beta: settings.Real = settings.positive(optional=True)
    relaxation: settings.Real = settings.real(0, 1, "[]")
    tau: settings.Real = settings.positive()
    gossip_steps: int = settings.count(1)

    def step(self, problem: Setup, state: Iterate) -> Iterate:
        last = state.variables
        v, u, a, b = last.v, last.u, last.first, last.second
        wv, message = last.mixed_v, last.mixed_message
        f_memory, g_memory = last.memories
        nodes, beta = problem.nodes, problem.step_size
        r, tau = self.relaxation, self.tau
        k = self.prox_weight(beta)

        z = (wv + (1 + tau) * u + (message + b) / beta) / (2 + tau)
        f = nodes.loss.prox(z, k, f_memory)
        u = f.x
        b -= r * beta * (u - wv)
        wu, message = self._mixed(nodes, u, b - beta * (u - wv))
        a -= r * beta * (wu - v)

        z = (wu + (1 + tau) * v - (a + message) / beta) / (2 + tau)
        g = nodes.regularizer.prox(z, k, g_memory)
        v = g.x
        a -= beta * (wu - v)
        wv, message = self._mixed(nodes, v, a - beta * (wu - v))
        b -= beta * (u - wv)
        return Iterate.of(
            ADMMState(v, u, a, b, wv, message, (f.memory, g.memory)), f, g
        )

    def _mixed(self, nodes: Nodes, *vectors: Array) -> list[Array]:
        """Multiplies two vectors by W, in one round for each gossip step."""
        both = jnp.concatenate(vectors, 1)
        for _ in range(self.gossip_steps):
            both = nodes.mix(both)
        return jnp.split(both, 2, 1)

    def first_variables(self, nodes: Nodes) -> ADMMState:
        x, zero = nodes.x0, jnp.zeros_like(nodes.x0)
        memories = nodes.loss.first_memory(x), nodes.regularizer.first_memory(x)
        return ADMMState(x, x, zero, zero, x, zero, memories)

    def given_step_size(self) -> Array | None:
        return self.beta

    def default_step_size(self, nodes: Nodes, curvature: Array) -> Array:
        gap = 1 - (1 - nodes.network.spectral_gap) ** self.gossip_steps
        return _BETA * curvature / gap

    def prox_weight(self, step_size: Array) -> Array:
        return step_size * (2 + self.tau)

    def rescaled(self, nodes: Nodes, variables: ADMMState, factor: Array) -> ADMMState:
        memories = zip(
            (nodes.loss.term, nodes.regularizer.term), variables.memories, strict=True
        )
        return ADMMState(
            v=variables.v * factor,
            u=variables.u * factor,
            first=variables.first / factor,
            second=variables.second / factor,
            mixed_v=variables.mixed_v * factor,
            mixed_message=variables.mixed_message / factor,
            memories=tuple(t._rescaled_memory(m, factor) for t, m in memories),
        )

    def traffic(self) -> tuple[int, int]:
        return 2 * self.gossip_steps, 4 * self.gossip_steps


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
    admm = DSADMM(rtol, atol, beta, relaxation, tau, gossip_steps)
    problem = Consensus(loss, regularizer, network, x0, mixing, devices)
    return solve(
        admm, problem, init, max_steps, history, progress, check_every=check_every
    )
