import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.optimize

from jaxopt_suite import Status, optimizers, solvers
from tests.qp.problems import _piqp
from tests.support import load_example

spiral_game = load_example("solvers/_spiral").spiral_game


def climb(size, **settings):
    start = np.eye(size)[0]
    return solvers.solve_potential_game(
        spiral_game(size),
        (start, start),
        rtol=0,
        atol=1 / (2 * size),
        max_steps=2_000_000,
        **settings,
    ).check()


def replay(table, *, alternating, plus, discount=0.0):
    """The rounds to a gap of 1 / (2 m), in NumPy."""
    x, regrets = np.eye(len(table))[[0, 0]], np.zeros((2, len(table)))
    for rounds in range(10_000):
        gains = np.array([table @ x[1], x[0] @ table])
        if (gains.max(1) - (gains * x).sum(1)).sum() <= 1 / (2 * len(table)):
            return rounds
        for i in 0, 1:
            gain = x[0] @ table if alternating and i else gains[i]
            regrets[i] = (1 - discount) * regrets[i] + gain - gain @ x[i]
            positive = np.maximum(regrets[i], 0)
            regrets[i] = positive if plus else regrets[i]
            x[i] = positive / positive.sum() if positive.any() else x[i]


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(
    ("alternating", "plus", "discount", "rounds"),
    [
        (False, False, 0.0, 988),
        (True, False, 0.0, 315),
        (False, True, 0.0, 16),
        (True, True, 0.0, 13),
        (True, True, 0.1, 10),
    ],
)
def test_rounds_on_the_spiral(alternating, plus, discount, rounds):
    settings = {"alternating": alternating, "plus": plus, "discount": discount}
    found = climb(4, **settings)
    assert found.steps == replay(spiral_game(4), **settings)
    assert abs(int(found.steps) - rounds) <= 1
    assert found.value > 6.5


def quadratic(x, matrix, slope):
    flat = jnp.concatenate([x["pair"].ravel(), x["single"]])
    return flat @ matrix @ flat / 2 + slope @ flat


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(
    "settings",
    [{}, {"alternating": False, "predictive": True, "lazy_gap": 1e-10}],
    ids=["alternating", "simultaneous"],
)
def test_a_convex_problem_on_unequal_simplices_matches_piqp(settings):
    rng = np.random.default_rng(0)
    root, slope = rng.normal(size=(11, 11)), rng.normal(size=11)
    sums = np.repeat(np.eye(3), (3, 3, 5), 1)
    least = _piqp(root @ root.T, slope, sums, np.ones(3), -np.eye(11), np.zeros(11))
    # This start is repaired.
    x0 = {"pair": np.array([[2.0, -1, 0], [0, 0, 0]]), "single": np.ones(5)}
    found = solvers.minimize_on_simplices(
        quadratic, x0, args=(root @ root.T, slope), **settings
    ).check()
    assert -1e-7 <= found.value - least <= min(found.residual + 1e-9, 1e-6)
    for leaf in found.x.values():
        assert leaf.min() >= 0
        np.testing.assert_allclose(np.sum(leaf, -1), 1)


@pytest.mark.usefixtures("x64")
def test_each_step_of_rm_plus_obeys_the_papers_two_inequalities():
    rng, optimizer = np.random.default_rng(0), optimizers.regret_matching()
    x, update = np.full((8, 5), 0.2), jax.jit(optimizer.update)
    state = optimizer.init(x)
    for _ in range(50):
        gain, before = rng.normal(size=x.shape), np.array(state[0].regrets)
        gap = gain.max(1) - (gain * x).sum(1)
        change, state = update(-gain, state, x)
        after, x = np.array(state[0].regrets), x + np.array(change)
        assert ((after**2).sum(1) >= (before**2).sum(1) + gap**2 - 1e-9).all()
        assert ((np.array(change) * gain).sum(1) >= gap**2 / after.sum(1) - 1e-9).all()
        assert x.min() >= 0


def test_the_optimizer_repairs_a_start_and_honours_a_warm_one():
    def first(params, **settings):
        optimizer = optimizers.regret_matching(**settings)
        update, _ = optimizer.update(np.array([1.0, 2]), optimizer.init(params), params)
        return optax.apply_updates(params, update)

    np.testing.assert_allclose(first(np.zeros(2)), [1, 0])
    warm = first(np.array([0.2, 0.8]), initial_regret=1e3)
    np.testing.assert_allclose(warm, [0.2, 0.8], atol=1e-3)


def test_three_players_never_lose_payoff_and_end_at_an_equilibrium():
    table = np.random.default_rng(0).normal(size=(3, 4, 5))
    found = solvers.solve_potential_game(table, history=True, max_steps=200).check()
    assert (np.diff(found.history.value[: found.steps]) >= -1e-6).all()
    a, b, c = map(np.asarray, found.x)
    replies = table @ c @ b, a @ (table @ c), b @ np.tensordot(a, table, 1)
    assert max(reply.max() for reply in replies) <= found.value + 1e-3


@pytest.mark.usefixtures("x64")
def test_the_cce_gap_is_that_of_the_rounds_played():
    table, start = spiral_game(4), np.eye(4)[0]
    found = climb(4, alternating=False, plus=True, discount=0.0)
    optimizer, x = optimizers.regret_matching(), np.array([start, start])
    state, joint, update = (
        optimizer.init(x),
        np.zeros((4, 4)),
        jax.jit(optimizer.update),
    )
    for _ in range(found.steps):
        joint += np.outer(*x) / int(found.steps)
        change, state = update(-np.array([table @ x[1], x[0] @ table]), state, x)
        x = x + np.array(change)
    deviating = max((table @ joint.sum(0)).max(), (joint.sum(1) @ table).max())
    assert float(found.cce_gap) == pytest.approx(deviating - (joint * table).sum())


def test_a_zero_sum_game_has_the_value_of_its_linear_program():
    for seed in range(5):
        payoff = np.random.default_rng(seed).normal(size=(20, 30))
        found = solvers.solve_zero_sum_game(payoff).check()
        cover = scipy.optimize.linprog(np.ones(20), -(payoff + 10).T, -np.ones(30))
        assert abs(found.value - (1 / cover.fun - 10)) <= found.residual < 1e-3


def test_an_infinite_gradient_on_the_boundary_is_reported():
    def entropy(x):
        return x @ jnp.log(x) + x @ jnp.arange(3.0)

    found = solvers.minimize_on_simplices(entropy, np.ones(3))
    assert found.status == Status.NON_FINITE
    assert np.isfinite(found.x).all()


def test_a_terrible_action_does_not_loosen_the_test():
    payoff = [[0, -1, 2], [1, 0, -1], [-1, 1, 0], [-1e5] * 3]
    found = solvers.solve_zero_sum_game(payoff, max_steps=1000)
    assert not found.success or abs(found.value - 1 / 12) < 1e-4
    variances = np.array([0.002, 0.005, 0.1, 0.2, 0.9]) ** 2
    found = solvers.minimize_on_simplices(lambda x: variances @ x**2, np.ones(5))
    assert not found.success or found.value < 1.02 / (1 / variances).sum()
