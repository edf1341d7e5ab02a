"""Sends a solve, or the linear system of its derivative, to the kernel or to JAX."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxopt_suite import _kernels
from jaxopt_suite.qp import _driver, _kkt
from jaxopt_suite.qp._arrays import power_of_two
from jaxopt_suite.qp._driver import Inputs, Outcome, Settings
from jaxopt_suite.qp._forms import Block, make_form
from jaxopt_suite.qp._problem import Data
from jaxopt_suite.qp._scaling import equilibrate_blocks

Matrices = tuple[Block, Block, Block]


def solve(data: Data, inputs: Inputs, settings: Settings) -> Outcome:
    """Solves one problem, so that `vmap` still makes one call of the kernel."""

    def native(data: Data, inputs: Inputs) -> Outcome:
        factors: Any = inputs.factors
        dense: Any = data
        found = _kernels.solve_qps(
            dense,
            inputs[:3],
            () if factors is None else (*factors.scaling[:3], *factors[3:5]),
            method=settings.method,
            max_steps=settings.max_steps,
            exact=settings.exact,
            engine=settings.engine,
        )
        return Outcome(*found, history=None)

    def twin(data: Data, inputs: Inputs) -> Outcome:
        many = _kernels.batch_size((data, inputs)) > 1
        if many and inputs.factors is None and _kernels.batch_size(data[:3]) == 1:
            factors = _driver.factors_for(jax.tree.map(lambda x: x[0], data), settings)
            inputs = inputs._replace(factors=jax.tree.map(lambda x: x[None], factors))
        one = functools.partial(_driver.solve, settings=settings)
        return _kernels.map_batch(one, data, inputs)

    return _kernels.run_batched(settings.engine, native, twin, data, inputs)


@jax.jit
def _factor(matrices: Matrices, compliance: Array) -> tuple[Any, ...]:
    box = len(compliance) > matrices[1].shape[0] + matrices[2].shape[0]
    form = make_form(*matrices, box=box)
    # An inactive row is no part of the system, and must not distort its scaling.
    ones = jnp.ones_like(form.diagonal())
    touching = compliance[: len(compliance) - box * form.size] < jnp.inf
    form = form.scaled(ones, ones, touching.astype(ones.dtype))
    scaling, blocks = equilibrate_blocks(form)
    form, rows = form.scaled(*scaling[:3]), scaling.of_all_rows(box)
    row_cost = jnp.append(scaling.cost, 1)[blocks.rows]
    size = jnp.ones((), compliance.dtype)
    system = _kkt.System(form, compliance * rows * (rows / row_cost), size, blocks)
    return system, _kkt.factor(system, jnp.int32(0)), scaling, blocks, rows, row_cost


@jax.jit
def _solve_factored(
    factored: tuple[Any, ...], f: Array, g: Array
) -> tuple[Array, Array]:
    system, factors, scaling, blocks, rows, row_cost = factored
    f = scaling.cost * scaling.variables * f
    g = jnp.where(system.compliance < jnp.inf, rows * g, 0)
    # Each block's right-hand side is brought near 1, so that none hides another.
    sizes = blocks.largest(abs(f), abs(g))
    sizes = power_of_two(jnp.where(sizes > 0, sizes, 1))
    of_x, of_rows = sizes[blocks.variables], sizes[blocks.rows]
    rhs = _kernels.vary_like((f / of_x, g / of_rows), factored, f, g)
    x, y = _kkt.solve_checked(system, factors, *rhs)
    return scaling.variables * (of_x * x), rows / row_cost * (of_rows * y)


def solve_linearized(
    matrices: Matrices, compliance: Array, f: Array, g: Array, engine: _kernels.Engine
) -> tuple[Array, Array]:
    """Solves `P x + C'y = f` and `C x - compliance y = g`; y is 0 where that is inf.

    The result is NaN unless its residuals are small.
    """

    def native(matrices: Any, *vectors: Array) -> tuple[Array, ...]:
        return _kernels.solve_kkts(*matrices, *vectors, engine=engine)

    def one(matrices: Matrices, compliance: Array, f: Array, g: Array) -> Any:
        return _solve_factored(_factor(matrices, compliance), f, g)

    def twin(matrices: Matrices, compliance: Array, f: Array, g: Array) -> Any:
        if _kernels.batch_size((matrices, compliance)) != 1:
            return _kernels.map_batch(one, matrices, compliance, f, g)
        # A Jacobian: many right-hand sides for one system.
        system = _factor(*jax.tree.map(lambda x: x[0], (matrices, compliance)))
        return _kernels.map_batch(functools.partial(_solve_factored, system), f, g)

    return _kernels.run_batched(engine, native, twin, matrices, compliance, f, g)
