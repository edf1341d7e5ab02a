"""SPRIG in one call, for a Python function of a prompt's text."""

import dataclasses
import math
import numbers
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxopt_suite._core import checks
from jaxopt_suite.search._sprig._components import paraphrases as own_paraphrases
from jaxopt_suite.search._sprig._components import prompt_components
from jaxopt_suite.search._sprig._method import Sprig

# Batches in a row without a new prompt, after which the pool counts as exhausted.
_PATIENCE = 20


@dataclasses.dataclass(frozen=True)
class PromptResult:
    """What `optimize_prompt` found.

    Attributes:
        prompt: The best text.
        components: Its parts, in order.
        score: Its score. The best of many is biased upward: test it on other questions.
        scores: Every prompt tried, in order, with NaN for a failed trial.
        calls: How often the score function ran, which leaves out the cache's hits.
    """

    prompt: str
    components: tuple[str, ...]
    score: float
    scores: dict[str, float] = dataclasses.field(repr=False)
    calls: int


def _texts(name: str, value: Any) -> list[str]:
    if isinstance(value, Mapping):
        return [text for group in value.values() for text in _texts(name, group)]
    expected = "a list of strings"
    if isinstance(value, str):
        raise TypeError(f"{name} must be {expected}, got one string.")
    checks.instance(name, value, Sequence | np.ndarray, expected)
    for text in value:
        checks.instance(f"each of {name}", text, str, "a string")
    return [str(text) for text in value]


class _Pool:
    """The components' texts by number, and `Sprig`'s tables of them. It can grow."""

    def __init__(self, components: Any, paraphrases: Any, merges: Any) -> None:
        self.texts: list[str] = []
        self._numbers: dict[str, int] = {}
        components = prompt_components() if components is None else components
        for text in _texts("components", components):
            self.number(text)
        if not self.texts:
            raise ValueError("components must hold a sentence or more, got none.")
        if paraphrases is None:
            paraphrases = own_paraphrases(self.texts)
        similar = self._rows("paraphrases", paraphrases)
        merged = self._rows("merges", {} if merges is None else merges)
        if few := [self.texts[i] for i, parts in merged.items() if len(parts) < 2]:
            raise ValueError(
                f"merges must list two parts or more, got fewer for {few}."
            )
        self.alternatives = _padded(
            [similar.get(i, []) for i in range(len(self.texts))]
        )
        self.merges = _padded([[i, *parts] for i, parts in merged.items()])

    def number(self, text: str) -> int:
        if text not in self._numbers:
            self._numbers[text] = len(self.texts)
            self.texts.append(text)
        return self._numbers[text]

    def _rows(self, name: str, table: Any) -> dict[int, list[int]]:
        checks.instance(name, table, Mapping, "a dictionary of lists of strings")
        return {
            self.number(text): [self.number(x) for x in _texts(name, table[text])]
            for text in _texts(name, list(table))
        }


def _padded(rows: list[list[int]], width: int = 0) -> np.ndarray | None:
    width = max([width, *map(len, rows)])
    return np.array([x + [-1] * (width - len(x)) for x in rows]) if width else None


def _rewritten(
    genome: list[int],
    pool: _Pool,
    rewrite_fn: Callable[..., str],
    rng: np.random.Generator,
    max_length: int,
) -> list[int]:
    """Lets the user's function write one component of a prompt."""
    n = len(genome)
    kinds = ["add"] * (n < max_length) + ["rephrase"] * (n > 0) + ["merge"] * (n > 1)
    kind = kinds[rng.integers(len(kinds))]
    count = rng.integers(2, min(n, 5) + 1) if kind == "merge" else int(kind != "add")
    start = rng.integers(n - count + 1)
    shown = genome[start : start + count] if count else genome
    text = rewrite_fn(kind, [pool.texts[i] for i in shown])
    checks.instance("the result of rewrite_fn", text, str, "a string")
    return [*genome[:start], pool.number(text), *genome[start + count :]]


def _number(score: Any) -> float:
    if not isinstance(score, numbers.Real):
        score = checks.objective("score_fn", score)
    return float(score) if math.isfinite(score) else math.nan


def optimize_prompt(
    score_fn: Callable[[str], Any],
    components: Sequence[str] | Mapping[str, Sequence[str]] | None = None,
    *,
    max_evaluations: int,
    key: Array,
    cache: MutableMapping[str, float] | None = None,
    method: str = "genetic",
    max_length: int = 8,
    batch_size: int | None = None,
    separator: str = " ",
    paraphrases: Mapping[str, Sequence[str]] | None = None,
    merges: Mapping[str, Sequence[str]] | None = None,
    rewrite_fn: Callable[[str, list[str]], str] | None = None,
    rewrite_rate: float = 0.1,
    progress: bool = False,
) -> PromptResult:
    """Builds the prompt that scores best from a pool of sentences, by `Sprig`.

    It runs on the host, starts with the empty prompt, and scores no text twice.
    Whatever interrupts it, Ctrl-C too, carries the scores so far as `error.scores`. The
    same call with these as `cache` repeats the search for free up to there, and goes
    on.

    Args:
        score_fn: From a text to a number; higher is better. One that is not finite is a
            failed trial.
        components: Sentences, as a list or by category. By default,
            `prompt_components()`.
        max_evaluations: The most distinct prompts to try, those in the cache included.
        key: For the search.
        cache: Scores by text, such as a dictionary or a `shelve`. It is read first, and
            gets each new score at once.
        method: "genetic" or "beam".
        max_length: The most components in a prompt.
        batch_size: Prompts between two fits: by default a tenth of the budget, from 2
            to 20.
        separator: What joins the components.
        paraphrases: For a sentence, those that may replace it. By default, the pairs of
            `prompt_components()` that are both in the pool. New sentences join the
            pool.
        merges: For a sentence, the two or more that it may replace.
        rewrite_fn: Writes a new component as `rewrite_fn(kind, texts)`: for "rephrase"
            and "merge" in place of the texts, and for "add" beside them.
        rewrite_rate: The fraction of the candidates that `rewrite_fn` edits.
        progress: Whether to show a bar.

    Raises:
        RuntimeError: If every trial failed.

    Examples:
        >>> import jax
        >>> from jaxopt_suite import search
        >>> found = search.optimize_prompt(
        ...     lambda text: ("brief" in text) - len(text) / 100,
        ...     ["Be kind.", "Be brief.", "Be bold."],
        ...     max_evaluations=12, max_length=2, key=jax.random.key(0))
        >>> found.prompt
        'Be brief.'
    """
    from tqdm import tqdm

    checks.function("score_fn", score_fn)
    checks.instance("separator", separator, str, "a string")
    checks.scalar("rewrite_rate", rewrite_rate, 0, 1, "[]")
    checks.optional_function("rewrite_fn", rewrite_fn)
    cache = {} if cache is None else cache
    checks.instance("cache", cache, MutableMapping, "a dictionary of scores by text")
    budget = checks.count("max_evaluations", max_evaluations, 1)
    if batch_size is None:
        batch_size = min(max(budget // 10, 2), 20, budget)

    pool = _Pool(components, paraphrases, merges)
    size, spare = len(pool.texts), 0 if rewrite_fn is None else budget
    sprig = Sprig(
        size,
        max_evaluations=budget,
        max_length=max_length,
        batch_size=batch_size,
        population_size=max(200, 2 * checks.count("batch_size", batch_size, 1)),
        method=method,
        alternatives=pool.alternatives,
        merges=pool.merges,
        num_spare_components=spare,
    )
    state = sprig.init(key=key)
    rng = np.random.default_rng(np.asarray(jax.random.key_data(checks.key(key))))
    scores: dict[str, float] = {}
    parts: dict[str, tuple[str, ...]] = {}
    calls = num_repeats = 0
    bar = tqdm(
        total=budget, unit="prompt", disable=not checks.flag("progress", progress)
    )
    try:
        while len(scores) < budget and num_repeats < _PATIENCE:
            genomes, told, num_repeats = [], [], num_repeats + 1
            for row in np.asarray(sprig.ask(state)).tolist():
                if len(scores) == budget:
                    break
                genome = [i for i in row if i >= 0]
                has_slot = len(pool.texts) < size + spare
                if rewrite_fn and scores and has_slot and rng.uniform() < rewrite_rate:
                    genome = _rewritten(genome, pool, rewrite_fn, rng, max_length)
                sentences = tuple(pool.texts[i] for i in genome)
                if (text := separator.join(sentences)) not in scores:
                    if text not in cache:
                        cache[text], calls = _number(score_fn(text)), calls + 1
                    scores[text], parts[text] = _number(cache[text]), sentences
                    num_repeats = 0
                    bar.update()
                genomes.append(genome)
                told.append(scores[text])
            if len(scores) < budget:
                state = sprig.tell(state, _padded(genomes, max_length), np.array(told))
        finite = [text for text, score in scores.items() if not math.isnan(score)]
        if not finite:
            raise RuntimeError(
                f"score_fn gave no finite score in {len(scores)} trials."
            )
    except BaseException as error:
        vars(error)["scores"] = dict(cache)
        error.add_note(
            f"The {len(cache)} scores so far are this error's `scores`. To go on, call "
            "optimize_prompt again with them as `cache`."
        )
        raise
    finally:
        bar.close()
    best = max(finite, key=lambda text: (scores[text], -len(text)))
    return PromptResult(best, parts[best], scores[best], scores, calls)
