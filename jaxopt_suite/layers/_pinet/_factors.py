"""What depends on the matrices alone, and so is computed once for all samples.

Known matrices are factored on the host in float64. The same code runs in JAX on traced
ones. The factors have no derivative: that of the solution comes from the user's rows.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxopt_suite._numerics.host_linalg import (
    dot,
    inverse_or_one,
    largest,
    namespace,
    norm,
    pinv,
    svd,
)
from jaxopt_suite.sets import Rows
from jaxopt_suite.sets._internal import Kind, kind_of

_RUIZ_PASSES = 10


class Lifting(NamedTuple):
    """The affine set of the lifted method, in the variables `(y, C y) / scale`."""

    scale: Any
    projector: Any  # onto the set's directions


class Factors(NamedTuple):
    """With A and C the equilibrated equalities and other rows, and N = I - pinv(A) A.

    None stands for what is not needed, or is cheaper to apply in factors.
    """

    equality_scale: Any
    inverse: Any  # pinv(A)
    conflict: Any  # I - A pinv(A), if the rows may be dependent
    null: Any  # N, if there are equalities
    row_scale: Any  # gives the rows of C N unit length
    fixed: Any  # marks the interval rows that the equalities determine, if any may be
    coupling: Any  # C pinv(A)
    rows: Any  # B = C N
    root: Any  # Z with orthogonal columns, and Z Z' = B B'
    spectrum: Any  # the diagonal of Z' Z
    gram: Any  # B B'
    smoother: Any  # B B' (B B' + I / rho)^-1
    lifting: Lifting | None


def _by_group(values: Any, blocks: Sequence[Rows]) -> Any:
    """Gives each row the largest value of its group: uneven scales change a cone."""
    xp, parts, start = namespace(values), [values[:0]], 0
    for block in blocks:
        part = values[start : start + len(block.matrix)]
        group = 1 if block.within is None else block.within.group
        parts.append(xp.repeat(part.reshape(-1, group).max(1), group))
        start += len(part)
    return xp.concatenate(parts)


def _pinv_by_blocks(a: Any, cutoff: float) -> Any:
    """The pseudo-inverse, with exact zeros between variables that no rows link.

    Rounding there would carry the size of one block into another.
    """
    xp, inverse = namespace(a), pinv(a, cutoff)
    used = (a != 0).astype(a.dtype)
    linked = xp.sign(dot(used, used.T))
    for _ in range((len(a) - 1).bit_length()):  # each doubles the length of the paths
        linked = xp.sign(dot(linked, linked))
    return xp.where(dot(used.T, linked) > 0, inverse, 0)


def _lift(a: Any, c: Any, blocks: Sequence[Rows], cutoff: float) -> Lifting:
    """Ruiz equilibration of [[A, 0], [C, -I]], and the projector onto its kernel."""
    xp, (m, n) = namespace(a, c), c.shape
    slack = xp.concatenate([xp.zeros((len(a), m), c.dtype), -xp.eye(m, dtype=c.dtype)])
    lifted = xp.concatenate([xp.concatenate([a, c]), slack], 1)
    scale = xp.ones(n + m, c.dtype)
    for _ in range(_RUIZ_PASSES):
        lifted = lifted * xp.sqrt(inverse_or_one(norm(lifted)))[:, None]
        lengths = norm(lifted.T)
        lengths = xp.concatenate([lengths[:n], _by_group(lengths[n:], blocks)])
        # Bounded, as a column that no scaling can balance would drift without end.
        wanted = xp.clip(scale * xp.sqrt(inverse_or_one(lengths)), 1 / 8, 8)
        lifted, scale = lifted * (wanted / scale), wanted
    kernel = xp.eye(n + m, dtype=c.dtype) - dot(pinv(lifted, cutoff), lifted)
    return Lifting(scale, kernel)


def factorize(
    blocks: Sequence[Rows], n: int, method: str, rho: Any, cutoff: float
) -> Factors:
    """Equilibrates the blocks' rows, and eliminates the equalities.

    Args:
        blocks: In the order of their kinds.
        n: The number of variables.
        method: "reduced" or "lifted".
        rho: The penalty of the splitting.
        cutoff: A direction this much shorter than the longest counts as rounding.
    """
    xp = namespace(*(block.matrix for block in blocks))
    dtype = np.float64 if xp is np else xp.result_type(rho)
    others = [block for block in blocks if kind_of(block) != Kind.ZERO]
    equal = blocks[: len(blocks) - len(others)]
    a, c = (
        xp.concatenate([xp.asarray(x.matrix, dtype) for x in part])
        if part
        else xp.zeros((0, n), dtype)
        for part in (equal, others)
    )
    a, c = (xp.where(xp.isfinite(x), x, 0) for x in (a, c))

    equality_scale = inverse_or_one(norm(a))
    a = equality_scale[:, None] * a
    inverse = _pinv_by_blocks(a, cutoff)
    conflict = xp.eye(len(a), dtype=dtype) - dot(a, inverse)
    null = xp.eye(n, dtype=dtype) - dot(inverse, a) if equal else None

    # Twice, as what is left of a row near the equalities' span is scaled up next.
    rows = dot(dot(c, null), null) if equal else c
    whole, free = (_by_group(norm(x), others) for x in (c, rows))
    spanned = free <= cutoff * whole
    row_scale = inverse_or_one(xp.where(spanned, whole, free))
    c = row_scale[:, None] * c
    rows = xp.where(spanned[:, None], 0, row_scale[:, None] * rows)
    fixed = spanned[: sum(len(x.matrix) for x in others if kind_of(x) == Kind.INTERVAL)]

    left, values, _ = svd(rows)
    if xp is np:  # known values can settle shapes
        rank = max(int((values > cutoff * largest(values)).sum()), 1)
        left, values = left[:, :rank], values[:rank]
        conflict = conflict if np.trace(conflict) > 0.5 else None
        fixed = fixed if fixed.any() else None
    root, spectrum = left * values, values**2
    dense = len(root) <= 2 * len(spectrum)
    gram = dot(rows, rows.T) if dense else None
    smoother = lifting = None
    if method == "lifted":
        lifting = _lift(a, c, others, cutoff)
    elif dense:
        smoother = dot(root / (spectrum + 1 / rho), root.T)
    return Factors(
        equality_scale=equality_scale,
        inverse=inverse,
        conflict=conflict,
        null=null,
        row_scale=row_scale,
        fixed=fixed,
        coupling=dot(c, inverse),
        rows=rows,
        root=root,
        spectrum=spectrum,
        gram=gram,
        smoother=smoother,
        lifting=lifting,
    )
