"""Random problems with known answers, in odd units. `make fuzz` and row S8 run them.

Each file in families/ has `FAMILIES`, a list of `Family`.
"""

import collections
import dataclasses
import functools
import importlib
import pathlib
import zlib
from collections.abc import Callable

import jax
import numpy as np

from tests.support import stack, take

# The changes of units of row S8. "mixed" makes several at once, by random amounts.
CHANGES = ("plain", "unknowns", "rows", "origin", "block", "mixed")


class Units:
    """One problem's change of units. What does not change gets ones, or zeros."""

    def __init__(self, change, rng):
        self.change, self._rng = change, rng

    def _amount(self, change):
        if self.change == "mixed":
            return self._rng.uniform() * self._rng.integers(2)
        return float(self.change == change)

    def _factors(self, change, shape):
        return 10 ** (self._amount(change) * self._rng.uniform(-4, 4, shape))

    def unknowns(self, shape=()):
        """A factor for each unknown, of up to 1e4 either way."""
        return self._factors("unknowns", shape)

    def rows(self, shape=()):
        """A factor for each row or residual, of up to 1e4 either way."""
        return self._factors("rows", shape)

    def origin(self, shape=()):
        """A shift of 1000 either way for each unknown."""
        amount = self._amount("origin")
        return bool(amount) * 1000**amount * self._rng.choice([-1.0, 1.0], shape)

    def block(self):
        """The size, 1e6, of an independent block beside the rest of the problem."""
        return 1e6 ** self._amount("block")


@dataclasses.dataclass(eq=False, kw_only=True)
class Family:
    # The public name, such as "qp.solve_qp", and after a colon a label.
    name: str
    # Takes a NumPy generator, `Units` and the dtype. Returns the data, a pytree whose
    # shapes never change, and what `judge` needs. Float64 arrays are cast to the dtype.
    draw: Callable
    # Solves one problem, given its data. It may also differentiate, and restart.
    solve: Callable
    # Takes the data, what `draw` kept, and what `solve` returned, all in NumPy. Returns
    # True for a right answer, False for an honest failure, and None for one on a
    # problem that the rounding of its data has made unsolvable. It asserts that the
    # status, the point and the derivative are not wrong.
    judge: Callable
    # For each dtype to try, the least share of right answers.
    floor: dict[str, float]
    # Why the floor is missed, if it is known to be. A wrong answer still fails the run.
    known_miss: str = ""
    # Whether row S8 runs it on each `make test`. `make fuzz` runs all families.
    contract: bool = True
    # How many problems are solved in one call. None solves each alone, without `jit`.
    batch: int | None = 24

    @functools.cached_property
    def _batched(self):
        return jax.jit(jax.vmap(self.solve))

    def problem(self, dtype, seed, index):
        """Returns the change of units, the data and the truth of one problem."""
        rng = np.random.default_rng([zlib.crc32(self.name.encode()), seed, index])
        change = CHANGES[index % len(CHANGES)]
        data, truth = self.draw(rng, Units(change, rng), np.dtype(dtype))

        def cast(x):
            return x.astype(dtype) if getattr(x, "dtype", None) == np.float64 else x

        return change, jax.tree.map(cast, data), truth

    def run(self, dtype, seed, first=0):
        """Solves and judges one batch, which starts at the problem `first`."""
        indices = range(first, first + (self.batch or len(CHANGES)))
        problems = [self.problem(dtype, seed, index) for index in indices]
        with jax.enable_x64(dtype == "float64"):
            if self.batch is None:
                results = [jax.device_get(self.solve(x)) for _, x, _ in problems]
            else:
                found = jax.device_get(self._batched(stack(*(x[1] for x in problems))))
                results = [take(found, i) for i in range(self.batch)]
        tally = Tally()
        for index, (change, *problem), found in zip(
            indices, problems, results, strict=True
        ):
            try:
                verdict = self.judge(*problem, found)
            except AssertionError as error:
                where = f"{self.name}, {dtype}, seed {seed}, problem {index} ({change})"
                tally.wrong.append(f"{where}: {error}")
            else:
                tally.verdicts[
                    change, verdict if verdict is None else bool(verdict)
                ] += 1
        return tally


@dataclasses.dataclass
class Tally:
    # By the change of units and the verdict.
    verdicts: collections.Counter = dataclasses.field(
        default_factory=collections.Counter
    )
    wrong: list[str] = dataclasses.field(default_factory=list)

    def __add__(self, other):
        return Tally(self.verdicts + other.verdicts, self.wrong + other.wrong)

    def __len__(self):
        return self.verdicts.total() + len(self.wrong)

    def share(self, changes=CHANGES):
        """The share of right answers, among the problems that could be solved."""
        right, failed = (
            sum(self.verdicts[change, verdict] for change in changes)
            for verdict in (True, False)
        )
        return right / max(right + failed, 1)

    def reaches(self, floor):
        """Whether the share is at least the floor, give or take 3 standard errors."""
        return self.share() >= floor - 3 * np.sqrt(floor * (1 - floor) / len(self))


@functools.cache
def families():
    files = sorted((pathlib.Path(__file__).parent / "families").glob("[a-z]*.py"))
    modules = (importlib.import_module(f"tests.fuzz.families.{x.stem}") for x in files)
    return [family for module in modules for family in module.FAMILIES]
