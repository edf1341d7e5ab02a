"""A training step of two MLP encoders under each contrastive loss, and its state."""

import functools
from collections.abc import Iterator
from typing import Any

import equinox as eqx
import jax
import numpy as np
import optax

from benchmarks.harness import Figure, compare
from jaxopt_suite import objectives


def _check(results: dict[str, Any]) -> None:
    assert all(np.isfinite(loss) for _, loss in results.values())


def run() -> Iterator[Figure]:
    key = jax.random.key(0)
    x, y = jax.random.normal(key, (2, 256, 768))
    encoder, rows = eqx.nn.MLP(768, 128, 1024, 2, key=key), jax.numpy.arange(256)
    methods: dict[str, dict[str, Any]] = {
        "CLIP": {"method": "in_batch"},
        "moving average, 1e6 pairs": {"method": "moving_average", "num_pairs": 10**6},
        "NeuCLIP": {},
        "NeuCLIP, 512 prototypes": {"num_prototypes": 512},
    }
    contenders, sizes = {}, {}
    for name, settings in methods.items():
        trainer = objectives.ContrastiveTrainer(optax.adamw(1e-4), **settings)
        state = trainer.init((encoder, encoder), x, y)
        contenders[name] = functools.partial(trainer.step, state, x, y, rows)
        sizes[name] = sum(leaf.nbytes for leaf in jax.tree.leaves(state.estimator))
    times = compare(
        "Batch 256, 4 million weights", contenders, check_fn=_check, rounds=9
    )
    for name in list(methods)[1:]:
        yield Figure(f"{name}: a step's time over CLIP's", times[name] / times["CLIP"])
        yield Figure(f"{name}: state in MB", sizes[name] / 1e6)
