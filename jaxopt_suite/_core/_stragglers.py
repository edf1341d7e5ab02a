"""Loops and branches that a batch runs only for the elements that need them.

Under plain `vmap` every element pays for the slowest. A CPU visits the elements one by
one, or in groups that fit its cache. An accelerator needs width, so there the few that
are left are gathered into a small batch.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.core
import jax.numpy as jnp
import optax
from jax import Array, lax

from jaxopt_suite._core._flow import anywhere, cond, only_if, while_loop
from jaxopt_suite._kernels import (
    in_shard_map,
    may_be_sharded,
    vary_like,
    with_batch_rule,
)

Carry = TypeVar("Carry")

# A loop's small batch is this many times narrower, as a straggler may cost as much as
# 100 ordinary elements.
_NARROWING = 256
# A branch takes this many elements at a time, until only a few are left.
_WIDTH, _FEW = 64, 3
# A CPU's group holds about this many numbers, and at most this many elements.
_GROUP_ENTRIES, _LARGEST_GROUP = 2**16, 128
# A group makes way for the next once its running elements are this many times fewer.
_THINNING = 4


def _batch_size(batched: Any, operands: Any) -> int:
    """Returns the length of the axis that the marked leaves start with."""
    pairs = zip(jax.tree.leaves(batched), jax.tree.leaves(operands), strict=True)
    return next(len(x) for has, x in pairs if has)


def _spread(batched: Any, tree: Any, size: int) -> Any:
    def spread(has: bool, x: Array) -> Array:
        return x if has else jnp.broadcast_to(x, (size, *jnp.shape(x)))

    return jax.tree.map(spread, batched, tree)


def _take(batched: Any, tree: Any, index: Array) -> Any:
    return jax.tree.map(lambda has, x: x[index] if has else x, batched, tree)


def _mapped(fn: Callable[..., Any], batched: Any, operands: Any) -> Any:
    """Calls `fn` under a `vmap` over the marked leaves."""
    leaves, structure = jax.tree.flatten(operands)
    axes = [0 if has else None for has in jax.tree.leaves(batched)]
    return jax.vmap(lambda *x: fn(*structure.unflatten(x)), tuple(axes))(*leaves)


def _on_few(
    fn: Callable[..., Any], size: int, batched: Any, args: Any, due: Array, carry: Any
) -> tuple[Array, Any]:
    """Applies `fn` to `size` of those that are due. Returns who still is."""
    (index,) = jnp.nonzero(due, size=size, fill_value=due.argmax())
    batched = jax.tree.map(lambda _: True, carry), *batched
    found = _mapped(fn, batched, _take(batched, (carry, *args), index))
    carry = jax.tree.map(lambda x, new: x.at[index].set(new), carry, found)
    return due.at[index].set(False), carry


def where_needed(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Returns `(needed, result, *args) -> fn(result, *args) if needed else result`.

    `fn` must close over no traced value. On a CPU, LAPACK sees no batch in it.
    """

    def one(needed: Array, result: Any, *args: Any) -> Any:
        return cond(needed, lambda: fn(result, *args), lambda: result)

    def batch(batched: Any, *operands: Any) -> Any:
        size, args = _batch_size(batched, operands), operands[2:]
        needed, results = _spread(batched[:2], operands[:2], size)

        def visit(carry: tuple[Array, Any]) -> tuple[Array, Any]:
            needed, results = carry
            i = needed.argmax()
            own = jax.tree.map(lambda x: x[i], results)
            own = guarded(needed[i], own, *_take(batched[2:], args, i))
            results = jax.tree.map(lambda x, new: x.at[i].set(new), results, own)
            return needed.at[i].set(False), results

        carry = needed, results
        if size > _WIDTH and jax.default_backend() != "cpu":
            some = functools.partial(_on_few, fn, _WIDTH, batched[2:], args)
            carry = while_loop(lambda x: x[0].sum() > _FEW, lambda x: some(*x), carry)
        return while_loop(lambda x: x[0].any(), visit, carry)[1] if size else results

    guarded = with_batch_rule(one, batch)
    return guarded


class _Opened(NamedTuple):
    fn: Callable[..., Any]
    closure: list[Any]
    # A callback, or a collective over the batch's axis, must see all its elements.
    has_effects: bool


def _opened(fn: Callable[[Any], Any], x: Any) -> _Opened:
    """Returns `fn` as a function of x and the traced values that it closes over."""
    traced, shapes = jax.make_jaxpr(fn, return_shape=True)(x)
    places = [i for i, c in enumerate(traced.consts) if isinstance(c, jax.core.Tracer)]
    known = [None if i in places else c for i, c in enumerate(traced.consts)]

    def opened(x: Any, values: list[Any]) -> Any:
        given = dict(zip(places, values, strict=True))
        closure = [given.get(i, c) for i, c in enumerate(known)]
        found = jax.core.eval_jaxpr(traced.jaxpr, closure, *jax.tree.leaves(x))
        return jax.tree.unflatten(jax.tree.structure(shapes), found)

    return _Opened(opened, [traced.consts[i] for i in places], bool(traced.effects))


def _can_regroup(tree: Any) -> bool:
    return jax.default_backend() == "cpu" and not (
        in_shard_map() or may_be_sharded(tree)
    )


def rarely(due: Array, fn: Callable[[], Carry], otherwise: Carry) -> Carry:
    """As `only_if`, for costly work. A CPU does it only for the samples that are due.

    It is not differentiable.
    """
    if not _can_regroup((due, otherwise)):
        return only_if(due, fn, otherwise)
    otherwise = jax.tree.map(jnp.asarray, otherwise)
    work, closure, has_effects = _opened(lambda _: fn(), otherwise)
    if has_effects:
        return only_if(due, lambda: work(otherwise, closure), otherwise)
    return where_needed(work)(due, otherwise, closure)


def _group_size(batched: Any, operands: Any, size: int) -> int:
    """Data that all elements share is read once for a group, and so widens it."""
    pairs = list(zip(jax.tree.leaves(batched), jax.tree.leaves(operands), strict=True))
    own = sum(x.size for has, x in pairs if has) // size
    shared = sum(jnp.size(x) for has, x in pairs if not has)
    return min(max(max(_GROUP_ENTRIES, shared) // own, 1), _LARGEST_GROUP)


def regrouping_while_loop(
    cond_fn: Callable[[Carry], Any], body_fn: Callable[[Carry], Carry], first: Carry
) -> Carry:
    """As `while_loop`. On a CPU, `vmap` runs only groups of the unfinished elements.

    Each pass puts those first, and runs group after group until most of it has ended.
    So a straggler holds up one group. The body is compiled once, and must keep the
    carry's dtypes, weak ones too. There is no derivative.
    """
    first = jax.tree.map(jnp.asarray, first)
    if not _can_regroup(first):
        return while_loop(cond_fn, body_fn, first)
    test, tested = _opened(cond_fn, first)[:2]
    step, used, has_effects = _opened(body_fn, first)

    def loop(carry: Any, tested: Any, used: Any) -> Any:
        return lax.while_loop(lambda x: test(x, tested), lambda x: step(x, used), carry)

    if has_effects or may_be_sharded(used):
        return loop(first, tested, used)

    def due(carry: Any, tested: Any, used: Any) -> Array:
        return test(carry, tested)

    def advance(carry: Any, tested: Any, used: Any) -> Any:
        return optax.tree.where(test(carry, tested), step(carry, used), carry)

    function = jax.custom_batching.custom_vmap(loop)

    @function.def_vmap
    def _(size: int, batched: Any, carry: Any, *data: Any) -> tuple[Any, Any]:
        everywhere = jax.tree.map(lambda _: True, carry)
        whole, flags = _spread(batched[0], carry, size), (everywhere, *batched[1:])
        width = size and _group_size(flags, (whole, *data), size)
        if size <= width or may_be_sharded((carry, data)):
            return _mapped(loop, batched, (carry, *data)), everywhere

        def run_group(index: Array, whole: Any) -> Any:
            group, *own = _take(flags, (whole, *data), index)

            def running(group: Any) -> Array:
                return _mapped(due, flags, (group, *own)).sum()

            at_first = running(group)
            group = lax.while_loop(
                lambda x: _THINNING * running(x) > at_first,
                lambda x: _mapped(advance, flags, (x, *own)),
                group,
            )
            return jax.tree.map(lambda x, new: x.at[index].set(new), whole, group)

        def unfinished(whole: Any) -> Array:
            return _mapped(due, flags, (whole, *data))

        def one_pass(whole: Any) -> Any:
            waiting = unfinished(whole)
            queue = jnp.argsort(~waiting)
            # The last group is filled up with finished elements, or overlaps another.
            return lax.fori_loop(
                0,
                -(-waiting.sum() // width),
                lambda i, x: run_group(
                    lax.dynamic_slice_in_dim(queue, i * width, width), x
                ),
                whole,
            )

        return lax.while_loop(
            lambda x: unfinished(x).any(), one_pass, whole
        ), everywhere

    return function(first, tested, used)


@jax.custom_batching.custom_vmap
def _many(flag: Array) -> Array:
    """Under `vmap`, whether more elements have the flag than fit the small batch."""
    return flag


@_many.def_vmap
def _(size: int, batched: list[bool], flag: Array) -> tuple[Any, bool]:
    return flag.sum() > size // _NARROWING, False


def narrowing_while_loop(
    cond_fn: Callable[[Carry], Any],
    body_fn: Callable[[Carry], Carry],
    first: Carry,
    *,
    lockstep: bool = False,
) -> Carry:
    """As `while_loop`. On an accelerator, the last few of a large batch go on alone.

    It compiles the body twice there, and is not differentiable. With `lockstep`, the
    body itself leaves a finished element's result alone, as `anywhere` describes.
    """
    together = anywhere if lockstep else lambda flag: flag
    if jax.default_backend() == "cpu":
        return while_loop(lambda x: together(cond_fn(x)), body_fn, first)
    first = jax.tree.map(jnp.asarray, first)
    if in_shard_map():
        first = vary_like(first, first, cond_fn(first), body_fn(first))
    (test, tested), (step, used) = (
        _opened(fn, first)[:2]
        for fn in (cond_fn, lambda x: vary_like(body_fn(x), first))
    )

    def loop(carry: Any, tested: Any, used: Any) -> Any:
        return lax.while_loop(
            lambda x: together(test(x, tested)), lambda x: step(x, used), carry
        )

    def wide(carry: Any, tested: Any, used: Any) -> tuple[Array, Any]:
        def advance(x: Any) -> Any:
            new = step(x, used)
            return new if lockstep else optax.tree.where(test(x, tested), new, x)

        carry = lax.while_loop(lambda x: _many(test(x, tested)), advance, carry)
        return test(carry, tested), carry

    function = jax.custom_batching.custom_vmap(loop)

    @function.def_vmap
    def _(size: int, batched: Any, *operands: Any) -> tuple[Any, Any]:
        batched, few = tuple(batched), size // _NARROWING
        if few < 2 or may_be_sharded(operands):
            carry = _mapped(loop, batched, operands)
        else:
            due, last = _mapped(wide, batched, operands)
            rest = functools.partial(_on_few, loop, few, batched[1:], operands[1:], due)
            carry = lax.cond(due.any(), lambda x: rest(x)[1], lambda x: x, last)
        return carry, jax.tree.map(lambda _: True, carry)

    return function(first, tested, used)
