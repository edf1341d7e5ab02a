"""Times QP batches, projections and optimizer steps on JAX's default device.

Peers that are not installed are left out. `make test-gpu` runs it.
"""

import argparse
import functools
import importlib
import importlib.util
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks import projection_peers, qp_peers
from benchmarks.harness import compare
from benchmarks.optimizer_steps import stepper
from benchmarks.qp_problems import Problem, dense_batch
from jaxopt_suite import optimizers


def _installed(name: str) -> bool:
    if not (found := importlib.util.find_spec(name)):
        print(f"\n{name} is not installed, and is left out.")
    return bool(found)


def _qpax(problem: Problem) -> Any:
    solve = importlib.import_module("qpax").solve_qp

    def one(p: Problem) -> Any:
        data = (p[k] for k in "PqAbGh")
        x, _, z, y, *_ = solve(*data, solver_tol=qp_peers.TOLERANCE)
        return x, y, z

    return functools.partial(jax.jit(jax.vmap(one)), jax.device_put(problem))


def time_qps(count: int, rounds: int) -> None:
    with jax.enable_x64(True):
        problem = dense_batch(count)
        contenders = {
            "solve_qp": qp_peers.ours(problem),
            "solve_qp, admm": qp_peers.ours(problem, method="admm"),
        }
        if _installed("qpax"):
            contenders["qpax"] = _qpax(problem)
        title = f"{count} QPs, 50 variables, 10 equalities, 40 inequalities, float64"
        compare(title, contenders, check_fn=qp_peers.accurate(problem), rounds=rounds)


def time_projections(count: int, rounds: int) -> None:
    rng = np.random.default_rng(0)
    A, G = rng.standard_normal((2, 50, 100))
    h = abs(G @ np.linalg.pinv(A)).sum(1)  # so that each b in the unit box is feasible
    b, raw = rng.uniform(-1, 1, (count, 50)), 3 * rng.standard_normal((count, 100))
    work = projection_peers.Workload(A, G, h, b, raw)
    with jax.enable_x64(True):
        layer = projection_peers.make_layer(work, rtol=0, atol=1e-10, max_steps=20_000)
        exact = np.asarray(projection_peers.batched(layer)(*map(jnp.asarray, (raw, b))))
        calls = {"ProjectionLayer": projection_peers.tuned_layer(work, exact)}
        if _installed("pinet"):
            calls["pinet-hcnn"] = projection_peers.tuned_package(
                work, exact, (0.045, 0.03, 0.068)
            )

        def accurate(results: dict[str, Any]) -> None:
            for name, found in results.items():
                error = projection_peers.error(found, exact)
                assert error <= projection_peers.ACCURACY, (name, error)

        compare(
            f"{count} projections, n = 100, to 1e-4, float64",
            {k: projection_peers.compiled(f, raw, b) for k, f in calls.items()},
            check_fn=accurate,
            rounds=rounds,
        )


def time_optimizers(side: int, rounds: int) -> None:
    grads, rank = jax.random.normal(jax.random.key(0), (2 * side, side)), side // 4

    def descends(results: dict[str, Any]) -> None:
        for name, (step, _) in results.items():  # the parameters start at 0
            assert jnp.vdot(step, grads) < 0, name

    for contenders in (
        {"adamw_cwd": optimizers.adamw_cwd(1e-3), "optax.adamw": optax.adamw(1e-3)},
        {"trion": optimizers.trion(0.02, rank=rank), "muon": optax.contrib.muon(0.02)},
        {
            "dct_adamw": optimizers.dct_adamw(1e-3, rank=rank),
            "galore, SVD at every step": optax.contrib.galore(
                1e-3, rank, update_proj_gap=1
            ),
        },
    ):
        compare(
            f"One step on a {2 * side} x {side} leaf, rank {rank}",
            {
                k: stepper(x, jnp.zeros_like(grads), grads)
                for k, x in contenders.items()
            },
            check_fn=descends,
            rounds=rounds,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="small enough for a CPU")
    size, rounds = (16, 1) if parser.parse_args().quick else (4096, 9)
    time_optimizers(size // 2, rounds)
    time_qps(size, rounds)
    time_projections(size, rounds)
