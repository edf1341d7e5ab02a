"""Recovery of a symmetric matrix of low rank from linear measurements."""

import functools
from collections.abc import Callable
from typing import Any, Literal

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxopt_suite._core import (
    RUNNING,
    Report,
    Solution,
    Status,
    checks,
    first_status,
    iterate,
    refuse_derivative,
)
from jaxopt_suite._kernels import vary_like
from jaxopt_suite._numerics import all_finite, eigh, matmul, safe_norm
from jaxopt_suite._numerics.least_size import least_size
from jaxopt_suite.manifolds._arguments import ratio
from jaxopt_suite.manifolds._factors import polar_factor, symmetric
from jaxopt_suite.manifolds._sensing_operator import scaled
from jaxopt_suite.manifolds._sensing_steps import Iterate, Sensing
from jaxopt_suite.manifolds._stiefel import Retraction, Stiefel
from jaxopt_suite.manifolds._weight_norm import WeightNormFactor, factor_of

_NO_DERIVATIVE = "matrix_sensing has no derivative: its factors are not unique."
# How many times its share of the tolerance one of many measurements may miss by.
_OUTLIER = 10


class SensingSolution(Solution):
    """The result of `matrix_sensing`.

    x is the m by m matrix, and the value is a quarter of the squared misfit.

    Attributes:
        factor: The same matrix as a `WeightNormFactor`. Under noise it may be
            indefinite, which `factor.clipped()` mends.
        rank: The number of its eigenvalues that stand out from the misfit.
        fitted: Whether the misfit is within the tolerance. A success without this is
            a fit to measurements that no such matrix explains.
    """

    factor: WeightNormFactor
    rank: Array
    fitted: Array


def matrix_sensing(
    operator: ArrayLike | Callable[..., Array],
    y: ArrayLike,
    rank: int,
    *,
    key: Array,
    size: int | None = None,
    args: tuple[Any, ...] = (),
    method: Literal["weight_norm", "factored_gd"] = "weight_norm",
    learning_rate: ArrayLike = 0.5,
    magnitude_learning_rate: ArrayLike | None = None,
    retraction: Retraction | None = None,
    init: SensingSolution | None = None,
    rtol: ArrayLike | None = None,
    atol: ArrayLike | None = None,
    max_steps: int = 5000,
    history: bool = False,
    progress: bool = False,
) -> SensingSolution:
    """Recovers a symmetric matrix A from `y = M(A)`, given only a bound on its rank.

    With `E = M*(M(X Theta X^T) - y)`, the method "weight_norm" alternates::

        X      <- retract(X, -learning_rate * tangent part of E X Theta)
        Theta  <- Theta - magnitude_learning_rate / 2 * X^T E X,  at the new X

    It converges linearly from a random start. The baseline "factored_gd" descends on a
    plain factor of a positive semidefinite A, and slows to 1/t if the rank is too high.
    M and y are scaled first, so the rates have no units. A step that raises the misfit
    is taken back, and the rates are lowered.

    `SOLVED` means a misfit of at most `atol + rtol * norm(y)`, or a stationary point:
    `norm(E X)` at most `rtol` times the misfit. One that leaves out a larger eigenvalue
    than it holds is `STALLED`. Without `atol`, each measurement must also fit by its
    own terms. `FINISHED` means that what is left looks like noise: the gradients are
    below 1% of the misfit, and no eigenvalue of E stands out.
    `INVALID_INPUT` means an operator that is not linear, or that a few measurements or
    a common offset dominate: scale and centre them. There is no derivative.

    Args:
        operator: The matrices M_i, of shape (n, m, m), with `y[i] = (M_i * A).sum()`.
            Or a linear function `operator(A, *args)` that returns an array like y.
        y: The measurements.
        rank: A bound on A's rank, at most m. Choose it above the true rank: at that
            rank the method can stall.
        key: A random key, for the start.
        size: m, which a function needs.
        args: More arguments for that function.
        method: "weight_norm" or "factored_gd".
        learning_rate: For the direction, or the plain factor.
        magnitude_learning_rate: By default 1. The paper's 2 needs many measurements.
        retraction: "polar", the default, "qr" or "cayley".
        init: An earlier solution to start from.
        rtol: The relative tolerance. Giving one turns the test for noise off.
        atol: The misfit to stop at, such as the noise's norm.
        max_steps: The step limit.
        history: Whether to record the value and the residual at each step.
        progress: Whether to show a bar.

    Returns:
        The solution. Its residual is the misfit over `norm(y)`.

    Examples:
        >>> import jax
        >>> import numpy as np
        >>> from jaxopt_suite import manifolds
        >>> matrices = np.random.default_rng(0).normal(size=(60, 4, 4))
        >>> y = matrices[:, 0, 0] * 3  # A has one entry
        >>> found = manifolds.matrix_sensing(matrices, y, 2, key=jax.random.key(0))
        >>> print(f"{found.check().x[0, 0]:.1f}", found.rank)
        3.0 1

    References:
        "On the Benefits of Weight Normalization for Overparameterized Matrix Sensing",
        arXiv 2510.01175.
    """
    y = checks.real_array("y", y)
    if callable(operator):
        m, dtype, given = checks.count("size", size, 1), checks.float_dtype(y), operator
    else:
        given = checks.real_array("operator", operator)
        m = given.shape[-1] if given.ndim else 0
        checks.shape("operator", given, "n", m, m)
        checks.shape("y", y, len(given), because="to match the operator")
        if size not in (None, m):
            raise ValueError(f"size must be the operator's, {m}, got {size}.")
        if checks.arguments(args):
            raise ValueError(
                "args is for an operator that is a function, got an array."
            )
        dtype = checks.float_dtype(given, y)
        given = jnp.asarray(given, dtype)
    if y.size == 0:
        raise ValueError(f"y must hold at least one number, got shape {y.shape}.")
    if checks.count("rank", rank, 1) > m:
        raise ValueError(f"rank must be at most the matrix's size, {m}, got {rank}.")
    checks.choice("method", method, ("weight_norm", "factored_gd"))
    own = {"magnitude_learning_rate": magnitude_learning_rate, "retraction": retraction}
    for name, value in own.items():
        if value is not None and method != "weight_norm":
            raise ValueError(f'{name} is for method="weight_norm", got {method!r}.')
    if magnitude_learning_rate is None:
        magnitude_learning_rate = 1.0
    rates = {
        "learning_rate": learning_rate,
        "magnitude_learning_rate": magnitude_learning_rate,
    }
    start = None
    if init is not None:
        checks.instance("init", init, SensingSolution, "an earlier SensingSolution")
        checks.shape("init.factor.direction", init.factor.direction, m, rank)
        start = jax.tree.map(lambda x: jnp.asarray(x, dtype), init.factor)
    return _recover(
        given,
        checks.arguments(args),
        jnp.asarray(y, dtype),
        checks.key(key),
        start,
        [jnp.asarray(checks.scalar(k, x, ends="()"), dtype) for k, x in rates.items()],
        checks.tolerances(rtol, atol, dtype),
        Stiefel(m, rank, retraction="polar" if retraction is None else retraction),
        method == "factored_gd",
        rtol is None,
        **checks.loop_options(max_steps, history, progress),
    )


@eqx.filter_jit
def _recover(
    operator: Any,
    args: tuple[Any, ...],
    y: Array,
    key: Array,
    start: WeightNormFactor | None,
    rates: list[Array],
    tolerances: tuple[Array, Array],
    stiefel: Stiefel,
    factored: bool,
    stop_at_noise: bool,
    **options: Any,
) -> SensingSolution:
    probe_key, key = jax.random.split(key)
    measure, gain, norm, rows, sound = scaled(operator, args, y, stiefel.m, probe_key)
    # Whatever the operator holds or closes over has reached these.
    y, gain, norm, rows, start, rates, (rtol, atol) = refuse_derivative(
        (y, gain, norm, rows, start, rates, tolerances), _NO_DERIVATIVE
    )
    problem = Sensing(measure, y / gain / norm, *rates)
    settings, size = jnp.stack([*rates, rtol, atol]), safe_norm(problem.y)
    status = first_status(
        (~all_finite(problem.y, gain, norm, settings), Status.NON_FINITE),
        (
            (settings < 0).any() | (settings[:2] == 0).any() | ~sound,
            Status.INVALID_INPUT,
        ),
    )
    identity = jnp.eye(stiefel.r, dtype=y.dtype)
    if start is None:
        x = polar_factor(jax.random.normal(key, (stiefel.m, stiefel.r), y.dtype))
        theta = 0 * identity
        if factored:
            x, theta = jnp.where(size == 0, 0, 0.1 * x), identity
    else:
        x, theta = start.direction, symmetric(start.magnitude) / norm
        if factored:
            values, vectors = eigh(theta)
            x, theta = matmul(x, vectors) * jnp.sqrt(abs(values)), identity
    size = jnp.where(size == 0, 1, size)
    tolerance = rtol + atol / gain / norm / size

    def each_fits(state: Iterate) -> Array:
        """A small misfit can be a large block's alone."""
        matrix = matmul(matmul(state.x, state.theta), state.x.T)
        roots = jnp.sqrt(safe_norm(matrix, 1))
        draws = jax.random.normal(probe_key, (4, *matrix.shape), y.dtype)
        probes = (draws + draws.mT) * jnp.outer(roots, roots)
        terms = safe_norm(lax.map(measure, probes), 0) / 8**0.5
        terms = jnp.maximum(terms, least_size(abs(problem.y).ravel()))
        return (abs(measure(matrix) - problem.y) <= _OUTLIER * tolerance * terms).all()

    def report(state: Iterate) -> Report:
        residual, slope = state.misfit / size, safe_norm(matmul(state.pull, state.x))
        stationary = slope <= rtol * state.misfit * safe_norm(state.x) / stiefel.r
        stuck, finished = state.damping < 1e-6, False
        if not factored:
            saddle = state.is_saddle(stationary)
            stationary, stuck = stationary & ~saddle, stuck | saddle
        if stop_at_noise and not factored:
            unsolved = (residual > tolerance) & ~stationary
            finished = unsolved & state.looks_like_noise(y.size)
        own = first_status(
            (status != RUNNING, status),
            (finished, Status.FINISHED),
            (stuck, Status.STALLED),
        )
        value = (state.misfit * gain * norm / 2) ** 2
        due = (residual <= tolerance) & (atol == 0) & problem.y.any()
        lopsided = state.only_if(due, lambda: ~each_fits(state))
        allowed = jnp.where(stationary, residual, tolerance)
        allowed = jnp.where(lopsided & ~stationary, -1, allowed)
        return Report(state, value, residual, allowed, own)

    step = functools.partial(problem.weight_norm_step, stiefel)
    found, _ = iterate(
        problem.factored_step if factored else step,
        report,
        problem.at(*vary_like((x, theta, jnp.ones((), y.dtype)), settings)),
        name="matrix_sensing",
        best_by="last",
        **options,
    )
    x, theta = found.x.x, found.x.theta
    if factored:
        direction = polar_factor(x)
        root = matmul(direction.T, x)
        x, theta = direction, matmul(root, root.T)
    level = 2 * found.x.misfit + 100 * jnp.finfo(y.dtype).eps
    factor = factor_of(x, norm * theta)
    # A small misfit can be the large measurements' alone, so each is held to its size.
    errors = ratio(measure(matmul(matmul(x, theta), x.T)) - problem.y, rows)
    uneven = safe_norm(errors) > 100 * tolerance * safe_norm(ratio(problem.y, rows))
    fitted = found.residual <= tolerance
    hollow = fitted & uneven & (atol == 0) & problem.y.any()
    return SensingSolution(
        factor(),
        found.value,
        jnp.where(hollow, jnp.int32(Status.STALLED), found.status),
        found.steps,
        found.residual,
        found.history,
        factor,
        (abs(eigh(theta)[0]) > level).sum(dtype=jnp.int32),
        fitted & ~hollow & (found.status == Status.SOLVED),
    )
