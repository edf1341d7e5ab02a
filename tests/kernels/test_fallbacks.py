"""Each instruction set's kernels give the bits of their JAX fallbacks."""

import os
from unittest import mock

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.cuda_cases import INVENTORY, assert_same, sprinkled, time_windows
from jaxopt_suite import dp
from jaxopt_suite._kernels._loader import available_simd

examples = settings(max_examples=60, deadline=None, derandomize=True, database=None)
seeds = st.integers(0, 2**32 - 1)
ODD = [0.0, np.inf, np.nan, -1.0, -np.inf]


def assert_all_equal(fn, *args, **options):
    with jax.enable_x64(any(getattr(x, "dtype", None) == np.float64 for x in args)):
        expected = jax.tree.leaves(fn(*args, **options, backend="jax"))
        assert available_simd()
        for level in available_simd():
            with mock.patch.dict(os.environ, JAXOPT_SUITE_SIMD=level):
                found = jax.tree.leaves(fn(*args, **options, backend="native"))
            for ours, fallback in zip(found, expected, strict=True):
                np.testing.assert_array_equal(ours, fallback, level, strict=True)


# The sizes straddle the vector widths, the tiles, and the chunks of both sides.
@pytest.mark.parametrize(
    ("n", "scenarios", "dtype", "fleet", "timed", "routes"),
    [
        (1, 1, "f4", None, False, True),
        (3, 17, "f8", 2, True, True),
        (45, 67, "f4", None, False, False),
        (45, 130, "i4", None, False, True),
        (46, 33, "f8", None, False, True),
        (47, 65, "f4", 4, False, True),
        (30, 70, "f4", None, True, True),
        (19, 35, "f4", None, "windows", True),
        (21, 31, "f8", 6, False, False),
        (14, 4101, "f4", None, False, True),
    ],
)
@examples
@given(
    seed=seeds,
    capacity=st.sampled_from([0, 9, 20, 60, 100, 150, 400, np.inf]),
    penalty=st.sampled_from([np.inf, np.inf, 0, 0.5, 3, 64]),
    odd_demands=st.sampled_from([0, 0, 0.01]),
    barred=st.sampled_from([0, 0, 0.1]),
)
def test_split(
    n,
    scenarios,
    dtype,
    fleet,
    timed,
    routes,
    seed,
    capacity,
    penalty,
    odd_demands,
    barred,
):
    rng = np.random.default_rng(seed)
    demands = rng.integers(0, 10, (scenarios, n + 1)).astype(dtype)
    demands = sprinkled(rng, demands, [-1, 500] if dtype == "i4" else ODD, odd_demands)
    points = rng.integers(0, 20, (n + 1, 2))
    distances = abs(points[:, None] - points).sum(-1) + rng.integers(
        0, 3, (n + 1, n + 1)
    )
    distances = sprinkled(rng, distances.astype(f"f{dtype[1]}"), [np.inf, 99], barred)
    options = (
        {"max_duration": rng.uniform(40, 200), "service_time": 2.0} if timed else {}
    )
    if timed == "windows":
        options |= {"time_windows": time_windows(rng, n + 1), "fixed_cost": 8.0}
    assert_all_equal(
        dp.split,
        rng.permutation(n) + 1,
        demands,
        distances,
        float(capacity),
        penalty=float(penalty),
        max_vehicles=fleet,
        return_routes=routes,
        **options,
    )


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@examples
@given(
    seed=seeds, scale=st.sampled_from([1e-20, 1e-3, 1, 1e20]), room=st.floats(0.5, 30)
)
def test_hard_split_of_real_numbers(dtype, seed, scale, room):
    rng = np.random.default_rng(seed)
    demands = (scale * rng.random((67, 46))).astype(dtype)
    distances = rng.random((46, 46)).astype(dtype)
    tour = rng.permutation(45) + 1
    with jax.enable_x64(dtype == "f8"):
        costs = [
            dp.split(tour, demands, distances, room * scale, backend=backend).cost
            for backend in ("native", "jax")
        ]
    np.testing.assert_allclose(*costs, 20 * np.finfo(dtype).eps)


@pytest.mark.parametrize(
    ("rows", "depth", "columns", "dtype", "argmin"),
    [
        (1, 1, 1, "f4", True),
        (2, 9, 35, "f8", True),
        (2, 9, 35, "f4", False),
        (19, 5, 33, "f4", True),
        (11, 17, 7, "f8", False),
        (301, 70, 130, "f4", False),
        (301, 70, 130, "f8", True),
    ],
)
@settings(examples, max_examples=15)
@given(seed=seeds, share=st.sampled_from([0, 0.002, 0.3]), digits=st.integers(0, 9))
def test_minplus(rows, depth, columns, dtype, argmin, seed, share, digits):
    rng = np.random.default_rng(seed)
    x, a = (
        sprinkled(rng, rng.normal(size=shape).round(digits).astype(dtype), ODD, share)
        for shape in ((rows, depth), (depth, columns))
    )
    assert_all_equal(dp.minplus_matmul, x, a, return_argmin=argmin)


@pytest.mark.parametrize("case", INVENTORY, ids=lambda case: case.name)
def test_inventory(case, monkeypatch):
    expected = case.run("jax")
    for level in available_simd():
        monkeypatch.setenv("JAXOPT_SUITE_SIMD", level)
        assert_same(case.run("native"), expected)
