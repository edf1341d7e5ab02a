"""The QP benchmarks' problems, and tests of accuracy in NumPy alone."""

import pathlib
from typing import Any

import numpy as np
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
    file = np.load(path)

    def matrix(name: str, rows: int) -> Any:
        parts = (file[f"{name}_{part}"] for part in ("data", "indices", "indptr"))
        return scipy.sparse.csc_matrix(tuple(parts), shape=(rows, int(file["n"])))

    P, G = matrix("P", int(file["n"])), matrix("A", int(file["m"]))
    return {"P": P, "q": file["q"], "G": G, "h": file["u"], "h_lower": file["l"]}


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
    gap = abs(x @ (P @ x) + q @ x + bound @ z)
    return np.array([primal, abs(P @ x + q + G.T @ z).max(), gap])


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
