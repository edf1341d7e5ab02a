"""The memory of barycenters on a million cells, and in three dimensions."""

from collections.abc import Iterator

from benchmarks.harness import Figure
from benchmarks.transport_runs import alone, four_shapes, two_balls


def run() -> Iterator[Figure]:
    for size, fn in (("1024 x 1024", four_shapes), ("64 x 64 x 64", two_balls)):
        title = f"a barycenter at {size}"
        yield Figure(f"{title}: GB", alone(title, fn)[1], at_most=2)
