"""Differentiable linear solves with lineax's solvers, which never raise.

Of those only `Cholesky` passes `shard_map`, so the default is a dense LU factorization
of JAX's own.
"""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import jax.scipy.linalg
from jax import Array, lax
from jax.extend.core import Primitive
from jax.flatten_util import ravel_pytree
from jax.interpreters import ad, batching, mlir
from jaxtyping import PyTree

from jaxopt_suite._core import _checks as checks
from jaxopt_suite._core._workarounds import custom_linear_solve, lapack, lineax_solve
from jaxopt_suite._kernels import vary_like

if TYPE_CHECKING:
    import lineax as lx

_Solve = Callable[[Array], Array]
_Symmetric = Callable[[_Solve, Array], Array]


def linear_solve(
    matvec_fn: Callable[[PyTree[Array]], PyTree[Array]],
    b: PyTree[Array],
    *,
    linear_solver: "lx.AbstractLinearSolver | _Symmetric | None" = None,
    definite: bool = False,
    shift: PyTree[Array] | None = None,
) -> PyTree[Array]:
    """Solves the square system `matvec_fn(x) = b`, with x shaped like b.

    Derivatives reach b and whatever `matvec_fn` closes over, in both modes and at any
    order. A failed solve gives NaN, except that b = 0 always gives 0: so a failed
    problem that a loss masks out adds nothing to the gradient.

    Args:
        matvec_fn: A linear function.
        b: The right-hand side.
        linear_solver: A lineax solver, or None for a dense LU factorization. For a
            symmetric operator it may be a function of `matvec_fn` and b, on vectors.
        definite: Whether the operator is positive semidefinite, as some solvers need.
        shift: Shaped like b, and added to the diagonal for the LU factorization alone.
            Iterative refinement then removes its bias.
    """
    flat, unravel = ravel_pytree(b)

    def matvec(v: Array) -> Array:
        return ravel_pytree(matvec_fn(unravel(v)))[0]

    zero = jnp.zeros_like(lax.stop_gradient(flat))
    flat, zero = vary_like((flat, zero), matvec(zero))
    if linear_solver is None and flat.size**2 > checks.MOST_DENSE_ENTRIES:
        return unravel(_too_large.bind(flat, size=flat.size))
    if linear_solver is None:
        solves = _dense_lu(matvec, zero, shift)
    elif callable(linear_solver):
        solve = functools.partial(linear_solver, lambda v: matvec(vary_like(v, zero)))
        solves = (jax.jit(solve),) * 2
    else:
        solves = _with_lineax(matvec, zero, linear_solver, definite)

    def guarded(solve: _Solve) -> Callable[[Any, Array], Array]:
        return lambda _, rhs: jnp.where((rhs == 0).all(), 0, solve(rhs))

    solve, transposed = map(guarded, solves)
    return unravel(custom_linear_solve(matvec, flat, solve, transposed))


def _refuse(*_: Any, size: int) -> Any:
    instead = (
        "Differentiate the solution's value alone, or pass an iterative linear_solver "
        "to a solver that takes one."
    )
    checks.dense_size("The derivative of a solution", size, size, instead)


# Stands in for a solve above the limit, and raises only if its result is used: the
# derivative of an optimal value traces the solve too, and then drops it.
_too_large = Primitive("too_large_to_factor")
_too_large.def_abstract_eval(lambda b, size: b)
_too_large.def_impl(_refuse)
mlir.register_lowering(_too_large, _refuse)
ad.deflinear2(_too_large, _refuse)
batching.defvectorized(_too_large)


def _matrix(matvec: _Solve, zero: Array) -> Array:
    identity = vary_like(jnp.eye(len(zero), dtype=zero.dtype), zero)
    return lax.stop_gradient(jax.vmap(matvec, out_axes=1)(identity))


def _dense_lu(matvec: _Solve, zero: Array, shift: Any) -> tuple[_Solve, _Solve]:
    shifted = matrix = _matrix(matvec, zero)
    if shift is not None:
        shifted += jnp.diag(ravel_pytree(shift)[0])
    # The lambda hides the default arguments, which custom_vmap would trace.
    factors = lapack(lambda matrix: jax.scipy.linalg.lu_factor(matrix), shifted)

    def solver(trans: int) -> _Solve:
        operator = matrix.T if trans else matrix

        def solve(factors: Any, rhs: Array) -> Array:
            return jax.scipy.linalg.lu_solve(factors, rhs, trans)

        def refined(rhs: Array) -> Array:
            """One refinement gives small entries their digits too (Skeel, 1980)."""
            x = lapack(solve, factors, rhs)
            residual = rhs - jnp.dot(operator, x, precision="highest")
            return x + lapack(solve, factors, residual)

        return refined

    return solver(0), solver(1)


def _with_lineax(
    matvec: _Solve, zero: Array, solver: Any, definite: bool
) -> tuple[_Solve, _Solve]:
    import lineax as lx  # slow to import, and only this path needs it

    tags = lx.positive_semidefinite_tag if definite else ()
    if type(solver) in (lx.Cholesky, lx.LU, lx.QR, lx.SVD):
        operator = lx.MatrixLinearOperator(_matrix(matvec, zero), tags)
    else:
        # lineax traces with vectors that vary over no mesh axis.
        operator = lx.FunctionLinearOperator(
            lambda v: matvec(vary_like(v, zero)),
            jax.eval_shape(lambda: zero),
            tags,
            closure_convert=False,
        )
    state = solver.init(operator, {})
    transposed = solver.transpose(state, {})
    return lineax_solve(solver, state, {}), lineax_solve(solver, *transposed)
