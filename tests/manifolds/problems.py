"""Objectives, a user's own manifolds, and oracles in NumPy and CVXPY."""

import jax
import numpy as np
import optax

from jaxopt_suite import manifolds


class Sphere(manifolds.Manifold):
    """Its points are any pytrees."""

    def project(self, x, v):
        return optax.tree.add_scale(v, -self.inner(x, x, v), x)

    def retract(self, x, v):
        moved = optax.tree.add(x, v)
        return jax.tree.map(lambda leaf: leaf / optax.tree.norm(moved), moved)

    def random_point(self, key):
        return self.retract(0, jax.random.normal(key, 4))

    def violation(self, x):
        return abs(self.inner(x, x, x) - 1)


def quadratic(x, matrix):
    return (x * (matrix @ x)).sum()


def weighted_distance(x, target, weights):
    return (weights * (x - target) ** 2).sum()


def nearest_by_qp(z, rows, lower, upper, weights=1.0):
    import cvxpy as cp

    x = cp.Variable(z.shape, nonneg=True)
    errors = cp.multiply(np.sqrt(weights) * np.ones(z.shape), x - z)
    sums = [cp.sum(x, axis=1) == rows, cp.sum(x, axis=0) >= lower]
    problem = cp.Problem(
        cp.Minimize(cp.sum_squares(errors)), [*sums, cp.sum(x, axis=0) <= upper]
    )
    tolerances = dict.fromkeys(("tol_gap_abs", "tol_gap_rel", "tol_feas"), 1e-12)
    problem.solve("CLARABEL", **tolerances)
    return x.value


def planted_matrix(rng, m, eigenvalues):
    basis = np.linalg.qr(rng.normal(size=(m, len(eigenvalues))))[0]
    return basis * eigenvalues @ basis.T
