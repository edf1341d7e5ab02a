"""Terms of a decentralized objective, each known by its proximal operator.

A `RowLoss` is that of a linear model, whose rows of data lie with different nodes.
"""

import abc
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxopt_suite._core import (
    checks,
    flatten,
    grad,
    jvp,
    scan,
    value_and_grad,
    while_loop,
)
from jaxopt_suite._numerics import (
    conjugate_gradients,
    eigh,
    finite_or_zero,
    irregular,
    matmul,
    ratio,
    safe_norm,
)
from jaxopt_suite.distributed._nodes import leading_size

# An iterative prox ends within this fraction of how far its argument last moved.
_INNER_RTOL = 0.03
_NEWTON_STEPS, _CG_STEPS, _SWEEPS = 30, 50, 10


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

    def _gradient(self, data: Any, x: Array) -> Array:
        return grad(lambda x: self._value(data, x))(x)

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
        return finite_or_zero(jvp(lambda x: self._gradient(data, x), x, v)[1])

    def _curvature(self, data: Any, x: Array) -> Array:
        signs = jnp.sign(irregular(x))
        both_fn = value_and_grad(lambda x: self._value(data, x))
        (value, slope), (_, product) = jvp(both_fn, x, signs)
        smooth = (signs * product).mean()
        # At a kink: that of a parabola which falls by the whole value from this slope.
        found = jnp.where(smooth > 0, smooth, (slope**2).sum() / abs(value))
        return jnp.full_like(x, finite_or_zero(found))


class RowLoss(Term):
    """The weighted mean, over the rows of all nodes, of a loss of `features @ x`."""

    features: Any
    targets: Any
    weights: Any

    def __init__(
        self, features: ArrayLike, targets: ArrayLike, weights: ArrayLike | None = None
    ) -> None:
        self.features = checks.shaped("features", features, "nodes", "rows", "unknowns")
        shape, because = self.features.shape[:2], "to match features"
        self.targets = checks.shaped("targets", targets, *shape, because=because)
        if weights is not None:
            weights = checks.shaped("weights", weights, *shape, because=because)
        self.weights = weights

    @abc.abstractmethod
    def _losses(self, outputs: Array, targets: Array) -> Array: ...

    def _rows(self, nodes: int, x: Array) -> tuple[Array, Array, Array]:
        """Returns the features, the targets, and weights that sum to 1."""
        because = "to match the network and x0"
        checks.shape("features", self.features, nodes, "rows", len(x), because=because)
        weights = (
            jnp.ones(self.targets.shape, bool) if self.weights is None else self.weights
        )
        features, targets, weights = (
            jnp.asarray(a, x.dtype) for a in (self.features, self.targets, weights)
        )
        # Padding may hold anything.
        features = jnp.where(weights[..., None] == 0, 0, features)
        targets = jnp.where(weights == 0, 1, targets)
        return features, targets, weights / jnp.where(weights.any(), weights.sum(), 1)

    def _total(self, nodes: int, x: Array) -> Array:
        features, targets, weights = self._rows(nodes, x)
        return (weights * self._losses(matmul(features, x), targets)).sum()

    def _squares(self, nodes: int, x: Array) -> Array:
        """Each feature's mean square where it is not 0: a rare one is not small."""
        features, _, weights = self._rows(nodes, x)
        present = (weights[..., None] * (features != 0)).sum((0, 1))
        return ratio((weights[..., None] * features**2).sum((0, 1)), present)

    def _rescaled(self, unit: Array) -> Term:
        """Returns the term for the unknowns `x / unit`."""
        return eqx.tree_at(lambda loss: loss.features, self, self.features * unit)

    def _invalid(self) -> Array:
        return jnp.array(False) if self.weights is None else (self.weights < 0).any()


class _Spectrum(NamedTuple):
    """The quadratic `sum(values * (basis @ x)^2) / 2 - slope @ x + constant`."""

    basis: Array  # orthonormal rows
    values: Array
    slope: Array
    constant: Array


class LeastSquares(RowLoss):
    """The mean over all nodes' rows of `(features @ x - targets)**2 / 2`.

    Each node decomposes its data once. A step then costs it
    `unknowns * min(rows, unknowns)`.

    Args:
        features: The rows of each node, (nodes, rows, unknowns).
        targets: What to predict, (nodes, rows).
        weights: A weight for each row, such as the booleans of `stack_nodes`.

    Examples:
        >>> import numpy as np
        >>> from jaxopt_suite import distributed
        >>> loss = distributed.LeastSquares(np.ones((4, 10, 3)), np.zeros((4, 10)))
    """

    _smooth: ClassVar[bool] = True
    __init__ = RowLoss.__init__  # or type checkers make one from the fields

    def _losses(self, outputs: Array, targets: Array) -> Array:
        return (outputs - targets) ** 2 / 2

    def _split(self, nodes: int, x: Array) -> _Spectrum:
        def decompose(features: Array, targets: Array, weights: Array) -> _Spectrum:
            root = jnp.sqrt(abs(weights))
            rows, targets = root[:, None] * features, root * targets
            if len(rows) >= len(x):
                values, vectors = eigh(matmul(rows.T, rows))
                basis = vectors.T
                # The Gram matrix rounds the small ones to noise.
                values = (matmul(rows, vectors) ** 2).sum(0)
            else:
                values, vectors = eigh(matmul(rows, rows.T))
                real = values > len(rows) * jnp.finfo(x.dtype).eps * values[0]
                lengths = jnp.where(real, jnp.sqrt(abs(values)), jnp.inf)
                basis = matmul(vectors.T, rows) / lengths[:, None]
            slope, constant = matmul(targets, rows), (targets**2).sum() / 2
            return _Spectrum(basis, jnp.maximum(values, 0), slope, constant)

        return jax.vmap(decompose)(*self._rows(nodes, x))

    def _value(self, data: _Spectrum, x: Array) -> Array:
        curved = (data.values * matmul(data.basis, x) ** 2).sum() / 2
        return curved - matmul(data.slope, x) + data.constant

    def _prox(self, data: _Spectrum, z: Array, k: Array, memory: Any) -> Prox:
        rhs = k * z + data.slope
        fractions = data.values / (data.values + k)
        slope = matmul(fractions * matmul(data.basis, rhs), data.basis) - data.slope
        return Prox(z - slope / k, slope)

    def _curvature(self, data: _Spectrum, x: Array) -> Array:
        return matmul(data.values, data.basis**2)

    def _hessian_product(self, data: _Spectrum, x: Array, v: Array) -> Array:
        return matmul(data.values * matmul(data.basis, v), data.basis)


class _Margins(NamedTuple):
    rows: Array  # the features times the label
    weights: Array


class _MarginLoss(RowLoss):
    """A loss of `label * (features @ x)`."""

    __init__ = RowLoss.__init__  # or type checkers make one from the fields

    def __check_init__(self) -> None:
        labels = checks.concrete(self.targets)
        weights = checks.concrete(1 if self.weights is None else self.weights)
        if labels is not None and weights is not None:
            other = np.isfinite(labels) & ~np.isin(labels, (-1, 0, 1)) & (weights != 0)
            if other.any():
                raise ValueError(
                    f"targets must be labels of 1, and -1 or 0, got {labels[other][0]}."
                )

    def _split(self, nodes: int, x: Array) -> _Margins:
        features, targets, weights = self._rows(nodes, x)
        return _Margins(_signs(targets)[..., None] * features, weights)

    def _value(self, data: _Margins, x: Array) -> Array:
        margins = matmul(data.rows, x)
        return (data.weights * self._losses(margins, jnp.ones_like(margins))).sum()

    def _curvature(self, data: _Margins, x: Array) -> Array:
        # Most rows end where the logistic loss is flat. A kink acts as more curvature.
        return (0.1 if self._smooth else 1.0) * matmul(data.weights, data.rows**2)

    def _hessian_product(self, data: _Margins, x: Array, v: Array) -> Array:
        curvatures = data.weights
        if self._smooth:
            wrong = jax.nn.sigmoid(-matmul(data.rows, x))
            curvatures *= wrong * (1 - wrong)
        return matmul(curvatures * matmul(data.rows, v), data.rows)

    def _invalid(self) -> Array:
        known = (abs(self.targets) == 1) | (self.targets == 0)
        known |= False if self.weights is None else self.weights == 0
        return super()._invalid() | ~known.all()


def _signs(labels: Array) -> Array:
    return jnp.where(labels == 0, -1, labels)


class Logistic(_MarginLoss):
    """The mean over all nodes' rows of `log(1 + exp(-label * features @ x))`.

    Its proximal operator takes Newton steps by conjugate gradients, from the last
    result.

    Args:
        features: The rows of each node, (nodes, rows, unknowns).
        targets: The labels, (nodes, rows): 1 for one class, and -1 or 0 for the other.
        weights: A weight for each row, such as the booleans of `stack_nodes`.

    Examples:
        >>> import numpy as np
        >>> from jaxopt_suite import distributed
        >>> loss = distributed.Logistic(np.ones((4, 10, 3)), np.ones((4, 10)))
    """

    _smooth: ClassVar[bool] = True
    __init__ = RowLoss.__init__  # or type checkers make one from the fields

    def _losses(self, outputs: Array, targets: Array) -> Array:
        return jax.nn.softplus(-_signs(targets) * outputs)

    def _memory(self, data: _Margins, x: Array) -> tuple[Array, Array]:
        """The last result, and the last argument."""
        return x, x

    def _rescaled_memory(self, memory: Any, factor: Array) -> Any:
        return tuple(factor * point for point in memory)

    def _prox(self, data: _Margins, z: Array, k: Array, memory: Any) -> Prox:
        (rows, weights), (last_x, last_z) = data, memory

        def at(x: Array) -> tuple[Array, Array, Array]:
            wrong = jax.nn.sigmoid(-matmul(rows, x))
            return x, -matmul(weights * wrong, rows), weights * wrong * (1 - wrong)

        def newton(carry: tuple[Array, ...]) -> tuple[Array, ...]:
            x, slope, curvatures = carry
            step = conjugate_gradients(
                lambda v: matmul(curvatures * matmul(rows, v), rows) + k * v,
                -slope - k * (x - z),
                rtol=_INNER_RTOL / 2,
                max_steps=_CG_STEPS,
            ).x
            # The third derivative is at most the second, so this length descends.
            change = jnp.maximum(abs(matmul(rows, step)).max(), 1e-6)
            return at(x + jnp.log1p(change) / change * step)

        rounding = 4 * jnp.finfo(z.dtype).eps * (safe_norm(z) + safe_norm(last_x))
        allowed = k * (_INNER_RTOL * safe_norm(z - last_z) + rounding)

        def far(carry: tuple[Array, ...]) -> Array:
            x, slope, _ = carry
            return safe_norm(slope + k * (x - z)) > allowed

        x, slope, _ = while_loop(far, newton, at(last_x), max_steps=_NEWTON_STEPS)
        return Prox(x, slope, (x, z))


class Hinge(_MarginLoss):
    """The SVM's mean over all nodes' rows of `max(1 - label * features @ x, 0)`.

    Its proximal operator runs coordinate descent on the dual, from the last result.

    Args:
        features: The rows of each node, (nodes, rows, unknowns).
        targets: The labels, (nodes, rows): 1 for one class, and -1 or 0 for the other.
        weights: A weight for each row, such as the booleans of `stack_nodes`.

    Examples:
        >>> import numpy as np
        >>> from jaxopt_suite import distributed
        >>> loss = distributed.Hinge(np.ones((4, 10, 3)), np.ones((4, 10)))
    """

    __init__ = RowLoss.__init__  # or type checkers make one from the fields

    def _losses(self, outputs: Array, targets: Array) -> Array:
        return jnp.maximum(1 - _signs(targets) * outputs, 0)

    def _memory(self, data: _Margins, x: Array) -> tuple[Array, Array]:
        """The last dual variables, and the last argument."""
        return jnp.zeros_like(data.weights), x

    def _rescaled_memory(self, memory: Any, factor: Array) -> Any:
        duals, z = memory
        return duals, z * factor

    def _prox(self, data: _Margins, z: Array, k: Array, memory: Any) -> Prox:
        (rows, weights), (last_duals, last_z) = data, memory
        squares = (rows**2).sum(1)
        inverse = ratio(1, squares)

        def visit(x: Array, own: tuple[Array, ...]) -> tuple[Array, Array]:
            row, limit, inverse, dual = own
            moved = jnp.clip(dual + k * inverse * (1 - (row * x).sum()), 0, limit)
            return x + (moved - dual) / k * row, moved

        def sweep(last: Prox) -> Prox:
            x = z + matmul(last.memory, rows) / k
            x, duals = scan(visit, x, (rows, weights, inverse, last.memory))
            # How far x is from the side of each kink that the row's dual stands for.
            short = (1 - matmul(rows, x)) * jnp.sqrt(inverse)
            wrong = jnp.where(short > 0, duals < weights, duals > 0)
            return Prox(
                x, last.subgradient, duals, abs(short).max(where=wrong, initial=0)
            )

        rounding = 4 * jnp.finfo(z.dtype).eps * safe_norm(z)
        allowed = _INNER_RTOL * safe_norm(z - last_z) + rounding
        first = Prox(z, jnp.zeros_like(z), last_duals, jnp.asarray(jnp.inf, z.dtype))
        found = while_loop(
            lambda last: last.distance > allowed, sweep, first, max_steps=_SWEEPS
        )
        duals = found.memory
        return found._replace(subgradient=-matmul(duals, rows), memory=(duals, z))
