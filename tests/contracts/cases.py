"""The kinds of entry in the registry. CONTRIBUTING.md lists the rows they are held to.

Each file in registry/ has `CASES`, a list of these, and may have `EXEMPT`, which gives
for each other public name of its package the reason why no row applies.
"""

import dataclasses
import functools
import importlib
import pathlib
import types
from collections.abc import Callable

import jax
import numpy as np
import pytest


@dataclasses.dataclass(eq=False, kw_only=True)
class Case:
    # The public name, such as "dp.split", and after a colon a label for the variant.
    name: str
    # For each row that cannot hold, such as "E6", the mathematical reason.
    exempt: dict[str, str] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(eq=False, kw_only=True)
class Function(Case):
    """A pure function of arrays. A module joins through a function that calls it."""

    fn: Callable
    # Makes the traced keyword arguments from a NumPy generator: pytrees of float64 or
    # integer arrays, and Python floats. A key is raw key data.
    data: Callable
    # The other keyword arguments.
    static: dict = dataclasses.field(default_factory=dict)
    # E3: the arguments that still make sense when rounded to integers.
    integers: tuple[str, ...] = ()
    # E4: for each argument, a value that must be refused by name.
    wrong: dict = dataclasses.field(default_factory=dict)
    # E5, S3: the arguments in which a NaN, as the last entry, must show in the result.
    # By default all that hold floats.
    sensitive: tuple[str, ...] | None = None
    # E6, S4 to S6: a scalar of the result, and the arguments to differentiate it in.
    loss: Callable
    wrt: tuple[str, ...]
    # E6: returns the data with masked or weightless padding.
    padded: Callable | None = None
    # How far float32 results may differ between ways of running.
    tolerance: float = 1e-5

    def sample(self, seed, dtype=np.float32):
        def cast(x):
            return x.astype(dtype) if getattr(x, "dtype", None) == np.float64 else x

        return jax.tree.map(cast, self.data(np.random.default_rng(seed)))

    def __call__(self, data, /, **changes):
        return self.fn(**(self.static | data | changes))

    @functools.cached_property
    def compiled(self):
        return jax.jit(self)

    @functools.cached_property
    def batched(self):
        return jax.jit(jax.vmap(self))

    def objective(self, moving, data):
        return self.loss(self(data | moving))


@dataclasses.dataclass(eq=False, kw_only=True)
class Solver(Function):
    """A function that returns a `Solution`, and takes `max_steps` and `init`."""

    # S1: whether x is optimal for the data, by NumPy alone, at the default tolerance.
    is_optimal: Callable | None = None
    # S2: returns the data with the objective multiplied by a factor.
    rescaled: Callable | None = None
    # S3: the arguments in which +inf is legal.
    bounds: tuple[str, ...] = ()
    # S7: the most steps that a warm start from the solution may take.
    warm_steps: int = 2
    # S9: the tolerances that it takes.
    tolerances: tuple[str, ...] = ("rtol", "atol")
    # S9: the entries of `data` that are settings, each with a value out of its range.
    settings: dict[str, float] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(eq=False, kw_only=True)
class Transformation(Case):
    """A factory of optax transformations."""

    # Called as factory(learning_rate=..., **settings); it must make a whole optimizer.
    factory: Callable
    settings: dict = dataclasses.field(default_factory=dict)
    # T1: as the docstring lists them.
    static_args: tuple[str, ...] = ()
    # Makes the extra arguments of `update` from the gradients and the parameters.
    extra_args: Callable = lambda grads, params: {}
    # T1: whether those describe one batch, so that it must refuse MultiSteps.
    one_batch: bool = False
    # T7: pairs of an argument and a value that must be refused by name.
    refused: tuple[tuple[str, object], ...]
    tolerance: float = 1e-5

    def make(self, learning_rate=0.01, **changes):
        return self.factory(learning_rate=learning_rate, **(self.settings | changes))


@dataclasses.dataclass(eq=False, kw_only=True)
class Reader(Case):
    """A function of a path to a text file."""

    fn: Callable
    # A clean file.
    text: str
    # Damaged texts by what the error must say, one of them with a huge declared size.
    damaged: dict[str, str]


@functools.cache
def registry():
    files = sorted((pathlib.Path(__file__).parent / "registry").glob("*.py"))
    return [_load(f"tests.contracts.registry.{x.stem}") for x in files]


def _load(name):
    try:
        return importlib.import_module(name)
    except pytest.skip.Exception as skip:  # with --skip-missing
        return types.SimpleNamespace(CASES=[], SKIPPED=skip.msg)


def row(name, kind, applies=lambda case: True):
    """Runs a test on each case of a kind that is not exempt from the row."""
    # A case's rows go to one process, where they share its compiled functions.
    cases = [
        pytest.param(case, id=case.name, marks=pytest.mark.xdist_group(case.name))
        for module in registry()
        for case in module.CASES
        if isinstance(case, kind) and name not in case.exempt and applies(case)
    ]
    for reason in (x.SKIPPED for x in registry() if hasattr(x, "SKIPPED")):
        cases.append(pytest.param(None, id=reason, marks=pytest.mark.skip(reason)))
    return pytest.mark.parametrize("case", cases)


def float_arguments(data):
    def is_float(leaf):
        return np.issubdtype(np.asarray(leaf).dtype, np.floating)

    return tuple(k for k, v in data.items() if any(map(is_float, jax.tree.leaves(v))))


def poisoned(data, name, value):
    """Returns the data with a value as the last entry of an argument's leaves."""

    def poison(leaf):
        leaf = np.array(leaf)
        if leaf.size and np.issubdtype(leaf.dtype, np.floating):
            leaf.flat[-1] = value
        return leaf

    return data | {name: jax.tree.map(poison, data[name])}
