"""GenBO: a generative model, trained on utilities, proposes the next batch.

"Generative Bayesian Optimization: Generative Models as Acquisition Functions", arXiv
2510.25240.

After each batch, the scores become utilities u against a rising quantile. With the
prior p0, and r = beta log(q / p0), the proposal q then takes some steps on one of

    forward KL    -sum_i p0(x_i) u_i log q(x_i),
    balanced      the same, plus mean_i q(x_i),
    preference    -log sigmoid(r(better) - r(worse)),    over random pairs,

plus a penalty on the distance from its first weights. That is `_fit`.
"""

from dataclasses import KW_ONLY
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from jax.typing import ArrayLike

from jaxopt_suite._core import checks, filter_jit, settings
from jaxopt_suite.search._genbo._proposals import (
    check_methods,
    checked_candidates,
    checked_rate,
    log_probs,
    one_sample,
    proposal_dtype,
    train,
    weights_of,
)
from jaxopt_suite.search._searcher import (
    Searcher,
    SearchSolution,
    Tally,
    compiled,
    no_derivative,
    solution,
    told_scores,
)
from jaxopt_suite.search._statistics import (
    below_top,
    live_quantile,
    score_floor,
    standardized,
)

UTILITIES = ("soft_ei", "ei", "pi", "mean")
LOSSES = ("forward_kl", "balanced_forward_kl", "preference", "robust_preference")
_SOFTNESS = 0.25  # of soft EI, in standard deviations of the scores
_LARGEST_LOG_RATIO = 20.0  # keeps the balancing term finite


class GenBOState(NamedTuple):
    """The data, where a failed trial scores -inf, and the proposal's weights.

    `num_distinct` counts the different candidates in the last batch.
    """

    tally: Tally
    weights: Any
    x: Array
    scores: Array
    log_sampler: Array
    used: Array
    first_batch_size: Array
    num_distinct: Array


def _fit(genbo: "GenBO", state: GenBOState, evaluations: Array) -> Any:
    """Returns the proposal's weights after training on all the data."""
    dtype, live = state.scores.dtype, state.scores > -jnp.inf
    # An empty row may hold what the proposal cannot give, so it borrows the first.
    x = state.x[jnp.where(state.used, jnp.arange(len(live)), 0)]
    span = jnp.maximum(
        genbo.max_evaluations - genbo.batch_size - state.first_batch_size, 1
    )
    done = jnp.minimum((evaluations - state.first_batch_size) / span, 1).astype(dtype)
    low, high = jnp.log(genbo.quantiles)
    quantile = jnp.exp(low * (high / low) ** done)
    utility = utilities(genbo.utility, state.scores, live, quantile)
    log_prior = jnp.zeros_like(utility)
    if genbo.prior is not None:
        log_prior = log_probs(genbo.prior, x).astype(dtype)
    used = state.used & jnp.isfinite(log_prior)
    log_sampler = state.log_sampler * genbo.importance_weights
    data_weights = kl_weights(used * utility, log_prior - log_sampler)
    count = jnp.maximum(state.used.sum(), 1).astype(dtype)
    flip = genbo.flip_probability if genbo.loss == "robust_preference" else 0.0

    def loss(weights: Any, key: Array) -> Array:
        log_q = log_probs(eqx.combine(weights, genbo.proposal), x).astype(dtype)
        if "preference" in genbo.loss:
            other = (count * jax.random.uniform(key, used.shape, jnp.float32)).astype(
                jnp.int32
            )
            signs = jnp.sign(utility - utility[other]) * (used & used[other])
            reward = genbo.beta * jnp.where(used, log_q - log_prior, 0)
            value = preference(reward - reward[other], signs, flip)
        else:
            value = forward_kl(log_q, data_weights)
        if genbo.loss == "balanced_forward_kl":
            value += balance(log_q, log_sampler, used)
        moved = optax.tree.sub(weights, weights_of(genbo.proposal))
        distance = optax.tree.norm(moved, squared=True)
        return value + genbo.regularization / count * distance

    keys = jax.random.split(state.tally.keys().tell, genbo.fit_steps)
    optimizer = genbo.optimizer or optax.adam(genbo.learning_rate)
    return train(loss, state.weights, optimizer, keys)


def utilities(kind: str, scores: Array, live: Array, quantile: Array) -> Array:
    """Returns utilities that are not negative, and 0 for failed trials."""
    # Ties are judged before any division, which rounds differently in each fusion.
    gaps = below_top(scores, live)
    floor = jnp.minimum(score_floor(gaps, live), 0)
    excess = gaps - jnp.maximum(live_quantile(gaps, live, quantile), floor)
    above = live & (excess > 0)
    # Tying with the worst is no success, unless there is nothing better.
    attained = (live & (excess >= 0) & ((gaps > floor) | (floor == 0))).astype(
        gaps.dtype
    )
    gaps = jnp.maximum(gaps, floor)
    spread = jnp.where(floor < 0, standardized(gaps, live)[1], 1)
    excess /= spread
    # Scores crowd under a maximum, where a width set by the rest would blur them all.
    usual = jnp.where(above.any(), jnp.mean(excess, where=above), jnp.inf)
    found = {
        "soft_ei": lambda: jax.nn.softplus(excess / jnp.minimum(_SOFTNESS, usual)),
        "ei": lambda: jnp.maximum(excess, 0),
        "pi": lambda: attained,
        "mean": lambda: (gaps - floor) / spread,
    }[kind]()
    found = jnp.where(live, found, 0)
    return jnp.where(found.any(), found, attained)  # ties can leave every one at 0


def kl_weights(utility: Array, log_ratio: Array) -> Array:
    """Returns utility times exp(log_ratio), scaled to sum to 1, or else zeros."""
    logs = jnp.where(utility > 0, jnp.log(utility) + log_ratio, -jnp.inf)
    return jnp.where((logs > -jnp.inf).any(), jax.nn.softmax(logs), 0)


def forward_kl(log_q: Array, weights: Array) -> Array:
    """The cross-entropy from the weighted data."""
    return -(weights * jnp.where(weights > 0, log_q, 0)).sum()


def balance(log_q: Array, log_sampler: Array, used: Array) -> Array:
    """The mean of q over the sampler's density: it moves mass off useless points."""
    ratios = jnp.exp(jnp.minimum(log_q - log_sampler, _LARGEST_LOG_RATIO))
    return jnp.where(used, ratios, 0).sum() / jnp.maximum(used.sum(), 1).astype(
        log_q.dtype
    )


def preference(gaps: Array, signs: Array, flip: Array | float) -> Array:
    """The mean loss of pairs, unbiased if a fraction `flip` of them is mislabelled.

    `gaps` is beta times the difference in log(q / prior). A sign of 0 skips its pair.
    """
    h = signs * jnp.where(signs != 0, gaps, 0)
    terms = ((1 - flip) * jax.nn.softplus(-h) - flip * jax.nn.softplus(h)) / (
        1 - 2 * flip
    )
    return (abs(signs) * terms).sum() / jnp.maximum(abs(signs).sum(), 1)


class GenBO(Searcher):
    """Samples each batch from a model that is trained to favour high utility.

    After each batch, all scores so far become utilities against a rising quantile, and
    the proposal q takes some steps on one loss. No surrogate is fitted. Forward KL is
    `-sum(p0 u log q)`, and its balanced form adds the mean of q. The preference loss is
    `-log sigmoid(beta (r_better - r_worse))` with `r = log(q / p0)` on random pairs,
    and its robust form allows for flipped pairs ("Generative Bayesian Optimization:
    Generative Models as Acquisition Functions").

    Args:
        proposal: An Equinox module with `sample(key)` and `log_prob(x)` for one array.
        max_evaluations: The budget, starting data included. Beyond it, new data replace
            the worst.
        batch_size: How many candidates `ask` gives. `tell` takes any number.
        loss: "forward_kl", "balanced_forward_kl", "preference" or "robust_preference".
        utility: "soft_ei", "ei" (improvement over the quantile), "pi" (whether it is
            reached) or "mean" (the score less the least).
        prior: The density p0, with a `log_prob`, such as `fit_prior` gives. By default
            uniform. To start from it, pass it as `proposal` too.
        importance_weights: Whether the KL losses divide by the density that each point
            was drawn with. Then q tends to p0 times the expected utility; without, it
            sharpens each round.
        quantiles: The threshold's quantile after the first batch and at the budget's
            end.
        beta: The preference losses' inverse temperature.
        flip_probability: The robust loss's fraction of mislabelled pairs, below 0.5.
        regularization: Over the number of data, it multiplies the squared distance from
            the first weights. By default 1 for the KL losses, and 0.1 for the others.
        fit_steps: The optimizer's steps in each `tell`.
        learning_rate: Adam's. By default the proposal's `learning_rate`, or else 0.01.
        optimizer: An optax transformation in place of Adam. Each `tell` starts it anew.
    """

    _: KW_ONLY
    proposal: Any
    prior: Any
    quantiles: Array
    beta: Array = settings.positive()
    flip_probability: Array = settings.real(0, 0.5)
    regularization: Array = settings.real()
    learning_rate: Array = settings.positive()
    optimizer: Any = eqx.field(static=True)
    max_evaluations: int = eqx.field(static=True)
    batch_size: int = eqx.field(static=True)
    loss: str = eqx.field(static=True)
    utility: str = eqx.field(static=True)
    importance_weights: bool = eqx.field(static=True)
    fit_steps: int = eqx.field(static=True)
    _state_type: ClassVar[type] = GenBOState

    def __init__(
        self,
        proposal: Any,
        *,
        max_evaluations: int,
        batch_size: int = 64,
        loss: str = "forward_kl",
        utility: str = "soft_ei",
        prior: Any = None,
        importance_weights: bool = False,
        quantiles: tuple[ArrayLike, ArrayLike] = (0.5, 0.99),
        beta: ArrayLike = 1.0,
        flip_probability: ArrayLike = 0.1,
        regularization: ArrayLike | None = None,
        fit_steps: int = 50,
        learning_rate: ArrayLike | None = None,
        optimizer: optax.GradientTransformation | None = None,
    ) -> None:
        dtype = proposal_dtype(proposal)
        if prior is not None:
            check_methods("prior", prior, "log_prob")
        checks.choice("loss", loss, LOSSES)
        checks.choice("utility", utility, UTILITIES)
        self.importance_weights = checks.flag("importance_weights", importance_weights)
        if importance_weights and "preference" in loss:
            raise ValueError(f"importance_weights is for the KL losses, got {loss!r}.")
        if optimizer is not None:
            checks.optimizer("optimizer", optimizer)
            if learning_rate is not None:
                raise ValueError("Give learning_rate or optimizer, got both.")
        self.proposal, self.prior, self.optimizer = proposal, prior, optimizer
        self.loss, self.utility = loss, utility
        self.batch_size = checks.count("batch_size", batch_size, 1)
        self.max_evaluations = checks.count(
            "max_evaluations", max_evaluations, batch_size
        )
        self.fit_steps = checks.count("fit_steps", fit_steps)
        checks.shaped("quantiles", quantiles, 2)
        for level in quantiles:
            checks.in_range("quantiles", level, 0, 1, "()")
        self.quantiles = jnp.asarray(quantiles, dtype)
        if regularization is None:
            regularization = 0.1 if "preference" in loss else 1.0
        self._set(
            dtype,
            beta=beta,
            flip_probability=flip_probability,
            regularization=regularization,
        )
        self.learning_rate = checked_rate(proposal, learning_rate)

    def _invalid(self) -> Array:
        inside = (self.quantiles > 0) & (self.quantiles < 1)
        return settings.invalid(self) | ~inside.all()

    @compiled
    def init(self, *, key: Array) -> GenBOState:
        """Returns the state before any evaluation. `tell` it the data that you have."""
        rows = self.max_evaluations
        dtype = self.beta.dtype
        like = one_sample(self.proposal)
        return GenBOState(
            Tally.start(checks.key(key)),
            weights_of(self.proposal),
            jnp.zeros((rows, *like.shape), like.dtype),
            jnp.full(rows, -jnp.inf, dtype),
            jnp.zeros(rows, dtype),
            jnp.zeros(rows, bool),
            first_batch_size=jnp.zeros((), jnp.int32),
            num_distinct=jnp.zeros((), jnp.int32),
        )

    @compiled
    def ask(self, state: GenBOState) -> Array:
        """Returns `batch_size` samples of the current proposal."""
        proposal = self.distribution(state)
        keys = jax.random.split(state.tally.keys().ask, self.batch_size)
        return jax.vmap(lambda key: proposal.sample(key))(keys)

    def tell(self, state: GenBOState, x: Any, scores: Any) -> GenBOState:
        """Records any candidates and their scores, and trains the proposal.

        Raises:
            ValueError: Outside `jit`, if a scored candidate is one that the proposal
                cannot give. Inside, that is a failed trial.
        """
        rows = self._checked(state).x
        x = checked_candidates("x", x, jax.ShapeDtypeStruct(rows.shape[1:], rows.dtype))
        scores = told_scores(scores, len(x), state.scores.dtype)
        if len(x) > self.max_evaluations:
            raise ValueError(
                f"x must have at most max_evaluations={self.max_evaluations} rows, "
                f"got {len(x)}."
            )
        state, impossible = _tell(self, state, x, scores)
        if (known := checks.concrete(impossible)) is not None and known.any():
            raise ValueError(
                f"x must hold candidates that the proposal can give, got "
                f"{np.asarray(x)[known.argmax()]} in row {known.argmax()}."
            )
        return state

    @compiled
    def result(self, state: GenBOState) -> SearchSolution:
        """Returns the candidate with the best single score."""
        best = jnp.argmax(self._checked(state).scores)
        return solution(self, state, state.x[best], state.scores[best])

    def distribution(self, state: GenBOState) -> Any:
        """Returns the proposal as it has been trained so far."""
        return eqx.combine(self._checked(state).weights, self.proposal)


def _distinct(x: Array) -> Array:
    """Counts different rows by a hash, so that a large batch costs only a sort."""
    bits = lax.bitcast_convert_type(x, jnp.uint8).reshape(len(x), -1).astype(jnp.uint32)
    rng = np.random.default_rng(0)
    odd = rng.integers(2**32, size=bits.shape[1], dtype=np.uint32) | 1
    hashes = jnp.sort((bits * odd).sum(1, dtype=jnp.uint32))
    return 1 + (hashes[1:] != hashes[:-1]).sum(dtype=jnp.int32)


@filter_jit
def _tell(
    genbo: GenBO, state: GenBOState, x: Array, scores: Array
) -> tuple[GenBOState, Array]:
    x, scores = no_derivative((x, scores))
    log_sampler = log_probs(genbo.distribution(state), x).astype(scores.dtype)
    possible, finite = jnp.isfinite(log_sampler), jnp.isfinite(scores)
    # Empty rows fill first, from the top, and then the worst are replaced.
    rows = jnp.lexsort((state.scores, state.used))[: len(x)]
    slots = jnp.where(possible, rows[jnp.cumsum(possible) - 1], len(state.used))
    # The best so far stays even when one batch fills the whole table.
    best = jnp.argmax(state.scores)
    scores = jnp.where(finite, scores, -jnp.inf)
    beaten = scores >= state.scores[best]
    slots = jnp.where((slots == best) & ~beaten, len(state.used), slots)
    state = state._replace(
        x=state.x.at[slots].set(x, mode="drop"),
        scores=state.scores.at[slots].set(scores, mode="drop"),
        log_sampler=state.log_sampler.at[slots].set(log_sampler, mode="drop"),
        used=state.used.at[slots].set(True, mode="drop"),
        first_batch_size=jnp.where(
            state.tally.steps == 0, len(x), state.first_batch_size
        ),
        num_distinct=_distinct(x),
    )
    tally = state.tally.after(possible & finite)
    weights = _fit(genbo, state, tally.evaluations)
    return state._replace(tally=tally, weights=weights), finite & ~possible
