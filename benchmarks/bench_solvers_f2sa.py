"""A step of F2SA-2 beside implicit differentiation with CG, as the inner size grows.

One ridge weight for each feature of a logistic regression on 256 + 256 rows. Both take
10 inner gradient steps from a warm start. The implicit step adds the fewest steps of CG
that make it as accurate.
"""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import jax.scipy.sparse.linalg
import numpy as np
from jax import Array

from benchmarks.harness import Figure, compare
from jaxopt_suite import solvers

_RATE, _STEPS = 1.5, 10


def _f(x: Array, y: Array, train: Array, valid: Array) -> Array:
    return jax.nn.softplus(-(valid @ y)).mean()


def _g(x: Array, y: Array, train: Array, valid: Array) -> Array:
    return jax.nn.softplus(-(train @ y)).mean() + jnp.exp(x) @ y**2 / 2


@jax.jit
def _implicit(x: Array, y: Array, args: Any, cg_steps: Array) -> tuple[Array, Array]:
    def slope(x: Array, y: Array) -> Array:
        return jax.grad(_g, 1)(x, y, *args)

    y = jax.lax.fori_loop(0, _STEPS, lambda _, y: y - _RATE * slope(x, y), y)
    _, hessian_fn = jax.linearize(functools.partial(slope, x), y)
    rhs = jax.grad(_f, 1)(x, y, *args)
    v, _ = jax.scipy.sparse.linalg.cg(hessian_fn, rhs, tol=1e-7, maxiter=cg_steps)
    return -jax.vjp(lambda x: slope(x, y), x)[1](v)[0], y


def _figures(size: int) -> Iterator[Figure]:
    rng = np.random.default_rng(0)
    rows = (rng.normal(size=(2, 256, size)) + 0.1) * (8 / (16 + size**0.5))
    args = tuple(jnp.asarray(part, jnp.float32) for part in rows)
    x = jnp.full(size, np.log(0.03), jnp.float32)
    method = solvers.F2SA(_f, _g, inner_optimizer=_RATE, outer_optimizer=0.0, nu=0.03)

    @jax.jit
    def ours(state: Any, args: Any) -> tuple[Array, Any]:
        state, info = method.step(state, args=args)
        return info.hypergradient, state

    state, y, true, found = method.init(x, 0 * x), 0 * x, x, x
    for _ in range(20):
        (found, state), (true, y) = ours(state, args), _implicit(x, y, args, 50)

    def error(estimate: Array) -> float:
        return float(np.linalg.norm(estimate - true) / np.linalg.norm(true))

    steps = next(
        k for k in range(1, 51) if error(_implicit(x, y, args, k)[0]) <= error(found)
    )

    def check(results: dict[str, Any]) -> None:
        assert max(error(result[0]) for result in results.values()) < 1e-2

    calls = {
        "F2SA-2": functools.partial(ours, state, args),
        f"implicit, {steps} CG steps": functools.partial(_implicit, x, y, args, steps),
    }
    title = f"{size} inner unknowns, relative error {error(found):.1e}"
    own, peer = compare(title, calls, check_fn=check, rounds=7).values()
    yield Figure(f"F2SA-2, {size} unknowns: times the implicit step's time", own / peer)
    for name, call in calls.items():
        memory = call.func.lower(*call.args).compile().memory_analysis()  # pyright: ignore[reportFunctionMemberAccess]
        used = memory.temp_size_in_bytes + memory.output_size_in_bytes
        yield Figure(f"{name}, {size} unknowns: MB beside the data", used / 1e6)


def run() -> Iterator[Figure]:
    for size in (100, 3000, 100_000):
        yield from _figures(size)
