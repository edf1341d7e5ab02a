"""The SQP on public problems, vehicles and the safety filter. Figures print with -s."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxopt_suite import control
from tests.support import assert_close, load_example

pytestmark = [pytest.mark.claims, pytest.mark.usefixtures("x64")]
vehicles = load_example("control/_vehicles")


def test_hock_schittkowski_problems_reach_the_published_optimum():
    example = load_example("control/hock_schittkowski")
    missed = {}
    for solver in (example.ours, example.slsqp):
        found = {number: solver(x) for number, x in example.PROBLEMS.items()}
        missed[solver] = [number for number, x in found.items() if not x.optimal]
        print(solver.__name__, len(found), "problems, missed", missed[solver], found)
    assert len(example.PROBLEMS) >= 12
    assert len(missed[example.ours]) <= 1


@pytest.mark.parametrize("name", vehicles.VEHICLES)
def test_nine_in_ten_scenes_converge(name):
    example = load_example("control/trajectories")
    problem_fn, dimensions = vehicles.VEHICLES[name]
    pieces = (vehicles.scenes(100, dimensions, seed=11, gap=x) for x in (0.1, -np.inf))
    batch = jax.tree.map(lambda *x: np.concatenate(x), *pieces)
    found = jax.device_get(example.plan(name, batch))
    solved = found.success
    print(
        name, solved[:100].sum(), "solved;", solved[100:].sum(), "if obstacles overlap"
    )
    print(np.median(found.steps[:100]), "steps;", found)
    assert solved[:100].sum() >= 90
    assert not example.collides(found.x.states, batch)[solved].any()

    def replay(scene, inputs):
        given = problem_fn(scene)
        step = given["dynamics_fn"]
        last, _ = jax.lax.scan(
            lambda x, u: (step(x, u, 0, *given["args"]), None), given["x0"], inputs
        )
        return abs(last[:dimensions] - scene.goal).max()

    assert jax.vmap(replay)(batch, found.x.inputs)[solved].max() < 1e-4


def test_the_filter_prevents_every_collision_and_lets_the_drone_arrive():
    example = load_example("control/predictive_safety_filter")
    batch = vehicles.scenes(100, 2, seed=12)
    results = example.experiment(batch)
    for (name, protected), runs in results.items():
        print(
            name,
            protected,
            (runs.depth > 0).sum(),
            "hit;",
            runs.reached.sum(),
            "arrive",
        )
        assert not protected or (runs.depth <= 0).all()
        assert runs.violation.max() < 1e-6
    assert (results["reckless", False].depth > 0).mean() > 0.9
    assert results["goal-seeking", True].reached.mean() >= 0.8

    # An input is surely safe if plain braking after it stays clear and ends at rest.
    def surely_safe(x, u, scene):
        def step(x, u):
            x = example.dynamics(x, u, 0, scene)
            coasting = example.dynamics(x, 0, 0, scene)[2:]
            return x, (-coasting / example.STEP).clip(-example.THRUST, example.THRUST)

        clear = True
        for _ in range(example.HORIZON):
            x, u = step(x, u)
            clear &= vehicles.intrusion(x, 0, scene).max() < -example.MARGIN
        return clear & (abs(x[2:]).max() < 1e-12)

    for name in ("reckless", "goal-seeking"):
        runs = results[name, True]
        check = jax.jit(jax.vmap(jax.vmap(surely_safe, (0, 0, None))))
        safe = np.asarray(check(runs.path[:, :-1], runs.wanted[:, 1:], batch))
        changed = (runs.applied != runs.wanted).any(-1)[:, 1:]
        print(name, safe.sum(), "surely safe inputs,", changed[safe].sum(), "changed")
        assert safe.sum() > 1000
        assert not changed[safe].any()


def test_a_certified_budget_solves_nine_in_ten_scenes_as_the_plain_form_does():
    example = load_example("control/learned_subproblems")
    policy, budget, bound = example.certified_policy()
    batch = vehicles.scenes(100, 2, seed=13)
    plain, learned = example.solve(batch, None), example.solve(batch, policy, budget)
    print("budget", budget, "bound", bound)
    for found in (plain, learned):
        print(found, np.median(found.steps), np.median(found.qp_steps))
    assert min(learned.success.sum(), plain.success.sum()) >= 90
    assert (learned.qp_steps <= 2 * budget * learned.steps).all()


def car(scene):
    found = control.solve_ocp(**vehicles.dubins_car(scene, 10))
    return found.value + (found.x.inputs**3).sum()


def drone(scene):
    example = load_example("control/predictive_safety_filter")
    x = jnp.concatenate([scene.centers[0] - np.array([1.5, 0.1]), np.array([1.5, 0])])
    alone = scene._replace(centers=scene.centers[:1], radii=0.7 + scene.radii[:1] / 20)
    return (example.filtered(x, scene.goal / 3, alone, None).x ** 3).sum()


@pytest.mark.parametrize("loss", [car, drone])
def test_derivatives_match_differences(loss):
    scene = jax.tree.map(lambda x: x[0], vehicles.scenes(1, 2, seed=0))
    rng = np.random.default_rng(0)
    direction = jax.tree.map(lambda x: rng.normal(size=x.shape), scene)

    @jax.jit
    @jax.value_and_grad
    def along(t):
        return loss(jax.tree.map(lambda x, d: x + t * d, scene, direction))

    slope = along(0.0)[1]
    assert abs(slope) > 1e-3
    assert_close((along(1e-4)[0] - along(-1e-4)[0]) / 2e-4, slope, 1e-3)
