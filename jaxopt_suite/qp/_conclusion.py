"""From a method's iterate to a status with proof.

A solution is proven by a polish. So is a certificate that there is none, as it solves
the problem's cone: the same problem without q and right-hand sides.

    a Farkas vector y has C'y = 0, while its support is negative
    a descent ray x has P x = 0 and violates no hard row, while the objective falls

`UNBOUNDED` here stands for a ray alone. `solve_in_jax` then looks for a feasible point.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import optax
from jax import Array

from jaxopt_suite._core import FALSE, RUNNING, Status, first_status, only_if, while_loop
from jaxopt_suite._numerics import largest, matmul, summarize
from jaxopt_suite.qp._constants import DOUBLE, TUNING, precision_of
from jaxopt_suite.qp._forms import Coo
from jaxopt_suite.qp._optimality import Point, admissible, blank_point, support
from jaxopt_suite.qp._polish import FARKAS, RAY, SOLUTION, Guess, many_rounds, polish
from jaxopt_suite.qp._problem import Problem

# From this size on a matrix counts as sparse if under a tenth of it is not 0.
_LEAST_SPARSE = 64


class Candidates(NamedTuple):
    """The directions of a step, and whether they look like certificates."""

    dx: Array
    dy: Array
    conflict: Array = FALSE
    ray: Array = FALSE

    @property
    def any(self) -> Array:
        """Whether there is something to prove."""
        return self.conflict | self.ray

    def next_radius(self, radius: Array) -> Array:
        """The radius for later steps, should these prove nothing."""
        return jnp.where(self.any, TUNING.radius_growth * radius, radius)


class _Search(NamedTuple):
    best: Point
    status: Array
    unpolished: Array
    candidates: Candidates
    slopes: Array = FALSE  # as `Polished.slopes`


def find_candidates(
    problem: Problem, dx: Array, dy: Array, radius: Array, slopes: Any = False
) -> Candidates:
    """Tests whether a step rules out all solutions within a distance.

    `slopes` says that a polish has found the objective to fall along dx.
    """
    form, hard = problem.form, jnp.isinf(problem.penalty)
    dy = admissible(problem, dy, jnp.where(hard, jnp.inf, 0).astype(dy.dtype))
    outward = abs(admissible(problem, form.jvp(dx), jnp.asarray(jnp.inf, dx.dtype)))
    violation, margin, paid = summarize(
        largest_of=[jnp.where(hard, outward, 0)],
        sums_of=[-support(problem, dy), jnp.where(hard, 0, problem.penalty) * outward],
    )
    doubt = precision_of(dx).slope * jnp.where(slopes, 0.25, TUNING.cancellation)
    terms = problem.q * dx
    Cty, Px, slope = summarize(
        largest_of=[form.vjp(dy), form.hvp(dx)],
        sums_of=[terms + doubt.astype(dx.dtype) * abs(terms)],
    )
    ray = ~problem.definite & (-slope - paid > radius * jnp.maximum(Px, violation))
    return Candidates(dx, dy, margin > radius * Cty, ray)


def _cone(problem: Problem, candidates: Candidates) -> Problem:
    zeros, rates = jnp.zeros_like(problem.lower), problem.form.jvp(candidates.dx)
    outward = abs(admissible(problem, rates, zeros + jnp.inf))
    paid = candidates.conflict | (outward > TUNING.paid_rate * largest(candidates.dx))
    kept = jnp.isinf(problem.penalty) | ~paid
    return problem._replace(
        q=jnp.zeros_like(problem.q),
        lower=jnp.where(kept & (problem.lower > -jnp.inf), zeros, -jnp.inf),
        upper=jnp.where(kept & (problem.upper < jnp.inf), zeros, jnp.inf),
        penalty=zeros + jnp.inf,
        rtol=jnp.full_like(problem.rtol, precision_of(zeros).certificate),
        atol=jnp.zeros_like(problem.atol),
        floor=jnp.zeros_like(problem.floor),
    )


def _cone_guess(cone: Problem, candidates: Candidates) -> Guess:
    x = jnp.where(candidates.conflict, 0, candidates.dx / largest(candidates.dx))
    y = jnp.where(candidates.conflict, candidates.dy / largest(candidates.dy), 0)
    # Entries under this fraction of a direction's largest first count as 0.
    small, rows = precision_of(x).regularization ** (2 / 3), cone.form.jvp(x)
    side = jnp.where((cone.upper == 0) & (y >= 0), 1, -1)
    slack = jnp.where(side > 0, cone.upper - rows, rows - cone.lower)
    active = jnp.where(candidates.conflict, abs(y) > small, slack < small)
    states = jnp.where(active | (cone.lower == cone.upper), side, 0)
    return Guess(x, y, states.astype(jnp.int32))


def _exceeds_tolerance(problem: Problem, y: Array, x: Array) -> Array:
    """Whether a Farkas vector's margin is more than the rows may be off, near x."""
    terms = abs(y) * problem.form.magnitudes(x, y).rows
    rtol = jnp.maximum(problem.rtol, precision_of(x).rounding) / 2
    allowed = abs(y) * problem.atol / problem.row_unit
    allowed += rtol * jnp.maximum(terms, abs(support(problem, y)))
    return (support(problem, y) + allowed).sum() < 0


def _is_straight(problem: Problem, x: Array) -> Array:
    """Whether rounding explains the curvature along a ray.

    The test allows for roundings of P that all add up, and so passes a slight but real
    curvature. Only independent ones may explain it, and none in a sparse P: a stencil's
    curvature is that slight. With k other entries in a row it may be as little as the
    length to the power -k, and so under the rounding of the sum itself. A Laplacian,
    with no positive term beside the diagonal, always has the power -2.
    """
    form, rtol = problem.form, precision_of(x).certificate
    curvature, squares = matmul(x, form.hvp(x)), form.map_entries(jnp.square)
    norm = jnp.sqrt(matmul(x**2, squares.hvp(x**2)))
    entries = form.P.values if isinstance(form.P, Coo) else form.P
    sparse = jnp.count_nonzero(entries) < (len(x) >= _LEAST_SPARSE) * len(x) ** 2 / 10
    exact = abs(curvature) <= 4 * DOUBLE.rounding * norm
    signs, pattern = (
        form.map_entries(jnp.sign),
        form.map_entries(lambda a: abs(jnp.sign(a))),
    )
    side = jnp.sign(x)
    length = (abs(side) * (pattern.diagonal() > 0)).sum()
    terms = matmul(abs(side), pattern.hvp(abs(side)))
    laplacian = matmul(side, signs.hvp(side)) <= 2 * length - terms
    hides = length ** (terms / length - 1) > TUNING.stencil_condition
    exact &= laplacian | (length < _LEAST_SPARSE) | ~hides
    return jnp.where(sparse, exact, curvature <= rtol / 3 * norm)


def conclude(
    problem: Problem, guess: Guess, rounds: Array, candidates: Candidates, best: Point
) -> tuple[Point, Array]:
    """Returns the best point, and a status that is `RUNNING` if nothing was proven.

    With `rounds`, the guess is polished, and the candidates are those of its last step.
    """

    def attempt(now: _Search) -> _Search:
        sought = jnp.where(now.candidates.conflict, FARKAS, RAY)
        sought = jnp.where(now.unpolished, SOLUTION, sought)
        cone = _cone(problem, now.candidates)
        # One call for all three, so that it is compiled once.
        target, start, record, count = optax.tree.where(
            now.unpolished,
            (problem._replace(form=None), guess, now.best, rounds),
            (
                cone._replace(form=None),
                _cone_guess(cone, now.candidates),
                blank_point(cone),
                jnp.int32(TUNING.few_rounds),
            ),
        )
        target = target._replace(form=problem.form)
        found, dx, dy, slopes = polish(target, start, record, count, sought)

        last = (rounds >= many_rounds(problem)) | (found.error <= 1)
        radius = (now.unpolished & ~last).astype(dx.dtype)
        step: tuple[Array, Array] = optax.tree.where(
            now.unpolished, (dx, dy), (found.x, found.y)
        )
        slopes |= now.slopes
        candidates = find_candidates(problem, *step, radius, slopes)
        proven = (found.error <= 1) & (largest(jnp.concatenate(step)) > TUNING.vanished)
        conflict = proven & _exceeds_tolerance(problem, found.y, now.best.x)
        descends = proven & candidates.ray & _is_straight(problem, found.x)
        status = first_status(
            (now.unpolished & found.passes, Status.SOLVED),
            ((sought == FARKAS) & conflict, Status.INFEASIBLE),
            ((sought == RAY) & descends, Status.UNBOUNDED),
        )
        # If a conflict was tried first, a ray is left.
        ray = now.candidates.ray & now.candidates.conflict
        left = now.candidates._replace(conflict=FALSE, ray=ray)
        best, candidates = optax.tree.where(
            now.unpolished, (found, candidates), (now.best, left)
        )
        return _Search(best, status, FALSE, candidates, slopes)

    def is_open(now: _Search) -> Array:
        return (now.status == RUNNING) & (now.unpolished | now.candidates.any)

    def search() -> tuple[Point, Array]:
        last = while_loop(is_open, attempt, first)
        return last.best, last.status

    first = _Search(best, jnp.int32(RUNNING), rounds > 0, candidates)
    return only_if(is_open(first), search, (best, first.status))
