"""Black boxes to maximise, each with a proposal and a poor first data set."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxopt_suite import search

WORD = [ord(letter) - ord("A") for letter in "ALOHA"]
PLACES = 4 ** np.arange(7, -1, -1)


class Landscape(NamedTuple):
    f: Callable[..., Array]
    args: tuple[Any, ...]
    proposal: Any
    starts: np.ndarray  # the first data are drawn from these rows
    num_starts: int


def _closeness(word: Array) -> Array:
    """Minus the edit distance to ALOHA."""
    row: list[Any] = list(range(len(WORD) + 1))
    for i, letter in enumerate(word):
        above, row = row, [i + 1]
        for j, wanted in enumerate(WORD):
            gap = jnp.minimum(above[j + 1], row[j]) + 1
            row.append(jnp.minimum(gap, above[j] + (letter != wanted)))
    return -row[-1]


def aloha() -> Landscape:
    words = np.random.default_rng(0).integers(26, size=(20_000, 5))
    far = np.asarray(jax.jit(jax.vmap(_closeness))(words)) <= -4
    return Landscape(_closeness, (), search.MeanFieldCategorical(5, 26), words[far], 64)


def _binding(sequence: Array, table: Array) -> Array:
    return table[sequence @ PLACES]


def dna(path: str | None) -> Landscape:
    """Reads `score`, of all 8-mers in base-4 order, from an .npz; or plants a motif."""
    sequences = np.arange(4**8)[:, None] // PLACES % 4
    if path is None:
        motif = np.random.default_rng(0).normal(size=(5, 4))
        fits = [motif[np.arange(5), sequences[:, i : i + 5]].sum(1) for i in range(4)]
        table = np.max(fits, 0)
        table = (table - table.min()) / np.ptp(table)
    else:
        with np.load(path) as file:
            table = file["score"]
        if table.shape != (4**8,):
            raise ValueError(f"{path} must hold 65536 scores, got shape {table.shape}.")
    proposal = search.MeanFieldCategorical(8, 4)
    return Landscape(
        _binding, (jnp.asarray(table),), proposal, sequences[table <= 0.3], 256
    )


def _ackley(x: Array) -> Array:
    """Minus Ackley's function, moved off the centre. Its maximum is 0."""
    x = x - 2 * np.cos(np.arange(len(x)))
    bowl = jnp.exp(-0.2 * jnp.sqrt((x**2).mean()))
    ripples = jnp.cos(2 * np.pi * x).mean()
    return 20 * (bowl - 1) + jnp.exp(ripples) - np.e


def ackley() -> Landscape:
    proposal = search.GaussianMixture(np.zeros(10), 3.0, key=jax.random.key(0))
    starts = np.random.default_rng(0).normal(0, 3, (20_000, 10))
    return Landscape(_ackley, (), proposal, starts, 256)
