"""Two-class data for the logistic regressions."""

import jax
import numpy as np
import sklearn.datasets
from jax import Array


def signed_rows(path: str | None = None, *, standardize: bool = False) -> np.ndarray:
    """Returns features times labels of +-1: a LIBSVM file's, or breast cancer data.

    The breast cancer data is always standardized.
    """
    if path:
        sparse, labels, *_ = sklearn.datasets.load_svmlight_file(path)
        features = sparse.toarray()
    else:
        data = sklearn.datasets.load_breast_cancer(return_X_y=True)
        features, labels = map(np.asarray, data)
    if standardize or not path:
        spread = features.std(0)
        features = (features - features.mean(0)) / np.where(spread > 0, spread, 1)
    if len(np.unique(labels)) != 2:
        raise SystemExit(f"{path} must have two classes, got {len(np.unique(labels))}.")
    return features * np.where(labels == labels.max(), 1, -1)[:, None]


def losses(x: Array, rows: Array) -> Array:
    return jax.nn.softplus(-(rows @ x))


def mean_loss(x: Array, rows: Array) -> Array:
    return losses(x, rows).mean()


def ridge(x: Array, rows: Array) -> Array:
    return x @ x / (2 * len(rows))


def ridge_loss(x: Array, rows: Array) -> Array:
    return mean_loss(x, rows) + ridge(x, rows)


def hessian_factors(x: Array, rows: Array) -> tuple[Array, Array]:
    chances = jax.nn.sigmoid(rows @ x)
    return rows, chances * (1 - chances) / len(rows)
