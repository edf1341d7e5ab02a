"""The form of a black-box search, its result, and the loop around it."""

import abc
import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, TypeVar, cast

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import DTypeLike

from jaxopt_suite._core import (
    History,
    Progress,
    Solution,
    Status,
    checks,
    filter_jit,
    first_status,
    refuse_derivative,
    scan,
    settings,
)

State = TypeVar("State")
Function = TypeVar("Function", bound=Callable[..., Any])

_SCORE_STREAM = 2**31 - 1  # folded into a round's key, to set the scores' keys apart

_NOT_TRACEABLE = (
    jax.errors.ConcretizationTypeError,
    jax.errors.NonConcreteBooleanIndexError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
)


class SearchSolution(Solution):
    """The best that a search has found.

    `x` is the best candidate and `value` its score. `steps` counts the calls of `tell`,
    and `residual` is 0, as there is no optimality test. The status is `FINISHED`, or
    `NON_FINITE` while every trial has failed, or `INVALID_INPUT` if a traced setting is
    out of its range.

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


class _Keys(NamedTuple):
    following: Array
    ask: Array
    tell: Array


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

    def keys(self) -> _Keys:
        """Returns this round's keys."""
        return _Keys(*jax.random.split(jax.random.wrap_key_data(self.key), 3))

    def after(self, succeeded: Array) -> "Tally":
        return Tally(
            jax.random.key_data(self.keys().following),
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
    _state_type: ClassVar[type] = object

    def _set(self, dtype: DTypeLike, **numbers: Any) -> None:
        """Checks numbers against their fields' ranges, and stores them in one dtype."""
        fields = {field.name: field for field in dataclasses.fields(self)}
        for name, value in numbers.items():
            value = fields[name].metadata["converter"](value)
            setattr(self, name, None if value is None else value.astype(dtype))

    def _invalid(self) -> Array:
        """Whether a traced setting is NaN or out of its range."""
        return settings.invalid(self)

    def _checked(self, state: State) -> State:
        expected = f"a state from {type(self).__name__}.init"
        checks.instance("state", state, self._state_type, expected)
        return state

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


def compiled(method: Function) -> Function:
    """`eqx.filter_jit`, which alone would hide a bound method's signature and help."""
    jitted = filter_jit(method)
    wrapper = functools.wraps(method)(lambda *args, **kwargs: jitted(*args, **kwargs))
    return cast(Function, wrapper)


def solution(
    searcher: Searcher, state: Any, x: Any, value: Array, archive: Any = None
) -> SearchSolution:
    """Wraps a state's best candidate, whose value is -inf if there is none."""
    found, tally = jnp.isfinite(value), state.tally
    return SearchSolution(
        x=x,
        value=jnp.where(found, value, jnp.nan),
        status=first_status(
            (searcher._invalid(), Status.INVALID_INPUT),
            (~found, Status.NON_FINITE),
            (True, Status.FINISHED),
        ),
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
    scores = checks.shaped("scores", scores, count, because="to match x")
    if count == 0:
        raise ValueError("x must hold a candidate or more, got none.")
    return jnp.asarray(scores, dtype)


def no_derivative(tree: Any) -> Any:
    """Makes a derivative through a search an error."""
    return refuse_derivative(tree, "A black-box search has no derivative.")


def maximize(
    f: Callable[..., Any],
    searcher: Searcher,
    *,
    num_steps: int,
    key: Array | None = None,
    init: Any = None,
    args: tuple[Any, ...] = (),
    stochastic: bool = False,
    history: bool = False,
    progress: bool = False,
) -> SearchSolution:
    """Runs `ask`, a traceable score and `tell` in one `scan`.

    The search is not differentiable.

    Args:
        f: Scores one candidate as `f(x, *args)`. For `CMAMAE` it returns
            `(score, descriptor)`, and for `AutoQD` `(score, trajectory)` or
            `(score, trajectory, mask)`. A score that is not finite is a failed trial.
        searcher: A `GenBO`, `CMAMAE`, `AutoQD` or `Sprig`.
        num_steps: How many batches to score.
        key: Starts a new search.
        init: In place of `key`, an earlier result or a state to go on from.
        args: More arguments for `f`.
        stochastic: Whether to call `f(x, key, *args)`, with a new key each time.
        history: Whether to record the best score after each step.
        progress: Whether to show a bar.

    Examples:
        >>> import jax, jax.numpy as jnp
        >>> from jaxopt_suite import search
        >>> genbo = search.GenBO(search.MeanFieldCategorical(3, 4), max_evaluations=256)
        >>> found = search.maximize(
        ...     lambda x: (x == jnp.array([3, 0, 2])).sum(), genbo, num_steps=4,
        ...     key=jax.random.key(0))
        >>> found.x.tolist(), int(found.evaluations)
        ([3, 0, 2], 256)
    """
    checks.function("f", f)
    checks.instance("searcher", searcher, Searcher, "a searcher, such as GenBO(...)")
    if (key is None) == (init is None):
        raise ValueError(
            "Give either key, to start, or init, to go on; got "
            f"{'neither' if key is None else 'both'}."
        )
    return _run(
        f,
        searcher,
        None if key is None else checks.key(key),
        init.state if isinstance(init, SearchSolution) else init,
        checks.arguments(args),
        checks.count("num_steps", num_steps),
        checks.flag("stochastic", stochastic),
        checks.flag("history", history),
        checks.flag("progress", progress),
    )


@filter_jit
def _run(
    f: Callable[..., Any],
    searcher: Searcher,
    key: Array | None,
    state: Any,
    args: tuple[Any, ...],
    num_steps: int,
    stochastic: bool,
    history: bool,
    progress: bool,
) -> SearchSolution:
    if key is not None:
        state = searcher.init(key=key)
    bar = Progress(type(searcher).__name__, num_steps) if progress else None

    def score(x: Any, *key: Array) -> tuple[Any, ...]:
        try:
            found = f(x, *key, *args)
        except _NOT_TRACEABLE as error:
            raise TypeError(
                "f must be traceable by JAX, got one that needs concrete values. For a "
                "score in NumPy or plain Python, loop over searcher.ask and "
                "searcher.tell in place of maximize."
            ) from error
        first, *more = found if isinstance(found, tuple) else (found,)
        try:
            inspect.signature(searcher.tell).bind(state, x, first, *more)
        except TypeError:
            raise TypeError(
                f"f must return {searcher._scored_by} for {type(searcher).__name__}, "
                f"got {f'a tuple of {len(more) + 1}' if more else 'one value'}."
            ) from None
        return checks.objective("f", first), *more

    def step(state: Any, index: Array) -> tuple[Any, Array | None]:
        x, keys = searcher.ask(state), ()
        if stochastic:
            count = len(jax.tree.leaves(eqx.filter(x, eqx.is_array))[0])
            root = jax.random.fold_in(state.tally.keys().tell, _SCORE_STREAM)
            keys = (jax.random.split(root, count),)
        state = searcher.tell(state, x, *eqx.filter_vmap(score)(x, *keys))
        best = searcher.result(state).value if history or bar else None
        if bar and best is not None:
            bar.update(index + 1, best)
        return state, best

    last, values = scan(step, state, jnp.arange(num_steps))
    found = searcher.result(optax.tree.where(searcher._invalid(), state, last))
    if bar:
        bar.close(jnp.asarray(num_steps), found.value)
    if history and values is not None:
        trace = History(values, jnp.zeros_like(values))
        found = dataclasses.replace(found, history=trace)
    return found
