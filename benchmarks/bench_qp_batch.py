"""A batch of small dense QPs: `qp.solve_qp` against its peers."""

import functools
import importlib
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax import Array, lax

from benchmarks.harness import Figure, compare
from benchmarks.qp_peers import TOLERANCE, accurate, daqp, elastiqp, moreau, ours, qpax
from benchmarks.qp_problems import Problem, dense_batch
from jaxopt_suite import qp

_DISPATCH = "XLA dispatches hundreds of small operations for each problem"


def _gradients(problem: Problem) -> dict[str, float]:
    """Of a loss in all the data. qpax differentiates a slightly relaxed solution."""
    primal = importlib.import_module("qpax").solve_qp_primal

    def our_loss(p: Problem) -> Array:
        return (qp.solve_qp(**p, rtol=0, atol=TOLERANCE).x ** 2).sum()

    def their_loss(p: Problem) -> Array:
        return (primal(*(p[k] for k in "PqAbGh"), solver_tol=TOLERANCE) ** 2).sum()

    def check(results: dict[str, Any]) -> None:
        (value, a), (other, b) = results.values()
        np.testing.assert_allclose(value, other, rtol=1e-2)
        assert np.corrcoef(a["q"].ravel(), b["q"].ravel())[0, 1] > 0.95

    functions = {
        "default": jax.vmap(jax.value_and_grad(our_loss)),
        "qpax": functools.partial(lax.map, jax.value_and_grad(their_loss)),
    }
    data = jax.device_put(problem)
    calls = {k: functools.partial(jax.jit(f), data) for k, f in functions.items()}
    return compare("The same with the gradient", calls, check_fn=check, rounds=7)


def run() -> Iterator[Figure]:
    with jax.enable_x64(True):
        problem = dense_batch()
        contenders = {
            "default": ours(problem),
            "admm": ours(problem, method="admm"),
            "jax": ours(problem, backend="jax"),
            "jax, admm": ours(problem, backend="jax", method="admm"),
            "qpax": qpax(problem),
            "DAQP": daqp(problem),
            "moreau": moreau(problem),
            "elastiqp": elastiqp(problem),
        }
        title = "256 QPs, 50 variables, 10 equalities, 40 inequalities"
        times = compare(title, contenders, check_fn=accurate(problem), rounds=15)
        gradient = _gradients(problem)
    for name, peer, bar in (
        ("default", "DAQP", 2),
        ("default", "moreau", 1),
        ("default", "elastiqp", 1),
        ("jax", "qpax", 4),
        ("admm", "qpax", 3),
        ("jax, admm", "qpax", 3),
    ):
        label = f"solve_qp ({name}): times the speed of {peer}"
        cause = _DISPATCH if name.startswith("jax") else ""
        yield Figure(label, times[peer] / times[name], at_least=bar, known_miss=cause)
    label = "solve_qp with its gradient: times the speed of qpax"
    yield Figure(label, gradient["qpax"] / gradient["default"], at_least=8)
