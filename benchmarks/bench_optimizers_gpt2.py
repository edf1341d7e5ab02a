"""A step on the 24 matrices of six GPT-2 blocks, beside AdamW, GaLore and Muon."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks.harness import Figure, compare
from benchmarks.optimizer_steps import stepper
from jaxopt_suite import optimizers

_BLOCK, _RANK = ((768, 2304), (768, 768), (768, 3072), (3072, 768)), 192


def run() -> Iterator[Figure]:
    keys = jax.random.split(jax.random.key(0), 24)
    grads = list(map(jax.random.normal, keys, 6 * _BLOCK))

    def each_descends(results: dict[str, Any]) -> None:
        for name, (steps, _) in results.items():  # the parameters start at 0
            assert all(np.vdot(*x) < 0 for x in zip(steps, grads, strict=True)), name

    def race(rounds: int, contenders: dict[str, Any]) -> list[float]:
        steps = {
            name: stepper(optimizer, list(map(jnp.zeros_like, grads)), grads)
            for name, optimizer in contenders.items()
        }
        title = "One step on six GPT-2 blocks, with donation"
        return list(
            compare(title, steps, check_fn=each_descends, rounds=rounds).values()
        )

    kept, galore, _ = race(
        15,
        {
            "dct_adamw, update_every=200": optimizers.dct_adamw(
                1e-3, rank=_RANK, update_every=200
            ),
            "galore, between two SVDs": optax.contrib.galore(
                1e-3, _RANK, update_proj_gap=200
            ),
            "dct_adamw": optimizers.dct_adamw(1e-3, rank=_RANK),
        },
    )
    yield Figure(
        "dct_adamw on kept columns: time over GaLore's",
        kept / galore,
        at_most=1,
        known_miss="both do the same two products, so they are level",
    )

    demo, adamw = race(9, {"demo": optimizers.demo(1e-3), "adamw": optax.adamw(1e-3)})
    cause = "XLA's top_k and the DCTs each take about twice as long as AdamW's step"
    yield Figure("demo: time over AdamW's", demo / adamw, at_most=5, known_miss=cause)

    trion, muon = race(
        5,
        {"trion": optimizers.trion(0.02, rank=_RANK), "muon": optax.contrib.muon(0.02)},
    )
    yield Figure("trion: speed-up over optax.contrib.muon", muon / trion, at_least=5)
