"""Three small tasks made by rule, and a chat model's marks on them."""

import itertools
from collections.abc import MutableMapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_suite import pretrained

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GOOD = ["great", "lovely", "superb", "delightful", "excellent", "wonderful"]
BAD = ["awful", "boring", "terrible", "horrible", "dreadful", "poor"]
ANIMALS = "dog cat horse cow lion tiger wolf goat bear fox sheep rabbit"
THINGS = "chair table car spoon lamp rock shoe door book cup train hat"


class Task(NamedTuple):
    labels: tuple[str, str]
    questions: tuple[list[str], list[str]]  # those whose answer is each label


def _reviews(words: list[str]) -> list[str]:
    pairs = itertools.product(("film", "meal"), words)
    return [f"The {a} was {b}. Positive or Negative?" for a, b in pairs]


def _comparisons(sign: int) -> list[str]:
    pairs = [(a, b)[::sign] for a in (9, 8, 7) for b in (1, 2, 3, 4)]
    return [f"Is {a} greater than {b}?" for a, b in pairs]


TASKS = {
    "sentiment": Task(("Positive", "Negative"), (_reviews(GOOD), _reviews(BAD))),
    "animals": Task(
        ("Yes", "No"),
        (
            [f"Is a {x} an animal?" for x in ANIMALS.split()],
            [f"Is a {x} an animal?" for x in THINGS.split()],
        ),
    ),
    "numbers": Task(("Yes", "No"), (_comparisons(1), _comparisons(-1))),
}


def questions(task: str, rows: slice) -> list[tuple[str, str, str]]:
    """Returns (question, right, wrong) for each label, from one fixed shuffle."""
    labels, groups = TASKS[task]
    order = np.random.default_rng(0).permutation(12)[rows]
    return [(groups[k][i], labels[k], labels[1 - k]) for i in order for k in (0, 1)]


@jax.jit
def _remember(model: Any, tokens: Any, mask: Any) -> Any:
    return model.extend(tokens, mask)[1]


@jax.jit
def _log_probs(model: Any, cache: Any, tokens: Any, mask: Any, labels: Any) -> Any:
    last = jax.vmap(lambda x, real: model.extend(x, real, cache)[0][-1])(tokens, mask)
    return jnp.take_along_axis(jax.nn.log_softmax(model.logits(last)), labels, 1)


class Examiner:
    """Runs what comes before the questions once, and shares its keys and values."""

    def __init__(self, prefix_length: int, chunk: int, marks: MutableMapping) -> None:
        self.model = pretrained.load_language_model(MODEL)
        self.tokenizer = pretrained.load_tokenizer(MODEL)
        self.prefix_length, self.chunk, self.marks = prefix_length, chunk, marks

    def __call__(
        self, system: str, task: str, asked: list[tuple[str, str, str]]
    ) -> np.ndarray:
        """Returns the right label's mean log-probability, and how often it leads."""
        if (name := repr((system, task, asked))) not in self.marks:
            self.marks[name] = self._mark(system, task, asked)
        return self.marks[name]

    def _mark(
        self, system: str, task: str, asked: list[tuple[str, str, str]]
    ) -> np.ndarray:
        user = f"{task}\n@" if task else "@"
        turns = [
            {"role": "system", "content": system},
            {"role": "user", "content": user},
        ]
        before, after = self.tokenizer.chat(turns).rsplit("@", 1)
        tokens, mask = self.tokenizer.encode_batch([before], length=self.prefix_length)
        cache, found = _remember(self.model, tokens[0], mask[0]), []
        for start in range(0, len(asked), self.chunk):
            part = asked[start : start + self.chunk]
            texts = [x[0] + after for x in part]
            labels = [[self.tokenizer.encode(y)[0] for y in x[1:]] for x in part]
            batch = self.tokenizer.encode_batch(texts, length=16, side="left")
            found.append(_log_probs(self.model, cache, *batch, np.array(labels)))
        right, wrong = np.concatenate(found).T
        return np.array([right.mean(), (right > wrong).mean()])
