"""Regressions on rows that four nodes hold, against the pooled optimum.

The last unknown and each node's last row form the independent block.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize

from jaxopt_suite import Status, distributed
from tests.fuzz.harness import Family

NODES, ROWS, N = 4, 8, 4
RING = distributed.Network.ring(NODES)


def draw(rng, units, dtype, *, lasso=False, years=False):
    """Chooses the optimum, and residuals that make it one."""
    features = rng.normal(size=(NODES, ROWS, N))
    if years:
        features[..., 0], features[..., 1] = (
            1,
            features[..., 1] + 10 ** rng.uniform(0, 3.3),
        )
    features[:, -1], features[..., -1] = 0, 0
    features[:, -1, -1] = 1
    A, best = features.reshape(-1, N), rng.normal(size=N) * (rng.random(N) < 0.8)
    origin = units.origin(N)
    # A lasso's kink is at 0, so the unknowns with another origin go without.
    l1 = lasso * (origin == 0) * rng.uniform(0.01, 0.1, N) * (np.arange(N) < N - 1)
    pull = l1 * np.where(best == 0, rng.uniform(-0.7, 0.7, N), np.sign(best))
    noise = rng.normal(size=len(A)) * rng.choice([0, 0.01, 1])
    noise -= A @ np.linalg.lstsq(A, noise)[0]
    noise += np.linalg.lstsq(A.T, len(A) * pull)[0]
    free, change = (best != 0) | (l1 == 0), rng.normal(size=(NODES, ROWS))
    slope = np.zeros(N)
    slope[free] = np.linalg.lstsq(A[:, free], change.ravel())[0]
    targets = (A @ (best + origin) + noise).reshape(NODES, ROWS)
    # One factor for all rows, as another for each would weigh them differently.
    unit, rows = units.unknowns(N), units.rows() * np.ones(ROWS)
    block = units.block()
    unit[-1] *= block if rng.integers(2) else 1
    l1, rows[-1] = l1 * rows[0] ** 2, rows[-1] * block
    data = {
        "features": features / unit * rows[:, None],
        "targets": targets * rows,
        "change": change * rows,
        "l1": l1 / unit,
    }
    # What a relative error of 1 in the data does to the optimum, and to its slope.
    inverse, gram = np.linalg.pinv(A), np.linalg.inv(A.T @ A)
    condition = abs(inverse) @ abs(A) @ (1 + abs(best + origin))
    condition += abs(gram) @ abs(A.T) @ abs(noise)
    return data, (unit, best, origin, slope, condition, abs(gram) @ abs(A.T @ A).sum(1))


def judge(data, truth, found):
    (unit, best, origin, slope, condition, squared), (x, slopes, status, _) = (
        truth,
        found,
    )
    if status[0] in (Status.MAX_STEPS, Status.STALLED):
        return False
    assert status[0] == Status.SOLVED, Status(status[0]).name
    eps = np.finfo(x.dtype).eps
    errors = abs(x.astype(float) / unit - origin - best) / (
        30 * eps**0.5 + 30 * eps * condition
    )
    assert errors[0].max() <= 1, f"x is off by {errors[0].max():.1e} tolerances"
    assert errors[1].max() <= 1 or status[1] != Status.SOLVED, "a restart moved away"
    error = (
        abs(slopes / unit - slope)
        / (1 + abs(slope).max())
        / (eps**0.5 + 30 * eps * squared)
    )
    assert error.max() <= 1, f"the slope is off by {error.max():.1e} tolerances"
    return True


def twice(solve_fn, data):
    """Solves, differentiates in the targets, and starts anew from the result."""

    def once(x0, _):
        def run(targets):
            found = solve_fn(data, targets, x0)
            return found.x, (found.status, found.steps)

        x, slope, rest = jax.jvp(
            run, (data["targets"],), (data["change"],), has_aux=True
        )
        return x, (x, slope, *rest)

    x, slopes, *rest = jax.lax.scan(once, jnp.zeros_like(data["l1"]), length=2)[1]
    return x, slopes[0], *rest


def on_ring(solver):
    def solve(data, targets, x0):
        loss = distributed.LeastSquares(data["features"], targets)
        return solver(loss, distributed.ElasticNet(data["l1"]), RING, x0)

    return solve


def misfit(x, own):
    return ((own[0] @ x - own[1]) ** 2).mean() / 2


def own_terms(data, targets, x0):
    def prox(z, step, own):
        matrix = jnp.eye(N) / step + own[0].T @ own[0] / ROWS
        return z - jax.scipy.linalg.solve(
            matrix, jax.grad(misfit)(z, own), assume_a="pos"
        )

    own = jax.lax.stop_gradient((data["features"], targets))
    loss = distributed.Proximal(misfit, prox, own)
    return distributed.ds_admm(
        loss, None, RING, jax.lax.stop_gradient(x0), max_steps=1000
    )


def judge_point(data, truth, found):
    """A `Proximal` has no derivative."""
    return judge(data, truth, (found[0], truth[3] * truth[0], *found[2:]))


def icgm(data, targets, x0):
    own = data["features"], targets
    return distributed.icgm(misfit, x0, own, key=jax.random.key(0))


def gradient_descent(data, targets, x0):
    rate = 1 / (data["features"] ** 2).sum(2).mean()
    return distributed.federated_baseline(
        misfit,
        x0,
        (data["features"], targets),
        key=jax.random.key(0),
        method="gradient_descent",
        learning_rate=jax.lax.stop_gradient(rate),
    )


def draw_classes(rng, units, dtype):
    """Labels allow no shift of the origin, and rows have no units."""
    features = rng.normal(size=(NODES, ROWS, N))
    labels = np.sign(features[..., 0] + 2 * rng.normal(size=(NODES, ROWS)))
    A, l2 = (labels[..., None] * features).reshape(-1, N), 0.05

    def derivatives(z):
        wrong = scipy.special.expit(-A @ z) / len(A)
        hessian = A.T * wrong * scipy.special.expit(A @ z) @ A
        return l2 * z - wrong @ A, hessian + l2 * np.eye(N)

    best = scipy.optimize.root(derivatives, np.zeros(N), jac=True, tol=1e-14).x
    unit = units.unknowns(N) * np.r_[np.ones(N - 1), units.block()]
    slope = -np.linalg.solve(derivatives(best)[1], l2 * best)
    # The ridge's weights stand where the targets do, as what is differentiated.
    ridge = l2 / unit**2
    data = {"features": features / unit, "labels": labels, "l1": np.zeros(N)}
    return data | {"targets": ridge, "change": ridge}, (unit, best, 0, slope, 10, 1e3)


def logistic(data, l2, x0):
    loss = distributed.Logistic(data["features"], data["labels"])
    return distributed.ds_admm(loss, distributed.ElasticNet(l2=l2), RING, x0)


def family(name, solve_fn, floor, contract=False, draw=draw, judge=judge, **kind):
    return Family(
        name=f"distributed.{name}",
        draw=functools.partial(draw, **kind),
        solve=functools.partial(twice, solve_fn),
        judge=judge,
        floor=dict(zip(("float32", "float64"), floor, strict=True)),
        contract=contract,
        batch=12,
    )


ADMM, NIDS = on_ring(distributed.ds_admm), on_ring(distributed.decentralized_gradient)
# A step size that the user gives, or a proximal operator of theirs, cannot be rescaled,
# and no method here centres a column of years. Those often run out of steps.
FAMILIES = [
    family("ds_admm: a lasso", ADMM, (0.95, 0.99), True, lasso=True),
    family("ds_admm: years", ADMM, (0.2, 0.2), years=True),
    family("ds_admm: logistic", logistic, (0.95, 0.99), draw=draw_classes),
    family("ds_admm: own terms", own_terms, (0.4, 0.4), judge=judge_point),
    family("decentralized_gradient: a lasso", NIDS, (0.95, 0.99), lasso=True),
    family("icgm: least squares", icgm, (0.95, 0.99), True),
    family("icgm: years", icgm, (0.2, 0.2), years=True),
    family("federated_baseline: least squares", gradient_descent, (0.4, 0.4)),
]
