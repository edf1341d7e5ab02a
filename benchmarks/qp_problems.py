"""The QP benchmarks' problems, and tests of accuracy in NumPy alone."""

import pathlib
from typing import Any

import numpy as np
import scipy.io
import scipy.linalg
import scipy.sparse

Problem = dict[str, Any]


def dense_batch(
    count: int = 256, n: int = 50, equalities: int = 10, inequalities: int = 40
) -> Problem:
    """Feasible QPs with a definite P, with the batch as the first axis."""
    rng = np.random.default_rng(0)
    shapes = (n, n), (n,), (equalities, n), (inequalities, n), (n,)
    M, q, A, G, x = (rng.standard_normal((count, *shape)) for shape in shapes)
    slack = rng.uniform(size=(count, inequalities))
    A, G, x = A / np.sqrt(n), G / np.sqrt(n), x[..., None]
    P = M @ M.mT / n + 0.1 * np.eye(n)
    h, b = (G @ x)[..., 0] + slack, (A @ x)[..., 0]
    return {"P": P, "q": q, "G": G, "h": h, "A": A, "b": b}


def batch_errors(problem: Problem, x: Any, y: Any, z: Any) -> np.ndarray:
    """For each problem the worst of the primal, dual and complementarity residuals."""
    x, y, z = (np.asarray(v)[..., None] for v in (x, y, z))
    P, G, A = (np.asarray(problem[name]) for name in "PGA")
    q, h, b = (np.asarray(problem[name])[..., None] for name in "qhb")

    def worst(values: np.ndarray) -> np.ndarray:
        return abs(values).max((1, 2), initial=0)

    slack = h - G @ x
    paired = np.minimum(
        worst(np.minimum(z, slack)), worst(z * slack) / np.maximum(1, worst(z))
    )
    dual = worst(P @ x + q + A.mT @ y + G.mT @ z)
    return np.max([worst(A @ x - b), worst(np.minimum(slack, 0)), dual, paired], 0)


def read_maros_meszaros(path: pathlib.Path) -> Problem:
    """Returns the arguments of `solve_qp`, with all constraints as rows of G."""
    if path.suffix == ".mat":
        file = scipy.io.loadmat(path)
        P, G = (scipy.sparse.csc_matrix(file[name], dtype=float) for name in "PA")
    else:
        file = np.load(path)

        def matrix(name: str, rows: int) -> Any:
            parts = (file[f"{name}_{part}"] for part in ("data", "indices", "indptr"))
            return scipy.sparse.csc_matrix(tuple(parts), shape=(rows, int(file["n"])))

        P, G = matrix("P", int(file["n"])), matrix("A", int(file["m"]))
    q, lower, upper = (file[name].ravel().astype(float) for name in "qlu")
    lower, upper = (
        np.where(abs(x) > 9e19, np.copysign(np.inf, x), x) for x in (lower, upper)
    )
    return {"P": P, "q": q, "G": G, "h": upper, "h_lower": lower}


def by_kind(problem: Problem) -> Problem:
    """Sorts the rows of G into bounds, equalities and others."""
    P, q, G, upper, lower = (problem[k] for k in ("P", "q", "G", "h", "h_lower"))
    rows, (lb, ub) = G.tocsr(), np.outer([-np.inf, np.inf], np.ones_like(q))
    single = np.diff(rows.indptr) == 1
    entries = rows[single]
    ends = np.sort([lower[single] / entries.data, upper[single] / entries.data], 0)
    np.maximum.at(lb, entries.indices, ends[0])
    np.minimum.at(ub, entries.indices, ends[1])
    equal, others = ~single & (upper == lower), ~single & (upper != lower)
    return {
        "P": P,
        "q": q,
        "A": rows[equal].tocsc(),
        "b": upper[equal],
        "G": rows[others].tocsc(),
        "h_lower": lower[others],
        "h": upper[others],
        "lb": lb,
        "ub": ub,
    }


def as_rows(problem: Problem) -> Problem:
    """Undoes `by_kind`, in the order of the multipliers y, z and z_box."""
    p, identity = problem, scipy.sparse.eye_array(len(problem["q"]))
    return {
        "P": p["P"],
        "q": p["q"],
        "G": scipy.sparse.vstack([p["A"], p["G"], identity], "csr"),
        "h": np.concatenate([p["b"], p["h"], p["ub"]]),
        "h_lower": np.concatenate([p["b"], p["h_lower"], p["lb"]]),
    }


def disguised(problem: Problem, rng: np.random.Generator) -> Problem:
    """Rescales variables and rows by up to ten either way, and moves q by about 5%."""
    P, q, G, upper, lower = (problem[k] for k in ("P", "q", "G", "h", "h_lower"))
    d, e = (10 ** rng.uniform(-1, 1, len(x)) for x in (q, upper))
    D, E = scipy.sparse.diags(d), scipy.sparse.diags(e)
    q = d * q * (1 + 0.05 * rng.normal(size=len(q)))
    P, G = (D @ P @ D).tocsc(), (E @ G @ D).tocsc()
    return {"P": P, "q": q, "G": G, "h": e * upper, "h_lower": e * lower}


def residuals(problem: Problem, x: Any, z: Any) -> np.ndarray:
    """The primal and dual residuals and the gap, for `h_lower <= G x <= h`."""
    P, q, G, upper, lower = (problem[k] for k in ("P", "q", "G", "h", "h_lower"))
    x, z = np.asarray(x), np.asarray(z)
    bound = np.where(z > 0, upper, lower)
    z, bound = (np.where(np.isfinite(bound), v, 0) for v in (z, bound))
    rows = G @ x
    primal = np.maximum(rows - upper, lower - rows).max(initial=0)
    wide = x.astype(np.longdouble)  # as the gap's terms may be 1e16 times the tolerance
    gap = abs(wide @ (P @ wide) + q @ wide + bound @ z.astype(wide.dtype))
    return np.array([primal, abs(P @ x + q + G.T @ z).max(), gap], float)


def portfolio(assets: int, factors: int, per_asset: int = 5) -> Problem:
    """A long-only portfolio under a sparse factor model; x ends with the exposures."""
    rng = np.random.default_rng(0)
    loadings = scipy.sparse.random_array(
        (factors, assets),
        density=per_asset / factors,
        rng=rng,
        data_sampler=rng.standard_normal,
    )
    variances = rng.uniform(size=assets) * np.sqrt(factors)
    eye = scipy.sparse.eye_array
    rows = [
        [loadings, -eye(factors)],
        [np.ones((1, assets)), None],
        [eye(assets), None],
    ]
    fixed = np.append(np.zeros(factors), 1)
    return {
        "P": scipy.sparse.csc_matrix(
            scipy.sparse.diags_array(2 * np.append(variances, np.ones(factors)))
        ),
        "q": np.append(-rng.standard_normal(assets), np.zeros(factors)),
        "G": scipy.sparse.csc_matrix(scipy.sparse.block_array(rows)),
        "h": np.append(fixed, np.ones(assets)),
        "h_lower": np.append(fixed, np.zeros(assets)),
    }


def _sparse_problem(diagonal: Any, q: Any, **given: Any) -> Problem:
    """Completes a problem with a diagonal P to the form of `by_kind`."""
    n, none = len(q), np.zeros(0)
    p: Problem = {
        "A": scipy.sparse.csc_matrix((0, n)),
        "G": scipy.sparse.csc_matrix((0, n)),
    }
    p |= {"b": none, "h": none, "lb": np.full(n, -np.inf), "ub": np.full(n, np.inf)}
    p |= {"P": scipy.sparse.diags_array(diagonal), "q": q} | given
    p |= {name: scipy.sparse.csc_matrix(p[name]) for name in "PAG"}
    p["P"].eliminate_zeros()
    return {"h_lower": np.full(len(p["h"]), -np.inf)} | p


def svm(features: Any, labels: np.ndarray) -> Problem:
    """A soft-margin support vector machine; x is the weights and then the slacks."""
    m, n = features.shape
    slack = np.repeat([0.0, 1], [n, m])
    signed = scipy.sparse.diags_array(labels) @ features
    G = -scipy.sparse.hstack([signed, scipy.sparse.eye_array(m)])
    lb = np.where(slack, 0, -np.inf)
    return _sparse_problem(1 - slack, slack, G=G, h=-np.ones(m), lb=lb)


def lasso(features: int, samples: int, per_sample: int = 5) -> Problem:
    """Sparse regression; x is the weights, the residuals, and bounds on the weights."""
    rng, eye = np.random.default_rng(0), scipy.sparse.eye_array
    X = scipy.sparse.random_array(
        (samples, features),
        density=per_sample / features,
        rng=rng,
        data_sampler=rng.standard_normal,
    )
    weights = rng.standard_normal(features) * (rng.random(features) < 0.5)
    y = X @ weights + rng.standard_normal(samples)
    counts, one = [features, samples, features], eye(features)
    rows = [[X, -eye(samples), None], [one, None, -one], [-one, None, -one]]
    stacked: Any = scipy.sparse.block_array(rows, format="csr")
    q = np.repeat([0, 0, abs(X.T @ y).max() / 5], counts)
    given = {"A": stacked[:samples], "b": y, "G": stacked[samples:]}
    return _sparse_problem(
        np.repeat([0.0, 2, 0], counts), q, h=np.zeros(2 * features), **given
    )


def quadcopter() -> tuple[np.ndarray, np.ndarray]:
    """Linear dynamics near hover, in steps of 0.1 s.

    The 12 states are position, angles and their rates; the inputs are four thrusts.
    """
    rates = np.zeros((16, 16))
    rates[:6, 6:12] = np.eye(6)
    rates[6, 4], rates[7, 3] = 9.81, -9.81
    rates[8:12, 12:] = [[1, 1, 1, 1], [0, -8, 0, 8], [-8, 0, 8, 0], [1, -1, 1, -1]]
    step = scipy.linalg.expm(0.1 * rates)[:12]
    step[abs(step) < 1e-12] = 0
    return step[:, :12], step[:, 12:]


def mpc(horizon: int, state: np.ndarray) -> Problem:
    """Brings the quadcopter to the origin; x is each step's input and next state.

    The first 12 entries of b are the dynamics' matrix times the present state.
    """
    (A, B), eye = quadcopter(), scipy.sparse.eye_array
    own, before = np.hstack([-B, np.eye(12)]), np.hstack([0 * B, -A])
    rows = scipy.sparse.kron(eye(horizon), own, "csr")
    rows += scipy.sparse.kron(eye(horizon, k=-1), before, "csr")
    rows.eliminate_zeros()
    costs = np.tile(np.repeat([0.1, 10, 1, 5, 1], [4, 3, 3, 3, 3]), horizon)
    limits = np.tile(np.repeat([1, np.inf, 0.5, np.inf], [4, 3, 2, 7]), horizon)
    b = np.pad(A @ state, (0, 12 * horizon - 12))
    return _sparse_problem(costs, 0 * costs, A=rows, b=b, lb=-limits, ub=limits)


def banded(n: int) -> Problem:
    """Tracks a noisy wave with limits on its value, its slope and its local means."""
    wave = 2 * np.sin(np.arange(n) / 20) + np.random.default_rng(0).standard_normal(n)
    bands: Any = scipy.sparse.diags_array
    slopes = bands([-1.0, 1], offsets=[0, 1], shape=(n - 1, n))
    means = bands([0.2] * 5, offsets=range(5), shape=(n - 4, n))
    h, one = np.repeat([0.3, 1.2], [n - 1, n - 4]), np.ones(n)
    G = scipy.sparse.vstack([slopes, means])
    return _sparse_problem(one, -wave, G=G, h=h, h_lower=-h, lb=-1.5 * one)


def random_sparse(n: int, per_row: int = 8) -> Problem:
    """A well-conditioned problem whose factor is nearly dense."""
    rng = np.random.default_rng(0)
    root, G = (
        scipy.sparse.random_array(
            (n, n), density=per_row / n, rng=rng, data_sampler=rng.standard_normal
        )
        for _ in range(2)
    )
    P = root.T @ root / per_row + scipy.sparse.eye_array(n)
    return _sparse_problem(
        np.ones(n), rng.standard_normal(n), P=P, G=G, h=3 * rng.random(n)
    )
