"""Newton's method on the column multipliers, for a projection with many rows.

The column sums s(w) fall with w by the Laplacian L of the graph in which rows join
their columns. A sample of the rows is projected first. Its multipliers are the start,
and its Laplacian, with BFGS updates, gives the model

    s(w+) = s(w) - L (w+ - w).

A step solves the dual of that model, and then takes one pass over all rows. Where steps
fail to halve the error, as when few rows are split, the dual ascent takes over.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxopt_suite._core import only_if, repeat, while_loop
from jaxopt_suite._numerics import bfgs_update, matmul, ratio, safe_norm
from jaxopt_suite.manifolds._rim._method import Dual, Projection, laplacian
from jaxopt_suite.manifolds._rim._sums import Sums

# The sample has one row in this many, and at least this many for each column.
_THINNING, _ROWS_PER_COLUMN = 16, 24
# Its projection need be no more accurate than it represents the whole.
_SAMPLE_RTOL, _SAMPLE_STEPS = 0.03, 64
# Steps of ascent on the model, each a product with L.
_MODEL_STEPS = 200
# Newton's method ends after this many steps that do not halve the error.
_MOST_FAILURES = 5
# Below this many entries, or above this many columns, the model costs what it saves.
_LEAST_ENTRIES, _MOST_COLUMNS = 2**18, 512


def pays(n: int, c: int) -> bool:
    """Whether Newton's method is the faster at this size."""
    tall = n >= 4 * _ROWS_PER_COLUMN * c
    return tall and n * c >= _LEAST_ENTRIES and c <= _MOST_COLUMNS


class Model(NamedTuple):
    """The Laplacian, and how many steps it has failed in."""

    matrix: Array
    failures: Array


def _sample(whole: Projection) -> Projection:
    """Returns some rows, the same at each call, with their share of the bounds."""
    (n, c), (rows, lower, upper) = whole.z.shape, whole.sums
    size = min(n, max(n // _THINNING, _ROWS_PER_COLUMN * c))
    index = np.sort(np.random.default_rng(0).choice(n, size, replace=False))
    share = ratio(rows[index].sum(), rows.sum())
    share = jnp.where(share > 0, share, 1)
    sums = Sums(rows[index], share * lower, share * upper)
    return whole._replace(z=whole.z[index], sums=sums)


def start(whole: Projection, w: Array | None) -> tuple[Dual, Model]:
    """Returns the first iterate, at some multipliers or at those of the sample."""
    sample = _sample(whole)
    dual = while_loop(
        lambda dual: sample.residual(dual) > _SAMPLE_RTOL,
        sample.accelerated_step,
        sample.start(w),
        max_steps=_SAMPLE_STEPS,
    )
    matrix = laplacian(sample.unclipped(dual) > 0, whole.z.dtype)
    # A column that no sampled row shares may yet be shared by others.
    matrix += jnp.diag(jnp.maximum(1 / 2 - jnp.diag(matrix), 0))
    model = Model(len(whole.z) / len(sample.z) * matrix, jnp.int32(0))
    return whole.start(dual.w if w is None else w), model


def _model_optimum(whole: Projection, dual: Dual, matrix: Array) -> Array:
    """Runs the ascent on the model, with a safe rate for each column."""
    rate = 1 / abs(matrix).sum(1)

    def ascend(last: Dual) -> Dual:
        columns = dual.columns - matmul(matrix, last.w - dual.w)
        return whole.extrapolated(last._replace(columns=columns), rate)

    first = dual._replace(previous=dual.w, age=jnp.zeros_like(dual.age))
    return repeat(_MODEL_STEPS, ascend, first).previous


def step(whole: Projection, dual: Dual, model: Model) -> tuple[Dual, Model]:
    """Takes Newton's step unless it raises the error, or else one of the ascent."""

    def error(dual: Dual) -> Array:
        return safe_norm(whole.errors(dual))

    def newton() -> tuple[Dual, Model]:
        w = _model_optimum(whole, dual, model.matrix)
        new = whole.solve_rows(dual._replace(w=w, previous=w))
        matrix = bfgs_update(model.matrix, w - dual.w, dual.columns - new.columns)
        matrix = jnp.where(jnp.isfinite(matrix).all(), matrix, model.matrix)
        failures = model.failures + ~(2 * error(new) < error(dual))
        better = error(new) < error(dual)
        return optax.tree.where(better, new, dual), Model(matrix, failures)

    trusted = model.failures < _MOST_FAILURES
    ascended = only_if(~trusted, lambda: whole.accelerated_step(dual), dual)
    return only_if(trusted, newton, (ascended, model))
