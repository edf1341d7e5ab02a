"""Shortest paths through the user's own layered graph, for many scenarios."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, PyTree

from jaxopt_suite._core import checkpoint, checks, filter_jit, jit
from jaxopt_suite._kernels import Backend, Implementation, choose_with_cuda
from jaxopt_suite.dp._method import (
    LayeredResult,
    Stage,
    TransitionTable,
    broadcast_map,
    shortest_path,
)

# Arcs that exist at one time where a function makes them: about a core's cache, and
# enough to fill a GPU.
_ARCS_IN_A_CHUNK, _ARCS_IN_A_WIDE_CHUNK = 2**18, 2**26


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
    initial = checks.shaped("initial", initial, ..., "states")
    states = last_states = initial.shape[-1]
    if states == 0:
        raise ValueError(f"initial must hold a state, got shape {initial.shape}.")
    options = (
        checks.flag("return_path", return_path),
        choose_with_cuda(backend, "minplus"),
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
        stages, last_states = _checked_layers(layers, mask, states)
    else:
        stages = _checked_stage("transitions", transitions, mask, states, ..., "stages")
    terminal = _checked_terminal(terminal, last_states)
    return _solve_stored(initial, terminal, stages, *options)


def _checked_terminal(terminal: Any, states: int) -> Array:
    if terminal is None:
        return jnp.zeros(states, jnp.int32)
    because = "to match the last layer"
    return checks.shaped("terminal", terminal, ..., states, because=because)


def _checked_scenarios(scenarios: Any) -> Any:
    scenarios = checks.data("scenarios", scenarios)
    shapes = [jnp.shape(x) for x in jax.tree.leaves(scenarios)]
    if () in shapes or len({shape[0] for shape in shapes}) > 1:
        raise ValueError(
            f"scenarios must be arrays with the same first axis, got shapes {shapes}."
        )
    return scenarios if shapes else None


@functools.partial(jit, static_argnums=(3, 4))
def _solve_stored(
    initial: Array,
    terminal: Array,
    stages: Stage | list[Stage],
    track: bool,
    impl: Implementation,
) -> LayeredResult:
    if not isinstance(stages, Stage):
        dtype = checks.float_dtype(initial, terminal, *(stage.cost for stage in stages))
        size = max([initial.shape[-1], *(stage.cost.shape[-1] for stage in stages)])
        initial, terminal = (
            _padded(x.astype(dtype), size) for x in (initial, terminal)
        )
        none = Stage(jnp.zeros((0, size, size), dtype), None, None)
        stages = _stacked(stages, size, dtype) if stages else none
    *batch, num_stages, _, _ = stages.shape
    checks.broadcast_batch(
        initial=initial.shape[:-1],
        transitions=tuple(batch),
        terminal=terminal.shape[:-1],
    )

    def solve(initial: Array, terminal: Array, arcs: Stage) -> LayeredResult:
        # An array without a stage axis is the same in each, and is not copied.
        changing = jax.tree.map(lambda x: len(x) == num_stages, arcs)
        own, shared = eqx.partition(arcs, changing)
        stage_fn = functools.partial(eqx.combine, jax.tree.map(lambda x: x[0], shared))
        return shortest_path(initial, terminal, stage_fn, own, stages, track, impl)

    arcs = jax.tree.map(lambda x: x.reshape((1,) * (3 - x.ndim) + x.shape), stages)
    return broadcast_map(solve, (initial, terminal, arcs), (1, 1, 3))


class _StageFunction(eqx.Module):
    """The user's functions, which check what they return."""

    transitions_fn: Callable[..., Any]
    mask: Any
    args: tuple[Any, ...]
    states: int

    def __call__(self, scenario: Any, t: Array) -> Stage:
        arcs = self.transitions_fn(t, scenario, *self.args)
        mask = self.mask(t, scenario, *self.args) if callable(self.mask) else self.mask
        stage = _checked_stage("transitions(t, scenario)", arcs, mask, self.states)
        return jax.tree.map(jnp.asarray, stage)


@filter_jit
def _solve_generated(
    initial: Array,
    terminal: Array,
    stage_fn: _StageFunction,
    num_stages: int,
    scenarios: Any,
    track: bool,
    impl: Implementation,
) -> LayeredResult:
    one = jax.tree.map(lambda x: jnp.zeros_like(x, shape=x.shape[1:]), scenarios)
    sample = eqx.filter_eval_shape(stage_fn, one, jnp.int32(0))

    def solve(initial: Array, terminal: Array, scenario: Any) -> LayeredResult:
        own_fn = functools.partial(stage_fn, scenario)
        times = jnp.arange(num_stages, dtype=jnp.int32)
        return shortest_path(initial, terminal, own_fn, times, sample, track, impl)

    ends = {"initial": initial, "terminal": terminal}
    if scenarios is None:
        checks.broadcast_batch(**{k: x.shape[:-1] for k, x in ends.items()})
        return broadcast_map(solve, (initial, terminal, None), (1, 1, 0))

    count = len(jax.tree.leaves(scenarios)[0])
    for name, end in ends.items():
        if end.ndim > 1:
            because = "or have one axis, to match scenarios"
            checks.shape(name, end, count, end.shape[-1], because=because)
    own, shared = eqx.partition((initial, terminal), lambda x: x.ndim > 1)

    @checkpoint
    def solve_entry(entry: Any) -> LayeredResult:
        own, scenario = entry
        initial, terminal = eqx.combine(own, shared)
        return solve(initial, terminal, scenario)

    arcs = _ARCS_IN_A_CHUNK if jax.default_backend() == "cpu" else _ARCS_IN_A_WIDE_CHUNK
    chunk = max(arcs // math.prod(sample.shape), 8)
    if count <= chunk:
        return jax.vmap(solve_entry)((own, scenarios))
    return lax.map(solve_entry, (own, scenarios), batch_size=chunk)


def _checked_stage(
    name: str, transitions: Any, mask: Any, states: int, *leading: Any
) -> Stage:
    """Checks matrices or a table, whose shape starts with the `leading` axes."""
    because = f"to match the {states} states of initial"
    if isinstance(transitions, TransitionTable):
        cost = checks.real_array(f"{name}.cost", transitions.cost)
        target = checks.integer_array(f"{name}.next_state", transitions.next_state)
        shape = _broadcast(f"{name}.cost", cost, f"{name}.next_state", target.shape)
        whole: Any = np.broadcast_to(False, shape)
        checks.shape(name, whole, *leading, states, "actions", because=because)
        if shape[-1] == 0:
            raise ValueError(f"{name} must have an action, got shape {shape}.")
    else:
        cost, target = checks.real_array(name, transitions), None
        checks.shape(name, cost, *leading, states, states, because=because)
        shape = cost.shape
    stage = Stage(
        cost, target, _checked_mask("mask", mask, name, shape, 3 if leading else None)
    )
    _check_targets(name, stage, states)
    return stage


def _checked_mask(
    name: str, mask: Any, of: str, shape: tuple[int, ...], rank: int | None
) -> Array | None:
    """Accepts a mask. With a `rank`, it may add batch axes before that many."""
    if mask is None:
        return None
    mask, own = checks.boolean_array(name, mask), slice(rank and -rank, None)
    if _broadcast(name, mask, of, shape)[own] != shape[own]:
        raise ValueError(
            f"{name} must broadcast to the shape {shape} of {of}, got {mask.shape}."
        )
    return mask


def _broadcast(name: str, array: Array, other: str, shape: tuple[int, ...]) -> Any:
    try:
        return np.broadcast_shapes(array.shape, shape)
    except ValueError:
        raise ValueError(
            f"{name} must broadcast with the shape {shape} of {other}, got "
            f"{array.shape}."
        ) from None


def _check_targets(name: str, stage: Stage, states: int) -> None:
    target = None if stage.next_state is None else checks.concrete(stage.next_state)
    if target is None or not (outside := (target < 0) | (target >= states)).any():
        return
    cost = checks.concrete(stage.cost)
    mask = checks.concrete(True if stage.mask is None else stage.mask)
    if cost is not None and mask is not None:
        outside = outside & mask & (cost != np.inf)
        if outside.any():
            raise ValueError(
                f"{name}.next_state must be in 0..{states - 1}, got "
                f"{np.broadcast_to(target, outside.shape)[outside][0]}. Mask that "
                "action, or give it the cost +inf."
            )


def _checked_layers(
    matrices: Sequence[Any], masks: Any, states: int
) -> tuple[list[Stage], int]:
    """Checks one matrix for each stage. Returns them, and the last layer's size."""
    if masks is None:
        masks = [None] * len(matrices)
    checks.instance("mask", masks, list | tuple, "a list, as transitions is one")
    if len(masks) != len(matrices):
        raise ValueError(
            f"mask must have an entry for each of the {len(matrices)} stages, got "
            f"{len(masks)}."
        )
    stages = []
    for t, (matrix, mask) in enumerate(zip(matrices, masks, strict=True)):
        name = f"transitions[{t}]"
        shape = ..., states, "next states"
        because = f"to follow a layer of {states} states"
        matrix = checks.shaped(name, matrix, *shape, because=because)
        mask = _checked_mask(f"mask[{t}]", mask, name, matrix.shape, 2)
        stages.append(Stage(matrix, None, mask))
        states = matrix.shape[-1]
    checks.broadcast_batch(
        **{f"transitions[{t}]": s.shape[:-2] for t, s in enumerate(stages)}
    )
    return stages, states


def _padded(array: Array, size: int, axes: int = 1) -> Array:
    """Pads the last axes of a float array to `size` states that cannot be reached."""
    widths = [(0, 0)] * (array.ndim - axes) + [
        (0, size - n) for n in array.shape[-axes:]
    ]
    return jnp.pad(array, widths, constant_values=jnp.inf)


def _stacked(stages: list[Stage], size: int, dtype: np.dtype) -> Stage:
    """Joins matrices of unequal sizes into one array."""
    matrices = (
        jnp.where(True if mask is None else mask, cost.astype(dtype), jnp.inf)
        for cost, _, mask in stages
    )
    matrices = jnp.broadcast_arrays(*(_padded(x, size, axes=2) for x in matrices))
    return Stage(jnp.stack(matrices, -3), None, None)
