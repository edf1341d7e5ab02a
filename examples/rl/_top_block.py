"""A language model made cheap to tune on a CPU.

Only the top block has LoRA factors that move, so the blocks below run once for each
text. And the vocabulary is cut down to the tokens of the data.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import _dialogue
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from tqdm import tqdm, trange

from jaxopt_suite import io, pretrained, rl

BATCH = 8
_TARGETS = "query", "value", "output", "up", "down"


class Answers(NamedTuple):
    """Prompts with their answers, padded on the right. `mask` marks the answers."""

    hidden: Any
    tokens: Any
    mask: Any


class Task(NamedTuple):
    """A policy to start from, and the pairs. Axis 1 holds chosen, then rejected."""

    factors: Any
    frozen: pretrained.LanguageModel
    vocabulary: np.ndarray
    prompts: list[str]
    answers: Answers
    scores: np.ndarray | None
    train: np.ndarray
    test: np.ndarray


def take(tree: Any, index: Any) -> Any:
    return jax.tree.map(lambda x: x[index], tree)


@jax.jit
def lower_blocks(model: pretrained.LanguageModel, tokens: Array) -> Array:
    def run(row: Array) -> Array:
        return model.activations(row, model.num_layers - 2)[1]

    return jnp.vectorize(run, signature="(t)->(t,d)")(tokens)


@jax.jit
def token_log_probs(factors: Any, answers: Answers, frozen: Any) -> Array:
    model = eqx.combine(factors, frozen)

    def run(hidden: Array) -> Array:
        return model.logits(model.resume(hidden, model.num_layers - 2))

    logits = jnp.vectorize(run, signature="(t,d)->(t,v)")(answers.hidden[..., :-1, :])
    return rl.token_log_probs(logits, answers.tokens[..., 1:], answers.mask[..., 1:])


def log_prob(factors: Any, answers: Answers, frozen: Any) -> Array:
    return token_log_probs(factors, answers, frozen).sum(-1)


def in_batches(fn: Callable[[np.ndarray], Any], rows: np.ndarray, name: str) -> Any:
    """Calls a function of `BATCH` rows until all are done, and joins the results."""
    batches = np.resize(rows, (-(-len(rows) // BATCH), BATCH))
    found = [jax.device_get(fn(x)) for x in tqdm(batches, name, leave=False)]
    return jax.tree.map(lambda *x: np.concatenate(x)[: len(rows)], *found)


def log_probs_of(task: Task, factors: Any, rows: np.ndarray) -> np.ndarray:
    """Returns the summed log-probabilities of some pairs, shape (rows, 2)."""
    return in_batches(
        lambda x: log_prob(factors, take(task.answers, x), task.frozen), rows, "scoring"
    )


@jax.jit
def _pull_back(factors: Any, answers: Answers, frozen: Any) -> tuple[Array, Any]:
    return jax.vjp(lambda factors: log_prob(factors, answers, frozen), factors)


@jax.jit
def _step(factors: Any, state: Any, back: Any, slopes: Array, rate: float) -> Any:
    updates, state = optax.adam(rate).update(back(slopes)[0], state)
    return optax.apply_updates(factors, updates), state


def fit(
    task: Task, loss_fn: Callable[..., Array], data: Any, rate: float, name: str
) -> tuple[Any, list[float]]:
    """Runs one epoch of Adam on `loss_fn(logp, lengths, data)`, for batches of pairs.

    The model is differentiated apart from the loss, so it compiles once for all losses.
    """
    factors, state, losses = task.factors, optax.adam(rate).init(task.factors), []
    slope_fn = jax.jit(jax.value_and_grad(lambda *x: loss_fn(*x).mean()))
    order = np.random.default_rng(0).permutation(task.train)
    for i in trange(len(order) // BATCH, desc=name, leave=False):
        rows = order[i * BATCH : (i + 1) * BATCH]
        answers = take(task.answers, rows)
        logp, back = _pull_back(factors, answers, task.frozen)
        loss, slopes = slope_fn(logp, answers.mask.sum(-1), take(data, rows))
        factors, state = _step(factors, state, back, slopes, rate)
        losses.append(float(loss))
    return factors, losses


def _with_lora(model: pretrained.LanguageModel) -> tuple[Any, Any]:
    tuned = pretrained.add_lora(model, 8, targets=_TARGETS, key=jax.random.key(0))
    return pretrained.split_lora(tuned)


def prepare(name: str, pairs: io.PreferencePairs, max_tokens: int) -> Task:
    """Loads the model, and tunes it on both answers of each pair, with no label."""
    model = pretrained.load_language_model(name)
    tokenizer = pretrained.load_tokenizer(name)
    stop = tokenizer.stop_token
    if stop is None:
        raise SystemExit(f"{name} has no token that ends a text.")
    tokens = np.full((len(pairs.prompt), 2, max_tokens), stop)
    mask, fits = np.zeros(tokens.shape, bool), np.ones(len(tokens), bool)
    for i, (prompt, *answers) in enumerate(zip(*pairs[:3], strict=True)):
        start = tokenizer.encode(_dialogue.shorten(prompt))
        for j, answer in enumerate(answers):
            row = [*start, *tokenizer.encode(answer), stop]
            fits[i] &= len(row) <= max_tokens
            if fits[i]:
                tokens[i, j, : len(row)], mask[i, j, len(start) : len(row)] = row, True
    kept = np.flatnonzero(fits)
    held_out = np.array([pairs.extra[i].get("split") == "test" for i in kept], bool)
    if not held_out.any():
        held_out = np.random.default_rng(0).permutation(len(kept)) % 4 == 0
    train, test = np.flatnonzero(~held_out), np.flatnonzero(held_out)
    print(f"{len(kept)} of {len(fits)} pairs fit in {max_tokens} tokens:", end=" ")
    print(f"{len(train)} to train on, {len(test)} held out")
    if len(train) < BATCH:
        raise SystemExit(f"Training needs {BATCH} pairs: raise --max-tokens.")

    vocabulary = np.union1d(tokens[kept], [stop])
    tokens = np.searchsorted(vocabulary, tokens[kept]).astype(np.int32)
    model = eqx.tree_at(
        lambda m: (m.embedding, m.head),
        model,
        take((model.embedding, model.head), vocabulary),
        is_leaf=lambda x: x is None,
    )
    rows = np.arange(len(kept))
    hidden = in_batches(lambda x: lower_blocks(model, tokens[x]), rows, "lower blocks")
    scores = None
    if pairs.score_chosen is not None and pairs.score_rejected is not None:
        scores = np.transpose([pairs.score_chosen, pairs.score_rejected])[kept]
    prompts = [pairs.prompt[i] for i in kept]
    answers = Answers(hidden, tokens, mask[kept])
    task = Task(*_with_lora(model), vocabulary, prompts, answers, scores, train, test)

    factors, _ = fit(task, lambda logp, n, _: -logp / n, None, 5e-3, "supervised")
    factors, frozen = _with_lora(
        pretrained.merge_lora(eqx.combine(factors, task.frozen))
    )
    return task._replace(factors=factors, frozen=frozen)
