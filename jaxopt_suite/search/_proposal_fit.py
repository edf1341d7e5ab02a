"""Checks and training of any proposal, and its fit to feasible examples."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.typing import ArrayLike

from jaxopt_suite._core import checks
from jaxopt_suite._numerics import all_finite, descend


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
    loss_fn: Callable[[Any, Any], Array],
    weights: Any,
    optimizer: Any,
    batches: Array,
    *data: Any,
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


@eqx.filter_jit
def _fit_prior(
    proposal: Any, x: Array, rate: Array, penalty: Array, num_steps: int
) -> tuple[Any, Array]:
    live, start = jnp.isfinite(log_probs(proposal, x)), weights_of(proposal)
    x, count = x[jnp.where(live, jnp.arange(len(x)), jnp.argmax(live))], live.sum()

    def loss(weights: Any, _: Array) -> Array:
        likelihood = (live * log_probs(eqx.combine(weights, proposal), x)).sum()
        moved = optax.tree.norm(optax.tree.sub(weights, start), squared=True)
        return (penalty * moved - likelihood) / count.astype(rate.dtype)

    found = train(
        loss, start, optax.adam(rate), jnp.arange(num_steps), x, rate, penalty
    )
    return eqx.combine(found, proposal), count
