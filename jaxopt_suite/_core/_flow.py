"""Inner loops that pass `shard_map`, and `vmap` rules that are safe for LAPACK."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.core
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxopt_suite._core._custom_rule import stop_gradient
from jaxopt_suite._kernels import run_looped, vary_like

Carry = TypeVar("Carry")


def while_loop(
    cond_fn: Callable[[Carry], Any],
    body_fn: Callable[[Carry], Carry],
    first: Carry,
    *like: Any,
    max_steps: ArrayLike | None = None,
) -> Carry:
    """`lax.while_loop` with a carry that varies over devices as `first` and `like` do.

    Args:
        cond_fn: Whether to go on.
        body_fn: One step.
        first: The first carry.
        *like: Data that the body reads, if nothing in `first` stems from it.
        max_steps: A limit on the steps, which the loop then counts itself.
    """
    if max_steps is not None:
        return while_loop(
            lambda carry: cond_fn(carry[0]) & (carry[1] < max_steps),
            lambda carry: (body_fn(carry[0]), carry[1] + 1),
            (first, jnp.int32(0)),
            *like,
        )[0]
    return lax.while_loop(
        cond_fn,
        lambda carry: vary_like(body_fn(carry), first, like),
        vary_like(first, first, like),
    )


def repeat(
    count: ArrayLike, body_fn: Callable[[Carry], Carry], first: Carry, *like: Any
) -> Carry:
    """Applies a function `count` times, and compiles it once. See `while_loop`."""
    return while_loop(
        lambda carry: carry[0] < count,
        lambda carry: (carry[0] + 1, body_fn(carry[1])),
        (jnp.int32(0), first),
        *like,
    )[1]


def one_at_a_time(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Makes `vmap` a loop: batched LAPACK calls can deadlock XLA on a small CPU."""
    looped = jax.custom_batching.sequential_vmap(fn)
    return lambda *args: lax.platform_dependent(*args, cpu=looped, default=fn)


def detached(fn: Callable[[], Any], *, looped: bool = True) -> Any:
    """Returns `fn()` without a derivative. On a CPU, `vmap` over it becomes a loop.

    So no problem waits for the slowest, and no LAPACK call is batched.
    """
    traced, shapes = jax.make_jaxpr(fn, return_shape=True)()
    jaxpr, closure = traced.jaxpr, stop_gradient(list(traced.consts))
    moving = {i: x for i, x in enumerate(closure) if isinstance(x, jax.core.Tracer)}
    fixed = [None if i in moving else x for i, x in enumerate(closure)]

    def opened(moving: dict[int, Any]) -> list[Array]:
        return jax.core.eval_jaxpr(
            jaxpr, [moving.get(i, x) for i, x in enumerate(fixed)]
        )

    outputs = run_looped(opened, moving) if looped and moving else opened(moving)
    return jax.tree.unflatten(jax.tree.structure(shapes), outputs)
