"""Terms of a decentralized objective, each known by its proximal operator."""

import abc
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxopt_suite._core import checks, flatten, grad, jvp, value_and_grad
from jaxopt_suite._numerics import irregular
from jaxopt_suite.distributed._nodes import leading_size


class Prox(NamedTuple):
    """A node's minimiser of `term(x) + k |x - z|^2 / 2`, perhaps an inexact one."""

    x: Array
    subgradient: Array  # of the term at x, or within `distance` of it
    memory: Any = None  # from which the next call starts
    distance: ArrayLike = 0.0


class Term(eqx.Module):
    """A convex function that is a sum over nodes.

    `_split` makes each node's data. The methods after it serve one node, on vectors.
    """

    _smooth: ClassVar[bool] = False

    @abc.abstractmethod
    def _total(self, nodes: int, x: Array) -> Array:
        """The sum over all nodes, differentiable in the term's data."""

    @abc.abstractmethod
    def _split(self, nodes: int, x: Array) -> Any:
        """Checks the shapes, and returns arrays with a first axis of nodes."""

    @abc.abstractmethod
    def _value(self, data: Any, x: Array) -> Array: ...

    @abc.abstractmethod
    def _prox(self, data: Any, z: Array, k: Array, memory: Any) -> Prox: ...

    @abc.abstractmethod
    def _curvature(self, data: Any, x: Array) -> Array:
        """A typical second derivative for each unknown."""

    def _hessian_product(self, data: Any, x: Array, v: Array) -> Array:
        """The Hessian times v, with a typical one in its place at kinks."""
        return self._curvature(data, x) * v

    def _kinks(self, data: Any, x: Array) -> Array:
        """The unknowns that are known to rest in a kink."""
        return jnp.zeros(x.shape, bool)

    def _memory(self, data: Any, x: Array) -> Any:
        return None

    def _rescaled_memory(self, memory: Any, factor: Array) -> Any:
        """Multiplies the points in a memory."""
        return memory

    def _invalid(self) -> Array:
        """Whether finite data is out of its range."""
        return jnp.array(False)

    def _for(self, as_tree: Callable[[Array], Any]) -> "Term":
        """Returns the term for unknowns that are the flat form of a pytree."""
        return self


class ElasticNet(Term):
    """The regularizer `sum(l1 * abs(x) + l2 * x**2 / 2)`, counted once for all nodes.

    Args:
        l1: The lasso's weight: one number, or one for each unknown.
        l2: The ridge's weight, likewise.

    Examples:
        >>> from jaxopt_suite import distributed
        >>> free_intercept = distributed.ElasticNet(l1=[0.1, 0.1, 0.0])
    """

    l1: Array
    l2: Array

    def __init__(self, l1: ArrayLike = 0.0, l2: ArrayLike = 0.0) -> None:
        checks.in_range("l1", l1)
        checks.in_range("l2", l2)
        self.l1 = jnp.asarray(checks.real_array("l1", l1))
        self.l2 = jnp.asarray(checks.real_array("l2", l2))

    def _weights(self, x: Array) -> Array:
        for name, weight in ("l1", self.l1), ("l2", self.l2):
            if weight.ndim:
                checks.shape(name, weight, len(x), because="or be a scalar")
        both = (
            jnp.broadcast_to(w, x.shape).astype(x.dtype) for w in (self.l1, self.l2)
        )
        return jnp.stack(list(both))

    def _total(self, nodes: int, x: Array) -> Array:
        return self._value(self._weights(x), x)

    def _split(self, nodes: int, x: Array) -> Array:
        return jnp.broadcast_to(self._weights(x) / nodes, (nodes, 2, len(x)))

    def _value(self, data: Array, x: Array) -> Array:
        l1, l2 = data
        return (l1 * abs(x) + l2 * x**2 / 2).sum()

    def _prox(self, data: Array, z: Array, k: Array, memory: Any) -> Prox:
        l1, l2 = data
        # Unlike a clip, this has the right derivative where z and l1 are both 0.
        clipped = jnp.where(abs(k * z) < l1, k * z, jnp.sign(z) * l1)
        x = (k * z - clipped) / (k + l2)
        return Prox(x, clipped + l2 * x)

    def _curvature(self, data: Array, x: Array) -> Array:
        _, l2 = data
        return l2

    def _kinks(self, data: Array, x: Array) -> Array:
        l1, _ = data
        return (x == 0) & (l1 > 0)

    def _rescaled(self, unit: Array) -> Term:
        """Returns the term for the unknowns `x / unit`."""
        l1, l2 = self._weights(unit)
        return eqx.tree_at(
            lambda net: (net.l1, net.l2), self, (l1 * unit, l2 * unit**2)
        )

    def _invalid(self) -> Array:
        return (self.l1 < 0).any() | (self.l2 < 0).any()


class Proximal(Term):
    """Your own convex term, which may differ from node to node.

    The objective holds it once for each node. Both functions take x as a pytree like
    `x0`, and that node's slice of `data`.

    Args:
        value_fn: `value_fn(x, data)` returns the node's term. For a constraint, return
            0.
        prox_fn: `prox_fn(z, step, data)` returns the x that minimises
            `term(x) + |x - z|^2 / (2 * step)`. For a constraint that is the projection.
            `decentralized_gradient` does not need it for its loss.
        data: A pytree of arrays with a first axis of nodes, or None.

    Examples:
        The distance from a number that each node holds, whose sum the median minimises:

        >>> import jax.numpy as jnp
        >>> from jaxopt_suite import distributed
        >>> distance = distributed.Proximal(
        ...     lambda x, own: abs(x - own),
        ...     lambda z, step, own: z - jnp.clip(z - own, -step, step),
        ...     jnp.array([1.0, 2.0, 9.0]),
        ... )
        >>> ring = distributed.Network.ring(3)
        >>> found = distributed.ds_admm(distance, None, ring, 0.0)
        >>> print(f"{found.check().x:.2f}")
        2.00
    """

    value_fn: Callable[[Any, Any], Any]
    prox_fn: Callable[[Any, Array, Any], Any] | None
    data: Any

    _smooth: ClassVar[bool] = True  # on the user's word

    def __init__(
        self,
        value_fn: Callable[[Any, Any], Any],
        prox_fn: Callable[[Any, Array, Any], Any] | None = None,
        data: Any = None,
    ) -> None:
        checks.function("value_fn", value_fn)
        self.value_fn = value_fn
        self.prox_fn = checks.optional_function("prox_fn", prox_fn)
        self.data = jax.tree.map(lambda x: checks.real_array("data", x), data)

    def _for(self, as_tree: Callable[[Array], Any]) -> Term:
        def value_fn(x: Array, data: Any) -> Array:
            value = checks.objective("value_fn", self.value_fn(as_tree(x), data))
            return jnp.asarray(value, x.dtype)

        def prox_fn(z: Array, step: Array, data: Any) -> Array:
            if self.prox_fn is None:
                raise TypeError("prox_fn must be a function for this method, got None.")
            name, point = "the result of prox_fn", as_tree(z)
            found = checks.parameters(name, self.prox_fn(point, step, data), z.dtype)[0]
            checks.same_shapes(name, found, "x0", checks.parameters("x0", point)[0])
            return flatten(name, found)[0]

        return Proximal(value_fn, prox_fn, self.data)

    def _split(self, nodes: int, x: Array) -> Any:
        if self.data is not None:
            found = leading_size("data", self.data, "nodes")
            if found != nodes:
                raise ValueError(
                    f"data must have a first axis of the network's {nodes} nodes, got "
                    f"{found}."
                )
        return self.data

    def _total(self, nodes: int, x: Array) -> Array:
        values = jax.vmap(self._value, (0, None), axis_size=nodes)(self.data, x)
        return values.sum()

    def _value(self, data: Any, x: Array) -> Array:
        return self.value_fn(x, data)

    def _prox(self, data: Any, z: Array, k: Array, memory: Any) -> Prox:
        assert self.prox_fn is not None
        x = self.prox_fn(z, 1 / k, data)
        return Prox(x, k * (z - x))

    def _hessian_product(self, data: Any, x: Array, v: Array) -> Array:
        found = jvp(grad(lambda x: self._value(data, x)), x, v)[1]
        return jnp.where(jnp.isfinite(found), found, 0)

    def _curvature(self, data: Any, x: Array) -> Array:
        signs = jnp.sign(irregular(x))
        both_fn = value_and_grad(lambda x: self._value(data, x))
        (value, slope), (_, product) = jvp(both_fn, x, signs)
        smooth = (signs * product).mean()
        # At a kink: that of a parabola which falls by the whole value from this slope.
        found = jnp.where(smooth > 0, smooth, (slope**2).sum() / abs(value))
        return jnp.full_like(x, jnp.where(jnp.isfinite(found), found, 0))
