"""What `control` takes to compile, and the memory of a plan's gradient."""

import functools
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.bench_control_mpc import linear_mpc
from benchmarks.harness import Figure
from examples.control._vehicles import quadrotor, scenes
from jaxopt_suite import control

_CAUSE = "the SQP is over a thousand small kernels, and XLA compiles each apart"


def _cart(x: Any, u: Any, t: Any) -> Any:
    return x + 0.2 * jnp.append(x[1], u - 0.1 * x[1] ** 3)


def _plan(x: Any, **settings: Any) -> Any:
    def cost(x: Any, u: Any, t: Any) -> Any:
        return x @ x + u @ u

    return control.solve_ocp(_cart, cost, x, jnp.zeros((15, 1)), lb=-1, **settings)


def _filter(x: Any) -> Any:
    return control.safety_filter(
        _cart, x, x[:1], horizon=15, state_ub=1.5, terminal_eq_fn=lambda x: x[1], lb=-1
    )


def _compiling(label: str, fn: Callable[..., Any], x: Any, cause: str = "") -> Figure:
    start = time.perf_counter()
    jax.jit(fn).lower(x).compile()
    seconds = time.perf_counter() - start
    return Figure(f"Seconds to compile {label}", seconds, at_most=4, known_miss=cause)


def gradient_memory(horizon: int) -> float:
    """Returns the megabytes of the whole program, with the solve."""
    scene = jax.tree.map(lambda x: x[0], scenes(1, 3, seed=0))

    def loss(scene: Any) -> Any:
        return (control.solve_ocp(**quadrotor(scene, horizon)).x.states ** 2).sum()

    found: Any = jax.jit(jax.grad(loss)).lower(scene).compile().memory_analysis()
    return found.temp_size_in_bytes / 1e6


def compile_times() -> Iterator[Figure]:
    x, real_time = jnp.ones(2), functools.partial(_plan, num_steps=1)
    yield _compiling("a linear MPC", lambda x: linear_mpc(30, x, None), jnp.ones(12))
    yield _compiling("a cart's real-time iteration", real_time, x, _CAUSE)
    yield _compiling("its solve_ocp", _plan, x, _CAUSE)
    yield _compiling("its safety_filter", _filter, x, _CAUSE)


def run() -> Iterator[Figure]:
    with jax.enable_x64(True):
        label = "MB for the gradient of a quadrotor's plan of 200 steps"
        figures = [*compile_times(), Figure(label, gradient_memory(200), at_most=20)]
    yield from figures
