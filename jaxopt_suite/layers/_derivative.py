"""The implicit derivative of the multipliers, with no matrix for each sample.

With D the Jacobian of P, E = I - D and M = B B', the optimality condition has the
Jacobian -(E M + D). The system (E M + D) x = c is solved by x = c + E u, where
(E M E + D E) u = E (c - M c). That matrix is symmetric and positive semidefinite, and
for a polyhedron it is M on the active rows.

Conjugate residuals solve it for a whole batch. A sample whose residual is still too
large in some row gets a dense factorization, and if that fails too, NaN.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxopt_suite._core import closure_jvp, keep_rule, while_loop
from jaxopt_suite._kernels import vary_like
from jaxopt_suite._numerics.branching import anywhere
from jaxopt_suite._numerics.host_linalg import (
    apply,
    dot,
    inverse_or_one,
    largest,
    norm,
    svd,
)
from jaxopt_suite._numerics.least_size import least_size
from jaxopt_suite.layers._blocks import Kind
from jaxopt_suite.layers._dual import Dual, Piece, by_piece, rounding
from jaxopt_suite.layers._lockstep import where_needed

# Each solve resolves about five more digits in float32, so these span 1e10 in size.
_REFINEMENTS = 3
# How far the true residual may be above the one that a solve aims at.
_DRIFT = 10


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


class _System(NamedTuple):
    """The symmetric system at a solution."""

    dual: Dual
    w: Array  # z + mu, where P is linearized
    rows: Array  # B
    rtol: Array

    def inward(self, x: Array) -> Array:
        return jax.jvp(self.dual.project, (self.w,), (x,))[1]

    def outward(self, x: Array) -> Array:
        return x - self.inward(x)

    def symmetric(self, u: Array) -> Array:
        x = self.outward(u)
        return self.outward(self.dual.pull(x)) + self.inward(x)

    def errors(self, rhs: Array, u: Array) -> tuple[Array, Array, Array]:
        """Returns the residual, the size of each row's terms, and its limit."""
        dual, x = self.dual, self.outward(u)
        residual = rhs - self.outward(dual.pull(x)) - self.inward(x)
        terms = abs(rhs) + jax.tree.map(abs, dual).pull(abs(x))
        terms = by_piece(Piece.largest_of_group, dual.pieces, terms)
        own = jnp.minimum(
            jnp.maximum(terms, least_size(abs(rhs), even=True)), norm(rhs)
        )
        return residual, terms, _DRIFT * self.rtol * own


def _refine(
    solve_fn: Callable[[Array], Array],
    errors_fn: Callable[[Array], tuple[Array, ...]],
    rhs: Array,
    *like: Any,
) -> tuple[Array, Array]:
    """Iterative refinement. Returns the solution, and whether some row still fails."""

    def advance(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        u = carry[0] + solve_fn(carry[1])
        residual, limit = errors_fn(u)
        fails = ~(abs(residual) <= limit).all()
        # Rows that pass would hide the smaller ones that do not.
        return u, jnp.where(fails & (abs(residual) > limit / 4), residual, 0), fails

    first = jnp.zeros_like(rhs), rhs, (rhs != 0).any()
    u, _, fails = while_loop(
        lambda carry: anywhere(carry[2]), advance, first, like, max_steps=_REFINEMENTS
    )
    return u, fails


def _solve_dense(system: _System, rhs: Array, cutoff: float) -> Array:
    """The least-squares solution, by the SVD of F, where the matrix is F F'."""
    factor = jax.vmap(system.outward, 1, 1)(system.rows)
    if any(piece.kind in (Kind.CONES, Kind.L2_BALL) for piece in system.dual.pieces):
        identity = vary_like(jnp.eye(len(rhs), dtype=rhs.dtype), system.w)
        vectors, values, _ = svd(jax.vmap(system.outward)(identity))
        bend = values * (1 - values)
        bend = jnp.sqrt(jnp.where(bend > rounding(rhs.dtype), bend, 0))
        factor = jnp.concatenate([factor, vectors * bend], 1)
    left, values, _ = svd(factor)
    kept = values > cutoff * largest(values)
    left, weights = jnp.where(kept, left, 0), inverse_or_one(values) ** 2

    def errors(u: Array) -> tuple[Array, Array]:
        residual, terms, limit = system.errors(rhs, u)
        limit += rounding(u.dtype) * terms
        # Only the part in the range can be removed, and its rounding is shared.
        projector = dot(left, left.T)
        return apply(projector, residual), limit + apply(abs(projector), limit)

    u, fails = _refine(lambda r: apply(left, weights * dot(r, left)), errors, rhs, left)
    return jnp.where(fails, jnp.nan, u)


def _solve_symmetric(system: _System, rhs: Array, cutoff: float) -> Array:
    u, fails = _refine(
        lambda r: _conjugate_residuals(system.symmetric, r, system.rtol),
        lambda u: system.errors(rhs, u)[::2],
        rhs,
        system,
    )
    again = where_needed(lambda _, system, rhs: _solve_dense(system, rhs, cutoff))
    return again(fails, u, system, rhs)


def _solve_linearized(system: _System, change: Array, cutoff: float) -> Array:
    """Returns the move of mu that cancels a change of the optimality condition."""
    pull = system.dual.pull

    def core(c: Array) -> Array:
        return system.outward(_solve_symmetric(system, system.outward(c), cutoff))

    def solve(_: Any, c: Array) -> Array:
        return c + core(c - pull(c))

    def transposed(_: Any, c: Array) -> Array:
        x = core(c)
        return c + x - pull(x)

    return lax.custom_linear_solve(
        lambda x: system.outward(pull(x)) + system.inward(x), change, solve, transposed
    )


@jax.custom_jvp
def _with_value(value: Array, formula: Array) -> Array:
    return value


@_with_value.defjvp
def _(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> Any:
    return with_value(*primals), tangents[1]


def with_value(value: Array, formula: Array) -> Array:
    """Returns a refined value, with the derivative of the formula that it refines."""
    return keep_rule(_with_value)(*vary_like((value, formula), value, formula))


def with_derivative(
    mu: Array, z: Array, dual: Dual, rows: Array, rtol: Array, cutoff: float
) -> Array:
    """Returns the solution mu, with the derivative that its optimality implies.

    Args:
        mu: The multipliers.
        z: The rows' values, which tell the active ones.
        dual: The problem, with its derivatives.
        rows: B.
        rtol: The relative residual to aim at.
        cutoff: Active rows count as dependent below this ratio of singular values.
    """
    leaves, structure = jax.tree.flatten(dual)

    def values(mu: Array, z: Array, dual: Dual) -> Array:
        return with_value(z, dual.g - dual.pull(mu))

    def mismatch(point: tuple[Array, Array], leaves: list[Array]) -> Array:
        dual = jax.tree.unflatten(structure, leaves)
        z = values(*point, dual)
        return z - dual.project(z + point[0])

    @jax.custom_jvp
    def root(mu: Array, leaves: list[Array], fixed: tuple[Array, ...]) -> Array:
        return mu

    def root_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
        mu, (_, leaves, (z, rows, rtol)) = keep_rule(root)(*primals), primals
        change = closure_jvp(mismatch, (mu, z), leaves, tangents[1])
        dual = jax.tree.unflatten(structure, leaves)
        system = _System(dual, values(mu, z, dual) + mu, rows, rtol)
        return mu, _solve_linearized(system, change, cutoff)

    root.defjvp(root_jvp, symbolic_zeros=True)
    return keep_rule(root)(mu, leaves, (z, lax.stop_gradient(rows), rtol))
