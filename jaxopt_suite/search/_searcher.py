"""The form that the black-box searches share, and their result."""

import abc
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxopt_suite._core import Solution, Status, checks, refuse_derivative


class SearchSolution(Solution):
    """The best that a search has found.

    `x` is the best candidate and `value` its score. `steps` counts the calls of `tell`,
    and `residual` is 0, as there is no optimality test. The status is `FINISHED`, or
    `NON_FINITE` while every trial has failed.

    Attributes:
        evaluations: How many scores were told.
        failures: How many of these were failed trials.
        state: The searcher's state, to go on from.
        archive: The `Archive` of a quality-diversity search, otherwise None.
    """

    evaluations: Array
    failures: Array
    state: Any
    archive: Any


class Tally(NamedTuple):
    """What every state counts. The key is raw, so that checkpoints can hold it."""

    key: Array
    steps: Array
    evaluations: Array
    failures: Array

    @classmethod
    def start(cls, key: Array) -> "Tally":
        counts = (jnp.zeros((), jnp.int32) for _ in range(3))
        return cls(jax.random.key_data(key), *counts)

    def keys(self) -> Array:
        """Returns this round's keys: for the next round, for `ask` and for `tell`."""
        return jax.random.split(jax.random.wrap_key_data(self.key), 3)

    def after(self, succeeded: Array) -> "Tally":
        return Tally(
            jax.random.key_data(self.keys()[0]),
            self.steps + 1,
            self.evaluations + len(succeeded),
            self.failures + (~succeeded).sum(dtype=jnp.int32),
        )


class Searcher(eqx.Module):
    """A search that maximises a score, which may come from anywhere.

    A searcher holds settings alone. The state is a pytree of arrays with fixed shapes,
    random key included, and no method changes one in place.
    """

    _scored_by: ClassVar[str] = "a score alone"  # what `maximize` needs from f

    @abc.abstractmethod
    def init(self, *, key: Array) -> Any:
        """Returns the state before any evaluation."""

    @abc.abstractmethod
    def ask(self, state: Any) -> Any:
        """Returns the batch to score next: always the same one for the same state."""

    @abc.abstractmethod
    def tell(self, state: Any, x: Any, scores: Any, /, *more: Any) -> Any:
        """Returns the next state. A score that is not finite is a failed trial."""

    @abc.abstractmethod
    def result(self, state: Any) -> SearchSolution:
        """Returns the best so far."""


def solution(state: Any, x: Any, value: Array, archive: Any = None) -> SearchSolution:
    """Wraps a state's best candidate, whose value is -inf if there is none."""
    found, tally = jnp.isfinite(value), state.tally
    return SearchSolution(
        x=x,
        value=jnp.where(found, value, jnp.nan),
        status=jnp.where(found, Status.FINISHED, Status.NON_FINITE).astype(jnp.int32),
        steps=tally.steps,
        residual=jnp.zeros_like(value),
        history=None,
        evaluations=tally.evaluations,
        failures=tally.failures,
        state=state,
        archive=archive,
    )


def chosen_dtype(dtype: DTypeLike | None) -> DTypeLike:
    """Accepts float32, float64, or None for JAX's default."""
    found = jnp.dtype(jax.dtypes.canonicalize_dtype(float if dtype is None else dtype))
    checks.choice("dtype", found.name, ("float32", "float64"))
    return found


def told_scores(scores: Any, count: int, dtype: DTypeLike) -> Array:
    """Accepts one score for each candidate."""
    scores = checks.real_array("scores", scores)
    checks.shape("scores", scores, count, because="to match x")
    if count == 0:
        raise ValueError("x must hold a candidate or more, got none.")
    return jnp.asarray(scores, dtype)


def no_derivative(tree: Any) -> Any:
    """Makes a derivative through a search an error."""
    return refuse_derivative(tree, "A black-box search has no derivative.")
