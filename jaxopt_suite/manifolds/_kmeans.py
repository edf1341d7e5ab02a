"""K-means by cubic-regularized Newton steps on its low-rank relaxation.

"Scalable Second-order Riemannian Optimization for K-means Clustering", arXiv
2509.21675. For centred points X and a barrier weight mu, it solves

    minimize  -|X' U|^2 - mu sum(log U)   with U U' 1 = 1 and |U|^2 = k,

over `KMeansManifold`, where U = [1 / sqrt(n), V] Q. A step retracts the p that
minimizes <g, p> + <p, H p> / 2 + L |p|^3 / 6. That is `CubicKMeans.step`, through
`_riemannian._method.cubic_step`. `shifted_solver` solves its systems in time O(n).
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxopt_suite._core import (
    Manifold,
    Method,
    Problem,
    Report,
    Solution,
    Status,
    checks,
    cond,
    filter_jit,
    first_status,
    settings,
    solve,
)
from jaxopt_suite._numerics import (
    Clusters,
    clusters_of,
    eigh,
    kmeans,
    lloyd,
    matmul,
    maximum,
    ratio,
    safe_norm,
)
from jaxopt_suite.manifolds._matrices import matrices, polar_factor, symmetric
from jaxopt_suite.manifolds._riemannian._method import CubicState, cubic_step
from jaxopt_suite.manifolds._riemannian._problem import ManifoldObjective, flat
from jaxopt_suite.manifolds._stiefel import tangent_part

Pair = tuple[Array, Array]

# The barrier raises the relaxed inertia. The first mu does so by about this fraction of
# the points' sum of squares.
_BIAS = 0.02
# Below this fraction the barrier's gradient is lost in the rounding of the data's.
_LEAST_BIAS = 1e-9
# What mu is divided by when it hides the clusters.
_BARRIER_FACTOR = 5
# The second-order test allows this much negative curvature, on the gradient's scale.
_CURVATURE_RTOL = 1e-6


class KMeansSolution(Solution):
    """The result of `manifold_kmeans`.

    x is the point `(V, Q)` of a `KMeansManifold`, and the value is the inertia of the
    labels. The history holds the relaxation's inertia instead.

    Attributes:
        labels: Each point's cluster.
        centers: The clusters' means, of shape (k, d).
        memberships: The positive factor U. `U @ U.T` has unit row sums, and says how
            much two points belong together. A cluster may fill several columns of U.
        rounded_inertia: The inertia before Lloyd's polish.
        barrier: The barrier's last weight.
        second_order: Whether the gradient is small and no curvature is negative.
    """

    labels: Array
    centers: Array
    memberships: Array
    rounded_inertia: Array
    barrier: Array
    second_order: Array


class _Points(Problem):
    points: Array
    key: Array

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(np.float64)


class _Relaxation(NamedTuple):
    """The problem for centred data of norm 1."""

    points: Array
    data: Array  # X
    total: Array  # the sum of squares that X was divided by
    manifold: "KMeansManifold"
    start: Pair
    key: Array  # for the rounding

    def objective(self, barrier: ArrayLike = 0.0) -> ManifoldObjective:
        args = self.manifold, self.data, barrier
        return ManifoldObjective(
            barrier_objective, self.manifold, self.start, args, shifted_solver
        )

    def memberships(self, x: Array) -> Array:
        return self.manifold.factor(self.objective().as_tree(x))

    def inertia(self, x: Array) -> Array:
        v, _ = self.objective().as_tree(x)
        return (self.data**2).sum() - (matmul(self.data.T, v) ** 2).sum()

    def rounded(self, x: Array) -> Array:
        """Returns labels, by K-means on the leading left singular vectors of U."""
        u, k = self.memberships(x), self.manifold.k
        values, vectors = eigh(matmul(u.T, u))
        leading = matmul(u, vectors[:, :k]) / jnp.sqrt(jnp.maximum(values[:k], 1e-12))
        return kmeans(leading, k, self.key).labels

    @property
    def num_entries(self) -> int:
        return self.manifold.n * self.manifold.rank

    def gradient_scale(self, barrier: Array) -> Array:
        return jnp.minimum(barrier * self.num_entries / _BIAS, 1)

    def residual(self, state: "_State") -> Array:
        gradient = state.newton.point.gradient
        return safe_norm(gradient) / self.gradient_scale(state.barrier)


class _State(NamedTuple):
    newton: CubicState
    barrier: Array  # mu
    second_order: Array
    biased: Array  # at a stationary point, whether the barrier hides the clusters
    labels: Array  # from the last such point
    steps: Array


class _Iterate(NamedTuple):
    """What is kept of the last finite state."""

    x: Array
    barrier: Array
    second_order: Array
    labels: Array


class CubicKMeans(Method):
    """The method. Its settings are the arguments of `manifold_kmeans`."""

    name, best_by = "manifold_kmeans", "last"
    solution = resumes = KMeansSolution

    manifold: "KMeansManifold"
    num_components: int = settings.count(1)
    max_steps: int = settings.count()
    polish: bool = settings.flag()
    barrier: settings.Real = settings.positive(optional=True)
    rtol: settings.Real = settings.rtol(1e-7)

    def step(self, problem: _Relaxation, state: _State) -> _State:
        barrier = jnp.where(
            state.biased, state.barrier / _BARRIER_FACTOR, state.barrier
        )
        f, point = problem.objective(barrier), state.newton.point
        point = cond(state.biased, lambda: f.point_at(point.x), lambda: point)
        newton, no = cubic_step(f, state.newton._replace(point=point)), jnp.array(False)
        state = _State(newton, barrier, no, no, state.labels, state.steps + 1)
        # From a solution no step lowers f, so a stall counts as stationary too.
        stationary = (problem.residual(state) <= self.rtol) | newton.stalled
        # Rounding the last iterate here spares compiling it a second time.
        due = stationary | (state.steps == self.max_steps)
        return cond(
            due, lambda: self._tested(problem, state, stationary), lambda: state
        )

    def _tested(self, problem: _Relaxation, state: _State, stationary: Array) -> _State:
        """Tests for negative curvature, rounds U, and tests whether mu is too large."""
        point, data = state.newton.point, problem.data
        solve_fn = problem.objective(state.barrier).shifted_solver(point)
        shift = _CURVATURE_RTOL * problem.gradient_scale(state.barrier)
        _, definite = solve_fn(shift, point.gradient)
        labels = problem.rounded(point.x)
        found = lloyd(data, clusters_of(data, labels, self.manifold.k).centers)
        bias = problem.inertia(point.x) - found.inertia
        biased = stationary & (definite | state.newton.stalled)
        # Labels that leave no inertia are the best, whatever the barrier does to U.
        biased &= (bias > _cheapest_merger(found) / 2) & (found.inertia > 1e-28)
        second_order = definite & (problem.residual(state) <= self.rtol)
        return state._replace(second_order=second_order, biased=biased, labels=labels)

    def prepare(self, problem: _Points, x: None) -> _Relaxation:
        points = problem.points.astype(float)
        data = points - points[0]
        data -= data.mean(0)
        if self.num_components < data.shape[1]:
            unit = ratio(data, safe_norm(data))
            data = matmul(data, eigh(matmul(unit.T, unit))[1][:, : self.num_components])
        size, (start_key, key) = safe_norm(data), jax.random.split(problem.key)
        total = jnp.where(size == 0, 1, size**2)
        start = self.manifold.random_point(start_key)
        return _Relaxation(points, ratio(data, size), total, self.manifold, start, key)

    def init(
        self, problem: _Relaxation, x: None, warm: KMeansSolution | None
    ) -> _State:
        start, barrier = problem.start, self.barrier
        if warm is not None:
            start = self.manifold._pair("init.x", warm.x)
            start = self.manifold.retract(start, jax.tree.map(jnp.zeros_like, start))
            barrier = warm.barrier if barrier is None else barrier
        default = jnp.asarray(_BIAS / problem.num_entries)
        barrier = default if barrier is None else barrier / problem.total
        point, no = problem.objective(barrier).point_at(flat(start)), jnp.array(False)
        newton = CubicState(point, no, ratio(1, safe_norm(point.x)), jnp.ones(()))
        labels = self.manifold.factor(start)[:, : self.manifold.k].argmax(1)
        return _State(newton, barrier, no, no, labels.astype(jnp.int32), jnp.int32(0))

    def report(self, problem: _Relaxation, state: _State) -> Report:
        x = state.newton.point.x
        lowers_barrier = state.biased & (
            state.barrier * problem.num_entries > _LEAST_BIAS
        )
        status = first_status(
            (state.barrier <= 0, Status.INVALID_INPUT),
            ((state.newton.stalled | state.biased) & ~lowers_barrier, Status.STALLED),
        )
        return Report(
            _Iterate(x, state.barrier, state.second_order, state.labels),
            problem.total * problem.inertia(x),
            problem.residual(state),
            state.second_order & ~state.biased,
            status,
        )

    def fields(
        self, problem: _Relaxation, found: Solution, state: _State
    ) -> dict[str, Any]:
        last, x = found.x, found.x.x
        labels = last.labels if self.max_steps else problem.rounded(x)
        rounded = clusters_of(problem.points, labels, self.manifold.k)
        final = lloyd(problem.points, rounded.centers) if self.polish else rounded
        return {
            "x": problem.objective().as_tree(x),
            "value": final.inertia,
            "labels": final.labels,
            "centers": final.centers,
            "memberships": problem.memberships(x),
            "rounded_inertia": rounded.inertia,
            "barrier": last.barrier * problem.total,
            "second_order": last.second_order,
        }

    def refusal(self, problem: _Points) -> str:
        return "manifold_kmeans has no derivative."


def _cheapest_merger(clusters: Clusters) -> Array:
    """Returns the least rise of the inertia from joining two clusters."""
    centers, k = clusters.centers, len(clusters.centers)
    sizes = jax.nn.one_hot(clusters.labels, k).sum(0)
    weights = ratio(jnp.outer(sizes, sizes), sizes[:, None] + sizes)
    costs = weights * ((centers[:, None] - centers) ** 2).sum(2)
    return jnp.where(jnp.eye(k, dtype=bool), jnp.inf, costs).min()


class KMeansManifold(Manifold):
    """The factors U of shape (n, rank) with `U @ U.T @ 1 = 1` and `norm(U)**2 = k`.

    A point is a tuple `(V, Q)`, for which `U = [1 / sqrt(n), V] @ Q`. V has zero column
    sums and `norm(V)**2 = k - 1`, and Q is orthogonal.

    Args:
        n: The number of points.
        k: The number of clusters, at least 2 and less than n.
        rank: More than k, as a positive U needs, and at most n. By default `k + 1`.

    Examples:
        >>> import jax
        >>> from jaxopt_suite import manifolds
        >>> manifold = manifolds.KMeansManifold(6, 2)
        >>> u = manifold.factor(manifold.random_point(jax.random.key(0)))
        >>> print(u.shape, f"{(u**2).sum():.3f}", u.min() > 0)
        (6, 3) 2.000 True

    References:
        "Scalable Second-order Riemannian Optimization for K-means Clustering", arXiv
        2509.21675.
    """

    n: int = eqx.field(static=True)
    k: int = eqx.field(static=True)
    rank: int = eqx.field(static=True)

    def __init__(self, n: int, k: int, *, rank: int | None = None) -> None:
        self.n, self.k = checks.count("n", n), checks.count("k", k, 2)
        if self.k >= self.n:
            raise ValueError(f"k must be less than the number of points, {n}, got {k}.")
        self.rank = self.k + 1 if rank is None else checks.count("rank", rank, k + 1)
        if self.rank > self.n:
            raise ValueError(
                f"rank must be at most the number of points, {n}, got {rank}."
            )

    def _pair(self, name: str, x: Any) -> Pair:
        checks.instance(name, x, tuple, "a tuple (V, Q)")
        if len(x) != 2:
            raise TypeError(f"{name} must be a tuple (V, Q), got {len(x)} parts.")
        (v,) = matrices((self.n, self.rank - 1), **{f"{name}[0]": x[0]})
        (q,) = matrices((self.rank, self.rank), **{f"{name}[1]": x[1]})
        return v, q.astype(v.dtype)

    def factor(self, x: Pair) -> Array:
        """Returns U."""
        v, q = self._pair("x", x)
        return q[0] * self.n**-0.5 + matmul(v, q[1:])

    def project(self, x: Pair, v: Pair) -> Pair:
        """Centres the first part and removes V from it, and projects the second."""
        x, v = self._pair("x", x), self._pair("v", v)
        centered = v[0] - v[0].mean(0)
        along = (centered * x[0]).sum() / (self.k - 1)
        return centered - along * x[0], tangent_part(x[1], v[1])

    def retract(self, x: Pair, v: Pair) -> Pair:
        """Centres and rescales the first part; takes the second's polar factor."""
        x, v = self._pair("x", x), self._pair("v", v)
        return _retract(x[0] + v[0], x[1] + v[1], self.k)

    def random_point(self, key: Array) -> Pair:
        """Returns a point with a positive U, from a random split into `rank` groups."""
        return _random_point(checks.key(key), self.n, self.k, self.rank)

    def violation(self, x: Pair) -> Array:
        """Returns the largest error of V's sums, of its norm and of `Q.T @ Q`."""
        v, q = self._pair("x", x)
        errors = (
            abs(v.sum(0)).max() * self.n**-0.5,
            abs((v**2).sum() / (self.k - 1) - 1),
            maximum(abs(matmul(q.T, q) - jnp.eye(self.rank, dtype=q.dtype))),
        )
        return maximum(jnp.stack(errors))

    def _is_point(self, node: Any) -> bool:
        pair = type(node) is tuple and len(node) == 2
        return pair and all(map(eqx.is_array, node))

    def _check_point(self, name: str, x: Any) -> None:
        self._pair(name, x)


@filter_jit
def _retract(v: Array, q: Array, k: int) -> Pair:
    v = v - v.mean(0)
    return v * ((k - 1) ** 0.5 / safe_norm(v)), polar_factor(q)


@filter_jit
def _random_point(key: Array, n: int, k: int, rank: int) -> Pair:
    members = jax.nn.one_hot(jax.random.permutation(key, n) % rank, rank)
    sizes = members.sum(0)
    # A reflection completes the first row, which is sqrt(sizes / n).
    normal = jnp.sqrt(sizes / n).at[0].add(1)
    q = jnp.outer(normal, normal) / normal[0] - jnp.eye(rank)
    scale = ((k - 1) / (rank - 1)) ** 0.5
    return scale * matmul(members / jnp.sqrt(sizes), q[1:].T), q


def barrier_objective(
    x: Pair, manifold: KMeansManifold, data: Array, barrier: Array
) -> Array:
    """Returns the relaxed inertia less a constant, or NaN unless U is positive."""
    explained = (matmul(data.T, x[0]) ** 2).sum()
    return -explained - barrier * jnp.log(manifold.factor(x)).sum()


def _skew_basis(r: int) -> np.ndarray:
    rows, columns = np.triu_indices(r, 1)
    basis = np.zeros((len(rows), r, r))
    basis[np.arange(len(rows)), rows, columns] = 0.5**0.5
    return basis - basis.transpose(0, 2, 1)


def shifted_solver(
    x: Pair, manifold: KMeansManifold, data: Array, barrier: Array
) -> Callable[[Array, Pair], tuple[Pair, Array]]:
    """Returns `solve(shift, b)`, as `riemannian_minimize` describes it.

    The Hessian is block diagonal, with a block for each point, but for a border of low
    rank: the rotations of Q, the data and the constraints on V. Steps in V are written
    as steps in U, where a block is a diagonal matrix restricted to the complement of
    Q's first row. Its inverse and its inertia then have closed forms.
    """
    (v, q), u = x, manifold.factor(x)
    (n, r), first, rest = u.shape, q[0], q[1:]
    slope, curvature = -barrier / u, barrier / u**2
    whole = jnp.hstack([jnp.full((n, 1), n**-0.5, v.dtype), v])
    in_u = matmul(v, rest)
    radial = (slope * in_u).sum() - 2 * (matmul(data.T, v) ** 2).sum()
    radial /= manifold.k - 1

    basis = jnp.asarray(_skew_basis(r), v.dtype)
    rotations, count = basis @ q, len(basis)
    moves = jnp.einsum("ij,ajk->ika", whole, rotations)
    coupling = curvature[..., None] * moves
    corner = jnp.einsum("ika,ikb->ab", coupling, moves)
    corner += symmetric(jnp.einsum("ik,aij,bjk->ab", whole.T @ slope, basis, rotations))
    coupling += jnp.einsum("il,aml,mk->ika", slope, rotations[:, 1:], rest)
    features = jnp.hstack([2**0.5 * data, whole[:, :1]])
    constraints = jnp.einsum("ij,mk->ikjm", features, rest).reshape(n, r, -1)
    border = jnp.concatenate([coupling, constraints, in_u[..., None]], axis=2)
    size = border.shape[2]
    on_data = (np.arange(size) >= count) & (np.arange(size) < size - r)
    corner = jnp.pad(corner, (0, size - count)) + jnp.diag(on_data.astype(v.dtype))

    def solve_fn(shift: Array, b: Pair) -> tuple[Pair, Array]:
        inverted = 1 / (curvature - radial + shift)
        first_solved = inverted * first
        pivots = (first_solved * first).sum(1)

        def solve_blocks(columns: Array) -> Array:
            along = (first_solved[..., None] * columns).sum(1) / pivots[:, None]
            return (
                inverted[..., None] * columns - first_solved[..., None] * along[:, None]
            )

        solved = solve_blocks(border).reshape(-1, size)
        gram = symmetric(matmul(border.reshape(-1, size).T, solved))
        shifted = corner + shift * jnp.diag((np.arange(size) < count).astype(v.dtype))
        scale = (abs(jnp.diag(shifted)) + abs(jnp.diag(gram))) ** -0.5
        values, vectors = eigh(scale[:, None] * (shifted - gram) * scale)
        vectors = scale[:, None] * vectors

        b_u = matmul(b[0], rest)
        b_rotations = jnp.pad((rotations * b[1]).sum((1, 2)), (0, size - count))
        z = vectors @ ((b_rotations - b_u.ravel() @ solved) @ vectors / values)
        step = solve_blocks(b_u[..., None])[..., 0] - (solved @ z).reshape(n, r)
        negative = (inverted < 0).sum() - (pivots < 0).sum() + (values < 0).sum()
        pair = matmul(step, rest.T), jnp.tensordot(z[:count], rotations, 1)
        return manifold.project(x, pair), negative == r

    return solve_fn


def manifold_kmeans(
    points: ArrayLike,
    k: int,
    *,
    key: Array,
    rank: int | None = None,
    barrier: ArrayLike | None = None,
    num_components: int | None = None,
    polish: bool = True,
    init: KMeansSolution | None = None,
    rtol: ArrayLike | None = None,
    max_steps: int = 2000,
    history: bool = False,
    progress: bool = False,
) -> KMeansSolution:
    """Clusters points by one run on a low-rank form of K-means' convex relaxation.

    With centred points X, it takes cubic-regularized Newton steps on::

        minimize  -norm(X.T @ U)**2 - barrier * log(U).sum()  on a KMeansManifold

    and rounds U by K-means on its leading singular vectors. A step costs about
    `n * k**3 * (d + k / 2)**2` operations. It needs float64, and has no derivative.

    Too heavy a barrier has a minimum that ignores the clusters. So whenever it raises
    the inertia by more than half of what merging the two closest clusters would, the
    weight is divided by 5 and the run goes on. `SOLVED` means a second-order stationary
    point that passes this test; it does not prove that the labels are the best.

    Args:
        points: An array of shape (n, d). Points may repeat; with fewer than k distinct
            ones, some clusters are empty.
        k: The number of clusters, at least 2 and less than n.
        key: A random key, for the start and the rounding.
        rank: The number of U's columns; by default `k + 1`.
        barrier: The first weight; by default `0.02 * norm(X)**2 / (n * rank)`.
        num_components: If given, the relaxation sees only so many principal components.
            About k of them suit points with many dimensions.
        polish: Whether to end with Lloyd's algorithm on the points.
        init: An earlier solution, whose point and barrier are the start.
        rtol: The gradient's norm over `50 * barrier * n * rank`, which is `norm(X)**2`
            at the default weight. By default 1e-7.
        max_steps: The limit on Newton steps.
        history: Whether to record the relaxed inertia and the residual at each step.
        progress: Whether to show a bar.

    Returns:
        The solution, with `labels` and `centers`.

    Raises:
        ValueError: If float64 is off.

    Examples:
        >>> import jax
        >>> import numpy as np
        >>> from jaxopt_suite import manifolds
        >>> points = np.array([[0.0], [1.0], [10.0], [11.0], [12.0]])
        >>> with jax.enable_x64(True):
        ...     found = manifolds.manifold_kmeans(points, 2, key=jax.random.key(0))
        >>> print(np.sort(found.check().centers, axis=0).ravel())
        [ 0.5 11. ]

    References:
        "Scalable Second-order Riemannian Optimization for K-means Clustering", arXiv
        2509.21675.
    """
    points = checks.shaped("points", points, "n", "d")
    n, d = points.shape
    if d == 0:
        raise ValueError(f"points must have a column, got shape {points.shape}.")
    manifold = KMeansManifold(n, k, rank=rank)
    if jax.dtypes.canonicalize_dtype(jnp.float64) != jnp.float64:
        raise ValueError(
            "manifold_kmeans needs float64, as the barrier's curvature spans many "
            'magnitudes. Call jax.config.update("jax_enable_x64", True) first.'
        )
    components = d if num_components is None else num_components
    newton = CubicKMeans(manifold, components, max_steps, polish, barrier, rtol)
    dtype = checks.float_dtype(points)
    problem = _Points(jnp.asarray(points, dtype), checks.key(key))
    found = solve(newton, problem, init, max_steps, history, progress)
    return jax.tree.map(
        lambda x: x.astype(dtype) if eqx.is_inexact_array(x) else x, found
    )
