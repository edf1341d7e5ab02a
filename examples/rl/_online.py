"""Tunes the language model on its own answers, against the rule: by DAR and by GRPO."""

from typing import Any

import _dialogue
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from _top_block import Answers, Task, log_prob, lower_blocks, token_log_probs
from jax import Array
from tqdm import trange

from jaxopt_suite import pretrained, rl

OPTIMIZER = optax.adam(2e-3)


def run(
    task: Task, name: str, num_steps: int, num_tests: int, shape: tuple[int, int]
) -> dict[str, dict[str, Any]]:
    """Returns each policy's held-out reward and KL from the start, and its history."""
    tokenizer = pretrained.load_tokenizer(name)
    stop = task.vocabulary.tolist().index(tokenizer.stop_token)
    half = task.answers.tokens.shape[-1] // 2
    lengths = task.answers.mask[:, 0].argmax(-1)
    usable = (lengths <= half) & [bool(_dialogue.facts(x)) for x in task.prompts]
    train, test = (x[usable[x]] for x in (task.train, task.test))
    if not (len(train) and len(test)):
        raise SystemExit(f"No prompt has facts and at most {half} tokens.")
    prompts = jnp.asarray(task.answers.tokens[:, 0, :half])
    real = jnp.arange(half) < lengths[:, None]

    @jax.jit
    def answer(factors: Any, rows: Array, key: Array, frozen: Any) -> Any:
        rows, model = jnp.tile(rows[:, None], shape[1]), eqx.combine(factors, frozen)
        start, mask = prompts[rows], real[rows]
        new = pretrained.generate(
            model, start, mask, max_tokens=half, stop_token=stop, key=key
        )
        order = jnp.argsort(~jnp.dstack([mask, new.mask]), stable=True)
        tokens, own = (
            jnp.take_along_axis(jnp.dstack(x), order, -1)
            for x in ([start, new.tokens], [jnp.zeros_like(mask), new.mask])
        )
        return rows, Answers(lower_blocks(frozen, tokens), tokens, own)

    def sample_fn(factors: Any, key: Array, frozen: Any) -> Any:
        first, second = jax.random.split(key)
        return answer(
            factors, jax.random.choice(first, train, shape[:1]), second, frozen
        )

    def log_prob_fn(factors: Any, samples: Any, frozen: Any) -> Array:
        return log_prob(factors, samples[1], frozen)

    def rule(rows: Any, tokens: Any, mask: Any) -> np.ndarray:
        texts = tokenizer.decode(task.vocabulary[np.asarray(tokens)], mask)
        asked = np.array(task.prompts)[np.asarray(rows)]
        return np.vectorize(_dialogue.coverage, [np.float32])(asked, texts)

    def reward_fn(samples: Any, frozen: Any) -> Array:
        rows, (_, tokens, mask) = samples
        result = jax.ShapeDtypeStruct(shape, jnp.float32)
        return jax.pure_callback(rule, result, rows, tokens, mask)

    @jax.jit
    def grpo_step(factors: Any, state: Any, samples: Any, frozen: Any) -> Any:
        rewards, answers = reward_fn(samples, frozen), samples[1]

        def loss(factors: Any) -> Array:
            logp = token_log_probs(factors, answers, frozen)
            return rl.grpo_loss(logp, logp, rewards, answers.mask[..., 1:])[0]

        updates, state = OPTIMIZER.update(jax.grad(loss)(factors), state)
        return optax.apply_updates(factors, updates), state, rewards.mean()

    def evaluate(factors: Any) -> dict[str, Any]:
        rewards, kl = [], []
        for i, rows in enumerate(np.resize(test, (num_tests, shape[0]))):
            rows = jnp.asarray(rows, jnp.int32)
            rows, drawn = answer(factors, rows, jax.random.key(i), task.frozen)
            rewards.append(rule(rows, drawn.tokens, drawn.mask).mean(-1))
            logp = [log_prob(x, drawn, task.frozen) for x in (factors, task.factors)]
            kl.append(logp[0] - logp[1])
        error = np.std(rewards) / np.size(rewards) ** 0.5
        return {"reward": np.mean(rewards), "error": error, "kl": np.mean(kl)}

    key, results = jax.random.key(1), {"start": evaluate(task.factors)}
    factors, history = rl.train_dar(
        sample_fn,
        log_prob_fn,
        reward_fn,
        task.factors,
        OPTIMIZER,
        key=key,
        num_steps=num_steps,
        args=(task.frozen,),
        progress=True,
    )
    results["DAR"] = evaluate(factors) | {"history": np.asarray(history["reward"])}
    print(f"DAR clipped {history['clipped_share'].mean():.0%} of its weights")

    factors, state, rewards = task.factors, OPTIMIZER.init(task.factors), []
    for i in trange(num_steps, desc="GRPO"):
        samples = sample_fn(factors, jax.random.fold_in(key, i), task.frozen)
        factors, state, reward = grpo_step(factors, state, samples, task.frozen)
        rewards.append(float(reward))
    return results | {"GRPO": evaluate(factors) | {"history": rewards}}
