"""`solve_qp` and `factor_qp`.

A solve goes through `solve_qp`, which checks the arguments; `_in_standard_form`, which
stacks all constraints as rows; `_derivative.with_derivative`; `_backend.on_backend`;
and then the kernel, or `_jax_solver.solve_in_jax`.
"""

import functools
from collections.abc import Mapping
from typing import Any, get_args

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxopt_suite import _kernels
from jaxopt_suite._core import Status, checks, is_valid, jit
from jaxopt_suite._numerics import finite_or_zero
from jaxopt_suite.qp import _arguments, _derivative
from jaxopt_suite.qp._arguments import Matrices, Vectors
from jaxopt_suite.qp._constants import precision_of
from jaxopt_suite.qp._forms import make_form
from jaxopt_suite.qp._jax_solver import Inputs, Settings
from jaxopt_suite.qp._policy._network import DeepFlexQP
from jaxopt_suite.qp._problem import Factors, factorize
from jaxopt_suite.qp._result import FactoredQP, QPSolution, Violation

# "auto" tries the active set up to here: beyond it a failed try costs too much.
_ACTIVE_SET_VARIABLES = 600
_ACTIVE_SET_ROWS = 2000
# In JAX it stores a square matrix with a row for each constraint.
_MOST_GRAM_ROWS = 20_000


def solve_qp(
    P: Any,
    q: ArrayLike,
    G: Any = None,
    h: ArrayLike | None = None,
    A: Any = None,
    b: ArrayLike | None = None,
    lb: ArrayLike | None = None,
    ub: ArrayLike | None = None,
    *,
    h_lower: ArrayLike | None = None,
    penalty: ArrayLike | Mapping[str, ArrayLike | None] | None = None,
    method: _kernels.QPMethod = "auto",
    backend: _kernels.Backend = "auto",
    init: QPSolution | None = None,
    policy: DeepFlexQP | None = None,
    smoothing: ArrayLike | None = None,
    rtol: ArrayLike | None = None,
    atol: ArrayLike | None = None,
    max_steps: int = 10_000,
    history: bool = False,
    progress: bool = False,
) -> QPSolution:
    """Solves a convex quadratic program, and answers even if it is infeasible.

    Minimizes `x'Px / 2 + q'x` subject to `h_lower <= G x <= h`, `A x = b` and
    `lb <= x <= ub`. If the constraints conflict, the status is `INFEASIBLE`, x
    minimizes the objective plus a large multiple of the total violation, and
    `violation` shows the violated rows. This is the exact l1 relaxation of "Deep
    FlexQP: Accelerated Nonlinear Programming via Deep Unfolding".

    Batch it with `jax.vmap`. The point, the multipliers, the value and the violation
    have implicit derivatives in all the data and the penalties, in both modes. Where
    there is no point (`UNBOUNDED`, `NON_CONVEX`, bad input), or their linear system has
    no solution, those of x are NaN, unless the loss masks the problem out.

    Args:
        P: The positive semidefinite matrix, (n, n), or None for a linear program. Its
            symmetric part is used. One triangle alone is refused, or gives
            `INVALID_INPUT` if it is traced. Any matrix may be dense, a BCOO or SciPy
            sparse. Or the result of `factor_qp`, which then supplies G and A too.
        q: The linear term, (n,).
        G: The matrix of the inequalities, (rows, n).
        h: Their upper bounds. Any bound is a vector, or one number for all; inf, or
            1e20 and above, means none.
        A: The matrix of the equalities, (rows, n).
        b: Their right-hand side.
        lb: Lower bounds on x.
        ub: Upper bounds on x.
        h_lower: Lower bounds on `G x`.
        penalty: Makes constraints soft, at this cost for each unit of violation; that
            optimum is `SOLVED`. One number for all, or a dict with a number or a vector
            for any of "eq", "ineq" and "box". What is None, inf or left out is hard.
            A negative entry gives `INVALID_INPUT`.
        method: "active_set" is the fastest for small problems with a definite P, and
            hands any that it cannot solve to "interior_point", the most robust.
            "admm" has the cheapest steps, and in pure JAX it alone takes large sparse
            problems. "auto" chooses by size and sparsity.
        backend: "native" is the CPU kernel, which has a sparse factorization, and
            "jax" runs anywhere. "auto" takes the kernel where it can.
        init: An earlier solution to start from. The interior-point method tries its
            active rows, and otherwise starts afresh.
        policy: A `DeepFlexQP` that chooses the ADMM's parameters for its first steps.
            The plain ADMM goes on if those do not suffice, and the test for `SOLVED`
            stays the same. Needs pure JAX.
        smoothing: If given, x and the multipliers are differentiated at the point of
            the central path where each slack times its multiplier is this number. The
            result itself stays exact. Use it for linear programs, whose exact
            derivative in q is 0. It has no second derivative.
        rtol: The tolerance on each row, each entry of the gradient and each
            complementary pair, relative to its own terms. By default 1e-10, or 1e-6 in
            float32.
        atol: An absolute tolerance on those and on the duality gap, added to the
            relative one. By default 0.
        max_steps: The limit on the steps of all methods together.
        history: Whether to record the objective and the residual. Needs pure JAX.
        progress: Whether to show a bar. Needs pure JAX.

    Returns:
        A `QPSolution`.

    Examples:
        >>> import jax
        >>> import jax.numpy as jnp
        >>> import numpy as np
        >>> from jaxopt_suite import qp
        >>> point = jnp.array([1.0, 0.5, -1.0])
        >>> def project(point):  # onto the simplex
        ...     return qp.solve_qp(jnp.eye(3), -point, A=jnp.ones((1, 3)), b=[1], lb=0)
        >>> print(np.round(project(point).x.tolist(), 3) + 0)
        [0.75 0.25 0.  ]
        >>> slope = jax.grad(lambda p: project(p).x[0])(point)
        >>> print(np.round(slope.tolist(), 3) + 0)
        [ 0.5 -0.5  0. ]

        No x has both `2 x <= 0` and `x >= 1`:

        >>> solution = qp.solve_qp([[1.0]], [0.0], G=[[2.0]], h=[0.0], lb=1.0)
        >>> print(solution.success, solution.violation.ineq, solution.violation.box)
        False [0.] [1.]
    """
    factors = None
    if isinstance(P, FactoredQP):
        if G is not None or A is not None:
            raise ValueError(
                "G and A must be None when P comes from factor_qp, which holds them, "
                "got a matrix. Pass h and b by name."
            )
        blocks, factors = Matrices(*P._matrices), P._factors
    else:
        blocks = _arguments.matrices(P, G, A, q)
    vectors = _arguments.vectors(blocks, q=q, h=h, h_lower=h_lower, b=b, lb=lb, ub=ub)
    counts = blocks.sizes
    _arguments.check_soft_blocks(penalty, blocks, vectors)
    # A list is no reason to leave the dtype of the arrays.
    typed = [
        array
        for array, given in zip(vectors, (q, h, h_lower, b, lb, ub), strict=True)
        if not isinstance(given, list | tuple)
    ]
    dtype = checks.float_dtype(*blocks.entries, *typed)
    if isinstance(P, FactoredQP):
        dtype = blocks.P.dtype

    watched = checks.flag("history", history) | checks.flag("progress", progress)
    impl = _choose_implementation(backend, watched or policy is not None)
    settings = Settings(
        *_choose_methods(method, blocks, impl, policy),
        impl,
        checks.count("max_steps", max_steps),
        exact=rtol is None and atol is None,
        history=bool(history),
        progress=bool(progress),
    )
    if smoothing is not None:
        smoothing = checks.scalar("smoothing", smoothing, ends="()")
        if blocks.only_sparse:
            raise ValueError(
                "smoothing needs a problem small enough to be dense, got a large "
                "sparse one."
            )
    if rtol is None:
        rtol = precision_of(jax.ShapeDtypeStruct((), dtype)).rtol
    return _in_standard_form(
        blocks,
        vectors,
        _arguments.penalties(penalty, counts),
        _arguments.start(init, counts),
        factors,
        policy,
        checks.tolerances(rtol, atol, dtype),
        smoothing,
        settings,
    )


def _choose_methods(
    method: str, blocks: Matrices, impl: _kernels.Implementation, policy: Any
) -> tuple[str, str]:
    """Returns the method in JAX, and that in the kernel."""
    checks.choice("method", method, get_args(_kernels.QPMethod))
    eq, ineq, n = blocks.sizes
    on_cpu = impl.cpu_only or jax.default_backend() == "cpu"
    in_jax = impl.simd is None or not on_cpu

    def refuse(allowed: str, cause: str) -> ValueError:
        return ValueError(f"method must be {allowed} {cause}, got {method!r}.")

    if policy is not None:
        checks.instance("policy", policy, DeepFlexQP, "a DeepFlexQP")
        if method not in ("auto", "admm"):
            raise refuse("'auto' or 'admm'", "with a policy")
        return "admm", "admm"
    if blocks.only_sparse and in_jax and method not in ("auto", "admm"):
        raise refuse("'auto' or 'admm'", "for a large sparse problem in pure JAX")
    many = in_jax and eq + ineq > _MOST_GRAM_ROWS
    if method == "active_set" and (blocks.only_sparse or many):
        size = f"{n} variables and {eq + ineq} rows"
        raise refuse("'auto', 'interior_point' or 'admm'", f"for {size}")
    if method != "auto":
        return method, method
    small = n <= _ACTIVE_SET_VARIABLES and eq + ineq <= _ACTIVE_SET_ROWS
    dense = "active_set" if small else "interior_point"
    native = "auto" if blocks.best_sparse else dense
    return "admm" if blocks.only_sparse else dense, native


def _choose_implementation(backend: Any, watched: bool) -> _kernels.Implementation:
    if backend == "native" and watched:
        raise ValueError(
            "backend must be 'auto' or 'jax' for history, progress or a policy, got "
            "'native'."
        )
    pure = backend == "auto" and watched
    return _kernels.choose_implementation("jax" if pure else backend)


@functools.partial(jit, static_argnames="settings")
def _in_standard_form(
    blocks: Matrices,
    vectors: Vectors,
    penalties: tuple[Any, ...],
    start: tuple[Array, ...] | None,
    factors: Factors | None,
    policy: DeepFlexQP | None,
    tolerances: tuple[Array, Array],
    smoothing: Any,
    settings: Settings,
) -> QPSolution:
    (rtol, atol), dtype = tolerances, tolerances[0].dtype
    keep_sparse = blocks.best_sparse and settings.native_method != "active_set"
    data, (lower, upper), overlap = _arguments.as_data(
        blocks, vectors, penalties, dtype, keep_sparse=keep_sparse
    )
    penalty, (eq, ineq, _) = data.penalty, blocks.sizes
    x, y = _arguments.stacked_start(start, blocks.sizes, data)
    # Compiled code cannot raise. A negative tolerance stands for any bad setting.
    pair = jnp.stack(tolerances)
    in_range = (pair >= 0) & (pair < jnp.inf)
    if smoothing is not None:
        smoothing = lax.stop_gradient(jnp.asarray(smoothing, dtype))
        in_range &= (smoothing > 0) & (smoothing < jnp.inf)
    inputs = Inputs(x, y, jnp.where(in_range, pair, -1), factors, policy)
    found = _derivative.with_derivative(
        data, lax.stop_gradient(inputs), smoothing, settings
    )

    # Bounds that cross by a rounding error have met.
    crossed = overlap > atol + rtol * abs(finite_or_zero(data.upper))
    overlap = jnp.where(crossed, overlap, 0)
    impossible = (crossed & jnp.isinf(penalty) | jnp.isinf(overlap)).any()
    impossible &= is_valid(found.status) & (found.status != Status.NON_CONVEX)
    status = jnp.where(impossible, Status.INFEASIBLE, found.status)

    if any(x is not None for x in penalties):
        # The methods never saw the rows that cost nothing.
        Cx = data.operator().map_entries(finite_or_zero).jvp(found.x)
        violated = jnp.maximum(Cx - upper, 0) + jnp.maximum(lower - Cx, 0)
        overlap = jnp.where(penalty == 0, violated, overlap)

    def by_block(rows: Array) -> tuple[Array, Array, Array]:
        of_eq, of_ineq, box = jnp.split(rows, [eq, eq + ineq])
        return of_eq, of_ineq, box if data.box else jnp.zeros_like(found.x)

    y, z, z_box = by_block(found.y)
    return QPSolution(
        x=found.x,
        value=found.objective
        + (finite_or_zero(penalty) * finite_or_zero(overlap)).sum(),
        status=status.astype(jnp.int32),
        steps=found.steps,
        residual=found.residual,
        history=found.history,
        y=y,
        z=z,
        z_box=z_box,
        violation=Violation(*by_block(abs(found.violation) + overlap)),
    )


def factor_qp(P: Any, G: Any = None, A: Any = None) -> FactoredQP:
    """Does once the work that depends on the matrices alone, for many solves.

    That is the scaling, the test of convexity, and the factorization that the
    active-set method uses. Pass the result to `solve_qp` in place of P. Solves are
    in the dtype of the matrices, and their derivatives reach the matrices through it.
    `jax.vmap` over the vectors alone needs no such step: it factors once by itself.
    Sparse matrices stay sparse, and the kernel analyses their pattern only once.

    Args:
        P: As for `solve_qp`.
        G: The matrix of the inequalities, if any.
        A: The matrix of the equalities, if any.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxopt_suite import qp
        >>> factored = qp.factor_qp(jnp.eye(2), A=jnp.ones((1, 2)))
        >>> for total in (1.0, 3.0):
        ...     print(f"{qp.solve_qp(factored, jnp.zeros(2), b=[total]).x[0]:.2f}")
        0.50
        1.50
    """
    blocks = _arguments.matrices(P, G, A)
    return _factor(blocks, checks.float_dtype(*blocks.entries))


@functools.partial(jit, static_argnames="dtype")
def _factor(blocks: Matrices, dtype: Any) -> FactoredQP:
    eq, ineq, n = blocks.sizes

    def one(*matrices: Any) -> Factors:
        tall = eq + ineq > max(_ACTIVE_SET_ROWS, 2 * n)
        return factorize(make_form(*matrices, box=True), gram=True, tall=tall)

    matrices = _arguments.converted(blocks, dtype, keep_sparse=blocks.best_sparse)
    if blocks.best_sparse and not blocks.only_sparse:  # JAX's factors would be dense
        return FactoredQP(matrices, None)
    return FactoredQP(matrices, _kernels.run_looped(one, *lax.stop_gradient(matrices)))
