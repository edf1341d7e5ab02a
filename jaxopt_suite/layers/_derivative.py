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

from jaxopt_suite._core import anywhere, closure_jvp, keep_rule, while_loop
from jaxopt_suite._kernels import vary_like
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
from jaxopt_suite.layers._dual import Dual, Piece, by_piece, release, rounding
from jaxopt_suite.layers._elimination import eliminate
from jaxopt_suite.layers._lockstep import where_needed
from jaxopt_suite.layers._optimality import Problem

# Each solve resolves about five more digits in float32, so these span 1e10 in size.
_REFINEMENTS = 3
# How far the true residual may be above the one that a solve aims at.
_DRIFT = 10
# Errors may grow by this factor before a solve aims lower, as they do in even units.
_USUAL_GROWTH = 10
# Beyond this, the estimate of that factor is too rough to choose a tolerance by.
_MOST_GROWTH = 1e5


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


class Primal(NamedTuple):
    """The projection, with the multipliers of the equalities and of the other rows."""

    y: Array
    nu: Array
    mu: Array


def _inward(dual: Dual, w: Array, x: Array) -> Array:
    """D x, where P is linearized at w."""
    return jax.jvp(dual.project, (w,), (x,))[1]


class _System(NamedTuple):
    """The linearized conditions at a solution."""

    problem: Problem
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
        return self.outward(self.dual.pull(x)) + self.inward(x)

    def limit(self, rhs: Array, u: Array) -> Array:
        """The residual to accept in each row."""
        terms = abs(rhs) + jax.tree.map(abs, self.dual).pull(abs(self.outward(u)))
        terms = by_piece(Piece.largest_of_group, self.dual.pieces, terms)
        terms = jnp.maximum(terms, least_size(abs(rhs), even=True))
        return _DRIFT * self.rtol * jnp.minimum(terms, norm(rhs))


def _error_growth(problem: Problem, dual: Dual, mu: Array) -> Array:
    """An estimate of how much the reduced system magnifies errors.

    Multipliers that are longer than their move tell rows that are nearly dependent.
    """
    cancellation = dot(mu, mu) * inverse_or_one(dot(mu, dual.pull(mu)))
    return problem.spread() ** 2 * jnp.maximum(cancellation, 1)


def _solve_reduced(system: _System, rhs: Array) -> tuple[Array, Array]:
    """Iterative refinement. Returns mu, and whether some row still fails."""

    def advance(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        u = carry[0] + _conjugate_residuals(system.symmetric, carry[1], system.rtol)
        residual, limit = rhs - system.symmetric(u), system.limit(rhs, u)
        fails = ~(abs(residual) <= limit).all()
        # Rows that pass would hide the smaller ones that do not.
        return u, jnp.where(fails & (abs(residual) > limit / 4), residual, 0), fails

    first = jnp.zeros_like(rhs), rhs, (rhs != 0).any()
    u, _, fails = while_loop(
        lambda x: anywhere(x[2]), advance, first, max_steps=_REFINEMENTS
    )
    return system.outward(u), fails


def _solve_by_elimination(
    cutoff: float, _: Primal, system: _System, f: Array, g: Array, h: Array
) -> Primal:
    """In the eigenvectors of D a row is idle, active, or active with a slack."""
    problem, dual, z, mu, _rtol = system
    flat = sum(x.size for x in dual.pieces if x.kind == Kind.INTERVAL)
    idle = system.inward(jnp.ones_like(z))[:flat] > 0
    rows = jnp.concatenate([problem.A, problem.C])
    active = jnp.concatenate([jnp.ones(len(g), bool), ~idle])
    values, first, turn = jnp.concatenate([g, h]), len(active), None
    if flat < len(z):
        # Any length of mu gives the same conditions, and a long one would drown z.
        sizes = [by_piece(Piece.largest_of_group, dual.pieces, x) for x in (z, mu)]
        scale = jnp.where(
            (sizes[0] > 0) & (sizes[0] < sizes[1]), sizes[0] / sizes[1], 1
        )
        identity = vary_like(jnp.eye(len(z), dtype=z.dtype)[flat:], z, mu)
        jacobian = jax.vmap(lambda x: _inward(dual, z + scale * mu, x))(identity)
        vectors, inward, _right = svd(jacobian[:, flat:])
        outward = jnp.where(1 - inward > cutoff, 1 - inward, 0)
        turn = jnp.sqrt(outward)[:, None] * vectors.T / jnp.sqrt(scale[flat:])
        slack = jnp.diag(jnp.sqrt(jnp.where(inward > cutoff, inward, 0)))
        rows = jnp.block(
            [
                [rows[:first], jnp.zeros((first, len(slack)), z.dtype)],
                [dot(turn, rows[first:]), slack],
            ]
        )
        values = jnp.concatenate([values[:first], apply(turn, values[first:])])
        active = jnp.concatenate([active, outward > 0])
    raw = jnp.pad(f, (0, len(z) - flat))
    found = eliminate(rows, active, len(g), cutoff).project(raw, values)
    nu, mu, turned = jnp.split(found.multipliers, [len(g), first])
    if turn is not None:
        mu = jnp.concatenate([mu, dot(turned, turn)])
    solution = Primal(found.y[: len(f)], nu, mu)
    # A masked loss must get 0.
    failed = jnp.where((jnp.concatenate([f, g, h]) == 0).all(), 0, jnp.nan)
    return jax.tree.map(lambda x: jnp.where(found.accurate, x, failed), solution)


def _solve_linearized(
    system: _System, rhs: Primal, trusted: Array, cutoff: float
) -> Primal:
    """Solves the conditions with any right-hand side in place of E h."""
    fixed = lax.stop_gradient(system)
    A, C, factors = fixed.problem.A, fixed.problem.C, fixed.problem.factors

    def core(f: Array, g: Array, h: Array) -> Primal:
        y0 = f + apply(factors.inverse, g - apply(A, f))
        mu, fails = h, ~trusted
        if len(h):
            c = jnp.where(trusted, fixed.outward(apply(C, y0) - h), 0)
            mu, missed = _solve_reduced(fixed, c)
            fails |= missed
        nu = dot(f - y0, factors.inverse) - dot(mu, factors.coupling)
        again = where_needed(functools.partial(_solve_by_elimination, cutoff))
        # Without nu, which then costs nothing unless it is used.
        found = Primal(y0 - dot(mu, factors.rows), jnp.zeros_like(g), mu)
        found = again(fails, found, fixed, f, g, h)
        return found._replace(nu=jnp.where(fails, found.nu, nu))

    def solve(rhs: Primal) -> Primal:
        idle = fixed.inward(rhs.mu)
        y, nu, mu = core(rhs.y + dot(idle, C), rhs.nu, rhs.mu + idle)
        return Primal(y, nu, mu - idle)

    def transposed(rhs: Primal) -> Primal:
        y, nu, mu = core(*rhs)
        return Primal(y, nu, mu + fixed.inward(apply(C, y) + mu - rhs.mu))

    def matvec(x: Primal) -> Primal:
        A, C = system.problem.A, system.problem.C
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
    return unravel(lax.custom_linear_solve(product, vector, inverse, adjoint))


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
    solution: Primal, z: Array, problem: Problem, dual: Dual, rtol: Array, cutoff: float
) -> Primal:
    """Returns the solution, with the derivative that its optimality implies.

    Args:
        solution: Without a derivative.
        z: The rows' values, which tell the active ones.
        problem: The data, with their derivatives.
        dual: The same problem with the equalities eliminated, without any.
        rtol: The relative error to aim at, or 0 if the factors are of no use.
        cutoff: An entry that cancels to this share of its terms is zero.
    """
    leaves, structure = jax.tree.flatten(problem)

    def linearized(
        solution: Primal, z: Array, problem: Problem, dual: Dual
    ) -> tuple[Array, Dual]:
        pieces = problem.pieces
        if problem.factors.fixed is not None and len(problem.factors.fixed):
            unused = solution.mu[: pieces[0].size] == 0
            pieces = release(pieces, problem.factors.fixed & unused)
        z = with_value(z, apply(problem.C, solution.y) + problem.offset)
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
        system = _System(problem, dual, z, solution.mu, jnp.maximum(rtol, least))
        trusted = (_DRIFT * rtol >= least) & (growth <= _MOST_GROWTH)
        return solution, _solve_linearized(system, change, trusted, cutoff)

    root.defjvp(root_jvp, symbolic_zeros=True)
    return keep_rule(root)(solution, leaves, (z, dual, rtol))
