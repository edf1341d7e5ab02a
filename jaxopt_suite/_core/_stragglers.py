"""Loops and branches that a batch runs only for the elements that need them.

Under plain `vmap` every element pays for the slowest. A CPU visits the elements one by
one. An accelerator needs width, so there the few that are left are gathered into a
small batch.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.core
import jax.numpy as jnp
from jax import Array, lax

from jaxopt_suite._core._flow import cond, while_loop
from jaxopt_suite._kernels import in_shard_map, vary_like, with_batch_rule

Carry = TypeVar("Carry")

# The small batch is this fraction of the whole. A straggler may cost as much as 100
# ordinary elements.
_FRACTION = 1 / 256
# Up to this many elements in all, an accelerator gains nothing by a smaller batch.
_LEAST_BATCH = 256


def batch_size(batched: Any, operands: Any) -> int:
    """Returns the length of the axis that the marked leaves start with."""
    pairs = zip(jax.tree.leaves(batched), jax.tree.leaves(operands), strict=True)
    return next(len(x) for has, x in pairs if has)


def _spread(batched: Any, tree: Any, size: int) -> Any:
    def spread(has: bool, x: Array) -> Array:
        return x if has else jnp.broadcast_to(x, (size, *jnp.shape(x)))

    return jax.tree.map(spread, batched, tree)


def _take(batched: Any, tree: Any, index: Array) -> Any:
    return jax.tree.map(lambda has, x: x[index] if has else x, batched, tree)


def _over(fn: Callable[..., Any], batched: Any, args: Any) -> Callable[[Any], Any]:
    """Returns `carry -> fn(carry, *args)` for a batch of carries."""
    leaves, structure = jax.tree.flatten(args)
    axes = [0 if has else None for has in jax.tree.leaves(batched)]
    one = jax.vmap(lambda x, leaves: fn(x, *structure.unflatten(leaves)), (0, axes))
    return lambda carry: one(carry, leaves)


def _select(flags: Array, new: Any, old: Any) -> Any:
    def select(new: Array, old: Array) -> Array:
        return jnp.where(jnp.expand_dims(flags, range(1, new.ndim)), new, old)

    return jax.tree.map(select, new, old)


def _on_few(
    fn: Callable[..., Any], due: Array, batched: Any, carry: Any, args: Any
) -> tuple[Array, Any]:
    """Applies `fn` to a small batch of those that are due. Returns who still is."""
    size = int(len(due) * _FRACTION)
    (index,) = jnp.nonzero(due, size=size, fill_value=due.argmax())
    own = jax.tree.map(lambda x: x[index], carry)
    found = _over(fn, batched, _take(batched, args, index))(own)
    carry = jax.tree.map(lambda x, new: x.at[index].set(new), carry, found)
    return due.at[index].set(False), carry


def _is_wide(size: int) -> bool:
    return size > _LEAST_BATCH and jax.default_backend() != "cpu"


def where_needed(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Returns `(needed, result, *args) -> fn(result, *args) if needed else result`.

    `fn` must close over no traced value. On a CPU, LAPACK sees no batch in it.
    """

    def one(needed: Array, result: Any, *args: Any) -> Any:
        return cond(needed, lambda: fn(result, *args), lambda: result)

    def batch(batched: Any, *operands: Any) -> Any:
        size, args = batch_size(batched, operands), operands[2:]
        needed, results = _spread(batched[:2], operands[:2], size)

        def visit(carry: tuple[Array, Any]) -> tuple[Array, Any]:
            needed, results = carry
            i = needed.argmax()
            own = jax.tree.map(lambda x: x[i], results)
            own = guarded(needed[i], own, *_take(batched[2:], args, i))
            results = jax.tree.map(lambda x, new: x.at[i].set(new), results, own)
            return needed.at[i].set(False), results

        def visit_few(carry: tuple[Array, Any]) -> tuple[Array, Any]:
            return _on_few(fn, carry[0], batched[2:], carry[1], args)

        if not size:
            return results
        step = visit_few if _is_wide(size) else visit
        return while_loop(lambda x: x[0].any(), step, (needed, results))[1]

    guarded = with_batch_rule(one, batch)
    return guarded


def _opened(fn: Callable[[Any], Any], x: Any) -> tuple[Callable[..., Any], list[Any]]:
    """Returns `fn` as a function of x and the traced values that it closes over."""
    traced, shapes = jax.make_jaxpr(fn, return_shape=True)(x)
    places = [i for i, c in enumerate(traced.consts) if isinstance(c, jax.core.Tracer)]
    known = [None if i in places else c for i, c in enumerate(traced.consts)]

    def opened(x: Any, values: list[Any]) -> Any:
        given = dict(zip(places, values, strict=True))
        closure = [given.get(i, c) for i, c in enumerate(known)]
        found = jax.core.eval_jaxpr(traced.jaxpr, closure, *jax.tree.leaves(x))
        return jax.tree.unflatten(jax.tree.structure(shapes), found)

    return opened, [traced.consts[i] for i in places]


def narrowing_while_loop(
    cond_fn: Callable[[Carry], Any], body_fn: Callable[[Carry], Carry], first: Carry
) -> Carry:
    """As `while_loop`. On an accelerator, the last few of a batch go on alone.

    It compiles the body twice there, and is not differentiable.
    """
    if jax.default_backend() == "cpu":
        return while_loop(cond_fn, body_fn, first)
    first = jax.tree.map(jnp.asarray, first)
    if in_shard_map():
        first = vary_like(first, first, cond_fn(first), body_fn(first))
    (test, tested), (step, used) = (
        _opened(fn, first) for fn in (cond_fn, lambda x: vary_like(body_fn(x), first))
    )

    def is_open(carry: Any, tested: Any, _: Any) -> Array:
        return test(carry, tested)

    def loop(carry: Any, tested: Any, used: Any) -> Any:
        return lax.while_loop(lambda x: test(x, tested), lambda x: step(x, used), carry)

    function = jax.custom_batching.custom_vmap(loop)

    @function.def_vmap
    def _(size: int, batched: Any, carry: Any, *args: Any) -> tuple[Any, Any]:
        carry, flags = _spread(batched[0], carry, size), tuple(batched[1:])
        running = _over(is_open, flags, args)
        advance = _over(lambda x, _, used: step(x, used), flags, args)
        if not _is_wide(size):
            carry = _over(loop, flags, args)(carry)
        else:
            carry = lax.while_loop(
                lambda x: running(x).sum() > int(size * _FRACTION),
                lambda x: _select(running(x), advance(x), x),
                carry,
            )
            due = running(carry)
            rest = functools.partial(_on_few, loop, due, flags, carry, args)
            carry = lax.cond(due.any(), lambda: rest()[1], lambda: carry)
        return carry, jax.tree.map(lambda _: True, carry)

    return function(first, tested, used)
