"""Fits in odd units, judged by Newton's method in NumPy on the rounded data.

Beside each model stands an independent line fit. The solver sees x, and the model
`u = x / units - origin`.
"""

import jax
import numpy as np
import scipy.linalg

from jaxopt_suite import solvers
from tests.fuzz.families._fits import family_of_fits

TIMES = np.linspace(0, 3, 4)


def decay(xp, u, t):
    return u[0] * xp.exp(-u[1] * t) + u[2]


def draw_decay(rng):
    truth = rng.uniform([1, 0.5, -1], [5, 2, 1])
    return np.linspace(0, 4, 16), truth, truth * 3 ** rng.uniform(-1, 1, 3), 0.05


def peak(xp, u, t):
    return u[0] * xp.exp(-(((t - u[1]) / u[2]) ** 2))


def draw_peak(rng):
    truth = rng.uniform([1, -0.5, 0.4], [3, 0.5, 1])
    start = np.array([10 ** rng.uniform(-6, 6), rng.uniform(-1, 1), 1])
    return np.linspace(-2, 2, 24), truth, start, 0.1


def kelvins(xp, u, t):
    return 293 + u[0] * t / (u[1] + t)


def draw_kelvins(rng):
    return np.linspace(0.2, 6, 12), rng.uniform([2, 0.5], [5, 2]), np.ones(2), 0.05


def equations(xp, u, matrix):
    return matrix @ u + u**3


def draw_equations(rng):
    matrix = rng.normal(size=(5, 5))
    matrix = matrix - matrix.T + np.eye(5)
    return matrix, rng.normal(size=5), 10 * rng.normal(size=5), 0


def linear(xp, u, matrix):
    return matrix @ u


def draw_trend(rng):
    """A polynomial in raw years or the like, beside other features."""
    centre, width = [(2005, 15), (2021, 1), (300, 20), (1e5, 1e3)][rng.integers(4)]
    t, degree = rng.uniform(-1, 1, 24), rng.integers(1, 4)
    matrix, truth = rng.normal(size=(24, 4)), rng.normal(size=4)
    matrix[:, : degree + 1] = np.vander(centre + width * t, degree + 1)
    raw = np.poly1d(truth[: degree + 1])(np.poly1d([1 / width, -centre / width]))
    truth[: degree + 1] = raw.coeffs
    return matrix, truth, np.zeros(4), 0.3


def redundant(xp, u, t):
    return u[0] * xp.exp(u[1] - u[2] * t) + u[3] + u[4]


def draw_redundant(rng):
    truth = rng.uniform([1, 0, 0.5, 0, 0], [5, 1, 2, 1, 1])
    return np.linspace(0, 4, 16), truth, np.ones(5), 0.05


def draw_many(rng):
    matrix = rng.normal(size=(160, 70)) + rng.uniform(0, 3) * rng.normal(size=(160, 1))
    return matrix, rng.normal(size=70), np.zeros(70), 0.3


def family(model, draw_model, floor, contract=False, **settings):
    isolated = model is not redundant

    def outputs(xp, u, data):
        line = u[-2] + u[-1] * TIMES.astype(data["y"].dtype)
        return data["weights"] * xp.concatenate([model(xp, u[:-2], data["t"]), line])

    def draw(rng, units, dtype):
        t, truth, start, noise = draw_model(rng)
        y = model(np, truth, t)
        y = y + noise * rng.choice([0, 0.01, 1]) * rng.normal(size=len(y))
        # The block's unknowns are large, or its weights are.
        block = units.block()
        size, weight = rng.permutation([block, 1])
        y = np.r_[y, size * (1 + TIMES + rng.normal(size=4))]
        weights = units.rows(len(y)) * np.r_[np.ones(len(y) - 4), np.full(4, weight)]
        start = np.r_[start, 0, 0]
        scales, origin = units.unknowns(len(start)), units.origin(len(start))
        return {
            "t": t,
            "y": weights * y,
            "dy": weights * rng.normal(size=len(y)),
            "weights": weights,
            "units": scales,
            "origin": origin,
            "x0": scales * (start + origin),
        }, None

    def fit(data, y):
        def residuals(x):
            return outputs(jax.numpy, x / data["units"] - data["origin"], data) - y

        return solvers.least_squares_lm(residuals, data["x0"], **settings)

    def judge(data, x, dx):
        eps = np.finfo(x.dtype).eps
        u, du = x / data["units"] - data["origin"], dx / data["units"]

        def jacobian(u):
            moves = 1e-30j * np.eye(len(u))
            return np.stack([outputs(np, u + h, data).imag for h in moves], 1) * 1e30

        # Each block is judged alone: what would a restart, in float64, remove?
        full, r = jacobian(u), outputs(np, u, data) - data["y"]
        noise = eps * (abs(full) @ (abs(u) + abs(data["origin"])) + abs(data["y"]))
        right = True
        for rows, own in (np.s_[:-4], np.s_[:-2]), (np.s_[-4:], np.s_[-2:]):
            lengths = np.linalg.norm(full[rows, own], axis=0)
            assert lengths.all(), "SOLVED on a plateau"
            scaled, size = full[rows, own] / lengths, np.linalg.norm(r[rows])
            left, values, turn = np.linalg.svd(scaled, full_matrices=False)
            kept = len(values) if isolated else min(len(values), 3)
            left, values, turn = left[:, :kept], values[:kept], turn[:kept]
            basis = turn.T / values / lengths[:, None]
            moves = np.zeros((kept, len(u)))
            moves[:, own] = basis.T
            second = np.zeros((kept, kept))
            if model is not linear:
                steps = 1e-5 / (abs(moves) / (1e-3 + abs(u))).max(1)
                # The Hessian at the minimum, where r has nothing left in J's range.
                final = r[rows] - left @ (left.T @ r[rows])
                changes = [
                    final @ (jacobian(u + h * v) - jacobian(u - h * v))[rows] / (2 * h)
                    for h, v in zip(steps, moves, strict=True)
                ]
                second = np.stack(changes) @ moves.T
            hessian = np.eye(kept) + second
            slopes, condition = left.T @ r[rows], 1 / values[-1]
            allowed = (2 * eps**0.5 + 4 * eps * condition) * size
            allowed += 8 * np.linalg.norm(noise[rows])
            gain = abs(slopes @ np.linalg.solve(hessian, slopes)) ** 0.5
            assert gain <= allowed, f"a restart removes {gain:.3g} of {size:.3g}"
            assert np.linalg.eigvalsh(hessian)[0] > 0 or size <= allowed, "a saddle"
            if not isolated:
                continue
            if np.isnan(du[own]).any():
                right = False
                continue
            expected = np.linalg.solve(hessian, left.T @ data["dy"][rows])
            error = scipy.linalg.norm(values * (turn @ (lengths * du[own])) - expected)
            # The residuals' rounding reaches the Hessian through their curvature.
            bend = (
                np.linalg.norm(second) / max(size, 1e-300) * np.linalg.norm(noise[rows])
            )
            share = 16 * (eps**0.5 + eps * condition + bend) * np.linalg.cond(hessian)
            share += 16 * (eps * abs(data["origin"][own]) / (1e-3 + abs(u[own]))).max()
            most = share * np.linalg.norm(data["dy"][rows])
            assert error <= most, f"the derivative is off by {error:.3g} > {most:.3g}"
        return right

    name, batched = (
        f"solvers.least_squares_lm:{draw_model.__name__[5:]}",
        model is kelvins,
    )
    return family_of_fits(
        name, draw, fit, judge, floor, contract=contract, batched=batched
    )


FAMILIES = [
    family(decay, draw_decay, (0.95, 0.99), contract=True),
    family(peak, draw_peak, (0.8, 0.95)),
    family(kelvins, draw_kelvins, (0.85, 0.95)),
    family(equations, draw_equations, (0.8, 0.95)),
    family(linear, draw_trend, (0.35, 0.95)),
    family(redundant, draw_redundant, (0.9, 0.98)),
    family(linear, draw_many, (0.6, 0.7), method="cg"),
]
