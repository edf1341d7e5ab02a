"""Families of QPs, as dicts of `solve_qp`'s arguments with one problem a leading entry.

Portfolio, SVM, lasso and Huber follow the benchmark of "OSQP: An Operator Splitting
Solver for Quadratic Programs", with denser data to suit small sizes. `size` multiplies
all dimensions.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.random import Generator
from scipy.linalg import block_diag
from sklearn import datasets

Problem = dict[str, Any]


def _sparse(rng: Generator, rows: int, columns: int) -> np.ndarray:
    return rng.normal(size=(rows, columns)) * (rng.random((rows, columns)) < 0.5)


def random(rng: Generator, size: int) -> Problem:
    """20 variables, 4 equalities and 16 inequalities."""
    n = 20 * size
    root, A, G = (rng.normal(size=(k * size, n)) / n**0.5 for k in (20, 4, 16))
    x = rng.normal(size=n)
    return {
        "P": root.T @ root + 0.1 * np.eye(n),
        "q": rng.normal(size=n),
        "A": A,
        "b": A @ x,
        "G": G,
        "h": G @ x + rng.random(len(G)),
    }


def portfolio(rng: Generator, size: int) -> Problem:
    """20 assets with 2 risk factors, long only."""
    n, k = 20 * size, 2 * size
    risks = np.r_[rng.random(n) * k**0.5, np.ones(k)]
    return {
        "P": 2 * np.diag(risks),
        "q": np.r_[-rng.normal(size=n), np.zeros(k)],
        "A": np.block([[_sparse(rng, k, n), -np.eye(k)], [np.ones(n), np.zeros(k)]]),
        "b": np.r_[np.zeros(k), 1],
        "lb": np.r_[np.zeros(n), np.full(k, -np.inf)],
    }


def _svm(points: np.ndarray, labels: np.ndarray) -> Problem:
    m, n = points.shape
    return {
        "P": block_diag(2 * np.eye(n), np.zeros((m, m))),
        "q": np.r_[np.zeros(n), np.ones(m)],
        "G": np.hstack([-labels[:, None] * points, -np.eye(m)]),
        "h": -np.ones(m),
        "lb": np.r_[np.full(n, -np.inf), np.zeros(m)],
    }


def svm(rng: Generator, size: int) -> Problem:
    """The hinge loss on 20 points with 4 features."""
    m, n = 20 * size, 4 * size
    labels = np.resize([1.0, -1.0], m)
    return _svm(labels[:, None] / n + rng.normal(size=(m, n)) / n**0.5, labels)


def _lasso(rng: Generator, points: np.ndarray, targets: np.ndarray) -> Problem:
    """Over the weights and their magnitudes."""
    n, eye = points.shape[1], np.eye(points.shape[1])
    price = rng.uniform(0.1, 0.6) * abs(points.T @ targets).max()
    return {
        "P": block_diag(2 * points.T @ points, np.zeros((n, n))),
        "q": np.r_[-2 * points.T @ targets, np.full(n, price)],
        "G": np.block([[eye, -eye], [-eye, -eye]]),
        "h": np.zeros(2 * n),
    }


def lasso(rng: Generator, size: int) -> Problem:
    """12 features, half of them idle, and 36 points."""
    m, n = 36 * size, 12 * size
    points = _sparse(rng, m, n)
    weights = _sparse(rng, 1, n)[0] / n**0.5
    return _lasso(rng, points, points @ weights + rng.normal(size=m))


def huber(rng: Generator, size: int) -> Problem:
    """Robust regression on 10 points with 2 features, with 5% outliers."""
    m, n = 10 * size, 2 * size
    points, eye = rng.normal(size=(m, n)), np.eye(m)
    noise = np.where(rng.random(m) < 0.95, rng.normal(size=m) / 2, 10 * rng.random(m))
    return {
        "P": np.diag(np.r_[np.zeros(n), np.full(m, 2.0), np.zeros(2 * m)]),
        "q": np.r_[np.zeros(n + m), np.full(2 * m, 2.0)],
        "A": np.hstack([points, -eye, -eye, eye]),
        "b": points @ rng.normal(size=n) / n**0.5 + noise,
        "lb": np.r_[np.full(n + m, -np.inf), np.zeros(2 * m)],
    }


@functools.cache
def _standardized(load_fn: Callable) -> tuple[np.ndarray, np.ndarray]:
    points, targets = load_fn(return_X_y=True)
    return (points - points.mean(0)) / points.std(0), targets


def breast_cancer_svm(rng: Generator, size: int) -> Problem:
    """20 random patients of the Wisconsin breast cancer data, with all 30 features."""
    points, targets = _standardized(datasets.load_breast_cancer)
    chosen = rng.choice(len(points), 20 * size, replace=False)
    return _svm(points[chosen], 2.0 * targets[chosen] - 1)


def diabetes_lasso(rng: Generator, size: int) -> Problem:
    """40 random patients of the diabetes data, with all 10 features."""
    points, targets = _standardized(datasets.load_diabetes)
    chosen = rng.choice(len(points), 40 * size, replace=False)
    return _lasso(rng, points[chosen], (targets[chosen] - targets.mean()) / 100)


FAMILIES = {
    fn.__name__: fn
    for fn in (random, portfolio, svm, lasso, huber, breast_cancer_svm, diabetes_lasso)
}


def sample(name: str, count: int, *, seed: int, size: int = 1) -> Problem:
    """Draws `count` independent problems of a family."""
    rng = np.random.default_rng(seed)
    drawn = [FAMILIES[name](rng, size) for _ in range(count)]
    return {key: np.stack([x[key] for x in drawn]) for key in drawn[0]}
