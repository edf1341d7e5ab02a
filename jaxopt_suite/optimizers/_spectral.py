"""What a network learns first: its tangent kernel, and its errors by mode."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxopt_suite._core import checks, flatten, per_device, refuse_derivative
from jaxopt_suite._numerics import GaussNewton, eigh, matmul, safe_norm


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


@eqx.filter_jit
def _kernel(model_fn: Callable[..., Any], params: Any, args: tuple[Any, ...]) -> Array:
    x, as_params = flatten("params", params)

    def outputs(x: Array) -> Array:
        return flatten("model_fn's result", model_fn(as_params(x), *args), x.dtype)[0]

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


@jax.jit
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
