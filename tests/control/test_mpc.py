"""What a closed loop needs: one QP, soft limits, real-time steps, a policy and rk4."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg

from jaxopt_suite import Status, control, qp
from jaxopt_suite.control._polynomial import degrees
from tests.fuzz.families import mpc

T, WALL = mpc.T, 0.5
DATA = {"stiffness": 0.3, "goal": 1.0, "wall": WALL, "limit": 0.3, "last": 0.2}
SOFT, HARD = (2.0, 0.4, np.inf), (np.inf,) * 3


def spring(x, u, t):
    return mpc.spring(jnp.append(x, 0), jnp.append(u, 0), DATA)[:2]


def tracking(x):
    return (x[0] - 1) ** 2


def cost(x, u, t):
    return (t > 0) * tracking(x) + 0.09 * u @ u


FUNCTIONS = {
    "terminal_cost_fn": tracking,
    "rate_cost_fn": lambda du, t: du @ du,
    "state_ineq_fn": lambda x, t: x[0] - WALL,
    "terminal_eq_fn": lambda x: x[1],
}


def plan(x0, price, init=None, **options):
    limit = np.float32([np.inf, 0.3])
    return control.solve_ocp(
        spring,
        cost,
        np.float32(x0) if isinstance(x0, tuple) else x0,
        np.zeros((T, 1), "f4"),
        last_input=np.float32([0.2]),
        lb=-1,
        ub=1,
        state_lb=-limit,
        state_ub=limit,
        penalty=dict(
            zip(("state_ineq", "state_box", "terminal_eq"), price, strict=True)
        ),
        init=init,
        **FUNCTIONS,
        **options,
    )


def best(x0, price, change=0.0):
    return mpc.by_clarabel(DATA | {"x0": np.array(x0), "price": price}, change)


@pytest.mark.parametrize("price", [SOFT, HARD, (0.0, 1e4, 0.1)])
def test_a_linear_problem_takes_one_qp_and_agrees_with_clarabel(price):
    found, expected = plan((0, 0.1), price).check(), best((0, 0.1), price)
    assert found.steps == 1
    np.testing.assert_allclose(found.x.inputs[:, 0], expected[:T], atol=1e-5)
    assert found.value == pytest.approx(expected[T], 1e-5)
    states = np.asarray(found.x.states)[1:]
    over = np.maximum(states[:, :1] - WALL, 0), np.maximum(abs(states[:, 1]) - 0.3, 0)
    np.testing.assert_allclose(found.violation.state_ineq, over[0], atol=1e-4)
    np.testing.assert_allclose(found.violation.state_box[:, 1], over[1], atol=1e-4)
    assert found.multipliers.dynamics.shape == (T, 2)


def test_a_closed_loop_compiles_once(caplog):
    found = plan((0, 0.1), SOFT)
    init = control.shift_plan(found)
    blank = control.cold_start(lambda: plan((0, 0.1), SOFT))
    with jax.log_compiles():
        plan((0.1, 0.2), SOFT, init).check()
        again = plan((0, 0.1), SOFT, blank)
    assert "_solve" not in caplog.text
    np.testing.assert_array_equal(again.x.inputs, found.x.inputs)


def test_hard_limits_that_conflict_leave_the_dynamics_and_the_inputs_whole():
    found = jax.device_get(plan((0, 2), HARD))
    assert found.status == Status.INFEASIBLE
    assert found.x.inputs[0] == -1
    assert found.violation.state_box[0, 1] == pytest.approx(1.3, 1e-4)
    assert not found.violation.dynamics.any()


@pytest.mark.parametrize(
    ("price", "status"), [(-1, Status.INVALID_INPUT), (np.nan, Status.NON_FINITE)]
)
def test_a_bad_price_is_reported(price, status):
    found = plan((0, 0.1), [jnp.asarray(float(price)), 1.0, 1.0])
    assert (found.status, found.steps) == (status, 0)


def test_the_gradient_reaches_the_state_and_the_prices():
    def loss(change):
        price = [x * (1 + change) for x in SOFT[:2]]
        found = plan(np.float32([0, 0.1]) + change, [*price, np.inf])
        return found.value + found.x.inputs.sum()

    ends = [best((0, 0.1), SOFT, x).sum() for x in (-1e-4, 1e-4)]
    assert jax.jit(jax.grad(loss))(0.0) == pytest.approx(np.diff(ends)[0] / 2e-4, 1e-3)


@pytest.mark.parametrize(
    ("fn", "degree"),
    [
        (lambda x: jnp.where(jnp.arange(2) > 0, x / 2, x[::-1]) @ np.eye(2), 1),
        (lambda x: jnp.square(x).sum() + x[0] ** 2.0 + x @ x, 2),
        (lambda x: x[0] * x[1] * x[0], 3),
        (lambda x: jnp.clip(x, -9, 9), np.inf),
        (lambda x: x + jnp.where(x > 9, 1, 0), np.inf),
        (lambda x: x + x.astype(int), np.inf),
        (lambda x: x[x.argmax()], np.inf),
        (lambda x: 1 / x, np.inf),
        (jax.lax.stop_gradient, np.inf),
    ],
)
def test_only_a_polynomial_has_a_degree(fn, degree):
    assert degrees(jax.make_jaxpr(fn)(np.ones(2)), [1]) == [degree]


def test_real_time_steps_on_a_policy_converge_and_keep_one_of_their_qps():
    options = {"policy": qp.DeepFlexQP.pretrained(), "sample_key": jax.random.key(0)}
    options |= {"num_steps": 1, "max_qp_steps": 6}
    tick = functools.partial(plan, (0, 0.1), SOFT, **options)
    found, compiled = control.cold_start(tick, None), jax.jit(tick)
    for _ in range(8):
        found = compiled(found)
        assert (found.status, found.steps) == (Status.FINISHED, 1)
        assert found.qp_steps <= 2 * 6
    np.testing.assert_allclose(
        found.x.inputs[:, 0], best((0, 0.1), SOFT)[:T], atol=1e-3
    )
    assert 8 <= found.subproblem.count <= 16
    with pytest.raises(ValueError, match="one leading axis"):
        qp.train_policy(found.subproblem, key=jax.random.key(0))
    with pytest.raises(TypeError, match="no derivative"):
        jax.eval_shape(jax.grad(lambda x: plan(x, SOFT, num_steps=1).value), np.ones(2))


def test_a_soft_row_gives_way_only_if_its_multiplier_would_exceed_the_price():
    def solve(price):  # the hard row's multiplier is 1
        found = control.solve_nlp(
            lambda x: (x - 2) ** 2, 0.0, ineq_fn=lambda x: x**2 - 1, penalty=price
        )
        return found.x, found.value, found.violation.ineq[0], 1.0 * found.status

    compiled = jax.jit(lambda price: jax.jvp(solve, (price,), (1.0,)))
    for price in (0.0, 0.5, 0.999, 1.001, 1e5):
        x, paid = 2 / (1 + min(price, 1)), price < 1
        found, slopes = compiled(price)
        expected = x, (x - 2) ** 2 + price * (x**2 - 1), x**2 - 1, 0
        np.testing.assert_allclose(found, expected, atol=3e-4)
        np.testing.assert_allclose(
            slopes[:2], (paid * -(x**2) / 2, x**2 - 1), atol=1e-3
        )


def test_rk4_has_the_fourth_order_and_keeps_the_time():
    rates = np.array([[0, 1, 0], [-4, -0.5, 1], [0, 0, 0]])
    exact = scipy.linalg.expm(0.4 * rates)[:2] @ [1, 0, 2]

    def f(x, u, time):
        return rates[:2] @ jnp.append(x, u)

    steps = (control.rk4(f, 0.4, substeps=n) for n in (1, 2))
    one, two = (abs(step([1, 0], [2], 0) - exact).max() for step in steps)
    assert 14 < one / two < 32
    clock = control.rk4(lambda x, u, time, gain: gain * time**3 + x * 0, 0.5)
    assert clock([0.0], [0.0], 2, 4.0)[0] == pytest.approx(1.5**4 - 1)
