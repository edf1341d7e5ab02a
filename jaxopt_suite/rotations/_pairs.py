"""The data of Wahba's problem."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxopt_suite._core import checks
from jaxopt_suite.rotations._vectors import by_peak


class Pairs(NamedTuple):
    """Vectors a, their targets b, and weights."""

    a: Array
    b: Array
    weights: Array

    @classmethod
    def checked(cls, a: Any, b: Any, weights: Any, *batch: Any) -> "Pairs":
        """Checks a user's arguments; `batch` is `...` if they may have leading axes."""
        a, b = checks.real_array("a", a), checks.real_array("b", b)
        checks.shape("a", a, *batch, "n", 3)
        n = a.shape[-2]
        checks.shape("b", b, *batch, n, 3, because="to match a")
        if weights is not None:
            weights = checks.real_array("weights", weights)
            checks.shape("weights", weights, *batch, n, because="to match a")
        dtype = checks.float_dtype(a, b, weights)
        weights = jnp.ones(n, dtype) if weights is None else weights
        checks.broadcast_batch(
            a=a.shape[:-2], b=b.shape[:-2], weights=weights.shape[:-1]
        )
        return cls(*(jnp.asarray(x, dtype) for x in (a, b, weights)))

    def cleaned(self) -> "Pairs":
        """Clears wild values in rows of weight 0, and makes negative weights NaN."""
        live = self.weights != 0

        def clean(x: Array) -> Array:
            # Tame rows stay, as the derivative in their weights needs them.
            size = abs(x[:, 0]) + abs(x[:, 1]) + abs(x[:, 2])
            tame = size <= 1e4 * jnp.where(live, size, 0).max(initial=0)
            return jnp.where((live | tame)[:, None], x, 0)

        weights = jnp.where(self.weights < 0, jnp.nan, self.weights)
        return Pairs(clean(self.a), clean(self.b), weights)

    def squared_errors(self, matrix: Array) -> Array:
        """|b - R a|^2 for each pair."""
        turned = (sum(map(jnp.multiply, row, self.a.T)) for row in matrix)
        return jnp.asarray(
            sum((y - x) ** 2 for x, y in zip(turned, self.b.T, strict=True))
        )

    def scaled(self) -> tuple["Pairs", Array, Array]:
        """Returns the problem in numbers up to 1, the pulls, and a mask of the leader.

        A pair's pull is `w |a| |b|`, and the leader has the largest. Its weight is cut
        to where it outweighs the others beyond rounding, which makes +inf a number.
        """
        a, b, first = by_peak(self.a), by_peak(self.b), self.weights == jnp.inf
        weights = by_peak(jnp.where(first, 0, self.weights))
        fixed = lax.stop_gradient((a, b, weights))
        lengths = jnp.sqrt(sum(x * x for x in fixed[0].T))
        lengths *= jnp.sqrt(sum(x * x for x in fixed[1].T))
        pulls = jnp.where(first & (lengths > 0), jnp.inf, fixed[2] * lengths)
        leader = jnp.arange(len(a)) == (pulls.argmax() if len(a) else 0)
        others = jnp.where(leader, 0, pulls).sum()
        # With two infinite weights this is infinite, and the result NaN.
        most = jnp.where(others > 0, others * jnp.finfo(a.dtype).eps ** -1.25, 1)
        cut = pulls > most
        weights = jnp.where(cut, most / jnp.where(cut, lengths, 1), weights)
        weights = jnp.where(others < jnp.inf, weights, jnp.nan)
        return Pairs(a, b, weights), jnp.where(cut, most, pulls), leader
