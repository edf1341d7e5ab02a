"""Facts, the adapter through which a model is edited, and the scores of an edit."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxopt_suite._core import checks

_BATCH = 32  # rows in one call of the model


@dataclasses.dataclass(frozen=True)
class Fact:
    """A request that a prompt be continued by a target.

    Attributes:
        prompt: Such as "The Eiffel Tower is in". It is read exactly as it is given.
        subject: The part of the prompt that the fact is about: "Eiffel Tower". Its
            first occurrence as a whole word counts, or else its first.
        target: One word or several, such as "Rome". A space is put before it, unless
            the prompt ends in white space, as a chat's does.
        paraphrases: Other prompts that should lead to the target. Only scored.
        neighbors: Prompts whose answer should stay as it is. Only scored.
    """

    prompt: str
    subject: str
    target: str
    paraphrases: Sequence[str] = ()
    neighbors: Sequence[str] = ()


class FactScores(NamedTuple):
    """Fractions from 0 to 1, or NaN where there was nothing to score.

    Attributes:
        efficacy: Of the prompts whose greedy continuation is the whole target.
        prefixed: The same after an unrelated sentence.
        paraphrase: The same for the paraphrases.
        locality: Of the neighbours whose likeliest next token did not change.
        missed: The indices of the facts that count against `efficacy`.
    """

    efficacy: float
    prefixed: float
    paraphrase: float
    locality: float
    missed: tuple[int, ...]

    def __repr__(self) -> str:
        scores = (f"{k}={x:.3f}" for k, x in self._asdict().items() if k != "missed")
        return f"FactScores({', '.join(scores)})"


class Context(NamedTuple):
    """A prompt and its target, less the last token, and the subject's last position."""

    tokens: list[int]
    subject: int
    target: list[int]


def strings(name: str, value: Any) -> None:
    """Accepts a list of strings, but not one string."""
    listed = isinstance(value, Sequence) and not isinstance(value, str)
    if not listed or not all(isinstance(x, str) for x in value):
        raise TypeError(f"{name} must be a list of strings, got {value!r:.60}.")


def check_facts(facts: Any) -> None:
    """Accepts a list of facts, and names the one that cannot be written."""
    if not isinstance(facts, Sequence) or not facts:
        raise ValueError(
            f"facts must be a list of one Fact or more, got {facts!r:.60}."
        )
    for i, fact in enumerate(facts):
        checks.instance(f"facts[{i}]", fact, Fact, "a Fact")
        for field in ("prompt", "subject", "target"):
            text = getattr(fact, field)
            if not isinstance(text, str) or not text.strip():
                raise ValueError(f"facts[{i}].{field} must be some text, got {text!r}.")
        strings(f"facts[{i}].paraphrases", fact.paraphrases)
        strings(f"facts[{i}].neighbors", fact.neighbors)
        if fact.subject.strip() not in fact.prompt:
            raise ValueError(
                f"The subject of facts[{i}] must be in its prompt, got "
                f"{fact.subject!r} and {fact.prompt!r}."
            )


class Form(NamedTuple):
    """One way in which a model is given text: after a start token, or without."""

    tokenizer: Any
    start: int | None

    def encode(self, text: str) -> list[int]:
        """Returns a text's tokens. One that spells out the start token gets none."""
        tokens = [*self.tokenizer.encode(text)]
        start = self.start
        return tokens if start is None or tokens[:1] == [start] else [start, *tokens]


def forms_of(tokenizer: Any, add_start_token: bool | None) -> list[Form]:
    """Returns the forms in which a model will be used, the usual one first."""
    start = getattr(tokenizer, "start_token", None)
    plain, started = Form(tokenizer, None), Form(tokenizer, start)
    if add_start_token is not None:
        return [started if checks.flag("add_start_token", add_start_token) else plain]
    if start is None:
        return [plain]
    expected = getattr(tokenizer, "adds_start_token", True)
    return [started, plain] if expected else [plain, started]


def _target(form: Form, prompt: str, fact: Fact) -> tuple[list[int], list[int]]:
    tokens, target = form.encode(prompt), fact.target.strip()
    if prompt[-1:].isspace():  # apart, or the target's first token would absorb a space
        whole = [*tokens, *form.tokenizer.encode(target)]
    else:
        whole = form.encode(f"{prompt} {target}")
    return whole[:-1], whole[len(tokens) :]


def context(form: Form, fact: Fact, prefix: str) -> Context:
    """Tokenizes a fact after a prefix. A whole word is preferred as the subject."""
    subject, prompt = fact.subject.strip(), fact.prompt
    starts = [i for i in range(len(prompt)) if prompt.startswith(subject, i)]
    around = f" {prompt} "
    start = min(
        starts,
        key=lambda i: around[i].isalnum() + around[i + len(subject) + 1].isalnum(),
    )
    lead = f"{prefix.rstrip()} " if prefix else ""
    tokens, target = _target(form, lead + prompt, fact)
    # All positions attend to the first, whose state is an outlier: the next serves.
    position = max(len(form.encode(lead + prompt[: start + len(subject)])) - 1, 1)
    return Context(tokens, min(position, len(tokens) - len(target)), target)


@eqx.filter_jit
def _likeliest(adapter: Any, model: Any, tokens: Array, ends: Array) -> Array:
    def state(tokens: Array, end: Array) -> Array:
        return adapter.resume(model, adapter.activations(model, tokens, 0)[1], 0)[end]

    logits = adapter.logits(model, jax.vmap(state)(tokens, ends))
    return jnp.where(jnp.isnan(logits).any(-1), -1, logits.argmax(-1))


def score_facts(
    edited: Any,
    original: Any,
    tokenizer: Any,
    facts: Sequence[Fact],
    *,
    prefix: str | None = "It rained all day.",
    add_start_token: bool | None = None,
    adapter: Any = None,
) -> FactScores:
    """Scores a model strictly: its greedy output must be the target. Runs on the host.

    Args:
        edited: The model to score.
        original: The model whose answers to the neighbours should have stayed.
        tokenizer: As for `edit_facts`.
        facts: A list of `Fact`.
        prefix: The unrelated sentence for the score `prefixed`, or None to skip it.
        add_start_token: As for `edit_facts`. By default a prompt counts only if it
            holds both with the start token and without.
        adapter: An `Adapter`. By default the model's own methods.

    Examples:
        >>> from jaxopt_suite import editing
        >>> editing.score_facts(edited, model, tokenizer, facts)  # doctest: +SKIP
    """
    adapter = adapter_for(edited, adapter)
    check_facts(facts)
    forms = forms_of(tokenizer, add_start_token)

    def answers(model: Any, rows: list[list[int]]) -> np.ndarray:
        fn = functools.partial(_likeliest, adapter, model)
        found = at_row_ends(fn, rows) if rows else np.zeros(0)
        if (found < 0).any():
            raise FloatingPointError(
                "A model's logits are NaN. Check its weights, and that the tokenizer "
                "is the model's."
            )
        return found

    def hits(pairs: list[tuple[str, Fact]], forms: list[Form]) -> np.ndarray:
        rows, wanted, owners = [], [], []
        for (i, (prompt, fact)), form in itertools.product(enumerate(pairs), forms):
            tokens, target = _target(form, prompt, fact)
            rows += [tokens[: len(tokens) - j] for j in range(len(target))]
            wanted += target[::-1]
            owners += [i] * len(target)
        wrong = np.array(owners, int)[answers(edited, rows) != wanted]
        return np.bincount(wrong, minlength=len(pairs)) == 0

    near = [form.encode(x) for fact in facts for x in fact.neighbors for form in forms]
    unchanged = answers(edited, near) == answers(original, near)
    found = (
        hits([(fact.prompt, fact) for fact in facts], forms),
        hits([(f"{prefix} {x.prompt}", x) for x in facts if prefix], forms[:1]),
        hits([(text, fact) for fact in facts for text in fact.paraphrases], forms),
        unchanged.reshape(-1, len(forms)).all(1),
    )
    a, b, c, d = (float(x.mean()) if len(x) else np.nan for x in found)
    return FactScores(a, b, c, d, tuple(np.flatnonzero(~found[0]).tolist()))


class Adapter(Protocol):
    """Four functions through which `edit_facts` uses a causal language model.

    Any hashable object that has them will do, and by default it is the model's class,
    as with `pretrained.LanguageModel`. They take one sequence, and `layer` is static.

    A fifth is optional, and makes editing several times faster:
    `remember(model, hidden, layer)` returns a cache, with which
    `resume(model, hidden[start:stop], layer, cache, start)` runs those positions alone.
    """

    def activations(self, model: Any, tokens: Array, layer: int) -> tuple[Array, Array]:
        """Returns the input of a block's last linear map, and the block's output.

        They are the keys (T, key size) and the hidden states (T, width).
        """
        ...

    def resume(self, model: Any, hidden: Array, layer: int) -> Array:
        """Takes a block's output through the rest of the model, but for `logits`."""
        ...

    def logits(self, model: Any, hidden: Array) -> Array:
        """Turns some rows of the result of `resume` into logits."""
        ...

    def add_to_projection(self, model: Any, layer: int, change: Array) -> Any:
        """Returns a model whose block adds `keys @ change` to its output."""
        ...


def adapter_for(model: Any, adapter: Any) -> Any:
    """Accepts an adapter, or None for the model's own methods."""
    adapter = type(model) if adapter is None else adapter
    for name in ("activations", "resume", "logits", "add_to_projection"):
        if not callable(getattr(adapter, name, None)):
            raise TypeError(
                f"adapter, or else the model, must have a function {name}, got "
                f"{adapter!r}. See editing.Adapter for what a model needs."
            )
    return adapter


def rounded(length: int) -> int:
    """Rounds up to 4, 6, 8, 12, 16, 24 and so on, so that few shapes are compiled."""
    power = max(4, 1 << (int(length) - 1).bit_length())
    return 3 * power // 4 if 4 < length <= 3 * power // 4 else power


def padded(rows: Sequence[Sequence[int]], length: int) -> np.ndarray:
    """Pads on the right, which a causal model cannot see."""
    return np.array([[*row, *[0] * (length - len(row))] for row in rows], np.int32)


def batches(rows: Sequence[Sequence[int]]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields the indices and tokens of rows of like length. Spare rows fill a batch."""
    order = np.argsort([len(row) for row in rows], kind="stable")
    for start in range(0, len(rows), _BATCH):
        chosen = order[start : start + _BATCH]
        filled = [rows[i] for i in np.resize(chosen, _BATCH).tolist()]
        yield chosen, padded(filled, rounded(len(rows[chosen[-1]])))


def at_row_ends(fn: Callable[[Any, Any], Any], rows: Sequence[Sequence[int]]) -> Any:
    """Calls `fn(tokens, last positions)` in batches, and joins the results in order."""
    parts, order = [], []
    for chosen, tokens in batches(rows):
        ends = np.resize([len(rows[i]) - 1 for i in chosen], _BATCH)
        cut = functools.partial(lambda n, x: np.asarray(x)[:n], len(chosen))
        parts.append(jax.tree.map(cut, fn(tokens, ends)))
        order.extend(chosen)
    return jax.tree.map(lambda *x: np.concatenate(x)[np.argsort(order)], *parts)
