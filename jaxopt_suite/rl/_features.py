"""ActiveDPO's features: a sketch of each answer's gradient."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from jaxopt_suite._core import checks
from jaxopt_suite._kernels import vary_like
from jaxopt_suite._numerics import safe_norm
from jaxopt_suite.rl._arguments import leading_size, split_trainable
from jaxopt_suite.rl._arrays import map_chunks


def gradient_features(
    log_prob_fn: Callable[..., Array],
    params: Any,
    answers: Any,
    *,
    key: Array,
    dim: int = 1024,
    normalize: bool = True,
    filter_spec: Any = None,
    chunk_size: int = 32,
    args: tuple[Any, ...] = (),
) -> Array:
    """Returns the gradient of each answer's log-probability, sketched to `dim` numbers.

    The feature of a pair, for `active_dpo_select`, is the difference of its answers'
    rows. The sketch adds each entry of the gradient, with a random sign, to a random
    column, which keeps inner products on average. Only `chunk_size` gradients exist at
    a time. A gradient that fits into `dim` is returned whole, padded with zeros.

    Args:
        log_prob_fn: `log_prob_fn(params, answer, *args)` gives a scalar for one answer.
        params: A pytree or an Equinox model.
        answers: A pytree of arrays with a leading axis of N answers, prompts included.
        key: Draws the sketch. Features can be compared only if they share the key.
        dim: The number of columns.
        normalize: Scales each row to length 1, so that long answers do not dominate. A
            row of zeros stays so.
        filter_spec: Picks the leaves that train, such as LoRA factors, as in
            `eqx.partition`. By default every float array does.
        chunk_size: How many answers are differentiated at once.
        args: More arguments of `log_prob_fn`, such as frozen weights.

    Returns:
        Shape (N, dim), in float32 at least.

    Examples:
        >>> import jax
        >>> import numpy as np
        >>> from jaxopt_suite import rl
        >>> answers, key = np.array([[3.0, 0.0], [0.0, 0.0]]), jax.random.key(0)
        >>> rl.gradient_features(jax.numpy.dot, np.ones(2), answers, key=key, dim=2)
        Array([[1., 0.],
               [0., 0.]], dtype=float32)
    """
    checks.function("log_prob_fn", log_prob_fn)
    leading_size("answers", answers)
    return _features(
        log_prob_fn,
        *split_trainable(params, filter_spec),
        answers,
        checks.key(key),
        checks.count("dim", dim, 1),
        checks.flag("normalize", normalize),
        checks.count("chunk_size", chunk_size, 1),
        checks.arguments(args),
    )


@eqx.filter_jit
def _features(
    log_prob_fn: Callable[..., Array],
    moving: Any,
    fixed: Any,
    answers: Any,
    key: Array,
    dim: int,
    normalize: bool,
    chunk_size: int,
    args: tuple[Any, ...],
) -> Array:
    moving = vary_like(moving, eqx.filter((answers, fixed, args), eqx.is_array))
    leaves = jax.tree.leaves(moving)
    dtype, total = checks.float_dtype(*leaves), sum(x.size for x in leaves)
    # Columns from dim on stand for the negative sign.
    columns = [
        jax.random.randint(jax.random.fold_in(key, i), (x.size,), 0, 2 * dim, jnp.int32)
        for i, x in enumerate(leaves if total > dim else [])
    ]

    def log_prob(moving: Any, answer: Any) -> Array:
        found = log_prob_fn(eqx.combine(moving, fixed), answer, *args)
        return checks.objective("log_prob_fn", found)

    def feature(answer: Any) -> Array:
        grads = jax.tree.leaves(jax.grad(log_prob)(moving, answer))
        grads = [x.ravel().astype(dtype) for x in grads]
        if columns:
            row = jnp.zeros(2 * dim, dtype)
            for grad, column in zip(grads, columns, strict=True):
                row = row.at[column].add(grad)
            row = row[:dim] - row[dim:]
        else:
            row = jnp.pad(jnp.concatenate(grads), (0, dim - total))
        length = safe_norm(row)
        return row / jnp.where(length == 0, 1, length) if normalize else row

    return map_chunks(jax.vmap(feature), answers, chunk_size)
