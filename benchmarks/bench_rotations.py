"""10,000 of Wahba's problems of 10 pairs, under vmap and by SciPy in a loop."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from scipy.spatial.transform import Rotation

from benchmarks.harness import Figure, compare
from jaxopt_suite import rotations


def run() -> Iterator[Figure]:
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
