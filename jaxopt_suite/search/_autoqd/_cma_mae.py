"""CMA-MAE: evolution strategies that are rewarded for improving an archive.

A candidate is ranked by its score less its cell's threshold t. If k candidates beat
that, with a mean score s, then `insert` sets, for the learning rate alpha,

    t <- (1 - alpha)^k t + (1 - (1 - alpha)^k) s.
"""

import functools
import numbers
from collections.abc import Sequence
from dataclasses import KW_ONLY
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxopt_suite._core import checks, cond, filter_jit, flatten, settings
from jaxopt_suite._numerics import cholesky
from jaxopt_suite.search._autoqd import _cma_es as cma
from jaxopt_suite.search._autoqd._archive import Archive, grid
from jaxopt_suite.search._searcher import (
    Searcher,
    SearchSolution,
    Tally,
    compiled,
    no_derivative,
    solution,
    told_scores,
)
from jaxopt_suite.search._statistics import score_floor

_LARGEST_FULL = 300  # parameters, up to which "auto" keeps a full covariance


class CMAMAEState(NamedTuple):
    """The archive holds flat vectors. A threshold of -inf stands for `min_score`."""

    tally: Tally
    emitters: cma.Emitter
    archive: Archive
    thresholds: Array
    min_score: Array
    restarts: Array


class CMAMAE(Searcher):
    """Fills a grid of your descriptors with candidates that score well.

    Each cell has a threshold. Several CMA-ES emitters rank their samples by how far
    they beat it, and `c` samples that do, with mean score `g`, move it to
    `g + (1 - learning_rate)**c * (threshold - g)`. An emitter that has converged starts
    again at a random elite ("Covariance Matrix Adaptation MAP-Annealing").

    Args:
        x0: Where the emitters start: an array, a pytree or an Equinox module. A list
            of numbers is one array.
        bounds: Each descriptor's `(lower, upper)`.
        cells: The grid's size along each descriptor, or one size for all.
        step_size: The first standard deviation, or one for each emitter.
        num_emitters: How many strategies run side by side.
        emitter_size: Samples of each in a batch.
        learning_rate: 0 gives CMA-ES, and 1 gives CMA-ME. Take 0.1 for short runs.
        min_score: Where the thresholds start, below most scores. By default, the least
            score of the first batch that has one, far outliers aside.
        covariance: "full", "diagonal", or "auto", which is full up to 300 parameters.
    """

    _: KW_ONLY
    x0: Any
    bounds: Array
    step_size: Array
    learning_rate: Array = settings.real(0, 1, "[]")
    min_score: Array | None = settings.real(-np.inf, ends="()", optional=True)
    _rest: Any
    cells: tuple[int, ...] = eqx.field(static=True)
    num_emitters: int = eqx.field(static=True)
    emitter_size: int = eqx.field(static=True)
    _diagonal: bool = eqx.field(static=True)
    _state_type: ClassVar[type] = CMAMAEState
    _scored_by: ClassVar[str] = "(score, descriptor)"

    def __init__(
        self,
        x0: Any,
        *,
        bounds: ArrayLike | Sequence[Any],
        cells: int | Sequence[int],
        step_size: ArrayLike | Sequence[float] = 0.5,
        num_emitters: int = 5,
        emitter_size: int = 36,
        learning_rate: ArrayLike = 0.01,
        min_score: ArrayLike | None = None,
        covariance: str = "auto",
    ) -> None:
        self.x0, self._rest = checks.parameters("x0", _joined("x0", x0))
        leaves = jax.tree.leaves(self.x0)
        if not all(
            x is None or np.isfinite(x).all() for x in map(checks.concrete, leaves)
        ):
            raise ValueError("x0 must be finite, got a NaN or an infinity.")
        dtype = leaves[0].dtype
        self.bounds, self.cells = grid(bounds, cells, dtype)
        self.num_emitters = checks.count("num_emitters", num_emitters, 1)
        self.emitter_size = checks.count("emitter_size", emitter_size, 2)
        steps = checks.positive_array("step_size", step_size)
        if steps.ndim:
            checks.shape(
                "step_size", steps, self.num_emitters, because="or be a scalar"
            )
        self.step_size = jnp.asarray(steps, dtype)
        self._set(dtype, learning_rate=learning_rate, min_score=min_score)
        checks.choice("covariance", covariance, ("auto", "full", "diagonal"))
        size = sum(x.size for x in leaves)
        if covariance == "full":
            instead = 'Use covariance="diagonal".'
            checks.dense_size('covariance="full"', size, size, instead)
        large = size > _LARGEST_FULL
        self._diagonal = large if covariance == "auto" else covariance == "diagonal"

    def _invalid(self) -> Array:
        usable = (self.step_size > 0) & jnp.isfinite(self.step_size)
        return settings.invalid(self) | ~usable.all()

    @property
    def batch_size(self) -> int:
        """How many candidates `ask` gives, and `tell` takes."""
        return self.num_emitters * self.emitter_size

    @compiled
    def init(self, *, key: Array) -> CMAMAEState:
        """Returns the state before any evaluation."""
        start, _ = flatten("x0", self.x0)
        archive = Archive.empty(start, bounds=self.bounds, cells=self.cells)
        emitters = _fresh(self, jnp.tile(start, (self.num_emitters, 1)))
        return CMAMAEState(
            Tally.start(checks.key(key)),
            emitters,
            archive,
            archive.scores,
            jnp.full((), jnp.inf, start.dtype)
            if self.min_score is None
            else self.min_score,
            jnp.zeros((), jnp.int32),
        )

    @compiled
    def ask(self, state: CMAMAEState) -> Any:
        """Returns candidates like `x0`, with a leading axis of `batch_size`."""
        mean = self._checked(state).emitters.mean
        shape = self.num_emitters, self.emitter_size, mean.shape[1]
        normal = jax.random.normal(state.tally.keys().ask, shape, mean.dtype)
        rows = jax.vmap(cma.sample)(state.emitters, normal).reshape(self.batch_size, -1)
        return as_trees(self, rows)

    def tell(
        self, state: CMAMAEState, x: Any, scores: Any, descriptors: Any
    ) -> CMAMAEState:
        """Takes the batch in the order asked, its scores and descriptors `(n, k)`."""
        self._checked(state)
        x, scores = told(self, x, scores)
        descriptors = checks.shaped(
            "descriptors", descriptors, self.batch_size, len(self.cells)
        )
        return _tell(self, state, x, scores, jnp.asarray(descriptors, scores.dtype))

    @compiled
    def result(self, state: CMAMAEState) -> SearchSolution:
        """Returns the best elite, and all of them as `archive`."""
        return solution(self, state, *elites(self, self._checked(state).archive))


def _joined(name: str, tree: Any) -> Any:
    """Makes one array of each list or tuple of plain numbers, nested or not."""

    def plain(node: Any) -> bool:
        return (
            type(node) in (list, tuple)
            and len(node) > 0
            and all(isinstance(x, numbers.Real) or plain(x) for x in node)
        )

    return jax.tree.map(
        lambda node: checks.real_array(name, node) if plain(node) else node,
        tree,
        is_leaf=lambda node: plain(node) or isinstance(node, eqx.Module),
    )


def as_trees(mae: CMAMAE, rows: Array) -> Any:
    """Turns rows into a batch of candidates like `x0`."""
    _, unflatten = flatten("x0", mae.x0)
    return eqx.combine(jax.vmap(unflatten)(rows), mae._rest)


def as_rows(x: Any) -> Array:
    """Turns the result of `told` into rows."""
    return jnp.hstack([leaf.reshape(len(leaf), -1) for leaf in jax.tree.leaves(x)])


def told(mae: CMAMAE, x: Any, scores: Any) -> tuple[Any, Array]:
    """Accepts a batch and its scores."""
    dtype = mae.bounds.dtype
    x = checks.parameters("x", _joined("x", x), dtype)[0]
    batch = jax.tree.map(
        lambda a: jax.ShapeDtypeStruct((mae.batch_size, *a.shape), dtype), mae.x0
    )
    checks.same_shapes("x", x, "the batch that ask gives", batch)
    return x, told_scores(scores, mae.batch_size, dtype)


def elites(mae: CMAMAE, archive: Archive) -> tuple[Any, Array, Archive]:
    """Returns the best elite, its score, and the archive with elites like `x0`."""
    (start, unflatten), best = flatten("x0", mae.x0), jnp.argmax(archive.scores)
    x = unflatten(jnp.where(archive.occupied[best], archive.x[best], start))
    shaped = eqx.tree_at(lambda a: a.x, archive, as_trees(mae, archive.x))
    return eqx.combine(x, mae._rest), archive.scores[best], shaped


def _fresh(mae: CMAMAE, means: Array) -> cma.Emitter:
    steps = jnp.broadcast_to(mae.step_size, mae.num_emitters)
    return jax.vmap(functools.partial(cma.fresh, diagonal=mae._diagonal))(means, steps)


def insert(
    mae: CMAMAE, state: CMAMAEState, x: Array, scores: Array, descriptors: Array
) -> tuple[CMAMAEState, Array]:
    """Adds rows, and returns by how much each beat its threshold: -inf if it failed."""
    live = (
        jnp.isfinite(scores) & jnp.isfinite(descriptors).all(1) & jnp.isfinite(x).all(1)
    )
    floor = state.min_score
    if mae.min_score is None:
        floor = jnp.where(floor == jnp.inf, score_floor(scores, live), floor)
    cells = state.archive.cell(descriptors)
    before = jnp.where(
        state.thresholds[cells] > -jnp.inf, state.thresholds[cells], floor
    )
    gains = jnp.where(live, scores - before, -jnp.inf)

    accepted, zeros = gains > 0, jnp.zeros_like(state.thresholds)
    count = zeros.at[cells].add(accepted.astype(zeros.dtype))[cells]
    mean = zeros.at[cells].add(jnp.where(accepted, scores / count, 0))[cells]
    kept = (1 - mae.learning_rate) ** count
    thresholds = state.thresholds.at[jnp.where(accepted, cells, len(zeros))].set(
        kept * before + (1 - kept) * mean, mode="drop"
    )
    archive = state.archive.add(x, jnp.where(live, scores, jnp.nan), descriptors)
    state = state._replace(archive=archive, thresholds=thresholds, min_score=floor)
    return state, gains


def restart(mae: CMAMAE, state: CMAMAEState, which: Array) -> CMAMAEState:
    """Starts some emitters again at random elites, or at `x0` while there is none."""

    def renew() -> cma.Emitter:
        rank = jnp.cumsum(state.archive.occupied)
        u = jax.random.uniform(state.tally.keys().tell, which.shape, jnp.float32)
        cells = jnp.argmax(rank > jnp.floor(u * rank[-1])[:, None], 1)
        start, _ = flatten("x0", mae.x0)
        means = jnp.where(rank[-1] > 0, state.archive.x[cells], start)
        choose = jax.vmap(jnp.where)
        return jax.tree.map(
            lambda a, b: choose(which, a, b), _fresh(mae, means), state.emitters
        )

    emitters = cond(which.any(), renew, lambda: state.emitters)
    return state._replace(
        emitters=emitters, restarts=state.restarts + which.sum(dtype=jnp.int32)
    )


def adapt(
    mae: CMAMAE, state: CMAMAEState, x: Array, gains: Array, force: ArrayLike = False
) -> CMAMAEState:
    """Updates the emitters, and restarts those that converged, or with `force` all."""
    rates = cma.rates(x.shape[1], mae.emitter_size, mae._diagonal)
    merit = gains.reshape(mae.num_emitters, -1)
    update = jax.vmap(functools.partial(cma.update, c=rates))
    emitters = update(state.emitters, x.reshape(*merit.shape, -1), merit)
    if mae._diagonal:
        factor = jnp.sqrt(emitters.covariance)
    else:
        factor = cond(
            state.tally.steps % rates.period == 0,
            lambda: jax.vmap(cholesky)(emitters.covariance),
            lambda: emitters.factor,
        )
    emitters = emitters._replace(factor=factor)
    steps = jnp.broadcast_to(mae.step_size, mae.num_emitters)
    converged = jax.vmap(cma.should_restart)(emitters, merit, steps) | force
    state = restart(mae, state._replace(emitters=emitters), converged)
    return state._replace(tally=state.tally.after(gains > -jnp.inf))


@filter_jit
def _tell(
    mae: CMAMAE, state: CMAMAEState, x: Any, scores: Array, descriptors: Array
) -> CMAMAEState:
    rows, scores, descriptors = no_derivative((as_rows(x), scores, descriptors))
    state, gains = insert(mae, state, rows, scores, descriptors)
    return adapt(mae, state, rows, gains)
