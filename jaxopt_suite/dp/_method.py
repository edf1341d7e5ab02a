"""Dynamic programs as min-plus products, which run over many scenarios at once.

Zhao et al., "From Sequential to Parallel: Reformulating Dynamic Programming as GPU
Kernels for Large-Scale Stochastic Combinatorial Optimization", arXiv 2602.05179.

With A[t] the costs of stage t, and +inf where there is no arc, the recursion is

    J[t + 1][j] = min over i of (J[t][i] + A[t][i, j]).

That is `relax` in `shortest_path`, and `_tables` has the form for few actions. The
paper's two instances have kernels of their own: `_split` cuts a tour into routes, and
`_inventory` chooses a customer's deliveries. The docstrings of their public functions
give their costs.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, overload

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int

from jaxopt_suite._core import checkpoint, checks, jit, keep_rule, scan
from jaxopt_suite._kernels import (
    Backend,
    Implementation,
    choose_with_cuda,
    minplus,
)
from jaxopt_suite.dp._tables import cheapest, through_tables


class Stage(NamedTuple):
    """Checked arcs, of one stage or many. Without `next_state`, `cost` is a matrix."""

    cost: Array
    next_state: Array | None
    mask: Array | None

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape that the arrays broadcast to."""
        return np.broadcast_shapes(*(x.shape for x in self if x is not None))


def shortest_path(
    initial: Array,
    terminal: Array,
    stage_fn: Callable[[Any], Stage],
    inputs: Any,
    like: Stage,
    track: bool,
    impl: Implementation,
) -> "LayeredResult":
    """Solves one scenario, whose stages are `stage_fn` of each entry of `inputs`.

    `like` has their dtype and their form.
    """
    dtype = checks.float_dtype(initial, terminal, like.cost)
    initial, terminal = initial.astype(dtype), terminal.astype(dtype)

    def arcs_fn(entry: Any) -> tuple[Array, Any]:
        cost, next_state, mask = stage_fn(entry)
        cost = cost.astype(dtype)
        return cost if mask is None else jnp.where(mask, cost, jnp.inf), next_state

    has_stages = len(jax.tree.leaves(inputs)[0]) > 0
    actions = None if like.next_state is None else jnp.zeros(0, jnp.int32)
    if has_stages and actions is not None:
        value, path, actions = through_tables(initial, terminal, arcs_fn, inputs)
        return LayeredResult(value, *((path, actions) if track else (None, None)))

    @checkpoint
    def relax(value: Array, entry: Any) -> tuple[Array, Array | None]:
        value, arc = _vector_product(value, arcs_fn(entry)[0], track=track, impl=impl)
        return value, arc if track else None

    value, arcs = initial, jnp.zeros((0, len(initial)), jnp.int32)
    if has_stages:
        value, arcs = scan(relax, initial, inputs)
    value, last = cheapest(value + terminal)
    if not track:
        return LayeredResult(value, None, None)

    def backward(state: Array, arcs: Array) -> tuple[Array, Array]:
        before = jnp.maximum(arcs[state], 0)
        return before, before

    _, states = scan(backward, last, arcs, reverse=True)
    path = jnp.where(jnp.isfinite(value), jnp.append(states, last), -1)
    return LayeredResult(value, path, actions)


def broadcast_map(
    fn: Callable[..., Any], operands: Sequence[Any], ranks: Sequence[int], keep: int = 0
) -> Any:
    """Maps over batch axes that broadcast, but the last `keep`, and copies no array.

    Each operand is a pytree, whose arrays have its rank after their batch axes.
    """
    leaves, structure = jax.tree.flatten(tuple(operands))
    pairs = zip(operands, ranks, strict=True)
    depths = [x.ndim - rank for tree, rank in pairs for x in jax.tree.leaves(tree)]
    if max(depths) <= keep:
        return fn(*operands)
    outer = [(x, depth == max(depths)) for x, depth in zip(leaves, depths, strict=True)]
    size = next((len(x) for x, has in outer if has and len(x) != 1), 1)
    axes: Any = [0 if has and len(x) == size else None for x, has in outer]
    leaves = [x[0] if has and len(x) != size else x for x, has in outer]
    return jax.vmap(
        lambda *x: broadcast_map(fn, structure.unflatten(x), ranks, keep), axes
    )(*leaves)


class LayeredResult(eqx.Module):
    """What `layered_dp` returns.

    Attributes:
        cost: The least total cost: +inf where there is no path, and NaN where the
            input is invalid.
        path: With `return_path=True`, the state in each layer, or -1 throughout where
            the cost is not finite. Otherwise None.
        actions: Likewise the action of each stage, for a `TransitionTable`.
    """

    cost: Float[Array, "*batch"]
    path: Int[Array, "*batch stages+1"] | None
    actions: Int[Array, "*batch stages"] | None


class TransitionTable(NamedTuple):
    """Transitions by action, for `layered_dp`: cheaper than matrices if they are few.

    The two arrays broadcast to (..., stages, states, actions), or to (states, actions)
    where a function returns the table of one stage.

    Attributes:
        next_state: The state that each action leads to. It may be out of range only
            where the action is masked or costs +inf.
        cost: The action's cost.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxopt_suite import dp
        >>> stay_or_switch = jnp.array([[0, 1], [1, 0]])
        >>> cost = jnp.array([[[3.0, 1.0], [0.0, 1.0]]] * 2)  # two stages
        >>> table = dp.TransitionTable(stay_or_switch, cost)
        >>> dp.layered_dp([0.0, jnp.inf], table, return_path=True).actions
        Array([1, 0], dtype=int32)
    """

    next_state: ArrayLike
    cost: ArrayLike


@overload
def minplus_matmul(
    x: ArrayLike,
    A: ArrayLike,
    *,
    return_argmin: Literal[False] = False,
    backend: Backend = "auto",
) -> Float[Array, "*batch n"]: ...
@overload
def minplus_matmul(
    x: ArrayLike,
    A: ArrayLike,
    *,
    return_argmin: Literal[True],
    backend: Backend = "auto",
) -> tuple[Float[Array, "*batch n"], Int[Array, "*batch n"]]: ...
def minplus_matmul(
    x: ArrayLike,
    A: ArrayLike,
    *,
    return_argmin: bool = False,
    backend: Backend = "auto",
) -> Array | tuple[Array, Array]:
    """Multiplies vectors by matrices, with min for the sum and + for the product.

    ::

        out[..., j] = min over i of (x[..., i] + A[..., i, j])

    This is one stage of a dynamic program. The batch axes broadcast, so a matrix `x`
    of shape (m, k) and one `A` give the (m, n) min-plus product of the two.

    +inf means "no such arc". A NaN or -inf gives NaN in the entries whose minimum it
    takes part in. The derivative follows the argmin alone, also at a tie, and is zero
    where the result is not finite.

    Args:
        x: Shape (..., k).
        A: Shape (..., k, n).
        return_argmin: Whether to return the minimising i too.
        backend: "native" is the CPU kernel, and "jax" runs anywhere. "auto" takes the
            kernel where it can. "cuda" is the GPU kernel, which is untested on a GPU,
            so that "auto" first checks it there.

    Returns:
        Floats of shape (..., n), also for integer input. With `return_argmin`, a pair
        of those and the lowest minimising i, which is -1 where they are not finite.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxopt_suite import dp
        >>> A = jnp.array([[5.0, 1.0], [2.0, jnp.inf]])
        >>> dp.minplus_matmul(jnp.array([0.0, 1.0]), A, return_argmin=True)
        (Array([3., 1.], dtype=float32), Array([1, 0], dtype=int32))

    References:
        Zhao et al., "From Sequential to Parallel: Reformulating Dynamic Programming as
        GPU Kernels for Large-Scale Stochastic Combinatorial Optimization", ICLR 2026.
    """
    x = checks.shaped("x", x, ..., "k")
    A = checks.shaped("A", A, ..., x.shape[-1], "n", because=f"to match x {x.shape}")
    checks.broadcast_batch(x=x.shape[:-1], A=A.shape[:-2])
    track = checks.flag("return_argmin", return_argmin)
    value, argmin = _broadcast_product(
        x, A, track, choose_with_cuda(backend, "minplus")
    )
    return (value, argmin) if track else value


@functools.partial(jit, static_argnums=(2, 3))
def _broadcast_product(
    x: Array, A: Array, track: bool, impl: Implementation
) -> tuple[Array, Array]:
    dtype = checks.float_dtype(x, A)
    one = functools.partial(_vector_product, track=track, impl=impl)
    return jnp.vectorize(one, signature="(k),(k,n)->(n),(m)")(
        x.astype(dtype), A.astype(dtype)
    )


def _vector_product(
    x: Float[Array, " k"], A: Float[Array, "k n"], *, track: bool, impl: Implementation
) -> tuple[Float[Array, " n"], Int[Array, " n_or_0"]]:
    """The differentiable product of one vector; `vmap` makes it one of a matrix."""
    return keep_rule(functools.partial(_product, track, impl))(x, A)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _product(
    track: bool, impl: Implementation, x: Array, A: Array
) -> tuple[Array, Array]:
    value, argmin = minplus(x[None], A, argmin=track, impl=impl)
    return value[0], argmin[0]


@_product.defjvp
def _(track: bool, impl: Implementation, primals: tuple, tangents: tuple) -> tuple:
    value, argmin = _vector_product(*primals, track=True, impl=impl)
    dx, dA = tangents
    change = jnp.zeros_like(value)
    if len(dx) > 0:
        row = jnp.maximum(argmin, 0)
        change = jnp.where(argmin >= 0, dx[row] + dA[row, jnp.arange(len(row))], 0)
    argmin = argmin if track else argmin[:0]
    return (value, argmin), (change, jax.custom_derivatives.zero_from_primal(argmin))
