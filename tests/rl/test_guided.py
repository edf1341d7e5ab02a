import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import special, stats

from jaxopt_suite import rl
from tests.support import assert_close


@pytest.mark.parametrize("continuous", [False, True])
def test_each_method_matches_its_formula(continuous):
    rng = np.random.default_rng(0)
    logits, gains = rng.normal(size=(3, 20, 2)) / 2, rng.normal(size=20)
    if continuous:
        actions, scales = rng.normal(size=(20, 2)), rng.uniform(1, 1.5, logits.shape)
        roles = list(zip(logits, scales, strict=True))
        mu, pi, old = stats.norm.pdf(actions, logits, scales).prod(-1)
        grid = np.linspace(-12, 12, 241)[:, None, None, None]
        p = stats.norm.pdf(grid, logits, scales)
        kl = special.rel_entr(p[:, 0], p[:, 1]).sum(0).mean(-1) / 10
    else:
        actions, roles, p = (
            rng.integers(2, size=20),
            logits,
            special.softmax(logits, -1),
        )
        mu, pi, old = p[:, range(20), actions]
        kl = special.rel_entr(p[0], p[1]).sum(-1)

    def ppo(p, bounded):
        return -np.minimum(p / old * gains, np.clip(bounded / old, 0.7, 1.3) * gains)

    outside, bounded = abs(mu / pi - 1) > 0.2, np.clip(mu / pi, 0.8, 1.2) * pi
    expected = {
        "clip": ppo(mu, bounded) + outside * kl + kl + 2 * ppo(pi, pi),
        "penalty": ppo(mu, mu) + 1.5 * kl + 0.5 * ppo(pi, pi),
        "naive": ppo(mu, mu) + 1.5 * kl,
        "ppo_bc": ppo(mu, mu) + kl,
        "asymmetric": ppo(pi, pi),
    }
    for method, losses in expected.items():
        k = 0.5 if method in ("penalty", "naive") else None
        found = rl.gpo_loss(*roles, actions, gains, method=method, kl_weight=k)[0]
        assert_close(found, losses.mean())


def test_imitation_trains_the_learner_and_the_pull_trains_the_guider():
    def loss(roles, k):
        return rl.gpo_loss(*roles, roles[0], 0, 0.0, method="naive", kl_weight=k)[0]

    slopes = jax.jit(jax.grad(loss))
    roles = np.array([[0.0, 1.0], [1.0, 0.0]], np.float32)
    free, pulled = np.asarray(slopes(roles, 0.0)), np.asarray(slopes(roles, 1.0))
    assert not free[0].any()
    assert pulled[0, 0] < 0
    assert_close(pulled[1], special.softmax(roles[1]) - special.softmax(roles[0]))


def test_the_kl_weight_follows_its_rule():
    found = rl.update_kl_weight([0, 0, 1, 1, 9], [0.005, 0.011, 0.005, 0.01, 1])
    assert_close(found, np.array([0, 0.1, 1 / 1.2, 1, 10]))


def test_a_recurrent_learner_recalls_a_cue_by_continuous_actions():
    # The cue shows at the first of two steps, far from zero, and pays at the second.
    env = rl.Environment(
        lambda key: (0, jax.random.rademacher(key, (), jnp.float32)),
        lambda key, w, a: ((w[0] + 1, w[1]), w[0] * w[1] * a[0], w[0] == 1, False),
        lambda key, w: (w[1][None], jnp.array([1e3 + (1 - w[0]) * w[1]])),
    )
    key = jax.random.key(0)
    policy = rl.GuidedPolicy(
        1, 1, 1, continuous=True, recurrent=True, width=8, depth=1, key=key
    )
    sizes = {"num_envs": 32, "unroll_length": 4, "num_minibatches": 2}
    policy, history = rl.train_gpo(
        env,
        policy,
        optax.adamw(0.01),
        key=key,
        num_updates=40,
        method="penalty",
        **sizes,
    )
    assert history["kl_weight"].max() > 0
    assert np.mean(rl.evaluate_learner(env, policy, key=key)) > 0.9
    count, mean, deviation = np.asarray(policy._statistics).view(np.float32)[:, 1]
    assert count == 2 * 40 * 32 * 4
    np.testing.assert_allclose([mean, deviation], [1e3, 0.5**0.5], 0, 0.05)
