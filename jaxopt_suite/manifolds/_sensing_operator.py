"""Matrix sensing's operator: its scale, and whether the method can work with it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxopt_suite._core import checks
from jaxopt_suite._kernels import vary_like
from jaxopt_suite._numerics import matmul, safe_norm
from jaxopt_suite.manifolds._arguments import ratio
from jaxopt_suite.manifolds._factors import symmetric
from jaxopt_suite.manifolds._sensing_steps import spectral_norm


class Scaled(NamedTuple):
    """An operator over its gain."""

    measure_fn: Callable[[Array], Array]
    gain: Array
    norm: Array  # an estimate of the unknown matrix's
    rows: Array  # each measurement's own gain, roughly
    sound: Array  # whether it is linear, and spreads over enough directions


def _dense(matrices: Array) -> Callable[[Array], Array]:
    """Measures a symmetric matrix by its upper triangle, which halves the work."""
    rows, columns = np.triu_indices(matrices.shape[1])
    packed = matrices[:, rows, columns] + matrices[:, columns, rows]
    packed = jnp.where(rows == columns, packed / 2, packed)
    return lambda matrix: matmul(packed, matrix[rows, columns])


def scaled(operator: Any, args: Any, y: Array, m: int, key: Array) -> Scaled:
    """Probes an operator with a few random matrices."""
    dense = None if callable(operator) else _dense(operator)

    def measure(matrix: Array) -> Array:
        if dense:
            return dense(matrix)
        result = checks.real_array("the result of operator", operator(matrix, *args))
        checks.shape("the result of operator", result, *y.shape, because="to match y")
        return jnp.asarray(result, y.dtype)

    probes = jax.random.normal(key, (8, m, m), y.dtype)
    probes = vary_like(probes + probes.mT, y)
    answers = lax.map(measure, probes)
    gain = safe_norm(answers) / safe_norm(probes)
    blind, gain = gain == 0, jnp.where(gain == 0, 1, gain)
    answers /= gain
    zero, y = vary_like((jnp.zeros((m, m), y.dtype), y), gain)
    adjoint_fn = jax.vjp(measure, zero)[1]

    def pulled(measurements: Array) -> Array:
        return symmetric(adjoint_fn(measurements)[0]) / gain

    norm = spectral_norm(pulled(ratio(y, safe_norm(y)))) * safe_norm(y) / gain
    bend = safe_norm(measure(-2 * probes[0]) / gain + 2 * answers[0])
    linear = bend <= 1e-3 * safe_norm(answers)
    # tr(N)^2 / tr(N^2) counts the directions that N = M*M sees. Rank 1 alone needs m.
    spread = ratio(safe_norm(probes), safe_norm(lax.map(pulled, answers))) ** 2
    wide = blind | (spread * (m + 1) >= 1)
    return Scaled(
        lambda matrix: measure(matrix) / gain,
        gain,
        jnp.where(norm == 0, 1, norm),
        safe_norm(answers, 0),
        linear & wide,
    )
