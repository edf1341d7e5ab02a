"""AutoQD: CMA-MAE on descriptors that are learned from trajectories.

"AutoQD: Automatic Discovery of Diverse Behaviors with Quality-Diversity Optimization",
arXiv 2506.05634.

With D random Fourier features of a step s, a policy's embedding and descriptor are

    phi(s) = sqrt(2 / D) cos(W s + b),
    psi = sum_t discount^t phi(s_t) / sum_t discount^t,
    descriptor = A psi + c.

`_tell` is one round. In it `embed` gives psi, `calibrated_pca` fits A and c as the
leading axes of the elites' psi, weighted by score, and `_cma_mae` fills the grid.
"""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxopt_suite._core import checks, cond, filter_jit, jit, settings
from jaxopt_suite._numerics import eigh, matmul, unit
from jaxopt_suite.search._autoqd import _cma_mae as mae
from jaxopt_suite.search._searcher import (
    Searcher,
    SearchSolution,
    Tally,
    compiled,
    no_derivative,
    solution,
)
from jaxopt_suite.search._statistics import (
    live_entry,
    live_quantile,
    standardized,
    standardized_scores,
)

_SPIKE = 5.0  # how far beyond the usual range a step is left out, in its widths

_EDGE = 1.2  # the paper's grid runs from -1.2 to 1.2 along each descriptor


class Features(NamedTuple):
    """Random Fourier features of steps, less `center` and over `scale`."""

    frequencies: Array
    phases: Array
    center: Array
    scale: Array


class Projection(NamedTuple):
    """An affine map from embeddings to descriptors."""

    matrix: Array
    offset: Array

    def __call__(self, embeddings: Array) -> Array:
        return matmul(embeddings, self.matrix) + self.offset


class AutoQDState(NamedTuple):
    """`embeddings` has a row for each cell of the inner search's archive."""

    inner: mae.CMAMAEState
    embeddings: Array
    features: Features
    projection: Projection

    @property
    def tally(self) -> Tally:
        return self.inner.tally


@filter_jit
def _tell(
    qd: "AutoQD", state: AutoQDState, x: Any, scores: Array, steps: Array, mask: Array
) -> AutoQDState:
    """Embeds a batch, adds it to the grid, and updates the emitters."""
    rows, scores, steps = no_derivative((mae.as_rows(x), scores, steps))
    valid = (jnp.isfinite(steps).all(3) | ~mask).all((1, 2)) & jnp.isfinite(scores)
    started = state.inner.archive.occupied.any()
    # The scales are frozen once there is an elite: stored embeddings would go stale.
    features = cond(
        started,
        lambda: state.features,
        lambda: fitted_to(state.features, steps, mask & valid[:, None, None]),
    )
    embeddings = embed(features, steps, mask, qd.discount)
    scores = jnp.where(valid & jnp.isfinite(embeddings).all(1), scores, jnp.nan)
    due = ~started | (state.tally.steps + 1 == np.array(qd.refit_at, np.int32)).any()
    batch = qd, state._replace(features=features), rows, scores, embeddings
    state, gains = cond(due, lambda: _refit(*batch), lambda: _insert(*batch))
    return state._replace(inner=mae.adapt(qd._inner, state.inner, rows, gains, due))


def embed(features: Features, steps: Array, mask: Array, discount: Array) -> Array:
    """Returns the discounted mean feature of each policy's `(rollouts, T, dim)` steps.

    The weights sum to 1 over the whole horizon, so a rollout that ends early is
    shorter.
    """
    weights = discount ** jnp.arange(steps.shape[2], dtype=steps.dtype)
    weights = mask * weights / (weights.sum() * steps.shape[1])
    steps = jnp.where(mask[..., None], (steps - features.center) / features.scale, 0)
    waves = jnp.cos(matmul(steps, features.frequencies) + features.phases)
    total = jnp.einsum("nrt,nrtd->nd", weights, waves, precision="highest")
    return math.sqrt(2 / len(features.phases)) * total


def calibrated_pca(embeddings: Array, weights: Array, k: int) -> Projection:
    """Maps the 5% and 95% quantiles along `k` weighted principal axes to -1 and 1."""
    live = weights > 0
    weights = weights / jnp.where(live.any(), weights.sum(), 1)
    embeddings = jnp.where(live[:, None], embeddings, 0)
    center = matmul(weights, embeddings)
    rows = embeddings - center
    axes = eigh(matmul(rows.T * weights, rows))[1][:, :k]
    axes *= jnp.sign(axes[jnp.argmax(abs(axes), 0), jnp.arange(k)])
    ends = jnp.array([0.05, 0.95], rows.dtype)
    low, high = jax.vmap(live_quantile, (1, None, None), 1)(
        matmul(rows, axes), live, ends
    )
    # Embeddings are about 1 long, so a smaller spread than this is rounding.
    half = jnp.where(high - low > 100 * jnp.finfo(rows.dtype).eps, (high - low) / 2, 1)
    return Projection(axes / half, -(matmul(center, axes) + (low + high) / 2) / half)


def _insert(
    qd: "AutoQD", state: AutoQDState, x: Array, scores: Array, embeddings: Array
) -> tuple[AutoQDState, Array]:
    descriptors = state.projection(embeddings)
    inner, gains = mae.insert(qd._inner, state.inner, x, scores, descriptors)
    live = jnp.where(gains > -jnp.inf, scores, jnp.nan)
    of_embeddings = eqx.tree_at(lambda a: a.x, state.inner.archive, state.embeddings)
    stored = of_embeddings.add(embeddings, live, descriptors).x
    return state._replace(inner=inner, embeddings=stored), gains


def _refit(
    qd: "AutoQD", state: AutoQDState, x: Array, scores: Array, embeddings: Array
) -> tuple[AutoQDState, Array]:
    """Fits the descriptors to the elites and the batch, and fills a new grid."""
    archive, count = state.inner.archive, len(scores)
    x, scores, embeddings = jax.tree.map(
        lambda *parts: jnp.concatenate(parts),
        (x, scores, embeddings),
        (archive.x, archive.scores, state.embeddings),
    )
    weights = score_weights(scores, jnp.isfinite(scores))
    projection = calibrated_pca(embeddings, weights, len(archive.shape))
    empty = jnp.full_like(archive.scores, -jnp.inf)
    inner = state.inner._replace(
        archive=eqx.tree_at(lambda a: a.scores, archive, empty), thresholds=empty
    )
    state, gains = _insert(
        qd, state._replace(inner=inner, projection=projection), x, scores, embeddings
    )
    return state, gains[:count]


def random_features(key: Array, dim: int, count: int, bandwidth: Array) -> Features:
    """Draws the features of a Gaussian kernel."""
    first, second = jax.random.split(key)
    dtype = bandwidth.dtype
    return Features(
        jax.random.normal(first, (dim, count), dtype) / bandwidth,
        jax.random.uniform(second, (count,), dtype, maxval=2 * math.pi),
        jnp.zeros(dim, dtype),
        jnp.ones(dim, dtype),
    )


def fitted_to(features: Features, steps: Array, mask: Array) -> Features:
    """Takes the centre and the scale from the steps `(n, ..., dim)` that count."""
    steps = steps.reshape(len(steps), -1, steps.shape[-1])
    live = mask.reshape(steps.shape[:2]) & jnp.isfinite(steps).all(2)
    center, scale = jax.vmap(_center_and_scale, (2, None))(steps, live)
    return features._replace(center=center, scale=scale)


def _center_and_scale(values: Array, live: Array) -> tuple[Array, Array]:
    """Takes one coordinate, a row for each policy, and leaves its spikes out.

    The usual range is what nine policies in ten stay within, so a brief event that
    many of them show is no spike.
    """

    def usual_peak(values: Array) -> Array:
        peaks = jnp.max(values, 1, where=live, initial=-jnp.inf)
        return live_entry(peaks, live.any(1), 0.9)

    high, low = usual_peak(values), -usual_peak(-values)
    margin = jnp.where(high > low, _SPIKE * (high - low), jnp.inf)
    live &= ~((values < low - margin) | (values > high + margin))
    count = jnp.maximum(live.sum(), 1).astype(values.dtype)
    _, scale = standardized(values.ravel(), live.ravel())
    return jnp.where(live, values / count, 0).sum(), scale


def score_weights(scores: Array, live: Array) -> Array:
    """Maps the live scores onto 0 to 1, but to no less than one over their number."""
    z, _ = standardized_scores(scores, live)
    width = z.max() - z.min()
    fractions = (z - z.min()) / jnp.where(width > 0, width, 1)
    return live * jnp.maximum(fractions, 1 / jnp.maximum(live.sum(), 1).astype(z.dtype))


def vendi_score(embeddings: Array, live: Array) -> Array:
    """Returns the effective number of distinct live rows, under the cosine kernel."""
    rows = jnp.where(live[:, None], unit(embeddings), 0)
    count = jnp.maximum(live.sum(), 1).astype(rows.dtype)
    fractions, _ = eigh(matmul(rows.T, rows) / count)
    return live.any() * jnp.exp(jax.scipy.special.entr(jnp.maximum(fractions, 0)).sum())


class AutoQD(Searcher):
    """Finds policies that score well and behave differently, with no descriptors given.

    A policy's embedding is the discounted mean of random Fourier features of its steps,
    so that distances estimate the MMD between occupancy measures. The descriptors are
    the leading axes of a score-weighted PCA of the elites' embeddings, and `CMAMAE`
    fills their grid. A refit sorts the elites into the new grid and restarts the
    emitters ("AutoQD: Automatic Discovery of Diverse Behaviors with Quality-Diversity
    Optimization").

    Args:
        x0: A policy's parameters: an array, a pytree or an Equinox module.
        step_dim: The length of one step of a trajectory, such as state and action
            joined.
        num_descriptors: The grid's axes.
        cells: Its size along each, or one size for all.
        spread: The standard deviation of the first batch about `x0`. The grid is fitted
            to the behaviours seen, so a narrow start stalls unless refits are frequent.
        refit_at: The steps after which to fit the descriptors again.
        num_features: The embedding's length.
        bandwidth: The kernel's, on steps standardised by the first batch. By default,
            the root of `2 * step_dim`, about the median distance between steps.
        discount: How much less each later step weighs.
        step_size: As for `CMAMAE`. By default, from a quarter of `spread` up to all of
            it.
        num_emitters: As for `CMAMAE`.
        emitter_size: As for `CMAMAE`.
        learning_rate: As for `CMAMAE`.
        min_score: As for `CMAMAE`.
        covariance: As for `CMAMAE`.
    """

    _: KW_ONLY
    _inner: mae.CMAMAE
    spread: Array = settings.positive()
    bandwidth: Array = settings.positive()
    discount: Array = settings.real(0, 1, "(]")
    step_dim: int = eqx.field(static=True)
    num_features: int = eqx.field(static=True)
    refit_at: tuple[int, ...] = eqx.field(static=True)
    _state_type: ClassVar[type] = AutoQDState
    _scored_by: ClassVar[str] = "(score, trajectory) or (score, trajectory, mask)"

    def __init__(
        self,
        x0: Any,
        *,
        step_dim: int,
        num_descriptors: int = 2,
        cells: int | Sequence[int] = 15,
        spread: ArrayLike = 1.0,
        refit_at: Sequence[int] = (5, 15, 30, 50, 100, 200, 300),
        num_features: int = 100,
        bandwidth: ArrayLike | None = None,
        discount: ArrayLike = 0.999,
        step_size: ArrayLike | Sequence[float] | None = None,
        num_emitters: int = 3,
        emitter_size: int = 24,
        learning_rate: ArrayLike = 0.1,
        min_score: ArrayLike | None = None,
        covariance: str = "auto",
    ) -> None:
        self.step_dim = checks.count("step_dim", step_dim, 1)
        k = checks.count("num_descriptors", num_descriptors, 1)
        self.num_features = checks.count("num_features", num_features, k)
        checks.instance("refit_at", refit_at, Sequence, "a list of steps")
        self.refit_at = tuple(checks.count("refit_at", x, 1) for x in refit_at)
        spread = checks.scalar("spread", spread, ends="()")
        if step_size is None:
            count = checks.count("num_emitters", num_emitters, 1)
            step_size = spread * np.geomspace(1, 0.25, count, dtype=np.float32)
        self._inner = mae.CMAMAE(
            x0,
            bounds=[(-_EDGE, _EDGE)] * k,
            cells=cells,
            step_size=step_size,
            num_emitters=num_emitters,
            emitter_size=emitter_size,
            learning_rate=learning_rate,
            min_score=min_score,
            covariance=covariance,
        )
        width = (2 * self.step_dim) ** 0.5 if bandwidth is None else bandwidth
        self._set(
            self._inner.bounds.dtype, spread=spread, bandwidth=width, discount=discount
        )

    def _invalid(self) -> Array:
        return settings.invalid(self) | self._inner._invalid()

    @property
    def batch_size(self) -> int:
        """How many candidates `ask` gives, and `tell` takes."""
        return self._inner.batch_size

    @compiled
    def init(self, *, key: Array) -> AutoQDState:
        """Returns the state before any evaluation."""
        key, draws = jax.random.split(checks.key(key))
        inner, size = self._inner.init(key=key), self.num_features
        cells, k = inner.archive.descriptors.shape
        embeddings, *projection = (
            jnp.zeros(x, self.spread.dtype) for x in ((cells, size), (size, k), k)
        )
        features = random_features(draws, self.step_dim, size, self.bandwidth)
        return AutoQDState(inner, embeddings, features, Projection(*projection))

    @compiled
    def ask(self, state: AutoQDState) -> Any:
        """Returns candidates like `x0`, with a leading axis of `batch_size`."""
        inner = self._checked(state).inner
        started = inner.archive.occupied.any()
        sizes = jnp.where(started, inner.emitters.step_size, self.spread)
        emitters = inner.emitters._replace(step_size=sizes)
        return self._inner.ask(inner._replace(emitters=emitters))

    def tell(
        self,
        state: AutoQDState,
        x: Any,
        scores: Any,
        trajectories: Any,
        mask: Any = None,
    ) -> AutoQDState:
        """Takes the batch in the order asked, its scores and what each policy did.

        `trajectories` has shape `(n, T, step_dim)`, or `(n, rollouts, T, step_dim)`.
        `mask` lacks the last axis, and is false after a rollout's end. A NaN in a step
        that counts makes a failed trial.
        """
        steps, mask = self._steps(trajectories, mask, self.batch_size)
        return _tell(
            self, self._checked(state), *mae.told(self._inner, x, scores), steps, mask
        )

    @compiled
    def result(self, state: AutoQDState) -> SearchSolution:
        """Returns the best elite, and all of them as `archive`."""
        archive = self._checked(state).inner.archive
        return solution(self, state, *mae.elites(self._inner, archive))

    def describe(
        self, state: AutoQDState, trajectories: Any, mask: Any = None
    ) -> Array:
        """Returns the descriptors `(n, k)` of trajectories shaped as for `tell`."""
        steps, mask = self._steps(trajectories, mask, "n")
        found = embed(self._checked(state).features, steps, mask, self.discount)
        return state.projection(found)

    def vendi_score(self, state: AutoQDState) -> Array:
        """Returns the effective number of distinct behaviours among the elites."""
        occupied = self._checked(state).inner.archive.occupied
        return jit(vendi_score)(state.embeddings, occupied)

    def _steps(
        self, trajectories: Any, mask: Any, count: int | str
    ) -> tuple[Array, Array]:
        steps = checks.real_array("trajectories", trajectories)
        axes = ("rollouts", "T") if steps.ndim == 4 else ("T",)
        checks.shape("trajectories", steps, count, *axes, self.step_dim)
        if not steps.size:
            raise ValueError(f"trajectories must hold a step, got shape {steps.shape}.")
        mask = np.ones(steps.shape[:-1], bool) if mask is None else mask
        mask = checks.shaped(
            "mask", mask, *steps.shape[:-1], because="to match trajectories"
        )
        shape = len(steps), -1, steps.shape[-2]
        steps = jnp.asarray(steps.reshape(*shape, self.step_dim), self.spread.dtype)
        return steps, jnp.asarray(mask.reshape(shape) != 0)
