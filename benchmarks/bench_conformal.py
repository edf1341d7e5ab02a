"""1000 conformal trials under vmap: their coverage, and their rank beside MAPIE's."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from mapie.regression import SplitConformalRegressor
from sklearn.linear_model import LinearRegression

from benchmarks.harness import Figure, compare
from examples.conformal import efficiency
from jaxopt_suite import conformal


def run() -> Iterator[Figure]:
    keys = jax.random.split(jax.random.key(0), 1000)
    coverage = np.asarray(efficiency.trials(500, 100, 0.1, keys)[1], float)
    theory, error = 91 / 101, coverage.std(ddof=1) / 1000**0.5
    print(f"\nCoverage {coverage.mean():.4f} +- {error:.4f}; in theory {theory:.4f}")
    distance = abs(coverage.mean() - theory) / error
    yield Figure(
        "conformal: standard errors from the theory's coverage", distance, at_most=1
    )

    X, noise = np.random.default_rng(0).normal(size=(2, 1000, 100, 1))
    y, line = (X + noise)[..., 0], LinearRegression().fit([[0], [1]], [0, 1])
    ours = jax.jit(
        jax.vmap(lambda X, y: conformal.calibrate(jnp.sum, X, y, alpha=0.1).margin)
    )
    data, differing = jax.device_put((X, y)), []

    def mapie(X: np.ndarray, y: np.ndarray) -> float:
        peer = SplitConformalRegressor(line, 0.9, prefit=True).conformalize(X, y)
        return peer.predict_interval(np.zeros((1, 1)))[1][0, 1, 0]

    def check(results: dict[str, Any]) -> None:
        scores = abs(noise[..., 0])
        ranks = [abs(scores - np.array(x)[:, None]).argmin(1) for x in results.values()]
        differing.append(np.sum(ranks[0] != ranks[1]))

    contenders = {
        "calibrate": lambda: ours(*data),
        "MAPIE": lambda: list(map(mapie, X, y)),
    }
    times = compare("1000 calibrations", contenders, check_fn=check, rounds=3)
    yield Figure("conformal: trials whose rank is not MAPIE's", differing[0], at_most=0)
    yield Figure(
        "conformal: MAPIE's time over ours", times["MAPIE"] / times["calibrate"]
    )
