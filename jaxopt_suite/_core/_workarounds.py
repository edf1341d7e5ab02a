"""Workarounds for faults of other libraries.

tests/core/test_workarounds.py has a test for each, which fails once the fault is gone.
One is a whole algorithm, and lives in `_numerics/_assignment.py`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxopt_suite._kernels import in_shard_map, vary_like, with_batch_rule

# JAX documents it, but does not mark it as public for type checkers.
checkpoint = jax.checkpoint  # pyright: ignore[reportPrivateImportUsage]


def keep_rule(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a `custom_jvp` function of arrays. Call it only so, from its own rule too.

    The reverse pass of a `scan` inlines such functions, and drops their rules. A second
    derivative would then see the bare function: an error for a kernel, and a silent
    zero for an implicit solution. A checkpoint is not inlined, and this one saves
    everything, so nothing is computed twice.
    """
    policy = jax.checkpoint_policies.everything_saveable
    return checkpoint(fn, policy=policy, prevent_cse=False)


def lapack(fn: Callable[..., Any], *arrays: Any) -> Any:
    """Calls a function that uses LAPACK. On a CPU, `vmap` over it becomes a loop.

    Batched LAPACK calls can deadlock XLA on a small CPU.
    """
    arrays = vary_like(arrays, arrays)

    def batch(batched: Any, *arrays: Any) -> Any:
        own, shared = eqx.partition(arrays, batched)
        return lax.map(lambda own: looped(*eqx.combine(own, shared)), own)

    looped = with_batch_rule(fn, batch)
    if jax.default_backend() == "cpu":  # and spare the time to trace both
        return looped(*arrays)
    return lax.platform_dependent(*arrays, cpu=looped, default=fn)


def custom_linear_solve(
    matvec: Callable[[Any], Any],
    b: Any,
    solve: Callable[..., Any],
    transpose_solve: Callable[..., Any] | None = None,
    *,
    symmetric: bool = False,
) -> Any:
    """As `lax.custom_linear_solve`, with solves that ignore their first argument.

    Under `shard_map` that marks what the functions close over as varying after it has
    traced them, and their own casts then fail. Those inside a `jit` are not run again.
    """

    def hidden(fn: Any) -> Any:
        return fn and (lambda _, b: jax.jit(lambda b: fn(None, b))(b))

    if in_shard_map():
        solve, transpose_solve = hidden(solve), hidden(transpose_solve)
    return lax.custom_linear_solve(matvec, b, solve, transpose_solve, symmetric)


def unfused(vectors: tuple[Array, ...]) -> tuple[Array, ...]:
    """Keeps XLA from fusing the making of vectors into a gather or a scatter.

    It would compute an entry anew for each use. It sees through an optimization
    barrier on a CPU, but not through a scatter, which here changes nothing.
    """
    nowhere = np.full(2, 2**31 - 1, np.int32)
    return tuple(x.at[nowhere].set(0, mode="drop") for x in vectors)


@functools.partial(jax.jit, static_argnums=(0, 2))
def reduce_together(
    combiners: tuple[Callable[[Array, Array], Array], ...],
    arrays: Sequence[Array],
    axis: int | tuple[int, ...] | None = None,
) -> list[Array]:
    """Reduces arrays of one shape, each from 0 by its own function.

    On a CPU, jax 0.10's `max` and `min` skip NaN once an array has 4096 entries, its
    batch included. A reduction of several arrays at once does not. It is also one
    kernel, where a plain one of over 32 entries is three or more, and compiles slower.
    """

    def combine(a: list[Array], b: list[Array]) -> list[Array]:
        return [fn(x, y) for fn, x, y in zip(combiners, a, b, strict=True)]

    axes = np.arange(arrays[0].ndim)[np.s_[:] if axis is None else np.ravel(axis)]
    zeros = [np.zeros((), x.dtype) for x in arrays]
    return lax.reduce(lax.stop_gradient(list(arrays)), zeros, combine, axes.tolist())


def lineax_solve(
    solver: Any, state: Any, options: dict[str, Any]
) -> Callable[[Array], Array]:
    """Returns a lineax solver's `compute`, with NaN for a failure.

    `lineax.linear_solve` raises under `grad` even with `throw=False`, and fails under
    `shard_map`. A solver's own `init` and `compute` do neither.
    """
    import lineax as lx

    def solve(b: Array) -> Array:
        x, result, _ = solver.compute(state, b, options)
        return jnp.where(result == lx.RESULTS.successful, x, jnp.nan)

    return solve
