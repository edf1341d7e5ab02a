"""Kendall's tau, the agreement of two rankings."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxopt_suite._core import checks


def tau(a: Array, b: Array, live: Array) -> Array:
    """Kendall's tau-b over the live entries, in chunks of pairs."""

    def counts(row: tuple[Array, Array, Array]) -> Array:
        s, t = (
            row[2] * live * ((u > x).astype(live.dtype) - (u < x))
            for u, x in zip(row, (a, b), strict=False)
        )
        return jnp.stack([s * t, s * s, t * t]).sum(1)

    both, first, second = lax.map(counts, (a, b, live), batch_size=256).sum(0)
    return both / (jnp.sqrt(first) * jnp.sqrt(second))


def kendall_tau(a: ArrayLike, b: ArrayLike) -> Array:
    """Returns Kendall's tau-b, the agreement of two rankings, from -1 to 1.

    It compares all pairs. A NaN, or a ranking that is one tie, gives NaN.

    Args:
        a: Scores, of shape `(n,)`.
        b: Other scores of the same things.

    Examples:
        >>> from jaxopt_suite import search
        >>> round(float(search.kendall_tau([1, 2, 3], [1, 3, 2])), 3)
        0.333
    """
    a, b = checks.real_array("a", a), checks.real_array("b", b)
    checks.shape("a", a, "n")
    checks.shape("b", b, len(a), because="to match a")
    return _kendall(a, b, jnp.ones(len(a), checks.float_dtype(a, b)))


@jax.jit
def _kendall(a: Array, b: Array, live: Array) -> Array:
    return jnp.where((jnp.isnan(a) | jnp.isnan(b)).any(), jnp.nan, tau(a, b, live))
