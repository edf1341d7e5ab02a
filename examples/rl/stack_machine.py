"""A small GRU learns to write postfix programs that compute a number: GVPO and GRPO.

A program is six tokens, and each is a step that runs at once. A stack underflow, an
overflow or an inexact division fails the step and leaves the stack alone. The reward
is 1 if the target ends up on top of the stack, and falls off with the distance.
"""

import pathlib
import sys
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
from jax import Array, lax
from tqdm import tqdm

from jaxopt_suite import rl

sys.path.append(str(pathlib.Path(__file__).parents[1]))
from _common import command_line, save_figure

TOKENS = "1", "2", "3", "+", "-", "*", "/", "dup"
TARGETS = 4, 5, 6, 7, 8, 9, 10, 12
LENGTH, DEPTH, GROUP, WIDTH = 6, 3, 8, 32
METHODS = "GVPO", "GRPO"


def execute(stack: Array, size: Array, token: Array) -> tuple[Array, Array, Array]:
    """Runs a token on a stack whose top is first. Also returns whether it failed."""
    b, a = stack[0], stack[1]
    divisor = jnp.where(b == 0, 1, b)
    value = jnp.array([1, 2, 3, a + b, a - b, a * b, a // divisor, b])[token]
    binary = (token >= 3) & (token <= 6)
    underflow = size < jnp.where(binary, 2, token == 7)
    inexact = (token == 6) & ((b == 0) | (a % divisor != 0))
    failed = underflow | inexact | (~binary & (size == DEPTH))
    moved = jnp.where(binary, jnp.roll(stack, -1), jnp.roll(stack, 1)).at[0].set(value)
    size = jnp.where(failed, size, size + 1 - 2 * binary)
    return jnp.where(failed, stack, moved), size, failed


class Writer(eqx.Module):
    """Reads the target, and after each token whether it failed."""

    start: eqx.nn.Embedding
    cell: eqx.nn.GRUCell
    head: eqx.nn.Linear

    def __init__(self, key: Array) -> None:
        keys = jax.random.split(key, 3)
        self.start = eqx.nn.Embedding(len(TARGETS), WIDTH, key=keys[0])
        self.cell = eqx.nn.GRUCell(len(TOKENS) + 1, WIDTH, key=keys[1])
        self.head = eqx.nn.Linear(WIDTH, len(TOKENS), key=keys[2])

    def write(self, task: Array, key: Array) -> tuple[Array, Array, Array, Array]:
        """Returns the logits, the tokens, which of them failed, and the distance."""

        def step(carry: Any, key: Array) -> Any:
            hidden, stack, size = carry
            logits = self.head(hidden)
            token = jax.random.categorical(key, logits)
            stack, size, failed = execute(stack, size, token)
            seen = jnp.append(jax.nn.one_hot(token, len(TOKENS)), failed)
            return (self.cell(seen, hidden), stack, size), (logits, token, failed)

        first = self.start(task), jnp.zeros(DEPTH, jnp.int32), jnp.int32(0)
        (_, stack, _), steps = lax.scan(step, first, jax.random.split(key, LENGTH))
        return *steps, abs(stack[0] - jnp.array(TARGETS)[task])


@eqx.filter_jit
def train(key: Array, use_gvpo: Array, rate: Array, num_updates: int) -> Any:
    """Returns each update's shares of solved tasks and failed steps, and programs."""
    optimizer = optax.adam(rate)
    tasks = jnp.tile(jnp.arange(len(TARGETS))[:, None], GROUP)

    def loss_fn(model: Writer, key: Array) -> tuple[Array, Any]:
        keys = jax.random.split(key, tasks.shape)
        logits, tokens, failed, distance = jax.vmap(jax.vmap(model.write))(tasks, keys)
        logp, rewards = rl.token_log_probs(logits, tokens), (1.0 + distance) ** -2
        ours = rl.gvpo_loss(logp, logp, rewards, failed)[0]
        loss = jnp.where(use_gvpo, ours, rl.grpo_loss(logp, logp, rewards)[0])
        return loss, ((distance == 0).mean(), failed.mean(), tokens[:, 0])

    def update(carry: Any, key: Array) -> Any:
        grads, figures = jax.grad(loss_fn, has_aux=True)(carry[0], key)
        updates, state = optimizer.update(grads, carry[1])
        return (optax.apply_updates(carry[0], updates), state), figures

    model: Any = Writer(key)
    keys = jax.random.split(jax.random.fold_in(key, 9), num_updates)
    return lax.scan(update, (model, optimizer.init(model)), keys)[1]


def experiment(seeds: int, updates: int, rates: tuple[float, ...]) -> dict[str, Any]:
    """Returns each method's runs at the rate with which it solves the most."""

    def runs(name: str, rate: float) -> list[np.ndarray]:
        settings = jnp.array(name == "GVPO"), jnp.array(rate), updates
        seen = tqdm(range(seeds), f"{name} at {rate}", leave=False)
        found = [jax.device_get(train(jax.random.key(i), *settings)) for i in seen]
        return [np.stack(x) for x in zip(*found, strict=True)]

    return {
        name: max((runs(name, x) for x in rates), key=lambda x: x[0][:, -10:].mean())
        for name in METHODS
    }


def main() -> None:
    parser = command_line(__doc__)
    size = (1, 50, (1e-2,)) if parser.parse_args().quick else (5, 600, (3e-3, 1e-2))
    figure, axes = plt.subplots(1, 2, figsize=(8, 3.5), layout="constrained")
    for name, (solved, failed, programs) in experiment(*size).items():
        last = solved[:, -10:].mean(), failed[:, -10:].mean()
        print(f"{name}: solves {last[0]:.3f}, and {last[1]:.3f} of its steps fail")
        for target, program in zip(TARGETS[-3:], programs[0, -1, -3:], strict=True):
            print(f"  {target:2}:", *(TOKENS[x] for x in program))
        for ax, curve in zip(axes, (solved, failed), strict=True):
            ax.plot(curve.mean(0), label=name)
    for ax, label in zip(axes, ("tasks solved", "steps that fail"), strict=True):
        ax.set(xlabel="update", ylabel=f"share of {label}")
        ax.legend()
    save_figure("stack_machine", figure)


if __name__ == "__main__":
    main()
