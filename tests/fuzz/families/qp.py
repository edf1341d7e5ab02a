"""`solve_qp` on each backend: its status, its point, and that point's derivative."""

import functools
import itertools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.sparse import BCOO

from jaxopt_suite import Status, qp
from tests.fuzz.families import _qp_problems
from tests.fuzz.harness import Family

# A result may be off by this many times the first-order effect of rounding the data.
ROUNDINGS = 16
GAVE_UP = Status.MAX_STEPS, Status.STALLED


def draw(shape, rng, units, dtype):
    kind = _qp_problems.KINDS[rng.integers(len(_qp_problems.KINDS))]
    p = _qp_problems.with_block(rng, kind(rng, shape), units.block())
    p = _qp_problems.shifted(p, units.origin(len(p.x)))
    n, ends = len(p.x), [shape[1], len(p.C) - len(p.x)]
    d = units.unknowns(n)
    e = np.append(units.rows(ends[1]), 1 / d)
    if kind in (_qp_problems.degenerate, _qp_problems.infeasible_with_a_ray):
        # Opposed rows that are rounded apart form a wedge, with another solution.
        d, e = 2 ** np.log2(d).round(), 2 ** np.log2(e).round()
    weights = rng.normal(size=n)
    A, G, _ = np.split(e[:, None] * p.C * d, ends)
    (_, h_lower, lb), (b, h, ub) = (
        np.split(e * p.lower, ends),
        np.split(e * p.upper, ends),
    )
    penalty = dict(
        zip(("eq", "ineq", "box"), np.split(p.penalty / e, ends), strict=True)
    )
    data = {"P": d[:, None] * p.P * d, "q": d * p.q, "A": A, "G": G, "penalty": penalty}
    data |= {"b": b, "h": h, "h_lower": h_lower, "lb": lb, "ub": ub}
    return (data, d * weights), (kind.__name__, p, d, e, weights)


def _solve_sparse(*, P, **arguments):
    with mock.patch("jaxopt_suite.qp._forms._DENSE_VARIABLES", 0):
        return qp.solve_qp(BCOO.fromdense(P, nse=P.size), **arguments)


def solve(problem, *, restart=False, solver=qp.solve_qp, **settings):
    data, weights = problem

    def run(init, _=None):
        def loss(data):
            found = solver(**data, init=init, **settings)
            return jnp.vdot(found.x, weights, precision="highest"), found

        slopes, found = jax.grad(loss, has_aux=True)(data)
        bounds = (
            slopes["b"],
            slopes["h"] + slopes["h_lower"],
            slopes["lb"] + slopes["ub"],
        )
        return found, (found.status, found.x, slopes["q"], jnp.concatenate(bounds))

    if not restart:
        return jax.tree.map(lambda x: x[None], run(None)[1])
    cold = jax.tree.map(jnp.zeros_like, jax.eval_shape(run, None)[0])
    return jax.lax.scan(run, cold, length=2)[1]


def _judge_certificate(p, status, x, eps):
    """Returns None where rounding the data may have changed the status."""
    if p.status == Status.UNBOUNDED:
        terms = abs(p.y) @ (abs(p.q) + abs(p.P) @ abs(p.x))
        if -p.q @ p.y < ROUNDINGS * eps * terms:
            return True if status == p.status else None
    if status in GAVE_UP:
        return False
    assert status == p.status, f"{Status(status).name} for {p.status.name}"
    if status == Status.UNBOUNDED:
        excess = p.C @ x - np.clip(p.C @ x, p.lower, p.upper)
        assert (abs(excess) <= 1e-5 * abs(p.C) @ (abs(x) + 1)).all(), "x is infeasible"
    return True


def _judge_face(p, x, eps):
    size = np.maximum(abs(x), abs(p.x))
    excess = p.C @ x - np.clip(p.C @ x, p.lower, p.upper)
    assert (abs(excess) <= ROUNDINGS * eps * abs(p.C) @ size).all(), "x is infeasible"
    for part in np.s_[:-2], np.s_[-2:]:  # the block has an objective of its own
        move, P = (x - p.x)[part], p.P[part, part]
        rise = move @ (P @ move / 2 - (p.C.T @ p.y)[part])
        allowed = eps * (abs(p.y) @ abs(p.C))[part] @ size[part]
        allowed += eps * abs(move) @ (abs(P) @ abs(p.x[part]) + abs(p.q[part]))
        allowed += ROUNDINGS * eps**2 * size[part] @ abs(P) @ size[part]
        assert rise <= ROUNDINGS * allowed, f"the objective is {rise} too high"
    return True


def _kkt(p, basis):
    active = p.C[basis]
    return np.block([[p.P, active.T], [active, np.zeros((len(active),) * 2)]])


def _effect(kkt, solution, rhs, eps):
    """A bound on what rounding a linear system does to its solution."""
    terms = abs(kkt) @ abs(solution) + abs(rhs)
    return ROUNDINGS * eps * abs(np.linalg.inv(kkt)) @ terms


def _effect_on_point(p, basis, eps):
    rhs = np.append(abs(p.q) + abs(p.C.T) @ abs(p.y), p.C[basis] @ p.x)
    return _effect(_kkt(p, basis), np.append(p.x, p.y[basis]), rhs, eps) + eps


def _other_bases(p):
    """The optimal bases with one more row that touches, or with one exchanged."""
    rows = np.arange(len(p.C))
    touching = ~p.basis & (abs(p.upper - p.C @ p.x) < 1e-9)
    for new, old in itertools.product(rows[touching], [None, *rows[p.basis]]):
        basis = (p.basis | (rows == new)) & (rows != old)
        y = np.linalg.lstsq(p.C[basis].T, p.C.T @ p.y)[0]
        signs = np.where(rows == new, 1, np.sign(p.y) * (p.lower < p.upper))[basis]
        spread = np.linalg.svd(p.C[basis], compute_uv=False)
        same_span = np.allclose(p.C[basis].T @ y, p.C.T @ p.y)
        regular = len(spread) == basis.sum() and spread[-1] > 1e-6
        if same_span and regular and (signs * y >= -1e-9 * abs(y).max()).all():
            yield basis


def _judge_one(truth, found):
    _, p, d, e, weights = truth
    status, x, in_q, in_bounds = found
    # In float64 the default tolerance, not the rounding, limits the promise.
    eps, x = max(np.finfo(x.dtype).eps, 1e-11), d * x
    if p.status != Status.SOLVED:
        return _judge_certificate(p, status, x, eps)
    if status in GAVE_UP:
        return False
    assert status == Status.SOLVED, f"{Status(status).name} for SOLVED"
    if not p.unique:
        return _judge_face(p, x, eps)

    n, allowed = len(x), _effect_on_point(p, p.basis, eps)
    if not p.smooth:  # which rows determine x is then up to the rounding
        allowed[: n - 2] = 10 * allowed[: n - 2].max()
        for basis in _other_bases(p) if (abs(x - p.x) > allowed[:n]).any() else ():
            allowed[:n] = np.maximum(allowed[:n], _effect_on_point(p, basis, eps)[:n])
    excess = (abs(x - p.x) / allowed[:n]).max()
    assert excess <= 1, f"x is off by {excess:.3g} times what rounding allows"

    rows = p.C @ p.x
    margins = np.minimum(abs(rows - p.lower), abs(p.upper - rows))
    blurred = (margins < abs(p.C) @ allowed[:n])[~p.basis].any()
    if not p.smooth or blurred or (abs(p.y[p.basis]) < allowed[n:]).any():
        return True
    kkt, rhs = _kkt(p, p.basis), np.append(weights, np.zeros(p.basis.sum()))
    adjoint = np.linalg.inv(kkt) @ rhs
    slopes = np.append(d * -in_q, (e * in_bounds)[p.basis])
    if np.isnan(slopes).any():
        return False
    # An entry that should be 0 may have the rounding of those beside it.
    typical = np.ones_like(adjoint)
    typical[n - 2 : n] = p.gain
    allowed = 30 * _effect(kkt, abs(adjoint) + typical, rhs, eps)
    excess = (abs(slopes - adjoint) / allowed).max()
    assert excess <= 1, f"the derivative is off by {excess:.3g} times that"
    assert not in_bounds[~p.basis].any(), "an idle bound has a derivative"
    return True


def judge(problem, truth, found):
    try:
        verdicts = [_judge_one(truth, run) for run in zip(*found, strict=True)]
    except AssertionError as error:
        raise AssertionError(f"{truth[0]}: {error}") from None
    return verdicts[0] and verdicts[-1]  # a restart that gives up is a failure too


def family(label, shape, floors, *, contract=False, **settings):
    return Family(
        name=f"qp.solve_qp:{label}",
        draw=functools.partial(draw, shape),
        solve=functools.partial(solve, restart=contract, **settings),
        judge=judge,
        floor=dict(zip(("float32", "float64"), floors, strict=True)),
        contract=contract,
        batch=240,
    )


SMALL, MEDIUM = (6, 2, 7), (24, 5, 40)
KERNEL, PURE = (0.995, 0.995), (0.95, 0.99)
FAMILIES = [
    family("kernel", SMALL, KERNEL, contract=True),
    family("kernel, tiny", (2, 1, 3), KERNEL),
    family("kernel, medium", MEDIUM, KERNEL),
    family("kernel, interior point", SMALL, KERNEL, method="interior_point"),
    family("kernel, admm", SMALL, (0.9, 0.9), method="admm"),
    family("jax", SMALL, PURE, contract=True, backend="jax"),
    family("jax, tiny", (2, 1, 3), PURE, backend="jax"),
    family("jax, medium", MEDIUM, PURE, backend="jax"),
    family(
        "jax, admm", SMALL, (0.8, 0.9), backend="jax", method="admm", max_steps=2000
    ),
    family("sparse", SMALL, KERNEL, solver=_solve_sparse),
    family("sparse, medium", MEDIUM, KERNEL, solver=_solve_sparse),
    family(
        "matrix-free",
        SMALL,
        (0.8, 0.9),
        solver=_solve_sparse,
        backend="jax",
        max_steps=2000,
    ),
]
