"""Sample averages of scenario costs with their standard errors, on any devices."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.core
import jax.numpy as jnp
import jax.scipy.special
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int, PyTree

from jaxopt_suite._core import Progress, checkpoint, checks, filter_jit, jit

# Scenarios drawn at a time: what a CPU's cache holds, and what fills a GPU.
_CHUNK, _WIDE_CHUNK = 4096, 2**18
_AXIS = "scenarios"


class SAAEstimate(eqx.Module):
    """An expected cost, estimated from independent scenarios.

    Attributes:
        mean: The sample mean. One infinite or NaN cost makes it so too.
        standard_error: The sample's standard deviation over the root of its size; NaN
            for fewer than two scenarios, or a mean that is not finite.
        num_scenarios: The number of scenarios.
    """

    mean: Float[Array, "*batch"]
    standard_error: Float[Array, "*batch"]
    num_scenarios: Int[Array, "*batch"]

    def interval(self, level: ArrayLike = 0.95) -> tuple[Array, Array]:
        """Returns a two-sided confidence interval, by the normal approximation."""
        level = jnp.asarray(checks.scalar("level", level, 0, 1, "()"), self.mean.dtype)
        half = jax.scipy.special.ndtri((1 + level) / 2) * self.standard_error
        return self.mean - half, self.mean + half

    def __repr__(self) -> str:
        fields = self.mean, self.standard_error, self.num_scenarios
        if any(not eqx.is_array(x) or checks.concrete(x) is None for x in fields):
            return eqx.tree_pformat(fields)
        if self.mean.ndim:
            text = "SAAEstimate(mean={}, standard_error={}, num_scenarios={})"
            return text.format(*fields)
        return "SAAEstimate({:.7g} +- {:.3g}, num_scenarios={})".format(*fields)


class _Moments(NamedTuple):
    count: Array
    mean: Array
    squares: Array  # of the deviations from the mean, summed


def _pooled(groups: _Moments, axis_name: Hashable | None = None) -> _Moments:
    """Pools groups along the last axis, in two passes so that float32 suffices."""
    count = sum_over(groups.count.astype(jnp.int32), axis_name)
    used = groups.count > 0
    weights = groups.count.astype(groups.mean.dtype)
    means = jnp.where(used, groups.mean, 0)
    total = jnp.maximum(count, 1).astype(means.dtype)
    rough = sum_over(lax.stop_gradient(weights * means), axis_name) / total
    finite = jnp.isfinite(rough)
    shift = jnp.where(finite, rough, 0)[..., None]
    offsets = jnp.where(used & finite[..., None], means - shift, 0)
    correction = sum_over(weights * offsets, axis_name) / total
    squares = groups.squares + weights * (offsets - correction[..., None]) ** 2
    return _Moments(count, rough + correction, sum_over(squares, axis_name))


def _moments(costs: Array, mask: Array, axis_name: Hashable | None = None) -> _Moments:
    costs, mask = jnp.broadcast_arrays(costs, mask)
    return _pooled(_Moments(mask, costs, jnp.zeros((), costs.dtype)), axis_name)


def _estimate(moments: _Moments) -> SAAEstimate:
    count, mean, squares = moments
    n = jnp.maximum(count, 2).astype(mean.dtype)
    variance = squares / n / (n - 1)
    error = jnp.where(variance == 0, 0, jnp.sqrt(jnp.where(variance == 0, 1, variance)))
    return SAAEstimate(
        jnp.where(count > 0, mean, jnp.nan),
        jnp.where((count > 1) & jnp.isfinite(mean), error, jnp.nan),
        count,
    )


def _difference(costs: Array, baseline: Array | None) -> Array:
    dtype = checks.float_dtype(costs, baseline)
    costs = costs.astype(dtype)
    return costs if baseline is None else costs - baseline.astype(dtype)


def saa_estimate(
    costs: ArrayLike,
    *,
    baseline: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    axis_name: Hashable | None = None,
) -> SAAEstimate:
    """Estimates an expected cost, or the difference of two, from sampled scenarios.

    Score a decision on scenarios that did not choose it: its average on its own
    training scenarios is too low.

    Args:
        costs: Shape (..., scenarios).
        baseline: Another decision's costs in the same scenarios. The estimate is then
            of `costs - baseline`, paired, which has a far smaller error than the
            difference of two estimates.
        mask: Booleans that broadcast to `costs`; the other scenarios are left out.
        axis_name: An axis of an enclosing `shard_map` or `pmap` that holds more
            scenarios. Every device then gets the estimate from all of them.

    Returns:
        The mean over the last axis, and its standard error.

    Examples:
        >>> from jaxopt_suite import dp
        >>> dp.saa_estimate([10.0, 20.0, 30.0])
        SAAEstimate(20 +- 5.77, num_scenarios=3)
        >>> dp.saa_estimate([10.0, 20.0, 30.0], baseline=[11.0, 22.0, 33.0])
        SAAEstimate(-2 +- 0.577, num_scenarios=3)
    """
    costs = checks.shaped("costs", costs, ..., "scenarios")
    shapes = {"costs": costs.shape}
    if baseline is not None:
        because, count = "to pair with the scenarios of costs", costs.shape[-1]
        baseline = checks.shaped("baseline", baseline, ..., count, because=because)
        shapes["baseline"] = baseline.shape
    mask = checks.boolean_array("mask", True if mask is None else mask)
    if checks.broadcast_batch(**shapes, mask=mask.shape)[-1] != costs.shape[-1]:
        raise ValueError(
            f"mask must broadcast to costs {costs.shape}, got shape {mask.shape}."
        )
    return _estimate_stored(costs, baseline, mask, checked_axis(axis_name))


@functools.partial(jit, static_argnums=3)
def _estimate_stored(
    costs: Array, baseline: Array | None, mask: Array, axis_name: Hashable | None
) -> SAAEstimate:
    return _estimate(_moments(_difference(costs, baseline), mask, axis_name))


class _Cost(eqx.Module):
    """The user's functions of one scenario, or of its key."""

    cost_fn: Callable[..., Any]
    baseline_fn: Callable[..., Any] | None
    args: tuple[Any, ...]

    def __check_init__(self) -> None:
        checks.function("cost_fn", self.cost_fn)
        checks.optional_function("baseline_fn", self.baseline_fn)

    def __call__(self, scenario: Any) -> Array:
        cost = checks.real_array("cost_fn's result", self.cost_fn(scenario, *self.args))
        if self.baseline_fn is None:
            return _difference(jnp.asarray(cost), None)
        baseline = self.baseline_fn(scenario, *self.args)
        baseline = checks.real_array("baseline_fn's result", baseline)
        checks.broadcast_batch(cost_fn=cost.shape, baseline_fn=baseline.shape)
        return _difference(jnp.asarray(cost), jnp.asarray(baseline))


def saa_evaluate(
    cost_fn: Callable[..., ArrayLike],
    scenarios: PyTree[ArrayLike],
    *,
    args: tuple[Any, ...] = (),
    baseline_fn: Callable[..., ArrayLike] | None = None,
    devices: Sequence[Any] | None = None,
) -> SAAEstimate:
    """Estimates an expected cost from stored scenarios, on one device or on many.

    Args:
        cost_fn: `cost_fn(scenario, *args)` returns one scenario's cost, or an array of
            costs. It is mapped with `vmap`, as in `saa_simulate`.
        scenarios: A pytree of arrays with one scenario on each index of their first
            axis. With several processes, each passes the same NumPy arrays, or the same
            global `jax.Array`, whose parts then stay where they are.
        args: More arguments for the functions.
        baseline_fn: Like `cost_fn`, for another decision. The estimate is then of the
            paired difference.
        devices: The devices to spread the scenarios over, such as `jax.devices()`.
            Their number need not divide the scenarios', and does not change the order
            of any sum.

    Returns:
        The mean and its standard error, shaped like what `cost_fn` returns.

    Examples:
        >>> import jax
        >>> import jax.numpy as jnp
        >>> from jaxopt_suite import dp
        >>> def cost_fn(demand, order):
        ...     return abs(demand - order)
        >>> demands = jnp.array([10.0, 20.0, 60.0])
        >>> dp.saa_evaluate(cost_fn, demands, args=(30.0,), devices=jax.devices())
        SAAEstimate(20 +- 5.77, num_scenarios=3)
    """
    scenarios = checks.data("scenarios", scenarios)
    shapes = [jnp.shape(x) for x in jax.tree.leaves(scenarios)]
    if {shape[:1] for shape in shapes} & {(), (0,)} or len({x[0] for x in shapes}) != 1:
        raise ValueError(
            "scenarios must be arrays with the same first axis, which is not empty, "
            f"got shapes {shapes[:5]}."
        )
    cost = _Cost(cost_fn, baseline_fn, checks.arguments(args))
    mesh = checks.mesh("devices", devices, _AXIS)
    return _evaluate(cost, _placed(scenarios, mesh), mesh)


@filter_jit
def _evaluate(cost: _Cost, scenarios: Any, mesh: Mesh | None) -> SAAEstimate:
    costs = jnp.moveaxis(_spread(jax.vmap(cost), scenarios, mesh), 0, -1)
    return _estimate(_moments(costs, jnp.array(True)))


def saa_simulate(
    cost_fn: Callable[..., ArrayLike],
    num_scenarios: int,
    *,
    key: Array,
    args: tuple[Any, ...] = (),
    baseline_fn: Callable[..., ArrayLike] | None = None,
    chunk_size: int | None = None,
    devices: Sequence[Any] | None = None,
    progress: bool = False,
) -> SAAEstimate:
    """Estimates an expected cost from scenarios that are drawn chunk by chunk.

    Only one chunk exists at a time, also under `grad`, so memory does not limit the
    number of scenarios. Scenario i has the key `jax.random.fold_in(key, i)` whatever
    the chunk size, so two calls with one key see the same scenarios.

    Args:
        cost_fn: `cost_fn(key, *args)` draws one scenario and returns its cost, or an
            array of costs. It is mapped over a chunk with `vmap`, which makes a `split`
            inside it one call of the kernel.
        num_scenarios: A static integer below 2**31.
        key: The random key.
        args: More arguments for the functions.
        baseline_fn: Like `cost_fn`, for another decision. It gets the same keys, and
            the estimate is of the paired difference.
        chunk_size: The most scenarios drawn at a time on a device. By default 4096 on
            a CPU, and 262,144 elsewhere.
        devices: The devices to spread the chunks over, such as `jax.devices()`, also of
            several processes. Their number changes neither the scenarios nor the order
            of any sum.
        progress: Whether to show a bar. Of several costs, it shows the first.

    Returns:
        The mean and its standard error, shaped like what `cost_fn` returns.

    Examples:
        >>> import jax
        >>> from jaxopt_suite import dp
        >>> def cost_fn(key, order):
        ...     return abs(jax.random.uniform(key) - order)
        >>> estimate = dp.saa_simulate(
        ...     cost_fn, 100_000, key=jax.random.key(0), args=(0.5,))
        >>> print(f"{estimate.mean:.2f} +- {estimate.standard_error:.4f}")
        0.25 +- 0.0005
    """
    cost = _Cost(cost_fn, baseline_fn, checks.arguments(args))
    if chunk_size is None:
        chunk_size = _CHUNK if jax.default_backend() == "cpu" else _WIDE_CHUNK
    num_scenarios = checks.count("num_scenarios", num_scenarios, least=1)
    checks.in_range("num_scenarios", num_scenarios, 1, 2**31)
    return _simulate(
        cost,
        checks.key(key),
        num_scenarios,
        checks.count("chunk_size", chunk_size, least=1),
        checks.mesh("devices", devices, _AXIS),
        checks.flag("progress", progress),
    )


@filter_jit
def _simulate(
    cost: _Cost,
    key: Array,
    total: int,
    chunk_size: int,
    mesh: Mesh | None,
    progress: bool,
) -> SAAEstimate:
    chunks = -(-total // chunk_size)
    size = -(-total // chunks)
    # The bar follows the first device, and takes the others to be as far.
    devices = 1 if mesh is None else min(mesh.size, chunks)
    bar = None
    if progress:
        several = jax.eval_shape(cost, key).size > 1
        name = "saa_simulate, first cost" if several else "saa_simulate"
        bar = Progress(name, total, unit="scenario", stride=size * devices)

    def shown(means: Array) -> Array:
        return means.ravel()[:1].sum()

    def sample(index: Array) -> Array:
        return cost(jax.random.fold_in(key, index))

    @checkpoint
    def summarize(first: Array) -> _Moments:
        indices = first + jnp.arange(size, dtype=jnp.uint32)
        costs = jax.vmap(sample, out_axes=-1)(jnp.minimum(indices, total - 1))
        return _moments(costs, indices < total)

    def step(first: Array) -> _Moments:
        moments = summarize(first)
        if bar:
            bar.update(
                jnp.minimum((first + size) * devices, total), shown(moments.mean)
            )
        return moments

    firsts = size * jnp.arange(chunks, dtype=jnp.uint32)
    groups = _spread(functools.partial(lax.map, step), firsts, mesh)
    estimate = _estimate(
        _pooled(jax.tree.map(lambda x: jnp.moveaxis(x, 0, -1), groups))
    )
    if bar:
        bar.close(estimate.num_scenarios.max(), shown(estimate.mean))
    return estimate


def checked_axis(axis_name: Any) -> Hashable | None:
    """Accepts None, or the name of an axis that is mapped where the call is made."""
    if axis_name is not None:
        try:
            hash(axis_name)
            lax.axis_size(axis_name)
        except (NameError, TypeError):
            raise ValueError(
                "axis_name must name an axis of an enclosing shard_map, pmap or vmap, "
                f"got {axis_name!r}."
            ) from None
    return axis_name


def sum_over(x: Array, axis_name: Hashable | None) -> Array:
    """Sums over the last axis, and over the mapped one if there is one."""
    total = x.sum(-1, dtype=x.dtype)
    return total if axis_name is None else lax.psum(total, axis_name)


def _placed(rows: Any, mesh: Mesh | None) -> Any:
    """Moves arrays that lie on another mesh, which `shard_map` would refuse."""

    def place(x: Any) -> Any:
        if mesh is None or not isinstance(x, Array) or isinstance(x, jax.core.Tracer):
            return x
        if not isinstance(x.sharding, NamedSharding):
            return x
        spec = PartitionSpec() if len(x) % mesh.size else PartitionSpec(_AXIS)
        return jax.device_put(x, NamedSharding(mesh, spec))

    return jax.tree.map(place, rows)


def _spread(fn: Callable[[Any], Any], rows: Any, mesh: Mesh | None) -> Any:
    """Returns `fn(rows)`, for a function that treats each leading index by itself.

    Each device takes a run of the rows, and all get the whole result.
    """
    if mesh is None:
        return fn(rows)
    count = len(jax.tree.leaves(rows)[0])

    def padded(x: Array) -> Array:
        padding = -count % mesh.size
        return jnp.concatenate([x, x[-1:].repeat(padding, 0)]) if padding else x

    spec = PartitionSpec(_AXIS)
    found = jax.shard_map(fn, mesh=mesh, in_specs=spec, out_specs=spec)(
        jax.tree.map(padded, rows)
    )
    found = lax.with_sharding_constraint(found, NamedSharding(mesh, PartitionSpec()))
    return jax.tree.map(lambda x: x[:count], found)
