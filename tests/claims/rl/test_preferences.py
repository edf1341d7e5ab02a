import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import optimize

from jaxopt_suite import io, rl
from tests.support import data_path, load_example

pytestmark = pytest.mark.claims


def minimise(loss_fn, *data):
    def fn(w):
        return jax.tree.map(lambda x: np.asarray(x, float), loss_fn(w, *data))

    return optimize.minimize(fn, np.zeros(32), jac=True, method="L-BFGS-B").x


@jax.jit
@jax.value_and_grad
def dpo(w, x, l2):
    zero = jnp.zeros(len(x))
    return rl.dpo_loss(x @ w, zero, zero, zero, beta=1).sum() + l2 * w @ w / 2


@jax.jit
@jax.value_and_grad
def uni_dpo(w, x, gaps):
    zero = jnp.zeros(len(x))
    loss = rl.uni_dpo_loss(x @ w, zero, zero, zero, gaps, zero, beta=1, nll_weight=0)[0]
    return loss.sum() + w @ w / 2


def agreement(w, truth):
    """The accuracy on isotropic pairs."""
    return 1 - np.arccos(w @ truth / np.linalg.norm(w) / np.linalg.norm(truth)) / np.pi


def test_uni_dpo_beats_dpo_under_a_noisy_judge():
    found = []
    for rng in map(np.random.default_rng, range(30)):
        truth = rng.normal(size=32) * 2 / 32**0.5
        x = np.subtract(*rng.normal(size=(2, 300, 32)))
        gaps = x @ truth + rng.normal(size=300)
        x *= np.sign(gaps)[:, None]
        fits = minimise(dpo, x, 1.0), minimise(uni_dpo, x, abs(gaps))
        found.append([agreement(w, truth) for w in fits])
    plain, weighted = np.mean(found, 0)
    print(f"DPO {plain:.4f}, Uni-DPO {weighted:.4f}")
    assert weighted >= plain + 0.004


def test_100_selected_labels_beat_200_random_ones_on_a_redundant_pool():
    found = []
    for rng in map(np.random.default_rng, range(30)):
        truth, answers = 3 * rng.normal(size=32), rng.normal(size=(2, 2000, 32))
        answers[:, :1800, 4:] *= 0.05
        x = np.subtract(*answers / np.linalg.norm(answers, axis=-1, keepdims=True))
        picks = np.asarray(rl.active_dpo_select(rl.active_dpo_init(32), x, 100)[0])
        x *= np.sign(x @ truth + rng.logistic(size=2000))[:, None]
        sets = picks, rng.permutation(2000)[:100], rng.permutation(2000)[:200]
        found.append([agreement(minimise(dpo, x[i], 0.1), truth) for i in sets])
    print("100 selected, 100 random, 200 random:", np.mean(found, 0).round(3))
    assert np.mean(found, 0).argmax() == 0


def test_dar_stays_nearer_the_start_as_alpha_rises():
    def divergence(alpha, key):
        start, rewards = jax.random.normal(key, (2, 50))
        start, rewards = start.at[:5].add(-3), rewards.at[:5].add(3)
        logits, _ = rl.train_dar(
            lambda logits, key: jax.random.categorical(key, logits, shape=(16, 4)),
            lambda logits, arms: jax.nn.log_softmax(logits)[arms],
            lambda arms: rewards[arms],
            start,
            optax.sgd(0.1),
            key=key,
            num_steps=1500,
            alpha=alpha,
            beta=2.0,
        )
        return optax.kl_divergence(jax.nn.log_softmax(start), jax.nn.softmax(logits))

    over_seeds = jax.jit(jax.vmap(divergence, (None, 0)))
    keys = jax.random.split(jax.random.key(0), 5)
    found = np.array([over_seeds(x, keys).mean() for x in (0.0, 0.1, 0.5, 1.0)])
    print("KL at alpha 0, 0.1, 0.5, 1:", found.round(2))
    assert (np.diff(found) < 0).all()


@pytest.fixture(scope="module")
def tuned():
    pairs = io.read_preferences(data_path("nlg_preferences/pairs.jsonl"))
    example, model = load_example("rl/language_model"), "distilbert/distilgpt2"
    try:
        task = example.prepare(model, pairs, 40)
    except ConnectionError as error:
        pytest.skip(str(error))
    return lambda run: example.experiment(task, run, model)


def test_distilgpt2_lowers_its_uni_dpo_loss(tuned):
    losses = tuned("uni_dpo")["Uni-DPO"]["history"]
    assert np.mean(losses[-20:]) < np.mean(losses[:20])


def test_distilgpt2_gains_reward_by_dar(tuned):
    table = tuned("dar")
    assert table["DAR"]["reward"] > table["start"]["reward"]
