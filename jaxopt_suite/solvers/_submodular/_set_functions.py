"""Sums of concave over modular functions: their values, margins and tangents."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxopt_suite._core import checks, filter_jit
from jaxopt_suite._numerics import all_finite
from jaxopt_suite.solvers._submodular._incidence import (
    Columns,
    Dense,
    Sparse,
    incidence,
)

_CONCAVE: dict[str, Callable[[Array], Array]] = {
    "saturating": lambda z: -jnp.expm1(-z),
    "min": lambda z: jnp.minimum(z, 1),
    "sqrt": lambda z: jnp.where(z == 0, 0, jnp.sqrt(jnp.where(z == 0, 1, z))),
    "log1p": jnp.log1p,
}


class ConcaveOverModular(eqx.Module):
    """The set function `f(S) = sum_i w_i * phi(sum_{j in S} M_ij) + sum_{j in S} b_j`.

    Calling it on a mask gives f, and on a point of [0, 1]^n its concave relaxation.
    Negative entries in M, w or b give NaN. Maximum coverage is `concave="min"` on a
    matrix of zeros and ones, and feature-based selection is "sqrt" or "log1p".

    Args:
        matrix: M, rows by choices: an array, a BCOO or a SciPy sparse matrix.
        concave: phi: "saturating" is `1 - exp(-z)`, and "min" is `min(z, cap)`. Or
            "sqrt", "log1p", or an entrywise function that is concave and never falls.
        cap: For "min", one positive number for each row or one for all. None is 1.
            Clip entries of M that are far above it: f stays the same on subsets, and
            `maximize_submodular` may otherwise run out of steps.
        weights: w, one for each row or one for all.
        linear: b, one for each choice or one for all.

    Examples:
        >>> from jaxopt_suite import solvers
        >>> f = solvers.ConcaveOverModular([[4, 5, 0], [0, 1, 1]], "sqrt")
        >>> print(f([True, True, False]))
        4.0
    """

    _matrix: Dense | Sparse
    concave: str | Callable[[Array], Array]
    cap: Array | None
    weights: Array
    linear: Array

    def __init__(
        self,
        matrix: Any,
        concave: Literal["saturating", "min", "sqrt", "log1p"]
        | Callable[[Array], Array],
        *,
        cap: ArrayLike | None = None,
        weights: ArrayLike = 1.0,
        linear: ArrayLike = 0.0,
    ) -> None:
        if not callable(concave):
            checks.choice("concave", concave, tuple(_CONCAVE))
        if cap is not None and concave != "min":
            raise ValueError(f'cap is for concave="min", got concave={concave!r}.')
        self._matrix, self.concave = incidence("matrix", matrix), concave
        rows, choices = self._matrix.shape

        def entries(name: str, value: Any, size: int) -> Array:
            array = checks.real_array(name, value)
            if array.ndim:
                checks.shape(name, array, size, because="to match the matrix")
            return jnp.asarray(array, self._matrix.entries.dtype)

        self.cap = None if cap is None else entries("cap", cap, rows)
        self.weights = entries("weights", weights, rows)
        self.linear = entries("linear", linear, choices)

    def __call__(self, x: ArrayLike) -> Array:
        """Returns the value of a mask, or the relaxation's at a fractional point."""
        x = checks.shaped("x", x, self._matrix.shape[1], because="to match the matrix")
        return _evaluate(self, x)

    def _faults(self) -> tuple[Array, Array]:
        """Whether the data holds something non-finite, and something out of range."""
        data = self._matrix.entries, self.weights, self.linear
        cap = jnp.ones(()) if self.cap is None else self.cap
        negative = jnp.stack([(x < 0).any() for x in data]).any()
        return ~all_finite(data, cap), negative | (cap <= 0).any()


@filter_jit
def _evaluate(function: ConcaveOverModular, x: Array) -> Array:
    rows = Rows(function, None)
    value = rows.value(x, rows.loads(x))
    return jnp.where(jnp.logical_or(*function._faults()), jnp.nan, value)


def probabilistic_coverage(p: Any, *, weights: ArrayLike = 1.0) -> ConcaveOverModular:
    """The expected weight covered, `sum_i w_i * (1 - prod_{j in S} (1 - p_ij))`.

    Args:
        p: The chance that choice j covers item i, in [0, 1]: an array, a BCOO or a
            SciPy sparse matrix of items by choices. Where all are 0 or 1,
            `ConcaveOverModular(p, "min")` is the same function with a tighter bound.
        weights: What each item is worth, or one number for all.

    Returns:
        The set function, for `maximize_submodular`.

    Examples:
        >>> from jaxopt_suite import solvers
        >>> f = solvers.probabilistic_coverage([[0.5, 0.5], [0.0, 1.0]])
        >>> print(f([True, True]).round(4))
        1.75
    """

    def hazard(p: Array) -> Array:
        # A certain cover leaves a chance of a miss that rounding loses.
        rate = -jnp.log1p(-jnp.where(p >= 1, 0, p))
        rate = jnp.where(p == 1, -jnp.log(jnp.finfo(p.dtype).eps / 4), rate)
        return jnp.where((p < 0) | (p > 1), -abs(p), rate)

    matrix = incidence("p", p).mapped(hazard)
    return ConcaveOverModular(matrix, "saturating", weights=weights)


class Smoothed(NamedTuple):
    """A smooth stand-in for phi, at each row's load."""

    value: Array
    slope: Array
    line: Array  # the height there of a line of that slope that lies above phi


class Rows:
    """Computes with a function whose rows may be spread over a mesh axis.

    The loads `z = M @ x` are the local rows' alone. All else is the same everywhere.
    """

    def __init__(self, function: ConcaveOverModular, axis_name: Any) -> None:
        self.matrix, self.linear = function._matrix, function.linear
        self.concave, self._axis_name = function.concave, axis_name
        self.dtype, (rows, self.size) = self.matrix.entries.dtype, self.matrix.shape
        # Loads are in units of the cap, so that phi is the same for all rows.
        self._cap = function.cap
        weights = function.weights * (1 if self._cap is None else self._cap)
        self.weights, self._even = jnp.broadcast_to(weights, rows), not weights.ndim
        self.phi = self.concave if callable(self.concave) else _CONCAVE[self.concave]
        self._chances = None
        if self.concave == "saturating":
            self._chances = self.matrix.mapped(self.phi)

    def total(self, local: Array) -> Array:
        """Adds up over the devices."""
        return local if self._axis_name is None else lax.psum(local, self._axis_name)

    def _scaled(self, z: Array) -> Array:
        return z if self._cap is None else z / self._cap

    def loads(self, x: Array) -> Array:
        """Returns z for a mask or a point."""
        return self._scaled(self.matrix.times(x.astype(self.dtype)))

    def with_choice(self, z: Array, choice: Array) -> Array:
        """Returns z with one more choice."""
        if self._cap is None:
            return self.matrix.plus_column(z, choice)
        return z + self.matrix.plus_column(jnp.zeros_like(z), choice) / self._cap

    def _scaled_at(self, entries: Array, rows: Array) -> Array:
        cap = self._cap
        return entries if cap is None else entries / (cap[rows] if cap.ndim else cap)

    def with_columns(self, z: Array, part: Columns, taken: Array) -> Array:
        """Returns z with those of some columns that are taken."""
        entries = jnp.where(taken[part.owners], part.entries, 0)
        return z.at[part.rows].add(self._scaled_at(entries, part.rows))

    def column_gains(self, z: Array, part: Columns, extra: Array) -> Array:
        """Returns what some columns gain in the rows, with `extra` below each entry."""
        before = z[part.rows] + self._scaled_at(extra, part.rows)
        added = self._scaled_at(part.entries, part.rows)
        if self.concave == "saturating":
            rises = jnp.exp(-before) * self.phi(added)
        else:
            rises = self.phi(before + added) - self.phi(before)
        terms = jnp.where(part.entries == 0, 0, self.weights[part.rows] * rises)
        return jax.ops.segment_sum(sum(terms[1:], terms[0]), part.owners, part.size)

    def weighted(self, x: Array, heights: Array) -> Array:
        """Returns f, given the value of phi in each row."""
        return self.total((self.weights * heights).sum()) + (self.linear * x).sum()

    def value(self, x: Array, z: Array) -> Array:
        """Returns f."""
        return self.weighted(x, self.phi(z))

    def gradient(self, slopes: Array) -> Array:
        """Returns a supergradient, given the slope of phi in each row."""
        local = self.matrix.transposed_times(self._scaled(self.weights * slopes))
        return self.total(local) + self.linear

    def _changes(self, z: Array, sign: int) -> Array:
        def change(entry: Array, z: Array, w: Array, cap: Any = 1) -> Array:
            after = self.phi(jnp.maximum(z + sign * entry / cap, 0))
            return jnp.where(entry == 0, 0, sign * w * (after - self.phi(z)))

        if self._even and self._cap is None:
            local = self.matrix.column_sums(
                lambda m, z: change(m, z, self.weights[0]), z
            )
        else:
            caps = () if self._cap is None else (jnp.broadcast_to(self._cap, z.shape),)
            local = self.matrix.column_sums(change, z, self.weights, *caps)
        return self.total(local) + self.linear

    def gains(self, z: Array) -> Array:
        """Returns what adding each choice would gain."""
        if self._chances is None:
            return self._changes(z, 1)
        missed = self.weights * jnp.exp(-z)
        return self.total(self._chances.transposed_times(missed)) + self.linear

    def losses_fn(self) -> Callable[[Array], Array]:
        """Returns the map from z to what dropping each of the chosen would lose."""
        if self._chances is None:
            return lambda z: self._changes(z, -1)
        odds = self.matrix.mapped(lambda m: jnp.expm1(jnp.minimum(m, 40)))

        def losses(z: Array) -> Array:
            missed = self.weights * jnp.exp(-z)
            return self.total(odds.transposed_times(missed)) + self.linear

        return losses

    def tangent(self, z: Array, width: Array, typical: Array) -> Smoothed:
        """Returns a smooth stand-in for phi on all of the real line.

        Args:
            z: The loads, which may be negative.
            width: How much is smoothed away, as a fraction.
            typical: Loads that are 0 only in rows that no choice adds to.
        """
        if self.concave == "min":
            slope = jnp.clip((1 + width - z) / (2 * width), 0, 1)
            line = slope * z + (1 - slope)  # a small z must not be added to 1
            return Smoothed(line - width * slope * (1 - slope), slope, line)
        smooth = self.concave in ("saturating", "log1p")
        touch = jnp.maximum(z, 0 if smooth else width * typical)
        height, slope = jax.jvp(self.phi, (touch,), (jnp.ones_like(touch),))
        if self.concave == "saturating":
            slope = jnp.exp(-touch)
        slope = jnp.where(typical == 0, 0, slope)
        line = height + slope * (z - touch)
        return Smoothed(line, slope, line)

    def not_concave(self) -> Array:
        """Whether a user's phi is seen to fall or to bend upwards."""
        if not callable(self.concave):
            return jnp.array(False)
        most = self.loads(jnp.ones(self.size))
        fractions = jnp.append(0, 2.0 ** jnp.arange(-12, 1)).astype(self.dtype)[:, None]
        heights = jax.vmap(self.phi)(fractions * most)
        noise = 64 * jnp.finfo(self.dtype).eps * abs(heights).max(0)
        rises, runs = jnp.diff(heights, axis=0), jnp.diff(fractions, axis=0)
        bent = rises[1:] > rises[:-1] * runs[1:] / runs[:-1] + noise
        return self.total(((rises < -noise).any() | bent.any()).astype(jnp.int32)) > 0
