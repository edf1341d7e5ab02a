"""A scanned bfloat16 transformer in Flax NNX, trained under FSDP on four devices.

Each optimizer accumulates two micro-batches a step, and restarts from an orbax
checkpoint halfway. Its losses stand beside those of an unbroken run on one device, and
its state on a device beside a quarter of the whole. Without accelerators, the CPU is
split into four devices.
"""

import pathlib
import sys
import tempfile
from typing import Any, NamedTuple

import _char_mlp
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
import orbax.checkpoint as ocp
from flax import nnx
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from tqdm import tqdm

from jaxopt_suite import optimizers

sys.path.append(str(pathlib.Path(__file__).parents[1]))
from _common import command_line, save_figure

DEVICES, MICRO_BATCHES, BATCH, CONTEXT = 4, 2, 8, 32
LAYERS, WIDTH, HEADS = 4, 64, 4
HALF: Any = {"dtype": jnp.bfloat16, "param_dtype": jnp.bfloat16}

LAYOUT = optimizers.Layout(stacked="blocks", embeddings=("symbols", "places", "head"))
NAMES = ["trion", "dct_adamw", "muon_cwd", "demo", "optax.adamw"]


def optimizer_named(name: str) -> optax.GradientTransformation:
    low_rank: Any = {"rank": 0.25, "layout": LAYOUT}
    half: Any = {"mu_dtype": jnp.bfloat16}
    return {
        "trion": optimizers.trion(0.04, adam_learning_rate=0.01, **low_rank, **half),
        "dct_adamw": optimizers.dct_adamw(0.01, error_feedback="int8", **low_rank),
        "muon_cwd": optimizers.muon_cwd(0.02, layout=LAYOUT, adam_learning_rate=0.01),
        "demo": optimizers.demo(0.004, alpha=0.2, layout=LAYOUT),
        "optax.adamw": optax.adamw(0.005),
    }[name]


class Block(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.attention_norm = nnx.RMSNorm(WIDTH, rngs=rngs, **HALF)
        self.attention = nnx.MultiHeadAttention(
            HEADS, WIDTH, use_bias=False, decode=False, rngs=rngs, **HALF
        )
        self.mlp_norm = nnx.RMSNorm(WIDTH, rngs=rngs, **HALF)
        self.up = nnx.Linear(WIDTH, 4 * WIDTH, rngs=rngs, **HALF)
        self.down = nnx.Linear(4 * WIDTH, WIDTH, rngs=rngs, **HALF)

    def __call__(self, x: Array) -> Array:
        x += self.attention(self.attention_norm(x), is_causal=True)
        return x + self.down(jax.nn.gelu(self.up(self.mlp_norm(x))))


def gathered(module: Any) -> Any:
    """Returns a module with whole weights, which FSDP holds only while it runs."""
    return jax.sharding.reshard(module, PartitionSpec())


class Transformer(nnx.Module):
    def __init__(self, vocabulary: int, rngs: nnx.Rngs) -> None:
        self.symbols = nnx.Embed(vocabulary, WIDTH, rngs=rngs, **HALF)
        self.places = nnx.Embed(CONTEXT, WIDTH, rngs=rngs, **HALF)
        keys = jax.random.split(rngs(), LAYERS)
        self.blocks = nnx.vmap(lambda key: Block(nnx.Rngs(key)))(keys)
        self.norm = nnx.RMSNorm(WIDTH, rngs=rngs, **HALF)
        self.head = nnx.Linear(WIDTH, vocabulary, use_bias=False, rngs=rngs, **HALF)

    def __call__(self, tokens: Array) -> Array:
        ends = self.symbols, self.places, self.norm, self.head
        symbols, places, norm, head = gathered(ends)
        chosen = jax.nn.one_hot(tokens, symbols.num_embeddings, dtype=symbols.dtype)
        x = chosen @ symbols.embedding[...] + places.embedding[...]
        x, _ = jax.lax.scan(lambda x, block: (gathered(block)(x), None), x, self.blocks)
        return head(norm(x)).astype(jnp.float32)


def shard(leaf: Array, mesh: Mesh) -> Array:
    """Splits a leaf along the longest of its axes that the devices divide."""
    lengths = [length * (length % mesh.size == 0) for length in leaf.shape]
    spec = PartitionSpec(*[None] * int(np.argmax(lengths)), "fsdp")
    return jax.device_put(leaf, NamedSharding(mesh, spec))


@nnx.jit
def step(model: Transformer, optimizer: nnx.Optimizer, windows: Array) -> Array:
    def loss_fn(model: Transformer) -> Array:
        logits, targets = model(windows[:, :-1]), windows[:, 1:]
        return optax.softmax_cross_entropy_with_integer_labels(logits, targets).mean()

    loss, grads = nnx.value_and_grad(loss_fn)(model)
    optimizer.update(model, grads)
    return loss


def restart(running: Any, fresh: Any) -> None:
    """Saves a model and its optimizer, and loads them into fresh ones."""
    with tempfile.TemporaryDirectory() as folder, ocp.StandardCheckpointer() as store:
        store.save(f"{folder}/run", nnx.state(running))
        store.wait_until_finished()
        nnx.update(fresh, store.restore(f"{folder}/run", nnx.state(fresh)))


class Run(NamedTuple):
    losses: np.ndarray
    bytes_on_a_device: int


def train(name: str, initial: Transformer, batches: np.ndarray, mesh: Mesh) -> Run:
    accumulating: Any = optax.MultiSteps(optimizer_named(name), MICRO_BATCHES)

    def start() -> tuple[Transformer, nnx.Optimizer]:
        model = jax.tree.map(lambda leaf: shard(leaf, mesh), initial)
        return model, nnx.Optimizer(model, accumulating, wrt=nnx.Param)

    with jax.set_mesh(mesh):
        running, losses = start(), []
        for i, windows in enumerate(batches):
            if mesh.size > 1 and i == len(batches) // 2 + 1:  # amid an accumulation
                restart(running, running := start())
            windows = jax.device_put(windows, PartitionSpec("fsdp"))
            losses.append(float(step(*running, windows)))
    state = jax.tree.leaves(running[1].opt_state)
    return Run(np.array(losses), sum(x.addressable_data(0).nbytes for x in state))


def experiment(
    corpus: _char_mlp.Corpus, names: list[str], steps: int
) -> dict[str, tuple[Run, Run]]:
    """Returns each optimizer's run on one device, and on four."""
    size = steps * MICRO_BATCHES, BATCH, 1
    starts = np.random.default_rng(0).integers(len(corpus.train) - CONTEXT, size=size)
    batches = np.asarray(corpus.train)[starts + np.arange(CONTEXT + 1)]
    initial = Transformer(corpus.vocabulary, nnx.Rngs(0))
    optimizers.print_layout(optimizer_named(names[0]), nnx.state(initial, nnx.Param))
    one, four = (jax.make_mesh((count,), ("fsdp",)) for count in (1, DEVICES))
    return {
        name: (train(name, initial, batches, one), train(name, initial, batches, four))
        for name in tqdm(names)
    }


def report(runs: dict[str, tuple[Run, Run]]) -> None:
    figure, axes = plt.subplots(figsize=(6, 3.6), layout="constrained")
    print(f"{'':12}{'last loss':>10}{'on four':>9}{'largest gap':>13}", end="")
    print(f"{'state / 4':>11}{'on a device':>13}")
    for name, (one, four) in runs.items():
        print(
            f"{name:12}{one.losses[-1]:10.3f}{four.losses[-1]:9.3f}"
            f"{abs(four.losses / one.losses - 1).max():13.2%}"
            f"{one.bytes_on_a_device // DEVICES:11,}{four.bytes_on_a_device:13,}"
        )
        (line,) = axes.plot(four.losses, label=name)
        axes.plot(one.losses, ":", color=line.get_color())
    axes.set(xlabel="micro-batches", ylabel="loss on four devices (dotted: on one)")
    axes.legend()
    save_figure("sharded_training", figure)


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("--data", help="a text file; default: Python's own reference")
    options = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", DEVICES)
    names, steps = (["trion"], 4) if options.quick else (NAMES, 40)
    report(experiment(_char_mlp.load_corpus(options.data), names, steps))


if __name__ == "__main__":
    main()
