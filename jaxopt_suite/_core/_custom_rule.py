"""Stopping a derivative, and refusing one."""

from collections.abc import Callable
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.core
from jax import lax

from jaxopt_suite._kernels import run_looped

Tree = TypeVar("Tree")


def stop_gradient(tree: Tree) -> Tree:
    """`lax.stop_gradient` for a pytree that may hold other things than arrays."""
    return jax.tree.map(
        lambda x: lax.stop_gradient(x) if isinstance(x, jax.Array) else x, tree
    )


def refuse_derivative(tree: Any, reason: str) -> Any:
    """Returns the tree, whose derivative raises TypeError and is not a silent zero."""

    def refuse(primals: Any, tangents: Any) -> Any:
        raise TypeError(reason)

    identity = jax.custom_jvp(lambda tree: tree)
    identity.defjvp(refuse)
    return identity(tree)


def detached(
    fn: Callable[[], Any], *, looped: bool = False, refusal: str | None = None
) -> Any:
    """Returns `fn()`, with no derivative in anything that `fn` closes over.

    Args:
        fn: Returns a pytree, which may hold other things than arrays.
        looped: Whether `vmap` becomes a loop on a CPU, so that no problem waits for the
            slowest, and no LAPACK call is batched.
        refusal: If given, a derivative raises with this text, and is not zero.
    """
    traced, shapes, others = eqx.filter_make_jaxpr(fn)()
    fixed = list(traced.consts)
    moving = {i: x for i, x in enumerate(fixed) if isinstance(x, jax.core.Tracer)}
    moving = refuse_derivative(moving, refusal) if refusal else stop_gradient(moving)

    def opened(moving: dict[int, Any]) -> list[Any]:
        closure = [moving.get(i, x) for i, x in enumerate(fixed)]
        return jax.core.eval_jaxpr(traced.jaxpr, closure)

    outputs = run_looped(opened, moving) if looped and moving else opened(moving)
    return eqx.combine(jax.tree.unflatten(jax.tree.structure(shapes), outputs), others)
