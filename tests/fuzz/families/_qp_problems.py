"""Random QPs that are built from their answer, in NumPy alone.

A problem is drawn in plain units, with all constraints as `lower <= C x <= upper`: the
equalities, the inequalities, and then the bounds on x.
"""

import dataclasses

import numpy as np

from jaxopt_suite import Status


@dataclasses.dataclass
class Planted:
    P: np.ndarray
    q: np.ndarray
    C: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    penalty: np.ndarray
    x: np.ndarray
    y: np.ndarray
    basis: np.ndarray  # a mask of independent active rows that determine x
    status: Status = Status.SOLVED
    unique: bool = True
    gain: float = 1.0  # the size of the last two unknowns over that of their gradient
    smooth: bool = True  # whether x is differentiable in all the bounds


def _plant(rng, shape, rank, *, density=1.0, condition=10.0, zeros=False, open_=False):
    """A problem with strict complementarity, and enough active rows to determine x."""
    n, equalities, inequalities = shape
    stored = equalities + inequalities
    while True:
        C = rng.normal(size=(stored, n)) * (rng.random((stored, n)) < density)
        C = np.vstack([C, np.eye(n)])
        root = rng.normal(size=(rank, n)) * (rng.random((rank, n)) < density)
        if density < 1:
            root[np.arange(rank), rng.permutation(n)[:rank]] = 1
        elif rank:
            root = np.linalg.qr(root.T)[0].T
            root *= np.geomspace(1, condition**-0.5, rank)[:, None]
        used = rng.integers(equalities + 1)
        C[used:equalities] = 0
        count = max(rng.integers(n - rank, n + 1) - used, 0)
        chosen = equalities + rng.permutation(inequalities + n)[:count]
        active = np.zeros(len(C), bool)
        active[:used] = active[chosen] = True
        spread = np.linalg.svd(np.vstack([root, C[active]]), compute_uv=False)
        rows = np.linalg.svd(C[active], compute_uv=False)
        if min(spread[n - 1] * condition**0.5, rows.min(initial=1) * 3) > 0.03:
            break
    x = rng.normal(size=n) * (rng.random(n) < 0.5 if zeros else 1)
    side = rng.choice([-1, 1], len(C))
    y = active * side * rng.uniform(0.2, 2, len(C))
    slack = rng.uniform(0.2, 2, (2, len(C)))
    slack[rng.random(slack.shape) < (0.8 if open_ else 0.4)] = np.inf
    slack[0, y < 0] = slack[1, y > 0] = slack[:, :equalities] = 0
    P, hard = root.T @ root, np.full(len(C), np.inf)
    lower, upper = C @ x - slack[0], C @ x + slack[1]
    return Planted(P, -P @ x - C.T @ y, C, lower, upper, hard, x, y, active)


def _any(rng, shape, **options):
    rank = rng.choice([0, shape[0], rng.integers(shape[0])])
    return _plant(rng, shape, rank, density=rng.choice([1, 0.4]), **options)


def _idle_inequalities(p, shape):
    rows = shape[1] + np.arange(shape[2])
    return rows[~p.basis[rows]]


def definite(rng, shape):
    return _plant(rng, shape, shape[0], condition=10 ** rng.uniform(0, 4))


def singular(rng, shape):
    return _plant(rng, shape, rng.integers(1, shape[0]))


def linear(rng, shape):
    return _plant(rng, shape, 0)


def sparse(rng, shape):
    """Many unknowns are 0, so that some rows have no terms at all."""
    return _plant(rng, shape, rng.integers(shape[0] + 1), density=0.3, zeros=True)


def degenerate(rng, shape):
    """Idle rows touch the solution, repeat an active row, or oppose one."""
    p = _any(rng, shape, zeros=rng.random() < 0.5)
    for i in _idle_inequalities(p, shape)[:3]:
        if p.basis.any() and rng.random() < 0.6:
            p.C[i] = (
                rng.choice([-2, -1, 1, 2]) * p.C[rng.choice(np.flatnonzero(p.basis))]
            )
        p.lower[i], p.upper[i] = -np.inf, p.C[i] @ p.x
    return dataclasses.replace(p, smooth=False)


def redundant(rng, shape):
    """The last equality follows from the others, up to its rounding."""
    n, equalities, inequalities = shape
    p, at = _any(rng, (n, equalities - 1, inequalities)), equalities - 1
    row = rng.normal(size=at) @ p.C[:at]
    added = {"C": row, "lower": row @ p.x, "upper": row @ p.x}
    added |= {"penalty": np.inf, "y": 0, "basis": False}
    changes = {k: np.insert(getattr(p, k), at, v, 0) for k, v in added.items()}
    return dataclasses.replace(p, **changes, smooth=False)


def priced(rng, shape):
    """A slack with a price of 1e4 to 1e8 could relax the rows, but stays at 0."""
    n, equalities, inequalities = shape
    p = _any(rng, (n - 1, equalities, inequalities))
    price, column = 10 ** rng.uniform(4, 8), np.zeros(len(p.C))
    column[equalities : equalities + inequalities] = -1
    return Planted(
        np.pad(p.P, (0, 1)),
        np.append(p.q, price),
        np.block([[p.C, column[:, None]], [np.zeros(n - 1), 1]]),
        np.append(p.lower, 0),
        np.append(p.upper, np.inf),
        np.append(p.penalty, np.inf),
        np.append(p.x, 0),
        np.append(p.y, -price - column @ p.y),
        np.append(p.basis, True),
    )


def noisy(rng, shape):
    """What should be 0 in the rows is rounding noise, as in cos(pi / 2)."""
    p, stored = (
        _plant(rng, shape, rng.integers(shape[0] + 1), density=0.4),
        sum(shape[1:]),
    )
    noise = 1e-17 * rng.normal(size=p.C.shape) * (rng.random(p.C.shape) < 0.3)
    p.C[:stored] += (noise * p.C.any(1, keepdims=True))[:stored]
    return p


def big_m(rng, shape):
    """One unknown is a switch: it is tiny, and its coefficients are huge."""
    p = _any(rng, shape)
    j, stored = rng.integers(shape[0]), shape[1] + shape[2]
    if len(idle := _idle_inequalities(p, shape)):
        p.C[idle[0], j] = -(10 ** rng.uniform(4, 7)) * np.sign(p.x[j])
        row = p.C[idle[0]]
        slack = abs(row) @ abs(p.x) / 1e3
        p.lower[idle[0]], p.upper[idle[0]] = -np.inf, max(row @ p.x, 0) + slack
    loose = np.isinf(p.upper) & (np.arange(len(p.C)) >= stored)
    p.upper[loose] = 10 ** rng.uniform(4, 12)
    return p


def soft(rng, shape):
    """Rows have prices. Some are paid, and the others exceed their multipliers."""
    p = _any(rng, shape)
    priced = rng.random(len(p.C)) < 0.6
    p.penalty[priced] = 2.5 * 10 ** rng.uniform(0, 4, priced.sum())
    for i in _idle_inequalities(p, shape)[:2]:
        p.penalty[i] = p.y[i] = rng.uniform(0.2, 2)
        p.lower[i], p.upper[i] = -np.inf, p.C[i] @ p.x - rng.uniform(0.2, 2)
    p.q = -p.P @ p.x - p.C.T @ p.y
    return p


def flat(rng, shape):
    """A whole face is optimal, and it may be unbounded."""
    p = _plant(rng, shape, rng.integers(shape[0]), open_=rng.random() < 0.5)
    p.y *= rng.random(len(p.y)) < 0.5
    return dataclasses.replace(
        p, q=-p.P @ p.x - p.C.T @ p.y, unique=False, smooth=False
    )


def _conflict(rng, shape, p):
    """The last inequality contradicts a combination of up to three others."""
    last = shape[1] + shape[2] - 1
    others = np.flatnonzero(np.isfinite(p.upper) & (np.arange(len(p.C)) != last))
    mixed = rng.permutation(others)[: rng.integers(1, 4)]
    weights = rng.uniform(0.5, 2, len(mixed))
    p.C[last], p.lower[last] = -weights @ p.C[mixed], -np.inf
    p.upper[last] = -weights @ p.upper[mixed] - rng.uniform(0.2, 2)
    return dataclasses.replace(p, status=Status.INFEASIBLE)


def infeasible(rng, shape):
    return _conflict(rng, shape, _any(rng, shape))


def unbounded(rng, shape):
    """P and every row let x move along a ray, with a slope from 1e-3 to 1."""
    p, n = _any(rng, shape), shape[0]
    ray = rng.normal(size=n) * (np.arange(n) < rng.integers(1, n + 1))
    ray /= np.linalg.norm(ray)
    across = np.eye(n) - np.outer(ray, ray)
    if np.count_nonzero(ray) == 1:
        across[0] = 0
    values, vectors = np.linalg.eigh(p.P)
    root = np.sqrt(values * (values > 1e-9))[:, None] * vectors.T @ across
    root *= abs(root) > 1e-9
    p.P = root.T @ root
    parallel = (p.lower == p.upper) | (rng.random(len(p.C)) < 0.3)
    parallel[-n:] = False
    moved = parallel[:, None] * (p.C @ across - p.C)
    p.C, p.lower, p.upper = p.C + moved, p.lower + moved @ p.x, p.upper + moved @ p.x
    p.C *= abs(p.C) > 1e-9
    rates = np.where(parallel, 0, p.C @ ray)
    p.upper[rates > 0], p.lower[rates < 0] = np.inf, -np.inf
    p.q = across @ p.q - 10 ** rng.uniform(-3, 0) * ray
    return dataclasses.replace(p, y=ray, status=Status.UNBOUNDED)


def infeasible_with_a_ray(rng, shape):
    p, rows = unbounded(rng, shape), slice(shape[1] + shape[2] - 2, shape[1] + shape[2])
    row = rng.normal(size=shape[0])
    row -= (row @ p.y) * p.y
    row *= abs(row) > 1e-9
    p.C[rows], p.lower[rows], p.upper[rows] = [row, -row], -np.inf, [0, -1]
    return dataclasses.replace(p, status=Status.INFEASIBLE)


def nonconvex(rng, shape):
    """One eigenvalue is from -1e-4 to -1."""
    p = _plant(rng, shape, shape[0])
    values, vectors = np.linalg.eigh(p.P)
    values[0] = -(10 ** rng.uniform(-4, 0))
    P = vectors * values @ vectors.T
    return dataclasses.replace(p, P=P, status=Status.NON_CONVEX)


KINDS = (
    *(definite, singular, linear, sparse, degenerate, redundant, priced, noisy, big_m),
    *(soft, flat, infeasible, unbounded, infeasible_with_a_ray, nonconvex),
)


def _beside(a, b):
    both = np.zeros(np.add(a.shape, b.shape))
    both[: len(a), : a.shape[1]], both[len(a) :, a.shape[1] :] = a, b
    return both


def with_block(rng, p, size):
    """Appends two unknowns and one inequality, whose x, objective or both are large."""
    block = _any(rng, (2, 0, 1))
    length, force = ((size, size), (size, 1), (1, size))[rng.integers(3)]
    n, m = len(p.x), len(p.C)
    order = np.r_[: m - n, m, m - n : m, m + 1, m + 2]

    def rows(name, factor):
        return np.append(getattr(p, name), factor * getattr(block, name))[order]

    return dataclasses.replace(
        p,
        P=_beside(p.P, force / length * block.P),
        q=np.append(p.q, force * block.q),
        C=_beside(p.C, block.C)[order],
        lower=rows("lower", length),
        upper=rows("upper", length),
        penalty=rows("penalty", 1),
        x=np.append(p.x, length * block.x),
        y=rows("y", force) if len(p.y) == m else np.append(p.y, [0, 0]),
        basis=rows("basis", True),
        gain=length / force,
    )


def shifted(p, origin):
    moved = p.C @ origin
    changes = {"lower": p.lower + moved, "upper": p.upper + moved}
    return dataclasses.replace(p, x=p.x + origin, q=p.q - p.P @ origin, **changes)
