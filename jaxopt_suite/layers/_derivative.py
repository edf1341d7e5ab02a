"""The implicit derivative of the multipliers, with no matrix for each sample.

With D the Jacobian of P, E = I - D and M = B B', the optimality condition has the
Jacobian -(E M + D). The system (E M + D) x = c is solved by x = c + E u, where
(E M E + D E) u = E (c - M c). That matrix is symmetric and positive semidefinite, and
for a polyhedron it is M on the active rows.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxopt_suite._core import closure_jvp, keep_rule, while_loop
from jaxopt_suite._numerics.host_linalg import inverse_or_one, largest
from jaxopt_suite.layers._dual import Dual
from jaxopt_suite.layers._lockstep import anywhere


class _Krylov(NamedTuple):
    solution: Array
    residual: Array
    direction: Array
    image: Array  # of the direction
    energy: Array  # of the residual before
    running: Array
    steps: Array


def _conjugate_residuals(
    matvec_fn: Callable[[Array], Array], rhs: Array, rtol: Array
) -> Array:
    """Solves a semidefinite system, in the least-squares sense if it has no solution.

    Dependent active rows make it singular, where conjugate gradients can diverge.
    """
    scale = inverse_or_one(largest(rhs))
    rhs = scale * rhs
    goal = rtol**2 * (rhs * rhs).sum()
    eps = float(jnp.finfo(rhs.dtype).eps)

    def advance(state: _Krylov) -> _Krylov:
        mapped = matvec_fn(state.residual)
        squared = (state.residual * state.residual).sum()
        energy = (state.residual * mapped).sum()
        running = state.running & (squared > goal) & (energy > eps * squared)
        keep = jnp.where(running, energy / state.energy, 0)
        direction = state.residual + keep * state.direction
        image = mapped + keep * state.image
        length = jnp.where(running, energy / (image * image).sum(), 0)
        return _Krylov(
            state.solution + length * direction,
            state.residual - length * image,
            direction,
            image,
            energy,
            running,
            state.steps + 1,
        )

    def unfinished(state: _Krylov) -> Array:
        # Exact arithmetic would need a step for each active row.
        return anywhere(state.running) & (state.steps < 100 + 10 * len(rhs))

    zero, one = jnp.zeros_like(rhs), jnp.ones_like(goal)
    state = _Krylov(zero, rhs, zero, zero, one, goal > 0, jnp.int32(0))
    return while_loop(unfinished, advance, state).solution / scale


def _solve_linearized(dual: Dual, mu: Array, change: Array, rtol: Array) -> Array:
    """Returns the move of mu that cancels a change of the optimality condition."""
    _, inward = jax.linearize(dual.project, dual.g - dual.pull(mu) + mu)

    def outward(x: Array) -> Array:
        return x - inward(x)

    def symmetric(u: Array) -> Array:
        x = outward(u)
        return outward(dual.pull(x)) + inward(x)

    def core(c: Array) -> Array:
        return outward(_conjugate_residuals(symmetric, outward(c), rtol))

    def solve(_: Any, c: Array) -> Array:
        return c + core(c - dual.pull(c))

    def transposed(_: Any, c: Array) -> Array:
        x = core(c)
        return c + x - dual.pull(x)

    return lax.custom_linear_solve(
        lambda x: outward(dual.pull(x)) + inward(x), change, solve, transposed
    )


def with_derivative(mu: Array, dual: Dual, rtol: Array) -> Array:
    """Returns the solution mu, with the derivative that its optimality implies."""
    leaves, structure = jax.tree.flatten(dual)

    def mismatch(mu: Array, leaves: list[Array]) -> Array:
        return jax.tree.unflatten(structure, leaves).mismatch(mu)

    @jax.custom_jvp
    def root(mu: Array, leaves: list[Array], rtol: Array) -> Array:
        return mu

    def root_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
        mu, (_, leaves, rtol) = keep_rule(root)(*primals), primals
        change = closure_jvp(mismatch, mu, leaves, tangents[1])
        dual = jax.tree.unflatten(structure, leaves)
        return mu, _solve_linearized(dual, mu, change, rtol)

    root.defjvp(root_jvp, symbolic_zeros=True)
    return keep_rule(root)(mu, leaves, rtol)
