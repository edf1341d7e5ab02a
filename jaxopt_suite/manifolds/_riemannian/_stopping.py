"""The stopping test: Newton's step must be short, in norm and in each entry.

A norm is blind to the weak part of a problem beside a stiff one. So Newton's step is
taken again with a diagonal preconditioner, down to the measured rounding of the
gradient, and each of its entries is compared with that entry's own tolerance.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxopt_suite._core import cond, grad
from jaxopt_suite._numerics import (
    conjugate_gradients,
    matmul,
    probes_on_device,
    ratio,
    safe_norm,
)
from jaxopt_suite._numerics.least_size import least_size
from jaxopt_suite.manifolds._riemannian._method import MAX_CG_STEPS
from jaxopt_suite.manifolds._riemannian._problem import (
    ManifoldObjective,
    Point,
)
from jaxopt_suite.manifolds._rim._method import RIMManifold
from jaxopt_suite.manifolds._stiefel import Stiefel

_Map = Callable[[Array], Array]

# Products with random vectors that estimate the size of each row of the Hessian.
_PROBES = 4
# Curvatures within this factor, which the probes' own scatter can reach, are alike.
_ALIKE = 100
# In units of the precision: how far rounding may move an entry of x.
_ROUNDING = 8
# The fraction of one direction's rounding that may be left unsolved, and by how many
# tolerances all of it may move x.
_NOISE_RTOL, _NOISE_STEP = 0.1, 1
# By this factor a step must exceed the one that the gradient's rounding gives.
_SIGNIFICANT = 3


class EntrywiseTest(NamedTuple):
    """The result of the entrywise test."""

    step: Array  # Newton's, or 0 if the gradient is down to its rounding
    excess: Array  # the largest ratio of an entry of the step to its tolerance
    noisy: Array  # whether rounding alone could move x by much more


class Tolerance(NamedTuple):
    """For the length of Newton's step, and for each of its entries."""

    norm: Array
    entries: Array
    sizes: Array  # what those are relative to


def hessian_row_sizes(
    hessian_fn: _Map, free_fn: _Map, directions: Array, sizes: Array
) -> Array:
    """Estimates each entry's curvature. It is 0 for one that cannot move by itself."""

    def probe(v: Array) -> tuple[Array, Array]:
        v = free_fn(sizes * v)
        return v, hessian_fn(v)

    moves, changes = (safe_norm(x, 0) for x in lax.map(probe, directions))
    movable = moves > jnp.finfo(sizes.dtype).eps ** 0.5 * sizes
    return jnp.where(movable, ratio(changes, moves), 0)


def ignores_rotations(problem: ManifoldObjective, x: Array) -> Array:
    """Whether f is known to depend on the span of a point's columns alone.

    Then `y.T @ gradient` is symmetric everywhere, which one arbitrary point y tests.
    """
    if not isinstance(problem.manifold, Stiefel):
        return jnp.array(False)
    y = problem.manifold.retract(
        *map(problem.as_tree, (x, problem.tangent(x, probes_on_device(1, x)[0])))
    )
    gradient = problem.as_tree(grad(problem)(y.ravel()))
    moments = matmul(y.T, gradient)
    rounding = 6 * _ROUNDING * jnp.finfo(x.dtype).eps
    return safe_norm(moments - moments.T) <= rounding * safe_norm(gradient)


class StoppingTest(NamedTuple):
    """What the test needs, and does not change during a run."""

    origin: Array  # the user's own start, also in a run that goes on from `init`
    rtol: Array
    atol: Array
    probes: Array
    symmetric: Array  # whether f ignores rotations of a point of `Stiefel`

    @classmethod
    def of(
        cls, problem: ManifoldObjective, rtol: Array, atol: Array, symmetric: Array
    ) -> Self:
        """Returns the test for a problem."""
        origin = jnp.nan_to_num(problem.x0)
        return cls(origin, rtol, atol, probes_on_device(_PROBES, origin), symmetric)

    def tolerance(self, problem: ManifoldObjective, x: Array) -> Tolerance:
        """Returns the tolerances at x. Our bounded manifolds know their own sizes."""
        manifold, extent, rounding = problem.manifold, safe_norm(x), 0.0
        if isinstance(manifold, Stiefel):
            sizes = jnp.ones_like(x)
        elif isinstance(manifold, RIMManifold):
            sizes = jnp.repeat(manifold.row_sums.astype(x.dtype), len(manifold.lower))
        else:
            # The origin may be far away, so a size above 1 needs as long a move of x.
            sizes = jnp.maximum(abs(x), abs(self.origin))
            sizes = jnp.minimum(sizes, jnp.maximum(abs(x - self.origin), 1))
            extent = jnp.minimum(extent, jnp.maximum(safe_norm(x - self.origin), 1))
            rounding = _ROUNDING * jnp.finfo(x.dtype).eps
        return Tolerance(
            self.atol + self.rtol * extent + rounding * safe_norm(x),
            self.atol + self.rtol * sizes + rounding * abs(x),
            sizes,
        )

    def free(self, problem: ManifoldObjective, x: Array, face: Any, v: Array) -> Array:
        """Projects onto the free directions, less the rotations that f ignores."""
        if not isinstance(problem.manifold, Stiefel):
            return problem.on_face(x, face, v)
        basis = problem.as_tree(x)
        inside = matmul(basis.T, problem.as_tree(v))
        inside = jnp.where(self.symmetric, inside, (inside + inside.T) / 2)
        return v - matmul(basis, inside).ravel()

    def distance(
        self, problem: ManifoldObjective, point: Point, tolerance: Array
    ) -> Array:
        """Estimates the way to a stationary point by Newton's step, up to `norm(x)`.

        The iterates of conjugate gradients only grow, so the first beyond the tolerance
        ends the work. Far from a solution this costs one product with the Hessian.
        """
        eps, hessian_fn = jnp.finfo(point.x.dtype).eps, problem.hessian_fn(point)
        on_face = functools.partial(problem.on_face, point.x, point.face)
        noise = on_face(2 * eps * point.euclidean_gradient * self.probes[0])
        size, floor = safe_norm(point.gradient), safe_norm(noise)
        length = conjugate_gradients(
            hessian_fn,
            -point.gradient,
            rtol=jnp.maximum(eps**0.75, ratio(floor, size)),
            max_steps=MAX_CG_STEPS,
            radius=tolerance,
        ).length
        free, rounding = on_face(on_face(self.probes[0])), 10 * eps

        def with_noise() -> Array:
            # A gradient that is lost in its own rounding proves nothing.
            curvature, usual = lax.map(
                lambda v: safe_norm(hessian_fn(ratio(v, safe_norm(v)))),
                jnp.stack([noise, free]),
            )
            # Noise that lies along a symmetry leads to no other value.
            curvature = jnp.where(curvature < rounding * usual, usual, curvature)
            constant = (curvature == 0) & (size == 0)
            return jnp.maximum(length, jnp.where(constant, 0, floor / 4 / curvature))

        found = cond((length <= tolerance) & (floor > 0), with_noise, lambda: length)
        # At a vertex nothing is free, and the gradient is rounding alone.
        vertex = safe_norm(free) <= rounding
        vertex &= size <= rounding * safe_norm(point.euclidean_gradient)
        found = jnp.where(vertex, 0, found)
        far = safe_norm(point.x) + 2 * tolerance
        found = jnp.where(point.face_converged & (found < far), found, far)
        return jnp.where(jnp.isfinite(size), found, jnp.nan)

    def entrywise(
        self,
        problem: ManifoldObjective,
        point: Point,
        tolerance: Tolerance,
        passed: Array,
    ) -> EntrywiseTest:
        """Takes the preconditioned step. `passed` is whether the plain one is short."""
        x, eps, sizes = point.x, jnp.finfo(point.x.dtype).eps, tolerance.sizes
        hessian_fn, signs = problem.hessian_fn(point), jnp.sign(self.probes)
        free = functools.partial(self.free, problem, x, point.face)
        curvatures = hessian_row_sizes(hessian_fn, free, self.probes, sizes)
        scale = ratio(1, jnp.sqrt(curvatures))
        # Where all entries are alike, the plain step has said all that this one would.
        alike = ((curvatures == 0) | (_ALIKE * curvatures >= curvatures.max())).all()
        # Not so on `Stiefel`, where a basis can mix a stiff direction into all entries.
        isolated = isinstance(problem.manifold, Stiefel)
        alike &= not isolated
        alike &= tolerance.norm <= len(x) ** 0.5 * tolerance.entries.min()

        nearby = x + 2 * eps * x * signs[0]
        again = problem.tangent(nearby, grad(problem)(nearby))
        gradient = free(point.gradient)
        noise = free(free(again) - gradient + eps * point.euclidean_gradient * signs[1])

        def newton_step(system: _System) -> Array:
            scale = system.scale
            found = conjugate_gradients(
                lambda u: scale * free(hessian_fn(free(scale * u))),
                -scale * system.gradient,
                rtol=system.rtol,
                max_steps=MAX_CG_STEPS,
                radius=safe_norm(ratio(sizes, scale)),
            )
            return free(scale * found.x)

        def down_to_noise(scale: Array, skipped: Array) -> _System:
            level = ratio(safe_norm(scale * noise), safe_norm(scale * gradient))
            rtol = jnp.where(skipped, jnp.inf, jnp.maximum(level, eps**0.6))
            return _System(scale, gradient, rtol)

        # The rounding of the stiff entries hides some of the others' gradient even so.
        # A second solve fixes the stiff ones.
        energies = curvatures * sizes**2
        stiff = energies > _ALIKE * least_size(energies, even=True)
        systems = [
            down_to_noise(scale, passed & alike),
            down_to_noise(jnp.where(stiff, 0, scale), ~stiff.any()),
        ]
        if isolated:
            # A gradient of the rounding's size goes unseen, in whichever direction.
            unseen = free(ratio(self.probes[0], scale))
            unseen *= ratio(safe_norm(scale * noise), safe_norm(scale * unseen))
            rtol = jnp.asarray(_NOISE_RTOL / len(x) ** 0.5, x.dtype)
            systems.append(_System(scale, unseen, rtol))
        else:
            # A flat direction may be a symmetry, along which the step is all rounding.
            # It is none if the gradient leads much further than its rounding does.
            systems += [_System(scale, b, jnp.asarray(eps)) for b in (gradient, noise)]
        steps = lax.map(newton_step, jax.tree.map(lambda *x: jnp.stack(x), *systems))
        *excess, by_noise = ratio(abs(steps), tolerance.entries).max(1)
        if not isolated:
            whole, soft, exact = excess
            weak = (jnp.maximum(whole, soft) <= 1) & (exact > _SIGNIFICANT * by_noise)
            excess = [whole, soft, jnp.where(weak, exact, 0)]
        excess, noisy = jnp.stack(excess), isolated & (by_noise > _NOISE_STEP)
        return EntrywiseTest(steps[excess.argmax()], excess.max(), noisy)


class _System(NamedTuple):
    """A Newton system, scaled on both sides."""

    scale: Array
    gradient: Array
    rtol: Array
