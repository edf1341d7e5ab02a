"""Checks the arguments of `solve_qp`, and brings them into one shape."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import Array

from jaxopt_suite._core import Status, checks, is_among
from jaxopt_suite._numerics.sparse_matrices import array_or_bcoo, is_sparse
from jaxopt_suite.qp._forms import Block, Coo, fits_densely, is_triangular, to_dense
from jaxopt_suite.qp._problem import Data
from jaxopt_suite.qp._result import QPSolution

BLOCKS = ("eq", "ineq", "box")
# Other solvers write 1e20 for a missing bound, and float32 rounds that.
_NO_BOUND = 0.999e20
# With fewer variables, or a larger fraction stored, dense methods are faster.
_LEAST_SPARSE, _MOST_DENSITY = 64, 0.2


class Vectors(NamedTuple):
    """The vectors of a problem, or None where one was left out."""

    q: Array
    h: Array | None
    h_lower: Array | None
    b: Array | None
    lb: Array | None
    ub: Array | None


class Sizes(NamedTuple):
    """The number of rows in each of `BLOCKS`. The last is that of the variables."""

    eq: int
    ineq: int
    n: int


class Matrices(NamedTuple):
    """The matrices of a problem, or None where one was left out."""

    P: Block
    A: Block | None
    G: Block | None

    @property
    def sizes(self) -> Sizes:
        """Those of the problem."""
        return Sizes(
            *(0 if x is None else x.shape[0] for x in (self.A, self.G, self.P))
        )

    @property
    def entries(self) -> list[Array | None]:
        """The arrays that hold the numbers."""
        return [x.values if isinstance(x, Coo) else x for x in self]

    @property
    def only_sparse(self) -> bool:
        """Whether the problem is sparse, and too large to be made dense."""
        eq, ineq, n = self.sizes
        return any(isinstance(x, Coo) for x in self) and not fits_densely(n, eq + ineq)

    @property
    def best_sparse(self) -> bool:
        """Whether a sparse factorization suits the problem."""
        eq, ineq, n = self.sizes
        stored = sum(x.size for x in self if x is not None)
        few = n >= _LEAST_SPARSE and stored <= _MOST_DENSITY * n * (n + eq + ineq)
        return few or self.only_sparse


def _matrix(name: str, value: Any) -> Any:
    if scipy.sparse.issparse(value) and value.ndim == 2:  # with no detour by the device
        coo = value.tocoo()
        return Coo(checks.real_array(name, coo.data), coo.row, coo.col, coo.shape)
    matrix = array_or_bcoo(name, value)
    if not is_sparse(matrix):
        return matrix
    row, column = matrix.indices.T
    return Coo(matrix.data, row, column, matrix.shape)


def _refuse_triangle(P: Block) -> None:
    if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(P)):
        return  # the methods then give INVALID_INPUT
    if is_triangular(jax.tree.map(np.asarray, P), np):
        raise ValueError(
            "P must be given whole, got entries on one side of its diagonal only. For "
            "a triangle T, as OSQP takes it, pass T + T.T - diag(T)."
        )


def _no_curvature(G: Any, A: Any, q: Any) -> Block:
    """Returns the P of a linear program."""
    blocks = [_matrix(k, x) for k, x in {"G": G, "A": A}.items() if x is not None]
    shapes = [x.shape for x in blocks] + [np.shape(q)] * (q is not None)
    if not shapes or not shapes[0] or not shapes[0][-1]:
        raise ValueError(
            f"With P=None, G, A or q must tell the number of variables, got {shapes}."
        )
    n, none = shapes[0][-1], jnp.zeros(0, jnp.int32)
    if fits_densely(n, 0) and not any(isinstance(x, Coo) for x in blocks):
        return jnp.zeros((n, n), bool)  # which leaves the dtype to the other data
    return Coo(none, none, none, (n, n))


def matrices(P: Any, G: Any, A: Any, q: Any = None) -> Matrices:
    """Returns P, A and G, checked."""
    P = _no_curvature(G, A, q) if P is None else _matrix("P", P)
    if len(P.shape) != 2 or P.shape[0] != P.shape[1] or P.shape[0] == 0:
        raise ValueError(
            f"P must be a square matrix that is not empty, got shape {P.shape}. For a "
            "batch of problems, use jax.vmap."
        )

    _refuse_triangle(P)

    def rows(name: str, value: Any) -> Block | None:
        if value is None:
            return None
        block, because = _matrix(name, value), f"to match P of shape {P.shape}"
        checks.shape(name, block, "rows", P.shape[0], because=because)
        return block

    return Matrices(P, rows("A", A), rows("G", G))


def converted(
    blocks: Matrices, dtype: Any, *, keep_sparse: bool
) -> tuple[Block, Block, Block]:
    """Returns P, A and G in a dtype."""
    n = blocks.sizes.n

    def convert(block: Block | None) -> Block:
        if block is None or block.shape[0] == 0:
            return jnp.zeros((0, n), dtype)
        if not isinstance(block, Coo):
            return jnp.asarray(block, dtype)
        # A BCOO is padded with entries that lie outside it.
        row, column = block.row.astype(jnp.int32), block.column.astype(jnp.int32)
        inside = (row >= 0) & (row < block.shape[0]) & (column >= 0) & (column < n)
        values = jnp.where(inside, block.values.astype(dtype), 0)
        row, column = jnp.where(inside, row, 0), jnp.where(inside, column, 0)
        block = Coo(values, row, column, block.shape)
        return block if keep_sparse else to_dense(block)

    P, A, G = map(convert, blocks)
    return P, A, G


def vectors(blocks: Matrices, **given: Any) -> Vectors:
    """Checks the vectors against P, A and G."""
    owners = blocks._asdict()

    def check(name: str, owner: str) -> Any:
        if given[name] is None and name != "q":
            return None
        array, block = checks.real_array(name, given[name]), owners[owner]
        if block is None:
            raise ValueError(f"{name} needs the matrix {owner}, got {owner}=None.")
        if array.ndim or name == "q":
            batch = " (for a batch, use jax.vmap)" * (array.ndim > 1)
            because = f"to match {owner} of shape {block.shape}{batch}"
            checks.shape(name, array, block.shape[0], because=because)
        return array

    found = Vectors(*map(check, Vectors._fields, "PGGAPP"))
    equalities, inequalities, _ = blocks.sizes
    if equalities and found.b is None:
        raise ValueError("A needs the vector b, got b=None.")
    if inequalities and found.h is None and found.h_lower is None:
        raise ValueError("G needs the vector h or h_lower, got None for both.")
    return found


def check_soft_blocks(penalty: Any, blocks: Matrices, given: Vectors) -> None:
    """Refuses a penalty for a kind of constraint that the problem does not have."""
    bounds = given.ub if given.lb is None else given.lb
    kinds = zip(
        BLOCKS, ("A", "G", "lb or ub"), (blocks.A, blocks.G, bounds), strict=True
    )
    for key, name, block in kinds if isinstance(penalty, Mapping) else ():
        if block is None and penalty.get(key) is not None:
            raise ValueError(
                f"penalty[{key!r}] needs {name}, got none. Its keys are {BLOCKS}."
            )


def penalties(penalty: Any, counts: Sizes) -> tuple[Any, ...]:
    """Returns a number or a vector for each block, or None where it is hard."""
    if penalty is None:
        return None, None, None
    if not isinstance(penalty, Mapping):
        because = f"or a dict with a vector for any of {BLOCKS}"
        array = checks.shaped("penalty", penalty, because=because)
        checks.in_range("penalty", penalty, ends="[]")
        return array, array, array
    if not set(penalty) <= set(BLOCKS):
        raise ValueError(f"penalty may have the keys {BLOCKS}, got {tuple(penalty)}.")

    def check(key: str, count: int) -> Array | None:
        if penalty.get(key) is None:
            return None
        name = f"penalty[{key!r}]"
        array = checks.real_array(name, penalty[key])
        checks.in_range(name, penalty[key], ends="[]")
        if array.ndim:
            checks.shape(name, array, count, because="or be a scalar")
        return array

    return tuple(map(check, BLOCKS, counts))


def start(init: Any, counts: Sizes) -> tuple[Array, ...] | None:
    """Returns x and the three multipliers of a warm start."""
    if init is None:
        return None
    checks.instance("init", init, QPSolution, "an earlier result of solve_qp")
    found = init.x, init.y, init.z, init.z_box
    names = "x", "y", "z", "z_box"
    for name, array, count in zip(names, found, (counts.n, *counts), strict=True):
        checks.shape(f"init.{name}", array, count, because="to match this problem")
    # Without a solution x may lie so far off that its terms would excuse a conflict.
    lost = is_among(init.status, Status.INFEASIBLE, Status.UNBOUNDED)
    return jnp.where(lost, 0, init.x), init.y, init.z, init.z_box


def stacked(
    parts: tuple[Any, ...], counts: tuple[int, ...], fill: float, dtype: Any
) -> Array:
    """Joins a number, a vector or None for each block into one entry for each row."""
    arrays = (jnp.asarray(np.float32(fill) if x is None else x, dtype) for x in parts)
    return jnp.concatenate(list(map(jnp.broadcast_to, arrays, counts)))


def stacked_start(
    start: tuple[Array, ...] | None, counts: Sizes, data: Data
) -> tuple[Array, Array]:
    """Returns the x of a start, and the multipliers of the problem's rows."""
    dtype = data.q.dtype
    x, *y = start or (jnp.zeros(counts.n, dtype), None, None, None)
    return x.astype(dtype), stacked(tuple(y), counts[: 2 + data.box], 0, dtype)


def as_data(
    blocks: Matrices,
    vectors: Vectors,
    penalties: tuple[Any, ...],
    dtype: Any,
    *,
    keep_sparse: bool,
) -> tuple[Data, tuple[Array, Array], Array]:
    """Returns the problem, its rows' bounds as given, and by how much those cross."""
    q, h, h_lower, b, lb, ub = vectors
    eq, ineq, n = blocks.sizes
    counts = (eq, ineq) if lb is None and ub is None else (eq, ineq, n)
    joined = functools.partial(stacked, counts=counts, dtype=dtype)

    if b is not None:
        b = jnp.where(jnp.isfinite(b), b, jnp.nan)
    penalty = joined(penalties, fill=jnp.inf)
    given = joined((b, h_lower, lb), fill=-jnp.inf), joined((b, h, ub), fill=jnp.inf)
    lower, upper, overlap = _intervals(*given, penalty)
    P, A, G = converted(blocks, dtype, keep_sparse=keep_sparse)
    data = Data(P, A, G, q.astype(dtype), lower, upper, penalty)
    return data, given, overlap


def _intervals(lower: Array, upper: Array, penalty: Array) -> tuple[Array, ...]:
    """Returns intervals that are not empty, and by how much the given bounds cross.

    The violation of crossed bounds is that overlap plus the distance from the interval
    between them, so they are swapped. A row that no number meets, or that costs
    nothing to violate, is freed.
    """
    equal = lower == upper
    lower = jnp.where(~equal & (lower <= -_NO_BOUND), -jnp.inf, lower)
    upper = jnp.where(~equal & (upper >= _NO_BOUND), jnp.inf, upper)
    impossible = (lower == jnp.inf) | (upper == -jnp.inf)
    crossed = lower > upper
    overlap = jnp.where(impossible, jnp.inf, jnp.where(crossed, lower - upper, 0))
    low, high = jnp.where(crossed, upper, lower), jnp.where(crossed, lower, upper)
    free = (impossible | (penalty == 0)) & (low <= high)  # a NaN must stay
    overlap = jnp.where(penalty == 0, 0, overlap)
    return jnp.where(free, -jnp.inf, low), jnp.where(free, jnp.inf, high), overlap
