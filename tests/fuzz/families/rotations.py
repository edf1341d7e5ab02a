"""`wahba` and `robust_wahba`, against Newton's method in 90 digits.

A rotation has no units. So the unknowns' factors scale the two sides, the rows' factors
each pair's length, the origin shifts the uncentred vectors, and the block is one pair's
weight.
"""

import decimal
import functools

import jax
import numpy as np
from scipy.spatial.transform import Rotation

from jaxopt_suite import Status, rotations
from tests.fuzz.harness import Family

PROBE = np.array([[0.3, -1.0, 0.5], [0.8, 0.2, -0.6], [-0.4, 0.7, 0.9]])
_exact = np.vectorize(lambda x: decimal.Decimal(float(x)), otypes=[object])


def _cross_matrix(v):
    return np.array([[0, -v[2], v[1]], [v[2], 0, -v[0]], [-v[1], v[0], 0]])


def _inverse(m):
    cofactors = np.cross(m[[1, 2, 0]], m[[2, 0, 1]])
    return cofactors.T / (m[0] @ cofactors[0])


def optimum(a, b, weights, start):
    """The maximiser near `start` and its levers, or None if none is."""
    with decimal.localcontext(prec=90):
        a, b, weights = map(_exact, (a, b, np.minimum(weights, 1e36)))
        moments, identity = (weights * b.T) @ a, _exact(np.eye(3))
        q = _exact(Rotation.from_matrix(start).as_quat())
        skew = _cross_matrix(q[:3])
        matrix = identity + 2 * (q[3] * skew + skew @ skew) / (q @ q)
        # A weight without bound bends the turn about its pair until that is in line.
        damped = 6 * (weights.max() > 1e30)
        for step in range(40):
            m = moments @ matrix.T
            curvature = m.trace() * identity - (m + m.T) / 2
            torque = (m - m.T)[[2, 0, 1], [1, 2, 0]]
            damping = m.trace() / 10 ** (3 * step + 3) if step < damped else 0
            inverse = _inverse(curvature + damping * identity)
            skew = _cross_matrix(half := inverse @ torque / 2)
            matrix = (identity + 2 * (skew + skew @ skew) / (1 + half @ half)) @ matrix
            if half @ half < 1e-44 and not damping:
                break
        # Every other stationary point is a saddle or the minimum.
        minors = curvature[0, 0], np.cross(*curvature[:2])[2], inverse[2, 2]
        if min(minors) <= 0 or half @ half >= 1e-44:
            return None
        # For each pair, how R turns with b: inverse @ [w R a]x.
        turned = a @ matrix.T
        levers = [inverse @ _cross_matrix(x) for x in weights[:, None] * turned]
        back = [inverse @ _cross_matrix(x) for x in weights[:, None] * b]
        return matrix.astype(float), np.array(levers, float), np.array(back, float)


def _draw(rng, units, dtype, n, priority=False):
    truth = Rotation.random(None, rng).as_matrix()
    a = rng.normal(size=(n, 3))
    noise = rng.choice([0, 0.01, 0.3]) * rng.normal(size=a.shape)
    a = a + units.origin(3)
    lengths, sides = units.rows((n, 1)), units.unknowns(2)
    weights = rng.uniform(0.1, 1, n)
    weights[rng.integers(n)] *= np.inf if priority else units.block() ** 2
    a, b = sides[0] * lengths * a, sides[1] * lengths * (a @ truth.T + noise)
    return {"a": a, "b": b, "weights": weights}, truth


def _solve(data, **settings):
    def probed(b):
        found = rotations.wahba(data["a"], b, data["weights"], **settings)
        return (found.matrix * PROBE.astype(b.dtype)).sum(), found

    gradient, found = jax.grad(probed, has_aux=True)(data["b"])
    return found.matrix, found.unique, gradient


def _reference(a, b, weights, start):
    """The optimum, its condition number, and its levers."""
    found = optimum(a, b, weights, start)
    if found is None:
        return None
    matrix, levers, back = found
    spread = sum(
        np.linalg.norm(x, 2, (1, 2)) @ np.linalg.norm(y, axis=1)
        for x, y in ((levers, b), (back, a))
    )
    return matrix, spread, levers


def _gradient(matrix, levers):
    m = PROBE @ matrix.T
    return (m - m.T)[[2, 0, 1], [1, 2, 0]] @ levers


def _judge(data, truth, found):
    matrix, unique, gradient = found
    eps = np.finfo(matrix.dtype).eps
    a, b, weights = (data[name].astype(float) for name in ("a", "b", "weights"))
    reference = _reference(a, b, weights, matrix.astype(float))
    if not unique:
        return None if reference is None or eps * reference[1] > 1e-3 else False
    assert reference is not None, "it is far from the optimum"
    best, spread, levers = reference
    error, allowed = abs(matrix - best).max(), 8 * eps * (2 + spread)
    assert error <= allowed, f"it is off by {error}, not {allowed}"
    # Each pair's gradient is judged by that pair's own lever.
    off = np.linalg.norm(gradient - _gradient(best, levers), axis=1)
    size = np.linalg.norm(levers, 2, (1, 2)) + 1e3 * eps / np.linalg.norm(b, axis=1)
    assert (off <= 20 * allowed * size).all(), f"the gradient is off by {off / size}"
    return True


def _draw_robust(rng, units, dtype):
    """Twelve pairs, of which three are wrong. One scale must suit all their errors."""
    truth = Rotation.random(None, rng).as_matrix()
    a = rng.normal(size=(12, 3))
    noise = 0.01 * rng.normal(size=a.shape)
    noise[:3] = rng.normal(size=(3, 3))
    a[3:5] *= np.maximum(units.rows((2, 1)), 1) ** 0.75
    a, size = a + units.origin(3), units.unknowns()
    weights = rng.uniform(0.5, 1, 12) * units.unknowns()
    weights[5] *= units.block()
    data = {"a": size * a, "b": size * (a @ truth.T + noise), "weights": weights}
    return data | {"scale": np.array(0.05 * size)}, truth


def _solve_robust(data):
    def probed(b):
        found = rotations.robust_wahba(**data | {"b": b})
        return (found.x * PROBE.astype(b.dtype)).sum(), found

    gradient, found = jax.grad(probed, has_aux=True)(data["b"])
    return found.x, found.status, gradient


def _judge_robust(data, truth, found):
    matrix, status, gradient = found
    if status != Status.SOLVED:
        assert status in (Status.STALLED, Status.MAX_STEPS), Status(status)
        return False
    eps = np.finfo(matrix.dtype).eps
    a, b, weights, scale = (
        np.asarray(data[name], float) for name in ("a", "b", "weights", "scale")
    )
    best, size = matrix.astype(float), None
    for _ in range(30):  # a restart, by Newton's method on the robust objective
        errors = (b - a @ best.T) / scale
        u = 1 + (errors**2).sum(1)
        best_fit, spread, _ = _reference(a, b, weights / u**2, best)
        if (size := abs(best_fit - best).max()) < max(1e-3 * eps, 1e-13):
            break
        best = best_fit
    allowed = 20 * (eps**0.75 + eps * spread) + 10 * size
    error = abs(matrix - best).max()
    assert error <= allowed, f"a restart moves it by {error}, not {allowed}"

    turned = a @ best.T
    arms = np.array([_cross_matrix(x) for x in turned])
    torques = np.cross(turned, errors)
    first, second = weights / u**2, 4 * weights / u**3
    m = (first * b.T) @ turned
    curvature = m.trace() * np.eye(3) - (m + m.T) / 2 - (second * torques.T) @ torques
    bends = second[:, None, None] * torques[:, :, None] * errors[:, None]
    levers = np.linalg.solve(curvature, first[:, None, None] * arms - bends)
    # The weights move with the errors, which carry the rounding of the long vectors.
    share = 20 * allowed + 100 * eps * np.linalg.norm(b, axis=1).max() / scale
    share += 1e-15 * np.linalg.cond(curvature) + 100 * error * abs(a).max() / scale
    off = abs(gradient - _gradient(best, levers)).max() / abs(levers).max()
    assert off <= share, f"the gradient is off by {off}, not {share}"
    return True


def _wahba(label, n, contract=False, priority=False, **settings):
    return Family(
        name=f"rotations.wahba:{label}",
        draw=functools.partial(_draw, n=n, priority=priority),
        solve=functools.partial(_solve, **settings),
        judge=_judge,
        floor={"float32": 0.999, "float64": 0.999},
        contract=contract,
    )


FAMILIES = [
    _wahba("three pairs", 3, contract=True),
    _wahba("twenty pairs", 20),
    _wahba("a pair first", 4, priority=True),
    _wahba("stereographic", 4, method="stereographic"),
    _wahba("two_point", 2, method="two_point"),
    Family(
        name="rotations.robust_wahba",
        draw=_draw_robust,
        solve=_solve_robust,
        judge=_judge_robust,
        floor={"float32": 0.98, "float64": 0.98},
    ),
]
