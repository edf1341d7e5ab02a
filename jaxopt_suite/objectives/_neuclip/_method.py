"""NeuCLIP: the global contrastive loss, with normalizers that a network predicts.

"NeuCLIP: Efficient Large-Scale CLIP Training with Neural Normalizer Optimization",
arXiv 2511.08417.

Anchor i has the normalizer g_i = mean_j exp((a_i . b_j - a_i . b_i) / tau). The global
loss, tau mean(log g), is the least value over alpha of

    F = tau mean_i(exp(-alpha_i) g_i + alpha_i - 1),

which a batch estimates without bias. Prototypes W predict alpha, as

    alpha_i = log mean_k exp((cos(a_i, W_k) - a_i . b_i) / tau).

On each batch, `_loss` takes AdaGrad steps on F in W, and returns F for the encoders.
The baselines, `clip_loss` and `sogclr_loss`, end the file.
"""

import functools
import math
from collections.abc import Hashable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.typing import ArrayLike

from jaxopt_suite._core import (
    checkpoint,
    checks,
    fori_loop,
    jit,
    per_device,
)
from jaxopt_suite._numerics import matmul, unit

_ADAGRAD_EPS = 1e-10  # keeps the step of an empty slot at 0

LOG_FLOOR = math.log(1e-14)  # the paper's epsilon, added to every normalizer


class NormalizerNetwork(eqx.Module):
    """Predicts a pair's two log-normalizers from prototypes that stand for the data.

    For the anchor a it gives `log(1e-14 + mean_k exp((cos(a, W_k) - a . b) / tau))`
    over the prototypes W of b's side, and likewise for b.

    Args:
        a: The first side's prototypes, of shape `(m, d)`: embeddings, to begin with.
        b: The second side's. A row that is zero on both sides is an empty slot.

    Examples:
        >>> from jaxopt_suite import objectives
        >>> network = objectives.NormalizerNetwork([[0.0, 1.0]], [[0.0, 1.0]])
        >>> network([1.0, 0.0], [1.0, 0.0], 0.5).round(3).tolist()
        [-2.0, -2.0]
    """

    prototypes: Array

    def __init__(self, a: ArrayLike, b: ArrayLike) -> None:
        self.prototypes = checked_pairs(a, b)

    def __call__(
        self, a: ArrayLike, b: ArrayLike, temperature: ArrayLike, *, key: Any = None
    ) -> Array:
        """Returns the log-normalizers `(2,)` for one pair of embeddings `(d,)`."""
        a = checks.shaped("a", a, self.prototypes.shape[2])
        b = checks.shaped("b", b, *a.shape)
        pair = unit(checked_pairs(a[None], b[None]))
        temperature = checks.scalar("temperature", temperature, ends="()")
        return _predict(self.prototypes, pair, temperature.astype(pair.dtype))[:, 0]


class NeuCLIPState(NamedTuple):
    """What `neuclip_loss` carries from step to step.

    Attributes:
        network: The normalizer network.
        squares: AdaGrad's sums of squared gradients.
        recent: A ring buffer of the last m pairs of embeddings, to restart from.
        cursor: The buffer's next slot.
        count: Steps taken.
        log_normalizer: The last batch's mean prediction. It estimates the global loss,
            and is steadier than the batch's own.
    """

    network: NormalizerNetwork
    squares: Array
    recent: Array
    cursor: Array
    count: Array
    log_normalizer: Array

    def remember(self, a: ArrayLike, b: ArrayLike) -> "NeuCLIPState":
        """Adds embeddings `(k, d)` to the buffer, such as fresh ones for a restart."""
        pairs = checked_pairs(a, b, d=self.recent.shape[2])
        return _remember(self, unit(lax.stop_gradient(pairs)).astype(self.recent.dtype))


@functools.partial(jit, static_argnums=(5, 6, 7))
def _loss(
    old: NeuCLIPState,
    pairs: Array,
    temperature: Array,
    rate: Array,
    max_weight: Array,
    inner_steps: int,
    restart_every: int,
    axis_name: Hashable,
) -> tuple[Array, NeuCLIPState]:
    def mean(x: Array) -> Array:
        return x if axis_name is None else lax.pmean(x, axis_name)

    pairs, cap, dtype = unit(pairs), jnp.log(max_weight), old.recent.dtype
    logs = in_batch(pairs, temperature, axis_name)
    old, fixed, targets, tau = lax.stop_gradient(
        (old, pairs, floored(logs), temperature)
    )
    fixed, targets, tau, rate, cap = (
        x.astype(dtype) for x in (fixed, targets, tau, rate, cap)
    )
    state = _remember(old, gathered(fixed, axis_name))

    # The batch itself serves only at the very start: a pair is not its own negative.
    source = jnp.where(_present(old.recent).any(), old.recent, state.recent)
    restart = (old.count % restart_every == 0) | ~_present(old.network.prototypes).all()
    start = (
        jnp.where(restart, source, old.network.prototypes),
        jnp.where(restart, 0, old.squares),
    )

    def adagrad(_: Any, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        prototypes, squares = carry
        gradient = mean(_prototype_gradient(prototypes, fixed, targets, tau, cap))
        squares += gradient**2
        return prototypes - rate * gradient * lax.rsqrt(squares + _ADAGRAD_EPS), squares

    prototypes, squares = fori_loop(0, inner_steps, adagrad, start)
    alphas = lax.stop_gradient(_predict(prototypes, fixed, tau))
    state = state._replace(
        network=NormalizerNetwork(*prototypes),
        squares=squares,
        count=old.count + 1,
        log_normalizer=mean(alphas.mean()),
    )
    state = optax.tree.where(jnp.isfinite(state.log_normalizer), state, old)
    alphas = lax.stop_gradient(jnp.maximum(alphas, targets - cap)).astype(logs.dtype)
    return dual_objective(logs, alphas, temperature), lax.stop_gradient(state)


def _prototype_gradient(
    prototypes: Array, pairs: Array, logs: Array, temperature: Array, cap: Array
) -> Array:
    """The objective's gradient in the prototypes, with the anchors' weights capped."""
    present = _present(prototypes)
    prototypes = per_device(lambda _: (pairs, logs, temperature, cap), prototypes)
    directions, pullback = jax.vjp(unit, prototypes)
    logits = matmul(pairs / temperature, directions[::-1].mT)
    logits = jnp.where(present, logits, -jnp.inf)
    top = logits.max(2)
    terms = jnp.exp(logits - top[..., None])
    total = terms.sum(2)
    own = (pairs[0] * pairs[1]).sum(1) / temperature
    raw = top + jnp.log(total / present.sum().astype(total.dtype)) - own
    weights = jnp.exp(jnp.minimum(logs - floored(raw), cap))
    coefficients = (
        (1 - weights) * jax.nn.sigmoid(raw - LOG_FLOOR) / (total * pairs.shape[1])
    )
    return pullback(matmul(terms.mT, coefficients[..., None] * pairs)[::-1])[0]


def _predict(prototypes: Array, pairs: Array, temperature: Array) -> Array:
    return floored(
        log_mean_exp(pairs, unit(prototypes), _present(prototypes), temperature)
    )


def _present(prototypes: Array) -> Array:
    return (prototypes != 0).any((0, 2))


def _remember(state: NeuCLIPState, pairs: Array) -> NeuCLIPState:
    size = state.recent.shape[1]
    pairs = pairs[:, -size:]
    slots = (state.cursor + jnp.arange(pairs.shape[1], dtype=jnp.int32)) % size
    recent = jnp.asarray(state.recent).at[:, slots].set(pairs)
    return state._replace(recent=recent, cursor=(slots[-1] + 1) % size)


def neuclip_init(
    dim: int, num_prototypes: int = 4096, *, dtype: Any = None
) -> NeuCLIPState:
    """Returns the first state for `neuclip_loss`. Batches then fill its prototypes.

    Args:
        dim: The length of an embedding.
        num_prototypes: On each side. Keep it well below the number of pairs in the
            data.
        dtype: By default JAX's float type.

    Examples:
        >>> from jaxopt_suite import objectives
        >>> objectives.neuclip_init(8, 64).network.prototypes.shape
        (2, 64, 8)
    """
    size = checks.count("num_prototypes", num_prototypes, 1)
    empty = jnp.zeros((size, checks.count("dim", dim, 1)), dtype)
    network = NormalizerNetwork(empty, empty)
    squares, recent = (jnp.zeros_like(network.prototypes) for _ in range(2))
    cursor, count = (jnp.zeros((), jnp.int32) for _ in range(2))
    return NeuCLIPState(
        network, squares, recent, cursor, count, jnp.zeros((), recent.dtype)
    )


def neuclip_objective(
    a: ArrayLike,
    b: ArrayLike,
    alphas: ArrayLike,
    temperature: ArrayLike,
    *,
    axis_name: Hashable = None,
) -> Array:
    """Returns `temperature * mean_i(exp(-alpha_i) g_i + alpha_i - 1)`, for both sides.

    g is each anchor's normalizer within the batch. The least value over alpha is the
    global contrastive loss. For fixed alphas the objective is linear in g, so a batch
    estimates it without bias ("NeuCLIP: Efficient Large-Scale CLIP Training with Neural
    Normalizer Optimization").

    Args:
        a: One side's embeddings, of shape `(batch, d)`. They are normalized here.
        b: Their partners.
        alphas: Log-normalizers, of shape `(2, batch)`.
        temperature: Divides the cosines.
        axis_name: As for `clip_loss`.

    Examples:
        >>> import numpy as np
        >>> from jaxopt_suite import objectives
        >>> a, alphas = np.eye(2), np.full((2, 2), -2.0)
        >>> round(float(objectives.neuclip_objective(a, a, alphas, 0.5)), 4)
        -2.0
    """
    pairs, temperature = checked_batch(a, b, temperature, axis_name)
    alphas = jnp.asarray(checks.real_array("alphas", alphas), pairs.dtype)
    checks.shape("alphas", alphas, *pairs.shape[:2], because="to match a")
    return dual_objective(
        in_batch(unit(pairs), temperature, axis_name), alphas, temperature
    )


def neuclip_loss(
    state: NeuCLIPState,
    a: ArrayLike,
    b: ArrayLike,
    temperature: ArrayLike,
    *,
    inner_steps: int = 10,
    restart_every: int = 500,
    learning_rate: ArrayLike = 0.03,
    max_weight: ArrayLike = 10.0,
    axis_name: Hashable = None,
) -> tuple[Array, NeuCLIPState]:
    """Returns NeuCLIP's loss for the encoders, and the next state.

    It restarts the prototypes when that is due, takes AdaGrad steps on them with the
    embeddings fixed, and returns `neuclip_objective` with their predictions fixed
    ("NeuCLIP: Efficient Large-Scale CLIP Training with Neural Normalizer
    Optimization"). Differentiate it with `has_aux=True`. A batch that is not finite
    gives a NaN loss and leaves the state as it was.

    Args:
        state: From `neuclip_init`, or the last step.
        a: One side's embeddings, of shape `(batch, d)`. They are normalized here.
        b: Their partners.
        temperature: Divides the cosines. To learn it, add `2 * temperature * rho` to
            the loss, as `ContrastiveTrainer` does.
        inner_steps: AdaGrad steps on each batch.
        restart_every: Steps between restarts from the most recent embeddings. Until
            those fill all prototypes, every step restarts.
        learning_rate: AdaGrad's, for prototypes of length 1.
        max_weight: The cap on an anchor's weight `g exp(-alpha)`, which is 1 on
            average. It keeps a poor prediction at a low temperature from overflowing.
        axis_name: As for `clip_loss`. The state stays equal on all devices.

    Examples:
        >>> import jax
        >>> from jaxopt_suite import objectives
        >>> a, b = jax.random.normal(jax.random.key(0), (2, 8, 4))
        >>> state = objectives.neuclip_init(4, 16)
        >>> grad_fn = jax.grad(objectives.neuclip_loss, argnums=1, has_aux=True)
        >>> grads, state = grad_fn(state, a, b, 0.1)
        >>> grads.shape, int(state.count)
        ((8, 4), 1)
    """
    checks.instance("state", state, NeuCLIPState, "from neuclip_init")
    pairs, temperature = checked_batch(
        a, b, temperature, axis_name, state.recent.shape[2]
    )
    return _loss(
        state,
        pairs,
        temperature,
        jnp.asarray(checks.scalar("learning_rate", learning_rate), pairs.dtype),
        jnp.asarray(checks.scalar("max_weight", max_weight, 1), pairs.dtype),
        checks.count("inner_steps", inner_steps),
        checks.count("restart_every", restart_every, 1),
        axis_name,
    )


def checked_pairs(a: Any, b: Any, least: int = 1, d: int | str = "d") -> Array:
    """Accepts two sides' embeddings, and stacks them as `(2, batch, d)`."""
    a, b = checks.floats(a=a, b=b)
    checks.shape("a", a, "batch", d)
    checks.shape("b", b, *a.shape, because="to match a")
    if len(a) < least:
        raise ValueError(f"a must hold at least {least} embeddings, got {len(a)}.")
    return jnp.stack([a, b])


def checked_batch(
    a: Any, b: Any, temperature: Any, axis_name: Hashable, d: int | str = "d"
) -> tuple[Array, Array]:
    """Accepts a batch with negatives in it, and a temperature; NaN if not positive."""
    devices = 1 if axis_name is None else lax.axis_size(axis_name)
    pairs = checked_pairs(a, b, 2 if devices == 1 else 1, d)
    temperature = jnp.asarray(
        checks.scalar("temperature", temperature, ends="()"), pairs.dtype
    )
    return pairs, jnp.where(temperature > 0, temperature, jnp.nan)


def gathered(x: Array, axis_name: Hashable, axis: int = 1) -> Array:
    """Joins the devices' batches by a sum, which `shard_map` types as equal on all."""
    if axis_name is None:
        return x
    mine = jnp.arange(lax.axis_size(axis_name)) == lax.axis_index(axis_name)
    x = jnp.expand_dims(x, axis)
    x = lax.psum(
        jnp.where(mine.reshape(-1, *[1] * (x.ndim - axis - 1)), x, 0), axis_name
    )
    return lax.collapse(x, axis, axis + 2)


def log_mean_exp(
    pairs: Array, others: Array, counted: Array, temperature: Array
) -> Array:
    """`log mean_k exp((anchor . other_k - a . b) / temperature)`, as `(2, batch)`.

    `others` holds both sides as `pairs` does, and each anchor meets the opposite one.
    """
    logits = matmul(pairs / temperature, others[::-1].mT)
    total = jax.nn.logsumexp(jnp.where(counted, logits, -jnp.inf), 2)
    own = (pairs[0] * pairs[1]).sum(1) / temperature
    return total - own - jnp.log(counted.sum(-1).astype(total.dtype))


def in_batch(pairs: Array, temperature: Array, axis_name: Hashable) -> Array:
    """The log-normalizers of unit embeddings over the other pairs of the batch."""
    others, rows = gathered(pairs, axis_name), jnp.arange(pairs.shape[1])
    if axis_name is not None:
        rows += pairs.shape[1] * lax.axis_index(axis_name)
    return log_mean_exp(
        pairs, others, rows[:, None] != jnp.arange(others.shape[1]), temperature
    )


def floored(logs: Array) -> Array:
    """Adds the floor that keeps a log-normalizer bounded below."""
    return jnp.logaddexp(logs, LOG_FLOOR)


def dual_objective(logs: Array, alphas: Array, temperature: Array) -> Array:
    """Both sides' means of `temperature * (g exp(-alpha) + alpha - 1)`, added."""
    return temperature * (jnp.expm1(floored(logs) - alphas) + alphas).mean(1).sum()


def clip_loss(
    a: ArrayLike, b: ArrayLike, temperature: ArrayLike, *, axis_name: Hashable = None
) -> Array:
    """Returns CLIP's loss: the cross-entropy of finding each pair within the batch.

    It is the mean over both directions ("Learning Transferable Visual Models From
    Natural Language Supervision", Radford et al.).

    Args:
        a: One side's embeddings, of shape `(batch, d)`. They are normalized here.
        b: Their partners.
        temperature: Divides the cosines.
        axis_name: A mapped axis over which to gather negatives. The loss is then this
            device's part: average it, or its gradient, over the axis.

    Examples:
        >>> import numpy as np
        >>> from jaxopt_suite import objectives
        >>> round(float(objectives.clip_loss(np.eye(2), np.eye(2), 1.0)), 4)
        0.3133
    """
    return _clip(*checked_batch(a, b, temperature, axis_name), axis_name)


@functools.partial(jit, static_argnums=2)
def _clip(pairs: Array, temperature: Array, axis_name: Hashable) -> Array:
    size = pairs.shape[1] * (1 if axis_name is None else lax.axis_size(axis_name))
    return jax.nn.softplus(
        in_batch(unit(pairs), temperature, axis_name) + math.log(size - 1)
    ).mean()


def exact_log_normalizers(a: ArrayLike, b: ArrayLike, temperature: ArrayLike) -> Array:
    """Returns each anchor's term of the global contrastive loss, as `(2, n)`.

    For `a[i]` it is `log(1e-14 + mean_j exp((a_i . b_j - a_i . b_i) / temperature))`
    over all j but i. It works in chunks, and keeps no n x n array.

    Args:
        a: One side's embeddings of the whole data set, of shape `(n, d)`.
        b: Their partners. Both are normalized here.
        temperature: Divides the cosines.

    Examples:
        >>> import numpy as np
        >>> from jaxopt_suite import objectives
        >>> a = np.eye(2)
        >>> objectives.exact_log_normalizers(a, a, 0.5).round(3).tolist()
        [[-2.0, -2.0], [-2.0, -2.0]]
    """
    return _exact(*checked_batch(a, b, temperature, None))


@jit
def _exact(pairs: Array, temperature: Array) -> Array:
    pairs, rows = unit(pairs), jnp.arange(pairs.shape[1])

    def one(row: Array) -> Array:
        return log_mean_exp(pairs[:, row, None], pairs, rows != row, temperature)[:, 0]

    return floored(lax.map(checkpoint(one), rows, batch_size=256).T)


def sogclr_loss(
    averages: ArrayLike,
    indices: ArrayLike,
    a: ArrayLike,
    b: ArrayLike,
    temperature: ArrayLike,
    *,
    gamma: ArrayLike = 0.8,
    axis_name: Hashable = None,
) -> tuple[Array, Array]:
    """Returns the global contrastive loss by moving averages, and the new averages.

    Each pair keeps `u <- (1 - gamma) u + gamma g` of its in-batch normalizers g, and
    the loss is `neuclip_objective` at `alpha = log u` ("Provable Stochastic
    Optimization for Global Contrastive Learning", Yuan et al.).

    Args:
        averages: `log u`, of shape `(2, n)`. Start from -inf, which stands for unseen.
        indices: Each pair's place in the data set. One out of range gives a NaN loss.
        a: One side's embeddings, of shape `(batch, d)`. They are normalized here.
        b: Their partners.
        temperature: Divides the cosines.
        gamma: The weight of the new value, in (0, 1].
        axis_name: As for `clip_loss`. The averages stay equal on all devices.

    Examples:
        >>> import numpy as np
        >>> from jaxopt_suite import objectives
        >>> unseen, a = np.full((2, 3), -np.inf), np.eye(2)
        >>> objectives.sogclr_loss(unseen, [0, 2], a, a, 0.5)[1][0].round(3).tolist()
        [-2.0, -inf, -2.0]
    """
    pairs, temperature = checked_batch(a, b, temperature, axis_name)
    averages = jnp.asarray(checks.real_array("averages", averages), pairs.dtype)
    checks.shape("averages", averages, 2, "n")
    indices = checks.integer_array("indices", indices)
    checks.shape("indices", indices, pairs.shape[1], because="to match a")
    gamma = jnp.asarray(checks.scalar("gamma", gamma, 0, 1, "(]"), pairs.dtype)
    return _sogclr(averages, indices, pairs, temperature, gamma, axis_name)


@functools.partial(jit, static_argnums=5)
def _sogclr(
    averages: Array,
    indices: Array,
    pairs: Array,
    temperature: Array,
    gamma: Array,
    axis_name: Hashable,
) -> tuple[Array, Array]:
    logs = in_batch(unit(pairs), temperature, axis_name)
    old, now = averages[:, indices], lax.stop_gradient(logs)
    old = jnp.where(old == -jnp.inf, now, old)
    new = lax.stop_gradient(
        jnp.logaddexp(jnp.log1p(-gamma) + old, jnp.log(gamma) + now)
    )
    new = jnp.where((indices >= 0) & (indices < averages.shape[1]), new, jnp.nan)
    rows, values = gathered(indices, axis_name, 0), gathered(new, axis_name)
    kept = jnp.where(jnp.isfinite(values), values, averages[:, rows])
    averages = averages.at[:, rows].set(kept, mode="drop")
    return dual_objective(logs, floored(new), temperature), averages
