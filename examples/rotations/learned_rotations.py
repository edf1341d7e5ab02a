"""Trains one small network with each rotation head, to tell how a shape was turned.

The input is eight fixed points, rotated and with a little noise. Every head gets the
same learning rates to choose from, by its error on a validation set.
"""

import pathlib
import sys
from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
from jax import Array
from tqdm import tqdm

from jaxopt_suite import rotations

sys.path.append(str(pathlib.Path(__file__).parents[1]))
from _common import command_line, save_figure

KINDS = "quaternion", "gram_schmidt", "svd", "qcqp", "two_vec", "quad_mobius"
POINTS = np.random.default_rng(0).normal(size=(8, 3)).astype(np.float32)


def sample(key: Array, count: int) -> tuple[Array, Array]:
    turn, noise = jax.random.split(key)
    truth = rotations.quaternion_to_matrix(jax.random.normal(turn, (count, 4)))
    seen = jnp.matmul(POINTS, truth.mT).reshape(count, -1)
    return seen + 0.01 * jax.random.normal(noise, seen.shape), truth


@eqx.filter_jit
def train(kind: str, steps: int, rate: Array, key: Array) -> Array:
    """Returns the errors in degrees, on a validation set and on a test set."""
    body, head, data, held_out = jax.random.split(key, 4)
    mlp = eqx.nn.MLP(24, 64, 64, 1, final_activation=jax.nn.relu, key=body)
    model = mlp, rotations.RotationHead(64, method=kind, key=head)
    params, rest = eqx.partition(model, eqx.is_array)
    optimizer = optax.adam(lambda t: rate * optax.cosine_decay_schedule(1, steps)(t))

    def predict(params: Any, seen: Array) -> Array:
        mlp, head = eqx.combine(params, rest)
        return jax.vmap(head)(jax.vmap(mlp)(seen))

    def step(carry: Any, key: Array) -> tuple[Any, None]:
        (params, state), (seen, truth) = carry, sample(key, 64)
        grads = jax.grad(lambda x: ((predict(x, seen) - truth) ** 2).mean())(params)
        updates, state = optimizer.update(grads, state)
        return (optax.apply_updates(params, updates), state), None

    start = params, optimizer.init(params)
    (params, _), _ = jax.lax.scan(step, start, jax.random.split(data, steps))
    seen, truth = sample(held_out, 4000)
    angles = rotations.geodesic_angle(predict(params, seen), truth)
    return jnp.degrees(angles).reshape(2, -1)


def tuned_errors(
    kind: str,
    steps: int = 2000,
    rates: Sequence[float] = (3e-3, 1e-2, 3e-2),
    seeds: int = 3,
) -> np.ndarray:
    """Returns the test errors for each seed, at the rate that validates best."""
    keys = [jax.random.key(seed) for seed in range(seeds)]
    runs = np.array(
        [[train(kind, steps, jnp.array(x), key) for key in keys] for x in rates]
    )
    return runs[runs[:, :, 0].mean((1, 2)).argmin(), :, 1]


def main() -> None:
    parser = command_line(__doc__)
    quick = parser.parse_args().quick
    kinds = ["two_vec"] if quick else KINDS
    settings: Any = (200, [1e-2], 1) if quick else ()
    results = {kind: tuned_errors(kind, *settings) for kind in tqdm(kinds)}
    figure, axes = plt.subplots(figsize=(6, 3.8), layout="constrained")
    print(f"{'Error in degrees':16}{'mean':>8}{'worst':>8}")
    for kind, errors in results.items():
        print(f"{kind:16}{errors.mean():8.2f}{errors.max():8.1f}")
        shares = np.linspace(1, 1 / errors.size, errors.size)
        axes.loglog(np.sort(errors, None), shares, label=kind)
    axes.set(xlabel="error in degrees", ylabel="share of cases with a larger error")
    axes.legend()
    save_figure("learned_rotations", figure)


if __name__ == "__main__":
    main()
