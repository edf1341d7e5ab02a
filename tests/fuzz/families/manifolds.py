"""The solvers of `manifolds` that can say SOLVED, on problems with planted answers."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_suite import Status, manifolds
from tests.fuzz.harness import Family

FAILURES = Status.STALLED, Status.MAX_STEPS


def _failed(status):
    assert status == Status.SOLVED or status in FAILURES, Status(status)
    return status != Status.SOLVED


def _assert_within(what, found, want, allowed):
    excess = (abs(found - want) / allowed).max()
    assert excess <= 1, f"{what} is off by {excess:.3g} times what is allowed"


def _symmetric(rng, values):
    basis = np.linalg.qr(rng.normal(size=(len(values),) * 2))[0]
    return basis * values @ basis.T


# A sphere beside a space of valleys, as a user would write the manifold. Only the
# space's unknowns have units and an origin. The block is the sphere's objective.


class SphereAndSpace(manifolds.Manifold):
    def project(self, x, v):
        return v[0] - (x[0] @ v[0]) * x[0], v[1]

    def retract(self, x, v):
        return (x[0] + v[0]) / jnp.linalg.norm(x[0] + v[0]), x[1] + v[1]

    def random_point(self, key):
        return jnp.eye(3)[0], jnp.zeros(3)

    def violation(self, x):
        return abs(x[0] @ x[0] - 1)


def _draw_product(rng, units, dtype):
    unit, factor = units.unknowns(3), units.rows()
    center = unit * rng.normal(size=3) + units.origin(3)
    matrix = _symmetric(rng, np.arange(3) + rng.uniform(0, 0.5, 3))
    mixing = _symmetric(rng, 10 ** rng.uniform(-1, 0, 3)) / unit
    return {
        "x0": (rng.normal(size=3), center + unit * rng.uniform(0.5, 2, 3)),
        "args": (factor * units.block() * matrix, mixing, np.array(factor)),
        "center": center,
    }, unit


def _valleys(x, center, matrix, mixing, factor):
    errors = mixing @ (x[1] - center)
    return x[0] @ matrix @ x[0] + factor * (errors**2 + errors**4 / 4).sum()


def _solve_product(data, method):
    def solve(center):
        args = center, *data["args"]
        found = manifolds.riemannian_minimize(
            _valleys, SphereAndSpace(), data["x0"], args=args, method=method
        )
        return found.x[1], found

    jacobian, found = jax.jacfwd(solve, has_aux=True)(data["center"])
    return found.status, found.x, jacobian


def _judge_product(data, unit, found):
    status, (direction, point), jacobian = found
    eps = np.finfo(point.dtype).eps
    rounding = eps * abs(data["center"]) / unit
    if rounding.max() > 0.01:
        return None
    if _failed(status):
        return False
    lowest = np.linalg.eigh(data["args"][0].astype(float))[1][:, 0]
    lowest *= np.sign(lowest @ direction)
    _assert_within("the direction", direction, lowest, 5 * eps**0.5)
    allowed = 10 * eps**0.5 + 100 * rounding.max()
    _assert_within("the point", point, data["center"], allowed * unit)
    _assert_within(
        "the Jacobian", jacobian * unit / unit[:, None], np.eye(3), 10 * allowed
    )
    return True


# Principal components. A factor for each feature changes them, so the data is drawn
# with those factors. The origin adds a multiple of the identity.


def _draw_components(rng, units, dtype):
    matrix = np.zeros((6, 6))
    matrix[:4, :4] = _symmetric(rng, np.arange(4) + rng.uniform(0, 0.5, 4))
    matrix[4:, 4:] = units.block() * _symmetric(rng, [rng.choice([-1, 5]), -2])
    unit = units.unknowns(6) ** 0.5
    matrix = units.rows() * (unit[:, None] * matrix * unit + units.origin() * np.eye(6))
    return {"matrix": (matrix + matrix.T) / 2, "x0": rng.normal(size=(6, 2))}, None


def _solve_components(data, method):
    def solve(matrix):
        found = manifolds.riemannian_minimize(
            lambda x: -(x * (matrix @ x)).sum(),
            manifolds.Stiefel(6, 2),
            data["x0"],
            method=method,
        )
        return found.x @ found.x.T, found.status

    change = jnp.ones_like(data["matrix"])
    return jax.jvp(solve, (data["matrix"],), (change,), has_aux=True)


def _judge_components(data, truth, found):
    projector, change, status = found
    eps = np.finfo(projector.dtype).eps
    values, vectors = np.linalg.eigh(data["matrix"].astype(float))
    top, rest, gap = vectors[:, -2:], vectors[:, :-2], values[-2] - values[-3]
    spread = abs(values).max() / gap
    if _failed(status):
        # A dense basis carries the largest eigenvalue's rounding into the others.
        return None if eps * spread > eps**0.5 else False
    allowed = 10 * eps**0.5 + 1e-15 * spread
    _assert_within("the subspace", projector, top @ top.T, allowed)
    turns = np.outer(top.sum(0), rest.sum(0)) / (values[-2:, None] - values[:-2])
    want = top @ turns @ rest.T
    _assert_within("its derivative", change, want + want.T, 20 * allowed / gap)
    return True


# Two assignments that share no column. The rows' factors scale the row sums, the
# unknowns' one factor everything, and the origin shifts each row of z.


def _draw_assignment(rng, units, dtype):
    blocks = np.kron(np.eye(2), np.ones((4, 3))) > 0
    size = units.unknowns() * np.repeat([1, units.block()], 3)
    kept = blocks & (rng.uniform(size=(8, 6)) < 0.5)
    kept[[0, 4]] = blocks[[0, 4]]
    kept[np.arange(8), rng.integers(3, size=8) + np.repeat([0, 3], 4)] = True
    rows = np.minimum(units.rows((8, 1)), 1) ** (np.arange(8) % 4 > 0)[:, None]
    x = kept * size * rows * rng.uniform(0.2, 1, (8, 6))
    side = rng.choice([-1, 0, 1], 6) * (np.arange(6) % 3 > 0)
    w = side * size * rng.uniform(0.2, 1, 6)
    below = np.where(blocks, size * rng.uniform(0.2, 1, (8, 6)), 9 * size.max())
    z = x + w - ~kept * below + size[0] * units.origin((8, 1))
    lower, upper = x.sum(0) * (1 - (side >= 0) / 2), x.sum(0) * (1 + (side <= 0) / 2)
    data = {"z": z, "row_sums": x.sum(1), "lower": lower, "upper": upper}
    return data | {"change": rng.normal(size=(8, 6))}, (x, side, size)


def _solve_assignment(data):
    def solve(z):
        sums = data["row_sums"], data["lower"], data["upper"]
        found = manifolds.rim_projection(z, *sums)
        return found.x, found.status

    return jax.jvp(solve, (data["z"],), (data["change"],), has_aux=True)


def _judge_assignment(data, truth, found):
    (x, change, status), (want, side, size) = found, truth
    if _failed(status):
        return False
    eps, kept = np.finfo(x.dtype).eps, want > 0
    largest = np.repeat([abs(data["z"] * kept)[i : i + 4].max() for i in (0, 4)], 3)
    allowed = 20 * (eps ** (2 / 3) * size + eps * largest)
    _assert_within("x", x, want, allowed)
    if (want > allowed)[kept].all():  # else the face is in doubt
        sums = np.vstack([np.eye(8).repeat(6, 1), np.tile(np.eye(6), 8)[side != 0]])
        sums, along = sums[:, kept.ravel()], data["change"][kept]
        along = along - np.linalg.pinv(sums) @ (sums @ along)
        _assert_within("the derivative", change[kept], along, 1000 * eps)
    return True


# Two diagonal blocks of rank 1, each measured by its own matrices. A matrix of low rank
# has no origin, and the rows' factors must be alike, so there is one factor for all.


def _draw_sensing(rng, units, dtype):
    vectors = np.kron(np.eye(2), np.ones(3)) * rng.uniform(0.5, 1.5, 6)
    truth = units.unknowns() * (vectors.T * [1, units.block()]) @ vectors
    matrices = rng.normal(size=(90, 6, 6))
    inside = np.kron(np.eye(2), np.ones((3, 3)))
    matrices[:30, 3:], matrices[:30, :, 3:] = 0, 0
    matrices[30:60, :3], matrices[30:60, :, :3] = 0, 0
    matrices[60:] *= 1 - inside
    matrices *= units.rows()
    return {"operator": matrices, "y": (matrices * truth).sum((1, 2))}, truth


def _solve_sensing(data):
    found = manifolds.matrix_sensing(**data, rank=3, key=jax.random.key(0))
    return found.status, found.x


def _judge_sensing(data, truth, found):
    status, x = found
    if _failed(status):
        return False
    sizes = np.sqrt(truth.diagonal().reshape(2, 3).sum(1)).repeat(3)
    allowed = 100 * np.finfo(x.dtype).eps ** 0.5 * np.outer(sizes, sizes)
    _assert_within("x", x, truth, allowed)
    return True


# Three tight clusters, of which the block moves one away. All lengths have one unit.


def _draw_clusters(rng, units, dtype):
    centers = np.array([[0, 0], [1, 0], [0, units.block()]])
    labels = rng.permutation(12) % 3
    points = centers[labels] + 0.05 * rng.normal(size=(12, 2)) + units.origin(2)
    return {"points": units.unknowns() * points}, labels


def _solve_clusters(data):
    found = manifolds.manifold_kmeans(data["points"], 3, key=jax.random.key(0))
    return found.status, found.labels


def _judge_clusters(data, truth, found):
    status, labels = found
    if _failed(status):
        return False
    assert ((labels[:, None] == labels) == (truth[:, None] == truth)).all(), labels
    return True


def _family(name, draw, solve, judge, floor, contract=False, batch=24, **settings):
    return Family(
        name=f"manifolds.{name}",
        draw=draw,
        solve=functools.partial(solve, **settings),
        judge=judge,
        floor=floor
        if isinstance(floor, dict)
        else {"float32": floor, "float64": floor},
        contract=contract,
        batch=batch,
    )


_PRODUCT = _draw_product, _solve_product, _judge_product
_COMPONENTS = _draw_components, _solve_components, _judge_components
FAMILIES = [
    _family("riemannian_minimize:product", *_PRODUCT, 0.9, True, method="trust_region"),
    _family(
        "riemannian_minimize:product, cubic", *_PRODUCT, 0.9, method="cubic_newton"
    ),
    _family(
        "riemannian_minimize:product, CG", *_PRODUCT, 0.6, method="conjugate_gradients"
    ),
    _family("riemannian_minimize:PCA", *_COMPONENTS, 0.9, method="trust_region"),
    _family(
        "rim_projection",
        _draw_assignment,
        _solve_assignment,
        _judge_assignment,
        0.9,
        True,
    ),
    _family("matrix_sensing", _draw_sensing, _solve_sensing, _judge_sensing, 0.7, True),
    _family(
        "manifold_kmeans",
        _draw_clusters,
        _solve_clusters,
        _judge_clusters,
        {"float64": 0.7},
        batch=None,
    ),
]
