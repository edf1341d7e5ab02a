"""Newton's method on `_core`: the model of how a solver is put together."""

import equinox as eqx
import jax
import jax.numpy as jnp

from jaxopt_suite import Solution, Status
from jaxopt_suite._core import (
    Report,
    checks,
    envelope,
    implicit_root,
    iterate,
    linear_solve,
    stop_gradient,
)


def softplus_fit(x, matrix, centre, weights, scale):
    return scale * (
        weights @ jax.nn.softplus(matrix @ x) + 2 * ((x - centre) ** 2).sum()
    )


def newton(
    f,
    x0,
    *,
    args=(),
    init=None,
    rtol=None,
    atol=None,
    max_steps=20,
    history=False,
    progress=False,
):
    x0 = checks.real_array("x0", x0)
    dtype = checks.float_dtype(x0)
    return _newton(
        f,
        x0.astype(dtype),
        (x0 if init is None else init.x).astype(dtype),
        checks.arguments(args),
        *checks.tolerances(rtol, atol, dtype),
        max_steps=checks.count("max_steps", max_steps),
        history=checks.flag("history", history),
        progress=checks.flag("progress", progress),
    )


@eqx.filter_jit
def _newton(f, x0, start, args, rtol, atol, **options):
    def objective(x):
        return f(x, *args)

    gradient = jax.grad(objective)
    tolerance = atol + rtol * jnp.linalg.norm(stop_gradient(gradient(x0)))

    def step(x):
        slope, hessian_fn = jax.linearize(gradient, x)
        return stop_gradient(x - linear_solve(hessian_fn, slope))

    def report(x):
        value, slope = stop_gradient(jax.value_and_grad(objective)(x))
        return Report(x, value, jnp.linalg.norm(slope), tolerance)

    found, _ = iterate(step, report, stop_gradient(start), name="newton", **options)
    valid = found.status != Status.NON_FINITE
    x = implicit_root(gradient, found.x, valid=valid)
    value = envelope(objective, x, valid=valid)
    return Solution(x, value, found.status, found.steps, found.residual, found.history)
