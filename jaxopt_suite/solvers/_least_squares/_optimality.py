"""The test that a point minimises a sum of squares. It reads that point alone.

A is the Jacobian with columns of length 1 or 0, and Q an orthonormal basis of its
range. Each entry of `A.T @ r` and of `Q.T @ r` must be small beside its own terms.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxopt_suite._core import jvp, only_if, rarely
from jaxopt_suite._numerics import (
    GaussNewton,
    cholesky_with_inverse,
    eigh,
    finite_or_zero,
    inverse_cholesky,
    matmul,
    method_for,
    probes,
    ratio,
    safe_norm,
    singular_values,
    unit_images,
)
from jaxopt_suite.solvers._second_order import (
    ALWAYS_FORMED,
    least_eigenvalue,
    on_plateau,
    precision,
    rank_is_clear,
    rank_threshold,
    refined_solve,
    row_norms,
    singular,
)

# Random directions in which the residuals' own curvature is compared with J.T @ J.
_CURVATURE_PROBES = 3
# Rounding inside the residuals is measured over this many spacings of x.
_NOISE_PROBES, _NOISE_SPACINGS = 5, 256
# A step may be rough, but the test's solves must finish. They get this many times more.
_TEST_STEPS = 10
# Each length that probes estimate may be off by about this factor.
_SPREAD_MARGIN = 2
# Up to this many unknowns, a call of LAPACK costs more than its work.
MOST_WITHOUT_LAPACK = 12


class Point(NamedTuple):
    """An iterate, with the residuals linearized there."""

    x: Array
    value: Array
    residuals: Array  # with 0 for those within `noise`, which would swamp smaller ones
    column_norms: Array  # of J
    gradient: Array  # A.T @ residuals
    columns: Array | None  # A.T
    gram: Array | None  # A.T @ A
    noise: Array  # how far each residual moves when x is rounded
    stationary: Array  # which entries of `gradient` pass the test


class Verdict(NamedTuple):
    """What the test finds."""

    solved: Array
    saddle: Array
    removable: Array  # the length of the part of r that one more step would remove
    basis: Array  # directions, or a diagonal of them, in which J is well conditioned


class Fit(NamedTuple):
    """A least-squares problem, with the settings of its test."""

    residual_fn: Callable[[Array], Array]
    method: str
    cg_steps: int
    rtol: Array
    atol: Array

    def at(self, x: Array) -> Point:
        """Linearizes the residuals."""
        linear, eps = GaussNewton(self.residual_fn, x), precision(x)
        r, columns, gram = linear.outputs, None, None
        if self.method == "cg":
            column_norms = row_norms(linear.vjp, r)
            noise = 2 * eps * row_norms(lambda z: linear.jvp(x * z), x)
        else:
            columns = linear.jacobian().T
            column_norms = safe_norm(columns, 1)
            columns = columns * ratio(1, column_norms)[:, None]
            gram = matmul(columns, columns.T) if self.method == "primal" else None
            noise = matmul(eps * abs(x) * column_norms, abs(columns))
        value, r = (r**2).sum() / 2, jnp.where(abs(r) < noise, 0, r)
        if columns is None:
            gradient = ratio(linear.vjp(r), column_norms)
        else:
            gradient = matmul(columns, r)
        point = Point(
            x, value, r, column_norms, gradient, columns, gram, noise, gradient == 0
        )
        return point._replace(stationary=self._stationary(point, linear))

    def image(self, point: Point, d: Array) -> Array:
        """Returns A @ d."""
        if point.columns is not None:
            return matmul(d, point.columns)
        return jvp(self.residual_fn, point.x, ratio(d, point.column_norms))[1]

    def untested(self, point: Point) -> Verdict:
        """Returns what is known of a point without the test."""
        no, units = jnp.array(False), _inverse_norms(point.column_norms)
        basis = jnp.diag(units) if self.method == "primal" else units
        return Verdict(no, no, abs(point.gradient).max(), basis)

    def test(self, point: Point, due: Array, measured: Array) -> Verdict:
        """Judges a point by the cheapest factorization that is accurate enough.

        `due` is false for the elements of a batch that need no verdict, and `measured`
        says whether to spend evaluations on measuring the rounding.
        """
        m, n = point.residuals.size, point.x.size
        if point.columns is None and n <= ALWAYS_FORMED and method_for(m, n) != "cg":
            point = self._replace(method="dual").at(point.x)
        known = point.noise, point.stationary
        noise, stationary = rarely(due & measured, lambda: self._measure(point), known)
        point = point._replace(noise=noise, stationary=stationary)
        if point.gram is not None:
            verdict, decided = self._by_cholesky(point)
            return rarely(due & ~decided, lambda: self._by_qr(point), verdict)
        if point.columns is None:
            return self._by_products(point, due)
        return self._by_qr(point)

    def _measure(self, point: Point) -> tuple[Array, Array]:
        """Returns `noise` and `stationary`, with the rounding of terms not seen in J.

        That is how far nearby residuals deviate from a line, beyond their curvature.
        """
        x, linear = point.x, GaussNewton(self.residual_fn, point.x)

        def deviation(draw: Array) -> Array:
            there = x + _NOISE_SPACINGS * precision(x) * x * draw
            r, product = jvp(self.residual_fn, there, there - x)
            change = linear.jvp(there - x)
            return abs(r - linear.outputs - change) - abs(product - change)

        found = jnp.median(jax.vmap(deviation)(probes(_NOISE_PROBES, x)), 0)
        noise = jnp.fmax(point.noise, 2 * found)
        return noise, self._stationary(point._replace(noise=noise), linear)

    def _stationary(self, point: Point, linear: GaussNewton) -> Array:
        """Judges each entry of the gradient against its own terms."""
        r = point.residuals
        errors = jnp.maximum(self.rtol, precision(r)) * abs(r) + point.noise
        if point.columns is not None:
            allowed = matmul(abs(point.columns), errors)
        else:
            # A sum of m magnitudes is at most sqrt(m) times their norm.
            terms = row_norms(lambda z: linear.vjp(errors * z), r)
            allowed = r.size**0.5 * ratio(terms, point.column_norms)
        return abs(point.gradient) <= allowed + self.atol

    def _removable(self, point: Point, directions: Array) -> tuple[Array, Array]:
        """Judges `Q.T @ r` for `Q = A @ directions`, and returns its excess length."""
        assert point.columns is not None
        r, size = point.residuals, safe_norm(point.residuals)
        q = matmul(directions.T, point.columns)
        # The entries of A are rounded independently, so their errors add as squares.
        squares = matmul(matmul(point.columns**2, ratio(r, size) ** 2), directions**2)
        rounding = 4 * precision(r) * size * jnp.sqrt(squares)
        rounding += matmul(abs(q), point.noise)
        excess = jnp.maximum(abs(matmul(q, r)) - rounding, 0)
        # Directions that owe their curvature to the Hessian have short images.
        terms = ratio(matmul(abs(q), abs(r)), jnp.minimum(safe_norm(q, 1), 1))
        each = (excess <= self.atol + self.rtol * terms).all()
        removable = safe_norm(excess)
        return each & (removable <= self.atol + self.rtol * size), removable

    def second_order(self, point: Point) -> Callable[[Array], Array]:
        """Multiplies by what the Hessian has beyond J.T @ J, over `norm(r)`."""
        weights = ratio(point.residuals, safe_norm(point.residuals))
        gradient_fn = jax.grad(lambda x: matmul(self.residual_fn(x), weights))
        return lambda v: jvp(gradient_fn, point.x, v)[1]

    def _by_cholesky(self, point: Point) -> tuple[Verdict, Array]:
        """Returns the verdict, and whether A.T @ A was good enough to give it.

        It is if it keeps a third of the digits, and is most of the Hessian. Its
        Cholesky factor is then the R of a QR.
        """
        assert point.gram is not None
        if len(point.x) <= MOST_WITHOUT_LAPACK:
            directions = cholesky_with_inverse(point.gram)[1].T
        else:
            directions = inverse_cholesky(point.gram).T
        passed, removable = self._removable(point, directions)
        basis = _inverse_norms(point.column_norms)[:, None] * directions
        draws = matmul(probes(_CURVATURE_PROBES, point.x), basis.T)
        products = jax.vmap(self.second_order(point))(draws)
        second_order = safe_norm(
            matmul(products, safe_norm(point.residuals) * basis), 1
        ).max()
        conditioned = (directions**2).sum(0).max() < precision(basis) ** (-2 / 3) / 16
        solved = passed & point.stationary.all() | _is_rounding(point)
        verdict = Verdict(solved, jnp.array(False), removable, basis)
        return verdict, conditioned & (second_order < 1 / 4)

    def _by_qr(self, point: Point) -> Verdict:
        assert point.columns is not None
        x, r, columns = point.x, point.residuals, point.columns
        eps, size = precision(x), safe_norm(r)
        values, vectors = singular(columns.T)
        threshold = rank_threshold(values)
        unresolved = values <= threshold
        directions = vectors / jnp.maximum(values, threshold)
        passed, removable = self._removable(point, directions)
        # A direction is redundant only if each residual ignores it, however small.
        moves = abs(matmul((unresolved * vectors).T, columns))
        redundant = (moves <= 8 * threshold * abs(columns).sum(0)).all()
        clear = rank_is_clear(values, point.column_norms) & redundant
        # Residuals that are all rounding leave nothing to gain, whatever the rank is,
        # unless the fit itself is a difference of far larger terms.
        signal = safe_norm(matmul(x * point.column_norms, columns))
        noise_norm = safe_norm(point.noise)
        root = _is_rounding(point) & (clear | (noise_norm <= eps ** (2 / 3) * signal))
        root |= (size + noise_norm <= self.atol) | (point.value == 0) & (size == 0)
        basis = _inverse_norms(point.column_norms)
        if self.method == "primal":
            # A column of zeros makes the derivative NaN.
            basis = basis[:, None] * jnp.where(unresolved, 0, directions)
            basis = jnp.pad(basis, ((0, 0), (0, len(x) - len(values))))
        passed &= clear & point.stationary.all()
        passed &= ~only_if(
            passed & unresolved.any() & ~root,
            lambda: self._greatest_rank(x) > (~unresolved).sum(),
            jnp.array(False),
        )
        verdict = Verdict(passed, jnp.array(False), removable, basis)
        flat = point.column_norms == 0
        if method_for(len(x), len(x)) != "cg":
            verdict, flat = only_if(
                ~root, lambda: self._by_hessian(point, verdict), (verdict, flat)
            )
        solved = verdict.solved & ~self._on_plateau(
            point, flat & verdict.solved & ~root
        )
        return verdict._replace(solved=root | solved)

    def _greatest_rank(self, x: Array) -> Array:
        """Returns the greatest rank that J clearly has at some far points.

        Redundant unknowns lower the rank everywhere. If it is lower at x alone, the
        model has degenerated there, as a peak does that has grown infinitely wide.
        """
        factors = (10.0 ** np.array([-9, -6, -3, -1, 0, 1, 3, 6])).astype(x.dtype)
        jitter = jnp.exp(probes(len(factors), x) / 4) * factors[:, None]
        # A narrow peak far from 0 shows again only if its width changes alone.
        alone = np.arange(len(x)) % 8 == np.arange(min(len(x), 8))[:, None]
        singly = np.vstack([30.0**alone, (1 / 30) ** alone]).astype(x.dtype)

        def rank(there: Array) -> Array:
            jacobian = GaussNewton(self.residual_fn, there).jacobian()
            column_norms = safe_norm(jacobian, 0)
            # Underflow could part columns that are parallel.
            usable = column_norms > float(jnp.finfo(x.dtype).tiny) ** 0.5
            scaled = jnp.where(usable, jacobian / column_norms, 0)
            return (singular_values(scaled) > precision(x) ** (1 / 3)).sum()

        return lax.map(rank, jnp.vstack([jitter, x * jitter, x * singly])).max()

    def _on_plateau(self, point: Point, flat: Array) -> Array:
        size = safe_norm(point.residuals)
        return on_plateau(
            lambda x: ((self.residual_fn(x) / size) ** 2).sum(), point.x, flat
        )

    def _by_hessian(self, point: Point, verdict: Verdict) -> tuple[Verdict, Array]:
        """Corrects a verdict by the Hessian, and returns the unknowns that it ignores.

        Gauss-Newton's model has no saddles. And where J is singular at a minimum with
        residuals, it promises a decrease that their curvature takes back.
        """
        assert point.columns is not None
        x, eps, size = point.x, precision(point.x), safe_norm(point.residuals)
        second = finite_or_zero(unit_images(self.second_order(point), x))
        own = abs(jnp.diag(second))
        own = jnp.where((own == 0) & (point.column_norms == 0), abs(second).max(1), own)
        scales = jnp.hypot(point.column_norms, jnp.sqrt(size) * jnp.sqrt(own))
        units, relative_norms = ratio(1, scales), ratio(point.column_norms, scales)
        scaled = relative_norms[:, None] * point.columns
        second = second * units * (size * units)[:, None]
        values, vectors = eigh(matmul(scaled, scaled.T) + second)
        largest = jnp.maximum(values[0], 1)
        saddle = ~(values[-1] >= -(eps ** (2 / 3)) * largest)
        weak = values < eps**0.5 * largest
        whitened = jnp.where(weak, 0, vectors * lax.rsqrt(abs(values)))
        passed, removable = self._removable(point, relative_norms[:, None] * whitened)
        step = units * matmul(
            whitened, matmul(relative_norms * point.gradient, whitened)
        )
        # An unknown whose column shrinks must have converged, and not be diverging.
        converged = (abs(step) <= self.rtol * abs(x)) | (8 * abs(x - step) <= abs(x))
        definite = weak.sum() == (scales == 0).sum()
        passed &= definite & (point.stationary | converged).all()
        basis = verdict.basis
        if self.method == "primal":
            basis = jnp.where(definite, units[:, None] * whitened, basis)
        return Verdict(
            passed | verdict.solved & ~saddle,
            verdict.solved & saddle,
            jnp.where(passed, removable, verdict.removable),
            basis,
        ), scales == 0

    def _by_products(self, point: Point, due: Array) -> Verdict:
        """Judges a Gauss-Newton step whose error conjugate gradients can bound."""
        x, r, eps = point.x, point.residuals, precision(point.x)
        linear, units = GaussNewton(self.residual_fn, x), ratio(1, point.column_norms)
        size, noise_norm = safe_norm(r), safe_norm(point.noise)
        steps, counted = _TEST_STEPS * self.cg_steps, jnp.sign(point.column_norms)

        def gram(v: Array) -> Array:
            return units * linear.matvec(units * v)

        def hessian(v: Array) -> Array:
            return gram(v) + size * units * self.second_order(point)(units * v)

        def confirm() -> tuple[Array, Array]:
            # Rounding spreads to the unknowns of a residual, and on to their residuals.
            errors = point.noise + (eps + self.rtol / r.size**0.5) * abs(r)
            by_column = units * row_norms(lambda z: linear.vjp(errors * z), r)
            spread = ratio(
                row_norms(lambda z: linear.jvp(units * by_column * z), x),
                row_norms(lambda z: linear.jvp(units * z), x),
            )
            least = least_eigenvalue(gram, counted, steps)
            # A residual of the solve hides at most its length over sqrt(least) of r.
            most = (by_column + eps * by_column.max() + self.atol) * jnp.sqrt(
                least / x.size
            )
            d, reached = refined_solve(
                gram,
                (least > 0) * point.gradient,
                lambda _, remainder: (abs(remainder) <= most).all(),
                steps,
            )
            image = linear.jvp(units * d)
            q = abs(ratio(image, safe_norm(image)))
            removable = jnp.maximum(safe_norm(image) - matmul(q, point.noise), 0)
            allowed = self.rtol * abs(r) + _SPREAD_MARGIN * (point.noise + spread)
            passed = (least > 0) & reached & (abs(image) <= self.atol + allowed).all()
            passed &= removable <= self.atol + self.rtol * matmul(q, abs(r))
            passed = only_if(
                due & passed,
                lambda: least_eigenvalue(hessian, counted, steps) > 0,
                jnp.array(False),
            )
            return passed, jnp.where(least > 0, removable, unknown.removable)

        root = _is_rounding(point) & (
            noise_norm <= eps ** (2 / 3) * safe_norm(linear.jvp(x))
        )
        root |= (size + noise_norm <= self.atol) | (point.value == 0) & (size == 0)
        unknown = self.untested(point)
        due &= point.stationary.all() & ~root
        passed, removable = only_if(due, confirm, (unknown.solved, unknown.removable))
        passed &= ~self._on_plateau(point, (point.column_norms == 0) & passed)
        return unknown._replace(solved=root | passed, removable=removable)


def _inverse_norms(column_norms: Array) -> Array:
    return 1 / jnp.where(column_norms > 0, column_norms, 1)


def _is_rounding(point: Point) -> Array:
    """Whether each residual is within what a few roundings of x do to it."""
    return (abs(point.residuals) <= 4 * point.noise).all()
