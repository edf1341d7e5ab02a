"""Shortest paths through the user's own layered graph, for many scenarios."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int, PyTree

from jaxopt_suite import _kernels
from jaxopt_suite._core import checkpoint, checks
from jaxopt_suite._kernels import Backend, Engine
from jaxopt_suite.dp._stage_checks import (
    arc_shape,
    checked_layers,
    checked_stage,
    padded,
    stacked,
)
from jaxopt_suite.dp._stages import Stage, TransitionTable, shortest_path

# Arcs that exist at one time where a function makes them: about a core's cache, and
# enough to fill a GPU.
_ARCS_IN_A_CHUNK, _ARCS_IN_A_WIDE_CHUNK = 2**18, 2**26


class LayeredResult(eqx.Module):
    """What `layered_dp` returns.

    Attributes:
        cost: The least total cost: +inf where there is no path, and NaN where the
            input is invalid.
        path: With `return_path=True`, the state in each layer, or -1 throughout where
            the cost is not finite. Otherwise None.
        actions: Likewise the action of each stage, for a `TransitionTable`.
    """

    cost: Float[Array, "*batch"]
    path: Int[Array, "*batch stages+1"] | None
    actions: Int[Array, "*batch stages"] | None


def layered_dp(
    initial: ArrayLike,
    transitions: ArrayLike | Sequence[ArrayLike] | TransitionTable | Callable[..., Any],
    *,
    terminal: ArrayLike | None = None,
    mask: ArrayLike | Sequence[ArrayLike] | Callable[..., ArrayLike] | None = None,
    num_stages: int | None = None,
    scenarios: PyTree[ArrayLike] | None = None,
    args: tuple[Any, ...] = (),
    return_path: bool = False,
    backend: Backend = "auto",
) -> LayeredResult:
    """Finds the cheapest path through layers of states, in each scenario.

    With J[0] = `initial` and the arc costs A[t] of stage t::

        J[t + 1][j] = min over i of (J[t][i] + A[t][i, j])
        cost = min over j of (J[T][j] + terminal[j])

    +inf means "no such arc", and costs may be negative. A NaN or -inf that is not
    masked gives NaN for its scenario. Ties go to the lowest state and action. The cost
    is differentiable in all costs, and in what a function makes them from, along the
    one path that `return_path` gives.

    Args:
        initial: The cost of starting in each state, shape (..., states). For one start
            state, 0 there and +inf elsewhere.
        transitions: One of four forms. An array (..., stages, states, states). A list
            with a matrix (..., states, next states) for each stage, for layers of
            unequal size. A `TransitionTable`. Or a function
            `transitions(t, scenario, *args)` that returns the matrix or the table of
            stage t in one scenario; then only a few exist at a time. t is traced, so
            what it indexes must be a JAX array, with an entry for every stage.
        terminal: The cost of ending in each state, shape (..., states). Default 0.
        mask: True for the arcs that exist; what the others hold is ignored. It is an
            array that broadcasts to the costs, or a list of them for a list. Beside a
            function it is one stage's array, or a function of the same arguments.
        num_stages: For a function, the number of stages, a static integer.
        scenarios: For a function, a pytree of arrays with one scenario on each index of
            their first axis. `initial` and `terminal` may have that axis too. Without
            it, the function is passed None.
        args: For a function, more arguments.
        return_path: Whether to trace the best path.
        backend: How matrices are multiplied; see `minplus_matmul`. Tables always run
            in pure JAX.

    Returns:
        The cost of each scenario, and the path if asked for. The batch axes of all
        arrays broadcast.

    Examples:
        Follow a moving target over three positions, at a price for each move:

        >>> import jax.numpy as jnp
        >>> from jaxopt_suite import dp
        >>> place = jnp.arange(3.0)
        >>> def stage(t, target, price):
        ...     move = abs(place[:, None] - place)
        ...     return price * move + (place - target[t]) ** 2
        >>> targets = jnp.array([[2.0, 2.0], [0.0, 1.0]])  # two scenarios
        >>> result = dp.layered_dp(
        ...     [0.0, jnp.inf, jnp.inf], stage, num_stages=2, scenarios=targets,
        ...     args=(0.5,), return_path=True)
        >>> result.cost
        Array([1. , 0.5], dtype=float32)
        >>> result.path.tolist()
        [[0, 2, 2], [0, 0, 1]]

    References:
        Zhao et al., "From Sequential to Parallel: Reformulating Dynamic Programming as
        GPU Kernels for Large-Scale Stochastic Combinatorial Optimization", ICLR 2026.
    """
    initial = checks.real_array("initial", initial)
    checks.shape("initial", initial, ..., "states")
    states = last_states = initial.shape[-1]
    if states == 0:
        raise ValueError(f"initial must hold a state, got shape {initial.shape}.")
    options = (
        checks.flag("return_path", return_path),
        _kernels.choose_engine(backend, has_cuda=True),
    )

    if callable(transitions):
        return _solve_generated(
            initial,
            _checked_terminal(terminal, states),
            _StageFunction(transitions, mask, checks.arguments(args), states),
            checks.count("num_stages", num_stages),
            _checked_scenarios(scenarios),
            *options,
        )

    if num_stages is not None or scenarios is not None or len(args):
        raise ValueError(
            "num_stages, scenarios and args are for transitions given as a function, "
            f"got a {type(transitions).__name__}."
        )
    if type(transitions) in (list, tuple):
        layers: Any = transitions
        stages, last_states = checked_layers(layers, mask, states)
    else:
        stages = checked_stage("transitions", transitions, mask, states, ..., "stages")
    terminal = _checked_terminal(terminal, last_states)
    return _solve_stored(initial, terminal, stages, *options)


def _checked_terminal(terminal: Any, states: int) -> Array:
    if terminal is None:
        return jnp.zeros(states, jnp.int32)
    terminal = checks.real_array("terminal", terminal)
    checks.shape("terminal", terminal, ..., states, because="to match the last layer")
    return terminal


def _checked_scenarios(scenarios: Any) -> Any:
    shapes = [jnp.shape(x) for x in jax.tree.leaves(scenarios)]
    if () in shapes or len({shape[0] for shape in shapes}) > 1:
        raise ValueError(
            f"scenarios must be arrays with the same first axis, got shapes {shapes}."
        )
    return scenarios if shapes else None


@functools.partial(jax.jit, static_argnums=(3, 4))
def _solve_stored(
    initial: Array,
    terminal: Array,
    stages: Stage | list[Stage],
    track: bool,
    engine: Engine,
) -> LayeredResult:
    if not isinstance(stages, Stage):
        dtype = checks.float_dtype(initial, terminal, *(stage.cost for stage in stages))
        size = max([initial.shape[-1], *(stage.cost.shape[-1] for stage in stages)])
        initial, terminal = (padded(x.astype(dtype), size) for x in (initial, terminal))
        none = Stage(jnp.zeros((0, size, size), dtype), None, None)
        stages = stacked(stages, size, dtype) if stages else none
    dtype = checks.float_dtype(initial, terminal, stages.cost)
    *batch, num_stages, _, width = arc_shape(stages)
    batch = checks.broadcast_batch(
        initial=initial.shape[:-1],
        transitions=tuple(batch),
        terminal=terminal.shape[:-1],
    )

    def solve(initial: Array, terminal: Array, stages: Stage) -> LayeredResult:
        # An array without a stage axis is the same in each, and is not copied.
        changing = jax.tree.map(lambda x: len(x) == num_stages, stages)
        own, shared = eqx.partition(stages, changing)
        shared = jax.tree.map(lambda x: x[0], shared)
        found = shortest_path(
            initial.astype(dtype),
            terminal.astype(dtype),
            lambda own: eqx.combine(own, shared),
            own,
            num_actions=None if stages.next_state is None else width,
            track=track,
            engine=engine,
        )
        return LayeredResult(*found)

    operands = (
        _with_rank(initial, len(batch) + 1),
        _with_rank(terminal, len(batch) + 1),
        _with_rank(stages, len(batch) + 3),
    )
    return _broadcast_map(solve, batch, operands)


def _with_rank(tree: Any, rank: int) -> Any:
    return jax.tree.map(lambda x: x.reshape((1,) * (rank - x.ndim) + x.shape), tree)


def _broadcast_map(
    fn: Callable[..., Any], batch: tuple[int, ...], operands: Any
) -> Any:
    """Maps over the batch axes, and leaves an operand that lacks one uncopied."""
    if not batch:
        return fn(*operands)
    own, shared = eqx.partition(
        operands, jax.tree.map(lambda x: len(x) == batch[0], operands)
    )
    shared = jax.tree.map(lambda x: x[0], shared)
    return jax.vmap(
        lambda own: _broadcast_map(fn, batch[1:], eqx.combine(own, shared))
    )(own)


class _StageFunction(eqx.Module):
    """The user's functions, which check what they return."""

    transitions_fn: Callable[..., Any]
    mask: Any
    args: tuple[Any, ...]
    states: int

    def __call__(self, scenario: Any, t: Array) -> Stage:
        arcs = self.transitions_fn(t, scenario, *self.args)
        mask = self.mask(t, scenario, *self.args) if callable(self.mask) else self.mask
        stage = checked_stage("transitions(t, scenario)", arcs, mask, self.states)
        return jax.tree.map(jnp.asarray, stage)


@eqx.filter_jit
def _solve_generated(
    initial: Array,
    terminal: Array,
    stage_fn: _StageFunction,
    num_stages: int,
    scenarios: Any,
    track: bool,
    engine: Engine,
) -> LayeredResult:
    one = jax.tree.map(lambda x: jnp.zeros_like(x, shape=x.shape[1:]), scenarios)
    sample = eqx.filter_eval_shape(stage_fn, one, jnp.int32(0))
    dtype = checks.float_dtype(initial, terminal, sample.cost)
    shape = arc_shape(sample)

    def solve(initial: Array, terminal: Array, scenario: Any) -> LayeredResult:
        found = shortest_path(
            initial.astype(dtype),
            terminal.astype(dtype),
            functools.partial(stage_fn, scenario),
            jnp.arange(num_stages, dtype=jnp.int32),
            num_actions=None if sample.next_state is None else shape[-1],
            track=track,
            engine=engine,
        )
        return LayeredResult(*found)

    ends = {"initial": initial, "terminal": terminal}
    if scenarios is None:
        batch = checks.broadcast_batch(**{k: x.shape[:-1] for k, x in ends.items()})
        operands = (*_with_rank((initial, terminal), len(batch) + 1), None)
        return _broadcast_map(solve, batch, operands)

    count = len(jax.tree.leaves(scenarios)[0])
    for name, end in ends.items():
        if end.ndim > 1:
            because = "or have one axis, to match scenarios"
            checks.shape(name, end, count, end.shape[-1], because=because)
    own, shared = eqx.partition((initial, terminal), lambda x: x.ndim > 1)

    @checkpoint
    def solve_entry(entry: Any) -> LayeredResult:
        initial, terminal = eqx.combine(entry[0], shared)
        return solve(initial, terminal, entry[1])

    arcs = _ARCS_IN_A_CHUNK if jax.default_backend() == "cpu" else _ARCS_IN_A_WIDE_CHUNK
    chunk = max(arcs // math.prod(shape), 8)
    if count <= chunk:
        return jax.vmap(solve_entry)((own, scenarios))
    return lax.map(solve_entry, (own, scenarios), batch_size=chunk)
