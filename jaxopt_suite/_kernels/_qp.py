"""The native calls of the QP solver, whose twin is the pure-JAX solver in `qp`.

Operands follow `_batch.py`. Rows are those of A, then of G, then perhaps one for each
variable's bounds.
"""

from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxopt_suite._kernels._batch import batch_size
from jaxopt_suite._kernels._call import native_call
from jaxopt_suite._kernels._loader import Engine

QPMethod = Literal["auto", "active_set", "interior_point", "admm"]

# In the order of `Method` in csrc/qp_solver.h.
_METHODS = ("active_set", "interior_point", "admm")


def solve_qps(
    problem: tuple[Array, ...],
    start: tuple[Array, ...],
    factors: tuple[Array, ...],
    *,
    method: str,
    max_steps: int,
    exact: bool,
    engine: Engine,
) -> tuple[Array, ...]:
    """Solves dense QPs with elastic rows.

    Args:
        problem: P, A, G, q, and the rows' lower bounds, upper bounds and penalties.
        start: x, the rows' multipliers, and the pair of rtol and atol.
        factors: Nothing, or the scales of the cost, the variables and the rows, the
            Cholesky factor L of the scaled P, and `inverse(L) [A', G', I]`.
        method: The first engine to try.
        max_steps: The limit on the steps of all engines together.
        exact: Whether the ADMM polishes a point that passes the test.
        engine: Which instruction set to use.

    Returns:
        x, the multipliers, the signed violations, the rows' states, the objective, the
        residual, the penalty given to hard rows, the status and the steps.
    """
    operands = *problem, *start, *factors
    size, dtype = batch_size(operands), problem[0].dtype
    n, rows = problem[3].shape[1], problem[4].shape[1]
    shapes = [(n,), (rows,), (rows,), (rows,), (), (), (), (), ()]
    dtypes = [dtype] * 3 + [jnp.int32] + [dtype] * 3 + [jnp.int32] * 2
    return native_call(
        "jaxopt_suite_qp",
        [
            jax.ShapeDtypeStruct((size, *shape), dtype)
            for shape, dtype in zip(shapes, dtypes, strict=True)
        ],
        *operands,
        simd=engine.simd,
        method=np.int32(_METHODS.index(method)),
        max_steps=np.int32(min(max_steps, 2**30)),
        exact=exact,
    )


def solve_kkts(*operands: Array, engine: Engine) -> tuple[Array, ...]:
    """Takes P, A, G, s, f and g, and solves `P x + C'y = f` and `C x - s y = g`.

    y is 0 in the rows where s is infinite.
    """
    size = batch_size(operands)
    results = [jax.ShapeDtypeStruct((size, x.shape[1]), x.dtype) for x in operands[4:]]
    return native_call("jaxopt_suite_qp_kkt", results, *operands, simd=engine.simd)
