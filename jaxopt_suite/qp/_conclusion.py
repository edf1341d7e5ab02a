"""From an engine's iterate to a status with proof.

A solution is proven by a polish. So is a certificate that there is none, as it solves
the problem's cone: the same problem without q and right-hand sides.

    a Farkas vector y has C'y = 0, while its support is negative
    a descent ray x has P x = 0 and breaks no hard row, while the objective falls

`UNBOUNDED` here stands for a ray alone. The driver then looks for a feasible point.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import optax
from jax import Array

from jaxopt_suite._core import RUNNING, Status, first_status, only_if, while_loop
from jaxopt_suite._kernels import vary_like
from jaxopt_suite._numerics import largest, summarize
from jaxopt_suite.qp._optimality import Point, admissible, blank_point, support
from jaxopt_suite.qp._polish import (
    FARKAS,
    FEW_ROUNDS,
    RAY,
    SOLUTION,
    Guess,
    many_rounds,
    polish,
)
from jaxopt_suite.qp._precision import precision_of
from jaxopt_suite.qp._problem import Problem

# A step that rules out all solutions within this distance is worth a proof. After each
# that fails, the distance grows.
FIRST_RADIUS, RADIUS_GROWTH = 1e3, 4
# A ray pays for a soft row that it leaves at this rate, and keeps the others.
_PAID = 1e-3
# How much larger than q the gradient's other terms may be, until a polish shows them.
_CANCELLATION = 200
# A direction that has shrunk to this passes any test, and proves nothing.
_VANISHED = 1e-15


class Leads(NamedTuple):
    """The directions of a step, and whether they look like certificates."""

    dx: Array
    dy: Array
    conflict: Array
    ray: Array

    @property
    def any(self) -> Array:
        """Whether there is something to prove."""
        return self.conflict | self.ray


class _Search(NamedTuple):
    best: Point
    status: Array
    unpolished: Array
    leads: Leads
    slopes: Array  # as `Polished.slopes`


def no_leads(point: Point) -> Leads:
    """Returns leads of the right shapes that suggest nothing."""
    return Leads(point.x, point.y, jnp.bool_(False), jnp.bool_(False))


def find_leads(
    problem: Problem, dx: Array, dy: Array, radius: Array, slopes: Any = False
) -> Leads:
    """Tests whether a step rules out all solutions within a distance.

    `slopes` says that a polish has found the objective to fall along dx.
    """
    form, hard = problem.form, jnp.isinf(problem.penalty)
    dy = admissible(problem, dy, jnp.where(hard, jnp.inf, 0).astype(dy.dtype))
    outward = abs(admissible(problem, form.rows(dx), jnp.asarray(jnp.inf, dx.dtype)))
    objection, margin, price = summarize(
        largest_of=[jnp.where(hard, outward, 0)],
        sums_of=[-support(problem, dy), jnp.where(hard, 0, problem.penalty) * outward],
    )
    doubt = precision_of(dx).slope * jnp.where(slopes, 0.25, _CANCELLATION)
    terms = problem.q * dx
    Cty, Px, slope = summarize(
        largest_of=[form.columns(dy), form.hessian(dx)],
        sums_of=[terms + doubt.astype(dx.dtype) * abs(terms)],
    )
    ray = ~problem.definite & (-slope - price > radius * jnp.maximum(Px, objection))
    return Leads(dx, dy, margin > radius * Cty, ray)


def _cone(problem: Problem, leads: Leads) -> Problem:
    zeros, rates = jnp.zeros_like(problem.lower), problem.form.rows(leads.dx)
    outward = abs(admissible(problem, rates, zeros + jnp.inf))
    paid = leads.conflict | (outward > _PAID * largest(leads.dx))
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


def _cone_guess(cone: Problem, leads: Leads) -> Guess:
    x = jnp.where(leads.conflict, 0, leads.dx / largest(leads.dx))
    y = jnp.where(leads.conflict, leads.dy / largest(leads.dy), 0)
    # Entries under this share of a direction's largest are first taken for 0.
    small, rows = precision_of(x).regularization ** (2 / 3), cone.form.rows(x)
    side = jnp.where((cone.upper == 0) & (y >= 0), 1, -1)
    slack = jnp.where(side > 0, cone.upper - rows, rows - cone.lower)
    active = jnp.where(leads.conflict, abs(y) > small, slack < small)
    states = jnp.where(active | (cone.lower == cone.upper), side, 0)
    return Guess(x, y, states.astype(jnp.int32))


def _exceeds_tolerance(problem: Problem, y: Array, x: Array) -> Array:
    """Whether a Farkas vector's margin is more than the rows may be off, near x."""
    terms = abs(y) * problem.form.magnitudes(x, y)[0]
    rtol = jnp.maximum(problem.rtol, precision_of(x).rounding) / 2
    allowed = abs(y) * problem.atol / problem.row_unit
    allowed += rtol * jnp.maximum(terms, abs(support(problem, y)))
    return (support(problem, y) + allowed).sum() < 0


def conclude(
    problem: Problem, guess: Guess, rounds: Array, leads: Leads, best: Point
) -> tuple[Point, Array]:
    """Returns the best point, and a status that is `RUNNING` if nothing was proven.

    With `rounds`, the guess is polished, and the leads are those of its last step.
    """

    def attempt(now: _Search) -> _Search:
        sought = jnp.where(now.leads.conflict, FARKAS, RAY)
        sought = jnp.where(now.unpolished, SOLUTION, sought)
        cone = _cone(problem, now.leads)
        # One call for all three, so that it is compiled once.
        target, start, record, count = optax.tree.where(
            now.unpolished,
            (problem._replace(form=None), guess, now.best, rounds),
            (
                cone._replace(form=None),
                _cone_guess(cone, now.leads),
                blank_point(cone),
                jnp.int32(FEW_ROUNDS),
            ),
        )
        target = target._replace(form=problem.form)
        found, dx, dy, slopes = polish(target, start, record, count, sought)

        last = (rounds >= many_rounds(problem)) | (found.error <= 1)
        radius = (now.unpolished & ~last).astype(dx.dtype)
        step = optax.tree.where(now.unpolished, (dx, dy), (found.x, found.y))
        slopes |= now.slopes
        leads = find_leads(problem, step[0], step[1], radius, slopes)
        proven = (found.error <= 1) & (largest(jnp.concatenate(step)) > _VANISHED)
        conflict = proven & _exceeds_tolerance(problem, found.y, now.best.x)
        status = first_status(
            (now.unpolished & found.passes, Status.SOLVED),
            ((sought == FARKAS) & conflict, Status.INFEASIBLE),
            ((sought == RAY) & proven & leads.ray, Status.UNBOUNDED),
        )
        left = now.leads._replace(
            conflict=jnp.bool_(False), ray=now.leads.ray & now.leads.conflict
        )
        best, leads = optax.tree.where(now.unpolished, (found, leads), (now.best, left))
        return _Search(best, status, jnp.bool_(False), leads, slopes)

    def search() -> tuple[Point, Array]:
        return while_loop(
            lambda now: (now.status == RUNNING) & (now.unpolished | now.leads.any),
            attempt,
            _Search(best, jnp.int32(RUNNING), rounds > 0, leads, jnp.bool_(False)),
        )[:2]

    nothing = vary_like((best, jnp.int32(RUNNING)), best, problem.q)
    return only_if((rounds > 0) | leads.any, search, nothing)
