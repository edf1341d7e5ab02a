"""What the solvers with a lower bound share: the result, its gap, and means."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxopt_suite._core import (
    Method,
    Report,
    Solution,
    only_if,
    settings,
    with_derivative_of,
)

# On well-scaled problems the first gap is a few times the true one.
_LOOSEST_GAP = 16


class Resume(NamedTuple):
    """What a warm start needs. No bound is kept, as the data may have changed."""

    witness: Array  # a point whose tangent gives about the bound that was reached
    count: Array  # the steps that the averages stand for


class CertifiedSolution(Solution):
    """A `Solution` whose `residual` is `value - lower_bound`.

    Attributes:
        lower_bound: If the objective is convex, its minimum is at least this. It is
            -inf where nothing is certified.
    """

    lower_bound: Float[Array, "*batch"]
    _resume: Resume


class Mean(NamedTuple):
    """A running mean, with the rounding error that its small updates left behind."""

    value: Array
    error: Array

    @classmethod
    def of(cls, value: Array) -> Self:
        """Starts at a value."""
        return cls(value, jnp.zeros_like(value))

    def towards(self, target: Array, step_size: Array) -> "Mean":
        """Moves towards a target, with Kahan's compensated sum."""
        move = step_size * (target - self.value) + (1 - step_size) * self.error
        value = jnp.where(step_size == 1, target, self.value + move)
        return Mean(value, jnp.where(step_size == 1, 0, move - (value - self.value)))


class Record(NamedTuple):
    """The best feasible point and the best bound so far."""

    x: Array
    value: Array
    bound: Array
    witness: Array

    def with_point(self, x: Array, value: Array) -> "Record":
        """Keeps a point unless it is worse: the sum can lose a small term's gain."""
        lower = (value <= self.value) & jnp.isfinite(value)
        return self._replace(
            x=jnp.where(lower, x, self.x), value=jnp.where(lower, value, self.value)
        )

    def with_bound(self, bound: Array, witness: Array) -> "Record":
        """Keeps a bound if it is better."""
        higher = (bound > self.bound) & jnp.isfinite(bound)
        return self._replace(
            bound=jnp.where(higher, bound, self.bound),
            witness=jnp.where(higher, witness, self.witness),
        )


class Tangent(NamedTuple):
    """A tangent of f, or a mean of tangents."""

    height: Any  # at the start
    slope: Any
    point: Any  # of tangency

    def towards(self, new: "Tangent", step_size: Array) -> "Tangent":
        """Updates a tangent whose fields are each a `Mean`."""
        return Tangent(
            *(a.towards(b, step_size) for a, b in zip(self, new, strict=True))
        )


def rounding(*terms: Array) -> Array:
    """Returns the allowance for rounding in a sum of these terms."""
    first, *others = (abs(x).sum() for x in terms)
    return 2 * float(jnp.finfo(first.dtype).eps) * sum(others, first)


class Certified(Method):
    """A method that stops on the gap to a lower bound."""

    solution = resumes = CertifiedSolution

    # The default is a tolerance that a sublinear method can reach.
    rtol: settings.Real = settings.rtol(lambda eps: max(eps**0.5, 1e-6))
    atol: settings.Real = settings.atol()

    def gap_report(
        self,
        problem: Any,
        record: Record,
        gap: Array,
        status: Array,
        each_part_fn: Callable[[Array, Array], Array] | None,
    ) -> Report:
        """Reports a gap, which must be small beside the value.

        A minimum that may be 0 has no size of its own, and is judged against `rtol`
        times the gap at the start, unless that far exceeds how far f has since fallen.
        In a loose set, or in uneven units, that gap says nothing of f.

        Args:
            problem: Has the `first_value` and the `first_gap`.
            record: The point to report.
            gap: Its gap.
            status: The solver's own.
            each_part_fn: From x and `rtol`, whether each independent part is near its
                own minimum, which the gap of their sum does not show.
        """
        rtol, atol, fall = self.rtol, self.atol, problem.first_value - record.value
        scale = jnp.minimum(problem.first_gap, _LOOSEST_GAP * fall)
        may_be_zero = abs(record.value) <= gap
        size = jnp.maximum(abs(record.value), jnp.where(may_be_zero, rtol * scale, 0))
        gap, tolerance = jnp.maximum(gap, 0), atol + rtol * size
        if each_part_fn is not None:
            due = (gap <= tolerance) & (gap > atol)
            passes = only_if(due, lambda: each_part_fn(record.x, rtol), ~due)
            tolerance = jnp.where(passes, tolerance, atol)
        return Report(record.x, record.value, gap, gap <= tolerance, status)

    def differentiate(self, problem: Any, found: Any, state: Any) -> dict[str, Any]:
        """Adds a `lower_bound` that moves with the value."""
        fields = super().differentiate(problem, found, state)
        bound = with_derivative_of(found.lower_bound, fields["value"])
        return fields | {"lower_bound": jnp.where(jnp.isfinite(bound), bound, -jnp.inf)}
