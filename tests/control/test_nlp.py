"""Nearly all the problems here are data of one compiled function."""

import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize

from jaxopt_suite import Status, control, qp

pytestmark = pytest.mark.usefixtures("x64")


def quadratic(x, row):
    """`a x0^2 + b x1^2 + c x0 + d x1 + e`."""
    return row[:2] @ x**2 + row[2:4] @ x + row[4]


@jax.jit
def compiled(x0, rows, lb, ub, wall):
    def fn(row):
        def call(p):
            x = jnp.append(p["a"], p["b"])
            return quadratic(x, row) + jnp.where(x[0] > wall, jnp.nan, 0)

        return call

    f, eq, ineq = map(fn, rows)
    start = {"a": x0[0], "b": x0[1:]}
    return control.solve_nlp(
        f,
        start,
        eq_fn=eq,
        ineq_fn=lambda p: {"row": ineq(p)},
        lb={"a": lb, "b": None},
        ub=ub,
    )


def solve(x0, f, eq=(0,) * 5, ineq=(0,) * 5, lb=-np.inf, ub=np.inf, wall=np.inf):
    data = x0, [f, eq, ineq], lb, ub, wall
    found = jax.device_get(compiled(*(np.array(x, float) for x in data)))
    return found, np.append(found.x["a"], found.x["b"])


@pytest.mark.parametrize("seed", range(10))
def test_a_random_problem_ends_at_a_minimum_with_its_multipliers(seed):
    rng = np.random.default_rng(seed)
    f, eq, ineq = rows = rng.normal(size=(3, 5))
    inside = rng.uniform(-1, 1, 2)
    eq[4] -= quadratic(inside, eq)
    ineq[4] -= quadratic(inside, ineq) + 0.3
    found, x = solve(inside + rng.normal(size=2) / 5, f, eq, ineq, lb=-2, ub=2)
    if found.status == Status.UNBOUNDED:
        assert x[1] < -1e6
        return
    assert found.status == Status.SOLVED
    slopes = 2 * rows[:, :2] * x + rows[:, 2:4]
    box = np.append(found.z_box["a"], found.z_box["b"])
    np.testing.assert_allclose(np.r_[1, found.y, found.z] @ slopes + box, 0, atol=1e-6)
    polished = scipy.optimize.minimize(
        quadratic,
        x + 1e-4,
        f,
        method="SLSQP",
        bounds=[(-2, 2), (None, 2)],
        constraints=[
            {"type": "eq", "fun": lambda x: quadratic(x, eq)},
            {"type": "ineq", "fun": lambda x: -quadratic(x, ineq)},
        ],
        tol=1e-12,
    )
    np.testing.assert_allclose(x, polished.x, atol=1e-4)


def test_an_infeasible_linearization_does_not_stop_it():
    found, x = solve([0, 0], (0, 0, 1, 1, 0), eq=(1, 1, 0, 0, -2))
    assert found.status == Status.SOLVED
    np.testing.assert_allclose(x, -1)


def test_powells_example_of_the_maratos_effect_takes_few_steps():
    found, x = solve([np.cos(0.3), np.sin(0.3)], (2, 2, -1, 0, -2), eq=(1, 1, 0, 0, -1))
    assert found.status == Status.SOLVED
    assert found.steps <= 7
    np.testing.assert_allclose(x, [1, 0], atol=1e-7)


@pytest.mark.parametrize("units", [1e-6, 1, 1e6])
def test_the_units_of_a_row_decide_nothing(units):
    rows = {"eq": units * np.array([1, 1, 0, 0, -2]), "ineq": (0, 0, -1, 0, -9)}
    found, x = solve([3, 1], (0, 0, 1, 1, 0), **rows)
    assert found.status == Status.SOLVED
    np.testing.assert_allclose(x, -1, 1e-6)


@pytest.mark.parametrize("price", [1e4, 1e9, 1e14])
@pytest.mark.parametrize("wall", [{"lb": 0}, {"ineq": (0, 0, -1, 0, 0)}])
def test_a_large_cost_on_a_held_variable_hides_no_other(price, wall):
    found, x = solve([1, 0], (0, 1, price, -0.6, 0), **wall)
    assert found.status == Status.SOLVED
    np.testing.assert_allclose(x, [0, 0.3], atol=1e-7)


def test_a_conflict_gives_the_least_violating_point():
    # The unit disc and the line x0 = 3: the total violation is least at (1, 0).
    rows = {"eq": (0, 0, 1, 0, -3), "ineq": (1, 1, 0, 0, -1)}
    found, x = solve([-2, 2], (1, 1, 0, 1, 0), **rows)
    assert found.status == Status.INFEASIBLE
    np.testing.assert_allclose(x, [1, 0], atol=1e-3)
    np.testing.assert_allclose(found.violation.eq + found.violation.ineq, 2, 1e-6)


def test_a_row_that_is_never_met_gives_its_minimum():
    found, x = solve([1, 2], (0, 0, 1, 0, 0), ineq=(1, 1, 0, 0, 1))
    assert found.status == Status.INFEASIBLE
    np.testing.assert_allclose(x, 0, atol=1e-3)


def test_a_problem_without_an_objective_finds_a_feasible_point():
    found, x = solve([3, 1], (0,) * 5, eq=(1, 1, 0, 0, -2))
    assert found.status == Status.SOLVED
    assert x @ x == pytest.approx(2)


@pytest.mark.parametrize(
    ("changes", "status"),
    [
        ({"wall": -1}, Status.NON_FINITE),
        ({"wall": 1}, Status.NON_FINITE),
        ({"lb": np.nan}, Status.NON_FINITE),
        ({"lb": 1, "ub": 0}, Status.INFEASIBLE),
        ({}, Status.UNBOUNDED),
        ({"wall": 1, "ub": 1}, Status.SOLVED),
    ],
)
def test_bad_problems_get_a_status_and_a_finite_point(changes, status):
    found, x = solve([0, 0], (0, 1, -1, 0, 0), **changes)
    assert found.status == status
    assert np.isfinite(x).all()


def test_a_bound_of_another_structure_is_refused():
    with pytest.raises(ValueError, match=r"lb must .* structure"):
        control.solve_nlp(lambda p: p["a"] ** 2, {"a": 1.0}, lb={"b": 0.0})


@pytest.mark.parametrize(
    ("cold_too", "status"), [(False, Status.SOLVED), (True, Status.STALLED)]
)
def test_a_qp_that_gains_nothing_in_its_budget_is_not_repeated(
    monkeypatch, cold_too, status
):
    solve_qp = qp.solve_qp

    def fails_when_warm(*, init, max_steps, **problem):
        found = solve_qp(**problem)
        fails = (init.y != 0).any() | cold_too
        return dataclasses.replace(
            found,
            x=jnp.where(fails, init.x, found.x),
            y=jnp.where(fails, init.y, found.y),
            steps=jnp.where(fails, max_steps, found.steps),
        )

    monkeypatch.setattr(qp, "solve_qp", fails_when_warm)
    start = jnp.array([-2.0, -0.5])
    found = control.solve_nlp(
        lambda x: x.sum(), start, eq_fn=lambda x: x @ x - 2, max_qp_steps=50
    )
    assert found.status == status
    assert found.steps < 20
    np.testing.assert_allclose(found.x, start if cold_too else -1, atol=1e-6)


@pytest.mark.parametrize("target", [2e5, 3e9, 1e15])
def test_a_distant_minimum_is_not_called_unbounded(target):
    found, x = solve([0, 0], (1, 1, -2 * target, 0, 0), lb=0, ub=5 * target)
    assert found.status == Status.SOLVED
    np.testing.assert_allclose(x, [target, 0], 1e-8, 1e-8)


@pytest.mark.parametrize("wall", [{"ub": 1e18}, {"ineq": (0, 0, 1, 0, -1e18)}])
def test_a_distant_wall_ends_a_ray(wall):
    found, x = solve([0, 0], (0, 1, -1, 0, 0), **wall)
    assert found.status == Status.SOLVED
    assert x[0] == pytest.approx(1e18)


def test_a_start_on_a_saddle_leaves_it():
    found, x = solve([0, 0], (1, -1, 0, 0, 0), ineq=(1, 1, 0, 0, -4))
    assert found.status == Status.SOLVED
    np.testing.assert_allclose(abs(x), [0, 2], atol=1e-7)


def test_negative_curvature_that_the_constraints_block_is_no_saddle():
    found, x = solve([0, 0], (-1, 1, 1, 0, 0), lb=0)
    assert found.status == Status.SOLVED
    np.testing.assert_array_equal(x, 0)


@pytest.mark.parametrize("start", [[0, 0], [1, 2]])
def test_an_empty_ball_is_infeasible_where_the_objective_is_least_too(start):
    found, x = solve(start, (1, 1, 0, 0, 0), ineq=(1, 1, 0, 0, 1))
    assert found.status == Status.INFEASIBLE
    np.testing.assert_allclose(x, 0, atol=1e-3)


@pytest.mark.parametrize("row", [(-1, -1, 0, 0, 1), (1, -1, 0, 0, 1)])
def test_a_maximum_or_a_saddle_of_the_violation_is_no_conflict(row):
    found, x = solve([0, 0], (2, 1, 0, 0, 0), ineq=row)
    assert found.status == Status.SOLVED
    np.testing.assert_allclose(abs(x), [0, 1], atol=1e-7)


@pytest.mark.parametrize("offset", [1e-20, 1e-40, 1e-100])
def test_a_broken_row_whose_gradient_all_but_vanishes_is_infeasible(offset):
    start, f, eq = [offset, -offset], (1, 1, 1, -2, 0), (0, 0, 1, 1, 0)
    found, x = solve(start, f, eq, ineq=(1, 1, 0, 0, 0.1), lb=0)
    assert found.status == Status.INFEASIBLE
    np.testing.assert_allclose(x, 0, atol=1e-3)


@pytest.mark.parametrize("offset", [1e-10, 1e-20, 1e-40, 1e-100])
def test_a_start_next_to_a_maximum_of_the_violation_leaves_it(offset):
    start, f, eq = [offset, -0.7 * offset], (1, 1, 1, -2, 0), (0, 0, 1, 1, 0)
    found, x = solve(start, f, eq, ineq=(-1, -1, 0, 0, 4))
    assert found.status == Status.SOLVED
    np.testing.assert_allclose(abs(x), 2**0.5, 1e-7)


def test_a_concave_cost_along_stiff_active_rows_does_not_creep_in_float32():
    """The lightest thin vessel of a volume is a sphere, here with a short cylinder."""

    def cost(x):
        radius, shell, length, head = x
        return 1e5 * radius * (length * shell + 2 * radius * head)

    def lack(x, volume):
        return volume - np.pi * x[0] ** 2 * (x[2] + 4 / 3 * x[0])

    lb, ub = np.array([[0.05, 3e-3, 0.1, 3e-3], [1.5, 0.3, 20, 0.3]])
    rng = np.random.default_rng(0)
    with jax.enable_x64(False):
        run = jax.jit(
            lambda x0, volume: control.solve_nlp(
                cost, x0, ineq_fn=lambda x: lack(x, volume), lb=lb, ub=ub
            )
        )
        for radius in rng.uniform(0.4, 1, 10):
            best = np.r_[radius, lb[1:]]
            found = run(rng.uniform(lb, ub), -lack(best, 0))
            np.testing.assert_allclose(found.check().x, best, 1e-3)


def test_an_unfiltered_model_may_be_the_start_and_a_bound():
    model = eqx.nn.MLP(1, 1, 1, 0, key=jax.random.key(0))
    ub = eqx.tree_at(lambda m: m.layers[0].bias, model, jnp.array([0.5]))
    ub = eqx.tree_at(lambda m: m.layers[0].weight, ub, jnp.inf)

    def loss(model):
        t = jnp.array([[-1.0], [1.0]])
        return ((jax.vmap(model)(t) - (2 * t + 1)) ** 2).sum()

    found = control.solve_nlp(loss, model, ub=ub).check()
    np.testing.assert_allclose(found.x(jnp.ones(1)), 2.5, 1e-4)
    np.testing.assert_allclose(found.z_box.layers[0].bias, 2, 1e-3)
    again = eqx.filter_eval_shape(control.solve_nlp, loss, model, ub=ub, init=found)
    assert again.x.activation is model.activation
