"""Compares the CUDA kernels with their JAX fallbacks on a GPU, and times both.

`make test-gpu` runs it. It needs the package's run-time dependencies alone.
"""

import argparse
import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

import jaxopt_suite
from benchmarks import cuda_cases
from benchmarks.harness import compare
from jaxopt_suite import _kernels, dp
from tests.kernels.replay import replaying_cuda


def _workloads(scenarios: int) -> Iterator[tuple[str, Callable[..., Any], tuple]]:
    rng = np.random.default_rng(0)

    def draw(high: int, *shape: int) -> jax.Array:
        return jax.device_put(rng.integers(1, high, shape, np.int16).astype(np.float32))

    split = functools.partial(dp.split, rng.permutation(100) + 1, capacity=200)
    yield (
        f"split, {scenarios} x 100",
        split,
        (draw(99, scenarios, 101), draw(999, 101, 101)),
    )
    for x, a in [
        ((scenarios // 64, 256), (256, 256)),
        ((scenarios // 512, 256), (scenarios // 512, 256, 256)),
    ]:
        yield (
            f"minplus_matmul, {x} by {a}",
            dp.minplus_matmul,
            (draw(999, *x), draw(999, *a)),
        )
    reinsert = functools.partial(
        dp.inventory_reinsertion,
        max_level=195,
        initial_level=130,
        holding_cost=0.25,
        stockout_cost=25,
        penalty=2,
        return_plan=False,
    )
    arrays = draw(99, scenarios, 6), draw(300, 6, 3), draw(200, 6, 3)
    yield f"inventory_reinsertion, {scenarios} x 6 x 3", reinsert, arrays


def _agree(results: dict[str, Any]) -> None:
    cuda_cases.assert_same(*(jax.tree.leaves(x) for x in results.values()))


def check(cases: list[cuda_cases.Case]) -> int:
    """Prints a line for each case, and returns how many failed."""
    failures = 0
    for case in cases:
        try:
            cuda_cases.assert_same(case.run("cuda"), case.run("jax"))
        except (AssertionError, jax.errors.JaxRuntimeError) as error:
            failures += 1
            print(f"FAILED {case.name}: {error}", flush=True)
        else:
            print(f"ok     {case.name}", flush=True)
    return failures


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--replay",
        action="store_true",
        help="try this script on a CPU, at a small size",
    )
    replay = parser.parse_args().replay
    jaxopt_suite.show_config()
    with replaying_cuda() if replay else contextlib.nullcontext():
        try:
            _kernels.choose_with_cuda("cuda", "split")
        except RuntimeError as error:
            sys.exit(f"Nothing was tested. {error}")
        if failures := check(cuda_cases.CASES):
            sys.exit(f"{failures} of {len(cuda_cases.CASES)} cases failed.")
        for title, fn, args in _workloads(2**10 if replay else 2**20):
            contenders = {
                x: functools.partial(jax.jit(functools.partial(fn, backend=x)), *args)
                for x in ("cuda", "jax")
            }
            compare(title, contenders, check_fn=_agree, rounds=1 if replay else 15)
    where = "in a replay on the CPU" if replay else f"on {jax.devices()[0].device_kind}"
    print(f"\nThe CUDA kernels equal their fallbacks {where}.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
