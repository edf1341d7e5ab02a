"""The implicit derivative of the projection, with no matrix for each sample.

With D the Jacobian of P and E = I - D, the linearized optimality conditions are

    y + A' nu + C' mu = f,   A y = g,   E C y - D mu = E h.

With the equalities eliminated, M = B B' and mu = E u, they are (E M E + D E) u = E c.
That matrix is symmetric and positive semidefinite, and for a polyhedron it is M on the
active rows.

Conjugate residuals solve it for a whole batch. A sample whose residual is still too
large in some row, or whose units are too mixed for that to tell, is solved by
elimination on its own rows. If that fails too, it gets NaN.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero
from jax.flatten_util import ravel_pytree

from jaxopt_suite._core import (
    anywhere,
    closure_jvp,
    custom_linear_solve,
    jvp,
    keep_rule,
    where_needed,
    while_loop,
    with_derivative_of,
)
from jaxopt_suite._numerics import conjugate_residuals
from jaxopt_suite._numerics.host_linalg import (
    apply,
    dot,
    inverse_or_one,
    largest,
    norm,
    svd,
)
from jaxopt_suite._numerics.least_size import least_size
from jaxopt_suite.layers._pinet._dual import Dual, Piece, by_piece, release, rounding
from jaxopt_suite.layers._pinet._elimination import eliminate
from jaxopt_suite.layers._pinet._lockstep import in_chunks
from jaxopt_suite.layers._pinet._optimality import Problem

# Each solve resolves about five more digits in float32, so these span 1e10 in size.
_REFINEMENTS = 3
# How far the true residual may be above the one that a solve aims at.
_DRIFT = 10
# Errors may grow by this factor before a solve aims lower, as they do in even units.
_USUAL_GROWTH = 10
# Beyond this, the estimate of that factor is too rough to choose a tolerance by.
_MOST_GROWTH = 1e5


class Primal(NamedTuple):
    """The projection, with the multipliers of the equalities and of the other rows."""

    y: Array
    nu: Array
    mu: Array


def _inward(dual: Dual, w: Array, x: Array) -> Array:
    """D x, where P is linearized at w."""
    return jvp(dual.project, w, x)[1]


class _System(NamedTuple):
    """The linearized conditions at a solution."""

    dual: Dual
    z: Array
    mu: Array
    rtol: Array

    def inward(self, x: Array) -> Array:
        return _inward(self.dual, self.z + self.mu, x)

    def outward(self, x: Array) -> Array:
        return x - self.inward(x)

    def symmetric(self, u: Array) -> Array:
        x = self.outward(u)
        return self.outward(self.dual.gram_times(x)) + self.inward(x)

    def limit(self, rhs: Array, u: Array) -> Array:
        """The residual to accept in each row."""
        terms = abs(rhs) + jax.tree.map(abs, self.dual).gram_times(abs(self.outward(u)))
        terms = by_piece(Piece.largest_of_group, self.dual.pieces, terms)
        terms = jnp.maximum(terms, least_size(abs(rhs), even=True))
        return _DRIFT * self.rtol * jnp.minimum(terms, norm(rhs))


def _error_growth(problem: Problem, dual: Dual, mu: Array) -> Array:
    """An estimate of how much the reduced system magnifies errors.

    Multipliers that are longer than their move tell rows that are nearly dependent.
    """
    cancellation = dot(mu, mu) * inverse_or_one(dot(mu, dual.gram_times(mu)))
    return problem.spread() ** 2 * jnp.maximum(cancellation, 1)


class _Refined(NamedTuple):
    u: Array
    residual: Array
    fails: Array


def _solve_reduced(system: _System, rhs: Array) -> tuple[Array, Array]:
    """Iterative refinement. Returns mu, and whether some row still fails."""

    def refine(last: _Refined) -> _Refined:
        u = last.u + conjugate_residuals(system.symmetric, last.residual, system.rtol)
        residual, limit = rhs - system.symmetric(u), system.limit(rhs, u)
        fails = ~(abs(residual) <= limit).all()
        # Rows that pass would hide the smaller ones that do not.
        return _Refined(
            u, jnp.where(fails & (abs(residual) > limit / 4), residual, 0), fails
        )

    first = _Refined(jnp.zeros_like(rhs), rhs, (rhs != 0).any())
    u, _, fails = while_loop(
        lambda x: anywhere(x.fails), refine, first, max_steps=_REFINEMENTS
    )
    return system.outward(u), fails


def _solve_by_elimination(
    cutoff: float, _: Primal, problem: Problem, system: _System, rhs: Primal
) -> Primal:
    """In the eigenvectors of D a row is inactive, active, or active with a slack."""
    (dual, z, mu, _rtol), (f, g, h) = system, rhs
    flat = sum(x.size for x in dual.pieces if x.linear)
    inactive = system.inward(jnp.ones_like(z))[:flat] > 0
    rows = jnp.concatenate([problem.A, problem.C])
    active = jnp.concatenate([jnp.ones(len(g), bool), ~inactive])
    values, first, rotation = jnp.concatenate([g, h]), len(active), None
    if flat < len(z):
        # Any length of mu gives the same conditions, and a long one would swamp z.
        of_z, of_mu = (
            by_piece(Piece.largest_of_group, dual.pieces, x) for x in (z, mu)
        )
        scale = jnp.where((of_z > 0) & (of_z < of_mu), of_z / of_mu, 1)
        identity = jnp.eye(len(z), dtype=z.dtype)[flat:]
        jacobian = jax.vmap(lambda x: _inward(dual, z + scale * mu, x))(identity)
        vectors, inward, _right = svd(jacobian[:, flat:])
        outward = jnp.where(1 - inward > cutoff, 1 - inward, 0)
        rotation = jnp.sqrt(outward)[:, None] * vectors.T / jnp.sqrt(scale[flat:])
        slack = jnp.diag(jnp.sqrt(jnp.where(inward > cutoff, inward, 0)))
        rows = jnp.block(
            [
                [rows[:first], jnp.zeros((first, len(slack)), z.dtype)],
                [dot(rotation, rows[first:]), slack],
            ]
        )
        values = jnp.concatenate([values[:first], apply(rotation, values[first:])])
        active = jnp.concatenate([active, outward > 0])
    raw = jnp.pad(f, (0, len(z) - flat))
    found = eliminate(rows, active, len(g), cutoff).project(raw, values)
    nu, mu, rotated = jnp.split(found.multipliers, [len(g), first])
    if rotation is not None:
        mu = jnp.concatenate([mu, dot(rotated, rotation)])
    solution = Primal(found.y[: len(f)], nu, mu)
    # A masked loss must get 0.
    failed = jnp.where((jnp.concatenate([f, g, h]) == 0).all(), 0, jnp.nan)
    return jax.tree.map(lambda x: jnp.where(found.accurate, x, failed), solution)


def _solve_linearized(
    problem: Problem, system: _System, rhs: Primal, trusted: Array, cutoff: float
) -> Primal:
    """Solves the conditions with any right-hand side in place of E h."""
    data, fixed = lax.stop_gradient((problem, system))
    A, C, factors = data.A, data.C, data.factors

    def core(f: Array, g: Array, h: Array) -> Primal:
        y0 = f + apply(factors.inverse, g - apply(A, f))
        mu, fails = h, ~trusted
        if len(h):
            c = jnp.where(trusted, fixed.outward(apply(C, y0) - h), 0)
            mu, missed = in_chunks(_solve_reduced, c.nbytes)(fixed, c)
            fails |= missed
        nu = dot(f - y0, factors.inverse) - dot(mu, factors.coupling)
        again = where_needed(functools.partial(_solve_by_elimination, cutoff))
        # Without nu, which then costs nothing unless it is used.
        found = Primal(y0 - dot(mu, factors.rows), jnp.zeros_like(g), mu)
        found = again(fails, found, data, fixed, Primal(f, g, h))
        return found._replace(nu=jnp.where(fails, found.nu, nu))

    def solve(rhs: Primal) -> Primal:
        inactive = fixed.inward(rhs.mu)
        y, nu, mu = core(rhs.y + dot(inactive, C), rhs.nu, rhs.mu + inactive)
        return Primal(y, nu, mu - inactive)

    def transposed(rhs: Primal) -> Primal:
        y, nu, mu = core(*rhs)
        return Primal(y, nu, mu + fixed.inward(apply(C, y) + mu - rhs.mu))

    def matvec(x: Primal) -> Primal:
        A, C = problem.A, problem.C
        return Primal(
            x.y + dot(x.nu, A) + dot(x.mu, C),
            apply(A, x.y),
            system.outward(apply(C, x.y)) - system.inward(x.mu),
        )

    # As one vector: JAX cannot transpose the solve if a part has no tangent.
    vector, unravel = ravel_pytree(rhs)

    def on_vectors(fn: Callable[[Primal], Primal]) -> Callable[..., Array]:
        return lambda *args: jnp.concatenate(fn(unravel(args[-1])))

    product, inverse, adjoint = map(on_vectors, (matvec, solve, transposed))
    return unravel(custom_linear_solve(product, vector, inverse, adjoint))


def with_derivative(
    solution: Primal, z: Array, problem: Problem, dual: Dual, rtol: Array, cutoff: float
) -> Primal:
    """Returns the solution, with the derivative that its optimality implies.

    Args:
        solution: Without a derivative.
        z: The rows' values, which tell the active ones.
        problem: The data, with their derivatives.
        dual: The same problem with the equalities eliminated, without any.
        rtol: The relative error to aim at, or 0 if the factors are of no use.
        cutoff: An entry that cancels to this fraction of its terms is zero.
    """
    leaves, structure = jax.tree.flatten(problem)

    def linearized(
        solution: Primal, z: Array, problem: Problem, dual: Dual
    ) -> tuple[Array, Dual]:
        pieces = problem.pieces
        if problem.factors.fixed is not None and len(problem.factors.fixed):
            unused = solution.mu[: pieces[0].size] == 0
            pieces = release(pieces, problem.factors.fixed & unused)
        z = with_derivative_of(z, apply(problem.C, solution.y) + problem.offset)
        return z, dual._replace(pieces=pieces)

    def mismatch(point: tuple[Primal, Array, Dual], leaves: list[Array]) -> Primal:
        problem = jax.tree.unflatten(structure, leaves)
        (y, nu, mu), z, dual = point
        z, dual = linearized(point[0], z, problem, dual)
        return Primal(
            problem.raw - y - dot(nu, problem.A) - dot(mu, problem.C),
            problem.b - apply(problem.A, y),
            dual.project(z + mu) - z,
        )

    @jax.custom_jvp
    def root(solution: Primal, leaves: list[Array], fixed: Any) -> Primal:
        return solution

    def root_jvp(primals: Any, tangents: Any) -> tuple[Primal, Primal]:
        solution, (_, leaves, (z, dual, rtol)) = keep_rule(root)(*primals), primals
        change = closure_jvp(mismatch, (solution, z, dual), leaves, tangents[1])
        problem = jax.tree.unflatten(structure, leaves)
        growth = _error_growth(*lax.stop_gradient((problem, dual, solution.mu)))
        moving = jax.tree.unflatten(structure, tangents[1])
        if not all(isinstance(x, SymbolicZero) for x in (moving.A, moving.C)):
            # A matrix's change is multiplied by the multipliers, and then cancels.
            y, raw = lax.stop_gradient((solution.y, problem.raw))
            size = least_size(abs(y), even=True)
            growth *= jnp.maximum(largest(raw - y) * inverse_or_one(size), 1)
        rtol *= jnp.minimum(1, _USUAL_GROWTH / growth)
        least = rounding(z.dtype)
        z, dual = linearized(solution, z, problem, dual)
        system = _System(dual, z, solution.mu, jnp.maximum(rtol, least))
        trusted = (_DRIFT * rtol >= least) & (growth <= _MOST_GROWTH)
        return solution, _solve_linearized(problem, system, change, trusted, cutoff)

    root.defjvp(root_jvp, symbolic_zeros=True)
    return keep_rule(root)(solution, leaves, (z, dual, rtol))
