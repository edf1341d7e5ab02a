"""A second test of a point that passes in norm, in which each entry has its own scale.

A norm is blind to the weak part of a problem beside a stiff one. So Newton's step is
taken again with a diagonal preconditioner, down to the measured rounding of the
gradient, and each of its entries is held to that entry's own tolerance.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxopt_suite._kernels import vary_like
from jaxopt_suite._numerics import matmul, safe_norm
from jaxopt_suite._numerics.least_size import least_size
from jaxopt_suite.manifolds._arguments import ratio
from jaxopt_suite.manifolds._problem import Point, Problem, arbitrary
from jaxopt_suite.manifolds._rim import RIMManifold
from jaxopt_suite.manifolds._stiefel import Stiefel
from jaxopt_suite.manifolds._trust_region import truncated

_Map = Callable[[Array], Array]

# Products with random vectors that estimate the size of each row of the Hessian.
_PROBES = 4
# Curvatures within this factor, which the probes' own scatter can reach, are alike.
_ALIKE = 100
# In units of the precision: how far rounding may move an entry of x.
_ROUNDING = 8
# The share of one direction's rounding that may be left unsolved, and by how many
# tolerances all of it may move x.
_NOISE_RTOL, _NOISE_REACH = 0.1, 4
# By this factor a step must exceed the one that the gradient's rounding gives.
_SIGNIFICANT = 3


class Confirmation(NamedTuple):
    """What the second test found."""

    step: Array  # Newton's, or 0 if the gradient is down to its rounding
    excess: Array  # the largest ratio of an entry of the step to its tolerance
    blurred: Array  # whether rounding alone could move x by much more


class Tolerance(NamedTuple):
    """For the length of Newton's step, and for each of its entries."""

    norm: Array
    entries: Array
    sizes: Array  # what those are relative to


def tolerance_at(
    problem: Problem, x: Array, x0: Array, rtol: Array, atol: Array
) -> Tolerance:
    """Returns the tolerances. The library's bounded manifolds know their own sizes."""
    manifold, extent, rounding = problem.manifold, safe_norm(x), 0.0
    if isinstance(manifold, Stiefel):
        sizes = jnp.ones_like(x)
    elif isinstance(manifold, RIMManifold):
        sizes = jnp.repeat(manifold.row_sums.astype(x.dtype), len(manifold.lower))
    else:
        # The origin may be far away, so a size above 1 counts only if x has moved so.
        sizes = jnp.maximum(abs(x), abs(x0))
        sizes = jnp.minimum(sizes, jnp.maximum(abs(x - x0), 1))
        extent = jnp.minimum(extent, jnp.maximum(safe_norm(x - x0), 1))
        rounding = _ROUNDING * jnp.finfo(x.dtype).eps
    return Tolerance(
        atol + rtol * extent + rounding * safe_norm(x),
        atol + rtol * sizes + rounding * abs(x),
        sizes,
    )


def _probes(like: Array) -> Array:
    return vary_like(arbitrary(jnp.zeros((_PROBES, len(like)), like.dtype)), like)


def diagonal(hessian_fn: _Map, free_fn: _Map, sizes: Array) -> Array:
    """Estimates each entry's curvature. It is 0 for one that cannot move by itself."""

    def probe(v: Array) -> tuple[Array, Array]:
        v = free_fn(sizes * v)
        return v, hessian_fn(v)

    moves, changes = (safe_norm(x, 0) for x in lax.map(probe, _probes(sizes)))
    movable = moves > jnp.finfo(sizes.dtype).eps ** 0.5 * sizes
    return jnp.where(movable, ratio(changes, moves), 0)


def ignores_rotations(problem: Problem, x: Array) -> Array:
    """Whether f is known to depend on the span of a point's columns alone.

    Then `y.T @ gradient` is symmetric everywhere, which one arbitrary point y tests.
    """
    if not isinstance(problem.manifold, Stiefel):
        return jnp.array(False)
    y = problem.manifold.retract(
        *map(problem.as_tree, (x, problem.tangent(x, arbitrary(x))))
    )
    gradient = problem.as_tree(jax.grad(problem)(y.ravel()))
    moments = matmul(y.T, gradient)
    rounding = 6 * _ROUNDING * jnp.finfo(x.dtype).eps
    return safe_norm(moments - moments.T) <= rounding * safe_norm(gradient)


def across(
    problem: Problem, x: Array, face: object, symmetric: Array, v: Array
) -> Array:
    """Projects onto the free directions, less the rotations that f ignores."""
    if not isinstance(problem.manifold, Stiefel):
        return problem.on_face(x, face, v)
    basis = problem.as_tree(x)
    inside = matmul(basis.T, problem.as_tree(v))
    inside = jnp.where(symmetric, inside, (inside + inside.T) / 2)
    return v - matmul(basis, inside).ravel()


def confirm(
    problem: Problem,
    point: Point,
    tolerance: Tolerance,
    symmetric: Array,
    passed: Array,
) -> Confirmation:
    """Takes the preconditioned step. `passed` is whether the plain one is short."""
    x, eps = point.x, jnp.finfo(point.x.dtype).eps
    hessian_fn, signs = problem.hessian_fn(point), jnp.sign(_probes(x))

    def free(v: Array) -> Array:
        return across(problem, x, point.face, symmetric, v)

    sizes = tolerance.sizes
    curvatures = diagonal(hessian_fn, free, sizes)
    scale = ratio(1, jnp.sqrt(curvatures))
    # Where all entries are alike, the plain step has said all that this one would.
    alike = ((curvatures == 0) | (_ALIKE * curvatures >= curvatures.max())).all()
    alike &= tolerance.norm <= len(x) ** 0.5 * tolerance.entries.min()

    nudge = 2 * eps * x * signs[0]
    again = problem.tangent(x + nudge, jax.grad(problem)(x + nudge))
    gradient = free(point.gradient)
    noise = free(free(again) - gradient + eps * point.ambient * signs[1])

    def solve(task: tuple[Array, Array, Array]) -> Array:
        scale, rhs, rtol = task
        step = truncated(
            lambda u: scale * free(hessian_fn(free(scale * u))),
            scale * rhs,
            safe_norm(ratio(sizes, scale)),
            rtol,
        )[0]
        return free(scale * step)

    def down_to_noise(scale: Array, skipped: Array) -> tuple[Array, Array, Array]:
        level = ratio(safe_norm(scale * noise), safe_norm(scale * gradient))
        return (
            scale,
            gradient,
            jnp.where(skipped, jnp.inf, jnp.maximum(level, eps**0.6)),
        )

    # The rounding of the stiff entries hides some of the others' gradient even so. A
    # second solve holds them still.
    energies = curvatures * sizes**2
    stiff = energies > _ALIKE * least_size(energies, even=True)
    tasks = [
        down_to_noise(scale, passed & alike),
        down_to_noise(jnp.where(stiff, 0, scale), ~stiff.any()),
    ]
    isolated = isinstance(problem.manifold, Stiefel)
    if isolated:
        # A gradient of the rounding's size goes unseen, in whichever direction it is.
        unseen = free(ratio(arbitrary(x), scale))
        unseen *= ratio(safe_norm(scale * noise), safe_norm(scale * unseen))
        tasks.append((scale, unseen, jnp.asarray(_NOISE_RTOL / len(x) ** 0.5, x.dtype)))
    else:
        # A flat direction may be a symmetry, along which the step is rounding alone.
        # It is none if the gradient leads much further along it than its rounding does.
        tasks += [(scale, rhs, jnp.asarray(eps)) for rhs in (gradient, noise)]
    steps = lax.map(solve, tuple(map(jnp.stack, zip(*tasks, strict=True))))
    excess = ratio(abs(steps), tolerance.entries).max(1)
    blurred = isolated & (excess[2] > _NOISE_REACH)
    weak = (excess[:2].max() <= 1) & (excess[2] > _SIGNIFICANT * excess[-1])
    excess = excess[:3].at[2].set(jnp.where(weak & (not isolated), excess[2], 0))
    return Confirmation(steps[excess.argmax()], excess.max(), blurred)
