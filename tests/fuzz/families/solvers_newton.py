"""Smooth losses in odd units, judged by their derivatives in NumPy on the rounded data.

Each is a weighted sum of `loss(A @ u, y)` with a ridge, for `u = x / units - origin`.
Beside it stands an independent line fit.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import expit

from jaxopt_suite import solvers
from tests.fuzz.families._fits import family_of_fits

LINE = np.vander(np.arange(4.0), 2)


class Loss(NamedTuple):
    value: Callable
    slope: Callable
    curvature: Callable
    cross: Callable  # the slope's derivative in y
    sample: Callable


def _of_residual(value, slope, curvature):
    return Loss(
        lambda z, y: value(z - y),
        lambda z, y: slope(z - y),
        lambda z, y: curvature(z - y),
        lambda z, y: -curvature(z - y),
        lambda rng, z: z + rng.choice([0, 0.01, 0.5]) * rng.normal(size=len(z)),
    )


SQUARES = _of_residual(lambda r: r**2 / 2, lambda r: r, np.ones_like)
ROBUST = _of_residual(
    lambda r: jnp.sqrt(1 + r**2),
    lambda r: r / np.sqrt(1 + r**2),
    lambda r: (1 + r**2) ** -1.5,
)
CAUCHY = _of_residual(  # not convex
    lambda r: jnp.log1p(r**2) / 2,
    lambda r: r / (1 + r**2),
    lambda r: (1 - r**2) / (1 + r**2) ** 2,
)
LOGISTIC = Loss(
    lambda z, y: jax.nn.softplus(z) - y * z,
    lambda z, y: expit(z) - y,
    lambda z, y: expit(z) * expit(-z),
    lambda z, y: -np.ones_like(z),
    lambda rng, z: 1.0 * (rng.uniform(size=len(z)) < expit(z)),
)
POISSON = Loss(
    lambda z, y: jnp.exp(z) - y * z,
    lambda z, y: np.exp(z) - y,
    lambda z, y: np.exp(z),
    lambda z, y: -np.ones_like(z),
    lambda rng, z: 1.0 * rng.poisson(np.exp(z)),
)


def family(
    label, loss, floor, *, shape=(24, 4), years=False, contract=False, **settings
):
    m, n = shape

    def draw(rng, units, dtype):
        matrix = rng.normal(size=shape) + rng.uniform(0, 2) * rng.normal(size=(m, 1))
        matrix[:, 0] = 1
        y = loss.sample(rng, matrix @ rng.normal(size=n) / n**0.5)
        start = rng.choice([0, 1, 3]) * rng.normal(size=n) / n**0.5
        ridge = np.full(n, 0.1 * (loss in (LOGISTIC, POISSON)))
        if years:
            matrix[:, 1] = 2010 + 10 ** rng.uniform(-0.3, 1) * matrix[:, 1]
            start, ridge[0] = np.zeros(n), 0
        # The block's unknowns are large, or its weight is.
        size, weight = rng.permutation([units.block(), 1])
        scales, origin = units.unknowns(n + 2), units.origin(n + 2)
        return {
            "matrix": matrix,
            "y": np.r_[y, size * (LINE.sum(1) + rng.normal(size=4))],
            "dy": rng.normal(size=m + 4),
            "ridge": ridge,
            # Rows of a loss have no units of their own, so one factor scales them all.
            "weights": units.rows() * np.array([1, weight]),
            "units": scales,
            "origin": origin,
            "x0": scales * (np.r_[start, 0, 0] + origin),
        }, None

    def fit(data, y):
        def f(x):
            u = x / data["units"] - data["origin"]
            own = loss.value(data["matrix"] @ u[:n], y[:m]).sum()
            own += data["ridge"] @ u[:n] ** 2 / 2
            line = SQUARES.value(LINE.astype(x.dtype) @ u[n:], y[m:]).sum()
            return data["weights"][0] * own + data["weights"][1] * line

        return solvers.regularized_newton(f, data["x0"], **settings)

    def judge(data, x, dx):
        eps = np.finfo(x.dtype).eps
        whole, moved = x / data["units"] - data["origin"], dx / data["units"]
        for part, matrix, ridge, rows, own in (
            (loss, data["matrix"], data["ridge"], np.s_[:m], np.s_[:n]),
            (SQUARES, LINE, np.zeros(2), np.s_[m:], np.s_[n:]),
        ):
            u, y = whole[own], data["y"][rows]
            z, sizes = matrix @ u, abs(u) + abs(data["origin"][own])
            slopes, curvatures = part.slope(z, y), part.curvature(z, y)
            # In this basis the Hessian is well conditioned, and its eigenvalues are 1.
            stacked = np.r_[
                abs(curvatures)[:, None] ** 0.5 * matrix, np.diag(ridge**0.5)
            ]
            basis = np.linalg.inv(np.linalg.qr(stacked, mode="r"))
            images = matrix @ basis
            hessian = images.T * curvatures @ images + basis.T * ridge @ basis
            assert np.linalg.eigvalsh(hessian)[0] > 0, "a saddle"
            step = np.linalg.solve(hessian, slopes @ images + ridge * u @ basis)
            terms = abs(slopes) + abs(y)
            blur = eps * (abs(matrix) @ sizes)
            noise = (abs(curvatures) * blur + eps * terms) @ abs(images)
            noise += eps * (abs(slopes) @ abs(matrix) + ridge * sizes) @ abs(basis)
            condition = np.linalg.cond(hessian)
            error, most = np.linalg.norm(step), 16 * condition * np.linalg.norm(noise)
            assert error <= most, f"a restart moves {error:.3g} > {most:.3g}"
            if np.isnan(moved[own]).any():
                return False
            change = part.cross(z, y) * data["dy"][rows]
            expected = -np.linalg.solve(hessian, change @ images)
            error = np.linalg.norm(np.linalg.solve(basis, moved[own]) - expected)
            share = eps**0.5 + eps * (abs(stacked) @ abs(basis)).max()
            share += 0 if part is SQUARES else blur.max()
            most = 16 * condition * share * np.linalg.norm(abs(change) @ abs(images))
            assert error <= most, f"the derivative is off by {error:.3g} > {most:.3g}"
        return True

    name, batched = f"solvers.regularized_newton:{label}", loss is POISSON
    return family_of_fits(
        name, draw, fit, judge, floor, contract=contract, batched=batched
    )


FAMILIES = [
    family("logistic", LOGISTIC, (0.95, 0.99), contract=True),
    family("squares with years", SQUARES, (0.9, 0.99), years=True),
    family("logistic with years", LOGISTIC, (0.9, 0.99), years=True),
    family("poisson", POISSON, (0.95, 0.99)),
    family("robust", ROBUST, (0.95, 0.99)),
    family("cauchy", CAUCHY, (0.95, 0.99)),
    family("matrix-free", LOGISTIC, (0.7, 0.9), shape=(160, 70), method="cg"),
    family(
        "years, matrix-free",
        SQUARES,
        (0.05, 0.9),
        shape=(160, 70),
        years=True,
        method="cg",
    ),
]
