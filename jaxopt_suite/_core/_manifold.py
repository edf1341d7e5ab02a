"""What the Riemannian solvers and the optax transformation need of a manifold."""

import abc
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array


class Manifold(eqx.Module):
    """A manifold that lies in a Euclidean space, and has that space's metric.

    A point is an array or a pytree of arrays, and a tangent vector is shaped like it.
    To add a manifold, write the four abstract methods. The Hessian comes from
    differentiating `project` in x, so write that as a smooth formula.

    Examples:
        >>> import jax
        >>> import jax.numpy as jnp
        >>> from jaxopt_suite import manifolds
        >>> class Sphere(manifolds.Manifold):
        ...     n: int
        ...     def project(self, x, v):
        ...         return v - (x @ v) * x
        ...     def retract(self, x, v):
        ...         return (x + v) / jnp.linalg.norm(x + v)
        ...     def random_point(self, key):
        ...         return self.retract(0, jax.random.normal(key, self.n))
        ...     def violation(self, x):
        ...         return abs(x @ x - 1)
        >>> print(Sphere(2).retract(jnp.array([0.0, 1.0]), jnp.array([0.75, 0.0])))
        [0.6 0.8]
    """

    @abc.abstractmethod
    def project(self, x: Any, v: Any) -> Any:
        """Returns the orthogonal projection of v onto the tangent space at x."""

    @abc.abstractmethod
    def retract(self, x: Any, v: Any) -> Any:
        """Returns a point that agrees with `x + v` to first order in a tangent v."""

    @abc.abstractmethod
    def random_point(self, key: Array) -> Any:
        """Returns a point, drawn with a random key."""

    @abc.abstractmethod
    def violation(self, x: Any) -> Array:
        """Returns how far x is from the manifold, as one number without units."""

    def inner(self, x: Any, u: Any, v: Any) -> Array:
        """Returns the inner product of two tangent vectors at x."""
        del x
        products = jax.tree.map(lambda a, b: jnp.sum(a * b), u, v)
        return jnp.asarray(sum(jax.tree.leaves(products)))

    def _is_point(self, node: Any) -> bool:
        """Whether a node of a model's parameters is one whole point."""
        return eqx.is_array(node)

    def _check_point(self, name: str, x: Any) -> None:
        """Refuses a point of the wrong shape."""

    # A manifold with a boundary overrides the rest. A face is the part of the boundary
    # that steepest descent from x stays in, as a pytree of arrays.

    def _face(self, x: Any, gradient: Any, previous: Any) -> tuple[Any, Any]:
        """Returns the face, and whether it is certain. `previous` may be None."""
        return None, True

    def _project_on_face(self, x: Any, face: Any, v: Any) -> Any:
        return self.project(x, v)

    def _retract_on_face(self, x: Any, face: Any, v: Any, rate: Array) -> Any:
        """Retracts a step that is `rate` times as long as the gradient."""
        return self.retract(x, v)

    def _chart(self, x: Any, face: Any, v: Any) -> Any:
        """Any retraction onto the face that is smooth, if only near v = 0."""
        return self.retract(x, v)
