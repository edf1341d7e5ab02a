"""The true Hessian at a point, in units in which its diagonal is about 1.

It gives damped Newton steps and the directions in which to judge a gradient, to an
accuracy that the unknowns' units do not change.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import jax.scipy.linalg
from jax import Array

from jaxopt_suite._core import lapack, only_if, repeat
from jaxopt_suite._numerics import (
    conjugate_gradients,
    eigh,
    largest_eigenvalue,
    matmul,
    probes,
    ratio,
    safe_norm,
    unit_images,
)
from jaxopt_suite.solvers._second_order import (
    least_eigenvalue,
    precision,
    rank_is_clear,
    rank_threshold,
    row_norms,
    singular,
)

_Map = Callable[[Array], Array]
# Each pass of Ruiz's equilibration halves the orders of magnitude that are left.
_EQUILIBRATIONS = 6
# The forcing term of inexact Newton steps.
CG_RTOL = 1e-4
# Beside a valley of minima, rounding changes a curvature by about all of it.
_MOST_CURVATURE_CHANGE, _CURVATURE_PROBES = 1 / 3, 4


def is_isolated(objective: _Map, x: Array, basis: Array) -> Array:
    """Whether the curvature along `Dense.basis` is still 1 at points as good as x.

    Just beside a valley of minima, as when two rates have merged, the curvature along
    the valley is not 0. It is in proportion to the gradient, which is rounding.
    """
    gradient_fn = jax.grad(objective)
    step = matmul(basis, matmul(gradient_fn(x), basis))
    roundings = precision(x) * x * probes(_CURVATURE_PROBES, x)
    products = jax.lax.map(
        lambda move: jax.jvp(gradient_fn, (x + move,), (basis.sum(1),))[1],
        jnp.vstack([0 * x, -step, roundings]),
    )
    curvatures = matmul(products, basis)
    return (abs(curvatures - 1) <= _MOST_CURVATURE_CHANGE).all()


class Dense(NamedTuple):
    """A formed Hessian. With its eigenvalues' signs dropped, it is `root.T @ root`."""

    scales: Array  # the roots of the diagonal, and 0 for a row of zeros
    matrix: Array
    root: Array
    directions: Array  # conjugate ones of curvature 1, as columns
    unresolved: Array  # which of them have a curvature that is lost in rounding
    clear_rank: Array
    saddle: Array

    @classmethod
    def of(cls, matvec_fn: _Map, gradient: Array, due: Array) -> "Dense":
        """Decomposes the Hessian, and does so again if it is ill-conditioned.

        Rounding takes from the formed matrix all eigenvalues below eps. Products along
        its eigenvectors keep those down to eps^2 where f depends on x through a model,
        as a QR of that model's Jacobian would.
        """
        matrix, eps = unit_images(matvec_fn, gradient), precision(gradient)
        diagonal = abs(jnp.diag(matrix))
        # Only a saddle has an entry that dwarfs the diagonal entries beside it.
        scales = jnp.sqrt(jnp.where(diagonal == 0, abs(matrix).max(1), diagonal))
        sizes = jnp.where(scales == 0, 1, scales)
        values, vectors = eigh(matrix / sizes / sizes[:, None])
        largest = jnp.maximum(abs(values).max(), 1)

        def refined() -> tuple[Array, Array]:
            roots = jnp.sqrt(jnp.maximum(abs(values), eps * largest))
            basis = vectors / roots / sizes[:, None]
            products = unit_images(lambda e: matvec_fn(matmul(basis, e)), gradient)
            inner, rotation = eigh(matmul(products, basis))
            found, rotation = singular(
                jnp.sqrt(abs(inner))[:, None] * rotation.T * roots
            )
            return found, matmul(vectors, rotation)

        coarse = abs(values).min() < eps ** (2 / 3) * largest
        first = jnp.sqrt(abs(values)), vectors
        roots, vectors = only_if(due & coarse, refined, first)
        threshold = rank_threshold(roots)
        floored = jnp.maximum(roots, threshold)
        return cls(
            scales=scales,
            matrix=matrix,
            root=floored[:, None] * vectors.T * jnp.where(scales == 0, eps, scales),
            directions=vectors / floored / jnp.where(scales == 0, eps, scales)[:, None],
            unresolved=roots <= threshold,
            clear_rank=rank_is_clear(roots, scales),
            saddle=~(values[-1] >= -(eps ** (2 / 3)) * largest),
        )

    def gradient_change(self, moves: Array) -> Array:
        """Bounds the change in each entry of the gradient when x moves by these."""
        return matmul(abs(self.matrix), moves)

    def slope_change(self, moves: Array) -> Array:
        """As `gradient_change`, for the slopes along the directions.

        Where the curvature is low the moves cancel, but their rounding in f does not.
        """
        roots = safe_norm(ratio(self.root, self.scales), 1)
        return ratio(matmul(abs(self.root), moves), jnp.minimum(roots, 1))

    def conclusive(self, due: Array) -> Array:
        """Whether a point without slope along the directions has none along others."""
        return self.clear_rank

    def decrement(self, slopes: Array) -> Array:
        """Returns `g @ inv(H) @ g`, from the slopes along the directions."""
        return safe_norm(slopes) ** 2

    def step(self, gradient: Array, slopes: Array, damping: Array) -> Array:
        """Returns the step for these slopes, with `damping^2` added to the diagonal."""
        sizes = safe_norm(jnp.vstack([self.root, damping]), 0)

        def solve(root: Array, damping: Array, b: Array) -> Array:
            upper = jnp.linalg.qr(jnp.vstack([root, jnp.diag(damping)]), mode="r")
            return jax.scipy.linalg.cho_solve((upper, False), b)

        def damped() -> Array:
            root = self.root / sizes
            return lapack(solve, root, damping / sizes, matmul(slopes, root)) / sizes

        return -only_if(damping.any(), damped, matmul(self.directions, slopes))

    def curvature(self, step: Array) -> Array:
        """Returns `step @ H @ step`."""
        return safe_norm(matmul(self.root, step)) ** 2

    def basis(self) -> Array:
        """Returns the basis for derivatives, which are NaN unless x is isolated."""
        return jnp.where(self.unresolved, 0, self.directions)


class MatrixFree(NamedTuple):
    """A Hessian that is known by its products. It has the methods of `Dense`."""

    matvec_fn: _Map
    max_steps: int
    scales: Array
    directions: Array  # Newton's, for all unknowns and for those of small slope
    least_needed: Array  # a least eigenvalue that bounds their errors by a half
    unresolved: Array
    saddle: Array

    @classmethod
    def of(cls, matvec_fn: _Map, gradient: Array, max_steps: int) -> "MatrixFree":
        """Equilibrates, solves for Newton's step, and looks for negative curvature."""
        eps = precision(gradient)

        def equilibrate(scales: Array) -> Array:
            units = ratio(1, scales)
            rows = row_norms(lambda v: units * matvec_fn(units * v), gradient)
            return scales * jnp.sqrt(rows)

        scales = repeat(_EQUILIBRATIONS, equilibrate, jnp.ones_like(gradient))
        units = 1 / jnp.where(scales == 0, 1, scales)

        def scaled(v: Array) -> Array:
            return units * matvec_fn(units * v)

        zeros, b = jnp.zeros_like(gradient), units * gradient
        top = jnp.maximum(largest_eigenvalue(scaled, zeros, max_steps=10)[0], 1)
        least_curved = largest_eigenvalue(
            lambda v: top * v - scaled(v), zeros, max_steps=30
        )[1]

        def solve(moving: Array) -> tuple[Array, Array]:
            # The shift keeps rounding from growing along a flat direction.
            def shifted(v: Array) -> Array:
                return moving * scaled(v) + eps ** (4 / 3) * top * v

            step = conjugate_gradients(
                shifted, moving * b, rtol=min(CG_RTOL, eps**0.5), max_steps=max_steps
            ).x
            length = jnp.sqrt(abs(matmul(b, step)))
            residual = safe_norm(moving * b - shifted(step))
            return ratio(units * step, length), ratio(2 * residual, length) ** 2

        small = 32 * abs(b) < abs(b).max()  # a square under a thousandth of the largest
        moving = jnp.stack([jnp.ones_like(b), small.astype(b.dtype)])
        directions, least_needed = jax.lax.map(solve, moving)
        return cls(
            matvec_fn=matvec_fn,
            max_steps=max_steps,
            scales=scales,
            directions=directions.T,
            least_needed=least_needed.max(),
            unresolved=jnp.zeros(2, bool),
            saddle=matmul(least_curved, scaled(least_curved)) < -(eps**0.5) * top,
        )

    def gradient_change(self, moves: Array) -> Array:
        return 2 * row_norms(lambda v: self.matvec_fn(moves * v), moves)

    def slope_change(self, moves: Array) -> Array:
        return matmul(abs(jax.vmap(self.matvec_fn)(self.directions.T)), moves)

    def conclusive(self, due: Array) -> Array:
        units, counted = ratio(1, self.scales), jnp.sign(self.scales)

        def definite() -> Array:
            least = least_eigenvalue(
                lambda v: units * self.matvec_fn(units * v), counted, self.max_steps
            )
            return least > self.least_needed

        return only_if(due & counted.any(), definite, due)

    def decrement(self, slopes: Array) -> Array:
        return slopes[0] ** 2

    def step(self, gradient: Array, slopes: Array, damping: Array) -> Array:
        units = ratio(1, jnp.hypot(self.scales, damping))
        found = conjugate_gradients(
            lambda v: units * self.matvec_fn(units * v) + (units * damping) ** 2 * v,
            units * gradient,
            rtol=CG_RTOL,
            max_steps=self.max_steps,
        ).x
        return -units * found

    def curvature(self, step: Array) -> Array:
        return abs(matmul(step, self.matvec_fn(step)))

    def basis(self) -> Array:
        return 1 / jnp.where(self.scales == 0, 1, self.scales)
