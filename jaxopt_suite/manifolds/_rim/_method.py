"""The relaxed indicator matrix (RIM) manifold, with its three retractions.

"Riemannian Optimization on Relaxed Indicator Matrix Manifold", arXiv 2503.20505.

The manifold is {X >= 0, X 1 = r, l <= X' 1 <= u}. A gradient G becomes tangent as
G - G 1 1' / c, which is `RIMManifold.project`. The retraction is the point nearest to
Z = X + V. For column multipliers w, each row of X(w) is that of Z - w, put on its
simplex. With s = X(w)' 1, the dual ascent is

    w+ = max(w + t (s - u), 0) + min(w + t (s - l), 0).

That is `Projection.accelerated_step`, which adds momentum. `Projection.dykstra_step`
and `sinkhorn` are the paper's other retractions, and `_riemannian._method` has its
descent steps. The faces are our own: they let descent move along the boundary.
"""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxopt_suite._core import (
    RUNNING,
    Manifold,
    checks,
    filter_jit,
    jit,
    keep_rule,
    refuse_derivative,
    stop_gradient,
    while_loop,
)
from jaxopt_suite._kernels import (
    Backend,
    Implementation,
    choose_implementation,
    simplex_thresholds,
)
from jaxopt_suite._numerics import all_finite, eigh, matmul, ratio, safe_norm
from jaxopt_suite.manifolds._matrices import matrices
from jaxopt_suite.manifolds._rim._sums import Sums, centred_rows, column_rtol, read_sums

_MAX_STEPS = 2000  # of a retraction
# The dual's step size t grows by at most this factor in a step, and up to this limit.
_GROWTH, _MAX_RATE = 1.2, 1e12
# Where the search for a face ends. It needs the support, and few digits.
_FACE_RTOL, _FACE_STEPS = 1e-3, 300

_Retraction = Literal["dual", "dykstra", "sinkhorn"]


class Dual(NamedTuple):
    """Multipliers, with the row thresholds and column sums that they give."""

    w: Array
    peaks: Array  # each row's largest entry of z - w
    thresholds: Array  # measured from the peaks, so that a small row keeps its digits
    columns: Array
    previous: Array  # the last iterate before extrapolation; Dykstra's lower correction
    age: Array  # steps since the momentum restarted
    rate: Array


class Projection(NamedTuple):
    """The problem of the nearest matrix to z. `free` marks entries of either sign."""

    z: Array
    sums: Sums
    impl: Implementation
    free: Array | None = None

    def _ascent(self, dual: Dual, rate: Array | float) -> Array:
        """One proximal gradient step on the dual."""
        above = jnp.maximum(dual.w + rate * (dual.columns - self.sums.upper), 0)
        return above + jnp.minimum(dual.w + rate * (dual.columns - self.sums.lower), 0)

    def extrapolated(self, dual: Dual, rate: Array) -> Dual:
        """Ascends with Nesterov's momentum, which restarts when it points uphill."""
        w = self._ascent(dual, rate)
        uphill = ((dual.w - w) * (w - dual.previous)).sum() > 0
        age = jnp.where(uphill, 0, dual.age + 1)
        ahead = w + age / (age + 3) * (w - dual.previous)
        return dual._replace(w=ahead, previous=w, age=age)

    def accelerated_step(self, dual: Dual) -> Dual:
        """One step of proximal ascent with momentum.

        The safe rate is 1/n, but only rows that are split between columns add to the
        curvature. So the rate follows the curvature that the last step met.
        """
        new = self.solve_rows(self.extrapolated(dual, dual.rate))
        moved = safe_norm(new.w - dual.w)
        change = safe_norm(new.columns - dual.columns)
        local = jnp.where(change > 0, ratio(moved, 2 * change), jnp.inf)
        rate = jnp.clip(
            jnp.minimum(_GROWTH * dual.rate, local), 1 / len(self.z), _MAX_RATE
        )
        return new._replace(rate=rate)

    def dykstra_step(self, dual: Dual) -> Dual:
        """One cycle through the lower bounds, the upper bounds and the rows.

        The columns' corrections are constant down a column, and with the rows' they add
        up to `z - x`. So two vectors hold all three.
        """
        n, low = len(self.z), jnp.minimum(dual.previous, 0)
        raised = jnp.minimum(low + (dual.columns - self.sums.lower) / n, 0)
        lowered = jnp.maximum(dual.w - raised + (dual.columns - self.sums.upper) / n, 0)
        return self.solve_rows(dual._replace(w=raised + lowered, previous=raised))

    def unclipped(self, dual: Dual) -> Array:
        """Returns the entries before the negative ones are set to 0."""
        return self.z - dual.w - dual.peaks[:, None] - dual.thresholds[:, None]

    def support(self, entries: Array) -> Array:
        """Returns which unclipped entries are in the support."""
        return entries > 0 if self.free is None else (entries > 0) | self.free

    def matrix(self, dual: Dual) -> Array:
        """Returns the matrix, whose rows are exact for any multipliers."""
        entries = self.unclipped(dual)
        return jnp.where(self.support(entries), entries, 0)

    def solve_rows(self, dual: Dual) -> Dual:
        """Returns the iterate with the thresholds and sums of its multipliers."""
        peaks, thresholds, columns = simplex_thresholds(
            self.z, self.free, dual.w, self.sums.rows, dual.thresholds, self.impl
        )
        return dual._replace(peaks=peaks, thresholds=thresholds, columns=columns)

    def start(self, w: Array | None = None) -> Dual:
        """Returns the first iterate, at some multipliers or at 0."""
        n, c = self.z.shape
        rows, w = self.sums.rows, jnp.zeros(c, self.z.dtype) if w is None else w
        rate = jnp.asarray(1 / n, w.dtype)
        dual = Dual(w, rows, -rows / 2, w, w, jnp.zeros_like(rate), rate)
        return self.solve_rows(dual)

    def active(self, dual: Dual) -> Array:
        """Returns 1 for a column at its upper bound, -1 at its lower, else 0."""
        side = jnp.sign(self._ascent(dual, 1 / len(self.z)))
        return jnp.where((side == 0) & (self.sums.lower == self.sums.upper), 1, side)

    def errors(self, dual: Dual) -> Array:
        """Returns by how much each column's sum fails the optimality conditions."""
        low, high = dual.columns - self.sums.upper, dual.columns - self.sums.lower
        return abs(jnp.clip(-len(self.z) * dual.w, low, high))

    def residual(self, dual: Dual) -> Array:
        """Returns the largest error, each relative to its own column."""
        return (self.errors(dual) / self.sums.column_scale(dual.columns)).max()

    def step_fn(self, method: str) -> Callable[[Dual], Dual]:
        """Returns one method's step."""
        return self.dykstra_step if method == "dykstra" else self.accelerated_step

    def solve(self, method: str = "dual", w: Array | None = None) -> Dual:
        """Runs to the default tolerance, or to the step limit."""
        level = column_rtol(self.z.dtype)
        return while_loop(
            lambda dual: self.residual(dual) > level,
            self.step_fn(method),
            self.start(w),
            max_steps=_MAX_STEPS,
        )


def sinkhorn(x: Array, v: Array, sums: Sums) -> Array:
    """Scales the rows and columns of `x * exp(v / x)`, in logarithms."""
    limits = jnp.finfo(x.dtype)
    x = jnp.maximum(x, limits.tiny)
    huge = float(limits.max) ** 0.5
    kernel = jnp.log(x) + jnp.clip(v / x, -huge, huge)
    low = jnp.log(jnp.maximum(sums.lower, 0))
    high = jnp.log(jnp.maximum(sums.upper, limits.tiny))

    def logarithm(w: Array) -> Array:
        return jnp.log(sums.rows)[:, None] + jax.nn.log_softmax(kernel - w, axis=1)

    def step(pair: tuple[Array, Array]) -> tuple[Array, Array]:
        _, w = pair
        unscaled = jax.nn.logsumexp(logarithm(w), axis=0) + w
        return w, unscaled - jnp.clip(unscaled, low, high)

    zero = jnp.zeros_like(low)
    w, _ = while_loop(
        lambda pair: abs(jnp.subtract(*pair)).max() > column_rtol(x.dtype),
        step,
        (zero + 1, zero),
        max_steps=_MAX_STEPS,
    )
    return jnp.exp(logarithm(w))


class Face(NamedTuple):
    """Directions that are 0 off a support, with no sum in rows or active columns."""

    support: Array
    row_weights: Array  # one over the size of each row's support
    coupling: Array  # the pseudo-inverse that gives the active columns' multipliers

    def solve(self, v: Array, rows: Any = 0, columns: Any = 0) -> tuple[Array, Array]:
        """Returns the nearest direction to v with given sums, and its multipliers."""

        def with_rows(v: Array, rows: Any) -> Array:
            excess = jnp.where(self.support, v, 0).sum(1) - rows
            return jnp.where(self.support, v - (self.row_weights * excess)[:, None], 0)

        v = with_rows(v, rows)
        w = matmul(self.coupling, v.sum(0) - columns)
        return v - with_rows(w[None], 0), w


def _row_weights(support: Array, dtype: Any) -> Array:
    return ratio(1, support.astype(dtype).sum(1))


def laplacian(support: Array, dtype: Any) -> Array:
    """Returns the Laplacian of the graph in which rows join their columns."""
    mask = support.astype(dtype)
    links = matmul(mask.T, _row_weights(support, dtype)[:, None] * mask)
    links -= jnp.diag(jnp.diag(links))
    return jnp.diag(links.sum(1)) - links


def face_of(support: Array, active: Array, dtype: Any) -> Face:
    """Inverts the support's Laplacian on the active columns."""
    matrix, row_weights = laplacian(support, dtype), _row_weights(support, dtype)
    scale = jnp.where(active, ratio(1, jnp.sqrt(jnp.diag(matrix))), 0)
    values, vectors = eigh(scale[:, None] * matrix * scale)
    vectors = scale[:, None] * vectors
    inverted = jnp.where(values > 100 * jnp.finfo(dtype).eps, ratio(1, values), 0)
    return Face(support, row_weights, matmul(vectors * inverted, vectors.T))


class DescentFace(NamedTuple):
    """The face of steepest descent, and the multipliers of its constraints."""

    face: Face
    entry_multipliers: Array  # of the entries that stay 0
    w: Array  # of the columns that stay at a bound


def steepest_face(
    x: Array, gradient: Array, sums: Sums, w: Array | None, impl: Implementation
) -> tuple[DescentFace, Array]:
    """Projects the descent direction onto the cone of feasible ones, starting at w."""
    columns = x.sum(0)
    near = 2 * column_rtol(x.dtype) * sums.column_scale(columns)
    lower = jnp.where((columns <= sums.lower + near) & (sums.lower > 0), 0, -jnp.inf)
    upper = jnp.where(columns >= sums.upper - near, 0, jnp.inf)
    limits = Sums(jnp.zeros_like(sums.rows), lower, upper).astype(x.dtype)
    cone = Projection(-gradient, limits, impl, x > 0)

    def unconverged(dual: Dual) -> Array:
        entries = cone.unclipped(dual)
        terms = abs(gradient) + abs(dual.w) + abs(dual.peaks)[:, None]
        support = cone.support(entries)
        noise = 4 * jnp.finfo(x.dtype).eps * jnp.where(support, terms, 0).sum(0)
        size = jnp.where(support, abs(entries), 0).sum() / x.shape[1]
        return (cone.errors(dual) > _FACE_RTOL * size + noise).any()

    dual = while_loop(
        unconverged, cone.accelerated_step, cone.start(w), max_steps=_FACE_STEPS
    )
    entries, active = cone.unclipped(dual), cone.active(dual) != 0
    support = cone.support(entries)
    face = face_of(support, active, x.dtype)
    found = DescentFace(
        face, jnp.where(support, 0, entries), jnp.where(active, dual.w, 0)
    )
    return found, ~unconverged(dual)


@jax.custom_jvp
def _projected(x: Array, w: Array, side: Array, z: Array, sums: Sums) -> Any:
    return x, w


@_projected.defjvp
def _(primals: Any, tangents: Any) -> tuple[Any, Any]:
    x, _, side, _, _ = lax.stop_gradient(primals)
    *_, z, sums = tangents
    columns = jnp.where(side > 0, sums.upper, sums.lower)
    change = face_of(x > 0, side != 0, x.dtype).solve(z, sums.rows, columns)
    return keep_rule(_projected)(*primals), change


def with_derivative(
    solved: Projection, dual: Dual, z: Array, sums: Sums
) -> tuple[Array, Array]:
    """Returns the projection and its multipliers, affine in the data within a face."""
    x, side = solved.matrix(dual), solved.active(dual)
    return keep_rule(_projected)(x, dual.w, side, z, sums)


class RIMManifold(Manifold):
    """Soft assignments of n items to c classes, with bounds on each class's size.

    A point is an n by c matrix X with `X >= 0`, `X.sum(1) = row_sums` and
    `lower <= X.sum(0) <= upper`. Equal bounds give the doubly stochastic case. The
    solvers also move along the boundary, where most solutions lie.

    A retraction stops after 2000 iterations, each O(n c). Its rows are exact even then,
    and `violation` shows its columns; `rim_projection` gives a status.

    Args:
        n: The number of rows.
        c: The number of columns.
        row_sums: A number, or one for each row.
        lower: The least sum of a column: a number, one for each, or None.
        upper: The largest.
        retraction: "dual" and "dykstra" both give the nearest point to `x + v`, the
            first in fewer iterations. "sinkhorn" rescales `x * exp(v / x)`. It needs
            `x > 0`, so it suits interior solutions alone, and has no derivative.
        backend: As for `rim_projection`.

    Raises:
        ValueError: If no matrix meets the bounds. Where they are traced, the points
            are NaN instead.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxopt_suite import manifolds
        >>> manifold = manifolds.RIMManifold(2, 2, lower=0.5)
        >>> x = manifold.project_point(jnp.array([[1.0, 0.0], [1.0, 0.0]]))
        >>> print(x.round(2))
        [[0.75 0.25]
         [0.75 0.25]]

    References:
        "Riemannian Optimization on Relaxed Indicator Matrix Manifold", arXiv
        2503.20505.
    """

    row_sums: Array
    lower: Array
    upper: Array
    retraction: _Retraction = eqx.field(static=True)
    backend: Backend = eqx.field(static=True)

    def __init__(
        self,
        n: int,
        c: int,
        *,
        row_sums: ArrayLike = 1.0,
        lower: ArrayLike | None = None,
        upper: ArrayLike | None = None,
        retraction: _Retraction = "dual",
        backend: Backend = "auto",
    ) -> None:
        n, c = checks.count("n", n, 1), checks.count("c", c, 1)
        self.row_sums, self.lower, self.upper = read_sums(n, c, row_sums, lower, upper)
        checks.choice("retraction", retraction, ("dual", "dykstra", "sinkhorn"))
        choose_implementation(backend)
        self.retraction, self.backend = retraction, backend

    @property
    def _shape(self) -> tuple[int, int]:
        return len(self.row_sums), len(self.lower)

    @property
    def _impl(self) -> Implementation:
        return choose_implementation(self.backend)

    def _sums(self, x: Array) -> Sums:
        return Sums(self.row_sums, self.lower, self.upper).astype(x.dtype)

    def project(self, x: ArrayLike, v: ArrayLike) -> Array:
        """Removes v's row sums, and its sums in the columns whose bounds are equal."""
        _, v = matrices(self._shape, x=x, v=v)
        v = v - v.mean(1, keepdims=True)
        fixed, means = self.lower == self.upper, v.mean(0)
        spread = ratio(jnp.where(fixed, means, 0).sum(), (~fixed).sum().astype(v.dtype))
        return v - jnp.where(fixed, means, -spread)

    def retract(self, x: ArrayLike, v: ArrayLike) -> Array:
        """Returns the point that a tangent step v from x leads to."""
        x, v = matrices(self._shape, x=x, v=v)
        if self.retraction == "sinkhorn":
            return _sinkhorn(x, v, self._sums(x))
        return _nearest(x + v, self._sums(x), self.retraction, self._impl)

    def project_point(self, z: ArrayLike) -> Array:
        """Returns the nearest point to any matrix z, differentiably."""
        z = centred_rows(z, *matrices(self._shape, z=z))
        method = "dykstra" if self.retraction == "dykstra" else "dual"
        return _nearest(z, self._sums(z), method, self._impl)

    def random_point(self, key: Array) -> Array:
        """Returns `abs(noise)`, projected or, for "sinkhorn", rescaled."""
        noise = abs(jax.random.normal(checks.key(key), self._shape))
        noise *= self._sums(noise).rows[:, None]
        return self.retract(noise, jnp.zeros_like(noise))

    def violation(self, x: ArrayLike) -> Array:
        """Returns the largest relative error of a sign, a row's sum or a column's."""
        (x,) = matrices(self._shape, x=x)
        return self._sums(x).violation(x)

    def _check_point(self, name: str, x: Any) -> None:
        matrices(self._shape, **{name: x})

    def _face(
        self, x: Array, gradient: Array, previous: DescentFace | None
    ) -> tuple[DescentFace, Array]:
        w = None if previous is None else previous.w
        return steepest_face(x, gradient, self._sums(x), w, self._impl)

    def _project_on_face(self, x: Array, face: DescentFace, v: Array) -> Array:
        return face.face.solve(v)[0]

    def _retract_on_face(
        self, x: Array, face: DescentFace, v: Array, rate: Array
    ) -> Array:
        if self.retraction == "sinkhorn":
            return self.retract(x, v)
        # With the face's multipliers added back, a gradient step is the projected one.
        # The columns' are nearly the projection's too; larger ones would round x away.
        sums = self._sums(x)
        w = face.w * jnp.minimum(rate, ratio(sums.rows.mean(), abs(face.w).max()))
        outward = jnp.maximum(rate * face.entry_multipliers, -sums.rows.max())
        projection = Projection(x + v + outward + w, sums, self._impl)
        return projection.matrix(projection.solve(self.retraction, w))

    def _chart(self, x: Array, face: DescentFace, v: Array) -> Array:
        return x + v


@filter_jit
def _nearest(z: Array, sums: Sums, method: str, impl: Implementation) -> Array:
    valid = all_finite(z) & (sums.status() == RUNNING)
    # Zeros need no iteration.
    z, sums = jax.tree.map(lambda x: jnp.where(valid, x, 0), (z, sums))
    projection = stop_gradient(Projection(z, sums, impl))
    x, _ = with_derivative(projection, projection.solve(method), z, sums)
    return jnp.where(valid, x, jnp.nan)


@jit
def _sinkhorn(x: Array, v: Array, sums: Sums) -> Array:
    x, v, sums = refuse_derivative(
        (x, v, sums), 'The "sinkhorn" retraction has no derivative: use "dual".'
    )
    valid = all_finite(x, v) & (sums.status() == RUNNING)
    return sinkhorn(jnp.where(valid, x, jnp.nan), v, sums)
