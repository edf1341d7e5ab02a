"""Learned QPs, their certificate, and MPC beside its peers. Figures print with -s."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxopt_suite import Status, control, qp
from tests.support import load_example

pytestmark = [pytest.mark.claims, pytest.mark.usefixtures("x64")]
vehicles, policies = (load_example(f"control/_{x}") for x in ("vehicles", "policies"))
BUDGET = 10


def test_feedback_beats_open_loop_parameters_and_its_certificate_holds():
    def met(seed, count, policy):
        batch, key = vehicles.scenes(count, 2, seed=seed), jax.random.key(seed)
        return policies.plan(vehicles.dubins_car, batch, policy, BUDGET, key)

    def certificate(policy, problems):
        noisy, key = qp.StochasticPolicy(policy, 1e-4), jax.random.key(0)
        return qp.pac_bayes_bound(
            noisy, noisy, problems, key=key, unroll_length=BUDGET, num_samples=1000
        )

    general = qp.DeepFlexQP.pretrained()
    first = met(1, 100, general).subproblem
    learned = policies.train(first, general)
    open_loop = policies.train(first, policies.OpenLoop(BUDGET), learning_rate=0.1)
    found, fresh = met(2, 300, learned), met(3, 100, learned).subproblem
    bound, seen = certificate(learned, found.subproblem), certificate(learned, fresh)
    baseline = certificate(open_loop, fresh)
    print(found, "certified", bound.errors, "budget", bound.budget(1e-2))
    for name, x in {"feedback": seen, "open loop": baseline}.items():
        print(name, x.floor ** (1 - x.losses))
    assert found.success.mean() >= 0.95
    assert (found.qp_steps <= 2 * BUDGET * found.steps).all()
    assert (seen.losses <= bound.bounds).all()
    assert seen.losses[-1] < baseline.losses[-1] - 1 / 8  # a tenth of its error


def test_a_certificate_counts_the_start():
    rng, key = np.random.default_rng(0), jax.random.key(0)
    root = rng.normal(size=(50, 4, 6))
    problems = {"P": root @ root.mT, "q": rng.normal(size=(50, 4)), "lb": np.zeros(50)}
    init = jax.vmap(lambda x: qp.solve_qp(**x))(problems)
    noisy = qp.StochasticPolicy(qp.DeepFlexQP.pretrained(), 0.003)
    cold, warm = (
        qp.pac_bayes_bound(noisy, noisy, x, key=key, unroll_length=1, num_samples=99)
        for x in (problems, problems | {"init": init})
    )
    assert warm.losses[0] < 0.05 < 0.5 < cold.losses[0]


def test_a_quadratic_cost_that_is_not_convex_goes_to_the_sqp():
    found = control.solve_ocp(
        lambda x, u, t: x + u, lambda x, u, t: x @ x / 9 - u @ u, [0.1], [[0.5]], ub=2
    )
    assert float(found.check().x.inputs[0, 0]) == pytest.approx(2)


def test_real_time_iteration_follows_the_converged_controller():
    from benchmarks import quadrotor_mpc

    scene = jax.tree.map(lambda x: x[1], vehicles.scenes(3, 3, seed=0))
    pushes, given = quadrotor_mpc.gusts(60, seed=0), vehicles.quadrotor(scene)

    def path(**settings):
        inputs, (success, *_) = quadrotor_mpc.ours(**settings)(scene, pushes)
        assert success.all()

        def step(x, data):
            x = given["dynamics_fn"](x, data[0], 0, scene, quadrotor_mpc.DT) + data[1]
            return x, x

        return jax.lax.scan(step, given["x0"], (inputs, pushes))[1]

    one, full = path(num_steps=1), path()
    depth = jax.vmap(lambda x: vehicles.intrusion(x, 0, scene))(one).max()
    print("apart", abs(one - full)[:, :3].max(), "depth", depth)
    assert abs(one - full)[-10:].max() < 0.05
    assert depth < 0.02


def test_without_the_kernels_a_linear_problem_has_the_same_plan():
    def solve(backend):
        return control.solve_ocp(
            lambda x, u, t: x + 0.1 * jnp.append(x[1], u),
            lambda x, u, t: x @ x + u @ u / 10,
            [2.0, 0.0],
            np.zeros((20, 1)),
            state_lb=-0.5,
            backend=backend,
        )

    native, pure = solve("native"), solve("jax")
    assert (native.status, pure.status, native.steps) == (Status.SOLVED,) * 2 + (1,)
    np.testing.assert_allclose(pure.x.inputs, native.x.inputs, atol=1e-6)


def test_a_plan_whose_last_multipliers_vanish_is_solved_also_by_real_time_steps():
    def spring(x, u, t):
        force = u[0] - 800 * x[0] - 500 * x[0] ** 3 - 40 * x[1] + 50 * t
        return jnp.stack([x[1], force / 200])

    with jax.enable_x64(False):
        plan = functools.partial(
            control.solve_ocp,
            control.rk4(spring, 0.1),
            lambda x, u, t: 100 * (x[0] - 0.5) ** 2 + 1e-6 * u @ u,
            jnp.zeros(2),
            jnp.zeros((15, 1)),
            rate_cost_fn=lambda change, t: 1e-5 * change @ change,
            last_input=jnp.zeros(1),
            lb=-1500,
            ub=1500,
            state_lb=jnp.array([-jnp.inf, -0.6]),
            state_ub=jnp.array([0.45, 0.6]),
            penalty=100.0,
        )
        found, ticking = plan(max_steps=10).check(), None
        for _ in range(10):
            ticking = plan(init=ticking, num_steps=1)
    assert found.value == pytest.approx(114.976164, 1e-6)  # IPOPT's
    np.testing.assert_allclose(ticking.x.inputs, found.x.inputs, 0, 0.2)
