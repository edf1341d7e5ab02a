"""K-means' relaxation by cubic Newton and by the first-order method, in float64."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from sklearn import cluster

from benchmarks.harness import Figure, compare
from examples.manifolds import _mixtures
from jaxopt_suite import manifolds


def _beside_the_baseline() -> Iterator[Figure]:
    points, keys = _mixtures.mixture(100)[0], jax.random.split(jax.random.key(0), 10)
    newton = functools.partial(manifolds.manifold_kmeans, jnp.asarray(points), 4)
    first_order = functools.partial(
        _mixtures.nonnegative_low_rank, jnp.asarray(points), 4
    )

    def check(results: dict[str, Any]) -> None:
        ours, (u, _), lloyd = results.values()
        inertias = ours.check().rounded_inertia, _mixtures.relaxed_inertia(points, u)
        np.testing.assert_allclose(inertias, lloyd.inertia_, 1e-3)

    contenders = {
        "manifold_kmeans": lambda: newton(key=keys[0]),
        "nonnegative low-rank, tuned": lambda: first_order(keys[0]),
        "scikit-learn, 10 starts": lambda: cluster.KMeans(4, n_init=10).fit(points),  # pyright: ignore[reportArgumentType]
    }
    ours, theirs, _ = compare("100 points", contenders, check_fn=check).values()
    steps = [int(newton(key=key).check().steps) for key in keys]
    others = [int(first_order(key)[1]) for key in keys]
    print("Newton steps", sorted(steps), "\nfirst-order steps", sorted(others))
    yield Figure("manifold_kmeans: most steps of 10 starts", max(steps), at_most=300)
    yield Figure(
        "manifold_kmeans: the first-order method's time over it", theirs / ours
    )


def _scaling() -> Figure:
    def steps(n: int) -> Any:
        points, key = jnp.asarray(_mixtures.mixture(n)[0]), jax.random.key(0)
        return lambda: manifolds.manifold_kmeans(points, 4, key=key, max_steps=30)

    def check(results: dict[str, Any]) -> None:
        assert all(found.steps == 30 for found in results.values())

    contenders = {f"{n} points": steps(n) for n in (1000, 4000)}
    small, large = compare("30 steps", contenders, check_fn=check, rounds=5).values()
    return Figure(
        "manifold_kmeans: a step at 4n over one at n", large / small, at_most=6
    )


def run() -> Iterator[Figure]:
    with jax.enable_x64(True):
        figures = [*_beside_the_baseline(), _scaling()]
    yield from figures
