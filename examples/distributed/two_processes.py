"""DeMo across two processes on this machine, each with half of the digits.

The script starts both. On a cluster, run `train` on each machine after
`jax.distributed.initialize`.
"""

import concurrent.futures
import multiprocessing
import pathlib
import socket
import sys
from typing import Any

import equinox as eqx
import jax
import numpy as np
import optax
from tqdm import trange

from jaxopt_suite import distributed, optimizers

sys.path.append(str(pathlib.Path(__file__).parents[1]))
from _common import command_line, save_figure

TOP_K = 16


def train(images: Any, labels: Any, steps: int) -> tuple[list[np.ndarray], list[float]]:
    """Returns this process's parameters, and the mean loss at each step."""
    rank, count = jax.process_index(), jax.process_count()
    images, labels = images[rank::count], labels[rank::count]
    model = eqx.nn.MLP(64, 10, 64, 2, key=jax.random.key(0))
    params, static = eqx.partition(model, eqx.is_inexact_array)

    def loss_fn(params: Any, batch: Any) -> jax.Array:
        logits = jax.vmap(eqx.combine(params, static))(batch[0] / 16)
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch[1]).mean()

    rate = optax.cosine_decay_schedule(1e-2, steps)
    optimizer = optimizers.demo(rate, top_k=TOP_K, alpha=0.2, axis_name="workers")
    trainer = distributed.demo_data_parallel(loss_fn, optimizer)
    params, state = trainer.init(params)
    rng, losses = np.random.default_rng(rank), []
    for _ in trange(steps, disable=rank > 0):
        rows = rng.integers(len(labels), size=64)
        batch = trainer.shard((images[rows], labels[rows]))
        params, state, loss = trainer.step(params, state, batch)
        losses.append(float(loss))
    return [np.asarray(leaf) for leaf in jax.tree.leaves(params)], losses


def as_process(
    rank: int, port: int, *arguments: Any
) -> tuple[list[np.ndarray], list[float]]:
    jax.config.update("jax_platforms", "cpu")
    jax.distributed.initialize(
        f"127.0.0.1:{port}",
        num_processes=2,
        process_id=rank,
        coordinator_bind_address=f"127.0.0.1:{port}",  # by default, all interfaces
        cluster_detection_method="deactivate",
        initialization_timeout=60,
    )
    result = train(*arguments)
    jax.distributed.shutdown()
    return result


def main() -> None:
    # The workers import this file too, and need neither.
    import matplotlib.pyplot as plt
    from sklearn.datasets import load_digits

    parser = command_line(__doc__)
    steps = 30 if parser.parse_args().quick else 600
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    digits = load_digits(return_X_y=True)
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(2, context) as pool:
        runs = [
            pool.submit(as_process, rank, port, *digits, steps) for rank in range(2)
        ]
        (params, losses), (others, _) = (run.result() for run in runs)

    sent = optimizers.demo_payload_bytes(params, top_k=TOP_K)
    gap = max(abs(x - y).max() for x, y in zip(params, others, strict=True))
    print(f"loss: {losses[0]:.3f} at first, {np.mean(losses[-10:]):.3f} at the end")
    print(f"bytes sent a step: {sent:,}; dense: {sum(x.nbytes for x in params):,}")
    print(f"largest difference between the processes' parameters: {gap}")
    figure, axes = plt.subplots(figsize=(6, 3.6), layout="constrained")
    axes.plot(losses)
    axes.set(title="DeMo in two processes", xlabel="step", ylabel="training loss")
    save_figure("two_processes", figure)


if __name__ == "__main__":
    main()
