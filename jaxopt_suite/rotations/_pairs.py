"""The data of Wahba's problem, and the 4 x 4 matrix that each method makes of it."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxopt_suite._core import checks
from jaxopt_suite._numerics import safe_norm
from jaxopt_suite.rotations._quaternions import trace_form
from jaxopt_suite.rotations._vectors import by_peak, unit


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

    def shares(self) -> tuple[Array, Array]:
        """Returns each pair's pull, `w |a| |b|`, as a share of all; and their total."""
        a, b, weights = map(by_peak, self)
        pulls = weights * safe_norm(a, 1) * safe_norm(b, 1)
        total = lax.stop_gradient(pulls.sum())
        total = jnp.where(total == 0, 1, total)
        return pulls / total, total

    def on_sphere(self) -> Array:
        """G_S, whose eigenvalues lie in [0, 2]."""
        a, b, weights = map(by_peak, self)
        # Sums over the pairs, one for each entry, are faster than one over a 3-D array.
        moments = jnp.array([[(weights * y * x).sum() for x in a.T] for y in b.T])
        lengths = jnp.sqrt(sum(x * x for x in a.T) * sum(y * y for y in b.T))
        total = lax.stop_gradient(weights * lengths).sum()
        form = trace_form(moments) / jnp.where(total == 0, 1, total)
        return jnp.eye(4, dtype=a.dtype) - form

    def on_plane(self, mobius: bool) -> Array:
        """G_M, or G_P with its unknowns in a quaternion's order."""
        (z1, z2), (p1, p2) = jax.vmap(_spinor)(self.a), jax.vmap(_spinor)(self.b)
        if mobius:
            rows = -z1 * p2, -z2 * p2, p1 * z1, p1 * z2
        else:
            rows = (
                1j * (z1 * p1 - z2 * p2),
                z2 * p2 + z1 * p1,
                1j * (z1 * p2 + z2 * p1),
                z1 * p2 - z2 * p1,
            )
        rows = jnp.stack(rows, 1)
        weighted = 2 * self.shares()[0][:, None] * rows.conj()
        matrix = (weighted[:, :, None] * rows[:, None]).sum(0)
        return matrix if mobius else matrix.real


def _spinor(vector: Array) -> tuple[Array, Array]:
    """A direction's stereographic image as a ratio z1 / z2, so that it has no pole."""
    x, y, z = unit(vector)
    north = z >= 0
    height = 1 + jnp.where(north, z, -z)
    norm = jnp.sqrt(2 * height)
    z1 = jnp.where(north, lax.complex(x, y), height)
    z2 = jnp.where(north, height, lax.complex(x, -y))
    return z1 / norm, z2 / norm
