"""Recovery of a symmetric matrix of low rank from linear measurements y = M(A).

"On the Benefits of Weight Normalization for Overparameterized Matrix Sensing", arXiv
2510.01175. It writes A = X Theta X', with X' X = I. For E = M*(M(A) - y), a step is

    X+     = Retract(X, -eta * tangent part of E X Theta),
    Theta+ = Theta - mu / 2 * X+' E X+,    with E taken at X+.

That is `WeightNormDescent.step`. `FactoredDescent.step` is the paper's baseline.
"""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from jax.typing import ArrayLike

from jaxopt_suite._core import (
    RUNNING,
    Method,
    Problem,
    Report,
    Solution,
    Status,
    checks,
    first_status,
    is_valid,
    only_if,
    refuse_derivative,
    settings,
    solve,
    vjp,
)
from jaxopt_suite._numerics import (
    all_finite,
    eigh,
    largest_eigenvalue,
    matmul,
    ratio,
    safe_norm,
)
from jaxopt_suite._numerics.least_size import least_size
from jaxopt_suite.manifolds._matrices import polar_factor, symmetric
from jaxopt_suite.manifolds._stiefel import Retraction, Stiefel, tangent_part

# The rates are multiplied by the first number after a step that raised the misfit, and
# the run has stalled once their factor is below the second.
_SHRINK, _LEAST_FACTOR = 0.7, 1e-6
# By how many times its part of the tolerance one of many measurements may miss.
_OUTLIER = 10


class WeightNormFactor(eqx.Module):
    """The m by m matrix `X @ Theta @ X.T`, for use under any loss.

    X has orthonormal columns and starts at random. Theta is symmetric and starts at 0.
    Train X with `optimizers.riemannian_sgd` on a `Stiefel` manifold, and Theta with any
    optimizer. That updates both at once, where `matrix_sensing` alternates.

    Args:
        m: The matrix's size.
        r: The number of X's columns. Choose it above the rank that is sought.
        key: A random key.

    Attributes:
        direction: X, of shape (m, r).
        magnitude: Theta, of shape (r, r). Only its symmetric part counts.

    Examples:
        >>> import jax
        >>> from jaxopt_suite import manifolds
        >>> factor = manifolds.WeightNormFactor(5, 2, key=jax.random.key(0))
        >>> factor().shape, factor.direction.shape
        ((5, 5), (5, 2))

    References:
        "On the Benefits of Weight Normalization for Overparameterized Matrix Sensing",
        arXiv 2510.01175.
    """

    direction: Array
    magnitude: Array

    def __init__(self, m: int, r: int, *, key: Array) -> None:
        self.direction = Stiefel(m, r).random_point(key)
        self.magnitude = jnp.zeros((r, r), self.direction.dtype)

    def __call__(self, *, key: Array | None = None) -> Array:
        """Returns the matrix."""
        del key
        return symmetric(
            matmul(matmul(self.direction, self.magnitude), self.direction.T)
        )

    def clipped(self) -> "WeightNormFactor":
        """Returns the nearest positive semidefinite factor; not differentiable."""
        reason = "WeightNormFactor.clipped has no derivative."
        values, vectors = eigh(symmetric(refuse_derivative(self.magnitude, reason)))
        magnitude = matmul(vectors * jnp.maximum(values, 0), vectors.T)
        return eqx.tree_at(lambda factor: factor.magnitude, self, magnitude)


def _factor_of(direction: Array, magnitude: Array) -> WeightNormFactor:
    """Returns the module that holds two arrays."""
    m, r = direction.shape
    empty = eqx.filter_eval_shape(WeightNormFactor, m, r, key=jax.random.key(0))
    return jax.tree.unflatten(jax.tree.structure(empty), (direction, magnitude))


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


class _Measurements(Problem):
    operator: Any
    args: tuple[Any, ...]
    y: Array
    key: Array

    @property
    def dtype(self) -> np.dtype:
        return self.y.dtype


class _State(NamedTuple):
    x: Array
    theta: Array
    misfit: Array  # |M(A) - y|
    gradient: Array  # E
    rate_factor: Array

    @property
    def matrix(self) -> Array:
        return matmul(matmul(self.x, self.theta), self.x.T)


class _Scaled(NamedTuple):
    """The problem, scaled so that M is near an isometry and A has a norm near 1."""

    measure_fn: Callable[[Array], Array]
    y: Array
    operator_scale: Array
    matrix_scale: Array
    row_scales: Array  # of each measurement, roughly
    status: Array  # of the input
    probe_key: Array
    start_key: Array

    def at(self, x: Array, theta: Array, rate_factor: Array) -> _State:
        """Applies the operator and its adjoint once."""
        matrix = matmul(matmul(x, theta), x.T)
        residual, adjoint_fn = vjp(lambda a: self.measure_fn(a) - self.y, matrix)
        gradient = symmetric(adjoint_fn(residual))
        return _State(x, theta, safe_norm(residual), gradient, rate_factor)

    @property
    def size(self) -> Array:
        """What the misfit is relative to."""
        return jnp.where(self.y.any(), safe_norm(self.y), 1)


class WeightNormDescent(Method):
    """The method. Its settings are the arguments of `matrix_sensing`."""

    name, best_by = "matrix_sensing", "last"
    solution = resumes = SensingSolution

    stiefel: Stiefel
    stops_at_noise: bool
    learning_rate: settings.Real = settings.positive()
    magnitude_learning_rate: settings.Real = settings.real(ends="()", if_none=1.0)
    rtol: settings.Real = settings.rtol()
    atol: settings.Real = settings.atol()

    def step(self, problem: _Scaled, state: _State) -> _State:
        x, theta, factor = state.x, state.theta, state.rate_factor
        eta, mu = factor * self.learning_rate, factor * self.magnitude_learning_rate
        g = tangent_part(x, matmul(matmul(state.gradient, x), theta))
        x = self.stiefel.retract(x, -eta * g)
        e = problem.at(x, theta, factor).gradient
        theta = symmetric(theta - mu / 2 * matmul(x.T, matmul(e, x)))
        return _unless_worse(problem, state, problem.at(x, theta, factor))

    def prepare(self, problem: _Measurements, x: None) -> _Scaled:
        return _scaled(problem, self.stiefel.m)

    def init(self, problem: _Scaled, x: None, warm: SensingSolution | None) -> _State:
        m, r, dtype = self.stiefel.m, self.stiefel.r, problem.y.dtype
        if warm is None:
            direction = polar_factor(
                jax.random.normal(problem.start_key, (m, r), dtype)
            )
            theta = None
        else:
            direction = warm.factor.direction
            checks.shape("init.factor.direction", direction, m, r)
            theta = symmetric(warm.factor.magnitude) / problem.matrix_scale
        return problem.at(*self._start(problem, direction, theta), jnp.ones((), dtype))

    def _start(
        self, problem: _Scaled, x: Array, theta: Array | None
    ) -> tuple[Array, Array]:
        """Returns the first X and Theta. `theta` is None at a cold start."""
        return x, jnp.zeros((self.stiefel.r,) * 2, x.dtype) if theta is None else theta

    def _normalized(self, state: _State) -> _State:
        """Returns the same matrix with an orthonormal X."""
        return state

    def _is_saddle(self, state: _State, stationary: Array) -> Array:
        """Whether a stationary X lacks a direction stronger than its weakest."""
        return only_if(
            stationary,
            lambda: (
                _spectral_norm(state.gradient) > 2 * abs(eigh(state.theta)[0]).min()
            ),
            jnp.array(False),
        )

    def _tolerance(self, problem: _Scaled) -> Array:
        atol = self.atol / problem.operator_scale / problem.matrix_scale
        return self.rtol + atol / problem.size

    def report(self, problem: _Scaled, state: _State) -> Report:
        residual, tolerance = state.misfit / problem.size, self._tolerance(problem)
        slope = safe_norm(matmul(state.gradient, state.x))
        stationary = (
            slope <= self.rtol * state.misfit * safe_norm(state.x) / self.stiefel.r
        )
        saddle = self._is_saddle(state, stationary)
        stationary &= ~saddle
        finished = self.stops_at_noise and (
            (residual > tolerance)
            & ~stationary
            & _looks_like_noise(state, problem.y.size)
        )
        status = first_status(
            (problem.status != RUNNING, problem.status),
            (finished, Status.FINISHED),
            (saddle | (state.rate_factor < _LEAST_FACTOR), Status.STALLED),
        )
        fits = residual <= tolerance
        due = fits & (self.atol == 0) & problem.y.any()
        fits = only_if(due, lambda: _each_fits(problem, state, tolerance), fits)
        value = (state.misfit * problem.operator_scale * problem.matrix_scale / 2) ** 2
        return Report(state, value, residual, stationary | fits, status)

    def fields(
        self, problem: _Scaled, found: Solution, state: _State
    ) -> dict[str, Any]:
        state, y, rows = self._normalized(found.x), problem.y, problem.row_scales
        tolerance = self._tolerance(problem)
        factor = _factor_of(state.x, problem.matrix_scale * state.theta)
        level = 2 * state.misfit + 100 * jnp.finfo(y.dtype).eps
        # A small misfit may hide the small measurements, so test them in their scales.
        errors = ratio(problem.measure_fn(state.matrix) - y, rows)
        uneven = safe_norm(errors) > 100 * tolerance * safe_norm(ratio(y, rows))
        fitted = found.residual <= tolerance
        uneven &= fitted & (self.atol == 0) & y.any() & is_valid(found.status)
        return {
            "x": factor(),
            "status": jnp.where(uneven, jnp.int32(Status.STALLED), found.status),
            "factor": factor,
            "rank": (abs(eigh(state.theta)[0]) > level).sum(dtype=jnp.int32),
            "fitted": fitted & ~uneven & (found.status == Status.SOLVED),
        }

    def refusal(self, problem: _Measurements) -> str:
        return "matrix_sensing has no derivative: its factors are not unique."


class FactoredDescent(WeightNormDescent):
    """Gradient descent on A = X X', from a small X. Theta stays the identity."""

    def step(self, problem: _Scaled, state: _State) -> _State:
        eta = state.rate_factor * self.learning_rate
        x = state.x - eta * matmul(state.gradient, state.x)
        return _unless_worse(
            problem, state, problem.at(x, state.theta, state.rate_factor)
        )

    def _start(
        self, problem: _Scaled, x: Array, theta: Array | None
    ) -> tuple[Array, Array]:
        identity = jnp.eye(self.stiefel.r, dtype=x.dtype)
        if theta is None:
            return jnp.where(problem.y.any(), 0.1 * x, 0), identity
        values, vectors = eigh(theta)
        return matmul(x, vectors) * jnp.sqrt(abs(values)), identity

    def _normalized(self, state: _State) -> _State:
        direction = polar_factor(state.x)
        root = matmul(direction.T, state.x)
        return state._replace(x=direction, theta=matmul(root, root.T))

    def _is_saddle(self, state: _State, stationary: Array) -> Array:
        return jnp.array(False)


def _unless_worse(problem: _Scaled, old: _State, new: _State) -> _State:
    """Takes back a step that raised the misfit, and shortens the later ones."""
    rounding = 8 * jnp.finfo(problem.y.dtype).eps * safe_norm(problem.y)
    again = old._replace(rate_factor=_SHRINK * old.rate_factor)
    return optax.tree.where(new.misfit <= old.misfit + rounding, new, again)


def _spectral_norm(matrix: Array) -> Array:
    """Estimates a symmetric matrix's norm from below."""
    return largest_eigenvalue(lambda v: matmul(matrix, v), 0 * matrix[0])[0]


def _looks_like_noise(state: _State, n: int) -> Array:
    """Gaussian noise gives E a norm of `sqrt(2 m / n)` times the misfit."""
    moment = matmul(state.gradient, state.x)
    slopes = matmul(moment, state.theta), matmul(state.x.T, moment)
    level = min(1.5 * (2 * len(state.x) / n) ** 0.5, 0.5) * state.misfit
    return only_if(
        jnp.hypot(*map(safe_norm, slopes)) < 0.01 * state.misfit,
        lambda: _spectral_norm(state.gradient) < level,
        jnp.array(False),
    )


def _each_fits(problem: _Scaled, state: _State, tolerance: Array) -> Array:
    """Compares each error with its own terms, which a large block of A can hide."""
    matrix, y = state.matrix, problem.y
    roots = jnp.sqrt(safe_norm(matrix, 1))
    draws = jax.random.normal(problem.probe_key, (4, *matrix.shape), y.dtype)
    samples = (draws + draws.mT) * jnp.outer(roots, roots)
    terms = safe_norm(lax.map(problem.measure_fn, samples), 0) / 8**0.5
    terms = jnp.maximum(terms, least_size(abs(y).ravel()))
    return (abs(problem.measure_fn(matrix) - y) <= _OUTLIER * tolerance * terms).all()


def _dense(matrices: Array) -> Callable[[Array], Array]:
    """Measures a symmetric matrix by its upper triangle, which halves the work."""
    rows, columns = np.triu_indices(matrices.shape[1])
    packed = matrices[:, rows, columns] + matrices[:, columns, rows]
    packed = jnp.where(rows == columns, packed / 2, packed)
    return lambda matrix: matmul(packed, matrix[rows, columns])


def _scaled(problem: _Measurements, m: int) -> _Scaled:
    """Probes the operator with a few random matrices."""
    operator, y = problem.operator, problem.y
    dense = None if callable(operator) else _dense(operator)

    def measure(matrix: Array) -> Array:
        if dense:
            return dense(matrix)
        name, result = "the result of operator", operator(matrix, *problem.args)
        result = checks.shaped(name, result, *y.shape, because="to match y")
        return jnp.asarray(result, y.dtype)

    probe_key, start_key = jax.random.split(problem.key)
    draws = jax.random.normal(probe_key, (8, m, m), y.dtype)
    draws += draws.mT
    images = lax.map(measure, draws)
    scale = safe_norm(images) / safe_norm(draws)
    is_zero, scale = scale == 0, jnp.where(scale == 0, 1, scale)
    images /= scale
    _, adjoint_fn = vjp(lambda a: measure(a) / scale - y, jnp.zeros((m, m), y.dtype))

    def adjoint(measurements: Array) -> Array:
        return symmetric(adjoint_fn(measurements))

    norm = _spectral_norm(adjoint(ratio(y, safe_norm(y)))) * safe_norm(y) / scale
    norm = jnp.where(norm == 0, 1, norm)
    nonlinearity = safe_norm(measure(-2 * draws[0]) / scale + 2 * images[0])
    linear = nonlinearity <= 1e-3 * safe_norm(images)
    # tr(N)^2 / tr(N^2) counts the directions that N = M*M sees. Rank 1 alone needs m.
    coverage = ratio(safe_norm(draws), safe_norm(lax.map(adjoint, images))) ** 2
    usable = linear & (is_zero | (coverage * (m + 1) >= 1))
    target = y / scale / norm
    status = first_status(
        (~all_finite(target, scale, norm), Status.NON_FINITE),
        (~usable, Status.INVALID_INPUT),
    )
    rows = safe_norm(images, 0)
    return _Scaled(
        lambda matrix: measure(matrix) / scale,
        target,
        scale,
        norm,
        rows,
        status,
        probe_key,
        start_key,
    )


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
    stiefel = Stiefel(m, rank, retraction="polar" if retraction is None else retraction)
    kind = FactoredDescent if method == "factored_gd" else WeightNormDescent
    stops_at_noise = rtol is None and method == "weight_norm"
    descent = kind(
        stiefel, stops_at_noise, learning_rate, magnitude_learning_rate, rtol, atol
    )
    problem = _Measurements(
        given, checks.arguments(args), jnp.asarray(y, dtype), checks.key(key)
    )
    return solve(descent, problem, init, max_steps, history, progress)
