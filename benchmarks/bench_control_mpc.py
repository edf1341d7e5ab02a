"""MPC in closed loop by `control.solve_ocp`, beside PIQP and CasADi's solvers."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from benchmarks import bench_qp_mpc, qp_problems, quadrotor_mpc
from benchmarks.harness import Figure, compare
from examples.control._vehicles import scenes
from jaxopt_suite import control

_A, _B = qp_problems.quadcopter()
_WEIGHTS = np.repeat([10.0, 1, 5, 1], 3) / 2
_LIMITS = np.repeat([np.inf, 0.5, np.inf], [3, 2, 7])


def linear_mpc(horizon: int, x: Array, init: Any) -> control.OCPSolution:
    """The problem of `qp_problems.mpc`."""
    return control.solve_ocp(
        lambda x, u, t: _A @ x + _B @ u,
        lambda x, u, t: _WEIGHTS @ x**2 + 0.05 * u @ u,
        x,
        jnp.zeros((horizon, 4)),
        terminal_cost_fn=lambda x: _WEIGHTS @ x**2,
        lb=-1,
        ub=1,
        state_lb=-_LIMITS,
        state_ub=_LIMITS,
        init=init,
    )


def linear(horizon: int) -> Iterator[Figure]:
    pushes, mpc = bench_qp_mpc.pushes(), functools.partial(linear_mpc, horizon)

    @jax.jit
    def ours(pushes: Array) -> tuple[Array, Array]:
        def tick(carry: Any, push: Array) -> tuple[Any, Any]:
            found = mpc(carry[0] + push, carry[1])
            following = found.x.states[1], control.shift_plan(found)
            return following, (found.x.inputs[0], found.steps)

        first = 0 * pushes[0], control.cold_start(mpc, pushes[0], None)
        return lax.scan(tick, first, pushes)[1]

    def agree(results: dict[str, Any]) -> None:
        inputs, steps = results["solve_ocp"]
        assert (steps == 1).all()
        assert abs(inputs - results["PIQP"]).max() < 1e-2

    piqp = bench_qp_mpc.on_piqp(qp_problems.mpc(horizon, pushes[0]))
    calls = {
        "solve_ocp": functools.partial(ours, pushes),
        "PIQP": functools.partial(bench_qp_mpc.drive, piqp, pushes),
    }
    title = f"Linear MPC, {len(pushes)} ticks, horizon {horizon}"
    mine, theirs = compare(title, calls, check_fn=agree, rounds=5).values()
    yield Figure(f"{title}: times the speed of PIQP", theirs / mine, at_least=1)


def nonlinear() -> Iterator[Figure]:
    batch, pushes = scenes(3, 3, seed=0), quadrotor_mpc.gusts(40, seed=0)
    each = [jax.tree.map(lambda x, k=k: x[k], batch) for k in range(3)]
    fly = quadrotor_mpc.ours()
    calls: Any = {"solve_ocp": lambda: [fly(scene, pushes) for scene in each]}
    for name in ("ipopt", "fatrop"):
        loops = [quadrotor_mpc.with_casadi(name, scene) for scene in each]
        calls[name.upper()] = lambda loops=loops: [loop(pushes) for loop in loops]

    def agree(results: dict[str, Any]) -> None:
        inputs = np.array([x[0] for x in results["solve_ocp"]])
        solved, steps, qp_steps = np.hstack([x[1] for x in results["solve_ocp"]])
        print(f"  {steps.mean():.1f} steps a tick, and {qp_steps.mean():.1f} in QPs")
        assert solved.all()
        for name in ("IPOPT", "FATROP"):  # one may pass an obstacle on another side
            assert np.median(abs(inputs - results[name]).max((1, 2))) < 1e-2, name

    title = "Quadrotor's MPC, 3 flights of 40 ticks"
    mine, ipopt, fatrop = compare(title, calls, check_fn=agree, rounds=3).values()
    cause = "XLA runs the scaling and the tests as thousands of small operations"
    for peer, time, target in (("IPOPT", ipopt, 3), ("FATROP", fatrop, 1)):
        label = f"{title}: times the speed of {peer}"
        yield Figure(label, time / mine, at_least=target, known_miss=cause)


def run() -> Iterator[Figure]:
    with jax.enable_x64(True):
        figures = [*linear(10), *linear(100), *nonlinear()]
    yield from figures
