"""Ten optimizers and chains on one small transformer, each at its own best rate.

Two simulated workers share each batch. DeMo sends its payload, and the others the dense
gradient. Plots validation loss against steps, time, state bytes and bytes sent.
"""

import functools
import pathlib
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import _char_mlp
import _char_transformer as net
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
from jax import Array
from tqdm import tqdm

from jaxopt_suite import optimizers

sys.path.append(str(pathlib.Path(__file__).parents[1]))
from _common import command_line, save_figure

WORKERS, BATCH, DECAY, TOP_K, CHECKS = 2, 8, 0.1, 32, 10
Factory = Callable[[optax.Schedule], optax.GradientTransformation]


def muon_axes(model: net.Transformer) -> Any:
    out_in = optax.contrib.MuonDimensionNumbers(reduction_axis=1, output_axis=0)
    return jax.tree.map(lambda inner: out_in if inner else None, net.in_blocks(model))


def cautious(*steps: optax.GradientTransformation) -> Factory:
    decay = optimizers.add_cautious_decayed_weights(DECAY)
    return lambda rate: optax.chain(*steps, decay, optax.scale_by_learning_rate(rate))


def decaying(factory: Callable[..., Any], **settings: Any) -> Factory:
    return functools.partial(factory, **{"weight_decay": DECAY} | settings)


MUON = {"muon_weight_dimension_numbers": muon_axes, "adam_weight_decay": DECAY}
LOW_RANK: Any = {"rank": 0.25, "layout": "equinox", "low_rank_mask": net.in_blocks}
DEMO: Any = {"top_k": TOP_K, "alpha": 0.2, "axis_name": "workers"}

# Each optimizer, and the rate from which the search for its best one starts.
OPTIMIZERS: dict[str, tuple[Factory, float]] = {
    "AdamW": (decaying(optax.adamw, b2=0.95), 1e-2),
    "cautious AdamW": (decaying(optimizers.adamw_cwd, b2=0.95), 1e-2),
    "Muon": (decaying(optax.contrib.muon, adam_b2=0.95, **MUON), 2e-2),
    "cautious Muon": (decaying(optimizers.muon_cwd, adam_b2=0.95, **MUON), 2e-2),
    "Trion": (decaying(optimizers.trion, **LOW_RANK), 4e-2),
    "cautious Trion": (cautious(optimizers.scale_by_trion(**LOW_RANK)), 4e-2),
    "DeMo": (decaying(optimizers.demo, **DEMO), 5e-3),
    "cautious DeMo": (
        cautious(optimizers.scale_by_demo(**DEMO), optax.scale_by_sign()),
        5e-3,
    ),
    "DCT-AdamW": (
        decaying(optimizers.dct_adamw, b2=0.95, error_feedback="int8", **LOW_RANK),
        2e-2,
    ),
    # Decay is multiplied by the rate, which is far larger for SGD.
    "restarted SGDM": (decaying(optimizers.restarted_sgdm, weight_decay=3e-3), 0.32),
}


class Run(NamedTuple):
    """The first three are curves. Bytes are for one worker, and for one step."""

    steps: np.ndarray
    seconds: np.ndarray
    losses: np.ndarray
    rate: float
    state_bytes: int
    bytes_sent: int


@functools.partial(jax.jit, static_argnums=0)
def fresh_state(name: str, model: Any) -> Any:
    state = OPTIMIZERS[name][0](lambda _: 0.0).init(model)
    if "DeMo" in name:
        return jax.tree.map(lambda x: jnp.stack([x] * WORKERS), state)
    return state


# The gradient is compiled apart from the update, so once for all optimizers.
@jax.jit
def local_gradients(model: net.Transformer, tokens: Array, starts: Any) -> Any:
    return jax.vmap(jax.grad(net.loss), (None, None, 0))(model, tokens, starts)


@functools.partial(jax.jit, static_argnums=(0, 1))
def update(
    name: str, steps: int, rate: float, model: Any, state: Any, grads: Any
) -> tuple[Any, Any]:
    optimizer = OPTIMIZERS[name][0](_char_mlp.schedule(rate, steps))
    if "DeMo" in name:
        on_workers = jax.vmap(optimizer.update, (0, 0, None), axis_name="workers")
        updates, state = on_workers(grads, state, model)
        updates = jax.tree.map(lambda x: x[0], updates)
    else:
        mean = jax.tree.map(lambda x: x.mean(0), grads)
        updates, state = optimizer.update(mean, state, model)
    return optax.apply_updates(model, updates), state


@jax.jit
def validation_loss(model: net.Transformer, tokens: Array) -> Array:
    starts = jnp.linspace(0, len(tokens) - net.CONTEXT - 1, 128).astype(int)
    return net.loss(model, tokens, starts)


def train(
    name: str, rate: float, model: Any, corpus: _char_mlp.Corpus, steps: int
) -> Run:
    last = len(corpus.train) - net.CONTEXT
    batches = np.random.default_rng(0).integers(last, size=(steps, WORKERS, BATCH))

    def step(carry: tuple[Any, Any], starts: np.ndarray) -> tuple[Any, Any]:
        grads = local_gradients(carry[0], corpus.train, starts)
        return update(name, steps, rate, *carry, grads)

    carry = model, fresh_state(name, model)
    jax.block_until_ready(step(carry, batches[0]))  # compiles, off the clock
    counts, seconds, losses = [], [], []
    for part in np.array_split(batches, CHECKS):
        start = time.perf_counter()
        carry = jax.block_until_ready(functools.reduce(step, part, carry))
        seconds.append(time.perf_counter() - start)
        counts.append(len(part))
        losses.append(float(validation_loss(carry[0], corpus.validation)))

    held = optimizers.state_bytes(OPTIMIZERS[name][0](lambda _: 0.0), model)
    sent = sum(leaf.nbytes for leaf in jax.tree.leaves(model))
    if "DeMo" in name:
        sent = optimizers.demo_payload_bytes(model, top_k=TOP_K)
    return Run(
        np.cumsum(counts), np.cumsum(seconds), np.array(losses), rate, held, sent
    )


def tuned(train_fn: Callable[[float], Run], rate: float) -> Run:
    """Halves or doubles the rate until both neighbours end with a higher loss."""
    train_fn = functools.cache(train_fn)

    def final(rate: float) -> float:
        return np.nan_to_num(train_fn(rate).losses[-1], nan=np.inf)

    for _ in range(10):
        best = min(rate / 2, rate, rate * 2, key=final)
        if best == rate:
            break
        rate = best
    return train_fn(rate)


def experiment(
    corpus: _char_mlp.Corpus, names: Sequence[str], *, quick: bool = False
) -> dict[str, Run]:
    depth, steps = (1, 20) if quick else (2, 400)
    model = net.Transformer(corpus.vocabulary, depth, jax.random.key(0))
    runs = {}
    for name in tqdm(names):
        run = functools.partial(train, name, model=model, corpus=corpus, steps=steps)
        rate = OPTIMIZERS[name][1]
        runs[name] = run(rate) if quick else tuned(run, rate)
    return runs


def report(runs: dict[str, Run]) -> None:
    figure, axes = plt.subplots(2, 2, figsize=(11, 7), layout="constrained")
    by_steps, by_time, by_state, by_sent = axes.flat
    print(
        f"{'':16}{'rate':>8}{'loss':>8}{'seconds':>9}{'state':>10}{'sent a step':>13}"
    )
    for name, run in runs.items():
        print(
            f"{name:16}{run.rate:8g}{run.losses[-1]:8.3f}{run.seconds[-1]:9.2f}"
            f"{run.state_bytes:10,}{run.bytes_sent:13,}"
        )
        style = "--" if "cautious" in name else "-"
        by_steps.plot(run.steps, run.losses, style, label=name)
        by_time.plot(run.seconds, run.losses, style)
        by_state.plot(
            run.state_bytes / 1e3, run.losses[-1], "x" if "cautious" in name else "o"
        )
        by_sent.semilogx(run.steps * run.bytes_sent / 1e6, run.losses, style)
    for panel in by_steps, by_time, by_sent:
        panel.set(ylabel="validation loss")
    by_steps.set(xlabel="steps")
    by_time.set(xlabel="seconds, with no network between the workers")
    by_state.set(xlabel="state of one worker (kB)", ylabel="final validation loss")
    by_sent.set(xlabel="sent by one worker (MB)")
    figure.legend(loc="outside right upper")
    save_figure("transformer", figure)


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("--data", help="a text file; default: Python's own reference")
    parser.add_argument(
        "--only", nargs="+", choices=OPTIMIZERS, metavar="NAME", help="some optimizers"
    )
    options = parser.parse_args()
    corpus = _char_mlp.load_corpus(options.data)
    names = ["AdamW", "cautious DeMo"] if options.quick else list(OPTIMIZERS)
    report(experiment(corpus, options.only or names, quick=options.quick))


if __name__ == "__main__":
    main()
