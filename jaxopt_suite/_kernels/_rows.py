"""The rule for `vmap` of kernels in which one problem meets many rows of data.

Such a kernel applies each of P *problems* (a tour, a matrix) to M *rows* (scenarios,
vectors). It takes problems with a leading axis P and rows with leading axes (P, M), or
(1, M) if all problems share them, and returns arrays with leading axes (P, M). The rule
of `_batch.py` has one axis, so it would copy the rows for each problem.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxopt_suite._kernels._call import dispatch
from jaxopt_suite._kernels._loader import Implementation
from jaxopt_suite._kernels._shards import on_shards

Kernel = Callable[[Any, Array], Any]


def all_problems(solve_fn: Kernel) -> Kernel:
    """Like `each_problem`, but takes all problems at once."""

    def kernel(problems: Any, rows: Array) -> Any:
        if rows.shape[0] == 1:
            return jax.vmap(solve_fn, (0, None))(problems, rows[0])
        return jax.vmap(solve_fn)(problems, rows)

    return kernel


def each_problem(solve_fn: Kernel) -> Kernel:
    """Makes a kernel of a function of one problem and its (M, ...) rows."""

    def kernel(problems: Any, rows: Array) -> Any:
        if rows.shape[0] == 1:
            return lax.map(lambda problem: solve_fn(problem, rows[0]), problems)
        return lax.map(lambda pair: solve_fn(*pair), (problems, rows))

    return kernel


def run_on_rows(
    impl: Implementation,
    native: Kernel,
    fallback: Kernel,
    parallel: Kernel,
    problem: Any,
    rows: Array,
) -> Any:
    """Applies one problem to (M, ...) rows, so that `vmap` still makes one call."""

    @jax.custom_batching.custom_vmap
    def kernel(problems: Any, rows: Array) -> Any:
        run = functools.partial(dispatch, impl, native, fallback, parallel)
        return on_shards(run, (1, 2), problems, rows)

    @kernel.def_vmap
    def _(size: int, batched: Any, problems: Any, rows: Array) -> tuple[Any, Any]:
        problems_batched, rows_batched = batched
        if any(jax.tree.leaves(problems_batched)):
            problems = jax.tree.map(
                lambda x, has: x if has else jnp.broadcast_to(x, (size, *x.shape)),
                problems,
                problems_batched,
            )
            outputs = _as_more_problems(kernel, problems, rows, rows_batched)
        else:
            outputs = _as_more_rows(kernel, problems, rows)
        return outputs, jax.tree.map(lambda _: True, outputs)

    outputs = kernel(jax.tree.map(lambda x: x[None], problem), rows[None])
    return jax.tree.map(lambda x: x[0], outputs)


def _merge(x: Array, axis: int) -> Array:
    shape = x.shape
    return x.reshape(*shape[:axis], shape[axis] * shape[axis + 1], *shape[axis + 2 :])


def _as_more_rows(kernel: Kernel, problems: Any, rows: Array) -> Any:
    size, _, count = rows.shape[:3]
    outputs = kernel(problems, _merge(jnp.moveaxis(rows, 0, 1), 1))
    return jax.tree.map(
        lambda x: jnp.moveaxis(x.reshape(len(x), size, count, *x.shape[2:]), 1, 0),
        outputs,
    )


def _as_more_problems(kernel: Kernel, problems: Any, rows: Array, batched: bool) -> Any:
    size, count = jax.tree.leaves(problems)[0].shape[:2]
    if batched or len(rows) != 1:  # else they stay shared, and are not copied
        row_shape = rows.shape[2:] if batched else rows.shape[1:]
        rows = _merge(jnp.broadcast_to(rows, (size, count, *row_shape)), 0)
    outputs = kernel(jax.tree.map(lambda x: _merge(x, 0), problems), rows)
    return jax.tree.map(lambda x: x.reshape(size, count, *x.shape[1:]), outputs)
