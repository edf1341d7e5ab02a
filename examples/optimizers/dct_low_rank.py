"""Trion against Muon, and DCT-AdamW with its variants against Adam.

Trains a character-level language model whose two hidden matrices keep 32 of their 128
columns. The other leaves get Adam throughout. Each method takes its best rate.
"""

import functools
import pathlib
import sys
from collections.abc import Callable, Sequence
from typing import Any

import _char_mlp
import jax
import matplotlib.pyplot as plt
import optax
from tqdm import tqdm

from jaxopt_suite import optimizers

sys.path.append(str(pathlib.Path(__file__).parents[1]))
from _common import command_line, save_figure

RATES = (3e-3, 1e-2, 3e-2, 1e-1)
LABELS = {"embedding": "rest", "first": "hidden", "second": "hidden", "head": "rest"}
dct_adamw = functools.partial(optimizers.dct_adamw, rank=32, b2=0.95)


def moments_left_in_place(rate: optax.Schedule) -> optax.GradientTransformation:
    """The ablation in which a new column inherits the moments of an unrelated one."""
    core = optimizers.scale_by_dct_adam(32, b2=0.95)

    def update(updates: Any, state: Any, params: Any = None) -> Any:
        ahead: Any = core.update(updates, state, params)[1]
        return core.update(updates, state._replace(columns=ahead.columns), params)

    ablated = optax.GradientTransformation(core.init, update)
    return optax.chain(ablated, optax.scale_by_learning_rate(rate))


OPTIMIZERS: dict[str, Callable[[optax.Schedule], optax.GradientTransformation]] = {
    "Muon": optax.contrib.muon,
    "Trion": functools.partial(optimizers.trion, rank=32),
    "Adam": functools.partial(optax.adam, b2=0.95),
    "DCT-AdamW, 8-bit buffer": functools.partial(dct_adamw, error_feedback="int8"),
    "DCT-AdamW, full buffer": functools.partial(dct_adamw, error_feedback="full"),
    "DCT-AdamW, 4-bit buffer": functools.partial(dct_adamw, error_feedback="int4"),
    "DCT-AdamW, FRUGAL": functools.partial(dct_adamw, residual="frugal"),
    "DCT-AdamW, FIRA": functools.partial(dct_adamw, residual="fira"),
    "DCT-AdamW, no buffer": dct_adamw,
    "nor moments carried": moments_left_in_place,
}


def experiment(
    corpus: _char_mlp.Corpus, names: Sequence[str], rates: Sequence[float], steps: int
) -> dict[str, tuple[float, float]]:
    """Returns for each optimizer its least validation loss, and the rate of that."""

    @functools.partial(jax.jit, static_argnums=0)
    def run(name: str, rate: float) -> jax.Array:
        parts: dict[Any, optax.GradientTransformation] = {
            "hidden": OPTIMIZERS[name](_char_mlp.schedule(rate, steps)),
            "rest": optax.adam(_char_mlp.schedule(3e-3, steps), b2=0.95),
        }
        optimizer = optax.partition(parts, LABELS)
        params = _char_mlp.train(optimizer, corpus, jax.random.key(0), steps)
        return _char_mlp.validation_loss(params, corpus)

    return {
        name: min((float(run(name, rate)), rate) for rate in rates)
        for name in tqdm(names)
    }


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("--data", help="a text file; default: Python's own reference")
    options = parser.parse_args()
    corpus, names = _char_mlp.load_corpus(options.data), list(OPTIMIZERS)
    plan = (names[2:4], (1e-2,), 40) if options.quick else (names, RATES, 1000)
    results = experiment(corpus, *plan)

    figure, (by_loss, by_size) = plt.subplots(
        1, 2, figsize=(9, 3.6), sharey=True, layout="constrained"
    )
    matrix = jax.ShapeDtypeStruct((128, 128), "float32")
    print(f"{'':26}{'loss':>8}{'rate':>8}{'state of a matrix':>20}")
    for name, (loss, rate) in results.items():
        size = optimizers.state_bytes(OPTIMIZERS[name](lambda _: 0.0), matrix)
        print(f"{name:26}{loss:8.3f}{rate:8g}{size:14,} bytes")
        by_loss.plot(loss, name, "C0o")
        by_size.barh(name, size / 1000, 0.6, color="C0")
    by_loss.set(xlabel="validation loss")
    by_loss.grid(axis="y", linestyle=":")
    by_loss.invert_yaxis()
    by_size.set(xlabel="state of one hidden matrix (kB)")
    save_figure("dct_low_rank", figure)


if __name__ == "__main__":
    main()
