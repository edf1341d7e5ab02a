"""GenBO's proposals: three generative models, and the checks and training of any."""

import math
from collections.abc import Callable
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jaxopt_suite._core import checks, filter_jit, scan
from jaxopt_suite._numerics import all_finite, descend, draw
from jaxopt_suite.search._searcher import chosen_dtype


def _sequence(x: Any, length: int) -> Array:
    x = checks.integer_array("x", x)
    checks.shape("x", x, length)
    return jnp.asarray(x)


def _sequence_log_prob(logits: Array, x: Array) -> Array:
    chosen = x[:, None] == jnp.arange(logits.shape[1])
    total = jnp.where(chosen, jax.nn.log_softmax(logits), 0).sum()
    return jnp.where(chosen.sum() == len(x), total, -jnp.inf)


class MeanFieldCategorical(eqx.Module):
    """Sequences whose positions are independent. It starts uniform.

    It learns fastest, but cannot hold two optima or a motif that may stand anywhere.

    Args:
        length: The number of positions.
        vocabulary_size: The number of symbols, which count from 0.
        dtype: The weights'. By default, JAX's default float.
    """

    logits: Array
    learning_rate: ClassVar[float] = 0.1

    def __init__(
        self, length: int, vocabulary_size: int, *, dtype: DTypeLike | None = None
    ) -> None:
        length = checks.count("length", length, 1)
        symbols = checks.count("vocabulary_size", vocabulary_size, 1)
        self.logits = jnp.zeros((length, symbols), chosen_dtype(dtype))

    def sample(self, key: Array) -> Array:
        """Draws one sequence."""
        uniform = jax.random.uniform(
            checks.key(key), self.logits.shape[:1], self.logits.dtype
        )
        return jax.vmap(draw)(jax.nn.softmax(self.logits), uniform)

    def log_prob(self, x: ArrayLike) -> Array:
        """Returns one sequence's log-probability, -inf with a symbol out of range."""
        return _sequence_log_prob(self.logits, _sequence(x, len(self.logits)))


class AutoregressiveCategorical(eqx.Module):
    """Sequences drawn symbol by symbol from a GRU. It starts uniform.

    Args:
        length: The number of positions.
        vocabulary_size: The number of symbols, which count from 0.
        key: For the weights.
        width: The size of the GRU's state.
        dtype: The weights'. By default, JAX's default float.
    """

    symbols: Array
    positions: Array
    cell: eqx.nn.GRUCell
    head: Array
    logits: Array
    learning_rate: ClassVar[float] = 0.01

    def __init__(
        self,
        length: int,
        vocabulary_size: int,
        *,
        key: Array,
        width: int = 16,
        dtype: DTypeLike | None = None,
    ) -> None:
        self.logits = MeanFieldCategorical(length, vocabulary_size, dtype=dtype).logits
        width, dtype = checks.count("width", width, 1), self.logits.dtype
        keys = jax.random.split(checks.key(key))
        rows = jax.random.normal(keys[0], (length + vocabulary_size + 1, width), dtype)
        self.positions, self.symbols = rows[:length], rows[length:]
        self.cell = eqx.nn.GRUCell(width, width, dtype=dtype, key=keys[1])
        self.head = jnp.zeros((width, vocabulary_size), dtype)

    def _run(self, given: Array, sampling: bool) -> tuple[Array, Array]:
        """Returns the logits and the symbols, from symbols or from uniform numbers."""

        def step(carry: tuple[Array, Array], here: Any) -> tuple[Any, Any]:
            (hidden, previous), (position, bias, given) = carry, here
            hidden = self.cell(self.symbols[previous] + position, hidden)
            logits = bias + hidden @ self.head
            symbol = draw(jax.nn.softmax(logits), given) if sampling else given
            return (hidden, symbol.astype(jnp.int32)), (logits, symbol)

        start = jnp.zeros_like(self.positions[0]), jnp.int32(-1)
        _, found = scan(step, start, (self.positions, self.logits, given))
        return found

    def sample(self, key: Array) -> Array:
        """Draws one sequence."""
        uniform = jax.random.uniform(
            checks.key(key), self.logits.shape[:1], self.logits.dtype
        )
        _, symbols = self._run(uniform, sampling=True)
        return symbols

    def log_prob(self, x: ArrayLike) -> Array:
        """Returns one sequence's log-probability, -inf with a symbol out of range."""
        return _sequence_log_prob(*self._run(_sequence(x, len(self.logits)), False))


class GaussianMixture(eqx.Module):
    """Vectors from a mixture of Gaussians with diagonal covariances.

    Its weights are in units of `scale` about `center`, so one learning rate suits any
    problem. It has no bounds: score a point outside yours as NaN.

    Args:
        center: The first mean, `(dim,)`.
        scale: About the first standard deviation: a scalar, or one for each coordinate.
        key: For the components' first means.
        num_components: How many Gaussians.
    """

    logits: Array
    means: Array
    log_scales: Array
    # The centre and the scale as bits, which no optimizer changes.
    _frame: Array
    learning_rate: ClassVar[float] = 0.02

    def __init__(
        self, center: Any, scale: Any = 1.0, *, key: Array, num_components: int = 4
    ) -> None:
        center = checks.shaped("center", center, "dim")
        scale = checks.positive_array("scale", scale)
        known = checks.concrete(center)
        if known is not None and not np.isfinite(known).all():
            raise ValueError(f"center must be finite, got {known}.")
        if scale.ndim:
            checks.shape("scale", scale, len(center), because="or be a scalar")
        dtype = checks.float_dtype(center, scale)
        frame = jnp.stack(
            jnp.broadcast_arrays(*(jnp.asarray(x, dtype) for x in (center, scale)))
        )
        self._frame = lax.bitcast_convert_type(frame, jnp.uint32)
        shape = checks.count("num_components", num_components, 1), len(center)
        apart = 0.5 if num_components > 1 else 0.0
        self.logits = jnp.zeros(shape[0], dtype)
        self.means = apart * jax.random.normal(checks.key(key), shape, dtype)
        self.log_scales = jnp.full(shape, math.log(1 - apart**2) / 2, dtype)

    def sample(self, key: Array) -> Array:
        """Draws one vector."""
        first, second = jax.random.split(checks.key(key))
        center, scale = lax.bitcast_convert_type(self._frame, self.means.dtype)
        k = draw(
            jax.nn.softmax(self.logits),
            jax.random.uniform(first, (), self.logits.dtype),
        )
        normal = jax.random.normal(second, center.shape, center.dtype)
        return center + scale * (self.means[k] + jnp.exp(self.log_scales[k]) * normal)

    def log_prob(self, x: ArrayLike) -> Array:
        """Returns one vector's log-density."""
        center, scale = lax.bitcast_convert_type(self._frame, self.means.dtype)
        x = checks.shaped("x", x, len(center))
        z = ((x - center) / scale - self.means) * jnp.exp(-self.log_scales)
        each = jax.nn.log_softmax(self.logits) - (z**2 / 2 + self.log_scales).sum(1)
        return jax.nn.logsumexp(each) - jnp.log(math.sqrt(2 * math.pi) * scale).sum()


def check_methods(name: str, value: Any, *methods: str) -> None:
    """Accepts an object that has these methods."""
    for method in methods:
        if not callable(getattr(value, method, None)):
            raise TypeError(
                f"{name} must have a method {method}, got a {type(value).__name__}."
            )


def weights_of(proposal: Any) -> Any:
    """Returns the arrays that train."""
    return eqx.filter(proposal, eqx.is_inexact_array)


def proposal_dtype(proposal: Any) -> np.dtype:
    """Accepts a proposal, and returns the dtype of its weights."""
    check_methods("proposal", proposal, "sample", "log_prob")
    if not (leaves := jax.tree.leaves(weights_of(proposal))):
        raise TypeError("proposal must be an Equinox module with weights, got none.")
    return checks.float_dtype(*leaves)


def checked_rate(proposal: Any, learning_rate: Any) -> Array:
    """Accepts a learning rate. None stands for the proposal's own."""
    if learning_rate is None:
        learning_rate = getattr(proposal, "learning_rate", 0.01)
    rate = checks.scalar("learning_rate", learning_rate, ends="()")
    return jnp.asarray(rate, proposal_dtype(proposal))


def log_probs(model: Any, x: Array) -> Array:
    """Returns the log-probability of each row."""
    return jax.vmap(lambda row: checks.objective("log_prob", model.log_prob(row)))(x)


def checked_candidates(name: str, x: Any, like: Any) -> Array:
    """Accepts rows with the shape and the kind of a sample."""
    whole = jnp.issubdtype(like.dtype, jnp.integer)
    x = (checks.integer_array if whole else checks.real_array)(name, x)
    checks.shape(name, x, "n", *like.shape, because="like the proposal's samples")
    return jnp.asarray(x, like.dtype)


def one_sample(proposal: Any) -> Any:
    """Returns the shape and the dtype of a proposal's sample."""
    like = eqx.filter_eval_shape(lambda: proposal.sample(jax.random.key(0)))
    checks.instance("a sample of proposal", like, jax.ShapeDtypeStruct, "one array")
    return like


def train(
    loss_fn: Callable[[Any, Any], Array], weights: Any, optimizer: Any, batches: Array
) -> Any:
    """Takes a step on each batch. Weights that end up not finite are undone."""
    found = descend(loss_fn, optimizer, weights, batches).params
    return optax.tree.where(all_finite(found), found, weights)


def fit_prior(
    proposal: Any,
    examples: ArrayLike,
    *,
    num_steps: int = 200,
    learning_rate: ArrayLike | None = None,
    regularization: ArrayLike = 0.1,
) -> Any:
    """Returns a proposal fitted to feasible examples by maximum likelihood.

    Args:
        proposal: As for `GenBO`.
        examples: One in each row. A row that the proposal cannot give, such as one with
            a NaN, is left out.
        num_steps: Adam's steps.
        learning_rate: By default the proposal's `learning_rate`, or else 0.01.
        regularization: As for `GenBO`. It leaves some mass for what was not seen.

    Examples:
        >>> import numpy as np
        >>> from jaxopt_suite import search
        >>> prior = search.fit_prior(
        ...     search.MeanFieldCategorical(2, 3), [[0, 1], [0, 2]] * 50)
        >>> round(float(np.exp(prior.log_prob([0, 2]))), 1)
        0.5
    """
    rate = checked_rate(proposal, learning_rate)
    examples = checked_candidates("examples", examples, one_sample(proposal))
    penalty = jnp.asarray(checks.scalar("regularization", regularization), rate.dtype)
    if not len(examples):
        raise ValueError("examples must hold a row or more, got none.")
    fitted, count = _fit_prior(
        proposal, examples, rate, penalty, checks.count("num_steps", num_steps)
    )
    if checks.concrete(count) == 0:
        raise ValueError(
            "examples must hold a row that the proposal can give, got none."
        )
    return fitted


@filter_jit
def _fit_prior(
    proposal: Any, x: Array, rate: Array, penalty: Array, num_steps: int
) -> tuple[Any, Array]:
    live, start = jnp.isfinite(log_probs(proposal, x)), weights_of(proposal)
    x, count = x[jnp.where(live, jnp.arange(len(x)), jnp.argmax(live))], live.sum()

    def loss(weights: Any, _: Array) -> Array:
        likelihood = (live * log_probs(eqx.combine(weights, proposal), x)).sum()
        moved = optax.tree.norm(optax.tree.sub(weights, start), squared=True)
        return (penalty * moved - likelihood) / count.astype(rate.dtype)

    found = train(loss, start, optax.adam(rate), jnp.arange(num_steps))
    return eqx.combine(found, proposal), count
