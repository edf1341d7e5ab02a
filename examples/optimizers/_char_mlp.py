"""A small character-level language model, on which optimizers are compared."""

import pathlib
import sys
from pydoc_data import topics
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

sys.path.append(str(pathlib.Path(__file__).parents[1]))
from _common import minimize

Params = dict[str, Array]
_CONTEXT, _EMBEDDING, _WIDTH, _BATCH = 8, 16, 128, 128


class Corpus(NamedTuple):
    train: Array
    validation: Array
    vocabulary: int


def load_corpus(path: str | pathlib.Path | None) -> Corpus:
    """Reads a file's bytes, or else the language reference that comes with Python."""
    if path is None:
        text = " ".join("".join(topics.topics.values()).split()).encode()
    else:
        text = pathlib.Path(path).read_bytes()
    if len(text) < 1000:
        raise SystemExit(f"{path} must hold at least 1000 bytes, got {len(text)}.")
    symbols, tokens = np.unique(np.frombuffer(text, np.uint8), return_inverse=True)
    train, validation = np.split(tokens, [int(0.9 * len(tokens))])
    return Corpus(jnp.asarray(train), jnp.asarray(validation), len(symbols))


def schedule(peak: float | Array, steps: int) -> optax.Schedule:
    """`optax.warmup_cosine_decay_schedule` down to a tenth, for a traced peak too."""
    warm_up = steps // 20
    rising = optax.linear_schedule(0, peak, warm_up)
    falling = optax.cosine_decay_schedule(peak, steps - warm_up, alpha=0.1)
    return optax.join_schedules([rising, falling], [warm_up])


def init(key: Array, vocabulary: int) -> Params:
    layers = {
        "embedding": ((vocabulary, _EMBEDDING), 1.0),
        "first": ((_CONTEXT * _EMBEDDING, _WIDTH), (_CONTEXT * _EMBEDDING) ** -0.5),
        "second": ((_WIDTH, _WIDTH), _WIDTH**-0.5),
        "head": ((_WIDTH, vocabulary), 0.1 * _WIDTH**-0.5),
    }
    keys = dict(zip(layers, jax.random.split(key, len(layers)), strict=True))
    return {
        name: deviation * jax.random.normal(keys[name], shape)
        for name, (shape, deviation) in layers.items()
    }


def loss(params: Params, tokens: Array, starts: Array) -> Array:
    """Returns the mean cross-entropy of the character after each window."""
    x = params["embedding"][tokens[starts[:, None] + jnp.arange(_CONTEXT)]]
    x = jax.nn.relu(x.reshape(len(starts), -1) @ params["first"])
    logits = jax.nn.relu(x @ params["second"]) @ params["head"]
    targets = tokens[starts + _CONTEXT]
    return optax.softmax_cross_entropy_with_integer_labels(logits, targets).mean()


def batch_starts(corpus: Corpus, key: Array) -> Array:
    return jax.random.randint(key, (_BATCH,), 0, len(corpus.train) - _CONTEXT)


def validation_loss(params: Params, corpus: Corpus) -> Array:
    starts = jnp.arange(0, len(corpus.validation) - _CONTEXT, 13)
    return loss(params, corpus.validation, starts)


def train(
    optimizer: optax.GradientTransformation, corpus: Corpus, key: Array, steps: int
) -> Params:
    def loss_fn(params: Params, key: Array) -> Array:
        return loss(params, corpus.train, batch_starts(corpus, key))

    keys = jax.random.split(key, steps + 1)
    return minimize(loss_fn, optimizer, init(keys[0], corpus.vocabulary), keys[1:])
