"""Gradient descent preconditioned by the Gauss-Newton matrix.

Jiang, Voronin, Cyr and Southworth, "On the Convergence Behavior of Preconditioned
Gradient Descent Toward the Rich Learning Regime", ICLR 2026, arXiv 2601.03162.

With J the model's Jacobian, H the loss's Hessian in the outputs and g the gradient,

    x <- x - learning_rate (mu I + J' H J)^-1 g.

`_precondition` solves that system, and `_armijo` is our line search. The paper's switch
to Adam is in `_switch`, and its measures of spectral bias end this file.
"""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from jaxopt_suite._core import (
    checks,
    filter_jit,
    flatten,
    jit,
    per_device,
    refuse_derivative,
)
from jaxopt_suite._numerics import (
    GaussNewton,
    backtrack,
    conjugate_gradients,
    eigh,
    largest_eigenvalue,
    matmul,
    method_for,
    safe_norm,
)
from jaxopt_suite.optimizers._common import at_step, check_params, scale_by_rate
from jaxopt_suite.optimizers._sharding import replicated, sharded_like
from jaxopt_suite.optimizers._wrappers import refuse_accumulation

Method = Literal["auto", "primal", "dual", "eigh", "cg"]
_Fn = Callable[[Any], Any]
# The sufficient decrease c1 of Nocedal and Wright (section 3.1), and the most trials.
_ARMIJO, _HALVINGS = 1e-4, 30


class ScaleByGaussNewtonState(NamedTuple):
    """The state of `scale_by_gauss_newton`.

    Attributes:
        count: The number of updates.
        rejected: How many of them were not finite, and were replaced by 0.
        damping: The absolute damping of the last one.
        direction: The last one as a vector, where conjugate gradients start.
        eigenvector: Where the power iteration starts, if the damping is relative.
    """

    count: Array
    rejected: Array
    damping: Array
    direction: Array | None
    eigenvector: Array | None


def _precondition(
    curvature: GaussNewton, g: Array, mu: Array, method: str, cutoff: Array, **cg: Any
) -> Array:
    """Returns (mu I + J' H J)^-1 g. `cg` has the options of conjugate gradients."""
    if method == "auto":
        method = method_for(curvature.outputs.size, g.size)
    if method == "primal":
        return curvature.solve_primal(g, mu)
    if method == "dual":
        return curvature.solve_dual(g, mu)
    if method == "eigh":
        return curvature.solve_truncated(g, mu, cutoff)
    return conjugate_gradients(lambda v: curvature.matvec(v) + mu * v, g, **cg).x


def _flatten(name: str, tree: Any, dtype: Any = None) -> tuple[Array, _Fn]:
    """As `flatten`, with a way back that restores the sharding."""
    vector, unflatten = flatten(name, replicated(tree), dtype)
    return vector, lambda vector: sharded_like(unflatten(vector), tree)


class _Problem:
    """The user's functions, on vectors."""

    def __init__(self, params: Any, extra_args: dict[str, Any]) -> None:
        check_params("Gauss-Newton", params)
        advice = "Give it functions of the whole batch, and update once."
        refuse_accumulation("Gauss-Newton", "residual_fn or model_fn", advice)
        names = "residual_fn", "model_fn", "loss_fn"
        given = [name for name in names if extra_args.get(name) is not None]
        if given not in (["residual_fn"], ["model_fn", "loss_fn"]):
            raise TypeError(
                "update needs either residual_fn, or model_fn and loss_fn, got "
                f"{' and '.join(given) or 'none of them'}."
            )
        for name in given:
            checks.function(name, extra_args[name])
        self._name, self._model_fn = given[0], extra_args[given[0]]
        self._loss_fn: _Fn | None = extra_args.get("loss_fn")
        self.x, self._as_params = _flatten("params", params)

    def _outputs(self, x: Array) -> Array:
        outputs = self._model_fn(self._as_params(x))
        outputs, self._as_outputs = _flatten(f"{self._name}'s result", outputs, x.dtype)
        return outputs

    def _loss(self, outputs: Array) -> Array:
        if self._loss_fn is None:
            return (outputs**2).sum() / 2
        loss = self._loss_fn(self._as_outputs(outputs))
        return checks.shaped("loss_fn's result", loss).astype(outputs.dtype)

    def value(self, x: Array) -> Array:
        return self._loss(self._outputs(x))

    def curvature(self, gradient: Array) -> GaussNewton:
        loss_fn = None if self._loss_fn is None else self._loss
        # The matrix is summed over devices only if the gradient was.
        return GaussNewton(
            self._outputs, per_device(lambda _: gradient, self.x), loss_fn
        )


def scale_by_gauss_newton(
    damping: optax.ScalarOrSchedule = 1e-3,
    *,
    relative: bool = False,
    method: Method = "auto",
    cutoff: ArrayLike | None = None,
    cg_steps: int = 20,
    cg_rtol: ArrayLike = 1e-4,
) -> optax.GradientTransformationExtraArgs:
    """Multiplies the gradient by the inverse of the damped Gauss-Newton matrix.

    With J the Jacobian of the model and H the Hessian of the loss in its outputs::

        u = (damping * I + J.T @ H @ J)^-1 g

    `update(grads, state, params, ...)` takes one of two descriptions of the loss, and
    `grads` must be the gradient of that same loss, not of a multiple of it:

    - `residual_fn(params)`, for **half the sum** of the squared residuals. H is I.
    - `model_fn(params)` and `loss_fn(outputs)`, for any loss that is convex in the
      outputs. This is the generalised Gauss-Newton matrix.

    Residuals and outputs may be pytrees. These functions describe one batch, so it
    refuses to run in `optax.MultiSteps`. Under `optax.masked` they get the masked tree.

    If a finite gradient gives an update that is not finite, 0 is returned and the
    state's `rejected` counts it. `cg_steps` is static for `inject_hyperparams`.

    Args:
        damping: Added to each eigenvalue, or a schedule of that.
        relative: Whether `damping` and `cutoff` are fractions of the largest
            eigenvalue, which a power iteration follows from step to step.
        method: "primal" factors a matrix as large as the parameters, and "dual" one as
            large as the outputs. "eigh" inverts only the eigenvalues above `cutoff`.
            "cg" runs conjugate gradients from the last update, and forms no matrix.
            "auto" takes "eigh" if there is a cutoff, else the smaller factorization up
            to a side of 2048, else "cg".
        cutoff: Eigenvalues up to this, the squares of J's singular values, get no
            step. Nor do those within rounding of 0.
        cg_steps: The most steps of conjugate gradients in an update.
        cg_rtol: They end sooner at this relative residual.

    Returns:
        The transformation.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxopt_suite import optimizers
        >>> scales, params = jnp.array([1.0, 3.0]), jnp.ones(2)
        >>> core = optimizers.scale_by_gauss_newton(damping=1.0)
        >>> direction, _ = core.update(
        ...     scales**2, core.init(params), params, residual_fn=lambda x: scales * x)
        >>> print(direction.round(3))
        [0.5 0.9]

    References:
        Jiang, Voronin, Cyr and Southworth, "On the Convergence Behavior of
        Preconditioned Gradient Descent Toward the Rich Learning Regime", ICLR 2026.
    """
    checks.scalar_or_schedule("damping", damping)
    checks.flag("relative", relative)
    checks.choice("method", method, ("auto", "primal", "dual", "eigh", "cg"))
    cg_steps = checks.count("cg_steps", cg_steps, 1)
    checks.scalar("cg_rtol", cg_rtol, 0, 1)
    if cutoff is not None:
        checks.scalar("cutoff", cutoff, 0, 1 if relative else float("inf"))
        if method not in ("auto", "eigh"):
            raise ValueError(f'cutoff needs method="eigh", got {method!r}.')
        method = "eigh"
    if method in ("auto", "primal", "dual"):
        checks.in_range('damping, without a cutoff or method="cg",', damping, ends="()")

    def init(params: optax.Params) -> Any:
        x, _ = _flatten("params", params)
        return ScaleByGaussNewtonState(
            count=jnp.zeros((), jnp.int32),
            rejected=jnp.zeros((), jnp.int32),
            damping=jnp.zeros((), x.dtype),
            direction=jnp.zeros_like(x) if method in ("auto", "cg") else None,
            eigenvector=jnp.zeros_like(x) if relative else None,
        )

    def update(
        updates: optax.Updates, state: Any, params: Any = None, **extra_args: Any
    ) -> tuple[optax.Updates, Any]:
        problem = _Problem(params, extra_args)
        g, as_updates = _flatten("updates", updates, problem.x.dtype)
        checks.shape("updates", g, problem.x.size, because="as one vector, like params")
        curvature = problem.curvature(g)
        unit, eigenvector = 1, None
        if relative:
            unit, eigenvector = largest_eigenvalue(curvature.matvec, state.eigenvector)
            eigenvector = jnp.where(jnp.isfinite(unit), eigenvector, 0)
        mu = unit * jnp.asarray(at_step(damping, state.count), g.dtype)
        direction = _precondition(
            curvature,
            g,
            mu,
            method,
            unit * jnp.asarray(0 if cutoff is None else cutoff, g.dtype),
            rtol=jnp.maximum(cg_rtol, 4 * jnp.finfo(g.dtype).eps),
            max_steps=cg_steps,
            # Undamped, nothing would remove a guess's part in the null space.
            guess=None
            if state.direction is None
            else jnp.where(mu > 0, state.direction, 0),
        )
        finite, valid = jnp.isfinite(direction).all(), jnp.isfinite(g).all() & ~(mu < 0)
        direction = jnp.where(finite & valid, direction, 0)
        updates = as_updates(jnp.where(valid, direction, jnp.nan))
        new = ScaleByGaussNewtonState(
            count=jnp.asarray(optax.safe_increment(state.count)),
            rejected=state.rejected + (valid & ~finite),
            damping=mu,
            direction=None if state.direction is None else direction,
            eigenvector=eigenvector,
        )
        return updates, sharded_like(new, state)

    return optax.GradientTransformationExtraArgs(init, update)


def _armijo(problem: _Problem, grads: optax.Updates, updates: optax.Updates) -> Any:
    """Halves the updates until the loss falls enough, or returns 0 if it never does."""
    x = problem.x
    step, as_updates = _flatten("updates", updates, x.dtype)
    value = problem.value(x)
    slope = (_flatten("updates", grads, x.dtype)[0] * step).sum()

    def sufficient(length: Array) -> tuple[tuple[()], Array]:
        change = problem.value(x + length * step) - value
        return (), change <= -_ARMIJO * length * abs(slope)

    found = backtrack(sufficient, jnp.ones((), x.dtype), 0.5, _HALVINGS)
    return as_updates(jnp.where(found.done, found.size, 0) * step)


def _complete(
    core: optax.GradientTransformationExtraArgs,
    learning_rate: optax.ScalarOrSchedule,
    line_search: bool,
) -> optax.GradientTransformationExtraArgs:
    optimizer = optax.chain(core, scale_by_rate(learning_rate))
    if not checks.flag("line_search", line_search):
        return optimizer

    def update(
        updates: optax.Updates, state: Any, params: Any = None, **extra_args: Any
    ) -> tuple[optax.Updates, optax.OptState]:
        step, state = optimizer.update(updates, state, params, **extra_args)
        return _armijo(_Problem(params, extra_args), updates, step), state

    return optax.GradientTransformationExtraArgs(optimizer.init, update)


def levenberg_marquardt(
    learning_rate: optax.ScalarOrSchedule = 1.0,
    damping: optax.ScalarOrSchedule = 1e-3,
    *,
    relative: bool = False,
    method: Method = "auto",
    cg_steps: int = 20,
    cg_rtol: ArrayLike = 1e-4,
    line_search: bool = True,
) -> optax.GradientTransformationExtraArgs:
    """Levenberg-Marquardt with a given damping, for training a network.

    The step is::

        x <- x - learning_rate * (damping * I + J.T @ H @ J)^-1 g

    It shrinks the error along an eigenvector of the kernel with eigenvalue l by the
    fraction `learning_rate * l / (damping + l)`, unless the line search shortens it.
    `update` needs `residual_fn`, or `model_fn` and `loss_fn`: see
    `scale_by_gauss_newton`. `solvers.least_squares_lm` adapts the damping itself.
    `cg_steps` is static for `inject_hyperparams`.

    Args:
        learning_rate: The step size, or a schedule of it.
        damping: Added to each eigenvalue, or a schedule of that.
        relative: Whether `damping` is a fraction of the largest eigenvalue.
        method: As for `scale_by_gauss_newton`.
        cg_steps: The most steps of conjugate gradients in an update.
        cg_rtol: They end sooner at this relative residual.
        line_search: Whether to halve the step until the Armijo condition holds, with
            c1 = 1e-4. After 30 halvings the step is 0. False gives the paper's fixed
            step, which diverges if the rate is too high for the damping.

    Returns:
        The optimizer.

    Examples:
        >>> import jax
        >>> import jax.numpy as jnp
        >>> from jaxopt_suite import optimizers
        >>> def residual_fn(x):
        ...     return jnp.array([1.0, 100.0]) * (x - 2)
        >>> params = jnp.zeros(2)
        >>> grads = jax.grad(lambda x: (residual_fn(x) ** 2).sum() / 2)(params)
        >>> optimizer = optimizers.levenberg_marquardt(1.0, damping=1e-4)
        >>> updates, _ = optimizer.update(
        ...     grads, optimizer.init(params), params, residual_fn=residual_fn)
        >>> print(updates.round(2))
        [2. 2.]

    References:
        Jiang, Voronin, Cyr and Southworth, "On the Convergence Behavior of
        Preconditioned Gradient Descent Toward the Rich Learning Regime", ICLR 2026.
    """
    core = scale_by_gauss_newton(
        damping, relative=relative, method=method, cg_steps=cg_steps, cg_rtol=cg_rtol
    )
    return _complete(core, learning_rate, line_search)


def gauss_newton(
    learning_rate: optax.ScalarOrSchedule = 1.0,
    cutoff: ArrayLike | None = None,
    *,
    relative: bool = False,
    method: Literal["eigh", "cg"] = "eigh",
    cg_steps: int = 20,
    cg_rtol: ArrayLike = 1e-4,
    line_search: bool = True,
) -> optax.GradientTransformationExtraArgs:
    """Undamped Gauss-Newton, which learns all modes above a cutoff at one rate.

    The step is::

        x <- x - learning_rate * pinv(J.T @ H @ J) g

    `update` needs `residual_fn`, or `model_fn` and `loss_fn`: see
    `scale_by_gauss_newton`. `cg_steps` is static for `inject_hyperparams`.

    Args:
        learning_rate: The step size, or a schedule of it.
        cutoff: Eigenvalues up to this get no step. None leaves out only those within
            rounding of 0, which for a network is too few.
        relative: Whether `cutoff` is a fraction of the largest eigenvalue.
        method: "eigh", or "cg", which forms no matrix and takes no cutoff.
        cg_steps: The most steps of conjugate gradients in an update.
        cg_rtol: They end sooner at this relative residual.
        line_search: As for `levenberg_marquardt`.

    Returns:
        The optimizer.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxopt_suite import optimizers
        >>> scales, params = jnp.array([10.0, 1.0, 0.01]), jnp.ones(3)
        >>> optimizer = optimizers.gauss_newton(0.5, cutoff=0.1)
        >>> updates, _ = optimizer.update(
        ...     scales**2, optimizer.init(params), params,
        ...     residual_fn=lambda x: scales * x)
        >>> print((params + updates).round(3))
        [0.5 0.5 1. ]

    References:
        Jiang, Voronin, Cyr and Southworth, "On the Convergence Behavior of
        Preconditioned Gradient Descent Toward the Rich Learning Regime", ICLR 2026.
    """
    checks.choice("method", method, ("eigh", "cg"))
    if checks.flag("relative", relative) and cutoff is None:
        raise ValueError("relative needs a cutoff, got None.")
    core = scale_by_gauss_newton(
        0.0,
        relative=relative,
        method=method,
        cutoff=cutoff,
        cg_steps=cg_steps,
        cg_rtol=cg_rtol,
    )
    return _complete(core, learning_rate, line_search)


def empirical_ntk(
    model_fn: Callable[..., Any], params: Any, *, args: tuple[Any, ...] = ()
) -> Array:
    """Returns the neural tangent kernel K = J @ J.T, with J the model's Jacobian.

    Gradient descent on the squared error shrinks it along each eigenvector of K at a
    rate proportional to the eigenvalue. J is formed whole.

    Args:
        model_fn: `model_fn(params, *args)` gives the outputs on a batch, as an array or
            a pytree. Flattened, its m entries number the rows and columns.
        params: A pytree of arrays.
        args: More arguments for `model_fn`.

    Returns:
        The kernel, of shape (m, m).

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxopt_suite import optimizers
        >>> inputs = jnp.array([[1.0, 0.0], [1.0, 2.0]])
        >>> print(optimizers.empirical_ntk(lambda w: inputs @ w, jnp.zeros(2)))
        [[1. 1.]
         [1. 5.]]
    """
    checks.function("model_fn", model_fn)
    params = jax.tree.map(lambda x: checks.real_array("params", x), params)
    return _kernel(model_fn, params, checks.arguments(args))


@filter_jit
def _kernel(model_fn: Callable[..., Any], params: Any, args: tuple[Any, ...]) -> Array:
    x, as_params = _flatten("params", params)

    def outputs(x: Array) -> Array:
        return _flatten("model_fn's result", model_fn(as_params(x), *args), x.dtype)[0]

    jacobian = GaussNewton(outputs, per_device(outputs, x)).jacobian()
    return matmul(jacobian, jacobian.T)


def mode_errors(residuals: ArrayLike, kernel: ArrayLike) -> tuple[Array, Array]:
    """Returns a kernel's eigenvalues, and the residuals' size along each eigenvector.

    Args:
        residuals: Of shape (..., m), such as one row for each step of training.
        kernel: A symmetric matrix of shape (m, m), such as `empirical_ntk` gives. It
            has no derivative, as eigenvectors of equal eigenvalues have none.

    Returns:
        The eigenvalues, largest first, and the errors in that order, of shape (..., m).

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxopt_suite import optimizers
        >>> kernel = jnp.diag(jnp.array([1.0, 9.0]))
        >>> print(*optimizers.mode_errors(jnp.array([3.0, -4.0]), kernel))
        [9. 1.] [4. 3.]
    """
    errors, matrix = checks.floats(residuals=residuals, kernel=kernel)
    checks.shape("residuals", errors, ..., "m")
    checks.shape("kernel", matrix, *2 * errors.shape[-1:], because="to match residuals")
    return _mode_errors(errors, matrix)


@jit
def _mode_errors(residuals: Array, kernel: Array) -> tuple[Array, Array]:
    reason = "mode_errors has no derivative in the kernel: apply stop_gradient to it."
    values, vectors = eigh(refuse_derivative(kernel, reason))
    return values, abs(matmul(residuals, vectors))


def frequency_errors(
    residuals: ArrayLike, points: ArrayLike, frequencies: ArrayLike
) -> Array:
    """Returns the amplitude of the residuals at each frequency.

    For a frequency f that is `2 * abs(mean(r * exp(-2j * pi * f . x)))`, and half of
    it at f = 0. The waves are told apart exactly if they are orthogonal on the points.

    Args:
        residuals: Of shape (..., m), such as one row for each step of training.
        points: Where they were taken, of shape (m,) or (m, d).
        frequencies: In cycles per unit of length, of shape (k,) or (k, d).

    Returns:
        The amplitudes, of shape (..., k).

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxopt_suite import optimizers
        >>> x = jnp.arange(16) / 16
        >>> residuals = 1 + 3 * jnp.sin(4 * jnp.pi * x + 0.5)
        >>> print(optimizers.frequency_errors(residuals, x, [0, 1, 2]).round(3))
        [1. 0. 3.]
    """
    errors, x, waves = checks.floats(
        residuals=residuals, points=points, frequencies=frequencies
    )
    checks.shape("residuals", errors, ..., "m")
    space = x.shape[1:2]
    checks.shape("points", x, errors.shape[-1], *space, because="to match residuals")
    checks.shape("frequencies", waves, "k", *space, because="to match points")
    if not space:
        x, waves = x[:, None], waves[:, None]
    phases = 2 * jnp.pi * matmul(x, waves.T)
    parts = jnp.stack([matmul(errors, fn(phases)) for fn in (jnp.cos, jnp.sin)])
    amplitudes = safe_norm(parts, 0) / len(x)
    return jnp.where(waves.any(1), 2 * amplitudes, amplitudes)
