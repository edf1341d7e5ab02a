"""A portfolio under a risk limit: a simplex, a box and a second-order cone.

The context is a forecast of the returns and a limit on the standard deviation. The
network's weights are always fully invested, within the caps and within the limit.
"""

import pathlib
import sys
from typing import Any

import _proxy
import equinox as eqx
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import scipy.optimize
from jax import Array

from jaxopt_suite import layers, sets

sys.path.append(str(pathlib.Path(__file__).parents[1]))
from _common import command_line, save_figure

ASSETS, CAP = 12, 0.3
_rng = np.random.default_rng(0)
# Three common factors and each asset's own noise: the risk of w is |RISK @ w|.
RISK = np.vstack(
    [_rng.normal(0.05, 0.08, (3, ASSETS)), np.diag(_rng.uniform(0.05, 0.3, ASSETS))]
)
EVEN_RISK = float(np.linalg.norm(RISK.mean(1)))


def draw(key: Array) -> Array:
    return jax.random.uniform(key, (ASSETS + 1,), minval=-1)


def decode(context: Any) -> tuple[Any, Any]:
    """Returns the forecast and the risk limit, which equal weights always meet."""
    return 0.06 + 0.05 * context[:-1], EVEN_RISK * (1.15 + 0.15 * context[-1])


def best_return(context: np.ndarray) -> float:
    forecast, limit = decode(context.astype(float))
    return -scipy.optimize.minimize(
        lambda w: -forecast @ w,
        np.full(ASSETS, 1 / ASSETS),
        method="SLSQP",
        bounds=[(0, CAP)] * ASSETS,
        constraints=[
            {"type": "eq", "fun": lambda w: w.sum() - 1},
            {"type": "ineq", "fun": lambda w: limit - np.linalg.norm(RISK @ w)},
        ],
        tol=1e-10,
    ).fun


def experiment(steps: int, tests: int) -> dict[str, np.ndarray]:
    """Returns the returns of each policy on fresh contexts, and the violations."""
    layer = layers.ProjectionLayer(
        {
            "invested": sets.Simplex(),
            "caps": sets.Box(upper=CAP),
            "risk": sets.SecondOrderCone(RISK),
        }
    )

    def weights(network: Any, context: Array) -> Array:
        return layer(network(context), {"risk": {"c": decode(context)[1]}})

    network = _proxy.train(
        eqx.nn.MLP(ASSETS + 1, ASSETS, 64, 2, key=jax.random.key(0)),
        lambda network, context: -decode(context)[0] @ weights(network, context),
        draw,
        num_steps=steps,
        learning_rate=2e-3,
    )
    contexts = jax.vmap(draw)(jax.random.split(jax.random.key(2), tests))
    w = eqx.filter_jit(jax.vmap(weights, (None, 0)))(network, contexts)
    forecasts, limits = jax.vmap(decode)(contexts)
    missed = abs(w.sum(1) - 1), -w.min(1), w.max(1) - CAP
    risks = jnp.linalg.norm(w @ RISK.T, axis=1)
    return {
        "network": np.asarray((forecasts * w).sum(1)),
        "equal weights": np.asarray(forecasts.mean(1)),
        "SLSQP": np.array([best_return(x) for x in np.asarray(contexts)]),
        "violation": np.max([*missed, risks - limits], 0),
    }


def main() -> None:
    quick = command_line(__doc__).parse_args().quick
    found = experiment(*((20, 8) if quick else (1000, 128)))
    print(f"largest violation by the network: {found.pop('violation').max():.1e}")
    figure, ax = plt.subplots(layout="constrained")
    for name, returns in found.items():
        print(f"mean return, {name}: {returns.mean():.3%}")
        ax.plot(found["SLSQP"], returns, "-" if name == "SLSQP" else ".", label=name)
    ax.set(xlabel="best return, by SLSQP", ylabel="return in a test context")
    ax.legend()
    save_figure("cone_portfolio", figure)


if __name__ == "__main__":
    main()
