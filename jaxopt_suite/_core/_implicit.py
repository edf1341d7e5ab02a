"""Derivatives of a solution and of an optimal value, without unrolling the solver.

Both reach whatever the given function closes over, work forward and in reverse, and
can be differentiated again.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import equinox as eqx
import jax
import jax.core
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.typing import ArrayLike

from jaxopt_suite._core._autodiff import stop_gradient
from jaxopt_suite._core._linear import linear_solve
from jaxopt_suite._core._workarounds import keep_rule
from jaxopt_suite._kernels import vary_like

if TYPE_CHECKING:
    import lineax as lx

Tree = TypeVar("Tree")


def _open_closure(
    fn: Callable[[Any], Any], x: Any, valid: ArrayLike
) -> tuple[Callable[[Any, list[Array]], Any], list[Array]]:
    """Returns `fn` as a function of x and of the arrays that it closes over.

    Where the problem is not valid, no derivative reaches those arrays. It is a select
    and not a product, so a NaN stops here too, before `vmap` adds up the batch's
    gradients for a shared parameter. An array that is replicated under `shard_map` must
    stay so, and is not protected.
    """
    traced, shapes = jax.make_jaxpr(fn, return_shape=True)(x)
    jaxpr, structure = traced.jaxpr, jax.tree.structure(shapes)

    def opened(x: Any, closure: list[Array]) -> Any:
        outputs = jax.core.eval_jaxpr(jaxpr, closure, *jax.tree.leaves(x))
        return jax.tree.unflatten(structure, outputs)

    def gate(array: Any) -> Any:
        if not (isinstance(array, jax.core.Tracer) and eqx.is_inexact_array(array)):
            return array
        if vary_like(array, valid) is not array:
            return array
        # A user's function may hold an array of an Explicit mesh, where ours is Auto.
        own = jax.typeof(array).sharding.mesh
        if not own.explicit_axes:
            return _gate(array, jnp.asarray(valid))
        with jax.sharding.use_abstract_mesh(own):
            flag = jax.sharding.reshard(jnp.asarray(valid), jax.P())
            return _gate(array, flag)

    return opened, [gate(array) for array in traced.consts]


@jax.custom_jvp
def _gate(x: Array, valid: Array) -> Array:
    return jnp.where(valid, x, x)


@_gate.defjvp
def _(primals: tuple[Array, Array], tangents: tuple[Array, Any]) -> tuple[Array, Array]:
    return _gate(*primals), jnp.where(primals[1], tangents[0], 0)


def closure_jvp(
    opened: Callable[[Any, list[Array]], Any],
    x: Any,
    closure: list[Array],
    tangents: list[Any],
) -> Any:
    """Returns the change of `opened` as its closure moves and x stays."""
    moving = [i for i, t in enumerate(tangents) if not isinstance(t, SymbolicZero)]

    def at(*moved: Array) -> Any:
        replaced = dict(zip(moving, moved, strict=True))
        return opened(x, [replaced.get(i, array) for i, array in enumerate(closure)])

    return jax.jvp(at, [closure[i] for i in moving], [tangents[i] for i in moving])[1]


def implicit_root(
    residual_fn: Callable[[Tree], Tree],
    x: Tree,
    *,
    valid: ArrayLike = True,
    linear_solver: "lx.AbstractLinearSolver | Callable[..., Array] | None" = None,
    definite: bool = False,
    shift: Tree | None = None,
) -> Tree:
    """Returns x, with the derivative that `residual_fn(x) = 0` implies.

    Args:
        residual_fn: The optimality condition, shaped like x.
        x: A root, however it was found. Its own derivative is dropped.
        valid: False where the solver met non-finite or invalid data, for which the
            derivative is zero.
        linear_solver: For the Jacobian of `residual_fn`; see `linear_solve`. A function
            that holds arrays must be a `jax.tree_util.Partial`.
        definite: Whether that Jacobian is positive semidefinite.
        shift: Regularizes its factorization; see `linear_solve`.
    """
    # The arrays that a solver holds must reach the rule as arguments.
    held = linear_solver if isinstance(linear_solver, jax.tree_util.Partial) else None
    x, fixed = stop_gradient((x, (shift, held)))
    opened, closure = _open_closure(residual_fn, x, valid)

    @jax.custom_jvp
    def root(x: Any, closure: list[Array], fixed: Any) -> Any:
        return x

    def root_jvp(primals: Any, tangents: Any) -> tuple[Any, Any]:
        _, closure, (shift, held) = primals
        x = keep_rule(root)(*primals)
        change = closure_jvp(opened, x, closure, tangents[1])
        _, jacobian_fn = jax.linearize(lambda x: opened(x, closure), x)
        step = linear_solve(
            jacobian_fn,
            change,
            linear_solver=held or linear_solver,
            definite=definite,
            shift=shift,
        )
        return x, jax.tree.map(jnp.negative, step)

    root.defjvp(root_jvp, symbolic_zeros=True)
    return keep_rule(root)(x, closure, fixed)


def envelope(
    value_fn: Callable[[Any], Array], x: Any, *, valid: ArrayLike = True
) -> Array:
    """Returns `value_fn(x)` at an optimum x, differentiated by the envelope theorem.

    The first derivative needs no linear solve. For the second to be right, x must come
    from `implicit_root`. With constraints that depend on the data, `value_fn` is the
    Lagrangian and x includes the multipliers.

    Args:
        value_fn: The objective.
        x: Its minimiser.
        valid: As for `implicit_root`.
    """
    opened, closure = _open_closure(value_fn, x, valid)
    value = jax.custom_jvp(opened)

    def value_jvp(
        primals: tuple[Any, Any], tangents: tuple[Any, Any]
    ) -> tuple[Any, Any]:
        change = closure_jvp(opened, *primals, tangents[1])
        return keep_rule(value)(*primals), change

    value.defjvp(value_jvp, symbolic_zeros=True)
    return keep_rule(value)(x, closure)
