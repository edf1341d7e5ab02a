"""Losses of a linear model, whose rows of data are held by different nodes."""

import abc
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxopt_suite._core import checks, scan, while_loop
from jaxopt_suite._numerics import (
    conjugate_gradients,
    eigh,
    matmul,
    ratio,
    safe_norm,
)
from jaxopt_suite.distributed._ds_admm._terms import Prox, Term

# An iterative prox ends within this fraction of how far its argument last moved.
_INNER_RTOL = 0.03
_NEWTON_STEPS, _CG_STEPS, _SWEEPS = 30, 50, 10


class RowLoss(Term):
    """The weighted mean, over the rows of all nodes, of a loss of `features @ x`."""

    features: Any
    targets: Any
    weights: Any

    def __init__(
        self, features: ArrayLike, targets: ArrayLike, weights: ArrayLike | None = None
    ) -> None:
        self.features = checks.real_array("features", features)
        checks.shape("features", self.features, "nodes", "rows", "unknowns")
        self.targets = checks.real_array("targets", targets)
        self.weights = (
            None if weights is None else checks.real_array("weights", weights)
        )
        for name, array in ("targets", self.targets), ("weights", self.weights):
            if array is not None:
                shape = self.features.shape[:2]
                checks.shape(name, array, *shape, because="to match features")

    @abc.abstractmethod
    def _losses(self, outputs: Array, targets: Array) -> Array: ...

    def _rows(self, nodes: int, x: Array) -> tuple[Array, Array, Array]:
        """Returns the features, the targets, and weights that sum to 1."""
        because = "to match the network and x0"
        checks.shape("features", self.features, nodes, "rows", len(x), because=because)
        weights = jnp.ones(self.targets.shape) if self.weights is None else self.weights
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
        x, _, duals, distance = while_loop(
            lambda last: last.distance > allowed, sweep, first, max_steps=_SWEEPS
        )
        return Prox(x, -matmul(duals, rows), (duals, z), distance)
