import itertools

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize, special, stats

from jaxopt_suite import Status, search
from jaxopt_suite.search._genbo import _method as losses

KEY = jax.random.key(0)
PRIOR, SAMPLER = np.random.default_rng(0).dirichlet(np.full(8, 5), 2)
UTILITY = np.linspace(0.2, 1.5, 8)
GENBO = search.GenBO(
    search.MeanFieldCategorical(3, 4), max_evaluations=128, batch_size=32
)


def minimiser(loss):
    both = jax.jit(jax.value_and_grad(lambda x: loss(jax.nn.log_softmax(x))))
    found = optimize.minimize(
        lambda x: jax.device_get(both(x)), np.zeros(8), jac=True, tol=1e-9
    )
    return special.softmax(found.x)


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("balanced", [False, True])
def test_weighted_kl_tends_to_the_prior_times_the_utility(balanced):
    x = np.repeat(np.arange(8), np.arange(8) + 1)
    log_b = np.log((x + 1) / len(x))

    def loss(log_q):
        weights = losses.kl_weights(UTILITY[x], np.log(PRIOR[x]) - log_b)
        extra = losses.balance(log_q[x], log_b, x >= 0)
        return losses.forward_kl(log_q[x], weights) + balanced * extra

    np.testing.assert_allclose(
        minimiser(loss), PRIOR * UTILITY / (PRIOR @ UTILITY), atol=1e-6
    )


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("flip", [0.0, 0.2])
def test_the_preference_losses_tend_to_the_tilted_prior(flip):
    wins = special.expit(UTILITY[:, None] - UTILITY).ravel()
    seen = (1 - flip) * wins + flip * (1 - wins)

    def loss(log_q):
        reward = 2 * (log_q - np.log(PRIOR))
        gaps = (reward[:, None] - reward).ravel()
        each = jax.vmap(losses.preference, (0, None, None))
        return seen @ each(gaps, np.ones(1), flip) + (1 - seen) @ each(
            gaps, -np.ones(1), flip
        )

    np.testing.assert_allclose(
        minimiser(loss), special.softmax(np.log(PRIOR) + UTILITY / 2), atol=1e-6
    )


@pytest.mark.parametrize("kind", losses.UTILITIES)
def test_utilities_ignore_failures_scale_and_offset(kind):
    y = np.array([3.0, 1, 4, 1.5, 9, np.nan])
    excess = (y[:5] - np.quantile(y[:5], 0.6)) / y[:5].std()
    expected = {
        "soft_ei": np.logaddexp(0, 4 * excess),
        "ei": excess.clip(0),
        "pi": excess >= 0,
        "mean": excess - excess.min(),
    }[kind]
    fn = jax.jit(lambda scores: losses.utilities(kind, scores, y > 0, jnp.array(0.6)))
    for scores in y, 1e30 * y, 1e-30 * y, y + 1e6:
        np.testing.assert_allclose(fn(scores), [*expected, 0], atol=1e-4)
    tied = np.asarray(fn(0 * y))
    assert tied[5] == 0 < tied[0] == tied[4]
    for top in np.linspace(5, 9, 40):  # the quantile is the tied maximum
        found = np.asarray(fn(np.array([top, top, 1, top, 2.3, np.nan])))
        assert found[0] == found[1] == found[3] > 2 * found[4]
    assert np.argmax(fn(np.eye(6)[2])) == 2  # and here the tied minimum
    mild, *harsh = (fn(np.where(y == 1, x, y)) for x in (-100, -1e6, -3e38))
    np.testing.assert_allclose(harsh, [mild, mild], atol=1e-5)


def test_the_autoregressive_proposal_holds_two_modes_and_samples_its_density():
    @jax.jit
    def fit(every):
        start = search.AutoregressiveCategorical(2, 2, key=KEY, width=4)
        fitted = search.fit_prior(
            start, [[0, 1], [1, 0], [1, 0], [0, 5]] * 50, learning_rate=0.05
        )
        return jax.vmap(fitted.log_prob)(every), jax.vmap(fitted.sample)(
            jax.random.split(KEY, 3000)
        )

    logs, x = jax.device_get(fit(np.array(list(itertools.product((0, 1), repeat=2)))))
    np.testing.assert_allclose(np.exp(logs), [0, 1 / 3, 2 / 3, 0], atol=0.03)
    np.testing.assert_allclose(
        np.bincount(x @ [2, 1], minlength=4) / 3000, np.exp(logs), atol=0.03
    )


def test_the_mixture_has_scipys_density():
    center, scale = np.array([1e3, -2]), np.array([10, 0.1])

    @jax.jit
    def draw():
        q = search.GaussianMixture(center, scale, key=KEY, num_components=2)
        x = jax.vmap(q.sample)(jax.random.split(KEY, 3000))
        return q.means, x, jax.vmap(q.log_prob)(x)

    means, x, logs = jax.device_get(draw())
    each = stats.norm.pdf(x[:, None], center + scale * means, scale * 0.75**0.5)
    np.testing.assert_allclose(logs, np.log(each.prod(2).mean(1)), atol=1e-3)
    np.testing.assert_allclose(((x - center) / scale).mean(0), means.mean(0), atol=0.06)


def rounds(state, score, count):
    for _ in range(count):
        x = np.asarray(GENBO.ask(state))
        state = GENBO.tell(state, x, score(x))
    return state


def test_failed_trials_poison_nothing_and_a_checkpoint_goes_on(tmp_path):
    def score(x):
        return np.where(x[:, 0] == 0, np.nan, np.where(x[:, 1] == 0, -np.inf, x.sum(1)))

    state = rounds(GENBO.init(key=KEY), score, 2)
    eqx.tree_serialise_leaves(tmp_path / "state.eqx", state)
    restored = eqx.tree_deserialise_leaves(tmp_path / "state.eqx", GENBO.init(key=KEY))
    state = rounds(state, score, 4)  # past the budget
    chex.assert_trees_all_equal(state, rounds(restored, score, 4))
    found, batch = GENBO.result(state), np.asarray(GENBO.ask(state))
    assert (found.value, found.evaluations) == (9, 192)
    assert found.failures > 0
    assert batch.mean() > 2.7
    assert GENBO.tell(state, batch, score(batch)).num_distinct == len(
        np.unique(batch, axis=0)
    )


@pytest.mark.parametrize(
    "settings",
    [{"loss": x} for x in losses.LOSSES] + [{"utility": "pi"}],
    ids=lambda x: str(*x.values()),
)
def test_it_improves_through_tell_despite_ties_and_penalties(settings):
    genbo = search.GenBO(GENBO.proposal, max_evaluations=128, batch_size=32, **settings)
    state, means = genbo.init(key=KEY), []
    for _ in range(8):
        x = np.asarray(GENBO.ask(state))
        means.append((x == 2).sum(1).mean())
        state = genbo.tell(state, x, np.where(x[:, :2].any(1), (x == 2).sum(1), -1e6))
    assert min(means[4:]) > 2 > 1.2 > means[0]


def test_soft_ei_tells_the_best_apart_above_a_long_tail():
    y = -np.geomspace(1e-3, 1e6, 100)
    found = np.asarray(
        jax.jit(losses.utilities, static_argnums=0)("soft_ei", y, y < 0, 0.9)
    )
    assert found[:20].sum() > 0.99 * found.sum()


def test_all_failed_and_all_equal_scores():
    state = rounds(GENBO.init(key=KEY), lambda x: np.full(32, np.nan), 1)
    assert GENBO.result(state).status == Status.NON_FINITE
    state = rounds(state, lambda x: np.zeros(32), 2)
    assert GENBO.result(state).success
    assert state.num_distinct > 16


def test_wrong_use_is_refused():
    state = GENBO.init(key=KEY)
    with pytest.raises(ValueError, match=r"proposal can give, got \[4 4 4\]"):
        GENBO.tell(state, np.full((32, 3), 4), np.zeros(32))
    with pytest.raises(ValueError, match="scores must have shape"):
        GENBO.tell(state, GENBO.ask(state), np.zeros(3))
    with pytest.raises(ValueError, match="got both"):
        search.maximize(sum, GENBO, num_steps=1, key=KEY, init=state)

    def best(c):
        return search.maximize(lambda x: c * x[0], GENBO, num_steps=1, key=KEY).value

    with pytest.raises(TypeError, match="no derivative"):
        jax.eval_shape(jax.grad(best), 1.0)
