"""The time and memory of W_2 and W_inf between 20,000 points a side."""

import math
from collections.abc import Iterator

from benchmarks.harness import Figure
from benchmarks.transport_runs import alone, uniform_points


def run() -> Iterator[Figure]:
    for p in (2, math.inf):
        title = f"W_{p} with 20,000 points a side"
        seconds, peak = alone(title, uniform_points, p)
        yield Figure(f"{title}: seconds", seconds, at_most=180)
        yield Figure(f"{title}: GB", peak, at_most=3)
