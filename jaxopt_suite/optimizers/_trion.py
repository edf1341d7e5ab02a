"""Trion and DCT-AdamW: Muon and Adam on a few DCT columns of each matrix.

"Trion: FFT-based Dynamic Subspace Selection for Low-Rank Adaptive Optimization of
LLMs", ICLR 2026, arXiv 2505.17967.

For a tall gradient G, the momentum M and the DCT matrix Q, Trion's step is

    B = M + G,
    I = the `rank` columns of B Q with the largest norm,    b = B Q[:, I],
    M <- B - (1 - momentum) b Q[:, I]',
    direction = scale * NewtonSchulz(b) Q[:, I]'.

That is `_trion_step`. DCT-AdamW's, `_dct_adam_step`, has an error buffer E:

    A = G + E,
    I = the `rank` columns of A Q with the largest norm,    a = A Q[:, I],
    E <- A - a Q[:, I]',
    direction = Adam(a) Q[:, I]'.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxopt_suite._core import checks, cond
from jaxopt_suite._numerics import safe_norm
from jaxopt_suite.optimizers._common import (
    Mask,
    adam_step,
    check_adam,
    check_period,
    checked_dtype,
    decayed_weights,
    like_gradient,
    map_leaves,
    real_leaves,
    scale_by_rate,
    state_dtype,
    zeros,
)
from jaxopt_suite.optimizers._layout import LayoutLike, check_layout, matrices
from jaxopt_suite.optimizers._matrices import SCALINGS, Matrix, Scaling, newton_schulz
from jaxopt_suite.optimizers._report import Reading, report
from jaxopt_suite.optimizers._sharding import (
    Slot,
    allocate,
    by_rows,
    gathered,
    partitioned,
    whole_rows,
)
from jaxopt_suite.optimizers._subspace import Method, Norm, Subspace, positions, take
from jaxopt_suite.optimizers._turns import Turns, after

ErrorFeedback = Literal["full", "int8", "int4"] | None
Residual = Literal["frugal", "fira"] | None
_BITS = {"int8": 8, "int4": 4}


# Under its own jit, leaves of one shape are traced and lowered once.
@functools.partial(jax.jit, static_argnames=("matrix", "subspace", "scaling"))
def _trion_step(
    gradient: Array,
    mu: Array,
    momentum: ArrayLike,
    ns_steps: ArrayLike,
    turn: Array | None,
    *,
    matrix: Matrix,
    subspace: Subspace,
    scaling: str,
) -> tuple[Array, Array]:
    subspace, dtype = dataclasses.replace(subspace, wide=matrix.wide), state_dtype(mu)
    B = mu.astype(dtype) + after(turn, gradient).astype(dtype)
    columns, b = subspace.largest(by_rows(matrix.fold(B)))
    columns, b = gathered(columns), gathered(by_rows(b))

    # On a mesh the factors travel, and each device multiplies out its own shard.
    def restore(b: Array) -> Array:
        return matrix.unfold(subspace.restore(gathered(b), columns, matrix.folded[-1]))

    direction = restore(matrix.scale(scaling) * newton_schulz(b, ns_steps))
    remainder = B - (1 - jnp.asarray(momentum, dtype)) * restore(b)
    return direction, remainder.astype(mu.dtype)


@functools.partial(
    jax.jit, static_argnames=("matrix", "subspace", "feedback", "residual")
)
def _dct_adam_step(
    gradient: Array,
    state: tuple[Any, ...],
    refresh: Array | None,
    adam: tuple[Any, ...],
    turn: Array | None,
    *,
    matrix: Matrix,
    subspace: Subspace,
    feedback: ErrorFeedback,
    residual: Residual,
) -> tuple[Any, ...]:
    """`refresh` says whether to choose the columns again. None means at every step."""
    subspace = dataclasses.replace(subspace, wide=matrix.wide)
    mu, nu, old, error, ends = state
    side, bits = matrix.folded[-1], _BITS.get(feedback or "")

    def rows() -> Array:
        return whole_rows(matrix.fold(gradient.astype(nu.dtype)))

    # Q[:, old]' Q[:, columns] is a table of 0 and 1. As a product of floats it would
    # leak between columns.
    def moved(columns: Array) -> tuple[Array, Array, Array]:
        source = positions(columns, old)
        return columns, take(mu, source), take(nu, source)

    def when_due(columns_fn: Callable[[], Array]) -> tuple[Array, Array, Array]:
        if refresh is None:
            return moved(columns_fn())
        return cond(refresh, lambda: moved(columns_fn()), lambda: (old, mu, nu))

    if error is None and refresh is None:
        columns, low = subspace.largest(after(turn, rows()))
        moments = moved(columns)[1:]
    elif error is None:
        columns, *moments = when_due(lambda: subspace.largest(by_rows(rows()))[0])
        low = subspace.project(rows(), after(turn, columns))
    else:
        # The buffer stays in the DCT's basis, which saves a transform. There the
        # columns just used are known to be 0, and are spared the quantiser's error.
        if bits:
            error = _outside(dequantize_rows(error, ends, bits, side), old)
        spectrum = subspace.transform(after(turn, rows())) + error
        columns, *moments = when_due(lambda: subspace.select(spectrum))
        low, error = take(spectrum, columns), _outside(spectrum, columns)
        if bits:
            error, ends = quantize_rows(error, bits)

    step, *moments = adam_step(low, *moments, *adam)
    direction = subspace.restore(step, columns, side)
    if residual and columns.shape[-1] < side:
        kept = subspace.restore(low, columns, side)
        direction += _residual_step(residual, rows(), kept, low, step)
    return matrix.unfold(direction), *moments, columns, error, ends


def _report(rule: str, params: Any, plans: list[Any], subspace: Subspace) -> None:
    def reading(matrix: Matrix | None) -> Reading:
        if matrix is None:
            return Reading("adam")
        return Reading(rule, matrix, subspace.size(matrix.folded[-1]))

    report(params, map(reading, plans))


class ScaleByTrionState(NamedTuple):
    """The step count, and two trees shaped like the parameters.

    `mu` is a matrix's momentum, or Adam's first moment. `nu` is Adam's second moment,
    and None for a matrix.
    """

    count: Array
    mu: optax.Updates
    nu: optax.Updates


def scale_by_trion(
    rank: int | float,
    *,
    momentum: ArrayLike = 0.95,
    ns_steps: ArrayLike = 5,
    scaling: Scaling = "muon",
    norm: Norm = "l1",
    method: Method = "auto",
    layout: LayoutLike = None,
    low_rank_mask: Mask = None,
    adam_b1: ArrayLike = 0.9,
    adam_b2: ArrayLike = 0.95,
    adam_eps: ArrayLike = 1e-10,
    mu_dtype: DTypeLike | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Orthogonalises the largest DCT columns of each matrix's momentum.

    For a gradient G, transposed if it is wide, and the DCT matrix Q of its short side::

        B = M + G
        I = the `rank` columns of B Q with the largest norm;  b = B Q[:, I]
        M <- B - (1 - momentum) b Q[:, I]'
        direction = scale * NewtonSchulz(b) Q[:, I]'

    Other leaves get Adam's direction. By default the state is float32, or float64 if
    the parameters are. For `inject_hyperparams`, `rank` and `mu_dtype` are static, and
    so is a `layout` or a mask that is callable.

    Args:
        rank: The number of columns, or as a float their fraction of the short side. A
            matrix with fewer keeps them all.
        momentum: The decay rate of the selected part of the momentum.
        ns_steps: The number of Newton-Schulz steps.
        scaling: The scale, from a matrix's numbers of inputs and outputs. "muon" is
            sqrt(max(1, out / in)), "spectral" is sqrt(out / in), "adam" is
            0.2 sqrt(max(in, out)), and "none" is 1.
        norm: What ranks the columns: "l1" or "l2".
        method: How the DCT is computed: "matmul", "fft" (Makhoul's algorithm), or
            "auto", which takes the FFT for a short side of 2048 or more.
        layout: Which leaves are matrices. None takes those with two axes, as (in, out).
            "flax" and "equinox" also fold kernels, and a `Layout` also names stacked
            layers and embeddings. A tree of `optax.contrib.MuonDimensionNumbers`, or a
            function of the parameters that returns one, gives each leaf's axes. If
            half of the weights could be stacked layers as well as kernels, `init`
            refuses until it is told.
        low_rank_mask: A tree of booleans, false for the matrices to leave to Adam, such
            as embeddings and heads; or a function of the parameters that returns one.
            By default those with a side of 32,000 or more are left.
        adam_b1: Adam's `b1`.
        adam_b2: Adam's `b2`.
        adam_eps: Adam's `eps`.
        mu_dtype: The dtype in which the momentum and Adam's first moment are stored,
            such as bfloat16. The step is computed in float32 or wider all the same.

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
    check_adam(adam_b1, adam_b2, adam_eps, "adam_")
    mu_dtype = checked_dtype("mu_dtype", mu_dtype)
    matrix_step = functools.partial(_trion_step, subspace=subspace, scaling=scaling)

    def init(params: optax.Params) -> ScaleByTrionState:
        def start(leaf: Array, matrix: Matrix | None) -> tuple[Any, ...]:
            return zeros(leaf, mu_dtype), None if matrix else zeros(leaf)

        plans = matrices(params, layout, low_rank_mask)
        _report("trion", params, plans, subspace)
        moments = map_leaves(start, 2, params, plans)
        return ScaleByTrionState(jnp.zeros((), jnp.int32), *moments)

    def advance(updates: Any, state: Any, plans: Any, settings: Any, adam: Any) -> Any:
        count, turns = jnp.asarray(optax.safe_increment(state.count)), Turns()

        def step(grad: Array, matrix: Matrix | None, mu: Array, nu: Any) -> Any:
            if matrix:
                direction, mu = matrix_step(
                    grad, mu, *settings, turns.flag(), matrix=matrix
                )
                turns.finish(direction)
            else:
                direction, mu, nu = adam_step(grad, mu, nu, count, *adam)
            return like_gradient(direction, grad), mu, nu

        updates, *moments = map_leaves(step, 3, updates, plans, state.mu, state.nu)
        return updates, ScaleByTrionState(count, *moments)

    def update(
        updates: optax.Updates, state: Any, params: Any = None, **extra_args: Any
    ) -> tuple[optax.Updates, ScaleByTrionState]:
        del params, extra_args
        plans = matrices(updates, layout, low_rank_mask)
        settings = (momentum, ns_steps), (adam_b1, adam_b2, adam_eps)
        like = updates, state
        return partitioned(advance, like, updates, state, plans, *settings, insist=True)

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
    layout: LayoutLike = None,
    low_rank_mask: Mask = None,
    adam_learning_rate: optax.ScalarOrSchedule | None = None,
    adam_b1: ArrayLike = 0.9,
    adam_b2: ArrayLike = 0.95,
    adam_eps: ArrayLike = 1e-10,
    mu_dtype: DTypeLike | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Trion: a Muon whose Newton-Schulz steps see only `rank` columns.

    With the direction u of `scale_by_trion`, which is Adam's for leaves that are not
    matrices::

        x <- x - learning_rate * (u + weight_decay * x)

    For `inject_hyperparams`, `rank` and `mu_dtype` are static, and so is a `layout` or
    a mask that is callable.

    Args:
        learning_rate: The step size, or a schedule of it. The paper's is 0.02.
        rank: The number of columns, or as a float their fraction of the short side.
        momentum: The decay rate of the selected part of the momentum.
        weight_decay: The strength of decoupled decay, or a schedule of it.
        mask: The leaves to decay, as for `optax.adamw`.
        ns_steps: The number of Newton-Schulz steps.
        scaling: As for `scale_by_trion`.
        norm: What ranks the columns: "l1" or "l2".
        method: How the DCT is computed: "auto", "matmul" or "fft".
        layout: As for `scale_by_trion`. Pass "equinox" for an Equinox model, and a
            `Layout` for one with stacked layers.
        low_rank_mask: False for the matrices to leave to Adam; see `scale_by_trion`.
        adam_learning_rate: The step size of Adam's leaves. By default `learning_rate`.
        adam_b1: Adam's `b1`.
        adam_b2: Adam's `b2`.
        adam_eps: Adam's `eps`.
        mu_dtype: The dtype in which the momentum and Adam's first moment are stored,
            such as bfloat16. The step is computed in float32 or wider all the same.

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
        mu_dtype=mu_dtype,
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


def _slots(
    leaf: Array,
    matrix: Matrix | None,
    subspace: Subspace,
    feedback: ErrorFeedback,
    mu_dtype: Any,
) -> tuple[Slot | None, ...]:
    """Returns a leaf's part of each tree of the state."""
    dtype = state_dtype(leaf)
    dtypes = dtype if mu_dtype is None else mu_dtype, dtype
    if not matrix:
        own = tuple((axis,) for axis in range(leaf.ndim))
        return *(Slot(leaf.shape, x, own) for x in dtypes), None, None, None
    *layers, _, side = matrix.folded
    rank = subspace.size(side)
    moments = [matrix.rows_of(rank, x) for x in dtypes]
    sources = *((axis,) for axis in matrix.stack), ()
    columns = Slot((*layers, rank), jnp.int32, sources, np.arange(rank))
    if feedback is None or rank == side:
        return *moments, columns, None, None
    if feedback == "full":
        return *moments, columns, matrix.rows_of(side, dtype), None
    codes = matrix.rows_of((side * _BITS[feedback] + 7) // 8, jnp.uint8)
    return *moments, columns, codes, matrix.rows_of(2, dtype)


def _outside(spectrum: Array, columns: Array) -> Array:
    """Zeroes the given columns."""
    inside = (jnp.arange(spectrum.shape[-1]) == columns[..., None]).any(-2)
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
    layout: LayoutLike = None,
    low_rank_mask: Mask = None,
    mu_dtype: DTypeLike | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Runs Adam on the largest DCT columns of each matrix's gradient.

    For a gradient G, transposed if it is wide, the DCT matrix Q of its short side, and
    the error buffer E, which is 0 without error feedback::

        A = G + E
        I = the `rank` columns of A Q with the largest norm;  a = A Q[:, I]
        E <- A - a Q[:, I]'
        direction = Adam(a) Q[:, I]'

    A column that stays selected keeps its moments, and a new one starts from 0. Other
    leaves get plain Adam. By default the moments are float32, or float64 if the
    parameters are. For `inject_hyperparams`, `rank` and `mu_dtype` are static, and so
    is a `layout` or a mask that is callable.

    Args:
        rank: The number of columns, or as a float their fraction of the short side. A
            matrix with fewer keeps them all.
        b1: The decay rate of the first moment.
        b2: The decay rate of the second moment.
        eps: Added to the denominator.
        update_every: The columns are chosen at step 1 and at the multiples of this.
            Without a buffer, the steps between compute only those columns.
        error_feedback: How E is stored: "full", "int8", "int4", or None for no buffer.
        residual: Steps along the discarded part of G at once: "frugal" adds its sign to
            the direction, and "fira" adds it times `norm(Adam(a)) / norm(a)`. It
            excludes `error_feedback`, which would apply that part again.
        norm: What ranks the columns: "l1" or "l2".
        method: How the DCT is computed, as for `scale_by_trion`.
        layout: How leaves fold into matrices, as for `scale_by_trion`.
        low_rank_mask: False for the matrices to leave to Adam; see `scale_by_trion`.
        mu_dtype: The dtype in which the first moment is stored, such as bfloat16.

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
    check_adam(b1, b2, eps)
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
    mu_dtype = checked_dtype("mu_dtype", mu_dtype)
    always = not isinstance(update_every, jax.Array) and update_every == 1
    matrix_step = functools.partial(
        _dct_adam_step, subspace=subspace, feedback=error_feedback, residual=residual
    )

    def init(params: optax.Params) -> ScaleByDCTAdamState:
        leaves, structure = real_leaves("params", params)
        plans = matrices(params, layout, low_rank_mask)
        _report("dct_adam", params, plans, subspace)
        slots = [
            _slots(leaf, matrix, subspace, error_feedback, mu_dtype)
            for leaf, matrix in zip(leaves, plans, strict=True)
        ]
        params = structure.unflatten(leaves)
        fields = (allocate(params, [own[i] for own in slots]) for i in range(5))
        return ScaleByDCTAdamState(jnp.zeros((), jnp.int32), *fields)

    def advance(updates: Any, state: Any, plans: Any, period: Any, adam: Any) -> Any:
        count, turns = jnp.asarray(optax.safe_increment(state.count)), Turns()
        refresh = None if always else (count == 1) | (count % period == 0)
        adam = count, *adam

        def step(grad: Array, matrix: Matrix | None, *own: Any) -> tuple[Any, ...]:
            if matrix:
                direction, *new = matrix_step(
                    grad, own, refresh, adam, turns.flag(), matrix=matrix
                )
                turns.finish(direction)
            else:
                mu, nu, *unused = own
                direction, *new = *adam_step(grad, mu, nu, *adam), *unused
            return like_gradient(direction, grad), *new

        trees = state.mu, state.nu, state.columns, state.error, state.error_range
        updates, *fields = map_leaves(step, 6, updates, plans, *trees)
        return updates, ScaleByDCTAdamState(count, *fields)

    def update(
        updates: optax.Updates, state: Any, params: Any = None, **extra_args: Any
    ) -> tuple[optax.Updates, ScaleByDCTAdamState]:
        del params, extra_args
        plans = matrices(updates, layout, low_rank_mask)
        settings = update_every, (b1, b2, eps)
        like = updates, state
        return partitioned(advance, like, updates, state, plans, *settings, insist=True)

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
    layout: LayoutLike = None,
    low_rank_mask: Mask = None,
    mu_dtype: DTypeLike | None = None,
) -> optax.GradientTransformationExtraArgs:
    """DCT-AdamW: AdamW with moments for only `rank` columns of a matrix, and no SVD.

    With the direction u of `scale_by_dct_adam`::

        x <- x - learning_rate * (u + weight_decay * x)

    For `inject_hyperparams`, `rank` and `mu_dtype` are static, and so is a `layout` or
    a mask that is callable.

    Args:
        learning_rate: The step size, or a schedule of it.
        rank: The number of columns, or as a float their fraction of the short side.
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
        mu_dtype: The dtype in which the first moment is stored, such as bfloat16.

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
        mu_dtype=mu_dtype,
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
