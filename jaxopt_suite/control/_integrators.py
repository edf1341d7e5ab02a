"""`rk4`: from differential equations to the dynamics of a time step."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxopt_suite._core import checks


def rk4(
    f: Callable[..., ArrayLike], dt: ArrayLike, *, substeps: int = 1
) -> Callable[..., Array]:
    """Discretizes `dx/dtime = f(x, u, time, *args)` by the classical Runge-Kutta rule.

    The input is held for the whole step. The rule is explicit, so `dt / substeps` must
    be shorter than the system's fastest time constant.

    Args:
        f: Returns the state's rate of change. Its `time` is a float in the unit of
            `dt`, and runs from `t * dt` to `(t + 1) * dt` in step t.
        dt: The length of a step, which may be traced.
        substeps: The Runge-Kutta steps within it. Each is compiled apart.

    Returns:
        A `dynamics_fn(x, u, t, *args)` for `solve_ocp` and `safety_filter`, or for a
        simulation. Another call with the same `f` and `dt` compiles no solver again.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxopt_suite import control
        >>> fall = control.rk4(lambda x, u, time: jnp.append(x[1], u - 9.81), 0.5)
        >>> print(fall(jnp.array([10.0, 0.0]), jnp.array([1.81]), 0))
        [ 9. -4.]
    """
    checks.function("f", f)
    checks.scalar("dt", dt, ends="()")
    return jax.tree_util.Partial(_step, f, dt, checks.count("substeps", substeps, 1))


def _step(f: Any, dt: Any, substeps: int, x: Any, u: Any, t: Any, *args: Any) -> Array:
    x, u = checks.floats(x=x, u=u)
    dt = jnp.asarray(dt, x.dtype)
    h = dt / substeps

    def rate(x: Array, elapsed: float) -> Array:
        found = f(x, u, jnp.asarray(t, x.dtype) * dt + elapsed * h, *args)
        found = checks.shaped("The result of f", found, *x.shape, because="as x has")
        return jnp.asarray(found, x.dtype)

    for done in range(substeps):
        k1 = rate(x, done)
        k2 = rate(x + h / 2 * k1, done + 0.5)
        k3 = rate(x + h / 2 * k2, done + 0.5)
        k4 = rate(x + h * k3, done + 1)
        x = x + h / 6 * (k1 + 2 * (k2 + k3) + k4)
    return x
