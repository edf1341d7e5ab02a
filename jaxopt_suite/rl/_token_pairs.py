"""Preference pairs as tokens, and the log-probabilities of their answers."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxopt_suite._core import checks
from jaxopt_suite.rl._common import flags
from jaxopt_suite.rl._log_probs import sequence_log_probs


class TokenPairs(NamedTuple):
    """N preference pairs, as `pretrained.encode_pairs` returns them.

    `jax.tree.map(lambda x: x[rows], pairs)` takes some of them.

    Attributes:
        tokens: Shape (N, 2, T): the prompt with the chosen answer, then with the
            rejected one.
        mask: The same shape, false at padding.
        answer_mask: The same shape, true at the tokens of the answers.
        score_chosen: Shape (N,), a judge's scores, or None.
        score_rejected: The same of the rejected answers.
        truncated: Shape (N,), true where a pair was cut to fit, or None.
    """

    tokens: Any
    mask: Any
    answer_mask: Any
    score_chosen: Any = None
    score_rejected: Any = None
    truncated: Any = None


def checked_pairs(pairs: Any) -> TokenPairs:
    """Accepts pairs. A row's first token follows nothing, so it is not scored."""
    checks.instance("pairs", pairs, TokenPairs, "a TokenPairs")
    tokens = checks.integer_array("pairs.tokens", pairs.tokens)
    checks.shape("pairs.tokens", tokens, "N", 2, "T")
    checks.count("N, the number of pairs,", len(tokens), 1)
    mask = flags("pairs.mask", pairs.mask, tokens.shape)
    answers = checks.real_array("pairs.answer_mask", pairs.answer_mask)
    answers = flags("pairs.answer_mask", answers, tokens.shape)
    scores = [
        None if x is None else checks.shaped(f"pairs.{name}", x, len(tokens))
        for name, x in zip(pairs._fields[3:5], pairs[3:5], strict=True)
    ]
    return TokenPairs(tokens, mask, answers & mask & (mask.cumsum(-1) > 1), *scores)


def _branches(pairs: TokenPairs) -> Array:
    """Labels each token: 0 where both rows begin alike, then 1 or 2, and else -1."""
    tokens, mask, answers, *_ = pairs
    same = (mask[:, 0] == mask[:, 1]) & ((tokens[:, 0] == tokens[:, 1]) | ~mask[:, 0])
    shared = jnp.cumsum(~same | answers.any(1), -1) == 0
    branch = jnp.where(shared[:, None], np.array([[0], [-1]]), np.array([[1], [2]]))
    return jnp.where(mask, branch, -1).reshape(len(tokens), -1)


@jax.jit
def packed_sizes(pairs: TokenPairs) -> Array:
    """Counts each pair's tokens, with those of the prompt once."""
    return (_branches(pairs) >= 0).sum(-1)


def packed_log_probs(model: Any, pairs: TokenPairs, length: int) -> Array:
    """Returns the answers' sums [N, 2], from one row of `length` tokens a pair."""
    branch = _branches(pairs)
    order = jnp.argsort(branch < 0, axis=-1)[:, :length]
    tokens, branch, scored = (
        jnp.take_along_axis(x.reshape(len(x), -1), order, -1)
        for x in (pairs.tokens, branch, pairs.answer_mask)
    )
    found = model.packed_log_probs(tokens, branch, scored)
    return jnp.stack([found.sum(-1, where=branch == i) for i in (1, 2)], -1)


def plain_log_probs(logits_fn: Callable[[Array], Array], pairs: TokenPairs) -> Array:
    """Returns the answers' sums [N, 2], from a causal model that knows no padding."""
    order = jnp.argsort(~pairs.mask, axis=-1)
    tokens, scored = (
        jnp.take_along_axis(x, order, -1)
        for x in (jnp.where(pairs.mask, pairs.tokens, 0), pairs.answer_mask)
    )
    logits = jax.vmap(jax.vmap(logits_fn))(tokens)
    if logits.shape[:-1] != tokens.shape:
        raise ValueError(
            f"The result of logits_fn must have shape ({tokens.shape[-1]}, V), got "
            f"{logits.shape[2:]}."
        )
    return sequence_log_probs(logits[..., :-1, :], tokens[..., 1:], scored[..., 1:])
