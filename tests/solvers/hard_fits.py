"""The 35 least-squares problems of Moré, Garbow and Hillstrom (ACM TOMS 7, 1981)."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np


class Problem(NamedTuple):
    fn: Callable
    start: np.ndarray
    least: float  # the least sum of squares, to the paper's six digits

    def start_times(self, factor):
        """As in the paper, a start of zeros is moved to the factor itself."""
        if factor > 1 and not self.start.any():
            return self.start + factor
        return factor * self.start


PROBLEMS = {}


def problem(start, least=0.0):
    def register(fn):
        def residuals(x):
            return jnp.hstack(fn(x))

        PROBLEMS[fn.__name__] = Problem(residuals, np.array(start, float), least)

    return register


def is_right(problem, x):
    """Whether x has the least sum of squares, or is a strict local minimum."""

    def squares(x):
        return jnp.sum(problem.fn(x) ** 2)

    value = float(squares(x))
    if value <= problem.least * (1 + 1e-5) + 1e-12:
        return True
    gradient, hessian = jax.jit(
        lambda x: (jax.grad(squares)(x), jax.hessian(squares)(x))
    )(x)
    if not (np.isfinite(hessian).all() and (np.diag(hessian) > 0).all()):
        return False
    units = np.diag(hessian) ** -0.5
    scaled = units * hessian * units[:, None]
    if np.linalg.eigvalsh(scaled)[0] < 1e-12:
        return False
    step = units * np.linalg.solve(scaled, units * gradient)
    # Where an unknown runs away, each Newton step is a good part of it.
    near = (abs(step) <= 1e-3 * (1 + abs(x))).all()
    return bool(near and gradient @ step <= 1e-5 * value)


def upto(n):
    return np.arange(1.0, n + 1)


def numbers(text):
    return np.array(text.split(), float)


@problem([-1.2, 1])
def rosenbrock(x):
    return 10 * (x[1] - x[0] ** 2), 1 - x[0]


@problem([0.5, -2])
def freudenstein_roth(x):
    a, b = x
    return a - 13 + ((5 - b) * b - 2) * b, a - 29 + ((b + 1) * b - 14) * b


@problem([0, 1])
def powell_badly_scaled(x):
    return 1e4 * x[0] * x[1] - 1, jnp.exp(-x).sum() - 1.0001


@problem([1, 1])
def brown_badly_scaled(x):
    return x[0] - 1e6, x[1] - 2e-6, x[0] * x[1] - 2


@problem([1, 1])
def beale(x):
    return [y - x[0] * (1 - x[1] ** i) for i, y in enumerate([1.5, 2.25, 2.625], 1)]


@problem([0.3, 0.4], 124.362)
def jennrich_sampson(x):
    i = upto(10)
    return (2 + 2 * i - jnp.exp(i * x[0]) - jnp.exp(i * x[1]),)


@problem([-1, 0, 0])
def helical_valley(x):
    turns = jnp.arctan(x[1] / x[0]) / (2 * np.pi) + jnp.where(x[0] < 0, 0.5, 0)
    return 10 * (x[2] - 10 * turns), 10 * (jnp.hypot(x[0], x[1]) - 1), x[2]


@problem([1, 1, 1], 8.21487e-3)
def bard(x):
    y = numbers(".14 .18 .22 .25 .29 .32 .35 .39 .37 .58 .73 .96 1.34 2.1 4.39")
    u, v = upto(15), 16 - upto(15)
    return (y - x[0] - u / (v * x[1] + np.minimum(u, v) * x[2]),)


@problem([0.4, 1, 0], 1.12793e-8)
def gaussian(x):
    half = numbers(".0009 .0044 .0175 .054 .1295 .242 .3521")
    y, t = np.r_[half, 0.3989, half[::-1]], (8 - upto(15)) / 2
    return (x[0] * jnp.exp(-x[1] * (t - x[2]) ** 2 / 2) - y,)


@problem([0.02, 4000, 250], 87.9458)
def meyer(x):
    y = numbers("""34780 28610 23650 19630 16370 13720 11540 9744 8261 7030 6005 5147
        4427 3820 3307 2872""")
    return (x[0] * jnp.exp(x[1] / (45 + 5 * upto(16) + x[2])) - y,)


@problem([5, 2.5, 0.15])
def gulf(x):
    t = upto(99) / 100
    y = 25 + (-50 * np.log(t)) ** (2 / 3)
    return (jnp.exp(-(abs(y - x[1]) ** x[2]) / x[0]) - t,)


@problem([0, 10, 20])
def box(x):
    t = upto(10) / 10
    gap = np.exp(-t) - np.exp(-10 * t)
    return (jnp.exp(-t * x[0]) - jnp.exp(-t * x[1]) - x[2] * gap,)


def _powell(x):
    a, b, c, d = x.reshape(-1, 4).T
    return a + 10 * b, 5**0.5 * (c - d), (b - 2 * c) ** 2, 10**0.5 * (a - d) ** 2


@problem([3, -1, 0, 1])
def powell_singular(x):
    return _powell(x)


@problem([-3, -1, -3, -1])
def wood(x):
    a, b, c, d = x
    valleys = 10 * (b - a**2), 1 - a, 90**0.5 * (d - c**2), 1 - c
    return *valleys, 10**0.5 * (b + d - 2), (b - d) / 10**0.5


@problem([0.25, 0.39, 0.415, 0.39], 3.07505e-4)
def kowalik_osborne(x):
    y = numbers(".1957 .1947 .1735 .16 .0844 .0627 .0456 .0342 .0323 .0235 .0246")
    u = numbers("4 2 1 .5 .25 .167 .125 .1 .0833 .0714 .0625")
    return (y - x[0] * (u**2 + u * x[1]) / (u**2 + u * x[2] + x[3]),)


@problem([25, 5, -5, -1], 85822.2)
def brown_dennis(x):
    t = upto(20) / 5
    first, second = x[0] + t * x[1] - np.exp(t), x[2] + x[3] * np.sin(t) - np.cos(t)
    return (first**2 + second**2,)


@problem([0.5, 1.5, -1, 0.01, 0.02], 5.46489e-5)
def osborne_1(x):
    y = numbers("""844 908 932 936 925 908 881 850 818 784 751 718 685 658 628 603 580
        558 538 522 506 490 478 467 457 448 438 431 424 420 414 411 406""")
    t = 10 * np.arange(33.0)
    return (y / 1000 - x[0] - x[1] * jnp.exp(-t * x[3]) - x[2] * jnp.exp(-t * x[4]),)


@problem([1, 2, 1, 1, 1, 1], 5.65565e-3)
def biggs(x):
    t = upto(13) / 10
    y = np.exp(-t) - 5 * np.exp(-10 * t) + 3 * np.exp(-4 * t)
    first, second, third = (jnp.exp(-t * x[i]) for i in (0, 1, 4))
    return (x[2] * first - x[3] * second + x[5] * third - y,)


@problem([1.3, 0.65, 0.65, 0.7, 0.6, 3, 5, 7, 2, 4.5, 5.5], 4.01377e-2)
def osborne_2(x):
    y = numbers("""1366 1191 1112 1013 991 885 831 847 786 725 746 679 608 655 616 606
        602 626 651 724 649 649 694 644 624 661 612 558 533 495 500 423 395 375 372 391
        396 405 428 429 523 562 607 653 672 708 633 668 645 632 591 559 597 625 739 710
        729 720 636 581 428 292 162 98 54""")
    t = np.arange(65.0) / 10
    peaks = jnp.exp(-((t[:, None] - x[8:]) ** 2) * x[5:8]) @ x[1:4]
    return (y / 1000 - x[0] * jnp.exp(-t * x[4]) - peaks,)


@problem(np.zeros(9), 1.39976e-6)
def watson(x):
    powers = np.vander(upto(29) / 29, 9, increasing=True)
    slopes = powers[:, :-1] @ (upto(8) * x[1:])
    return slopes - (powers @ x) ** 2 - 1, x[0], x[1] - x[0] ** 2 - 1


@problem([-1.2, 1] * 5)
def extended_rosenbrock(x):
    return 10 * (x[1::2] - x[::2] ** 2), 1 - x[::2]


@problem([3, -1, 0, 1] * 3)
def extended_powell(x):
    return _powell(x)


@problem(upto(10), 7.08765e-5)
def penalty_1(x):
    return 1e-5**0.5 * (x - 1), x @ x - 0.25


@problem(np.full(10, 0.5), 2.93660e-4)
def penalty_2(x):
    e, y = jnp.exp(x / 10), np.exp(upto(10) / 10)
    pairs, singles = e[1:] + e[:-1] - y[1:] - y[:-1], e[1:] - np.exp(-0.1)
    light = 1e-5**0.5 * jnp.hstack([pairs, singles])
    return x[0] - 0.2, light, upto(10)[::-1] @ x**2 - 1


@problem(1 - upto(10) / 10)
def variably_dimensioned(x):
    total = upto(10) @ (x - 1)
    return x - 1, total, total**2


@problem(np.full(10, 0.1))
def trigonometric(x):
    return (10 - jnp.cos(x).sum() + upto(10) * (1 - jnp.cos(x)) - jnp.sin(x),)


@problem(np.full(10, 0.5))
def brown_almost_linear(x):
    return x[:-1] + x.sum() - 11, x.prod() - 1


GRID = upto(10) / 11


@problem(GRID * (GRID - 1))
def boundary_value(x):
    padded = jnp.pad(x, 1)
    return (2 * x - padded[:-2] - padded[2:] + (x + GRID + 1) ** 3 / (2 * 11**2),)


@problem(GRID * (GRID - 1))
def integral_equation(x):
    kernel = np.minimum.outer(GRID, GRID) * (1 - np.maximum.outer(GRID, GRID))
    return (x + kernel @ (x + GRID + 1) ** 3 / 22,)


@problem(-np.ones(10))
def broyden_tridiagonal(x):
    padded = jnp.pad(x, 1)
    return ((3 - 2 * x) * x - padded[:-2] - 2 * padded[2:] + 1,)


@problem(-np.ones(10))
def broyden_banded(x):
    band = np.tri(10, k=1) - np.tri(10, k=-6) - np.eye(10)
    return (x * (2 + 5 * x**2) + 1 - band @ (x * (1 + x)),)


@problem(np.ones(5), 5.0)
def linear_full_rank(x):
    return (jnp.pad(x, (0, 5)) - x.sum() / 5 - 1,)


@problem(np.ones(5), 90 / 42)
def linear_rank_1(x):
    return (upto(10) * (upto(5) @ x) - 1,)


@problem(np.ones(5), 124 / 34)
def linear_rank_1_with_zeros(x):
    return (np.r_[0, upto(8), 0] * (upto(5)[1:-1] @ x[1:-1]) - 1,)


@problem(upto(8) / 9, 3.51687e-3)
def chebyquad(x):
    terms = [jnp.ones_like(x), 2 * x - 1]
    for _ in range(7):
        terms.append(2 * terms[1] * terms[-1] - terms[-2])
    integrals = [0 if i % 2 else -1 / (i**2 - 1) for i in range(1, 9)]
    return (jnp.stack(terms[1:]).mean(1) - np.array(integrals),)
