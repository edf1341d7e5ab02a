"""What editing needs of a language model, and running it over rows of any length."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import jax
import numpy as np
from jax import Array

_BATCH = 32  # rows in one call of the model


class Adapter(Protocol):
    """Four functions that open a causal language model to `edit_facts`.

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
                f"{adapter!r}. See "
                "editing.Adapter for what a model needs."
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
