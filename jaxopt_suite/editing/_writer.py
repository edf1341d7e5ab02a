"""Reads a model at its facts' subjects, and spreads residuals over its layers."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np
from jax import Array

from jaxopt_suite.editing._adapter import at_row_ends
from jaxopt_suite.editing._facts import Context
from jaxopt_suite.editing._memit import memit_update

# The keys and hidden states of one layer, a row for each fact.
Reading = tuple[np.ndarray, np.ndarray]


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
    return (keys[:, 0] + prefixed.mean(1)) / 2, hidden[:, 0]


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
        wanted, last = top[1] + residuals, self.layers[-1]
        for done, layer in enumerate(self.layers):
            keys, _ = top if layer == last else self._read(model, layer)
            share = (wanted - top[1]) / (len(self.layers) - done)
            change = memit_update(keys, share, self.covariances[layer], self.weight)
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
