"""The time to trace and compile a step for a model of 48 matrices."""

import time
from collections.abc import Iterator
from typing import Any

import jax
import optax

from benchmarks.harness import Figure
from benchmarks.optimizer_steps import compiled_step
from jaxopt_suite import distributed, optimizers

# Twelve transformer blocks of width 1024.
_BLOCK = (1024, 3072), (1024, 1024), (1024, 2048), (2048, 1024)


def _seconds(step: Any, *arguments: Any) -> float:
    jax.clear_caches()
    start = time.perf_counter()
    step.lower(*arguments).compile()
    return time.perf_counter() - start


def run() -> Iterator[Figure]:
    params = [jax.ShapeDtypeStruct(shape, "float32") for shape in 12 * _BLOCK]
    contenders = {
        "optax.adamw": optax.adamw(1e-3),
        "trion": optimizers.trion(0.02, rank=256),
        "dct_adamw": optimizers.dct_adamw(1e-3, rank=256),
        "dct_adamw, kept": optimizers.dct_adamw(1e-3, rank=256, update_every=200),
        "dct_adamw, int8": optimizers.dct_adamw(1e-3, rank=256, error_feedback="int8"),
        "demo": optimizers.demo(1e-3, top_k=8),
        "restarted_sgdm": optimizers.restarted_sgdm(0.1),
        "derandomized_o2nc": optimizers.derandomized_o2nc(0.1, 1.0, radius=1.0),
    }
    for name, optimizer in contenders.items():
        state = jax.eval_shape(optimizer.init, params)
        seconds = _seconds(compiled_step(optimizer), params, state, params)
        yield Figure(f"{name}: seconds to compile 48 matrices", seconds, at_most=2.5)

    trainer = distributed.demo_data_parallel(
        lambda params, batch: batch.sum() * optax.tree.norm(params, squared=True),
        optimizers.demo(1e-3, top_k=8, axis_name="workers"),
        num_workers=2,
        method="vmap",
    )
    batch = jax.ShapeDtypeStruct((2,), "float32")
    seconds = _seconds(trainer.step, *jax.eval_shape(trainer.init, params), batch)
    yield Figure("demo on two workers: seconds to compile", seconds, at_most=30)
