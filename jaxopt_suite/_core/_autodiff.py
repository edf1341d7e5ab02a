"""JAX's derivatives: taken on each device apart, stopped, or refused.

Under `shard_map`, JAX sums a gradient over the devices if the point is replicated and
the data are not. A solver wants each device's own, so `grad` and the like first mark
the point as varying like the function's result. A function that ends in a `psum` keeps
its summed gradient.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.core
from jax import lax

from jaxopt_suite._kernels import in_shard_map, may_be_sharded, run_looped, vary_like

Tree = TypeVar("Tree")


def per_device(fn: Callable[[Any], Any], x: Any) -> Any:
    """Returns x as a point at which derivatives of `fn` are not summed over devices."""
    return vary_like(x, fn(x)) if in_shard_map() else x


def value_and_grad(
    fn: Callable[..., Any], *, has_aux: bool = False
) -> Callable[..., tuple[Any, Any]]:
    """As `jax.value_and_grad`, in the first argument."""

    def differentiated(x: Any, *args: Any) -> tuple[Any, Any]:
        x = per_device(lambda x: fn(x, *args)[0] if has_aux else fn(x, *args), x)
        return jax.value_and_grad(fn, has_aux=has_aux)(x, *args)

    return differentiated


def grad(fn: Callable[..., Any]) -> Callable[..., Any]:
    """As `jax.grad`, in the first argument."""
    return lambda x, *args: value_and_grad(fn)(x, *args)[1]


def jvp(fn: Callable[[Any], Any], x: Any, tangent: Any) -> tuple[Any, Any]:
    """As `jax.jvp`, for a function of one argument."""
    x, tangent = vary_like((x, tangent), x, tangent)
    return jax.jvp(fn, (x,), (tangent,))


def linearize(fn: Callable[[Any], Any], x: Any) -> tuple[Any, Callable[[Any], Any]]:
    """As `jax.linearize`, for a function of one argument."""
    x = per_device(fn, x)
    value, linear_fn = jax.linearize(fn, x)
    return value, lambda tangent: linear_fn(vary_like(tangent, x))


def vjp(fn: Callable[[Any], Any], x: Any) -> tuple[Any, Callable[[Any], Any]]:
    """As `jax.vjp`, for a function of one argument. The pullback returns no tuple."""
    value, pullback = jax.vjp(fn, per_device(fn, x))
    return value, lambda u: pullback(jax.tree.map(vary_like, u, value))[0]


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

    # A trace that knows of a mesh cannot be run on each device apart.
    looped = looped and bool(moving) and not may_be_sharded(moving)
    outputs = run_looped(opened, moving) if looped else opened(moving)
    return eqx.combine(jax.tree.unflatten(jax.tree.structure(shapes), outputs), others)
