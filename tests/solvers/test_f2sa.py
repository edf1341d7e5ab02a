from fractions import Fraction

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxopt_suite import Status, solvers
from jaxopt_suite.solvers._f2sa import stencil

RNG = np.random.default_rng(0)
ROWS, TARGETS, X = (
    RNG.normal(size=(2, 12, 3)),
    RNG.normal(size=(2, 12)),
    RNG.normal(size=3),
)


def f(x, y, rows, targets):
    return ((rows[0] @ y - targets[0]) ** 2).mean() / 2 + x @ y + x @ x / 10


def g(x, y, rows, targets):
    return ((rows[1] @ y - targets[1]) ** 2).mean() / 2 + jnp.exp(x) @ y**2 / 2


def minibatch(key, rows, targets):
    chosen = jax.random.randint(key, (4,), 0, 12)
    return rows[:, chosen], targets[:, chosen]


def exact():
    """The inner solution and the hypergradient, by the implicit function theorem."""
    hessian = ROWS[1].T @ ROWS[1] / 12 + np.diag(np.exp(X))
    y = np.linalg.solve(hessian, TARGETS[1] @ ROWS[1] / 12)
    slope = (ROWS[0] @ y - TARGETS[0]) @ ROWS[0] / 12 + X
    return y, y + X / 5 - np.exp(X) * y * np.linalg.solve(hessian, slope)


def test_stencils():
    assert stencil(1, False)[:2] == ((0, 1), (-1, 1))
    assert stencil(4, False)[:2] == (
        (-2, -1, 1, 2),
        tuple(Fraction(n, 12) for n in (1, -8, 8, -1)),
    )
    for order in range(1, 12):
        for one_sided in (False, True):
            nodes, slope, value = stencil(order, one_sided)
            assert len(nodes) == order + (one_sided or order % 2)
            for power in range(order + 1):
                assert sum(w * j**power for j, w in zip(nodes, slope, strict=True)) == (
                    power == 1
                )
            for power in range(order):
                assert sum(w * j**power for j, w in zip(nodes, value, strict=True)) == (
                    power == 0
                )


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(
    ("order", "settings"),
    [(1, {}), (2, {}), (3, {"recenter": True}), (4, {}), (2, {"one_sided": True})],
)
def test_the_bias_has_the_order_of_the_stencil(order, settings):
    def error(nu):
        method = solvers.F2SA(
            f, g, inner_optimizer=0.2, inner_steps=600, order=order, nu=nu, **settings
        )
        state, info = method.step(method.init(X, np.zeros(3)), args=(ROWS, TARGETS))
        np.testing.assert_allclose(method.inner_solution(state), exact()[0], atol=1e-2)
        assert np.linalg.norm(state.x - X) == pytest.approx(0.1)
        return np.linalg.norm(info.hypergradient - exact()[1])

    assert np.log2(error(0.02) / error(0.01)) == pytest.approx(order, abs=0.25)


def test_shared_batches_cancel_noise():
    def spread(shared):
        method = solvers.F2SA(
            f,
            g,
            inner_optimizer=0.05,
            nu=1e-3,
            sample_fn=minibatch,
            shared_batches=shared,
        )

        def estimate(key):
            state = method.init(X, exact()[0])
            return method.step(state, args=(ROWS, TARGETS), key=key)[1].hypergradient

        keys = jax.random.split(jax.random.key(0), 100)
        return np.std(jax.jit(jax.vmap(estimate))(keys), 0).sum()

    assert spread(True) < spread(False) / 3


def test_a_run_goes_on_from_a_solution_or_a_saved_state(tmp_path, capfd):
    settings = {
        "inner_optimizer": optax.sgd(0.05, momentum=0.5),
        "outer_optimizer": optax.adam(0.1),
        "sample_fn": minibatch,
    }
    data = {"args": (ROWS, TARGETS), "key": jax.random.key(0)}

    def solve(init):
        return solvers.solve_bilevel(
            f,
            g,
            X,
            0 * X,
            num_steps=3,
            init=init,
            history=True,
            progress=True,
            **settings,
            **data,
        )

    half = solve(None)
    whole = solve(half).check()
    jax.effects_barrier()
    assert "3/3" in capfd.readouterr().err
    assert np.isfinite(whole.history).all()
    method = solvers.F2SA(f, g, **settings)
    eqx.tree_serialise_leaves(tmp_path / "state", half.state)
    state = eqx.tree_deserialise_leaves(tmp_path / "state", method.init(X, 0 * X))
    for _ in range(3):
        state, _ = method.step(state, **data)
    assert state.count == 6
    chex.assert_trees_all_close(state, whole.state, atol=1e-4)


def test_a_whole_equinox_model_and_a_line_search_inside():
    points = np.linspace(-1, 1, 8, dtype=np.float32)[:, None]

    def misfit(model, slope):
        return ((jax.vmap(model)(points) - slope * points) ** 2).mean()

    found = solvers.solve_bilevel(
        lambda x, model: misfit(model, 2.0),
        lambda x, model: misfit(model, x["slope"]),
        {"slope": 0.0},
        eqx.nn.MLP(1, 1, 1, 0, key=jax.random.key(0)),
        inner_optimizer=optax.chain(
            optax.sgd(1.0), optax.scale_by_backtracking_linesearch(10)
        ),
        outer_optimizer=1.0,
        normalize=False,
        num_steps=20,
    ).check()
    np.testing.assert_allclose([found.x["slope"], found.y(points[-1])[0]], 2, atol=1e-2)


def test_a_diverging_inner_problem_gives_a_status_and_a_finite_point():
    def solve(rate, nu):
        return solvers.solve_bilevel(
            f,
            g,
            X,
            0 * X,
            args=(ROWS, TARGETS),
            inner_optimizer=rate,
            nu=nu,
            num_steps=50,
        )

    # Fine; too large a rate; a negative node that is not convex; a bad setting.
    found = jax.vmap(solve)(
        np.array([0.01, 1.5, 0.1, 0.1]), np.array([0.1, 0.1, 5, -1])
    )
    diverged = Status.UNBOUNDED
    expected = [Status.FINISHED, diverged, diverged, Status.INVALID_INPUT]
    assert found.status.tolist() == expected
    chex.assert_tree_all_finite((found.x, found.y, found.value))


def test_a_derivative_is_refused():
    def through_arguments(x0):
        return solvers.solve_bilevel(
            f, g, x0, 0 * X, args=(ROWS, TARGETS), inner_optimizer=0.1
        ).value

    def through_a_closure(rows):
        closed = (lambda x, y, fn=fn: fn(x, y, rows, TARGETS) for fn in (f, g))
        return solvers.solve_bilevel(*closed, X, 0 * X, inner_optimizer=0.1).x.sum()

    for fn, point in (through_arguments, X), (through_a_closure, ROWS):
        with pytest.raises(TypeError, match="no derivative"):
            jax.eval_shape(jax.grad(fn), point)
