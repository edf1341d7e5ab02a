"""Newton's method as a `Method`: the model of a solver, which CONTRIBUTING.md shows."""

import jax
import jax.numpy as jnp

from jaxopt_suite._core import Method, Objective, Report, linear_solve, settings, solve


class Newton(Method):
    """x <- x - inverse(hessian) @ gradient, until the gradient has shrunk by rtol."""

    rtol: settings.Real = settings.rtol()
    atol: settings.Real = settings.atol()

    def init(self, problem, x, warm):
        return x

    def step(self, problem, state):
        gradient, hessian_fn = jax.linearize(jax.grad(problem), state)
        return state - linear_solve(hessian_fn, gradient)

    def report(self, problem, state):
        value, gradient = jax.value_and_grad(problem)(state)
        norm, first = map(jnp.linalg.norm, (gradient, jax.grad(problem)(problem.x0)))
        return Report(state, value, norm, norm <= self.atol + self.rtol * first)


def newton(
    f,
    x0,
    *,
    args=(),
    rtol=None,
    atol=None,
    max_steps=20,
    init=None,
    history=False,
    progress=False,
):
    problem = Objective(f, x0, args)
    return solve(Newton(rtol, atol), problem, init, max_steps, history, progress)
