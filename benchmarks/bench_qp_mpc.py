"""A quadcopter's sparse MPC, as a batch and in closed loop, beside PIQP and OSQP."""

import functools
import importlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax import Array, lax

from benchmarks import qp_peers
from benchmarks.harness import Figure, compare
from benchmarks.qp_problems import Problem, as_rows, mpc, quadcopter, residuals
from jaxopt_suite import qp

_TOLERANCE, _STEPS = 1e-6, 100
_A, _B = quadcopter()
_SPREAD = np.repeat([1, 0.1, 0.3, 0.1], 3)  # of the states


def _ours(p: Problem) -> Callable[..., qp.QPSolution]:
    factored = qp.factor_qp(p["P"], A=p["A"])

    def solve(state: Any, init: Any = None) -> qp.QPSolution:
        b = jax.numpy.pad(_A @ state, (0, len(p["b"]) - 12))
        vectors = {"q": p["q"], "b": b, "lb": p["lb"], "ub": p["ub"]}
        return qp.solve_qp(factored, **vectors, init=init, rtol=0, atol=_TOLERANCE)

    return solve


def _b(p: Problem, state: np.ndarray) -> np.ndarray:
    return np.concatenate([_A @ state, p["b"][12:]])


def on_piqp(p: Problem) -> Callable[[np.ndarray], Any]:
    solver = qp_peers.piqp_solver(p, _TOLERANCE)

    def solve(state: np.ndarray) -> Any:
        solver.update(b=_b(p, state))
        return qp_peers.piqp_point(solver)

    return solve


def _osqp(p: Problem) -> Callable[[np.ndarray], Any]:
    """Warm-started, and without the rows that have no bound."""
    solver, rows = importlib.import_module("osqp").OSQP(), as_rows(p)
    kept = np.isfinite(rows["h"])
    lower, upper = rows["h_lower"][kept], rows["h"][kept]
    data = p["P"], p["q"], type(p["P"])(rows["G"][kept]), lower, upper
    solver.setup(*data, eps_abs=_TOLERANCE, eps_rel=0, max_iter=20_000, verbose=False)

    def solve(state: np.ndarray) -> Any:
        lower[:12] = upper[:12] = _A @ state
        solver.update(l=lower, u=upper)
        return (solver.solve(raise_error=False).x,)

    return solve


def _batch() -> Figure:
    states = _SPREAD * np.random.default_rng(0).standard_normal((256, 12))
    p = mpc(30, states[0])
    solve, peer = _ours(p), on_piqp(p)

    def ours(state: Array) -> tuple[Array, Array]:
        found = solve(state)
        return found.x, jax.numpy.concatenate([found.y, found.z_box])

    def accurate(results: dict[str, Any]) -> None:
        for name, found in results.items():
            points = (
                found if name == "PIQP" else zip(*map(np.array, found), strict=True)
            )
            for state, point in zip(states, points, strict=True):
                rows = as_rows(p | {"b": _b(p, state)})
                assert residuals(rows, *point).max() < _TOLERANCE, name

    calls = {
        "solve_qp": functools.partial(jax.jit(jax.vmap(ours)), states),
        "PIQP": lambda: [peer(state) for state in states],
    }
    times = compare("256 problems, horizon 30", calls, check_fn=accurate, rounds=5)
    speed = times["PIQP"] / times["solve_qp"]
    cause = "it lies at the target, and the noise decides"
    label = "MPC batch: times the speed of a loop of PIQP"
    return Figure(label, speed, at_least=3, known_miss=cause)


def pushes() -> np.ndarray:
    """The goal jumps at every twentieth step, and the wind blows at each."""
    rng = np.random.default_rng(0)
    found = 0.05 * _SPREAD * rng.standard_normal((_STEPS, 12))
    found[:, 3:6] = found[:, 9:] = 0  # or the limits on the angles might be infeasible
    found[::20, :3] += 1.5 * rng.standard_normal((_STEPS // 20, 3))
    return found


def drive(solve: Callable[[np.ndarray], Any], pushes: np.ndarray) -> np.ndarray:
    """Returns the inputs of a peer's closed loop."""
    state, inputs = np.zeros(12), []
    for push in pushes:
        inputs.append(solve(state + push)[0][:4].copy())
        state = _A @ (state + push) + _B @ inputs[-1]
    return np.array(inputs)


def _closed_loop(horizon: int) -> Figure:
    wind = pushes()
    p = mpc(horizon, wind[0])
    solve = _ours(p)

    @jax.jit
    def ours(pushes: Array) -> Array:
        def step(carry: Any, push: Array) -> tuple[Any, Array]:
            state = carry[0] + push
            found = solve(state, carry[1])
            return (_A @ state + _B @ found.x[:4], found), found.x[:4]

        return lax.scan(step, (0 * pushes[0], solve(0 * pushes[0])), pushes)[1]

    def agree(results: dict[str, Any]) -> None:
        for name, inputs in results.items():
            assert abs(inputs - results["PIQP"]).max() < 1e-2, name

    calls = {
        "solve_qp": functools.partial(ours, wind),
        "PIQP": functools.partial(drive, on_piqp(p), wind),
        "OSQP": functools.partial(drive, _osqp(p), wind),
    }
    title = f"{_STEPS} steps in closed loop, horizon {horizon}"
    mine, *others = compare(title, calls, check_fn=agree, rounds=3).values()
    label = f"MPC loop, horizon {horizon}: times the speed of the better peer"
    return Figure(label, min(others) / mine, at_least=1)


def run() -> Iterator[Figure]:
    with jax.enable_x64(True):
        figures = [_batch(), *map(_closed_loop, (10, 30, 100))]
    yield from figures
