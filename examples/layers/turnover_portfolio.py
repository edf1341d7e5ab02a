"""Trains a return forecast through a CVXPY portfolio with turnover costs.

Each month a factor-model portfolio trades from last month's weights. The market is
simulated. Least squares forecasts only the next month. Training through the layer also
learns that a lasting signal is worth more, as one fee buys many months of it.
"""

import pathlib
import sys
from typing import Any

import cvxpy as cp
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
from jax import Array, lax
from tqdm import trange

from jaxopt_suite import layers

sys.path.append(str(pathlib.Path(__file__).parents[1]))
from _common import command_line, save_figure

ASSETS, FACTORS, SIGNALS, MONTHS = 50, 5, 4, 12
AVERSION, FEE, CAP = 5.0, 0.01, 0.1
_rng = np.random.default_rng(0)
LOADINGS = _rng.normal(0.005, 0.012, (FACTORS, ASSETS))
OWN_RISK = _rng.uniform(0.03, 0.07, ASSETS)
# The first signal lasts, and the others fade within a month or two.
PERSISTENCE, PREMIUM = np.array([0.95, 0.5, 0, 0]), np.array([4, 4, 8, 0]) / 1000


def portfolio() -> tuple[cp.Problem, list[Any], list[Any]]:
    """Returns the problem, its parameters and its variables."""
    w, forecast, before = (
        cp.Variable(ASSETS),
        cp.Parameter(ASSETS),
        cp.Parameter(ASSETS),
    )
    risk = cp.sum_squares(LOADINGS @ w) + cp.sum_squares(cp.multiply(OWN_RISK, w))
    gain = forecast @ w - AVERSION * risk - FEE * cp.norm1(w - before)
    problem = cp.Problem(cp.Maximize(gain), [cp.sum(w) == 1, w >= 0, w <= CAP])
    return problem, [forecast, before], [w]


def market(rng: np.random.Generator, years: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns each year's signals and returns, month by month."""
    signals = rng.standard_normal((years, MONTHS, ASSETS, SIGNALS))
    for month in range(1, MONTHS):
        signals[:, month] *= np.sqrt(1 - PERSISTENCE**2)
        signals[:, month] += PERSISTENCE * signals[:, month - 1]
    noise = rng.standard_normal((years, MONTHS, FACTORS)) @ LOADINGS
    noise += OWN_RISK * rng.standard_normal((years, MONTHS, ASSETS))
    return signals, signals @ PREMIUM + noise


def experiment(steps: int, tests: int) -> dict[str, np.ndarray]:
    """Returns each forecast's expected yearly utility, net of fees, on fresh years."""
    layer, rng = layers.CvxpyLayer(*portfolio()), np.random.default_rng(1)

    def utility(slopes: Array, signals: Array, returns: Array) -> Array:
        def month(before: Array, now: tuple[Array, Array]) -> tuple[Array, Array]:
            (w,) = layer(now[0] @ slopes, before)
            risk = ((LOADINGS @ w) ** 2).sum() + ((OWN_RISK * w) ** 2).sum()
            return w, now[1] @ w - AVERSION * risk - FEE * abs(w - before).sum()

        even = jnp.full(ASSETS, 1 / ASSETS)
        return lax.scan(month, even, (signals, returns))[1].sum()

    utilities = jax.jit(jax.vmap(utility, (None, 0, 0)))
    gradient = jax.jit(jax.grad(lambda *args: -utilities(*args).mean()))
    signals, returns = market(rng, 400)
    fitted = np.linalg.lstsq(signals.reshape(-1, SIGNALS), returns.ravel())[0]
    slopes: Any = jnp.asarray(fitted)
    optimizer = optax.adam(optax.linear_schedule(5e-4, 0, steps))
    state = optimizer.init(slopes)
    for _ in trange(steps, desc="training"):
        batch = rng.integers(len(signals), size=16)
        updates, state = optimizer.update(
            gradient(slopes, signals[batch], returns[batch]), state
        )
        slopes = optax.apply_updates(slopes, updates)
    print(f"slopes by least squares: {fitted.round(4)}")
    print(f"slopes end to end: {np.round(slopes.tolist(), 4)}")
    signals, _ = market(rng, tests)
    fresh = signals, signals @ PREMIUM  # the noise has no mean, and would hide the gain
    found = {"least squares": jnp.asarray(fitted), "end to end": slopes}
    return {name: np.asarray(utilities(x, *fresh)) for name, x in found.items()}


def main() -> None:
    quick = command_line(__doc__).parse_args().quick
    jax.config.update("jax_enable_x64", True)
    found = experiment(*((3, 16) if quick else (60, 256)))
    for name, values in found.items():
        print(f"mean yearly utility, {name}: {values.mean():.2%}")
    gains = found["end to end"] - found["least squares"]
    print(f"gain: {gains.mean():.2%} +- {gains.std() / len(gains) ** 0.5:.2%}")
    figure, ax = plt.subplots(layout="constrained")
    ax.hist(100 * gains, 30)
    ax.set(xlabel="gain from training end to end, in % a year", ylabel="test years")
    save_figure("turnover_portfolio", figure)


if __name__ == "__main__":
    main()
