"""Times contenders in turn in one process, after checking that they agree.

A benchmark is a file bench_<name>.py whose `run()` yields `Figure`s.
"""

import dataclasses
import math
import os
import pathlib
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import jax

# Thread pools spin for a moment after their work, and would slow the next contender.
_PAUSE = 0.02


@dataclasses.dataclass(frozen=True)
class Figure:
    """A measured number, and the range that it must lie in.

    `known_miss` gives the cause of a miss that is expected, and so fails no run.
    """

    label: str
    value: float
    at_least: float = -math.inf
    at_most: float = math.inf
    known_miss: str = ""

    @property
    def met(self) -> bool:
        return self.at_least <= self.value <= self.at_most

    def __str__(self) -> str:
        bounds = {"at least": self.at_least, "at most": self.at_most}
        target = [f"{word} {x:g}" for word, x in bounds.items() if math.isfinite(x)]
        missed = (
            f"MISSED, as expected: {self.known_miss}" if self.known_miss else "MISSED"
        )
        verdict = f" ({', '.join(target)}: {'met' if self.met else missed})"
        return f"{self.label}: {self.value:.3g}{verdict if target else ''}"


def data_file(name: str) -> pathlib.Path | None:
    """Returns a file of the public data sets, or None if their folder is not given."""
    folder = os.environ.get("JAXOPT_SUITE_DATA")
    if not folder:
        print(f"\nSkipped: {name} needs JAXOPT_SUITE_DATA.")
        return None
    return pathlib.Path(folder, name).resolve(strict=True)


def timed(fn: Callable[[], Any]) -> tuple[float, Any]:
    """Returns the wall time of one call, and its result."""
    start = time.perf_counter()
    result = jax.block_until_ready(fn())
    return time.perf_counter() - start, result


def _cpu_seconds_of_others() -> float:
    try:
        user, nice, system = pathlib.Path("/proc/stat").read_text().split()[1:4]
    except OSError:
        return 0.0
    ticks = int(user) + int(nice) + int(system)
    return ticks / os.sysconf("SC_CLK_TCK") - time.process_time()


def compare(
    title: str,
    contenders: Mapping[str, Callable[[], Any]],
    *,
    check_fn: Callable[[dict[str, Any]], object],
    rounds: int = 15,
) -> dict[str, float]:
    """Prints a table, and returns each contender's median wall time in seconds.

    Args:
        title: The table's heading.
        contenders: Calls by name, ours first. Their inputs should be on the device.
        check_fn: Gets the first results by name, and raises unless all are accurate.
        rounds: How often each is timed.
    """
    first = {name: timed(fn) for name, fn in contenders.items()}
    check_fn({name: result for name, (_, result) in first.items()})
    times = {name: [] for name in contenders}
    start, others = time.perf_counter(), _cpu_seconds_of_others()
    for _ in range(rounds):
        for name, fn in contenders.items():
            time.sleep(_PAUSE)
            times[name].append(timed(fn)[0])
    load = (_cpu_seconds_of_others() - others) / (time.perf_counter() - start)

    medians = {name: statistics.median(found) for name, found in times.items()}
    ours = next(iter(medians.values()))
    print(f"\n{title}\n  {'':32}{'median':>12}{'best':>12}{'ratio':>9}{'compile':>10}")
    for name, median in medians.items():
        compiling = max(first[name][0] - median, 0)
        print(
            f"  {name:32}{1e3 * median:9.3f} ms{1e3 * min(times[name]):9.3f} ms"
            f"{median / ours:9.2f}{compiling:8.2f} s",
            flush=True,
        )
    if load > 0.2:
        print(f"  Not idle: other programs kept {load:.1f} cores busy. Time it again.")
    return medians
