"""ActiveDPO's rounds of selecting, labelling and training."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from tqdm import tqdm

from jaxopt_suite._core import checks
from jaxopt_suite._numerics import apply_finite_gradients
from jaxopt_suite.rl._arguments import leading_size, split_trainable
from jaxopt_suite.rl._arrays import map_chunks
from jaxopt_suite.rl._features import gradient_features
from jaxopt_suite.rl._preference import dpo_loss
from jaxopt_suite.rl._selection import active_dpo_init, active_dpo_select

_METHODS = "gradient", "fixed", "reward_gap", "random"


class _Pairs(NamedTuple):
    """Answers on the host, and their log-probabilities under the reference."""

    first: Any
    second: Any
    ref_first: Any = None
    ref_second: Any = None

    def take(self, rows: np.ndarray) -> "_Pairs":
        return jax.tree.map(lambda x: x[rows], self)


def _checked_pool(pool: Any, least: int) -> _Pairs:
    if not isinstance(pool, tuple) or len(pool) != 2:
        found = type(pool).__name__
        raise TypeError(f"pool must be or return a tuple (first, second), got {found}.")
    size = leading_size("pool", pool)
    checks.same_shapes("the second answers of pool", pool[1], "the first", pool[0])
    if size < least:
        raise ValueError(f"pool must hold at least {least} pairs, got {size}.")
    return _Pairs(*jax.device_get(pool))


def _labeled(pairs: _Pairs, labels: Any) -> _Pairs:
    """Puts the preferred answer of each pair first."""
    wins = np.asarray(checks.boolean_array("the result of label_fn", labels))
    checks.shape("the result of label_fn", jnp.asarray(wins), len(pairs.ref_first))
    swapped = _Pairs(pairs.second, pairs.first, pairs.ref_second, pairs.ref_first)
    return jax.tree.map(lambda x, y: np.where(wins, x.T, y.T).T, pairs, swapped)


@contextlib.contextmanager
def _keeping(rounds: list[Any], params_fn: Callable[[], Any]) -> Iterator[None]:
    """Hands the labels that were paid for to whatever ends the run early."""
    try:
        yield
    except BaseException as error:
        vars(error).update(rounds=rounds, params=params_fn())
        error.add_note("This error's `rounds` and `params` hold the work so far.")
        raise


@eqx.filter_jit
def _log_probs(
    log_prob_fn: Callable[..., Array], params: Any, answers: Any, args: Any, size: int
) -> Array:
    def one(answer: Any) -> Array:
        return checks.objective("log_prob_fn", log_prob_fn(params, answer, *args))

    return map_chunks(jax.vmap(one), answers, size)


@eqx.filter_jit
def _train_step(
    log_prob_fn: Callable[..., Array],
    optimizer: optax.GradientTransformation,
    moving: Any,
    state: Any,
    fixed: Any,
    pairs: _Pairs,
    beta: Array,
    args: Any,
) -> tuple[Any, Any, Array]:
    def loss(moving: Any) -> Array:
        params = eqx.combine(moving, fixed)
        both = jax.tree.map(lambda *x: jnp.concatenate(x), pairs.first, pairs.second)
        found = jax.vmap(lambda x: log_prob_fn(params, x, *args))(both)
        chosen, rejected = jnp.split(found, 2)
        return dpo_loss(chosen, rejected, *pairs[2:], beta=beta).mean()

    value, grads = jax.value_and_grad(loss)(moving)
    return apply_finite_gradients(optimizer, moving, state, value, grads)


def train_active_dpo(
    log_prob_fn: Callable[..., Array],
    params: Any,
    pool: Any,
    label_fn: Callable[..., Any],
    optimizer: optax.GradientTransformation,
    *,
    key: Array,
    num_rounds: int,
    batch_size: int = 50,
    method: str = "gradient",
    beta: float = 0.1,
    num_epochs: int = 4,
    chunk_size: int = 8,
    dim: int = 1024,
    ridge: float = 1.0,
    rebuild: bool = False,
    newest_only: bool = False,
    filter_spec: Any = None,
    evaluate_fn: Callable[[Any], Any] | None = None,
    args: tuple[Any, ...] = (),
    progress: bool = False,
) -> tuple[Any, list[dict[str, Any]]]:
    """Runs rounds of selecting pairs, asking for their labels, and training by DPO.

    The steps are compiled, and the rounds run in Python, so that `label_fn` can ask a
    person or a service. From "ActiveDPO: Active Direct Preference Optimization for
    Sample-Efficient Alignment".

    Args:
        log_prob_fn: `log_prob_fn(params, answer, *args)` gives the log-probability of
            one answer, summed over its tokens.
        params: A pytree or an Equinox model. As given, it is the reference policy.
        pool: A tuple `(first, second)` of pytrees with a leading axis of pairs, none of
            which is picked twice. Or `pool(params, key)`, which draws such a tuple
            in each round, with the same shapes.
        label_fn: `label_fn(indices, first, second)` gets a batch and its rows in the
            pool, and returns booleans: true where the first answer is better.
        optimizer: Any optax optimizer.
        key: A random key.
        num_rounds: How many batches are labelled.
        batch_size: The pairs in each.
        method: "gradient" is ActiveDPO. The baselines are "fixed", the same rule on the
            reference's gradients, "reward_gap", the largest gaps in implicit reward
            with ties broken at random, and "random".
        beta: As in `dpo_loss`.
        num_epochs: The passes over the labelled pairs in each round.
        chunk_size: The pairs in a training step, and the answers in any other pass.
        dim: As in `gradient_features`.
        ridge: As in `active_dpo_init`.
        rebuild: Builds V anew in each round, from the labelled pairs' new gradients.
        newest_only: Trains on the round's own batch alone.
        filter_spec: Picks the leaves that train, as in `gradient_features`.
        evaluate_fn: Is called with the parameters after each round.
        args: More arguments of `log_prob_fn`, such as frozen weights.
        progress: Shows a bar.

    Returns:
        The trained parameters, and a dict for each round: `indices`, `labels`, the mean
        `loss` of its last epoch, and the `evaluation` if there is one. A step whose
        loss or gradient is not finite is skipped, and makes `loss` NaN. Features that
        are not finite end the run before labels are spent on them, with a last round
        that has `indices` of those pairs and None for `labels`. An exception, Ctrl-C
        too, carries both results so far as `error.params` and `error.rounds`.

    Examples:
        >>> import jax
        >>> import numpy as np
        >>> import optax
        >>> from jaxopt_suite import rl
        >>> pool = tuple(np.random.default_rng(0).normal(size=(2, 4, 2)))
        >>> params, rounds = rl.train_active_dpo(
        ...     jax.numpy.dot, np.zeros(2), pool, lambda _, a, b: a[:, 0] > b[:, 0],
        ...     optax.sgd(1), key=jax.random.key(0), num_rounds=1, batch_size=4, dim=2,
        ... )
        >>> bool(params[0] > 0)
        True
    """
    checks.function("log_prob_fn", log_prob_fn)
    checks.function("label_fn", label_fn)
    if evaluate_fn is not None:
        checks.function("evaluate_fn", evaluate_fn)
    checks.optimizer("optimizer", optimizer)
    checks.choice("method", method, _METHODS)
    num_rounds = checks.count("num_rounds", num_rounds, 1)
    batch_size = checks.count("batch_size", batch_size, 1)
    num_epochs = checks.count("num_epochs", num_epochs, 1)
    chunk_size = checks.count("chunk_size", chunk_size, 1)
    newest_only = checks.flag("newest_only", newest_only)
    if checks.flag("rebuild", rebuild) and method != "gradient":
        raise ValueError(f'rebuild needs the method "gradient", got "{method}".')
    strength, args = checks.scalar("beta", beta, ends="()"), checks.arguments(args)
    design = active_dpo_init(dim, ridge=ridge)
    sketch_key, pool_key, order_key = jax.random.split(checks.key(key), 3)
    rng = np.random.default_rng(np.asarray(jax.random.key_data(order_key)))
    moving, fixed = split_trainable(params, filter_spec)
    reference = params = eqx.combine(moving, fixed)
    state = optimizer.init(moving)

    def log_probs(params: Any, pairs: _Pairs) -> list[np.ndarray]:
        return [
            np.asarray(_log_probs(log_prob_fn, params, x, args, chunk_size))
            for x in pairs[:2]
        ]

    def features(params: Any, pairs: _Pairs) -> Array:
        first, second = (
            gradient_features(
                log_prob_fn,
                params,
                x,
                key=sketch_key,
                dim=dim,
                filter_spec=filter_spec,
                chunk_size=chunk_size,
                args=args,
            )
            for x in pairs[:2]
        )
        return first - second

    pairs, available, at_start = _Pairs(None, None), np.ones(0, bool), None
    known, rounds = None, []
    bar = tqdm(range(num_rounds), "active_dpo", unit="round", disable=not progress)
    with contextlib.closing(bar), _keeping(rounds, lambda: params):
        for i in bar:
            if callable(pool):
                drawn = pool(params, jax.random.fold_in(pool_key, i))
                pairs = _checked_pool(drawn, batch_size)
            elif i == 0:
                pairs = _checked_pool(pool, num_rounds * batch_size)
            if callable(pool) or i == 0:
                available, at_start = np.ones(leading_size("pool", pairs), bool), None

            if method in ("gradient", "fixed"):
                if method == "fixed" and at_start is None:
                    at_start = features(reference, pairs)
                if rebuild and known is not None:
                    rows = features(params, known)
                    design = active_dpo_init(dim, ridge=ridge, features=rows)
                rows = features(params, pairs) if at_start is None else at_start
                *picked, design = active_dpo_select(design, rows, batch_size, available)
                indices, scores = map(np.asarray, picked)
            else:
                gaps = np.zeros(len(available))
                if method == "reward_gap":
                    if at_start is None:
                        at_start = np.subtract(*log_probs(reference, pairs))
                    gaps = abs(np.subtract(*log_probs(params, pairs)) - at_start)
                order = rng.permutation(np.flatnonzero(available))
                indices = order[np.argsort(gaps[order], kind="stable")[-batch_size:]]
                scores = gaps[indices]
            if not np.isfinite(scores).all():
                bad = indices[~np.isfinite(scores)]
                rounds.append({"indices": bad, "labels": None, "loss": np.nan})
                break
            available[indices] = False

            batch = pairs.take(indices)
            batch = _Pairs(batch.first, batch.second, *log_probs(reference, batch))
            labels = label_fn(indices, batch.first, batch.second)
            rounds.append({"indices": indices, "labels": labels, "loss": np.nan})
            batch = _labeled(batch, labels)
            rounds[-1]["labels"] = np.asarray(labels)
            if known is not None:
                known = jax.tree.map(lambda *x: np.concatenate(x), known, batch)
            else:
                known = batch

            data, losses = batch if newest_only else known, []
            count = len(data.ref_first)
            for _ in range(num_epochs):
                losses = []
                shape = -(-count // chunk_size), chunk_size
                for chunk in np.resize(rng.permutation(count), shape):
                    inputs = moving, state, fixed, data.take(chunk), strength, args
                    moving, state, loss = _train_step(log_prob_fn, optimizer, *inputs)
                    losses.append(float(loss))
            params = eqx.combine(moving, fixed)
            rounds[-1]["loss"] = float(np.mean(losses))
            if evaluate_fn is not None:
                rounds[-1]["evaluation"] = evaluate_fn(params)
    return params, rounds
