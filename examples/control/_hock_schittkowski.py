"""Problems of Hock and Schittkowski, "Test Examples for Nonlinear Programming Codes".

Each has its number in the book, the standard start and the published optimal value.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

ROOT2, INF = math.sqrt(2), math.inf


class Problem(NamedTuple):
    """The functions take the variables one by one. Inequalities are `>= 0`."""

    start: tuple[float, ...]
    optimum: float
    f: Callable
    eq: Callable | None = None
    ineq: Callable | None = None
    lb: Any = None
    ub: Any = None

    def arguments(self) -> dict[str, Any]:
        """Those of `control.solve_nlp`."""
        eq, ineq = self.eq, self.ineq
        return {
            "f": lambda x: self.f(*x),
            "x0": np.array(self.start, float),
            "eq_fn": eq and (lambda x: jnp.stack(eq(*x))),
            "ineq_fn": ineq and (lambda x: -jnp.stack(ineq(*x))),
            "lb": None if self.lb is None else np.array(self.lb, float),
            "ub": None if self.ub is None else np.array(self.ub, float),
        }


PROBLEMS = {
    6: Problem(
        (-1.2, 1), 0, lambda a, b: (1 - a) ** 2, eq=lambda a, b: [10 * (b - a**2)]
    ),
    7: Problem(
        (2, 2),
        -math.sqrt(3),
        lambda a, b: jnp.log(1 + a**2) - b,
        eq=lambda a, b: [(1 + a**2) ** 2 + b**2 - 4],
    ),
    10: Problem(
        (-10, 10),
        -1,
        lambda a, b: a - b,
        ineq=lambda a, b: [-3 * a**2 + 2 * a * b - b**2 + 1],
    ),
    14: Problem(
        (2, 2),
        9 - 2.875 * math.sqrt(7),
        lambda a, b: (a - 2) ** 2 + (b - 1) ** 2,
        eq=lambda a, b: [a - 2 * b + 1],
        ineq=lambda a, b: [1 - a**2 / 4 - b**2],
    ),
    15: Problem(
        (-2, 1),
        306.5,
        lambda a, b: 100 * (b - a**2) ** 2 + (1 - a) ** 2,
        ineq=lambda a, b: [a * b - 1, a + b**2],
        ub=(0.5, INF),
    ),
    26: Problem(
        (-2.6, 2, 2),
        0,
        lambda a, b, c: (a - b) ** 2 + (b - c) ** 4,
        eq=lambda a, b, c: [(1 + b**2) * a + c**4 - 3],
    ),
    27: Problem(
        (2, 2, 2),
        0.04,
        lambda a, b, c: 0.01 * (a - 1) ** 2 + (b - a**2) ** 2,
        eq=lambda a, b, c: [a + c**2 + 1],
    ),
    39: Problem(
        (2, 2, 2, 2),
        -1,
        lambda a, b, c, d: -a,
        eq=lambda a, b, c, d: [b - a**3 - c**2, a**2 - b - d**2],
    ),
    40: Problem(
        (0.8, 0.8, 0.8, 0.8),
        -0.25,
        lambda a, b, c, d: -a * b * c * d,
        eq=lambda a, b, c, d: [a**3 + b**2 - 1, a**2 * d - c, d**2 - b],
    ),
    43: Problem(
        (0, 0, 0, 0),
        -44,
        lambda a, b, c, d: a**2 + b**2 + 2 * c**2 + d**2 - 5 * (a + b) - 21 * c + 7 * d,
        ineq=lambda a, b, c, d: [
            8 - a**2 - b**2 - c**2 - d**2 - a + b - c + d,
            10 - a**2 - 2 * b**2 - c**2 - 2 * d**2 + a + d,
            5 - 2 * a**2 - b**2 - c**2 - 2 * a + b + d,
        ],
    ),
    61: Problem(
        (0, 0, 0),
        -143.6461422,
        lambda a, b, c: 4 * a**2 + 2 * b**2 + 2 * c**2 - 33 * a + 16 * b - 24 * c,
        eq=lambda a, b, c: [3 * a - 2 * b**2 - 7, 4 * a - c**2 - 11],
    ),
    65: Problem(
        (-5, 5, 0),
        0.9535288567,
        lambda a, b, c: (a - b) ** 2 + (a + b - 10) ** 2 / 9 + (c - 5) ** 2,
        ineq=lambda a, b, c: [48 - a**2 - b**2 - c**2],
        lb=(-4.5, -4.5, -5),
        ub=(4.5, 4.5, 5),
    ),
    71: Problem(
        (1, 5, 5, 1),
        17.0140173,
        lambda a, b, c, d: a * d * (a + b + c) + c,
        eq=lambda a, b, c, d: [a**2 + b**2 + c**2 + d**2 - 40],
        ineq=lambda a, b, c, d: [a * b * c * d - 25],
        lb=1,
        ub=5,
    ),
    77: Problem(
        (2, 2, 2, 2, 2),
        0.24150513,
        lambda a, b, c, d, e: (
            (a - 1) ** 2 + (a - b) ** 2 + (c - 1) ** 2 + (d - 1) ** 4 + (e - 1) ** 6
        ),
        eq=lambda a, b, c, d, e: [
            a**2 * d + jnp.sin(d - e) - 2 * ROOT2,
            b + c**4 * d**2 - 8 - ROOT2,
        ],
    ),
    78: Problem(
        (-2, 1.5, 2, -1, -1),
        -2.91970041,
        lambda a, b, c, d, e: a * b * c * d * e,
        eq=lambda a, b, c, d, e: [
            a**2 + b**2 + c**2 + d**2 + e**2 - 10,
            b * c - 5 * d * e,
            a**3 + b**3 + 1,
        ],
    ),
    100: Problem(
        (1, 2, 0, 4, 0, 1, 1),
        680.6300573,
        lambda a, b, c, d, e, f, g: (
            (a - 10) ** 2
            + 5 * (b - 12) ** 2
            + c**4
            + 3 * (d - 11) ** 2
            + 10 * e**6
            + 7 * f**2
            + g**4
            - 4 * f * g
            - 10 * f
            - 8 * g
        ),
        ineq=lambda a, b, c, d, e, f, g: [
            127 - 2 * a**2 - 3 * b**4 - c - 4 * d**2 - 5 * e,
            282 - 7 * a - 3 * b - 10 * c**2 - d + e,
            196 - 23 * a - b**2 - 6 * f**2 + 8 * g,
            -4 * a**2 - b**2 + 3 * a * b - 2 * c**2 - 5 * f + 11 * g,
        ],
    ),
    106: Problem(
        (5000, 5000, 5000, 200, 350, 150, 225, 425),
        7049.248,  # the book's 7049.330923 is slightly above the optimum
        lambda a, b, c, d, e, f, g, h: a + b + c,
        ineq=lambda a, b, c, d, e, f, g, h: [
            1 - 0.0025 * (d + f),
            1 - 0.0025 * (e + g - d),
            1 - 0.01 * (h - e),
            a * f - 833.33252 * d - 100 * a + 83333.333,
            b * g - 1250 * e - b * d + 1250 * d,
            c * h - 1250000 - c * e + 2500 * e,
        ],
        lb=(100, 1000, 1000, 10, 10, 10, 10, 10),
        ub=(10000, 10000, 10000, 1000, 1000, 1000, 1000, 1000),
    ),
}
