"""Trion: Muon on a few DCT columns of the momentum.

"Trion: FFT-based Dynamic Subspace Selection for Low-Rank Adaptive Optimization of
LLMs", ICLR 2026, arXiv 2505.17967.

For a tall gradient G, the momentum M and the DCT matrix Q, a step is

    B = M + G,
    I = the `rank` columns of B Q with the largest norm,    b = B Q[:, I],
    M <- B - (1 - momentum) b Q[:, I]',
    direction = scale * NewtonSchulz(b) Q[:, I]'.

That is `_matrix_step`. The paper's second optimizer, DCT-AdamW, is in `_dct_adam`.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from jaxopt_suite._core import checks
from jaxopt_suite.optimizers._common import (
    Mask,
    adam_step,
    check_period,
    decayed_weights,
    like_gradient,
    map_leaves,
    scale_by_rate,
    zeros,
)
from jaxopt_suite.optimizers._matrices import (
    SCALINGS,
    Layout,
    Matrix,
    Scaling,
    check_layout,
    matrices,
    newton_schulz,
)
from jaxopt_suite.optimizers._trion._subspace import Method, Norm, Subspace, take


class ScaleByTrionState(NamedTuple):
    """The step count, and two trees shaped like the parameters.

    `mu` is a matrix's momentum, or Adam's first moment. `nu` is Adam's second moment,
    and None for a matrix.
    """

    count: Array
    mu: optax.Updates
    nu: optax.Updates


# Under its own jit, leaves of one shape are traced and lowered once.
@functools.partial(jax.jit, static_argnames=("matrix", "subspace", "scaling"))
def _matrix_step(
    gradient: Array,
    mu: Array,
    momentum: ArrayLike,
    ns_steps: ArrayLike,
    *,
    matrix: Matrix,
    subspace: Subspace,
    scaling: str,
) -> tuple[Array, Array]:
    total = mu + gradient.astype(mu.dtype)
    spectrum = subspace.transform(matrix.fold(total))
    columns = subspace.select(spectrum)
    low = take(spectrum, columns)

    def restore(low: Array) -> Array:
        return matrix.unfold(subspace.restore(low, columns, spectrum.shape[-1]))

    direction = restore(matrix.scale(scaling) * newton_schulz(low, ns_steps))
    return direction, total - (1 - jnp.asarray(momentum, mu.dtype)) * restore(low)


def scale_by_trion(
    rank: int | float,
    *,
    momentum: ArrayLike = 0.95,
    ns_steps: ArrayLike = 5,
    scaling: Scaling = "muon",
    norm: Norm = "l1",
    method: Method = "auto",
    layout: Layout = None,
    low_rank_mask: Mask = None,
    adam_b1: ArrayLike = 0.9,
    adam_b2: ArrayLike = 0.95,
    adam_eps: ArrayLike = 1e-10,
) -> optax.GradientTransformationExtraArgs:
    """Orthogonalises the largest DCT columns of each matrix's momentum.

    For a gradient G, transposed if it is wide, and the DCT matrix Q of its short side::

        B = M + G
        I = the `rank` columns of B Q with the largest norm;  b = B Q[:, I]
        M <- B - (1 - momentum) b Q[:, I]'
        direction = scale * NewtonSchulz(b) Q[:, I]'

    Other leaves get Adam's direction. The state is float32, or float64 if the
    parameters are. For `inject_hyperparams`, `rank` is static, and so is a `layout` or
    a mask that is callable.

    Args:
        rank: The number of columns, or as a float their share of the short side. A
            matrix with fewer keeps them all.
        momentum: The decay rate of the selected part of the momentum.
        ns_steps: The number of Newton-Schulz steps.
        scaling: The scale, from a matrix's numbers of inputs and outputs. "muon" is
            sqrt(max(1, out / in)), "spectral" is sqrt(out / in), "adam" is
            0.2 sqrt(max(in, out)), and "none" is 1.
        norm: What ranks the columns: "l1" or "l2".
        method: How the DCT is computed: "matmul", "fft" (Makhoul's algorithm), or
            "auto", which takes the FFT for a short side of 512 or more.
        layout: Which axes are inputs and outputs. None takes the leaves with two axes,
            as (in, out). "flax" also folds kernels (..., in, out) into matrices, and
            "equinox" reads (out, in, ...). For stacked layers, give a tree of
            `optax.contrib.MuonDimensionNumbers`, or a function of the parameters that
            returns one: the axes that it does not name are mapped over.
        low_rank_mask: A tree of booleans, false for the matrices to leave to Adam, such
            as embeddings and heads; or a function of the parameters that returns one.
            By default those with a side of 32,000 or more are left.
        adam_b1: Adam's `b1`.
        adam_b2: Adam's `b2`.
        adam_eps: Adam's `eps`.

    Returns:
        The transformation.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxopt_suite import optimizers
        >>> core = optimizers.scale_by_trion(rank=2)
        >>> grads = jnp.sin(jnp.arange(48.0) ** 2).reshape(8, 6)
        >>> direction, state = core.update(grads, core.init(grads))
        >>> print(jnp.linalg.matrix_rank(direction, rtol=1e-4))
        2

    References:
        "Trion: FFT-based Dynamic Subspace Selection for Low-Rank Adaptive Optimization
        of LLMs", ICLR 2026.
    """
    subspace = Subspace.checked(rank, norm, method)
    checks.scalar("momentum", momentum, 0, 1)
    check_period("ns_steps", ns_steps, least=1)
    checks.choice("scaling", scaling, SCALINGS)
    check_layout(layout)
    checks.scalar("adam_b1", adam_b1, 0, 1)
    checks.scalar("adam_b2", adam_b2, 0, 1)
    checks.scalar("adam_eps", adam_eps)
    matrix_step = functools.partial(_matrix_step, subspace=subspace, scaling=scaling)

    def init(params: optax.Params) -> ScaleByTrionState:
        def start(leaf: Array, matrix: Matrix | None) -> tuple[Any, ...]:
            return zeros(leaf), None if matrix else zeros(leaf)

        moments = map_leaves(start, 2, params, matrices(params, layout, low_rank_mask))
        return ScaleByTrionState(jnp.zeros((), jnp.int32), *moments)

    def update(
        updates: optax.Updates, state: Any, params: Any = None, **extra_args: Any
    ) -> tuple[optax.Updates, ScaleByTrionState]:
        del params, extra_args
        count = jnp.asarray(optax.safe_increment(state.count))

        def step(grad: Array, matrix: Matrix | None, mu: Array, nu: Any) -> Any:
            if matrix:
                direction, mu = matrix_step(grad, mu, momentum, ns_steps, matrix=matrix)
            else:
                settings = adam_b1, adam_b2, adam_eps
                direction, mu, nu = adam_step(grad, mu, nu, count, *settings)
            return like_gradient(direction, grad), mu, nu

        plans = matrices(updates, layout, low_rank_mask)
        updates, *moments = map_leaves(step, 3, updates, plans, state.mu, state.nu)
        return updates, ScaleByTrionState(count, *moments)

    return optax.GradientTransformationExtraArgs(init, update)


def trion(
    learning_rate: optax.ScalarOrSchedule,
    *,
    rank: int | float,
    momentum: ArrayLike = 0.95,
    weight_decay: optax.ScalarOrSchedule = 0.0,
    mask: Mask = None,
    ns_steps: ArrayLike = 5,
    scaling: Scaling = "muon",
    norm: Norm = "l1",
    method: Method = "auto",
    layout: Layout = None,
    low_rank_mask: Mask = None,
    adam_learning_rate: optax.ScalarOrSchedule | None = None,
    adam_b1: ArrayLike = 0.9,
    adam_b2: ArrayLike = 0.95,
    adam_eps: ArrayLike = 1e-10,
) -> optax.GradientTransformationExtraArgs:
    """Trion: a Muon whose Newton-Schulz steps see only `rank` columns.

    With the direction u of `scale_by_trion`, which is Adam's for leaves that are not
    matrices::

        x <- x - learning_rate * (u + weight_decay * x)

    For `inject_hyperparams`, `rank` is static, and so is a `layout` or a mask that is
    callable.

    Args:
        learning_rate: The step size, or a schedule of it. The paper's is 0.02.
        rank: The number of columns, or as a float their share of the short side.
        momentum: The decay rate of the selected part of the momentum.
        weight_decay: The strength of decoupled decay, or a schedule of it.
        mask: The leaves to decay, as for `optax.adamw`.
        ns_steps: The number of Newton-Schulz steps.
        scaling: As for `scale_by_trion`.
        norm: What ranks the columns: "l1" or "l2".
        method: How the DCT is computed: "auto", "matmul" or "fft".
        layout: As for `scale_by_trion`. Pass "equinox" for an Equinox model.
        low_rank_mask: False for the matrices to leave to Adam; see `scale_by_trion`.
        adam_learning_rate: The step size of Adam's leaves. By default `learning_rate`.
        adam_b1: Adam's `b1`.
        adam_b2: Adam's `b2`.
        adam_eps: Adam's `eps`.

    Returns:
        The optimizer.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxopt_suite import optimizers
        >>> optimizer = optimizers.trion(0.02, rank=0.25, adam_learning_rate=0.5)
        >>> params = {"weight": jnp.ones((16, 8)), "bias": jnp.ones(2)}
        >>> updates, state = optimizer.update(params, optimizer.init(params), params)
        >>> print(updates["bias"].round(3))
        [-0.5 -0.5]

    References:
        "Trion: FFT-based Dynamic Subspace Selection for Low-Rank Adaptive Optimization
        of LLMs", ICLR 2026.
    """
    core = scale_by_trion(
        rank,
        momentum=momentum,
        ns_steps=ns_steps,
        scaling=scaling,
        norm=norm,
        method=method,
        layout=layout,
        low_rank_mask=low_rank_mask,
        adam_b1=adam_b1,
        adam_b2=adam_b2,
        adam_eps=adam_eps,
    )
    if adam_learning_rate is None:
        adam_learning_rate = learning_rate
    rates: dict[Any, optax.GradientTransformation] = {
        "trion": scale_by_rate(learning_rate),
        "adam": scale_by_rate(adam_learning_rate, "adam_learning_rate"),
    }

    def labels_fn(params: optax.Params) -> Any:
        plans = matrices(params, layout, low_rank_mask)
        labels = ["trion" if matrix else "adam" for matrix in plans]
        return jax.tree.unflatten(jax.tree.structure(params), labels)

    decay = decayed_weights(weight_decay, mask)
    return optax.chain(core, decay, optax.partition(rates, labels_fn))
