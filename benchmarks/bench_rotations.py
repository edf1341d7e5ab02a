"""Batches of Wahba's problem, beside SciPy in a loop and the time to read them."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from scipy.spatial.transform import Rotation

from benchmarks.harness import Figure, compare
from jaxopt_suite import rotations


def _beside_reading() -> Figure:
    a, b = jax.random.normal(jax.random.key(0), (2, 100_000, 20, 3))

    def check(results: dict[str, Any]) -> None:
        exact = Rotation.align_vectors(np.array(b[-1]), np.array(a[-1]))[0].as_matrix()
        np.testing.assert_allclose(results["wahba"].matrix[-1], exact, atol=1e-4)

    calls = {
        "wahba": functools.partial(rotations.wahba, a, b),
        "two sums": functools.partial(jax.jit(lambda a, b: a.sum() + b.sum()), a, b),
    }
    ours, floor = compare(
        "100,000 sets of 20", calls, check_fn=check, rounds=5
    ).values()
    cause = "its guards against uneven lengths and weights take dozens of passes"
    label = "wahba: times the time to read its input"
    return Figure(label, ours / floor, at_most=5, known_miss=cause)


def run() -> Iterator[Figure]:
    yield _beside_reading()
    rng = np.random.default_rng(0)
    a, weights = rng.normal(size=(10_000, 10, 3)), rng.uniform(size=(10_000, 10))
    a /= np.linalg.norm(a, axis=2, keepdims=True)
    b = a @ Rotation.random(len(a), rng).as_matrix().mT + rng.normal(0, 0.1, a.shape)
    errors = {}

    def ours(dtype: str, **settings: Any) -> Any:
        solve = jax.jit(jax.vmap(functools.partial(rotations.wahba, **settings)))
        data = jax.device_put([x.astype(dtype) for x in (a, b, weights)])
        return lambda: solve(*data)

    def check(results: dict[str, Any]) -> None:
        exact = np.array([x[0].as_matrix() for x in results.pop("SciPy")])
        errors.update({k: abs(x.matrix - exact).max() for k, x in results.items()})
        print({name: f"{error:.0e}" for name, error in errors.items()}, "from SciPy")
        assert max(errors.values()) < 1e-2

    with jax.enable_x64(True):
        contenders = {
            "float64": ours("float64"),
            "float32": ours("float32"),
            "float64, adjugate": ours("float64", solver="adjugate"),
            "SciPy": lambda: list(map(Rotation.align_vectors, b, a, weights)),
        }
        times = compare("Wahba's problem", contenders, check_fn=check, rounds=5)
    yield Figure("wahba: SciPy's time over ours", times["SciPy"] / times["float64"], 50)
    yield Figure(
        "wahba: difference from SciPy", float(errors["float64"]), at_most=1e-10
    )
