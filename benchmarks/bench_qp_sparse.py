"""Large sparse QPs beside PIQP, to 1e-6 and with set-up included."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from sklearn.datasets import load_svmlight_file

from benchmarks import qp_peers, qp_problems
from benchmarks.harness import Figure, compare, data_file, timed
from benchmarks.qp_problems import Problem, as_rows, residuals
from jaxopt_suite import qp

_TOLERANCE = 1e-6


def _ours(p: Problem) -> tuple[Any, Any]:
    found = qp.solve_qp(**p, rtol=0, atol=_TOLERANCE)
    return found.x, np.concatenate([found.y, found.z, found.z_box])


def _reordered(p: Problem, rng: np.random.Generator) -> Problem:
    """Swaps two variables, so that the kernel has to analyse the pattern anew."""
    order = np.arange(len(p["q"]))
    first = rng.integers(len(order) // 2)
    order[[first, -1 - first]] = order[[-1 - first, first]]
    matrices = {name: p[name][:, order] for name in "PAG"}
    matrices["P"] = matrices["P"][order]
    return p | matrices | {name: p[name][order] for name in ("q", "lb", "ub")}


def _race(title: str, problem: Problem) -> float:
    """Returns our speed over PIQP's."""
    rng, rounds = np.random.default_rng(0), 3
    copies = [_reordered(problem, rng) for _ in range(rounds + 1)]
    ours, theirs = iter(copies), iter(copies)

    def accurate(results: dict[str, Any]) -> None:
        for name, point in results.items():
            assert residuals(as_rows(copies[0]), *point).max() < _TOLERANCE, name

    calls = {
        "solve_qp": lambda: _ours(next(ours)),
        "PIQP": lambda: qp_peers.piqp_point(
            qp_peers.piqp_solver(next(theirs), _TOLERANCE)
        ),
    }
    times = compare(title, calls, check_fn=accurate, rounds=rounds)
    return times["PIQP"] / times["solve_qp"]


def _figures() -> Iterator[Figure]:
    speed = "{}: times the speed of PIQP".format
    if path := data_file("libsvm/a9a.bz2"):
        features, labels, *_ = load_svmlight_file(str(path))
        svm = qp_problems.svm(features, labels)
        yield Figure(speed("SVM"), _race("An SVM on a9a", svm), at_least=1.5)
    for features, samples in (500, 49_000), (20_000, 10_000):
        title = f"A lasso of {features} features and {samples} samples"
        lasso = qp_problems.lasso(features, samples, 5 if features < samples else 2)
        cause = "it takes 18 steps to PIQP's 11, with no fill to gain on"
        miss = cause if features > samples else ""
        yield Figure(speed(title), _race(title, lasso), at_least=1.5, known_miss=miss)
    portfolio = qp_problems.by_kind(qp_problems.portfolio(19_800, 200))
    yield Figure(speed("portfolio"), _race("A portfolio of 20,000", portfolio))

    # PIQP takes over a minute here.
    filling = qp_problems.random_sparse(5000)
    timed(lambda: _ours(filling))
    seconds, point = timed(lambda: _ours(filling))
    assert residuals(as_rows(filling), *point).max() < _TOLERANCE
    yield Figure("a factor that is nearly dense: seconds", seconds)

    problems = {f"{n} variables": qp_problems.banded(n) for n in (20_000, 200_000)}

    def accurate(results: dict[str, Any]) -> None:
        for name, point in results.items():
            assert residuals(as_rows(problems[name]), *point).max() < _TOLERANCE, name

    calls = {name: functools.partial(_ours, p) for name, p in problems.items()}
    small, large = compare("Banded", calls, check_fn=accurate, rounds=3).values()
    label, cause = (
        "banded: time for ten times the size",
        "two more steps, and the cache",
    )
    yield Figure(label, large / small, at_most=12, known_miss=cause)


def run() -> Iterator[Figure]:
    with jax.enable_x64(True):
        figures = [*_figures()]
    yield from figures
