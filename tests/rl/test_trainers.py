import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy.special import log_softmax

from jaxopt_suite import pretrained, rl
from jaxopt_suite.rl import _dpo_trainer
from tests.contracts.registry import rl as registry
from tests.support import assert_close

KEY = np.array([0, 1], np.uint32)
SGD = optax.sgd(1.0)


def five_pairs():
    """Of several lengths, and with padding on the left of one."""
    rng, columns = np.random.default_rng(0), np.arange(7)
    starts = np.array([1, 2, 3, 3, 2])[:, None, None]
    ends = starts + np.array([[1, 2], [1, 1], [4, 3], [2, 1], [1, 3]])[..., None]
    tokens = rng.integers(5, size=(5, 2, 7))
    tokens = np.where(columns < starts, tokens[:, :1], tokens)
    mask = columns < ends
    mask[3, :, 0] = False
    scores = rng.uniform(1, 6, (2, 5)).astype("f4")
    answers = mask & (columns >= starts)
    return rl.TokenPairs(np.where(mask, tokens, -1), mask, answers, *scores)


PAIRS = five_pairs()


def look_up(table, tokens):
    return table[tokens]


@pytest.mark.parametrize("method", ["dpo", "simpo", "uni_dpo"])
def test_a_step_in_chunks_is_one_on_the_mean_loss(method):
    table, other = np.random.default_rng(1).normal(size=(2, 5, 5)).astype("f4")
    tokens, scored = PAIRS.tokens, PAIRS.answer_mask[..., 1:]

    def answers(table):
        found = jax.nn.log_softmax(table)[tokens[..., :-1], tokens[..., 1:]]
        return (jnp.sum if method == "dpo" else jnp.mean)(found, -1, where=scored).T

    def loss(table):
        if method == "simpo":
            return rl.simpo_loss(*answers(table), beta=0.5).mean()
        if method == "dpo":
            return rl.dpo_loss(*answers(table), *answers(other), beta=0.5).mean()
        found = rl.uni_dpo_loss(*answers(table), *answers(other), *PAIRS[3:5], beta=0.5)
        return found[0].mean()

    options = {"method": method, "beta": 0.5, "chunk_size": 2, "logits_fn": look_up}
    options["reference"] = None if method == "simpo" else other
    found, history = rl.train_dpo(table, PAIRS, SGD, key=KEY, **options)
    value, slopes = jax.jit(jax.value_and_grad(loss))(table)
    assert_close((history["loss"][0], found), (value, table - slopes))


def test_each_epoch_takes_each_pair_once_and_the_reference_runs_once(capsys):
    table, seen = np.random.default_rng(1).normal(size=(2, 5, 5)), []

    def logits_fn(model, tokens):
        if "reference" in model:
            jax.debug.callback(seen.append, tokens)
        return model["table"][tokens]

    options = {"reference": {"table": table[1], "reference": 0}, "logits_fn": logits_fn}
    options |= {"batch_size": 3, "chunk_size": 1, "num_epochs": 2, "progress": True}
    _, history = rl.train_dpo(
        {"table": table[0]}, PAIRS, optax.sgd(0), key=KEY, **options
    )
    jax.effects_barrier()
    gaps = np.subtract(*log_softmax(table, -1))
    gaps = gaps[PAIRS.tokens[:, 0, :-1], PAIRS.tokens[:, 0, 1:]]
    total = 0.1 * gaps[PAIRS.answer_mask[:, 0, 1:]].sum()
    assert_close(np.array(history["reward_chosen"]).reshape(2, 2) @ [3, 2], [total] * 2)
    assert len(seen) == 10
    assert "train_dpo: 100%" in capsys.readouterr().err


def test_a_shared_prompt_gives_the_step_of_two_rows_and_moves_lora_alone(monkeypatch):
    monkeypatch.setattr(_dpo_trainer, "_MULTIPLE", 6)  # two lengths
    sizes = {"vocabulary_size": 5, "width": 4, "num_heads": 1, "max_length": 7}
    base = pretrained.random_language_model("gpt2", **sizes, key=KEY)
    model = pretrained.add_lora(base, 2, key=KEY)
    options = {"key": KEY, "method": "simpo", "chunk_size": 2}
    packed = rl.train_dpo(model, PAIRS, SGD, **options)
    assert_close(
        packed,
        rl.train_dpo(model, PAIRS, SGD, logits_fn=type(model).__call__, **options),
    )
    factors, frozen = pretrained.split_lora(packed[0])
    assert np.any(factors.blocks.query.lora_b)
    assert all(map(np.array_equal, jax.tree.leaves(frozen), jax.tree.leaves(base)))


def chain(calls):
    """Two right steps, of action 1, earn the reward. Action 2 fails, and 0 gives up."""

    def run(state, action):
        calls.append(int(action))
        return np.int32(state + (action == 1))

    def step_fn(key, state, action):
        state = jax.pure_callback(run, jax.ShapeDtypeStruct((), "i4"), state, action)
        return state, action == 2, (state == 2) | (action == 0)

    return rl.AgentEnvironment(lambda key: 0, step_fn, lambda state: state == 2)


AGENT = (
    lambda logits, key, state: jax.random.categorical(key, logits),
    lambda logits, state, action: jax.nn.log_softmax(logits)[action],
    np.zeros(3, "f4"),
)


def test_a_step_of_gvpo_follows_the_traces_of_an_environment_in_python():
    calls, options = [], {"num_updates": 1, "max_steps": 3, "num_tasks": 1}
    found, history = rl.train_gvpo(
        chain(calls), *AGENT, SGD, key=KEY, group_size=16, penalty=0.5, **options
    )
    jax.block_until_ready(found)
    traces, actions = [[] for _ in range(16)], iter(calls)
    for _ in range(3):
        for trace in traces:
            if 0 not in trace and trace.count(1) < 2:
                trace.append(next(actions))
    assert next(actions, None) is None
    rewards, step = np.array([x.count(1) == 2 for x in traces]), np.zeros(3)
    assert 0 < rewards.mean() < 1
    for trace, a in zip(traces, rewards - rewards.mean(), strict=True):
        for action in trace:
            shaped = 1.5 * min(a, 0) if action == 2 else a
            step += shaped * (np.eye(3)[action] - 1 / 3) / len(trace) / 16
    assert_close(found, step)
    assert_close(history["failed_share"], [np.mean(np.equal(calls, 2))])


def test_gvpo_learns_in_minibatches_with_a_tie_to_the_start_and_rewards_of_nan():
    env = chain([])._replace(
        step_fn=lambda key, state, x: (state + (x == 1), x == 2, x == 0),
        reward_fn=lambda state: jnp.where(state == 1, jnp.nan, state / 3),
    )
    options = {"num_updates": 20, "max_steps": 3, "num_epochs": 2, "num_minibatches": 2}
    _, history = rl.train_gvpo(env, *AGENT, SGD, key=KEY, kl_weight=1e-3, **options)
    assert history["reward"][0] < 0.5 < 0.9 < history["reward"][-1]
    assert history["approx_kl"][0] > 0 < history["skipped_share"][0]


TRAINERS = {
    "dpo": lambda optimizer, n: rl.train_dpo(
        np.eye(5),
        PAIRS,
        optimizer,
        key=KEY,
        method="simpo",
        num_epochs=n,
        logits_fn=look_up,
    ),
    "dar": lambda optimizer, n: rl.train_dar(
        **registry.BANDIT | {"optimizer": optimizer, "num_steps": n},
        params=np.ones(2),
        key=KEY,
    ),
    "gvpo": lambda optimizer, n: rl.train_gvpo(
        registry.AGENT["env"], *AGENT, optimizer, key=KEY, num_updates=n, max_steps=1
    ),
    "active_dpo": lambda optimizer, n: rl.train_active_dpo(
        jnp.dot,
        np.zeros(2),
        (np.eye(2), -np.eye(2)),
        lambda i, *_: i >= 0,
        optimizer,
        key=KEY,
        num_rounds=1,
        batch_size=2,
        num_epochs=n,
        method="random",
    ),
    "gpo": lambda optimizer, n: rl.train_gpo(
        registry.ENV,
        registry.whole(registry.tiny()[0]),
        optimizer,
        key=KEY,
        num_updates=n,
        num_envs=2,
        unroll_length=1,
        num_epochs=1,
        num_minibatches=1,
    ),
}


@pytest.mark.parametrize("name", TRAINERS)
def test_a_trainer_takes_the_wrappers_of_optax(name):
    def counted(updates, params):  # 5 steps in twos give 2 updates
        return jax.tree.map(lambda x: jnp.full_like(x, 100), updates)

    optimizer = optax.MultiSteps(optax.apply_if_finite(optax.stateless(counted), 3), 2)
    params, _ = TRAINERS[name](optimizer, 5)
    assert_close(np.round(np.max(jax.tree.leaves(params)[0]), -2), 200)
