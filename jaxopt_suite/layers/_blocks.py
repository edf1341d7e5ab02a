"""Every set as blocks of rows: `matrix @ y + offset` lies in a set of a simple kind."""

import enum
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxopt_suite import sets
from jaxopt_suite._numerics.host_linalg import namespace
from jaxopt_suite.sets._internal import Ball, ConvexSet, SimpleSet

# Replacing one of these fields calls for a new factorization.
MATRIX_FIELDS = frozenset({"A", "C", "F", "f"})
# In these an infinity is legal, bar a simplex's radius.
BOUND_FIELDS = frozenset({"lower", "upper", "radius"})


class Kind(enum.IntEnum):
    """What a block's rows must lie in. The solver stacks blocks in this order."""

    ZERO = 0
    INTERVAL = 1
    CONES = 2
    L1_BALL = 3
    L2_BALL = 4


class Block(NamedTuple):
    """Rows of one kind. Each `group` consecutive rows must share one scale."""

    kind: Kind
    matrix: Any
    group: int = 1
    offset: Any = None
    lower: Any = None
    upper: Any = None  # also a ball's radius


def _cone_block(cone: sets.SecondOrderCone, n: int) -> Block:
    if cone.F is None:
        return Block(Kind.CONES, np.eye(n), n)
    dtype = cone.F.dtype

    def stacked(top: Any, last: Any, shape: tuple[int, ...], axis: int) -> Any:
        xp = namespace(top, last)
        top, last = (xp.zeros((), dtype) if x is None else x for x in (top, last))
        last = xp.broadcast_to(last, tuple(np.delete(shape, axis)))
        parts = xp.broadcast_to(top, shape), xp.expand_dims(last, axis)
        return xp.concatenate(parts, axis)

    matrix = stacked(cone.F, cone.f, cone.F.shape, -2).reshape(-1, n)
    offset = stacked(cone.a, cone.c, cone.F.shape[:-1], -1).reshape(-1)
    return Block(Kind.CONES, matrix, cone.F.shape[-2] + 1, offset)


def _blocks_of(one: ConvexSet, n: int) -> list[Block]:
    if isinstance(one, sets.Equality):
        return [Block(Kind.ZERO, one.A, offset=-one.b)]
    if isinstance(one, sets.Inequality):
        return [Block(Kind.INTERVAL, one.C, lower=one.lower, upper=one.upper)]
    if isinstance(one, sets.SecondOrderCone):
        return [_cone_block(one, n)]
    assert isinstance(one, SimpleSet)
    chosen = np.arange(n) if one.indices is None else np.array(one.indices)
    rows = (chosen[:, None] == np.arange(n)).astype(float)
    if isinstance(one, sets.Box):
        return [Block(Kind.INTERVAL, rows, lower=one.lower, upper=one.upper)]
    if isinstance(one, sets.Simplex):
        total = Block(Kind.ZERO, rows.sum(0, keepdims=True), offset=-one.radius)
        return [total, Block(Kind.INTERVAL, rows, lower=0.0)]
    assert isinstance(one, Ball)
    kind = Kind.L1_BALL if isinstance(one, sets.L1Ball) else Kind.L2_BALL
    offset = None if one.center is None else -one.center
    return [Block(kind, rows, len(rows), offset, upper=one.radius)]


def to_blocks(
    constraints: Sequence[ConvexSet], n: int
) -> tuple[list[Block], np.ndarray]:
    """Returns the blocks by kind, and each row's place in the sets' own order."""
    blocks = [block for one in constraints for block in _blocks_of(one, n)]
    kinds = [block.kind for block in blocks for _ in range(len(block.matrix))]
    filled = [block for block in blocks if len(block.matrix)]
    return sorted(filled, key=lambda x: x.kind), np.argsort(kinds, kind="stable")
