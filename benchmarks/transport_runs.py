"""Large transport problems, each in a process of its own for its peak memory."""

import concurrent.futures
import multiprocessing
import pathlib
import re
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from benchmarks.harness import timed
from examples.transport._densities import shapes
from jaxopt_suite import Solution, transport


def four_shapes() -> Solution:
    return transport.sobolev_barycenter(shapes(1024), [4, 3, 2, 3])


def two_balls() -> Solution:
    cells = (np.indices((64, 64, 64)) + 0.5) / 64
    balls = [
        np.linalg.norm(cells - c, axis=0) < r for c, r in ((0.35, 0.2), (0.6, 0.3))
    ]
    return transport.sobolev_barycenter(balls)


def uniform_points(p: float) -> Solution:
    x, y = np.random.default_rng(0).random((2, 20_000, 2))
    return transport.wp_transport(x, y, p=p, key=jax.random.key(0))


def _measure(fn: Callable[..., Solution], *args: Any) -> tuple[float, float, str]:
    seconds, found = timed(lambda: fn(*args))
    # Unlike ru_maxrss, this does not start at the parent's peak.
    peak = re.findall(r"VmHWM:\s*(\d+)", pathlib.Path("/proc/self/status").read_text())
    return seconds, int(peak[0]) * 1024 / 1e9, repr(found.check())


def alone(title: str, fn: Callable[..., Solution], *args: Any) -> tuple[float, float]:
    """Returns the seconds, with compilation, and the process's peak memory in GB."""
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, context) as pool:
        seconds, peak, found = pool.submit(_measure, fn, *args).result()
    print(f"\n{title}: {seconds:.1f} s, {peak:.2f} GB\n  {found}", flush=True)
    return seconds, peak
