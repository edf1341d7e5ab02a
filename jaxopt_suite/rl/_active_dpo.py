"""ActiveDPO: which preference pairs to have labelled.

"ActiveDPO: Active Direct Preference Optimization for Sample-Efficient Alignment", arXiv
2505.19241.

A pair's feature f is the difference of its answers' gradients of log-probability, each
sketched and of length 1. From V = ridge I on, each pick is

    f = argmax f' V^-1 f,    V <- V + f f'.

That is `_select`, which updates a square root of V^-1. `train_active_dpo` runs the
rounds of selecting, labelling and training by DPO.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from jax.typing import ArrayLike
from tqdm import tqdm

from jaxopt_suite._core import (
    checks,
    filter_jit,
    grad,
    jit,
    refuse_derivative,
    scan,
    while_loop,
)
from jaxopt_suite._numerics import (
    descend,
    inverse_cholesky,
    matmul,
    unit,
)
from jaxopt_suite.rl._common import (
    flags,
    floats_alike,
    leading_size,
    map_chunks,
    setting,
    split_trainable,
)
from jaxopt_suite.rl._uni_dpo import dpo_loss

_ROWS = 2048  # scored at a time, to bound the memory

_METHODS = "gradient", "fixed", "reward_gap", "random"


class ActiveDPOState(NamedTuple):
    """What the labels so far have covered.

    Attributes:
        design: V, the ridge plus the outer products of the chosen pairs' features.
    """

    design: Array


class _Search(NamedTuple):
    root: Array  # root' root is the inverse of V
    scores: Array
    level: Array  # the best score when all were last computed afresh
    available: Array


@functools.partial(jit, static_argnums=3)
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
        s = while_loop(stale, refresh, s)  # unlike cond, a real branch under vmap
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
    _, (indices, scores, usable) = scan(pick, start, length=batch_size)
    rows = jnp.where(usable[:, None], features[indices], 0)
    return indices, scores, ActiveDPOState(design + matmul(rows.T, rows))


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
    (rows,) = floats_alike(
        features=jnp.zeros((0, dim)) if features is None else features
    )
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
    (features,) = floats_alike(features=features)
    checks.shape("features", features, "N", len(state.design), because="as in state")
    checks.count("the number of rows of features", len(features), 1)
    return _select(
        jnp.asarray(state.design, features.dtype),
        features,
        flags("mask", mask, features.shape[:1]),
        checks.count("batch_size", batch_size, 1),
    )


class _Policy(NamedTuple):
    """The user's log-probability of one answer, and how many answers run at once."""

    log_prob_fn: Callable[..., Array]
    chunk_size: int
    args: tuple[Any, ...]

    def log_prob(self, params: Any, answer: Any) -> Array:
        found = self.log_prob_fn(params, answer, *self.args)
        return checks.objective("log_prob_fn", found)

    @eqx.filter_jit
    def log_probs(self, params: Any, answers: Any) -> Array:
        log_probs = jax.vmap(lambda answer: self.log_prob(params, answer))
        return map_chunks(log_probs, answers, self.chunk_size)


def _checked_policy(log_prob_fn: Any, chunk_size: Any, args: Any) -> _Policy:
    checks.function("log_prob_fn", log_prob_fn)
    chunk_size = checks.count("chunk_size", chunk_size, 1)
    return _Policy(log_prob_fn, chunk_size, checks.arguments(args))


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
    leading_size("answers", answers)
    return _features(
        _checked_policy(log_prob_fn, chunk_size, args),
        *split_trainable(params, filter_spec),
        answers,
        checks.key(key),
        checks.count("dim", dim, 1),
        checks.flag("normalize", normalize),
    )


@filter_jit
def _features(
    policy: _Policy,
    moving: Any,
    fixed: Any,
    answers: Any,
    key: Array,
    dim: int,
    normalize: bool,
) -> Array:
    leaves = jax.tree.leaves(moving)
    dtype, total = checks.float_dtype(*leaves), sum(x.size for x in leaves)
    # Columns from dim on stand for the negative sign.
    columns = [
        jax.random.randint(jax.random.fold_in(key, i), (x.size,), 0, 2 * dim, jnp.int32)
        for i, x in enumerate(leaves if total > dim else [])
    ]

    def log_prob(moving: Any, answer: Any) -> Array:
        return policy.log_prob(eqx.combine(moving, fixed), answer)

    def feature(answer: Any) -> Array:
        grads = jax.tree.leaves(grad(log_prob)(moving, answer))
        grads = [x.ravel().astype(dtype) for x in grads]
        if columns:
            row = jnp.zeros(2 * dim, dtype)
            for part, column in zip(grads, columns, strict=True):
                row = row.at[column].add(part)
            row = row[:dim] - row[dim:]
        else:
            row = jnp.pad(jnp.concatenate(grads), (0, dim - total))
        return unit(row, None) if normalize else row

    return map_chunks(jax.vmap(feature), answers, policy.chunk_size)


class _Pairs(NamedTuple):
    """Answers on the host, and their log-probabilities under the reference."""

    first: Any
    second: Any
    ref_first: Any = None
    ref_second: Any = None

    @property
    def answers(self) -> tuple[Any, Any]:
        return self.first, self.second

    def take(self, rows: np.ndarray) -> "_Pairs":
        return jax.tree.map(lambda x: x[rows], self)

    def joined(self, other: "_Pairs") -> "_Pairs":
        return jax.tree.map(lambda *x: np.concatenate(x), self, other)

    def minibatches(self, size: int, rng: np.random.Generator) -> Iterator["_Pairs"]:
        """Shuffles the pairs. The first ones come again to fill the last minibatch."""
        count = len(self.ref_first)
        shape = -(-count // size), size
        return map(self.take, np.resize(rng.permutation(count), shape))


@dataclasses.dataclass
class _Pool:
    """The pairs to choose from, and what a baseline has cached of the reference."""

    pairs: _Pairs
    available: np.ndarray
    at_reference: Any = None

    @classmethod
    def checked(cls, pool: Any, least: int) -> "_Pool":
        if not isinstance(pool, tuple) or len(pool) != 2:
            found = type(pool).__name__
            raise TypeError(
                f"pool must be or return a tuple (first, second), got {found}."
            )
        size, (first, second) = leading_size("pool", pool), pool
        checks.same_shapes("the second answers of pool", second, "the first", first)
        if size < least:
            raise ValueError(f"pool must hold at least {least} pairs, got {size}.")
        return cls(_Pairs(*jax.device_get(pool)), np.ones(size, bool))


@dataclasses.dataclass
class _Selector:
    """Picks each round's batch, by ActiveDPO or a baseline."""

    method: str
    batch_size: int
    reference: Any
    policy: _Policy
    features_fn: Callable[[Any, Any], Array]
    state: ActiveDPOState
    rng: np.random.Generator

    def features(self, params: Any, pairs: _Pairs) -> Array:
        first, second = (self.features_fn(params, x) for x in pairs.answers)
        return first - second

    def log_probs(self, params: Any, pairs: _Pairs) -> list[np.ndarray]:
        return [np.asarray(self.policy.log_probs(params, x)) for x in pairs.answers]

    def pick(self, params: Any, pool: _Pool) -> tuple[np.ndarray, np.ndarray]:
        """Returns the rows of the pool, and their scores."""
        if self.method in ("gradient", "fixed"):
            if self.method == "fixed" and pool.at_reference is None:
                pool.at_reference = self.features(self.reference, pool.pairs)
            rows = pool.at_reference
            rows = self.features(params, pool.pairs) if rows is None else rows
            indices, scores, self.state = active_dpo_select(
                self.state, rows, self.batch_size, pool.available
            )
            return np.asarray(indices), np.asarray(scores)
        gaps = np.zeros(len(pool.available))
        if self.method == "reward_gap":
            if pool.at_reference is None:
                before = self.log_probs(self.reference, pool.pairs)
                pool.at_reference = np.subtract(*before)
            now = np.subtract(*self.log_probs(params, pool.pairs))
            gaps = abs(now - pool.at_reference)
        order = self.rng.permutation(np.flatnonzero(pool.available))
        indices = order[np.argsort(gaps[order], kind="stable")[-self.batch_size :]]
        return indices, gaps[indices]


def _labeled(pairs: _Pairs, labels: Any) -> _Pairs:
    """Puts the preferred answer of each pair first."""
    wins = np.asarray(checks.boolean_array("the result of label_fn", labels))
    checks.shape("the result of label_fn", jnp.asarray(wins), len(pairs.ref_first))
    swapped = _Pairs(pairs.second, pairs.first, pairs.ref_second, pairs.ref_first)
    return jax.tree.map(lambda x, y: np.where(wins, x.T, y.T).T, pairs, swapped)


@contextlib.contextmanager
def _attaching_results(
    rounds: list[Any], params_fn: Callable[[], Any]
) -> Iterator[None]:
    """Attaches the labels and the parameters so far to any exception."""
    try:
        yield
    except BaseException as error:
        vars(error).update(rounds=rounds, params=params_fn())
        error.add_note("This error's `rounds` and `params` hold the work so far.")
        raise


@filter_jit
def _train_step(
    policy: _Policy,
    optimizer: optax.GradientTransformation,
    moving: Any,
    state: Any,
    fixed: Any,
    pairs: _Pairs,
    beta: Array,
) -> tuple[Any, Any, Array]:
    """One step. A loop over the whole epoch would compile anew as the labels grow."""

    def loss(moving: Any, _: Array) -> Array:
        params = eqx.combine(moving, fixed)
        both = jax.tree.map(lambda *x: jnp.concatenate(x), pairs.first, pairs.second)
        found = jax.vmap(lambda x: policy.log_prob(params, x))(both)
        chosen, rejected = jnp.split(found, 2)
        return dpo_loss(
            chosen, rejected, pairs.ref_first, pairs.ref_second, beta=beta
        ).mean()

    once = jnp.zeros(1)
    found = descend(loss, optimizer, moving, once, state=state, skip_non_finite=True)
    return found.params, found.state, found.losses[0]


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
    policy = _checked_policy(log_prob_fn, chunk_size, args)
    checks.function("label_fn", label_fn)
    checks.optional_function("evaluate_fn", evaluate_fn)
    checks.optimizer("optimizer", optimizer)
    checks.choice("method", method, _METHODS)
    num_rounds = checks.count("num_rounds", num_rounds, 1)
    batch_size = checks.count("batch_size", batch_size, 1)
    num_epochs = checks.count("num_epochs", num_epochs, 1)
    newest_only = checks.flag("newest_only", newest_only)
    if checks.flag("rebuild", rebuild) and method != "gradient":
        raise ValueError(f'rebuild needs the method "gradient", got "{method}".')
    strength = checks.scalar("beta", beta, ends="()")
    sketch_key, pool_key, order_key = jax.random.split(checks.key(key), 3)
    rng = np.random.default_rng(np.asarray(jax.random.key_data(order_key)))
    moving, fixed = split_trainable(params, filter_spec)
    reference = params = eqx.combine(moving, fixed)
    state = optimizer.init(moving)
    sketch = {"key": sketch_key, "dim": dim, "filter_spec": filter_spec}
    features_fn = functools.partial(
        gradient_features, log_prob_fn, chunk_size=chunk_size, args=args, **sketch
    )
    design = active_dpo_init(dim, ridge=ridge)
    selector = _Selector(
        method, batch_size, reference, policy, features_fn, design, rng
    )
    given = None if callable(pool) else _Pool.checked(pool, num_rounds * batch_size)
    known, rounds = None, []
    bar = tqdm(range(num_rounds), "active_dpo", unit="round", disable=not progress)
    with contextlib.closing(bar), _attaching_results(rounds, lambda: params):
        for i in bar:
            current = given or _Pool.checked(
                pool(params, jax.random.fold_in(pool_key, i)), batch_size
            )
            if rebuild and known is not None:
                rows = selector.features(params, known)
                selector.state = active_dpo_init(dim, ridge=ridge, features=rows)
            indices, scores = selector.pick(params, current)
            if not np.isfinite(scores).all():
                bad = indices[~np.isfinite(scores)]
                rounds.append({"indices": bad, "labels": None, "loss": np.nan})
                break
            current.available[indices] = False

            batch = current.pairs.take(indices)
            batch = _Pairs(*batch.answers, *selector.log_probs(reference, batch))
            labels = label_fn(indices, batch.first, batch.second)
            rounds.append({"indices": indices, "labels": labels, "loss": np.nan})
            batch = _labeled(batch, labels)
            rounds[-1]["labels"] = np.asarray(labels)
            known = batch if known is None else known.joined(batch)

            data, losses = batch if newest_only else known, []
            for _ in range(num_epochs):
                losses = []
                for pairs in data.minibatches(policy.chunk_size, rng):
                    moving, state, loss = _train_step(
                        policy, optimizer, moving, state, fixed, pairs, strength
                    )
                    losses.append(float(loss))
            params = eqx.combine(moving, fixed)
            rounds[-1]["loss"] = float(np.mean(losses))
            if evaluate_fn is not None:
                rounds[-1]["evaluation"] = evaluate_fn(params)
    return params, rounds
