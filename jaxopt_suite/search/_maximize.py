"""The compiled loop around any searcher."""

import inspect
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxopt_suite._core import History, Progress, checks
from jaxopt_suite._kernels import vary_like
from jaxopt_suite.search._searcher import Searcher, SearchSolution

_NOT_TRACEABLE = (
    jax.errors.ConcretizationTypeError,
    jax.errors.NonConcreteBooleanIndexError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
)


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


@eqx.filter_jit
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
            root = jax.random.fold_in(state.tally.keys()[2], 2**31 - 1)
            keys = (jax.random.split(root, count),)
        state = searcher.tell(state, x, *eqx.filter_vmap(score)(x, *keys))
        best = searcher.result(state).value if history or bar else None
        if bar and best is not None:
            bar.update(index + 1, best)
        return state, best

    state = vary_like(state, eqx.filter((state, searcher, args, f), eqx.is_array))
    state, values = lax.scan(step, state, jnp.arange(num_steps))
    found = searcher.result(state)
    if bar:
        bar.close(jnp.asarray(num_steps), found.value)
    if history and values is not None:
        trace = History(values, jnp.zeros_like(values))
        found = eqx.tree_at(lambda x: x.history, found, trace, is_leaf=_is_none)
    return found


def _is_none(node: Any) -> bool:
    return node is None
