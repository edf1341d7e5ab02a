"""SPRIG: genetic and beam search over lists of components.

"SPRIG: Improving Large Language Model Performance by System Prompt Optimization", arXiv
2410.14826.

A generation, `_genetic_step`, fits a surrogate to the scores so far, keeps the half of
the population that it ranks higher, and fills up with edits of that half's top tenth.
`_beam_step` edits the best prompts so far, and adds the components c of the highest

    mean gain of c + sqrt(2 log(sum of all counts) / count of c).

The operators are in `_edits`.
"""

from collections.abc import Mapping
from dataclasses import KW_ONLY
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxopt_suite._core import checks, filter_jit, scan, settings
from jaxopt_suite._numerics import draw, top_indices
from jaxopt_suite.search._searcher import (
    Searcher,
    SearchSolution,
    Tally,
    chosen_dtype,
    compiled,
    no_derivative,
    solution,
    told_scores,
)
from jaxopt_suite.search._sprig import _edits as edits
from jaxopt_suite.search._sprig._surrogates import (
    Record,
    credit,
    favored,
    model_scores,
    ridge,
    ridge_scores,
    train_on_pairs,
)
from jaxopt_suite.search._statistics import standardized_scores

# The weights of `edits.OPERATORS`. The genetic search has the paper's.
_PROBS = {
    "genetic": (0.815, 0.05, 0.05, 0.035, 0.025, 0.025),
    "beam": (0.0, 0.1, 0.15, 0.6, 0.1, 0.05),
}


class SprigState(NamedTuple):
    """`model` is the surrogate's weights, or for the beam the bandit's statistics."""

    tally: Tally
    record: Record
    population: Array
    available: Array
    model: Any


def _genetic_step(
    sprig: "Sprig", state: SprigState, x: Array, fit_key: Array, edit_key: Array
) -> tuple[Any, Array]:
    """Returns the refitted surrogate, and the next generation with the best first."""
    record, live = state.record, state.record.counts > 0
    targets, _ = standardized_scores(record.scores, live)
    if sprig.surrogate is None:
        model = ridge(record.x, targets, record.counts, sprig._size)
    else:
        model = train_on_pairs(
            eqx.combine(state.model, sprig.surrogate),
            record.x,
            targets,
            live,
            fit_key,
            sprig.surrogate_steps,
            sprig.learning_rate,
        )
    best = top_indices(jnp.where(live, targets, -jnp.inf), sprig.batch_size)
    pool = jnp.concatenate([state.population, record.x[best], x])
    kept = sprig.population_size // 2
    ranked = _ranked(sprig, model, record, pool)[:kept]
    parents, partners = max(kept // 10, 1), max(kept // 2, 1)
    count = sprig.population_size - kept
    children = _breed(
        sprig, ranked, parents, partners, state.available, count, edit_key
    )
    return model, _ranked(sprig, model, record, jnp.concatenate([ranked, children]))


def _beam_step(
    sprig: "Sprig",
    state: SprigState,
    x: Array,
    scores: Array,
    bandit_key: Array,
    edit_key: Array,
) -> tuple[Array, Array]:
    """Returns the bandit's new statistics, and edits of the best prompts so far."""
    record, live = state.record, state.record.counts > 0
    _, spread = standardized_scores(record.scores, live)
    bandit = credit(state.model, record, x, scores)
    best = top_indices(sprig._merit(state), min(sprig.beam_width, len(live)))
    width = jnp.minimum(live.sum(dtype=jnp.int32), len(best))
    arms = favored(bandit, spread, state.available, bandit_key)
    count = sprig.population_size
    return bandit, _breed(sprig, record.x[best], width, width, arms, count, edit_key)


def _breed(
    sprig: "Sprig",
    ranked: Array,
    parents: Array | int,
    partners: Array | int,
    addable: Array,
    count: int,
    key: Array,
) -> Array:
    """Edits one of the first `parents`, with one of the first `partners`."""
    u = jax.random.uniform(key, (count, 8 + 2 * sprig.max_length), jnp.float32)
    parent, partner, first, second, coin = u[:, :5].T
    only_one = (sprig.method == "beam") | (coin < 0.5)
    additions = draw(addable, first), jnp.where(only_one, -1, draw(addable, second))
    alternatives = sprig.alternatives
    if alternatives is not None:
        spare_rows = (0, sprig.num_spare_components), (0, 0)
        alternatives = jnp.pad(alternatives, spare_rows, constant_values=-1)
    children, _ = edits.edit_all(
        ranked[edits.below(parents, parent)],
        ranked[edits.below(partners, partner)],
        jnp.stack(additions, 1),
        u[:, 5:],
        sprig._probs,
        alternatives,
        sprig.merges,
    )
    return children


def _table(name: str, value: Any, size: int, *shape: Any) -> Array:
    table = checks.integer_array(name, value)
    checks.shape(name, table, *shape)
    known = checks.concrete(table)
    if not table.size:
        raise ValueError(f"{name} must not be empty, got shape {table.shape}.")
    if known is not None and not -1 <= known.min() <= known.max() < size:
        raise ValueError(
            f"{name} must hold components below {size}, or -1, got some from "
            f"{known.min()} to {known.max()}."
        )
    return jnp.asarray(table, jnp.int32)


def _probabilities(given: Any, method: str) -> np.ndarray:
    if given is None:
        return np.array(_PROBS[method])
    checks.instance("operator_probs", given, Mapping, "a dictionary by operator")
    for name, value in given.items():
        checks.choice("each key of operator_probs", name, edits.OPERATORS)
        checks.scalar(f"operator_probs[{name!r}]", value)
    if not any(given.values()):
        raise ValueError(f"operator_probs must have a positive entry, got {given}.")
    return np.array([given.get(name, 0.0) for name in edits.OPERATORS], float)


class Sprig(Searcher):
    """Searches for the ordered list of components that scores best.

    A candidate is `max_length` component numbers, padded with -1. The genetic search
    ranks a population by a surrogate, keeps the better half, and breeds from its top
    tenth. Half of a batch is the best prompts not scored yet, and half is drawn from
    the population. The beam search edits the best prompts so far, and adds the
    components that a bandit favours ("SPRIG: Improving Large Language Model Performance
    by System Prompt Optimization"). The first candidate is always the empty list.

    Args:
        num_components: The size of the pool.
        max_evaluations: The budget. Beyond it, new prompts replace the worst on record.
        max_length: The most components in a prompt.
        batch_size: How many prompts `ask` gives. `tell` takes any number.
        method: "genetic" or "beam".
        noisy: Whether a prompt's score varies. Then the budget's last batch scores the
            finalists again, and one lucky score counts for less.
        population_size: The genetic search's, and the beam's edits to choose from.
        num_random: Random prompts to score first: by default 40% of the budget for the
            genetic search, and none for the beam.
        beam_width: How many prompts the beam holds: 10 by default.
        operator_probs: Weights for "crossover", "swap", "delete", "add", "rephrase" and
            "merge". One left out, or that cannot apply to a prompt, is not used.
        alternatives: Each component's paraphrases, `(num_components, any)`, padded
            with -1.
        merges: Rows of a component and the two or more that it can replace, padded
            with -1.
        surrogate: An Equinox module from one candidate to a number, trained on pairs.
            By default, ridge regression on which components are present, and the
            length.
        surrogate_steps: The module's Adam steps in each `tell`.
        learning_rate: Adam's.
        num_spare_components: Slots for more, numbered from `num_components`. Each
            joins the pool once a told prompt holds it.
        dtype: The scores'. By default, JAX's default float.
    """

    _: KW_ONLY
    _probs: Array
    alternatives: Array | None
    merges: Array | None
    surrogate: Any
    learning_rate: Array = settings.positive()
    num_components: int = eqx.field(static=True)
    num_spare_components: int = eqx.field(static=True)
    max_evaluations: int = eqx.field(static=True)
    max_length: int = eqx.field(static=True)
    batch_size: int = eqx.field(static=True)
    method: str = eqx.field(static=True)
    noisy: bool = eqx.field(static=True)
    population_size: int = eqx.field(static=True)
    num_random: int = eqx.field(static=True)
    beam_width: int = eqx.field(static=True)
    surrogate_steps: int = eqx.field(static=True)
    _state_type: ClassVar[type] = SprigState

    def __init__(
        self,
        num_components: int,
        *,
        max_evaluations: int,
        max_length: int = 8,
        batch_size: int = 20,
        method: str = "genetic",
        noisy: bool = False,
        population_size: int = 200,
        num_random: int | None = None,
        beam_width: int | None = None,
        operator_probs: Mapping[str, float] | None = None,
        alternatives: ArrayLike | None = None,
        merges: ArrayLike | None = None,
        surrogate: Any = None,
        surrogate_steps: int = 50,
        learning_rate: ArrayLike = 0.01,
        num_spare_components: int = 0,
        dtype: DTypeLike | None = None,
    ) -> None:
        checks.choice("method", method, tuple(_PROBS))
        if method == "beam" and surrogate is not None:
            raise ValueError('surrogate is for method="genetic", got "beam".')
        if method == "genetic" and beam_width is not None:
            raise ValueError('beam_width is for method="beam", got "genetic".')
        checks.optional_function("surrogate", surrogate)
        self.method, self.surrogate = method, surrogate
        self.num_components = size = checks.count("num_components", num_components, 1)
        self.num_spare_components = checks.count(
            "num_spare_components", num_spare_components
        )
        self.batch_size = checks.count("batch_size", batch_size, 1)
        self.max_evaluations = checks.count(
            "max_evaluations", max_evaluations, batch_size
        )
        self.max_length = checks.count("max_length", max_length, 1)
        self.noisy = checks.flag("noisy", noisy)
        self.population_size = checks.count(
            "population_size", population_size, max(batch_size, 2)
        )
        if num_random is None:
            num_random = 2 * max_evaluations // 5 if method == "genetic" else 0
        self.num_random = checks.count("num_random", num_random)
        self.beam_width = checks.count(
            "beam_width", 10 if beam_width is None else beam_width, 1
        )
        self.surrogate_steps = checks.count("surrogate_steps", surrogate_steps)
        dtype = chosen_dtype(dtype)
        self._probs = jnp.asarray(_probabilities(operator_probs, method), dtype)
        self._set(dtype, learning_rate=learning_rate)
        self.alternatives = self.merges = None
        if alternatives is not None:
            self.alternatives = _table("alternatives", alternatives, size, size, "any")
        if merges is not None:
            self.merges = _table("merges", merges, size, "rows", "parts")
        if self.merges is not None and self.merges.shape[1] < 3:
            raise ValueError(
                f"merges must have 3 columns or more, got {self.merges.shape[1]}."
            )

    @property
    def _size(self) -> int:
        return self.num_components + self.num_spare_components

    @compiled
    def init(self, *, key: Array) -> SprigState:
        """Returns the state before any evaluation."""
        key, draws = jax.random.split(checks.key(key))
        rows, width, dtype = self.max_evaluations, self.max_length, self._probs.dtype
        population = self._random(
            jax.random.uniform(draws, (self.population_size, width + 1), jnp.float32)
        )
        if self.method == "beam":
            population = population.at[:, 1:].set(-1)
            model = jnp.zeros((2, self._size), dtype)
        elif self.surrogate is None:
            model = jnp.zeros(self._size + 2, dtype)
        else:
            model = eqx.filter(self.surrogate, eqx.is_inexact_array)
        record = Record(
            jnp.full((rows, width), -1, jnp.int32),
            *(jnp.zeros(rows, kind) for kind in (dtype, jnp.int32, jnp.int32)),
        )
        available = jnp.arange(self._size) < self.num_components
        return SprigState(Tally.start(key), record, population, available, model)

    @compiled
    def ask(self, state: SprigState) -> Array:
        """Returns the prompts to score next, `(batch_size, max_length)`."""
        size, tally = self.batch_size, self._checked(state).tally
        u = jax.random.uniform(
            tally.keys().ask, (self.population_size, self.max_length + 2), jnp.float32
        )
        # With nothing but failures to learn from, the search stays random.
        all_failed = (tally.steps > 0) & (tally.failures == tally.evaluations)
        early = (tally.evaluations < self.num_random) | all_failed
        pool = jnp.where(early, self._random(u[:, 1:]), state.population)
        pool = pool.at[0].set(jnp.where(tally.steps == 0, -1, pool[0]))
        seen = _repeats(pool) | state.record.rows_of(pool).any(-1)
        order = jnp.arange(len(pool))
        if self.method == "genetic":  # its population is sorted, the best first
            leads = jnp.cumsum(~seen) <= (size + 1) // 2
            order = jnp.where(leads, -1, u[:, 0])
        batch = pool[jnp.argsort(order + 2 * len(pool) * seen)[:size]]
        if self.noisy:
            rows = top_indices(merits := self._merit(state), size)
            merit = merits[rows]
            left = self.max_evaluations - tally.evaluations
            final = (left > 0) & (left < 2 * size) & jnp.isfinite(merit)
            batch = jnp.where(final[:, None], state.record.x[rows], batch)
        return batch

    def tell(self, state: SprigState, x: Any, scores: Any) -> SprigState:
        """Records any prompts `(n, max_length)` and their scores, and breeds anew."""
        self._checked(state)
        x = _table("x", x, self._size, "n", self.max_length)
        return _tell(self, state, x, told_scores(scores, len(x), self._probs.dtype))

    @compiled
    def result(self, state: SprigState) -> SearchSolution:
        """Returns the best prompt, and the mean of its scores."""
        record, best = self._checked(state).record, jnp.argmax(self._merit(state))
        value = jnp.where(record.counts[best] > 0, record.scores[best], -jnp.inf)
        return solution(self, state, record.x[best], value)

    def _predict(self, model: Any, genomes: Array) -> Array:
        if self.surrogate is None:
            return ridge_scores(model, genomes)
        return model_scores(eqx.combine(model, self.surrogate), genomes)

    def _merit(self, state: SprigState) -> Array:
        """Ranks the record. A noisy mean is shrunk towards its prediction."""
        record = state.record
        merit, live = record.scores, record.counts > 0
        if self.noisy:
            linear = self.method == "genetic" and self.surrogate is None
            expected = self._predict(state.model, record.x) if linear else 0
            counts = record.counts.astype(merit.dtype)
            z, _ = standardized_scores(merit, live)
            merit = (counts * z + expected) / (counts + 1)
        return jnp.where(live, merit, -jnp.inf)

    def _random(self, u: Array) -> Array:
        """Makes prompts of random lengths from uniform numbers, (n, max_length + 1)."""
        kept = jnp.arange(self.max_length) <= edits.below(self.max_length, u[:, :1])
        return jnp.where(kept, edits.below(self.num_components, u[:, 1:]), -1)


def _repeats(genomes: Array) -> Array:
    """Marks each genome that an earlier one equals."""
    return jnp.tril(edits.matches(genomes, genomes), -1).any(-1)


@filter_jit
def _tell(sprig: Sprig, state: SprigState, x: Array, scores: Array) -> SprigState:
    valid = ((x >= -1) & (x < sprig._size)).all(1)
    scores = jnp.where(valid, no_derivative(scores), jnp.nan)
    x = jax.vmap(edits.packed)(jnp.where(valid[:, None], x, -1))
    record, _ = scan(Record.add, state.record, (x, scores))
    available = state.available | (x.reshape(-1, 1) == jnp.arange(sprig._size)).any(0)
    state = state._replace(record=record, available=available)
    keys = jax.random.split(state.tally.keys().tell)
    tally = state.tally.after(jnp.isfinite(scores))
    if sprig.method == "beam":
        model, population = _beam_step(sprig, state, x, scores, *keys)
    else:
        model, bred = _genetic_step(sprig, state, x, *keys)
        # Until the surrogate has its data, selection would only lose components.
        early = tally.evaluations < sprig.num_random
        population = jnp.where(early, state.population, bred)
    return SprigState(tally, record, population, available, model)


def _ranked(sprig: Sprig, model: Any, record: Record, genomes: Array) -> Array:
    """Sorts by the surrogate, with repeats and prompts that only failed at the end."""
    last = _repeats(genomes) | (record.rows_of(genomes) & (record.counts == 0)).any(-1)
    return genomes[
        jnp.argsort(jnp.where(last, jnp.inf, -sprig._predict(model, genomes)))
    ]
