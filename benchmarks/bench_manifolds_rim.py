"""The projection onto the RIM manifold, beside POT's scaling onto the same sums.

They give different points: the nearest by the Euclidean norm, and by relative entropy.
Each is its manifold's retraction, so the figure is the cost of a step of descent.
"""

import functools
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np
import ot

from benchmarks.harness import Figure, compare
from jaxopt_suite import manifolds

C = 100


def _scores(n: int) -> np.ndarray:
    rng = np.random.default_rng(0)
    return (rng.normal(size=(n, C)) + rng.normal(size=C) / 2).astype(np.float32)


def _scaling() -> Figure:
    def steps(n: int) -> Any:
        z, bounds = jnp.asarray(_scores(n)), (0.9 * n / C, 1.1 * n / C)
        return lambda: manifolds.rim_projection(
            z, 1, *bounds, method="dual", rtol=0, max_steps=20
        )

    def check(results: dict[str, Any]) -> None:
        assert all(found.steps == 20 for found in results.values())

    contenders = {f"{n} x {C}": steps(n) for n in (10_000, 100_000)}
    small, large = compare("20 steps", contenders, check_fn=check, rounds=5).values()
    label = "rim_projection: a step's time for each row, 100,000 over 10,000 rows"
    return Figure(label, large / small / 10, 0.5, 1.5)


def _beside_pot(n: int, scale: float) -> Figure:
    z = scale * _scores(n)
    rows, columns = np.ones(n, np.float32), np.full(C, n / C, np.float32)

    def check(results: dict[str, Any]) -> None:
        ours, theirs = results.values()
        print(f"{ours.check().steps} steps")
        for x in ours.x, theirs:
            np.testing.assert_allclose(np.asarray(x, float).sum(0), columns, 1e-4)
            np.testing.assert_allclose(np.asarray(x, float).sum(1), rows, 1e-4)

    contenders = {
        "rim_projection": functools.partial(
            manifolds.rim_projection, jnp.asarray(z), 1, n / C, n / C
        ),
        "POT's sinkhorn": functools.partial(
            ot.sinkhorn, rows, columns, -z, 1.0, stopThr=1e-4 * n / C
        ),
    }
    title = f"{n} x {C}, scores of size {scale}"
    ours, theirs = compare(title, contenders, check_fn=check, rounds=5).values()
    bar = 2 if n == 100_000 and scale == 1 else -np.inf
    return Figure(f"rim_projection, {title}: POT's time over it", theirs / ours, bar)


def run() -> Iterator[Figure]:
    yield _scaling()
    for n in 10_000, 100_000:
        for scale in 0.01, 1:
            yield _beside_pot(n, scale)
