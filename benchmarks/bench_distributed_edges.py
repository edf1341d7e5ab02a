"""A step of DS-ADMM on 1000 nodes, as the edges grow."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.harness import Figure, compare
from jaxopt_suite import distributed

_NODES, _STEPS = 1000, 50


def _centre(z: Any, step: Any, own: Any) -> Any:
    return (z + step * own) / (1 + step)


def _distance(x: Any, own: Any) -> Any:
    return ((x - own) ** 2).sum() / 2


def run() -> Iterator[Figure]:
    data = jnp.asarray(np.random.default_rng(0).normal(size=(_NODES, 16)))
    calls, memory = {}, {}
    for degree in (16, 32, 64, 128):
        network = distributed.Network.random(
            _NODES, degree / _NODES, key=jax.random.key(0)
        )

        def solve(data: Any, network: Any = network) -> Any:
            loss = distributed.Proximal(_distance, _centre, data)
            settings: Any = {"mixing": "edges", "max_steps": _STEPS, "rtol": 0}
            return distributed.ds_admm(loss, None, network, jnp.zeros(16), **settings)

        edges, compiled = (
            (network.weights.nnz - _NODES) // 2,
            jax.jit(solve).lower(data).compile(),
        )
        calls[f"{edges} edges"] = functools.partial(compiled, data)
        memory[edges] = compiled.memory_analysis().temp_size_in_bytes  # pyright: ignore[reportOptionalMemberAccess]

    def check(results: dict[str, Any]) -> None:
        for found in results.values():
            assert found.steps == _STEPS
            np.testing.assert_allclose(found.x, data.mean(0), atol=1e-3)

    times = compare(f"{_STEPS} steps on 1000 nodes", calls, check_fn=check, rounds=5)
    edges = np.array([*memory])
    for name, unit, values in (
        ("time", "ns", 1e9 / _STEPS * np.array([*times.values()])),
        ("memory", "bytes", np.array([*memory.values()])),
    ):
        each = values / edges
        yield Figure(f"DS-ADMM: {unit} for each edge, at the most edges", each[-1])
        yield Figure(
            f"DS-ADMM: growth of the {name} for each edge",
            each[-1] / each[0],
            at_most=1.5,
        )
