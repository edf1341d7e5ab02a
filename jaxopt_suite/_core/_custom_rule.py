"""Derivative rules: keeping one inside a `scan`, stopping one, and refusing one."""

from collections.abc import Callable
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.core
from jax import lax

from jaxopt_suite._kernels import run_looped

Tree = TypeVar("Tree")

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
