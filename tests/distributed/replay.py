"""Trains on given gradients, in this process or as one of two."""

import jax
import numpy as np

from jaxopt_suite import distributed, optimizers
from tests.optimizers.oracles import gradients

SHAPE, STEPS = (128, 192), 20


def all_gradients():
    return np.stack([gradients(SHAPE, STEPS, worker) for worker in range(2)])


def trainer(**settings):
    optimizer = optimizers.demo(0.1, top_k=8, axis_name="workers")
    return distributed.demo_data_parallel(
        lambda params, batch: (params * batch).sum(),
        optimizer,
        num_workers=2,
        **settings,
    )


def train(trainer, grads):
    params, state = trainer.init(np.zeros(SHAPE, np.float32))
    for step in range(STEPS):
        batch = trainer.shard(grads[:, step])
        params, state, loss = jax.block_until_ready(trainer.step(params, state, batch))
    return params, state, loss


def as_process(folder):
    rank = jax.process_index()
    params = train(trainer(), all_gradients()[rank : rank + 1])[0]
    np.save(f"{folder}/{rank}.npy", params.addressable_data(0))
    try:
        trainer().init(np.full(SHAPE, rank, np.float32))
    except ValueError as error:
        print(error)
