"""An objective on a manifold, as a function of a vector."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from jaxopt_suite._core import Manifold, Objective, grad, linearize, value_and_grad
from jaxopt_suite._numerics import (
    actual_reduction,
    all_finite,
    eigh,
    matmul,
    probes_on_device,
    ratio,
    safe_norm,
)
from jaxopt_suite.manifolds._matrices import symmetric

# From a shift and b to the tangent p with (H + shift * I) p = b, and to whether that
# matrix is positive definite on the tangent space.
ShiftedSolver = Callable[[Array, Array], tuple[Array, Array]]

# The rounding error of f, in units of eps * |f|.
_VALUE_NOISE = 100


def flat(tree: Any) -> Array:
    """Returns a point or a tangent vector as one vector."""
    return ravel_pytree(tree)[0]


def dot(u: Array, v: Array) -> Array:
    """The inner product, in full precision on any device."""
    return (u * v).sum()


class Trial(NamedTuple):
    """A trial point."""

    x: Array
    value: Array
    euclidean_gradient: Array
    reduction: Array  # of the objective; -inf for a point that cannot be used
    linear_reduction: Array  # what the gradient predicts for the retracted step


class Point(NamedTuple):
    """An iterate, with its gradient along the face that descent stays in."""

    x: Array
    value: Array
    euclidean_gradient: Array
    gradient: Array
    face: Any
    face_converged: Array  # whether the iteration that finds the face did

    def no_trial(self) -> Trial:
        """Returns a trial that stays here, and is never accepted."""
        zero = jnp.zeros_like(self.value)
        return Trial(self.x, self.value, self.euclidean_gradient, zero - jnp.inf, zero)

    def shortest_step(self) -> Array:
        """Returns the length below which a step is lost in rounding."""
        return jnp.finfo(self.x.dtype).eps * safe_norm(self.x) / 4


class ManifoldObjective(Objective):
    """The arguments of `riemannian_minimize`. The manifold sees the unknowns alone."""

    manifold: Manifold
    shifted_solver_fn: Callable[..., Any] | None

    def __init__(
        self,
        f: Callable[..., Any],
        manifold: Manifold,
        x0: Any,
        args: Any = (),
        shifted_solver_fn: Callable[..., Any] | None = None,
    ) -> None:
        super().__init__(f, x0, args)
        self.manifold, self.shifted_solver_fn = manifold, shifted_solver_fn

    def tangent(self, x: Array, v: Array) -> Array:
        """Projects onto the tangent space."""
        return flat(self.manifold.project(self.as_tree(x), self.as_tree(v)))

    def on_face(self, x: Array, face: Any, v: Array) -> Array:
        """Projects onto the part of the tangent space that a face leaves free."""
        project = self.manifold._project_on_face
        return flat(project(self.as_tree(x), face, self.as_tree(v)))

    def is_feasible(self, x: Array) -> Array:
        """Whether x is on the manifold."""
        violation = self.manifold.violation(self.as_tree(x))
        return violation <= jnp.finfo(x.dtype).eps ** 0.5

    def point_at(self, x: Array) -> Point:
        """Returns a first iterate."""
        return self._point(x, *value_and_grad(self)(x), None)

    def _point(self, x: Array, value: Array, euclidean: Array, last_face: Any) -> Point:
        trees = self.as_tree(x), self.as_tree(euclidean)
        face, converged = self.manifold._face(*trees, last_face)
        # The second pass removes the first one's rounding, large beside a small result.
        gradient = self.on_face(x, face, self.on_face(x, face, euclidean))
        return Point(x, value, euclidean, gradient, face, jnp.asarray(converged))

    def next_point(self, point: Point, trial: Trial, accepted: Array) -> Point:
        """Returns the iterate at a trial, or the same one again."""
        return self._point(
            jnp.where(accepted, trial.x, point.x),
            jnp.where(accepted, trial.value, point.value),
            jnp.where(accepted, trial.euclidean_gradient, point.euclidean_gradient),
            point.face,
        )

    def trial(self, point: Point, step: Array) -> Trial:
        """Retracts a step, and measures the reduction of f."""
        eps = jnp.finfo(step.dtype).eps
        rate = ratio(safe_norm(step), safe_norm(point.gradient))
        retract = self.manifold._retract_on_face
        x = flat(retract(self.as_tree(point.x), point.face, self.as_tree(step), rate))
        value, euclidean = value_and_grad(self)(x)
        move = x - point.x
        linear = -dot(point.gradient, move)
        new_gradient = self.on_face(point.x, point.face, self.tangent(x, euclidean))
        # After so short a move the slopes are better than the values, whatever f is.
        short = safe_norm(move) <= 10 * eps**0.5 * safe_norm(point.x)
        reduction, _ = actual_reduction(
            point.value - value,
            (linear - dot(new_gradient, move)) / 2,
            jnp.where(short, jnp.inf, _VALUE_NOISE * eps * abs(point.value)),
        )
        usable = all_finite(value, euclidean) & self.is_feasible(x)
        return Trial(
            x, value, euclidean, jnp.where(usable, reduction, -jnp.inf), linear
        )

    def hessian_fn(self, point: Point) -> Callable[[Array], Array]:
        """Returns the product with the Riemannian Hessian."""
        _, change_fn = linearize(lambda x: self.tangent(x, grad(self)(x)), point.x)
        return lambda v: self.on_face(point.x, point.face, change_fn(v))

    def curvature(self, point: Point) -> Array:
        """Returns the size of the Hessian, or of the one that the gradient suggests."""
        v = self.on_face(point.x, point.face, probes_on_device(1, point.x)[0])
        found = ratio(safe_norm(self.hessian_fn(point)(v)), safe_norm(v))
        return found + ratio(safe_norm(point.gradient), safe_norm(point.x))

    def shifted_solver(self, point: Point) -> ShiftedSolver:
        """Returns the given shifted solver on vectors, or the dense one."""
        if self.shifted_solver_fn is None:
            return self._dense_solver(point)
        solve_fn = self.call(self.shifted_solver_fn, point.x)

        def on_vectors(shift: Array, b: Array) -> tuple[Array, Array]:
            step, definite = solve_fn(shift, self.as_tree(b))
            return flat(step), jnp.asarray(definite)

        return on_vectors

    def _dense_solver(self, point: Point) -> ShiftedSolver:
        """Diagonalizes the Hessian, as a matrix on the surrounding space."""
        hessian_fn = self.hessian_fn(point)

        def project(v: Array) -> Array:
            return self.on_face(point.x, point.face, v)

        identity = jnp.eye(point.x.size, dtype=point.x.dtype)
        values, basis = eigh(
            symmetric(jax.vmap(lambda v: hessian_fn(project(v)))(identity))
        )
        rounding = 10 * jnp.finfo(values.dtype).eps * abs(values).max()
        values = jnp.where(values < -rounding, values, jnp.maximum(values, 0))

        def solve_fn(shift: Array, b: Array) -> tuple[Array, Array]:
            step = matmul(basis, matmul(project(b), basis) / (values + shift))
            return project(step), values[-1] + shift > 0

        return solve_fn
