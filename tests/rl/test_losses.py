import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import optimize, special

from jaxopt_suite import rl
from tests.support import assert_close

RNG = np.random.default_rng


def test_log_probs_in_chunks_and_their_gradient_match_scipy():
    logits = RNG(0).normal(size=(7, 2**17)).astype(np.float32) + 1e3
    logits[:, 1], logits[5] = -np.inf, np.nan
    labels = np.array([0, 5, 9, -100, 3, 2, 4])
    mask = np.arange(7) != 5
    real = mask & (labels >= 0)
    logp = special.log_softmax(logits[real].astype(float), 1)
    slopes = np.zeros(logits.shape)
    slopes[real] = (labels[real, None] == np.arange(2**17)) - np.exp(logp)
    fn = jax.value_and_grad(
        lambda x: rl.sequence_log_probs(x, labels, mask, average=True)
    )
    expected = logp[range(5), labels[real]].mean(), slopes / 5
    assert_close(jax.jit(fn)(logits), expected)


def test_a_label_outside_the_vocabulary_is_nan():
    found = rl.token_log_probs(np.zeros((3, 2)), [-1, 2, 1])
    assert np.isnan(found).tolist() == [True, True, False]


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float32])
def test_every_loss_is_finite_on_bad_padding_empty_answers_and_huge_margins(dtype):
    logits = np.zeros((4, 3, 2))
    logits[0, :, 0], logits[1, :, 1] = 1e4, 1e4
    logits[:2, 2], logits[2:] = np.nan, -np.inf
    labels = np.array([[0, 0, -100]] * 2 + [[-100] * 3] * 2)
    mask = labels >= 0

    def losses(logits):
        tokens = jnp.where(mask, rl.token_log_probs(logits, labels), jnp.nan)
        tokens, ones = tokens.astype(dtype), jnp.ones(4, dtype)
        old = jnp.where(mask, tokens[np.array([1, 0, 2, 3])], -jnp.inf)
        a = rl.sequence_log_probs(logits, labels, average=True).astype(dtype)
        b, kl = a[np.array([1, 0, 2, 3])], {"logp_ref": old, "kl_weight": 0.1}
        other = logits[np.array([1, 0, 2, 3])]
        found = (
            rl.dpo_loss(a, b, b, a),
            rl.simpo_loss(a, b),
            rl.uni_dpo_loss(a, b, b, a, ones, ones, gamma=0.5),
            rl.dar_loss(a, b, a, rl.group_advantages(ones, scale="batch")),
            rl.dar_loss(a, a, b, 1e2 * b, normalize_weights=True),
            rl.gvpo_loss(tokens, old, ones, mask, mask, **kl),
            rl.grpo_loss(tokens, old, ones, mask),
            rl.gpo_loss(logits, other, other, labels, -jnp.ones((4, 3), dtype), mask),
        )
        return sum(jax.tree.leaves(x)[0].sum() for x in found), found

    found = jax.jit(jax.grad(losses, has_aux=True))(logits.astype(dtype))
    assert all(np.isfinite(np.asarray(x, float)).all() for x in jax.tree.leaves(found))


@pytest.mark.usefixtures("x64")
def test_uni_dpo_has_the_reference_values_and_contains_dpo():
    w, *rest = np.array(
        [
            [-1, -1.5, -0.9, -1.2, 4.5, 2],
            [-0.5, -2, -0.9, -1.2, 4.5, 2],
            [-1, -1.5, -0.9, -1.2, 3.0, 2],
        ]
    ).T
    loss, slope = jax.jvp(lambda w: rl.uni_dpo_loss(w, *rest)[0], (w,), (np.ones(3),))
    np.testing.assert_allclose(loss, [0.0408716210, 7.3427917e-05, 0.0312713680], 1e-7)
    np.testing.assert_allclose(slope, [-0.19491674, -0.00053728, -0.15208917], 0, 1e-8)
    bare = rl.uni_dpo_loss(w, *rest, eta=0, gamma=0, nll_weight=0)[0]
    assert_close(2 * bare, rl.dpo_loss(w, *rest[:3], beta=2), 1e-14)
    gates = rl.uni_dpo_loss(w, rest[0], w + [0, 1, 1], *rest[2:], tau_good=3)[1]["gate"]  # noqa: RUF005
    assert gates.tolist() == [0, 1, 1]


@pytest.mark.usefixtures("x64")
def test_the_dual_kl_optimum_is_what_bfgs_and_the_weights_find():
    ref, old, gains = RNG(0).normal(size=(3, 8))
    ref, old = special.log_softmax(ref), special.log_softmax(old)
    settings = {"alpha": 0.3, "beta": 0.7}

    def objective(logits):
        p = special.softmax(logits)
        kls = [special.rel_entr(p, np.exp(x)).sum() for x in (ref, old)]
        return p @ gains - 0.7 * (0.3 * kls[0] + 0.7 * kls[1])

    best = rl.dual_kl_optimal_policy(ref, old, gains, **settings)
    found = optimize.minimize(lambda x: -objective(x), old, jac="3-point", tol=1e-10)
    assert_close(np.exp(best), special.softmax(found.x), 1e-6)
    value = rl.dual_kl_objective(gains, ref, old, gains, **settings)
    assert_close(value, objective(gains), 1e-12)

    slopes, aux = jax.grad(
        lambda x: rl.dar_loss(x, ref, x, gains, max_weight=np.inf, **settings),
        has_aux=True,
    )(old)
    w = np.asarray(aux["weights"])
    assert_close(np.exp(old) * w / (np.exp(old) @ w), np.exp(best), 1e-12)
    assert_close(slopes, -w / 8, 1e-12)
    assert_close(aux["effective_sample_size"], w.sum() ** 2 / (w @ w), 1e-12)
    for _ in range(100):
        best = rl.dual_kl_optimal_policy(ref, best, gains, **settings)
    assert_close(best, special.log_softmax(ref + gains / 0.21), 1e-12)


def test_dar_leaves_out_only_the_prompt_with_a_reward_of_nan():
    @jax.jit
    def train(rewards):
        return rl.train_dar(
            lambda params, key: np.arange(4).reshape(2, 2),
            lambda params, arms: params[arms],
            lambda arms: rewards,
            np.ones(4),
            optax.sgd(1.0),
            key=jax.random.key(0),
            num_steps=1,
            beta=1.0,
        )

    params, history = train(np.array([[0, 6], [1, np.nan]]))
    # The first prompt alone has advantages of -1 and 1.
    assert_close(params, 1 + np.array([1 / np.e, np.e, 0, 0]) / 2)
    assert (history["skipped_share"], history["reward"]) == (0.5, 3)
    params, history = train(np.array([[0, np.inf], [1, np.nan]]))
    assert params.tolist() == [1, 1, 1, 1]
    assert np.isnan(history["loss"]).all()


@pytest.mark.parametrize(("factor", "offset"), [(1, 0), (1e-6, 0), (1e6, 0), (10, 1e6)])
def test_gvpo_follows_its_table_at_any_scale(factor, offset):
    rewards = np.array([[0.1] * 7, np.arange(7) / 10]) * factor + offset
    failed, mask = RNG(0).random((2, 2, 7, 5)) < 0.6
    expected = np.zeros(failed.shape)
    for p, g, t in np.argwhere(mask):
        a = p * (g - 3) / 10 * factor
        shaped = 0 if a > 0 else 1.2 * a if a < 0 else -0.2
        expected[p, g, t] = shaped if failed[p, g, t] else a
    found = rl.gvpo_advantages(rewards.astype(np.float32), failed, mask)
    np.testing.assert_allclose(found, expected, 1e-5)


def test_the_ablations_and_scales_of_advantages():
    rewards, failed = [[3.0, 1.0], [5.0, 5.0]], np.ones((2, 2, 1), bool)
    found = rl.gvpo_advantages(rewards, failed, shaping="additive", scale="group")
    assert_close(found[..., 0], np.array([[0.8, -1.2], [-0.2, -0.2]]))
    found = rl.gvpo_advantages(rewards, failed, shaping="none", scale="batch")
    assert_close(found[..., 0], np.array([[1, -1], [0, 0]]) * 2**0.5)


@pytest.mark.parametrize(
    "reduction", ["sequence_mean", "token_mean", "sequence_mean_token_sum"]
)
def test_the_clipped_loss_matches_a_loop(reduction):
    logp, old, ref, gains = RNG(0).normal(size=(4, 3, 6)) / 2
    r, d = np.exp(logp - old), ref - logp
    each = -np.minimum(r * gains, r.clip(0.8, 1.28) * gains) + np.exp(d) - d - 1
    rows = each[0], each[1, :2]
    expected = {
        "sequence_mean": np.mean([x.mean() for x in rows]),
        "token_mean": np.concatenate(rows).mean(),
        "sequence_mean_token_sum": np.mean([x.sum() for x in rows]),
    }
    mask = np.arange(6) < np.array([[6], [2], [0]])
    settings = {"reduction": reduction, "logp_ref": ref, "kl_weight": 1.0}
    found = rl.clipped_policy_loss(logp, old, gains, mask, **settings)[0]
    assert_close(found, expected[reduction])


def test_gae_bootstraps_through_a_truncation_but_not_a_termination():
    rewards, values, following = RNG(0).normal(size=(3, 6))
    terminated, truncated = np.eye(6, dtype=bool)[[1, 3]]
    errors = rewards + 0.99 * following * ~terminated - values
    expected = errors.copy()
    expected[::2] += 0.99 * 0.95 * errors[1::2]
    following[1] = np.nan
    assert_close(rl.gae(rewards, values, following, terminated, truncated), expected)


def test_a_mask_of_other_numbers_is_refused():
    with pytest.raises(
        ValueError, match="mask must hold booleans, or 0 and 1, got -inf"
    ):
        rl.token_log_probs(np.zeros((2, 2)), [0, 1], mask=[0, -np.inf])


@pytest.mark.parametrize("name", ["grpo", "gvpo"])
def test_an_answer_that_is_masked_out_whole_leaves_its_group(name):
    @jax.jit
    @jax.value_and_grad
    def loss(logp, rewards, mask):
        failed = [jnp.arange(2) == jnp.zeros_like(logp)] if name == "gvpo" else []
        return getattr(rl, f"{name}_loss")(logp, logp, rewards, *failed, mask)[0]

    ones = np.ones((3, 2), "f4")
    value, slopes = loss(-ones[1:], np.array([1, 0.8]), ones[1:] > 0)
    for filler in (np.nan, 0.0, 1e30):
        found = loss(-ones, np.array([filler, 1, 0.8]), ones * [[0], [1], [1]] > 0)
        assert_close(found, (value, np.vstack([[0, 0], slopes])))


def test_masked_rewards_count_in_neither_the_mean_nor_the_scale():
    rewards = np.array([[np.nan, 1, 3], [np.nan] * 3])
    found = rl.group_advantages(rewards, ~np.isnan(rewards), scale="batch")
    assert_close(found, [[0, -1, 1], [0, 0, 0]])


def test_the_dual_clip_bounds_the_loss_of_a_negative_advantage():
    def loss(logp):  # the advantages are 0.5 and -0.5
        return rl.gvpo_loss(logp, 0 * logp, [1.0, 0.0], np.zeros((2, 2), bool))

    fn = jax.jit(jax.value_and_grad(loss, has_aux=True))
    (value, aux), slopes = fn(np.log([[1.0, 5.0], [2.0, 5.0]]))
    assert_close(value, 0.5 * (-1 - 1.28 + 2 + 3) / 4)
    assert_close(slopes, [[-0.5 / 4, 0], [0.5 * 2 / 4, 0]])
    assert aux["clipped_share"] == 0.5
