"""Newton's method as a `Method`: the model of a solver, which CONTRIBUTING.md shows."""

import jax
import jax.numpy as jnp

from jaxopt_suite._core import Method, Objective, Report, linear_solve, settings, solve


def newton_step(f, x):
    gradient, hessian_fn = jax.linearize(jax.grad(f), x)
    return -linear_solve(hessian_fn, gradient)


class Newton(Method):
    """Newton's method for a convex f, until no entry moves by rtol of its size."""

    rtol: settings.Real = settings.rtol()
    atol: settings.Real = settings.atol()

    def init(self, problem, x, warm):
        return x

    def step(self, problem, state):
        return state + newton_step(problem, state)

    def report(self, problem, state):
        moves = abs(newton_step(problem, state))
        converged = jnp.all(moves <= self.atol + self.rtol * abs(state))
        return Report(state, problem(state), moves.max(), converged)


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
