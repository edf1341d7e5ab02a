"""ActiveDPO's greedy choice of a batch."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxopt_suite._core import checks, refuse_derivative
from jaxopt_suite._kernels import vary_like
from jaxopt_suite._numerics import inverse_cholesky, matmul
from jaxopt_suite.rl._arguments import flags, floats, setting
from jaxopt_suite.rl._arrays import map_chunks

_ROWS = 2048


class ActiveDPOState(NamedTuple):
    """What the labels so far have covered.

    Attributes:
        design: V, the ridge plus the outer products of the chosen pairs' features.
    """

    design: Array


def active_dpo_init(
    dim: int, *, ridge: ArrayLike = 1.0, features: ArrayLike | None = None
) -> ActiveDPOState:
    """Returns the state with `V = ridge * I + features' features`.

    Args:
        dim: The number of features.
        ridge: 1 suits gradients of unit length.
        features: Those of the pairs that have labels already, shape (N, dim). This also
            rebuilds the state from the current model's gradients.

    Examples:
        >>> from jaxopt_suite import rl
        >>> rl.active_dpo_init(2, features=[[2.0, 0.0]]).design.tolist()
        [[5.0, 0.0], [0.0, 1.0]]
    """
    dim = checks.count("dim", dim, 1)
    (rows,) = floats(features=jnp.zeros((0, dim)) if features is None else features)
    checks.shape("features", rows, "N", dim)
    ridge = setting("ridge", ridge, rows.dtype, ends="()")
    return ActiveDPOState(ridge * jnp.eye(dim, dtype=rows.dtype) + matmul(rows.T, rows))


def active_dpo_select(
    state: ActiveDPOState,
    features: ArrayLike,
    batch_size: int,
    mask: ArrayLike | None = None,
) -> tuple[Array, Array, ActiveDPOState]:
    """Picks the pairs whose labels would tell the model the most.

    Each pick takes the row f with the largest `f' V^-1 f`, and then adds `f f'` to V,
    which keeps the batch diverse. After one O(N dim^2) pass, a pick costs O(N dim).
    From "ActiveDPO: Active Direct Preference Optimization for Sample-Efficient
    Alignment".

    Args:
        state: From `active_dpo_init`, or from the last round.
        features: Shape (N, dim): differences of `gradient_features`, or any others.
        batch_size: How many to pick.
        mask: Shape (N,), false at pairs that are labelled already and at padding.

    Returns:
        The indices in the order of picking, the score of each when it was picked, and
        the new state. Once the pool runs out the index is -1 and the score 0. An
        unmasked row that is not finite is picked first, with a score of NaN, and does
        not enter the state.

    Examples:
        >>> from jaxopt_suite import rl
        >>> features = [[2.0, 0.0], [1.9, 0.0], [0.0, 1.0]]
        >>> indices, _, state = rl.active_dpo_select(rl.active_dpo_init(2), features, 2)
        >>> indices.tolist()
        [0, 2]
    """
    checks.instance("state", state, ActiveDPOState, "a result of active_dpo_init")
    (features,) = floats(features=features)
    checks.shape("features", features, "N", len(state.design), because="as in state")
    checks.count("the number of rows of features", len(features), 1)
    return _select(
        jnp.asarray(state.design, features.dtype),
        features,
        flags("mask", mask, features.shape[:1]),
        checks.count("batch_size", batch_size, 1),
    )


class _Search(NamedTuple):
    root: Array  # root' root is the inverse of V
    scores: Array
    level: Array  # the best score when all were last computed afresh
    available: Array


@functools.partial(jax.jit, static_argnums=3)
def _select(
    design: Array, features: Array, available: Array, batch_size: int
) -> tuple[Array, Array, ActiveDPOState]:
    reason = "A choice of pairs has no derivative: stop the gradient of features."
    design, features = refuse_derivative((design, features), reason)
    eps = float(jnp.finfo(features.dtype).eps)

    def best(scores: Array, available: Array) -> Array:
        return jnp.where(available & jnp.isfinite(scores), scores, 0).max()

    def refresh(s: _Search) -> _Search:
        # Else XLA hoists this out of its loop, and so runs it for every pick.
        s = lax.optimization_barrier(s)
        scores = map_chunks(
            lambda rows: (matmul(rows, s.root.T) ** 2).sum(1), features, _ROWS
        )
        return s._replace(scores=scores, level=best(scores, s.available))

    def stale(s: _Search) -> Array:
        # Subtractions leave an error of eps * level in every score.
        return best(s.scores, s.available) < eps**0.4 * s.level

    def pick(s: _Search, _: None) -> tuple[_Search, Any]:
        s = lax.while_loop(stale, refresh, s)  # unlike cond, a real branch under vmap
        index = jnp.where(s.available, s.scores, -jnp.inf).argmax().astype(jnp.int32)
        found = s.available[index]
        w = matmul(s.root, features[index])
        score = matmul(w, w)
        usable = found & jnp.isfinite(score)
        w, c = jnp.where(usable, w, 0), jnp.sqrt(1 + jnp.where(usable, score, 0))
        u = matmul(w / c, s.root)
        s = _Search(
            s.root - jnp.outer(w / (1 + c), u),
            jnp.maximum(s.scores - matmul(features, u) ** 2, 0),
            s.level,
            s.available.at[index].set(False),
        )
        score = jnp.where(usable, score, jnp.where(found, jnp.nan, 0))
        return s, (jnp.where(found, index, -1), score, usable)

    # A ridge that the rounding of V has swallowed would leave no Cholesky factor.
    rounding = 2 * eps * len(design) ** 0.5 * jnp.diag(design)
    root = inverse_cholesky(design + jnp.diag(rounding))
    scores = jnp.zeros(len(features), features.dtype)
    start = _Search(root, scores, jnp.ones((), features.dtype), available)
    start = vary_like(start, design, features, available)
    _, (indices, scores, usable) = lax.scan(pick, start, length=batch_size)
    rows = jnp.where(usable[:, None], features[indices], 0)
    return indices, scores, ActiveDPOState(design + matmul(rows.T, rows))
