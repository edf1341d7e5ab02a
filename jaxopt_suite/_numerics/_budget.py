"""Points of [0, 1]^n whose cost in each group is limited: thresholds and rounding."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxopt_suite._core import fori_loop, scan
from jaxopt_suite._numerics._bisection import least_level

# Fractional entries that are rounded between two draws of random numbers.
_BLOCK = 128


class Budget(NamedTuple):
    """The constraints `sum(costs * x over a group) <= limit of the group`."""

    limits: Array
    costs: Array | None = None  # None is 1 for all
    groups: Array | None = None  # None is one group

    @property
    def prices(self) -> Any:
        """The costs, as a factor."""
        return 1 if self.costs is None else self.costs

    def _sums(self, values: Array) -> Array:
        if self.groups is None:
            return values.sum(keepdims=True)
        return jax.ops.segment_sum(values, self.groups, len(self.limits))

    def spent(self, x: Array) -> Array:
        """Returns each group's cost."""
        return self._sums(self.prices * x.astype(self.limits.dtype))

    def each(self, values: Array) -> Array:
        """Gives each entry the value of its group."""
        return values[0] if self.groups is None else values[self.groups]

    def valid(self) -> Array:
        """Whether no limit or cost is negative or NaN, and all groups exist."""
        fine = (self.limits >= 0).all()
        if self.costs is not None:
            fine &= ((self.costs >= 0) & jnp.isfinite(self.costs)).all()
        if self.groups is not None:
            fine &= ((self.groups >= 0) & (self.groups < len(self.limits))).all()
        return fine

    def spare(self, mask: Array) -> Array:
        """Returns what a subset leaves of each limit, rounded down.

        The costs are split so that their leading parts add up exactly. So a subset may
        use all of a budget, and none passes by the rounding of a sum.
        """
        if self.costs is None:
            return self.limits - self.spent(mask)
        info = jnp.finfo(self.limits.dtype)
        limit = jnp.clip(self.limits[0], info.tiny / info.eps, info.max)
        exponent = jnp.frexp(limit)[1]
        unit = jnp.ldexp(jnp.ones((), info.dtype), exponent - info.nmant)
        chosen = jnp.where(mask, self.costs, 0)
        leading = jnp.floor(chosen / unit) * unit
        rest = (chosen - leading).sum()
        left = self.limits - leading.sum() - rest
        return jnp.where(rest > 0, left * (1 - jnp.sign(left) * info.eps), left)

    def _threshold(self, taken_fn: Callable[[Array], Array]) -> Array:
        """Returns each group's least level at which `taken_fn` is affordable."""
        zeros = jnp.zeros(self.limits.shape, self.limits.dtype)
        return least_level(
            lambda level: self.spent(taken_fn(self.each(level))) > self.limits, zeros
        )

    def project(self, z: Array) -> Array:
        """Returns the nearest point, from the feasible side."""
        fixed, point = jax.tree.map(lax.stop_gradient, (self, z))
        level = fixed._threshold(lambda t: jnp.clip(point - t * fixed.prices, 0, 1))
        moved = z - self.each(level) * self.prices
        inside = (moved > 0) & (moved < 1)
        x = jnp.where(inside, moved, moved >= 1)
        # A Newton step of length 0 gives the level its derivative.
        slope = self.spent(inside * self.prices)
        binding = (level > 0) & (slope > 0)
        excess = jnp.where(binding, self.spent(x) - self.limits, 0)
        shift = (excess - lax.stop_gradient(excess)) / jnp.where(binding, slope, 1)
        return x - inside * self.each(shift) * self.prices

    def _ranked(self, gains: Array) -> tuple[Array, Array]:
        """Returns the best entries by gain per cost that fit, and the next in line."""
        fixed, gains = jax.tree.map(lax.stop_gradient, (self, gains))
        # The barrier keeps one rounding of the ratios for all comparisons.
        ratios = lax.optimization_barrier(jnp.where(gains > 0, gains / fixed.prices, 0))
        level = self.each(fixed._threshold(lambda t: ratios > t))
        return ratios > level, (ratios == level) & (level > 0)

    def best_subset(self, gains: Array) -> Array:
        """Returns the longest run of entries, by gain per cost, that fits."""
        return self._ranked(gains)[0]

    def linear_max(self, gains: Array) -> Array:
        """Maximises `gains @ x`. Entries that tie for the last place share it."""
        whole, tied = self._ranked(gains)
        wanted = self.spent(tied)
        left = jnp.where(wanted > 0, self.limits - self.spent(whole), 0)
        fraction = left / jnp.where(wanted > 0, wanted, 1)
        return whole + tied * self.each(jnp.where(fraction > 1, 1, fraction))

    def round(self, x: Array, key: Array, count: int) -> Array:
        """Returns `count` feasible masks, by pipage rounding of a feasible x."""
        n, snap = len(x), 8 * jnp.finfo(x.dtype).eps
        costs = jnp.broadcast_to(self.prices, n).astype(x.dtype)
        groups = jnp.zeros(n, jnp.int32) if self.groups is None else self.groups
        whole = (x >= 1 - snap) | (x > snap) & (costs == 0)
        fractional = (x > snap) & ~whole
        order = jnp.arange(n) if self.groups is None else jnp.argsort(groups)
        # The queue ends with n, which is no entry, and rounds the last pending one.
        places = jnp.where(
            fractional[order], jnp.cumsum(fractional[order]) - 1, n + _BLOCK
        )
        queue = jnp.full(n + _BLOCK, n, jnp.int32)
        queue = queue.at[places].set(order.astype(jnp.int32), mode="drop")
        slack, lanes = self.spare(whole), jnp.arange(count)

        def block(i: Array, carry: tuple[Array, _Pending]) -> tuple[Array, _Pending]:
            masks, pending = carry
            items = lax.dynamic_slice_in_dim(queue, i * _BLOCK, _BLOCK)
            group = groups.at[items].get(mode="fill", fill_value=-1).astype(jnp.int32)
            cost = costs.at[items].get(mode="fill", fill_value=0)
            draws = jax.random.uniform(
                jax.random.fold_in(key, i), (_BLOCK, count), x.dtype
            )
            coming = items, cost * x[items], cost, group, slack[group], draws
            pending, taken = scan(_pair, pending, coming)
            taken = jnp.where(taken < 0, n, taken)
            return masks.at[lanes, taken].set(True, mode="drop"), pending

        zero = jnp.zeros(count, x.dtype)
        pending = _Pending(
            jnp.full(count, -1, jnp.int32), zero, zero, jnp.int32(-1), zero
        )
        start = jnp.tile(whole, (count, 1)), pending
        masks, _ = fori_loop(0, fractional.sum() // _BLOCK + 1, block, start)
        if self.costs is None:
            return masks & (self.each(slack) >= 0)
        fits = lax.map(lambda mask: self.spare(mask)[0] >= 0, masks)
        return jnp.where(fits[:, None], masks, whole & (slack[0] >= 0))


class _Pending(NamedTuple):
    """The one fractional entry that each rounding carries along."""

    item: Array
    mass: Array  # its cost times its fraction
    cost: Array
    group: Array
    slack: Array  # what the group has left


def _pair(pending: _Pending, coming: tuple[Array, ...]) -> tuple[_Pending, Array]:
    """Moves mass between two entries until one is 0 or 1. Gives a 1's index, or -1."""
    item, mass, cost, group, slack, draw = coming
    up = jnp.minimum(pending.cost - pending.mass, mass)
    down = jnp.minimum(pending.mass, cost - mass)
    rises = draw * (up + down) < down
    total = pending.mass + mass
    receiver = jnp.where(rises, pending.cost, cost)
    filled = total >= receiver
    stays = rises != filled
    # A new group rounds the pending entry on its own.
    same = group == pending.group
    settled = jnp.where(same & ~rises, item, pending.item)
    price = jnp.where(same, receiver, pending.cost)
    taken = jnp.where(same, filled, draw * pending.cost < pending.mass)
    taken &= (price <= pending.slack) & (pending.group >= 0)
    following = _Pending(
        jnp.where(same & stays, pending.item, item),
        jnp.where(same, total - filled * receiver, mass),
        jnp.where(same & stays, pending.cost, cost),
        group,
        jnp.where(same, pending.slack - taken * price, slack),
    )
    return following, jnp.where(taken, settled, -1)
