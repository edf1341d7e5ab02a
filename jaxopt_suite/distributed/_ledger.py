"""What a federated run has spent, and its price."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike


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
