import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from scipy import special

from jaxopt_suite import rl
from tests.support import load_example

pytestmark = pytest.mark.claims


def chain(use_gvpo, key):
    """Four stages. Action 0 is right, 1 silently wrong, and the other four fail."""

    def loss_fn(table, key):
        def step(carry, key):
            stage, right = carry
            logits, live = table[jnp.minimum(stage, 3)], stage < 4
            action = jax.random.categorical(key, logits)
            carry = stage + (live & (action < 2)), right + (live & (action == 0))
            return carry, (logits, action, live)

        zero = jnp.zeros((4, 8), int)
        (_, right), steps = lax.scan(step, (zero, zero), jax.random.split(key, 10))
        logits, actions, mask = (jnp.moveaxis(x, 0, 2) for x in steps)
        logp, rewards = rl.token_log_probs(logits, actions, mask), right == 4
        ours, aux = rl.gvpo_loss(logp, logp, rewards, actions > 1, mask)
        loss = jnp.where(use_gvpo, ours, rl.grpo_loss(logp, logp, rewards, mask)[0])
        return loss, jnp.array([rewards.mean(), aux["failed_share"]])

    def update(carry, key):
        grads, figures = jax.grad(loss_fn, has_aux=True)(carry[0], key)
        updates, state = optimizer.update(grads, carry[1])
        return (carry[0] + updates, state), figures

    optimizer, table = optax.adam(0.05), jnp.zeros((4, 6))
    first = table, optimizer.init(table)
    return lax.scan(update, first, jax.random.split(key, 150))[1]


def test_gvpo_fails_a_third_as_many_steps_as_grpo():
    run, keys = (
        jax.jit(jax.vmap(chain, (None, 0))),
        jax.random.split(jax.random.key(0), 10),
    )
    curves = [np.asarray(run(x, keys)) for x in (True, False)]
    gvpo, grpo = (x[:, -10:].mean((0, 1)) for x in curves)
    print("Success and failed steps: GVPO", gvpo, "GRPO", grpo)
    print("Updates to 80%:", [(x[..., 0] >= 0.8).argmax(1).mean() for x in curves])
    assert gvpo[0] >= 0.97
    assert gvpo[1] <= grpo[1] / 3


@jax.jit
def mirror_step(logits, values, step):
    return rl.dual_kl_optimal_policy(logits, logits, values, alpha=0, beta=1 / step)


def doors(payoffs, listen, step, backtrack):
    """The ideal loop, exactly. Returns the learner's return."""
    gains = np.diag(payoffs).astype(float)
    size = 2 + listen
    first, later = np.zeros((2, size)), np.zeros((2, 2))
    for _ in range(500):
        heard = -0.1 + 0.99 * (special.softmax(later, 1) * gains).sum(1, keepdims=True)
        values = np.hstack([gains, heard])[:, :size]
        first, later = (
            np.asarray(mirror_step(x, q, step))
            for x, q in ((first, values), (later, gains))
        )
        learner = np.exp(first).mean(0)
        if backtrack:
            first = np.tile(np.log(learner.clip(1e-30)), (2, 1))
    return learner @ values.mean(0)


def test_backtracking_reaches_both_tabular_optima():
    games = ([1, 1], True, 0.5), ([2, 1], False, 0.1)
    found = [doors(*game, backtrack) for game in games for backtrack in (True, False)]
    np.testing.assert_allclose(found, [0.89, 0.5, 1, 0.75], atol=2e-3)


def test_gpo_closes_the_imitation_gap_on_noisy_cartpole():
    table = load_example("rl/guided_policy").experiment(
        "cartpole", ["clip", "ppo_bc"], 5, 120
    )
    ours, cloning = (x[0].mean() for x in table.values())
    assert ours >= 400
    assert ours > cloning


def test_a_recurrent_learner_solves_the_memory_task():
    table = load_example("rl/guided_policy").experiment("memory", ["clip"], 5, 30)
    assert table["clip"][0].mean() >= 0.9
