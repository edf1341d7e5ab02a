"""`solve_nlp` on LPs and QPs with high prices, big-M rows and rays."""

import jax
import numpy as np
import pytest

from jaxopt_suite import Status, control

N = 6


@jax.jit
def solve(P, q, G, h, lb, dq):
    def point(q):
        found = control.solve_nlp(
            lambda x: x @ P @ x / 2 + q @ x, 0 * q, ineq_fn=lambda x: G @ x - h, lb=lb
        )
        return found.x, found

    return jax.jvp(point, (q,), (dq,), has_aux=True)[1:]


def run(rng, P, q, G, h, lb):
    """Solves in random units, and returns the status, x, and its derivative in q."""
    u, r = 2.0 ** rng.integers(-7, 8, (2, N))
    data = P * u * u[:, None], q * u, r[:, None] * G * u, r * h, lb / u, u
    dx, found = solve(*(x.astype(np.float32) for x in data))
    return found.status, u * found.x, u * dx


def vertex(rng, kind):
    """An LP whose solution has three active rows and three active bounds."""
    G, x = rng.integers(-4, 5, (N, N)) * 1.0, rng.integers(-5, 6, N) * 1.0
    y, z = rng.integers(1, 6, (2, N)) * [np.arange(N) % 2, np.arange(N) < 3] * 1.0
    if kind == "price":
        z[0] = 1e6
    else:
        G[:2], x[[3, 5]] = 0, 0
        G[0, [4, 5]] = G[1, [2, 3]] = 1, -1e6
    lb = np.where(z > 0, x, -np.inf)
    return np.zeros((N, N)), z - y @ G, G, G @ x + 3 * (y == 0), lb


@pytest.mark.parametrize("kind", ["price", "big-M"])
def test_a_solved_point_keeps_each_row_and_a_vertex_does_not_move(kind):
    solved = 0
    for rng in map(np.random.default_rng, range(200)):
        _, _, G, h, _ = problem = vertex(rng, kind)
        status, x, dx = run(rng, *problem)
        if status == Status.SOLVED:
            solved += 1
            assert (G @ x - h <= 1e-2 + 1e-3 * abs(G) @ abs(x)).all()
            if np.linalg.cond(G[1::2, 3:] / abs(G[1::2]).max(1)[:, None]) < 100:
                assert not (abs(dx) > 1e-3).any()
    assert solved >= 170


def test_a_ray_along_which_the_hessian_is_zero_is_never_solved():
    statuses = []
    for rng in map(np.random.default_rng, range(200)):
        root, G = rng.integers(-3, 4, (3, N)), rng.integers(-4, 5, (N, N))
        ray, q = np.append(rng.integers(-2, 3, N - 1), 1), rng.integers(-30, 31, N)
        root[:, -1] -= root @ ray
        q[-1] -= q @ ray + 1
        G[G @ ray > 0] *= -1
        problem = root.T @ root, q, G, rng.integers(1, 20, N), np.full(N, -np.inf)
        statuses.append(run(rng, *problem)[0])
    assert Status.SOLVED not in statuses
    assert statuses.count(Status.UNBOUNDED) >= 150
