"""Writing many facts into a language model at once."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxopt_suite._core import checks
from jaxopt_suite.editing._adapter import adapter_for, at_row_ends
from jaxopt_suite.editing._alignment import misalignment
from jaxopt_suite.editing._facts import (
    Context,
    Fact,
    FactScores,
    check_facts,
    context,
    encode,
    score_facts,
    strings,
)
from jaxopt_suite.editing._memit import check_layers, key_covariances, memit_update
from jaxopt_suite.editing._residuals import Search, Subjects, optimize_residuals
from jaxopt_suite.editing._shortest import Descent


class EditResult(NamedTuple):
    """What `edit_facts` returns.

    Attributes:
        model: The edited model.
        scores: Its `FactScores`, or None if they were not asked for.
        residuals: What each fact was to add to the last edited block's output.
        misalignment: The mean divergence of the residuals' similarities from the keys'.
        residual_error: How far what the edit really adds is from the residuals, as a
            share of their length.
    """

    model: Any
    scores: FactScores | None
    residuals: np.ndarray
    misalignment: float
    residual_error: float

    def __repr__(self) -> str:
        return f"EditResult({len(self.residuals)} facts, {self.scores})"


@eqx.filter_jit
def _read(adapter: Any, model: Any, layer: int, tokens: Array, ends: Array) -> Any:
    def read(tokens: Array, end: Array) -> list[Array]:
        return [x[end] for x in adapter.activations(model, tokens, layer)]

    return jax.vmap(read)(tokens, ends)


def _at_subjects(
    adapter: Any, model: Any, layer: int, contexts: Sequence[Sequence[Context]]
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the keys, half of them from the bare prompt, and its hidden states."""
    rows = [x.tokens[: x.subject + 1] for fact in contexts for x in fact]
    found = at_row_ends(functools.partial(_read, adapter, model, layer), rows)
    keys, hidden = (x.reshape(len(contexts), -1, x.shape[1]) for x in found)
    prefixed = keys[:, 1:] if keys.shape[1] > 1 else keys
    return (keys[:, 0] + prefixed.mean(1)) / 2, hidden[:, 0]


def _refuse_conflicts(facts: Sequence[Fact]) -> None:
    first: dict[str, int] = {}
    for i, fact in enumerate(facts):
        j = first.setdefault(fact.prompt.strip(), i)
        if facts[j].target.strip() != fact.target.strip():
            raise ValueError(
                f"facts[{j}] and facts[{i}] must agree on {fact.prompt!r}, got "
                f"{facts[j].target!r} and {fact.target!r}."
            )


def edit_facts(
    model: Any,
    tokenizer: Any,
    facts: Sequence[Fact],
    keep: Sequence[str] | Mapping[int, Any],
    *,
    layers: Sequence[int],
    method: str = "eamet",
    covariance_weight: float = 3000.0,
    radius: float = 1.5,
    radius_unit: str = "hidden",
    alignment_weights: tuple[float, float] | None = None,
    keep_weight: float = 0.0625,
    prefixes: Sequence[str] = ("I agree.", "Here is the news:"),
    contexts_per_step: int = 1,
    max_steps: int = 60,
    shorten_steps: int = 12,
    target_probability: float = 0.5,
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

    with the cosines taken to the earlier facts. It keeps the shortest r that made the
    target likely. Then `memit_update` spreads the residuals over the layers. From
    "EAMET: Robust Massive Model Editing via Embedding Alignment Optimization" (arXiv
    2505.11876). It drives compiled steps from the host.

    Args:
        model: A causal language model. It is not changed.
        tokenizer: Has `encode(text)`, which returns a list of tokens, and may have a
            `start_token`, which is then put first.
        facts: A list of `Fact`. Those with one subject share a residual.
        keep: Texts on which the model should not change, or their `key_covariances`.
        layers: The blocks to edit, counted from 0. The model's last cannot serve.
        method: "eamet", or "memit" for no alignment terms and all else equal.
        covariance_weight: More of it gives more locality and less efficacy.
        radius: The longest residual, in `radius_unit`.
        radius_unit: The length of the subject's "hidden" state, or of its "key".
        alignment_weights: EAMET's a and b. By default the paper's 2 and 8.
        keep_weight: See above. At 0 its term is not computed.
        prefixes: Texts after which each prompt is also seen, to make the edit robust.
        contexts_per_step: How many of a prompt's contexts a step takes, in turn.
        max_steps: The most steps for each fact.
        shorten_steps: The steps that it spends, once it holds, on a shorter residual.
        target_probability: A fact holds when each token of its target is this likely.
            More gives sturdier edits and less locality. At 1 all steps are taken.
        optimizer: An optax optimizer, or the length of a step along the gradient, as a
            share of the hidden state's.
        block_size: How many facts are optimised together.
        init: An earlier result for the same facts, whose residuals are the start. With
            `max_steps=0`, another `covariance_weight` is tried cheaply.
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
    if alignment_weights is None:
        alignment_weights = (2.0, 8.0) if method == "eamet" else (0.0, 0.0)
    elif method == "memit" or np.shape(alignment_weights) != (2,):
        raise ValueError(
            "alignment_weights must be two numbers, or None for memit, got "
            f"{alignment_weights}."
        )
    for weight in alignment_weights:
        checks.scalar("alignment_weights", weight)
    per_step = checks.count("contexts_per_step", contexts_per_step, 1)
    checks.in_range("contexts_per_step", per_step, 1, len(prefixes) + 1, "[]")
    block_size, last = checks.count("block_size", block_size, 1), layers[-1]
    if last + 1 == getattr(model, "num_layers", None):
        raise ValueError(f"layers must leave a block above them, got {list(layers)}.")
    if not isinstance(optimizer, optax.GradientTransformation):
        checks.scalar("optimizer", optimizer, ends="()")
    descent = Descent(
        optimizer if isinstance(optimizer, tuple) else jnp.float32(optimizer),
        jnp.asarray(checks.count("max_steps", max_steps)),
        jnp.asarray(checks.count("shorten_steps", shorten_steps)),
    )
    search = Search(
        last,
        per_step,
        descent,
        jnp.asarray(
            checks.scalar("target_probability", target_probability, 0, 1, "(]")
        ),
        checks.scalar("keep_weight", keep_weight) if keep_weight else None,
        jnp.asarray(alignment_weights, jnp.float32),
    )

    contexts = [[context(tokenizer, x, p) for p in ("", *prefixes)] for x in facts]
    keys, hidden = _at_subjects(adapter, model, last, contexts)
    if not isinstance(keep, Mapping):
        strings("keep", keep)
        options = {"adapter": adapter, "progress": progress}
        keep = key_covariances(model, tokenizer, keep, layers, **options)
    if not set(layers) <= set(keep):
        raise ValueError(f"keep must have the layers {layers}, got {tuple(keep)}.")
    sizes = {
        "key": np.linalg.norm(keys, axis=1),
        "hidden": np.linalg.norm(hidden, axis=1),
    }
    residuals = np.zeros_like(hidden)
    if init is not None:
        checks.instance("init", init, EditResult, "an EditResult")
        checks.shape("init.residuals", jnp.asarray(init.residuals), *hidden.shape)
        residuals = init.residuals
    if max_steps:
        bare = [encode(tokenizer, fact.subject.strip()) for fact in facts]
        subjects = Subjects(keys, sizes["hidden"], radius * sizes[radius_unit])
        problem = contexts, bare, residuals, subjects
        residuals = optimize_residuals(
            adapter, model, *problem, search, block_size, progress
        )

    edited, prompts = model, [fact[:1] for fact in contexts]
    now_keys, now = keys, hidden
    for done, layer in enumerate(layers):
        if len(layers) > 1:
            now_keys, output = _at_subjects(adapter, edited, layer, contexts)
            now = output if layer == last else now
        share = (hidden + residuals - now) / (len(layers) - done)
        change = memit_update(now_keys, share, keep[layer], covariance_weight)
        if not np.isfinite(change).all():
            raise FloatingPointError(
                f"The change of layer {layer} is not finite. Check the weights, that "
                "the tokenizer is the model's, and that keep is positive definite."
            )
        edited = adapter.add_to_projection(edited, layer, change)
        if layer not in layers[-2:-1]:  # else the next round reads it with its keys
            now = _at_subjects(adapter, edited, last, prompts)[1]

    errors = np.linalg.norm([now - hidden - residuals, residuals], axis=2)
    scores = (
        score_facts(edited, model, tokenizer, facts, adapter=adapter) if score else None
    )
    error = float(errors[0].sum() / errors[1].sum()) if errors[1].any() else 0.0
    return EditResult(
        edited, scores, residuals, float(misalignment(keys, residuals)), error
    )
