"""Finite-difference stencils, in exact fractions."""

import math
from fractions import Fraction
from typing import NamedTuple


class Stencil(NamedTuple):
    """Integer nodes, and the weights that give a function's slope and value at 0."""

    nodes: tuple[int, ...]
    slope: tuple[Fraction, ...]
    value: tuple[Fraction, ...]


def stencil(order: int, one_sided: bool) -> Stencil:
    """Returns the stencil whose slope is exact for polynomials of this degree."""
    first = 0 if one_sided else -(order // 2)
    others = [j for j in range(first, first + order + 1) if j]

    def at_zero(j: int) -> Fraction:
        """The Lagrange polynomial of j on the nodes other than 0."""
        return math.prod(
            (Fraction(k, k - j) for k in others if k != j), start=Fraction(1)
        )

    slope = {j: at_zero(j) / j for j in others}
    value = {j: at_zero(j) for j in others}
    if center := -sum(slope.values()):  # 0 if the nodes are symmetric
        slope[0] = Fraction(center)
        value = {j: Fraction(j == 0) for j in slope}
    nodes = tuple(sorted(slope))
    return Stencil(nodes, *(tuple(w[j] for j in nodes) for w in (slope, value)))
