"""EAMET: writing many facts into a language model at once.

"EAMET: Robust Massive Model Editing via Embedding Alignment Optimization", arXiv
2505.11876.

Let s_j be the cosine of a fact's key with that of an earlier fact j, and c_j the cosine
of their residuals. With p = softmax(s / T) and q = softmax(c / T), its residual r
minimises

    -log P(target | r) + a KL(p || q) + b sum_j w_j (s_j - c_j)^2,

where w is p on the nearest keys alone. That is `_residuals._optimize`. Then each layer
gets a part R of the residuals, by `_memit.memit_update` with the keys K:

    W <- W + (weight C + K' K)^-1 K' R.

`edit_facts` runs the two stages.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxopt_suite._core import checks
from jaxopt_suite.editing._eamet._facts import (
    Fact,
    FactScores,
    adapter_for,
    check_facts,
    context,
    forms_of,
    score_facts,
    strings,
)
from jaxopt_suite.editing._eamet._memit import (
    Writer,
    at_subjects,
    check_layers,
    key_covariances,
)
from jaxopt_suite.editing._eamet._residuals import (
    Search,
    Subjects,
    blocks_of,
    misalignment,
    optimize_residuals,
)

_ALIGNMENT = 2.0, 8.0  # the paper's weights of the divergence and the squared error


class EditResult(NamedTuple):
    """What `edit_facts` returns.

    Attributes:
        model: The edited model.
        scores: Its `FactScores`, or None if they were not asked for.
        residuals: What each fact was to add to the last edited block's output.
        misalignment: The mean divergence of the residuals' similarities from the keys'.
        residual_error: How far what the update adds is from the residuals, as a
            fraction of their length, before any correction.
    """

    model: Any
    scores: FactScores | None
    residuals: np.ndarray
    misalignment: float
    residual_error: float

    def __repr__(self) -> str:
        return f"EditResult({len(self.residuals)} facts, {self.scores})"


def _refuse_conflicts(facts: Sequence[Fact]) -> None:
    first: dict[str, int] = {}
    for i, fact in enumerate(facts):
        j = first.setdefault(fact.prompt.strip(), i)
        if facts[j].target.strip() != fact.target.strip():
            raise ValueError(
                f"facts[{j}] and facts[{i}] must agree on {fact.prompt!r}, got "
                f"{facts[j].target!r} and {fact.target!r}."
            )


def _alignment_weights(given: Any, method: str) -> Array:
    if given is None:
        given = _ALIGNMENT if method == "eamet" else (0.0, 0.0)
    elif method == "memit" or np.shape(given) != (2,):
        raise ValueError(
            f"alignment_weights must be two numbers, or None for memit, got {given}."
        )
    for weight in given:
        checks.scalar("alignment_weights", weight)
    return jnp.asarray(given, jnp.float32)


def edit_facts(
    model: Any,
    tokenizer: Any,
    facts: Sequence[Fact],
    keep: Sequence[str] | Mapping[int, Any],
    *,
    layers: Sequence[int],
    method: str = "eamet",
    covariance_weight: float = 300.0,
    radius: float = 1.5,
    radius_unit: str = "hidden",
    alignment_weights: tuple[float, float] | None = None,
    keep_weight: float = 0.0625,
    prefixes: Sequence[str] = ("I agree.", "Here is the news:"),
    add_start_token: bool | None = None,
    contexts_per_step: int = 1,
    max_steps: int = 60,
    margin: float = 2.0,
    num_corrections: int = 1,
    optimizer: optax.GradientTransformation | float = 0.06,
    block_size: int = 32,
    init: EditResult | None = None,
    score: bool = True,
    adapter: Any = None,
    progress: bool = False,
) -> EditResult:
    """Writes facts into some MLPs' output matrices, and scores the result.

    First it finds for each subject a residual r, added to the last edited block's
    output at the subject's last token, by descent from 0 on::

        -log p(target) + keep_weight KL(next token after the subject alone)
            + a KL(softmax of key cosines, softmax of residual cosines)
            + b (key cosines - residual cosines)^2

    with the cosines taken to the earlier facts. Then `memit_update` spreads the
    residuals over the layers. From "EAMET: Robust Massive Model Editing via Embedding
    Alignment Optimization" (arXiv 2505.11876). It drives compiled steps from the host.

    Args:
        model: A causal language model. It is not changed.
        tokenizer: Has `encode(text)`, which returns a list of tokens, and may have a
            `start_token`.
        facts: A list of `Fact`. Those with one subject share a residual.
        keep: Texts on which the model should not change, or their `key_covariances`.
        layers: The blocks to edit, counted from 0. The model's last cannot serve.
        method: "eamet", or "memit" for no alignment terms and all else equal.
        covariance_weight: How many tokens of `keep` count against the facts. More of it
            spares those texts, and lowers the efficacy.
        radius: The longest residual, in `radius_unit`.
        radius_unit: The length of the subject's "hidden" state, or of its "key".
        alignment_weights: EAMET's a and b. By default the paper's 2 and 8.
        keep_weight: See above. At 0 its term is not computed.
        prefixes: Texts after which each prompt is also seen, to make the edit robust.
        add_start_token: Whether the model will get its prompts after the start token.
            By default each fact is written and scored both with it and without.
        contexts_per_step: How many of a prompt's contexts a step takes, in turn.
        max_steps: The most steps for each fact.
        margin: A residual stops growing once its targets lead all other tokens by this
            many nats. More gives sturdier edits and less locality. At infinity all
            steps are taken.
        num_corrections: How often the facts that do not hold in the edited model are
            written again, with the others fixed and no alignment.
        optimizer: An optax optimizer, or the length of a step along the gradient, as a
            fraction of the hidden state's.
        block_size: How many facts are optimised together.
        init: An earlier result for the same model, facts and last layer. Its residuals
            are taken as they are, so another `covariance_weight` is tried cheaply.
        score: Whether to call `score_facts`.
        adapter: An `Adapter`. By default the model's own methods.
        progress: Whether to show bars.

    Examples:
        >>> from jaxopt_suite import editing
        >>> facts = [editing.Fact("The Eiffel Tower is in", "Eiffel Tower", "Rome")]
        >>> editing.edit_facts(
        ...     model, tokenizer, facts, texts, layers=[1, 2]
        ... ).scores.efficacy  # doctest: +SKIP
        1.0
    """
    adapter, layers = adapter_for(model, adapter), check_layers(layers)
    check_facts(facts)
    _refuse_conflicts(facts)
    strings("prefixes", prefixes)
    checks.choice("method", method, ("eamet", "memit"))
    checks.choice("radius_unit", radius_unit, ("hidden", "key"))
    checks.scalar("covariance_weight", covariance_weight)
    checks.scalar("radius", radius, ends="()")
    per_step = checks.count("contexts_per_step", contexts_per_step, 1)
    forms = forms_of(tokenizer, add_start_token)
    settings = [(form, "") for form in forms] + [(forms[0], x) for x in prefixes]
    checks.in_range("contexts_per_step", per_step, 1, len(settings), "[]")
    block_size, last = checks.count("block_size", block_size, 1), layers[-1]
    if last + 1 == getattr(model, "num_layers", None):
        raise ValueError(f"layers must leave a block above them, got {list(layers)}.")
    num_corrections = checks.count("num_corrections", num_corrections)
    if isinstance(optimizer, optax.MultiSteps):
        optimizer = optimizer.gradient_transformation()
    if not isinstance(optimizer, optax.GradientTransformation):
        checks.scalar("optimizer", optimizer, ends="()")
    search = Search(
        last,
        per_step,
        optimizer if isinstance(optimizer, tuple) else jnp.float32(optimizer),
        jnp.asarray(checks.count("max_steps", max_steps, 1)),
        jnp.float32(checks.scalar("margin", margin, ends="[]")),
        checks.scalar("keep_weight", keep_weight) if keep_weight else None,
        _alignment_weights(alignment_weights, method),
    )

    contexts = [[context(form, x, lead) for form, lead in settings] for x in facts]
    alone = forms_of(tokenizer, add_start_token is not False)[0]
    bare = [alone.encode(fact.subject.strip()) for fact in facts]
    shared = {"add_start_token": add_start_token, "adapter": adapter}
    keys, hidden = before = at_subjects(adapter, model, last, contexts)
    if not isinstance(keep, Mapping):
        strings("keep", keep)
        keep = key_covariances(
            model, tokenizer, keep, layers, progress=progress, **shared
        )
    if not set(layers) <= set(keep):
        raise ValueError(f"keep must have the layers {layers}, got {tuple(keep)}.")
    lengths = np.linalg.norm(keys if radius_unit == "key" else hidden, axis=1)
    subjects = Subjects(keys, hidden, radius * lengths)
    blocks = list(blocks_of(contexts, bare, block_size))
    if init is None:
        residuals = optimize_residuals(
            adapter, model, blocks, subjects, search, progress
        )
    else:
        checks.instance("init", init, EditResult, "an EditResult")
        checks.shape("init.residuals", init.residuals, *hidden.shape)
        residuals = init.residuals
    writer = Writer(adapter, contexts, layers, keep, covariance_weight)
    edited, now = writer.write(model, before, residuals)
    missed = np.linalg.norm(now.hidden - hidden - residuals, axis=1).sum()
    error = missed / (np.linalg.norm(residuals, axis=1).sum() or 1)
    unaligned = search._replace(alignment=0 * search.alignment)
    for _ in range(num_corrections):
        corrections = optimize_residuals(
            adapter, edited, blocks, subjects, unaligned, progress
        )
        if not corrections.any():
            break
        edited, now = writer.write(edited, now, corrections)

    scores = None
    if score:
        scores = score_facts(edited, model, tokenizer, facts, **shared)
    divergence = float(misalignment(keys, residuals))
    return EditResult(edited, scores, residuals, divergence, float(error))
