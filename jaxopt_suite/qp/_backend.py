"""Sends a solve, or the linear system of its derivative, to the kernel or to JAX.

The kernel's operands follow `_kernels/_batch.py`, and csrc/qp_handler.cc reads them.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxopt_suite._kernels import (
    Implementation,
    batch_size,
    map_batch,
    native_call,
    run_batched,
)
from jaxopt_suite.qp import _kkt
from jaxopt_suite.qp._constants import for_kernel
from jaxopt_suite.qp._forms import Block, make_form
from jaxopt_suite.qp._jax_solver import (
    Inputs,
    Outcome,
    Settings,
    factors_for,
    solve_in_jax,
)
from jaxopt_suite.qp._problem import Data
from jaxopt_suite.qp._scaling import Scaling, equilibrate_blocks, power_of_two

Matrices = tuple[Block, Block, Block]
# In the order of `Method` in csrc/qp_solver.h.
_METHODS = ("active_set", "interior_point", "admm", "auto")


def _call(
    kernel: str, results: Any, matrices: Any, vectors: Any, impl: Any, **attributes: Any
) -> tuple[Array, ...]:
    """A sparse matrix is three operands: its values, rows and columns."""
    n, eq, ineq = (np.int64(x.shape[-2]) for x in matrices)
    attributes |= {"n": n, "equalities": eq, "inequalities": ineq}
    operands = jax.tree.leaves((matrices, vectors))
    return native_call(
        kernel, results, operands, impl, constants=for_kernel(operands[0]), **attributes
    )


def on_backend(data: Data, inputs: Inputs, settings: Settings) -> Outcome:
    """Solves one problem, so that `vmap` still makes one call of the kernel."""

    def native(data: Any, inputs: Any) -> Outcome:
        operands = [data.lower, data.upper, data.penalty, data.q]
        operands += inputs.x, inputs.y, inputs.tolerances
        if (factors := inputs.factors) and settings.native_method == "active_set":
            scaling = factors.scaling
            operands += scaling.cost, scaling.variables, scaling.rows
            operands += factors.cholesky, factors.whitened
        size = batch_size((data, inputs))

        def result(*shape: int, dtype: Any = data.q.dtype) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct((size, *shape), dtype)

        n, m = data.q.shape[1], data.lower.shape[1]
        rows, states = result(m), result(m, dtype=jnp.int32)
        real, integer = result(), result(dtype=jnp.int32)
        found = _call(
            "qp",
            (result(n), rows, rows, states, real, real, real, integer, integer),
            data.matrices,
            operands,
            settings.impl,
            method=np.int32(_METHODS.index(settings.native_method)),
            max_steps=np.int32(min(settings.max_steps, 2**30)),
            exact=settings.exact,
            differentiated=settings.differentiated,
        )
        return Outcome._make((*found, None))

    def fallback(data: Data, inputs: Inputs) -> Outcome:
        many = batch_size((data, inputs)) > 1
        if many and inputs.factors is None and batch_size(data.matrices) == 1:
            factors = factors_for(jax.tree.map(lambda x: x[0], data), settings)
            inputs = inputs._replace(factors=jax.tree.map(lambda x: x[None], factors))
        return map_batch(
            functools.partial(solve_in_jax, settings=settings), data, inputs
        )

    return run_batched(settings.impl, native, fallback, data, inputs)


class _Factored(NamedTuple):
    system: _kkt.System
    factors: Any
    scaling: Scaling
    rows: Array  # the scales of all the rows
    row_cost: Array


@jax.jit
def _factor(matrices: Matrices, delta: Array) -> _Factored:
    _, A, G = matrices
    box = len(delta) > A.shape[0] + G.shape[0]
    form = make_form(*matrices, box=box)
    # An inactive row is no part of the system, and must not distort its scaling.
    ones = jnp.ones_like(form.diagonal())
    involved = delta[: len(delta) - box * form.size] < jnp.inf
    form = form.scaled(ones, ones, involved.astype(ones.dtype))
    scaling, blocks = equilibrate_blocks(form)
    form, rows = scaling.apply(form), scaling.of_all_rows(box)
    row_cost = jnp.append(scaling.cost, 1)[blocks.rows]
    size = jnp.ones((), delta.dtype)
    system = _kkt.System(form, delta * rows * (rows / row_cost), size, blocks)
    return _Factored(system, _kkt.factor(system, jnp.int32(0)), scaling, rows, row_cost)


@jax.jit
def _solve_factored(factored: _Factored, f: Array, g: Array) -> tuple[Array, Array]:
    system, factors, scaling, rows, row_cost = factored
    blocks: Any = system.blocks
    f = scaling.cost * scaling.variables * f
    g = jnp.where(system.delta < jnp.inf, rows * g, 0)
    # Each block's right-hand side is brought near 1, so that none hides another.
    sizes = blocks.largest(abs(f), abs(g))
    sizes = power_of_two(jnp.where(sizes > 0, sizes, 1))
    of_x, of_rows = sizes[blocks.variables], sizes[blocks.rows]
    x, y = _kkt.solve_checked(system, factors, f / of_x, g / of_rows)
    return scaling.variables * (of_x * x), rows / row_cost * (of_rows * y)


def solve_linearized(
    matrices: Matrices, delta: Array, f: Array, g: Array, impl: Implementation
) -> tuple[Array, Array]:
    """Solves `P x + C'y = f` and `C x - delta y = g`; y is 0 where that is inf.

    The result is NaN unless its residuals are small.
    """

    def native(matrices: Any, delta: Array, f: Array, g: Array) -> tuple[Array, ...]:
        size = batch_size((matrices, delta, f, g))
        results = [jax.ShapeDtypeStruct((size, x.shape[1]), x.dtype) for x in (f, g)]
        return _call("qp_kkt", results, matrices, (delta, f, g), impl)

    def one(matrices: Matrices, delta: Array, f: Array, g: Array) -> Any:
        return _solve_factored(_factor(matrices, delta), f, g)

    def fallback(matrices: Matrices, delta: Array, f: Array, g: Array) -> Any:
        if batch_size((matrices, delta)) != 1:
            return map_batch(one, matrices, delta, f, g)
        # A Jacobian: many right-hand sides for one system.
        system = _factor(*jax.tree.map(lambda x: x[0], (matrices, delta)))
        return map_batch(functools.partial(_solve_factored, system), f, g)

    return run_batched(impl, native, fallback, matrices, delta, f, g)
