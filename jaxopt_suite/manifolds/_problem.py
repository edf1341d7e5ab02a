"""An objective on a manifold, as the iterations on flat vectors see it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from jaxopt_suite._core import Manifold, checks
from jaxopt_suite._kernels import vary_like
from jaxopt_suite._numerics import all_finite, safe_norm
from jaxopt_suite.manifolds._arguments import ratio


def flat(tree: Any) -> Array:
    """Returns a point or a tangent vector as one vector."""
    return ravel_pytree(tree)[0]


def dot(u: Array, v: Array) -> Array:
    """The inner product, in full precision on any device."""
    return (u * v).sum()


def arbitrary(like: Array) -> Array:
    """Returns a fixed vector with entries of order 1 and no pattern."""
    # No key that a user would choose: a start drawn with it would share its directions.
    key = jax.random.fold_in(jax.random.key(0x5EED), 0x7A9E31C5)
    return jax.random.normal(key, like.shape, like.dtype)


class Trial(NamedTuple):
    """Where a step led."""

    x: Array
    value: Array
    ambient: Array  # the Euclidean gradient
    gain: Array  # the fall of the objective; -inf for a point that cannot be used
    linear_gain: Array  # what the gradient predicts for the move that was really made


class Point(NamedTuple):
    """An iterate, with its gradient along the face that descent stays in."""

    x: Array
    value: Array
    ambient: Array
    gradient: Array
    face: Any
    certain: Array  # whether the face is

    def no_trial(self) -> Trial:
        """Returns a trial that stays here, and is never accepted."""
        zero = jnp.zeros_like(self.value)
        return Trial(self.x, self.value, self.ambient, zero - jnp.inf, zero)

    def shortest_step(self) -> Array:
        """Returns the length below which a step is lost in rounding."""
        return jnp.finfo(self.x.dtype).eps * safe_norm(self.x) / 4


class Problem(NamedTuple):
    """A manifold and an objective on it."""

    f: Callable[..., Any]
    args: tuple[Any, ...]
    manifold: Manifold
    as_tree: Callable[[Array], Any]

    def __call__(self, x: Array) -> Array:
        value = checks.objective("f", self.f(self.as_tree(x), *self.args))
        return jnp.asarray(value, x.dtype)

    def tangent(self, x: Array, v: Array) -> Array:
        """Projects onto the tangent space."""
        return flat(self.manifold.project(self.as_tree(x), self.as_tree(v)))

    def on_face(self, x: Array, face: Any, v: Array) -> Array:
        """Projects onto the part of the tangent space that a face leaves free."""
        project = self.manifold._project_on_face
        return flat(project(self.as_tree(x), face, self.as_tree(v)))

    def holds(self, x: Array) -> Array:
        """Whether x is on the manifold."""
        violation = self.manifold.violation(self.as_tree(x))
        return violation <= jnp.finfo(x.dtype).eps ** 0.5

    def start(self, x: Array) -> Point:
        """Returns the first iterate."""
        x = vary_like(x, self(x), self.manifold.violation(self.as_tree(x)))
        return self._point(x, *jax.value_and_grad(self)(x), None)

    def _point(self, x: Array, value: Array, ambient: Array, previous: Any) -> Point:
        trees = self.as_tree(x), self.as_tree(ambient)
        face, certain = self.manifold._face(*trees, previous)
        # The second pass removes the first one's rounding, large beside a small result.
        gradient = self.on_face(x, face, self.on_face(x, face, ambient))
        point = Point(x, value, ambient, gradient, face, jnp.asarray(certain))
        return vary_like(point, point)

    def moved(self, point: Point, trial: Trial, accepted: Array) -> Point:
        """Returns the iterate at a trial, or the same one again."""
        x, value, ambient = (
            jnp.where(accepted, new, old)
            for new, old in zip(trial[:3], point[:3], strict=True)
        )
        return self._point(x, value, ambient, point.face)

    def attempt(self, point: Point, step: Array) -> Trial:
        """Retracts a step, and measures what it gains."""
        eps = jnp.finfo(step.dtype).eps
        rate = ratio(safe_norm(step), safe_norm(point.gradient))
        retract = self.manifold._retract_on_face
        x = flat(retract(self.as_tree(point.x), point.face, self.as_tree(step), rate))
        value, ambient = jax.value_and_grad(self)(x)
        move, gain = x - point.x, point.value - value
        linear = -dot(point.gradient, move)
        # Where rounding hides the gain, the slopes at both ends give it.
        end = self.on_face(point.x, point.face, self.tangent(x, ambient))
        hidden = abs(gain) <= 100 * eps * abs(point.value)
        hidden |= safe_norm(move) <= 10 * eps**0.5 * safe_norm(point.x)
        gain = jnp.where(hidden, (linear - dot(end, move)) / 2, gain)
        usable = all_finite(value, ambient) & self.holds(x)
        return Trial(x, value, ambient, jnp.where(usable, gain, -jnp.inf), linear)

    def hessian_fn(self, point: Point) -> Callable[[Array], Array]:
        """Returns the product with the Riemannian Hessian."""
        _, change_fn = jax.linearize(
            lambda x: self.tangent(x, jax.grad(self)(x)), point.x
        )
        return lambda v: self.on_face(point.x, point.face, change_fn(v))


def agreement(point: Point, step: Array, predicted: Array, trial: Trial) -> Array:
    """Returns the gain over a model's prediction, allowing for a step cut short."""
    corrected = predicted + dot(point.gradient, step) + trial.linear_gain
    expected = jnp.maximum(corrected, jnp.minimum(predicted, trial.linear_gain) / 2)
    return jnp.where(expected > 0, ratio(trial.gain, expected), -jnp.inf)
