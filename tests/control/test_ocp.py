"""A pendulum with every kind of constraint, and a cart before a wall, in float32."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize

from jaxopt_suite import Status, control

T = 8


def swing(x, u, t, limits, xp=jnp):
    speed = x[1] + 0.3 * (u[0] - xp.sin(x[0]))
    return xp.stack([x[0] + 0.3 * speed, speed]) * limits["gain"]


def effort(x, u, t, limits):
    """The first input is at its bound in any case, so its price changes nothing."""
    shortfall = (t == 0) * (0.8 - u[0])
    return (1 + t / 4) * u[0] ** 2 + 0.1 * x[1] ** 2 + limits["price"] * shortfall


FUNCTIONS = {
    "dynamics_fn": swing,
    "cost_fn": effort,
    "terminal_cost_fn": lambda x, _: x[1] ** 2,
    "ineq_fn": lambda x, u, t, _: u[0] * x[1] - 0.45,
    "state_ineq_fn": lambda x, t, limits: x[1] - limits["speed"],
    "terminal_ineq_fn": lambda x, _: 0.3 - x[1],
    "terminal_eq_fn": lambda x, limits: x[0] - limits["goal"],
}
LIMITS = {"gain": 1.0, "speed": 0.55, "goal": 1.1, "price": 0.0}


def uncompiled(x0, limits, init):
    return control.solve_ocp(
        x0=x0, inputs=jnp.zeros((T, 1)), ub=0.8, args=(limits,), init=init, **FUNCTIONS
    )


compiled = jax.jit(uncompiled)


def blank(fn, *args):
    return jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), jax.eval_shape(fn, *args))


@pytest.fixture(scope="module")
def solve():
    zeros = blank(uncompiled, np.zeros(2, np.float32), LIMITS, None)

    def call(x0=(0, 0), init=zeros, **changes):
        return jax.device_get(compiled(np.float32(x0), LIMITS | changes, init))

    return call


def single_shooting(u):
    """The cost, the inequalities and the equality."""
    x, cost, rows = np.zeros(2), 0, []
    for t in range(T):
        cost += effort(x, u[t:], t, LIMITS)
        rows.append(FUNCTIONS["ineq_fn"](x, u[t:], t, None))
        x = swing(x, u[t:], t, LIMITS, np)
        rows.append(x[1] - LIMITS["speed"])
    return cost + x[1] ** 2, -np.r_[rows, 0.3 - x[1], u - 0.8], x[0] - LIMITS["goal"]


def test_it_agrees_with_single_shooting_by_slsqp(solve):
    expected = scipy.optimize.minimize(
        lambda u: single_shooting(u)[0],
        np.zeros(T),
        method="SLSQP",
        constraints=[
            {"type": "ineq", "fun": lambda u: single_shooting(u)[1]},
            {"type": "eq", "fun": lambda u: single_shooting(u)[2]},
        ],
        tol=1e-12,
    )
    found = solve().check()
    assert expected.success
    np.testing.assert_allclose(found.x.inputs[:, 0], expected.x, atol=3e-3)
    assert found.value == pytest.approx(expected.fun, 1e-3)
    for name in ("state_ineq", "terminal_ineq", "box"):
        assert getattr(found.multipliers, name).max() > 0.01, name
    step = solve(goal=1.101).value - solve(goal=1.099).value
    assert step / 0.002 == pytest.approx(-found.multipliers.terminal_eq[0], 0.05)


def test_a_warm_start_takes_no_step_and_a_shift_moves_every_stage(solve):
    found = solve()
    assert solve(init=found).check().steps <= 1
    moved = jax.device_get(control.shift_plan(found))
    pairs = [
        *zip(moved.x, found.x, strict=True),
        (moved.multipliers.box, found.multipliers.box),
    ]
    for after, before in pairs:
        np.testing.assert_array_equal(after, np.r_[before[1:], before[-1:]])
    solve(found.x.states[1], moved).check()


@pytest.mark.parametrize("price", [1e3, 1e4, 1e5])
def test_a_large_cost_on_an_input_at_its_bound_hides_no_other(solve, price):
    found = solve(price=price).check()
    np.testing.assert_allclose(found.x.inputs, solve().x.inputs, atol=3e-3)


def test_a_function_that_lacks_an_argument_is_named():
    with pytest.raises(TypeError, match=r"dynamics_fn must take \(x, u, t, \*args\)"):
        control.solve_ocp(lambda x, u: x + u, effort, np.zeros(1), np.zeros((T, 1)))


def test_the_first_state_may_break_the_state_constraints(solve):
    solve((0, 0.7)).check()


def test_a_goal_out_of_reach_gives_the_nearest_plan(solve):
    found = solve(goal=3.0)
    assert found.status == Status.INFEASIBLE
    assert found.x.inputs.max() <= np.float32(0.8)
    assert not found.violation.dynamics.any()
    assert found.x.states[-1, 0] > 1.1
    assert found.violation.terminal_eq[0] == pytest.approx(3 - found.x.states[-1, 0])


def test_dynamics_that_return_nan_are_reported(solve):
    found = solve(gain=np.nan)
    assert (found.status, found.steps) == (Status.NON_FINITE, 0)
    assert np.isfinite(found.x.inputs).all()


def cart(x, u, t):
    return x + 0.25 * jnp.append(x[1], u)


def guard(x, wanted, previous):
    return control.safety_filter(
        cart,
        x,
        wanted,
        horizon=T,
        state_ineq_fn=lambda x, t: x[0] - 1,
        terminal_eq_fn=lambda x: x[1],
        lb=-1,
        ub=1,
        previous=previous,
    )


guarded = jax.jit(guard)


@pytest.fixture(scope="module")
def drive():
    zeros = blank(guard, np.zeros(2, np.float32), np.zeros(1, np.float32), None)

    def call(x, inputs):
        x, last = np.float32(x), zeros
        for wanted in np.float32(inputs)[:, None]:
            last = jax.device_get(guarded(x, wanted, last))
            yield x, wanted, last
            x = x + np.float32(0.25) * np.append(x[1], last.x)

    return call


def stopping_point(x, u):
    position, speed = x[0] + 0.25 * x[1], x[1] + 0.25 * u
    return position + 0.25 * np.maximum(speed - 0.25 * np.arange(T), 0).sum()


def test_the_filter_changes_only_unsafe_inputs_and_no_more_than_it_must(drive):
    changes = []
    for x, wanted, found in drive([-0.4, 0], np.full(20, 0.7)):
        assert x[0] <= 1.001
        assert found.violation < 1e-3
        if stopping_point(x, wanted[0]) < 0.999:
            assert found.x == wanted
            assert found.status == Status.SOLVED
        else:
            assert stopping_point(x, found.x[0]) == pytest.approx(1, abs=2e-3)
        changes.append(found.modified)
    assert 3 < sum(changes) < 18


def test_a_controller_that_fails_leaves_the_last_safe_plan_in_charge(drive):
    *_, (x, _, found) = drive([-0.4, 0], [1] * 4 + [np.nan] * T)
    assert found.status == Status.NON_FINITE
    assert found.violation < 1e-3
    assert x[0] <= 1.001
    assert abs(x[1]) < 1e-3


def test_a_crash_that_cannot_be_avoided_is_reported_and_softened(drive):
    ((x, _, found),) = drive([0.8, 1.0], [1])
    assert found.status == Status.INFEASIBLE
    assert found.x[0] == pytest.approx(-1, abs=1e-2)
    assert found.violation == pytest.approx(stopping_point(x, -1) - 1, abs=1e-2)


def test_a_broken_state_is_never_called_safe(drive):
    ((_, _, found),) = drive([np.nan, 0], [1])
    assert found.status == Status.NON_FINITE
    assert np.isnan(found.violation)
    assert np.isfinite(found.x).all()


def test_a_linear_program_agrees_with_highs():
    """A battery trades for T hours, and must end half full."""

    @jax.jit
    def trade(price):
        return control.solve_ocp(
            lambda x, u, t: x + u,
            lambda x, u, t: price[t] * u[0] + 0 * jnp.sin(u[0]),  # so, by the SQP
            jnp.array([3.0]),
            jnp.zeros((T, 1)),
            state_ineq_fn=lambda x, t: x - 12,
            terminal_eq_fn=lambda x: x - 6,
            lb=-5,
            ub=5,
        )

    sums = np.tril(np.ones((T, T)))
    for price in np.random.default_rng(0).uniform(0.02, 0.3, (10, T)).astype("f4"):
        best = scipy.optimize.linprog(price, sums, [9] * T, sums[-1:], [3], (-5, 5))
        np.testing.assert_allclose(trade(price).check().value, best.fun, rtol=1e-3)
