"""MEMIT: the closed-form change of a linear map, and its spread over several layers."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from tqdm import tqdm

from jaxopt_suite._core import checks, jit, refuse_derivative
from jaxopt_suite._numerics import matmul, shifted_solve
from jaxopt_suite.editing._eamet._facts import (
    Context,
    adapter_for,
    at_row_ends,
    batches,
    forms_of,
    rounded,
    strings,
)

_PIECE = 64  # the most tokens of a text that are read at once


def memit_update(
    keys: ArrayLike, residuals: ArrayLike, covariance: ArrayLike, weight: ArrayLike
) -> Array:
    """Returns the D that minimises `|keys @ D - residuals|^2 + weight tr(D' C D)`.

    From "Mass-Editing Memory in a Transformer" (ICLR 2023). With fewer facts than the
    size of a key it solves the smaller, dual system. It has no derivative.

    Args:
        keys: Shape (facts, key size). A row of zeros is padding.
        residuals: What each key should add to the output, shape (facts, width).
        covariance: C, the positive definite mean of `k k'` over the keys to leave
            alone.
        weight: How many such keys C stands for.

    Examples:
        >>> from jaxopt_suite import editing
        >>> editing.memit_update([[2.0]], [[5.0]], [[1.0]], 1.0).round(3)
        Array([[2.]], dtype=float32)
    """
    k, r, c = checks.floats(keys=keys, residuals=residuals, covariance=covariance)
    checks.shape("keys", k, "facts", "key size")
    checks.shape("residuals", r, len(k), "width", because="like keys")
    checks.shape("covariance", c, k.shape[1], k.shape[1], because="like keys")
    return _memit_update(k, r, c, jnp.asarray(checks.scalar("weight", weight), k.dtype))


@jit
def _memit_update(*arrays: Array) -> Array:
    k, r, c, weight = refuse_derivative(arrays, "memit_update has no derivative.")
    if len(k) >= len(c):
        return shifted_solve(weight * c + matmul(k.T, k), 0.0, matmul(k.T, r))
    whitened = shifted_solve(c, 0.0, k.T)
    return matmul(whitened, shifted_solve(matmul(k, whitened), weight, r))


def check_layers(layers: Any) -> tuple[int, ...]:
    """Accepts different layers, and returns them in order."""
    if not isinstance(layers, Sequence) or not 0 < len(layers) == len(set(layers)):
        raise ValueError(f"layers must be a list of different layers, got {layers!r}.")
    return tuple(sorted(checks.count("each of layers", x) for x in layers))


@eqx.filter_jit
def _keys(adapter: Any, model: Any, tokens: Any, layer: int) -> Array:
    return jax.vmap(lambda row: adapter.activations(model, row, layer)[0])(tokens)


def _rescaled_first(keys: np.ndarray) -> np.ndarray:
    """Gives the first of a text's keys the mean length of the others."""
    lengths = np.linalg.norm(keys, axis=1)
    return np.vstack([keys[0] * lengths[1:].mean() / (lengths[0] or 1), keys[1:]])


def key_covariances(
    model: Any,
    tokenizer: Any,
    texts: Sequence[str],
    layers: Sequence[int],
    *,
    ridge: float = 0.01,
    add_start_token: bool | None = None,
    adapter: Any = None,
    progress: bool = False,
) -> dict[int, np.ndarray]:
    """Returns for each layer the mean of `k k'` over the tokens of some texts.

    An edit spares what these texts make the model do, so they should be like those that
    it must keep handling, with ten times more tokens than a key has entries. The key of
    position 0 is an outlier, which all later positions attend to: it counts, at the
    mean length of its text's other keys. Long texts are cut into pieces of 64 tokens,
    or fewer if the model's `max_length` asks for it. The sums are kept on the host, in
    float64.

    Args:
        model: A causal language model.
        tokenizer: As for `edit_facts`.
        texts: A list of strings.
        layers: The blocks that will be edited.
        ridge: The fraction of its mean diagonal entry that is added to each diagonal.
        add_start_token: As for `edit_facts`. By default every other text gets it.
        adapter: An `Adapter`. By default the model's own methods.
        progress: Whether to show a bar.

    Examples:
        >>> from jaxopt_suite import editing
        >>> editing.key_covariances(model, tokenizer, texts, [1, 2])  # doctest: +SKIP
    """
    adapter, layers = adapter_for(model, adapter), check_layers(layers)
    strings("texts", texts)
    checks.scalar("ridge", ridge)
    forms = forms_of(tokenizer, add_start_token)
    rows = [forms[i % len(forms)].encode(text) for i, text in enumerate(texts)]
    limit = getattr(model, "max_length", _PIECE)
    step = max((n for n in range(_PIECE) if rounded(n + 1) <= limit), default=1)
    rows = [[x[0], *x[i : i + step]] for x in rows for i in range(1, len(x), step)]
    if not rows:
        raise ValueError(
            f"A text to keep must have two tokens or more, got {texts!r:.60}."
        )
    sums: dict[int, Any] = {}
    bar = tqdm(list(batches(rows)), "key_covariances", disable=not progress)
    for chosen, tokens in bar:
        for layer in layers:
            keys = np.asarray(_keys(adapter, model, tokens, layer), np.float32)
            real = np.vstack(
                [_rescaled_first(keys[j, : len(rows[i])]) for j, i in enumerate(chosen)]
            )
            if layer not in sums:
                sums[layer] = np.zeros((real.shape[1],) * 2)
            sums[layer] += real.T @ real
    count = sum(map(len, rows))
    return {
        layer: ((x + ridge * x.diagonal().mean() * np.eye(len(x))) / count).astype("f4")
        for layer, x in sums.items()
    }


class Reading(NamedTuple):
    """One layer at the subjects, with a row for each fact."""

    keys: np.ndarray
    hidden: np.ndarray


@eqx.filter_jit
def _read(adapter: Any, model: Any, layer: int, tokens: Array, ends: Array) -> Any:
    def read(tokens: Array, end: Array) -> list[Array]:
        return [x[end] for x in adapter.activations(model, tokens, layer)]

    return jax.vmap(read)(tokens, ends)


def at_subjects(
    adapter: Any, model: Any, layer: int, contexts: Sequence[Sequence[Context]]
) -> Reading:
    """Returns the keys, half of them from the bare prompt, and its hidden states."""
    rows = [x.tokens[: x.subject + 1] for fact in contexts for x in fact]
    found = at_row_ends(functools.partial(_read, adapter, model, layer), rows)
    keys, hidden = (x.reshape(len(contexts), -1, x.shape[1]) for x in found)
    prefixed = keys[:, 1:] if keys.shape[1] > 1 else keys
    return Reading((keys[:, 0] + prefixed.mean(1)) / 2, hidden[:, 0])


class Writer(NamedTuple):
    """MEMIT's update of several layers, from the lowest up."""

    adapter: Any
    contexts: Sequence[Sequence[Context]]
    layers: tuple[int, ...]
    covariances: Mapping[int, Any]
    weight: float

    def write(
        self, model: Any, top: Reading, residuals: np.ndarray
    ) -> tuple[Any, Reading]:
        """Takes and returns a model with the reading of the last of the layers."""
        wanted, last = top.hidden + residuals, self.layers[-1]
        for done, layer in enumerate(self.layers):
            keys = (top if layer == last else self._read(model, layer)).keys
            part = (wanted - top.hidden) / (len(self.layers) - done)
            change = memit_update(keys, part, self.covariances[layer], self.weight)
            if not np.isfinite(change).all():
                raise FloatingPointError(
                    f"The change of layer {layer} is not finite. Check the weights, "
                    "that the tokenizer is the model's, and that keep is positive "
                    "definite."
                )
            model = self.adapter.add_to_projection(model, layer, change)
            top = self._read(model, last)
        return model, top

    def _read(self, model: Any, layer: int) -> Reading:
        return at_subjects(self.adapter, model, layer, self.contexts)
