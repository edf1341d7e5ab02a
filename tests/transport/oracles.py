"""Answers that share no code with the package."""

import warnings

import numpy as np
from scipy import sparse
from scipy.optimize import linear_sum_assignment
from scipy.sparse.csgraph import maximum_bipartite_matching

with warnings.catch_warnings(action="ignore"):  # invalid escapes in its docstrings
    import ot


def half_squares(shape, spacing=None):
    """Returns half the squared distances between all cells."""
    cells = np.argwhere(np.ones(shape)) * (
        1 / max(shape) if spacing is None else spacing
    )
    return ((cells[:, None] - cells) ** 2).sum(-1) / 2


def normalized(x):
    x = np.asarray(x, float).ravel()
    return x / x.sum()


def objective(candidate, densities, weights):
    costs = half_squares(candidate.shape)
    found = [ot.emd2(normalized(x), normalized(candidate), costs) for x in densities]
    return normalized(weights) @ found


def least_objective(densities, weights):
    columns = np.stack([normalized(x) for x in densities], 1)
    best = ot.lp.barycenter(
        columns, half_squares(densities.shape[1:]), normalized(weights)
    )
    return objective(
        np.maximum(best, 0).reshape(densities.shape[1:]), densities, weights
    )


def bottleneck(table):
    lengths = np.unique(table)
    low, high = 0, len(lengths) - 1
    while low < high:
        middle = (low + high) // 2
        matched = maximum_bipartite_matching(sparse.csr_array(table <= lengths[middle]))
        low, high = (low, middle) if matched.min() >= 0 else (middle + 1, high)
    return lengths[low]


def matching_cost(table, p):
    """Returns W_p between uniform masses."""
    unit = bottleneck(table)
    if p == np.inf or unit == 0:
        return unit
    costs = np.minimum(table / unit, (2 * len(table)) ** (1 / p)) ** p
    return unit * costs[linear_sum_assignment(costs)].mean() ** (1 / p)


def dense(plan, n, m):
    found = np.zeros((n, m))
    np.add.at(found, (np.asarray(plan.rows), np.asarray(plan.columns)), plan.mass)
    return found


def plan_cost(plan, table, p):
    lengths = table[plan > 0]
    if p == np.inf:
        return lengths.max()
    return lengths.max() * (plan[plan > 0] @ (lengths / lengths.max()) ** p) ** (1 / p)
