"""Limits on a subset, which as convex sets are their relaxations to [0, 1]^n."""

import abc

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxopt_suite._core import checks, filter_jit
from jaxopt_suite._numerics import Budget
from jaxopt_suite.sets import _fields
from jaxopt_suite.sets._base import excess
from jaxopt_suite.sets._oracle import VectorSet


class BudgetSet(VectorSet):
    """The points of [0, 1]^n that keep some limits."""

    @abc.abstractmethod
    def _budget(self) -> Budget: ...

    def _vertex(self, c: Array) -> Array:
        return self._budget().linear_max(-c)

    def _valid(self) -> Array:
        return self._budget().valid()

    def _violation(self, x: Array) -> Array:
        budget = self._budget()
        outside = excess(x, jnp.zeros_like(x), jnp.ones_like(x))
        return jnp.append(excess(budget.spent(x), None, budget.limits), outside)

    def project(self, x: ArrayLike) -> Array:
        """Returns the nearest point. Invalid fields or a non-finite x give NaN."""
        return _project(*self._with("x", x))

    def round(self, x: ArrayLike, *, key: Array) -> Array:
        """Returns a random feasible mask, by pipage rounding of the projection of x.

        Entry j is chosen with probability x[j], except that a knapsack drops an entry
        that no longer fits, and takes a free one unless x[j] is 0. Invalid fields or a
        non-finite x give the empty subset.
        """
        return _round(*self._with("x", x), checks.key(key))


@filter_jit
def _project(limits: BudgetSet, x: Array) -> Array:
    valid = limits._valid() & jnp.isfinite(x).all()
    return jnp.where(valid, limits._budget().project(x), jnp.nan)


@filter_jit
def _round(limits: BudgetSet, x: Array, key: Array) -> Array:
    return limits._budget().round(_project(limits, x), key, 1)[0]


class Cardinality(BudgetSet):
    """Subsets of at most k entries: `0 <= x <= 1` and `sum(x) <= k`.

    `violation` has one entry for the sum, and then one for each of x.

    Args:
        k: The limit, which may be traced. A fraction is rounded down.

    Examples:
        >>> from jaxopt_suite import sets
        >>> print(sets.Cardinality(2).linear_min([-3.0, 1.0, -1.0, -2.0]))
        [1. 0. 0. 1.]
    """

    k: Array

    def __init__(self, k: ArrayLike) -> None:
        self.k = _fields.size("k", k)

    def _budget(self) -> Budget:
        return Budget(jnp.floor(self.k)[None])


class Knapsack(BudgetSet):
    """Subsets within a budget: `0 <= x <= 1` and `costs @ x <= budget`.

    `violation` has one entry for the budget, and then one for each of x.

    Args:
        costs: One for each entry, finite and not negative.
        budget: The limit.

    Examples:
        >>> from jaxopt_suite import sets
        >>> print(sets.Knapsack([1, 2, 4], 3).linear_min([-2.0, -1.0, -4.0]))
        [1.  0.  0.5]
    """

    costs: Array
    budget: Array

    def __init__(self, costs: ArrayLike, budget: ArrayLike) -> None:
        self.costs = _fields.shaped("costs", costs, "n")
        self.budget = _fields.size("budget", budget)

    def _budget(self) -> Budget:
        return Budget(self.budget[None], costs=self.costs)

    def _length(self) -> int:
        return len(self.costs)


class PartitionMatroid(BudgetSet):
    """Subsets with at most `limits[g]` entries from each group g.

    `violation` has one entry for each group, and then one for each of x.

    Args:
        groups: Each entry's group, an integer from 0 to `len(limits) - 1`.
        limits: One for each group. Fractions are rounded down.

    Examples:
        >>> from jaxopt_suite import sets
        >>> quotas = sets.PartitionMatroid([0, 0, 1, 1], [1, 1])
        >>> print(quotas.linear_min([-4.0, -3.0, -1.0, -2.0]))
        [1. 0. 0. 1.]
    """

    groups: Array
    limits: Array

    def __init__(self, groups: ArrayLike, limits: ArrayLike) -> None:
        self.groups = jnp.asarray(checks.integer_array("groups", groups))
        checks.shape("groups", self.groups, "n")
        self.limits = _fields.shaped("limits", limits, "groups")
        if not self.limits.size:
            raise ValueError("limits must have an entry for each group, got none.")

    def _budget(self) -> Budget:
        return Budget(jnp.floor(self.limits), groups=self.groups.astype(jnp.int32))

    def _length(self) -> int:
        return len(self.groups)
