"""`lax`'s loops and branches, in forms that pass `shard_map` and stay cheap in `vmap`.

Under `shard_map` a loop's first carry must vary over the same mesh axes as the later
ones, and two branches must agree too. These functions find those axes by tracing the
body. Elsewhere they are `lax`'s own.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxopt_suite._kernels import in_shard_map, vary_like

Carry = TypeVar("Carry")
Result = TypeVar("Result")

# The first values of a carry's flags and counters.
FALSE: Any = np.False_
ZERO: Any = np.int32(0)


class _Counted(NamedTuple):
    carry: Any
    steps: Array


def _traced_once(fn: Callable[..., Any], *operands: Any) -> tuple[Any, list[Any]]:
    """Returns `fn` with a cache of traces, and the types of what it returns."""
    cached = jax.jit(lambda *operands: fn(*operands), inline=True)
    return cached, jax.make_jaxpr(cached)(*operands).out_avals


def while_loop(
    cond_fn: Callable[[Carry], Any],
    body_fn: Callable[[Carry], Carry],
    first: Carry,
    *,
    max_steps: ArrayLike | None = None,
) -> Carry:
    """As `lax.while_loop`. With `max_steps` it counts the steps, and stops there."""
    if max_steps is not None:
        return while_loop(
            lambda x: cond_fn(x.carry) & (x.steps < max_steps),
            lambda x: _Counted(body_fn(x.carry), x.steps + 1),
            _Counted(first, jnp.int32(0)),
        ).carry
    if not in_shard_map():
        return lax.while_loop(cond_fn, body_fn, first)
    first = vary_like(first, first, cond_fn(first))
    body_fn, types = _traced_once(body_fn, first)
    first = vary_like(first, types)
    return lax.while_loop(cond_fn, lambda x: vary_like(body_fn(x), first), first)


def do_while(
    body_fn: Callable[[Carry], tuple[Carry, Any]],
    first: Carry,
    *,
    due: ArrayLike = True,
    max_steps: ArrayLike | None = None,
) -> Carry:
    """Repeats `carry, again = body_fn(carry)` while `again`, if it is due at all."""
    return while_loop(
        lambda pair: pair[1],
        lambda pair: body_fn(pair[0]),
        (first, jnp.asarray(due)),
        max_steps=max_steps,
    )[0]


def fori_loop(
    lower: ArrayLike,
    upper: ArrayLike,
    body_fn: Callable[[Array, Carry], Carry],
    first: Carry,
    **options: Any,
) -> Carry:
    """As `lax.fori_loop`."""
    if not in_shard_map():
        return lax.fori_loop(lower, upper, body_fn, first, **options)
    lower, upper = vary_like((lower, upper), lower, upper)
    first = vary_like(first, first, lower)
    body_fn, types = _traced_once(body_fn, lower, first)
    first = vary_like(first, types)
    return lax.fori_loop(
        lower, upper, lambda i, x: vary_like(body_fn(i, x), first), first, **options
    )


def repeat(count: ArrayLike, body_fn: Callable[[Carry], Carry], first: Carry) -> Carry:
    """Applies a function `count` times, and compiles it once."""
    return while_loop(lambda _: True, body_fn, first, max_steps=count)


def scan(
    body_fn: Callable[[Carry, Any], tuple[Carry, Any]],
    first: Carry,
    xs: Any = None,
    **options: Any,
) -> tuple[Carry, Any]:
    """As `lax.scan`."""
    if not in_shard_map():
        return lax.scan(body_fn, first, xs, **options)
    first = vary_like(first, first)
    one = jax.tree.map(
        lambda x: x[0] if len(x) else jnp.zeros(x.shape[1:], x.dtype), xs
    )
    body_fn, types = _traced_once(body_fn, first, one)
    first = vary_like(first, types[: len(jax.tree.leaves(first))])

    def step(carry: Carry, x: Any) -> tuple[Carry, Any]:
        carry, y = body_fn(carry, x)
        return vary_like(carry, first), y

    return lax.scan(step, first, xs, **options)


def cond(
    flag: ArrayLike,
    true_fn: Callable[..., Result],
    false_fn: Callable[..., Result],
    *operands: Any,
) -> Result:
    """As `lax.cond`."""
    if not in_shard_map():
        return lax.cond(flag, true_fn, false_fn, *operands)
    true_fn, first = _traced_once(true_fn, *operands)
    false_fn, second = _traced_once(false_fn, *operands)

    def branch(fn: Callable[..., Result]) -> Callable[..., Result]:
        # Under `vmap`, `lax.cond` marks its operands as varying like the flag, and
        # would run the casts again unless they are inside a `jit`.
        return jax.jit(lambda *x: vary_like(fn(*x), flag, first, second))

    return lax.cond(flag, branch(true_fn), branch(false_fn), *operands)


def pure_callback(fn: Callable[[Any], Any], shapes: Any, data: Any) -> Any:
    """As `jax.pure_callback`, with a result that varies as the data does."""
    data = vary_like(data, data)
    return vary_like(
        jax.pure_callback(fn, shapes, data, vmap_method="sequential"), data
    )


@jax.custom_batching.custom_vmap
def anywhere(flag: Array) -> Array:
    """Under `vmap`, whether the flag is set for any sample, not batched.

    A loop on such a condition keeps its counter unbatched and copies no state to hold
    finished samples still, and a `cond` on it stays a real branch. The body must itself
    leave a finished sample's result alone.
    """
    return flag


@anywhere.def_vmap
def _(size: int, batched: list[bool], flag: Array) -> tuple[Any, bool]:
    return anywhere(flag.any()), False


def only_if(due: Array, fn: Callable[[], Result], otherwise: Result) -> Result:
    """Returns `fn()` if it is due. Under `vmap` it runs only if some sample is.

    Every sample then runs it, so an `only_if` inside `fn` must ask for `due` too.
    """

    def run() -> Result:
        return jax.tree.map(lambda x, y: jnp.where(due, x, y), fn(), otherwise)

    return cond(anywhere(due), run, lambda: otherwise)
