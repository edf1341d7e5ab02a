"""JAX's derivatives, taken on each device apart under `shard_map`.

There, JAX sums a gradient over the devices if the point is replicated and the data are
not. A solver wants each device's own, so these first mark the point as varying like the
function's result. A function that ends in a `psum` keeps its summed gradient.
"""

from collections.abc import Callable
from typing import Any

import jax

from jaxopt_suite._kernels import in_shard_map, vary_like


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
