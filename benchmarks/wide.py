"""Times every function in the contract's registry, each beside a floor.

`make bench-wide ONLY="solvers. wahba --calls vmap"` takes the names that contain one of
the words, and some of the calls. Most of its time goes to compilation.

The floor is the longest of three times: to dispatch a program, to move the arguments
and the results, and to do XLA's count of operations, once for each of a solver's steps,
at the rate of a large product. The gap is the time over the floor. As XLA counts inner
loops once, a gap is a place to look, and no promise of a gain.
"""

import argparse
import dataclasses
import functools
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.harness import timed
from tests.contracts import large_calls, memory
from tests.contracts.cases import Function, float_arguments, poisoned
from tests.support import stack

_BATCH = 256
# The lengths of a long axis, and of each of two: a usual size, and ten times that.
_LENGTHS = {memory.N: 1000, memory.M: 100}, {memory.N: 10_000, memory.M: 316}
# A call is repeated for about this many seconds.
_SECONDS = 0.05


@dataclasses.dataclass
class Row:
    """One call's measurements."""

    name: str
    call: str
    seconds: float
    floor: float
    compilation: float = 0
    memory: float = 0
    note: str = ""

    @property
    def gap(self) -> float:
        return self.seconds / self.floor

    def __str__(self) -> str:
        return (
            f"{self.name:48}{self.call:14}{1e3 * self.seconds:10.3f}"
            f"{1e3 * self.floor:9.3f}{self.gap:8.0f}{self.compilation:8.1f}"
            f"{self.memory / 1e6:8.1f}  {self.note}"
        )


_HEADER = f"{'':62}{'ms':>10}{'floor':>9}{'gap':>8}{'compile':>8}{'MB':>8}"


def _seconds(fn: Callable[[], Any]) -> tuple[float, Any]:
    first, result = timed(fn)
    rounds = min(int(_SECONDS / first), 20)
    return statistics.median([timed(fn)[0] for _ in range(rounds)] or [first]), result


class _Machine(NamedTuple):
    dispatch: float
    bytes_per_second: float
    flops_per_second: float


@functools.cache
def _machine() -> _Machine:
    def seconds(fn: Any, *shape: int) -> float:
        call = functools.partial(jax.jit(fn), jnp.ones(shape))
        timed(call)
        return _seconds(call)[0]

    return _Machine(
        seconds(jnp.negative),
        4 * 2**22 / seconds(jnp.sum, 2**22),
        2 * 512**3 / seconds(lambda x: x @ x, 512, 512),
    )


class _Compiled:
    def __init__(self, name: str, fn: Callable[[Any], Any], like: Any) -> None:
        start = time.perf_counter()
        self.name, self.program = name, jax.jit(fn).lower(like).compile()
        self.compilation = time.perf_counter() - start

    def measure(self, call: str, data: Any) -> tuple[Row, Any]:
        data, machine = jax.device_put(data), _machine()
        seconds, result = _seconds(lambda: self.program(data))
        sizes: Any = self.program.memory_analysis()
        moved = sizes.argument_size_in_bytes + sizes.output_size_in_bytes
        steps = max(float(np.mean(getattr(result, "steps", 1))), 1)
        flops = steps * (self.program.cost_analysis() or {}).get("flops", 0)
        floor = max(
            machine.dispatch,
            moved / machine.bytes_per_second,
            flops / machine.flops_per_second,
        )
        peak, note = moved + sizes.temp_size_in_bytes, ""
        if hasattr(result, "success"):
            note = f"{np.mean(result.success):.0%} succeed in {steps:.0f} steps"
            note += f", at most {np.max(result.steps)}" * np.ndim(result.steps)
        return Row(
            self.name, call, seconds, floor, self.compilation, peak, note
        ), result


def _alone(case: Function) -> Iterator[Row]:
    data = case.sample(0)
    row, _ = _Compiled(case.name, case, data).measure("jit", data)
    yield row
    first, _ = timed(lambda: case(data))
    seconds, _ = _seconds(lambda: case(data))
    yield Row(case.name, "eager", seconds, row.floor, max(first - seconds, 0))


def _gradient(case: Function) -> Iterator[Row]:
    def gradient(data: Any) -> Any:
        return jax.grad(case.objective)({x: data[x] for x in case.wrt}, data)

    if case.wrt:
        data = case.sample(0)
        yield _Compiled(case.name, gradient, data).measure("gradient", data)[0]


def _scattered(data: Any, spread: float) -> Any:
    """Multiplies each entry of the float arrays by its own random factor."""
    rng = np.random.default_rng(0)

    def scatter(x: Any) -> Any:
        if not (np.ndim(x) and np.issubdtype(x.dtype, np.floating)):
            return x
        return x * (spread ** rng.uniform(-1, 1, x.shape)).astype(x.dtype)

    return jax.tree.map(scatter, data)


def _batches(case: Function) -> Iterator[Row]:
    """Also replaces one element by a badly scaled one, and by one with a NaN."""
    first, *others = map(case.sample, range(_BATCH))
    compiled = _Compiled(case.name, jax.vmap(case), stack(first, *others))
    row, clean = compiled.measure("vmap", stack(first, *others))
    yield row
    changed = {"one hard": _scattered(first, 1e3)}
    for name in (case.sensitive or float_arguments(first))[:1]:
        changed["one broken"] = poisoned(first, name, np.nan)
    for call, element in changed.items():
        found, result = compiled.measure(call, stack(element, *others))
        for a, b in zip(*map(jax.tree.leaves, (clean, result)), strict=True):
            if np.issubdtype(a.dtype, np.floating):
                np.testing.assert_allclose(a[1:], b[1:], 1e-3, 1e-3, err_msg=case.name)
        yield dataclasses.replace(found, floor=row.floor)


def _large(case: Function) -> Iterator[Row]:
    """Tiles the case's sample along the axes that row E8 lengthens."""
    for entry in large_calls.ENTRIES:
        grows = entry.sizes and set(entry.sizes.values()) <= {memory.N, memory.M}
        if entry.name != case.name or entry.instead or not grows:
            continue
        for call, lengths in zip(("usual", "ten times"), _LENGTHS, strict=True):
            sizes = {k: lengths[long] for k, long in entry.sizes.items()}
            tiled = jax.tree.map(functools.partial(_tiled, sizes), case.sample(0))
            data = _scattered(tiled, 1.2)
            compiled = _Compiled(case.name, lambda x, fn=entry.fn: fn(**x), data)
            yield compiled.measure(call, data)[0]


def _tiled(sizes: dict[int, int], x: Any) -> Any:
    if not np.ndim(x) or x.dtype == np.uint32:  # a number or a key
        return x
    return np.asarray(x)[np.ix_(*(np.arange(sizes.get(k) or k) % k for k in x.shape))]


_CALLS = {"alone": _alone, "gradient": _gradient, "vmap": _batches, "large": _large}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="parts of the functions' names")
    parser.add_argument("--calls", nargs="+", choices=_CALLS, default=list(_CALLS))
    options, rows = parser.parse_args(), []
    cases = [
        case
        for name, case in memory.cases().items()
        if isinstance(case, Function) and any(x in name for x in options.only or [""])
    ]
    if not cases:
        parser.error(f"No registered function has {options.only} in its name.")
    print(_machine(), _HEADER, sep="\n")
    for case in cases:
        for call in options.calls:
            for row in _CALLS[call](case):
                print(row, flush=True)
                rows.append(row)
        jax.clear_caches()
    worst = sorted(rows, key=lambda row: -row.gap)[:10]
    print("\nThe worst gaps", _HEADER, *worst, sep="\n")


if __name__ == "__main__":
    main()
