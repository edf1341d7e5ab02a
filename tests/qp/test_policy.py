import equinox as eqx
import jax
import numpy as np
import pytest
import scipy.optimize
from scipy.special import rel_entr

from jaxopt_suite import Status, qp

pytestmark = pytest.mark.usefixtures("x64")


def family(count, seed):
    """Projections onto a simplex with one more row."""
    rng = np.random.default_rng(seed)
    return {
        "P": np.tile(np.eye(5), (count, 1, 1)),
        "q": rng.normal(size=(count, 5)),
        "A": np.ones((count, 1, 5)),
        "b": np.ones((count, 1)),
        "G": np.tile(np.eye(1, 5), (count, 1, 1)),
        "h": np.full((count, 1), 9.0),
        "lb": np.zeros(count),
    }


def projections(q):
    shifts = [
        scipy.optimize.brentq(lambda s, x=x: np.maximum(-x - s, 0).sum() - 1, -9, 9)
        for x in q
    ]
    return np.maximum(-q - np.array(shifts)[:, None], 0)


@jax.jit
def solve(problems, policy):
    return jax.vmap(lambda x: qp.solve_qp(**x, policy=policy))(problems)


def test_training_cuts_the_steps_on_new_problems_and_skips_a_broken_one():
    problems, fresh, key = family(40, 0), family(8, 1), jax.random.key(0)
    problems["q"][0, 0], problems["lb"] = np.nan, 0  # one number serves all problems
    trained = qp.train_policy(problems, key=key, num_steps=150, unroll_length=10)
    before, after = (solve(fresh, x).check() for x in (qp.DeepFlexQP(key=key), trained))
    np.testing.assert_allclose(after.x, projections(fresh["q"]), atol=1e-6)
    assert np.median(after.steps) < np.median(before.steps) / 2


@pytest.mark.parametrize("spoil", [lambda x: -30 * x, lambda x: x * np.nan])
def test_a_useless_policy_costs_only_time(spoil):
    fresh = family(8, 1)
    found = solve(fresh, jax.tree.map(spoil, qp.DeepFlexQP.pretrained())).check()
    np.testing.assert_allclose(found.x, projections(fresh["q"]), atol=1e-6)


def test_a_policy_keeps_the_statuses():
    problems = family(8, 1)
    problems["h"][0], problems["q"][1, 0], problems["P"][2] = -1, np.nan, -np.eye(5)
    found = solve(problems, qp.DeepFlexQP.pretrained())
    failures = [Status.INFEASIBLE, Status.NON_FINITE, Status.NON_CONVEX]
    assert found.status.tolist() == failures + [Status.SOLVED] * 5
    assert np.median(found.steps[3:]) < 20


@pytest.mark.parametrize(
    "wrong", [{"policy": "general"}, {"method": "active_set"}, {"backend": "native"}]
)
def test_a_setting_that_a_policy_would_ignore_is_refused(wrong):
    settings = {"policy": qp.DeepFlexQP.pretrained()} | wrong
    with pytest.raises((ValueError, TypeError), match=f"{next(iter(wrong))} must"):
        qp.solve_qp(np.eye(2), np.ones(2), **settings)


def test_a_saved_policy_loads_bit_for_bit_and_a_broken_one_is_not_saved(tmp_path):
    policy = qp.DeepFlexQP(key=jax.random.key(0), horizon=7, refactor_every=3)
    policy.save(tmp_path / "policy.json")
    with pytest.raises(ValueError, match="finite"):
        jax.tree.map(lambda x: x * np.nan, policy).save(tmp_path / "policy.json")
    assert eqx.tree_equal(qp.DeepFlexQP.load(tmp_path / "policy.json"), policy)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"Q": np.ones(4)}, "may have"),
        ({"b": np.ones((3, 1))}, "leading axis of 4"),
        ({"q": np.ones(5)}, r"problems\['q'\]"),
        ({"h": np.ones((4, 2))}, "h must have shape"),
    ],
)
def test_a_wrong_family_is_refused(changes, message):
    with pytest.raises(ValueError, match=message):
        qp.train_policy(family(4, 0) | changes, key=jax.random.key(0))


def kl_inverse(mean, budget):
    def excess(p):
        return rel_entr(mean, p) + rel_entr(1 - mean, 1 - p) - budget

    return (
        1 if excess(1 - 1e-15) < 0 else scipy.optimize.brentq(excess, mean, 1 - 1e-15)
    )


def test_the_bound_is_its_formula_and_counts_broken_problems_as_lost():
    general, problems = qp.DeepFlexQP.pretrained(), family(400, 0)
    problems["q"][:100] = np.nan
    moved = jax.tree.map(lambda x: x + np.float32(1e-4), general)
    posterior, prior = (
        qp.StochasticPolicy(moved, 0.0029),
        qp.StochasticPolicy(general, 0.003),
    )
    found = qp.pac_bayes_bound(
        posterior, prior, problems, key=jax.random.key(0), delta=0.05
    )

    each = np.log(3 / 2.9) + (2.9**2 + 0.1**2) / (2 * 3**2) - 0.5
    assert found.divergence == pytest.approx(each * prior.scale.size, 1e-2)
    gap = (float(found.divergence) + np.log(4 * 30 * 20 / 0.05)) / 400
    sampled = (kl_inverse(x, np.log(60 / 0.05) / 2000) for x in found.losses.tolist())
    np.testing.assert_allclose(
        found.bounds, [kl_inverse(x, gap) for x in sampled], 1e-6
    )
    assert found.losses[-1] == pytest.approx(0.25, abs=0.03)
    steps = found.budget(1e-3)
    assert found.errors[steps - 1] <= 1e-3 < found.errors[steps - 2]
    with pytest.raises(ValueError, match="least certified"):
        found.budget(1e-7)
