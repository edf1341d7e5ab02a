"""The Maros-Meszaros problems beside PIQP, to 1e-6 and with set-up included."""

import functools
import multiprocessing
from collections.abc import Iterator

import jax
import numpy as np

from benchmarks import qp_peers
from benchmarks.harness import Figure, data_file, timed
from benchmarks.qp_problems import (
    Problem,
    as_rows,
    by_kind,
    disguised,
    read_maros_meszaros,
    residuals,
)
from jaxopt_suite import qp

_TOLERANCE, _MOST_SECONDS, _SHIFT = 1e-6, 20, 0.01


def _piqp(p: Problem) -> tuple[float, bool]:
    seconds, point = timed(
        lambda: qp_peers.piqp_point(qp_peers.piqp_solver(p, _TOLERANCE))
    )
    return seconds, residuals(as_rows(p), *point).max() < _TOLERANCE


def _ours(name: str, p: Problem) -> tuple[float, bool, bool]:
    """Returns the time, whether it is solved, and whether it is falsely SOLVED."""
    solve = functools.partial(qp.solve_qp, rtol=0, atol=_TOLERANCE)
    # This compiles, but ends before the kernel has analysed the pattern.
    timed(lambda: solve(**p | {"P": p["P"] * np.nan}))
    seconds, found = timed(lambda: solve(**p))
    multipliers = np.concatenate([found.y, found.z, found.z_box])
    right = residuals(as_rows(p), found.x, multipliers).max() < _TOLERANCE
    if not (found.success and right):
        print(f"  {name}: {found}, {seconds:.2f} s", flush=True)
    solved = found.success and right and seconds < _MOST_SECONDS
    return seconds, solved, found.success and not right


def _figures(
    title: str, problems: dict[str, Problem], share: float
) -> Iterator[Figure]:
    # PIQP has no time limit, so it runs in a process that can be ended.
    context, ours, theirs = multiprocessing.get_context("spawn"), [], []
    pool = context.Pool(1)
    for name, p in problems.items():
        pool.apply(_piqp, [min(problems.values(), key=lambda x: len(x["q"]))])
        ours.append(_ours(name, p))
        try:
            theirs.append(pool.apply_async(_piqp, [p]).get(_MOST_SECONDS))
        except multiprocessing.TimeoutError:
            theirs.append((_MOST_SECONDS, False))
            pool.terminate()
            pool = context.Pool(1)
    pool.terminate()
    (seconds, solved, false), (peer, peer_solved) = map(np.transpose, (ours, theirs))
    means = [np.exp(np.log(x + _SHIFT).mean()) - _SHIFT for x in (seconds, peer)]
    both = (solved * peer_solved) > 0
    yield Figure(f"{title}: solved by PIQP, of {len(peer)}", peer_solved.sum())
    cause = "the P of VALUES is not semidefinite, so it is NON_CONVEX"
    miss = (
        cause if title == "rescaled" and solved.sum() + 1 == peer_solved.sum() else ""
    )
    yield Figure(f"{title}: solved", solved.sum(), peer_solved.sum(), known_miss=miss)
    yield Figure(f"{title}: falsely SOLVED", false.sum(), at_most=0)
    yield Figure(f"{title}: seconds of PIQP", peer.sum())
    yield Figure(f"{title}: seconds", seconds.sum(), at_most=peer.sum() * share)
    yield Figure(
        f"{title}: time over PIQP's, where both solve",
        seconds[both].sum() / peer[both].sum(),
    )
    yield Figure(f"{title}: PIQP's shifted geometric mean in ms", 1e3 * means[1])
    yield Figure(f"{title}: ours", 1e3 * means[0], at_most=1e3 * means[1])


def run() -> Iterator[Figure]:
    small, large = data_file("maros_meszaros"), data_file("maros_meszaros_large")
    if not small or not large:
        return
    paths = [*sorted(small.glob("*.npz")), *sorted(large.glob("*.mat"))]
    rng, read = np.random.default_rng(1), {x: read_maros_meszaros(x) for x in paths}
    given = {x.stem: by_kind(p) for x, p in read.items()}
    others = {
        x.stem: by_kind(disguised(p, rng)) for x, p in read.items() if x.parent == small
    }
    with jax.enable_x64(True):
        figures = [
            *_figures("Maros-Meszaros", given, 0.5),
            *_figures("rescaled", others, 1),
        ]
    yield from figures
