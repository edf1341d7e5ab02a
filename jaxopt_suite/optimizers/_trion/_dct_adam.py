"""DCT-AdamW: Adam on a few DCT columns of the gradient, from the paper of `_method`.

For a tall gradient G, the error buffer E and the DCT matrix Q, a step is

    A = G + E,
    I = the `rank` columns of A Q with the largest norm,    a = A Q[:, I],
    E <- A - a Q[:, I]',
    direction = Adam(a) Q[:, I]'.

That is `_matrix_step`.
"""

import functools
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from jaxopt_suite._core import checks
from jaxopt_suite._numerics import safe_norm
from jaxopt_suite.optimizers._common import (
    Mask,
    adam_step,
    check_period,
    decayed_weights,
    like_gradient,
    map_leaves,
    scale_by_rate,
    state_dtype,
    zeros,
)
from jaxopt_suite.optimizers._matrices import Layout, Matrix, check_layout, matrices
from jaxopt_suite.optimizers._trion._subspace import (
    Method,
    Norm,
    Subspace,
    positions,
    take,
)

ErrorFeedback = Literal["full", "int8", "int4"] | None
Residual = Literal["frugal", "fira"] | None
_BITS = {"int8": 8, "int4": 4}


class ScaleByDCTAdamState(NamedTuple):
    """The step count, and five trees with the structure of the parameters.

    For a leaf that folds to (..., R, C), `mu` and `nu` are (..., R, rank), and
    `columns` is (..., rank), ascending. `error` is the DCT of the error buffer,
    (..., R, C); or it is the codes of `quantize_rows`, whose ends are `error_range`.
    Any other leaf has Adam's `mu` and `nu`. What a leaf does not use is None.
    """

    count: Array
    mu: optax.Updates
    nu: optax.Updates
    columns: Any
    error: Any
    error_range: Any


# Under its own jit, leaves of one shape are traced and lowered once.
@functools.partial(
    jax.jit, static_argnames=("matrix", "subspace", "feedback", "residual")
)
def _matrix_step(
    gradient: Array,
    state: tuple[Any, ...],
    refresh: Array,
    adam: tuple[Any, ...],
    *,
    matrix: Matrix,
    subspace: Subspace,
    feedback: ErrorFeedback,
    residual: Residual,
) -> tuple[Any, ...]:
    mu, nu, old, error, ends = state
    gradient = matrix.fold(gradient.astype(mu.dtype))
    side = gradient.shape[-1]
    bits = _BITS.get(feedback or "")

    # The buffer stays in the DCT's basis, which saves a transform. There the columns
    # just used are known to be 0, and are spared the quantiser's error.
    spectrum = subspace.transform(gradient)
    if error is not None and bits:
        spectrum += _outside(dequantize_rows(error, ends, bits, side), old)
    elif error is not None:
        spectrum += error
    columns = jnp.where(refresh, subspace.select(spectrum), old)
    low = take(spectrum, columns)
    if error is not None:
        error = _outside(spectrum, columns)
        if bits:
            error, ends = quantize_rows(error, bits)

    # Q[:, old]' Q[:, columns] is a table of 0 and 1. As a product of floats it would
    # leak between columns.
    source = jnp.take_along_axis(positions(old, side), columns, -1)
    step, mu, nu = adam_step(low, take(mu, source), take(nu, source), *adam)
    direction = subspace.restore(step, columns, side)
    if residual and columns.shape[-1] < side:
        kept = subspace.restore(low, columns, side)
        direction += _residual_step(residual, gradient, kept, low, step)
    return matrix.unfold(direction), mu, nu, columns, error, ends


def _start(
    leaf: Array, matrix: Matrix | None, subspace: Subspace, feedback: ErrorFeedback
) -> tuple[Any, ...]:
    if not matrix:
        return zeros(leaf), zeros(leaf), None, None, None
    *stack, rows, side = matrix.folded
    rank, dtype = subspace.size(side), state_dtype(leaf)
    mu, nu = (jnp.zeros((*stack, rows, rank), dtype) for _ in range(2))
    columns = jnp.broadcast_to(jnp.arange(rank, dtype=jnp.int32), (*stack, rank))
    if feedback is None or rank == side:
        return mu, nu, columns, None, None
    if feedback == "full":
        return mu, nu, columns, jnp.zeros(matrix.folded, dtype), None
    codes = jnp.zeros((*stack, rows, (side * _BITS[feedback] + 7) // 8), jnp.uint8)
    return mu, nu, columns, codes, jnp.zeros((*stack, rows, 2), dtype)


def _outside(spectrum: Array, columns: Array) -> Array:
    """Zeroes the given columns."""
    inside = positions(columns, spectrum.shape[-1]) < columns.shape[-1]
    return jnp.where(inside[..., None, :], 0, spectrum)


def _residual_step(
    residual: Residual, gradient: Array, kept: Array, low: Array, direction: Array
) -> Array:
    """Returns the direction for the part of the gradient that the subspace misses."""
    rest = gradient - kept
    if residual == "frugal":
        # The sign would turn the transforms' rounding errors into whole steps.
        noise = 8 * jnp.finfo(rest.dtype).eps * abs(gradient).max(-1, keepdims=True)
        return jnp.where(abs(rest) <= noise, 0, jnp.sign(rest))
    before, after = (safe_norm(x, (-2, -1), keepdims=True) for x in (low, direction))
    return rest / jnp.where(before == 0, 1, before) * after


def scale_by_dct_adam(
    rank: int | float,
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.999,
    eps: ArrayLike = 1e-8,
    *,
    update_every: ArrayLike = 1,
    error_feedback: ErrorFeedback = None,
    residual: Residual = None,
    norm: Norm = "l1",
    method: Method = "auto",
    layout: Layout = None,
    low_rank_mask: Mask = None,
) -> optax.GradientTransformationExtraArgs:
    """Runs Adam on the largest DCT columns of each matrix's gradient.

    For a gradient G, transposed if it is wide, the DCT matrix Q of its short side, and
    the error buffer E, which is 0 without error feedback::

        A = G + E
        I = the `rank` columns of A Q with the largest norm;  a = A Q[:, I]
        E <- A - a Q[:, I]'
        direction = Adam(a) Q[:, I]'

    A column that stays selected keeps its moments, and a new one starts from 0. Other
    leaves get plain Adam. The moments are float32, or float64 if the parameters are.
    For `inject_hyperparams`, `rank` is static, and so is a `layout` or a mask that is
    callable.

    Args:
        rank: The number of columns, or as a float their share of the short side. A
            matrix with fewer keeps them all.
        b1: The decay rate of the first moment.
        b2: The decay rate of the second moment.
        eps: Added to the denominator.
        update_every: The columns are chosen at step 1 and at the multiples of this.
        error_feedback: How E is stored: "full", "int8", "int4", or None for no buffer.
        residual: Steps along the discarded part of G at once: "frugal" adds its sign to
            the direction, and "fira" adds it times `norm(Adam(a)) / norm(a)`. It
            excludes `error_feedback`, which would apply that part again.
        norm: What ranks the columns: "l1" or "l2".
        method: How the DCT is computed, as for `scale_by_trion`.
        layout: How leaves fold into matrices, as for `scale_by_trion`.
        low_rank_mask: False for the matrices to leave to Adam; see `scale_by_trion`.

    Returns:
        The transformation.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxopt_suite import optimizers
        >>> core = optimizers.scale_by_dct_adam(rank=1)
        >>> grads = jnp.ones((8, 4))  # constant rows hold frequency 0 alone
        >>> direction, state = core.update(grads, core.init(grads))
        >>> print(state.columns, state.mu.shape, direction[0].round(3))
        [0] (8, 1) [0.5 0.5 0.5 0.5]

    References:
        "Trion: FFT-based Dynamic Subspace Selection for Low-Rank Adaptive Optimization
        of LLMs", ICLR 2026.
    """
    subspace = Subspace.checked(rank, norm, method)
    checks.scalar("b1", b1, 0, 1)
    checks.scalar("b2", b2, 0, 1)
    checks.scalar("eps", eps)
    check_period("update_every", update_every, least=1)
    check_layout(layout)
    if error_feedback is not None:
        checks.choice("error_feedback", error_feedback, ("full", *_BITS))
    if residual is not None:
        checks.choice("residual", residual, ("frugal", "fira"))
    if error_feedback and residual:
        raise ValueError(
            "residual must be None with error_feedback, as both apply the discarded "
            f"part of the gradient, got {residual!r}."
        )
    start = functools.partial(_start, subspace=subspace, feedback=error_feedback)
    matrix_step = functools.partial(
        _matrix_step, subspace=subspace, feedback=error_feedback, residual=residual
    )

    def init(params: optax.Params) -> ScaleByDCTAdamState:
        fields = map_leaves(start, 5, params, matrices(params, layout, low_rank_mask))
        return ScaleByDCTAdamState(jnp.zeros((), jnp.int32), *fields)

    def update(
        updates: optax.Updates, state: Any, params: Any = None, **extra_args: Any
    ) -> tuple[optax.Updates, ScaleByDCTAdamState]:
        del params, extra_args
        count = jnp.asarray(optax.safe_increment(state.count))
        refresh = (count == 1) | (count % update_every == 0)
        adam = count, b1, b2, eps

        def step(grad: Array, matrix: Matrix | None, *own: Any) -> tuple[Any, ...]:
            if matrix:
                direction, *new = matrix_step(grad, own, refresh, adam, matrix=matrix)
            else:
                mu, nu, *unused = own
                direction, *new = *adam_step(grad, mu, nu, *adam), *unused
            return like_gradient(direction, grad), *new

        plans = matrices(updates, layout, low_rank_mask)
        _, *trees = state
        updates, *fields = map_leaves(step, 6, updates, plans, *trees)
        return updates, ScaleByDCTAdamState(count, *fields)

    return optax.GradientTransformationExtraArgs(init, update)


def dct_adamw(
    learning_rate: optax.ScalarOrSchedule,
    *,
    rank: int | float,
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.999,
    eps: ArrayLike = 1e-8,
    weight_decay: optax.ScalarOrSchedule = 0.0,
    mask: Mask = None,
    update_every: ArrayLike = 1,
    error_feedback: ErrorFeedback = None,
    residual: Residual = None,
    norm: Norm = "l1",
    method: Method = "auto",
    layout: Layout = None,
    low_rank_mask: Mask = None,
) -> optax.GradientTransformationExtraArgs:
    """DCT-AdamW: AdamW with moments for only `rank` columns of a matrix, and no SVD.

    With the direction u of `scale_by_dct_adam`::

        x <- x - learning_rate * (u + weight_decay * x)

    For `inject_hyperparams`, `rank` is static, and so is a `layout` or a mask that is
    callable.

    Args:
        learning_rate: The step size, or a schedule of it.
        rank: The number of columns, or as a float their share of the short side.
        b1: The decay rate of the first moment.
        b2: The decay rate of the second moment.
        eps: Added to the denominator.
        weight_decay: The strength of decoupled decay, or a schedule of it.
        mask: The leaves to decay, as for `optax.adamw`.
        update_every: The columns are chosen at step 1 and at the multiples of this.
        error_feedback: Keeps the discarded part of the gradient for later steps, in
            "full", "int8" or "int4".
        residual: Or applies that part at once, as "frugal" or "fira" does.
        norm: What ranks the columns: "l1" or "l2".
        method: How the DCT is computed: "auto", "matmul" or "fft".
        layout: How leaves fold into matrices, as for `scale_by_trion`.
        low_rank_mask: False for the matrices to leave to Adam; see `scale_by_trion`.

    Returns:
        The optimizer.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxopt_suite import optimizers
        >>> optimizer = optimizers.dct_adamw(0.1, rank=1, error_feedback="int8")
        >>> params = jnp.ones((8, 4))
        >>> updates, state = optimizer.update(params, optimizer.init(params), params)
        >>> print(updates[0].round(3))
        [-0.05 -0.05 -0.05 -0.05]

    References:
        "Trion: FFT-based Dynamic Subspace Selection for Low-Rank Adaptive Optimization
        of LLMs", ICLR 2026.
    """
    core = scale_by_dct_adam(
        rank,
        b1,
        b2,
        eps,
        update_every=update_every,
        error_feedback=error_feedback,
        residual=residual,
        norm=norm,
        method=method,
        layout=layout,
        low_rank_mask=low_rank_mask,
    )
    decay = decayed_weights(weight_decay, mask)
    return optax.chain(core, decay, scale_by_rate(learning_rate))


def quantize_rows(x: Array, bits: int) -> tuple[Array, Array]:
    """Returns uint8 codes, and each row's minimum and maximum along the last axis.

    The levels are evenly spaced between those. Stored states hold the codes, so their
    layout is fixed. With 4 bits, a row of n entries takes h = ceil(n / 2) bytes: byte j
    has entry j in its low half, and entry h + j in its high half.
    """
    levels = 2**bits - 1
    low, high = x.min(-1, keepdims=True), x.max(-1, keepdims=True)
    fraction = (x - low) / jnp.where(high > low, high - low, 1)
    codes = jnp.clip(jnp.rint(levels * fraction), 0, levels).astype(jnp.uint8)
    if bits == 4:
        codes = jnp.pad(codes, [(0, 0)] * (x.ndim - 1) + [(0, x.shape[-1] % 2)])
        first, second = jnp.split(codes, 2, -1)
        codes = first | second << 4
    return codes, jnp.concatenate([low, high], -1)


def dequantize_rows(codes: Array, ends: Array, bits: int, length: int) -> Array:
    """Returns the rows, of the given length, that `quantize_rows` encoded."""
    if bits == 4:
        codes = jnp.concatenate([codes & 15, codes >> 4], -1)[..., :length]
    low, high = ends[..., :1], ends[..., 1:]
    return low + codes.astype(ends.dtype) * ((high - low) / (2**bits - 1))
